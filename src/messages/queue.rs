//! The Queue's mailbox: what sessions, services, nodes, shards and the Store send to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::activity::Activity;
use super::batch::{Change, StoredJob};
use super::negotiator::{NodeSnapshot, ShardUpdate};
use super::node::{Link, Refusal, ToNode};
use super::views::{LimitView, PartitionView, ShareView};
use super::why::Waiting;
use super::wire::client::{Addition, Allocation, Controlled, Flow, NodeAction, Submission, Submitted};
use super::wire::compat_listing::PartitionInfo;
use super::wire::hello::{Join, Secret};
use super::wire::tunnel::AttachRequest;
use crate::actors::mailbox::Mailbox;
use crate::messages::why::WaitReason;
use crate::model::Invalid;
use crate::model::array::Array;
use crate::model::dependency::Endings;
use crate::model::edit::Edit;
use crate::model::ids::{AttemptKey, Digest, JobId};
use crate::model::node::NodeRecord;
use crate::model::policy::{Limits, Person, Policy, QuotaSubject, Scope};
use crate::model::pool::Pool;
use crate::model::resources::Share;
use crate::model::signal::TaskSignal;
use crate::model::state::State;
use crate::model::target::{Action, Selection};

/// How long [`Mailbox::query_if_quick`] waits.
const QUICK_QUERY_TIMEOUT: Duration = Duration::from_millis(250);

/// Where an answer goes. It is dropped unanswered if the Queue is rebuilt first.
pub type Reply<T> = oneshot::Sender<T>;

pub enum ToQueue {
    /// With what the Queue's time is put down to, like the next.
    Request(Activity, QueueRequest),
    Query(Activity, QueueQuery),
    /// With the node's token, unless it runs as the server's own user.
    Join(Link, Box<Join>, Option<Digest>, Mailbox<ToNode>, Reply<Result<(), Refusal>>),
    /// Closes the connections of the nodes that joined with this token.
    Revoked(Digest),
    /// Nodes' reports come this way too.
    Shard(ShardUpdate),
    /// A Negotiator has restarted, and has lost its state.
    ShardLost(usize),
    Committed {
        epoch: u64,
    },
    /// A commit was given up, so the Queue's state is ahead of the store's.
    Rebuild,
    Tick {
        epoch: u64,
    },
    StopWaitingForShards,
    /// Does nothing, so that the Queue goes on with work that it had put off.
    Wake,
}

/// Answered only once the state that the answer reflects is on disk.
pub enum QueueRequest {
    /// Changes nothing. The answer shows that all earlier changes are on disk.
    Barrier {
        reply: Reply<()>,
    },
    Submit {
        owner: String,
        submission: Box<Submission>,
        parents: Endings,
        nonce: i64,
        reply: Reply<SubmitOutcome>,
    },
    SubmitFlow {
        owner: String,
        flow: Box<Flow>,
        nonce: i64,
        reply: Reply<Result<Submitted, Invalid>>,
    },
    /// Answers with the indices of the new tasks.
    AddTasks {
        job: JobId,
        addition: Addition,
        reply: Reply<Result<Array, Invalid>>,
    },
    /// Answers whether the job was open.
    Close {
        job: JobId,
        reply: Reply<bool>,
    },
    /// Does a bounded amount of work. Answers with what was done, and with the selections that are left.
    Control {
        action: Action,
        selections: VecDeque<Selection>,
        states: Vec<State>,
        by: Requester,
        reply: Reply<(Controlled, VecDeque<Selection>)>,
    },
    Retry {
        retry: Box<Retry>,
        reply: Reply<Result<RetryOutcome, Invalid>>,
    },
    /// Answers None if it skipped the job, and otherwise with a warning if no node fits the job as edited.
    Edit {
        job: JobId,
        edit: Box<Edit>,
        owner: Person,
        by_admin: bool,
        skip_if_started: bool,
        reply: Reply<Option<Result<Option<String>, Invalid>>>,
    },
    /// Answers with the number of tasks that were signalled.
    Signal {
        selections: Vec<Selection>,
        signal: TaskSignal,
        reply: Reply<u64>,
    },
    Attach {
        job: JobId,
        attach_id: u64,
        request: AttachRequest,
        reply: Reply<AttachOutcome>,
    },
    /// Someone waits for single tasks of these jobs, so nodes must report each result at once.
    WatchClosely {
        jobs: Vec<JobId>,
        reply: Reply<()>,
    },
    /// Has a node start a helper as this user. Answers whether the node is connected.
    StartHelper {
        node: String,
        user: String,
        group: Option<String>,
        ticket: Secret,
        reply: Reply<bool>,
    },
    ChangeNodes {
        action: NodeAction,
        names: Vec<String>,
        reply: Reply<Result<(), NodeChangeError>>,
    },
    SetPolicy {
        policy: Arc<Policy>,
        reply: Reply<()>,
    },
    SetCap {
        user: String,
        limits: Option<Limits>,
        reply: Reply<()>,
    },
    /// No task starts while the Queue is paused.
    SetPaused {
        paused: bool,
        reply: Reply<()>,
    },
    ExtendLeases {
        lease: Duration,
        reply: Reply<()>,
    },
    /// Commits changes that do not concern scheduling.
    Record {
        changes: Vec<Change>,
        reply: Reply<()>,
    },
    /// Marks jobs as pruned. Each comes with the quota that its output was charged to, and the bytes of that output.
    Prune {
        jobs: Vec<(JobId, (QuotaSubject, u64))>,
        output_only: bool,
        reply: Reply<()>,
    },
    Allocation {
        job: JobId,
        index: u32,
        reply: Reply<Option<Allocation>>,
    },
    /// Answers with the attempt's number, or None if its task is no longer placed under that grant.
    Attempt {
        key: AttemptKey,
        reply: Reply<Option<u32>>,
    },
    /// Answers with what the attempt holds on each node, and with those of `review` that have ended.
    AttemptShares {
        key: AttemptKey,
        review: Vec<AttemptKey>,
        reply: Reply<(Option<Vec<Share>>, Vec<AttemptKey>)>,
    },
    /// Answers with the jobs that end when their client does.
    InteractiveJobs {
        reply: Reply<Vec<JobId>>,
    },
    /// Without `snapshots`, the Queue first asks the shards for those that the answer needs.
    Why {
        job: JobId,
        snapshots: Option<Vec<NodeSnapshot>>,
        reply: Reply<Option<Waiting>>,
    },
    Shares {
        reply: Reply<Vec<ShareView>>,
    },
    Limits {
        reply: Reply<Vec<LimitView>>,
    },
    Partitions {
        reply: Reply<Vec<PartitionView>>,
    },
}

