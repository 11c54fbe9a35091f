//! The Queue's state machine. It owns the jobs and their tasks, who goes next, what users may hold, and which nodes exist.
//! It does no matching: the shards own the nodes' capacity, and propose where tasks go.
//!
//! The state lies in `parts/`. The files beside this one handle one kind of event each, by calling the parts in turn,
//! and `views/` answers questions without changing anything.
//!
//! Messages to shards may leave at once. A command to a node, or an answer to a client, may leave only when the batch
//! taken after it has been committed.

mod admin;
mod attempts;
mod auctions;
mod control;
mod dispatch;
mod edit;
mod gangs;
mod grants;
mod inventory;
mod membership;
mod memory;
mod output_limits;
mod parts;
mod ranking;
mod recalls;
mod reports;
mod reserving;
mod round;
mod steps;
mod submit;
mod views;

use std::sync::Arc;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;

use self::parts::accounting::Accounting;
use self::parts::allocations::{Allocations, SlotChange};
use self::parts::dependencies::Dependencies;
use self::parts::dispatcher::Dispatcher;
use self::parts::health::NodeHealth;
use self::parts::job_table::JobTable;
use self::parts::nodes::NodeRegistry;
pub use self::parts::nodes::TICK;
use self::parts::outbox::Outbox;
use self::parts::pending::PendingQueue;
use self::parts::quotas::Quotas;
use self::parts::reservations::Reservations;
use self::parts::shapes::Shapes;
use self::parts::shares::Shares;
use crate::messages::batch::{Batch, Change, Counters, Snapshot};
use crate::messages::negotiator::ToShard;
use crate::messages::node::Dispatch;
use crate::messages::wire::node::Command;
use crate::model::ids::NodeId;
use crate::model::policy::Policy;
use crate::model::time::Timestamp;

/// One round allots tasks of at most this many jobs to each shard.
pub const JOBS_PER_ROUND: usize = 256;

#[derive(Debug, Clone, Copy)]
pub struct QueueSettings {
    pub shards: usize,
    /// `JOBS_PER_ROUND`, except in the simulation. It bounds how far shards can reorder jobs.
    pub jobs_per_round: usize,
    pub lease: Duration,
    /// How long a node is benched at first.
    pub bench_time: Duration,
    /// The server serves other users than its own.
    pub shared: bool,
    pub seed: u64,
}

pub struct Queue {
    settings: QueueSettings,
    policy: Arc<Policy>,
    now: Timestamp,
    jobs: JobTable,
    dependencies: Dependencies,
    pending: PendingQueue,
    accounting: Accounting,
    nodes: NodeRegistry,
    health: NodeHealth,
    shapes: Shapes,
    allocations: Allocations,
    reservations: Reservations,
    dispatcher: Dispatcher,
    outbox: Outbox,
}

impl Queue {
    pub fn new(settings: QueueSettings, policy: Arc<Policy>, snapshot: Snapshot, now: Timestamp) -> Self {
        let mut dispatcher = Dispatcher::new(settings.shards, ChaCha8Rng::seed_from_u64(settings.seed));
        let counters = Counters {
            epoch: snapshot.counters.epoch + 1,
            fence: dispatcher.random_fence().0,
            // A client that follows output goes on after the last chunk that it has had, even across a restore from a backup.
            chunk: snapshot.counters.chunk.max(now.0.max(0) as u64),
            ..snapshot.counters
        };
        let quotas = Quotas::new(snapshot.caps, snapshot.output, &policy);
        let mut queue = Self {
            settings,
            now,
            jobs: JobTable::default(),
            dependencies: Dependencies::default(),
            pending: PendingQueue::default(),
            accounting: Accounting::new(quotas, Shares::new(&policy, snapshot.balances, now)),
            nodes: NodeRegistry::default(),
            health: NodeHealth::new(settings.bench_time, settings.shared),
            shapes: Shapes::default(),
            allocations: Allocations::default(),
            reservations: Reservations::default(),
            dispatcher,
            outbox: Outbox::new(counters),
            policy,
        };
        (0..settings.shards).for_each(|shard| queue.reset_shard(shard));
        snapshot.nodes.into_iter().for_each(|record| queue.restore_node(record));
        snapshot.jobs.into_iter().for_each(|stored| queue.restore_job(stored));
        queue.settle();
        queue
    }

    /// To be called before each event.
    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    pub fn epoch(&self) -> u64 {
        self.outbox.epoch()
    }

    /// Adds changes that do not concern scheduling to the next batch.
    pub fn record(&mut self, changes: Vec<Change>) {
        self.outbox.changes_mut().extend(changes);
    }

    /// While the Queue is paused it grants no task, because the store has no room for the result.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.dispatcher.set_paused(is_paused);
    }

    /// Does a bounded part of the work that is left over from events, and decides what to ask of the shards.
    pub fn take_shard_messages(&mut self) -> Vec<(usize, ToShard)> {
        self.stop_failing_job();
        self.follow_dependencies();
        self.update_shapes();
        self.dispatch();
        self.outbox.take_shard_messages()
    }

    /// Whether `take_shard_messages` has more to do, even without an event.
    pub fn is_behind(&self) -> bool {
        self.shapes.is_behind() || self.dependencies.is_behind() || self.jobs.is_behind() || self.dispatcher.is_due()
    }

    /// Whether a shard's next update is likely to lead to a grant, which could share the next commit.
    pub fn awaits_shard(&self) -> bool {
        self.dispatcher.awaits_shard()
    }

    /// Whether a question to the shards is open.
    pub fn is_asking_shards(&self) -> bool {
        self.dispatcher.is_asking()
    }

    /// All that has changed since the last call, and the commands that must wait for its commit.
    pub fn take_batch(&mut self) -> (Option<Batch>, Vec<Dispatch>) {
        self.accounting.shares.take_changes(self.now, self.outbox.changes_mut());
        for finished in self.jobs.take_changes(self.now, self.outbox.changes_mut()) {
            self.remove_job(finished);
        }
        let reallocated = self.allocations.take_reallocated();
        self.nodes.take_changes(reallocated, |node| self.allocations.used_on(node), self.outbox.changes_mut());
        self.outbox.take_batch(self.now)
    }

    pub fn needs_ticks(&self) -> bool {
        self.nodes.needs_ticks()
            || self.health.needs_ticks()
            || self.accounting.shares.needs_ticks()
            || self.dependencies.needs_ticks()
            || self.dispatcher.is_asking()
            || !self.reservations.is_empty()
    }

    /// To be called no sooner than [`TICK`] after the last call.
    pub fn tick(&mut self) {
        self.accounting.shares.tick(self.now);
        self.follow_maintenance();
        self.dependencies.end_deferrals(self.now);
        self.age_reservations();
        self.age_health();
        self.expire_leases();
        self.dispatcher.tick();
        self.act_on_answers();
        self.settle();
    }

    /// A command for a node that is not connected is dropped: its next inventory puts things right.
    fn command(&mut self, node: NodeId, command: Command) {
        let Some(connection) = &self.nodes[node].connection else { return };
        let job = match &command {
            Command::Grant(grant) => Some(self.jobs[grant.job].definition.clone()),
            _ => None,
        };
        self.outbox.tell_node(Dispatch { link: connection.link.id, command, job });
    }

    /// Passes a change in a run queue's slots on to its user's quotas and fair share.
    fn charge(&mut self, change: Option<SlotChange>) {
        if let Some(SlotChange { cost, slots, only_job }) = change {
            if let Some(job) = only_job {
                self.jobs.touch(job);
            }
            self.accounting.charge(&cost, slots, self.now);
            self.dispatcher.wake();
        }
    }
}
