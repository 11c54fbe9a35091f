//! Watches over one started step until every process of it is gone: its output, its deadlines and its end.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, getpid};

use super::cgroup::TaskCgroup;
use super::launch::{Launched, Prepared};
use super::process::{Reaped, reap, send_signal, since_boot, take_sigterm};
use super::runner::AgentSocket;
use super::tree;
use super::visits::Visits;
use crate::messages::runner::{FromRunner, STUCK_AFTER, StopCause, ToRunner, output_charge};
use crate::model::outcome::{Outcome, Reason, Usage};
use crate::model::signal::{Reach, TaskSignal, Warning};
use crate::model::spec::{Input, Stream};
use crate::model::time::Timestamp;

/// A step that ends sooner reports its start and its end in one message.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(10);
/// For what the command left behind, such as a `tee` that has yet to flush: first to end unasked, then after SIGTERM.
const LEFTOVER_WAIT: Duration = Duration::from_millis(100);
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// SIGKILL is repeated, ever less often, since a process can fork between being listed and being killed.
const KILL_INTERVALS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_secs(1));
/// For the Agent to pass on a SIGTERM that has reached the runner and the task directly.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A warning that is due at the start waits this long, or it would find no handler in place.
const SETTLING_MS: u64 = 10_000;
const READ_BYTES: usize = 64 << 10;
/// After a short read the pipes are left to fill, or each of a chatty task's writes would be a message of its own.
const FILL_FOR: Duration = Duration::from_micros(300);

/// Times are since boot.
pub struct Step<'a> {
    cgroup: Option<&'a mut TaskCgroup>,
    /// When next to ask the cgroup whether the kernel has killed for memory, after which the rest of the task must go.
    memory_check_at: Option<Duration>,
    pid: Pid,
    /// That process is then an errand, and the command its child.
    has_terminal: bool,
    /// That process only stands for the task.
    follows: bool,
    /// The command counts as a step.
    is_step: bool,
    /// Until it has been given.
    warning: Option<Warning>,
    visits: Visits<'a>,
    started_at: Timestamp,
    pipes: [Option<Pipe>; 2],
    pipes_fill_until: Option<Duration>,
    grace: Duration,
    announce_at: Option<Duration>,
    time_limit_at: Option<Duration>,
    /// None for a task that is never run again, and so never frozen.
    lease_end: Option<Duration>,
    stage: Stage,
    frozen: Vec<Pid>,
    cause: Option<StopCause>,
    node_shuts_down: bool,
    status: Option<ExitStatus>,
    usage: Usage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Frozen {
        since: Duration,
    },
    /// The command has ended, but not all that it started.
    Lingering {
        until: Duration,
    },
    Terminating {
        until: Duration,
    },
    Killing {
        since: Duration,
        again_at: Duration,
    },
}

struct Pipe {
    descriptor: Option<OwnedFd>,
    stream: Stream,
    offset: u64,
    mid_line: bool,
}

impl<'a> Step<'a> {
    pub fn new(
        launched: Launched,
        started_at: Timestamp,
        prepared: &'a Prepared<'a>,
        grace: Duration,
        lease_end: Duration,
        cgroup: Option<&'a mut TaskCgroup>,
    ) -> Self {
        let (now, spec) = (since_boot(), &prepared.launcher.job.spec);
        let pipe = |end: Option<OwnedFd>, stream| {
            end.map(|end| Pipe { descriptor: Some(end), stream, offset: 0, mid_line: false })
        };
        let [stdout, stderr] = launched.pipes;
        Self {
            memory_check_at: cgroup.is_some().then(|| now + MEMORY_CHECK_INTERVAL),
            cgroup,
            pid: launched.pid,
            has_terminal: spec.input == Input::Terminal,
            follows: prepared.task.follows,
            is_step: spec.guise.as_ref().is_some_and(|guise| guise.is_step),
            warning: spec.warning.zip(spec.time_limit_ms).map(|(warning, limit)| {
                let lead_ms =
                    if warning.lead_ms < limit { warning.lead_ms } else { limit - SETTLING_MS.min(limit / 2) };
                Warning { lead_ms, ..warning }
            }),
            visits: Visits::new(prepared, launched.input),
            started_at,
            pipes: [pipe(stdout, Stream::Stdout), pipe(stderr, Stream::Stderr)],
            pipes_fill_until: None,
            grace,
            announce_at: Some(now + ANNOUNCE_AFTER),
            time_limit_at: spec.time_limit_ms.map(|limit| now + Duration::from_millis(limit)),
            lease_end: spec.rerun.then_some(lease_end),
            stage: Stage::Running,
            frozen: Vec::new(),
            cause: None,
            node_shuts_down: false,
            status: None,
            usage: Usage::default(),
        }
    }

