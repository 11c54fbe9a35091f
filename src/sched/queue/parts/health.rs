//! Black-hole detection: finding the nodes on which tasks fail that succeed elsewhere.
//!
//! A job that fails on one node, too often for chance, excludes that node. Once the job succeeds elsewhere, the exclusion
//! counts as evidence against the node. Enough evidence, with no success on the node meanwhile, benches it. It comes back
//! by itself, on probation: it gets one task, and more only if that one does well.
//!
//! Any user can make their jobs fail on a node. So on a shared cluster it takes the jobs of two users, or those of root.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::job::Job;
use super::nodes::TICK;
use crate::model::ids::{JobId, NodeId};
use crate::model::outcome::{Outcome, Reason};
use crate::model::policy::ROOT;

/// A streak of failures is put down to the node when the job's failures elsewhere make it less likely than this.
const CHANCE: f64 = 1e-4;
const SHORTEST_STREAK: u32 = 3;
/// A task that cannot start is tried on this many nodes before the job is taken to be at fault.
const NODES_TRIED: usize = 3;
/// The weight of the evidence from a job that could not start or kept failing, and from one retried task.
const STRONG: u32 = 3;
const WEAK: u32 = 1;
/// An exclusion on weak evidence lasts this long.
const WEAK_TICKS: u32 = 10;
const ENOUGH_TO_BENCH: u32 = 2 * STRONG;
/// Each failed probation doubles the time on the bench, this often at most.
const MOST_DOUBLINGS: u32 = 5;
/// A task on probation that has run this long counts as doing well.
const PROBATION_TICKS: u32 = 10;

pub struct NodeHealth {
    bench_ticks: u32,
    is_shared: bool,
    jobs: FxHashMap<JobId, JobHistory>,
    /// Only nodes against which there is evidence, or that are benched or on probation.
    nodes: BTreeMap<NodeId, NodeHistory>,
    /// Jobs that exclude some node.
    excluding: BTreeSet<JobId>,
    changes: HealthChanges,
}

/// What the Queue must act on.
#[derive(Default)]
pub struct HealthChanges {
    /// Jobs whose exclusions have changed.
    pub jobs: BTreeSet<JobId>,
    /// Nodes that have been benched, or have moved on in their probation.
    pub nodes: BTreeSet<NodeId>,
}

#[derive(Default)]
struct JobHistory {
    successes: u64,
    failures: u64,
    /// Failures on each node since the job last succeeded there.
    streaks: BTreeMap<NodeId, u32>,
    succeeded_on: BTreeSet<NodeId>,
    exclusions: BTreeMap<NodeId, Exclusion>,
    /// It has failed to start wherever it was tried.
    is_at_fault: bool,
}

struct Exclusion {
    cause: String,
    /// Zero once it has been counted against the node.
    weight: u32,
    ticks_left: Option<u32>,
}

#[derive(Default)]
struct NodeHistory {
    /// From each job: its owner, and the weight.
    evidence: BTreeMap<JobId, (String, u32)>,
    /// The users whose jobs have benched it by failing on probation.
    failed_probes: BTreeSet<String>,
    benchings: u32,
    probation: Option<Probation>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Probation {
    Benched { reason: String, ticks_left: u32 },
    AwaitingProbe,
    Probing { ticks: u32 },
}

/// An attempt that has failed.
pub struct Failure<'a> {
    pub job: JobId,
    pub node: NodeId,
    pub outcome: &'a Outcome,
    pub has_retries: bool,
    /// The job's tasks that run on other nodes. They are evidence too: a black hole gets through many tasks before any of
    /// those ends.
    pub running_elsewhere: u64,
}

impl JobHistory {
    fn is_beyond_chance(&self, node: NodeId, running_elsewhere: u64) -> bool {
        let streak = self.streaks.get(&node).copied().unwrap_or(0);
        let failed = (self.failures - u64::from(streak)) as f64;
        let rate = (failed + 1.0) / (failed + (self.successes + running_elsewhere) as f64 + 2.0);
        streak >= SHORTEST_STREAK && rate.powi(streak.min(1000) as i32) < CHANCE
    }
}

impl NodeHealth {
    pub fn new(bench_time: Duration, is_shared: bool) -> Self {
        Self {
            bench_ticks: bench_time.div_duration_f64(TICK).ceil().clamp(1.0, 1e6) as u32,
            is_shared,
            jobs: FxHashMap::default(),
            nodes: BTreeMap::new(),
            excluding: BTreeSet::new(),
            changes: HealthChanges::default(),
        }
    }

    pub fn take_changes(&mut self) -> HealthChanges {
        std::mem::take(&mut self.changes)
    }

