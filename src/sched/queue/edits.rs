//! Changing a job that is in the Queue.

use std::sync::Arc;

use super::Queue;
use crate::messages::batch::Change;
use crate::model::edit::Edit;
use crate::model::ids::JobId;
use crate::model::policy::Person;
use crate::model::spec::{JobDefinition, JobSpec};
use crate::model::state::Counts;
use crate::model::target::Selection;
use crate::model::units::format_duration;
use crate::model::{Invalid, invalid};

impl Queue {
    /// Returns why no node could run it, if that is so. `owner` is needed only for a change of partition or time.
    pub fn edit(&mut self, id: JobId, edit: &Edit, owner: &Person, by_admin: bool) -> Result<Option<String>, Invalid> {
        if self.jobs.get(&id).is_none_or(|job| job.has_finished()) {
            invalid!("job {id} has finished");
        }
        self.apply_edit(id, edit, owner, by_admin)
    }

    pub fn is_editable(&self, id: JobId, edit: &Edit) -> bool {
        self.jobs
            .get(&id)
            .is_some_and(|job| !job.has_finished() && (!edit.changes_tasks() || job.nodes().next().is_none()))
    }

    /// As `edit`, for a job that is about to be retried.
    pub fn fix(
        &mut self,
        tasks: &Selection,
        edit: &Edit,
        owner: &Person,
        by_admin: bool,
    ) -> Result<Option<String>, Invalid> {
        let (id, is_retriable) = (tasks.job, |counts: Counts| counts.failed + counts.cancelled > 0);
        let leaves_some_out = |counts: Counts| tasks.positions.is_some() && counts.succeeded + 1 < counts.total;
        match self.jobs.get(&id).filter(|job| is_retriable(job.tasks.counts())) {
            Some(job) if leaves_some_out(job.tasks.counts()) && edit.makes_tasks_alike(&job.definition.spec) => {
                invalid!(
                    "a new command is for the job's other tasks too, and unlike the old one this names no value of its task; \
                 if that is meant, name the whole job, or else submit it as a job of its own"
                )
            }
            Some(_) => self.apply_edit(id, edit, owner, by_admin),
            None => Ok(None),
        }
    }

    fn apply_edit(
        &mut self,
        id: JobId,
        edit: &Edit,
        owner: &Person,
        by_admin: bool,
    ) -> Result<Option<String>, Invalid> {
        let job = &self.jobs[&id];
        let (old, mut spec) = (job.definition.clone(), job.definition.spec.clone());
        // Only the submit has seen the rows, and so knows which tasks then share a file.
        if let Some((cwd, sweep)) = edit.cwd.as_ref().zip(spec.sweep.as_ref())
            && (sweep.cwd.is_some() || sweep.used_in(&cwd.0).is_some())
        {
            invalid!("a folder that comes from the rows cannot be changed or brought in; submit the sweep anew");
        }
        edit.apply(&mut spec);
        let is_only_priority = *edit == Edit { priority: edit.priority, ..Edit::default() };
        spec.admin_priority = match edit.priority {
            Some(priority) if by_admin && self.settings.shared => priority.max(0),
            // An admin lifted the job as it was. Its owner can give that up, but not add to it.
            _ if !by_admin && !is_only_priority => 0,
            priority => priority.map_or(spec.admin_priority, |priority| priority.clamp(0, spec.admin_priority)),
        };
        if spec.partition != old.spec.partition {
            let left = old.spec.partition.as_ref().and_then(|name| self.policy.partitions.get(name));
            spec.preemptible &= !left.is_some_and(|partition| partition.preemptible);
        }
        if edit.changes_tasks() {
            if job.nodes().next().is_some() {
                let way =
                    if spec.is_lone_task() { format!("and `dunlin requeue {id}`") } else { "and let those end".into() };
                invalid!(
                    "job {id} has running tasks, so only its --name, --priority and --max-running can change; \
                     first `dunlin hold {id}`, {way}"
                );
            }
            self.policy.apply(&mut spec, owner, by_admin)?;
            // Which has put the partition's default in the place of no limit.
            if edit.time_limit_ms == Some(None) {
                let partition = spec.partition.as_ref().and_then(|name| self.policy.partitions.get(name));
                if let Some(most) = partition.and_then(|partition| partition.max_time).filter(|_| !by_admin) {
                    invalid!("its partition allows a --time of {} at most", format_duration(most));
                }
                spec.time_limit_ms = None;
            }
        }
        spec.validate(&old.environment)?;
        self.revise(id, spec, edit.changes_tasks())?;
        Ok(self.misfit(id))
    }

    /// It can fail only for a move to a partition that is at its limit.
    pub(super) fn revise(&mut self, id: JobId, spec: JobSpec, changes_tasks: bool) -> Result<(), Invalid> {
        let old = self.jobs[&id].definition.clone();
        let definition = Arc::new(JobDefinition { revision: old.revision + 1, spec, ..JobDefinition::clone(&old) });
        let draws = self.quotas.draws_of(&definition, &self.policy);
        self.drop_claims(id, 0);
        self.count_in_quotas(id, -1);
        let moves = definition.spec.partition != old.spec.partition;
        let has_room = if moves { self.check_room_in_queue(&draws, true, self.jobs[&id].queued) } else { Ok(()) };
        if has_room.is_ok() {
            self.job_mut(id).draws = draws;
        }
        self.count_in_quotas(id, 1);
        has_room?;
        self.changes.push(Change::Revised(definition.clone()));
        self.changed_jobs.insert(id);
        let job = self.job_mut(id);
        if changes_tasks {
            job.forget_lapsed_grants();
            job.assumed_mem = 0;
        }
        (job.need, job.definition) = (definition.spec.need(), definition);
        job.need.resources.mem = job.need.resources.mem.max(job.assumed_mem);
        self.reshape(id);
        self.jobs[&id].nodes().collect::<Vec<_>>().into_iter().for_each(|node| {
            self.change_holding(id, node, |holding| holding.checked = None);
            self.resupply(id, node)
        });
        Ok(())
    }
}
