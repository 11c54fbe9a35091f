//! Why a job waits, from the values that scheduling itself goes by.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::filter_report::FilterReport;
use crate::messages::negotiator::NodeSnapshot;
use crate::messages::why::{Ahead, WaitReason, Waiting};
use crate::model::ids::{JobId, ShapeId};
use crate::model::policy::{Measure, Scope};
use crate::model::shape::Shape;
use crate::model::spec::{Input, Intake};
use crate::model::sub_queue::Tier;
use crate::model::time::Timestamp;
use crate::model::timeline::Timeline;
use crate::model::usage::Load;
use crate::sched::queue::Queue;
use crate::sched::queue::parts::job::Job;
use crate::sched::queue::parts::pending::Pending;
use crate::sched::queue::parts::quotas::{Promised, Shortage};
use crate::sched::queue::ranking::QuotaCheck;

/// How many of the jobs ahead are named.
const MOST_NAMED: usize = 3;
/// An estimate plays the tasks ahead through. It is given up after looking at this many slots.
const ESTIMATE_EFFORT: usize = 400_000;

/// What is the same for all jobs with one shape and time limit, so that a long listing works it out once.
pub(super) type Outlooks = HashMap<(ShapeId, Option<Duration>), Outlook>;

#[derive(Clone, Copy)]
pub(super) struct Outlook {
    has_open_nodes: bool,
    meets_reservation: bool,
}

impl Queue {
    /// For a listing: each job costs a few look-ups.
    pub fn wait_reasons(&self, jobs: &[JobId]) -> Vec<Option<WaitReason>> {
        let mut outlooks = Outlooks::new();
        jobs.iter().map(|id| self.wait_reason(self.jobs.get(*id)?, &mut outlooks)).collect()
    }

    /// The jobs with tasks to start that no known node could run: how many they are, and the first.
    pub fn unfit_jobs(&self) -> Option<(u64, JobId)> {
        let unfit = || self.shapes.infeasible().flat_map(|shape| self.pending.jobs_of(shape));
        Some((unfit().count() as u64, unfit().min()?))
    }

    /// How many jobs no node or limit could ever let start, and for the first few, why.
    pub fn misfits(&self, most: usize) -> (usize, Vec<String>) {
        let is_hopeless =
            |head: &Pending| self.check_quota(&self.jobs[head.job()], &Promised::default()) == QuotaCheck::Never;
        let over_limits = self.pending.heads().take(4096).filter(is_hopeless);
        let over_limits =
            over_limits.flat_map(|head| self.pending.jobs_in(head.sub_queue)).map(|pending| pending.job());
        let mut jobs: Vec<JobId> =
            self.shapes.infeasible().flat_map(|shape| self.pending.jobs_of(shape)).chain(over_limits).collect();
        jobs.sort_unstable();
        let describe = |&id: &JobId| {
            let job = &self.jobs[id];
            Some(format!("{} (of {}, asking for {})", self.misfit(id)?, job.definition.owner, job.need))
        };
        (jobs.len(), jobs.iter().take(most).filter_map(describe).collect())
    }

    /// The shape whose nodes `why` needs the shards' snapshots of. None if it needs none for this job.
    pub fn shape_to_explain(&self, id: JobId) -> Option<Arc<Shape>> {
        let job = self.jobs.get(id)?;
        let reason = self.wait_reason(job, &mut Outlooks::new())?;
        concerns_nodes(reason).then(|| self.slot_request(job).shape)
    }

    /// None unless the job has a task that waits or is held.
    pub fn why(&self, id: JobId, snapshots: &[NodeSnapshot]) -> Option<Waiting> {
        let job = self.jobs.get(id)?;
        let reason = self.wait_reason(job, &mut Outlooks::new())?;
        let report = self.filter_report(job, snapshots);
        let competes = matches!(reason, WaitReason::Priority | WaitReason::Resources);
        let (ahead, in_order) = if competes { self.jobs_ahead(job) } else { (Vec::new(), 0) };
        let reserved = self.reservations.of_job(id).filter_map(|(_, reservation)| {
            Some((reservation.ready_by(self.now), self.nodes[reservation.nodes.values().next()?.id].name()))
        });
        let (ready_by, node) =
            reserved.min_by_key(|(ready_by, _)| (ready_by.is_none(), *ready_by)).unwrap_or((None, ""));
        let estimated_start = match reason {
            WaitReason::Begin => job.spec().begin,
            WaitReason::Preempting => None,
            _ if competes => self.estimate_start(job, &ahead, snapshots),
            _ => ready_by,
        };
        let (summary, advice) = self.describe(job, reason, node, &report);
        let mut advice = Vec::from_iter(advice);
        if concerns_nodes(reason) && reason != WaitReason::Reserved {
            advice.extend(report.advice);
        }
        advice.extend(self.advice_on_priority(job, &ahead));
        let named = ahead.iter().enumerate().take(MOST_NAMED);
        Some(Waiting {
            reason,
            summary,
            nodes: report.nodes,
            ruled_out: if concerns_nodes(reason) { report.ruled_out } else { Vec::new() },
            jobs_ahead: ahead.len() as u64,
            ahead: named.map(|(place, other)| self.explain_lead(*other, job.pending, place >= in_order)).collect(),
            estimated_start,
            advice,
        })
    }

