//! How jobs enter the Queue, and leave it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Queue;
use super::job::Job;
use super::quotas::Draws;
use crate::messages::batch::{Change, StoredJob};
use crate::messages::wire::client::{Flow, Step, Submission, Submitted};
use crate::model::dependency::{Dependency, Endings};
use crate::model::environment::Environment;
use crate::model::gang::GangAllocation;
use crate::model::ids::{JobId, NodeId};
use crate::model::policy::Measure;
use crate::model::spec::JobDefinition;
use crate::model::task_map::{Phase, TaskMap};
use crate::model::{Invalid, invalid};

impl Queue {
    /// The policy must have been applied to the spec, and the Queue must know its parents.
    pub fn submit(
        &mut self,
        owner: String,
        submission: Submission,
        parents: &Endings,
        nonce: i64,
    ) -> Result<Submitted, Invalid> {
        let Submission { spec, environment, hold, key, .. } = submission;
        let (id, environment) = (JobId(self.counters.job + 1), self.environments.share(environment));
        let definition = Arc::new(JobDefinition { id, revision: 1, owner, submitted_at: self.now, spec, environment });
        let draws = self.check_quotas(&definition)?;
        self.changes.push(Change::Submitted { job: definition.clone(), key, nonce });
        self.accept(definition, draws, hold, parents);
        Ok(Submitted { job: id, misfit: self.misfit(id) })
    }

    /// All steps or none.
    pub fn submit_flow(&mut self, owner: String, flow: Flow, nonce: i64) -> Result<Submitted, Invalid> {
        let (first, environment) = (self.counters.job + 1, self.environments.share(flow.environment));
        let id_at = |place: usize| JobId(first + place as u64);
        let (first, last) = (id_at(0), id_at(flow.steps.len() - 1));
        let mut checked = Vec::new();
        let verdict = flow.steps.into_iter().try_for_each(|Step { mut spec, hold, after }| {
            spec.after = after.into_iter().map(|(kind, place)| Dependency { job: id_at(place), kind }).collect();
            let (id, owner, environment) = (id_at(checked.len()), owner.clone(), environment.clone());
            let job = Arc::new(JobDefinition { id, revision: 1, owner, submitted_at: self.now, spec, environment });
            let draws = self.check_quotas(&job).map_err(|cause| Invalid(format!("step {}: {cause}", job.spec.name)))?;
            // For as long as the later steps are being checked.
            self.quotas.add_queued(&draws, job.spec.array.count().into(), 1);
            checked.push((job, draws, hold));
            Ok(())
        });
        checked.iter().for_each(|(job, draws, _)| self.quotas.add_queued(draws, job.spec.array.count().into(), -1));
        verdict?;
        self.changes.push(Change::Flow { user: owner, name: flow.name, first, last });
        let mut misfit = None;
        for (job, draws, hold) in checked {
            let id = job.id;
            self.changes.push(Change::Submitted { job: job.clone(), key: None, nonce });
            self.accept(job, draws, hold, &Endings::new());
            misfit = misfit.or_else(|| self.misfit(id));
        }
        Ok(Submitted { job: last, misfit })
    }

    fn check_quotas(&mut self, job: &JobDefinition) -> Result<Draws, Invalid> {
        let draws = self.quotas.draws_of(job, &self.policy);
        if let Some(shortage) = self.quotas.output_shortage(&draws) {
            invalid!(
                "{}; free some with `dunlin prune`, or write to files with --stdout and --stderr",
                self.quotas.describe(shortage)
            );
        }
        self.check_room_in_queue(&draws, true, job.spec.array.count().into())?;
        Ok(draws)
    }

    fn accept(&mut self, definition: Arc<JobDefinition>, draws: Draws, hold: bool, parents: &Endings) {
        let (id, spec) = (definition.id, &definition.spec);
        let unheld = if spec.is_conditional() { Phase::Blocked } else { Phase::Waiting };
        let tasks = TaskMap::new(spec.array.count(), if hold { Phase::Held } else { unheld });
        self.counters.job = id.0;
        self.changed_jobs.insert(id);
        let entry = self.entry_for(&definition, definition.spec.need(), Vec::new());
        self.jobs.insert(id, Box::new(Job::new(definition, tasks, entry, draws)));
        self.enter_graph(id, parents);
        self.begin_scheduling(id);
    }

    fn begin_scheduling(&mut self, id: JobId) {
        self.count_queued(id);
        self.rerank(id);
        self.misshapen.extend(self.jobs[&id].definition.spec.varies_in_memory().then_some(id));
    }

