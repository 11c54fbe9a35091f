//! Bids: a shard's best nodes for a gang, a reservation or a preemption. The Queue takes the best bids of all shards, so
//! the choice does not depend on which shard has a node.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Shard;
use super::backfill::second_start;
use super::node::Node;
use super::preemption::{PreemptionPlan, plan_for_claims};
use crate::messages::negotiator::{Answer, Bid, BidRequest, Bids, Purpose, Rival};
use crate::model::ids::LinkId;
use crate::model::shape::SlotRequest;
use crate::model::time::Timestamp;
use crate::model::timeline::Timeline;

/// Nodes that an earlier job also wants get this part of a search's effort, so that one which finds nothing stays short.
const CONTESTED_PART: usize = 8;

impl Shard {
    pub(super) fn bid(&mut self, requests: &[BidRequest], allowed: usize) -> Answer {
        let mut total_effort = 0;
        let mut all = Vec::new();
        for wanted in requests {
            if total_effort > allowed {
                break;
            }
            let mut search = Search { wanted, now: self.now, effort: 0, allowed };
            let mut suitable: Vec<&Node> =
                self.nodes.values().filter(|node| node.suits(&wanted.request, self.now)).collect();
            // On a large shard only the first nodes are looked at closely: the job's own, and then the emptiest.
            suitable.sort_by_cached_key(|node| {
                let free = node.resources.capacity.resources.minus(node.resources.used.resources);
                (!node.is_reserved_by(&wanted.own), Reverse(free.cpus), node.id)
            });
            let best = match &wanted.purpose {
                Purpose::Start => search.nodes_with_room(&suitable),
                Purpose::Reserve { rivals } => search.nodes_to_reserve(&suitable, rivals),
                Purpose::Preempt => search.nodes_to_clear(&suitable),
            };
            total_effort += search.effort + self.nodes.len() / 4;
            all.push(Bids { best, suitable_nodes: suitable.len() });
            if matches!(wanted.purpose, Purpose::Start) {
                // With the refusals of all shards, the Queue can tell without asking which gangs cannot start.
                self.refuse(&wanted.request);
            }
        }
        Answer::Bids { bids: all, effort: total_effort }
    }
}

struct Search<'a> {
    wanted: &'a BidRequest,
    now: Timestamp,
    /// The nodes and slots looked at so far.
    effort: usize,
    /// The search stops beyond this effort, once it has enough nodes.
    allowed: usize,
}