    /// About how many of the job's tasks wait on nodes for a slot.
    pub(super) fn prefetched_of(&self, job: &Job) -> u32 {
        let tasks = job.tasks();
        let unstarted = tasks.counts().waiting - u64::from(tasks.unplaced() + tasks.blocked());
        self.allocations.totals(&job.run_queue_key()).prefetched.min(unstarted as u32)
    }

    pub(super) fn wait_reason(&self, job: &Job, outlooks: &mut Outlooks) -> Option<WaitReason> {
        let (counts, shape) = (job.tasks().counts(), job.pending.shape());
        let mut outlook = || {
            *outlooks.entry((shape, job.spec().time_limit())).or_insert_with(|| Outlook {
                has_open_nodes: self.has_open_nodes(job),
                meets_reservation: self.reservers(job).next().is_some(),
            })
        };
        let reservations = || self.reservations.of_job(job.id()).map(|(_, reservation)| reservation);
        Some(match self.shortage(job) {
            _ if counts.unfinished() == 0 && job.spec().intake == Intake::Held => WaitReason::Held,
            _ if counts.unfinished() == 0 && job.spec().is_open() => WaitReason::Open,
            _ if counts.waiting + counts.held == 0 => return None,
            _ if counts.waiting == 0 && job.admin_hold => WaitReason::AdminHold,
            _ if counts.waiting == 0 => WaitReason::Held,
            _ if counts.waiting == u64::from(job.tasks().blocked()) && self.dependencies.is_deferred(job) => {
                WaitReason::Begin
            }
            _ if counts.waiting == u64::from(job.tasks().blocked()) => WaitReason::Dependency,
            _ if self.dispatcher.is_paused() => WaitReason::DiskFull,
            _ if self.shapes.is_infeasible(shape) => WaitReason::NoNode,
            _ if self.allowance(job) <= 0 => WaitReason::MaxRunning,
            _ if reservations().any(|reservation| reservation.is_preempting()) => WaitReason::Preempting,
            _ if reservations().next().is_some() => WaitReason::Reserved,
            _ if !outlook().has_open_nodes => WaitReason::Unavailable,
            _ if self.demand(job) == 0 && self.prefetched_of(job) == 0 => WaitReason::Starting,
            Some(shortage) if matches!(self.accounting.quotas.scope(shortage), Scope::Licence(_)) => {
                WaitReason::Licence
            }
            Some(_) => WaitReason::Limit,
            None if outlook().meets_reservation || self.rivals_ahead(job, 16).next().is_some() => WaitReason::Priority,
            None => WaitReason::Resources,
        })
    }

    fn shortage(&self, job: &Job) -> Option<Shortage> {
        let (quotas, charge) = (&self.accounting.quotas, self.shapes[job.pending.shape()].charge);
        quotas.never_allows(&job.quotas, charge).or(quotas.headroom(&job.quotas, charge, &Promised::default()).err())
    }

    /// The jobs that have reserved nodes which this one could use.
    fn reservers(&self, job: &Job) -> impl Iterator<Item = Pending> {
        let (shape, all) = (self.shape_of(job), self.reservations.iter().map(|(_, reservation)| reservation));
        all.filter(|one| one.nodes.values().any(|node| self.nodes[node.id].could_run(shape))).map(|one| one.job)
    }

