//! The only way in which stored state changes.
//!
//! A batch carries every id and time that it needs, so applying the same batches gives the same store anywhere.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::wire::hello::Credential;
use super::wire::node::Content;
use crate::model::dependency::Endings;
use crate::model::gang::GangAllocation;
use crate::model::ids::{Digest, Fence, JobId, NodeId, Position, StepId};
use crate::model::node::{Avoided, NodeRecord};
use crate::model::outcome::Outcome;
use crate::model::policy::{Limits, QuotaSubject};
use crate::model::resources::Share;
use crate::model::spec::{JobDefinition, Stream};
use crate::model::state::{Counts, State};
use crate::model::task_map::{TaskMap, TaskRange};
use crate::model::text::OsText;
use crate::model::time::Timestamp;
use crate::model::usage::{Association, Balance, UsageRecord};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// As they stand after this batch.
    pub counters: Counters,
    pub at: Timestamp,
    pub changes: Vec<Change>,
}

/// The last value given out, of each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Rises whenever the Queue is built from the store.
    pub epoch: u64,
    /// Rises by one with each batch.
    pub sequence: u64,
    pub job: u64,
    pub node: u64,
    pub fence: u64,
    pub chunk: u64,
}

/// Raft's log stores these by position, so a new one goes at the end.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Submitted {
        job: Arc<JobDefinition>,
        key: Option<String>,
        nonce: i64,
    },
    /// The name now stands for these jobs.
    Flow {
        user: String,
        name: String,
        first: JobId,
        last: JobId,
    },
    /// Of a sweep whose job has yet to be submitted, numbered from `first`.
    Rows {
        sweep: i64,
        first: u32,
        rows: Vec<OsText>,
    },
    /// Deletes a bounded number of this sweep's rows, unless a job has them.
    DropRows(i64),
    Revised(Arc<JobDefinition>),
    /// Whether only an admin may release it.
    AdminHold(JobId, bool),
    /// The job has this many more bytes of captured output.
    Captured(JobId, u64),
    Used(Association, UsageRecord),
    Balance(Balance),
    /// What an admin has capped a user at, whatever the configuration says.
    Cap(String, Limits),
    Avoids {
        job: JobId,
        nodes: Vec<Avoided>,
    },
    Progress {
        job: JobId,
        state: State,
        counts: Counts,
        started_at: Option<Timestamp>,
        finished_at: Option<Timestamp>,
    },
    /// Writes, or with None deletes, the run that begins at `first`.
    Range {
        job: JobId,
        first: Position,
        range: Option<TaskRange>,
    },
    /// What each attempt under this fence holds.
    Allocation {
        job: JobId,
        fence: Fence,
        shares: Vec<Share>,
    },
    /// None once the attempt has ended.
    Gang(JobId, Fence, Option<Box<GangAllocation>>),
    /// The job's `--on-end` command is due for the end at this time, or with a result has run.
    Notice(JobId, Timestamp, Option<Result<(), String>>),
    StepStarted {
        step: StepKey,
        fence: Fence,
        at: Timestamp,
    },
    /// It was taken for lost, but its node has come back with it.
    StepResumed(StepKey),
    StepEnded {
        step: StepKey,
        fence: Fence,
        outcome: Outcome,
    },
    Output {
        id: u64,
        step: StepKey,
        stream: Stream,
        offset: u64,
        content: Content,
    },
    /// The job, or only its output, is gone from this commit on. Its rows go with later sweeps.
    Pruned {
        job: JobId,
        output_only: bool,
    },
    /// Deletes a bounded number of these pruned jobs' rows, and gives some free space back.
    Purge(Vec<JobId>),
    Node(Box<NodeRecord>),
    NodeForgotten(NodeId),
    Credential(Digest, Credential),
    Revoked(Digest),
    /// By its name, as JSON. None removes it.
    Pool(String, Option<String>),
    /// The step has printed this many bytes in all. None if its node has not said.
    OutputEnded {
        step: StepKey,
        stream: Stream,
        length: Option<u64>,
    },
}

impl Change {
    /// For those that can make a commit long.
    pub fn job(&self) -> Option<JobId> {
        match self {
            Self::Submitted { job, .. } | Self::Revised(job) => Some(job.id),
            Self::Range { job, .. } => Some(*job),
            Self::StepStarted { step, .. } | Self::StepEnded { step, .. } | Self::Output { step, .. } => Some(step.job),
            _ => None,
        }
    }
}

/// A step as users and the store name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepKey {
    pub job: JobId,
    pub index: u32,
    pub attempt: u32,
    pub step: StepId,
}

/// What the Queue starts from: the unfinished part of the store.
#[derive(Debug, Clone, Default)]
pub struct Snapshot {
    pub counters: Counters,
    pub jobs: Vec<StoredJob>,
    pub nodes: Vec<NodeRecord>,
    pub balances: Vec<Balance>,
    pub caps: BTreeMap<String, Limits>,
    /// The bytes of captured output that are kept.
    pub output: Vec<(QuotaSubject, u64)>,
}

#[derive(Debug, Clone)]
pub struct StoredJob {
    pub definition: Arc<JobDefinition>,
    pub started_at: Option<Timestamp>,
    pub tasks: TaskMap,
    /// Its record names nodes that it avoided, which are given a new chance.
    pub avoided_nodes: bool,
    pub admin_hold: bool,
    pub output_bytes: u64,
    /// When each running task started.
    pub starts: BTreeMap<Position, Timestamp>,
    pub parents: Endings,
    pub gangs: BTreeMap<Fence, GangAllocation>,
}
