//! Auctions: the Queue asks all shards for bids, and takes the best. That is how it gets the nodes for a gang, for a
//! reservation and for a preemption, without knowing what is free on any of them.

use std::collections::{BTreeMap, BTreeSet};

use super::Queue;
use super::parts::dispatcher::{Lot, Topic};
use super::parts::job::Job;
use super::parts::quotas::Promised;
use super::ranking::QuotaCheck;
use super::reserving::FIRST_PATIENCE;
use crate::messages::negotiator::{Answer, Bid, BidRequest, Purpose, Question, Rival};
use crate::messages::node::Link;
use crate::model::ids::{JobId, LinkId, ReservationId};
use crate::model::shape::latest_end;
use crate::model::sub_queue::{SubQueue, Tier};
use crate::model::time::Timestamp;

/// Backfill holds at most this many nodes at once for tasks of one node, and preemption as many again.
const MOST_RESERVED_NODES: usize = 64;
/// Jobs of one shape may reserve one in this many of the nodes that could run them.
const NODES_PER_RESERVATION: usize = 8;
/// Preemption clears at most this many nodes at once for the gangs of one sub-queue, or enough for one gang.
const MOST_NODES_FOR_GANGS: u32 = 256;
/// A reservation moves to other nodes if they promise room this many times sooner.
const WORTH_MOVING: u32 = 4;
const MOST_LOTS: usize = 64;
/// How many jobs of a sub-queue, and how many sub-queues, are looked at for one auction.
const MOST_LOOKED_AT: usize = 4096;
/// One search looks at about this many nodes and slots, over all shards.
const EFFORT_PER_SEARCH: usize = 30_000;

/// The bids of all shards for one lot.
#[derive(Default)]
struct Offers {
    /// The best comes first.
    bids: Vec<(Bid, Link)>,
    suitable_nodes: usize,
    /// Some bids were dropped, since their nodes had gone to an earlier lot.
    is_outdated: bool,
}

impl Queue {
    /// Whether bids should be sought for this job, which has no room, before a later job overtakes it.
    pub(super) fn wants_reservation(&self, job: &Job) -> bool {
        let reserved = self.reservations.count_of(job.id());
        let has_enough = reserved > 0 && (job.is_gang() || self.reservations.is_satisfied(job.pending.shape()));
        !has_enough
            && !self.reservations.found_no_node(job.run_queue_key())
            && self.reservations.backfill_budget.is_left(self.now)
    }

    /// `passed` are the jobs without room, in order, and `places` says which of them want reservations.
    pub(super) fn seek_nodes_to_reserve(&mut self, passed: &[JobId], places: &[usize]) -> bool {
        let rival = |id: &JobId| Rival {
            request: self.slot_request(&self.jobs[*id]),
            has_reservation: self.reservations.count_of(*id) > 0,
        };
        let lot = |&place: &usize| {
            let job = &self.jobs[passed[place]];
            let slots = if job.is_gang() { job.spec().width() } else { MOST_RESERVED_NODES as u32 };
            let purpose = Purpose::Reserve { rivals: passed[..place].iter().map(rival).collect() };
            self.lot(job, slots, Vec::new(), purpose)
        };
        self.hold_auction(places.iter().map(lot).collect())
    }

    pub(super) fn seek_nodes_for_gang(&mut self, id: JobId) -> bool {
        let furthest_along = self.reservations.of_job(id).max_by_key(|(_, reservation)| reservation.nodes_with_room());
        let (job, own) = (&self.jobs[id], furthest_along.map(|(id, _)| id).into_iter().collect());
        self.hold_auction(vec![self.lot(job, job.spec().width(), own, Purpose::Start)])
    }

