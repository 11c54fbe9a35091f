//! A Node actor: one node's connection, heartbeats and reports. It decides nothing about placement.
//!
//! Whatever goes wrong, it closes the connection. The Agent then joins again, and sends what was not acknowledged.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::mailbox::{Behaviour, Mailbox, This};
use crate::messages::negotiator::{ToNegotiator, ToShard};
use crate::messages::node::{Dispatch, Echo, Link, Refusal, ToNode};
use crate::messages::queue::ToQueue;
use crate::messages::supervisor::{Arrival, ToSupervisor};
use crate::messages::wire::node::{Command, Content, Event, FromAgent, MISSED_HEARTBEATS, ToAgent, heartbeat_interval};
use crate::model::ids::{Digest, JobId, Position};
use crate::model::text::OsText;
use crate::model::time::Timestamp;
use crate::net::connection::Duplex;
use crate::server::admission::Place;
use crate::server::cluster::Cluster;
use crate::store::StoreError;
use crate::store::segments::Segments;

/// How many jobs' definitions a node is left to remember.
const DEFINED_JOBS: usize = 64;
const ROWS_PER_MESSAGE: usize = 512;
/// While the disk has ample room, a report with up to this much output is taken without measuring the disk again.
const SMALL_OUTPUT_BYTES: u64 = 64 << 10;

pub struct NodeActor {
    _place: Place,
    cluster: Arc<Cluster>,
    link: Link,
    /// The node's shard, through which its reports go to the Queue.
    negotiator: Mailbox<ToNegotiator>,
    token: Option<Digest>,
    agent: Duplex<ToAgent>,
    welcomed: bool,
    /// A report has come and is not acknowledged yet.
    reporting: bool,
    /// Checks since the Agent was last heard. Counting them, not time, forgives a server that was itself stopped.
    silent_checks: u32,
    /// With their revisions, the least recently granted first.
    defined: VecDeque<(JobId, u32)>,
    segment: i64,
    /// While a grant waits for its rows: the commands that must not overtake it.
    held_up: Option<VecDeque<Dispatch>>,
    /// Each with when it was sent.
    echoes: VecDeque<(Instant, Timestamp, oneshot::Sender<Echo>)>,
}

impl NodeActor {
    /// On the current Arbiter, which is that of the link's shard.
    pub fn start(
        cluster: Arc<Cluster>,
        link: Link,
        negotiator: Mailbox<ToNegotiator>,
        Arrival { join, token, mut connection, place }: Arrival,
    ) {
        if let Err(error) = connection.move_here() {
            tracing::warn!(node = join.spec.name, %error, "cannot take a node's connection");
            return cluster.supervisor.send(ToSupervisor::NodeLeft(link));
        }
        let (mailbox, unstarted) = Mailbox::new(&join.spec.name, cluster.node_meter.clone());
        let inbox = mailbox.clone();
        let agent = connection.into_duplex(move |message| inbox.send(ToNode::Agent(message)));
        mailbox.send_after(heartbeat_interval(cluster.settings.lease), ToNode::CheckHeartbeat);
        let (reply, verdict) = oneshot::channel();
        mailbox.send_when(async { verdict.await.map_or(ToNode::Close("the queue restarted"), ToNode::JoinResult) });
        cluster.queue.send(ToQueue::Join(link, Box::new(join), token, mailbox, reply));
        let (defined, segment) = (VecDeque::new(), rand::random());
        unstarted.start(Self {
            _place: place,
            cluster,
            link,
            negotiator,
            token,
            agent,
            welcomed: false,
            reporting: false,
            silent_checks: 0,
            defined,
            segment,
            held_up: None,
            echoes: VecDeque::new(),
        });
    }

