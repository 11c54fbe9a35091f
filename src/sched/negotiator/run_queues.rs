//! The slots of one node. They belong to run queues, each of which holds one user's tasks of one shape.
//!
//! A run queue with more tasks than slots has prefetched the rest. It never keeps a slot for which it has no task.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::model::ids::{AttemptKey, Fence, JobId};
use crate::model::need::Amount;
use crate::model::shape::{SlotRequest, SlotReuse};
use crate::model::sub_queue::RunQueueKey;
use crate::model::time::Timestamp;
use crate::model::timeline::RunningSlot;

/// Prefetch covers this much work for each slot, which is several round trips to a busy server.
const PREFETCH_HORIZON: Duration = Duration::from_millis(100);
/// Beside a task this long, a round trip is not worth hiding.
const LONGEST_PREFETCHED: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct RunQueues {
    queues: BTreeMap<Fence, RunQueue>,
    /// The run queue of each key that takes further tasks.
    open: FxHashMap<RunQueueKey, Fence>,
    /// For each fence, its run queue and how many of its tasks are still on the node.
    grants: FxHashMap<Fence, (Fence, u32)>,
    running: BTreeMap<AttemptKey, Running>,
}

pub struct RunQueue {
    pub request: SlotRequest,
    /// What each slot takes of the node.
    pub slot: Amount,
    pub slots: u32,
    pub tasks: u32,
    /// Whether the Queue is likely to have more tasks for it.
    pub refill: bool,
    pub mean_runtime: Option<Duration>,
    last_fence: Fence,
}

struct Running {
    run_queue: Fence,
    started: Timestamp,
    is_stopping: bool,
}

impl RunQueue {
    pub fn prefetched(&self) -> u32 {
        self.tasks.saturating_sub(self.slots)
    }

    /// How many more tasks it should get: enough for its empty slots, and for the time until its next refill.
    pub fn wanted_tasks(&self) -> u32 {
        let mean = self.mean_runtime.filter(|mean| *mean < LONGEST_PREFETCHED);
        let depth = match (self.request.shape.reuse, mean) {
            (SlotReuse::Prefetch, Some(mean)) => {
                let work = u128::from(self.slots) * PREFETCH_HORIZON.as_micros();
                work.div_ceil(mean.as_micros().max(1)).min(1 << 20) as u32
            }
            _ => 0,
        };
        // Topping up only from half empty makes grants fewer and larger.
        if self.tasks <= self.slots + depth / 2 { self.slots + depth - self.tasks } else { 0 }
    }

    fn record_runtime(&mut self, runtime: Duration) {
        self.mean_runtime = Some(match self.mean_runtime {
            // The cap keeps one straggler from ending the prefetch of short tasks for long.
            Some(mean) => (mean * 15 + runtime.min(100 * mean.max(LONGEST_PREFETCHED))) / 16,
            None => runtime.min(Duration::from_secs(1 << 32)),
        });
    }
}

impl RunQueues {
    pub fn get(&self, id: Fence) -> Option<&RunQueue> {
        self.queues.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Fence, &RunQueue)> {
        self.queues.iter().map(|(id, queue)| (*id, queue))
    }

    /// Adds slots, each with a task under this fence. Returns their run queue.
    pub fn add_slots(&mut self, request: &SlotRequest, slot: &Amount, count: u32, fence: Fence, refill: bool) -> Fence {
        let id = match request.shape.reuse {
            SlotReuse::Never => fence,
            SlotReuse::Refill | SlotReuse::Prefetch => *self.open.entry(request.key).or_insert(fence),
        };
        let queue = self.queues.entry(id).or_insert_with(|| RunQueue::new(request, slot, fence));
        queue.slots += count;
        queue.refill = refill;
        self.add_tasks(id, count, fence);
        id
    }

    pub fn add_tasks(&mut self, id: Fence, count: u32, fence: Fence) {
        if let Some(queue) = self.queues.get_mut(&id) {
            queue.tasks += count;
            queue.last_fence = fence;
            self.grants.insert(fence, (id, count));
        }
    }

    /// Takes in an attempt from before the node's present connection. The Agent counts it in a run queue that is gone, so
    /// its slot is not refilled.
    pub fn adopt(&mut self, id: Fence, key: AttemptKey, request: &SlotRequest, slot: &Amount, started: Timestamp) {
        self.queues.insert(id, RunQueue { slots: 1, tasks: 1, ..RunQueue::new(request, slot, id) });
        self.running.insert(key, Running { run_queue: id, started, is_stopping: false });
    }

    pub fn on_started(&mut self, key: AttemptKey, started: Timestamp) {
        if let Some(&(run_queue, _)) = self.grants.get(&key.fence) {
            self.running.entry(key).or_insert(Running { run_queue, started, is_stopping: false });
        }
    }

    /// Returns the attempt's run queue, or None for an attempt that the node has been told to disown.
    pub fn on_ended(&mut self, key: AttemptKey, runtime: Option<Duration>) -> Option<Fence> {
        let running = self.running.remove(&key);
        let id = match self.remove_tasks(key.fence, 1) {
            Some(id) => id,
            None => {
                let adopted = running?.run_queue;
                self.queues.get_mut(&adopted)?.tasks = 0;
                adopted
            }
        };
        if let Some(runtime) = runtime {
            self.queues.get_mut(&id)?.record_runtime(runtime);
        }
        Some(id)
    }