impl Search<'_> {
    fn nodes_with_room(&self, nodes: &[&Node]) -> Vec<(Bid, LinkId)> {
        let BidRequest { request, own, slots, .. } = self.wanted;
        let bid = |node: &&Node| {
            let (capacity, used) = (&node.resources.capacity, &node.resources.used);
            let free = capacity.resources.minus(used.resources);
            (Bid::Start { is_unreserved: !node.is_reserved_by(own), gpus: capacity.gpus.len(), free }, node.link)
        };
        let mut bids: Vec<_> = nodes.iter().filter(|node| node.room_for(request, own, self.now) > 0).map(bid).collect();
        bids.sort_unstable();
        bids.truncate(*slots as usize);
        bids
    }

    /// The job's own nodes are always among them, for the Queue to compare the others with.
    fn nodes_to_reserve(&mut self, nodes: &[&Node], rivals: &[Rival]) -> Vec<(Bid, LinkId)> {
        let BidRequest { request, own, slots, .. } = self.wanted;
        let (mut own_bids, mut bids) = (Vec::new(), Vec::new());
        for node in nodes {
            if node.is_reserved_by(own) {
                own_bids.extend(self.bid_for_unreserved(node, &[]));
            } else if self.effort > self.allowed && bids.len() >= request.shape.width as usize {
                break;
            } else if node.claims.is_empty() {
                bids.extend(self.bid_for_unreserved(node, rivals));
            }
        }
        if bids.is_empty() && own.is_empty() && !request.shape.is_gang() {
            let mut search = Search { effort: 0, ..*self };
            bids.extend(nodes.iter().filter_map(|node| search.bid_for_reserved(node, rivals)));
            self.effort += search.effort;
        }
        bids.sort_unstable();
        bids.truncate(*slots as usize);
        bids.extend(own_bids);
        bids
    }

    fn bid_for_unreserved(&mut self, node: &Node, rivals: &[Rival]) -> Option<(Bid, LinkId)> {
        let request = &self.wanted.request;
        let rivals: Vec<&Rival> = rivals.iter().filter(|rival| node.suits(&rival.request, self.now)).collect();
        // A gang needs all of its nodes unreserved at once, which might never be if later jobs took them in turn.
        let is_awaited = rivals.iter().any(|rival| rival.request.shape.is_gang() && !rival.has_reservation);
        let is_too_costly = self.effort > self.allowed / CONTESTED_PART * request.shape.width as usize;
        if is_awaited || (is_too_costly && !rivals.is_empty()) {
            return None;
        }
        let timeline = node.timeline(self.now);
        let likely_start = self.likely_start(node, &timeline, request)?;
        if !self.is_first(node, &timeline, likely_start, &rivals) {
            return None;
        }
        let is_certain = timeline.certain_start(&request.shape.need).is_some();
        Some((Bid::Reserve { is_shared: false, likely_start, is_certain }, node.link))
    }

    /// For a node with one claim, which the job would not delay.
    fn bid_for_reserved(&mut self, node: &Node, rivals: &[Rival]) -> Option<(Bid, LinkId)> {
        let (request, [first]) = (&self.wanted.request, &node.claims[..]) else { return None };
        let is_like_first = |other: &SlotRequest| other.shape.id == first.request.shape.id;
        let is_preempting = first.status.is_some_and(|status| status.is_preempting);
        if is_like_first(request) || is_preempting || self.effort > self.allowed / CONTESTED_PART {
            return None;
        }
        // A job that is ahead of the first claim and has no reservation gets the node next. Sharing could put that off for ever.
        let mut ahead_of_first = rivals.iter().take_while(|rival| !is_like_first(&rival.request));
        if ahead_of_first.any(|rival| !rival.has_reservation && node.suits(&rival.request, self.now)) {
            return None;
        }
        let timeline = node.timeline(self.now);
        self.effort += 3 * (2 + timeline.slots.len());
        let likely_start = second_start(first, &timeline, request)?;
        let competes = |rival: &&Rival| !is_like_first(&rival.request) && node.suits(&rival.request, self.now);
        let rivals: Vec<&Rival> = rivals.iter().filter(competes).collect();
        let bid = Bid::Reserve { is_shared: true, likely_start, is_certain: false };
        self.is_first(node, &timeline, likely_start, &rivals).then_some((bid, node.link))
    }

    /// Whether a task that starts then would do so before any of the rivals could.
    fn is_first(&mut self, node: &Node, timeline: &Timeline, start: Timestamp, rivals: &[&Rival]) -> bool {
        rivals.iter().all(|rival| self.likely_start(node, timeline, &rival.request).is_none_or(|theirs| start < theirs))
    }

    fn likely_start(&mut self, node: &Node, timeline: &Timeline, request: &SlotRequest) -> Option<Timestamp> {
        self.effort += 2 + timeline.slots.len();
        let (start, _) = timeline.likely_start(&request.shape.need)?;
        node.resources.availability.admits(request.time_limit(), start).then_some(start)
    }

    /// A node may be named several times, for one slot each, but only once for a gang.
    fn nodes_to_clear(&mut self, nodes: &[&Node]) -> Vec<(Bid, LinkId)> {
        let BidRequest { request, slots, .. } = self.wanted;
        let (mut plans, mut best) = (Vec::new(), BinaryHeap::new());
        for node in nodes {
            if self.effort > self.allowed && plans.len() >= *slots as usize {
                break;
            }
            if let Some(mut plan) = self.plan_for(node)
                && let Some(bid) = plan.make_room(&request.shape.need)
            {
                best.push(Reverse((bid, node.link, plans.len())));
                plans.push(plan);
            }
        }
        let mut bids = Vec::new();
        while bids.len() < *slots as usize
            && let Some(Reverse((bid, link, at))) = best.pop()
        {
            bids.push((bid, link));
            if !request.shape.is_gang()
                && let Some(next) = plans[at].make_room(&request.shape.need)
            {
                best.push(Reverse((next, link, at)));
            }
        }
        bids
    }

    /// The node as it is once its present claims are met. None if it is not to be had for this request.
    fn plan_for<'a>(&mut self, node: &'a Node) -> Option<PreemptionPlan<'a>> {
        let BidRequest { request, own, .. } = self.wanted;
        // A gang may need some nodes that have room as they are.
        let is_of_use = node.run_queues.has_preemptible_tasks() || node.room_for(request, own, self.now) > 0;
        if !is_of_use || !node.resources.takes_work() {
            return None;
        }
        self.effort += 2 * node.run_queues.iter().map(|(_, queue)| queue.slots as usize).sum::<usize>();
        if node.claims.is_empty() || node.is_reserved_by(own) {
            Some(PreemptionPlan::new(node.timeline(self.now)))
        } else if request.shape.is_gang() || node.claims[0].request.shape.is_gang() {
            None
        } else {
            plan_for_claims(node, self.now)
        }
    }
}
