//! Turning a shard's placement into grants.
//!
//! A placement names a run queue, and not a job. The Queue fills it with the first tasks that wait for such a slot now, so
//! the jobs of one sub-queue start in their exact order on any number of shards. It checks only what it owns: quotas,
//! the order, and whether the node is open. If it grants less than was proposed, it tells the shard.

use std::time::Duration;

use super::Queue;
use super::parts::accounting::SlotCost;
use super::parts::allocations::{Recall, RunQueue, RunQueueId};
use super::parts::job::Job;
use super::parts::pending::{Pending, Rank};
use super::parts::quotas::Promised;
use super::ranking::QuotaCheck;
use crate::messages::batch::Change;
use crate::messages::negotiator::{Cause, Correction, Proposal, ToShard};
use crate::messages::wire::node::{Command, Grant, GrantedRange};
use crate::model::ids::{Fence, JobId, NodeId};
use crate::model::need::{Amount, WHOLE_GPU};
use crate::model::policy::Measure;
use crate::model::resources::Share;
use crate::model::shape::latest_end;
use crate::model::sub_queue::RunQueueKey;
use crate::model::task_map::{Phase, Placement};
use crate::model::usage::Load;

/// Other users who were waiting already let a run queue keep its slots this long, so that short tasks are not interleaved
/// one by one. A job that arrives is heeded at once.
const TIME_SLICE: Duration = Duration::from_millis(100);
/// With more sub-queues than this ahead, a refill is declined without a look at them all.
const SUB_QUEUES_CHECKED: usize = 4096;
/// Bounds the results that can be on their way to the Queue at once, and so the wait of whatever is behind them.
const MOST_PREFETCHED: u64 = 16_384;
/// Bounds the rows of a sweep that are on their way to nodes.
const PREFETCHED_ROW_BYTES: u64 = 8 << 20;
/// A job costs far more to grant than a further task of an array does, so prefetch goes only this many jobs deep.
const MOST_PREFETCHED_JOBS: usize = 512;
/// A prefetched task goes back once it has waited this long, and twice the mean run time besides.
const PREFETCH_PATIENCE: Duration = Duration::from_millis(500);

/// How much of a proposal the Queue agrees to.
struct Terms {
    slots: u32,
    /// For the slots that have no task.
    starting: u32,
    prefetched: u32,
    /// For a refill: the rank of the user's first job that wants these slots for another shape.
    before: Option<Rank>,
}

impl Queue {
    pub(super) fn on_proposal(&mut self, proposal: &Proposal) {
        let reserved_for = match proposal.cause {
            Cause::Reservation(id) => self.cancel_reservation(id),
            _ => None,
        };
        let Some(node) = self.node_for(proposal) else { return self.decline(proposal) };
        let id = RunQueueId { node, fence: proposal.run_queue };
        let reserved_for = reserved_for.filter(|job| self.can_use(&self.jobs[*job], proposal.key));
        let Some(first) = reserved_for.or_else(|| self.first_job_for(proposal.key)) else {
            // More jobs may come while the run queue works through what it has.
            let refill = self.allocations.get(id).is_some_and(|queue| queue.prefetched() > 0);
            return self.correct(proposal, 0, refill);
        };
        let Some(terms) = self.terms_for(id, first, proposal) else {
            self.recall(id, u32::MAX);
            return self.decline(proposal);
        };
        let granted = self.grant(id, first, proposal, &terms);
        if granted > 0 && self.health.awaits_probe(node) {
            self.health.start_probe(node);
            self.apply_health_changes();
        }
        self.correct(proposal, granted, true);
    }

    /// Grants nothing of a proposal, and has the shard stop refilling its run queue.
    pub(super) fn decline(&mut self, proposal: &Proposal) {
        self.correct(proposal, 0, false);
    }

    /// The proposal's node, if such a task may still start there.
    pub(super) fn node_for(&self, proposal: &Proposal) -> Option<NodeId> {
        let id = self.nodes.on_link(proposal.link)?;
        let shape = &self.shapes.get(proposal.key.sub_queue.shape)?.shape;
        let is_open = self.nodes[id].availability().admits(proposal.key.time_limit, self.now);
        (is_open && shape.allows(id) && !self.dispatcher.is_paused()).then_some(id)
    }

