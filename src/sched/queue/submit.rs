//! How jobs enter the Queue, get more tasks, and leave it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Queue;
use super::parts::job::Job;
use super::parts::quotas::QuotaIds;
use crate::messages::batch::{Change, StoredJob};
use crate::messages::wire::client::{Addition, Flow, Step, Submission, Submitted};
use crate::model::array::Array;
use crate::model::dependency::{Dependency, Endings};
use crate::model::ids::{Fence, JobId, NodeId, Position};
use crate::model::policy::Measure;
use crate::model::spec::{Intake, JobDefinition, JobSpec};
use crate::model::sweep::cells;
use crate::model::task_map::{Phase, TaskMap, TaskStatus};
use crate::model::{Invalid, invalid, limits};

impl Queue {
    /// False if a parent has finished since `endings` were read from the store, so that they must be read again.
    pub fn knows_parents(&self, spec: &JobSpec, endings: &Endings) -> bool {
        self.dependencies.knows_parents(spec, endings, &self.jobs)
    }

    /// The policy must have been applied to the spec, and the Queue must know its parents.
    pub fn submit(
        &mut self,
        owner: String,
        submission: Submission,
        parents: &Endings,
        nonce: i64,
    ) -> Result<Submitted, Invalid> {
        let Submission { spec, environment, hold, key, .. } = submission;
        let (id, environment) = (self.outbox.next_job_id(), self.jobs.share_environment(environment));
        let definition = Arc::new(JobDefinition { id, revision: 1, owner, submitted_at: self.now, spec, environment });
        let quotas = self.check_quotas(&definition)?;
        self.outbox.store(Change::Submitted { job: definition.clone(), key, nonce });
        self.accept(definition, quotas, hold, parents);
        Ok(Submitted { job: id, misfit: self.misfit(id) })
    }

    /// Takes all of a flow's steps, or none.
    pub fn submit_flow(&mut self, owner: String, flow: Flow, nonce: i64) -> Result<Submitted, Invalid> {
        let (first, environment) = (self.outbox.next_job_id(), self.jobs.share_environment(flow.environment));
        let id_at = |place: usize| JobId(first.0 + place as u64);
        let last = id_at(flow.steps.len() - 1);
        let mut checked = Vec::new();
        let verdict = flow.steps.into_iter().try_for_each(|Step { mut spec, hold, after }| {
            spec.after = after.into_iter().map(|(kind, place)| Dependency { job: id_at(place), kind }).collect();
            let (id, owner, environment) = (id_at(checked.len()), owner.clone(), environment.clone());
            let job = Arc::new(JobDefinition { id, revision: 1, owner, submitted_at: self.now, spec, environment });
            let quotas =
                self.check_quotas(&job).map_err(|cause| Invalid(format!("step {}: {cause}", job.spec.name)))?;
            // The step counts against its quotas while the later ones are checked.
            self.accounting.quotas.add_queued(&quotas, job.spec.array.count().into(), 1);
            checked.push((job, quotas, hold));
            Ok(())
        });
        for (job, quotas, _) in &checked {
            self.accounting.quotas.add_queued(quotas, job.spec.array.count().into(), -1);
        }
        verdict?;
        self.outbox.store(Change::Flow { user: owner, name: flow.name, first, last });
        let mut misfit = None;
        for (job, quotas, hold) in checked {
            let id = job.id;
            self.outbox.store(Change::Submitted { job: job.clone(), key: None, nonce });
            self.accept(job, quotas, hold, &Endings::new());
            misfit = misfit.or_else(|| self.misfit(id));
        }
        Ok(Submitted { job: last, misfit })
    }

    /// Takes in a job from the store: at start-up, or a finished one that is about to be retried. It stays out if a
    /// parent has finished since it was read.
    pub fn restore_job(&mut self, stored: StoredJob) {
        let id = stored.definition.id;
        if self.jobs.contains(id) || !self.knows_parents(&stored.definition.spec, &stored.parents) {
            return;
        }
        let pending = self.place_in_order(&stored.definition, stored.definition.spec.need(), Vec::new());
        let quotas = self.accounting.quotas.ids_of(&stored.definition, &self.policy);
        let mut job = Job::new(stored.definition, stored.tasks, pending, quotas);
        job.started_at = stored.started_at;
        job.starts = stored.starts;
        job.admin_hold = stored.admin_hold;
        job.output_bytes = stored.output_bytes;
        job.gangs = stored.gangs;
        self.jobs.insert(job);
        if stored.avoided_nodes {
            self.outbox.store(Change::Avoids { job: id, nodes: Vec::new() });
        }
        self.restore_grants(id);
        self.add_dependencies(id, &stored.parents);
        self.settle();
    }

    /// Adds tasks to an open job, and returns their indices.
    pub fn add_tasks(&mut self, id: JobId, addition: Addition) -> Result<Array, Invalid> {
        let Some(job) = self.jobs.get(id).filter(|job| job.spec().is_open()) else {
            invalid!("job {id} is not open; only one that was submitted with --open, and not closed, takes more tasks");
        };
        // An admin's priority was for the job as it was, and not for whatever its owner adds.
        let mut spec = JobSpec { admin_priority: 0, ..job.spec().clone() };
        let (added, rows) = indices_for(id, addition, &mut spec)?;
        let first = spec.array.count();
        spec.array = spec.array.extended(&added)?;
        self.check_room_in_queue(&job.quotas, false, added.count().into())?;
        let span = first..spec.array.count();
        let phase = first_phase(&spec, job.admin_hold || spec.intake == Intake::Held);
        self.outbox.changes_mut().extend(rows);
        self.revise(id, spec, false)?;
        self.jobs.set_tasks(id, span.clone(), TaskStatus::fresh(phase));
        self.unblock(id, span);
        self.settle();
        Ok(added)
    }

