//! What the cluster knows of a node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ids::{Digest, NodeId};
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
pub fn validate_name(name: &str) -> Result<(), Invalid> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if name.len() > 253 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(allowed) {
        invalid!("a node's name starts with a letter or digit, and goes on with those, '-', '_' or '.': {name:?}");
    }
    Ok(())
}

named_enum!(NodeState { Up = "up", Draining = "draining", Drained = "drained", Lost = "lost" });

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
    pub presence: Presence,
    /// When `presence` last changed.
    pub since: Timestamp,
    /// The reason, possibly empty, while it is drained.
    pub drain: Option<String>,
    /// Removed by the admin, and remembered only until its lease ends.
    pub removed: bool,
    /// By tasks, stuck ones included.
    pub used: Resources,
    pub stuck_tasks: u32,
}

impl NodeRecord {
    pub fn state(&self) -> NodeState {
        match (self.presence, &self.drain) {
            (Presence::Away | Presence::Gone, _) => NodeState::Lost,
            (Presence::Present, None) => NodeState::Up,
            (Presence::Present, Some(_)) if self.used.cpus > 0 => NodeState::Draining,
            (Presence::Present, Some(_)) => NodeState::Drained,
        }
    }
}