    pub(super) fn check_room_in_queue(&self, draws: &Draws, new_job: bool, tasks: u64) -> Result<(), Invalid> {
        let jobs = self.quotas.would_exceed(draws, Measure::QueuedJobs, 1).filter(|_| new_job);
        match jobs.or_else(|| self.quotas.would_exceed(draws, Measure::QueuedTasks, tasks)) {
            Some(shortage) => {
                invalid!("{}; this would be over that", self.quotas.describe(shortage))
            }
            None => Ok(()),
        }
    }

    /// Takes in a job from the store: at start-up, or a finished one that is about to be retried. It stays out if a
    /// parent has finished since it was read.
    pub fn restore_job(&mut self, stored: StoredJob) {
        let id = stored.definition.id;
        if self.jobs.contains_key(&id) || !self.knows_parents(&stored.definition.spec, &stored.parents) {
            return;
        }
        let mut placed: BTreeMap<NodeId, u32> = BTreeMap::new();
        stored.tasks.placed().for_each(|(node, range)| *placed.entry(node).or_default() += range.count());
        stored
            .gangs
            .values()
            .flat_map(GangAllocation::followers)
            .for_each(|node| *placed.entry(node).or_default() += 1);
        let (entry, draws) = (
            self.entry_for(&stored.definition, stored.definition.spec.need(), Vec::new()),
            self.quotas.draws_of(&stored.definition, &self.policy),
        );
        let mut job = Job::new(stored.definition, stored.tasks, entry, draws);
        (job.started_at, job.starts, job.admin_hold) = (stored.started_at, stored.starts, stored.admin_hold);
        (job.output_bytes, job.stored_output_bytes) = (stored.output_bytes, stored.output_bytes);
        job.gangs = stored.gangs;
        if job.has_finished() {
            self.changed_jobs.insert(id);
        }
        self.jobs.insert(id, Box::new(job));
        self.enter_graph(id, &stored.parents);
        if stored.avoided_nodes {
            self.changes.push(Change::Avoids { job: id, nodes: Vec::new() });
        }
        for (node, tasks) in placed {
            // How many of these hold a slot is unknown until the node's inventory, so assume as many as could.
            // Successors share theirs.
            let (job, member) = (&self.jobs[&id], &self.members[&node]);
            let others = member.jobs.iter().map(|other| &self.jobs[other]);
            let sharing = others.take_while(|_| job.definition.spec.passes_slots() && job.started_at.is_none());
            let sharing = sharing.filter(|other| other.definition.shares_slots_with(&job.definition));
            let shared: u32 = sharing.map(|other| other.holding(node).slots).sum();
            let room = member.site.capacity.room_for(&job.need, &Default::default()).saturating_sub(shared);
            let slots = if job.has_own_grants() { tasks } else { tasks.min(room) };
            self.change_holding(id, node, |holding| {
                (holding.tasks, holding.slots, holding.silent) = (tasks, slots, true)
            });
        }
        self.begin_scheduling(id);
    }

    /// For a job whose tasks have all ended.
    pub(super) fn remove_job(&mut self, id: JobId) {
        self.unlist(id);
        self.release_shape(id);
        if let Some(job) = self.jobs.remove(&id) {
            self.leave_graph(*job);
        }
        if self.output_holds.iter().any(|(held, _)| *held == id) {
            self.review_output_holds();
        }
        self.avoiding.remove(&id);
        self.misshapen.remove(&id);
    }

    /// Puts what it has queued and printed into its quotas, or with -1 takes that out.
    pub(super) fn count_in_quotas(&mut self, id: JobId, sign: i64) {
        let job = &self.jobs[&id];
        self.quotas.add_queued(&job.draws, job.queued, sign);
        self.quotas.add(&job.draws, Measure::Output, sign * job.output_bytes as i64);
    }

    /// Brings the job's part in the limits on queued work up to date.
    pub(super) fn count_queued(&mut self, id: JobId) {
        let job = self.job_mut(id);
        let new = job.tasks.counts().unfinished().max(job.definition.spec.is_open().into());
        if new != job.queued {
            self.count_in_quotas(id, -1);
            self.job_mut(id).queued = new;
            self.count_in_quotas(id, 1);
        }
    }
}

/// Keeps one copy of an environment, however many jobs have it.
#[derive(Default)]
pub struct Environments {
    known: HashSet<Arc<Environment>>,
    sweep_at: usize,
}

impl Environments {
    fn share(&mut self, environment: Environment) -> Arc<Environment> {
        if let Some(known) = self.known.get(&environment) {
            return known.clone();
        }
        if self.known.len() >= self.sweep_at {
            self.known.retain(|known| Arc::strong_count(known) > 1);
            self.sweep_at = 2 * self.known.len() + 16;
        }
        let shared = Arc::new(environment);
        self.known.insert(shared.clone());
        shared
    }
}
