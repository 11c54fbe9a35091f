//! Cancel, hold, release, retry, requeue and close. Each costs by the task ranges that it touches, not by the tasks in them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Queue;
use super::parts::job::Job;
use crate::messages::batch::Change;
use crate::messages::queue::Requester;
use crate::messages::wire::client::Controlled;
use crate::messages::wire::node::Command;
use crate::messages::wire::runner::StopCause;
use crate::model::ids::{JobId, NodeId, Position};
use crate::model::spec::{Input, Intake, JobSpec};
use crate::model::state::State;
use crate::model::target::{Action, Selection};
use crate::model::task_map::{AttemptCounts, PendingAction, Phase, Placement, TaskRange, TaskStatus};

/// One call looks at this many ranges, so that a job whose tasks lie in a million ranges holds nobody up.
const RANGES_PER_CALL: usize = 2048;

/// Tasks as they are, and the status that an action gives them.
type Move = (TaskRange, TaskStatus);

impl Queue {
    /// Applies the action to the selected tasks that are in one of `states`. Returns what it did, and what is left for
    /// another call. None if the job is not in the Queue, because it has finished.
    pub fn control(
        &mut self,
        action: Action,
        selection: &Selection,
        states: &[State],
        by: &Requester,
    ) -> Option<(Controlled, Option<Selection>)> {
        let id = selection.job;
        if action == Action::Release && by.is_admin && !self.jobs.contains(id) {
            // Its owner can then retry it.
            self.outbox.store(Change::AdminHold(id, false));
        }
        let job = self.jobs.get(id)?;
        if job.spec().is_conditional() && !action.stops_work() {
            self.dependencies.review(job, &self.jobs);
        }
        let (moves, rest) = self.plan_moves(job, action, selection, states);
        if let Some(cause) = self.refusal(job, action, &moves, by) {
            return Some((Controlled { refusal: Some(cause), ..Controlled::default() }, None));
        }
        let mut done = self.make_moves(id, action, moves);
        if selection.positions.is_none() && states.is_empty() {
            done.open_jobs = self.control_intake(id, action).into();
        }
        self.update_admin_hold(id, action, by, &mut done);
        if done.tasks > 0 {
            self.revise_for_next_attempt(id, action, by);
        }
        self.settle();
        Some((done, rest))
    }

    /// Returns whether the job was open.
    pub fn close(&mut self, id: JobId) -> bool {
        let was_open = self.jobs.get(id).is_some_and(|job| job.spec().is_open());
        if was_open {
            self.set_intake(id, Intake::Closed);
            self.settle();
        }
        was_open
    }

    /// Cancels a bounded number of the tasks of a job that has reached its `--max-failures`.
    pub(super) fn stop_failing_job(&mut self) {
        let Some(selection) = self.jobs.next_failing() else { return };
        let Some(job) = self.jobs.get(selection.job).filter(|job| job.has_too_many_failures()) else { return };
        let owner = Requester { name: job.definition.owner.clone(), is_admin: false };
        self.close(selection.job);
        if let Some((_, Some(rest))) = self.control(Action::Cancel, &selection, &[State::Waiting, State::Held], &owner)
        {
            self.jobs.mark_failing(rest);
        }
    }

