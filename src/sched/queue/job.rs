//! One unfinished job: its tasks, and the slots that it holds on nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::gangs::Muster;
use super::graph::Conditions;
use super::order::Entry;
use super::quotas::Draws;
use super::sizes::Lineup;
use super::suspicion::Track;
use crate::model::dependency::Fate;
use crate::model::gang::GangAllocation;
use crate::model::ids::{Fence, NodeId, Position};
use crate::model::need::{Amount, Need};
use crate::model::resources::Resources;
use crate::model::spec::JobDefinition;
use crate::model::task_map::TaskMap;
use crate::model::time::Timestamp;

/// Prefetch covers this much work for each slot: several round trips to a busy server.
pub const PREFETCH_HORIZON: Duration = Duration::from_millis(100);
/// Beside a task this long, a round trip is not worth hiding.
const LONGEST_PREFETCHED: Duration = Duration::from_secs(2);
/// Bounds the results that can be on their way to the Queue at once, and so the wait of whatever is behind them.
const PREFETCH_PER_JOB: u64 = 16_384;
/// And the rows of a sweep that are on their way to nodes.
const PREFETCHED_ROW_BYTES: u64 = 8 << 20;

pub struct Job {
    pub definition: Arc<JobDefinition>,
    pub tasks: TaskMap,
    pub started_at: Option<Timestamp>,
    /// Of the tasks that are next, where their memory differs.
    pub need: Need,
    /// What each task reserves since one was evicted, although the job has no `--mem`.
    pub assumed_mem: u64,
    pub lineup: Lineup,
    /// Of its attempts that have several nodes.
    pub gangs: BTreeMap<Fence, GangAllocation>,
    pub changed_crews: BTreeSet<Fence>,
    pub muster: Option<Muster>,
    /// Since the last batch.
    pub has_new_intake: bool,
    pub conditions: Conditions,
    pub entry: Entry,
    /// Whether that entry is in the order.
    pub ready: bool,
    pub draws: Draws,
    /// Its unfinished tasks, as its quotas know them.
    pub queued: u64,
    pub output_bytes: u64,
    /// As of the last batch.
    pub stored_output_bytes: u64,
    /// Its claims on reserved nodes.
    pub reserved: u32,
    pub admin_hold: bool,
    /// When each running task started.
    pub starts: BTreeMap<Position, Timestamp>,
    /// Running tasks that the Queue has told their node to end.
    pub stopping: BTreeSet<Position>,
    /// Whether anyone has waited for single tasks of it.
    pub watched: bool,
    pub track: Track,
    holdings: BTreeMap<NodeId, Holding>,
    slots: u32,
    pub empty_slots: Tally,
    pub prefetched: Tally,
    pub recalled: Tally,
    mean_runtime: Option<Duration>,
    /// Until it has a result of its own.
    pub presumed_runtime: Option<Duration>,
}

/// What a job has on one node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Holding {
    /// Charged to the node.
    pub slots: u32,
    pub each: Resources,
    /// When no job ahead was last found to want these slots, and how many had arrived by then.
    pub checked: Option<(Timestamp, u64)>,
    /// Granted and not ended. Those beyond `slots` are prefetched.
    pub tasks: u32,
    /// Asked back, without an answer yet.
    pub recalled: u32,
    /// The node does not answer, so nothing should wait for its prefetched tasks.
    pub silent: bool,
    pub queue: NodeQueue,
}

/// What is known of the node's own queue. A task that has ended there, but whose output is still on its way, looks like
/// a prefetched one, and asking for it again and again would never end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum NodeQueue {
    #[default]
    Granted,
    /// A recall has left since the last grant.
    Asked,
    Empty,
}

impl Holding {
    pub fn empty_slots(self) -> u32 {
        self.slots.saturating_sub(self.tasks)
    }

    /// The prefetched tasks that a recall could bring back.
    pub fn prefetched(self) -> u32 {
        if self.silent || self.queue == NodeQueue::Empty { 0 } else { self.tasks.saturating_sub(self.slots) }
    }
}

/// A sum over holdings, and the nodes that add to it.
#[derive(Debug, Default)]
pub struct Tally {
    pub sum: u32,
    pub nodes: BTreeSet<NodeId>,
}

impl Tally {
    fn replace(&mut self, node: NodeId, old: u32, new: u32) {
        self.sum = self.sum - old + new;
        match (old, new) {
            (0, 1..) => drop(self.nodes.insert(node)),
            (1.., 0) => drop(self.nodes.remove(&node)),
            _ => {}
        }
    }
}

impl Job {
    pub fn new(definition: Arc<JobDefinition>, tasks: TaskMap, entry: Entry, draws: Draws) -> Self {
        Self {
            need: definition.spec.need(),
            assumed_mem: 0,
            lineup: Lineup::default(),
            gangs: BTreeMap::new(),
            changed_crews: BTreeSet::new(),
            muster: None,
            has_new_intake: false,
            definition,
            tasks,
            started_at: None,
            conditions: Conditions::default(),
            entry,
            draws,
            queued: 0,
            output_bytes: 0,
            stored_output_bytes: 0,
            reserved: 0,
            admin_hold: false,
            starts: BTreeMap::new(),
            stopping: BTreeSet::new(),
            ready: false,
            watched: false,
            track: Track::default(),
            holdings: BTreeMap::new(),
            slots: 0,
            empty_slots: Tally::default(),
            prefetched: Tally::default(),
            recalled: Tally::default(),
            mean_runtime: None,
            presumed_runtime: None,
        }
    }

