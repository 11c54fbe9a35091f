//! Why a job waits, from the values that scheduling itself goes by.

use std::collections::{BTreeSet, HashMap};

use super::Queue;
use super::job::Job;
use super::order::{Entry, Tier};
use super::quotas::{Promised, Shortage};
use super::timeline::Timeline;
use crate::messages::shard::Shape;
use crate::messages::why::{Ahead, WaitReason, Waiting};
use crate::model::ids::{JobId, NodeId, ShapeId};
use crate::model::policy::{Measure, Scope};
use crate::model::spec::{Input, Intake};
use crate::model::time::Timestamp;
use crate::model::usage::Load;

const MOST_NAMED: usize = 3;
/// An estimate plays the tasks ahead through. It is given up after looking at this many slots.
const ESTIMATE_EFFORT: usize = 100_000;

/// What is the same for all jobs of a shape.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    has_open_nodes: bool,
    meets_reservation: bool,
}

impl Queue {
    /// For a listing: each costs a few look-ups.
    pub fn wait_reasons(&self, jobs: &[JobId]) -> Vec<Option<WaitReason>> {
        let mut seen = HashMap::new();
        jobs.iter().map(|id| self.wait_reason(self.jobs.get(id)?, &mut seen)).collect()
    }

    /// The jobs with tasks to start that no known node could run: how many, and the first.
    pub fn unfit_jobs(&self) -> Option<(u64, JobId)> {
        let unfit = self.shapes.infeasible().flat_map(|shape| self.order.jobs_of(shape));
        unfit.fold(None, |found, id| Some(found.map_or((1, id), |(count, first)| (count + 1, id.min(first)))))
    }

    /// How many jobs no node or limit could ever let start; and for the first few, why, with what each asks for.
    pub fn misfits(&self, most: usize) -> (usize, Vec<String>) {
        let is_hopeless = |head: &Entry| self.obstacle(*head) == Err(None);
        let over_limits = self
            .order
            .heads()
            .take(4096)
            .filter(is_hopeless)
            .flat_map(|head| self.order.lane(head))
            .map(|entry| entry.job());
        let mut jobs: Vec<JobId> =
            self.shapes.infeasible().flat_map(|shape| self.order.jobs_of(shape)).chain(over_limits).collect();
        jobs.sort_unstable();
        let describe = |id: &JobId| {
            let job = &self.jobs[id];
            Some(format!("{} (of {}, asking for {})", self.misfit(*id)?, job.definition.owner, job.need))
        };
        (jobs.len(), jobs.iter().take(most).filter_map(describe).collect())
    }

    /// Those that are being kept for a waiting job. For the simulation.
    pub fn reserved_nodes(&self) -> Vec<String> {
        self.reservations.keys().map(|node| self.members[node].record.spec.name.clone()).collect()
    }

    fn shortage(&self, job: &Job) -> Option<Shortage> {
        let charge = self.shapes[job.entry.shape].charge;
        self.quotas
            .hopeless(&job.draws, charge)
            .or(self.quotas.headroom(&job.draws, charge, &Promised::default()).err())
    }

    pub(super) fn wait_reason(&self, job: &Job, seen: &mut HashMap<ShapeId, Outlook>) -> Option<WaitReason> {
        let (counts, known) = (job.tasks.counts(), &self.shapes[job.entry.shape]);
        let evicts = || {
            let is_own = |claim: &super::reservations::Claim| claim.job == job.definition.id;
            self.reservations.values().any(|reservation| reservation.evicts && reservation.claims.iter().any(is_own))
        };
        let mut outlook = || {
            *seen.entry(job.entry.shape).or_insert_with(|| Outlook {
                has_open_nodes: self.has_open_nodes(&known.shape),
                meets_reservation: self.reservers(&known.shape).next().is_some(),
            })
        };
        Some(match self.shortage(job) {
            _ if counts.unfinished() == 0 && job.definition.spec.intake == Intake::Held => WaitReason::Held,
            _ if counts.unfinished() == 0 && job.definition.spec.is_open() => WaitReason::Open,
            _ if counts.waiting + counts.held == 0 => return None,
            _ if counts.waiting == 0 && job.admin_hold => WaitReason::AdminHold,
            _ if counts.waiting == 0 => WaitReason::Held,
            _ if counts.waiting == u64::from(job.tasks.blocked()) => self.blocking_reason(job),
            _ if self.paused => WaitReason::DiskFull,
            _ if !known.is_feasible() && self.shapes.is_judged(job.entry.shape) => WaitReason::NoNode,
            _ if job.allowance() <= 0 => WaitReason::MaxRunning,
            _ if job.reserved > 0 && evicts() => WaitReason::Preempting,
            _ if job.reserved > 0 => WaitReason::Reserved,
            _ if !outlook().has_open_nodes => WaitReason::Unavailable,
            _ if job.demand() == 0 => WaitReason::Starting,
            Some(shortage) if matches!(self.quotas.scope(shortage), Scope::Licence(_)) => WaitReason::Licence,
            Some(_) => WaitReason::Limit,
            None if outlook().meets_reservation || self.rivals_ahead(job.entry, 16).next().is_some() => {
                WaitReason::Priority
            }
            None => WaitReason::Resources,
        })
    }

