//! Offering demand to shards, and taking their answers.
//!
//! A shard has at most one offer open. While an offer may still come back, no other job is offered room that it could use.
//! That is why any number of shards give the same order.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use rand::RngExt;
use rustc_hash::FxHashMap;

use super::Queue;
use super::order::{Entry, Next, Visitor};
use super::quotas::Promised;
use super::shares::{Level, ShareId};
use crate::messages::shard::{Demand, FromShard, Placed, Room, Shape, ToShard};
use crate::model::ids::{JobId, NodeId, ShapeId};
use crate::model::need::{Need, WHOLE_GPU};
use crate::model::usage::Load;

/// Keeps the handlers on both sides short.
const STEPS_PER_OFFER: usize = 256;
/// Of the lanes that find no room, this many are remembered, and may get reservations.
const PASSED_LANES: usize = 64;

#[derive(Debug, Clone, Default)]
pub struct ShardView {
    room: Room,
    room_without_gpus: Room,
    /// The shapes in the offer that is open.
    offered: BTreeSet<ShapeId>,
    refused: BTreeSet<ShapeId>,
    /// Which nodes shapes may use has changed since the last offer was made.
    offer_is_outdated: bool,
    /// It has been given back slots that work waits for, and has not spoken since.
    has_room_to_report: bool,
}

impl ShardView {
    fn bound(&self, shape: &Shape) -> u32 {
        Some(self.room.bound(shape.need.resources))
            .filter(|bound| *bound > 0 && !self.refused.contains(&shape.id))
            .unwrap_or(0)
    }
}

/// A shard that can still be offered something in this round.
struct Candidate<'a> {
    shard: usize,
    view: &'a ShardView,
    room: Room,
    room_without_gpus: Room,
    offer: Vec<Demand>,
    closed: bool,
}

impl Candidate<'_> {
    fn bound(&self, shape: &Shape) -> u32 {
        if self.closed || self.view.bound(shape) == 0 { 0 } else { self.room.bound(shape.need.resources) }
    }

    fn add(&mut self, demand: Demand) {
        let taken = demand.shape.need.resources.times(demand.slots);
        self.room.total = self.room.total.minus(taken);
        if demand.shape.need.gpus.0 == 0 {
            self.room_without_gpus.total = self.room_without_gpus.total.minus(taken);
        }
        match self.offer.last_mut().filter(|last| last.job == demand.job) {
            Some(last) => last.slots += demand.slots,
            None => self.offer.push(demand),
        }
    }
}

/// One round of offers.
struct Round<'a> {
    queue: &'a Queue,
    candidates: Vec<Candidate<'a>>,
    offered: FxHashMap<JobId, u32>,
    /// What is left of each, as a part of the cluster.
    turns: FxHashMap<ShareId, f64>,
    promised: Promised,
    steps: usize,
    /// Lanes that have no room, and may have nodes that no earlier one could use, in order; and whether a later job is offered nodes that they could use.
    passed: Vec<(Entry, bool)>,
    /// A job whose task can start on several nodes, once the lanes that it passes have their reservations.
    gang: Option<JobId>,
    /// By the nodes that a shape may use, its need, and whether it has a time limit.
    backfill_windows: FxHashMap<(*const FixedBitSet, &'a Need, bool), Vec<Duration>>,
}

impl<'a> Round<'a> {
    fn can_start_gang(&mut self, id: JobId, shape: &'a Shape) -> bool {
        let queue = self.queue;
        if queue.jobs[&id].reserved == 0 {
            if queue.room_for(shape) < shape.width {
                return false;
            }
            let key = (Arc::as_ptr(&shape.nodes), &shape.need, shape.time_limit.is_some());
            let windows = self.backfill_windows.entry(key).or_insert_with(|| queue.backfill_windows(shape));
            let limit = shape.time_limit.unwrap_or(Duration::MAX);
            if windows.get(shape.width as usize - 1).is_none_or(|window| *window < limit) {
                return false;
            }
        }
        queue.berths(id).is_some()
    }

    fn remember(&mut self, entry: Entry, shape: &Shape) {
        let is_covered =
            |(earlier, _): &(Entry, bool)| self.queue.goes_wherever(&self.queue.shapes[earlier.shape].shape, shape);
        if self.passed.len() < PASSED_LANES && !self.passed.iter().any(is_covered) {
            self.passed.push((entry, false));
        }
    }