    /// Adds the proposal's run queue to the record, unless it is there. It must be given tasks next.
    pub(super) fn open_run_queue(&mut self, node: NodeId, job: JobId, proposal: &Proposal) -> RunQueueId {
        let (id, job) = (RunQueueId { node, fence: proposal.run_queue }, &self.jobs[job]);
        let is_preemptible = self.shape_of(job).is_preemptible;
        let quotas = &self.accounting.quotas;
        self.allocations.open(id, || {
            let mut slot = proposal.slot.clone();
            if job.need.exclusive {
                // An exclusive task gets the node's other GPUs too, as far as its limits allow.
                let allowed = quotas.left_for(&job.quotas, Measure::Gpus) / u64::from(WHOLE_GPU * job.spec().width());
                let mut devices = slot.devices();
                // A device of which the task has asked for a part comes first.
                devices.sort_by_key(|device| slot.gpus[*device as usize]);
                devices.truncate((allowed as usize).max(job.need.gpus.split().0 as usize));
                slot.gpus = job.need.of_devices(&devices).gpus;
            }
            let share = proposal.key.sub_queue.share;
            let cost = SlotCost { quotas: job.quotas.clone(), share, slot, asked_gpus: job.need.gpus };
            RunQueue::new(proposal.key, cost, is_preemptible)
        });
        id
    }

    /// What each attempt in this run queue holds of its node.
    pub(super) fn share_of(&self, id: RunQueueId) -> Option<Share> {
        let slot = &self.allocations.get(id)?.cost.slot;
        Some(Share { node: self.nodes[id.node].name().into(), resources: slot.resources, gpus: slot.devices() })
    }

    /// The first job in the order that has a task for such a slot.
    pub(super) fn first_job_for(&self, key: RunQueueKey) -> Option<JobId> {
        match key.only_job {
            // Such a job may be out of the pending queue, for being at its `--max-running`.
            Some(id) => self.jobs.get(id).is_some_and(|job| self.can_use(job, key)).then_some(id),
            None => self.pending.jobs_with_limit(key).find(|id| self.can_use(&self.jobs[*id], key)),
        }
    }

    fn can_use(&self, job: &Job, key: RunQueueKey) -> bool {
        job.run_queue_key() == key && job.startable() > 0
    }

    /// None if the run queue must give way to other work.
    fn terms_for(&mut self, id: RunQueueId, first: JobId, proposal: &Proposal) -> Option<Terms> {
        let (slots, tasks) = self.allocations.get(id).map_or((0, 0), |queue| (queue.slots, queue.tasks));
        let wanted = proposal.slots.saturating_sub(slots);
        let more =
            self.allowed_slots(first, proposal, if self.health.awaits_probe(id.node) { wanted.min(1) } else { wanted });
        let starting = (slots + more).saturating_sub(tasks).min(proposal.tasks);
        let mut terms = Terms { slots: slots + more, starting, prefetched: 0, before: None };
        let Cause::Refill { spare, .. } = &proposal.cause else { return Some(terms) };

        let job = &self.jobs[first];
        if self.allowance(job) < 0 || self.accounting.quotas.is_overdrawn(&job.quotas, proposal.slot.resources) {
            return None;
        }
        let is_fresh = |(at, arrivals)| arrivals == self.pending.arrivals() && self.now.since(at) < TIME_SLICE;
        let is_in_slice = self.allocations.get(id).and_then(|queue| queue.uncontested).is_some_and(is_fresh);
        if !is_in_slice {
            self.update_fair_share();
        }
        let job = &self.jobs[first];
        let mut promised = Promised::default();
        self.accounting.quotas.promise(&job.quotas, proposal.slot.resources, more, &mut promised);
        let refill = Refill { queue: self, job, node: id.node, slot: &proposal.slot, spare, promised };
        if !is_in_slice && refill.is_wanted_by_other_user(more) {
            return None;
        }
        terms.before = refill.first_own_rival(proposal.tasks.saturating_sub(job.startable()) as usize);
        if terms.before.is_some_and(|before| before < job.pending.rank) {
            return None;
        }
        terms.prefetched = self.prefetch_limit(id, job, &terms).min(proposal.tasks - starting);
        Some(terms)
    }

    /// How many of the wanted slots the job's quotas and its `--max-running` allow.
    fn allowed_slots(&mut self, id: JobId, proposal: &Proposal, wanted: u32) -> u32 {
        let headroom = |queue: &Self| {
            let (quotas, each) = (&queue.accounting.quotas, proposal.slot.resources);
            quotas.headroom(&queue.jobs[id].quotas, each, &Promised::default()).unwrap_or(0)
        };
        let wanted = self.allowance(&self.jobs[id]).clamp(0, wanted.into()) as u32;
        if headroom(self) < wanted {
            // A slot now is worth more to the job than the quota that its reservations hold.
            self.trim_reservations(id, 0);
        }
        wanted.min(headroom(self))
    }

