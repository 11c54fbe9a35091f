//! Tasks that wait for other jobs, or for a time: when they go, and when they are given up.
//!
//! Such a task is `Blocked`, and scheduling does not see it. All else here follows from the jobs, so none of it is stored.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rustc_hash::FxHashMap;

use super::Queue;
use super::job::Job;
use crate::messages::why::WaitReason;
use crate::model::array::Array;
use crate::model::dependency::{After, Dependency, DependencyState, Ending, Endings, Fate};
use crate::model::ids::{JobId, Position};
use crate::model::spec::JobSpec;
use crate::model::task_map::{Phase, TaskMap, TaskRange};
use crate::model::time::Timestamp;

/// So that a job with a great many dependants holds nobody up.
const JUDGED_AT_ONCE: usize = 512;

#[derive(Default)]
pub struct Graph {
    /// The jobs that some job in the Queue depends on.
    parents: FxHashMap<JobId, Parent>,
    /// Dependants that have yet to take note of something.
    news: VecDeque<(JobId, News)>,
    deferred: BTreeSet<(Timestamp, JobId)>,
}

#[derive(Default)]
struct Parent {
    of_whole: BTreeSet<(JobId, After)>,
    task_by_task: BTreeSet<(JobId, After)>,
    /// As its dependants were last told.
    fate: Option<Fate>,
    /// Once it has left the Queue, unless it was pruned.
    ending: Option<Arc<Ending>>,
}

/// Tasks of a job that its dependencies treat alike.
type Part = (Range<Position>, DependencyState);

enum News {
    Fate(Dependency),
    /// These indices have ended, in a parent that it follows task by task.
    Tasks(Dependency, RangeInclusive<u32>),
    Anything,
}

/// A job's dependencies, sorted by what there is to do about them. Those on whole jobs that are met are left out.
#[derive(Default)]
pub struct Conditions {
    pending: BTreeSet<Dependency>,
    impossible: BTreeSet<Dependency>,
    /// Shuffled: parents tend to end in order, and a search for one that is pending would first meet all that have ended.
    task_by_task: Vec<Dependency>,
    has_pruned_parent: bool,
}

impl Graph {
    pub fn is_behind(&self) -> bool {
        !self.news.is_empty()
    }

    pub fn needs_ticks(&self) -> bool {
        !self.deferred.is_empty()
    }
}

impl Queue {
    /// False if a parent has finished since `endings` were read, so that they must be read again.
    pub fn knows_parents(&self, spec: &JobSpec, endings: &Endings) -> bool {
        let is_known =
            |id| self.jobs.contains_key(id) || self.graph.parents.contains_key(id) || endings.contains_key(id);
        spec.after.iter().all(|dependency| is_known(&dependency.job))
    }

    /// For a job that has just entered the Queue.
    pub(super) fn enter_graph(&mut self, id: JobId, endings: &Endings) {
        let definition = self.jobs[&id].definition.clone();
        if !definition.spec.is_conditional() {
            return;
        }
        for &Dependency { job, kind } in &definition.spec.after {
            let in_queue = self.jobs.get(&job);
            let parent = self.graph.parents.entry(job).or_insert_with(|| Parent {
                fate: in_queue.map(|parent| parent.fate()),
                ending: endings.get(&job).filter(|_| in_queue.is_none()).cloned().flatten(),
                ..Parent::default()
            });
            match kind {
                After::Each | After::EachEnd => parent.task_by_task.insert((id, kind)),
                _ => parent.of_whole.insert((id, kind)),
            };
        }
        self.graph.deferred.extend(definition.spec.begin.filter(|at| *at > self.now).map(|at| (at, id)));
        self.review_conditions(id);
        self.judge(id, 0..Position::MAX);
    }

    pub(super) fn leave_graph(&mut self, job: Job) {
        let (id, spec) = (job.definition.id, &job.definition.spec);
        spec.begin.map(|at| self.graph.deferred.remove(&(at, id)));
        for dependency in &spec.after {
            let Some(parent) = self.graph.parents.get_mut(&dependency.job) else { continue };
            parent.of_whole.remove(&(id, dependency.kind));
            parent.task_by_task.remove(&(id, dependency.kind));
            if parent.of_whole.is_empty() && parent.task_by_task.is_empty() {
                self.graph.parents.remove(&dependency.job);
            }
        }
        if let Some(parent) = self.graph.parents.get_mut(&id) {
            parent.ending = Some(Arc::new(Ending::new(spec, job.tasks)));
        }
    }

