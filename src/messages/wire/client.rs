//! What a client asks, and what the server answers.
//!
//! A connection carries one request at a time. The answer is any number of replies, then `Done` or `Refused`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::compat_listing::{CompatListingPage, CompatListingQuery, PartitionInfo};
use super::hello::{Secret, TokenKind};
use super::tunnel::{AttachRequest, Rendezvous};
use crate::compat::job::AttemptContext;
use crate::messages::findings::Diagnosis;
use crate::messages::monitoring::{EventStart, EventView, History, HttpSite, NodeLoad, Profile, Span, Timeline};
use crate::messages::views::{
    Consumption, JobView, LimitView, NodeTask, NodeView, PartitionView, PoolView, ShareView, StatusView, TaskView,
    TokenView, UsageView,
};
use crate::messages::why::Why;
use crate::model::array::Array;
use crate::model::dependency::After;
use crate::model::edit::Edit;
use crate::model::environment::Environment;
use crate::model::ids::{AttemptKey, Digest, JobId};
use crate::model::named;
use crate::model::node::{Avoided, NodeState, Window};
use crate::model::policy::Limits;
use crate::model::pool::PoolSettings;
use crate::model::resources::Share;
use crate::model::signal::TaskSignal;
use crate::model::spec::{JobSpec, Stream};
use crate::model::staging::Ending;
use crate::model::state::{Counts, State};
use crate::model::steps::{StepNeed, StepPart};
use crate::model::target::{Action, Selection, Selector, Target};
use crate::model::text::OsText;
use crate::model::time::Timestamp;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// A submit whose answer was lost is sent again with the same `nonce`, as `repeated`.
    Submit {
        #[serde(with = "named::strict")]
        submission: Box<Submission>,
        nonce: i64,
        repeated: bool,
    },
    /// Repeated in the same way. The answer names its last job.
    Flow {
        #[serde(with = "named::strict")]
        flow: Box<Flow>,
        nonce: i64,
        repeated: bool,
    },
    /// Jobs that stand alone, and share commits. Each gets a `Submitted` or a `Rejected`, in order.
    SubmitMany {
        #[serde(with = "named::strict")]
        submissions: Vec<Submission>,
        nonce: i64,
        repeated: bool,
    },
    /// For the next submit on this connection, numbered from `first`. A page that begins at 1 starts over.
    Rows {
        first: u32,
        rows: Vec<OsText>,
    },
    /// For the next submit on this connection. After `Ready` come an archive and its digest.
    StageIn,
    /// After `Ready` comes the archive with this digest.
    Staged(JobId, Digest),
    /// After `Ready` comes the archive of the inputs of the attempt's override.
    Inputs(AttemptKey),
    /// After `Ready` the client sends the archive of the attempt's results.
    StageOut(AttemptKey, Ending),
    /// After `Ready` comes a `ResultHeader` or None, and with the former the archive of the task's checkpoint.
    Checkpoint(AttemptKey),
    /// After `Ready` come the results that the server still has, each of which the client confirms.
    Results(Vec<Target>),
    /// After `Ready` the connection is one end of a tunnel.
    Meet(Rendezvous, #[serde(with = "named::strict")] Option<AttachRequest>),
    /// Of one task that has been placed.
    Allocation(Target),
    /// Answered once there is room, which is then the caller's until this connection ends.
    Step(AttemptKey, #[serde(with = "named::strict")] StepNeed),
    CompatListing(#[serde(with = "named::strict")] CompatListingQuery),
    PartitionInfo {
        with_members: bool,
    },
    Signal(Vec<Target>, TaskSignal),
    Add(Target, Addition),
    Close(Vec<Target>),
    /// Ends once the job's `--on-end` command is not due.
    AwaitNotice(JobId),
    Control(Action, #[serde(with = "named::strict")] Selector),
    /// With an edit of the jobs named, which comes first.
    Retry(#[serde(with = "named::strict")] Selector, #[serde(with = "named::strict")] Box<Edit>),
    Watch(#[serde(with = "named::strict")] Watch),
    Jobs(#[serde(with = "named::strict")] JobFilter),
    /// One page, like the next two. A `Cursor` says that more may follow.
    JobPage(#[serde(with = "named::strict")] JobQuery),
    TaskPage {
        target: Target,
        states: Vec<State>,
        /// An index.
        after: Option<u32>,
        limit: usize,
    },
    NodePage(#[serde(with = "named::strict")] NodeQuery),
    NodeMap,
    Timeline(Target),
    History(Span),
    /// Each page is followed by its `Cursor`. With no limit, it goes on for ever.
    Events {
        start: EventStart,
        limit: Option<usize>,
    },
    Metrics,
    Profile,
    /// A code that logs the caller in to the dashboard. For an admin, this turns HTTP on.
    LogIn,
    /// Ends all of the caller's logins.
    LogOut,
    Job(Target),
    Tasks {
        target: Target,
        states: Vec<State>,
    },
    TaskIds {
        target: Target,
        states: Vec<State>,
    },
    Logs(#[serde(with = "named::strict")] LogQuery),
    /// The named nodes, or all.
    Nodes(Vec<String>),
    NodeTasks(String),
    ChangeNodes(#[serde(with = "named::strict")] NodeAction, Vec<String>),
    /// Ends when nothing runs on these nodes.
    AwaitIdle(Vec<String>),
    /// With no user, a client's token stands for the caller.
    Token {
        kind: TokenKind,
        user: Option<String>,
        tasks_only: bool,
    },
    Tokens,
    /// By their ids.
    Revoke(Vec<String>),
    Edit(Vec<Target>, #[serde(with = "named::strict")] Box<Edit>),
    Why(Target),
    Shares,
    Usage {
        since: Option<Duration>,
        by_account: bool,
    },
    Limits,
    /// Adds to what the user is capped at, or with None lifts the cap.
    Cap(String, #[serde(with = "named::strict")] Option<Limits>),
    Partitions,
    AddPool(#[serde(with = "named::strict")] Box<PoolSettings>),
    RemovePool {
        name: String,
        force: bool,
    },
    Pools,
    /// For a server that is about to be stopped. The answer has the allocations that could not be given up.
    VacatePools,
    Servers,
    RemoveServer(String),
    Reload,
    Status,
    /// The round trips of these nodes are timed at every size; with none named, those of a sample.
    Doctor(Vec<String>),
    Sql {
        query: String,
        limit: Duration,
    },
    /// With no targets, every job that is old enough.
    Prune {
        targets: Vec<Target>,
        older_than: Option<Duration>,
        output_only: bool,
    },
    /// To this folder on the server's host.
    Backup(OsText),
    Ping(#[serde(with = "serde_bytes")] Vec<u8>),
}

impl Request {
    /// As a user knows it.
    pub fn name(&self) -> &'static str {
        use Request::*;
        match self {
            Submit { .. } | SubmitMany { .. } | Rows { .. } => "submit",
            Flow { .. } => "flow",
            StageIn | Staged(..) | Inputs(_) | StageOut(..) | Checkpoint(_) | Results(_) => "staging",
            Meet(..) | Allocation(_) | Step(..) => "attach or exec",
            Signal(..) => "signal",
            Add(..) | Close(_) => "add or close",
            Control(Action::Cancel, _) => "cancel",
            Control(..) => "hold, release or requeue",
            Retry(..) => "retry",
            Watch(_) | AwaitNotice(_) | AwaitIdle(_) => "wait",
            Jobs(_) | JobPage(_) | CompatListing(_) => "jobs",
            Events { .. } => "events",
            Metrics => "metrics",
            Profile | LogIn | LogOut => "web",
            Job(_) => "job",
            Tasks { .. } | TaskIds { .. } | TaskPage { .. } | Timeline(_) => "tasks",
            Logs(_) => "logs",
            Nodes(_) | NodeTasks(_) | NodePage(_) | NodeMap => "nodes",
            Edit(..) => "edit",
            Why(_) => "why",
            Shares | Usage { .. } | Limits | Partitions | PartitionInfo { .. } => "policy listings",
            ChangeNodes(..) | Token { .. } | Tokens | Revoke(_) | Cap(..) | Reload | Backup(_) => "administration",
            Status | History(_) => "status",
            Doctor(_) => "doctor",
            Sql { .. } => "sql",
            AddPool(_) | RemovePool { .. } | Pools | VacatePools => "pool",
            Servers | RemoveServer(_) => "servers",
            Prune { .. } => "prune",
            Ping(_) => "ping",
        }
    }

    pub fn may_take_long(&self) -> bool {
        matches!(
            self,
            Self::Watch(_)
                | Self::Events { .. }
                | Self::AwaitIdle(_)
                | Self::AwaitNotice(_)
                | Self::Sql { .. }
                | Self::Prune { .. }
                | Self::Control(..)
                | Self::Retry(..)
                | Self::Edit(..)
                | Self::Flow { .. }
                | Self::Backup(_)
                | Self::VacatePools
                | Self::Meet(..)
                | Self::Inputs(_)
                | Self::Step(..)
        )
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Refused(ErrorKind, String),
    Ready,
    Allocation(#[serde(with = "named")] Box<Allocation>),
    /// Its number within the attempt, and its parts.
    Step(u32, #[serde(with = "named")] Vec<StepPart>),
    CompatListing(#[serde(with = "named")] CompatListingPage),
    PartitionInfo(#[serde(with = "named")] PartitionInfo),
    /// How many tasks.
    Signalled(u64),
    Added(JobId, Array),
    Submitted(#[serde(with = "named")] Submitted),
    Rejected(String),
    Controlled(#[serde(with = "named")] Controlled),
    /// The jobs that a request's targets stand for, so that it can be resumed after `last` has moved on.
    Resolved(Vec<Selection>),
    Progress(Counts),
    /// A watched job, or the watched part of it, has ended without succeeding.
    Unsuccessful(#[serde(with = "named")] Unsuccessful),
    /// A watched job has begun to keep away from a node.
    Avoids(JobId, #[serde(with = "named")] Avoided),
    Output(Vec<OutputChunk>),
    /// Where a listing stopped, and can go on.
    Cursor(u64),
    Jobs(#[serde(with = "named")] Vec<JobView>),
    Job(
        #[serde(with = "named")] Box<JobView>,
        #[serde(with = "named")] Box<JobSpec>,
        #[serde(with = "named")] Option<Consumption>,
    ),
    Tasks(#[serde(with = "named")] Vec<TaskView>),
    TaskIds(Vec<String>),
    Nodes(#[serde(with = "named")] Vec<NodeView>),
    NodeTasks(#[serde(with = "named")] Vec<NodeTask>),
    Token(String),
    Tokens(#[serde(with = "named")] Vec<TokenView>),
    /// Worth knowing, although the request is served.
    Note(String),
    Why(#[serde(with = "named")] Box<Why>),
    Shares(#[serde(with = "named")] Vec<ShareView>),
    Usage(#[serde(with = "named")] Vec<UsageView>),
    Limits(#[serde(with = "named")] Vec<LimitView>),
    Partitions(#[serde(with = "named")] Vec<PartitionView>),
    Pools(#[serde(with = "named")] Vec<PoolView>),
    Servers(#[serde(with = "named")] Vec<super::raft::ServerView>),
    Status(#[serde(with = "named")] Box<StatusView>),
    Diagnosis(#[serde(with = "named")] Diagnosis),
    NodeMap(#[serde(with = "named")] Vec<NodeLoad>),
    Timeline(#[serde(with = "named")] Timeline),
    History(#[serde(with = "named")] History),
    Events(#[serde(with = "named")] Vec<EventView>),
    Metrics(String),
    Profile(#[serde(with = "named")] Profile),
    Invitation(#[serde(with = "named")] HttpSite, Secret),
    Columns(Vec<String>),
    Rows(Vec<Vec<SqlValue>>),
    /// How many jobs, like the next.
    Pruned(u64),
    Edited(u64),
    Pong(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The output that was sent is not all that the tasks have printed, for this reason.
    Incomplete(String),
}

/// Why a request is refused, for a front end whose answer depends on that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    Invalid,
    /// The caller is not let in.
    Stranger,
    Forbidden,
    Missing,
    /// It was there, and is no longer kept.
    Expired,
    /// The server cannot do it now.
    Unable,
    /// No server leads the cluster, and this one has done nothing.
    Leaderless,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum SqlValue {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Submission {
    pub spec: JobSpec,
    pub environment: Environment,
    pub hold: bool,
    pub key: Option<String>,
    pub after: Vec<(After, Target)>,
    /// The rows of this sweep are not compared with its parents'.
    pub pairs_by_index: bool,
    /// This client stays to the end, and fetches the results.
    pub stays: bool,
    /// The job is cancelled if it vanishes.
    pub cancel_on_disconnect: bool,
    /// A sweep's. They travel ahead of it, in pages.
    #[serde(skip)]
    pub rows: Vec<OsText>,
}

impl From<JobSpec> for Submission {
    fn from(spec: JobSpec) -> Self {
        Self {
            spec,
            environment: Environment::default(),
            hold: false,
            key: None,
            stays: false,
            cancel_on_disconnect: false,
            after: Vec::new(),
            pairs_by_index: false,
            rows: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Allocation {
    pub key: AttemptKey,
    pub index: u32,
    pub attempt: u32,
    pub owner: String,
    /// Its outline.
    pub spec: JobSpec,
    /// The lead first.
    pub shares: Vec<Share>,
}

impl Allocation {
    pub fn attempt_context(&self) -> AttemptContext<'_> {
        let Self { key, index, attempt, owner, spec, shares } = self;
        AttemptContext { job: key.job, owner, spec, index: *index, attempt: *attempt, shares }
    }
}

/// Tasks for a job that is open.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Addition {
    Indices(Array),
    /// This many, after its last.
    Count(u32),
    Rows(Vec<OsText>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Flow {
    pub name: String,
    pub environment: Environment,
    pub steps: Vec<Step>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Step {
    pub spec: JobSpec,
    pub hold: bool,
    /// Earlier steps, by their places.
    pub after: Vec<(After, usize)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submitted {
    pub job: JobId,
    /// Why no node that the cluster knows could run it.
    pub misfit: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controlled {
    pub tasks: u64,
    /// Running tasks that a hold or release concerns only if they come to run again.
    pub running: u64,
    /// Those that a retry or release has left cancelled, because a dependency cannot be met.
    pub abandoned: u64,
    /// Those whose later tasks it concerns too.
    pub open_jobs: u64,
    /// Cancelled tasks that their nodes have yet to give up.
    pub ending: Vec<Selection>,
    /// Why some job was left as it was.
    pub refusal: Option<String>,
}

impl Controlled {
    pub fn add(&mut self, other: Controlled) {
        self.tasks += other.tasks;
        self.running += other.running;
        self.abandoned += other.abandoned;
        self.open_jobs += other.open_jobs;
        self.ending.extend(other.ending);
        self.refusal = self.refusal.take().or(other.refusal);
    }
}

/// Ends when the watched tasks have, with their final `Progress`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Watch {
    pub watched: Watched,
    /// Whether to send `Progress` along the way.
    pub progress: bool,
    pub output: Option<Follow>,
    /// As in the job's submit.
    pub cancel_on_disconnect: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Watched {
    Named(Vec<Target>),
    Resolved(Vec<Selection>),
    /// The caller's unfinished jobs, until there are none; and these, which an interrupted watch had seen.
    All(Vec<Selection>),
}

/// Output in the order in which it was stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Follow {
    pub streams: Vec<Stream>,
    pub attempt: Option<u32>,
    /// Only chunks with a higher cursor.
    pub after: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Unsuccessful {
    pub job: JobId,
    pub counts: Counts,
    /// The first failed task, or failing that the first cancelled one.
    pub example: Option<Box<TaskView>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputChunk {
    pub cursor: u64,
    pub job: JobId,
    pub index: u32,
    pub stream: Stream,
    /// Empty marks the end of a stream whose last line is unfinished.
    #[serde(with = "serde_bytes")]
    pub data: Vec<u8>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobFilter {
    pub finished_too: bool,
    pub states: Vec<State>,
    pub user: Option<String>,
    /// Only jobs that ended since then.
    pub finished_since: Option<Timestamp>,
}

/// One look at a bounded number of jobs, so a page can be short although more follow.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobQuery {
    pub finished_too: bool,
    pub states: Vec<State>,
    pub user: Option<String>,
    /// An id, or a part of a job's or a user's name.
    pub search: Option<String>,
    pub newest_first: bool,
    pub after: Option<JobId>,
    pub limit: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NodeQuery {
    pub states: Vec<NodeState>,
    /// A part of a name.
    pub search: String,
    pub after: String,
    pub limit: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogQuery {
    pub target: Target,
    pub stream: Stream,
    pub states: Vec<State>,
    /// None means each task's last.
    pub attempt: Option<u32>,
    /// Only this many lines from the end of each task's output.
    pub tail: Option<u64>,
    /// Likewise, whichever is less.
    pub tail_bytes: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeAction {
    Drain {
        reason: String,
    },
    DrainAt(Window),
    Resume,
    Remove,
    /// For this user, or with None for all again.
    Reserve(Option<String>),
}

impl NodeAction {
    /// Now and until they are resumed, unless a time or a length is given.
    pub fn drain(reason: String, at: Option<Timestamp>, length: Option<Duration>) -> Self {
        match at.or(length.map(|_| Timestamp::now())) {
            None => Self::Drain { reason },
            Some(from) => {
                Self::DrainAt(Window { from, until: length.map(|length| from.plus(length)), reason, begun: false })
            }
        }
    }
}