    /// How many more tasks the run queue may prefetch.
    fn prefetch_limit(&self, id: RunQueueId, job: &Job, terms: &Terms) -> u32 {
        let key = job.run_queue_key();
        let (slots, prefetched) = self.allocations.get(id).map_or((0, 0), |queue| (queue.slots, queue.prefetched()));
        let is_recalling = self.allocations.get(id).is_some_and(|queue| matches!(queue.recall, Recall::Asked(_)));
        if terms.slots == 0 || is_recalling || self.health.is_failing_on(job.id(), id.node) {
            return 0;
        }
        let totals = self.allocations.totals(&key);
        let other_jobs =
            if key.only_job.is_some() { 0 } else { self.pending.count_in(key.sub_queue).saturating_sub(1) };
        let waiting = u64::from(job.startable()) + other_jobs.min(MOST_PREFETCHED_JOBS) as u64;
        // Tasks for which there is room elsewhere would only be recalled to start there.
        let new_slots = terms.slots - slots;
        let room = self.dispatcher.room_for(self.shape_of(job), latest_end(key.time_limit, self.now));
        let growth =
            self.allowance(job).min(self.headroom(job).into()).saturating_sub(new_slots.into()).clamp(0, room.into());
        let spare = waiting.saturating_sub(u64::from(terms.starting) + growth as u64);
        // No node takes more than its part of what is left, so that they all run dry together.
        let all_slots = u64::from(totals.slots + new_slots);
        let row_bytes = job.spec().sweep.as_ref().map_or(1, |sweep| sweep.stored.longest.max(1));
        let most = if job.spec().is_lone_task() {
            MOST_PREFETCHED_JOBS as u64
        } else {
            MOST_PREFETCHED.min(PREFETCHED_ROW_BYTES / u64::from(row_bytes)).max(all_slots)
        };
        let part = ((spare + u64::from(totals.prefetched)).min(most) * u64::from(terms.slots)).div_ceil(all_slots);
        part.saturating_sub(prefetched.into()).min(spare) as u32
    }

    /// Returns how many tasks it has granted.
    fn grant(&mut self, id: RunQueueId, first: JobId, proposal: &Proposal, terms: &Terms) -> u32 {
        let most = terms.starting + terms.prefetched;
        if most == 0 && self.allocations.get(id).is_none() {
            return 0;
        }
        self.open_run_queue(id.node, first, proposal);
        let (mut picked, mut count, mut next) = (Vec::new(), 0, Some(first));
        while let Some(job) = next {
            let (ranges, tasks) = self.take_tasks(job, id.node, proposal.fence, most - count);
            if tasks > 0 {
                self.allocations.add_grant(id, job, proposal.fence, tasks);
            }
            picked.push((job, ranges));
            count += tasks;
            if self.jobs[job].startable() > 0 {
                break;
            }
            self.rerank(job);
            next = if count < most { self.job_to_follow(proposal, terms) } else { None };
        }
        let checked = (self.now, self.pending.arrivals());
        let old_slots = self.allocations.get(id).map_or(0, |queue| queue.slots);
        let change = self.allocations.change(id, |queue| {
            (queue.slots, queue.tasks) = (terms.slots, queue.tasks + count);
            if queue.uncontested.is_none_or(|(at, arrivals)| arrivals != checked.1 || checked.0.since(at) >= TIME_SLICE)
            {
                queue.uncontested = Some(checked);
            }
            if count > 0 {
                queue.recall = Recall::NotAsked;
            }
        });
        self.charge(change);
        if count > 0 || terms.slots != old_slots {
            self.send_grants(id, proposal, picked);
        }
        count
    }

    /// The job that gets the next of a proposal's tasks, when the one before has no more.
    fn job_to_follow(&self, proposal: &Proposal, terms: &Terms) -> Option<JobId> {
        let job = &self.jobs[self.first_job_for(proposal.key)?];
        let is_outranked = terms.before.is_some_and(|before| before < job.pending.rank);
        // The limit on prefetch was worked out for the first job, and a sweep's rows have a limit of their own.
        let is_within_limit = terms.prefetched == 0 || job.spec().sweep.is_none();
        (!is_outranked && is_within_limit).then_some(job.id())
    }

    /// Marks up to `count` of the job's first waiting tasks as placed. Returns them, and how many they are.
    fn take_tasks(&mut self, id: JobId, node: NodeId, fence: Fence, count: u32) -> (Vec<GrantedRange>, u32) {
        let (mut ranges, mut taken) = (Vec::new(), 0);
        while taken < count
            && let Some(mut range) = self.jobs[id].next_startable()
        {
            range.span.end = range.span.start + range.count().min(count - taken);
            range.status.phase = Phase::Placed(Placement { node, fence, started: false, pending: None });
            range.status.counts.expired = None;
            self.jobs.set_tasks(id, range.span.clone(), range.status);
            self.jobs[id].was_handed_back = false;
            taken += range.count();
            ranges.push(GrantedRange { span: range.span, fence, attempt: range.status.counts.attempts + 1 });
        }
        (ranges, taken)
    }