    /// Of the first `most` sub-queues ahead of the job, the heads of those that want the same nodes or the same quota.
    fn rivals_ahead(&self, job: &Job, most: usize) -> impl Iterator<Item = Pending> {
        let (own, known) = (job.pending, &self.shapes[job.pending.shape()]);
        let key = |share| self.accounting.shares.key(share, Load::default(), self.now);
        let of_owner =
            self.pending.heads_of(own.sub_queue.tier, own.sub_queue.share).take_while(move |head| head.rank < own.rank);
        self.pending.rivals_of(own.sub_queue, key).chain(of_owner).take(most).filter(move |head| {
            match self.check_quota(&self.jobs[head.job()], &Promised::default()) {
                QuotaCheck::Allowed => !self.shapes[head.shape()].shape.nodes.is_disjoint(&known.shape.nodes),
                QuotaCheck::Waits(shortage) => job.quotas.takes_from(shortage, known.charge),
                QuotaCheck::Never => false,
            }
        })
    }

    /// The jobs that go first, and how many of them do so by the order. The rest have reservations.
    fn jobs_ahead(&self, job: &Job) -> (Vec<Pending>, usize) {
        let own = job.pending;
        let goes_first = |other: &Pending| other.sub_queue.share != own.sub_queue.share || other.always_precedes(&own);
        let in_sub_queue = |head: Pending| self.pending.jobs_in(head.sub_queue).take_while(goes_first);
        let mut ahead: Vec<Pending> = self.rivals_ahead(job, usize::MAX).flat_map(in_sub_queue).collect();
        let in_order = ahead.len();
        let mut reservers: BTreeSet<Pending> = self.reservers(job).collect();
        for other in &ahead {
            reservers.remove(other);
        }
        ahead.extend(reservers);
        (ahead, in_order)
    }

    /// The reason in words, and what to do about it. `node` is one that the job has reserved.
    fn describe(&self, job: &Job, reason: WaitReason, node: &str, report: &FilterReport) -> (String, Option<String>) {
        let id = job.id();
        match reason {
            WaitReason::Held => ("it is held".into(), Some(format!("`dunlin release {id}` lets it go"))),
            WaitReason::AdminHold => ("an admin has held it".into(), Some("only an admin can release it".into())),
            WaitReason::Dependency => self.describe_dependencies(id),
            WaitReason::Open => {
                ("its tasks have ended, and it is open for more".into(), Some(format!("`dunlin close {id}` ends it")))
            }
            WaitReason::Begin => ("its --begin time has not come".into(), None),
            WaitReason::DiskFull => {
                ("the server's disk is full".into(), Some("free some room, perhaps with `dunlin prune`".into()))
            }
            WaitReason::NoNode if report.nodes == 0 => {
                ("the cluster has no nodes".into(), Some("start one with `dunlin agent`".into()))
            }
            WaitReason::NoNode if job.is_gang() => (self.describe_too_few_nodes(job), None),
            WaitReason::NoNode => ("no node can ever fit it".into(), None),
            WaitReason::MaxRunning => (
                "as many of its tasks run as its --max-running allows".into(),
                Some(format!("`dunlin edit {id} --max-running N`")),
            ),
            WaitReason::Preempting => (format!("tasks on {node} are being ended to make room for it"), None),
            WaitReason::Reserved if job.is_gang() => {
                let width = job.spec().width();
                (format!("it is next on {width} nodes, which are kept for it while the tasks there end"), None)
            }
            WaitReason::Reserved => {
                (format!("it is next on {node}, which is kept for it while the tasks there end"), None)
            }
            WaitReason::Unavailable if job.is_gang() => {
                ("too few of the nodes that could run it take it now".into(), None)
            }
            WaitReason::Unavailable => ("none of the nodes that could run it takes it now".into(), None),
            WaitReason::Starting => ("it has been placed, and is about to start".into(), None),
            WaitReason::Limit | WaitReason::Licence => self.describe_limit(job),
            WaitReason::Priority => ("other jobs are ahead of it".into(), None),
            WaitReason::Resources => ("it is first in line, and waits for room".into(), None),
        }
    }

    fn describe_limit(&self, job: &Job) -> (String, Option<String>) {
        let (id, quotas) = (job.id(), &self.accounting.quotas);
        let Some(shortage) = self.shortage(job) else { return Default::default() };
        let limit = quotas.describe(shortage);
        if shortage.measure == Measure::Output {
            let mut advice = String::from("free some with `dunlin prune --output-only JOB`");
            if job.output_bytes > 0 {
                advice += &format!("; for this job's own, `dunlin cancel {id}` first, and `dunlin retry {id}` after");
            }
            (limit, Some(advice))
        } else if quotas.never_allows(&job.quotas, self.shapes[job.pending.shape()].charge).is_some() {
            (
                format!("even one task is too much: {limit}"),
                Some(format!("ask for less with `dunlin edit {id}`, or ask an admin")),
            )
        } else {
            (limit, None)
        }
    }