    /// Seeks nodes to clear for the jobs that may preempt and have no room. Returns whether there are any such jobs.
    pub(super) fn seek_victims(&mut self) -> bool {
        if !self.allocations.has_preemptible_tasks() || !self.reservations.preemption_budget.is_left(self.now) {
            return false;
        }
        let (mut lots, mut effort) = (Vec::new(), 0);
        let heads = self.pending.heads().take_while(|head| head.sub_queue.tier != Tier::Preemptible);
        for head in heads.take(MOST_LOOKED_AT) {
            effort += 1;
            lots.extend(self.lot_to_preempt_for(&self.jobs[head.job()]));
            if lots.len() == MOST_LOTS {
                break;
            }
        }
        self.reservations.preemption_budget.spend(effort, self.now);
        self.hold_auction(lots)
    }

    /// A reservation may be waiting for a task that never ends, while other nodes would do. Returns whether any is due
    /// for a look.
    pub(super) fn seek_better_nodes(&mut self) -> bool {
        if !self.reservations.backfill_budget.is_left(self.now) {
            return false;
        }
        let due = self.reservations.matching(|one| one.review_at <= self.now && !one.is_preempting());
        let mut lots = Vec::new();
        for id in due.into_iter().take(MOST_LOTS) {
            let Some(reservation) = self.reservations.get_mut(id) else { continue };
            reservation.patience *= 2;
            reservation.review_at = self.now.plus(reservation.patience);
            let job = &self.jobs[reservation.job.job()];
            let lot = self.lot(job, job.spec().width(), vec![id], Purpose::Reserve { rivals: Vec::new() });
            lots.push(Lot { replaces: Some(id), ..lot });
        }
        self.hold_auction(lots)
    }

    /// Gives each lot its best bids. Jobs may have changed since the bids were sought.
    pub(super) fn award(&mut self, lots: Vec<Lot>, answers: BTreeMap<usize, Answer>) {
        let (all_offers, effort) = collate(lots.len(), answers);
        match lots[0].wanted.purpose {
            Purpose::Start => {}
            // The lots are counted too, so that even searches which cost nothing cannot go on for ever.
            Purpose::Reserve { .. } => self.reservations.backfill_budget.spend(effort + 16 * lots.len(), self.now),
            Purpose::Preempt => self.reservations.preemption_budget.spend(effort + 16 * lots.len(), self.now),
        }
        let mut taken: BTreeSet<LinkId> = BTreeSet::new();
        for (lot, mut offers) in lots.iter().zip(all_offers) {
            if self.jobs.get(lot.job).is_none_or(|job| !job.is_ready || job.run_queue_key() != lot.wanted.request.key) {
                continue;
            }
            offers.bids.retain(|(_, link)| !taken.contains(&link.id) && self.nodes.on_link(link.id).is_some());
            offers.is_outdated = !taken.is_empty();
            let links = match (&lot.wanted.purpose, lot.replaces) {
                (Purpose::Start, _) => return self.award_start(lot, &offers),
                (Purpose::Reserve { .. }, None) => self.award_reservations(lot, &offers),
                (Purpose::Reserve { .. }, Some(id)) => self.award_move(id, &offers),
                (Purpose::Preempt, _) => self.award_preemption(lot, &offers),
            };
            taken.extend(links.iter().map(|link| link.id));
        }
    }

    fn lot(&self, job: &Job, slots: u32, own: Vec<ReservationId>, purpose: Purpose) -> Lot {
        Lot {
            job: job.id(),
            wanted: BidRequest { request: self.slot_request(job), slots, own, purpose },
            replaces: None,
        }
    }

    /// None if the sub-queue that this job heads has no need of victims, or no use for them.
    fn lot_to_preempt_for(&self, head: &Job) -> Option<Lot> {
        let (shape, end) = (self.shape_of(head), latest_end(head.spec().time_limit(), self.now));
        if self.reservations.found_no_victims(head.run_queue_key())
            || self.check_quota(head, &Promised::default()) != QuotaCheck::Allowed
            || self.deadline_for(head, shape).is_some_and(|deadline| end <= deadline)
        {
            return None;
        }
        let most = if shape.is_gang() {
            (MOST_NODES_FOR_GANGS / shape.width).max(1) as usize
        } else {
            (2 * MOST_RESERVED_NODES).saturating_sub(self.reserved_single_nodes())
        };
        let tasks = self.tasks_without_victims(head.pending.sub_queue).take(most).count() as u32;
        let waiting = self.reservations.of_job(head.id()).filter(|(_, one)| !one.is_preempting()).map(|(id, _)| id);
        (tasks > 0).then(|| self.lot(head, tasks * shape.width, waiting.collect(), Purpose::Preempt))
    }

