//! Choosing victims. Tasks of preemptible jobs give way to a claim from an earlier tier.
//!
//! Victims are ended only for a reservation, so their room goes to the job that preempted them and to no other.

use std::cmp::Reverse;

use super::Outbox;
use super::node::Node;
use crate::messages::negotiator::{Bid, ShardEvent};
use crate::model::need::{Amount, Need};
use crate::model::time::Timestamp;
use crate::model::timeline::{RunningSlot, Timeline};

/// A node as it will be once its victims have gone and the tasks that they made room for have started.
pub struct PreemptionPlan<'a> {
    capacity: &'a Amount,
    used: Amount,
    /// The youngest come first, since they lose the least work.
    candidates: Vec<RunningSlot>,
    victims: Vec<RunningSlot>,
    now: Timestamp,
}

impl<'a> PreemptionPlan<'a> {
    pub fn new(Timeline { capacity, mut used, slots, now }: Timeline<'a>) -> Self {
        let mut candidates = Vec::new();
        for slot in slots {
            if slot.is_stopping {
                used.remove(&slot.amount);
            } else if slot.preemptible.is_some() {
                candidates.push(slot);
            }
        }
        candidates.sort_by_key(|slot| Reverse(slot.started));
        Self { capacity, used, candidates, victims: Vec::new(), now }
    }

    /// Picks further victims so that one more task fits, and says what that costs. None if no choice would do.
    pub fn make_room(&mut self, need: &Need) -> Option<Bid> {
        let (capacity, mut used) = (self.capacity, self.used.clone());
        let fits = |used: &Amount| capacity.room_for(need, used) > 0;
        if !fits(&used) && !fits(&self.candidates.iter().fold(used.clone(), |used, slot| used.minus(&slot.amount))) {
            return None;
        }
        let mut chosen = Vec::new();
        while !fits(&used) {
            let missing_without =
                |at: &usize| shortfall(capacity, need, &used.clone().minus(&self.candidates[*at].amount));
            let best = self.candidates.remove((0..self.candidates.len()).min_by_key(missing_without)?);
            used.remove(&best.amount);
            chosen.push(best);
        }
        let earlier_victims = self.victims.len();
        // A later pick may have made an earlier one needless.
        for slot in chosen {
            let with_it = used.clone().plus(&slot.amount);
            if fits(&with_it) {
                used = with_it;
                self.candidates.push(slot);
            } else {
                self.victims.push(slot);
            }
        }
        self.used = capacity.claim(need, &used, 1).plus(&used);
        let victims = &self.victims[earlier_victims..];
        let oldest_start = victims.iter().map(|slot| slot.started).min().unwrap_or(self.now);
        Some(Bid::Preempt { victims: victims.len(), oldest_start: Reverse(oldest_start) })
    }
}

/// The plan that meets all of the node's claims, if preemption can do that.
pub fn plan_for_claims(node: &Node, now: Timestamp) -> Option<PreemptionPlan<'_>> {
    if !node.run_queues.has_preemptible_tasks() {
        return None;
    }
    let mut plan = PreemptionPlan::new(node.timeline(now));
    let is_met = |claim: &super::Claim| claim.may_preempt && plan.make_room(&claim.request.shape.need).is_some();
    node.claims.iter().all(is_met).then_some(plan)
}

/// Has the tasks ended that stand in the way of the node's claims, if that is enough. Returns whether it is.
pub fn preempt_for_claims(node: &mut Node, now: Timestamp, outbox: &mut Outbox) -> bool {
    let Some(plan) = plan_for_claims(node, now) else { return false };
    let victims: Vec<_> = plan.victims.iter().filter_map(|slot| slot.preemptible).collect();
    for key in &victims {
        node.run_queues.mark_stopping(*key);
    }
    if !victims.is_empty() {
        outbox.push(ShardEvent::Preempt(node.link, victims));
    }
    true
}

/// How much is missing for a task: the missing millionths of each kind of resource, added up.
fn shortfall(capacity: &Amount, need: &Need, used: &Amount) -> u64 {
    let missing =
        |need: u64, free: u64| (u128::from(need.saturating_sub(free)) * 1_000_000).div_ceil(need.max(1).into()) as u64;
    let (each, free) = (need.on(capacity), capacity.clone().minus(used));
    let (devices, part) = need.gpus.split();
    let mut free_gpus = free.gpus.clone();
    free_gpus.sort_unstable_by_key(|free| Reverse(*free));
    let gpus: u32 = free_gpus.iter().take(devices as usize).map(|free| part.min(*free)).sum();
    let counted: u64 = need.counted.iter().map(|(name, count)| missing(*count, free.count(name))).sum();
    missing(each.cpus, free.resources.cpus)
        + missing(each.mem, free.resources.mem)
        + missing(need.gpus.0.into(), gpus.into())
        + counted
}
