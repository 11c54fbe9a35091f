//! The Agent: a node's end of the conversation with the server. It keeps the node's queue and lease, and hands tasks to
//! an [`Executor`]. It never waits for a task's file or process.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::mailbox::{Behaviour, Mailbox, This};
use super::meter::Meter;
use crate::agent::dial::{Backoff, dial, learn_servers};
use crate::agent::executor::{AgentMailbox, Executor};
use crate::agent::relay;
use crate::agent::state::{AgentState, GATHER_FOR};
use crate::exec::process::since_boot;
use crate::messages::agent::{JoinError, ToAgentActor, Welcomed};
use crate::messages::findings::VERSION;
use crate::messages::wire::hello::Join;
use crate::messages::wire::node::{Command, FromAgent, MISSED_HEARTBEATS, ToAgent, heartbeat_interval};
use crate::model::time::Timestamp;
use crate::net::connection::Duplex;
use crate::net::endpoint::Endpoint;
use crate::net::unix;

const OFFER_OUTPUT_AFTER: Duration = Duration::from_secs(1);
/// A node whose time is limited is likely to be paid for, so it does not wait for its server for longer.
const FORSAKEN_AFTER: Duration = Duration::from_secs(600);
/// How long a node that is leaving waits for the server to take its last words.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(5);

/// How many running tasks the shutdown interrupted, or why the Agent cannot go on.
pub type Ending = Result<usize, Failure>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Fatal(String),
    #[error("the agent panicked; the log above says where")]
    Panicked,
    #[error("the agent was told to restart")]
    Restarting,
}

pub struct Agent<E: Executor> {
    endpoint: Arc<Endpoint>,
    join: Join,
    state: AgentState,
    executor: E,
    server: Option<Server>,
    connections: u64,
    backoff: Backoff,
    /// The last trouble that was logged, so that a long outage is one line.
    trouble: Option<String>,
    ready: Option<oneshot::Sender<()>>,
    /// Known once the Agent has begun to leave.
    outcome: Option<Ending>,
    gathering: bool,
    /// When the timer goes off that is set for the expiry of prefetched tasks, as time since boot.
    expiry_timer: Option<Duration>,
    awaits_goodbye: bool,
    restarts_once_idle: bool,
    /// As of the last welcome.
    lease: Duration,
    /// When it last had a server, or else began.
    heard_at: Duration,
    ending: Option<oneshot::Sender<Ending>>,
}

struct Server {
    duplex: Duplex<FromAgent>,
    lease: Duration,
    shared: bool,
    unanswered: u32,
}

pub struct Started {
    /// The node has been admitted for the first time.
    pub ready: oneshot::Receiver<()>,
    pub ended: oneshot::Receiver<Ending>,
}

impl<E: Executor> Agent<E> {
    /// On the current Arbiter. It leaves the cluster when `stop` resolves.
    pub fn start(
        meter: Arc<Meter>,
        endpoint: Arc<Endpoint>,
        join: Join,
        state: AgentState,
        executor: E,
        stop: impl Future<Output = ()> + 'static,
    ) -> (AgentMailbox<E>, Started) {
        let (mailbox, unstarted) = Mailbox::new(&join.spec.name, meter);
        let ((ready, is_ready), (ending, ended)) = (oneshot::channel(), oneshot::channel());
        unstarted.start(Self {
            endpoint,
            join,
            state,
            executor,
            server: None,
            connections: 0,
            backoff: Backoff::default(),
            trouble: None,
            ready: Some(ready),
            outcome: None,
            gathering: false,
            expiry_timer: None,
            awaits_goodbye: false,
            restarts_once_idle: false,
            lease: Duration::ZERO,
            heard_at: since_boot(),
            ending: Some(ending),
        });
        mailbox.send(ToAgentActor::Connect);
        mailbox.send_when(stop.map(|()| ToAgentActor::Shutdown));
        (mailbox, Started { ready: is_ready, ended })
    }

    fn on_welcome(
        &mut self,
        Welcomed { connection, lease, shared, hello_at, fails_over }: Welcomed,
        this: &This<Self>,
    ) {
        if fails_over {
            self.backoff.prepare_to_fail_over();
        }
        self.connections += 1;
        let (number, inbox) = (self.connections, this.mailbox.clone());
        let duplex = connection.into_duplex(move |message| inbox.send(ToAgentActor::Server(number, message)));
        self.server = Some(Server { duplex, lease, shared, unanswered: 0 });
        self.lease = lease;
        self.executor.set_shared(shared);
        self.state.connected(lease, hello_at);
        if self.speaks() {
            tracing::info!(node = self.join.spec.name, "joined the cluster {}", self.endpoint);
        }
        self.trouble = None;
        this.mailbox.send(ToAgentActor::Beat(number));
    }

    /// Of simulated nodes, only every thousandth logs.
    fn speaks(&self) -> bool {
        !self.join.spec.simulated || ["-0", "000"].iter().any(|end| self.join.spec.name.ends_with(end))
    }

