//! What nodes report, and what becomes of a task when it leaves its node.
//!
//! Reports may be late or repeated. An event counts only if its task is still placed on that node under that fence.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::job::NodeQueue;
use super::{Queue, TICK};
use crate::messages::batch::{Change, StepKey};
use crate::messages::wire::node::{Command, Event, GrantedRange, Output};
use crate::messages::wire::runner::StopCause;
use crate::model::ids::{AttemptKey, JobId, LinkId, NodeId, Position, StepId};
use crate::model::outcome::{Outcome, Reason};
use crate::model::policy::Measure;
use crate::model::resources::Resources;
use crate::model::spec::{Sink, Stream};
use crate::model::task_map::{ExpiredGrant, PendingAction, Phase, Placement, TaskRange, TaskStatus};
use crate::model::time::Timestamp;
use crate::model::usage::Load;

/// A task that has gone down with its node this often is probably the cause.
const MOST_LOSSES: u32 = 3;
/// Each eviction doubles what a task reserves, so only a node that has less memory than it offers leads this far.
const MOST_EVICTIONS: u32 = 10;

/// Why a node's tasks are taken back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// The Agent that was granted them has said what became of each that it started.
    Accounted,
    /// A new Agent is there, and they are dead.
    Restart,
    /// They are frozen or dead, and the node may yet come back with them.
    Lease,
}

impl Loss {
    pub fn outcome(self, now: Timestamp) -> Outcome {
        let cause = if self == Self::Restart { "its node restarted" } else { "its node was lost" };
        Outcome::without_status(Reason::NodeLost, cause.into(), now)
    }
}

impl Queue {
    pub fn on_report(&mut self, link: LinkId, events: Vec<Event>) {
        let Some(&node) = self.by_link.get(&link) else { return };
        self.command(node, Command::Acknowledge);
        let mut vacated = BTreeSet::new();
        for event in events {
            self.reclaim_those_in(&event, node);
            if let Event::Ended { key, outcome, summary, .. } = &event
                && self.current(node, *key).is_some_and(|(_, placed)| placed.started)
            {
                // An end without a start is not the runner's word, so nobody knows what it had printed.
                self.record_printed(key.job, key.position, outcome.started_at.map(|_| summary.printed));
            }
            match event {
                Event::Started { key, step, at } => self.on_started(node, key, step, at),
                Event::Output(output) => self.on_output(node, output),
                Event::Ended { key, outcome, summary, .. } if self.is_aboard(node, key) => {
                    self.leave_crew(key.job, key.fence, node, Some(outcome), summary.had_steps);
                    vacated.insert(key.job);
                }
                Event::Ended { key, step, outcome, .. } => {
                    if let Some((status, placement)) = self.current(node, key).filter(|_| step == StepId::MAIN) {
                        self.end_attempt(key.job, key.position, status, placement, outcome, None);
                        vacated.insert(key.job);
                    }
                }
                Event::Returned { job, ranges } if self.jobs.contains_key(&job) => {
                    self.on_returned(node, job, ranges);
                    vacated.insert(job);
                }
                Event::Returned { .. } => {}
                Event::HandedOver { from, to } => self.on_handed_over(node, from, to),
                Event::Inventory(running) => self.on_inventory(node, &running),
                Event::Stuck(tasks) => self.on_stuck(node, tasks),
                Event::Memory(memory) => self.on_memory(node, memory),
                Event::LostGpus(lost) => self.on_lost_gpus(node, lost),
                Event::Health(health_failure) => self.on_health(node, health_failure),
                Event::Unfit(cause) => self.on_unfit(node, cause),
                Event::Leaving => self.on_leaving(node),
                Event::Goodbye => return self.on_goodbye(node, vacated),
            }
        }
        vacated.into_iter().for_each(|job| self.resupply(job, node));
    }

