//! An Agent's state: the tasks that it was granted, its lease, and what it has yet to tell the server.
//!
//! It says which tasks to start and to stop. How that is done is up to the caller.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::outbox::Outbox;
use crate::messages::wire::node::{Command, EndSummary, Event, Grant, GrantedRange};
use crate::messages::wire::runner::{StopCause, ToRunner};
use crate::model::ids::{AttemptKey, Fence, JobId, Position, StepId};
use crate::model::memory::MemoryUse;
use crate::model::node::StuckTask;
use crate::model::outcome::{Outcome, Reason};
use crate::model::resources::{Resources, Share};
use crate::model::spec::JobDefinition;
use crate::model::target::spans_contain;
use crate::model::text::OsText;

/// While a job has prefetched tasks here it cannot end, and nobody waits for its results. They then gather for this long,
/// so that many share one commit.
pub const GATHER_FOR: Duration = Duration::from_millis(20);
const GATHER_BYTES: u64 = 256 << 10;

#[derive(Debug, Default)]
pub struct AgentState {
    /// Defined on this connection.
    definitions: HashMap<JobId, Arc<JobDefinition>>,
    /// Of the queued tasks of sweeps.
    rows: BTreeMap<(JobId, Position), OsText>,
    jobs: BTreeMap<JobId, AgentJob>,
    /// Those with both a free slot and a task for it.
    startable: BTreeSet<JobId>,
    /// Jobs that were granted without a slot, in that order. Some may have got one since, or have gone.
    successors: VecDeque<JobId>,
    /// With their GPUs.
    running: BTreeMap<AttemptKey, Vec<u32>>,
    stuck: Vec<StuckTask>,
    health_failure: Option<String>,
    memory: MemoryUse,
    lost_gpus: Vec<u32>,
    outbox: Outbox,
    contact: Option<Contact>,
    /// As time since boot. No task starts after it.
    lease_end: Duration,
    departure: Departure,
    stops: Vec<(AttemptKey, StopCause)>,
    /// Calls and signals.
    runner_commands: Vec<(AttemptKey, ToRunner)>,
}

#[derive(Debug)]
struct AgentJob {
    definition: Arc<JobDefinition>,
    slots: u32,
    running: u32,
    queue: VecDeque<GrantedRange>,
    /// What each task holds.
    resources: Resources,
    /// Of the queued tasks that have grants of their own: the allocation, and whether the node only follows.
    own_grants: BTreeMap<Fence, (Vec<Share>, bool)>,
    /// How many more results may gather: until half of the prefetched tasks are used up.
    patience: u32,
    /// Of its last grant on this connection.
    fence: Option<Fence>,
}

#[derive(Debug)]
struct Contact {
    lease: Duration,
    /// When the node sent the newest thing that the server has answered.
    heard_at: Duration,
    /// Until then some tasks may belong to another node, so the lease is not renewed.
    admitted: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum Departure {
    #[default]
    Staying,
    Leaving,
    SaidGoodbye,
}

#[derive(Debug, Clone)]
pub struct Start {
    pub key: AttemptKey,
    pub attempt: u32,
    pub job: Arc<JobDefinition>,
    pub resources: Resources,
    pub gpus: Vec<u32>,
    pub row: Option<OsText>,
    pub follows: bool,
    /// Only for a task with a grant of its own.
    pub allocation: Vec<Share>,
}

impl AgentState {
    /// Begins with the events that an earlier Agent could not report.
    pub fn resuming(events: Vec<Event>) -> Self {
        let mut state = Self::default();
        events.into_iter().for_each(|event| state.outbox.push(event));
        state
    }

    /// The server has welcomed a hello that was sent at `hello_at`.
    pub fn connected(&mut self, lease: Duration, hello_at: Duration) {
        self.contact = Some(Contact { lease, heard_at: hello_at, admitted: false });
        self.lease_end = self.lease_end.min(hello_at + lease);
        self.outbox.push(Event::Stuck(self.stuck.clone()));
        self.outbox.push(Event::Health(self.health_failure.clone()));
        self.outbox.push(Event::Memory(self.memory.clone()));
        self.outbox.push(Event::LostGpus(self.lost_gpus.clone()));
        if self.departure != Departure::Staying {
            self.departure = Departure::Leaving;
            self.outbox.push(Event::Leaving);
        }
        let mut own = self.running.clone();
        self.outbox.backlogged().for_each(|key| _ = own.entry(key).or_default());
        self.outbox.push(Event::Inventory(own.into_iter().collect()));
    }

