//! What the cluster knows of a node.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::features::Features;
use super::ids::{Digest, JobId, NodeId};
use super::named::{self, named_record};
use super::need::{Amount, Counted, WHOLE_GPU};
use super::resources::Resources;
use super::state::named_enum;
use super::time::Timestamp;
use super::{Invalid, invalid, limits, protocol_2};

/// What an Agent says about its host.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct NodeSpec {
    pub name: String,
    pub capacity: Resources,
    pub gpus: u32,
    pub resources: Counted,
    pub labels: BTreeMap<String, String>,
    pub simulated: bool,
    pub enforcement: Enforcement,
    /// Whether each task is kept to CPUs of its own.
    pub confines_cpus: bool,
    /// Whether each task is kept from the GPUs that are not its own.
    pub confines_gpus: bool,
    pub facts: Facts,
    /// The user that the Agent runs as, unless that is root. It can run no other user's tasks.
    pub unprivileged: Option<String>,
    /// When it will leave, as one in an allocation must.
    pub expires_at: Option<Timestamp>,
    /// What its version of dunlin can do.
    #[serde(default, deserialize_with = "protocol_2::absent")]
    pub features: Features,
}

named_record!(NodeSpec, named::deserialize);

/// What an Agent finds out by itself. Its JSON is the stored form.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Facts {
    pub arch: String,
    pub kernel: String,
    /// The distribution and its version, as in `Debian 12`.
    pub os: String,
    pub cpu_model: String,
    pub gpu_model: String,
    /// Of its smallest GPU.
    pub gpu_mem: u64,
}

impl NodeSpec {
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.capacity.cpus > u32::MAX.into() || self.capacity.mem > i64::MAX as u64 {
            invalid!("no machine has {}", self.capacity);
        }
        if self.gpus > limits::GPUS_PER_NODE {
            invalid!("a node may have {} GPUs at most", limits::GPUS_PER_NODE);
        }
        self.resources.keys().try_for_each(|name| validate_word("a resource's name", name))?;
        validate_name(&self.name)
    }

    pub fn amount(&self) -> Amount {
        Amount { resources: self.capacity, gpus: vec![WHOLE_GPU; self.gpus as usize], counted: self.resources.clone() }
    }
}

/// Names appear in host lists and as folder names, so they keep to what host names allow.
pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

pub fn validate_name(name: &str) -> Result<(), Invalid> {
    validate_word("a node's name", name)
}

/// A user's name may have more, such as the `@` and the space of a directory service's.
pub fn validate_user(name: &str) -> Result<(), Invalid> {
    if name.is_empty()
        || name.len() > 256
        || name.starts_with('@')
        || name.trim() != name
        || name.contains(char::is_control)
    {
        invalid!("{name:?} is not a user's name");
    }
    Ok(())
}

pub fn validate_word(what: &str, name: &str) -> Result<(), Invalid> {
    if name.len() > super::limits::NODE_NAME_BYTES
        || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !name.chars().all(is_name_char)
    {
        invalid!("{what} starts with a letter or digit, and goes on with those, '-', '_' or '.': {name:?}");
    }
    Ok(())
}

named_enum!(
    /// How a node enforces memory limits.
    #[derive(Default)]
    Enforcement { #[default] Watch = "watch", CgroupV1 = "cgroup-v1", CgroupV2 = "cgroup-v2" }
);

/// A task that has ended, but left a process that cannot be killed. It still holds its resources.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StuckTask {
    pub job: JobId,
    pub index: u32,
    pub resources: Resources,
    #[serde(default)]
    pub gpus: Vec<u32>,
    pub pid: i32,
    /// Where in the kernel it waits.
    pub wchan: String,
    pub since: Timestamp,
}

/// A node that a job keeps away from, because its tasks fail there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Avoided {
    pub node: String,
    pub cause: String,
}

/// A time for which a node is to be free of tasks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Window {
    pub from: Timestamp,
    /// None is until it is resumed.
    pub until: Option<Timestamp>,
    pub reason: String,
    /// It has begun, and is why the node is drained.
    pub begun: bool,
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
#[serde(remote = "Self")]
pub struct NodeRecord {
    pub id: NodeId,
    pub spec: NodeSpec,
    /// The key that the node enrolled with.
    pub key: Digest,
    /// The token that it last joined with. None for the server's own user.
    pub token: Option<Digest>,
    /// Changes whenever its Agent restarts.
    pub instance: i64,
    /// Names the lock that its Agent holds.
    pub lock_id: Digest,
    /// The longest that it may be holding.
    pub lease: Duration,
    pub presence: Presence,
    /// When `presence` last changed.
    pub since: Timestamp,
    /// The reason, possibly empty, while it is drained.
    pub drain: Option<String>,
    pub window: Option<Window>,
    /// The one user whose tasks it takes.
    pub reserved_for: Option<String>,
    /// What its health check says, while that fails.
    pub health_failure: Option<String>,
    /// Why it is benched.
    pub bench: Option<String>,
    /// Removed by the admin, and remembered only until its lease ends.
    pub removed: bool,
    /// By tasks, stuck ones included.
    pub used: Amount,
    pub stuck: Vec<StuckTask>,
}

named_record!(NodeRecord, named::strict::deserialize);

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
        self.drain.is_some() || self.health_failure.is_some() || self.window.as_ref().is_some_and(|window| window.begun)
    }

    /// Stuck ones do not count: they may never go.
    pub fn has_tasks(&self) -> bool {
        self.used.resources.cpus > self.held_by_stuck().resources.cpus
    }

    pub fn held_by_stuck(&self) -> Amount {
        held_by_stuck(&self.stuck, self.spec.capacity, self.spec.gpus)
    }
}

/// What these tasks hold of a node with this capacity and this many GPUs.
pub fn held_by_stuck(stuck: &[StuckTask], capacity: Resources, gpus: u32) -> Amount {
    let held = stuck.iter().fold(Resources::default(), |sum, task| sum.plus(task.resources));
    let devices: Vec<u32> = stuck.iter().flat_map(|task| task.gpus.iter().copied()).filter(|at| *at < gpus).collect();
    let resources = Resources { cpus: held.cpus.min(capacity.cpus), mem: held.mem.min(capacity.mem) };
    Amount { resources, ..Amount::of_devices(&devices, WHOLE_GPU) }
}
