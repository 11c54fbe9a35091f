//! The Queue actor: feeds the Queue's state machine, and holds back every answer until its commit.
//!
//! One batch is with the Store at a time, and the next carries all that happened meanwhile. After a panic or a failed
//! commit the Queue is rebuilt from the store, and nodes rejoin as they do after a restart.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::activity::Activity;
use super::mailbox::{Behaviour, Mailbox, This};
use super::negotiator::Negotiator;
use super::node::{NodeActor, ToNode};
use super::store::{AfterCommit, StoreActor, ToStore};
use super::supervisor::{Supervisor, ToSupervisor};
use crate::messages::batch::Snapshot;
use crate::messages::shard::FromShard;
use crate::messages::wire::hello::Join;
use crate::messages::wire::node::Event;
use crate::model::ids::{Digest, LinkId};
use crate::model::policy::Policy;
use crate::model::time::Timestamp;
use crate::sched::queue::{Dispatch, Link, Queue, QueueSettings, Refusal, TICK};
use crate::server::watches::Watches;

/// A commit waits for the shards, so that a submit or a result shares one with the grant that it allows; but no longer
/// than this for a shard that is stuck.
const OFFER_PATIENCE: Duration = Duration::from_millis(2);

/// For this long after a client was answered, results that nobody waits for are kept for its next request. Committed by
/// themselves, they would make that request wait for two syncs.
const LINGER: Duration = Duration::from_millis(10);

const PEEK_PATIENCE: Duration = Duration::from_millis(250);

/// A change that a session asks for. It returns the delivery of its answer.
type Operation = Box<dyn FnOnce(&mut Queue) -> AfterCommit + Send>;

pub type JoinReply = oneshot::Sender<Result<(), Refusal>>;

pub enum ToQueue {
    Operation(Activity, Operation),
    /// Answered at once, from a state that may be ahead of the store's.
    Peek(Activity, Box<dyn FnOnce(&Queue) + Send>),
    /// With its token, unless it is the server's own user.
    Join(Link, Box<Join>, Option<Digest>, Mailbox<NodeActor>, JoinReply),
    Revoked(Digest),
    Report(LinkId, Vec<Event>),
    Disconnected(LinkId),
    Shard(FromShard),
    ShardLost(usize),
    Committed {
        epoch: u64,
    },
    /// A commit was given up, so the state here is ahead of the store's.
    Rebuild,
    Tick {
        epoch: u64,
    },
    StopWaitingForOffer,
    StopLingering,
    /// Only so that what is pending goes out.
    Wake,
}

impl Mailbox<QueueActor> {
    /// Returns once the change is on disk, or None if that failed.
    pub async fn change<T: Send + 'static>(&self, change: impl FnOnce(&mut Queue) -> T + Send + 'static) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.send(ToQueue::Operation(
            Activity::of_caller(),
            Box::new(|queue| {
                let result = change(queue);
                Box::new(|| drop(reply.send(result)))
            }),
        ));
        answer.await.ok()
    }

    /// Without waiting for a commit, so what it sees may not be on disk yet.
    pub async fn look<T: Send + 'static>(&self, look: impl FnOnce(&Queue) -> T + Send + 'static) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        let answering = |queue: &Queue| {
            if !reply.is_closed() {
                let _ = reply.send(look(queue));
            }
        };
        self.send(ToQueue::Peek(Activity::of_caller(), Box::new(answering)));
        answer.await.ok()
    }

    /// For what only adorns an answer: None unless the Queue is quick to reply.
    pub async fn peek<T: Send + 'static>(&self, look: impl FnOnce(&Queue) -> T + Send + 'static) -> Option<T> {
        tokio::time::timeout(PEEK_PATIENCE, self.look(look)).await.ok()?
    }
}

pub struct Peers {
    pub store: Mailbox<StoreActor>,
    pub negotiators: Vec<Mailbox<Negotiator>>,
    pub supervisor: Mailbox<Supervisor>,
    pub watches: Arc<Watches>,
}