    fn on_report(&mut self, events: Vec<Event>, this: &mut This<Self>) {
        let is_forged = |event: &Event| match event {
            Event::Output(output) => output.offset > i64::MAX as u64 || !matches!(output.content, Content::Bytes(_)),
            Event::Unfit(cause) => cause.len() > 2 * crate::model::limits::NAME_BYTES,
            _ => false,
        };
        if std::mem::replace(&mut self.reporting, true) || events.iter().any(is_forged) {
            return self.close("it broke the protocol", this);
        }
        let bytes = events.iter().filter_map(Event::output_length).reduce(u64::saturating_add);
        match bytes {
            None => self.on_filed(Some(events)),
            Some(..=SMALL_OUTPUT_BYTES)
                if !Segments::has_large_output(&events) && self.cluster.space.is_known_to_be_ample() =>
            {
                self.on_filed(Some(events))
            }
            Some(bytes) => {
                let filing = file_output(self.cluster.clone(), self.segment, events, bytes);
                this.mailbox.send_when(async { ToNode::Filed(filing.await) });
            }
        }
    }

    fn on_echo(&mut self, theirs: Timestamp, mut version: String) {
        if let Some((sent, ours, reply)) = self.echoes.pop_front() {
            let round_trip = sent.elapsed();
            let lead = theirs.since(ours.plus(round_trip)).as_secs_f64() - ours.since(theirs).as_secs_f64();
            version.truncate(version.floor_char_boundary(100));
            let _ = reply.send(Echo { round_trip, lead, version });
        }
    }

    fn on_filed(&mut self, report: Option<Vec<Event>>) {
        match report {
            Some(events) => self.negotiator.send(ToNegotiator::Shard(ToShard::Report(self.link.id, events))),
            None => {
                self.reporting = false;
                self.agent.send(ToAgent::OutputRefused);
            }
        }
    }

    fn dispatch_all(&mut self, mut dispatches: VecDeque<Dispatch>, this: &mut This<Self>) {
        if let Some(held_up) = &mut self.held_up {
            return held_up.extend(dispatches);
        }
        while let Some(dispatch) = dispatches.pop_front() {
            if let (Command::Grant(grant), Some(job)) = (&dispatch.command, dispatch.job.clone())
                && job.spec.sweep.is_some()
                && !grant.ranges.is_empty()
            {
                let (cluster, ranges) = (self.cluster.clone(), grant.ranges.clone());
                this.mailbox.send_when(async move {
                    let reading = cluster.readers.read(move |store| {
                        let rows = ranges.into_iter().map(|range| store.rows(&job.spec, range.span));
                        Ok(rows.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
                    });
                    ToNode::Rows(dispatch, reading.await.map_err(|error: StoreError| error.to_string()))
                });
                self.held_up = Some(dispatches);
                return;
            }
            self.dispatch(dispatch);
        }
    }

    fn dispatch_with_rows(&mut self, grant: Dispatch, rows: &[(Position, OsText)], this: &mut This<Self>) {
        if let Some(job) = &grant.job {
            rows.chunks(ROWS_PER_MESSAGE).for_each(|rows| self.agent.send(ToAgent::Rows(job.id, rows.to_vec())));
        }
        self.dispatch(grant);
        let held_up = self.held_up.take().unwrap_or_default();
        self.dispatch_all(held_up, this);
    }

    fn dispatch(&mut self, Dispatch { command, job, .. }: Dispatch) {
        if let Some(job) = job {
            let (id, revision) = (job.id, job.revision);
            let known =
                self.defined.iter().rposition(|(defined, _)| *defined == id).and_then(|at| self.defined.remove(at));
            if known != Some((id, revision)) {
                self.agent.send(ToAgent::Define(job));
            }
            self.defined.push_back((id, revision));
            if self.defined.len() > DEFINED_JOBS
                && let Some((oldest, _)) = self.defined.pop_front()
            {
                self.agent.send(ToAgent::Forget(oldest));
            }
        }
        self.reporting &= command != Command::Acknowledge;
        self.agent.send(ToAgent::Command(command));
    }

    fn close(&mut self, cause: &str, this: &mut This<Self>) {
        if self.welcomed {
            tracing::info!(node = this.mailbox.name(), cause, "node disconnected");
            self.cluster.node_connections.leave(self.link.id, this.mailbox.name(), cause);
        }
        self.negotiator.send(ToNegotiator::Shard(ToShard::Disconnected(self.link.id)));
        self.cluster.supervisor.send(ToSupervisor::NodeLeft(self.link));
        this.stop();
    }
}

/// Checks that the disk has room for a report's `bytes` of output, and moves its large chunks into segment files. Gives
/// None if the report cannot be taken. All calls to the file system are made off the shard's thread.
async fn file_output(cluster: Arc<Cluster>, segment: i64, mut events: Vec<Event>, bytes: u64) -> Option<Vec<Event>> {
    cluster.space.read().await;
    let is_large = Segments::has_large_output(&events);
    if !is_large && bytes <= SMALL_OUTPUT_BYTES && cluster.space.is_known_to_be_ample() {
        return Some(events);
    }
    let replica = cluster.replica.clone().filter(|_| is_large);
    let filing = tokio::task::spawn_blocking(move || {
        let _room = cluster.space.blocking.promise_output(bytes)?;
        let filed = cluster.settings.store.segments().file(segment, &mut events);
        filed.inspect_err(|error| tracing::error!(%error, "cannot store captured output")).ok().map(|()| events)
    });
    let events = filing.await.ok()??;
    if let Some(replica) = replica {
        let shared = replica.share_output(segment, &events).await;
        shared.inspect_err(|error| tracing::error!(%error, "cannot share captured output")).ok()?;
    }
    Some(events)
}

impl Behaviour for NodeActor {
    type Message = ToNode;