    pub(super) fn current(&self, node: NodeId, key: AttemptKey) -> Option<(TaskStatus, Placement)> {
        let job = self.jobs.get(&key.job).filter(|job| !job.is_gang() || self.is_aboard(node, key))?;
        let status = job.tasks.get(key.position)?;
        let placement = status.placement().filter(|placed| placed.node == node && placed.fence == key.fence)?;
        Some((status, placement))
    }

    fn reclaim_those_in(&mut self, event: &Event, node: NodeId) {
        match event {
            Event::Started { key, .. } | Event::Ended { key, .. } if !self.members[&node].admitted => {
                self.reclaim(node, *key)
            }
            Event::Inventory(keys) => keys.iter().for_each(|(key, _)| self.reclaim(node, *key)),
            _ => {}
        }
    }

    /// Gives a task back to the node that it was taken from, if it has been granted to no other since.
    fn reclaim(&mut self, node: NodeId, key: AttemptKey) {
        let Some(mut status) = self.jobs.get(&key.job).and_then(|job| job.tasks.get(key.position)) else { return };
        let expired = status.counts.expired.take().filter(|expired| (expired.node, expired.fence) == (node, key.fence));
        let (Some(ExpiredGrant { fence, started, .. }), Phase::Waiting | Phase::Held) = (expired, status.phase) else {
            return;
        };
        let order = (status.phase == Phase::Held).then_some(PendingAction::Hold);
        status.counts.losses -= u32::from(started);
        let placed = status.with(Phase::Placed(Placement { node, fence, started, pending: order }));
        self.job_mut(key.job).tasks.set(key.position..key.position + 1, placed);
        self.change_holding(key.job, node, |holding| (holding.tasks, holding.silent) = (holding.tasks + 1, true));
        self.changed_jobs.insert(key.job);
        if started {
            let now = self.now;
            self.job_mut(key.job).starts.insert(key.position, now);
            self.changes.push(Change::StepResumed(self.step_key(
                key.job,
                key.position,
                status.counts.attempts,
                StepId::MAIN,
            )));
        }
        self.settle(key.job);
    }

    fn step_key(&self, job: JobId, position: Position, attempt: u32, step: StepId) -> StepKey {
        StepKey { job, index: self.jobs[&job].definition.spec.array.index_at(position), attempt, step }
    }

    fn on_started(&mut self, node: NodeId, key: AttemptKey, step: StepId, at: Timestamp) {
        let Some((mut status, placement)) = self.current(node, key).filter(|(_, placed)| !placed.started) else {
            return;
        };
        status.counts.attempts += 1;
        self.disturb(node);
        self.worth_offering |= self.preemptible.contains(&key.job);
        let now = self.now;
        let job = self.job_mut(key.job);
        job.started_at.get_or_insert(at);
        // The node's clock is the more exact, unless it is wrong.
        job.starts.insert(key.position, if at <= now && now.since(at) < TICK { at } else { now });
        let running = status.with(Phase::Placed(Placement { started: true, ..placement }));
        job.tasks.set(key.position..key.position + 1, running);
        self.changed_jobs.insert(key.job);
        let step = self.step_key(key.job, key.position, status.counts.attempts, step);
        self.changes.push(Change::StepStarted { step, fence: key.fence, at });
    }

    fn on_output(&mut self, node: NodeId, Output { key, step, stream, offset, content }: Output) {
        if let Some((status, _)) = self.current(node, key).filter(|(_, placed)| placed.started) {
            self.counters.chunk += 1;
            self.job_mut(key.job).output_bytes += content.length();
            self.changed_jobs.insert(key.job);
            self.quotas.add(&self.jobs[&key.job].draws, Measure::Output, content.length() as i64);
            self.hold_output_at_limit(key.job, node);
            let step = self.step_key(key.job, key.position, status.counts.attempts, step);
            self.changes.push(Change::Output { id: self.counters.chunk, step, stream, offset, content });
        }
    }