    /// The nodes that the job excludes, each with the failure that led to it.
    pub fn exclusions(&self, job: JobId) -> impl Iterator<Item = (NodeId, &str)> {
        let exclusions = self.jobs.get(&job).into_iter().flat_map(|history| &history.exclusions);
        exclusions.map(|(node, exclusion)| (*node, exclusion.cause.as_str()))
    }

    /// If so, prefetch would only feed the node more tasks to fail.
    pub fn is_failing_on(&self, job: JobId, node: NodeId) -> bool {
        let Some(history) = self.jobs.get(&job) else { return false };
        history
            .streaks
            .get(&node)
            .is_some_and(|streak| *streak >= SHORTEST_STREAK || !history.succeeded_on.contains(&node))
    }

    pub fn bench_reason(&self, node: NodeId) -> Option<&String> {
        if let Some(Probation::Benched { reason, .. }) = self.probation(node) { Some(reason) } else { None }
    }

    pub fn may_get_work(&self, node: NodeId) -> bool {
        matches!(self.probation(node), None | Some(Probation::AwaitingProbe))
    }

    /// If so, it may get one task, and `start_probe` must be called when it does.
    pub fn awaits_probe(&self, node: NodeId) -> bool {
        self.probation(node) == Some(&Probation::AwaitingProbe)
    }

    pub fn start_probe(&mut self, node: NodeId) {
        self.nodes.entry(node).or_default().probation = Some(Probation::Probing { ticks: 0 });
        self.changes.nodes.insert(node);
    }

    pub fn note_success(&mut self, job: &Job, node: NodeId) {
        // A job of one task has no further use for a history, unless it has one from earlier failures.
        if !job.spec().is_lone_task() || self.jobs.contains_key(&job.id()) {
            let history = self.jobs.entry(job.id()).or_default();
            history.successes += 1;
            history.streaks.remove(&node);
            history.succeeded_on.insert(node);
            let uncounted = history.exclusions.iter_mut().filter(|(other, one)| **other != node && one.weight > 0);
            let evidence: Vec<_> =
                uncounted.map(|(other, one)| (*other, std::mem::take(&mut one.weight), one.cause.clone())).collect();
            for (other, weight, cause) in evidence {
                self.count_against(other, job, weight, &cause);
            }
        }
        let Some(history) = self.nodes.get_mut(&node) else { return };
        history.evidence.clear();
        if matches!(history.probation, None | Some(Probation::Probing { .. })) {
            self.clear(node);
        }
    }

    /// Returns whether the task never started and is to be tried elsewhere, at no cost to its retries. `has_other_node`
    /// says whether the job could still run if it excluded this node too.
    pub fn note_failure(&mut self, failure: &Failure, has_other_node: impl FnOnce() -> bool) -> bool {
        let &Failure { job, node, outcome, has_retries, running_elsewhere } = failure;
        let Some(reason @ (Reason::Launch | Reason::Exit | Reason::Signal)) = outcome.reason else { return false };
        let failed_to_start = reason == Reason::Launch;
        let was_probe = matches!(self.probation(node), Some(Probation::Probing { .. }));
        let history = self.jobs.entry(job).or_default();
        history.failures += 1;
        *history.streaks.entry(node).or_default() += 1;
        if history.exclusions.contains_key(&node) {
            return failed_to_start;
        }
        let is_worth_a_try = !history.is_at_fault && history.exclusions.len() + 1 < NODES_TRIED;
        let weight = if history.is_beyond_chance(node, running_elsewhere) {
            Some(STRONG)
        } else if failed_to_start {
            (is_worth_a_try || history.successes + running_elsewhere > history.failures).then_some(STRONG)
        } else {
            // A retry goes elsewhere, and so does the rest of a job whose task was a probe.
            ((has_retries || was_probe) && is_worth_a_try && !history.succeeded_on.contains(&node)).then_some(WEAK)
        };
        if let Some(weight) = weight.filter(|_| has_other_node()) {
            let ticks_left = (weight == WEAK).then_some(WEAK_TICKS);
            history.exclusions.insert(node, Exclusion { cause: outcome.describe(), weight, ticks_left });
            self.exclusions_changed(job);
            return failed_to_start;
        }
        // The job has failed on yet another node, so its earlier failures look less like their nodes' fault. What one
        // failure to start has shown still stands, unless the job cannot start here either.
        history.is_at_fault |= failed_to_start;
        let is_doubtful = |(other, exclusion): &(&NodeId, &Exclusion)| {
            let had_streak = history.streaks.get(other) >= Some(&SHORTEST_STREAK);
            !history.is_beyond_chance(**other, running_elsewhere)
                && (failed_to_start || exclusion.ticks_left.is_some() || had_streak)
        };
        let doubtful: Vec<NodeId> = history.exclusions.iter().filter(is_doubtful).map(|(other, _)| *other).collect();
        self.lift_exclusions(job, |other, _| doubtful.contains(&other));
        false
    }