    fn on_server(&mut self, message: ToAgent, this: &This<Self>) {
        self.server.iter_mut().for_each(|server| server.unanswered = 0);
        match message {
            ToAgent::HeartbeatSeen(sent_at) => self.state.heartbeat_seen(sent_at),
            ToAgent::Define(job) => self.state.define(job),
            ToAgent::Rows(job, rows) => self.state.take_rows(job, rows),
            ToAgent::Forget(job) => self.state.forget(job),
            ToAgent::Echo(payload) => {
                self.server
                    .as_ref()
                    .inspect(|server| server.duplex.send(FromAgent::Echo(payload, Timestamp::now(), VERSION.into())));
            }
            ToAgent::OutputRefused => {
                self.state.outbox_mut().hold_output();
                this.mailbox.send_after(OFFER_OUTPUT_AFTER, ToAgentActor::OfferOutput);
            }
            ToAgent::Command(command @ Command::Extend(_)) => {
                self.state.obey(command, since_boot());
                self.reconnect("the server is stopping".into(), this);
            }
            ToAgent::Command(Command::StartHelper { user, group, ticket }) => {
                let changes_user = self.server.as_ref().is_some_and(|server| server.shared) && unix::own_uid() == 0;
                actix_rt::spawn(relay::connect_helper(
                    self.endpoint.clone(),
                    changes_user.then_some((user, group)),
                    ticket,
                ));
            }
            ToAgent::Command(command) => self.state.obey(command, since_boot()),
            ToAgent::Servers(servers) => learn_servers(&self.endpoint, servers),
            ToAgent::Welcome { .. } | ToAgent::Refused { .. } => {}
        }
    }

    fn beat(&mut self, this: &This<Self>) {
        let Some(server) = &mut self.server else { return };
        if server.unanswered >= MISSED_HEARTBEATS {
            return self.reconnect("the server has stopped answering".into(), this);
        }
        // Only a connection that has lasted starts the delays afresh.
        if server.unanswered == 0 && self.state.is_admitted() {
            self.backoff = Backoff::default();
        }
        server.unanswered += 1;
        server.duplex.send(FromAgent::Heartbeat(since_boot()));
        this.mailbox.send_after(heartbeat_interval(server.lease), ToAgentActor::Beat(self.connections));
    }

    fn reconnect(&mut self, trouble: String, this: &This<Self>) {
        if self.server.take().is_some() {
            self.connections += 1;
            self.state.disconnected();
            self.heard_at = since_boot();
        } else if self.join.spec.expires_at.is_some() && since_boot() > self.heard_at + FORSAKEN_AFTER {
            return self.leave(Some(format!(
                "no contact with the cluster {} for {FORSAKEN_AFTER:?}: {trouble}",
                self.endpoint
            )));
        }
        if self.trouble.as_ref() != Some(&trouble) && self.speaks() {
            tracing::warn!(
                node = self.join.spec.name,
                "no contact with the cluster {}: {trouble}; trying again",
                self.endpoint
            );
        }
        self.trouble = Some(trouble);
        this.mailbox.send_after(self.backoff.next_delay(), ToAgentActor::Connect);
    }

    /// Frozen tasks never end, and the server may be one that only the new binary can talk to. So after one more lease they
    /// are handed back.
    fn may_restart(&self) -> bool {
        let has_waited = self.server.is_none() && since_boot() > self.state.lease_end() + self.lease;
        self.state.is_idle() || (has_waited && self.state.freezes_all_tasks())
    }

    fn leave(&mut self, failure: Option<String>) {
        if self.outcome.is_none() {
            let interrupted = self.state.leave();
            self.outcome = Some(failure.map_or(Ok(interrupted), |cause| Err(Failure::Fatal(cause))));
        }
    }

    fn fail(&mut self, failure: Failure, this: &mut This<Self>) {
        self.outcome = Some(Err(failure));
        self.end(this);
    }

    fn end(&mut self, this: &mut This<Self>) {
        if let Some((sender, outcome)) = self.ending.take().zip(self.outcome.clone()) {
            let _ = sender.send(outcome);
        }
        this.stop();
    }
}

impl<E: Executor> Behaviour for Agent<E> {
    type Message = ToAgentActor<E::Event>;

