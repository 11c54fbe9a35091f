//! What listings show. These types are also the `--json` output, so their field names are fixed.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::why::WaitReason;
use super::wire::hello::TokenKind;
use crate::model::ids::JobId;
use crate::model::named;
use crate::model::node::{Avoided, Enforcement, Facts, NodeRecord, NodeState, Presence, StuckTask, Window};
use crate::model::outcome::Reason;
use crate::model::policy::Measure;
use crate::model::pool::{Allocation, Pool, Provider};
use crate::model::state::{Counts, State};
use crate::model::time::Timestamp;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct JobView {
    pub id: JobId,
    pub name: String,
    pub user: String,
    pub state: State,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub tasks: Counts,
    pub avoids: Vec<Avoided>,
    pub output_pruned: bool,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub priority: i32,
    /// Why its next task has not started.
    #[serde(deserialize_with = "named::none_if_unknown")]
    pub reason: Option<WaitReason>,
}

/// A task with its latest attempt.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TaskView {
    pub job: JobId,
    pub index: u32,
    pub state: State,
    pub node: Option<String>,
    pub attempts: u32,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    #[serde(deserialize_with = "named::none_if_unknown")]
    pub reason: Option<Reason>,
    pub error: Option<String>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub cpu_seconds: Option<f64>,
    pub peak_mem: Option<i64>,
    /// Only for a task with several.
    pub nodes: Vec<String>,
    /// Its line in a sweep, or its row by column.
    pub item: Option<String>,
    pub row: Option<BTreeMap<String, String>>,
}

/// What a job's ended attempts used.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct Consumption {
    pub attempts: u64,
    pub mean_cpus: f64,
    pub peak_mem: u64,
    pub longest_seconds: f64,
}

