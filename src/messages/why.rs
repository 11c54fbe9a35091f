//! The answer to `why`. It is also the `--json` output.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::ids::JobId;
use crate::model::state::{State, named_enum};
use crate::model::time::Timestamp;

named_enum!(
    /// Why a job's next task has not started.
    WaitReason {
        Held = "held",
        AdminHold = "admin-hold",
        Dependency = "dependency",
        Begin = "begin",
        Open = "open",
        MaxRunning = "max-running",
        Limit = "limit",
        Licence = "licence",
        NoNode = "no-node",
        Unavailable = "nodes-unavailable",
        Reserved = "reserved",
        Preempting = "preempting",
        Priority = "priority",
        Resources = "resources",
        DiskFull = "disk-full",
        Starting = "starting",
    }
);

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Why {
    pub job: JobId,
    pub state: State,
    pub waiting: Option<Waiting>,
    /// Of its failed tasks, the commonest first.
    pub failures: Vec<Cause>,
    /// Why tasks were, unless a user did it.
    pub cancelled: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Waiting {
    pub reason: WaitReason,
    /// The reason, as a sentence.
    pub summary: String,
    pub nodes: u64,
    /// Each node counts under the first condition that it fails.
    pub ruled_out: Vec<RuledOut>,
    /// Those that could use the same nodes.
    pub jobs_ahead: u64,
    /// The first few of them.
    pub ahead: Vec<Ahead>,
    /// If every task runs to its time limit, and no new job gets ahead.
    pub estimated_start: Option<Timestamp>,
    pub advice: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RuledOut {
    pub nodes: u64,
    /// With the nearest miss.
    pub condition: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Ahead {
    pub job: JobId,
    pub user: String,
    pub because: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    pub cause: String,
    pub tasks: u64,
    pub first_task: u32,
    /// Set if all of them ran there.
    pub node: Option<String>,
    pub advice: Option<String>,
    /// The last lines of the first task's.
    pub stderr: Vec<String>,
}
