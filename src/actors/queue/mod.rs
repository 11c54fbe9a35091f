//! The Queue actor: feeds the Queue's state machine, and holds back every answer until its commit.
//!
//! One batch is with the Store at a time, and the next carries all that happened meanwhile. After a panic or a failed
//! commit the Queue is rebuilt from the store, and nodes rejoin as they do after a restart.

mod requests;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::mailbox::{Behaviour, Mailbox, This};
use crate::messages::activity::Activity;
use crate::messages::batch::Snapshot;
use crate::messages::negotiator::{Answer, ShardEvent, ShardUpdate, ToNegotiator};
use crate::messages::node::{Dispatch, Link, Refusal, ToNode};
use crate::messages::queue::{QueueRequest, Reply, ToQueue};
use crate::messages::store::{AfterCommit, ToStore};
use crate::messages::supervisor::ToSupervisor;
use crate::messages::why::Waiting;
use crate::messages::wire::hello::Join;
use crate::messages::wire::node::Event;
use crate::model::ids::{Digest, JobId, LinkId};
use crate::model::policy::Policy;
use crate::model::time::Timestamp;
use crate::sched::queue::{Queue, QueueSettings, TICK};
use crate::server::watches::Watches;

/// A commit waits for the shards, so that a submit or a result shares one with the grant that it allows; but no longer
/// than this for a shard that is stuck.
const SHARD_PATIENCE: Duration = Duration::from_millis(2);
/// `why` goes without the snapshot of a shard that takes longer than this.
const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(1);

pub struct Peers {
    pub store: Mailbox<ToStore>,
    pub negotiators: Vec<Mailbox<ToNegotiator>>,
    pub supervisor: Mailbox<ToSupervisor>,
    pub watches: Arc<Watches>,
}

pub struct QueueActor {
    queue: Queue,
    settings: QueueSettings,
    peers: Peers,
    nodes: HashMap<LinkId, Mailbox<ToNode>>,
    /// Waiting for the next batch.
    after_commit: Vec<AfterCommit>,
    committing: bool,
    /// Whether the next batch may wait for the shards. It waits for one round of placements at most.
    may_wait: bool,
    is_timing_shards: bool,
    ticking: bool,
}

impl QueueActor {
    pub fn new(settings: QueueSettings, policy: Arc<Policy>, snapshot: Snapshot, peers: Peers) -> Self {
        Self {
            queue: Queue::new(settings, policy, snapshot, Timestamp::now()),
            settings,
            peers,
            nodes: HashMap::new(),
            after_commit: Vec::new(),
            committing: false,
            may_wait: true,
            is_timing_shards: false,
            ticking: false,
        }
    }

    fn join(
        &mut self,
        link: Link,
        join: Join,
        token: Option<Digest>,
        node: Mailbox<ToNode>,
        reply: Reply<Result<(), Refusal>>,
    ) {
        let result = self.queue.join(link, join, token).map(|replaced| {
            if let Some(old) = replaced.and_then(|old| self.nodes.remove(&old)) {
                old.send(ToNode::Close("a newer connection replaced it"));
            }
            self.nodes.insert(link.id, node);
        });
        self.after_commit.push(Box::new(move || drop(reply.send(result))));
    }

    fn on_shard(&mut self, update: ShardUpdate) {
        let mut has_placed = false;
        for event in &update.events {
            match event {
                ShardEvent::Disconnected(link) => _ = self.nodes.remove(link),
                ShardEvent::Answer(_, Answer::Placed { .. } | Answer::Prepared(_)) => has_placed = true,
                _ => {}
            }
        }
        self.queue.on_shard(update);
        if has_placed && !self.queue.is_asking_shards() {
            self.may_wait = false;
        }
    }

    /// Asks the shards about the job's nodes, and then sends the request again with their answers.
    fn gather_snapshots(&self, activity: Activity, job: JobId, reply: Reply<Option<Waiting>>, this: &This<Self>) {
        let mut answers = Vec::new();
        if let Some(shape) = self.queue.shape_to_explain(job) {
            for negotiator in &self.peers.negotiators {
                let (reply, answer) = oneshot::channel();
                negotiator.send(ToNegotiator::Snapshot(shape.clone(), reply));
                answers.push(tokio::time::timeout(SNAPSHOT_PATIENCE, answer));
            }
        }
        this.mailbox.send_when(async move {
            let in_time = join_all(answers).await.into_iter().filter_map(|answer| answer.ok()?.ok());
            ToQueue::Request(activity, QueueRequest::Why { job, snapshots: Some(in_time.flatten().collect()), reply })
        });
    }

