//! Changing a job that is in the Queue. Each change makes a new revision of its definition.

use std::sync::Arc;

use super::Queue;
use crate::messages::batch::Change;
use crate::model::edit::Edit;
use crate::model::ids::{JobId, Position};
use crate::model::policy::Person;
use crate::model::spec::{JobDefinition, JobSpec};
use crate::model::target::Selection;
use crate::model::units::format_duration;
use crate::model::{Invalid, invalid};

/// Why no node could run the job as it is now, if that is so.
type Misfit = Option<String>;

impl Queue {
    /// `owner` is needed only for a change of partition or time.
    pub fn edit(&mut self, id: JobId, edit: &Edit, owner: &Person, by_admin: bool) -> Result<Misfit, Invalid> {
        if self.jobs.get(id).is_none_or(|job| job.has_finished()) {
            invalid!("job {id} has finished");
        }
        self.apply_edit(id, edit, owner, by_admin)
    }

    pub fn is_editable(&self, id: JobId, edit: &Edit) -> bool {
        let Some(job) = self.jobs.get(id) else { return false };
        !job.has_finished() && (!edit.changes_tasks() || job.tasks().placed_count() == 0)
    }

    /// Like `edit`, for a job whose selected tasks are about to be retried.
    pub fn fix(&mut self, tasks: &Selection, edit: &Edit, owner: &Person, by_admin: bool) -> Result<Misfit, Invalid> {
        let Some(job) = self.jobs.get(tasks.job) else { return Ok(None) };
        let counts = job.tasks().counts();
        if counts.failed + counts.cancelled == 0 {
            return Ok(None);
        }
        let leaves_some_out = tasks.positions.is_some() && counts.succeeded + 1 < counts.total;
        if leaves_some_out && edit.makes_tasks_alike(job.spec()) {
            invalid!(
                "a new command is for the job's other tasks too, and unlike the old one this names no value of its task; \
                 if that is meant, name the whole job, or else submit it as a job of its own"
            );
        }
        self.apply_edit(tasks.job, edit, owner, by_admin)
    }

    /// For a change that leaves the job's partition, and what its tasks do, as they are.
    pub(super) fn amend(&mut self, id: JobId, spec: JobSpec) {
        self.revise(id, spec, false).expect("only a move to another partition can be refused");
    }

    /// Fails if the job would move to a partition that is at its limit of queued work.
    pub(super) fn revise(&mut self, id: JobId, spec: JobSpec, changes_tasks: bool) -> Result<(), Invalid> {
        let job = &self.jobs[id];
        let (old, old_place) = (job.definition.clone(), (job.run_queue_key(), job.pending));
        let definition = Arc::new(JobDefinition { revision: old.revision + 1, spec, ..JobDefinition::clone(&old) });
        self.move_to_quotas_of(&definition)?;
        self.leave_pending(id);
        self.outbox.store(Change::Revised(definition.clone()));
        if changes_tasks {
            self.forget_expired_grants(id);
            self.jobs[id].assumed_mem = 0;
        }
        let job = self.jobs.touch(id);
        job.need = definition.spec.need();
        job.need.resources.mem = job.need.resources.mem.max(job.assumed_mem);
        job.definition = definition;
        self.reshape(id);
        let job = &self.jobs[id];
        if (job.run_queue_key(), job.pending) != old_place || self.allowance(job) < 0 {
            self.recall_job(id);
        }
        Ok(())
    }

    fn apply_edit(&mut self, id: JobId, edit: &Edit, owner: &Person, by_admin: bool) -> Result<Misfit, Invalid> {
        let job = &self.jobs[id];
        let (old, mut spec) = (job.spec(), job.spec().clone());
        // Only the submit has seen the rows, and so knows which tasks would then share a file.
        if let Some((cwd, sweep)) = edit.cwd.as_ref().zip(spec.sweep.as_ref())
            && (sweep.cwd.is_some() || sweep.used_in(&cwd.0).is_some())
        {
            invalid!("a folder that comes from the rows cannot be changed or brought in; submit the sweep anew");
        }
        edit.apply(&mut spec);
        let is_only_priority = *edit == Edit { priority: edit.priority, ..Edit::default() };
        spec.admin_priority = match edit.priority {
            Some(priority) if by_admin && self.settings.shared => priority.max(0),
            // An admin's priority was for the job as it was. Its owner can give that up, but not add to it.
            _ if !by_admin && !is_only_priority => 0,
            Some(priority) => priority.clamp(0, spec.admin_priority),
            None => spec.admin_priority,
        };
        let old_partition = old.partition.as_ref().and_then(|name| self.policy.partitions.get(name));
        if spec.partition != old.partition && old_partition.is_some_and(|partition| partition.preemptible) {
            spec.preemptible = false;
        }
        if edit.changes_tasks() {
            if job.tasks().placed_count() > 0 {
                let way =
                    if spec.is_lone_task() { format!("and `dunlin requeue {id}`") } else { "and let those end".into() };
                invalid!(
                    "job {id} has running tasks, so only its --name, --priority and --max-running can change; \
                     first `dunlin hold {id}`, {way}"
                );
            }
            self.policy.apply(&mut spec, owner, by_admin)?;
            // Applying the policy has put the partition's default in the place of "no limit".
            if edit.time_limit_ms == Some(None) {
                let partition = spec.partition.as_ref().and_then(|name| self.policy.partitions.get(name));
                if let Some(most) = partition.and_then(|partition| partition.max_time).filter(|_| !by_admin) {
                    invalid!("its partition allows a --time of {} at most", format_duration(most));
                }
                spec.time_limit_ms = None;
            }
        }
        spec.validate(&job.definition.environment)?;
        self.revise(id, spec, edit.changes_tasks())?;
        self.settle();
        Ok(self.misfit(id))
    }

    fn move_to_quotas_of(&mut self, new: &JobDefinition) -> Result<(), Invalid> {
        let quotas = self.accounting.quotas.ids_of(new, &self.policy);
        self.trim_reservations(new.id, 0);
        self.count_in_quotas(new.id, -1);
        let moves = new.spec.partition != self.jobs[new.id].spec().partition;
        let has_room = if moves { self.check_room_in_queue(&quotas, true, self.jobs[new.id].queued) } else { Ok(()) };
        if has_room.is_ok() {
            self.jobs[new.id].quotas = quotas;
        }
        self.count_in_quotas(new.id, 1);
        has_room
    }

    /// A node that came back with one of these tasks would run it as the job no longer is.
    fn forget_expired_grants(&mut self, id: JobId) {
        let ranges = self.jobs[id].tasks().within(0..Position::MAX);
        for mut range in ranges.filter(|range| range.status.counts.expired.is_some()).collect::<Vec<_>>() {
            range.status.counts.expired = None;
            self.jobs.set_tasks(id, range.span, range.status);
        }
    }
}