    /// The jobs that have reserved nodes that this shape could use.
    fn reservers(&self, shape: &Shape) -> impl Iterator<Item = Entry> {
        let met = self.reservations.iter().filter(|(node, _)| self.members[node].could_run(shape));
        met.flat_map(|(_, reservation)| &reservation.claims).map(|claim| self.jobs[&claim.job].entry)
    }

    /// The heads of those among the first lanes ahead that want the same nodes, or the same quota.
    fn rivals_ahead(&self, own: Entry, lanes: usize) -> impl Iterator<Item = Entry> {
        let ahead = self.order.ahead_of(own, |share| self.shares.level(share, Load::default(), self.now)).take(lanes);
        let (job, known) = (&self.jobs[&own.job()], &self.shapes[own.shape]);
        ahead.filter(move |head| match self.obstacle(*head) {
            Ok(()) => !self.shapes[head.shape].shape.nodes.is_disjoint(&known.shape.nodes),
            Err(shortage) => shortage.is_some_and(|shortage| job.draws.takes_from(shortage, known.charge)),
        })
    }

    /// None unless it has a task that waits or is held.
    pub fn why(&self, id: JobId) -> Option<Waiting> {
        let job = self.jobs.get(&id)?;
        let reason = self.wait_reason(job, &mut HashMap::new())?;
        let (own, shape) = (job.entry, &*self.shapes[job.entry.shape].shape);
        let census = self.census(job);
        let competes = matches!(reason, WaitReason::Priority | WaitReason::Resources);
        let in_lane =
            |head| self.order.lane(head).take_while(move |one| one.payer != own.payer || one.always_precedes(&own));
        let mut ahead: Vec<Entry> =
            self.rivals_ahead(own, if competes { usize::MAX } else { 0 }).flat_map(in_lane).collect();
        let in_order = ahead.len();
        let mut reservers: BTreeSet<Entry> = self.reservers(shape).filter(|_| competes).collect();
        ahead.iter().for_each(|entry| _ = reservers.remove(entry));
        ahead.extend(reservers);
        let reserved = self.reservations.iter().filter(|(_, one)| one.claims.iter().any(|claim| claim.job == id));
        let until = |node: &NodeId| self.members[node].site.door.gate.as_ref()?.until;
        let reserved = reserved.map(|(node, _)| (until(node), &self.members[node].record.spec.name));
        let (until, node) = reserved.min_by_key(|(until, _)| (until.is_none(), *until)).unzip();
        let begin = job.definition.spec.begin.filter(|_| reason == WaitReason::Begin);
        let estimated_start = match &job.muster {
            Some(muster) => muster.ready_by,
            None if competes => self.estimate(shape, &ahead),
            None => until.flatten().or(begin),
        };
        let (node, shortage) = (node.map_or("", String::as_str), self.shortage(job));
        let limit = shortage.map(|shortage| self.quotas.describe(shortage)).unwrap_or_default();
        let (summary, advice) = match reason {
            WaitReason::Held => ("it is held".into(), Some(format!("`dunlin release {id}` lets it go"))),
            WaitReason::AdminHold => ("an admin has held it".into(), Some("only an admin can release it".into())),
            WaitReason::Dependency => self.describe_dependencies(job),
            WaitReason::Open => {
                ("its tasks have ended, and it is open for more".into(), Some(format!("`dunlin close {id}` ends it")))
            }
            WaitReason::Begin => ("its --begin time has not come".into(), None),
            WaitReason::DiskFull => {
                ("the server's disk is full".into(), Some("free some room, perhaps with `dunlin prune`".into()))
            }
            WaitReason::NoNode if census.nodes == 0 => {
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
                (format!("it is next on {} nodes, which are kept for it while the tasks there end", job.width()), None)
            }
            WaitReason::Reserved => {
                (format!("it is next on {node}, which is kept for it while the tasks there end"), None)
            }
            WaitReason::Unavailable if job.is_gang() => {
                ("too few of the nodes that could run it take it now".into(), None)
            }
            WaitReason::Unavailable => ("none of the nodes that could run it takes it now".into(), None),
            WaitReason::Starting => ("it has been placed, and is about to start".into(), None),
            WaitReason::Limit if shortage.is_some_and(|shortage| shortage.measure == Measure::Output) => {
                let own = format!("; for this job's own, `dunlin cancel {id}` first, and `dunlin retry {id}` after");
                (
                    limit,
                    Some(format!(
                        "free some with `dunlin prune --output-only JOB`{}",
                        if job.output_bytes > 0 { &own } else { "" }
                    )),
                )
            }
            WaitReason::Limit | WaitReason::Licence => {
                match self.quotas.hopeless(&job.draws, self.shapes[own.shape].charge) {
                    Some(_) => (
                        format!("even one task is too much: {limit}"),
                        Some(format!("ask for less with `dunlin edit {id}`, or ask an admin")),
                    ),
                    None => (limit, None),
                }
            }
            WaitReason::Priority => ("other jobs are ahead of it".into(), None),
            WaitReason::Resources => ("it is first in line, and waits for room".into(), None),
        };
        let is_batch = |one: &&Entry| self.jobs[&one.job()].definition.spec.input != Input::Terminal;
        let own_ahead = ahead
            .iter()
            .filter(|one| (one.payer, one.tier) == (own.payer, own.tier))
            .filter(is_batch)
            .map(|one| one.turn.0.0)
            .max();
        let reorder = own_ahead.map(|most| {
            format!("`dunlin edit {id} --priority {}` puts it before your other jobs", most.saturating_add(1))
        });
        let concerns_nodes =
            competes || matches!(reason, WaitReason::NoNode | WaitReason::Unavailable | WaitReason::Reserved);
        Some(Waiting {
            reason,
            summary,
            nodes: census.nodes,
            ruled_out: if concerns_nodes { census.ruled_out } else { Vec::new() },
            jobs_ahead: ahead.len() as u64,
            ahead: ahead
                .iter()
                .enumerate()
                .take(MOST_NAMED)
                .map(|(at, one)| self.explain_lead(*one, own, at >= in_order))
                .collect(),
            estimated_start,
            advice: advice
                .into_iter()
                .chain(census.advice.filter(|_| concerns_nodes && reason != WaitReason::Reserved))
                .chain(reorder)
                .collect(),
        })
    }