    /// Running tasks go on. Queued ones are dropped: the next inventory gives them back by leaving them out.
    pub fn disconnected(&mut self) {
        self.contact = None;
        self.outbox.rewind();
        self.definitions.clear();
        self.rows.clear();
        self.startable.clear();
        self.successors.clear();
        self.jobs.retain(|_, job| {
            job.queue.clear();
            job.own_grants.clear();
            job.fence = None;
            job.running > 0
        });
    }

    pub fn is_admitted(&self) -> bool {
        self.contact.as_ref().is_some_and(|contact| contact.admitted)
    }

    pub fn heartbeat_seen(&mut self, sent_at: Duration) {
        if let Some(contact) = &mut self.contact {
            contact.heard_at = contact.heard_at.max(sent_at);
            if contact.admitted {
                self.lease_end = contact.heard_at + contact.lease;
            }
        }
    }

    pub fn lease_end(&self) -> Duration {
        self.lease_end
    }

    pub fn define(&mut self, job: Arc<JobDefinition>) {
        self.definitions.insert(job.id, job);
    }

    pub fn take_rows(&mut self, job: JobId, rows: Vec<(Position, OsText)>) {
        self.rows.extend(rows.into_iter().map(|(position, row)| ((job, position), row)));
    }

    pub fn forget(&mut self, job: JobId) {
        self.definitions.remove(&job);
    }

    pub fn obey(&mut self, command: Command) {
        match command {
            Command::Acknowledge => self.outbox.acknowledge(),
            // The server takes everything back at a goodbye, and would not hear an answer.
            _ if self.departure == Departure::SaidGoodbye => {}
            Command::Admit { disown } => {
                disown.into_iter().for_each(|key| self.stop(key, StopCause::Disowned));
                self.contact.iter_mut().for_each(|contact| contact.admitted = true);
                self.heartbeat_seen(Duration::ZERO);
            }
            Command::Extend(lease) => {
                self.contact.iter_mut().for_each(|contact| contact.lease = contact.lease.max(lease));
                self.heartbeat_seen(Duration::ZERO);
            }
            Command::Grant(grant) => self.accept(grant),
            Command::Recall { job, count } => self.give_back(job, count),
            Command::Stop { job, spans, cause } => self.stop_spans(job, &spans, cause),
            Command::Attach(key, attach_id) => self.runner_commands.push((key, ToRunner::Attach(attach_id))),
            Command::Signal { job, spans, signal } => {
                let meant: Vec<_> = self.running_of(job).filter(|key| spans_contain(&spans, key.position)).collect();
                self.runner_commands.extend(meant.into_iter().map(|key| (key, ToRunner::Signal(signal))));
            }
            Command::HoldOutput { job, limit } => {
                self.outbox.hold_job(job, limit);
                let own: BTreeSet<_> = self.running_of(job).chain(self.outbox.backlogged()).collect();
                own.into_iter().for_each(|key| self.stop_if_past_output_limit(key));
            }
            // It concerns no task.
            Command::StartHelper { .. } => {}
        }
    }

    pub fn next_start(&mut self, now: Duration) -> Option<Start> {
        if now >= self.lease_end || self.departure != Departure::Staying {
            return None;
        }
        let id = *self.startable.first()?;
        let job = self.jobs.get_mut(&id)?;
        let range = job.queue.front_mut()?;
        let key = AttemptKey { job: id, position: range.span.next()?, fence: range.fence };
        let (allocation, follows) = job.own_grants.remove(&key.fence).unwrap_or_default();
        let (resources, gpus) =
            allocation.first().map_or((job.resources, Vec::new()), |own| (own.resources, own.gpus.clone()));
        let (row, attempt) = (self.rows.remove(&(id, key.position)), range.attempt);
        let start = Start { key, attempt, job: job.definition.clone(), resources, gpus, row, follows, allocation };
        job.queue.pop_front_if(|range| range.span.is_empty());
        job.running += 1;
        self.running.insert(key, start.gpus.clone());
        self.review(id);
        Some(start)
    }

    pub fn take_stops(&mut self) -> Vec<(AttemptKey, StopCause)> {
        std::mem::take(&mut self.stops)
    }

    pub fn take_runner_commands(&mut self) -> Vec<(AttemptKey, ToRunner)> {
        std::mem::take(&mut self.runner_commands)
    }

    fn running_of(&self, job: JobId) -> impl Iterator<Item = AttemptKey> {
        let from_first = self.running.range(AttemptKey { job, ..AttemptKey::default() }..);
        from_first.map(|(key, _)| *key).take_while(move |key| key.job == job)
    }

