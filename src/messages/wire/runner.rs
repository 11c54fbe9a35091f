//! The conversation between an Agent and one of its runners.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::node::EndSummary;
use super::tunnel::Purpose;
use super::version::Conversation;
use crate::model::ids::AttemptKey;
use crate::model::outcome::{Outcome, Reason};
use crate::model::resources::Share;
use crate::model::signal::TaskSignal;
use crate::model::spec::{JobDefinition, Stream};
use crate::model::text::OsText;
use crate::model::time::Timestamp;

/// How much output a runner may send without new credit. It fits the socket's buffer, so a runner never blocks on a
/// hung Agent and can always keep its deadlines.
pub const OUTPUT_WINDOW: usize = 96 << 10;

/// A process that outlives SIGKILL for this long is given up on.
pub const STUCK_AFTER: Duration = Duration::from_secs(5);

/// A prolog or an epilog that takes longer has failed.
pub const HOOK_TIME: Duration = Duration::from_secs(300);

/// What a chunk costs of that window: small ones take more of a socket's buffer than their length.
pub fn output_charge(length: usize) -> usize {
    length.max(2048)
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ToRunner {
    /// The first message.
    Setup(#[serde(with = "with_version")] RunnerSetup),
    /// The job of the steps that follow.
    Job(Assignment),
    Start {
        task: TaskStart,
        lease_end: Duration,
    },
    /// The lease now ends at this time since boot.
    Lease(Duration),
    Stop(StopCause),
    Attach(Attachment),
    Signal(TaskSignal),
    Credit(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub id: u64,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Assignment {
    /// A runner gets only the first line of its script.
    pub job: Arc<JobDefinition>,
    /// Where its script is kept.
    pub script: Option<PathBuf>,
    /// None is the Agent's own user.
    pub login: Option<Login>,
    pub hooks: Hooks,
}

/// A user's account on this node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// Shell commands that run before and after each task, as the Agent's user.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hooks {
    pub prolog: Option<String>,
    pub epilog: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TaskStart {
    pub key: AttemptKey,
    pub index: u32,
    pub attempt: u32,
    /// How many CPUs it is charged for.
    pub cpu_count: u64,
    /// Its limit. Zero is none.
    pub mem: u64,
    /// The node has no memory set aside for it, so it is the first to be killed when the node runs out.
    pub is_unreserved: bool,
    /// The job's command runs on another node.
    pub follows: bool,
    /// Only with `--nodes`: this node's part, and on the lead the others' after it.
    pub allocation: Vec<Share>,
    /// None means any.
    pub cpus: Vec<usize>,
    /// By their place among the node's.
    pub gpus: Vec<u32>,
    /// Only in a sweep.
    pub row: Option<OsText>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeGpus {
    /// Those that the node offers.
    pub offered: Vec<Gpu>,
    /// The minor numbers of the host's other ones.
    pub others: Vec<u32>,
    /// The `CUDA_DEVICE_ORDER` under which the offered ones have their names.
    pub order: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// As `CUDA_VISIBLE_DEVICES` takes it in a process that can open what the agent can.
    pub name: String,
    /// Of its device file. None if that is not known, or is shared as among MIG instances: it cannot be confined then.
    pub minor: Option<u32>,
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
    pub gpus: NodeGpus,
    /// Whether tasks are bound to their CPUs by affinity, for want of a cpuset.
    pub binds: bool,
    /// Made when it is first needed. Scratch folders and staged files go beneath it.
    pub scratch: PathBuf,
}

/// The folders of a node's cgroups. On v2 they are one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeCgroup {
    pub v2: bool,
    pub memory: PathBuf,
    pub cpuset: Option<PathBuf>,
    /// Only where there are GPUs to keep tasks from.
    pub devices: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopCause {
    Cancel,
    TimeLimit,
    /// It gets no grace: the memory is needed now.
    OutOfMemory,
    /// The same, for a task within its own limit.
    Eviction,
    /// It gets no grace either, since it may go on printing.
    OutputLimit,
    Preemption,
    /// Another of the task's nodes has given it up.
    GangEnded,
    InputLost,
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
        summary: EndSummary,
        stuck: bool,
    },
    Freed,
    /// The prolog or the epilog has failed like this.
    Unfit(String),
}

/// A runner's socket has no preamble, so its first message carries the conversation's version.
mod with_version {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(setup: &RunnerSetup, serializer: S) -> Result<S::Ok, S::Error> {
        (Conversation::Runner.version(), setup).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RunnerSetup, D::Error> {
        <(SameVersion, RunnerSetup)>::deserialize(deserializer).map(|(_, setup)| setup)
    }

    /// Fails before the setup is read, since another version's may not be readable.
    struct SameVersion;

    impl<'de> Deserialize<'de> for SameVersion {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            Conversation::Runner.check(u8::deserialize(deserializer)?).map(|()| Self).map_err(D::Error::custom)
        }
    }
}

impl StopCause {
    pub fn before_start(self) -> Outcome {
        self.overrule(Outcome { finished_at: Timestamp::now(), ..Outcome::default() })
    }

    /// The cause of a kill overrides whatever the process's status says.
    pub fn overrule(self, outcome: Outcome) -> Outcome {
        let (reason, error) = match self {
            Self::Cancel | Self::GangEnded => (Reason::Cancelled, None),
            Self::InputLost => (Reason::Input, None),
            Self::TimeLimit => (Reason::TimeLimit, None),
            Self::OutOfMemory => (Reason::OutOfMemory, None),
            Self::Eviction => (Reason::Evicted, None),
            Self::OutputLimit => (Reason::OutputLimit, None),
            Self::Preemption => (Reason::Preempted, None),
            Self::Shutdown => (Reason::NodeLost, Some("its node shut down".into())),
            Self::Disowned => (Reason::NodeLost, Some("its node was lost".into())),
        };
        Outcome { reason: Some(reason), error: error.or(outcome.error), interrupted: self == Self::Shutdown, ..outcome }
    }
}