/// Answered at once, from a state that may be ahead of the store's.
pub enum QueueQuery {
    WaitReasons {
        jobs: Vec<JobId>,
        reply: Reply<Vec<Option<WaitReason>>>,
    },
    /// Answers with how many jobs no node fits, and one of them.
    UnfitJobs {
        reply: Reply<Option<(u64, JobId)>>,
    },
    /// Answers with how many jobs can never run, and describes at most `most` of them.
    Misfits {
        most: usize,
        reply: Reply<(usize, Vec<String>)>,
    },
    Troubles {
        reply: Reply<Troubles>,
    },
    /// Answers with the limit that keeps the job's output on its nodes.
    OutputHold {
        job: JobId,
        reply: Reply<Option<(Scope, String)>>,
    },
    IsRequeued {
        key: AttemptKey,
        reply: Reply<bool>,
    },
    Partitions {
        reply: Reply<Vec<PartitionView>>,
    },
    PartitionInfo {
        with_members: bool,
        reply: Reply<PartitionInfo>,
    },
    /// Answers with the unfinished jobs whose user logs the server writes.
    JobsWithLogs {
        reply: Reply<Vec<JobId>>,
    },
    Demand {
        pool: Box<Pool>,
        reply: Reply<ScaleDemand>,
    },
}

impl Mailbox<ToQueue> {
    /// Sends the request that `build` makes around a reply channel. Gives None if its commit failed.
    pub async fn request<T>(&self, build: impl FnOnce(Reply<T>) -> QueueRequest) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.send(ToQueue::Request(Activity::of_caller(), build(reply)));
        answer.await.ok()
    }

    /// Commits changes that do not concern scheduling. Gives None if that failed.
    pub async fn record(&self, changes: Vec<Change>) -> Option<()> {
        self.request(|reply| QueueRequest::Record { changes, reply }).await
    }

    /// Gives None if the Queue panicked or has stopped.
    pub async fn query<T>(&self, build: impl FnOnce(Reply<T>) -> QueueQuery) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.send(ToQueue::Query(Activity::of_caller(), build(reply)));
        answer.await.ok()
    }

    /// For details that an answer can do without. Gives None if the Queue is busy or stuck.
    pub async fn query_if_quick<T>(&self, build: impl FnOnce(Reply<T>) -> QueueQuery) -> Option<T> {
        tokio::time::timeout(QUICK_QUERY_TIMEOUT, self.query(build)).await.ok()?
    }
}

/// Who asks. They must be the job's owner, or an admin.
#[derive(Debug, Clone)]
pub struct Requester {
    pub name: String,
    pub is_admin: bool,
}

impl Requester {
    /// The one user whose jobs they may see and change, or None for all.
    pub fn confined_to(&self) -> Option<&str> {
        (!self.is_admin).then_some(&self.name)
    }
}

pub enum SubmitOutcome {
    Decided(Result<Submitted, Invalid>),
    /// A parent has left the Queue. The sender reads its ending from the store, and submits again.
    NeedsParents(Box<Submission>),
}

/// Queues tasks of one job again.
pub struct Retry {
    /// The job as the store has it, for a Queue that has dropped it because it had finished.
    pub stored: Option<StoredJob>,
    /// An edit to make first, with the job's owner.
    pub fix: Option<(Arc<Edit>, Person)>,
    pub action: Action,
    pub selection: Selection,
    pub states: Vec<State>,
    pub by: Requester,
}

pub enum RetryOutcome {
    /// The job or a parent finished after the sender had read the store, so the sender must read it again.
    Stale,
    Done {
        /// A warning that no node fits the job with its fix.
        misfit: Option<String>,
        done: Controlled,
        /// The tasks that are left for another request.
        rest: Option<Selection>,
    },
}

pub enum NodeChangeError {
    UnknownNode(String),
    Invalid(Invalid),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AttachOutcome {
    Sent,
    /// The task waits, and the request is one that waits with it.
    NotYet,
    Refused(String),
}

/// What the waiting work could use of a pool.
#[derive(Default)]
pub struct ScaleDemand {
    pub nodes_wanted: u32,
    /// Some of that is for tasks of several nodes, for which idle ones must be kept.
    pub is_for_gangs: bool,
    /// For each allocation whose node is known, its record and whether it has tasks.
    pub nodes: Vec<Option<(NodeRecord, bool)>>,
}

/// What `doctor` reports from the Queue, in words.
#[derive(Default)]
pub struct Troubles {
    pub lost_gpus: Vec<String>,
    pub memory_left_behind: Vec<String>,
    pub output_limits_reached: Vec<(Scope, String)>,
}
