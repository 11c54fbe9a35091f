//! An Agent's state: the tasks that it was granted, its lease, and what it has yet to tell the server.
//!
//! It says which tasks to start and to stop. How that is done is up to the caller.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::outbox::Outbox;
use super::run_queues::RunQueues;
pub use super::run_queues::Start;
use crate::messages::wire::node::{Command, EndSummary, Event};
use crate::messages::wire::runner::{StopCause, ToRunner};
use crate::model::ids::{AttemptKey, JobId, Position, StepId};
use crate::model::memory::MemoryUse;
use crate::model::node::StuckTask;
use crate::model::outcome::{Outcome, Reason};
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
    tasks: RunQueues,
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
    /// Attach requests and signals.
    runner_commands: Vec<(AttemptKey, ToRunner)>,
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
        let mut own: BTreeMap<_, _> = self.tasks.running().map(|(key, gpus)| (key, gpus.clone())).collect();
        self.outbox.backlogged().for_each(|key| _ = own.entry(key).or_default());
        self.outbox.push(Event::Inventory(own.into_iter().collect()));
    }

    /// Running tasks go on. Queued ones are dropped: the next inventory gives them back by leaving them out.
    pub fn disconnected(&mut self) {
        self.contact = None;
        self.outbox.rewind();
        self.definitions.clear();
        self.tasks.drop_waiting();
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
        self.tasks.add_rows(job, rows);
    }

    pub fn forget(&mut self, job: JobId) {
        self.definitions.remove(&job);
    }

    /// `now` is the time since boot.
    pub fn obey(&mut self, command: Command, now: Duration) {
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
            Command::Grant(grant) => {
                if let Some(definition) = self.definitions.get(&grant.job) {
                    self.tasks.accept(grant, definition, now);
                }
            }
            Command::Watch(job) => {
                self.tasks.stop_gathering(job);
                self.outbox.hurry();
            }
            Command::Recall { run_queue, count } => self.outbox.push(self.tasks.recall(run_queue, count)),
            Command::Stop { job, spans, cause } => self.stop_spans(job, &spans, cause),
            Command::Attach(key, attach_id) => self.runner_commands.push((key, ToRunner::Attach(attach_id))),
            Command::Signal { job, spans, signal } => {
                let meant: Vec<_> =
                    self.tasks.running_of(job).filter(|key| spans_contain(&spans, key.position)).collect();
                self.runner_commands.extend(meant.into_iter().map(|key| (key, ToRunner::Signal(signal))));
            }
            Command::HoldOutput { job, limit } => {
                self.outbox.hold_job(job, limit);
                let own: BTreeSet<_> = self.tasks.running_of(job).chain(self.outbox.backlogged()).collect();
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
        self.tasks.next_start()
    }

    /// Gives back the prefetched tasks that have waited too long. Returns when to call it again, as time since boot.
    pub fn expire_prefetched(&mut self, now: Duration) -> Option<Duration> {
        let next = self.tasks.next_expiry().filter(|_| self.departure != Departure::SaidGoodbye)?;
        if next > now {
            return Some(next);
        }
        self.tasks.expire(now).into_iter().for_each(|returned| self.outbox.push(returned));
        self.tasks.next_expiry()
    }

    pub fn take_stops(&mut self) -> Vec<(AttemptKey, StopCause)> {
        std::mem::take(&mut self.stops)
    }

    pub fn take_runner_commands(&mut self) -> Vec<(AttemptKey, ToRunner)> {
        std::mem::take(&mut self.runner_commands)
    }

    /// For a start or for output.
    pub fn record(&mut self, job: JobId, event: Event) {
        let printer = if let Event::Output(output) = &event { Some(output.key) } else { None };
        if self.tasks.may_gather(job) && self.outbox.output_bytes() < GATHER_BYTES {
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
    pub fn decline(&mut self, start: &Start) {
        if let Some(returned) = self.tasks.decline(start) {
            self.outbox.push(returned);
        }
    }

    pub fn ended(&mut self, key: AttemptKey, outcome: Outcome, summary: EndSummary) {
        if !self.tasks.is_running(key) {
            return;
        }
        let returned = outcome.reason.and_then(|_| self.tasks.spare_other_jobs(key));
        self.record(key.job, Event::Ended { key, step: StepId::MAIN, outcome, summary });
        self.tasks.end(key);
        if let Some(returned) = returned {
            self.outbox.push(returned);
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
            self.stops.extend(self.tasks.running().map(|(key, _)| (key, StopCause::Shutdown)));
        }
        self.tasks.running().len()
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.running().len() == 0
    }

    /// Whether no task goes on once the lease has ended, as one does that is never run again.
    pub fn freezes_all_tasks(&self) -> bool {
        self.tasks.running_jobs().all(|job| job.spec.rerun)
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
        if self.departure == Departure::Leaving && self.is_idle() && self.outbox.backlogged().next().is_none() {
            self.departure = Departure::SaidGoodbye;
            self.outbox.push(Event::Goodbye);
        }
        self.outbox.take_report()
    }

    fn stop_spans(&mut self, id: JobId, spans: &[Range<Position>], cause: StopCause) {
        self.tasks.withdraw(id, spans).into_iter().for_each(|returned| self.outbox.push(returned));
        let is_meant = |key: &AttemptKey| key.job == id && spans_contain(spans, key.position);
        let own = self.tasks.running_of(id).chain(self.outbox.backlogged());
        own.filter(is_meant).collect::<BTreeSet<_>>().into_iter().for_each(|key| self.stop(key, cause));
    }

    fn stop(&mut self, key: AttemptKey, cause: StopCause) {
        let is_running = self.tasks.is_running(key);
        if is_running {
            self.stops.push((key, cause));
        }
        match cause {
            // The slot is needed, and would stay taken until the output has been stored.
            StopCause::Preemption if self.outbox.is_held(key) => {
                self.outbox.abandon(key, is_running, Reason::Preempted)
            }
            StopCause::Preemption | StopCause::GangEnded => {}
            StopCause::OutputLimit => self.outbox.abandon(key, is_running, Reason::OutputLimit),
            _ => self.outbox.abandon(key, is_running, Reason::Cancelled),
        }
    }
}
