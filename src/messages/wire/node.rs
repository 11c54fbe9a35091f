//! The conversation between the server and an Agent.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::hello::Secret;
use super::runner::{Attachment, StopCause};
use crate::model::ids::{AttemptKey, Fence, JobId, Position, StepId};
use crate::model::memory::MemoryUse;
use crate::model::node::StuckTask;
use crate::model::outcome::Outcome;
use crate::model::resources::Share;
use crate::model::signal::TaskSignal;
use crate::model::spec::{JobDefinition, Stream};
use crate::model::text::OsText;
use crate::model::time::Timestamp;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ToAgent {
    /// `passing` says that the same call may succeed later.
    Refused {
        message: String,
        passing: bool,
    },
    /// The cluster's servers have changed.
    Servers(Vec<String>),
    Welcome {
        lease: Duration,
        /// Where the cluster's servers are, unless it has never had several.
        servers: Vec<String>,
        /// The server was started by root, and tasks are to run as their owners.
        shared: bool,
    },
    /// Returns a heartbeat's own time, from which the lease then runs.
    HeartbeatSeen(Duration),
    /// Precedes the first grant of a job on this connection.
    Define(Arc<JobDefinition>),
    /// Precedes each grant of a sweep's tasks.
    Rows(JobId, Vec<(Position, OsText)>),
    /// The next grant of this job will define it again.
    Forget(JobId),
    /// The last report was not taken, because the server has no room for its output.
    OutputRefused,
    /// To be sent back at once.
    Echo(#[serde(with = "serde_bytes")] Vec<u8>),
    Command(Command),
}

/// What the Queue tells a node. Each leaves the server only after the commit that it reflects.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Answers the inventory. The node kills the attempts named, which are no longer its own, and then may work.
    Admit {
        disown: Vec<AttemptKey>,
    },
    Grant(Grant),
    /// Asks for up to `count` of a run queue's tasks that have not started. Always answered with `Returned`.
    Recall {
        run_queue: Fence,
        count: u32,
    },
    /// The spans are in order.
    Stop {
        job: JobId,
        spans: Vec<Range<Position>>,
        cause: StopCause,
    },
    /// For a client that wants into a task. It is repeated until it has been answered.
    Attach(AttemptKey, Attachment),
    Signal {
        job: JobId,
        spans: Vec<Range<Position>>,
        signal: TaskSignal,
    },
    /// The node is to start a helper as this user, and connect it to the server with this ticket.
    StartHelper {
        user: String,
        /// The primary group that the job was submitted with.
        group: Option<String>,
        ticket: Secret,
    },
    /// The server is stopping, and will allow for a lease this long. The node hangs up.
    Extend(Duration),
    /// The last report is on disk, and the next may be sent.
    Acknowledge,
    /// The job is at a limit on captured output, of this many bytes, so its output waits on the node. None lets it go on.
    HoldOutput {
        job: JobId,
        limit: Option<u64>,
    },
    /// Someone now waits for single tasks of this job, so each result is to be sent at once.
    Watch(JobId),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub job: JobId,
    /// The run queue that the tasks join. It is known by the fence of its first grant.
    pub run_queue: Fence,
    /// How many of the run queue's tasks may run at once. Any beyond that are prefetched, and wait their turn.
    pub slots: u32,
    /// What each attempt holds, this node's part first. Only an attempt's lead is told of the other parts.
    pub allocation: Vec<Share>,
    /// The job's command runs on another node.
    pub follows: bool,
    pub ranges: Vec<GrantedRange>,
    /// Someone waits for single tasks of the job, so each result is to be sent at once.
    pub watched: bool,
    /// Set if some of the tasks are prefetched. Those that have not started after this long go back.
    pub wait: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrantedRange {
    pub span: Range<Position>,
    pub fence: Fence,
    pub attempt: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FromAgent {
    /// Carries the node's own time since boot.
    Heartbeat(Duration),
    /// One at a time: the next waits for `Acknowledge`. One that was never acknowledged is sent again.
    Report(Vec<Event>),
    /// With the time by the node's clock, and its version.
    Echo(#[serde(with = "serde_bytes")] Vec<u8>, Timestamp, String),
}

/// The JSON of the first three is the format of a node's journal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Started {
        key: AttemptKey,
        step: StepId,
        at: Timestamp,
    },
    Output(Output),
    Ended {
        key: AttemptKey,
        step: StepId,
        outcome: Outcome,
        #[serde(default)]
        summary: EndSummary,
    },
    /// These tasks have not started, and the node has given them up.
    Returned {
        run_queue: Fence,
        ranges: Vec<(JobId, GrantedRange)>,
    },
    /// Follows whatever was left over from earlier connections: all that the node still runs, or has output of, each
    /// with its GPUs.
    Inventory(Vec<(AttemptKey, Vec<u32>)>),
    Stuck(Vec<StuckTask>),
    /// What the node's health check says, if it fails.
    Health(Option<String>),
    /// Its prolog or epilog has failed like this, and it is to be drained.
    Unfit(String),
    /// The node is ending its tasks and wants no more.
    Leaving,
    /// Nothing runs on the node any more.
    Goodbye,
    Memory(MemoryUse),
    /// The GPUs that have fallen off the bus, by their places among the node's.
    LostGpus(Vec<u32>),
}

/// What the server needs to know of an attempt's end, besides the outcome that it records.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndSummary {
    /// The bytes of stdout and stderr that the task printed. The store has a gap if it has fewer.
    pub printed: [u64; 2],
    /// Steps were running on the node when the attempt was stopped.
    pub had_steps: bool,
}

impl Event {
    pub fn job(&self) -> Option<JobId> {
        match self {
            Self::Started { key, .. } | Self::Ended { key, .. } | Self::Output(Output { key, .. }) => Some(key.job),
            _ => None,
        }
    }

    /// None for an event that is not output.
    pub fn output_length(&self) -> Option<u64> {
        if let Self::Output(output) = self { Some(output.content.length()) } else { None }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    pub key: AttemptKey,
    pub step: StepId,
    pub stream: Stream,
    /// Where in the stream these bytes begin.
    pub offset: u64,
    pub content: Content,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// In a file: of the node's journal, or of the job's output on the server. These never cross the wire.
    Filed {
        segment: i64,
        position: u64,
        length: u64,
    },
}

impl Content {
    pub fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Filed { length, .. } => *length,
        }
    }
}

/// Either side gives a connection up after this many heartbeat intervals of silence.
pub const MISSED_HEARTBEATS: u32 = 3;

pub fn heartbeat_interval(lease: Duration) -> Duration {
    lease / 6
}