    /// A job's id for each of its tasks that could start, and for which no victims are being ended.
    fn tasks_without_victims(&self, sub_queue: SubQueue) -> impl Iterator<Item = JobId> {
        self.pending.jobs_in(sub_queue).take(MOST_LOOKED_AT).flat_map(|pending| {
            let id = pending.job();
            let covered = self.reservations.of_job(id).filter(|(_, one)| one.is_preempting()).count();
            std::iter::repeat_n(id, (self.demand(&self.jobs[id]) as usize).saturating_sub(covered))
        })
    }

    /// Gangs are left out, since their reservations have no limit.
    fn reserved_single_nodes(&self) -> usize {
        let single = self.reservations.iter().filter(|(_, one)| !one.is_gang());
        single.flat_map(|(_, one)| one.nodes.keys()).collect::<BTreeSet<_>>().len()
    }

    /// Returns false if there is nothing or nobody to ask.
    fn hold_auction(&mut self, lots: Vec<Lot>) -> bool {
        if lots.is_empty() {
            return false;
        }
        let shards = self.dispatcher.responsive_shards();
        let Some(effort) = EFFORT_PER_SEARCH.checked_div(shards.len()) else { return false };
        let question = Question::Bid { requests: lots.iter().map(|lot| lot.wanted.clone()).collect(), effort };
        self.ask(Topic::Auction(lots), shards.into_iter().map(|shard| (shard, question.clone())).collect());
        true
    }

    fn award_start(&mut self, lot: &Lot, offers: &Offers) {
        let own = lot.wanted.own.first().copied().filter(|id| self.reservations.get(*id).is_some());
        match offers.bids.get(..lot.wanted.slots as usize) {
            Some(best) => self.prepare_gang(lot.job, links_of(best), own),
            None => self.dispatcher.note_failed_gang(lot.job),
        }
    }

    /// Like the other awards, this returns the nodes that it has reserved.
    fn award_reservations(&mut self, lot: &Lot, offers: &Offers) -> Vec<Link> {
        let (key, shape) = (lot.wanted.request.key, &lot.wanted.request.shape);
        let mut reserved = Vec::new();
        if shape.is_gang() {
            let best = offers.bids.get(..shape.width as usize).map(links_of);
            reserved
                .extend(best.filter(|links| self.reserve(lot.job, links, false, FIRST_PATIENCE)).into_iter().flatten());
        } else {
            let held = self.reservations.iter().filter(|(_, one)| one.job.shape() == shape.id).count();
            let allowed = offers.suitable_nodes.div_ceil(NODES_PER_RESERVATION).saturating_sub(held);
            let allowed = allowed.min(MOST_RESERVED_NODES.saturating_sub(self.reserved_single_nodes()));
            let unreserved = |id: JobId| {
                std::iter::repeat_n(id, (self.demand(&self.jobs[id]) - self.reservations.count_of(id)) as usize)
            };
            let mut jobs: Vec<JobId> = self.pending.jobs_with_limit(key).flat_map(unreserved).take(allowed).collect();
            // The job that is being overtaken gets a node even if others, which have since fallen behind it, hold the rest.
            if self.reservations.count_of(lot.job) == 0 && jobs.first() != Some(&lot.job) {
                jobs.insert(0, lot.job);
            }
            for (job, &(bid, link)) in jobs.into_iter().zip(&offers.bids) {
                // A job shares a node only if it would have none otherwise.
                let is_shared = matches!(bid, Bid::Reserve { is_shared: true, .. });
                if (!is_shared || self.reservations.count_of(lot.job) == 0)
                    && self.reserve(job, &[link], false, FIRST_PATIENCE)
                {
                    reserved.push(link);
                }
            }
        }
        if self.reservations.count_of(lot.job) > 0 {
            self.reservations.note_satisfied(shape.id);
        } else if !offers.is_outdated {
            self.reservations.note_no_node(key);
        }
        reserved
    }

