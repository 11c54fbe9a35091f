//! What follows when a job has changed: its dependants hear of it, and its shape, its quotas and its place in the pending
//! queue are brought up to date. Every event ends with `settle`.

use std::cmp::Reverse;
use std::ops::Range;

use super::Queue;
use super::parts::job::Job;
use super::parts::pending::Pending;
use super::parts::quotas::{Promised, Shortage};
use crate::messages::negotiator::ToShard;
use crate::model::ids::{JobId, NodeId, Position, ShapeId};
use crate::model::need::Need;
use crate::model::policy::Measure;
use crate::model::shape::{Shape, SlotRequest};
use crate::model::spec::JobDefinition;
use crate::model::sub_queue::{SubQueue, Tier};
use crate::model::usage::Association;

/// At most this many dependants are told, or jobs given a new shape, before other events get their turn.
const JOBS_AT_ONCE: usize = 512;

/// What a job's quotas say to its starting one more task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QuotaCheck {
    Allowed,
    Waits(Shortage),
    /// Even one task is over a limit.
    Never,
}

impl Queue {
    pub(super) fn settle(&mut self) {
        self.apply_health_changes();
        for (id, span) in self.jobs.take_ended() {
            self.dependencies.tell_dependants(id, &span, &self.jobs);
        }
        for id in self.jobs.take_unsettled() {
            self.count_queued(id);
            self.rerank(id);
            if self.needs_other_memory(&self.jobs[id]) {
                self.jobs.mark_for_new_shape(id);
            }
        }
    }

    /// Tells a bounded number of dependants what has become of their parents.
    pub(super) fn follow_dependencies(&mut self) {
        for _ in 0..JOBS_AT_ONCE {
            let Some((id, span)) = self.dependencies.next_news(&self.jobs) else { break };
            if !span.is_empty() {
                self.unblock(id, span);
            }
        }
        self.settle();
    }

    /// Lets the blocked tasks among these go, or gives them up, as far as their dependencies have decided.
    pub(super) fn unblock(&mut self, id: JobId, span: Range<Position>) {
        for range in self.dependencies.decide(&self.jobs[id], span, &self.jobs) {
            self.jobs.set_tasks(id, range.span, range.status);
        }
    }

    /// Does a bounded part of working out which nodes jobs may use.
    pub(super) fn update_shapes(&mut self) {
        if self.shapes.is_behind() {
            let rechecked = self.shapes.catch_up(&self.nodes);
            for shape in rechecked.flipped {
                self.pending.set_feasible(shape, self.shapes[shape].is_feasible());
            }
            if rechecked.has_changed_nodes {
                self.forget_refusals();
                self.cancel_reservations(|queue, reservation| {
                    let shape = &queue.shapes[reservation.job.shape()].shape;
                    reservation.nodes.values().any(|node| !shape.allows(node.id))
                });
            }
            self.dispatcher.wake();
        }
        for _ in 0..JOBS_AT_ONCE {
            let Some(id) = self.jobs.next_needing_new_shape() else { return };
            self.reshape(id);
        }
    }

    /// Acquires the job's shape, which must be released when the job leaves or gets another.
    pub(super) fn place_in_order(&mut self, job: &JobDefinition, need: Need, avoid: Vec<NodeId>) -> Pending {
        let association = Association { account: job.spec.account.clone(), user: Some(job.owner.clone()) };
        let sub_queue = SubQueue {
            shape: self.shapes.acquire(job, need, avoid, &self.nodes),
            tier: Tier::of(job),
            share: self.accounting.shares.id(association, &self.policy),
        };
        self.update_fair_share();
        Pending { sub_queue, rank: (Reverse(job.spec.urgency()), job.id) }
    }

    /// Sorts the users and accounts whose usage has changed into their new places.
    pub(super) fn update_fair_share(&mut self) {
        let shares = &mut self.accounting.shares;
        for (id, key) in shares.take_moved(self.now).collect::<Vec<_>>() {
            self.pending.set_key(id, shares.group_of(id), key);
        }
    }

    /// To be called after a change in what a job needs, where it may run, or its priority.
    pub(super) fn reshape(&mut self, id: JobId) {
        self.leave_pending(id);
        self.size_for_next_task(id);
        let job = &self.jobs[id];
        let (definition, need, old_shape) = (job.definition.clone(), job.need.clone(), job.pending.shape());
        let avoid = self.health.exclusions(id).map(|(node, _)| node).collect();
        self.jobs[id].pending = self.place_in_order(&definition, need, avoid);
        self.release_shape(old_shape);
        self.rerank(id);
    }

