//! Reservations, which keep a wide task from starving, and the gates through which other tasks backfill.
//!
//! A job gets one when a later job is about to be offered nodes that it could use. Other tasks then start on that node only
//! if they cannot delay it. It keeps the node whatever becomes of fair share meanwhile, so its wait is bounded by the tasks
//! that run there. The Queue chooses the node among all, so shards have no say in it.

use std::time::Duration;

use super::Queue;
use super::member::Member;
use super::order::Entry;
use super::timeline::Timeline;
use crate::messages::shard::{Door, Gate, Shape, ToShard};
use crate::model::ids::{JobId, NodeId};
use crate::model::need::{Amount, Need};
use crate::model::resources::Resources;
use crate::model::time::Timestamp;

pub const MOST_RESERVED_NODES: usize = 64;
/// One shape may reserve this part of the nodes that could run it.
const NODES_PER_RESERVATION: usize = 8;
/// After this, and twice as long each time, a reservation moves to a node that promises room this many times sooner.
pub const FIRST_PATIENCE: Duration = Duration::from_secs(4);
pub const WORTH_MOVING: u32 = 4;

pub struct Reservation {
    /// One for each slot. Unless tasks are being ended for them, a second is for a task that cannot delay the first.
    pub claims: Vec<Claim>,
    /// Tasks are being ended for it.
    pub evicts: bool,
    pub since: Timestamp,
    pub patience: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct Claim {
    pub job: JobId,
    /// As charged to the job's quotas.
    each: Resources,
}

/// Bounds planning to a small part of the Queue's time, in nodes and slots looked at.
#[derive(Default)]
pub struct Effort {
    spent: f64,
    at: Timestamp,
}

impl Effort {
    const PER_SECOND: f64 = 300_000.0;
    const AT_ONCE: f64 = 30_000.0;
    /// Less, so that a search which finds nothing leaves enough for the lanes ahead.
    const ON_CONTESTED_NODES: f64 = Self::AT_ONCE / 8.0;

    pub fn is_left(&mut self, now: Timestamp) -> bool {
        self.spent = (self.spent - Self::PER_SECOND * now.since(self.at).as_secs_f64()).max(0.0);
        self.at = now;
        self.spent < Self::AT_ONCE
    }

    pub fn spend(&mut self, units: usize) {
        self.spent += units as f64;
    }
}

impl Queue {
    /// `passed` has the lanes without room, in order, and whether each is being overtaken. A lane reserves a node that an
    /// earlier one could use only if it is likely to have room there first.
    pub(super) fn reserve_for(&mut self, passed: &[(Entry, bool)]) {
        for (at, &(head, overtaken)) in passed.iter().enumerate() {
            let is_satisfied = self.jobs[&head.job()].reserved > 0 && self.planned.contains(&head.shape);
            if !overtaken || is_satisfied || self.unplannable.contains(&head.shape) || !self.reserving.is_left(self.now)
            {
                continue;
            }
            let earlier: Vec<Entry> = passed[..at].iter().map(|(entry, _)| *entry).collect();
            let (openings, suitable, cost) = self.openings(&self.shapes[head.shape].shape, &earlier);
            self.reserving.spend(cost);
            if self.jobs[&head.job()].is_gang() {
                self.muster_unless_reserved(head.job(), openings);
            } else {
                self.reserve_for_lane(head, openings, suitable);
                if self.jobs[&head.job()].reserved == 0 {
                    self.share_reserved_node(head, &earlier);
                }
            }
            let has_one = self.jobs[&head.job()].reserved > 0;
            (if has_one { &mut self.planned } else { &mut self.unplannable }).insert(head.shape);
        }
    }

