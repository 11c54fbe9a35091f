//! A round: one walk through the pending queue, which allots tasks to all shards that have room, at once.
//!
//! The shards then place in parallel, so a task that one of them hands back may be overtaken by those that the others
//! place. That happens to a task in one round only: from then on, no later job is allotted to another shard that the
//! task could use. So the order across shards is exact to within the jobs of one round.

use std::collections::BTreeMap;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::Queue;
use super::parts::dispatcher::{ShardView, Topic};
use super::parts::job::Job;
use super::parts::pending::{Next, Pending, Visitor};
use super::parts::quotas::Promised;
use super::parts::shares::FairShareKey;
use crate::messages::negotiator::{Allotment, Question};
use crate::model::ids::{JobId, ShapeId, ShareId};
use crate::model::resources::Resources;
use crate::model::shape::{Shape, SlotReuse, latest_end};
use crate::model::time::Timestamp;
use crate::model::usage::Load;

/// Of the sub-queues that have no room, this many are remembered, and may get reservations.
const MOST_PASSED: usize = 64;
/// A shard gets an eighth of its jobs for a round in a row, so a burst is spread over all shards, and one job wakes only one.
const TURNS_PER_SHARD: usize = 8;
/// With more sub-queues than this, the next job to start is seldom of the same one, and a refill would be declined.
const FEW_SUB_QUEUES: usize = 8;

struct Round<'a> {
    queue: &'a Queue,
    /// The shards with room. Each job is offered to the first, and then to the others in turn.
    shards: Vec<ShardInRound<'a>>,
    allotted: FxHashMap<JobId, u32>,
    visits: usize,
    /// What is left of each user's turn, as a part of the cluster.
    turns: FxHashMap<ShareId, f64>,
    promised: Promised,
    /// Jobs that have no room, in order. One is left out if an earlier one could use all of its nodes.
    passed: Vec<Passed<'a>>,
    obstacle: Option<Obstacle>,
}

struct ShardInRound<'a> {
    index: usize,
    view: &'a ShardView,
    /// What is left of its room after this round's allotments, in all and on nodes without GPUs.
    left: Resources,
    left_without_gpus: Resources,
    allotments: Vec<Allotment>,
    jobs: usize,
    is_closed: bool,
}

struct Passed<'a> {
    job: &'a Job,
    shape: &'a Shape,
    /// A later job is about to get nodes that it could use.
    is_overtaken: bool,
}

/// What needs the shards' bids before the walk can go on.
enum Obstacle {
    /// Passed jobs, by their places in `passed`, that must get their reservations before they are overtaken.
    Unreserved(Vec<usize>),
    Gang(JobId),
}

impl Queue {
    /// Returns whether it has asked the shards anything.
    pub(super) fn start_round(&mut self) -> bool {
        if self.pending.is_empty() {
            return false;
        }
        let first_shard = self.dispatcher.pick_shard();
        let mut round = Round::new(self, first_shard);
        self.pending.walk(&mut round);
        let Round { shards, allotted, passed, obstacle, .. } = round;
        let passed: Vec<JobId> = passed.iter().map(|passed| passed.job.id()).collect();
        let busy = shards.into_iter().filter(|shard| !shard.allotments.is_empty());
        let questions: BTreeMap<_, _> = busy.map(|shard| (shard.index, Question::Place(shard.allotments))).collect();
        match obstacle {
            _ if !questions.is_empty() => {
                self.ask(Topic::Round(allotted.into_keys().collect()), questions);
                true
            }
            Some(Obstacle::Unreserved(places)) => self.seek_nodes_to_reserve(&passed, &places),
            Some(Obstacle::Gang(job)) => self.seek_nodes_for_gang(job),
            None => false,
        }
    }

    /// Whether enough nodes would take the job's tasks now if they were empty.
    pub(super) fn has_open_nodes(&self, job: &Job) -> bool {
        let (shape, time_limit) = (self.shape_of(job), job.spec().time_limit());
        let mut open =
            self.nodes.iter().filter(|node| node.could_run(shape) && node.availability().admits(time_limit, self.now));
        open.nth(shape.width as usize - 1).is_some()
    }

