//! Keeps each job's shape, and its place in the order, up to date.

use std::cmp::Reverse;

use super::Queue;
use super::order::{Entry, Tier};
use crate::model::ids::{JobId, NodeId};
use crate::model::need::Need;
use crate::model::spec::JobDefinition;
use crate::model::usage::Association;

impl Queue {
    pub(super) fn entry_for(&mut self, job: &JobDefinition, need: Need, avoid: Vec<NodeId>) -> Entry {
        let payer = Association { account: job.spec.account.clone(), user: Some(job.owner.clone()) };
        let entry = Entry {
            shape: self.shapes.acquire(job, need, avoid, &self.members),
            tier: Tier::of(job),
            payer: self.shares.id(payer, &self.policy),
            turn: (Reverse(job.spec.urgency()), job.id),
        };
        self.update_levels();
        entry
    }

    pub(super) fn update_levels(&mut self) {
        let moved: Vec<_> = self.shares.take_moved(self.now).collect();
        moved.into_iter().for_each(|(id, level)| self.order.set_level(id, self.shares.group_of(id), level));
    }

    /// After a change in what it needs, where it may run, or its priority.
    pub(super) fn reshape(&mut self, id: JobId) {
        self.line_up(id);
        let job = &self.jobs[&id];
        let (definition, avoid) = (job.definition.clone(), job.track.avoided.keys().copied().collect());
        let entry = self.entry_for(&definition, job.need.clone(), avoid);
        self.unlist(id);
        self.release_shape(id);
        self.job_mut(id).entry = entry;
        self.note_whether_preemptible(id);
        self.rerank(id);
    }

    pub(super) fn note_whether_preemptible(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if job.entry.tier == Tier::Preemptible && job.definition.spec.preemptible && job.nodes().next().is_some() {
            self.preemptible.insert(id);
        } else {
            self.preemptible.remove(&id);
        }
    }

    pub(super) fn release_shape(&mut self, id: JobId) {
        let shape = self.jobs[&id].entry.shape;
        if self.shapes.release(shape) {
            self.forget_refusals(Some(shape));
        }
    }

    pub(super) fn unlist(&mut self, id: JobId) {
        self.drop_claims(id, 0);
        let job = self.job_mut(id);
        if std::mem::take(&mut job.ready) {
            let entry = job.entry;
            self.order.set(entry, false, self.shapes[entry.shape].is_feasible());
            // Jobs that it held back may go now.
            self.worth_offering = true;
        }
    }

    /// Brings the job's place among the ready up to date.
    pub(super) fn rerank(&mut self, id: JobId) {
        let job = self.job_mut(id);
        job.count_alike();
        let (demand, entry, width) = (job.demand(), job.entry, job.width());
        if demand == 0 {
            return self.unlist(id);
        }
        let was_ready = std::mem::replace(&mut job.ready, true);
        self.worth_offering = true;
        self.drop_claims(id, demand.saturating_mul(width));
        if !was_ready {
            self.order.set(entry, true, self.shapes[entry.shape].is_feasible());
            self.arrivals += 1;
            self.drop_claims_behind(entry);
            self.recall_behind(entry, demand);
        }
    }
}
