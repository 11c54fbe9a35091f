//! The unfinished jobs, and those that have finished since the last batch.
//!
//! `set_tasks` is the one function that changes a task's state. It notes what must follow: the job is settled again,
//! its dependants hear of it, and the change goes into the next batch.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::job::Job;
use crate::messages::batch::Change;
use crate::model::environment::Environment;
use crate::model::ids::{Fence, JobId, Position};
use crate::model::target::Selection;
use crate::model::task_map::{TaskMap, TaskStatus};
use crate::model::time::Timestamp;

#[derive(Default)]
pub struct JobTable {
    jobs: FxHashMap<JobId, Box<Job>>,
    unsettled: Vec<JobId>,
    unsaved: Vec<JobId>,
    /// Tasks that have ended, or have been queued again after their end.
    ended: Vec<(JobId, Range<Position>)>,
    /// Jobs that have reached their `--max-failures`, and what is left to cancel of each.
    failing: BTreeMap<JobId, Selection>,
    /// Their owner has been given nodes, or their next task needs other memory.
    needing_new_shape: BTreeSet<JobId>,
    environments: HashSet<Arc<Environment>>,
    /// Environments that no job has are dropped when there are this many.
    environment_limit: usize,
}

impl Index<JobId> for JobTable {
    type Output = Job;

    fn index(&self, id: JobId) -> &Job {
        self.get(id).expect("a job stays in the table while anything refers to it")
    }
}

impl IndexMut<JobId> for JobTable {
    fn index_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a job stays in the table while anything refers to it")
    }
}

impl JobTable {
    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|job| &**job)
    }

    pub fn contains(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().map(|job| &**job)
    }

    pub fn insert(&mut self, mut job: Job) {
        let id = job.id();
        job.marks.stored_output_bytes = job.output_bytes;
        if job.spec().varies_in_memory() {
            self.needing_new_shape.insert(id);
        }
        self.jobs.insert(id, Box::new(job));
        self.touch(id);
    }

    /// Returns the job's tasks as they ended.
    pub fn remove(&mut self, id: JobId) -> Option<TaskMap> {
        self.needing_new_shape.remove(&id);
        self.jobs.remove(&id).map(|job| job.tasks)
    }

    /// The span must lie within the array, or begin at its end.
    pub fn set_tasks(&mut self, id: JobId, span: Range<Position>, status: TaskStatus) {
        let tasks = &mut self.touch(id).tasks;
        let unfinished = tasks.counts().unfinished();
        tasks.set(span.clone(), status);
        if tasks.counts().unfinished() != unfinished {
            self.ended.push((id, span));
        }
    }

    /// The job, to be changed in a way that its place in the order or its stored record may depend on.
    pub fn touch(&mut self, id: JobId) -> &mut Job {
        let job = self.jobs.get_mut(&id).expect("a job stays in the table while anything refers to it");
        if !std::mem::replace(&mut job.marks.is_unsettled, true) {
            self.unsettled.push(id);
        }
        if !std::mem::replace(&mut job.marks.is_unsaved, true) {
            self.unsaved.push(id);
        }
        job
    }

    /// The job, for one of its gangs to be added, changed or removed.
    pub fn touch_gang(&mut self, id: JobId, fence: Fence) -> &mut Job {
        let job = self.touch(id);
        job.marks.changed_gangs.insert(fence);
        job
    }

    /// To be called when a job has been closed or held as a whole, which changes its state although no task has changed.
    pub fn note_new_intake(&mut self, id: JobId) {
        self.touch(id).marks.has_new_intake = true;
        self.ended.push((id, 0..1));
    }

    /// The jobs that have been touched since the last call.
    pub fn take_unsettled(&mut self) -> Vec<JobId> {
        let mut ids = std::mem::take(&mut self.unsettled);
        ids.retain(|id| self.jobs.get_mut(id).is_some_and(|job| std::mem::take(&mut job.marks.is_unsettled)));
        ids
    }

    pub fn take_ended(&mut self) -> Vec<(JobId, Range<Position>)> {
        std::mem::take(&mut self.ended)
    }

    pub fn mark_failing(&mut self, rest: Selection) {
        self.failing.entry(rest.job).or_insert(rest);
    }

    pub fn next_failing(&mut self) -> Option<Selection> {
        self.failing.pop_first().map(|(_, rest)| rest)
    }

    pub fn mark_for_new_shape(&mut self, id: JobId) {
        self.needing_new_shape.insert(id);
    }

    pub fn next_needing_new_shape(&mut self) -> Option<JobId> {
        self.needing_new_shape.pop_first()
    }

    pub fn is_behind(&self) -> bool {
        !self.failing.is_empty() || !self.needing_new_shape.is_empty()
    }

    /// Keeps one copy of an environment, however many jobs have it.
    pub fn share_environment(&mut self, environment: Environment) -> Arc<Environment> {
        if let Some(known) = self.environments.get(&environment) {
            return known.clone();
        }
        if self.environments.len() >= self.environment_limit {
            self.environments.retain(|known| Arc::strong_count(known) > 1);
            self.environment_limit = 2 * self.environments.len() + 16;
        }
        let shared = Arc::new(environment);
        self.environments.insert(shared.clone());
        shared
    }

    /// Adds what has changed to a batch. Returns the jobs that have finished, which must be removed.
    pub fn take_changes(&mut self, now: Timestamp, changes: &mut Vec<Change>) -> Vec<JobId> {
        let mut ids = std::mem::take(&mut self.unsaved);
        ids.sort_unstable();
        ids.retain(|id| self.jobs.get_mut(id).is_some_and(|job| save(job, now, changes)));
        ids
    }
}

/// Returns whether the job has finished.
fn save(job: &mut Job, now: Timestamp, changes: &mut Vec<Change>) -> bool {
    let (id, before, has_finished) = (job.id(), changes.len(), job.has_finished());
    job.marks.is_unsaved = false;
    changes.extend(job.tasks.take_changes().map(|(first, range)| Change::Range { job: id, first, range }));
    for fence in std::mem::take(&mut job.marks.changed_gangs) {
        changes.push(Change::Gang(id, fence, job.gangs.get(&fence).cloned().map(Box::new)));
    }
    if std::mem::take(&mut job.marks.has_new_intake) || changes.len() > before {
        let (spec, counts, started_at) = (job.spec(), job.tasks.counts(), job.started_at);
        let finished_at = has_finished.then_some(now);
        changes.push(Change::Progress { job: id, state: spec.state(counts), counts, started_at, finished_at });
        if has_finished && (spec.on_end.is_some() || spec.has_logs()) {
            changes.push(Change::Notice(id, now, None));
        }
    }
    let captured = job.output_bytes - std::mem::replace(&mut job.marks.stored_output_bytes, job.output_bytes);
    if captured > 0 {
        changes.push(Change::Captured(id, captured));
    }
    has_finished
}
