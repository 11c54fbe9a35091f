//! Jobs at a limit on captured output. Their output waits on the nodes until a prune or a higher limit makes room.

use std::collections::BTreeSet;

use super::Queue;
use crate::messages::wire::node::Command;
use crate::model::ids::{JobId, NodeId};
use crate::model::policy::{Measure, QuotaSubject, Scope};

impl Queue {
    /// For output that has been pruned.
    pub fn free_output(&mut self, subject: QuotaSubject, bytes: u64) {
        self.accounting.quotas.add_output(subject, -(bytes as i64), &self.policy);
        self.review_output_holds();
        self.dispatcher.wake();
    }

    pub fn jobs_with_held_output(&self) -> BTreeSet<JobId> {
        self.accounting.jobs_with_held_output()
    }

    /// The limit that the job's output waits for, and how far it is used, in words.
    pub fn output_hold_of(&self, id: JobId) -> Option<(Scope, String)> {
        let (quotas, job) = (&self.accounting.quotas, self.jobs.get(id)?);
        let shortage = quotas.output_shortage(&job.quotas).filter(|_| self.accounting.is_output_held(id))?;
        Some((quotas.scope(shortage).clone(), quotas.describe(shortage)))
    }

    /// Every limit on output that has been reached, in the same form.
    pub fn output_limits_reached(&self) -> Vec<(Scope, String)> {
        let quotas = &self.accounting.quotas;
        quotas
            .reached(Measure::Output)
            .map(|shortage| (quotas.scope(shortage).clone(), quotas.describe(shortage)))
            .collect()
    }

    /// To be called when the node has sent output of the job. Returns whether the job is over its limit.
    pub(super) fn hold_output_at_limit(&mut self, id: JobId, node: NodeId) -> bool {
        let ids = &self.jobs[id].quotas;
        let is_over = self.accounting.quotas.would_exceed(ids, Measure::Output, 0).is_some();
        if is_over && self.accounting.hold_output(id, node) {
            let limit = Some(self.accounting.quotas.lowest(ids, Measure::Output));
            self.command(node, Command::HoldOutput { job: id, limit });
            self.recall_job_on(id, node);
        }
        is_over
    }

    /// After a prune, a change of limits or a job's end, each node hears of its job's limit again, or that there is room.
    pub(super) fn review_output_holds(&mut self) {
        for (id, node) in self.accounting.take_output_holds() {
            let stays_held = self.jobs.contains(id) && self.hold_output_at_limit(id, node);
            if !stays_held {
                self.command(node, Command::HoldOutput { job: id, limit: None });
            }
        }
    }
}