    /// For a start or for output.
    pub fn record(&mut self, job: JobId, event: Event) {
        let may_gather = self.jobs.get(&job).is_some_and(|job| job.patience > 0 && !job.queue.is_empty());
        let printer = if let Event::Output(output) = &event { Some(output.key) } else { None };
        if may_gather && self.outbox.output_bytes() < GATHER_BYTES {
            self.outbox.gather(event);
        } else {
            self.outbox.push(event);
        }
        if let Some(key) = printer {
            self.stop_if_past_output_limit(key);
        }
    }

    fn stop_if_past_output_limit(&mut self, key: AttemptKey) {
        if self.outbox.is_past_limit(key) {
            self.stop(key, StopCause::OutputLimit);
        }
    }

    /// Gives back a task that `next_start` has given out but that cannot start here, with the rest of its job's queue.
    pub fn decline(&mut self, Start { key, attempt, .. }: &Start) {
        if self.running.remove(key).is_some()
            && let Some(job) = self.jobs.get_mut(&key.job)
        {
            job.running -= 1;
            job.queue.push_front(GrantedRange {
                span: key.position..key.position + 1,
                fence: key.fence,
                attempt: *attempt,
            });
            self.give_back(key.job, u32::MAX);
        }
    }

    pub fn ended(&mut self, key: AttemptKey, outcome: Outcome, summary: EndSummary) {
        if self.running.remove(&key).is_some() {
            // Only after a success, so that a node on which tasks fail is not fed more of them.
            if outcome.reason.is_none() {
                self.hand_over(key);
            }
            self.record(key.job, Event::Ended { key, step: StepId::MAIN, outcome, summary });
            if let Some(job) = self.jobs.get_mut(&key.job) {
                (job.running, job.patience) = (job.running - 1, job.patience.saturating_sub(1));
            }
            self.review(key.job);
        }
    }

    fn hand_over(&mut self, from: AttemptKey) {
        let is_waiting = |id: &JobId| self.jobs.get(id).is_some_and(|job| job.slots == 0 && !job.queue.is_empty());
        while self.successors.pop_front_if(|id| !is_waiting(id)).is_some() {}
        let Some(job) = self.jobs.get(&from.job).filter(|job| job.fence == Some(from.fence)) else { return };
        if let Some(to) = self.successors.pop_front_if(|id| self.jobs[id].definition.shares_slots_with(&job.definition))
        {
            self.jobs.entry(to).and_modify(|successor| successor.slots = 1);
            self.outbox.push(Event::HandedOver { from, to });
            self.review(to);
        }
    }

    pub fn set_stuck(&mut self, tasks: Vec<StuckTask>) {
        self.stuck = tasks;
        self.tell(Event::Stuck(self.stuck.clone()));
    }

    pub fn set_health_failure(&mut self, health_failure: Option<String>) {
        if self.health_failure != health_failure {
            self.health_failure = health_failure;
            self.tell(Event::Health(self.health_failure.clone()));
        }
    }

    /// As the server has it, or will.
    pub fn memory(&self) -> &MemoryUse {
        &self.memory
    }

    pub fn set_memory(&mut self, memory: MemoryUse) {
        self.memory = memory;
        self.tell(Event::Memory(self.memory.clone()));
    }

    pub fn set_lost_gpus(&mut self, lost: Vec<u32>) {
        if self.lost_gpus != lost {
            self.lost_gpus = lost;
            self.tell(Event::LostGpus(self.lost_gpus.clone()));
        }
    }

    /// Its prolog or epilog has failed.
    pub fn declare_unfit(&mut self, cause: String) {
        self.outbox.push(Event::Unfit(cause));
    }

    /// For news of the node itself, which each new connection begins with anyway.
    fn tell(&mut self, event: Event) {
        if self.contact.is_some() && self.departure != Departure::SaidGoodbye {
            self.outbox.push(event);
        }
    }

