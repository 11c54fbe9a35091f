//! One node in a shard: what is taken of it, and what becomes of a slot when its task leaves.

use super::Outbox;
use super::run_queues::{RunQueue, RunQueues};
use crate::messages::negotiator::{Cause, ClaimStatus, Correction, NewNode, Proposal, ShardEvent, Unusable};
use crate::messages::wire::node::Event;
use crate::model::ids::{Fence, JobId, LinkId, NodeId, ReservationId, StepId};
use crate::model::need::{Amount, WHOLE_GPU};
use crate::model::node::held_by_stuck;
use crate::model::node_resources::NodeResources;
use crate::model::resources::Resources;
use crate::model::shape::{Shape, SlotRequest, SlotReuse};
use crate::model::time::Timestamp;
use crate::model::timeline::Timeline;

/// Adopted attempts get run queues numbered from here, above any fence.
const FIRST_ADOPTED: u64 = 1 << 62;

pub struct Node {
    pub link: LinkId,
    pub id: NodeId,
    pub resources: NodeResources,
    pub run_queues: RunQueues,
    /// What is reserved here, in the order of the reservations.
    pub claims: Vec<Claim>,
    /// The key under which `FreeNodes` has it.
    pub indexed_room: Option<Resources>,
    pub unusable: Unusable,
    /// The part of `resources.used` that stands for `unusable`.
    withheld: Amount,
}

/// One slot that a reservation waits for on a node.
pub struct Claim {
    pub reservation: ReservationId,
    pub request: SlotRequest,
    pub may_preempt: bool,
    /// For a gang, when all of its nodes will have room.
    pub ready_by: Option<Timestamp>,
    /// As the Queue was last told.
    pub status: Option<ClaimStatus>,
}

/// A run queue that tasks have left.
pub struct Vacancy {
    run_queue: Fence,
    /// False if its tasks were only handed back, which is no reason to ask for more.
    has_result: bool,
}

impl Node {
    pub fn new(NewNode { link, id, capacity, availability, unusable, attempts }: NewNode) -> Self {
        let mut resources = NodeResources { capacity, availability, ..NodeResources::default() };
        let mut run_queues = RunQueues::default();
        for (number, attempt) in (FIRST_ADOPTED..).zip(attempts) {
            resources.used.add(&attempt.slot);
            run_queues.adopt(Fence(number), attempt.key, &attempt.request, &attempt.slot, attempt.started);
        }
        let (claims, withheld) = (Vec::new(), Amount::default());
        Self { link, id, resources, run_queues, claims, indexed_room: None, unusable, withheld }
    }

    pub fn has_gpus(&self) -> bool {
        !self.resources.capacity.gpus.is_empty()
    }

    /// The CPUs and memory that some task could have now. None if that is no CPU.
    pub fn free_room(&self) -> Option<Resources> {
        let NodeResources { capacity, used, backfill, .. } = &self.resources;
        let kept = backfill.as_ref().filter(|window| window.until.is_none()).map(|window| window.kept.resources);
        let free = capacity.resources.minus(used.resources).minus(kept.unwrap_or_default());
        (self.resources.takes_work() && free.cpus > 0).then_some(free)
    }

    /// Whether the node could run such a task if it were empty and open.
    pub fn could_run(&self, shape: &Shape) -> bool {
        shape.allows(self.id) && self.resources.capacity.could_fit(&shape.need)
    }

    /// Whether the node would take such a task now if it were empty.
    pub fn suits(&self, request: &SlotRequest, now: Timestamp) -> bool {
        self.could_run(&request.shape) && self.resources.availability.admits(request.time_limit(), now)
    }

    /// How many such tasks could start now. The reservations in `own` do not stand in their way.
    pub fn room_for(&self, request: &SlotRequest, own: &[ReservationId], now: Timestamp) -> u32 {
        if !request.shape.allows(self.id) {
            0
        } else if self.claims.first().is_some_and(|first| own.contains(&first.reservation)) {
            // A later claim never goes before the first.
            self.resources.room_ignoring_reservations(&request.shape.need, request.time_limit(), now)
        } else {
            self.resources.room_for(&request.shape.need, request.time_limit(), now)
        }
    }

    pub fn deadline_for(&self, shape: &Shape, has_time_limit: bool) -> Option<Timestamp> {
        if shape.allows(self.id) { self.resources.deadline_for(&shape.need, has_time_limit) } else { None }
    }

