//! What listings show. These types are also the `--json` output, so their field names are fixed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::ids::JobId;
use crate::model::node::{Avoided, Enforcement, NodeRecord, NodeState, Presence, StuckTask};
use crate::model::outcome::Reason;
use crate::model::state::{Counts, State};
use crate::model::time::Timestamp;

#[derive(Debug, Clone, Serialize, Deserialize)]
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
}

/// A task with its latest attempt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskView {
    pub job: JobId,
    pub index: u32,
    pub state: State,
    pub node: Option<String>,
    pub attempts: u32,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub reason: Option<Reason>,
    pub error: Option<String>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub cpu_seconds: Option<f64>,
    pub peak_mem: Option<i64>,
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
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeView {
    pub name: String,
    pub state: NodeState,
    pub reason: Option<String>,
    pub cpus: u64,
    pub cpus_used: u64,
    pub mem: u64,
    pub mem_used: u64,
    pub gpus: u32,
    pub resources: BTreeMap<String, u64>,
    pub labels: BTreeMap<String, String>,
    /// Tasks that have ended but left a process that cannot be killed.
    pub stuck_tasks: u32,
    pub stuck: Vec<StuckTask>,
    pub enforcement: Enforcement,
    pub confines_cpus: bool,
    /// When it last joined or was lost.
    pub since: Timestamp,
}

impl From<NodeRecord> for NodeView {
    fn from(record: NodeRecord) -> Self {
        let state = record.state();
        let NodeRecord { spec, used, since, presence, drain, ailment, bench, stuck, .. } = record;
        let reason = match presence {
            Presence::Present => drain
                .filter(|reason| !reason.is_empty())
                .or(ailment.map(|ailment| format!("health check: {ailment}")))
                .or(bench),
            Presence::Away => Some("out of contact; its lease has not ended yet".into()),
            Presence::Gone => Some("shut down, or out of contact beyond its lease".into()),
        };
        Self {
            name: spec.name,
            state,
            reason,
            cpus: spec.capacity.cpus,
            cpus_used: used.cpus,
            mem: spec.capacity.mem,
            mem_used: used.mem,
            gpus: spec.gpus,
            resources: spec.resources,
            labels: spec.labels,
            stuck_tasks: stuck.len() as u32,
            stuck,
            enforcement: spec.enforcement,
            confines_cpus: spec.confines_cpus,
            since,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeTask {
    pub job: JobId,
    pub name: String,
    pub index: u32,
    pub started_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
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
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NodeTotals {
    pub states: BTreeMap<NodeState, u64>,
    pub cpus: u64,
    pub cpus_used: u64,
    pub mem: u64,
    pub mem_used: u64,
    pub stuck_tasks: u64,
}

/// Over unfinished jobs.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct QueueTotals {
    pub jobs: u64,
    pub tasks: Counts,
}

/// One actor's mailbox, or the sum over all actors of one kind.
#[derive(Debug, Clone, Serialize, Deserialize)]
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorstActor {
    pub name: String,
    /// That message's wait and handler time together.
    pub latency_us: u64,
}