impl TaskView {
    pub fn unstarted(job: JobId, index: u32, state: State, attempts: u32) -> Self {
        Self {
            job,
            index,
            state,
            node: None,
            attempts,
            exit_code: None,
            signal: None,
            reason: None,
            error: None,
            started_at: None,
            finished_at: None,
            cpu_seconds: None,
            peak_mem: None,
            nodes: Vec::new(),
            item: None,
            row: None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeView {
    pub name: String,
    pub state: NodeState,
    pub reason: Option<String>,
    pub cpus: u64,
    pub cpus_used: u64,
    pub mem: u64,
    pub mem_used: u64,
    pub gpus: u32,
    pub gpus_used: f64,
    pub resources: BTreeMap<String, u64>,
    pub resources_used: BTreeMap<String, u64>,
    pub facts: Facts,
    pub reserved_for: Option<String>,
    /// The one user that it can serve, because its agent is not root's.
    pub only_for: Option<String>,
    pub maintenance: Option<Window>,
    pub labels: BTreeMap<String, String>,
    /// Tasks that have ended but left a process that cannot be killed.
    pub stuck_tasks: u32,
    pub stuck: Vec<StuckTask>,
    pub enforcement: Enforcement,
    pub confines_cpus: bool,
    pub confines_gpus: bool,
    /// When it last joined or was lost.
    pub since: Timestamp,
}

impl From<NodeRecord> for NodeView {
    fn from(record: NodeRecord) -> Self {
        let state = record.state();
        let NodeRecord {
            spec, used, since, presence, drain, health_failure, bench, stuck, window, reserved_for, ..
        } = record;
        let maintenance = window.as_ref().filter(|window| window.begun).map(|window| match window.reason.as_str() {
            "" => "maintenance".into(),
            reason => reason.to_owned(),
        });
        let reason = match presence {
            Presence::Present => drain
                .filter(|reason| !reason.is_empty())
                .or(maintenance)
                .or(health_failure.map(|health_failure| format!("health check: {health_failure}")))
                .or(bench),
            Presence::Away => Some("out of contact; its lease has not ended yet".into()),
            Presence::Gone => Some("shut down, or out of contact beyond its lease".into()),
        };
        Self {
            name: spec.name,
            state,
            reason,
            cpus: spec.capacity.cpus,
            cpus_used: used.resources.cpus,
            mem: spec.capacity.mem,
            mem_used: used.resources.mem,
            gpus: spec.gpus,
            gpus_used: used.gpu_total().count(),
            resources_used: used.counted.into_iter().filter(|(name, _)| spec.resources.contains_key(name)).collect(),
            resources: spec.resources,
            facts: spec.facts,
            reserved_for,
            only_for: spec.unprivileged,
            maintenance: window,
            confines_gpus: spec.confines_gpus,
            labels: spec.labels,
            stuck_tasks: stuck.len() as u32,
            stuck,
            enforcement: spec.enforcement,
            confines_cpus: spec.confines_cpus,
            since,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeTask {
    pub job: JobId,
    pub name: String,
    pub user: String,
    pub index: u32,
    pub started_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StatusView {
    pub pid: u32,
    pub version: String,
    pub started_at: Timestamp,
    pub listen: String,
    pub nodes: NodeTotals,
    pub queue: QueueTotals,
    pub problems: Vec<String>,
    pub actors: Vec<ActorView>,
}

/// The resources are those of nodes that are not lost.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct NodeTotals {
    pub states: BTreeMap<NodeState, u64>,
    pub cpus: u64,
    pub cpus_used: u64,
    pub mem: u64,
    pub mem_used: u64,
    pub gpus: u64,
    pub gpus_used: f64,
    pub stuck_tasks: u64,
}

/// Over unfinished jobs.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct QueueTotals {
    pub jobs: u64,
    pub tasks: Counts,
}

/// One actor's mailbox, or the sum over all actors of one kind.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ActorView {
    pub name: String,
    /// How many actors are summed up here.
    pub count: u64,
    pub depth: u64,
    pub handled: u64,
    pub wait_p99_us: u64,
    pub handle_p99_us: u64,
    /// The share of the time spent in handlers.
    pub busy: f64,
    pub restarts: u64,
    /// Of a sum, the actor with the slowest recent message.
    pub worst: Option<WorstActor>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct WorstActor {
    pub name: String,
    /// That message's wait and handler time together.
    pub latency_us: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TokenView {
    pub id: String,
    pub kind: TokenKind,
    pub user: Option<String>,
    pub tasks_only: bool,
    pub created_at: Timestamp,
    /// How many last joined with it.
    pub nodes: u64,
}

/// A user's standing in fair share, or with no user an account's.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ShareView {
    pub account: Option<String>,
    pub user: Option<String>,
    pub weight: f64,
    /// The part of the cluster that the weights give it, beside those who have work now.
    pub share: f64,
    /// Its part of the decayed usage of all.
    pub usage: f64,
    /// Decayed, like the next two.
    pub cpu_seconds: f64,
    pub mem_byte_seconds: f64,
    pub gpu_seconds: f64,
    pub running_cpus: u64,
    pub running_gpus: f64,
    /// Whether it has work that could use a slot.
    pub waiting: bool,
}

/// The totals of a user or of an account.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UsageView {
    pub user: Option<String>,
    pub account: Option<String>,
    pub attempts: u64,
    pub cpu_seconds: f64,
    pub mem_byte_seconds: f64,
    pub gpu_seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LimitView {
    /// Such as "user ada".
    pub scope: String,
    /// None for a counted resource.
    pub limit: Option<Measure>,
    pub used: f64,
    pub most: f64,
    /// Set by `dunlin limit`, not by the configuration.
    pub capped: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PartitionView {
    pub name: String,
    pub default: bool,
    pub nodes: u64,
    pub cpus: u64,
    pub cpus_used: u64,
    pub gpus: u64,
    pub default_time_seconds: Option<f64>,
    pub max_time_seconds: Option<f64>,
    pub default_mem: Option<u64>,
    /// With neither of these two, it is open to all.
    pub users: Option<Vec<String>>,
    pub accounts: Option<Vec<String>>,
    pub preemptible: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PoolView {
    pub name: String,
    pub provider: Provider,
    pub time_seconds: u64,
    pub max: u32,
    pub removed: bool,
    /// In a row, and the last of them.
    pub failures: u32,
    pub trouble: Option<String>,
    pub allocations: Vec<Allocation>,
}

impl From<Pool> for PoolView {
    fn from(Pool { settings, allocations, failures, trouble, listing_trouble, is_removed, .. }: Pool) -> Self {
        let trouble = trouble.or(listing_trouble);
        let (name, provider, time_seconds, max) =
            (settings.name, settings.provider, settings.time.as_secs(), settings.most);
        Self { name, provider, time_seconds, max, removed: is_removed, failures, trouble, allocations }
    }
}
