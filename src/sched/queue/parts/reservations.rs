//! Which waiting tasks have nodes reserved. The shards that have those nodes keep them free, and preempt for them.
//!
//! A reservation is for one task, and has all the nodes that the task needs or none. So no two gangs can each hold what
//! the other waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::pending::Pending;
use crate::messages::negotiator::ClaimStatus;
use crate::messages::node::Link;
use crate::model::ids::{JobId, LinkId, NodeId, ReservationId, ShapeId};
use crate::model::resources::Resources;
use crate::model::sub_queue::RunQueueKey;
use crate::model::time::Timestamp;

#[derive(Default)]
pub struct Reservations {
    all: BTreeMap<ReservationId, Reservation>,
    by_job: BTreeMap<JobId, Vec<ReservationId>>,
    last_id: u64,
    /// Until something changes, it is of no use to ask for bids for these: the first have all the reservations that they
    /// may have, and for the others no node is to be had, by waiting or by preemption.
    satisfied: BTreeSet<ShapeId>,
    without_nodes: BTreeSet<(ShapeId, Option<Duration>)>,
    without_victims: BTreeSet<(ShapeId, Option<Duration>)>,
    pub backfill_budget: Budget,
    pub preemption_budget: Budget,
}

pub struct Reservation {
    pub job: Pending,
    pub nodes: BTreeMap<LinkId, ReservedNode>,
    /// What it holds of the job's quotas, for each node.
    pub charge: Resources,
    /// When to look for nodes that would have room sooner, and how long to wait before the look after that.
    pub review_at: Timestamp,
    pub patience: Duration,
    /// As its shards were last told.
    pub announced_ready_by: Option<Timestamp>,
}

pub struct ReservedNode {
    pub id: NodeId,
    pub link: Link,
    pub status: ClaimStatus,
}

/// Bounds searches to a small part of a shard's time. It is counted in the nodes and slots that they look at.
#[derive(Default)]
pub struct Budget {
    spent: f64,
    at: Timestamp,
}

impl Budget {
    const PER_SECOND: f64 = 300_000.0;
    const AT_ONCE: f64 = 30_000.0;

    pub fn is_left(&self, now: Timestamp) -> bool {
        self.spent_at(now) < Self::AT_ONCE
    }

    pub fn spend(&mut self, effort: usize, now: Timestamp) {
        (self.spent, self.at) = (self.spent_at(now) + effort as f64, now);
    }

    fn spent_at(&self, now: Timestamp) -> f64 {
        (self.spent - Self::PER_SECOND * now.since(self.at).as_secs_f64()).max(0.0)
    }
}

impl Reservation {
    pub fn is_gang(&self) -> bool {
        self.nodes.len() > 1
    }

    /// Whether it will be met once its victims have gone.
    pub fn is_preempting(&self) -> bool {
        let statuses = || self.nodes.values().map(|node| node.status);
        statuses().any(|status| status.is_preempting)
            && statuses().all(|status| status.is_preempting || status.has_room)
    }

    pub fn nodes_with_room(&self) -> usize {
        self.nodes.values().filter(|node| node.status.has_room).count()
    }

    /// When all of its nodes have room at the latest, if time limits say so.
    pub fn ready_by(&self, now: Timestamp) -> Option<Timestamp> {
        let mut busy = self.nodes.values().filter(|node| !node.status.has_room);
        busy.try_fold(now, |latest, node| Some(latest.max(node.status.room_by?)))
    }

    pub fn shards(&self) -> BTreeSet<usize> {
        self.nodes.values().map(|node| node.link.shard).collect()
    }
}

impl Reservations {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn get(&self, id: ReservationId) -> Option<&Reservation> {
        self.all.get(&id)
    }

    pub fn get_mut(&mut self, id: ReservationId) -> Option<&mut Reservation> {
        self.all.get_mut(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ReservationId, &Reservation)> {
        self.all.iter().map(|(id, reservation)| (*id, reservation))
    }

    pub fn matching(&self, matches: impl Fn(&Reservation) -> bool) -> Vec<ReservationId> {
        self.iter().filter(|(_, reservation)| matches(reservation)).map(|(id, _)| id).collect()
    }

    pub fn of_job(&self, job: JobId) -> impl Iterator<Item = (ReservationId, &Reservation)> {
        self.by_job.get(&job).into_iter().flatten().map(|id| (*id, &self.all[id]))
    }

    pub fn count_of(&self, job: JobId) -> u32 {
        self.by_job.get(&job).map_or(0, |own| own.len() as u32)
    }

    pub fn add(&mut self, reservation: Reservation) -> ReservationId {
        self.last_id += 1;
        let id = ReservationId(self.last_id);
        self.by_job.entry(reservation.job.job()).or_default().push(id);
        self.all.insert(id, reservation);
        id
    }

    pub fn remove(&mut self, id: ReservationId) -> Option<Reservation> {
        let reservation = self.all.remove(&id)?;
        let own = self.by_job.entry(reservation.job.job()).or_default();
        own.retain(|other| *other != id);
        if own.is_empty() {
            self.by_job.remove(&reservation.job.job());
        }
        self.satisfied.remove(&reservation.job.shape());
        self.forget_failed_searches();
        Some(reservation)
    }

    pub fn is_satisfied(&self, shape: ShapeId) -> bool {
        self.satisfied.contains(&shape)
    }

    pub fn note_satisfied(&mut self, shape: ShapeId) {
        self.satisfied.insert(shape);
    }

    pub fn found_no_node(&self, key: RunQueueKey) -> bool {
        self.without_nodes.contains(&(key.sub_queue.shape, key.time_limit))
    }

    pub fn note_no_node(&mut self, key: RunQueueKey) {
        self.without_nodes.insert((key.sub_queue.shape, key.time_limit));
    }

    pub fn found_no_victims(&self, key: RunQueueKey) -> bool {
        self.without_victims.contains(&(key.sub_queue.shape, key.time_limit))
    }

    pub fn note_no_victims(&mut self, key: RunQueueKey) {
        self.without_victims.insert((key.sub_queue.shape, key.time_limit));
    }

    /// To be called when a preemptible task has started.
    pub fn note_preemptible_start(&mut self) {
        self.without_victims.clear();
    }

    /// To be called when nodes may have become available for a reservation.
    pub fn forget_failed_searches(&mut self) {
        self.without_nodes.clear();
        self.without_victims.clear();
    }

    pub fn tick(&mut self) {
        self.satisfied.clear();
        self.forget_failed_searches();
    }
}
