//! One unfinished job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::pending::Pending;
use super::quotas::QuotaIds;
use crate::model::dependency::Fate;
use crate::model::gang::GangAllocation;
use crate::model::ids::{AttemptKey, Fence, JobId, NodeId, Position};
use crate::model::need::Need;
use crate::model::spec::{JobDefinition, JobSpec};
use crate::model::sub_queue::RunQueueKey;
use crate::model::task_map::{Placement, TaskMap, TaskRange, TaskStatus};
use crate::model::time::Timestamp;

/// Where tasks differ in memory, those that are alike may go ahead of this many others.
const ALIKE_WINDOW: usize = 64;

pub struct Job {
    pub definition: Arc<JobDefinition>,
    /// Only `JobTable::set_tasks` changes it.
    pub(super) tasks: TaskMap,
    pub started_at: Option<Timestamp>,
    /// When each running task started.
    pub starts: BTreeMap<Position, Timestamp>,
    /// Its attempts that have several nodes.
    pub gangs: BTreeMap<Fence, GangAllocation>,
    pub admin_hold: bool,
    pub output_bytes: u64,
    /// Whether anyone has waited for single tasks of it.
    pub is_watched: bool,

    /// If its tasks differ in memory, this is the need of the task at `next_sized`, and the job has that shape.
    pub need: Need,
    pub next_sized: Position,
    /// What each task reserves since one was evicted, although the job has no `--mem`.
    pub assumed_mem: u64,
    pub pending: Pending,
    /// Whether it is in the pending queue.
    pub is_ready: bool,
    /// A shard has handed back an allotment in a round that had one of its tasks, and none has started since.
    pub was_handed_back: bool,
    pub quotas: QuotaIds,
    /// Its unfinished tasks, as its quotas count them.
    pub queued: u64,
    pub(super) marks: Marks,
}

/// What `JobTable` has yet to pass on.
#[derive(Default)]
pub(super) struct Marks {
    pub is_unsettled: bool,
    pub is_unsaved: bool,
    pub has_new_intake: bool,
    pub changed_gangs: BTreeSet<Fence>,
    pub stored_output_bytes: u64,
}

impl Job {
    pub fn new(definition: Arc<JobDefinition>, tasks: TaskMap, pending: Pending, quotas: QuotaIds) -> Self {
        Self {
            need: definition.spec.need(),
            definition,
            tasks,
            started_at: None,
            starts: BTreeMap::new(),
            gangs: BTreeMap::new(),
            admin_hold: false,
            output_bytes: 0,
            is_watched: false,
            next_sized: 0,
            assumed_mem: 0,
            pending,
            is_ready: false,
            was_handed_back: false,
            quotas,
            queued: 0,
            marks: Marks::default(),
        }
    }

    pub fn id(&self) -> JobId {
        self.pending.job()
    }

    pub fn spec(&self) -> &JobSpec {
        &self.definition.spec
    }

    pub fn tasks(&self) -> &TaskMap {
        &self.tasks
    }

    pub fn is_gang(&self) -> bool {
        self.spec().width() > 1
    }

    pub fn run_queue_key(&self) -> RunQueueKey {
        let spec = self.spec();
        let only_job = (spec.max_running.is_some() || spec.max_failures.is_some()).then_some(self.id());
        RunQueueKey { sub_queue: self.pending.sub_queue, time_limit: spec.time_limit(), only_job }
    }

    pub fn has_finished(&self) -> bool {
        self.tasks.counts().unfinished() == 0 && !self.spec().is_open()
    }

    pub fn fate(&self) -> Fate {
        self.spec().state(self.tasks.counts()).into()
    }

    pub fn has_too_many_failures(&self) -> bool {
        self.spec().max_failures.is_some_and(|most| self.tasks.counts().failed >= most.into())
    }

    /// The attempt's task, unless that has been taken from it.
    pub fn attempt(&self, key: AttemptKey) -> Option<(TaskStatus, Placement)> {
        let status = self.tasks.get(key.position)?;
        Some((status, status.placement().filter(|placed| placed.fence == key.fence)?))
    }

    /// The nodes that have not given the attempt up, the one that runs its command first.
    pub fn nodes_of(&self, placed: Placement) -> Vec<NodeId> {
        match self.gangs.get(&placed.fence) {
            Some(gang) => gang.nodes.iter().copied().filter(|node| gang.remaining.contains(node)).collect(),
            None => vec![placed.node],
        }
    }

    /// Its attempts with several nodes that this node still has a part in.
    pub fn gangs_on(&self, node: NodeId) -> impl Iterator<Item = AttemptKey> {
        let own = self.gangs.iter().filter(move |(_, gang)| gang.remaining.contains(&node));
        own.map(|(fence, gang)| AttemptKey { job: self.id(), position: gang.position, fence: *fence })
    }

    pub fn memory_of(&self, position: Position, status: TaskStatus) -> u64 {
        self.spec().memory_of(position, status.counts.enlargements)
    }

    /// How many of its waiting tasks have the job's present shape.
    pub fn startable(&self) -> u32 {
        if self.spec().varies_in_memory() { self.alike_tasks().count() as u32 } else { self.tasks.unplaced() }
    }

    /// The first of those.
    pub fn next_startable(&self) -> Option<TaskRange> {
        if !self.spec().varies_in_memory() {
            return self.tasks.first_unplaced();
        }
        self.alike_tasks().next().map(|(position, status)| TaskRange { span: position..position + 1, status })
    }

    fn alike_tasks(&self) -> impl Iterator<Item = (Position, TaskStatus)> {
        let window = self.tasks.unplaced_from(self.next_sized).take(ALIKE_WINDOW);
        window.filter(|(position, status)| self.memory_of(*position, *status) == self.need.resources.mem)
    }
}
