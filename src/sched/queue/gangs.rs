//! Placing tasks that need several nodes at once.
//!
//! The Queue chooses the nodes from its own records and charges their shards, so a start is all or nothing whichever
//! shards they belong to. So is a reservation, which rules out a deadlock between two such tasks.

use std::cmp::Reverse;
use std::time::Duration;

use super::Queue;
use super::reservations::{FIRST_PATIENCE, WORTH_MOVING};
use crate::messages::batch::Change;
use crate::messages::shard::{Shape, ToShard};
use crate::messages::wire::node::{Command, Grant, GrantedRange};
use crate::model::gang::GangAllocation;
use crate::model::ids::{Fence, JobId, NodeId};
use crate::model::task_map::{Phase, Placement};
use crate::model::time::Timestamp;
use crate::model::usage::Load;

/// The nodes that are reserved for a job's next task.
pub struct Muster {
    /// The one that is likely to have room last comes first.
    pub nodes: Vec<NodeId>,
    /// When all have room at the latest, if that is known. Until then other tasks may use them.
    pub ready_by: Option<Timestamp>,
    /// Preemption has chosen them.
    pub evicts: bool,
}

impl Queue {
    /// The job with several nodes that has reserved this one.
    pub(super) fn gang_at(&self, node: NodeId) -> Option<JobId> {
        let id = self.reservations.get(&node)?.claims.first()?.job;
        self.jobs[&id].is_gang().then_some(id)
    }

    fn has_berth(&self, id: JobId, node: NodeId) -> bool {
        let (shape, site) = (&self.shapes[self.jobs[&id].entry.shape].shape, &self.members[&node].site);
        let room = match self.gang_at(node) == Some(id) {
            true => site.room_despite_gate(shape, self.now),
            false => site.room_for(shape, self.now),
        };
        room > 0 && self.may_start_on(id, node)
    }

    pub(super) fn is_mustered(&self, id: JobId) -> bool {
        self.jobs[&id].muster.as_ref().is_some_and(|muster| muster.nodes.iter().all(|node| self.has_berth(id, *node)))
    }

    /// For each node that has room for this need, how long a task may run there: the longest first, and with no end
    /// `Duration::MAX`. It holds for any width and time limit, so one look at the nodes serves many shapes.
    pub(super) fn backfill_windows(&self, shape: &Shape) -> Vec<Duration> {
        let allowed = self.members.iter().filter(|(node, _)| shape.nodes.contains(node.0 as usize));
        let mut windows: Vec<_> =
            allowed.filter_map(|(_, member)| member.site.backfill_window(shape, self.now)).collect();
        windows.sort_unstable_by_key(|window| Reverse(*window));
        windows
    }

    /// The nodes on which its next task could start now: those that it has reserved, and then the fullest.
    pub(super) fn berths(&self, id: JobId) -> Option<Vec<NodeId>> {
        let job = &self.jobs[&id];
        let mut nodes: Vec<NodeId> = self.members.keys().copied().filter(|node| self.has_berth(id, *node)).collect();
        nodes.get(job.width() as usize - 1)?;
        nodes.sort_by_cached_key(|node| {
            let site = &self.members[node].site;
            (
                self.gang_at(*node) != Some(id),
                site.capacity.gpus.len(),
                site.capacity.resources.minus(site.used.resources),
            )
        });
        nodes.truncate(job.width() as usize);
        nodes.sort_by_key(|node| &self.members[node].record.spec.name);
        Some(nodes)
    }

    /// Does nothing if the room or the quota has just gone to a reservation.
    pub(super) fn start_gang(&mut self, id: JobId) {
        let Some(nodes) = self.berths(id) else { return };
        let reserved = self.release_muster(id);
        let (job, charge) = (&self.jobs[&id], self.shapes[self.jobs[&id].entry.shape].charge);
        if let Some(range) = job.tasks.first_unplaced().filter(|_| job.demand() > 0 && self.headroom(id, charge) > 0) {
            self.counters.fence += 1;
            let (fence, position) = (Fence(self.counters.fence), range.span.start);
            nodes.iter().for_each(|node| self.take_berth(id, *node, fence));
            let shares: Vec<_> = nodes.iter().map(|node| self.share(id, *node, fence)).collect();
            let held = nodes.iter().fold(Load::default(), |sum, node| sum.plus(self.load_held(id, *node, fence)));
            let ranges =
                vec![GrantedRange { span: position..position + 1, fence, attempt: range.status.counts.attempts + 1 }];
            for (rank, &node) in nodes.iter().enumerate() {
                let allocation = if rank == 0 { shares.clone() } else { vec![shares[rank].clone()] };
                let (slots, follows) = (self.jobs[&id].holding(node).slots, rank > 0);
                let grant = Grant { job: id, slots, allocation, follows, ranges: ranges.clone(), watched: true };
                self.command(node, Command::Grant(grant));
            }
            self.changes.push(Change::Allocation { job: id, fence, shares });
            self.changed_jobs.insert(id);
            let job = self.job_mut(id);
            let placed = Phase::Placed(Placement { node: nodes[0], fence, started: false, pending: None });
            job.tasks.set(position..position + 1, range.status.with(placed));
            job.gangs.insert(fence, GangAllocation::new(position, nodes, held));
            job.changed_crews.insert(fence);
        }
        // Only now, or a shard could give their room away before it hears of the charge.
        reserved.into_iter().for_each(|node| self.drop_reservation(node));
        self.rerank(id);
    }