    pub(super) fn release_shape(&mut self, shape: ShapeId) {
        if self.shapes.release(shape) {
            self.forget_refusals();
        }
    }

    /// Puts the job into the pending queue if it could use a slot, and takes it out if not.
    pub(super) fn rerank(&mut self, id: JobId) {
        let job = &self.jobs[id];
        let (demand, pending) = (self.demand(job), job.pending);
        if demand == 0 {
            return self.leave_pending(id);
        }
        self.dispatcher.wake();
        if job.is_ready {
            return self.trim_reservations(id, demand);
        }
        self.pending.insert(pending, job.spec().time_limit(), self.shapes[pending.shape()].is_feasible());
        self.jobs[id].is_ready = true;
        self.cancel_reservations_behind(pending);
        self.recall_behind(pending, demand);
    }

    pub(super) fn leave_pending(&mut self, id: JobId) {
        let job = &mut self.jobs[id];
        if std::mem::take(&mut job.is_ready) {
            job.was_handed_back = false;
            self.pending.remove(job.pending, self.shapes[job.pending.shape()].is_feasible());
            self.trim_reservations(id, 0);
            // The jobs that it has held back may go now.
            self.dispatcher.wake();
        }
    }

    /// How many more of the job's tasks could start, if there were room and its quotas allowed.
    pub(super) fn demand(&self, job: &Job) -> u32 {
        self.allowance(job).clamp(0, job.startable().into()) as u32
    }

    /// How many more slots `--max-running` allows. It is negative after that has been lowered.
    pub(super) fn allowance(&self, job: &Job) -> i64 {
        let Some(most) = job.spec().max_running else { return i64::MAX };
        let prefetched = self.allocations.prefetched_only_for(job.id());
        i64::from(most) - i64::from(job.tasks().placed_count()) + i64::from(prefetched)
    }

    /// How many more slots the job's quotas allow, if each is as large as its tasks can be.
    pub(super) fn headroom(&self, job: &Job) -> u32 {
        let charge = self.shapes[job.pending.shape()].charge;
        self.accounting.quotas.headroom(&job.quotas, charge, &Promised::default()).unwrap_or(0)
    }

    pub(super) fn check_quota(&self, job: &Job, promised: &Promised) -> QuotaCheck {
        let (quotas, charge) = (&self.accounting.quotas, self.shapes[job.pending.shape()].charge);
        match quotas.headroom(&job.quotas, charge, promised) {
            Ok(_) => QuotaCheck::Allowed,
            // What it has reserved is charged to its quotas already.
            Err(_) if self.reservations.count_of(job.id()) > 0 => QuotaCheck::Allowed,
            Err(_) if quotas.never_allows(&job.quotas, charge).is_some() => QuotaCheck::Never,
            Err(shortage) => QuotaCheck::Waits(shortage),
        }
    }

    pub(super) fn shape_of(&self, job: &Job) -> &Shape {
        &self.shapes[job.pending.shape()].shape
    }

    pub(super) fn slot_request(&self, job: &Job) -> SlotRequest {
        SlotRequest { key: job.run_queue_key(), shape: self.shapes[job.pending.shape()].shape.clone() }
    }

    /// Counts what the job has queued and printed in its quotas. A sign of -1 takes that out again.
    pub(super) fn count_in_quotas(&mut self, id: JobId, sign: i64) {
        let job = &self.jobs[id];
        self.accounting.quotas.add_queued(&job.quotas, job.queued, sign);
        self.accounting.quotas.add(&job.quotas, Measure::Output, sign * job.output_bytes as i64);
    }

    fn count_queued(&mut self, id: JobId) {
        let job = &mut self.jobs[id];
        let queued = job.tasks().counts().unfinished().max(job.spec().is_open().into());
        if queued != job.queued {
            self.accounting.quotas.add_queued(&job.quotas, job.queued, -1);
            self.accounting.quotas.add_queued(&job.quotas, queued, 1);
            job.queued = queued;
        }
    }

    fn forget_refusals(&mut self) {
        for shard in self.dispatcher.forget_refusals() {
            self.outbox.tell_shard(shard, ToShard::ForgetRefusals);
        }
    }
}