    fn plan_moves(
        &self,
        job: &Job,
        action: Action,
        selection: &Selection,
        states: &[State],
    ) -> (Vec<Move>, Option<Selection>) {
        let selected = selection.spans().iter().flat_map(|span| job.tasks().within(span.clone()));
        // Tasks start from the front. Stopping them from the back keeps a freed slot from going to one that is next to be stopped.
        let ranges: Vec<TaskRange> = if action.stops_work() {
            selected.rev().take(RANGES_PER_CALL).collect()
        } else {
            selected.take(RANGES_PER_CALL).collect()
        };
        let rest = ranges.get(RANGES_PER_CALL - 1).map(|last| {
            selection.within(if action.stops_work() { 0..last.span.start } else { last.span.end..Position::MAX })
        });
        let names_one = matches!(&ranges[..], [range] if range.count() == 1);
        let mut moves = Vec::new();
        for range in ranges.into_iter().filter(|range| range.status.state().passes(states)) {
            match status_after(action, range.status, names_one) {
                Some(new) if new.phase == Phase::Waiting && job.spec().is_conditional() => {
                    for part in self.dependencies.if_queued(job, range.clone(), &self.jobs) {
                        moves.push((TaskRange { span: part.span, status: range.status }, new.with(part.status.phase)));
                    }
                }
                Some(new) => moves.push((range, new)),
                None => {}
            }
        }
        (moves, rest)
    }

    fn refusal(&self, job: &Job, action: Action, moves: &[Move], by: &Requester) -> Option<String> {
        let (id, spec) = (job.id(), job.spec());
        if job.admin_hold && !by.is_admin && !action.stops_work() {
            return Some(format!("an admin has held job {id}, and only an admin can release it"));
        }
        if action == Action::Retry && spec.has_spent_input() && job.has_finished() {
            return Some(format!("job {id} had its input from `dunlin run`, which cannot be sent again; run it anew"));
        }
        if action == Action::Requeue && (!spec.rerun || spec.has_spent_input()) {
            return Some(format!("job {id} is interactive, or was submitted never to run again"));
        }
        let queued = moves.iter().filter(|(_, new)| action.queues_again() && new.phase != Phase::Abandoned);
        match queued.map(|(range, _)| u64::from(range.count())).sum() {
            0 => None,
            tasks => self
                .check_room_in_queue(&job.quotas, job.queued == 0, tasks)
                .err()
                .map(|cause| format!("job {id}: {cause}")),
        }
    }

    fn make_moves(&mut self, id: JobId, action: Action, moves: Vec<Move>) -> Controlled {
        let mut done = Controlled::default();
        let mut on_nodes: BTreeMap<NodeId, Vec<Range<Position>>> = BTreeMap::new();
        for (range, new) in moves {
            let goes_on = range.status.state() == State::Running && !matches!(action, Action::Cancel | Action::Requeue);
            if new.phase == Phase::Abandoned {
                done.abandoned += u64::from(range.count());
            } else if goes_on {
                done.running += u64::from(range.count());
            } else {
                done.tasks += u64::from(range.count());
            }
            if new.phase == Phase::Abandoned && range.status.phase == Phase::Abandoned {
                continue;
            }
            self.jobs.set_tasks(id, range.span.clone(), new);
            if let Some(placed) = new.placement().filter(|placed| placed.pending.is_some()) {
                for node in self.jobs[id].nodes_of(placed) {
                    on_nodes.entry(node).or_default().push(range.span.clone());
                }
            }
        }
        if action == Action::Cancel && !on_nodes.is_empty() {
            let mut spans: Vec<_> = on_nodes.values().flatten().cloned().collect();
            spans.sort_by_key(|span| span.start);
            spans.dedup();
            done.ending.push(Selection { job: id, positions: Some(spans) });
        }
        for (node, mut spans) in on_nodes {
            spans.sort_by_key(|span| span.start);
            // Prefetched tasks that were not meant come back too, and are granted again.
            self.recall_job_on(id, node);
            match action {
                Action::Cancel => self.command(node, Command::Stop { job: id, spans, cause: StopCause::Cancel }),
                Action::Requeue => self.command(node, Command::Stop { job: id, spans, cause: StopCause::Preemption }),
                _ => {}
            }
        }
        done
    }

    /// For an action on the whole of a job. Returns whether that has changed how the job takes tasks.
    fn control_intake(&mut self, id: JobId, action: Action) -> bool {
        let job = &self.jobs[id];
        let intake = match (action, job.spec().intake) {
            (Action::Cancel, Intake::Open | Intake::Held) => Intake::Cancelled,
            (Action::Hold, Intake::Open) => Intake::Held,
            (Action::Release, Intake::Held) => Intake::Open,
            (Action::Retry, Intake::Cancelled) if !job.has_finished() => Intake::Closed,
            _ => return false,
        };
        self.set_intake(id, intake);
        true
    }

