//! What matching looks at in a job.

use std::sync::Arc;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use serde::{Deserialize, Serialize};

use super::ids::{NodeId, ShapeId};
use super::need::Need;
use super::sub_queue::RunQueueKey;
use super::time::Timestamp;

/// What a task needs, and where it may run. The length of its time limit is left out, since jobs that are otherwise
/// alike often differ in it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Shape {
    pub id: ShapeId,
    pub need: Need,
    /// How many nodes a task needs.
    pub width: u32,
    /// The ids of the nodes that are in the job's partition, meet its requirement, and serve its owner.
    pub nodes: Arc<FixedBitSet>,
    /// Nodes on which the job's tasks keep failing.
    pub avoid: Vec<NodeId>,
    pub reuse: SlotReuse,
    pub is_preemptible: bool,
}

/// How a slot passes from one task to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SlotReuse {
    /// Each task is placed by itself, as one with GPUs or several nodes is.
    Never,
    /// The next task is granted when the last one has ended.
    Refill,
    /// The next task may be sent ahead, to wait on the node.
    Prefetch,
}

impl Shape {
    pub fn allows(&self, node: NodeId) -> bool {
        self.nodes.contains(node.0 as usize) && !self.avoid.contains(&node)
    }

    pub fn is_gang(&self) -> bool {
        self.width > 1
    }
}

/// What a slot is wanted for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SlotRequest {
    pub key: RunQueueKey,
    pub shape: Arc<Shape>,
}

impl SlotRequest {
    pub fn time_limit(&self) -> Option<Duration> {
        self.key.time_limit
    }
}

/// When a task that starts now has surely ended.
pub fn latest_end(time_limit: Option<Duration>, now: Timestamp) -> Timestamp {
    time_limit.map_or(Timestamp::NEVER, |limit| now.plus(limit))
}