pub struct QueueActor {
    queue: Queue,
    settings: QueueSettings,
    peers: Peers,
    nodes: HashMap<LinkId, Mailbox<NodeActor>>,
    /// Waiting for the next batch.
    after_commit: Vec<AfterCommit>,
    committing: bool,
    /// Whether the batch that is with the Store answers a client, and when one last did.
    answering: bool,
    answered_at: Option<Instant>,
    lingering: bool,
    /// Whether the next batch may wait for an offer. It does so once at most.
    may_wait: bool,
    timing_offer: bool,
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
            answering: false,
            answered_at: None,
            lingering: false,
            may_wait: true,
            timing_offer: false,
            ticking: false,
        }
    }

    fn join(&mut self, link: Link, join: Join, token: Option<Digest>, node: Mailbox<NodeActor>, reply: JoinReply) {
        let verdict = self.queue.join(link, join, token).map(|replaced| {
            if let Some(old) = replaced.and_then(|old| self.nodes.remove(&old)) {
                old.send(ToNode::Close("a newer connection replaced it"));
            }
            self.nodes.insert(link.id, node);
        });
        self.after_commit.push(Box::new(move || drop(reply.send(verdict))));
    }

    fn lingers(&mut self, this: &This<Self>) -> bool {
        let is_unhurried = self.after_commit.is_empty() && self.queue.has_only_results();
        let until = self.answered_at.filter(|_| is_unhurried).map(|at| at + LINGER);
        let Some(until) = until.filter(|until| Instant::now() < *until && self.peers.watches.are_none()) else {
            return false;
        };
        if !std::mem::replace(&mut self.lingering, true) {
            let watches = self.peers.watches.clone();
            this.mailbox.send_when(async move {
                let _ = tokio::time::timeout_at(until.into(), watches.subscribed.notified()).await;
                ToQueue::StopLingering
            });
        }
        true
    }

    fn commit(&mut self) {
        let (batch, dispatches) = self.queue.take_batch();
        let held = self.queue.jobs_with_held_output();
        self.peers.watches.held_output.send_if_modified(|known| std::mem::replace(known, held) != *known);
        self.answering = !self.after_commit.is_empty();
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
            ToQueue::Operation(_, operation) => self.after_commit.push(operation(&mut self.queue)),
            ToQueue::Peek(_, look) => look(&self.queue),
            ToQueue::Revoked(token) => {
                let nodes = self.queue.links_with(token).into_iter().filter_map(|link| self.nodes.get(&link));
                nodes.for_each(|node| node.send(ToNode::Close("its token was revoked")));
            }
            ToQueue::Join(link, join, token, node, reply) => self.join(link, *join, token, node, reply),
            ToQueue::Report(link, events) => self.queue.on_report(link, events),
            ToQueue::Disconnected(link) => {
                self.nodes.remove(&link);
                self.queue.disconnect(link);
            }
            ToQueue::Shard(message) => {
                self.may_wait &= message.placed.is_none();
                self.queue.on_shard(message);
            }
            ToQueue::ShardLost(shard) => self.queue.rebuild_shard(shard),
            ToQueue::Committed { epoch } | ToQueue::Tick { epoch } if epoch != self.queue.epoch() => {}
            ToQueue::Committed { .. } => {
                self.committing = false;
                self.answered_at = self.answering.then(Instant::now);
            }
            ToQueue::StopLingering => self.lingering = false,
            ToQueue::Rebuild => self.recover(this),
            ToQueue::Tick { .. } => {
                self.ticking = false;
                self.queue.tick();
            }
            ToQueue::StopWaitingForOffer => (self.timing_offer, self.may_wait) = (false, false),
            ToQueue::Wake => {}
        }
    }

    fn activity(message: &ToQueue) -> Activity {
        match message {
            ToQueue::Operation(activity, _) | ToQueue::Peek(activity, _) => activity.clone(),
            ToQueue::Report(_, events) => Activity::for_job("nodes' reports", events.iter().find_map(Event::job)),
            ToQueue::Shard(answer) => {
                Activity::for_job("placements", answer.placed.iter().flatten().next().map(|placed| placed.job))
            }
            ToQueue::Join(..) | ToQueue::Disconnected(_) | ToQueue::Revoked(_) => {
                Activity::plain("nodes joining and leaving")
            }
            _ => Activity::plain("scheduling"),
        }
    }

    fn drained(&mut self, this: &mut This<Self>) {
        for (shard, message) in self.queue.take_shard_messages() {
            self.peers.negotiators[shard].send(message);
        }
        if self.queue.is_behind() {
            this.mailbox.send_when(async { ToQueue::Wake });
        }
        if self.queue.needs_ticks() && !std::mem::replace(&mut self.ticking, true) {
            this.mailbox.send_after(TICK, ToQueue::Tick { epoch: self.queue.epoch() });
        }
        if self.committing || self.lingers(this) {
            return;
        }
        if !(self.may_wait && self.queue.awaits_shard()) {
            self.commit();
        } else if !std::mem::replace(&mut self.timing_offer, true) {
            this.mailbox.send_after(OFFER_PATIENCE, ToQueue::StopWaitingForOffer);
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
                (self.committing, self.ticking, self.timing_offer) = (false, false, false);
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