    fn handle(&mut self, message: ToNode, this: &mut This<Self>) {
        let lease = self.cluster.settings.lease;
        match message {
            ToNode::Agent(Ok(_)) if !self.welcomed => self.close("it spoke before it was welcomed", this),
            ToNode::Agent(Ok(message)) => {
                self.silent_checks = 0;
                match message {
                    FromAgent::Heartbeat(_) if !self.cluster.may_grant_leases() => {}
                    FromAgent::Heartbeat(sent_at) => self.agent.send(ToAgent::HeartbeatSeen(sent_at)),
                    FromAgent::Report(events) => self.on_report(events, this),
                    FromAgent::Echo(_, theirs, version) => self.on_echo(theirs, version),
                }
            }
            ToNode::Agent(Err(error)) => self.close(&error.to_string(), this),
            // It was let in just before that.
            ToNode::JoinResult(Ok(()))
                if self.token.is_some_and(|token| self.cluster.revoked.borrow().contains(&token)) =>
            {
                self.close("its token was revoked", this)
            }
            ToNode::JoinResult(Ok(())) if !self.cluster.may_grant_leases() => {
                self.close("this server may no longer lead", this)
            }
            ToNode::ServersChanged => self.agent.send(ToAgent::Servers(self.cluster.servers())),
            ToNode::JoinResult(Ok(())) => {
                tracing::info!(node = this.mailbox.name(), shard = self.link.shard, "node joined");
                self.welcomed = true;
                self.cluster.node_connections.join(self.link.id, &this.mailbox);
                self.agent.send(ToAgent::Welcome {
                    lease,
                    servers: self.cluster.servers(),
                    shared: self.cluster.settings.shared,
                });
            }
            // The Agent closes the connection once it has read this; failing that, its silence does.
            ToNode::JoinResult(Err(Refusal { message, passing })) => {
                self.agent.send(ToAgent::Refused { message, passing })
            }
            ToNode::Dispatch(dispatches) => self.dispatch_all(dispatches.into(), this),
            ToNode::Rows(grant, Ok(rows)) => self.dispatch_with_rows(grant, &rows, this),
            ToNode::Rows(_, Err(error)) => self.close(&format!("cannot read a sweep's rows: {error}"), this),
            ToNode::Echo(bytes, reply) => {
                self.echoes.push_back((Instant::now(), Timestamp::now(), reply));
                self.agent.send(ToAgent::Echo(vec![0; bytes]));
            }
            ToNode::Filed(report) => self.on_filed(report),
            ToNode::CheckHeartbeat if self.silent_checks >= MISSED_HEARTBEATS => {
                self.close("its heartbeats stopped", this)
            }
            ToNode::CheckHeartbeat => {
                self.silent_checks += 1;
                this.mailbox.send_after(heartbeat_interval(lease), ToNode::CheckHeartbeat);
            }
            ToNode::Close(cause) => self.close(cause, this),
        }
    }

    fn recover(&mut self, this: &mut This<Self>) {
        self.close("its actor panicked", this);
    }
}