    /// None if it was stuck, and its end has been reported for that reason.
    pub fn supervise(mut self, agent: &mut AgentSocket, child_ended: BorrowedFd) -> io::Result<Option<Outcome>> {
        let mut reported = false;
        loop {
            let now = since_boot();
            self.heed(agent, now);
            self.keep_deadlines(agent, now);
            if matches!(self.stage, Stage::Killing { since, .. } if now >= since + STUCK_AFTER) {
                if !std::mem::replace(&mut reported, true) {
                    let outcome = self.conclude(agent, true);
                    agent.queue(&FromRunner::Ended { outcome, stuck: true });
                }
                if agent.closed {
                    return Ok(None);
                }
            }
            agent.flush();
            if self.wait(agent, child_ended, now)? {
                // First, since the Agent may be what killed it.
                self.heed(agent, since_boot());
                if self.reap_children() {
                    break;
                }
            }
        }
        if self.cause.is_none() && self.status.is_some_and(|status| !status.success()) && take_sigterm() {
            self.await_shutdown(agent, child_ended)?;
        }
        Ok((!reported).then(|| self.conclude(agent, false)))
    }

    /// Whoever ends a node's allocation or service may signal all of its processes at once. The task has then not failed.
    fn await_shutdown(&mut self, agent: &mut AgentSocket, child_ended: BorrowedFd) -> io::Result<()> {
        let until = since_boot() + SHUTDOWN_WAIT;
        self.announce(agent);
        (self.stage, self.memory_check_at, self.lease_end) = (Stage::Lingering { until }, None, None);
        while !self.node_shuts_down && !agent.closed && since_boot() < until {
            agent.flush();
            self.wait(agent, child_ended, since_boot())?;
            self.heed(agent, since_boot());
        }
        self.cause = self.node_shuts_down.then_some(StopCause::Shutdown);
        Ok(())
    }

    fn heed(&mut self, agent: &mut AgentSocket, now: Duration) {
        while let Some(message) = agent.take_message() {
            match message {
                ToRunner::Stop(cause) => self.stop(cause, now),
                ToRunner::Lease(end) => self.renew_lease(end, now),
                ToRunner::Signal(signal) => self.signal(signal),
                _ => {}
            }
        }
        for call in agent.calls.drain(..).filter(|_| self.stage == Stage::Running) {
            self.visits.answer(call, &self.cgroup.as_deref().map(TaskCgroup::entrances).unwrap_or_default());
        }
        if agent.closed {
            self.stop(StopCause::Disowned, now);
        }
    }

    fn signal(&self, TaskSignal { number, reach }: TaskSignal) {
        // SIGCONT must not wake what has no lease.
        if self.status.is_some() || matches!(self.stage, Stage::Frozen { .. }) {
            return;
        }
        let commands = match (self.follows, self.has_terminal) {
            (true, _) => Vec::new(),
            (false, true) => tree::children(self.pid),
            (false, false) => vec![self.pid],
        };
        if reach != Reach::Steps || self.is_step {
            commands.iter().for_each(|command| {
                send_signal(command.as_raw_pid() * if reach == Reach::Command { 1 } else { -1 }, number)
            });
        }
        if matches!(reach, Reach::Steps | Reach::All) {
            self.visits.ranks().for_each(|rank| send_signal(-rank.as_raw_pid(), number));
        }
    }

    fn warn_at(&self) -> Option<Duration> {
        Some(self.time_limit_at?.saturating_sub(Duration::from_millis(self.warning?.lead_ms)))
    }

