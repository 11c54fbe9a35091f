//! The Queue's state: jobs, the standing of their tasks, and who goes next.
//!
//! Messages to shards may leave at once. A command to a node, or an answer to a client, may leave only when the batch
//! taken after it has been committed.

mod additions;
mod administration;
mod calls;
mod census;
mod control;
mod crews;
mod demand;
mod edits;
mod gangs;
mod grants;
mod graph;
mod intake;
mod job;
mod listings;
mod member;
mod membership;
mod offers;
mod order;
mod output_holds;
mod precedents;
mod preemption;
mod quotas;
mod ranking;
mod reports;
mod reservations;
mod seats;
mod shapes;
mod shares;
mod sizes;
mod successors;
mod suspicion;
mod timeline;
mod why;
mod withheld;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rustc_hash::FxHashMap;

use self::graph::Graph;
use self::intake::Environments;
use self::job::Job;
use self::member::Member;
pub use self::membership::TICK;
use self::offers::ShardView;
use self::order::{Entry, Order};
use self::precedents::Precedent;
use self::quotas::Quotas;
use self::reservations::{Effort, Reservation};
use self::shapes::Shapes;
use self::shares::{ShareId, Shares};
use self::successors::Succession;
use crate::messages::batch::{Batch, Change, Counters, Snapshot};
use crate::messages::node::Dispatch;
use crate::messages::shard::ToShard;
use crate::messages::wire::node::Command;
use crate::model::ids::{JobId, LinkId, NodeId, ShapeId};
use crate::model::node::NodeRecord;
use crate::model::policy::Policy;
use crate::model::target::Selection;
use crate::model::time::Timestamp;

/// How many jobs get a new shape in one slice.
const RESHAPED_AT_ONCE: usize = 512;

#[derive(Debug, Clone, Copy)]
pub struct QueueSettings {
    pub shards: usize,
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
    counters: Counters,
    /// Unfinished jobs, and those that finished since the last batch.
    jobs: FxHashMap<JobId, Box<Job>>,
    environments: Environments,
    graph: Graph,
    order: Order,
    /// How often a job has become ready.
    arrivals: u64,
    shares: Shares,
    quotas: Quotas,
    shapes: Shapes,
    /// Jobs that have reached their `--max-failures`, and what is left to cancel of each.
    failing: BTreeMap<JobId, Selection>,
    /// Jobs that need a new shape: their owner has been given nodes, or their next task needs other memory.
    misshapen: BTreeSet<JobId>,
    reservations: BTreeMap<NodeId, Reservation>,
    /// Reserved nodes on which something has changed.
    disturbed: BTreeSet<NodeId>,
    /// Shapes for which reserving again is of no use for now: they have theirs, or no node is to be had.
    planned: BTreeSet<ShapeId>,
    unplannable: BTreeSet<ShapeId>,
    reserving: Effort,
    preempting: Effort,
    /// Shapes that preemption has looked at, in a sweep that it has not finished.
    swept: BTreeSet<ShapeId>,
    /// Jobs that have opted in, and hold slots.
    preemptible: BTreeSet<JobId>,
    /// Nodes whose maintenance has yet to begin or to end.
    windows: BTreeSet<NodeId>,
    /// Jobs with prefetched tasks.
    prefetching: BTreeSet<JobId>,
    /// Recalls that have not been answered, and whether a tick has passed since.
    recalls: BTreeMap<(JobId, NodeId), bool>,
    /// Lanes for which no prefetched task has been recalled, since there seemed to be room for them.
    deferred_recalls: BTreeSet<Entry>,
    successions: BTreeMap<NodeId, Succession>,
    precedents: FxHashMap<ShareId, Precedent>,
    members: BTreeMap<NodeId, Member>,
    by_name: HashMap<String, NodeId>,
    by_link: FxHashMap<LinkId, NodeId>,
    /// Nodes out of contact, and the ticks left until their tasks are taken back.
    away: BTreeMap<NodeId, u32>,
    /// Jobs that avoid some node.
    avoiding: BTreeSet<JobId>,
    /// Nodes that are benched, or running their probe.
    on_trial: BTreeSet<NodeId>,
    /// Nodes that have been told to keep a job's output back.
    output_holds: BTreeSet<(JobId, NodeId)>,
    /// No task is granted while the store has no room for its result.
    paused: bool,
    shards: Vec<ShardView>,
    /// Whether demand or room has changed since offers were last made.
    worth_offering: bool,
    rng: ChaCha8Rng,
    changes: Vec<Change>,
    changed_jobs: BTreeSet<JobId>,
    changed_nodes: BTreeSet<NodeId>,
    to_shards: Vec<(usize, ToShard)>,
    to_nodes: Vec<Dispatch>,
}

