//! Tasks that wait for other jobs, or for a time: when they may go, and when they are given up.
//!
//! Such a task is `Blocked`, and scheduling does not see it. All else here follows from the jobs, so none of it is stored.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rustc_hash::FxHashMap;

use super::job::Job;
use super::job_table::JobTable;
use crate::model::array::Array;
use crate::model::dependency::{After, Dependency, DependencyState, Ending, Endings, Fate};
use crate::model::ids::{JobId, Position};
use crate::model::spec::{JobDefinition, JobSpec};
use crate::model::task_map::{Phase, TaskMap, TaskRange};
use crate::model::time::Timestamp;

#[derive(Default)]
pub struct Dependencies {
    /// The jobs that some unfinished job depends on.
    parents: FxHashMap<JobId, Parent>,
    /// For each job that has dependencies or a `--begin` time.
    conditions: FxHashMap<JobId, Conditions>,
    /// Dependants that have yet to take note of something.
    news: VecDeque<(JobId, News)>,
    deferred: BTreeSet<(Timestamp, JobId)>,
}

#[derive(Default)]
struct Parent {
    /// Dependants that wait for the job as a whole, and those that follow it task by task.
    of_whole: BTreeSet<(JobId, After)>,
    task_by_task: BTreeSet<(JobId, After)>,
    /// As its dependants were last told.
    fate: Option<Fate>,
    /// Set once it has left the job table, unless it has been pruned.
    ending: Option<Arc<Ending>>,
}

/// A job's dependencies, sorted by what there is to do about them. Those on whole jobs that are met are left out.
#[derive(Default)]
struct Conditions {
    pending: BTreeSet<Dependency>,
    impossible: BTreeSet<Dependency>,
    /// Shuffled: parents tend to end in order, and a search for one that is pending would first meet all that have ended.
    task_by_task: Vec<Dependency>,
    has_pruned_parent: bool,
}

enum News {
    Fate(Dependency),
    /// These indices have ended, in a parent that the job follows task by task.
    Tasks(Dependency, RangeInclusive<u32>),
    TimeHasCome,
}

/// Tasks of a job that its dependencies treat alike.
type Part = (Range<Position>, DependencyState);

impl Dependencies {
    pub fn is_behind(&self) -> bool {
        !self.news.is_empty()
    }