    /// Waits for a deadline or for input, and takes the input. Returns whether a child has ended.
    fn wait(&mut self, agent: &mut AgentSocket, child_ended: BorrowedFd, now: Duration) -> io::Result<bool> {
        self.pipes_fill_until.take_if(|until| now >= *until);
        let may_read = agent.credit > 0 && self.pipes_fill_until.is_none();
        let timeout = self.next_deadline().and_then(|at| Timespec::try_from(at.saturating_sub(now)).ok());
        let pipe = |at: usize| self.pipes[at].as_ref()?.descriptor.as_ref().filter(|_| may_read).map(AsFd::as_fd);
        let sources = [Some(child_ended), (!agent.closed).then(|| agent.as_fd()), pipe(0), pipe(1)];
        let mut polled: Vec<PollFd> = sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        match rustix::event::poll(&mut polled, timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut events = polled.iter().map(PollFd::revents);
        let [child, socket, stdout, stderr] =
            sources.map(|source| source.and_then(|_| events.next()).unwrap_or(PollFlags::empty()));
        if !socket.is_empty() {
            agent.read();
        }
        let mut read = 0;
        for (at, events) in [stdout, stderr].into_iter().enumerate() {
            if events.contains(PollFlags::IN) {
                if agent.credit > 0 {
                    read += self.forward(at, agent);
                }
            } else if let Some(pipe) = self.pipes[at].as_mut().filter(|_| !events.is_empty()) {
                pipe.descriptor = None;
            }
        }
        if (1..READ_BYTES / 2).contains(&read) {
            self.pipes_fill_until = Some(since_boot() + FILL_FOR);
        }
        if !child.is_empty() {
            rustix::io::read(child_ended, &mut [0; 128])?;
        }
        Ok(!child.is_empty())
    }

    /// Returns whether no process is left.
    fn reap_children(&mut self) -> bool {
        loop {
            match reap() {
                Reaped::Child(pid, status, usage) => {
                    self.usage.cpu_micros += usage.cpu_micros;
                    self.usage.peak_mem = self.usage.peak_mem.max(usage.peak_mem);
                    if pid == self.pid {
                        self.status.get_or_insert(status);
                        self.visits.stop_feeding();
                    } else if self.visits.note_end(pid, status) && self.status.is_none() {
                        self.was_killed_for_memory();
                        self.stop(StopCause::InputLost, since_boot());
                    }
                }
                Reaped::NoneEnded => {
                    if self.status.is_some() && matches!(self.stage, Stage::Running | Stage::Frozen { .. }) {
                        self.stage = Stage::Lingering { until: since_boot() + LEFTOVER_WAIT };
                    }
                    return false;
                }
                Reaped::NoChildren => return true,
            }
        }
    }

    fn next_deadline(&self) -> Option<Duration> {
        let (stage, lease) = match self.stage {
            Stage::Running => (self.warn_at().or(self.time_limit_at), self.lease_end),
            Stage::Frozen { .. } => (None, None),
            Stage::Lingering { until } | Stage::Terminating { until } => (Some(until), self.lease_end),
            Stage::Killing { again_at, .. } => (Some(again_at), None),
        };
        [self.announce_at, self.memory_check_at, self.pipes_fill_until, stage, lease].into_iter().flatten().min()
    }

    fn keep_deadlines(&mut self, agent: &mut AgentSocket, now: Duration) {
        let passed = |deadline: Option<Duration>| deadline.is_some_and(|at| now >= at);
        if passed(self.announce_at) {
            self.announce(agent);
        }
        if passed(self.memory_check_at) {
            self.memory_check_at = Some(now + MEMORY_CHECK_INTERVAL);
            if self.was_killed_for_memory() {
                self.stop(StopCause::OutOfMemory, now);
            }
        }
        if self.stage == Stage::Running && passed(self.warn_at()) {
            self.warning.take().inspect(|warning| self.signal(warning.signal));
        }
        match self.stage {
            Stage::Running if passed(self.time_limit_at) => self.stop(StopCause::TimeLimit, now),
            Stage::Running if passed(self.lease_end) => {
                self.frozen = tree::freeze_descendants(getpid());
                self.stage = Stage::Frozen { since: now };
            }
            Stage::Lingering { .. } | Stage::Terminating { .. } if passed(self.lease_end) => self.kill(now, now),
            Stage::Lingering { until } if now >= until => self.terminate(now + LEFTOVER_GRACE.min(self.grace)),
            Stage::Terminating { until } if now >= until => self.kill(now, now),
            Stage::Killing { since, again_at } if now >= again_at => self.kill(since, now),
            _ => {}
        }
    }

    /// If so that is the cause of its end, even if its command has not noticed.
    fn was_killed_for_memory(&mut self) -> bool {
        let killed = self.cgroup.as_mut().is_some_and(|cgroup| cgroup.take_memory_kill());
        self.cause = self.cause.or(killed.then_some(StopCause::OutOfMemory));
        killed
    }

    fn renew_lease(&mut self, end: Duration, now: Duration) {
        self.lease_end = self.lease_end.map(|_| end);
        if let Stage::Frozen { since } = self.stage
            && now < end
        {
            self.time_limit_at = self.time_limit_at.map(|at| at + (now - since));
            self.stage = Stage::Running;
            tree::thaw(getpid(), &self.frozen);
        }
    }

    fn stop(&mut self, cause: StopCause, now: Duration) {
        self.node_shuts_down |= cause == StopCause::Shutdown;
        // A command that has already ended by itself keeps its own result.
        if self.status.is_none() {
            self.cause.get_or_insert(cause);
        }
        match self.stage {
            Stage::Killing { .. } => {}
            // Without a lease it may be running elsewhere, and must not be woken to handle SIGTERM.
            Stage::Frozen { .. } => self.kill(now, now),
            _ if matches!(cause, StopCause::Disowned | StopCause::OutOfMemory | StopCause::OutputLimit) => {
                self.kill(now, now)
            }
            Stage::Running if cause == StopCause::Disbanded => self.terminate(now + LEFTOVER_GRACE.min(self.grace)),
            Stage::Running => self.terminate(now + self.grace),
            Stage::Lingering { .. } | Stage::Terminating { .. } => {}
        }
    }

    fn terminate(&mut self, until: Duration) {
        tree::signal_descendants(getpid(), Signal::TERM);
        // A stopped process handles nothing until it is continued.
        tree::signal_descendants(getpid(), Signal::CONT);
        self.stage = Stage::Terminating { until };
    }

    fn kill(&mut self, since: Duration, now: Duration) {
        if self.status.is_none() {
            // One call that no fork loop in the group can outrun. The id is ours until its leader is reaped.
            let _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
        }
        tree::signal_descendants(getpid(), Signal::KILL);
        self.stage = Stage::Killing { since, again_at: now + (now - since).clamp(KILL_INTERVALS.0, KILL_INTERVALS.1) };
    }

    pub fn announce(&mut self, agent: &mut AgentSocket) {
        if self.announce_at.take().is_some() {
            agent.queue(&FromRunner::Started(self.started_at));
        }
    }

    /// Sends on what one read of a readable pipe gives. Returns how many bytes that was.
    fn forward(&mut self, at: usize, agent: &mut AgentSocket) -> usize {
        self.announce(agent);
        let Some(pipe) = &mut self.pipes[at] else { return 0 };
        let mut buffer = [MaybeUninit::uninit(); READ_BYTES];
        let read = pipe.descriptor.as_ref().map(|descriptor| rustix::io::read(descriptor, &mut buffer));
        let Some(Ok((data @ [.., _], _))) = read else {
            pipe.descriptor = None;
            return 0;
        };
        pipe.mid_line = data.last() != Some(&b'\n');
        pipe.send(data, agent);
        data.len()
    }

    fn conclude(&mut self, agent: &mut AgentSocket, stuck: bool) -> Outcome {
        let finished_at = Timestamp::now();
        for at in 0..self.pipes.len() {
            // Only what is there now: a write end may have been handed to a process that is not the task's.
            let descriptor = self.pipes[at].as_ref().and_then(|pipe| pipe.descriptor.as_ref());
            let mut left = descriptor.and_then(|end| rustix::io::ioctl_fionread(end).ok()).unwrap_or(0) as usize;
            while left > 0
                && let read @ 1.. = self.forward(at, agent)
            {
                left = left.saturating_sub(read);
            }
            if let Some(mut pipe) = self.pipes[at].take().filter(|pipe| pipe.mid_line) {
                pipe.send(&[], agent);
            }
        }
        self.was_killed_for_memory();
        let (exit_code, signal) = self.status.map_or((None, None), |status| (status.code(), status.signal()));
        let reason =
            if signal.is_some() { Some(Reason::Signal) } else { (exit_code != Some(0)).then_some(Reason::Exit) };
        let error = stuck.then(|| "it left a process that cannot be killed".into());
        let (started_at, usage) = (Some(self.started_at), Some(self.usage));
        let outcome = Outcome { started_at, finished_at, reason, exit_code, signal, error, usage, interrupted: false };
        let outcome = self.cause.into_iter().fold(outcome, |outcome, cause| cause.overrule(outcome));
        (self.announce_at, self.memory_check_at) = (None, None);
        outcome
    }
}

impl Pipe {
    fn send(&mut self, data: &[u8], agent: &mut AgentSocket) {
        agent.credit -= output_charge(data.len()) as isize;
        agent.queue(&FromRunner::Output { stream: self.stream, offset: self.offset, data: data.to_vec() });
        self.offset += data.len() as u64;
    }
}