    /// Whether the node is reserved, and by none but these.
    pub fn is_reserved_by(&self, reservations: &[ReservationId]) -> bool {
        !self.claims.is_empty() && self.claims.iter().all(|claim| reservations.contains(&claim.reservation))
    }

    pub fn timeline(&self, now: Timestamp) -> Timeline<'_> {
        let extra_memory = |job: JobId| {
            let Some(used) = self.unusable.memory.by_job.get(&job) else { return 0 };
            let (tasks, reserved) = self.run_queues.reserved_memory(job).unwrap_or((1, u64::MAX));
            used.saturating_sub(reserved).div_ceil(tasks)
        };
        let slots = self.run_queues.running_slots(now, extra_memory);
        Timeline { capacity: &self.resources.capacity, used: self.resources.used.clone(), slots, now }
    }

    /// Takes slots for which the node has room. Tasks whose slots are never reused come one at a time.
    pub fn take_slots(
        &mut self,
        request: &SlotRequest,
        count: u32,
        fence: Fence,
        refill: bool,
        cause: Cause,
    ) -> Proposal {
        let NodeResources { capacity, used, backfill, .. } = &self.resources;
        let need = &request.shape.need;
        // The GPUs that a reservation counts on are taken last.
        let with_kept = backfill.as_ref().map(|window| used.clone().plus(&window.kept));
        let with_kept = with_kept.filter(|with_kept| capacity.room_for(need, with_kept) > 0);
        let mut slot = capacity.claim(need, with_kept.as_ref().unwrap_or(used), 1);
        if need.exclusive {
            let taken = used.clone().plus(&slot).devices();
            let others: Vec<u32> = capacity.devices().into_iter().filter(|gpu| !taken.contains(gpu)).collect();
            slot.add(&Amount::of_devices(&others, WHOLE_GPU));
        }
        self.resources.used.add(&slot.times(count));
        let run_queue = self.run_queues.add_slots(request, &slot, count, fence, refill);
        let slots = self.run_queues.get(run_queue).map_or(count, |queue| queue.slots);
        Proposal { link: self.link, key: request.key, run_queue, fence, slot, slots, tasks: count, cause }
    }

    pub fn correct(&mut self, Correction { fence, missing_tasks, slots, refill, .. }: &Correction) {
        if let Some(id) = self.run_queues.remove_tasks(*fence, *missing_tasks) {
            let at_most = self.run_queues.correct(id, *fence, *slots, *refill);
            self.release_slots(id, at_most);
        }
    }

    /// Notes which tasks have started and left. `reuse_slots` must follow.
    pub fn apply_report(&mut self, events: &[Event], now: Timestamp) -> Vec<Vacancy> {
        let mut vacancies: Vec<Vacancy> = Vec::new();
        let mut note = |run_queue: Option<Fence>, has_result: bool| {
            let Some(run_queue) = run_queue else { return };
            match vacancies.iter_mut().rfind(|known| known.run_queue == run_queue) {
                Some(known) => known.has_result |= has_result,
                None => vacancies.push(Vacancy { run_queue, has_result }),
            }
        };
        for event in events {
            match event {
                Event::Started { key, at, .. } => self.run_queues.on_started(*key, at.if_plausible(now)),
                Event::Ended { key, step: StepId::MAIN, outcome, .. } => {
                    let runtime = outcome.started_at.map(|started| outcome.finished_at.since(started));
                    note(self.run_queues.on_ended(*key, runtime), true);
                }
                Event::Returned { ranges, .. } => {
                    for (_, range) in ranges {
                        note(self.run_queues.remove_tasks(range.fence, range.span.len() as u32), false);
                    }
                }
                Event::Stuck(tasks) => {
                    let capacity = &self.resources.capacity;
                    self.unusable.held_by_stuck = held_by_stuck(tasks, capacity.resources, capacity.gpus.len() as u32);
                }
                Event::Memory(memory) => self.unusable.memory = memory.clone(),
                Event::LostGpus(lost) => self.unusable.lost_gpus = lost.clone(),
                _ => {}
            }
        }
        vacancies
    }

    /// Proposes further tasks for the run queues that may have some, and releases the other empty slots.
    pub fn reuse_slots(&mut self, vacancies: &[Vacancy], now: Timestamp, outbox: &mut Outbox) {
        self.update_withheld(outbox);
        for &Vacancy { run_queue, has_result } in vacancies {
            if has_result {
                self.refill(run_queue, now, outbox);
            }
            self.release_slots(run_queue, u32::MAX);
        }
        self.recall_if_closed(now, outbox);
    }

    /// Asks for the prefetched tasks that may no longer start here.
    pub fn recall_if_closed(&self, now: Timestamp, outbox: &mut Outbox) {
        for (id, queue) in self.run_queues.iter() {
            if queue.prefetched() > 0 && !self.may_follow_in(queue, now) {
                outbox.push(ShardEvent::Recall(self.link, id));
            }
        }
    }

    /// Charges the node for stuck processes, lost GPUs, and memory that is in use without a slot for it.
    pub fn update_withheld(&mut self, outbox: &mut Outbox) {
        let Unusable { held_by_stuck, lost_gpus, memory } = &self.unusable;
        let capacity = &self.resources.capacity;
        let mem = memory.beyond(|job| Some(self.run_queues.reserved_memory(job)?.1)).min(capacity.resources.mem);
        let lost: Vec<u32> = lost_gpus.iter().copied().filter(|gpu| (*gpu as usize) < capacity.gpus.len()).collect();
        let unusable = Amount { resources: Resources { cpus: 0, mem }, ..Amount::of_devices(&lost, WHOLE_GPU) };
        let new = unusable.clone().plus(held_by_stuck);
        self.resources.is_memory_exhausted = memory.is_exhausted;
        if new != self.withheld {
            self.resources.used.add(&new);
            self.resources.used.remove(&self.withheld);
            self.withheld = new;
            outbox.push(ShardEvent::Withheld(self.link, unusable));
        }
    }

    /// Returns how many slots and tasks the node has.
    pub fn check_invariants(&self) -> (u32, u32) {
        self.run_queues.check_invariants();
        let queues = || self.run_queues.iter().map(|(_, queue)| queue);
        let used = queues().fold(self.withheld.clone(), |sum, queue| sum.plus(&queue.slot.times(queue.slots)));
        assert_eq!(used.minus(&Amount::default()), self.resources.used.clone().minus(&Amount::default()));
        (queues().map(|queue| queue.slots).sum(), queues().map(|queue| queue.tasks).sum())
    }

    fn refill(&mut self, id: Fence, now: Timestamp, outbox: &mut Outbox) {
        let Some(queue) = self.run_queues.get(id).filter(|queue| queue.refill && self.may_follow_in(queue, now)) else {
            return;
        };
        let tasks = queue.wanted_tasks();
        if tasks == 0 {
            return;
        }
        let vacated = queue.slot.times(queue.slots.saturating_sub(queue.tasks).max(1));
        let spare = self.resources.capacity.clone().minus(&self.resources.used).plus(&vacated);
        let fence = outbox.next_fence();
        outbox.push(ShardEvent::Proposed(Proposal {
            link: self.link,
            key: queue.request.key,
            run_queue: id,
            fence,
            slot: queue.slot.clone(),
            slots: queue.slots,
            tasks,
            cause: Cause::Refill { spare, mean_runtime: queue.mean_runtime },
        }));
        self.run_queues.add_tasks(id, tasks, fence);
    }

    /// Whether the node's state lets another task follow in one of this run queue's slots.
    fn may_follow_in(&self, queue: &RunQueue, now: Timestamp) -> bool {
        let NodeResources { capacity, used, availability, .. } = &self.resources;
        // A prefetched task may wait for a whole one before it starts.
        let outlasts_node = match (availability.expires_at, queue.request.time_limit()) {
            (Some(expiry), Some(limit)) => now.plus(2 * limit) > expiry,
            _ => false,
        };
        // A refill delays nobody if the node is reserved for just such a task.
        let delays_nobody = match &self.claims[..] {
            [] => true,
            [only] => only.request.key == queue.request.key,
            _ => false,
        };
        queue.request.shape.reuse != SlotReuse::Never
            && availability.is_open
            && availability.closes_at.is_none()
            && !outlasts_node
            && capacity.covers(used)
            && delays_nobody
    }

    fn release_slots(&mut self, id: Fence, at_most: u32) {
        let freed = self.run_queues.release_slots(id, at_most);
        self.resources.used.remove(&freed);
    }
}