    fn reserve_for_lane(&mut self, head: Entry, openings: Vec<(Timestamp, NodeId)>, suitable: usize) {
        let claims = self.reservations.values().flat_map(|reservation| &reservation.claims);
        let held = claims.filter(|claim| self.jobs[&claim.job].entry.shape == head.shape).count();
        // The head gets one even if jobs that have since fallen behind it hold the rest.
        let allowed = suitable
            .div_ceil(NODES_PER_RESERVATION)
            .saturating_sub(held)
            .max((self.jobs[&head.job()].reserved == 0).into());
        let unreserved = |entry: Entry| {
            let job = &self.jobs[&entry.job()];
            std::iter::repeat_n(entry.job(), (job.demand() - job.reserved) as usize)
        };
        let wanting: Vec<JobId> = self.order.lane(head).flat_map(unreserved).take(allowed).collect();
        for (id, (_, node)) in wanting.into_iter().zip(openings) {
            if self.lone_reservations() < MOST_RESERVED_NODES && self.add_claim(id, node) {
                self.review(node);
            }
        }
    }

    /// For a job that has found no node of its own. It must be likely to have room before the `earlier` lanes, other than
    /// the one that has the node.
    fn share_reserved_node(&mut self, head: Entry, earlier: &[Entry]) {
        let (shape, mut openings, mut cost) = (&self.shapes[head.shape].shape, Vec::new(), 0);
        for (&node, reservation) in &self.reservations {
            let member = &self.members[&node];
            let ([first], false) = (&reservation.claims[..], reservation.evicts) else { continue };
            let holder = self.jobs[&first.job].entry;
            if holder.shape == head.shape || !self.suits(member, shape) || cost as f64 > Effort::ON_CONTESTED_NODES {
                continue;
            }
            let timeline = self.timeline(node);
            cost += (3 + earlier.len()) * (2 + timeline.stays.len());
            let Some(at) = self.second_opening(node, &timeline, shape) else { continue };
            let competes = |rival: &&Entry| self.suits(member, &self.shapes[rival.shape].shape);
            // A lane that is ahead of the holder and has no reservation gets the node next. Sharing could put that off for ever.
            let ahead_of_holder = earlier.iter().take_while(|rival| rival.shape != holder.shape);
            let is_awaited = ahead_of_holder.filter(competes).any(|rival| self.jobs[&rival.job()].reserved == 0);
            let opening = |rival: &Entry| timeline.likely_opening(&self.shapes[rival.shape].shape.need);
            let mut rivals = earlier.iter().filter(|rival| rival.shape != holder.shape).filter(competes);
            if !is_awaited && rivals.all(|rival| opening(rival).is_none_or(|theirs| at < theirs)) {
                openings.push((at, node));
            }
        }
        self.reserving.spend(cost);
        if let Some(&(_, node)) = openings.iter().min()
            && self.add_claim(head.job(), node)
        {
            self.review(node);
        }
    }

    /// When such a task is likely to have room on a reserved node, if it would not then delay the first claim: it ends in
    /// time, or both fit.
    fn second_opening(&self, node: NodeId, timeline: &Timeline, shape: &Shape) -> Option<Timestamp> {
        let at = timeline.likely_opening(&shape.need)?;
        let until = self.first_gate(node, timeline).until;
        if shape.time_limit.zip(until).is_some_and(|(limit, until)| at.plus(limit) <= until) {
            return Some(at);
        }
        let first = &self.jobs[&self.reservations[&node].claims[0].job].need;
        let (_, used) = timeline.opening(first, |stay| Some(stay.likely_ends))?;
        let with_first = timeline.capacity.claim(first, &used, 1).plus(&used);
        (timeline.capacity.room_for(&shape.need, &with_first) > 0).then_some(at)
    }

    /// What the node's first claim asks of other tasks.
    fn first_gate(&self, node: NodeId, timeline: &Timeline) -> Gate {
        let job = &self.jobs[&self.reservations[&node].claims[0].job];
        let (own, all_ready_by) = (gate(timeline, &job.need), job.muster.as_ref().and_then(|muster| muster.ready_by));
        Gate { until: own.until.and(own.until.max(all_ready_by)), ..own }
    }

