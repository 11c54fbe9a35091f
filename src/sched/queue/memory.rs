//! Jobs whose tasks do not all need the memory that the job was submitted with: sweeps with a size for each row, tasks that
//! get more after running out, and jobs without `--mem` whose task was evicted.
//!
//! Such a job has the shape of its next task, and keeps it while the tasks nearby are alike.

use super::Queue;
use super::parts::job::Job;
use super::parts::nodes::KnownNode;
use crate::model::ids::{JobId, Position};
use crate::model::resources::Resources;

/// A task may go ahead of this many that fit on no node.
const MOST_SKIPPED: usize = 16_384;
/// An evicted task may not have reached its peak, so its job reserves this many times what it had.
const GROWTH_AFTER_EVICTION: u64 = 2;

impl Queue {
    /// Whether some node, and the job's limits, could ever give a task this much.
    pub(super) fn could_have_memory(&self, job: &Job, mem: u64) -> bool {
        let (shape, resources) = (self.shape_of(job), Resources { mem, ..job.need.resources });
        self.accounting.quotas.never_allows(&job.quotas, resources).is_none()
            && self.nodes.iter().any(|node| shape.allows(node.record.id) && node.capacity().resources.covers(resources))
    }

    /// Whether the job has waiting tasks, but none that could start with its present shape.
    pub(super) fn needs_other_memory(&self, job: &Job) -> bool {
        job.spec().varies_in_memory()
            && job.tasks().unplaced() > 0
            && (job.startable() == 0 || !self.could_have_memory(job, job.need.resources.mem))
    }

    /// Gives the job the need of its first waiting task that could ever run, or else that of the smallest.
    pub(super) fn size_for_next_task(&mut self, id: JobId) {
        let job = &self.jobs[id];
        if !job.spec().varies_in_memory() {
            return;
        }
        let mut smallest: Option<(Position, u64)> = None;
        for (position, status) in job.tasks().unplaced_from(0).take(MOST_SKIPPED) {
            let mem = job.memory_of(position, status);
            if smallest.is_none_or(|(_, too_large)| mem < too_large) {
                smallest = Some((position, mem));
                if self.could_have_memory(job, mem) {
                    break;
                }
            }
        }
        let job = &mut self.jobs[id];
        (job.next_sized, job.need.resources.mem) = smallest.unwrap_or((0, job.need.resources.mem));
    }

    /// A task of a job without `--mem` was evicted while using `peak` bytes. The job's further tasks reserve memory, so
    /// that this one waits for room instead of being evicted again. They still have no limit.
    pub(super) fn reserve_after_eviction(&mut self, id: JobId, peak: u64) {
        let job = &self.jobs[id];
        // The most that each of a task's nodes could have.
        let most = |size: fn(&KnownNode) -> u64| {
            let nodes = self.nodes.iter().filter(|node| node.is_admitted() && node.could_run(self.shape_of(job)));
            let mut sizes: Vec<u64> = nodes.map(size).collect();
            sizes.sort_unstable_by(|a, b| b.cmp(a));
            sizes.get(job.spec().width() as usize - 1).copied().unwrap_or(0)
        };
        let usable = most(|node| node.capacity().resources.mem.saturating_sub(node.memory.left_behind));
        // If the task had nearly all that files in memory leave, that is too little, and it must wait until they are gone.
        let limit = if peak >= usable / 5 * 4 { most(|node| node.capacity().resources.mem) } else { usable };
        let mem = peak.saturating_mul(GROWTH_AFTER_EVICTION).min(limit).max(peak);
        if mem > job.need.resources.mem && self.could_have_memory(job, mem) {
            let job = &mut self.jobs[id];
            (job.need.resources.mem, job.assumed_mem) = (mem, mem);
            self.reshape(id);
            self.recall_job(id);
        }
    }
}
