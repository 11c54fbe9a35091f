//! Gangs: attempts that have several nodes at once.
//!
//! A gang starts in two steps, so that it gets all of its nodes or none, whichever shards they belong to. Each shard
//! prepares its slots, and then the Queue grants them all or gives them all back.
//!
//! The first node to leave a gang has the others stopped. The task's fate is decided when the last has left, so it never
//! runs again while any of it may be left.

use std::collections::{BTreeMap, BTreeSet};

use super::Queue;
use super::inventory::Loss;
use super::parts::dispatcher::Topic;
use crate::messages::batch::Change;
use crate::messages::negotiator::{Proposal, Question};
use crate::messages::node::Link;
use crate::messages::wire::node::{Command, Grant, GrantedRange};
use crate::messages::wire::runner::StopCause;
use crate::model::gang::GangAllocation;
use crate::model::ids::{AttemptKey, Fence, JobId, LinkId, NodeId, Position, ReservationId};
use crate::model::outcome::Outcome;
use crate::model::sub_queue::RunQueueKey;
use crate::model::task_map::{PendingAction, Phase, Placement, TaskRange};
use crate::model::usage::Load;

impl Queue {
    /// Prepares a gang whose reserved nodes all have room. Returns whether there was one.
    pub(super) fn prepare_ready_gang(&mut self) -> bool {
        let mut gangs = self.reservations.iter().filter(|(_, reservation)| reservation.is_gang());
        let ready = gangs.find(|(_, reservation)| reservation.nodes.values().all(|node| node.status.has_room));
        drop(gangs);
        let Some((id, reservation)) = ready else { return false };
        let links = reservation.nodes.values().map(|node| node.link).collect();
        self.prepare_gang(reservation.job.job(), links, Some(id));
        true
    }

    /// Asks the shards for a slot on each of these nodes. The reservation ends with that.
    pub(super) fn prepare_gang(&mut self, job: JobId, links: Vec<Link>, reservation: Option<ReservationId>) {
        let (request, fence) = (self.slot_request(&self.jobs[job]), self.outbox.new_fence());
        let mut by_shard: BTreeMap<usize, Vec<LinkId>> = BTreeMap::new();
        for link in links {
            by_shard.entry(link.shard).or_default().push(link.id);
        }
        let question = |links| Question::Prepare { request: request.clone(), fence, links, reservation };
        let questions = by_shard.into_iter().map(|(shard, links)| (shard, question(links))).collect();
        self.ask(Topic::Prepare { job, key: request.key, fence }, questions);
        if let Some(id) = reservation {
            self.cancel_reservation(id);
        }
    }

    /// Grants the prepared slots if there are enough and the job can still use them. Otherwise it gives them back.
    pub(super) fn commit_gang(&mut self, id: JobId, key: RunQueueKey, fence: Fence, prepared: Vec<Proposal>) {
        if self.jobs.get(id).is_some_and(|job| self.headroom(job) == 0) {
            self.trim_reservations(id, 0);
        }
        let Some((range, mut nodes)) = self.check_gang(id, key, &prepared) else {
            self.dispatcher.note_failed_gang(id);
            return prepared.iter().for_each(|proposal| self.decline(proposal));
        };
        nodes.sort_by(|(a, _), (b, _)| self.nodes[*a].name().cmp(self.nodes[*b].name()));
        let (mut shares, mut held) = (Vec::new(), Load::default());
        for &(node, proposal) in &nodes {
            let run_queue = self.open_run_queue(node, id, proposal);
            self.allocations.add_grant(run_queue, id, fence, 1);
            let change = self.allocations.change(run_queue, |queue| (queue.slots, queue.tasks) = (1, 1));
            held = change.iter().fold(held, |held, change| held.plus(change.cost.load()));
            self.charge(change);
            shares.extend(self.share_of(run_queue));
        }
        let (lead, position) = (nodes[0].0, range.span.start);
        let span = position..position + 1;
        let ranges = vec![GrantedRange { span: span.clone(), fence, attempt: range.status.counts.attempts + 1 }];
        for (rank, &(node, _)) in nodes.iter().enumerate() {
            let allocation = if rank == 0 { shares.clone() } else { vec![shares[rank].clone()] };
            let (follows, ranges) = (rank > 0, ranges.clone());
            let grant =
                Grant { job: id, run_queue: fence, slots: 1, allocation, follows, ranges, watched: true, wait: None };
            self.command(node, Command::Grant(grant));
        }
        self.outbox.store(Change::Allocation { job: id, fence, shares });
        self.allocations.add_led_gang(lead);
        let placed = Placement { node: lead, fence, started: false, pending: None };
        self.jobs.set_tasks(id, span, range.status.with(Phase::Placed(placed)));
        let gang = GangAllocation::new(position, nodes.iter().map(|(node, _)| *node).collect(), held);
        self.jobs.touch_gang(id, fence).gangs.insert(fence, gang);
    }