    /// Stops every task. Returns how many were running.
    pub fn leave(&mut self) -> usize {
        if self.departure == Departure::Staying {
            self.departure = Departure::Leaving;
            self.tell(Event::Leaving);
            self.stops.extend(self.running.keys().map(|key| (*key, StopCause::Shutdown)));
        }
        self.running.len()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Whether no task goes on once the lease has ended, as one does that is never run again.
    pub fn freezes_all_tasks(&self) -> bool {
        self.running.keys().all(|key| self.jobs.get(&key.job).is_none_or(|job| job.definition.spec.rerun))
    }

    /// Whether the server has taken the goodbye.
    pub fn has_left(&self) -> bool {
        self.departure == Departure::SaidGoodbye && self.contact.is_some() && self.outbox.is_empty()
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    /// Whenever events are gathering in it, it must be hurried within [`GATHER_FOR`].
    pub fn outbox_mut(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    pub fn take_report(&mut self) -> Option<Vec<Event>> {
        self.contact.as_ref()?;
        if self.departure == Departure::Leaving && self.running.is_empty() && self.outbox.backlogged().next().is_none()
        {
            self.departure = Departure::SaidGoodbye;
            self.outbox.push(Event::Goodbye);
        }
        self.outbox.take_report()
    }

    fn accept(&mut self, grant: Grant) {
        let Some(definition) = self.definitions.get(&grant.job) else { return };
        let job = self.jobs.entry(grant.job).or_insert_with(|| AgentJob {
            definition: definition.clone(),
            slots: 0,
            running: 0,
            queue: VecDeque::new(),
            resources: Resources::default(),
            own_grants: BTreeMap::new(),
            patience: 0,
            fence: None,
        });
        // After a restore from backup, an id can name another job than that of a task that is still being killed.
        (job.definition, job.slots) = (definition.clone(), grant.slots);
        job.resources = grant.allocation.first().map_or(job.resources, |own| own.resources);
        let own = grant.ranges.first().filter(|_| definition.spec.has_own_grants());
        job.own_grants.extend(own.map(|range| (range.fence, (grant.allocation, grant.follows))));
        if let Some(range) = grant.ranges.last() {
            job.fence = Some(range.fence);
            self.successors.extend((grant.slots == 0).then_some(grant.job));
        }
        job.queue.extend(grant.ranges);
        let held = job.running + job.queue.iter().map(|range| range.span.len() as u32).sum::<u32>();
        job.patience = if grant.watched { 0 } else { held.saturating_sub(job.slots) / 2 };
        if grant.watched {
            self.outbox.hurry();
        }
        self.review(grant.job);
    }

    /// Gives up the tasks that would have started last.
    fn give_back(&mut self, id: JobId, mut count: u32) {
        let mut ranges = Vec::new();
        while count > 0
            && let Some(job) = self.jobs.get_mut(&id)
            && let Some(range) = job.queue.back_mut()
        {
            let from = range.span.end.saturating_sub(count).max(range.span.start);
            count -= range.span.end - from;
            ranges.push(GrantedRange { span: from..range.span.end, ..*range });
            self.rows.extract_if((id, from)..(id, range.span.end), |_, _| true).for_each(drop);
            range.span.end = from;
            job.queue.pop_back_if(|range| range.span.is_empty());
        }
        self.successors.retain(|other| *other != id);
        self.outbox.push(Event::Returned { job: id, ranges });
        self.review(id);
    }

    fn stop_spans(&mut self, id: JobId, spans: &[Range<Position>], cause: StopCause) {
        let overlaps =
            |range: &GrantedRange| spans.iter().any(|span| span.start < range.span.end && range.span.start < span.end);
        if self.jobs.get(&id).is_some_and(|job| job.queue.iter().any(overlaps)) {
            self.give_back(id, u32::MAX);
        }
        let is_meant = |key: &AttemptKey| key.job == id && spans_contain(spans, key.position);
        let own = self.running_of(id).chain(self.outbox.backlogged());
        own.filter(is_meant).collect::<BTreeSet<_>>().into_iter().for_each(|key| self.stop(key, cause));
    }

    fn stop(&mut self, key: AttemptKey, cause: StopCause) {
        let ranges = self.running.contains_key(&key);
        if ranges {
            self.stops.push((key, cause));
        }
        match cause {
            // The slot is needed, and would stay taken until the output has been stored.
            StopCause::Preemption if self.outbox.is_held(key) => self.outbox.abandon(key, ranges, Reason::Preempted),
            StopCause::Preemption | StopCause::GangEnded => {}
            StopCause::OutputLimit => self.outbox.abandon(key, ranges, Reason::OutputLimit),
            _ => self.outbox.abandon(key, ranges, Reason::Cancelled),
        }
    }

    fn review(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        if job.running < job.slots && !job.queue.is_empty() {
            self.startable.insert(id);
            return;
        }
        self.startable.remove(&id);
        if job.running == 0 && job.queue.is_empty() {
            self.jobs.remove(&id);
        }
    }
}
