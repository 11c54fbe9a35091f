//! The end of an attempt: what is recorded and charged, and whether its task runs again.

use super::Queue;
use super::membership::is_usable;
use super::parts::health::Failure;
use crate::messages::batch::{Change, StepKey};
use crate::model::ids::{AttemptKey, JobId, NodeId, StepId};
use crate::model::outcome::{Outcome, Reason};
use crate::model::spec::{Sink, Stream};
use crate::model::target::Selection;
use crate::model::task_map::{AttemptCounts, PendingAction, Phase, Placement, TaskRange, TaskStatus};
use crate::model::usage::Load;

/// A task that has gone down with its node this often is probably the cause.
const MOST_LOSSES: u32 = 3;
/// Each eviction doubles what a task reserves, so only a node that has less memory than it offers leads this far.
const MOST_EVICTIONS: u32 = 10;

impl Queue {
    /// `held` is given for a gang, whose slots have been given back already.
    pub(super) fn end_attempt(
        &mut self,
        key: AttemptKey,
        mut status: TaskStatus,
        mut outcome: Outcome,
        held: Option<Load>,
    ) {
        let Some(placed) = status.placement() else { return };
        if placed.is_requeued() {
            // A task that has asked for its own requeue may well exit before it is told to.
            outcome.reason = Some(Reason::Requeued);
        }
        if !placed.started {
            status.counts.attempts += 1;
        }
        if let Some(started_at) = outcome.started_at {
            let load = held.or_else(|| Some(self.allocations.cost_of(placed.node, key.job, key.fence)?.load()));
            let job = &mut self.jobs[key.job];
            job.started_at.get_or_insert(started_at);
            let (length, ended) = (outcome.finished_at.since(started_at), outcome.finished_at.min(self.now));
            self.accounting.shares.charge(
                job.pending.sub_queue.share,
                load.unwrap_or_default(),
                length,
                ended,
                self.now,
            );
        }
        let next = match outcome.reason {
            None => {
                self.health.note_success(&self.jobs[key.job], placed.node);
                Phase::Succeeded
            }
            Some(_) => self.after_failure(key, placed, &outcome, &mut status.counts),
        };
        let has_no_memory_limit = self.jobs[key.job].spec().resources.mem == 0;
        let evicted_with = outcome.usage.filter(|_| has_no_memory_limit && outcome.reason == Some(Reason::Evicted));
        let step = self.step_key(key, status.counts.attempts, StepId::MAIN);
        self.outbox.store(Change::StepEnded { step, fence: key.fence, outcome });
        self.unplace(key.job, TaskRange { span: key.position..key.position + 1, status }, next);
        if let Some(usage) = evicted_with {
            self.reserve_after_eviction(key.job, usage.peak_mem.max(0) as u64);
        }
        if next == Phase::Failed && self.jobs[key.job].has_too_many_failures() {
            self.jobs.mark_failing(Selection::whole(key.job));
        }
    }

    /// The one way off a node. A task that would wait again is held or cancelled if a user has asked for that meanwhile.
    pub(super) fn unplace(&mut self, id: JobId, range: TaskRange, next: Phase) {
        let Some(placed) = range.status.placement() else { return };
        let status = match (next, placed.pending) {
            (Phase::Waiting, Some(PendingAction::Hold | PendingAction::RequeueHeld)) => range.status.with(Phase::Held),
            (Phase::Waiting, Some(PendingAction::Cancel)) => range.status.with(Phase::Cancelled),
            // Nothing follows success, and without their counts such tasks merge into one range.
            (Phase::Succeeded, _) => TaskStatus::fresh(next),
            _ => range.status.with(next),
        };
        if placed.started {
            self.jobs[id].starts.remove(&range.span.start);
        }
        let freed = self.allocations.remove_tasks(placed.node, id, placed.fence, range.count());
        self.charge(freed);
        self.jobs.set_tasks(id, range.span, status);
    }