    fn set_intake(&mut self, id: JobId, intake: Intake) {
        self.amend(id, JobSpec { intake, ..self.jobs[id].spec().clone() });
        self.jobs.note_new_intake(id);
    }

    fn update_admin_hold(&mut self, id: JobId, action: Action, by: &Requester, done: &mut Controlled) {
        let job = &mut self.jobs[id];
        let held = job.tasks().counts().held;
        let admin_hold = match action {
            Action::Hold => job.admin_hold || by.name != job.definition.owner,
            Action::Release | Action::Retry | Action::Revive => job.admin_hold && held > 0,
            Action::Cancel | Action::Requeue => job.admin_hold,
        };
        if admin_hold != job.admin_hold {
            job.admin_hold = admin_hold;
            self.outbox.store(Change::AdminHold(id, admin_hold));
            if admin_hold {
                // The admin's hold also covers the tasks that the owner had held.
                done.tasks = held;
            }
        }
    }

    fn revise_for_next_attempt(&mut self, id: JobId, action: Action, by: &Requester) {
        let spec = self.jobs[id].spec();
        // A retry drops the admin's priority, or the owner could keep the job ahead of everyone by retrying it.
        if (action.queues_again() || action == Action::Requeue) && !by.is_admin && spec.admin_priority > 0 {
            self.amend(id, JobSpec { admin_priority: 0, ..spec.clone() });
        }
        let spec = self.jobs[id].spec();
        // The client that was to feed the job's stdin has gone.
        if action == Action::Retry && spec.input == Input::Open {
            self.amend(id, JobSpec { input: Input::Nothing, ..spec.clone() });
        }
    }
}

/// None if the action does not apply to such a task. `names_one` says that the user has selected just this task.
fn status_after(action: Action, status: TaskStatus, names_one: bool) -> Option<TaskStatus> {
    let with_pending = |placed, pending| Phase::Placed(Placement { pending, ..placed });
    let phase = match (action, status.phase) {
        (Action::Cancel, Phase::Blocked | Phase::Waiting | Phase::Held) => Phase::Cancelled,
        (Action::Cancel, Phase::Placed(placed)) => with_pending(placed, Some(PendingAction::Cancel)),
        (Action::Hold, Phase::Blocked | Phase::Waiting) => Phase::Held,
        (Action::Hold, Phase::Placed(placed)) if placed.pending.is_none() => {
            with_pending(placed, Some(PendingAction::Hold))
        }
        (Action::Release, Phase::Held) => Phase::Waiting,
        (Action::Release, Phase::Placed(placed)) if placed.pending == Some(PendingAction::Hold) => {
            with_pending(placed, None)
        }
        // A task may ask for its own requeue before its start has been reported.
        (_, Phase::Placed(placed)) if placed.started || names_one => {
            let pending = match (action, placed.pending) {
                (Action::Requeue, None) | (Action::Release, Some(PendingAction::RequeueHeld)) => PendingAction::Requeue,
                (Action::Requeue, Some(PendingAction::Hold)) | (Action::Hold, Some(PendingAction::Requeue)) => {
                    PendingAction::RequeueHeld
                }
                _ => return None,
            };
            with_pending(placed, Some(pending))
        }
        (Action::Retry, Phase::Failed | Phase::Cancelled) | (Action::Retry | Action::Revive, Phase::Abandoned) => {
            let counts = AttemptCounts { attempts: status.counts.attempts, ..AttemptCounts::default() };
            return Some(TaskStatus { phase: Phase::Waiting, counts });
        }
        _ => return None,
    };
    Some(status.with(phase))
}