    /// For a running attempt that ends, so that the store can tell whether it has all of its output. None is not known.
    pub(super) fn record_printed(&mut self, id: JobId, position: Position, printed: Option<[u64; 2]>) {
        let job = &self.jobs[&id];
        let (spec, attempt) =
            (&job.definition.spec, job.tasks.get(position).map_or(0, |status| status.counts.attempts));
        for (stream, sink) in [(Stream::Stdout, &spec.stdout), (Stream::Stderr, &spec.stderr)] {
            let length = printed.map(|printed| printed[stream as usize]);
            if *sink == Sink::Capture && length != Some(0) {
                let step = self.step_key(id, position, attempt, StepId::MAIN);
                self.changes.push(Change::OutputEnded { step, stream, length });
            }
        }
    }

    fn on_returned(&mut self, node: NodeId, id: JobId, returned: Vec<GrantedRange>) {
        let had_none = returned.is_empty();
        for GrantedRange { span, fence, .. } in returned {
            if self.jobs[&id].is_gang() {
                if self.is_aboard(node, AttemptKey { job: id, position: span.start, fence }) {
                    self.leave_crew(id, fence, node, None, false);
                }
                continue;
            }
            let unstarted = |range: &TaskRange| {
                range
                    .status
                    .placement()
                    .is_some_and(|placed| (placed.node, placed.fence, placed.started) == (node, fence, false))
            };
            let ranges: Vec<TaskRange> = self.jobs[&id].tasks.within(span).filter(unstarted).collect();
            ranges.into_iter().for_each(|range| self.unplace(id, range.span, range.status, Phase::Waiting));
        }
        self.recalls.remove(&(id, node));
        let silent = !self.members[&node].admitted;
        self.change_holding(id, node, |holding| {
            (holding.recalled, holding.silent) = (0, silent);
            if holding.queue != NodeQueue::Granted {
                holding.queue = if had_none { NodeQueue::Empty } else { NodeQueue::Asked };
            }
        });
    }

