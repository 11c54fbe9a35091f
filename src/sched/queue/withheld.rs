//! What a node cannot offer although no slot holds it: memory that is in use without a reservation, and GPUs that are lost.
//! And what becomes of a job whose task was evicted because such memory ran out.

use super::Queue;
use crate::messages::shard::ToShard;
use crate::model::ids::{JobId, NodeId};
use crate::model::memory::MemoryUse;
use crate::model::need::{Amount, WHOLE_GPU};
use crate::model::resources::Resources;
use crate::model::units::format_size;

/// An evicted task may not have reached its peak, so its job reserves this many times what it had.
const GROWTH: u64 = 2;

/// As the node has last reported it.
#[derive(Debug, Default)]
pub struct Withheld {
    pub memory: MemoryUse,
    lost_gpus: Vec<u32>,
    /// What is charged to the node for them.
    charge: Amount,
}

impl Queue {
    pub(super) fn on_memory(&mut self, node: NodeId, memory: MemoryUse) {
        self.member_mut(node).withheld.memory = memory;
        self.tell_whether_open(node);
        if self.charge_withheld(node) {
            self.reconsider(node);
        }
    }

    pub(super) fn on_lost_gpus(&mut self, node: NodeId, mut lost: Vec<u32>) {
        let member = self.member_mut(node);
        lost.retain(|gpu| *gpu < member.record.spec.gpus);
        member.withheld.lost_gpus = lost;
        self.charge_withheld(node);
    }

    /// What the job's tasks use on the node beyond their slots.
    pub(super) fn unreserved_memory(&self, id: JobId, node: NodeId) -> u64 {
        let used = self.members[&node].withheld.memory.by_job.get(&id).copied().unwrap_or(0);
        used.saturating_sub(self.reserved_memory(id, node).unwrap_or(u64::MAX))
    }

    fn reserved_memory(&self, id: JobId, node: NodeId) -> Option<u64> {
        let holding = self.jobs.get(&id)?.holding(node);
        (holding.slots > 0).then(|| holding.each.times(holding.slots).mem)
    }

    /// Brings the node's charge up to date. Returns whether it has changed.
    pub(super) fn charge_withheld(&mut self, node: NodeId) -> bool {
        let member = &self.members[&node];
        let mem =
            member.withheld.memory.beyond(|id| self.reserved_memory(id, node)).min(member.site.capacity.resources.mem);
        let new = Amount {
            resources: Resources { cpus: 0, mem },
            ..Amount::of_devices(&member.withheld.lost_gpus, WHOLE_GPU)
        };
        let member = self.member_mut(node);
        let old = std::mem::replace(&mut member.withheld.charge, new.clone());
        if new == old {
            return false;
        }
        member.site.used.add(&new);
        member.site.used.remove(&old);
        self.tell_shard(node, |link| ToShard::Charge(link, new));
        self.tell_shard(node, |link| ToShard::Release(link, old));
        self.changed_nodes.insert(node);
        self.unplannable.clear();
        self.disturb(node);
        self.worth_offering = true;
        true
    }

    /// A task of a job without `--mem` was evicted while using `peak` bytes. The job's tasks reserve memory from now on, so
    /// that the task waits for room instead of being evicted again. They still have no limit.
    pub(super) fn reserve_after_eviction(&mut self, id: JobId, peak: u64) {
        let job = &self.jobs[&id];
        let shape = &self.shapes[job.entry.shape].shape;
        let nth_largest = |size: fn(&super::Member) -> u64| {
            let nodes = self.members.values().filter(|member| member.admitted && member.could_run(shape));
            let mut sizes: Vec<u64> = nodes.map(size).collect();
            sizes.sort_unstable_by(|a, b| b.cmp(a));
            sizes.get(job.width() as usize - 1).copied().unwrap_or(0)
        };
        let usable =
            nth_largest(|member| member.site.capacity.resources.mem.saturating_sub(member.withheld.memory.left_behind));
        // If it had nearly all that files in memory leave, that is too little, and it must wait until they are gone.
        let most =
            if peak >= usable / 5 * 4 { nth_largest(|member| member.site.capacity.resources.mem) } else { usable };
        let mem = peak.saturating_mul(GROWTH).min(most).max(peak);
        if mem <= job.need.resources.mem || !self.could_have_memory(job, mem) {
            return;
        }
        self.drop_claims(id, 0);
        let job = self.job_mut(id);
        (job.need.resources.mem, job.assumed_mem) = (mem, mem);
        for node in self.jobs[&id].nodes().collect::<Vec<_>>() {
            let old = self.jobs[&id].holding(node);
            // Without slots, the holding takes the job's new size.
            self.change_holding(id, node, |holding| holding.slots = 0);
            self.change_holding(id, node, |holding| holding.slots = old.slots);
            let more = self.jobs[&id].holding(node).each.minus(old.each).times(old.slots);
            self.tell_shard(node, |link| ToShard::Charge(link, more.into()));
        }
        self.reshape(id);
    }

    /// For `doctor`: each node on which files in memory take a part that tasks could use.
    pub fn memory_left_behind(&self) -> Vec<String> {
        let nodes = self.members.values().filter(|member| member.admitted && member.withheld.memory.left_behind > 0);
        let describe = |member: &super::Member| {
            let MemoryUse { left_behind, files, .. } = &member.withheld.memory;
            let named =
                files.iter().map(|file| format!("; {} of {} takes {}", file.path, file.owner, format_size(file.bytes)));
            format!("{} on {}{}", format_size(*left_behind), member.record.spec.name, named.collect::<String>())
        };
        nodes.map(describe).collect()
    }

    /// For `doctor`.
    pub fn lost_gpus(&self) -> Vec<String> {
        let nodes = self.members.values().filter(|member| member.admitted && !member.withheld.lost_gpus.is_empty());
        nodes
            .map(|member| {
                format!(
                    "{} of {} on {}",
                    member.withheld.lost_gpus.len(),
                    member.record.spec.gpus,
                    member.record.spec.name
                )
            })
            .collect()
    }
}
