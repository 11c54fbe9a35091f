//! What a helper is told to do. A helper is a process of dunlin's own that runs as a job's owner.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::compat::job::user_log::Logged;
use crate::messages::views::{JobView, TaskView};
use crate::model::environment::Environment;
use crate::model::ids::AttemptKey;
use crate::model::named;
use crate::model::spec::JobSpec;
use crate::model::staging::{Ending, StagedIn, StagedOut};
use crate::model::text::OsText;

/// The first argument of a helper within a task, and of one on the host that a job came from.
pub const TASK_HELPER: &str = "__errand";
pub const HOME_HELPER: &str = "__home-errand";
/// The name under which the binary stands in for `rsh`.
pub const REMOTE_SHELL: &str = "dunlin-rsh";

/// From a runner, on the helper's stdin.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskHelperRequest {
    pub key: AttemptKey,
    pub socket: PathBuf,
    /// The task's working folder.
    pub folder: PathBuf,
    pub work: Work,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Work {
    /// Stands for the task on a node other than its first.
    Wait,
    Step {
        attach_id: u64,
        /// Only on the main call.
        command: Vec<OsText>,
        /// For ranks to be bound to.
        cpus: Vec<usize>,
        /// How many the task is charged for, bound or not.
        cpu_count: u64,
    },
    /// Copies the caller's input to stdout. It exits with 0 only if none was lost.
    Feed { attach_id: u64 },
    StageIn {
        cache: PathBuf,
        /// Where to note the files that need not go back unless the task changes them.
        manifest: Option<PathBuf>,
        items: Vec<StagedIn>,
    },
    /// Fetches an override's inputs from the host that the job came from.
    Transfer {
        manifest: PathBuf,
        names: Vec<OsText>,
        /// Which of them must be executable.
        program: Option<OsText>,
    },
    /// Brings back what an interrupted attempt has handed in of these, if there was one.
    Restore { items: Vec<StagedOut> },
    /// Without success, whatever is there.
    StageOut { items: Vec<StagedOut>, manifest: Option<PathBuf>, ending: Ending },
}

/// From the server. The answer is a `Result<(), String>`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum HomeHelperRequest {
    Notify {
        code: OsText,
        folder: OsText,
        umask: u32,
        environment: Environment,
    },
    /// A task's results follow.
    Deliver {
        folder: OsText,
        umask: u32,
    },
    /// After the answer comes an archive of these.
    Send(Vec<OsText>),
    /// More may follow.
    Log(#[serde(with = "named")] Box<LogPage>),
}

/// Tasks of one job that have changed since its logs were last written.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogPage {
    pub job: JobView,
    /// Its outline.
    pub spec: JobSpec,
    pub tasks: Vec<(Logged, TaskView)>,
    pub is_last: bool,
}

/// Comes before the archive of a task's results.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ResultHeader {
    pub task: String,
    /// For each item in the archive.
    pub targets: Vec<OsText>,
}
