//! Prefetch across jobs, for a user who submits many short jobs instead of an array.
//!
//! A *successor* is a job of one task that is granted to a node without a slot. The node starts it in the slot of a like job
//! that has succeeded, and says so. Until then it is a prefetched task as any other: it keeps its place in the order, and is
//! recalled for a slot that is free elsewhere, if no later job wants that.

use std::time::Duration;

use super::Queue;
use super::job::{Job, NodeQueue, PREFETCH_HORIZON};
use super::order::Entry;
use crate::model::ids::{AttemptKey, JobId, NodeId};

/// Over the whole cluster. One with more slots than this hides a round trip by their number, and has no successors.
const MOST_SUCCESSORS: f64 = 512.0;
const MOST_PER_SLOT: u32 = 32;

/// The jobs of one task that have lately succeeded on a node.
#[derive(Debug, Clone, Copy)]
pub struct Succession {
    lane: Entry,
    mean_runtime: Duration,
    /// One has ended since the last tick.
    is_moving: bool,
}

fn is_successor(job: &Job, node: NodeId) -> bool {
    job.definition.spec.passes_slots() && job.holding(node).prefetched() > 0
}

impl Queue {
    pub(super) fn note_runtime_for_successors(&mut self, id: JobId, node: NodeId, runtime: Duration) {
        let job = &self.jobs[&id];
        if job.definition.spec.passes_slots() && self.shares.cluster().cpus <= MOST_SUCCESSORS {
            let lane = job.entry.lane();
            let earlier = self.successions.get(&node).filter(|known| known.lane == lane);
            let mean_runtime = earlier.map_or(runtime, |known| (known.mean_runtime * 7 + runtime) / 8);
            self.successions.insert(node, Succession { lane, mean_runtime, is_moving: true });
        }
    }

    pub(super) fn on_handed_over(&mut self, node: NodeId, from: AttemptKey, to: JobId) {
        let has_slot = self.current(node, from).is_some() && self.jobs[&from.job].holding(node).slots > 0;
        let is_there = |job: &Job| {
            job.holding(node).tasks > 0 && job.definition.shares_slots_with(&self.jobs[&from.job].definition)
        };
        if has_slot && self.jobs.get(&to).is_some_and(|job| is_there(job)) {
            self.change_holding(from.job, node, |holding| {
                (holding.slots, holding.queue) = (holding.slots - 1, NodeQueue::Empty)
            });
            self.change_holding(to, node, |holding| holding.slots += 1);
            self.settle(to);
        }
    }

    /// On the nodes that have changed since the last batch.
    pub(super) fn line_up_successors(&mut self) {
        let changed = self.successions.iter().filter(|(node, _)| self.changed_nodes.contains(node));
        for (node, succession) in Vec::from_iter(changed.map(|(node, succession)| (*node, *succession))) {
            match self.successors_wanted(node, succession) {
                Some(count) => self.add_successors(node, succession.lane, count),
                None => self.recall_successors(node),
            }
        }
    }

    /// How many more. None if the node should have none at all.
    fn successors_wanted(&self, node: NodeId, Succession { lane, mean_runtime, .. }: Succession) -> Option<u32> {
        let member = self.members.get(&node)?;
        let alike = member.jobs.iter().map(|id| &*self.jobs[id]);
        let alike = alike.filter(|job| job.entry.lane() == lane && job.definition.spec.passes_slots());
        let (waiting, running): (Vec<&Job>, Vec<&Job>) = alike.partition(|job| is_successor(job, node));
        let (example, shape) = (running.iter().chain(&waiting).next()?.definition.id, &self.shapes[lane.shape].shape);
        let rivals = self.order.heads().filter(|head| head.lane() != lane);
        if mean_runtime > PREFETCH_HORIZON
            || !self.may_refill(example, node)
            || self.is_contested_by(rivals, example, node)
        {
            return None;
        }
        let slots: u32 = running.iter().map(|job| job.holding(node).slots).sum();
        let to_cover = PREFETCH_HORIZON.div_duration_f64(mean_runtime).min(MOST_PER_SLOT.into()) * f64::from(slots);
        let depth = to_cover.min(MOST_SUCCESSORS * member.size.cpus / self.shares.cluster().cpus) as u32;
        let can_grow = self.room_for(shape) > 0 && self.headroom(example, self.jobs[&example].holding(node).each) > 0;
        // Topping up only from half empty spares most walks through the lane.
        let is_due = waiting.len() as u32 <= depth / 2 && !can_grow && !self.has_open_offer();
        Some(if is_due { depth - waiting.len() as u32 } else { 0 })
    }

    /// Those that could be successors, in order, up to the first that could not.
    fn next_in_line(&self, lane: Entry) -> impl Iterator<Item = JobId> {
        let jobs = self.order.lane(lane).map(|entry| &self.jobs[&entry.job()]);
        let in_line = jobs.take_while(|job| job.definition.spec.passes_slots() && job.reserved == 0);
        in_line.filter(|job| job.nodes().next().is_none()).map(|job| job.definition.id)
    }

    fn add_successors(&mut self, node: NodeId, lane: Entry, count: u32) {
        for id in Vec::from_iter(self.next_in_line(lane).take(count as usize)) {
            self.grant(id, node, 1);
        }
    }

    /// Who gets a slot that was found for this job. A successor on another node would start there before a recall came.
    pub(super) fn taker_of_slot(&self, id: JobId, node: NodeId) -> JobId {
        let waits_elsewhere = |job: &Job| job.nodes().any(|other| other != node && is_successor(job, other));
        let job = self.jobs.get(&id).filter(|job| job.definition.spec.passes_slots() && waits_elsewhere(job));
        job.and_then(|job| self.next_in_line(job.entry.lane()).next()).unwrap_or(id)
    }

    fn recall_successors(&mut self, node: NodeId) {
        let jobs = self.members.get(&node).into_iter().flat_map(|member| &member.jobs);
        for id in Vec::from_iter(jobs.filter(|id| is_successor(&self.jobs[id], node)).copied()) {
            self.recall(id, node, u32::MAX);
        }
    }

    /// The jobs before them have turned out to be long.
    pub(super) fn age_successions(&mut self) {
        let stalled = self.successions.extract_if(.., |_, succession| !std::mem::take(&mut succession.is_moving));
        for (node, _) in Vec::from_iter(stalled) {
            self.recall_successors(node);
        }
    }
}
