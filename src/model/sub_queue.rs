//! How the scheduler groups jobs: into sub-queues while they wait, and into run queues on a node.

use std::cmp::Reverse;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::{JobId, ShapeId, ShareId};
use super::spec::JobDefinition;

/// Jobs of an earlier tier go first, whatever their owners have used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Tier {
    /// An admin has given the job this priority.
    Admin(Reverse<i32>),
    Ordinary,
    /// These jobs preempt nothing. A job that a preemptible task has submitted is among them: otherwise it would preempt
    /// that task, which would run again and submit it again.
    Preemptible,
}

impl Tier {
    pub fn of(job: &JobDefinition) -> Self {
        if job.spec.admin_priority > 0 {
            Self::Admin(Reverse(job.spec.admin_priority))
        } else if job.spec.preemptible || job.environment.is_from_preemptible() {
            Self::Preemptible
        } else {
            Self::Ordinary
        }
    }

    pub fn has_fair_share(self) -> bool {
        !matches!(self, Self::Admin(_))
    }
}

/// One user's jobs of one shape, under one account and in one tier. They count against the same quotas and fit the same
/// nodes, so if the first has no room, the others have none either.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SubQueue {
    pub shape: ShapeId,
    pub tier: Tier,
    pub share: ShareId,
}

/// Tasks with the same key can use each other's slots, and share a run queue on each node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunQueueKey {
    pub sub_queue: SubQueue,
    pub time_limit: Option<Duration>,
    /// Set for a job that shares slots with no other, because it limits how many of its tasks may run or fail.
    pub only_job: Option<JobId>,
}