    /// To be called when these tasks have ended, or have been queued again.
    pub(super) fn tell_dependants(&mut self, id: JobId, span: &Range<Position>) {
        let Some(parent) = self.graph.parents.get_mut(&id) else { return };
        let job = &self.jobs[&id];
        let fate = job.fate();
        if parent.fate.replace(fate) != Some(fate) {
            let told = parent.of_whole.iter().map(|&(child, kind)| (child, News::Fate(Dependency { job: id, kind })));
            self.graph.news.extend(told);
        }
        let indices = indices_at(&job.definition.spec.array, span);
        for &(child, kind) in &parent.task_by_task {
            self.graph.news.push_back((child, News::Tasks(Dependency { job: id, kind }, indices.clone())));
        }
    }

    pub(super) fn end_deferrals(&mut self) {
        let due = self.graph.deferred.extract_if(..=(self.now, JobId(u64::MAX)), |_| true);
        self.graph.news.extend(due.map(|(_, id)| (id, News::Anything)));
    }

    /// One slice.
    pub(super) fn spread_news(&mut self) {
        let mut changed = BTreeSet::new();
        for _ in 0..JUDGED_AT_ONCE {
            let Some((id, news)) = self.graph.news.pop_front() else { break };
            let Some(job) = self.jobs.get(&id) else { continue };
            let span = match news {
                News::Tasks(dependency, indices) => {
                    let span = job.definition.spec.array.positions_between(*indices.start(), *indices.end());
                    if self.stays_blocked(job, &span, dependency) { 0..0 } else { span }
                }
                News::Fate(dependency) => {
                    self.review_condition(id, dependency);
                    if self.verdict_on_whole(&self.jobs[&id]) == DependencyState::Pending {
                        0..0
                    } else {
                        0..Position::MAX
                    }
                }
                News::Anything => 0..Position::MAX,
            };
            changed.extend(self.judge(id, span).then_some(id));
        }
        changed.into_iter().for_each(|id| self.settle(id));
    }

    /// Lets the blocked tasks among these go, or gives them up, if their time has come. Returns whether any had.
    pub(super) fn judge(&mut self, id: JobId, span: Range<Position>) -> bool {
        let job = &self.jobs[&id];
        let blocked = job.tasks.within(if job.tasks.blocked() > 0 { span } else { 0..0 });
        let decided: Vec<(TaskRange, Phase)> = blocked
            .filter(|range| range.status.phase == Phase::Blocked)
            .flat_map(|range| self.phases_if_queued(job, range))
            .filter(|(_, phase)| *phase != Phase::Blocked)
            .collect();
        for (range, phase) in &decided {
            self.job_mut(id).tasks.set(range.span.clone(), range.status.with(*phase));
            self.changed_jobs.insert(id);
            if *phase == Phase::Abandoned {
                self.tell_dependants(id, &range.span);
            }
        }
        !decided.is_empty()
    }

    /// The run in parts, in order, each with the phase that its dependencies give it.
    pub(super) fn phases_if_queued(&self, job: &Job, range: TaskRange) -> Vec<(TaskRange, Phase)> {
        // Nobody can tell how a pruned job ended, but a task that has run has met its conditions.
        let is_in_doubt = job.conditions.has_pruned_parent && range.status.counts.attempts == 0;
        let mut parts =
            vec![(range.span, if is_in_doubt { DependencyState::Impossible } else { self.verdict_on_whole(job) })];
        for dependency in &job.conditions.task_by_task {
            parts = self.split_by_parent(job, parts, *dependency);
        }
        let phase = |verdict| match verdict {
            DependencyState::Met => Phase::Waiting,
            DependencyState::Pending => Phase::Blocked,
            DependencyState::Impossible => Phase::Abandoned,
        };
        parts.into_iter().map(|(span, verdict)| (TaskRange { span, status: range.status }, phase(verdict))).collect()
    }

    /// Whether the end of these tasks in one parent leaves the job's own as they are. The other parents need not all be
    /// looked at: one that is still pending settles it, and one that has failed sends news of its own.
    fn stays_blocked(&self, job: &Job, span: &Range<Position>, changed: Dependency) -> bool {
        let blocked = job.tasks.within(span.clone()).filter(|range| range.status.phase == Phase::Blocked);
        let mut unblocked: Vec<_> = blocked.map(|range| (range.span, DependencyState::Met)).collect();
        for dependency in std::iter::once(&changed).chain(&job.conditions.task_by_task) {
            unblocked = self.split_by_parent(job, unblocked, *dependency);
            unblocked.retain(|(_, verdict)| *verdict != DependencyState::Pending);
            if unblocked.is_empty() {
                return true;
            }
        }
        false
    }

