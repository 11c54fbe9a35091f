//! What a job waits for in other jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::array::Array;
use super::ids::JobId;
use super::spec::JobSpec;
use super::state::{State, named_enum};
use super::task_map::TaskMap;
use super::{Invalid, invalid, limits};

named_enum!(
    /// Named as its option is.
    After { Success = "after", End = "after-any", Failure = "after-failure", Each = "after-each", EachEnd = "after-each-end" }
);

/// A job's parents are older than it, so the order of ids is an order in which a graph can run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Dependency {
    pub job: JobId,
    pub kind: After,
}

/// Of several, the greatest counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DependencyState {
    Met,
    Pending,
    /// Unless a parent is retried.
    Impossible,
}

/// All about a job that a dependency on the whole of it looks at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fate {
    has_ended: bool,
    has_failures: bool,
}

impl From<State> for Fate {
    fn from(state: State) -> Self {
        Self { has_ended: state.is_final(), has_failures: state.is_final() && state != State::Succeeded }
    }
}

impl After {
    pub fn pairs_tasks(self) -> bool {
        matches!(self, Self::Each | Self::EachEnd)
    }

    /// `fate` is the parent's, or where tasks are paired that of one of its tasks.
    pub fn verdict(self, fate: impl Into<Fate>) -> DependencyState {
        let Fate { has_ended, has_failures } = fate.into();
        match self {
            Self::Each if has_failures => DependencyState::Impossible,
            // Even after a failure, or a clean-up further down would start while the parent still writes.
            _ if !has_ended => DependencyState::Pending,
            Self::Success if has_failures => DependencyState::Impossible,
            Self::Failure if !has_failures => DependencyState::Impossible,
            _ => DependencyState::Met,
        }
    }
}

impl Dependency {
    /// Completes "it runs once ...".
    pub fn describe(self) -> String {
        let job = self.job;
        match self.kind {
            After::Success => format!("job {job} has succeeded"),
            After::End => format!("job {job} has ended"),
            After::Failure => format!("job {job} has ended without succeeding"),
            After::Each => format!("the same task of job {job} has succeeded"),
            After::EachEnd => format!("the same task of job {job} has ended"),
        }
    }
}

/// How the tasks of a finished job stand.
#[derive(Debug, Clone)]
pub struct Ending {
    pub array: Array,
    pub tasks: TaskMap,
    pub fate: Fate,
}

impl Ending {
    pub fn new(spec: &JobSpec, tasks: TaskMap) -> Self {
        Self { array: spec.array.clone(), fate: spec.state(tasks.counts()).into(), tasks }
    }
}

/// Of those parents that have finished. None is for one that has been pruned.
pub type Endings = BTreeMap<JobId, Option<Arc<Ending>>>;

/// With `--after-each`, a task without a counterpart would wait for ever.
pub fn check_counterparts(own: &Array, parent: &Array, parent_name: &str) -> Result<(), Invalid> {
    if own != parent && parent.select(own)?.iter().map(|span| span.end - span.start).sum::<u32>() != own.count() {
        let indices = Some(parent.to_string()).filter(|text| text.len() < 100).unwrap_or("its indices".into());
        invalid!("after-each pairs tasks by index, and {parent_name} lacks some; the array must lie within {indices}");
    }
    Ok(())
}

/// It must not be taken for an id, a task or `last`.
pub fn validate_flow_name(name: &str) -> Result<(), Invalid> {
    if name == "last" || !name.starts_with(char::is_alphabetic) || validate_step_name(name).is_err() {
        invalid!("a flow's name begins with a letter, has only letters, digits, - and _, and is not `last`");
    }
    Ok(())
}

pub fn validate_step_name(name: &str) -> Result<(), Invalid> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
    if !is_plain || !(1..=limits::NAME_BYTES).contains(&name.len()) {
        invalid!("a step's name has only letters, digits, - and _, and 1 to {} bytes", limits::NAME_BYTES);
    }
    Ok(())
}