    pub fn bench(&mut self, node: NodeId, reason: String) {
        let history = self.nodes.entry(node).or_default();
        let ticks_left = self.bench_ticks << history.benchings.min(MOST_DOUBLINGS);
        history.probation = Some(Probation::Benched { reason, ticks_left });
        history.benchings += 1;
        history.evidence.clear();
        self.changes.nodes.insert(node);
    }

    /// Forgets all that is held against the node.
    pub fn clear(&mut self, node: NodeId) {
        if self.nodes.remove(&node).is_some_and(|history| history.probation.is_some()) {
            self.changes.nodes.insert(node);
        }
    }

    pub fn forget_job(&mut self, job: JobId) {
        if self.jobs.remove(&job).is_some() {
            self.excluding.remove(&job);
            self.changes.jobs.remove(&job);
        }
    }

    pub fn needs_ticks(&self) -> bool {
        let is_timed =
            |history: &NodeHistory| history.probation.as_ref().is_some_and(|now| *now != Probation::AwaitingProbe);
        !self.excluding.is_empty() || self.nodes.values().any(is_timed)
    }

    /// `has_node` says whether a job has any open node left that it does not exclude.
    pub fn tick(&mut self, is_idle: impl Fn(NodeId) -> bool, has_node: impl Fn(JobId) -> bool) {
        for node in self.nodes.keys().copied().collect::<Vec<_>>() {
            self.age_probation(node, is_idle(node));
        }
        for job in self.excluding.clone() {
            let has_node = has_node(job);
            self.lift_exclusions(job, |_, exclusion| {
                exclusion.ticks_left = exclusion.ticks_left.map(|ticks| ticks - 1);
                !has_node || exclusion.ticks_left == Some(0)
            });
        }
    }

    fn age_probation(&mut self, node: NodeId, is_idle: bool) {
        let Some(probation) = self.nodes.get_mut(&node).and_then(|history| history.probation.as_mut()) else { return };
        match probation {
            Probation::AwaitingProbe => {}
            Probation::Benched { ticks_left: ticks_left @ 2.., .. } => *ticks_left -= 1,
            Probation::Probing { ticks: PROBATION_TICKS.. } => self.clear(node),
            Probation::Probing { ticks } if !is_idle => *ticks += 1,
            Probation::Probing { .. } => {
                *probation = Probation::AwaitingProbe;
                self.changes.nodes.insert(node);
            }
            Probation::Benched { .. } => {
                *probation = Probation::AwaitingProbe;
                self.changes.nodes.insert(node);
                for job in self.excluding.clone() {
                    self.lift_exclusions(job, |excluded, _| excluded == node);
                }
            }
        }
    }

    fn count_against(&mut self, node: NodeId, job: &Job, weight: u32, cause: &str) {
        let (id, owner) = (job.id(), &job.definition.owner);
        let is_trusted = !self.is_shared || owner == ROOT;
        let history = self.nodes.entry(node).or_default();
        match history.probation {
            Some(Probation::Benched { .. }) => return,
            Some(_) => {
                if is_trusted || history.failed_probes.insert(owner.clone()) {
                    self.bench(node, format!("job {id} failed here too, and succeeds elsewhere: {cause}"));
                }
                return;
            }
            None => {}
        }
        // One user's jobs can give only half of the evidence that it takes.
        let from_owner: u32 =
            history.evidence.values().filter(|(user, _)| user == owner).map(|(_, weight)| weight).sum();
        let allowed = if is_trusted { weight } else { STRONG.saturating_sub(from_owner) };
        if allowed > 0 {
            let (_, counted) = history.evidence.entry(id).or_insert_with(|| (owner.clone(), 0));
            *counted = weight.min(*counted + allowed);
        }
        if history.evidence.values().map(|(_, weight)| weight).sum::<u32>() >= ENOUGH_TO_BENCH {
            let jobs = history.evidence.keys().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            self.bench(node, format!("tasks of jobs {jobs} fail here and succeed elsewhere: {cause}"));
        }
    }

    fn lift_exclusions(&mut self, job: JobId, mut is_lifted: impl FnMut(NodeId, &mut Exclusion) -> bool) {
        let Some(history) = self.jobs.get_mut(&job) else { return };
        if history.exclusions.extract_if(.., |node, exclusion| is_lifted(*node, exclusion)).count() > 0 {
            self.exclusions_changed(job);
        }
    }

    fn exclusions_changed(&mut self, job: JobId) {
        if self.exclusions(job).next().is_some() {
            self.excluding.insert(job);
        } else {
            self.excluding.remove(&job);
        }
        self.changes.jobs.insert(job);
    }

    fn probation(&self, node: NodeId) -> Option<&Probation> {
        self.nodes.get(&node)?.probation.as_ref()
    }
}