    /// When a task of the job would have to end if it started now. None if the shards have no room for one.
    pub(super) fn deadline_for(&self, job: &Job, shape: &Shape) -> Option<Timestamp> {
        if !shape.is_gang() {
            return self.dispatcher.deadline_for(shape, 1);
        }
        if self.dispatcher.has_gang_failed(job.id()) {
            return None;
        }
        let own_nodes = self.reservations.of_job(job.id()).map(|(_, reservation)| reservation.nodes_with_room()).max();
        match shape.width.saturating_sub(own_nodes.unwrap_or(0) as u32) {
            0 => Some(Timestamp::NEVER),
            others => self.dispatcher.deadline_for(shape, others),
        }
    }
}

impl ShardInRound<'_> {
    /// At most this many more such tasks fit.
    fn room_for(&self, shape: &Shape, end: Timestamp) -> u32 {
        let left = if self.is_closed { 0 } else { self.left.count_of(shape.need.resources) };
        if left > 0 && self.view.bound(shape, end) > 0 { left } else { 0 }
    }

    fn room_without_gpus(&self, shape: &Shape, end: Timestamp) -> u32 {
        let left = self.left_without_gpus.count_of(shape.need.resources);
        let fits = left > 0 && self.view.room.without_gpus.bound(shape) > 0 && self.view.bound(shape, end) > 0;
        if fits { left } else { 0 }
    }

    fn add(&mut self, allotment: Allotment) {
        let need = &allotment.request.shape.need;
        let taken = need.resources.times(allotment.slots);
        self.left = self.left.minus(taken);
        if need.gpus.0 == 0 {
            self.left_without_gpus = self.left_without_gpus.minus(taken);
        }
        self.jobs += 1;
        match self.allotments.last_mut() {
            Some(last) if (last.request.key, last.blocks) == (allotment.request.key, allotment.blocks) => {
                last.slots += allotment.slots;
                last.refill = allotment.refill;
            }
            _ => self.allotments.push(allotment),
        }
    }
}

impl Visitor for Round<'_> {
    fn has_room_for(&self, shape: ShapeId) -> bool {
        let shape = &self.queue.shapes[shape].shape;
        self.shards.iter().any(|shard| shard.room_for(shape, self.queue.now) > 0)
    }

    fn visit(&mut self, pending: Pending, has_rivals: bool) -> Next {
        if self.shards.iter().all(|shard| shard.is_closed) {
            return Next::Stop;
        }
        let queue = self.queue;
        let (job, known) = (&queue.jobs[pending.job()], &queue.shapes[pending.shape()]);
        let (shape, end) = (&*known.shape, latest_end(job.spec().time_limit(), queue.now));
        let allotted = self.allotted.get(&job.id()).copied().unwrap_or(0);
        let Some(headroom) = self.headroom(job, known.charge, allotted) else { return Next::SkipSubQueue };
        match queue.deadline_for(job, shape) {
            Some(deadline) if end <= deadline => {}
            Some(deadline) => {
                self.pass(job, shape);
                return Next::SkipLongerThan(deadline.since(queue.now));
            }
            None => {
                self.pass(job, shape);
                return Next::SkipSubQueue;
            }
        }
        let wanted = queue.demand(job) - allotted;
        if !shape.is_gang() && self.shards.iter().all(|shard| shard.room_for(shape, end) == 0) {
            // This round has used up its room, by a rough count. Whether some is really left shows in the next one.
            queue.accounting.quotas.promise(&job.quotas, known.charge, wanted.min(headroom), &mut self.promised);
            if self.keeps_exact_order() {
                self.close_shards_for(shape, end, None);
            }
            return Next::SkipSubQueue;
        }
        if let Some(next) = self.overtake(shape) {
            return next;
        }
        if shape.is_gang() {
            self.obstacle = Some(Obstacle::Gang(job.id()));
            return Next::Stop;
        }

        let (shares, share) = (&queue.accounting.shares, pending.sub_queue.share);
        let each = Load::new(known.charge, shape.need.gpus);
        let (part, (left, whole)) = (each.dominant_part_of(shares.cluster()), shares.turns(share));
        let left = self.turns.get(&share).copied().unwrap_or(left);
        let slots_in_turn = if has_rivals { (left / part).max(1.0) as u32 } else { u32::MAX };
        let slots = self.allot(job, wanted.min(headroom).min(slots_in_turn), allotted);
        if slots == 0 {
            return Next::SkipSubQueue;
        }
        let ends_turn = slots == slots_in_turn;
        if has_rivals {
            self.turns.insert(share, if ends_turn { whole } else { left - part * f64::from(slots) });
        }
        self.allotted.insert(job.id(), allotted + slots);
        queue.accounting.quotas.promise(&job.quotas, known.charge, slots, &mut self.promised);
        Next::Took { load: each.times(slots.into()), wants_more: slots < wanted, ends_turn }
    }

    fn key_with(&self, share: ShareId, promised: Load) -> FairShareKey {
        self.queue.accounting.shares.key(share, promised, self.queue.now)
    }
}