    pub fn needs_ticks(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// False if a parent has finished since `endings` were read from the store, so that they must be read again.
    pub fn knows_parents(&self, spec: &JobSpec, endings: &Endings, jobs: &JobTable) -> bool {
        let is_known = |id| jobs.contains(id) || self.parents.contains_key(&id) || endings.contains_key(&id);
        spec.after.iter().all(|dependency| is_known(dependency.job))
    }

    pub fn add(&mut self, job: &Job, endings: &Endings, jobs: &JobTable, now: Timestamp) {
        for &Dependency { job: parent, kind } in &job.spec().after {
            let parent = self.parents.entry(parent).or_insert_with(|| match jobs.get(parent) {
                Some(unfinished) => Parent { fate: Some(unfinished.fate()), ..Parent::default() },
                None => Parent { ending: endings.get(&parent).cloned().flatten(), ..Parent::default() },
            });
            let dependants = if kind.pairs_tasks() { &mut parent.task_by_task } else { &mut parent.of_whole };
            dependants.insert((job.id(), kind));
        }
        if let Some(begin) = job.spec().begin.filter(|begin| *begin > now) {
            self.deferred.insert((begin, job.id()));
        }
        self.review(job, jobs);
    }

    /// For a job that has finished. Its tasks are kept for as long as a dependant is unfinished.
    pub fn remove(&mut self, JobDefinition { id, spec, .. }: &JobDefinition, tasks: TaskMap) {
        self.conditions.remove(id);
        if let Some(begin) = spec.begin {
            self.deferred.remove(&(begin, *id));
        }
        for dependency in &spec.after {
            let Some(parent) = self.parents.get_mut(&dependency.job) else { continue };
            parent.of_whole.remove(&(*id, dependency.kind));
            parent.task_by_task.remove(&(*id, dependency.kind));
            if parent.of_whole.is_empty() && parent.task_by_task.is_empty() {
                self.parents.remove(&dependency.job);
            }
        }
        if let Some(parent) = self.parents.get_mut(id) {
            parent.ending = Some(Arc::new(Ending::new(spec, tasks)));
        }
    }

    /// To be called when these tasks have ended, or have been queued again.
    pub fn tell_dependants(&mut self, id: JobId, span: &Range<Position>, jobs: &JobTable) {
        let Some(parent) = self.parents.get_mut(&id) else { return };
        let fate = jobs[id].fate();
        if parent.fate.replace(fate) != Some(fate) {
            for &(dependant, kind) in &parent.of_whole {
                self.news.push_back((dependant, News::Fate(Dependency { job: id, kind })));
            }
        }
        let indices = indices_at(&jobs[id].spec().array, span);
        for &(dependant, kind) in &parent.task_by_task {
            self.news.push_back((dependant, News::Tasks(Dependency { job: id, kind }, indices.clone())));
        }
    }

    pub fn end_deferrals(&mut self, now: Timestamp) {
        let due = self.deferred.extract_if(..=(now, JobId(u64::MAX)), |_| true);
        self.news.extend(due.map(|(_, id)| (id, News::TimeHasCome)));
    }

    /// Takes one piece of news. Returns its dependant, and those of its tasks that the news may have decided.
    pub fn next_news(&mut self, jobs: &JobTable) -> Option<(JobId, Range<Position>)> {
        let (id, news) = self.news.pop_front()?;
        let Some(job) = jobs.get(id) else { return Some((id, 0..0)) };
        let span = match news {
            News::Tasks(dependency, indices) => {
                let span = job.spec().array.positions_between(*indices.start(), *indices.end());
                if self.stays_blocked(job, &span, dependency, jobs) { 0..0 } else { span }
            }
            News::Fate(dependency) => {
                self.review_one(id, dependency, jobs);
                if self.state_of_whole(job) == DependencyState::Pending { 0..0 } else { 0..Position::MAX }
            }
            News::TimeHasCome => 0..Position::MAX,
        };
        Some((id, span))
    }

    /// The blocked tasks among these that may go or must be given up, each with its new status.
    pub fn decide(&self, job: &Job, span: Range<Position>, jobs: &JobTable) -> Vec<TaskRange> {
        if job.tasks().blocked() == 0 {
            return Vec::new();
        }
        let blocked = job.tasks().within(span).filter(|range| range.status.phase == Phase::Blocked);
        let decided = blocked.flat_map(|range| self.if_queued(job, range, jobs));
        decided.filter(|range| range.status.phase != Phase::Blocked).collect()
    }

    /// The range in parts, in order, each in the phase that its dependencies would give it if it were queued.
    pub fn if_queued(&self, job: &Job, range: TaskRange, jobs: &JobTable) -> Vec<TaskRange> {
        let Some(conditions) = self.conditions.get(&job.id()) else {
            return vec![TaskRange { status: range.status.with(Phase::Waiting), ..range }];
        };
        // Nobody can tell how a pruned job ended, but a task that has run has met its conditions.
        let is_in_doubt = conditions.has_pruned_parent && range.status.counts.attempts == 0;
        let mut parts =
            vec![(range.span, if is_in_doubt { DependencyState::Impossible } else { self.state_of_whole(job) })];
        for dependency in &conditions.task_by_task {
            parts = self.split_by_parent(job, parts, *dependency, jobs);
        }
        let phase = |state| match state {
            DependencyState::Met => Phase::Waiting,
            DependencyState::Pending => Phase::Blocked,
            DependencyState::Impossible => Phase::Abandoned,
        };
        parts.into_iter().map(|(span, state)| TaskRange { span, status: range.status.with(phase(state)) }).collect()
    }

    /// Looks at all of the job's parents anew, for a change that cannot wait for their news.
    pub fn review(&mut self, job: &Job, jobs: &JobTable) {
        let id = job.id();
        self.conditions.insert(id, Conditions::default());
        for dependency in &job.spec().after {
            self.review_one(id, *dependency, jobs);
        }
        let task_by_task = &mut self.conditions.entry(id).or_default().task_by_task;
        if task_by_task.len() > 1 {
            task_by_task.shuffle(&mut ChaCha8Rng::seed_from_u64(id.0));
        }
    }

    pub fn is_deferred(&self, job: &Job) -> bool {
        job.spec().begin.is_some_and(|begin| self.deferred.contains(&(begin, job.id())))
    }

    /// What the job still waits for: first the whole jobs, and then those that it follows task by task.
    pub fn unmet(&self, id: JobId, jobs: &JobTable) -> Vec<Dependency> {
        let Some(conditions) = self.conditions.get(&id) else { return Vec::new() };
        let followed: BTreeSet<_> = conditions.task_by_task.iter().filter(|parent| jobs.contains(parent.job)).collect();
        conditions.pending.iter().chain(followed).copied().collect()
    }

    fn review_one(&mut self, id: JobId, dependency: Dependency, jobs: &JobTable) {
        let ended = || Some(self.parents[&dependency.job].ending.as_ref()?.fate);
        let fate = jobs.get(dependency.job).map(Job::fate).or_else(ended);
        let conditions = self.conditions.entry(id).or_default();
        conditions.pending.remove(&dependency);
        conditions.impossible.remove(&dependency);
        match fate.map(|fate| dependency.kind.verdict(fate)) {
            None => conditions.has_pruned_parent = true,
            Some(_) if dependency.kind.pairs_tasks() => conditions.task_by_task.push(dependency),
            Some(DependencyState::Met) => {}
            Some(DependencyState::Pending) => _ = conditions.pending.insert(dependency),
            Some(DependencyState::Impossible) => _ = conditions.impossible.insert(dependency),
        }
    }

    fn state_of_whole(&self, job: &Job) -> DependencyState {
        let conditions = &self.conditions[&job.id()];
        if !conditions.impossible.is_empty() {
            DependencyState::Impossible
        } else if !conditions.pending.is_empty() || self.is_deferred(job) {
            DependencyState::Pending
        } else {
            DependencyState::Met
        }
    }

    /// Whether the end of these tasks in one parent leaves the job's own as they are. The other parents need not all be
    /// looked at: one that is still pending settles it, and one that has failed sends news of its own.
    fn stays_blocked(&self, job: &Job, span: &Range<Position>, changed: Dependency, jobs: &JobTable) -> bool {
        let blocked = job.tasks().within(span.clone()).filter(|range| range.status.phase == Phase::Blocked);
        let mut unblocked: Vec<Part> = blocked.map(|range| (range.span, DependencyState::Met)).collect();
        for dependency in std::iter::once(&changed).chain(&self.conditions[&job.id()].task_by_task) {
            unblocked = self.split_by_parent(job, unblocked, *dependency, jobs);
            unblocked.retain(|(_, state)| *state != DependencyState::Pending);
            if unblocked.is_empty() {
                return true;
            }
        }
        false
    }

    /// Splits spans of the job's tasks where the parent's tasks differ, and gives each part the worse of the two states.
    fn split_by_parent(&self, job: &Job, parts: Vec<Part>, dependency: Dependency, jobs: &JobTable) -> Vec<Part> {
        let (their_array, their_tasks) = match (jobs.get(dependency.job), &self.parents[&dependency.job].ending) {
            (Some(parent), _) => (&parent.spec().array, parent.tasks()),
            (None, Some(ending)) => (&ending.array, &ending.tasks),
            (None, None) => return parts,
        };
        let array = &job.spec().array;
        let mut split = Vec::new();
        for (span, so_far) in parts {
            for theirs in their_tasks.within(same_indices(array, &span, their_array)) {
                let own = same_indices(their_array, &theirs.span, array);
                if !own.is_empty() {
                    split.push((own, so_far.max(dependency.kind.verdict(theirs.status.state()))));
                }
            }
        }
        split
    }
}

/// The indices from the span's first task to its last. The span must not be empty.
fn indices_at(array: &Array, span: &Range<Position>) -> RangeInclusive<u32> {
    array.index_at(span.start)..=array.index_at(span.end - 1)
}

fn same_indices(from: &Array, span: &Range<Position>, to: &Array) -> Range<Position> {
    let indices = indices_at(from, span);
    to.positions_between(*indices.start(), *indices.end())
}