    fn take_berth(&mut self, id: JobId, node: NodeId, fence: Fence) {
        let (need, site) = (&self.jobs[&id].need, &self.members[&node].site);
        let claim = site.capacity.claim(need, &site.used, 1);
        let gpus = need.of_devices(&claim.devices());
        self.tell_shard(node, |link| ToShard::Charge(link, claim));
        self.change_holding(id, node, |holding| {
            (holding.slots, holding.tasks) = (holding.slots + 1, holding.tasks + 1)
        });
        self.seat_new_task(id, node, fence, gpus);
    }

    /// Returns the nodes, whose gates are still up.
    fn release_muster(&mut self, id: JobId) -> Vec<NodeId> {
        let nodes = self.jobs[&id].muster.as_ref().map(|muster| muster.nodes.clone()).unwrap_or_default();
        self.drop_claims(id, 0);
        nodes
    }

    /// `openings` are in order of time.
    pub(super) fn muster_unless_reserved(&mut self, id: JobId, openings: Vec<(Timestamp, NodeId)>) {
        if let Some(soonest) = openings.get(..self.jobs[&id].width() as usize).filter(|_| self.jobs[&id].reserved == 0)
        {
            self.muster(id, soonest.iter().rev().map(|(_, node)| *node).collect(), false, FIRST_PATIENCE);
        }
    }

    /// In place of any that it has. No other job may have reserved them.
    pub(super) fn muster(&mut self, id: JobId, nodes: Vec<NodeId>, evicts: bool, patience: Duration) {
        self.release_muster(id).into_iter().for_each(|node| self.drop_reservation(node));
        if self.jobs[&id].demand() == 0 || self.headroom(id, self.shapes[self.jobs[&id].entry.shape].charge) == 0 {
            return;
        }
        for &node in &nodes {
            self.claim(id, node);
            self.reservations.entry(node).and_modify(|reservation| reservation.patience = patience);
        }
        let ready_by = self.ready_by(id, &nodes).filter(|_| !evicts);
        self.job_mut(id).muster = Some(Muster { nodes: nodes.clone(), ready_by, evicts });
        nodes.into_iter().for_each(|node| self.review(node));
    }

    fn ready_by(&self, id: JobId, nodes: &[NodeId]) -> Option<Timestamp> {
        let opening = |node: &NodeId| Some(self.timeline(*node).certain_opening(&self.jobs[&id].need)?.0);
        nodes.iter().try_fold(self.now, |latest, node| Some(latest.max(opening(node)?)))
    }

    /// Called for each of its nodes. It may be waiting for a task that never ends, while other nodes would do.
    pub(super) fn age_muster(&mut self, id: JobId, node: NodeId) {
        let job = &self.jobs[&id];
        let Some(muster) = job.muster.as_ref().filter(|muster| muster.nodes[0] == node && !muster.evicts) else {
            return;
        };
        let (own, shape) = (muster.nodes.clone(), self.shapes[job.entry.shape].shape.clone());
        let ready_by = self.ready_by(id, &own);
        self.job_mut(id).muster.iter_mut().for_each(|muster| muster.ready_by = ready_by);
        let (since, patience) = (self.reservations[&node].since, self.reservations[&node].patience);
        if self.now.since(since) < patience || !self.reserving.is_left(self.now) {
            return;
        }
        let (mut openings, _, cost) = self.openings(&shape, &[]);
        self.reserving.spend(cost);
        let opening =
            |node: &NodeId| (self.timeline(*node).likely_opening(&shape.need).unwrap_or(Timestamp(i64::MAX)), *node);
        let present: Vec<_> = own.iter().map(opening).collect();
        let wait = |openings: &[(Timestamp, NodeId)]| {
            openings.iter().map(|(at, _)| at.since(self.now)).max().unwrap_or_default()
        };
        openings.extend(&present);
        openings.sort_unstable();
        openings.truncate(own.len());
        let better: Vec<NodeId> = openings.iter().rev().map(|(_, node)| *node).collect();
        // Where it has a certain start, it gives that up only for a certain one.
        if wait(&openings) < wait(&present) / WORTH_MOVING
            && (ready_by.is_none() || self.ready_by(id, &better).is_some())
        {
            return self.muster(id, better, false, 2 * patience);
        }
        let now = self.now;
        self.reservations.entry(node).and_modify(|one| (one.since, one.patience) = (now, 2 * patience));
    }
}
