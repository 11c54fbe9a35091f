//! Cancel, hold, release, retry and requeue. Each costs by the runs that it touches, not by the tasks in them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Queue;
use crate::messages::batch::Change;
use crate::messages::queue::Requester;
use crate::messages::wire::client::Controlled;
use crate::messages::wire::node::Command;
use crate::messages::wire::runner::StopCause;
use crate::model::gang::GangAllocation;
use crate::model::ids::{JobId, NodeId, Position};
use crate::model::spec::{Input, JobSpec};
use crate::model::state::State;
use crate::model::target::{Action, Selection};
use crate::model::task_map::{AttemptCounts, PendingAction, Phase, Placement, TaskRange, TaskStatus};

/// One call looks at this many runs, so that a job whose tasks stand in a million runs holds nobody up.
const RUNS_PER_CALL: usize = 2048;

impl Queue {
    /// Applies the action to selected tasks that are in one of `states`. Returns what it did, and what is left for
    /// another call; or None if the job is not in the queue, because it has finished.
    pub fn control(
        &mut self,
        action: Action,
        selection: &Selection,
        states: &[State],
        by: &Requester,
    ) -> Option<(Controlled, Option<Selection>)> {
        let id = selection.job;
        if action == Action::Release && by.is_admin && !self.jobs.contains_key(&id) {
            // So that its owner may retry it.
            self.changes.push(Change::AdminHold(id, false));
        }
        if self.jobs.get(&id)?.definition.spec.is_conditional() && !action.stops_work() {
            self.review_conditions(id);
        }
        let job = &self.jobs[&id];
        let refuse = |cause| Some((Controlled { refusal: Some(cause), ..Controlled::default() }, None));
        if job.admin_hold && !by.is_admin && !action.stops_work() {
            return refuse(format!("an admin has held job {id}, and only an admin can release it"));
        }
        if action == Action::Retry && job.definition.spec.has_spent_input() && job.has_finished() {
            return refuse(format!(
                "job {id} had its input from `dunlin run`, which cannot be sent again; run it anew"
            ));
        }
        if action == Action::Requeue && (!job.definition.spec.rerun || job.definition.spec.has_spent_input()) {
            return refuse(format!("job {id} is interactive, or was submitted never to run again"));
        }
        let selected = selection.spans().iter().flat_map(|span| job.tasks.within(span.clone()));
        let ranges: Vec<TaskRange> = match action.stops_work() {
            true => selected.rev().take(RUNS_PER_CALL).collect(),
            false => selected.take(RUNS_PER_CALL).collect(),
        };
        let rest = ranges.get(RUNS_PER_CALL - 1).map(|last| {
            selection.within(if action.stops_work() { 0..last.span.start } else { last.span.end..Position::MAX })
        });
        let (mut moves, names_one) =
            (Vec::<(TaskRange, TaskStatus)>::new(), matches!(&ranges[..], [range] if range.count() == 1));
        for range in ranges.into_iter().filter(|range| range.status.state().passes(states)) {
            match after(action, range.status, names_one) {
                Some(new) if new.phase == Phase::Waiting => moves
                    .extend(self.phases_if_queued(job, range).into_iter().map(|(part, phase)| (part, new.with(phase)))),
                new => moves.extend(new.map(|new| (range, new))),
            }
        }
        let eligible = moves.iter().filter(|(_, new)| new.phase != Phase::Abandoned);
        if action.queues_again()
            && let tasks @ 1.. = eligible.map(|(range, _)| u64::from(range.count())).sum()
            && let Err(cause) = self.check_room_in_queue(&job.draws, job.queued == 0, tasks)
        {
            return refuse(format!("job {id}: {cause}"));
        }
        let mut done = Controlled::default();
        let mut on_nodes: BTreeMap<NodeId, Vec<Range<Position>>> = BTreeMap::new();
        for (range, status) in moves {
            *match status.phase {
                Phase::Abandoned => &mut done.abandoned,
                _ if !matches!(action, Action::Cancel | Action::Requeue) && range.status.state() == State::Running => {
                    &mut done.running
                }
                _ => &mut done.tasks,
            } += u64::from(range.count());
            if status.phase == Phase::Abandoned && range.status.phase == Phase::Abandoned {
                continue;
            }
            self.job_mut(id).tasks.set(range.span.clone(), status);
            if range.status.state().is_final() != status.state().is_final() {
                self.tell_dependants(id, &range.span);
            }
            if let Some(placed) = status.placement().filter(|_| action == Action::Requeue) {
                self.stop_tasks(id, placed.node, range.span.collect(), StopCause::Preemption);
            } else if let Some(placed) = status.placement().filter(|placed| placed.pending.is_some()) {
                let followers = self.jobs[&id].gangs.get(&placed.fence).into_iter().flat_map(GangAllocation::followers);
                followers
                    .chain([placed.node])
                    .for_each(|node| on_nodes.entry(node).or_default().push(range.span.clone()));
            }
        }
        done.open_jobs = (selection.positions.is_none() && states.is_empty() && self.control_intake(id, action)).into();
        let job = self.job_mut(id);
        let admin_hold = match action {
            Action::Hold => job.admin_hold || by.name != job.definition.owner,
            Action::Release | Action::Retry | Action::Revive => job.admin_hold && job.tasks.counts().held > 0,
            Action::Cancel | Action::Requeue => job.admin_hold,
        };
        if std::mem::replace(&mut job.admin_hold, admin_hold) != admin_hold {
            // The hold now covers what the owner had held too.
            done.tasks = if admin_hold { job.tasks.counts().held } else { done.tasks };
            self.changes.push(Change::AdminHold(id, admin_hold));
        }
        if action == Action::Cancel && !on_nodes.is_empty() {
            let mut spans: Vec<_> = on_nodes.values().flatten().cloned().collect();
            spans.sort_by_key(|span| span.start);
            spans.dedup();
            done.ending.push(Selection { job: id, positions: Some(spans) });
        }
        for (node, mut spans) in on_nodes {
            spans.sort_by_key(|span| span.start);
            // Those that were not meant come back too, and are granted again.
            self.recall(id, node, u32::MAX);
            if action == Action::Cancel {
                self.command(node, Command::Stop { job: id, spans, cause: StopCause::Cancel });
            }
        }
        self.changed_jobs.insert(id);
        self.count_queued(id);
        // Or its owner could run it ahead of everyone for ever.
        if (action.queues_again() || action == Action::Requeue)
            && done.tasks > 0
            && !by.is_admin
            && self.jobs[&id].definition.spec.admin_priority > 0
        {
            let _ = self.revise(id, JobSpec { admin_priority: 0, ..self.jobs[&id].definition.spec.clone() }, false);
        }
        // No client is there to feed it.
        if action == Action::Retry && done.tasks > 0 && self.jobs[&id].definition.spec.input == Input::Open {
            let _ = self.revise(id, JobSpec { input: Input::Nothing, ..self.jobs[&id].definition.spec.clone() }, false);
        }
        self.settle(id);
        Some((done, rest))
    }