    /// Whether any of these nodes may be about to go to a job that has been offered to a shard.
    fn is_contested(&self, shape: &Shape) -> bool {
        let shapes = &self.queue.shapes;
        let earlier = self.queue.shards.iter().flat_map(|view| &view.offered).filter(|id| shapes.contains(**id));
        let own = self.candidates.iter().flat_map(|candidate| &candidate.offer).map(|demand| &demand.shape);
        earlier.map(|id| &shapes[*id].shape).chain(own).any(|offered| !offered.nodes.is_disjoint(&shape.nodes))
    }

    fn pass_over(&mut self, entry: Entry, shape: &Shape, slots: u32) {
        let queue = self.queue;
        if queue.room_for(shape) == 0 {
            return self.remember(entry, shape);
        }
        // It may fit once the offers that are out have been answered, and until then nothing may go past it.
        queue.quotas.promise(
            &queue.jobs[&entry.job()].draws,
            queue.shapes[entry.shape].charge,
            slots,
            &mut self.promised,
        );
        if self.passed.is_empty() || !queue.policy.backfill {
            self.candidates.iter_mut().for_each(|candidate| candidate.closed |= candidate.view.bound(shape) > 0);
        }
    }

    /// Returns how many of the slots found a shard. Work that needs no GPU goes to nodes that have some only once the
    /// others are full, on all shards.
    fn spread(&mut self, job: JobId, shape: &Arc<Shape>, wanted: u32) -> u32 {
        let blocks = self.passed.is_empty() || !self.queue.policy.backfill;
        let (mut left, mut takers) = (wanted, Vec::new());
        let mut offer = |candidate: &mut Candidate, most: u32| {
            let slots = left.min(most).min(candidate.bound(shape));
            if slots > 0 {
                left -= slots;
                takers.push(candidate.shard);
                candidate.add(Demand { job, shape: shape.clone(), slots, blocks });
            }
        };
        let needs_no_gpu = shape.need.gpus.0 == 0;
        if needs_no_gpu {
            for candidate in &mut self.candidates {
                offer(candidate, candidate.room_without_gpus.bound(shape.need.resources));
            }
        }
        let waits_for_next_round = needs_no_gpu && self.has_room_without_gpus(shape);
        if !waits_for_next_round {
            self.candidates.iter_mut().for_each(|candidate| offer(candidate, u32::MAX));
        }
        takers.dedup();
        for candidate in &mut self.candidates {
            let has_all = takers == [candidate.shard] && !(waits_for_next_round && left > 0);
            let may_come_back = !has_all && candidate.bound(shape) > 0;
            candidate.closed |= may_come_back || candidate.room.total.cpus == 0;
        }
        wanted - left
    }

    /// On any shard, after what this round has offered.
    fn has_room_without_gpus(&self, shape: &Shape) -> bool {
        self.queue.shards.iter().enumerate().any(|(shard, view)| {
            let candidate = self.candidates.iter().find(|candidate| candidate.shard == shard);
            let room = candidate.map_or(&view.room_without_gpus, |candidate| &candidate.room_without_gpus);
            room.bound(shape.need.resources) > 0 && view.bound(shape) > 0
        })
    }
}