    /// Records an attempt's end, and decides whether the task runs again. `held` is given for one with several nodes.
    pub(super) fn end_attempt(
        &mut self,
        id: JobId,
        position: Position,
        mut status: TaskStatus,
        placed: Placement,
        outcome: Outcome,
        held: Option<Load>,
    ) {
        // However it ends: a task that has asked for this may well exit before it is told to.
        let outcome =
            if placed.is_requeued() { Outcome { reason: Some(Reason::Requeued), ..outcome } } else { outcome };
        status.counts.attempts += u32::from(!placed.started);
        let job = &self.jobs[&id];
        let (spec, is_gang) = (&job.definition.spec, job.is_gang());
        let can_repeat =
            !spec.has_spent_input() || (outcome.started_at.is_none() && outcome.reason != Some(Reason::NodeLost));
        // Its command has succeeded, and the server has whatever results there were.
        let is_undelivered = outcome.reason == Some(Reason::Staging) && outcome.started_at.is_some();
        let has_retries = status.counts.failures < spec.retries && !is_undelivered;
        let gets_more_memory = outcome.reason == Some(Reason::OutOfMemory)
            && spec.retry_mem.is_some()
            && self.could_have_memory(job, spec.memory_of(position, status.counts.enlargements + 1));
        let is_victim = match outcome.reason {
            Some(Reason::Preempted | Reason::Requeued) => true,
            Some(Reason::Launch) if outcome.interrupted => true,
            // Nobody can tell which of its nodes is to blame.
            _ if is_gang || gets_more_memory => false,
            _ => self.note_failure(id, placed.node, &outcome, has_retries),
        };
        if outcome.reason.is_none() {
            self.note_success(id, placed.node);
        }
        let load =
            held.unwrap_or_else(|| self.load_held(id, placed.node, placed.fence).times(self.jobs[&id].width().into()));
        if let Some(started_at) = outcome.started_at {
            let (job, length) = (self.job_mut(id), outcome.finished_at.since(started_at));
            job.started_at.get_or_insert(started_at);
            job.record_runtime(length);
            let payer = job.entry.payer;
            self.shares.charge(payer, load, length, outcome.finished_at.min(self.now), self.now);
            if outcome.reason.is_none() {
                self.note_runtime_for_successors(id, placed.node, length);
            }
        }
        let job = &self.jobs[&id];
        let (spec, counts) = (&job.definition.spec, &mut status.counts);
        let is_unlimited = spec.resources.mem == 0;
        let again = |again| if again { Phase::Waiting } else { Phase::Failed };
        let next = match outcome.reason {
            None => Phase::Succeeded,
            Some(_) if placed.pending == Some(PendingAction::Cancel) => Phase::Cancelled,
            Some(_) if !can_repeat => Phase::Failed,
            Some(_) if gets_more_memory => {
                counts.enlargements += 1;
                Phase::Waiting
            }
            Some(Reason::Evicted) if is_unlimited => {
                counts.enlargements += 1;
                again(spec.rerun && counts.enlargements < MOST_EVICTIONS)
            }
            // Within its reservation, a task is evicted only if its node has less memory than it offers.
            Some(Reason::NodeLost | Reason::Evicted) => {
                counts.losses += u32::from(!outcome.interrupted);
                again(spec.rerun && counts.losses < MOST_LOSSES)
            }
            Some(_) if is_victim => Phase::Waiting,
            Some(_) => {
                counts.failures = counts.failures.saturating_add(1);
                again(has_retries)
            }
        };
        let step = self.step_key(id, position, status.counts.attempts, StepId::MAIN);
        let evicted_with = outcome.usage.filter(|_| is_unlimited && outcome.reason == Some(Reason::Evicted));
        self.changes.push(Change::StepEnded { step, fence: placed.fence, outcome });
        self.unplace(id, position..position + 1, status, next);
        if let Some(usage) = evicted_with {
            self.reserve_after_eviction(id, usage.peak_mem.max(0) as u64);
        }
        if next == Phase::Failed {
            self.heed_max_failures(id);
        }
    }

    /// The one way off a node. A task that would wait again follows the order that a user gave meanwhile.
    pub(super) fn unplace(&mut self, id: JobId, span: Range<Position>, status: TaskStatus, next: Phase) {
        let Some(placed) = status.placement() else { return };
        let status = match (next, placed.pending) {
            (Phase::Waiting, Some(PendingAction::Hold | PendingAction::RequeueHeld)) => status.with(Phase::Held),
            (Phase::Waiting, Some(PendingAction::Cancel)) => status.with(Phase::Cancelled),
            // Nothing follows success, and without their tries such tasks merge into one run.
            (Phase::Succeeded, _) => TaskStatus::fresh(next),
            _ => status.with(next),
        };
        let count = span.end - span.start;
        let job = self.job_mut(id);
        job.starts.remove(&span.start);
        job.stopping.remove(&span.start);
        job.tasks.set(span.clone(), status);
        if status.state().is_final() {
            self.tell_dependants(id, &span);
        }
        self.change_holding(id, placed.node, |holding| holding.tasks -= count);
        if self.jobs[&id].has_own_grants() {
            self.vacate(id, placed.node, placed.fence);
        }
        self.changed_jobs.insert(id);
    }

