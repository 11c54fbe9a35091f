//! Reserved nodes: meeting their claims, and working out what other tasks may use of them meanwhile.
//!
//! A node has one claim, or a second that cannot delay the first, or as many as preemption can make room for.

use super::node::{Claim, Node};
use super::{Outbox, preemption};
use crate::messages::negotiator::{Cause, ClaimStatus, ShardEvent};
use crate::model::need::{Amount, Need};
use crate::model::node_resources::{BackfillWindow, NodeResources};
use crate::model::resources::Resources;
use crate::model::shape::SlotRequest;
use crate::model::time::Timestamp;
use crate::model::timeline::Timeline;

/// Starts the claims that fit, drops those that no longer can, and keeps room for the rest.
pub fn review(node: &mut Node, now: Timestamp, outbox: &mut Outbox) {
    settle_claims(node, now, outbox);
    if node.claims.is_empty() {
        node.resources.backfill = None;
        return;
    }
    let is_preempting = preemption::preempt_for_claims(node, now, outbox);
    let timeline = node.timeline(now);
    let window = if is_preempting {
        // All that the victims free is for the claims.
        BackfillWindow { until: None, kept: node.resources.capacity.clone() }
    } else {
        window_for_all(&node.claims, &timeline)
    };
    let status_of = |claim: &Claim| {
        let has_room = has_room(&node.resources, &claim.request, now);
        let certain_start = timeline.certain_start(&claim.request.shape.need).filter(|_| !has_room);
        ClaimStatus { has_room, room_by: certain_start.map(|(start, _)| start), is_preempting }
    };
    let statuses: Vec<ClaimStatus> = node.claims.iter().map(status_of).collect();
    for (claim, status) in node.claims.iter_mut().zip(statuses) {
        if claim.status.replace(status) != Some(status) {
            outbox.push(ShardEvent::Claim(claim.reservation, node.link, status));
        }
    }
    node.resources.backfill = Some(window);
    node.recall_if_closed(now, outbox);
}

/// When a second task is likely to have room on a reserved node. None if it would then delay the first claim, because it
/// neither ends in time nor fits beside it.
pub fn second_start(first: &Claim, timeline: &Timeline, request: &SlotRequest) -> Option<Timestamp> {
    let (start, _) = timeline.likely_start(&request.shape.need)?;
    if let (Some(limit), Some(until)) = (request.time_limit(), window_for(first, timeline).until)
        && start.plus(limit) <= until
    {
        return Some(start);
    }
    let first_need = &first.request.shape.need;
    let (_, used) = timeline.likely_start(first_need)?;
    let with_first = timeline.capacity.claim(first_need, &used, 1).plus(&used);
    (timeline.capacity.room_for(&request.shape.need, &with_first) > 0).then_some(start)
}

fn settle_claims(node: &mut Node, now: Timestamp, outbox: &mut Outbox) {
    if node.claims.is_empty() {
        return;
    }
    let is_preempting = node.claims.len() > 1 && preemption::plan_for_claims(node, now).is_some();
    let mut at = 0;
    while let Some(claim) = node.claims.get(at) {
        let request = &claim.request;
        let must_yield = at > 0 && !is_preempting;
        let is_hopeless = !node.suits(request, now)
            || !node.resources.takes_work()
            || node.resources.capacity.room_for(&request.shape.need, &node.unusable.held_by_stuck) == 0
            || (must_yield && second_start(&node.claims[0], &node.timeline(now), request).is_none());
        // A gang starts when the Queue has heard that all of its nodes have room.
        let can_start = !request.shape.is_gang()
            && has_room(&node.resources, request, now)
            && (!must_yield || passes_first_claim(node, request, now));
        if is_hopeless {
            outbox.push(ShardEvent::ReservationFailed(node.claims.remove(at).reservation));
        } else if can_start {
            let Claim { reservation, request, .. } = node.claims.remove(at);
            let placement = node.take_slots(&request, 1, outbox.next_fence(), true, Cause::Reservation(reservation));
            outbox.push(ShardEvent::Proposed(placement));
            at = 0;
        } else {
            at += 1;
        }
    }
}

fn has_room(resources: &NodeResources, request: &SlotRequest, now: Timestamp) -> bool {
    resources.room_ignoring_reservations(&request.shape.need, request.time_limit(), now) > 0
}

/// Whether such a task could start now without delaying the node's first claim.
fn passes_first_claim(node: &Node, request: &SlotRequest, now: Timestamp) -> bool {
    let backfill = Some(window_for(&node.claims[0], &node.timeline(now)));
    NodeResources { backfill, ..node.resources.clone() }.room_for(&request.shape.need, request.time_limit(), now) > 0
}

fn window_for_all(claims: &[Claim], timeline: &Timeline) -> BackfillWindow {
    let mut all = window_for(&claims[0], timeline);
    for claim in &claims[1..] {
        let own = window_for(claim, timeline);
        // None sorts first, so a claim with no certain start closes the window.
        all.until = all.until.min(own.until);
        all.kept.add(&own.kept);
    }
    all
}

/// What other tasks must leave free for this claim, unless they end before it could start.
fn window_for(claim: &Claim, timeline: &Timeline) -> BackfillWindow {
    let need = &claim.request.shape.need;
    let (until, wanted) = match timeline.certain_start(need) {
        // A gang starts only when its last node has room.
        Some((start, used)) => (Some(start).max(claim.ready_by), timeline.capacity.claim(need, &used, 1).plus(&used)),
        None => (None, wanted_after_first_end(need, timeline)),
    };
    BackfillWindow { until, kept: wanted.minus(&timeline.used) }
}

/// Without time limits nobody knows which task will end first, only that one must. So the smallest is assumed to.
fn wanted_after_first_end(need: &Need, timeline: &Timeline) -> Amount {
    let sizes = || timeline.slots.iter().map(|slot| slot.amount.resources);
    let freed = Resources {
        cpus: sizes().map(|size| size.cpus).min().unwrap_or(0),
        mem: sizes().map(|size| size.mem).min().unwrap_or(0),
    };
    let gpus = if need.gpus.0 > 0 { timeline.capacity.gpus.clone() } else { Vec::new() };
    let claim = Amount { gpus, ..need.times(need.on(timeline.capacity), 1) };
    claim.plus(&timeline.used).minus(&freed.into())
}