impl Visitor for Round<'_> {
    fn has_room_for(&self, shape: ShapeId) -> bool {
        self.candidates.iter().any(|candidate| candidate.bound(&self.queue.shapes[shape].shape) > 0)
    }

    fn visit(&mut self, entry: Entry, contested: bool) -> Next {
        if self.steps == STEPS_PER_OFFER || self.candidates.iter().all(|candidate| candidate.closed) {
            return Next::Stop;
        }
        let queue = self.queue;
        let (id, known) = (entry.job(), &queue.shapes[entry.shape]);
        let (job, shape) = (&queue.jobs[&id], &known.shape);
        let offered = self.offered.get(&id).copied().unwrap_or(0);
        // What it has reserved is charged to its quotas already.
        let headroom = match (
            queue.quotas.headroom(&job.draws, known.charge, &self.promised),
            job.reserved.saturating_sub(offered),
        ) {
            (Ok(headroom), reserved) => headroom.saturating_add(reserved),
            (Err(_), reserved @ 1..) => reserved,
            (Err(shortage), 0) => {
                if queue.quotas.hopeless(&job.draws, known.charge).is_none() {
                    queue.quotas.keep_back(shortage, &mut self.promised);
                }
                return Next::SkipLane;
            }
        };
        let wanted = job.demand() - offered;
        if job.is_gang() && !self.can_start_gang(id, shape) {
            self.remember(entry, shape);
            return Next::SkipLane;
        }
        if !job.is_gang() && !self.has_room_for(entry.shape) {
            self.pass_over(entry, shape, wanted.min(headroom));
            return Next::SkipLane;
        }
        for (passed, overtaken) in self.passed.iter_mut().filter(|(_, overtaken)| !overtaken) {
            *overtaken = !queue.shapes[passed.shape].shape.nodes.is_disjoint(&shape.nodes);
            if *overtaken && !queue.policy.backfill && queue.has_open_nodes(&queue.shapes[passed.shape].shape) {
                *overtaken = false;
                return Next::SkipLane;
            }
        }
        if job.is_gang() {
            self.gang = (!self.is_contested(shape)).then_some(id);
            return Next::Stop;
        }
        let each = Load::new(known.charge, shape.need.gpus);
        let (part, (left, whole)) = (each.dominant_part_of(queue.shares.cluster()), queue.shares.turns(entry.payer));
        let left = self.turns.get(&entry.payer).copied().unwrap_or(left);
        let left_of_turn = if contested { (left / part).max(1.0) as u32 } else { u32::MAX };
        let slots = self.spread(id, shape, wanted.min(headroom).min(left_of_turn));
        self.turns.insert(entry.payer, if slots == left_of_turn { whole } else { left - part * f64::from(slots) });
        self.steps += 1;
        self.offered.insert(id, offered + slots);
        queue.quotas.promise(&job.draws, known.charge, slots, &mut self.promised);
        Next::Took { load: each.times(slots.into()), wants_more: slots < wanted, ends_turn: slots == left_of_turn }
    }

    fn level(&self, share: ShareId, promised: Load) -> Level {
        self.queue.shares.level(share, promised, self.queue.now)
    }
}

impl Queue {
    pub(super) fn has_open_offer(&self) -> bool {
        self.shards.iter().any(|shard| !shard.offered.is_empty())
    }

    /// Whether a shard's next word is likely to lead to a grant.
    pub fn awaits_shard(&self) -> bool {
        self.has_open_offer() || self.shards.iter().any(|shard| shard.has_room_to_report)
    }

    pub(super) fn expect_room(&mut self, node: NodeId) {
        let member = &self.members[&node];
        if let Some(link) = member.link.filter(|_| member.admitted && !self.order.is_empty()) {
            self.shards[link.shard].has_room_to_report = true;
        }
    }

    pub fn on_shard(&mut self, message: FromShard) {
        if message.epoch != self.counters.epoch {
            return;
        }
        let view = &mut self.shards[message.shard];
        (view.room, view.room_without_gpus, view.has_room_to_report) = (message.room, message.room_without_gpus, false);
        message.admitted.iter().for_each(|shape| _ = view.refused.remove(shape));
        for shape in message.refused.into_iter().filter(|_| !view.offer_is_outdated) {
            if self.shapes.contains(shape) {
                view.refused.insert(shape);
            } else {
                self.to_shards.push((message.shard, ToShard::Forget(Some(shape))));
            }
        }
        self.worth_offering = true;
        if let Some(placed) = message.placed {
            view.offered.clear();
            placed.into_iter().for_each(|placed| self.take_slots(message.shard, placed));
        }
    }

    /// A Negotiator has lost its state: gives it its nodes again.
    pub fn rebuild_shard(&mut self, shard: usize) {
        (self.shards[shard], self.worth_offering) = (ShardView::default(), true);
        self.to_shards.push((shard, ToShard::Reset { epoch: self.counters.epoch }));
        let nodes = self.members.values().filter_map(|member| member.introduction());
        self.to_shards.extend(nodes.filter(|(owner, _)| *owner == shard));
    }

    /// Of one shape that is gone; or with None of all, since the nodes that they may use have changed.
    pub(super) fn forget_refusals(&mut self, shape: Option<ShapeId>) {
        for (shard, view) in self.shards.iter_mut().enumerate() {
            let any = match shape {
                Some(shape) => view.refused.remove(&shape),
                None => {
                    view.offer_is_outdated = true;
                    !std::mem::take(&mut view.refused).is_empty() || !view.offered.is_empty()
                }
            };
            self.to_shards.extend(any.then_some((shard, ToShard::Forget(shape))));
        }
    }

    /// At most this many tasks could start now, going by what the shards last said.
    pub(super) fn room_for(&self, shape: &Shape) -> u32 {
        self.shards.iter().fold(0, |sum, view| sum.saturating_add(view.bound(shape)))
    }

