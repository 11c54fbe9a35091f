//! What a runner cannot watch by itself: a start that hangs, and the memory of the node as a whole.

use std::collections::HashMap;
use std::time::Duration;

use rustix::process::Signal;

use super::memory::{self, Measurement, Meter, Watched};
use super::{AgentMailbox, Runner, RunnerEvent, Runners, Task};
use crate::agent::state::{AgentState, Start};
use crate::exec::process::since_boot;
use crate::exec::tree;
use crate::messages::agent::ToAgentActor;
use crate::messages::wire::node::EndSummary;
use crate::messages::wire::runner::{STUCK_AFTER, ToRunner};
use crate::model::memory::{MemoryFile, MemoryUse};
use crate::model::outcome::{Outcome, Reason};
use crate::model::time::Timestamp;
use crate::model::units::format_size;

/// How often the watchdog looks. It looks only while tasks run or memory is in use.
const WATCHDOG_INTERVAL: Duration = Duration::from_millis(200);
/// A task that requests memory starts only on a measurement that is no older than this.
const FRESH_FOR: Duration = Duration::from_millis(20);

pub struct Watchdog {
    /// None while the meter is away on another thread, measuring.
    meter: Option<Box<Meter>>,
    has_timer: bool,
    measured_at: Option<Duration>,
    /// Each user whose tasks have run since the last measurement, and when the first of those began.
    active: HashMap<u32, Timestamp>,
    left_behind: u64,
    files: Vec<MemoryFile>,
    /// A task has run long enough to take memory that the last measurement may have missed.
    is_outdated: bool,
    /// The tasks that start after the next measurement.
    pub waiting: Vec<Start>,
}

impl Watchdog {
    pub fn new(meter: Meter) -> Self {
        let (active, files, waiting) = Default::default();
        Self {
            meter: Some(meter.into()),
            has_timer: false,
            measured_at: None,
            active,
            left_behind: 0,
            files,
            is_outdated: false,
            waiting,
        }
    }

    pub fn note_start(&mut self, task: &Watched) {
        self.active.entry(task.uid).or_insert(task.began_at);
    }

    pub fn note_end(&mut self, has_lasted: bool) {
        self.is_outdated |= has_lasted;
    }
}

/// The bytes that a task must find free on its node. An exclusive task is charged for all memory, but needs only its
/// `--mem`.
fn needed(start: &Start) -> u64 {
    if start.job.spec.exclusive { start.job.spec.resources.mem } else { start.resources.mem }
}

impl Runners {
    /// The tasks to measure. One that has yet to report its start is too young to hold much memory.
    fn watched(&self) -> Vec<Watched> {
        self.tasks().filter(|(.., task)| task.started).map(|(.., task)| task.memory).collect()
    }

    pub(super) fn plan_watchdog(&mut self, state: &AgentState, agent: &AgentMailbox) {
        let watchdog = &mut self.watchdog;
        let has_work =
            !watchdog.active.is_empty() || watchdog.measured_at.is_none() || *state.memory() != MemoryUse::default();
        if has_work && !std::mem::replace(&mut watchdog.has_timer, true) {
            agent.send_after(WATCHDOG_INTERVAL, ToAgentActor::Executor(RunnerEvent::WatchdogDue));
        }
        if !watchdog.waiting.is_empty() {
            self.measure(agent);
        }
    }

    pub(super) fn on_watchdog_due(&mut self, state: &mut AgentState, agent: &AgentMailbox) {
        self.watchdog.has_timer = false;
        self.end_hung_starts(state);
        self.measure(agent);
    }

    /// Starts a measurement on another thread, since reading the memory of a process can block.
    fn measure(&mut self, agent: &AgentMailbox) {
        let Some(mut meter) = self.watchdog.meter.take() else { return };
        let (tasks, active) = (self.watched(), std::mem::take(&mut self.watchdog.active));
        let running: Vec<Watched> = self.tasks().map(|(.., task)| task.memory).collect();
        running.iter().for_each(|task| self.watchdog.note_start(task));
        self.watchdog.is_outdated = false;
        let agent = agent.clone();
        tokio::task::spawn_blocking(move || {
            let measurement = meter.measure(tasks, &active);
            agent.send(ToAgentActor::Executor(RunnerEvent::Measured(meter, measurement)));
        });
    }