    fn describe_dependencies(&self, id: JobId) -> (String, Option<String>) {
        let unmet = self.dependencies.unmet(id, &self.jobs);
        let Some((first, others)) = unmet.split_first() else {
            return ("what it depends on has just ended".into(), None);
        };
        let mut summary = format!("it runs once {}", first.describe());
        if !others.is_empty() {
            summary += &format!(", and it depends on {} more", others.len());
        }
        (summary, Some(format!("`dunlin why {}`", first.job)))
    }

    fn advice_on_priority(&self, job: &Job, ahead: &[Pending]) -> Option<String> {
        let own = job.pending.sub_queue;
        let of_owner =
            ahead.iter().filter(|other| (other.sub_queue.share, other.sub_queue.tier) == (own.share, own.tier));
        // A job at a terminal goes first whatever the priorities are.
        let batch = of_owner.filter(|other| self.jobs[other.job()].spec().input != Input::Terminal);
        let priority = batch.map(|other| other.rank.0.0).max()?.saturating_add(1);
        Some(format!("`dunlin edit {} --priority {priority}` puts it before your other jobs", job.id()))
    }

    fn explain_lead(&self, ahead: Pending, own: Pending, by_reservation: bool) -> Ahead {
        let (shares, theirs, ours) = (&self.accounting.shares, ahead.sub_queue, own.sub_queue);
        let (their_group, is_own) = (shares.group_of(theirs.share), theirs.share == ours.share);
        let user = self.jobs[ahead.job()].definition.owner.clone();
        let because = match (theirs.tier, &shares.association(their_group).account) {
            _ if by_reservation => "it has a reservation".into(),
            (Tier::Admin(_), _) if theirs.tier != ours.tier || !is_own => "an admin has lifted it".into(),
            _ if theirs.tier != ours.tier => "yours is preemptible".into(),
            _ if is_own && ahead.rank.0 != own.rank.0 => "it has a higher priority".into(),
            _ if is_own => "it was submitted earlier".into(),
            (_, Some(account)) if their_group != shares.group_of(ours.share) => {
                format!("the account {account} has used less of its share")
            }
            _ => format!("{user} has used less of their share"),
        };
        Ahead { job: ahead.job(), user, because }
    }

    /// Starts the tasks ahead on paper, in order, each where time limits make room first, and then the job's own.
    fn estimate_start(&self, job: &Job, ahead: &[Pending], snapshots: &[NodeSnapshot]) -> Option<Timestamp> {
        if job.is_gang() || ahead.iter().any(|other| self.jobs[other.job()].is_gang()) {
            return None;
        }
        let mut timelines = Vec::new();
        for node in snapshots.iter().filter(|node| node.resources.takes_work()) {
            let (capacity, used) = (&node.resources.capacity, node.resources.used.clone());
            let mut timeline = Timeline { capacity, used, slots: node.slots.clone()?, now: self.now };
            if node
                .claims
                .iter()
                .all(|claim| !claim.shape.is_gang() && timeline.book(&claim.shape.need, claim.time_limit()))
            {
                timelines.push((node, timeline));
            }
        }
        let mut effort = 0;
        // None once the effort is spent, and Some(None) if no node has a certain start for the job.
        let mut first_start = |timelines: &[(&NodeSnapshot, Timeline)], job: &Job| {
            effort += timelines.iter().map(|(_, timeline)| timeline.slots.len() + 1).sum::<usize>();
            let start_on = |(at, (node, timeline)): (usize, &(&NodeSnapshot, Timeline))| {
                let (start, _) = timeline.certain_start(&job.need).filter(|_| self.shape_of(job).allows(node.id))?;
                node.resources.availability.admits(job.spec().time_limit(), start).then_some((start, at))
            };
            (effort < ESTIMATE_EFFORT).then(|| timelines.iter().enumerate().filter_map(start_on).min())
        };
        for other in ahead.iter().map(|other| &self.jobs[other.job()]) {
            for _ in self.reservations.count_of(other.id())..self.demand(other) {
                let Some((_, at)) = first_start(&timelines, other)? else { break };
                timelines[at].1.book(&other.need, other.spec().time_limit());
            }
        }
        first_start(&timelines, job)?.map(|(start, _)| start)
    }
}

fn concerns_nodes(reason: WaitReason) -> bool {
    use WaitReason::{NoNode, Priority, Reserved, Resources, Unavailable};
    matches!(reason, Priority | Resources | NoNode | Unavailable | Reserved)
}
