//! What the Queue has granted: for each node, its run queues with their slots and tasks.
//!
//! Users are charged by this record, and it outlasts a node's connection. The Queue never searches it for room: the
//! shards keep their own, from the same reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::accounting::SlotCost;
use super::pending::Rank;
use crate::model::ids::{Fence, JobId, NodeId};
use crate::model::need::Amount;
use crate::model::sub_queue::RunQueueKey;
use crate::model::time::Timestamp;

#[derive(Default)]
pub struct Allocations {
    nodes: FxHashMap<NodeId, OnNode>,
    totals: FxHashMap<RunQueueKey, Totals>,
    /// The run queues from which a recall could bring tasks back.
    prefetching: BTreeMap<RunQueueKey, BTreeSet<RunQueueId>>,
    /// The prefetched tasks of each job that shares no slots, under its present key and its earlier ones.
    prefetched_by_job: FxHashMap<JobId, u32>,
    preemptible_queues: usize,
    /// Nodes whose slots have changed since the last batch.
    reallocated: Vec<NodeId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunQueueId {
    pub node: NodeId,
    pub fence: Fence,
}

#[derive(Default)]
struct OnNode {
    queues: FxHashMap<Fence, RunQueue>,
    /// For each grant, its run queue and how many of its tasks are still on the node.
    grants: BTreeMap<(JobId, Fence), (Fence, u32)>,
    /// Gangs whose task is on record as placed here. That stays so until their last node has left.
    led_gangs: u32,
    used: Amount,
    is_reallocated: bool,
}

pub struct RunQueue {
    pub key: RunQueueKey,
    pub cost: Arc<SlotCost>,
    pub is_preemptible: bool,
    pub slots: u32,
    /// Granted and not ended. Those beyond `slots` are prefetched.
    pub tasks: u32,
    /// When no other user was last found to want these slots, and how many jobs had arrived by then.
    pub uncontested: Option<(Timestamp, u64)>,
    pub recall: Recall,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recall {
    NotAsked,
    /// For this many tasks, since the last grant.
    Asked(u32),
    /// Nothing is to be had. A task that has ended, but whose output is still on its way, looks like a prefetched one,
    /// and asking for it again and again would never end.
    Exhausted,
}

/// Over all run queues of one key.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub slots: u32,
    pub prefetched: u32,
    /// The rank of the last job that any of them was given a task of.
    pub last_rank: Rank,
}

/// What must be charged to a user, or with a negative count given back.
pub struct SlotChange {
    pub cost: Arc<SlotCost>,
    pub slots: i64,
    /// The job whose `--max-running` counts these slots.
    pub only_job: Option<JobId>,
}

impl RunQueue {
    pub fn new(key: RunQueueKey, cost: SlotCost, is_preemptible: bool) -> Self {
        let cost = Arc::new(cost);
        Self { key, cost, is_preemptible, slots: 0, tasks: 0, uncontested: None, recall: Recall::NotAsked }
    }

    pub fn prefetched(&self) -> u32 {
        self.tasks - self.slots
    }

    fn is_recallable(&self) -> bool {
        self.prefetched() > 0 && self.recall != Recall::Exhausted
    }
}

impl Allocations {
    pub fn get(&self, id: RunQueueId) -> Option<&RunQueue> {
        self.nodes.get(&id.node)?.queues.get(&id.fence)
    }

    /// The run queue that a grant went to, while any of its tasks is on the node.
    pub fn run_queue_of(&self, node: NodeId, job: JobId, fence: Fence) -> Option<RunQueueId> {
        self.nodes.get(&node)?.grants.get(&(job, fence)).map(|&(fence, _)| RunQueueId { node, fence })
    }

    pub fn cost_of(&self, node: NodeId, job: JobId, fence: Fence) -> Option<&SlotCost> {
        Some(&self.get(self.run_queue_of(node, job, fence)?)?.cost)
    }

    pub fn run_queues_on(&self, node: NodeId) -> Vec<RunQueueId> {
        let fences = self.nodes.get(&node).into_iter().flat_map(|on_node| on_node.queues.keys());
        fences.map(|&fence| RunQueueId { node, fence }).collect()
    }

    /// The job's grants on the node: the run queue of each, and how many of its tasks are left.
    pub fn grants_of(&self, node: NodeId, job: JobId) -> impl Iterator<Item = (RunQueueId, u32)> {
        let own = (job, Fence(0))..=(job, Fence(u64::MAX));
        let grants = self.nodes.get(&node).map(|on_node| on_node.grants.range(own)).into_iter().flatten();
        grants.map(move |(_, &(fence, tasks))| (RunQueueId { node, fence }, tasks))
    }

    pub fn jobs_on(&self, node: NodeId) -> BTreeSet<JobId> {
        self.nodes.get(&node).into_iter().flat_map(|on_node| on_node.grants.keys()).map(|(job, _)| *job).collect()
    }

    pub fn is_idle(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_none_or(|on_node| on_node.grants.is_empty() && on_node.led_gangs == 0)
    }

    pub fn used_on(&self, node: NodeId) -> Amount {
        self.nodes.get(&node).map(|on_node| on_node.used.clone()).unwrap_or_default()
    }

    pub fn totals(&self, key: &RunQueueKey) -> Totals {
        self.totals.get(key).copied().unwrap_or_default()
    }

    /// Counts only tasks in run queues that are for this job alone.
    pub fn prefetched_only_for(&self, job: JobId) -> u32 {
        self.prefetched_by_job.get(&job).copied().unwrap_or(0)
    }