    /// For a running attempt that ends, so that the store can tell whether it has all of its output. `printed` is None if that is unknown.
    pub(super) fn record_printed(&mut self, key: AttemptKey, status: TaskStatus, printed: Option<[u64; 2]>) {
        let spec = self.jobs[key.job].spec();
        for (stream, sink) in [(Stream::Stdout, &spec.stdout), (Stream::Stderr, &spec.stderr)] {
            let length = printed.map(|printed| printed[stream as usize]);
            if *sink == Sink::Capture && length != Some(0) {
                let step = self.step_key(key, status.counts.attempts, StepId::MAIN);
                self.outbox.store(Change::OutputEnded { step, stream, length });
            }
        }
    }

    pub(super) fn step_key(&self, key: AttemptKey, attempt: u32, step: StepId) -> StepKey {
        StepKey { job: key.job, index: self.jobs[key.job].spec().array.index_at(key.position), attempt, step }
    }

    /// Counts the failure, and returns the task's next phase.
    fn after_failure(
        &mut self,
        key: AttemptKey,
        placed: Placement,
        outcome: &Outcome,
        counts: &mut AttemptCounts,
    ) -> Phase {
        let job = &self.jobs[key.job];
        let spec = job.spec();
        // The command has succeeded, and the server has whatever results there were.
        let is_undelivered = outcome.reason == Some(Reason::Staging) && outcome.started_at.is_some();
        let has_retries = counts.failures < spec.retries && !is_undelivered;
        let gets_more_memory = outcome.reason == Some(Reason::OutOfMemory)
            && spec.retry_mem.is_some()
            && self.could_have_memory(job, spec.memory_of(key.position, counts.enlargements + 1));
        let is_blameless = match outcome.reason {
            Some(Reason::Preempted | Reason::Requeued) => true,
            Some(Reason::Launch) if outcome.interrupted => true,
            // Nobody can tell which of a gang's nodes is to blame.
            _ if job.is_gang() || gets_more_memory => false,
            _ => self.blames_node(key.job, placed.node, outcome, has_retries),
        };
        let spec = self.jobs[key.job].spec();
        let never_read_input = outcome.started_at.is_none() && outcome.reason != Some(Reason::NodeLost);
        let runs_again = match outcome.reason {
            _ if placed.pending == Some(PendingAction::Cancel) => return Phase::Cancelled,
            _ if spec.has_spent_input() && !never_read_input => false,
            _ if gets_more_memory => {
                counts.enlargements += 1;
                true
            }
            Some(Reason::Evicted) if spec.resources.mem == 0 => {
                counts.enlargements += 1;
                spec.rerun && counts.enlargements < MOST_EVICTIONS
            }
            // Within its `--mem`, a task is evicted only if its node has less memory than it offers.
            Some(Reason::NodeLost | Reason::Evicted) => {
                counts.losses += u32::from(!outcome.interrupted);
                spec.rerun && counts.losses < MOST_LOSSES
            }
            _ if is_blameless => true,
            _ => {
                counts.failures = counts.failures.saturating_add(1);
                has_retries
            }
        };
        if runs_again { Phase::Waiting } else { Phase::Failed }
    }

    /// Tells black-hole detection of a failure. Returns whether that puts it down to the node.
    fn blames_node(&mut self, id: JobId, node: NodeId, outcome: &Outcome, has_retries: bool) -> bool {
        let job = &self.jobs[id];
        let here: u32 = self.allocations.grants_of(node, id).map(|(_, tasks)| tasks).sum();
        let running_elsewhere = job.tasks().counts().running.saturating_sub(here.into());
        let excluded: Vec<NodeId> = self.health.exclusions(id).map(|(node, _)| node).chain([node]).collect();
        let mut others = self.nodes.iter().filter(|other| !excluded.contains(&other.record.id));
        let has_other_node = || others.any(|other| is_usable(other, job, &self.shapes));
        let failure = Failure { job: id, node, outcome, has_retries, running_elsewhere };
        let is_to_blame = self.health.note_failure(&failure, has_other_node);
        drop(others);
        if self.health.is_failing_on(id, node) {
            self.recall_job_on(id, node);
        }
        is_to_blame
    }
}