impl<'a> Round<'a> {
    fn new(queue: &'a Queue, first_shard: usize) -> Self {
        let mut shards: Vec<ShardInRound> = (queue.dispatcher.shards().iter().enumerate())
            .map(|(index, view)| ShardInRound {
                index,
                view,
                left: view.room.all.total,
                left_without_gpus: view.room.without_gpus.total,
                allotments: Vec::new(),
                jobs: 0,
                is_closed: false,
            })
            .collect();
        shards.rotate_left(first_shard);
        shards.retain(|shard| shard.left.cpus > 0);
        Self {
            queue,
            shards,
            allotted: FxHashMap::default(),
            visits: 0,
            turns: FxHashMap::default(),
            promised: Promised::default(),
            passed: Vec::new(),
            obstacle: None,
        }
    }

    /// How many more slots the job's quotas allow in this round. None if they allow no task.
    fn headroom(&mut self, job: &Job, charge: Resources, allotted: u32) -> Option<u32> {
        let quotas = &self.queue.accounting.quotas;
        // What it has reserved is charged to its quotas already.
        let reserved = self.queue.reservations.count_of(job.id()).saturating_sub(allotted);
        match quotas.headroom(&job.quotas, charge, &self.promised) {
            Ok(headroom) => Some(headroom.saturating_add(reserved)),
            Err(_) if reserved > 0 => Some(reserved),
            Err(shortage) => {
                if quotas.never_allows(&job.quotas, charge).is_none() {
                    quotas.keep_back(shortage, &mut self.promised);
                }
                None
            }
        }
    }

    /// Once a job has been passed, the later ones are backfill, among which the order does not matter.
    fn keeps_exact_order(&self) -> bool {
        self.passed.is_empty() || !self.queue.policy.backfill
    }

    /// Remembers a job that has no room.
    fn pass(&mut self, job: &'a Job, shape: &'a Shape) {
        // Time limits decide which nodes a job can use only while some node has a deadline.
        let has_deadlines = !self.queue.nodes.with_deadlines().is_empty();
        let covers = |earlier: &Passed| {
            goes_wherever(earlier.shape, shape)
                && !(has_deadlines && earlier.job.spec().time_limit() != job.spec().time_limit())
        };
        // Many jobs that wait for GPUs, say, must not keep the first of another kind from its reservation.
        let has_place = self.passed.len() < MOST_PASSED
            || (self.passed.len() < 2 * MOST_PASSED
                && self.passed.iter().all(|earlier| kind(earlier.shape) != kind(shape)));
        if has_place && !self.passed.iter().any(covers) {
            self.passed.push(Passed { job, shape, is_overtaken: false });
        }
    }