    /// Whether such a task could start now without delaying the node's first claim.
    fn passes_first_gate(&self, node: NodeId, shape: &Shape) -> bool {
        let mut site = self.members[&node].site.clone();
        site.door.gate = Some(self.first_gate(node, &self.timeline(node)));
        site.room_for(shape, self.now) > 0
    }

    fn suits(&self, member: &Member, shape: &Shape) -> bool {
        member.could_run(shape) && member.site.admits(shape, self.now)
    }

    /// Such a job delays nobody else by refilling the slots that it has there.
    pub(super) fn is_reserved_only_for(&self, id: JobId, node: NodeId) -> bool {
        let claims = self.reservations.get(&node).map(|reservation| &reservation.claims[..]);
        matches!(claims, Some([only]) if only.job == id)
    }

    /// Those that are not for a task with several nodes, which have no limit.
    pub(super) fn lone_reservations(&self) -> usize {
        self.reservations.keys().filter(|node| self.gang_at(**node).is_none()).count()
    }

    /// The unreserved nodes that are likely to have room first; how many nodes suit the shape; and the effort.
    pub(super) fn openings(&self, shape: &Shape, earlier: &[Entry]) -> (Vec<(Timestamp, NodeId)>, usize, usize) {
        let mut suitable: Vec<_> = self.members.iter().filter(|(_, member)| self.suits(member, shape)).collect();
        let count = suitable.len();
        // On a large cluster only the emptiest are looked at closely.
        suitable.retain(|(node, _)| !self.reservations.contains_key(node));
        suitable.sort_by_key(|(_, member)| {
            std::cmp::Reverse(member.site.capacity.resources.minus(member.site.used.resources).cpus)
        });
        let (mut openings, mut cost) = (Vec::new(), 0);
        for (&node, member) in suitable {
            if cost as f64 > Effort::AT_ONCE && openings.len() >= shape.width as usize {
                break;
            }
            let rivals = || earlier.iter().filter(|rival| self.suits(member, &self.shapes[rival.shape].shape));
            // A task with several nodes needs them all unreserved at once, which might never be if later jobs took them in turn.
            let is_awaited =
                rivals().map(|rival| &self.jobs[&rival.job()]).any(|job| job.is_gang() && job.reserved == 0);
            let is_too_costly = cost as f64 > Effort::ON_CONTESTED_NODES * f64::from(shape.width);
            if is_awaited || (is_too_costly && rivals().next().is_some()) {
                continue;
            }
            let timeline = self.timeline(node);
            let mut opening = |shape: &Shape| {
                cost += 2 + timeline.stays.len();
                timeline.likely_opening(&shape.need).filter(|at| member.site.admits(shape, *at))
            };
            let Some(at) = opening(shape) else { continue };
            if rivals().all(|rival| opening(&self.shapes[rival.shape].shape).is_none_or(|theirs| at < theirs)) {
                openings.push((at, node));
            }
        }
        openings.sort_unstable();
        (openings, count, cost + self.members.len() / 4)
    }

    /// Returns false if the job's quotas have no room for it. The node must be reviewed next.
    pub(super) fn add_claim(&mut self, id: JobId, node: NodeId) -> bool {
        let each = self.jobs[&id].need.on(&self.members[&node].site.capacity);
        if self.jobs[&id].reserved >= self.jobs[&id].demand() || self.headroom(id, each) == 0 {
            return false;
        }
        self.claim(id, node);
        true
    }

    pub(super) fn claim(&mut self, id: JobId, node: NodeId) {
        let each = self.jobs[&id].need.on(&self.members[&node].site.capacity);
        self.job_mut(id).reserved += 1;
        self.quotas.hold(&self.jobs[&id].draws, each, 1);
        let new = Reservation { claims: Vec::new(), evicts: false, since: self.now, patience: FIRST_PATIENCE };
        self.reservations.entry(node).or_insert(new).claims.push(Claim { job: id, each });
    }

