//! Preemption: tasks of jobs that have opted in give way to any job that has not, and that finds no other room.
//!
//! The job reserves the node that needs the fewest victims, so that their room goes to it and to nobody else.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Queue;
use super::order::{Entry, Tier};
use super::reservations::MOST_RESERVED_NODES;
use super::timeline::{Stay, Timeline};
use crate::messages::wire::node::Command;
use crate::messages::wire::runner::StopCause;
use crate::model::ids::{JobId, NodeId, Position};
use crate::model::need::{Amount, Need};
use crate::model::time::Timestamp;

const CLAIMS_AT_LEAST: usize = 32;
/// Of a large cluster, only this many nodes that would do are compared.
const NODES_COMPARED: usize = 256;

/// Fewest victims first, and then the least work lost.
type Choice = (usize, Reverse<Timestamp>, NodeId);

/// A node as it will be once its victims have gone and its claims are met.
struct Clearing<'a> {
    capacity: &'a Amount,
    used: Amount,
    /// The youngest first, since they lose the least.
    preemptible: Vec<Stay>,
    victims: Vec<Stay>,
}

impl Clearing<'_> {
    /// Picks further victims so that the task fits. Returns false if no choice would do.
    fn make_room(&mut self, need: &Need) -> bool {
        let (capacity, mut used) = (self.capacity, self.used.clone());
        let fits = |used: &Amount| capacity.room_for(need, used) > 0;
        if !fits(&used) && !fits(&self.preemptible.iter().fold(used.clone(), |used, stay| used.minus(&stay.amount))) {
            return false;
        }
        let mut chosen = Vec::new();
        while !fits(&used) {
            let left = |at: &usize| shortfall(capacity, need, &used.clone().minus(&self.preemptible[*at].amount));
            let Some(best) = (0..self.preemptible.len()).min_by_key(left) else { return false };
            used.remove(&chosen.push_mut(self.preemptible.remove(best)).amount);
        }
        // A later pick may have made an earlier one needless.
        for stay in chosen {
            let with_it = used.clone().plus(&stay.amount);
            if fits(&with_it) {
                used = with_it;
                self.preemptible.push(stay);
            } else {
                self.victims.push(stay);
            }
        }
        self.used = capacity.claim(need, &used, 1).plus(&used);
        true
    }
}

/// How much is missing: the millionths of each kind of need, added up.
fn shortfall(capacity: &Amount, need: &Need, used: &Amount) -> u64 {
    let missing =
        |need: u64, free: u64| (u128::from(need.saturating_sub(free)) * 1_000_000).div_ceil(need.max(1).into()) as u64;
    let (each, free) = (need.on(capacity), capacity.clone().minus(used));
    let ((devices, part), mut gpus) = (need.gpus.split(), free.gpus.clone());
    gpus.sort_unstable_by_key(|free| Reverse(*free));
    let gpus: u32 = gpus.iter().take(devices as usize).map(|free| part.min(*free)).sum();
    let counted: u64 = need.counted.iter().map(|(name, count)| missing(*count, free.count(name))).sum();
    missing(each.cpus, free.resources.cpus)
        + missing(each.mem, free.resources.mem)
        + missing(need.gpus.0.into(), gpus.into())
        + counted
}