    /// Returns their run queue, whose empty slots must then be refilled or released.
    pub fn remove_tasks(&mut self, fence: Fence, count: u32) -> Option<Fence> {
        let (id, left) = self.grants.get_mut(&fence)?;
        let (id, count) = (*id, count.min(*left));
        *left -= count;
        if *left == 0 {
            self.grants.remove(&fence);
        }
        self.queues.get_mut(&id)?.tasks -= count;
        Some(id)
    }

    /// Takes the Queue's word on a placement. Returns the most slots that the run queue may keep.
    pub fn correct(&mut self, id: Fence, fence: Fence, slots: Option<u32>, refill: bool) -> u32 {
        // The Queue will judge a later placement too, and that one then settles the number of slots.
        let Some(queue) = self.queues.get_mut(&id).filter(|queue| queue.last_fence == fence) else { return u32::MAX };
        queue.refill = refill;
        slots.unwrap_or(u32::MAX)
    }

    /// Gives up the slots that have no task, and any beyond `at_most`. Returns what they took of the node.
    pub fn release_slots(&mut self, id: Fence, at_most: u32) -> Amount {
        let Some(queue) = self.queues.get_mut(&id) else { return Amount::default() };
        let kept = queue.slots.min(queue.tasks).min(at_most);
        let freed = queue.slot.times(queue.slots - kept);
        queue.slots = kept;
        if queue.tasks == 0 {
            if self.open.get(&queue.request.key) == Some(&id) {
                self.open.remove(&queue.request.key);
            }
            self.queues.remove(&id);
        }
        freed
    }

    pub fn mark_stopping(&mut self, key: AttemptKey) {
        if let Some(running) = self.running.get_mut(&key) {
            running.is_stopping = true;
        }
    }

    pub fn has_preemptible_tasks(&self) -> bool {
        self.queues.values().any(|queue| queue.request.shape.is_preemptible)
    }

    /// How many of the job's tasks run here, and the memory that their slots reserve. None if none runs.
    pub fn reserved_memory(&self, job: JobId) -> Option<(u64, u64)> {
        let from_first = self.running.range(AttemptKey { job, ..AttemptKey::default() }..);
        let own = from_first.take_while(|(key, _)| key.job == job);
        let slots = own.filter_map(|(_, running)| self.queues.get(&running.run_queue));
        slots.map(|queue| (1, queue.slot.resources.mem)).reduce(|a, b| (a.0 + b.0, a.1 + b.1))
    }

    /// `extra_memory` gives what each running task of a job uses beyond its slot.
    pub fn running_slots(&self, now: Timestamp, extra_memory: impl Fn(JobId) -> u64) -> Vec<RunningSlot> {
        let mut unstarted: BTreeMap<Fence, u32> = self.iter().map(|(id, queue)| (id, queue.slots)).collect();
        let mut slots = Vec::new();
        for (key, running) in &self.running {
            // A task that has ended may be reported long after the next has started, if its output is slow to come.
            let Some(left @ 1..) = unstarted.get_mut(&running.run_queue) else { continue };
            *left -= 1;
            let queue = &self.queues[&running.run_queue];
            let mut slot = queue.running_slot(running.started, now);
            slot.amount.resources.mem += extra_memory(key.job);
            slot.preemptible = queue.request.shape.is_preemptible.then_some(*key);
            if running.is_stopping {
                (slot.is_stopping, slot.ends, slot.likely_ends) = (true, Some(now), now);
            }
            slots.push(slot);
        }
        for (id, count) in unstarted {
            slots.extend((0..count).map(|_| self.queues[&id].running_slot(now, now)));
        }
        slots
    }

    pub fn check_invariants(&self) {
        for (id, queue) in self.iter() {
            assert!(queue.tasks > 0 && queue.slots <= queue.tasks, "no slot is kept without a task");
            let granted: u32 = self.grants.values().filter(|(own, _)| *own == id).map(|(_, tasks)| tasks).sum();
            assert!(granted == queue.tasks || (granted, queue.tasks) == (0, 1), "each task is granted or adopted");
        }
        assert!(self.open.values().all(|id| self.queues.contains_key(id)));
        assert!(self.running.values().all(|running| self.queues.contains_key(&running.run_queue)));
    }
}

impl RunQueue {
    fn new(request: &SlotRequest, slot: &Amount, last_fence: Fence) -> Self {
        let (request, slot) = (request.clone(), slot.clone());
        Self { request, slot, slots: 0, tasks: 0, refill: false, mean_runtime: None, last_fence }
    }

    fn running_slot(&self, started: Timestamp, now: Timestamp) -> RunningSlot {
        let ends = self.request.time_limit().map(|limit| started.plus(limit));
        let usual_end = self.mean_runtime.map(|mean| started.plus(mean)).filter(|end| *end > now);
        // A task that has outrun the others of its run queue is expected to run as long again.
        let likely_ends = ends.or(usual_end).unwrap_or(now.plus(now.since(started)));
        RunningSlot { amount: self.slot.clone(), preemptible: None, started, ends, likely_ends, is_stopping: false }
    }
}