impl Queue {
    pub fn new(settings: QueueSettings, policy: Arc<Policy>, snapshot: Snapshot, now: Timestamp) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(settings.seed);
        // Fences are only ever compared for equality. Starting them anywhere keeps those of this run apart from any that
        // a node has from another cluster, or from after the backup that this store was restored from.
        let fence = rng.random_range(0..1 << 46);
        // A client that follows output goes on after the last chunk that it has had, even across a restore from a backup.
        let chunk = snapshot.counters.chunk.max(now.0.max(0) as u64);
        let counters = Counters { epoch: snapshot.counters.epoch + 1, fence, chunk, ..snapshot.counters };
        let mut queue = Self {
            settings,
            counters,
            jobs: FxHashMap::default(),
            environments: Environments::default(),
            graph: Graph::default(),
            order: Order::default(),
            arrivals: 0,
            shares: Shares::new(&policy, snapshot.balances, now),
            quotas: Quotas::new(snapshot.caps, snapshot.output, &policy),
            shapes: Shapes::default(),
            failing: BTreeMap::new(),
            misshapen: BTreeSet::new(),
            reservations: BTreeMap::new(),
            disturbed: BTreeSet::new(),
            planned: BTreeSet::new(),
            unplannable: BTreeSet::new(),
            reserving: Effort::default(),
            preempting: Effort::default(),
            swept: BTreeSet::new(),
            preemptible: BTreeSet::new(),
            windows: BTreeSet::new(),
            policy,
            now,
            prefetching: BTreeSet::new(),
            recalls: BTreeMap::new(),
            deferred_recalls: BTreeSet::new(),
            successions: BTreeMap::new(),
            precedents: FxHashMap::default(),
            members: BTreeMap::new(),
            by_name: HashMap::new(),
            by_link: FxHashMap::default(),
            away: BTreeMap::new(),
            avoiding: BTreeSet::new(),
            on_trial: BTreeSet::new(),
            output_holds: BTreeSet::new(),
            paused: false,
            shards: vec![ShardView::default(); settings.shards],
            worth_offering: false,
            rng,
            changes: Vec::new(),
            changed_jobs: BTreeSet::new(),
            changed_nodes: BTreeSet::new(),
            to_shards: (0..settings.shards).map(|shard| (shard, ToShard::Reset { epoch: counters.epoch })).collect(),
            to_nodes: Vec::new(),
        };
        snapshot.nodes.into_iter().for_each(|record| queue.restore_node(record));
        snapshot.jobs.into_iter().for_each(|stored| queue.restore_job(stored));
        queue
    }

    /// Comes before each event.
    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Adds changes that do not concern scheduling to the next batch.
    pub fn record(&mut self, changes: Vec<Change>) {
        self.changes.extend(changes);
    }

    pub fn set_paused(&mut self, paused: bool) {
        if std::mem::replace(&mut self.paused, paused) != paused {
            self.worth_offering = true;
        }
    }

    pub fn epoch(&self) -> u64 {
        self.counters.epoch
    }

    pub fn take_shard_messages(&mut self) -> Vec<(usize, ToShard)> {
        self.stop_failing_job();
        self.spread_news();
        self.catch_up();
        if self.worth_offering && !self.paused {
            self.disturbed.clone().into_iter().for_each(|node| self.review(node));
            self.update_levels();
            self.make_deferred_recalls();
            if !self.order.is_empty() {
                self.preempt();
                self.make_offers();
            }
            self.worth_offering = !self.disturbed.is_empty();
        }
        std::mem::take(&mut self.to_shards)
    }

    /// Whether `take_shard_messages` has more to do, even without an event.
    pub fn is_behind(&self) -> bool {
        self.shapes.is_behind()
            || self.graph.is_behind()
            || !self.failing.is_empty()
            || !self.misshapen.is_empty()
            || (self.worth_offering && !self.paused)
    }

    /// One slice of working out which nodes jobs may use.
    fn catch_up(&mut self) {
        if self.shapes.is_behind() {
            let (flipped, any_changed) = self.shapes.catch_up(&self.members);
            for shape in flipped {
                self.order.set_feasible(shape, self.shapes[shape].is_feasible());
                self.arrivals += 1;
            }
            if any_changed {
                self.forget_refusals(None);
                self.reservations.keys().copied().collect::<Vec<_>>().into_iter().for_each(|node| self.disturb(node));
            }
            self.worth_offering = true;
        }
        for _ in 0..RESHAPED_AT_ONCE {
            let Some(id) = self.misshapen.pop_first() else { return };
            self.reshape(id);
        }
    }

    /// All that changed since the last call, and the commands that must wait for its commit.
    pub fn take_batch(&mut self) -> (Option<Batch>, Vec<Dispatch>) {
        self.follow_precedents();
        self.line_up_successors();
        let (mut changes, now) = (std::mem::take(&mut self.changes), self.now);
        self.shares.take_changes(now, &mut changes);
        for id in std::mem::take(&mut self.changed_jobs) {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let before = changes.len();
            changes.extend(job.tasks.take_changes().map(|(first, range)| Change::Range { job: id, first, range }));
            let gangs = std::mem::take(&mut job.changed_crews).into_iter();
            changes.extend(gangs.map(|fence| Change::Gang(id, fence, job.gangs.get(&fence).cloned().map(Box::new))));
            let (counts, finished_at) = (job.tasks.counts(), job.has_finished().then_some(now));
            if std::mem::take(&mut job.has_new_intake) || changes.len() > before {
                let (spec, started_at) = (&job.definition.spec, job.started_at);
                changes.push(Change::Progress { job: id, state: spec.state(counts), counts, started_at, finished_at });
                changes.extend(
                    finished_at
                        .filter(|_| spec.on_end.is_some() || spec.has_logs())
                        .map(|_| Change::Notice(id, now, None)),
                );
            }
            let captured = job.output_bytes - std::mem::replace(&mut job.stored_output_bytes, job.output_bytes);
            changes.extend((captured > 0).then_some(Change::Captured(id, captured)));
            self.count_queued(id);
            if finished_at.is_some() {
                self.remove_job(id);
            }
        }
        for id in std::mem::take(&mut self.changed_nodes) {
            changes.push(match self.members.get(&id) {
                Some(member) => {
                    Change::Node(Box::new(NodeRecord { used: member.site.used.clone(), ..member.record.clone() }))
                }
                None => Change::NodeForgotten(id),
            });
        }
        let batch = (!changes.is_empty()).then(|| {
            self.counters.sequence += 1;
            Batch { counters: self.counters, at: now, changes }
        });
        (batch, std::mem::take(&mut self.to_nodes))
    }

    /// Dropped if the node is not connected: its next inventory puts things right.
    fn command(&mut self, node: NodeId, command: Command) {
        let job = match &command {
            Command::Grant(grant) => Some(self.jobs[&grant.job].definition.clone()),
            _ => None,
        };
        if let Some(link) = self.members[&node].link {
            self.to_nodes.push(Dispatch { link: link.id, command, job });
        }
    }

    fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a job stays in the queue while anything refers to it")
    }

    fn member_mut(&mut self, id: NodeId) -> &mut Member {
        self.members.get_mut(&id).expect("a node stays a member while anything refers to it")
    }
}