    fn remove_claim(&mut self, node: NodeId, at: usize) {
        let Some(reservation) = self.reservations.get_mut(&node) else { return };
        let Claim { job: id, each } = reservation.claims.remove(at);
        self.job_mut(id).reserved -= 1;
        self.quotas.hold(&self.jobs[&id].draws, each, -1);
        self.planned.remove(&self.jobs[&id].entry.shape);
        self.unplannable.clear();
        self.disturb(node);
        // All or none, so that no two such jobs can each hold what the other waits for.
        let others = self.job_mut(id).muster.take().into_iter().flat_map(|muster| muster.nodes);
        others.filter(|other| *other != node).for_each(|other| self.remove_claim(other, 0));
    }

    /// Leaves the job this many, and of those the ones that tasks are being ended for.
    pub(super) fn drop_claims(&mut self, id: JobId, kept: u32) {
        while self.jobs[&id].reserved > kept {
            let own = self.reservations.iter().filter_map(|(node, reservation)| {
                Some((reservation.evicts, *node, reservation.claims.iter().rposition(|claim| claim.job == id)?))
            });
            let (_, node, at) = own.min().expect("its claims are counted");
            self.remove_claim(node, at);
        }
    }

    /// `ahead` has become ready. Jobs that could never go before it give up the nodes that it could use.
    pub(super) fn drop_claims_behind(&mut self, ahead: Entry) {
        for node in self.reservations.keys().copied().collect::<Vec<_>>() {
            while self.members[&node].could_run(&self.shapes[ahead.shape].shape)
                && let Some(at) = self.reservations[&node]
                    .claims
                    .iter()
                    .position(|claim| ahead.always_precedes(&self.jobs[&claim.job].entry))
            {
                self.remove_claim(node, at);
            }
        }
    }

    pub(super) fn drop_reservation(&mut self, node: NodeId) {
        while self.reservations.get(&node).is_some_and(|reservation| !reservation.claims.is_empty()) {
            self.remove_claim(node, 0);
        }
        if self.reservations.remove(&node).is_some() {
            self.disturbed.remove(&node);
            self.set_gate(node, None);
        }
    }

    /// Something has changed on the node.
    pub(super) fn disturb(&mut self, node: NodeId) {
        if self.reservations.contains_key(&node) {
            self.disturbed.insert(node);
            self.worth_offering = true;
        }
    }

    pub(super) fn review_if_disturbed(&mut self, node: NodeId) {
        if self.disturbed.contains(&node) {
            self.review(node);
        }
    }

    /// Starts what fits, drops what no longer can, and keeps room for the rest.
    pub(super) fn review(&mut self, node: NodeId) {
        let mut at = 0;
        while let Some(&Claim { job: id, each }) =
            self.reservations.get(&node).and_then(|reservation| reservation.claims.get(at))
        {
            let (job, member) = (&self.jobs[&id], &self.members[&node]);
            let (shape, site) = (&self.shapes[job.entry.shape].shape, &member.site);
            let is_second = at > 0 && !self.reservations[&node].evicts;
            if !self.may_start_on(id, node)
                || !site.admits(shape, self.now)
                || self.quotas.is_overdrawn(&job.draws, each)
                || site.capacity.room_for(&shape.need, &member.record.held_by_stuck()) == 0
                || (is_second && self.second_opening(node, &self.timeline(node), shape).is_none())
            {
                self.remove_claim(node, at);
            } else if job.is_gang() {
                if self.is_mustered(id) {
                    return self.start_gang(id);
                }
                at += 1;
            } else if site.room_despite_gate(shape, self.now) > 0 && (!is_second || self.passes_first_gate(node, shape))
            {
                let claim = site.capacity.claim(&shape.need, &site.used, 1);
                let gpus = shape.need.of_devices(&claim.devices());
                self.remove_claim(node, at);
                self.tell_shard(node, |link| ToShard::Charge(link, claim));
                self.slots_on_trial(node, 1);
                self.add_slots(id, node, 1, gpus);
                at = 0;
            } else {
                at += 1;
            }
        }
        if at == 0 {
            return self.drop_reservation(node);
        }
        let muster = self.gang_at(node).and_then(|id| self.jobs[&id].muster.as_ref());
        if muster.is_none_or(|muster| muster.evicts) {
            self.evict_for_claims(node);
        }
        let reservation = &self.reservations[&node];
        let gate = if reservation.evicts {
            Gate { until: None, kept: self.members[&node].site.capacity.clone() }
        } else {
            let timeline = self.timeline(node);
            let later = reservation.claims[1..].iter().map(|claim| gate(&timeline, &self.jobs[&claim.job].need));
            // An unknown time sorts first, and so wins.
            later.fold(self.first_gate(node, &timeline), |all, one| Gate {
                until: all.until.min(one.until),
                kept: all.kept.plus(&one.kept),
            })
        };
        self.disturbed.remove(&node);
        let is_new = self.members[&node].site.door.gate.is_none();
        self.set_gate(node, Some(gate));
        if is_new {
            self.reconsider(node);
        }
    }