impl Queue {
    fn clearing_without_claims(&self, node: NodeId) -> Clearing<'_> {
        let Timeline { capacity, mut used, stays, .. } = self.timeline(node);
        let (stopping, mut preemptible): (Vec<Stay>, Vec<Stay>) = stays.into_iter().partition(|stay| stay.is_stopping);
        stopping.iter().for_each(|stay| used.remove(&stay.amount));
        preemptible.retain(|stay| stay.task.is_some_and(|(job, _)| self.preemptible.contains(&job)));
        preemptible.sort_by_key(|stay| Reverse(stay.started));
        Clearing { capacity, used, preemptible, victims: Vec::new() }
    }

    /// None if its claims cannot all be met by preemption.
    fn clearing(&self, node: NodeId) -> Option<Clearing<'_>> {
        let mut clearing = self.clearing_without_claims(node);
        let claims = self.reservations.get(&node).into_iter().flat_map(|reservation| &reservation.claims);
        // A preemptible job's own reservation ends no task.
        let mut jobs = claims.map(|claim| &self.jobs[&claim.job]);
        jobs.all(|job| job.entry.tier != Tier::Preemptible && clearing.make_room(&job.need)).then_some(clearing)
    }

    /// Ends the tasks that stand in the way of the node's claims, if that is enough.
    pub(super) fn evict_for_claims(&mut self, node: NodeId) {
        let has_any = self.members[&node].jobs.iter().any(|job| self.preemptible.contains(job));
        let victims = has_any.then(|| self.clearing(node)).flatten().map(|clearing| clearing.victims);
        self.reservations.entry(node).and_modify(|reservation| reservation.evicts = victims.is_some());
        let mut by_job: BTreeMap<JobId, Vec<Position>> = BTreeMap::new();
        victims
            .into_iter()
            .flatten()
            .filter_map(|stay| stay.task)
            .for_each(|(job, at)| by_job.entry(job).or_default().push(at));
        for (id, mut positions) in by_job {
            positions.sort_unstable();
            // First, or a prefetched task would take the victim's slot.
            self.recall(id, node, u32::MAX);
            self.stop_tasks(id, node, positions, StopCause::Preemption);
        }
    }

    /// The positions must be in order.
    pub(super) fn stop_tasks(&mut self, id: JobId, node: NodeId, mut positions: Vec<Position>, cause: StopCause) {
        positions.retain(|position| self.job_mut(id).stopping.insert(*position));
        let job = &self.jobs[&id];
        let mut by_node: BTreeMap<NodeId, Vec<_>> = BTreeMap::new();
        for at in positions {
            // So that all of its nodes have the same grace.
            let gang = job.tasks.get(at).and_then(|status| job.gangs.get(&status.placement()?.fence));
            let nodes = gang.map_or(BTreeSet::from([node]), |gang| gang.remaining.clone());
            nodes.into_iter().for_each(|node| by_node.entry(node).or_default().push(at..at + 1));
        }
        by_node.into_iter().for_each(|(node, spans)| self.command(node, Command::Stop { job: id, spans, cause }));
    }

    /// Sweeps over the waiting lanes, and goes on where it was if its effort has run out.
    pub(super) fn preempt(&mut self) {
        if self.preemptible.is_empty() || self.has_open_offer() || !self.preempting.is_left(self.now) {
            return;
        }
        let heads = self.order.heads().take_while(|head| head.tier != Tier::Preemptible);
        let heads: Vec<Entry> =
            heads.filter(|head| !self.swept.contains(&head.shape) && self.obstacle(*head).is_ok()).take(4096).collect();
        let preemptible = self.preemptible.iter().filter(|_| !heads.is_empty());
        let nodes: BTreeSet<NodeId> = preemptible.flat_map(|id| self.jobs[id].nodes()).collect();
        self.preempting.spend(heads.len() + nodes.len());
        for head in heads {
            if !self.swept.contains(&head.shape) && !self.preempt_for_lane(head, &nodes) {
                self.swept.insert(head.shape);
            }
            if !self.preempting.is_left(self.now) {
                return;
            }
        }
        self.swept.clear();
    }

    /// Returns false if no node is left to be had for its shape.
    fn preempt_for_lane(&mut self, head: Entry, nodes: &BTreeSet<NodeId>) -> bool {
        if self.jobs[&head.job()].is_gang() {
            self.preempt_for_gang(head);
            return false;
        }
        let (mut options, mut from) = (None, Some(head));
        // Finding the options is the costly part, and is not to be in vain.
        let mut allowed = CLAIMS_AT_LEAST;
        while let Some(entry) = from.filter(|_| allowed > 0 || self.preempting.is_left(self.now)) {
            self.preempting.spend(1);
            if self.unclaimed(entry) == 0 {
                from = self.order.lane(entry).find(|next| *next != entry);
                continue;
            }
            let options = options.get_or_insert_with(|| self.options(entry, nodes));
            if !self.claim_best(entry, options) {
                return !options.is_empty();
            }
            allowed = allowed.saturating_sub(1);
        }
        true
    }

    /// Only if that clears all of its nodes.
    fn preempt_for_gang(&mut self, entry: Entry) {
        let job = &self.jobs[&entry.job()];
        if job.muster.as_ref().is_some_and(|muster| muster.evicts) {
            return;
        }
        let (id, width) = (entry.job(), job.width() as usize);
        let is_free = |node: &NodeId| !self.reservations.contains_key(node) || self.gang_at(*node) == Some(id);
        let nodes: Vec<NodeId> = self.members.keys().copied().filter(is_free).collect();
        let mut options: Vec<Choice> = nodes.into_iter().filter_map(|node| self.option(entry, node)).collect();
        options.sort_unstable();
        if let Some(best @ [.., (1.., ..)]) = options.get(..width) {
            self.muster(id, best.iter().rev().map(|(.., node)| *node).collect(), true, Duration::MAX);
        }
    }

    /// The slots that it wants and that no task is being ended for.
    fn unclaimed(&self, entry: Entry) -> u32 {
        let job = &self.jobs[&entry.job()];
        let evicting = self.reservations.values().filter(|reservation| job.reserved > 0 && reservation.evicts);
        job.demand() - evicting.flat_map(|one| &one.claims).filter(|claim| claim.job == entry.job()).count() as u32
    }

    /// The nodes on which it could preempt. There are none while it could start without.
    fn options(&mut self, entry: Entry, nodes: &BTreeSet<NodeId>) -> BTreeSet<Choice> {
        let options: BTreeSet<_> =
            nodes.iter().filter_map(|node| self.option(entry, *node)).take(NODES_COMPARED).collect();
        let shape = &self.shapes[entry.shape].shape;
        let has_room = !options.is_empty()
            && self.members.iter().any(|(node, member)| {
                shape.allows(*node) && member.takes_work() && member.site.room_for(shape, self.now) > 0
            });
        if has_room { BTreeSet::new() } else { options }
    }

    fn option(&mut self, entry: Entry, node: NodeId) -> Option<Choice> {
        let (member, shape) = (&self.members[&node], &self.shapes[entry.shape].shape);
        if !member.takes_work() || !member.could_run(shape) || !member.site.admits(shape, self.now) {
            return None;
        }
        self.preempting
            .spend(2 * member.jobs.iter().map(|job| self.jobs[job].holding(node).slots as usize).sum::<usize>());
        let mut clearing = match self.gang_at(node) {
            Some(gang) => (gang == entry.job()).then(|| self.clearing_without_claims(node))?,
            None => self.clearing(node)?,
        };
        let earlier = clearing.victims.len();
        let victims = clearing.make_room(&shape.need).then(|| &clearing.victims[earlier..])?;
        Some((victims.len(), Reverse(victims.iter().map(|stay| stay.started).min().unwrap_or(self.now)), node))
    }

    /// For one more slot. Returns whether there was one.
    fn claim_best(&mut self, entry: Entry, options: &mut BTreeSet<Choice>) -> bool {
        let Some(&(.., node)) = options.first() else { return false };
        let (id, before) = (entry.job(), self.unclaimed(entry));
        // A reservation that only waits is worth less than this one.
        self.drop_claims(id, self.jobs[&id].demand() - before);
        let is_full = self.lone_reservations() >= 2 * MOST_RESERVED_NODES && !self.reservations.contains_key(&node);
        if is_full || !self.add_claim(id, node) {
            return false;
        }
        options.pop_first();
        self.review(node);
        let has_worked = self.unclaimed(entry) < before;
        options.extend(self.option(entry, node).filter(|_| has_worked));
        true
    }
}
