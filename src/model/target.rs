//! How users name jobs and tasks: `7`, `last`, `3-9`, `7.42`, `7.1-100`, `7_42`, `pipeline`, `pipeline/align.3`.

use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::array::Array;
use super::dependency::{validate_flow_name, validate_step_name};
use super::ids::{JobId, Position};
use super::state::State;
use super::{Invalid, invalid, whole_number};

/// Above every job's id, and every index.
const TASK_NUMBERS: u64 = 10_000_000_000;

/// One number for a task of an array: its job's id, and then its index in ten digits.
pub fn task_number(job: JobId, index: u32) -> u64 {
    job.0.saturating_mul(TASK_NUMBERS).saturating_add(index.into())
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub jobs: Jobs,
    /// None means every task.
    pub tasks: Option<Array>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Jobs {
    /// The caller's newest.
    Last,
    /// Ends are included.
    Ids(JobId, JobId),
    /// The caller's newest of that name, or one step of it.
    Flow { name: String, step: Option<String> },
}

impl Target {
    pub fn require_whole(targets: &[Self], command: &str) -> Result<(), Invalid> {
        if targets.iter().any(|target| target.tasks.is_some()) {
            invalid!("{command} takes whole jobs, not tasks");
        }
        Ok(())
    }

    pub fn is_range(&self) -> bool {
        matches!(self.jobs, Jobs::Ids(first, last) if first != last)
            || matches!(self.jobs, Jobs::Flow { step: None, .. })
    }
}

impl From<JobId> for Target {
    fn from(job: JobId) -> Self {
        Self { jobs: Jobs::Ids(job, job), tasks: None }
    }
}

impl FromStr for Target {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (jobs, tasks) = text.trim().split_once('.').map_or((text.trim(), None), |(jobs, rest)| (jobs, Some(rest)));
        if let (Some(number @ TASK_NUMBERS..), None) = (whole_number::<u64>(jobs), tasks) {
            return Ok(Self {
                tasks: Some((number % TASK_NUMBERS).to_string().parse()?),
                ..JobId(number / TASK_NUMBERS).into()
            });
        }
        if let Some((job, tasks)) = text.trim().split_once('_').filter(|(job, _)| whole_number::<u64>(job).is_some()) {
            return format!("{job}.{}", tasks.trim_matches(['[', ']']).split('%').next().unwrap_or_default()).parse();
        }
        let (first, last) = jobs.split_once('-').unwrap_or((jobs, jobs));
        let (flow, step) = jobs.split_once('/').map_or((jobs, None), |(flow, step)| (flow, Some(step)));
        let jobs = match [first, last].map(whole_number::<i64>) {
            _ if jobs == "last" => Jobs::Last,
            [Some(first), Some(last)] if first <= last => Jobs::Ids(JobId(first as u64), JobId(last as u64)),
            _ if validate_flow_name(flow).and(step.map_or(Ok(()), validate_step_name)).is_ok() => {
                Jobs::Flow { name: flow.into(), step: step.map(Into::into) }
            }
            _ => invalid!("name jobs as 7, 3-9, last, FLOW or FLOW/STEP, and tasks as 7.42 or 7.1-100"),
        };
        Ok(Self { jobs, tasks: tasks.map(str::parse).transpose()? })
    }
}

/// The tasks that a command applies to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector {
    /// Empty means all unfinished jobs of `user`, or else of the caller.
    pub targets: Vec<Target>,
    /// Only jobs of this name.
    pub name: Option<String>,
    /// Only this user's jobs.
    pub user: Option<String>,
    /// Only tasks in one of these states; empty means any.
    pub states: Vec<State>,
}

impl From<Target> for Selector {
    fn from(target: Target) -> Self {
        Self { targets: vec![target], ..Self::default() }
    }
}

/// A target, resolved against one job that exists.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub job: JobId,
    /// Ascending and disjoint. None means every task.
    pub positions: Option<Vec<Range<Position>>>,
}

impl Selection {
    pub fn whole(job: JobId) -> Self {
        Self { job, positions: None }
    }

    pub fn contains(&self, position: Position) -> bool {
        spans_contain(self.spans(), position)
    }

    pub fn within(&self, bounds: Range<Position>) -> Self {
        let clipped = self.spans().iter().map(|span| span.start.max(bounds.start)..span.end.min(bounds.end));
        Self { job: self.job, positions: Some(clipped.filter(|span| !span.is_empty()).collect()) }
    }

    pub fn spans(&self) -> &[Range<Position>] {
        self.positions.as_deref().unwrap_or(std::slice::from_ref(&(0..Position::MAX)))
    }
}

/// The spans must be in order.
pub fn spans_contain(spans: &[Range<Position>], position: Position) -> bool {
    spans.get(spans.partition_point(|span| span.end <= position)).is_some_and(|span| span.start <= position)
}

/// What a user can do to tasks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Action {
    Cancel,
    Hold,
    Release,
    Retry,
    /// Ends running tasks, which then wait again at no cost in retries.
    Requeue,
    /// Retries only what was cancelled because of a dependency. A retry does this to all that depends on its job.
    Revive,
}

impl Action {
    pub fn queues_again(self) -> bool {
        matches!(self, Self::Retry | Self::Revive)
    }

    /// Such an action goes from the last task to the first, so that the room that it frees does not start a task that it
    /// is about to stop.
    pub fn stops_work(self) -> bool {
        matches!(self, Self::Cancel | Self::Hold)
    }
}
