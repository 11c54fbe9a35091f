//! What other schedulers' listings are made from: jobs with what they ask for, and their tasks.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::compat::job::System;
use crate::messages::views::{JobView, PartitionView, TaskView};
use crate::model::spec::JobSpec;
use crate::model::state::State;
use crate::model::target::Target;
use crate::model::time::Timestamp;

/// An empty list rules nothing out. A job that does not exist, or is not the caller's to see, is left out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CompatListingQuery {
    pub targets: Vec<Target>,
    pub users: Vec<String>,
    pub names: Vec<String>,
    /// Without it, only unfinished jobs and tasks.
    pub ended_since: Option<Timestamp>,
    pub depth: Depth,
    pub newest_first: bool,
    /// Of each spec only its `summary`, which is much quicker.
    pub is_summary: bool,
    /// Tasks in other states may be left out, and so may jobs that have no others.
    pub states: Vec<State>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Depth {
    /// Without any of their tasks.
    Jobs,
    #[default]
    Ranges,
    /// Each task of the caller's sweeps comes by itself, with its row.
    Rows,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CompatListingPage {
    /// Outlines or summaries, and of other users' jobs their public parts.
    pub specs: Vec<Arc<JobSpec>>,
    pub entries: Vec<ListedJob>,
}

/// A job with many tasks has several, one after another.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListedJob {
    pub job: JobView,
    /// Its place among the page's.
    pub spec: usize,
    /// Those that run, or have run to an end.
    pub tasks: Vec<TaskView>,
    /// The indices of the others, in `--array` syntax.
    pub unstarted: Vec<(State, String)>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PartitionInfo {
    pub partitions: Vec<(PartitionView, MaxNodeSize)>,
    pub whole: MaxNodeSize,
    /// The names that some node has, and for resources the licences too.
    pub labels: Vec<String>,
    pub resources: Vec<String>,
    pub accounts: Vec<String>,
    /// Those that the caller may charge, the default first.
    pub own_accounts: Vec<String>,
}

impl PartitionInfo {
    /// Whether a job that names no partition has none, and no real one is called as that is shown.
    pub fn lacks_default(&self, system: System) -> bool {
        self.partitions.iter().all(|(view, _)| !view.default && view.name != system.sole_queue())
    }
}

/// Of some nodes: the most that any one has.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MaxNodeSize {
    pub cpus: u64,
    pub mem: u64,
    pub gpus: u32,
    /// And the least.
    pub least_mem: u64,
    /// Only if they were asked for.
    pub members: Vec<String>,
}