    fn commit(&mut self) {
        let (batch, dispatches) = self.queue.take_batch();
        let held = self.queue.jobs_with_held_output();
        self.peers.watches.held_output.send_if_modified(|known| std::mem::replace(known, held) != *known);
        let mut after_commit = std::mem::take(&mut self.after_commit);
        let mut by_link: HashMap<LinkId, Vec<Dispatch>> = HashMap::new();
        dispatches.into_iter().for_each(|dispatch| by_link.entry(dispatch.link).or_default().push(dispatch));
        for (link, dispatches) in by_link {
            if let Some(node) = self.nodes.get(&link).cloned() {
                after_commit.push(Box::new(move || node.send(ToNode::Dispatch(dispatches))));
            }
        }
        self.may_wait = true;
        self.committing = batch.is_some();
        match batch {
            Some(batch) => self.peers.store.send(ToStore::Commit(batch, after_commit)),
            None => after_commit.into_iter().for_each(|action| action()),
        }
    }
}

impl Behaviour for QueueActor {
    type Message = ToQueue;

    fn handle(&mut self, message: ToQueue, this: &mut This<Self>) {
        self.queue.set_time(Timestamp::now());
        match message {
            ToQueue::Request(activity, QueueRequest::Why { job, snapshots: None, reply }) => {
                self.gather_snapshots(activity, job, reply, this)
            }
            ToQueue::Request(_, request) => self.after_commit.push(requests::carry_out(&mut self.queue, request)),
            ToQueue::Query(_, query) => requests::answer(&self.queue, query),
            ToQueue::Revoked(token) => {
                let nodes = self.queue.links_with(token).into_iter().filter_map(|link| self.nodes.get(&link));
                nodes.for_each(|node| node.send(ToNode::Close("its token was revoked")));
            }
            ToQueue::Join(link, join, token, node, reply) => self.join(link, *join, token, node, reply),
            ToQueue::Shard(update) => self.on_shard(update),
            ToQueue::ShardLost(shard) => {
                for link in self.queue.rebuild_shard(shard) {
                    if let Some(node) = self.nodes.remove(&link) {
                        node.send(ToNode::Close("its shard restarted"));
                    }
                }
            }
            ToQueue::Committed { epoch } | ToQueue::Tick { epoch } if epoch != self.queue.epoch() => {}
            ToQueue::Committed { .. } => self.committing = false,
            ToQueue::Rebuild => self.recover(this),
            ToQueue::Tick { .. } => {
                self.ticking = false;
                self.queue.tick();
            }
            ToQueue::StopWaitingForShards => (self.is_timing_shards, self.may_wait) = (false, false),
            ToQueue::Wake => {}
        }
    }

    fn activity(message: &ToQueue) -> Activity {
        match message {
            ToQueue::Request(activity, _) | ToQueue::Query(activity, _) => activity.clone(),
            ToQueue::Shard(update) => {
                let reported = update.events.iter().find_map(|event| match event {
                    ShardEvent::Report(_, events) => events.iter().find_map(Event::job),
                    _ => None,
                });
                Activity::for_job(if reported.is_some() { "nodes' reports" } else { "placements" }, reported)
            }
            ToQueue::Join(..) | ToQueue::Revoked(_) => Activity::plain("nodes joining and leaving"),
            _ => Activity::plain("scheduling"),
        }
    }

    fn drained(&mut self, this: &mut This<Self>) {
        for (shard, message) in self.queue.take_shard_messages() {
            self.peers.negotiators[shard].send(ToNegotiator::Shard(message));
        }
        if self.queue.is_behind() {
            this.mailbox.send_when(async { ToQueue::Wake });
        }
        if self.queue.needs_ticks() && !std::mem::replace(&mut self.ticking, true) {
            this.mailbox.send_after(TICK, ToQueue::Tick { epoch: self.queue.epoch() });
        }
        if self.committing {
            return;
        }
        if !(self.may_wait && self.queue.awaits_shard()) {
            self.commit();
        } else if !std::mem::replace(&mut self.is_timing_shards, true) {
            this.mailbox.send_after(SHARD_PATIENCE, ToQueue::StopWaitingForShards);
        }
    }

    fn recover(&mut self, this: &mut This<Self>) {
        self.after_commit.clear();
        self.nodes.drain().for_each(|(_, node)| node.send(ToNode::Close("the queue restarted")));
        let (reply, loaded) = mpsc::channel();
        self.peers.store.send(ToStore::Load(reply));
        // Blocking is right here: no message can be handled without the state.
        match loaded
            .recv()
            .map_err(|error| error.to_string())
            .and_then(|loaded| loaded.map_err(|error| error.to_string()))
        {
            Ok(mut snapshot) => {
                snapshot.counters.epoch = snapshot.counters.epoch.max(self.queue.epoch());
                self.queue = Queue::new(
                    QueueSettings { seed: rand::random(), ..self.settings },
                    self.queue.policy().clone(),
                    snapshot,
                    Timestamp::now(),
                );
                (self.committing, self.ticking, self.is_timing_shards) = (false, false, false);
                self.peers.supervisor.send(ToSupervisor::Restarted(this.mailbox.name().into()));
                this.mailbox.send(ToQueue::Wake);
            }
            Err(error) => {
                self.peers.supervisor.send(ToSupervisor::Fatal(format!("cannot read the store again: {error}")));
                this.stop();
            }
        }
    }
}
