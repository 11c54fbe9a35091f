//! Offering demand to shards, and taking their answers.
//!
//! A shard has at most one offer open. While a job's offer may still come back, no later job is offered room that the
//! first could use. That is why any number of shards give the same order.

use std::collections::BTreeSet;

use rand::RngExt;

use super::Queue;
use super::ready::Next;
use crate::messages::shard::{Demand, FromShard, Placed, Room, ToShard};
use crate::model::ids::JobId;

/// Keeps the handlers on both sides short.
const JOBS_PER_OFFER: usize = 256;

#[derive(Debug, Clone, Default)]
pub struct ShardView {
    room: Room,
    /// Empty while no offer is open.
    offer: Vec<Demand>,
    /// Jobs that avoid every node that this room is on.
    refused: BTreeSet<JobId>,
    /// What jobs avoid has changed since the last offer was made.
    offer_is_outdated: bool,
}

/// A shard that can still be offered something in this pass.
struct Candidate {
    shard: usize,
    room: Room,
    offer: Vec<Demand>,
    closed: bool,
}

impl Queue {
    pub fn has_open_offer(&self) -> bool {
        self.shards.iter().any(|shard| !shard.offer.is_empty())
    }

    pub fn on_shard(&mut self, message: FromShard) {
        if message.epoch != self.counters.epoch {
            return;
        }
        let view = &mut self.shards[message.shard];
        if message.nodes_changed {
            view.refused.clear();
        }
        view.room = message.room;
        view.refused.extend(message.refused.into_iter().filter(|_| !view.offer_is_outdated));
        self.worth_offering = true;
        if let Some(placed) = message.placed {
            self.close_offer(message.shard);
            placed.into_iter().for_each(|placed| self.take_slots(message.shard, placed));
        }
    }

    /// A Negotiator has lost its state: gives it its nodes again.
    pub fn rebuild_shard(&mut self, shard: usize) {
        self.close_offer(shard);
        self.shards[shard].room = Room::default();
        self.to_shards.push((shard, ToShard::Reset { epoch: self.counters.epoch }));
        let nodes = self.members.values().filter_map(|member| member.introduction());
        self.to_shards.extend(nodes.filter(|(owner, _)| *owner == shard));
    }

    pub(super) fn forget_refusals(&mut self) {
        self.shards.iter_mut().for_each(|shard| (shard.refused, shard.offer_is_outdated) = (BTreeSet::new(), true));
        self.worth_offering = true;
    }

    /// Brings the job's place among the ready up to date.
    pub(super) fn rerank(&mut self, id: JobId) {
        let job = self.job_mut(id);
        let (ready, shape) = (job.demand() > 0, job.shape());
        let was_ready = std::mem::replace(&mut job.ready, ready);
        self.worth_offering |= ready;
        if ready != was_ready {
            self.ready.set(id, shape, ready);
            if ready {
                self.recall_behind(id, shape);
            }
        }
    }

    pub(super) fn make_offers(&mut self) {
        if !std::mem::take(&mut self.worth_offering) || self.paused {
            return;
        }
        let mut candidates = self.candidates();
        let (jobs, members, shards) = (&mut self.jobs, &self.members, &self.shards);
        self.ready.pass(|id, shape| {
            if candidates.iter().all(|candidate| candidate.closed) {
                return Next::Stop;
            }
            let fits = |candidate: &Candidate| !candidate.closed && candidate.room.bound(shape) > 0;
            let Some(job) = candidates.iter().any(fits).then(|| jobs.get_mut(&id)).flatten() else {
                return Next::SkipShape;
            };
            let fits = |candidate: &Candidate| fits(candidate) && !shards[candidate.shard].refused.contains(&id);
            let avoid: Vec<_> = job.track.avoided.keys().filter_map(|node| Some(members.get(node)?.link?.id)).collect();
            for candidate in candidates.iter_mut().filter(|candidate| fits(candidate)) {
                let slots = job.demand().saturating_sub(job.offered).min(candidate.room.bound(shape));
                if slots > 0 {
                    job.offered += slots;
                    candidate.room.total = candidate.room.total.minus(shape.times(slots));
                    candidate.offer.push(Demand { job: id, shape, slots, avoid: avoid.clone() });
                }
            }
            for candidate in &mut candidates {
                let own = candidate.offer.last().filter(|demand| demand.job == id).map_or(0, |demand| demand.slots);
                let may_come_back = job.offered > own && fits(candidate);
                candidate.closed |=
                    may_come_back || candidate.room.total.cpus == 0 || candidate.offer.len() == JOBS_PER_OFFER;
            }
            Next::Continue
        });
        for Candidate { shard, offer, .. } in candidates.into_iter().filter(|candidate| !candidate.offer.is_empty()) {
            self.to_shards.push((shard, ToShard::Offer(offer.clone())));
            (self.shards[shard].offer, self.shards[shard].offer_is_outdated) = (offer, false);
        }
    }

    /// The idle shards with room, led by the better of two random ones.
    fn candidates(&mut self) -> Vec<Candidate> {
        let idle = self.shards.iter().enumerate().filter(|(_, view)| view.offer.is_empty() && view.room.total.cpus > 0);
        let mut candidates: Vec<Candidate> = idle
            .map(|(shard, view)| Candidate { shard, room: view.room.clone(), offer: Vec::new(), closed: false })
            .collect();
        if candidates.len() > 1 {
            let picks = [(); 2].map(|()| self.rng.random_range(0..candidates.len()));
            let better = picks.into_iter().max_by_key(|pick| candidates[*pick].room.total);
            candidates.rotate_left(better.unwrap_or(0));
        }
        candidates
    }

    fn close_offer(&mut self, shard: usize) {
        self.worth_offering = true;
        for demand in std::mem::take(&mut self.shards[shard].offer) {
            if let Some(job) = self.jobs.get_mut(&demand.job) {
                // Saturates because the job may have ended and been retried since.
                job.offered = job.offered.saturating_sub(demand.slots);
            }
        }
    }

    /// Keeps the slots that are still wanted, and gives back the rest.
    fn take_slots(&mut self, shard: usize, Placed { link, job: id, shape, slots }: Placed) {
        let node =
            self.by_link.get(&link).copied().filter(|node| self.jobs.contains_key(&id) && self.may_start_on(id, *node));
        let wanted = node.map_or(0, |node| self.slots_on_trial(node, self.jobs[&id].demand().min(slots)));
        if wanted < slots {
            self.to_shards.push((shard, ToShard::Release(link, shape.times(slots - wanted))));
        }
        if let Some(node) = node.filter(|_| wanted > 0) {
            self.add_slots(id, node, wanted);
        }
    }
}