    /// Splits spans of the job's tasks where the parent's tasks differ, and gives each part the worse of the two verdicts.
    fn split_by_parent(&self, job: &Job, parts: Vec<Part>, Dependency { job: parent, kind }: Dependency) -> Vec<Part> {
        let array = &job.definition.spec.array;
        let Some((their_array, theirs)) = self.tasks_of_parent(parent) else { return parts };
        let split = |(span, so_far): Part| {
            theirs.within(same_indices(array, &span, their_array)).map(move |theirs| {
                let own = same_indices(their_array, &theirs.span, array);
                (own, so_far.max(kind.verdict(theirs.status.state())))
            })
        };
        parts.into_iter().flat_map(split).filter(|(span, _)| !span.is_empty()).collect()
    }

    fn verdict_on_whole(&self, job: &Job) -> DependencyState {
        if !job.conditions.impossible.is_empty() {
            DependencyState::Impossible
        } else if !job.conditions.pending.is_empty() || self.is_deferred(job) {
            DependencyState::Pending
        } else {
            DependencyState::Met
        }
    }

    fn is_deferred(&self, job: &Job) -> bool {
        job.definition.spec.begin.is_some_and(|at| self.graph.deferred.contains(&(at, job.definition.id)))
    }

    /// All of them, for a job that cannot wait for its news.
    pub(super) fn review_conditions(&mut self, id: JobId) {
        let definition = self.jobs[&id].definition.clone();
        self.job_mut(id).conditions = Conditions::default();
        definition.spec.after.iter().for_each(|dependency| self.review_condition(id, *dependency));
        let task_by_task = &mut self.job_mut(id).conditions.task_by_task;
        if task_by_task.len() > 1 {
            task_by_task.shuffle(&mut ChaCha8Rng::seed_from_u64(id.0));
        }
    }

    fn review_condition(&mut self, id: JobId, dependency: Dependency) {
        let in_queue = self.jobs.get(&dependency.job).map(|job| job.fate());
        let fate = in_queue.or_else(|| Some(self.graph.parents[&dependency.job].ending.as_ref()?.fate));
        let verdict = fate.map(|fate| dependency.kind.verdict(fate));
        let conditions = &mut self.job_mut(id).conditions;
        conditions.pending.remove(&dependency);
        conditions.impossible.remove(&dependency);
        match verdict {
            None => conditions.has_pruned_parent = true,
            _ if dependency.kind.pairs_tasks() => conditions.task_by_task.push(dependency),
            Some(DependencyState::Met) => {}
            Some(DependencyState::Pending) => _ = conditions.pending.insert(dependency),
            Some(DependencyState::Impossible) => _ = conditions.impossible.insert(dependency),
        }
    }

    /// None if it has been pruned.
    fn tasks_of_parent(&self, id: JobId) -> Option<(&Array, &TaskMap)> {
        let in_queue = self.jobs.get(&id).map(|job| (&job.definition.spec.array, &job.tasks));
        in_queue.or_else(|| self.graph.parents[&id].ending.as_ref().map(|ending| (&ending.array, &ending.tasks)))
    }

    /// For a job whose waiting tasks are all blocked.
    pub(super) fn blocking_reason(&self, job: &Job) -> WaitReason {
        if self.is_deferred(job) { WaitReason::Begin } else { WaitReason::Dependency }
    }

    /// In words, with a hint.
    pub(super) fn describe_dependencies(&self, job: &Job) -> (String, Option<String>) {
        let is_unfinished = |dependency: &&Dependency| self.jobs.contains_key(&dependency.job);
        let each: BTreeSet<_> = job.conditions.task_by_task.iter().filter(is_unfinished).collect();
        let mut unmet = job.conditions.pending.iter().chain(each);
        let Some(first) = unmet.next() else { return ("what it depends on has just ended".into(), None) };
        let more = Some(unmet.count()).filter(|more| *more > 0).map(|more| format!(", and it depends on {more} more"));
        let summary = format!("it runs once {}{}", first.describe(), more.unwrap_or_default());
        (summary, Some(format!("`dunlin why {}`", first.job)))
    }
}

/// From the first to the last. The span must not be empty.
fn indices_at(array: &Array, span: &Range<Position>) -> RangeInclusive<u32> {
    array.index_at(span.start)..=array.index_at(span.end - 1)
}

fn same_indices(from: &Array, span: &Range<Position>, to: &Array) -> Range<Position> {
    let indices = indices_at(from, span);
    to.positions_between(*indices.start(), *indices.end())
}
