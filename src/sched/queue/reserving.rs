//! The life of a reservation, which keeps a task that needs much room from starving.
//!
//! A job gets one when a later job is about to get nodes that it could use, or in order to preempt. Other tasks then start
//! on those nodes only if they cannot delay it. It keeps the nodes whatever becomes of fair share meanwhile, so its wait is
//! bounded by the tasks that run there.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Queue;
use super::parts::pending::Pending;
use super::parts::reservations::{Reservation, ReservedNode};
use crate::messages::negotiator::{ClaimStatus, NewReservation, ToShard};
use crate::messages::node::Link;
use crate::messages::wire::node::Command;
use crate::messages::wire::runner::StopCause;
use crate::model::ids::{AttemptKey, JobId, LinkId, NodeId, ReservationId};
use crate::model::sub_queue::Tier;

/// After this, and twice as long each time, the Queue looks for nodes that promise a reservation room much sooner.
pub const FIRST_PATIENCE: Duration = Duration::from_secs(4);

impl Queue {
    /// Reserves these nodes for one of the job's tasks. Returns false if the job or its quotas have no use for that.
    pub(super) fn reserve(&mut self, id: JobId, links: &[Link], preempts: bool, patience: Duration) -> bool {
        let job = &self.jobs[id];
        let status = ClaimStatus { is_preempting: preempts, ..ClaimStatus::default() };
        let reserved = |&link: &Link| Some((link.id, ReservedNode { id: self.nodes.on_link(link.id)?, link, status }));
        let Some(nodes) = links.iter().map(reserved).collect::<Option<BTreeMap<_, _>>>() else { return false };
        if !job.is_ready || self.reservations.count_of(id) >= self.demand(job) || self.headroom(job) == 0 {
            return false;
        }
        let (request, charge) = (self.slot_request(job), self.shapes[job.pending.shape()].charge);
        self.accounting.quotas.hold(&job.quotas, charge, links.len() as i64);
        let review_at = self.now.plus(patience);
        let reservation =
            Reservation { job: job.pending, nodes, charge, review_at, patience, announced_ready_by: None };
        // A task of one node may preempt whenever that would give it room.
        let may_preempt = preempts || (!job.is_gang() && job.pending.sub_queue.tier != Tier::Preemptible);
        let shards = reservation.shards();
        let id = self.reservations.add(reservation);
        for shard in shards {
            let links = links.iter().filter(|link| link.shard == shard).map(|link| link.id).collect();
            self.outbox.tell_shard(
                shard,
                ToShard::Reserve(NewReservation { id, request: request.clone(), links, may_preempt }),
            );
        }
        true
    }

    /// Returns the job that it was for, unless it had ended already.
    pub(super) fn cancel_reservation(&mut self, id: ReservationId) -> Option<JobId> {
        let reservation = self.reservations.remove(id)?;
        let job = reservation.job.job();
        self.accounting.quotas.hold(&self.jobs[job].quotas, reservation.charge, -(reservation.nodes.len() as i64));
        for shard in reservation.shards() {
            self.outbox.tell_shard(shard, ToShard::CancelReservation(id));
        }
        self.dispatcher.wake();
        Some(job)
    }

    pub(super) fn cancel_reservations(&mut self, is_cancelled: impl Fn(&Self, &Reservation) -> bool) {
        for id in self.reservations.matching(|reservation| is_cancelled(self, reservation)) {
            self.cancel_reservation(id);
        }
    }

    /// Leaves the job this many. Those that only wait go before those that tasks are being ended for.
    pub(super) fn trim_reservations(&mut self, job: JobId, kept: u32) {
        while self.reservations.count_of(job) > kept {
            let own = self.reservations.of_job(job).map(|(id, one)| (one.is_preempting(), std::cmp::Reverse(id)));
            let Some((_, std::cmp::Reverse(least_useful))) = own.min() else { return };
            self.cancel_reservation(least_useful);
        }
    }

    /// `ahead` has become ready. Jobs that could never go before it give up the nodes that it could use.
    pub(super) fn cancel_reservations_behind(&mut self, ahead: Pending) {
        self.cancel_reservations(|queue, reservation| {
            let could_use = |node: &ReservedNode| queue.nodes[node.id].could_run(&queue.shapes[ahead.shape()].shape);
            ahead.always_precedes(&reservation.job) && reservation.nodes.values().any(could_use)
        });
    }

    pub(super) fn on_claim_status(&mut self, id: ReservationId, link: LinkId, status: ClaimStatus) {
        let Some(reservation) = self.reservations.get_mut(id) else { return };
        if let Some(node) = reservation.nodes.get_mut(&link) {
            node.status = status;
        }
        // Until its shards know when a gang starts, nothing can backfill on the nodes that wait for the others.
        if reservation.is_gang() && reservation.announced_ready_by.is_none() && reservation.ready_by(self.now).is_some()
        {
            self.announce_ready_by(id);
        }
        self.dispatcher.note_change_in_shard();
    }

    pub(super) fn age_reservations(&mut self) {
        self.reservations.tick();
        for id in self.reservations.matching(|_| true) {
            self.announce_ready_by(id);
        }
    }

    /// Ends the attempts that a shard has chosen as victims. Their tasks wait again, at no cost to their retries.
    pub(super) fn preempt(&mut self, link: LinkId, victims: &[AttemptKey]) {
        let Some(node) = self.nodes.on_link(link) else { return };
        let mut stops: BTreeMap<(NodeId, JobId), Vec<_>> = BTreeMap::new();
        for &key in victims {
            let Some(job) = self.jobs.get(key.job).filter(|job| job.spec().preemptible) else { continue };
            let Some((_, placed)) = job.attempt(key) else { continue };
            // All of a gang's nodes are told at once, so that they have the same grace time.
            for part in job.nodes_of(placed) {
                stops.entry((part, key.job)).or_default().push(key.position..key.position + 1);
            }
            // The recall goes first, or a prefetched task would take the victim's slot.
            self.recall_job_on(key.job, node);
        }
        for ((node, job), mut spans) in stops {
            spans.sort_by_key(|span| span.start);
            self.command(node, Command::Stop { job, spans, cause: StopCause::Preemption });
        }
    }

    fn announce_ready_by(&mut self, id: ReservationId) {
        let Some(reservation) = self.reservations.get_mut(id) else { return };
        let ready_by = reservation.ready_by(self.now).filter(|_| reservation.is_gang());
        reservation.announced_ready_by = ready_by.filter(|_| !reservation.is_preempting());
        for shard in reservation.shards() {
            self.outbox.tell_shard(shard, ToShard::SetReadyBy(id, reservation.announced_ready_by));
        }
    }
}
