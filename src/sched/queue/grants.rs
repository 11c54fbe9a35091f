//! Filling a job's slots with tasks: grants, prefetch and recall.
//!
//! A slot whose task has ended is refilled from the same job without asking the shard, unless a job ahead could use
//! that room. Then it goes back to the shard, and the usual order decides.

use std::time::Duration;

use super::Queue;
use super::job::{Holding, NodeQueue};
use super::order::Entry;
use super::quotas::{Promised, Shortage};
use crate::messages::batch::Change;
use crate::messages::shard::{Site, ToShard};
use crate::messages::wire::node::{Command, Grant, GrantedRange};
use crate::model::ids::{Fence, JobId, NodeId};
use crate::model::need::Amount;
use crate::model::resources::Resources;
use crate::model::task_map::{AttemptCounts, Phase, Placement, TaskStatus};
use crate::model::usage::Load;

/// Rivals that were already waiting let a job keep its slots this long, so that short tasks are not interleaved one by one.
/// A job that arrives is heeded at once.
const TIME_SLICE: Duration = Duration::from_millis(100);
/// With more lanes than this ahead, a slot goes back to the shard rather than have them all looked at.
const LANES_CHECKED: usize = 4096;

impl Queue {
    /// Takes slots that have just been charged at the shard. A task with `gpus` comes alone.
    pub(super) fn add_slots(&mut self, id: JobId, node: NodeId, slots: u32, gpus: Amount) {
        let (had_prefetched, checked) =
            (self.jobs[&id].holding(node).prefetched() > 0, Some((self.now, self.arrivals)));
        self.change_holding(id, node, |holding| (holding.slots, holding.checked) = (holding.slots + slots, checked));
        let job = &self.jobs[&id];
        if job.has_own_grants() {
            let mem = if job.definition.spec.varies_in_memory() { job.need.resources.mem } else { 0 };
            for _ in 0..slots {
                self.seat_new_task(
                    id,
                    node,
                    Fence(self.counters.fence + 1),
                    gpus.clone().plus(&Resources { cpus: 0, mem }.into()),
                );
                self.grant(id, node, 1);
            }
        } else if had_prefetched {
            // The node must hear of the new slots even if it needs no task for them.
            self.grant(id, node, 0);
        }
        self.settle(id);
    }

    pub(super) fn headroom(&self, id: JobId, each: Resources) -> u32 {
        self.quotas.headroom(&self.jobs[&id].draws, each, &Promised::default()).unwrap_or(0)
    }

    /// Whether its quotas let it start a task. If not, what it waits for, unless no waiting would help.
    pub(super) fn obstacle(&self, entry: Entry) -> Result<(), Option<Shortage>> {
        let (job, charge) = (&self.jobs[&entry.job()], self.shapes[entry.shape].charge);
        match self.quotas.headroom(&job.draws, charge, &Promised::default()) {
            Err(shortage) if job.reserved == 0 => {
                Err(self.quotas.hopeless(&job.draws, charge).is_none().then_some(shortage))
            }
            _ => Ok(()),
        }
    }

    /// Whether a job ahead could use the room, or the quota, that one of these slots takes.
    fn is_outranked(&self, id: JobId, node: NodeId) -> bool {
        let job = &self.jobs[&id];
        let without = Load::new(job.holding(node).each, job.need.gpus).times(-1.0);
        let ahead = self.order.ahead_of(job.entry, |share| self.shares.level(share, without, self.now));
        self.is_contested_by(ahead, id, node)
    }

    /// The same, for any of these heads of lanes.
    pub(super) fn is_contested_by(&self, heads: impl Iterator<Item = Entry>, id: JobId, node: NodeId) -> bool {
        let (job, member) = (&self.jobs[&id], &self.members[&node]);
        let (holding, site) = (job.holding(node), &member.site);
        let used = site.used.clone().minus(&job.need.times(holding.each, holding.empty_slots().max(1)));
        heads.enumerate().any(|(count, head)| match self.obstacle(head) {
            _ if count == LANES_CHECKED => true,
            Err(shortage) => shortage.is_some_and(|shortage| job.draws.takes_from(shortage, holding.each)),
            Ok(()) => {
                let shape = &self.shapes[head.shape].shape;
                member.could_run(shape)
                    && site.admits(shape, self.now)
                    && (self.jobs[&head.job()].reserved == 0
                        || (shape.width == 1 && site.capacity.room_for(&shape.need, &used) > 0))
            }
        })
    }