    fn explain_lead(&self, ahead: Entry, own: Entry, by_reservation: bool) -> Ahead {
        let [their_group, own_group] = [ahead, own].map(|entry| self.shares.group_of(entry.payer));
        let user = self.jobs[&ahead.job()].definition.owner.clone();
        let because = match (ahead.tier, &self.shares.payer(their_group).account) {
            _ if by_reservation => "it has a reservation".into(),
            (Tier::Lifted(_), _) if ahead.tier != own.tier || ahead.payer != own.payer => {
                "an admin has lifted it".into()
            }
            _ if ahead.tier != own.tier => "yours is preemptible".into(),
            _ if ahead.payer == own.payer && ahead.turn.0 != own.turn.0 => "it has a higher priority".into(),
            _ if ahead.payer == own.payer => "it was submitted earlier".into(),
            (_, Some(account)) if their_group != own_group => {
                format!("the account {account} has used less of its share")
            }
            _ => format!("{user} has used less of their share"),
        };
        Ahead { job: ahead.job(), user, because }
    }

    /// Starts the tasks ahead, in order, each where time limits make room first.
    fn estimate(&self, own: &Shape, ahead: &[Entry]) -> Option<Timestamp> {
        if own.width > 1 || ahead.iter().any(|entry| self.jobs[&entry.job()].is_gang()) {
            return None;
        }
        let suitable = self.members.iter().filter(|(_, member)| member.could_run(own) && member.takes_work());
        let (mut timelines, mut effort) = (Vec::<(NodeId, Timeline)>::new(), 0);
        for (node, _) in suitable {
            let mut timeline = self.timeline(*node);
            effort += timeline.stays.len() + 1;
            let claims = self.reservations.get(node).into_iter().flat_map(|reservation| &reservation.claims);
            if self.gang_at(*node).is_none()
                && claims
                    .map(|claim| &self.jobs[&claim.job])
                    .all(|job| timeline.book(&job.need, job.definition.spec.time_limit()))
            {
                timelines.push((*node, timeline));
            }
            (effort < ESTIMATE_EFFORT).then_some(())?;
        }
        let mut first_opening = |timelines: &[(NodeId, Timeline)], shape: &Shape| {
            effort += timelines.iter().map(|(_, timeline)| timeline.stays.len() + 1).sum::<usize>();
            let opening = |(at, (node, timeline)): (usize, &(NodeId, Timeline))| {
                let (time, _) = timeline.certain_opening(&shape.need).filter(|_| shape.allows(*node))?;
                self.members[node].site.admits(shape, time).then_some((time, at))
            };
            (effort < 4 * ESTIMATE_EFFORT).then(|| timelines.iter().enumerate().filter_map(opening).min())
        };
        for entry in ahead {
            let shape = &self.shapes[entry.shape].shape;
            for _ in self.jobs[&entry.job()].reserved..self.jobs[&entry.job()].demand() {
                let Some((_, at)) = first_opening(&timelines, shape)? else { break };
                timelines[at].1.book(&shape.need, shape.time_limit);
            }
        }
        first_opening(&timelines, own)?.map(|(time, _)| time)
    }
}
