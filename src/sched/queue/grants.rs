//! Filling a job's slots with tasks: grants, prefetch and recall.
//!
//! A slot whose task has ended is refilled from the same job without asking the shard, unless a job ahead could use
//! that node. Then it goes back to the shard, and the usual order decides.

use super::Queue;
use super::job::{Holding, NodeQueue};
use crate::messages::batch::Change;
use crate::messages::node::{Command, Grant, GrantedRun};
use crate::messages::shard::ToShard;
use crate::model::ids::{Fence, JobId, NodeId};
use crate::model::resources::{Shape, Share};
use crate::model::task_map::{Phase, Placement, Standing, Tries};

impl Queue {
    /// Takes slots that a shard has just placed.
    pub(super) fn add_slots(&mut self, id: JobId, node: NodeId, slots: u32) {
        let had_prefetched = self.jobs[&id].holding(node).prefetched() > 0;
        self.change_holding(id, node, |holding| holding.slots += slots);
        if had_prefetched {
            // The node must hear of the new slots even if it needs no task for them.
            self.grant(id, node, 0);
        }
        self.settle(id);
    }

    /// Someone waits for single tasks of this job, so its nodes must stop gathering results.
    pub fn watch_closely(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.watched) {
            job.watched = true;
            let nodes = job.prefetched.nodes.clone();
            nodes.into_iter().for_each(|node| self.grant(id, node, 0));
        }
    }

    pub(super) fn may_start_on(&self, id: JobId, node: NodeId) -> bool {
        !self.paused && self.members[&node].takes_work() && !self.jobs[&id].track.avoided.contains_key(&node)
    }

    /// After tasks have left a node: refills their slots, or gives them up.
    pub(super) fn resupply(&mut self, id: JobId, node: NodeId) {
        let (job, capacity) = (&self.jobs[&id], self.members[&node].record.spec.capacity);
        let keeps_slots = self.may_start_on(id, node) && job.allowance() >= 0 && !self.ready.outranks(id, capacity);
        if keeps_slots {
            let holding = job.holding(node);
            let wanted_elsewhere = job.empty_slots.sum - holding.empty_slots();
            let depth = if wanted_elsewhere == 0 && holding.recalled == 0 && !job.track.is_failing_on(node) {
                job.prefetch_depth(holding.slots)
            } else {
                0
            };
            // Topping up only from half empty makes grants fewer and larger.
            if depth > 0 && holding.tasks <= holding.slots + depth / 2 && job.tasks.unplaced() > 0 {
                self.grant(id, node, holding.slots + depth - holding.tasks);
            }
        } else {
            self.release_slots(id, node, u32::MAX);
        }
        if !keeps_slots || self.jobs[&id].track.is_failing_on(node) {
            self.recall(id, node, u32::MAX);
        }
        self.settle(id);
    }

    /// Leaves the job no empty slot, unless a recalled task is on its way to it.
    pub(super) fn settle(&mut self, id: JobId) {
        loop {
            let job = &self.jobs[&id];
            let Some(&node) = job.empty_slots.nodes.first() else { break };
            let unfillable = job.empty_slots.sum.saturating_sub(job.prefetched.sum);
            if job.tasks.unplaced() > 0 {
                self.grant(id, node, job.holding(node).empty_slots());
            } else if unfillable > 0 {
                self.release_slots(id, node, unfillable);
            } else {
                self.recall_for_empty_slots(id);
                break;
            }
        }
        self.rerank(id);
    }

    fn recall_for_empty_slots(&mut self, id: JobId) {
        loop {
            let job = &self.jobs[&id];
            let missing = job.empty_slots.sum.saturating_sub(job.recalled.sum);
            let unasked = job.prefetched.nodes.difference(&job.recalled.nodes).next();
            let Some(&node) = unasked.filter(|_| missing > 0) else { return };
            self.recall(id, node, missing.max(job.holding(node).prefetched() / 2));
        }
    }

    /// `ahead` has become ready: later jobs must not go on starting prefetched tasks where it could run.
    pub(super) fn recall_behind(&mut self, ahead: JobId, shape: Shape) {
        let later = self.prefetching.range(JobId(ahead.0 + 1)..);
        let holdings = later.flat_map(|id| self.jobs[id].prefetched.nodes.iter().map(|node| (*id, *node)));
        let contested: Vec<_> =
            holdings.filter(|(_, node)| self.members[node].record.spec.capacity.covers(shape)).collect();
        contested.into_iter().for_each(|(id, node)| self.recall(id, node, u32::MAX));
    }

    pub(super) fn recall(&mut self, id: JobId, node: NodeId, count: u32) {
        let holding = self.jobs[&id].holding(node);
        let count = count.min(holding.tasks.saturating_sub(holding.slots));
        if count > holding.recalled && holding.queue != NodeQueue::Empty {
            self.command(node, Command::Recall { job: id, count: count - holding.recalled });
            self.change_holding(id, node, |holding| (holding.recalled, holding.queue) = (count, NodeQueue::Asked));
            self.recalls.entry((id, node)).or_insert(false);
        }
    }

    /// Stops waiting for nodes that have let a whole tick pass without answering a recall.
    pub(super) fn age_recalls(&mut self) {
        for ((id, node), overdue) in std::mem::take(&mut self.recalls) {
            if self.jobs.get(&id).is_none_or(|job| job.holding(node).recalled == 0) {
                continue;
            }
            if overdue {
                self.change_holding(id, node, |holding| holding.silent = true);
                self.settle(id);
            } else {
                self.recalls.insert((id, node), true);
            }
        }
    }

    /// Gives the node up to `count` of the first waiting tasks.
    fn grant(&mut self, id: JobId, node: NodeId, count: u32) {
        self.counters.fence += 1;
        let fence = Fence(self.counters.fence);
        let job = self.job_mut(id);
        let mut runs = Vec::new();
        let mut granted = 0;
        while granted < count
            && let Some(run) = job.tasks.first_unplaced()
        {
            let span = run.span.start..run.span.start + run.count().min(count - granted);
            let placed = Phase::Placed(Placement { node, fence, started: false, order: None });
            job.tasks
                .set(span.clone(), Standing { phase: placed, tries: Tries { lapsed: None, ..run.standing.tries } });
            granted += span.end - span.start;
            runs.push(GrantedRun { span, fence, attempt: run.standing.tries.attempts + 1 });
        }
        let (slots, resources, watched) = (job.holding(node).slots, job.shape(), job.watched);
        let allocation = vec![Share { node: self.members[&node].record.spec.name.clone(), resources }];
        if granted > 0 {
            self.change_holding(id, node, |holding| {
                (holding.tasks, holding.queue) = (holding.tasks + granted, NodeQueue::Granted)
            });
            self.changed_jobs.insert(id);
            self.changes.push(Change::Allocation { job: id, fence, shares: allocation.clone() });
        }
        self.command(node, Command::Grant(Grant { job: id, slots, allocation, runs, watched }));
    }

    /// Gives up to `count` empty slots back to the shard.
    pub(super) fn release_slots(&mut self, id: JobId, node: NodeId, count: u32) {
        let job = &self.jobs[&id];
        let count = count.min(job.holding(node).empty_slots());
        if count > 0 {
            let freed = job.shape().times(count);
            self.change_holding(id, node, |holding| holding.slots -= count);
            self.tell_shard(node, |link| ToShard::Release(link, freed));
        }
    }

    /// The one place where a holding changes, so that all that is derived from it stays right.
    pub(super) fn change_holding(&mut self, id: JobId, node: NodeId, change: impl FnOnce(&mut Holding)) {
        let job = self.job_mut(id);
        let old = job.holding(node);
        let mut new = old;
        change(&mut new);
        job.set_holding(node, new);
        let shape = job.shape();
        if job.prefetched.sum > 0 {
            self.prefetching.insert(id);
        } else {
            self.prefetching.remove(&id);
        }
        let member = self.member_mut(node);
        if new.slots > 0 || new.tasks > 0 {
            member.jobs.insert(id);
        } else {
            member.jobs.remove(&id);
        }
        if new.slots != old.slots {
            member.record.used = member.record.used.plus(shape.times(new.slots)).minus(shape.times(old.slots));
            self.changed_nodes.insert(node);
        }
    }
}
