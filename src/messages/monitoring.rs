//! What `top`, `events` and the dashboard show. These types are also JSON that users read.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::ids::JobId;
use crate::model::node::NodeState;
use crate::model::outcome::Reason;
use crate::model::state::named_enum;
use crate::model::time::Timestamp;

named_enum!(EventKind {
    Submitted = "submitted",
    Started = "started",
    Held = "held",
    Released = "released",
    Edited = "edited",
    Retried = "retried",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
    NodeUp = "node-up",
    NodeDraining = "node-draining",
    NodeDrained = "node-drained",
    NodeBenched = "node-benched",
    NodeLost = "node-lost",
    NodeRemoved = "node-removed",
});

/// Something that has happened to a job or to a node.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct EventView {
    pub cursor: u64,
    pub at: Timestamp,
    pub kind: EventKind,
    pub job: Option<JobId>,
    /// The job's, until it is pruned.
    pub name: Option<String>,
    pub user: Option<String>,
    pub node: Option<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum EventStart {
    After(u64),
    /// With up to this many of the latest.
    Latest(u32),
}

named_enum!(
    /// How far back a history reaches.
    #[derive(Default)]
    Span { #[default] Minutes = "5m", Hour = "1h", Day = "24h" }
);

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct History {
    pub step_seconds: u64,
    /// How many points a server has that has run for long enough.
    pub capacity: usize,
    /// The oldest first.
    pub points: Vec<Point>,
}

/// One step of a history.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    /// Its end.
    pub at: Timestamp,
    /// Attempts in a second, like the next.
    pub succeeded: f64,
    pub failed: f64,
    /// On average.
    pub cpus_used: f64,
    /// At its end, like the next.
    pub cpus: u64,
    pub waiting_tasks: u64,
    /// From a job's submit to the start of its first task. Null if no job started.
    pub start_median_seconds: Option<f64>,
    pub start_worst_seconds: Option<f64>,
}

/// As little of a node as a map needs.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeLoad {
    pub name: String,
    pub state: NodeState,
    pub cpus: u64,
    pub cpus_used: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Timeline {
    /// Whether these are of an even sample of the tasks that have run, rather than of all.
    pub sampled: bool,
    pub attempts: Vec<AttemptSpan>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AttemptSpan {
    pub index: u32,
    pub attempt: u32,
    pub node: Option<String>,
    pub started_at: Timestamp,
    pub finished_at: Option<Timestamp>,
    pub reason: Option<Reason>,
}

/// Who the server takes a caller for.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Profile {
    /// Null for one who sees only what every user sees.
    pub user: Option<String>,
    pub admin: bool,
    /// On the server's host.
    pub home: Option<String>,
}

/// Where the HTTP server is.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HttpSite {
    /// Without a slash at its end.
    pub url: String,
    pub is_loopback: bool,
    /// Of a certificate that the server has signed itself.
    pub fingerprint: Option<String>,
}