    /// To be called when a task has failed for good.
    pub(super) fn heed_max_failures(&mut self, id: JobId) {
        if self.jobs[&id].has_too_many_failures() {
            self.failing.entry(id).or_insert_with(|| Selection::whole(id));
        }
    }

    /// One slice.
    pub(super) fn stop_failing_job(&mut self) {
        let Some((id, selection)) = self.failing.pop_first() else { return };
        let Some(job) = self.jobs.get(&id).filter(|job| job.has_too_many_failures()) else { return };
        let owner = Requester { name: job.definition.owner.clone(), is_admin: false };
        self.close(id);
        let done = self.control(Action::Cancel, &selection, &[State::Waiting, State::Held], &owner);
        self.failing.extend(done.and_then(|(_, rest)| Some((id, rest?))));
    }
}

/// None if the action does not apply.
fn after(action: Action, status: TaskStatus, names_one: bool) -> Option<TaskStatus> {
    let ordered = |placed, order| Phase::Placed(Placement { pending: order, ..placed });
    let phase = match (action, status.phase) {
        (Action::Cancel, Phase::Blocked | Phase::Waiting | Phase::Held) => Phase::Cancelled,
        (Action::Cancel, Phase::Placed(placed)) => ordered(placed, Some(PendingAction::Cancel)),
        (Action::Hold, Phase::Blocked | Phase::Waiting) => Phase::Held,
        (Action::Hold, Phase::Placed(placed @ Placement { pending: None, .. })) => {
            ordered(placed, Some(PendingAction::Hold))
        }
        (Action::Release, Phase::Held) => Phase::Waiting,
        (Action::Release, Phase::Placed(placed @ Placement { pending: Some(PendingAction::Hold), .. })) => {
            ordered(placed, None)
        }
        // A task may ask for its own requeue before its start has been reported.
        (_, Phase::Placed(placed)) if placed.started || names_one => {
            let order = match (action, placed.pending) {
                (Action::Requeue, None) | (Action::Release, Some(PendingAction::RequeueHeld)) => PendingAction::Requeue,
                (Action::Requeue, Some(PendingAction::Hold)) | (Action::Hold, Some(PendingAction::Requeue)) => {
                    PendingAction::RequeueHeld
                }
                _ => return None,
            };
            ordered(placed, Some(order))
        }
        (Action::Retry, Phase::Failed | Phase::Cancelled) | (Action::Retry | Action::Revive, Phase::Abandoned) => {
            let counts = AttemptCounts { attempts: status.counts.attempts, ..AttemptCounts::default() };
            return Some(TaskStatus { phase: Phase::Waiting, counts });
        }
        _ => return None,
    };
    Some(status.with(phase))
}
