//! Prefetch from an array's first grant on, where its owner has just run the same command and it was short.
//!
//! Waiting for the array's own first result costs a round trip and a commit, which is most of a small array's time.

use std::sync::Arc;
use std::time::Duration;

use super::Queue;
use super::job::{Job, PREFETCH_HORIZON};
use crate::model::spec::JobDefinition;

/// A user's array that has had a result since the last tick.
pub struct Precedent {
    job: Arc<JobDefinition>,
    mean_runtime: Duration,
}

impl Precedent {
    fn runtime_for(&self, job: &Job) -> Option<Duration> {
        let (earlier, spec) = (&self.job.spec, &job.definition.spec);
        let is_alike = earlier.args == spec.args && earlier.program == spec.program;
        // A job that is to stop at its first failures must show that it works.
        (is_alike && self.mean_runtime <= PREFETCH_HORIZON && spec.max_failures.is_none()).then_some(self.mean_runtime)
    }
}

impl Queue {
    /// For the arrays that have changed since the last batch.
    pub(super) fn follow_precedents(&mut self) {
        let arrays = self.changed_jobs.iter().filter_map(|id| self.jobs.get(id));
        let mut unstarted = Vec::new();
        for job in arrays.filter(|job| !job.definition.spec.is_lone_task() && !job.has_own_grants()) {
            if let Some(mean_runtime) = job.mean_runtime() {
                self.precedents.insert(job.entry.payer, Precedent { job: job.definition.clone(), mean_runtime });
            } else if job.started_at.is_none() && job.tasks.unplaced() > 0 && job.nodes().next().is_some() {
                unstarted.push(job.definition.id);
            }
        }
        for id in unstarted {
            let job = &self.jobs[&id];
            // Tasks that are prefetched now would only be recalled for the slots that are still to come.
            let can_grow = self.has_open_offer() || self.room_for(&self.shapes[job.entry.shape].shape) > 0;
            let precedent = self.precedents.get(&job.entry.payer).filter(|_| !can_grow);
            if let Some(runtime) = precedent.and_then(|precedent| precedent.runtime_for(job)) {
                let nodes = Vec::from_iter(job.nodes());
                self.job_mut(id).presumed_runtime = Some(runtime);
                nodes.into_iter().for_each(|node| self.resupply(id, node));
            }
        }
    }

    /// An array that has had no result by now may well be long after all.
    pub(super) fn age_precedents(&mut self) {
        self.precedents.clear();
        for id in self.prefetching.clone() {
            let job = self.job_mut(id);
            if job.presumed_runtime.take().is_some() && job.mean_runtime().is_none() {
                job.prefetched.nodes.clone().into_iter().for_each(|node| self.recall(id, node, u32::MAX));
            }
        }
    }
}