    /// Takes the node's word for what it runs. All else that was placed there is taken back.
    fn on_inventory(&mut self, node: NodeId, running: &[(AttemptKey, Vec<u32>)]) {
        if self.members[&node].admitted {
            return;
        }
        let (mut kept, mut disown) = (BTreeMap::<JobId, BTreeSet<Position>>::new(), Vec::new());
        for (key, gpus) in running {
            // While the node was taken for lost, other tasks may have used up what `--max-running` allows.
            let room = self.current(node, *key).map(|_| {
                self.jobs[&key.job].allowance().saturating_add(self.jobs[&key.job].holding(node).slots.into())
            });
            let kept = kept.entry(key.job).or_default();
            if self.is_aboard(node, *key)
                || room.is_some_and(|room| !self.members[&node].was_lost() || (kept.len() as i64) < room)
            {
                kept.insert(key.position);
                // An order to end it may have been lost with the old connection.
                self.job_mut(key.job).stopping.remove(&key.position);
                self.seat_again(node, *key, gpus);
            } else {
                disown.push(*key);
            }
        }
        self.command(node, Command::Admit { disown });
        // The Agent that was granted a task knows that it never started it. A new Agent cannot know.
        let loss = if self.members[&node].restarted { Loss::Restart } else { Loss::Accounted };
        let jobs = self.take_back(node, &kept, loss);
        for &id in &jobs {
            let cancelled =
                |range: &TaskRange| range.status.placement().is_some_and(|p| p.pending == Some(PendingAction::Cancel));
            let spans: Vec<_> =
                self.jobs[&id].tasks.placed_on(node).filter(cancelled).map(|range| range.span).collect();
            if !spans.is_empty() {
                self.command(node, Command::Stop { job: id, spans, cause: StopCause::Cancel });
            }
            let requeued = self.jobs[&id]
                .tasks
                .placed_on(node)
                .filter(|range| range.status.placement().is_some_and(Placement::is_requeued));
            self.stop_tasks(id, node, requeued.flat_map(|range| range.span).collect(), StopCause::Preemption);
        }
        self.admit(node);
        jobs.into_iter().for_each(|id| self.settle(id));
    }

    fn seat_again(&mut self, node: NodeId, key: AttemptKey, gpus: &[u32]) {
        let job = &self.jobs[&key.job];
        if job.has_own_grants() {
            let own = job.tasks.get(key.position).filter(|_| job.definition.spec.varies_in_memory());
            let mem = own.map_or(0, |status| job.memory_of(key.position, status));
            let seat = job.need.of_devices(gpus).plus(&Resources { cpus: 0, mem }.into());
            self.unseat(key.job, node, key.fence);
            self.seat(key.job, node, key.fence, seat);
        }
    }

    /// Takes back every task on the node but those kept, which are left a slot each. Returns the jobs to settle.
    pub(super) fn take_back(
        &mut self,
        node: NodeId,
        kept: &BTreeMap<JobId, BTreeSet<Position>>,
        loss: Loss,
    ) -> BTreeSet<JobId> {
        let jobs = self.members[&node].jobs.clone();
        for &id in &jobs {
            self.take_back_parts(id, node, kept.get(&id), loss);
            let job = &self.jobs[&id];
            let rerun = job.definition.spec.rerun;
            for mut range in job.tasks.placed_on(node).filter(|_| !job.is_gang()).collect::<Vec<_>>() {
                let Some(placed @ Placement { fence, started, .. }) = range.status.placement() else { continue };
                range.status.counts.expired = (loss == Loss::Lease).then_some(ExpiredGrant { node, fence, started });
                let mut from = range.span.start;
                let stops = kept.get(&id).into_iter().flat_map(|kept| kept.range(range.span.clone()).copied());
                for stop in stops.chain([range.span.end]) {
                    if started || (loss != Loss::Accounted && !rerun) {
                        for position in from..stop {
                            if started {
                                self.record_printed(id, position, None);
                            }
                            self.end_attempt(id, position, range.status, placed, loss.outcome(self.now), None);
                        }
                    } else if from < stop {
                        self.unplace(id, from..stop, range.status, Phase::Waiting);
                    }
                    from = stop + 1;
                }
            }
            self.change_holding(id, node, |holding| {
                (holding.slots, holding.recalled, holding.silent) = (holding.tasks, 0, false);
            });
        }
        jobs
    }
}
