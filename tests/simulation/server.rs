//! The server's state machines, with the mailboxes between them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::disk::Disk;
use dunlin::messages::batch::Batch;
use dunlin::messages::node::Dispatch;
use dunlin::messages::shard::{FromShard, ToShard};
use dunlin::model::policy::Policy;
use dunlin::model::time::Timestamp;
use dunlin::sched::queue::{Queue, QueueSettings};
use dunlin::sched::shard::Shard;

pub const LEASE: Duration = Duration::from_secs(3);

pub fn timestamp(now: Duration) -> Timestamp {
    Timestamp(0).plus(now)
}

pub struct Server {
    pub queue: Queue,
    pub shards: Vec<Negotiator>,
    committing: Option<(Batch, Vec<Dispatch>)>,
}

pub struct Negotiator {
    shard: Shard,
    inbox: VecDeque<ToShard>,
    /// None says that it has crashed.
    outbox: VecDeque<Option<FromShard>>,
}

impl Server {
    pub fn start(disk: &Disk, policy: &Arc<Policy>, shards: usize, seed: u64, now: Duration) -> Self {
        let negotiator =
            |index| Negotiator { shard: Shard::new(index), inbox: VecDeque::new(), outbox: VecDeque::new() };
        let settings = QueueSettings { shards, lease: LEASE, bench_time: LEASE, shared: true, seed };
        let queue = Queue::new(settings, policy.clone(), disk.snapshot(), timestamp(now));
        Self { queue, shards: (0..shards).map(negotiator).collect(), committing: None }
    }

    /// Moves one message to or from the shard. Returns whether there was one.
    pub fn step_shard(&mut self, index: usize, to_queue_first: bool) -> bool {
        for (shard, message) in self.queue.take_shard_messages() {
            self.shards[shard].inbox.push_back(message);
        }
        let Negotiator { shard, inbox, outbox } = &mut self.shards[index];
        if (!to_queue_first || outbox.is_empty())
            && let Some(message) = inbox.pop_front()
        {
            outbox.extend(shard.handle(message).map(Some));
            if inbox.is_empty() {
                outbox.extend(shard.take_news().map(Some));
            }
            return true;
        }
        match outbox.pop_front() {
            Some(Some(message)) => self.queue.on_shard(message),
            Some(None) => self.queue.rebuild_shard(index),
            None => return self.queue.is_behind(),
        }
        true
    }

    pub fn crash_shard(&mut self, index: usize) {
        self.shards[index].shard = Shard::new(index);
        self.shards[index].outbox.push_back(None);
    }

    /// Begins or finishes a commit. Returns the commands that may leave, or None if there was nothing to do.
    pub fn step_store(&mut self, disk: &mut Disk) -> Option<Vec<Dispatch>> {
        if let Some((batch, dispatches)) = self.committing.take() {
            disk.apply(batch);
            return Some(dispatches);
        }
        match self.queue.take_batch() {
            (Some(batch), dispatches) => {
                self.committing = Some((batch, dispatches));
                Some(Vec::new())
            }
            (None, dispatches) => Some(dispatches).filter(|dispatches| !dispatches.is_empty()),
        }
    }
}