    /// Whether the node's state and the job's limits let another of its tasks follow in a slot.
    pub(super) fn may_refill(&self, id: JobId, node: NodeId) -> bool {
        let (job, Site { capacity, used, door }) = (&self.jobs[&id], &self.members[&node].site);
        // A prefetched task may wait for a whole one.
        let outlasts = |(at, limit): (_, Duration)| self.now.plus(2 * limit) > at;
        self.may_start_on(id, node)
            && job.allowance() >= 0
            && !job.has_own_grants()
            && capacity.covers(used)
            && (door.gate.is_none() || self.is_reserved_only_for(id, node))
            && door.closes_at.is_none()
            && !door.expires_at.zip(job.definition.spec.time_limit()).is_some_and(outlasts)
            && !self.quotas.is_overdrawn(&job.draws, job.holding(node).each)
    }

    /// Whether the job may go on using its slots there without asking the shard.
    fn keeps_slots(&mut self, id: JobId, node: NodeId) -> bool {
        if !self.may_refill(id, node) {
            return false;
        }
        let job = &self.jobs[&id];
        let holding = job.holding(node);
        let is_fresh = |(at, arrivals)| arrivals == self.arrivals && at <= self.now && self.now.since(at) < TIME_SLICE;
        if job.tasks.unplaced() + job.prefetched.sum == 0 || holding.checked.is_some_and(is_fresh) {
            return true;
        }
        self.update_levels();
        let checked = (!self.is_outranked(id, node)).then_some((self.now, self.arrivals));
        self.change_holding(id, node, |holding| holding.checked = checked);
        checked.is_some()
    }

