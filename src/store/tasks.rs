//! Reading tasks: runs say how they stand, and steps what their attempts did.

use std::collections::HashMap;
use std::ops::Range;

use rusqlite::Row;

use super::columns::state_filter;
use super::{Reader, Result};
use crate::messages::views::TaskView;
use crate::model::array::Array;
use crate::model::ids::{Fence, JobId, NodeId, Position};
use crate::model::outcome::Reason;
use crate::model::state::{Counts, State};
use crate::model::target::Selection;
use crate::model::task_map::{AttemptCounts, ExpiredGrant, Phase, Placement, TaskRange, TaskStatus};
use crate::model::time::Timestamp;

pub struct RunningTask {
    pub position: Position,
    pub fence: Fence,
    pub started_at: Timestamp,
}

impl Reader {
    /// On this node, or on any.
    pub(super) fn running_tasks(&self, job: JobId, array: &Array, node: Option<NodeId>) -> Result<Vec<RunningTask>> {
        let sql = "SELECT first, count, attempts, fence FROM task_runs WHERE job = ? AND state = 'running' AND node = coalesce(?, node)";
        let mut tasks = Vec::new();
        for (first, count, attempt, fence) in
            self.all(sql, (job, node), |row| <(u32, u32, u32, Fence)>::try_from(row))?
        {
            for position in first..first + count {
                let sql = "SELECT started_at FROM steps WHERE job = ? AND task_index = ? AND attempt = ? AND step = 0";
                let started_at = self.first(sql, (job, array.index_at(position), attempt), |row| row.get(0))?.flatten();
                tasks.extend(started_at.map(|started_at| RunningTask { position, fence, started_at }));
            }
        }
        Ok(tasks)
    }

    /// The first `limit` runs within `span` that are in one of `states`, cut to the span.
    pub fn ranges(&self, job: JobId, span: Range<Position>, states: &[State], limit: usize) -> Result<Vec<TaskRange>> {
        let sql = "SELECT first, count, state, attempts, failures, losses, lapsed, node, fence, ordered, dependent, enlargements
                   FROM task_runs
                   WHERE job = ?1 AND first >= (SELECT max(first) FROM task_runs WHERE job = ?1 AND first <= ?2)
                       AND first < ?3 AND first + count > ?2 AND ?2 < ?3 AND instr(?4, state)
                   ORDER BY first LIMIT ?5";
        self.all(sql, (job, span.start, span.end, state_filter(states), limit), |row| Ok(range(row)?.clipped(&span)))
    }

    /// Of the selected tasks, given those of the whole job.
    pub fn counts(&self, selection: &Selection, whole: Counts) -> Result<Counts> {
        let Some(spans) = &selection.positions else { return Ok(whole) };
        let mut counts = Counts::default();
        for span in spans {
            for range in self.ranges(selection.job, span.clone(), &[], u32::MAX as usize)? {
                counts.add(range.status.state(), range.count().into());
            }
        }
        Ok(counts)
    }

    /// One page of the tasks in `span`, which is moved past them. Empty at the end.
    pub fn tasks(
        &self,
        job: JobId,
        array: &Array,
        span: &mut Range<Position>,
        states: &[State],
        limit: usize,
    ) -> Result<Vec<TaskView>> {
        let mut page = Vec::new();
        for range in self.ranges(job, span.clone(), states, limit)? {
            let end = range.span.end.min(range.span.start + (limit - page.len()) as u32);
            page.extend(self.task_views(job, array, &range.clipped(&(0..end)))?);
            span.start = end;
            if page.len() == limit {
                break;
            }
        }
        Ok(page)
    }

    /// The first selected task that failed, or else the first that was cancelled.
    pub fn first_unsuccessful(&self, selection: &Selection) -> Result<Option<TaskView>> {
        let Some(spec) = self.spec(selection.job)? else { return Ok(None) };
        for state in [State::Failed, State::Cancelled] {
            for span in selection.spans() {
                if let Some(range) = self.ranges(selection.job, span.clone(), &[state], 1)?.pop() {
                    let first = range.clipped(&(0..range.span.start + 1));
                    return Ok(self.task_views(selection.job, &spec.array, &first)?.pop());
                }
            }
        }
        Ok(None)
    }

    pub fn task_views(&self, job: JobId, array: &Array, range: &TaskRange) -> Result<Vec<TaskView>> {
        let state = range.status.state();
        let sql = "SELECT task_index, node, attempt, exit_code, signal, reason, error, started_at, finished_at,
                       cpu_micros / 1e6, peak_mem
                   FROM steps LEFT JOIN allocations ON allocations.job = ?1 AND allocations.fence = steps.fence AND rank = 0
                   WHERE steps.job = ?1 AND task_index BETWEEN ?2 AND ?3 AND step = 0 ORDER BY task_index, attempt";
        let bounds = (job, array.index_at(range.span.start), array.index_at(range.span.end - 1));
        let attempts = self.all(sql, bounds, |row| {
            let (
                index,
                node,
                attempts,
                exit_code,
                signal,
                reason,
                error,
                started_at,
                finished_at,
                cpu_seconds,
                peak_mem,
            ) = row.try_into()?;
            let view = TaskView {
                job,
                index,
                state,
                node,
                attempts,
                exit_code,
                signal,
                reason,
                error,
                started_at,
                finished_at,
                cpu_seconds,
                peak_mem,
                nodes: Vec::new(),
                item: None,
                row: None,
            };
            Ok((index, view))
        })?;
        // Later attempts replace earlier ones.
        let mut latest: HashMap<u32, TaskView> = attempts.into_iter().collect();
        let views = range.span.clone().map(|position| {
            let index = array.index_at(position);
            let unstarted = |attempts| TaskView::unstarted(job, index, state, attempts);
            let mut view = match latest.remove(&index) {
                // What an earlier attempt did says nothing of a task that waits for the next.
                Some(view) if matches!(state, State::Waiting | State::Held) => unstarted(view.attempts),
                Some(view) => view,
                None => unstarted(0),
            };
            match range.status.phase {
                Phase::Cancelled => view.reason = Some(Reason::Cancelled),
                Phase::Abandoned => view.reason = Some(Reason::Dependency),
                _ => {}
            }
            view
        });
        Ok(views.collect())
    }
}

fn range(row: &Row) -> rusqlite::Result<TaskRange> {
    let (first, count, state, attempts, failures, losses, expired, node, fence, pending): (
        u32,
        u32,
        _,
        _,
        _,
        _,
        _,
        Option<_>,
        _,
        _,
    ) = row.try_into()?;
    let (grant, dependent): (_, bool) = (node.zip(fence), row.get(10)?);
    let expired = grant.zip(expired).map(|((node, fence), started)| ExpiredGrant { node, fence, started });
    let phase = match (grant.filter(|_| expired.is_none()), state) {
        (Some((node, fence)), _) => Phase::Placed(Placement { node, fence, started: state == State::Running, pending }),
        (None, State::Waiting) if dependent => Phase::Blocked,
        (None, State::Cancelled) if dependent => Phase::Abandoned,
        (None, State::Waiting | State::Running) => Phase::Waiting,
        (None, State::Held) => Phase::Held,
        (None, State::Succeeded) => Phase::Succeeded,
        (None, State::Failed) => Phase::Failed,
        (None, State::Cancelled) => Phase::Cancelled,
    };
    Ok(TaskRange {
        span: first..first + count,
        status: TaskStatus {
            phase,
            counts: AttemptCounts { attempts, failures, losses, enlargements: row.get(11)?, expired },
        },
    })
}