    /// For a job whose tasks have all ended.
    pub(super) fn remove_job(&mut self, id: JobId) {
        let definition = self.jobs[id].definition.clone();
        self.leave_pending(id);
        self.release_shape(self.jobs[id].pending.shape());
        self.health.forget_job(id);
        if let Some(tasks) = self.jobs.remove(id) {
            self.dependencies.remove(&definition, tasks);
        }
        if self.accounting.is_output_held(id) {
            self.review_output_holds();
        }
    }

    pub(super) fn check_room_in_queue(&self, ids: &QuotaIds, is_new_job: bool, tasks: u64) -> Result<(), Invalid> {
        let quotas = &self.accounting.quotas;
        let jobs = quotas.would_exceed(ids, Measure::QueuedJobs, 1).filter(|_| is_new_job);
        match jobs.or_else(|| quotas.would_exceed(ids, Measure::QueuedTasks, tasks)) {
            Some(shortage) => invalid!("{}; this would be over that", quotas.describe(shortage)),
            None => Ok(()),
        }
    }

    fn check_quotas(&mut self, job: &JobDefinition) -> Result<QuotaIds, Invalid> {
        let quotas = &mut self.accounting.quotas;
        let ids = quotas.ids_of(job, &self.policy);
        if let Some(shortage) = quotas.output_shortage(&ids) {
            let limit = quotas.describe(shortage);
            invalid!("{limit}; free some with `dunlin prune`, or write to files with --stdout and --stderr");
        }
        self.check_room_in_queue(&ids, true, job.spec.array.count().into())?;
        Ok(ids)
    }

    fn accept(&mut self, definition: Arc<JobDefinition>, quotas: QuotaIds, is_held: bool, parents: &Endings) {
        let (id, spec) = (definition.id, &definition.spec);
        let tasks = TaskMap::new(spec.array.count(), first_phase(spec, is_held));
        let pending = self.place_in_order(&definition, spec.need(), Vec::new());
        self.outbox.use_job_id(id);
        self.jobs.insert(Job::new(definition, tasks, pending, quotas));
        self.add_dependencies(id, parents);
        self.settle();
    }

    fn add_dependencies(&mut self, id: JobId, parents: &Endings) {
        if self.jobs[id].spec().is_conditional() {
            self.dependencies.add(&self.jobs[id], parents, &self.jobs, self.now);
            self.unblock(id, 0..Position::MAX);
        }
    }

    /// Charges a restored job for the tasks that the store has on nodes.
    fn restore_grants(&mut self, id: JobId) {
        let job = &self.jobs[id];
        let mut grants: BTreeMap<(NodeId, Fence), (Position, u32)> = BTreeMap::new();
        for (node, range) in job.tasks().placed() {
            let Some(placed) = range.status.placement() else { continue };
            if job.gangs.contains_key(&placed.fence) {
                self.allocations.add_led_gang(node);
            }
            for node in job.nodes_of(placed) {
                grants.entry((node, placed.fence)).or_insert((range.span.start, 0)).1 += range.count();
            }
        }
        for ((node, fence), (position, tasks)) in grants {
            self.assume_grant(node, id, position, fence, tasks);
        }
    }
}

fn first_phase(spec: &JobSpec, is_held: bool) -> Phase {
    if is_held {
        Phase::Held
    } else if spec.is_conditional() {
        Phase::Blocked
    } else {
        Phase::Waiting
    }
}

/// The indices of the tasks that are added and, for a sweep, the change that stores their rows.
fn indices_for(id: JobId, addition: Addition, spec: &mut JobSpec) -> Result<(Array, Option<Change>), Invalid> {
    let following =
        |last: u32, count: usize| format!("{}-{}", u64::from(last) + 1, u64::from(last) + count as u64).parse();
    match (addition, &mut spec.sweep) {
        (Addition::Indices(indices), None) => Ok((indices, None)),
        (Addition::Count(count), None) => Ok((following(spec.array.last(), count as usize)?, None)),
        (Addition::Rows(rows), Some(sweep)) => {
            let (stored, columns) = (&mut sweep.stored, sweep.columns.len().max(1));
            let longest = rows.iter().map(|row| row.0.len()).max().unwrap_or(0);
            if longest > limits::ROW_BYTES || stored.count as usize + rows.len() > limits::SWEEP_ROWS {
                invalid!("the rows are over the limits of a sweep");
            }
            if rows.iter().any(|row| cells(row).count() != columns) {
                invalid!("the rows do not have the columns of job {id}");
            }
            let (added, first) = (following(stored.count, rows.len())?, stored.count + 1);
            stored.count += rows.len() as u32;
            stored.longest = stored.longest.max(longest as u32);
            Ok((added, Some(Change::Rows { sweep: stored.id, first, rows })))
        }
        (Addition::Rows(_), None) => invalid!("job {id} is no sweep; add tasks to it with --array or --count"),
        (_, Some(_)) => invalid!("job {id} is a sweep; add tasks to it with --each-line or --each-row"),
    }
}