    fn set_gate(&mut self, node: NodeId, gate: Option<Gate>) {
        let door = Door { gate, ..self.members[&node].site.door.clone() };
        self.set_door(node, door);
    }

    /// A reservation may be waiting for a task that never ends.
    pub(super) fn age_reservations(&mut self) {
        self.planned.clear();
        self.unplannable.clear();
        for node in self.reservations.keys().copied().collect::<Vec<_>>() {
            self.disturb(node);
            if let Some(id) = self.gang_at(node) {
                self.age_muster(id, node);
                continue;
            }
            let Some(Reservation { claims, evicts: false, since, patience }) = self.reservations.get(&node) else {
                continue;
            };
            let (&[Claim { job: id, .. }], patience) = (&claims[..], *patience) else { continue };
            if self.now.since(*since) < patience || !self.reserving.is_left(self.now) {
                continue;
            }
            let shape = &self.shapes[self.jobs[&id].entry.shape].shape;
            let wait = self.timeline(node).likely_opening(&shape.need).map_or(Duration::MAX, |at| at.since(self.now));
            let (openings, _, cost) = self.openings(shape, &[]);
            self.reserving.spend(cost);
            // Where it has a certain start, it gives that up only for a certain one.
            let is_certain = |node| self.timeline(node).certain_opening(&shape.need).is_some();
            let better = openings.first().filter(|(at, other)| {
                at.since(self.now) < wait / WORTH_MOVING && (is_certain(*other) || !is_certain(node))
            });
            let mut stays_at = node;
            if let Some(&(_, other)) = better {
                self.drop_reservation(node);
                self.add_claim(id, other);
                self.disturb(other);
                stays_at = other;
            }
            let now = self.now;
            self.reservations.entry(stays_at).and_modify(|one| (one.since, one.patience) = (now, 2 * patience));
        }
    }
}

/// What other tasks must leave free, if they may still run when this one could start.
fn gate(timeline: &Timeline, need: &Need) -> Gate {
    let capacity = timeline.capacity;
    let (until, wanted) = match timeline.certain_opening(need) {
        Some((at, used)) => (Some(at), capacity.claim(need, &used, 1).plus(&used)),
        // Nobody knows which task will end first, only that one must.
        None => {
            let least = |of: fn(Resources) -> u64| {
                timeline.stays.iter().map(|stay| of(stay.amount.resources)).min().unwrap_or(0)
            };
            let freed = Resources { cpus: least(|each| each.cpus), mem: least(|each| each.mem) };
            let gpus = if need.gpus.0 > 0 { capacity.gpus.clone() } else { Vec::new() };
            let claim = Amount { gpus, ..need.times(need.on(capacity), 1) };
            (None, claim.plus(&timeline.used).minus(&freed.into()))
        }
    };
    Gate { until, kept: wanted.minus(&timeline.used) }
}