    /// Whether the first could surely use every node that the second could.
    fn goes_wherever(&self, first: &Shape, second: &Shape) -> bool {
        Arc::ptr_eq(&first.nodes, &second.nodes)
            && first.width <= second.width
            && second.need.resources.covers(first.need.resources)
            && first.need.gpus.0 <= second.need.gpus.0
            && first.need.counted.iter().all(|(name, count)| second.need.counted.get(name) >= Some(count))
            && first.avoid.iter().all(|node| second.avoid.contains(node))
            && (self.windows.is_empty() || first.time_limit == second.time_limit)
    }

    pub(super) fn has_open_nodes(&self, shape: &Shape) -> bool {
        let mut open =
            self.members.values().filter(|member| member.could_run(shape) && member.site.admits(shape, self.now));
        open.nth(shape.width as usize - 1).is_some()
    }

    pub(super) fn make_offers(&mut self) {
        let picks = [(); 2].map(|()| self.rng.random::<u32>() as usize);
        let mut round = Round {
            queue: self,
            candidates: self.candidates(picks),
            offered: FxHashMap::default(),
            turns: FxHashMap::default(),
            promised: Promised::default(),
            steps: 0,
            passed: Vec::new(),
            gang: None,
            backfill_windows: FxHashMap::default(),
        };
        self.order.walk(&mut round);
        let Round { candidates, passed, gang, .. } = round;
        let offers: Vec<_> =
            candidates.into_iter().map(|one| (one.shard, one.offer)).filter(|(_, offer)| !offer.is_empty()).collect();
        // First, so that the shards hear of the reservations before they place what would delay them.
        if self.policy.backfill {
            self.reserve_for(&passed);
        }
        gang.into_iter().for_each(|id| self.start_gang(id));
        for (shard, offer) in offers {
            self.shards[shard].offered = offer.iter().map(|demand| demand.shape.id).collect();
            self.shards[shard].offer_is_outdated = false;
            self.to_shards.push((shard, ToShard::Offer(offer, self.now)));
        }
    }

    /// The idle shards with room that no open offer could come back for, led by the better of two random ones.
    fn candidates(&self, picks: [usize; 2]) -> Vec<Candidate<'_>> {
        let out = || self.shards.iter().flat_map(|view| &view.offered).filter(|shape| self.shapes.contains(**shape));
        let is_free = |view: &ShardView| {
            view.offered.is_empty()
                && view.room.total.cpus > 0
                && out().all(|shape| view.bound(&self.shapes[*shape].shape) == 0)
        };
        let mut candidates: Vec<Candidate> = (self.shards.iter().enumerate().filter(|(_, view)| is_free(view)))
            .map(|(shard, view)| Candidate {
                shard,
                view,
                room: view.room.clone(),
                room_without_gpus: view.room_without_gpus.clone(),
                offer: Vec::new(),
                closed: false,
            })
            .collect();
        if candidates.len() > 1 {
            let better =
                picks.into_iter().map(|pick| pick % candidates.len()).max_by_key(|pick| candidates[*pick].room.total);
            candidates.rotate_left(better.unwrap_or(0));
        }
        candidates
    }

    /// Keeps the slots that are still wanted and allowed, and gives back the rest.
    fn take_slots(&mut self, shard: usize, Placed { link, job: id, shape, slots, mut claim }: Placed) {
        let node = self.by_link.get(&link).copied();
        node.into_iter().for_each(|node| self.review_if_disturbed(node));
        let id = node.map_or(id, |node| self.taker_of_slot(id, node));
        let is_current = self.jobs.get(&id).is_some_and(|job| job.entry.shape == shape);
        if let Some(node) = node.filter(|node| is_current && self.may_start_on(id, *node)) {
            let (known, site) = (&self.shapes[shape], &self.members[&node].site);
            let gpus = known.shape.need.of_devices(&claim.devices());
            let has_devices =
                gpus.gpus.iter().zip(&site.used.gpus).all(|(wanted, used)| *wanted == 0 || wanted + used <= WHOLE_GPU);
            let room = if has_devices { site.room_for(&known.shape, self.now) } else { 0 };
            let each = known.shape.need.on(&site.capacity);
            let wanted = slots.min(room).min(self.jobs[&id].demand());
            if self.jobs[&id].reserved > 0 && self.headroom(id, each) < wanted {
                self.drop_claims(id, 0);
            }
            let taken = self.slots_on_trial(node, wanted.min(self.headroom(id, each)));
            if taken > 0 {
                claim.remove(&self.jobs[&id].need.times(each, taken).plus(&gpus));
                self.add_slots(id, node, taken, gpus);
            }
        }
        if claim.resources.cpus > 0 {
            self.to_shards.push((shard, ToShard::Release(link, claim)));
        }
    }
}
