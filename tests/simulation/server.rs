//! The server's state machines, with the mailboxes between them. Every message passes through the codec.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use dunlin::messages::batch::Batch;
use dunlin::messages::negotiator::{Question, ShardUpdate, ToShard};
use dunlin::messages::node::Dispatch;
use dunlin::messages::wire::codec;
use dunlin::model::ids::LinkId;
use dunlin::model::policy::Policy;
use dunlin::model::time::Timestamp;
use dunlin::sched::negotiator::Shard;
use dunlin::sched::queue::{Queue, QueueSettings};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::disk::Disk;

pub const LEASE: Duration = Duration::from_secs(3);

pub fn timestamp(now: Duration) -> Timestamp {
    Timestamp(0).plus(now)
}

pub fn through_codec<T: Serialize + DeserializeOwned>(message: T) -> T {
    codec::decode(&codec::encode(&message).unwrap()).unwrap()
}

pub struct Server {
    pub queue: Queue,
    pub shards: Vec<Negotiator>,
    now: Timestamp,
    committing: Option<(Batch, Vec<Dispatch>)>,
    /// Connections that the server has closed, because their shard crashed.
    pub closed: Vec<LinkId>,
    /// The most shards that have had allotments in their mailboxes at one time.
    pub most_shards_at_work: usize,
}

pub struct Negotiator {
    pub shard: Shard,
    inbox: VecDeque<ToShard>,
    /// None says that it has crashed.
    outbox: VecDeque<Option<ShardUpdate>>,
    pub is_stuck: bool,
}

impl Server {
    pub fn start(disk: &Disk, policy: &Arc<Policy>, settings: QueueSettings, now: Duration) -> Self {
        let negotiator = |index| Negotiator {
            shard: Shard::new(index),
            inbox: VecDeque::new(),
            outbox: VecDeque::new(),
            is_stuck: false,
        };
        Self {
            queue: Queue::new(settings, policy.clone(), disk.snapshot(), timestamp(now)),
            shards: (0..settings.shards).map(negotiator).collect(),
            now: timestamp(now),
            committing: None,
            closed: Vec::new(),
            most_shards_at_work: 0,
        }
    }

    pub fn set_time(&mut self, now: Duration) {
        self.now = timestamp(now);
        self.queue.set_time(self.now);
    }

    pub fn tell_shard(&mut self, index: usize, message: ToShard) {
        self.shards[index].inbox.push_back(through_codec(message));
    }

    /// What the Queue actor does whenever its mailbox is empty.
    pub fn drain_queue(&mut self) {
        let messages = self.queue.take_shard_messages();
        let has_allotments = |message: &ToShard| matches!(message, ToShard::Ask(_, Question::Place(_)));
        let is_round = messages.iter().any(|(_, message)| has_allotments(message));
        messages.into_iter().for_each(|(shard, message)| self.tell_shard(shard, message));
        if is_round {
            let at_work = self.shards.iter().filter(|shard| shard.inbox.iter().any(has_allotments)).count();
            self.most_shards_at_work = self.most_shards_at_work.max(at_work);
        }
    }

    /// Moves one message to or from the shard. Returns whether there was one.
    pub fn step_shard(&mut self, index: usize, to_queue_first: bool) -> bool {
        let Negotiator { shard, inbox, outbox, is_stuck } = &mut self.shards[index];
        if (!to_queue_first || outbox.is_empty())
            && !*is_stuck
            && let Some(message) = inbox.pop_front()
        {
            shard.handle(message, self.now);
            if inbox.is_empty() || to_queue_first {
                outbox.extend(shard.take_update().map(|update| Some(through_codec(update))));
            }
            return true;
        }
        match outbox.pop_front() {
            Some(Some(update)) => self.queue.on_shard(update),
            Some(None) => self.closed.extend(self.queue.rebuild_shard(index)),
            None => return false,
        }
        true
    }

    pub fn crash_shard(&mut self, index: usize) {
        self.shards[index].shard = Shard::new(index);
        self.shards[index].outbox.push_back(None);
    }

    /// Begins or finishes a commit. Returns the commands that may leave, or None if there was nothing to do.
    pub fn step_store(&mut self, disk: &mut Disk, waits_for_shards: bool) -> Option<Vec<Dispatch>> {
        if let Some((batch, dispatches)) = self.committing.take() {
            disk.apply(batch);
            return Some(dispatches);
        }
        if waits_for_shards && self.queue.awaits_shard() {
            return None;
        }
        match self.queue.take_batch() {
            (Some(batch), dispatches) => {
                self.committing = Some((batch, dispatches));
                Some(Vec::new())
            }
            (None, dispatches) => Some(dispatches).filter(|dispatches| !dispatches.is_empty()),
        }
    }

    /// With no message on its way, the Queue has charged for just what the shards have given out.
    pub fn assert_shards_agree(&self) {
        if self.shards.iter().all(|shard| !shard.is_stuck) {
            let of_shards = self.shards.iter().flat_map(|negotiator| negotiator.shard.check_invariants());
            assert_eq!(self.queue.check_invariants(), of_shards.collect(), "slots and tasks, by link");
        }
    }
}