    pub fn prefetching(&self) -> &BTreeMap<RunQueueKey, BTreeSet<RunQueueId>> {
        &self.prefetching
    }

    pub fn has_preemptible_tasks(&self) -> bool {
        self.preemptible_queues > 0
    }

    /// Adds a run queue unless it is there. It must be given tasks next.
    pub fn open(&mut self, id: RunQueueId, new: impl FnOnce() -> RunQueue) {
        self.nodes.entry(id.node).or_default().queues.entry(id.fence).or_insert_with(|| {
            let queue = new();
            self.preemptible_queues += usize::from(queue.is_preemptible);
            queue
        });
    }

    /// The run queue's count of tasks must be raised by `change` too.
    pub fn add_grant(&mut self, id: RunQueueId, job: JobId, fence: Fence, tasks: u32) {
        self.nodes.entry(id.node).or_default().grants.entry((job, fence)).or_insert((id.fence, 0)).1 += tasks;
    }

    /// For tasks that have left their node. A slot that is left without a task is given up.
    pub fn remove_tasks(&mut self, node: NodeId, job: JobId, fence: Fence, count: u32) -> Option<SlotChange> {
        let grants = &mut self.nodes.get_mut(&node)?.grants;
        let (run_queue, left) = grants.get_mut(&(job, fence))?;
        let id = RunQueueId { node, fence: *run_queue };
        *left -= count;
        if *left == 0 {
            grants.remove(&(job, fence));
        }
        self.change(id, |queue| queue.tasks -= count)
    }

    /// The one way to change a run queue, which keeps all that is derived from it right. Its cost may be changed only
    /// while it has no slots.
    pub fn change(&mut self, id: RunQueueId, change: impl FnOnce(&mut RunQueue)) -> Option<SlotChange> {
        let on_node = self.nodes.get_mut(&id.node)?;
        let queue = on_node.queues.get_mut(&id.fence)?;
        let (old_slots, old_prefetched, was_recallable) = (queue.slots, queue.prefetched(), queue.is_recallable());
        change(queue);
        queue.slots = queue.slots.min(queue.tasks);

        let totals = self.totals.entry(queue.key).or_default();
        totals.slots = totals.slots - old_slots + queue.slots;
        totals.prefetched = totals.prefetched - old_prefetched + queue.prefetched();
        if totals.slots == 0 && totals.prefetched == 0 {
            self.totals.remove(&queue.key);
        }
        if let Some(job) = queue.key.only_job {
            let prefetched = self.prefetched_by_job.remove(&job).unwrap_or(0) - old_prefetched + queue.prefetched();
            if prefetched > 0 {
                self.prefetched_by_job.insert(job, prefetched);
            }
        }
        if queue.is_recallable() != was_recallable {
            let prefetching = self.prefetching.entry(queue.key).or_default();
            _ = if was_recallable { prefetching.remove(&id) } else { prefetching.insert(id) };
            if prefetching.is_empty() {
                self.prefetching.remove(&queue.key);
            }
        }
        let more = i64::from(queue.slots) - i64::from(old_slots);
        let result =
            (more != 0).then(|| SlotChange { cost: queue.cost.clone(), slots: more, only_job: queue.key.only_job });
        if more != 0 {
            let amount = queue.cost.slot.times(queue.slots.abs_diff(old_slots));
            if more > 0 {
                on_node.used.add(&amount)
            } else {
                on_node.used.remove(&amount)
            }
            if !std::mem::replace(&mut on_node.is_reallocated, true) {
                self.reallocated.push(id.node);
            }
        }
        if queue.tasks == 0 {
            self.preemptible_queues -= usize::from(queue.is_preemptible);
            on_node.queues.remove(&id.fence);
        }
        result
    }

    pub fn set_recall(&mut self, id: RunQueueId, recall: Recall) {
        self.change(id, |queue| queue.recall = recall);
    }

    pub fn note_last_rank(&mut self, key: &RunQueueKey, rank: Rank) {
        if let Some(totals) = self.totals.get_mut(key) {
            totals.last_rank = rank;
        }
    }

    pub fn add_led_gang(&mut self, node: NodeId) {
        self.nodes.entry(node).or_default().led_gangs += 1;
    }

    pub fn remove_led_gang(&mut self, node: NodeId) {
        self.nodes.entry(node).or_default().led_gangs -= 1;
    }

    pub fn forget_node(&mut self, node: NodeId) {
        self.nodes.remove(&node);
    }

    pub fn take_reallocated(&mut self) -> Vec<NodeId> {
        let mut nodes = std::mem::take(&mut self.reallocated);
        nodes
            .retain(|node| self.nodes.get_mut(node).is_some_and(|on_node| std::mem::take(&mut on_node.is_reallocated)));
        nodes
    }

    pub fn check_invariants(&self) {
        let mut totals = FxHashMap::<RunQueueKey, Totals>::default();
        for on_node in self.nodes.values() {
            for (id, queue) in &on_node.queues {
                let granted: u32 = on_node.grants.values().filter(|(own, _)| own == id).map(|(_, tasks)| tasks).sum();
                assert!(granted == queue.tasks && granted > 0, "a run queue has the tasks of its grants");
                let total = totals.entry(queue.key).or_default();
                total.last_rank = self.totals(&queue.key).last_rank;
                total.slots += queue.slots;
                total.prefetched += queue.prefetched();
            }
        }
        assert_eq!(totals, self.totals);
    }
}