    /// Someone waits for single tasks of this job, so its nodes must stop gathering results.
    pub fn watch_closely(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.watched && !job.definition.spec.is_lone_task()) {
            job.watched = true;
            let nodes = job.prefetched.nodes.clone();
            nodes.into_iter().for_each(|node| self.grant(id, node, 0));
        }
    }

    pub(super) fn may_start_on(&self, id: JobId, node: NodeId) -> bool {
        !self.paused && self.members[&node].takes_work() && self.shapes[self.jobs[&id].entry.shape].shape.allows(node)
    }

    /// After tasks have left a node: refills their slots, or gives them up.
    pub(super) fn resupply(&mut self, id: JobId, node: NodeId) {
        let keeps_slots = self.keeps_slots(id, node);
        let job = &self.jobs[&id];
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
        self.review_lineup(id);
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
    pub(super) fn recall_behind(&mut self, ahead: Entry, demand: u32) {
        let shape = &self.shapes[ahead.shape].shape;
        let shortage = match self.obstacle(ahead) {
            _ if self.prefetching.is_empty() => return,
            Err(None) => return,
            Ok(()) if shape.width == 1 && self.room_for(shape) >= demand => {
                self.deferred_recalls.insert(ahead.lane());
                return;
            }
            obstacle => obstacle.err().flatten(),
        };
        let level = |share| self.shares.level(share, Load::default(), self.now);
        let rank = |payer| (level(self.shares.group_of(payer)), level(payer));
        let is_behind = |other: &Entry| {
            ahead.always_precedes(other)
                || (ahead.tier == other.tier && ahead.payer != other.payer && rank(ahead.payer) < rank(other.payer))
        };
        let later = self.prefetching.iter().filter(|id| is_behind(&self.jobs[id].entry));
        let holdings = later.flat_map(|id| self.jobs[id].prefetched.nodes.iter().map(|node| (*id, *node)));
        let is_in_the_way = |(id, node): &(JobId, NodeId)| match shortage {
            Some(shortage) => self.jobs[id].draws.takes_from(shortage, self.jobs[id].holding(*node).each),
            None => self.members[node].could_run(shape),
        };
        let contested: Vec<_> = holdings.filter(is_in_the_way).collect();
        contested.into_iter().for_each(|(id, node)| self.recall(id, node, u32::MAX));
    }

    /// The room that a lane counted on may have gone to others, or lie on nodes that it cannot use.
    pub(super) fn make_deferred_recalls(&mut self) {
        for lane in std::mem::take(&mut self.deferred_recalls) {
            let head = self.order.lane(lane).next();
            head.into_iter().for_each(|head| self.recall_behind(head, 1));
        }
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
    pub(super) fn grant(&mut self, id: JobId, node: NodeId, count: u32) {
        self.counters.fence += 1;
        let fence = Fence(self.counters.fence);
        let job = self.job_mut(id);
        let mut ranges = Vec::new();
        let mut granted = 0;
        while granted < count
            && let Some(range) = job.next_unplaced()
        {
            let span = range.span.start..range.span.start + range.count().min(count - granted);
            let placed = Phase::Placed(Placement { node, fence, started: false, pending: None });
            job.tasks.set(
                span.clone(),
                TaskStatus { phase: placed, counts: AttemptCounts { expired: None, ..range.status.counts } },
            );
            granted += span.end - span.start;
            ranges.push(GrantedRange { span, fence, attempt: range.status.counts.attempts + 1 });
        }
        let (slots, watched) = (job.holding(node).slots, job.watched);
        if granted > 0 {
            self.change_holding(id, node, |holding| {
                (holding.tasks, holding.queue) = (holding.tasks + granted, NodeQueue::Granted)
            });
            self.changed_jobs.insert(id);
        }
        // Only now, since a successor had no holding before.
        let allocation = vec![self.share(id, node, fence)];
        self.changes.extend((granted > 0).then(|| Change::Allocation { job: id, fence, shares: allocation.clone() }));
        self.command(node, Command::Grant(Grant { job: id, slots, allocation, follows: false, ranges, watched }));
    }

    /// Gives up to `count` empty slots back to the shard.
    pub(super) fn release_slots(&mut self, id: JobId, node: NodeId, count: u32) {
        let job = &self.jobs[&id];
        let count = count.min(job.holding(node).empty_slots());
        if count > 0 {
            let freed = job.need.times(job.holding(node).each, count);
            self.change_holding(id, node, |holding| holding.slots -= count);
            self.tell_shard(node, |link| ToShard::Release(link, freed));
            self.expect_room(node);
        }
    }

    /// The one place where a holding changes, so that all that is derived from it stays right.
    pub(super) fn change_holding(&mut self, id: JobId, node: NodeId, change: impl FnOnce(&mut Holding)) {
        let each = self.jobs[&id].slot_on(&self.members[&node].site.capacity);
        let job = self.job_mut(id);
        let old = job.holding(node);
        let mut new = if old.slots == 0 { Holding { each, ..old } } else { old };
        change(&mut new);
        job.set_holding(node, new);
        if job.prefetched.sum > 0 {
            self.prefetching.insert(id);
        } else {
            self.prefetching.remove(&id);
        }
        let is_there = |holding: Holding| holding.slots > 0 || holding.tasks > 0;
        if is_there(new) != is_there(old) {
            let jobs = &mut self.member_mut(node).jobs;
            _ = if is_there(new) { jobs.insert(id) } else { jobs.remove(&id) };
            self.note_whether_preemptible(id);
        }
        if new.slots != old.slots {
            let (job, more) = (&self.jobs[&id], i64::from(new.slots) - i64::from(old.slots));
            let amount = job.need.times(new.each, new.slots.abs_diff(old.slots));
            self.quotas.hold(&job.draws, new.each, more);
            self.shares.hold(job.entry.payer, Load::new(new.each, job.need.gpus), more, self.now);
            let used = &mut self.member_mut(node).site.used;
            if more > 0 {
                used.add(&amount)
            } else {
                used.remove(&amount)
            }
            if self.members[&node].withheld.memory.by_job.contains_key(&id) {
                self.charge_withheld(node);
            }
            self.changed_nodes.insert(node);
            self.worth_offering = true;
            self.disturb(node);
        }
    }
}