    pub(super) fn on_measured(
        &mut self,
        meter: Box<Meter>,
        measurement: Measurement,
        state: &mut AgentState,
        agent: &AgentMailbox,
    ) {
        let Measurement { taken_at, tasks, left_behind, files } = measurement;
        let watchdog = &mut self.watchdog;
        (watchdog.meter, watchdog.measured_at, watchdog.left_behind, watchdog.files) =
            (Some(meter), Some(taken_at), left_behind, files);
        for measured in tasks {
            let runner = self.busy.get(&measured.key).and_then(|number| self.runners.get_mut(number));
            runner.and_then(|runner| runner.task.as_mut()).into_iter().for_each(|task| task.memory = measured);
        }
        if self.setup.cgroup.is_none() {
            for (key, cause) in memory::offenders(&self.watched(), self.confinement.memory) {
                self.stop_task(key, cause, state);
            }
        }
        self.report_memory(state);
        for start in std::mem::take(&mut self.watchdog.waiting) {
            self.start_if_it_fits(start, state, agent);
        }
    }

    pub(super) fn report_memory(&self, state: &mut AgentState) {
        let Watchdog { left_behind, files, .. } = &self.watchdog;
        if let Some(news) =
            memory::report(&self.watched(), *left_behind, files, self.confinement.memory, state.memory())
        {
            state.set_memory(news);
        }
    }

    /// Whether memory may have been taken, since the last measurement, that the server believes to be free for this task.
    pub(super) fn must_measure_for(&self, start: &Start) -> bool {
        needed(start) > 0
            && self.watchdog.measured_at.is_none_or(|at| since_boot() > at + FRESH_FOR)
            && (self.watchdog.is_outdated || self.tasks().any(|(.., task)| task.started && task.memory.limit == 0))
    }

    /// Whether the task's memory is free. This goes by the figures that the server has been sent, so that the server
    /// does not grant a declined task again at once.
    pub(super) fn has_memory_for(&self, start: &Start, used: &MemoryUse) -> bool {
        if needed(start) == 0 || *used == MemoryUse::default() {
            return true;
        }
        let mut reserved = HashMap::new();
        self.tasks().for_each(|(.., task)| *reserved.entry(task.memory.key.job).or_insert(0) += task.memory.reserved);
        let taken = reserved.values().sum::<u64>() + used.beyond(|job| reserved.get(&job).copied());
        taken.saturating_add(needed(start)) <= self.confinement.offered_memory
    }

    fn end_hung_starts(&mut self, state: &mut AgentState) {
        let now = since_boot();
        let hung = |(number, runner, task): (u64, &Runner, &Task)| {
            let (at, cause) = task.abort.filter(|(at, _)| !task.started && now >= *at)?;
            runner.socket.send(ToRunner::Stop(cause));
            // The kill waits for the watchdog's next look, so that the runner knows the cause by the time that it
            // wakes.
            if task.abort_sent.replace(true) {
                tree::signal_descendants(runner.pid, Signal::KILL);
            }
            (now >= at + STUCK_AFTER).then_some((number, cause))
        };
        for (number, cause) in self.tasks().filter_map(hung).collect::<Vec<_>>() {
            let outcome = Outcome::without_status(
                Reason::Launch,
                "its start hangs, and cannot be killed".into(),
                Timestamp::now(),
            );
            self.on_end(number, cause.overrule(outcome), EndSummary::default(), true, state);
        }
    }

    /// Completes what the runner says of a task's memory with what only the agent knows.
    pub(super) fn settle_memory(&self, task: &Watched, mut outcome: Outcome) -> Outcome {
        if self.setup.cgroup.is_none()
            && let Some(usage) = &mut outcome.usage
        {
            // The runner has the peak of the largest process, mapped files included. It catches what falls between two samples.
            let largest = (usage.peak_mem as u64).saturating_sub(task.usage.mapped_files);
            usage.peak_mem = largest.max(task.usage.peak) as i64;
        }
        let (node, peak) = (&self.setup.node, outcome.usage.map_or(0, |usage| usage.peak_mem as u64));
        match outcome.reason {
            Some(Reason::OutOfMemory) => outcome.out_of_memory(node),
            // The task had nearly all of the node's memory, so no other work is to blame.
            Some(Reason::Evicted) if peak >= self.confinement.memory / 10 * 9 => outcome.out_of_memory(node),
            Some(Reason::Evicted) => {
                let cause = format!("{node} ran out of memory, and it was killed while using {}", format_size(peak));
                Outcome { error: Some(cause), ..outcome }
            }
            _ => outcome,
        }
    }
}
