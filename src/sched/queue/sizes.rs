//! Jobs whose tasks differ in memory. Such a job has the shape of its next task, and keeps it while others nearby are alike.

use super::Queue;
use super::job::Job;
use crate::model::ids::{JobId, Position};
use crate::model::resources::Resources;
use crate::model::task_map::{TaskRange, TaskStatus};

/// Alike tasks may go ahead of this many others.
const WINDOW: usize = 64;
/// And any task ahead of this many that fit on no node.
const MOST_SKIPPED: usize = 16_384;

#[derive(Debug, Default)]
pub struct Lineup {
    from: Position,
    /// How many of the waiting tasks in the window have the job's present shape.
    pub alike: u32,
}

impl Job {
    fn alike_tasks(&self) -> impl Iterator<Item = (Position, TaskStatus)> {
        let window = self.tasks.unplaced_from(self.lineup.from).take(WINDOW);
        window.filter(|(position, status)| self.memory_of(*position, *status) == self.need.resources.mem)
    }

    pub fn memory_of(&self, position: Position, status: TaskStatus) -> u64 {
        self.definition.spec.memory_of(position, status.counts.enlargements)
    }

    pub fn next_unplaced(&self) -> Option<TaskRange> {
        match self.definition.spec.varies_in_memory() {
            true => {
                self.alike_tasks().next().map(|(position, status)| TaskRange { span: position..position + 1, status })
            }
            false => self.tasks.first_unplaced(),
        }
    }

    pub fn count_alike(&mut self) {
        if self.definition.spec.varies_in_memory() {
            self.lineup.alike = self.alike_tasks().count() as u32;
        }
    }
}

impl Queue {
    /// Whether some node, and the job's limits, could ever give a task this much.
    pub(super) fn could_have_memory(&self, job: &Job, mem: u64) -> bool {
        let (shape, resources) = (&self.shapes[job.entry.shape].shape, Resources { mem, ..job.need.resources });
        let mut nodes = self.members.values().filter(|member| shape.allows(member.record.id));
        self.quotas.hopeless(&job.draws, resources).is_none()
            && nodes.any(|member| member.site.capacity.resources.covers(resources))
    }

    /// The new shape comes later, since whoever calls may be going through the present one's jobs.
    pub(super) fn review_lineup(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if job.definition.spec.varies_in_memory()
            && job.tasks.unplaced() > 0
            && (job.lineup.alike == 0 || !self.could_have_memory(job, job.need.resources.mem))
        {
            self.misshapen.insert(id);
        }
    }

    /// Gives the job the need of its first waiting task that could ever run, or else that of the smallest.
    pub(super) fn line_up(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let mut smallest: Option<(Position, u64)> = None;
        let looked_at = if job.definition.spec.varies_in_memory() { MOST_SKIPPED } else { 0 };
        for (position, status) in job.tasks.unplaced_from(0).take(looked_at) {
            let mem = job.memory_of(position, status);
            if smallest.is_none_or(|(_, unfit)| mem < unfit) {
                smallest = Some((position, mem));
                if self.could_have_memory(job, mem) {
                    break;
                }
            }
        }
        let job = self.job_mut(id);
        (job.lineup.from, job.need.resources.mem) = smallest.unwrap_or((0, job.need.resources.mem));
    }
}