    /// Those on which it has slots or tasks.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.holdings.keys().copied()
    }

    pub fn has_own_grants(&self) -> bool {
        self.definition.spec.has_own_grants()
    }

    pub fn width(&self) -> u32 {
        self.definition.spec.width()
    }

    pub fn is_gang(&self) -> bool {
        self.width() > 1
    }

    /// What a slot takes of this node. Memory that differs from task to task goes with the task's seat instead.
    pub fn slot_on(&self, capacity: &Amount) -> Resources {
        let each = self.need.on(capacity);
        if self.definition.spec.varies_in_memory() { Resources { mem: 0, ..each } } else { each }
    }

    pub fn has_finished(&self) -> bool {
        self.tasks.counts().unfinished() == 0 && !self.definition.spec.is_open()
    }

    pub fn fate(&self) -> Fate {
        self.definition.spec.state(self.tasks.counts()).into()
    }

    /// A node that comes back with one of these tasks would run it as the job no longer is.
    pub fn forget_lapsed_grants(&mut self) {
        let expired = self.tasks.within(0..Position::MAX).filter(|range| range.status.counts.expired.is_some());
        for mut range in expired.collect::<Vec<_>>() {
            range.status.counts.expired = None;
            self.tasks.set(range.span, range.status);
        }
    }

    pub fn has_too_many_failures(&self) -> bool {
        self.definition.spec.max_failures.is_some_and(|most| self.tasks.counts().failed >= most.into())
    }

    pub fn mean_runtime(&self) -> Option<Duration> {
        self.mean_runtime
    }

    pub fn holding(&self, node: NodeId) -> Holding {
        self.holdings.get(&node).copied().unwrap_or_default()
    }

    pub fn set_holding(&mut self, node: NodeId, new: Holding) {
        let is_empty = new.slots == 0 && new.tasks == 0;
        let old = if is_empty { self.holdings.remove(&node) } else { self.holdings.insert(node, new) };
        let old = old.unwrap_or_default();
        let recalled = |holding: Holding| holding.recalled.min(holding.prefetched());
        self.slots = self.slots - old.slots + new.slots;
        self.empty_slots.replace(node, old.empty_slots(), new.empty_slots());
        self.prefetched.replace(node, old.prefetched(), new.prefetched());
        self.recalled.replace(node, recalled(old), recalled(new));
    }

    /// Its tasks that wait for a slot. Prefetched ones count: they would rather start elsewhere than wait.
    pub fn unstarted(&self) -> u32 {
        self.tasks.unplaced() + if self.has_own_grants() { 0 } else { self.prefetched.sum }
    }

    /// How many more tasks it could start.
    pub fn demand(&self) -> u32 {
        let startable = match self.definition.spec.varies_in_memory() {
            true => self.lineup.alike.min(self.tasks.unplaced()),
            false => self.unstarted(),
        };
        let startable = startable.saturating_sub(self.empty_slots.sum);
        self.allowance().clamp(0, startable.into()) as u32
    }

    /// How many more slots `--max-running` allows; negative after a node has come back with more than was known.
    pub fn allowance(&self) -> i64 {
        let running = if self.is_gang() { self.gangs.len() as i64 } else { self.slots.into() };
        self.definition.spec.max_running.map_or(i64::MAX, |most| i64::from(most) - running)
    }

    pub fn record_runtime(&mut self, runtime: Duration) {
        // One straggler must not end the prefetching of short tasks for long.
        let runtime = self.mean_runtime.map_or(runtime, |mean| runtime.min(100 * mean.max(LONGEST_PREFETCHED)));
        self.mean_runtime = Some(self.mean_runtime.map_or(runtime, |mean| (mean * 15 + runtime) / 16));
    }

    /// How many tasks should wait on a node behind this many slots.
    pub fn prefetch_depth(&self, slots: u32) -> u32 {
        let expected = self.mean_runtime.or(self.presumed_runtime);
        let Some(mean) = expected.filter(|mean| *mean < LONGEST_PREFETCHED && self.definition.spec.rerun) else {
            return 0;
        };
        let slots = u64::from(slots);
        let to_cover = (slots * PREFETCH_HORIZON.as_micros() as u64).div_ceil(mean.as_micros().max(1) as u64);
        // No node takes more than its part of what is left, so that they all run dry together.
        let row_bytes = self.definition.spec.sweep.as_ref().map_or(1, |sweep| sweep.stored.longest.max(1));
        let most = PREFETCH_PER_JOB.min(PREFETCHED_ROW_BYTES / u64::from(row_bytes));
        let left = u64::from(self.tasks.unplaced() + self.prefetched.sum).min(most.max(self.slots.into()));
        to_cover.min((left * slots).div_ceil(self.slots.max(1).into())) as u32
    }
}