    fn handle(&mut self, message: Self::Message, this: &mut This<Self>) {
        match message {
            ToAgentActor::Connect => {
                let (endpoint, join, first) = (self.endpoint.clone(), self.join.clone(), self.ready.is_some());
                this.mailbox.send_when(async move {
                    ToAgentActor::Dialled(dial(&endpoint, join).await.unwrap_or_else(|error| {
                        // The wrong certificate, protocol or user is a mistake in the set-up, unless it once worked.
                        let mistake =
                            matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::PermissionDenied);
                        Err(JoinError { message: error.to_string(), passing: !(mistake && first) })
                    }))
                });
            }
            ToAgentActor::Dialled(Ok(welcomed)) => self.on_welcome(welcomed, this),
            ToAgentActor::Dialled(Err(JoinError { message, passing: true })) => self.reconnect(message, this),
            ToAgentActor::Dialled(Err(JoinError { message, passing: false })) => {
                self.leave(Some(format!("cannot join the cluster {}: {message}", self.endpoint)));
            }
            ToAgentActor::Server(number, _) | ToAgentActor::Beat(number) | ToAgentActor::Loaded(number, _)
                if number != self.connections => {}
            ToAgentActor::Server(_, Ok(message)) => self.on_server(message, this),
            ToAgentActor::Server(_, Err(error)) => self.reconnect(error.to_string(), this),
            ToAgentActor::Beat(_) => self.beat(this),
            ToAgentActor::Loaded(_, Ok(report)) => {
                self.server.as_ref().inspect(|server| server.duplex.send(FromAgent::Report(report)));
            }
            ToAgentActor::Loaded(_, Err(error)) => {
                self.fail(Failure::Fatal(format!("cannot read the journal: {error}")), this)
            }
            ToAgentActor::Executor(event) => self.executor.handle(event, &mut self.state, &this.mailbox),
            ToAgentActor::ExpirePrefetched(set_for) => _ = self.expiry_timer.take_if(|timer| *timer == set_for),
            ToAgentActor::StopGathering => {
                self.gathering = false;
                self.state.outbox_mut().hurry();
            }
            ToAgentActor::OfferOutput => self.state.outbox_mut().release_output(),
            ToAgentActor::RestartOnceIdle => {
                self.restarts_once_idle = true;
                self.state.set_health_failure(Some("its agent restarts once its tasks have ended".into()));
            }
            ToAgentActor::Health(_) if self.restarts_once_idle => {}
            ToAgentActor::Health(health_failure) => self.state.set_health_failure(health_failure),
            ToAgentActor::LostGpus(lost) => self.state.set_lost_gpus(lost),
            ToAgentActor::Redescribe(labels, resources) => {
                let spec = &mut self.join.spec;
                let is_new = (&spec.labels, &spec.resources) != (&labels, &resources);
                (spec.labels, spec.resources) = (labels, resources);
                if is_new && self.server.is_some() {
                    self.reconnect("its labels or resources have changed".into(), this);
                }
            }
            ToAgentActor::Shutdown => {
                self.outcome.take_if(|outcome| matches!(outcome, Err(Failure::Restarting)));
                self.leave(None);
            }
            ToAgentActor::GoodbyeTimedOut => self.end(this),
        }
    }

    fn drained(&mut self, this: &mut This<Self>) {
        // Stops first: a task that is no longer this node's must hear so before it hears of a new lease.
        for (key, cause) in self.state.take_stops() {
            self.executor.stop(key, cause, &mut self.state, &this.mailbox);
        }
        if self.restarts_once_idle && self.outcome.is_none() && self.may_restart() {
            self.leave(None);
            self.outcome = Some(Err(Failure::Restarting));
        }
        let now = since_boot();
        while let Some(start) = self.state.next_start(now) {
            self.executor.start(start, &mut self.state, &this.mailbox);
        }
        if let Some(expiry) = self.state.expire_prefetched(now)
            && self.expiry_timer.is_none_or(|timer| expiry < timer)
        {
            self.expiry_timer = Some(expiry);
            this.mailbox.send_after(expiry - now, ToAgentActor::ExpirePrefetched(expiry));
        }
        self.state
            .take_runner_commands()
            .into_iter()
            .for_each(|(key, message)| self.executor.command_runner(key, message));
        self.executor.follow(&mut self.state, &this.mailbox);
        if let Some(server) = &self.server
            && let Some(report) = self.state.take_report()
        {
            if report.iter().any(|event| event.output_length().is_some()) {
                self.executor.load(report, self.connections, &this.mailbox);
            } else {
                server.duplex.send(FromAgent::Report(report));
            }
        }
        if self.server.is_some() && self.state.outbox().is_gathering() && !std::mem::replace(&mut self.gathering, true)
        {
            this.mailbox.send_after(GATHER_FOR, ToAgentActor::StopGathering);
        }
        if let Some(ready) = self.ready.take_if(|_| self.state.is_admitted()) {
            let _ = ready.send(());
        }
        if self.outcome.is_some() && self.state.is_idle() {
            if self.state.has_left() || self.server.is_none() {
                self.end(this);
            } else if !std::mem::replace(&mut self.awaits_goodbye, true) {
                this.mailbox.send_after(GOODBYE_TIMEOUT, ToAgentActor::GoodbyeTimedOut);
            }
        }
    }

    /// What runs is known nowhere else. So each runner kills its tree, and a new process takes over.
    fn recover(&mut self, this: &mut This<Self>) {
        self.fail(Failure::Panicked, this);
    }
}