    pub(super) fn has_part_in_gang(&self, node: NodeId, key: AttemptKey) -> bool {
        let gang = self.jobs.get(key.job).and_then(|job| job.gangs.get(&key.fence));
        gang.is_some_and(|gang| gang.position == key.position && gang.remaining.contains(&node))
    }

    /// The node must have a part in the gang. `outcome` is None if it never began that part.
    pub(super) fn leave_gang(&mut self, key: AttemptKey, node: NodeId, outcome: Option<Outcome>, had_steps: bool) {
        let Some(gang) = self.jobs.touch_gang(key.job, key.fence).gangs.get_mut(&key.fence) else { return };
        let is_first = !gang.is_ending();
        gang.leave(node, self.nodes[node].name(), outcome, had_steps);
        let (lead, remaining) = (gang.lead(), gang.remaining.clone());
        let freed = self.allocations.remove_tasks(node, key.job, key.fence, 1);
        self.charge(freed);
        if remaining.is_empty() {
            self.end_gang(key);
            self.allocations.remove_led_gang(lead);
            if node != lead {
                self.forget_if_removed(lead);
            }
        } else if is_first {
            remaining.into_iter().for_each(|other| self.stop_part(key, other));
        }
    }

    /// Takes the node out of the job's gangs, other than those that it keeps.
    pub(super) fn take_back_gang_parts(&mut self, id: JobId, node: NodeId, kept: &BTreeSet<Position>, loss: Loss) {
        for key in self.jobs[id].gangs_on(node).collect::<Vec<_>>() {
            let job = &self.jobs[id];
            let Some((status, placed)) = job.attempt(key) else { continue };
            if kept.contains(&key.position) {
                // The command to stop it may have been lost with the node's last connection.
                if job.gangs[&key.fence].is_ending() || placed.pending == Some(PendingAction::Cancel) {
                    self.stop_part(key, node);
                }
                continue;
            }
            let may_have_run = placed.started || (loss != Loss::Accounted && !job.spec().rerun);
            // A follower that says nothing of its part was never given it, since the grant went down with a connection.
            let interrupted = loss == Loss::Accounted && node != placed.node;
            if placed.started && node == placed.node {
                self.record_printed(key, status, None);
            }
            let outcome = may_have_run.then(|| Outcome { interrupted, ..loss.outcome(self.now) });
            self.leave_gang(key, node, outcome, false);
        }
    }

    /// The task that the prepared slots go to, and the node of each.
    fn check_gang<'a>(
        &self,
        id: JobId,
        key: RunQueueKey,
        prepared: &'a [Proposal],
    ) -> Option<(TaskRange, Vec<(NodeId, &'a Proposal)>)> {
        let job = self.jobs.get(id).filter(|job| job.run_queue_key() == key)?;
        if prepared.len() != job.spec().width() as usize || self.demand(job) == 0 || self.headroom(job) == 0 {
            return None;
        }
        let nodes = prepared.iter().map(|proposal| Some((self.node_for(proposal)?, proposal)));
        Some((job.next_startable()?, nodes.collect::<Option<_>>()?))
    }

    fn stop_part(&mut self, key: AttemptKey, node: NodeId) {
        let spans = std::iter::once(key.position..key.position + 1).collect();
        self.command(node, Command::Stop { job: key.job, spans, cause: StopCause::GangEnded });
    }

    fn end_gang(&mut self, key: AttemptKey) {
        let job = &mut self.jobs[key.job];
        let (Some(gang), Some((status, placed))) = (job.gangs.remove(&key.fence), job.attempt(key)) else { return };
        // Stores of format 4 do not have what a gang holds.
        let held = gang.held.unwrap_or(Load::new(job.need.resources, job.need.gpus).times(gang.nodes.len() as f64));
        match gang.outcome(placed.pending == Some(PendingAction::Cancel), self.now) {
            Some(outcome) => self.end_attempt(key, status, outcome, Some(held)),
            None => self.unplace(key.job, TaskRange { span: key.position..key.position + 1, status }, Phase::Waiting),
        }
    }
}
