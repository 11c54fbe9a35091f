//! What users hold and have used: their quotas, their fair share, and the output that waits for room in a quota.

use std::collections::BTreeSet;

use super::quotas::{QuotaIds, Quotas};
use super::shares::Shares;
use crate::model::ids::{JobId, NodeId, ShareId};
use crate::model::need::{Amount, Gpus};
use crate::model::policy::Measure;
use crate::model::time::Timestamp;
use crate::model::usage::Load;

pub struct Accounting {
    pub quotas: Quotas,
    pub shares: Shares,
    /// Nodes that have been told to keep a job's output back.
    output_holds: BTreeSet<(JobId, NodeId)>,
}

/// What one slot costs, and whom.
#[derive(Debug)]
pub struct SlotCost {
    pub quotas: QuotaIds,
    pub share: ShareId,
    /// What it takes of its node. After a restart, the devices are unknown until the node's inventory.
    pub slot: Amount,
    /// The GPUs that the job has asked for. An exclusive task may have more.
    pub asked_gpus: Gpus,
}

impl SlotCost {
    pub fn load(&self) -> Load {
        Load::new(self.slot.resources, Gpus(self.asked_gpus.0 + self.further_gpus()))
    }

    fn further_gpus(&self) -> u32 {
        self.slot.gpu_total().0.saturating_sub(self.asked_gpus.0)
    }
}

impl Accounting {
    pub fn new(quotas: Quotas, shares: Shares) -> Self {
        Self { quotas, shares, output_holds: BTreeSet::new() }
    }

    /// A negative count gives slots back.
    pub fn charge(&mut self, cost: &SlotCost, slots: i64, now: Timestamp) {
        if slots == 0 {
            return;
        }
        self.quotas.hold(&cost.quotas, cost.slot.resources, slots);
        if cost.further_gpus() > 0 {
            self.quotas.add(&cost.quotas, Measure::Gpus, slots * i64::from(cost.further_gpus()));
        }
        self.shares.hold(cost.share, cost.load(), slots, now);
    }

    /// Returns false if the node holds that output back already.
    pub fn hold_output(&mut self, job: JobId, node: NodeId) -> bool {
        self.output_holds.insert((job, node))
    }

    pub fn is_output_held(&self, job: JobId) -> bool {
        self.output_holds.range((job, NodeId(0))..).next().is_some_and(|(held, _)| *held == job)
    }

    pub fn jobs_with_held_output(&self) -> BTreeSet<JobId> {
        self.output_holds.iter().map(|(job, _)| *job).collect()
    }

    pub fn take_output_holds(&mut self) -> BTreeSet<(JobId, NodeId)> {
        std::mem::take(&mut self.output_holds)
    }

    pub fn forget_output_holds_on(&mut self, node: NodeId) {
        self.output_holds.retain(|(_, holder)| *holder != node);
    }
}
