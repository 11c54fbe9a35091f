//! What the cluster knows of a node.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::{Digest, JobId, NodeId};
use super::resources::Resources;
use super::state::named_enum;
use super::time::Timestamp;
use super::{Invalid, invalid};

/// What an Agent says about its host.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSpec {
    pub name: String,
    pub capacity: Resources,
    pub gpus: u32,
    pub resources: BTreeMap<String, u64>,
    pub labels: BTreeMap<String, String>,
    pub simulated: bool,
    pub enforcement: Enforcement,
    /// Whether each task is kept to CPUs of its own.
    pub confines_cpus: bool,
}

impl NodeSpec {
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.capacity.cpus > u32::MAX.into() || self.capacity.mem > i64::MAX as u64 {
            invalid!("no machine has {}", self.capacity);
        }
        validate_name(&self.name)
    }
}

/// Names appear in host lists and as folder names, so they keep to what host names allow.
pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

pub fn validate_name(name: &str) -> Result<(), Invalid> {
    if name.len() > 253 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(is_name_char) {
        invalid!("a node's name starts with a letter or digit, and goes on with those, '-', '_' or '.': {name:?}");
    }
    Ok(())
}

named_enum!(
    /// How a node enforces memory limits.
    #[derive(Default)]
    Enforcement { #[default] Watch = "watch", CgroupV1 = "cgroup-v1", CgroupV2 = "cgroup-v2" }
);

/// A task that has ended, but left a process that cannot be killed. It still holds its resources.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StuckTask {
    pub job: JobId,
    pub index: u32,
    pub resources: Resources,
    pub pid: i32,
    /// Where in the kernel it waits.
    pub wchan: String,
    pub since: Timestamp,
}

/// A node that a job keeps away from, because its tasks fail there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Avoided {
    pub node: String,
    pub cause: String,
}

named_enum!(NodeState { Up = "up", Draining = "draining", Drained = "drained", Benched = "benched", Lost = "lost" });

named_enum!(
    /// How far the server can rely on a node.
    Presence {
        // Connected, and it has said what it runs.
        Present = "present",
        // Out of contact, but its lease may still let its tasks run.
        Away = "away",
        // Its lease has ended, or it said goodbye. Its tasks were taken back.
        Gone = "gone",
    }
);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub id: NodeId,
    pub spec: NodeSpec,
    /// The key that the node enrolled with.
    pub key: Digest,
    /// Changes whenever its Agent restarts.
    pub instance: i64,
    /// Names the lock that its Agent holds.
    pub seat: Digest,
    /// The longest that it may be holding.
    pub lease: Duration,
    pub presence: Presence,
    /// When `presence` last changed.
    pub since: Timestamp,
    /// The reason, possibly empty, while it is drained.
    pub drain: Option<String>,
    /// What its health check says, while that fails.
    pub ailment: Option<String>,
    /// Why it is benched.
    pub bench: Option<String>,
    /// Removed by the admin, and remembered only until its lease ends.
    pub removed: bool,
    /// By tasks, stuck ones included.
    pub used: Resources,
    pub stuck: Vec<StuckTask>,
}

impl NodeRecord {
    pub fn state(&self) -> NodeState {
        match (self.presence, self.is_drained()) {
            (Presence::Away | Presence::Gone, _) => NodeState::Lost,
            (Presence::Present, true) if self.has_tasks() => NodeState::Draining,
            (Presence::Present, true) => NodeState::Drained,
            (Presence::Present, false) if self.bench.is_some() => NodeState::Benched,
            (Presence::Present, false) => NodeState::Up,
        }
    }

    pub fn is_drained(&self) -> bool {
        self.drain.is_some() || self.ailment.is_some()
    }

    /// Stuck ones do not count: they may never go.
    pub fn has_tasks(&self) -> bool {
        self.used.cpus > self.held_by_stuck().cpus
    }

    pub fn held_by_stuck(&self) -> Resources {
        let (held, capacity) =
            (self.stuck.iter().fold(Resources::default(), |sum, task| sum.plus(task.resources)), self.spec.capacity);
        Resources { cpus: held.cpus.min(capacity.cpus), mem: held.mem.min(capacity.mem) }
    }
}