    fn award_move(&mut self, id: ReservationId, offers: &Offers) -> Vec<Link> {
        let Some(old) = self.reservations.get(id) else { return Vec::new() };
        let (job, width, patience) = (old.job.job(), old.nodes.len(), old.patience);
        let own: Vec<_> = offers.bids.iter().filter(|(_, link)| old.nodes.contains_key(&link.id)).copied().collect();
        let Some(best) = offers.bids.get(..width) else { return Vec::new() };
        let wait = |bids: &[(Bid, Link)]| match bids.get(width - 1) {
            Some((Bid::Reserve { likely_start, .. }, _)) => likely_start.since(self.now),
            _ => Timestamp::NEVER.since(self.now),
        };
        // A reservation that has a certain start gives that up only for another certain one.
        let is_certain = best.iter().all(|(bid, _)| matches!(bid, Bid::Reserve { is_certain: true, .. }));
        let may_move = old.ready_by(self.now).is_none() || (is_certain && own.len() == width);
        if !may_move || wait(best) >= wait(&own) / WORTH_MOVING {
            return Vec::new();
        }
        let links = links_of(best);
        self.cancel_reservation(id);
        self.reserve(job, &links, false, patience);
        links
    }

    fn award_preemption(&mut self, lot: &Lot, offers: &Offers) -> Vec<Link> {
        let (key, width) = (lot.wanted.request.key, lot.wanted.request.shape.width as usize);
        let wanted = lot.wanted.slots as usize / width;
        let jobs: Vec<JobId> = self.tasks_without_victims(key.sub_queue).take(wanted).collect();
        let mut reserved = Vec::new();
        for (job, bids) in jobs.into_iter().zip(offers.bids.chunks_exact(width)) {
            // A reservation that only waits is worth less than this one.
            let links = links_of(bids);
            for &id in &lot.wanted.own {
                if self
                    .reservations
                    .get(id)
                    .is_some_and(|own| links.iter().any(|link| own.nodes.contains_key(&link.id)))
                {
                    self.cancel_reservation(id);
                }
            }
            self.trim_reservations(job, self.demand(&self.jobs[job]) - 1);
            if self.reserve(job, &links, true, FIRST_PATIENCE) {
                reserved.extend(links);
            }
        }
        if reserved.len() < wanted * width && !offers.is_outdated {
            self.reservations.note_no_victims(key);
        }
        reserved
    }
}

/// The offers for each lot that all shards got to, and the shards' effort.
fn collate(lots: usize, answers: BTreeMap<usize, Answer>) -> (Vec<Offers>, usize) {
    let mut all: Vec<Offers> = (0..lots).map(|_| Offers::default()).collect();
    let mut total_effort = 0;
    for (shard, answer) in answers {
        let Answer::Bids { bids, effort } = answer else { continue };
        total_effort += effort;
        all.truncate(bids.len());
        for (offers, bids) in all.iter_mut().zip(bids) {
            offers.suitable_nodes += bids.suitable_nodes;
            offers.bids.extend(bids.best.into_iter().map(|(bid, id)| (bid, Link { id, shard })));
        }
    }
    for offers in &mut all {
        offers.bids.sort_by_key(|(bid, link)| (*bid, link.id));
    }
    (all, total_effort)
}

fn links_of(bids: &[(Bid, Link)]) -> Vec<Link> {
    bids.iter().map(|(_, link)| *link).collect()
}
