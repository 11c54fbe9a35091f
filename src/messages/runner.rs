//! The conversation between an Agent and one of its runners.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::outcome::{Outcome, Reason};
use crate::model::spec::{JobDefinition, Stream};
use crate::model::time::Timestamp;

/// How much output a runner may send without new credit. It fits the socket's buffer, so a runner never blocks on a
/// hung Agent and can always keep its deadlines.
pub const OUTPUT_WINDOW: usize = 96 << 10;

/// A process that outlives SIGKILL for this long is given up on.
pub const STUCK_AFTER: Duration = Duration::from_secs(5);

/// What a chunk costs of that window: small ones take more of a socket's buffer than their length.
pub fn output_charge(length: usize) -> usize {
    length.max(2048)
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ToRunner {
    /// The first message.
    Setup(RunnerSetup),
    /// The job of the steps that follow, and where its script is kept.
    Job(Arc<JobDefinition>, Option<PathBuf>),
    /// No CPUs means any.
    Start {
        index: u32,
        attempt: u32,
        lease_end: Duration,
        cpus: Vec<usize>,
    },
    /// The lease now ends at this time since boot.
    Lease(Duration),
    Stop(StopCause),
    Credit(usize),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunnerSetup {
    pub node: String,
    pub socket: PathBuf,
    /// Between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// The soft limit that the Agent had before it raised its own.
    pub open_files: Option<u64>,
    pub cgroup: Option<NodeCgroup>,
}

/// The folders of a node's cgroups. On v2 they are one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeCgroup {
    pub v2: bool,
    pub memory: PathBuf,
    pub cpuset: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopCause {
    Cancel,
    TimeLimit,
    /// It gets no grace: the memory is needed now.
    OutOfMemory,
    Shutdown,
    /// The task may be running elsewhere, so it gets no grace.
    Disowned,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FromRunner {
    Started(Timestamp),
    Output {
        stream: Stream,
        offset: u64,
        #[serde(with = "serde_bytes")]
        data: Vec<u8>,
    },
    /// If `stuck`, some process survived SIGKILL, and the runner stays with it until it sends `Freed`.
    Ended {
        outcome: Outcome,
        stuck: bool,
    },
    Freed,
}

impl StopCause {
    /// The cause of a kill overrides whatever the process's status says.
    pub fn overrule(self, outcome: Outcome) -> Outcome {
        let (reason, error) = match self {
            Self::Cancel => (Reason::Cancelled, None),
            Self::TimeLimit => (Reason::TimeLimit, None),
            Self::OutOfMemory => (Reason::OutOfMemory, None),
            Self::Shutdown => (Reason::NodeLost, Some("its node shut down".into())),
            Self::Disowned => (Reason::NodeLost, Some("its node was lost".into())),
        };
        Outcome { reason: Some(reason), error: error.or(outcome.error), interrupted: self == Self::Shutdown, ..outcome }
    }
}