    /// A grant without tasks only tells the node how many slots the run queue has now.
    fn send_grants(&mut self, id: RunQueueId, proposal: &Proposal, picked: Vec<(JobId, Vec<GrantedRange>)>) {
        let (Some(queue), Some(share)) = (self.allocations.get(id), self.share_of(id)) else { return };
        let slots = queue.slots;
        let wait = (queue.prefetched() > 0).then(|| match proposal.cause {
            Cause::Refill { mean_runtime: Some(mean), .. } => PREFETCH_PATIENCE + 2 * mean,
            _ => PREFETCH_PATIENCE,
        });
        if let Some((last, _)) = picked.last() {
            self.allocations.note_last_rank(&proposal.key, self.jobs[*last].pending.rank);
        }
        for (job, ranges) in picked {
            if !ranges.is_empty() {
                self.outbox.store(Change::Allocation { job, fence: proposal.fence, shares: vec![share.clone()] });
            }
            let (allocation, watched) = (vec![share.clone()], self.jobs[job].is_watched);
            let grant = Grant { job, run_queue: id.fence, slots, allocation, follows: false, ranges, watched, wait };
            self.command(id.node, Command::Grant(grant));
        }
    }

    /// Tells the shard if the node has got fewer tasks or slots than it proposed.
    fn correct(&mut self, proposal: &Proposal, granted: u32, refill: bool) {
        let Some(node) = self.nodes.on_link(proposal.link) else { return };
        let Some(link) = self.nodes[node].admitted_link() else { return };
        let slots = self.allocations.get(RunQueueId { node, fence: proposal.run_queue }).map_or(0, |queue| queue.slots);
        let (missing_tasks, slots) = (proposal.tasks - granted, (slots < proposal.slots).then_some(slots));
        if slots.is_some() && !self.pending.is_empty() {
            self.dispatcher.expect_room(link.shard);
        }
        if missing_tasks > 0 || slots.is_some() {
            let correction = Correction { link: link.id, fence: proposal.fence, missing_tasks, slots, refill };
            self.outbox.tell_shard(link.shard, ToShard::Correct(correction));
        }
    }
}

/// A proposal to refill slots without going through a round. That is fair only if no job ahead could use them.
struct Refill<'a> {
    queue: &'a Queue,
    job: &'a Job,
    node: NodeId,
    slot: &'a Amount,
    /// What the node would have free without these slots.
    spare: &'a Amount,
    /// What the refill would take of the job's quotas.
    promised: Promised,
}

impl Refill<'_> {
    /// `new_slots` are those that the user does not hold at the moment, since their tasks have ended.
    fn is_wanted_by_other_user(&self, new_slots: u32) -> bool {
        let Queue { accounting, pending, now, .. } = self.queue;
        // The user is ranked as if they held all of these slots but one.
        let change = Load::new(self.slot.resources, self.job.need.gpus).times(f64::from(new_slots) - 1.0);
        let rivals = pending.rivals_of(self.job.pending.sub_queue, |share| accounting.shares.key(share, change, *now));
        self.first_to_want(rivals).is_some()
    }

    /// The rank of the user's first job that wants the slots, and could not simply follow in them. The refill
    /// has room for this many tasks of further jobs.
    fn first_own_rival(&self, tasks: usize) -> Option<Rank> {
        let (own, key) = (self.job.pending.sub_queue, self.job.run_queue_key());
        let Queue { pending, jobs, .. } = self.queue;
        let of_other_shapes =
            self.first_to_want(pending.heads_of(own.tier, own.share).filter(|head| head.sub_queue != own));
        let mut reachable = pending.jobs_in(own).take(tasks.min(MOST_PREFETCHED_JOBS) + 1);
        let with_other_key = reachable.find(|other| jobs[other.job()].run_queue_key() != key);
        of_other_shapes.into_iter().chain(with_other_key).map(|rival| rival.rank).min()
    }

    fn first_to_want(&self, heads: impl Iterator<Item = Pending>) -> Option<Pending> {
        let mut heads = heads.enumerate();
        heads.find(|(count, head)| *count == SUB_QUEUES_CHECKED || self.is_wanted_by(*head)).map(|(_, head)| head)
    }

    fn is_wanted_by(&self, head: Pending) -> bool {
        let (queue, rival) = (self.queue, &self.queue.jobs[head.job()]);
        match queue.check_quota(rival, &self.promised) {
            QuotaCheck::Never => false,
            QuotaCheck::Waits(shortage) => self.job.quotas.takes_from(shortage, self.slot.resources),
            QuotaCheck::Allowed => {
                let (node, shape) = (&queue.nodes[self.node], queue.shape_of(rival));
                // A job that has a reservation elsewhere needs these slots only if it could start at once.
                let fits_now = !shape.is_gang() && self.spare.could_fit(&shape.need);
                node.could_run(shape)
                    && node.availability().admits(rival.spec().time_limit(), queue.now)
                    && (queue.reservations.count_of(rival.id()) == 0 || fits_now)
            }
        }
    }
}