    /// Checks whether a job of this shape may go before the passed ones. If it may not, returns what to do instead.
    fn overtake(&mut self, shape: &Shape) -> Option<Next> {
        let (queue, mut unreserved) = (self.queue, Vec::new());
        for (place, passed) in self.passed.iter_mut().enumerate() {
            if passed.is_overtaken || passed.shape.nodes.is_disjoint(&shape.nodes) {
                continue;
            }
            if !queue.policy.backfill && queue.has_open_nodes(passed.job) {
                return Some(Next::SkipSubQueue);
            }
            passed.is_overtaken = true;
            if queue.policy.backfill && queue.wants_reservation(passed.job) {
                unreserved.push(place);
            }
        }
        if unreserved.is_empty() {
            return None;
        }
        self.obstacle = Some(Obstacle::Unreserved(unreserved));
        Some(Next::Stop)
    }

    /// Returns for how many of the wanted slots a shard has room. `earlier` have been allotted to the job in this round.
    fn allot(&mut self, job: &Job, wanted: u32, earlier: u32) -> u32 {
        let queue = self.queue;
        let (request, blocks) = (queue.slot_request(job), self.keeps_exact_order());
        let (shape, end) = (&request.shape, latest_end(request.time_limit(), queue.now));
        let has_like_jobs =
            || queue.pending.sub_queue_count() <= FEW_SUB_QUEUES && queue.pending.count_in(job.pending.sub_queue) > 1;
        let has_more_tasks = job.startable() > earlier + wanted.min(1);
        let refill = shape.reuse != SlotReuse::Never && (has_more_tasks || has_like_jobs());
        let (mut left, mut takers) = (wanted, Vec::new());
        let mut allot_to = |shard: &mut ShardInRound, most: u32| {
            let slots = if left == 0 || most == 0 { 0 } else { left.min(most).min(shard.room_for(shape, end)) };
            if slots > 0 {
                left -= slots;
                takers.push(shard.index);
                shard.add(Allotment { request: request.clone(), slots, refill, blocks });
            }
            left == 0
        };
        // Work that needs no GPU goes to nodes that have some only once the others are full, on all shards.
        let mut is_done = shape.need.gpus.0 == 0
            && (self.shards.iter_mut().any(|shard| allot_to(shard, shard.room_without_gpus(shape, end)))
                || self.shards.iter().any(|shard| shard.room_without_gpus(shape, end) > 0));
        for shard in &mut self.shards {
            is_done = is_done || allot_to(shard, u32::MAX);
        }
        takers.dedup();
        if job.was_handed_back || takers.is_empty() {
            self.close_shards_for(shape, end, takers.first().copied().filter(|_| takers.len() == 1));
        }
        self.count_visit();
        wanted - left
    }

    /// Keeps later jobs of this round off the shards on which this shape might still fit.
    fn close_shards_for(&mut self, shape: &Shape, end: Timestamp, except: Option<usize>) {
        for shard in &mut self.shards {
            shard.is_closed |= Some(shard.index) != except && shard.view.bound(shape, end) > 0;
        }
    }

    fn count_visit(&mut self) {
        let most = self.queue.settings.jobs_per_round;
        for shard in &mut self.shards {
            shard.is_closed |= shard.left.cpus == 0 || shard.jobs >= most;
        }
        self.visits += 1;
        if self.visits.is_multiple_of(most.div_ceil(TURNS_PER_SHARD)) {
            self.shards.rotate_left(1);
        }
    }
}

/// What sets apart jobs that wait for different things, besides CPUs and memory.
fn kind(shape: &Shape) -> (*const FixedBitSet, [bool; 4]) {
    let need = &shape.need;
    (Arc::as_ptr(&shape.nodes), [shape.is_gang(), need.gpus.0 > 0, need.exclusive, need.counted.is_empty()])
}

/// Whether the first could surely use every node that the second could.
fn goes_wherever(first: &Shape, second: &Shape) -> bool {
    Arc::ptr_eq(&first.nodes, &second.nodes)
        && first.width <= second.width
        && (!first.need.exclusive || second.need.exclusive)
        && second.need.resources.covers(first.need.resources)
        && first.need.gpus.0 <= second.need.gpus.0
        && first.need.counted.iter().all(|(name, count)| second.need.counted.get(name) >= Some(count))
        && first.avoid.iter().all(|node| second.avoid.contains(node))
}
