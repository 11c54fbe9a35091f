//! Watches over one started step until every process of it is gone: its output, its deadlines and its end.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, getpid};

use super::attached_steps::AttachedSteps;
use super::cgroup::TaskCgroup;
use super::launch::{Launched, Prepared};
use super::leftovers::{self, Leftovers};
use super::oom::Shortage;
use super::process::{RealTime, Reaped, reap, send_signal, since_boot, take_sigterm};
use super::runner::AgentSocket;
use super::tree;
use crate::messages::wire::node::EndSummary;
use crate::messages::wire::runner::{FromRunner, STUCK_AFTER, StopCause, ToRunner, output_charge};
use crate::model::outcome::{Outcome, Reason, Usage};
use crate::model::signal::{Reach, TaskSignal, Warning};
use crate::model::spec::{Input, Stream};
use crate::model::time::Timestamp;

/// A step that ends sooner reports its start and its end in one message.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(10);
/// The time between SIGTERM and SIGKILL once the command has ended, or once another of the task's nodes has ended its
/// part.
const SHORT_GRACE: Duration = Duration::from_secs(1);
/// SIGKILL is repeated, ever less often, since a process can fork between being listed and being killed.
const KILL_INTERVALS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_secs(1));
/// How long the runner waits for the Agent to announce a shutdown, after a SIGTERM has reached the runner and the task
/// directly.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// When the node runs out of memory, the kernel's choice of a victim is awaited for this long, with checks this far apart.
const VICTIM_WAIT: (Duration, Duration) = (Duration::from_secs(1), Duration::from_millis(1));
const SHARED_MEMORY_IGNORED: u64 = 1 << 20;
/// A warning that is due at the start waits this long, or it would find no handler in place.
const SETTLING_MS: u64 = 10_000;
const READ_BYTES: usize = 64 << 10;
/// After a short read the pipes are left to fill, or each of a chatty task's writes would be a message of its own.
const FILL_FOR: Duration = Duration::from_micros(300);

/// A started step. All times in it are since boot.
pub struct Step<'a> {
    prepared: &'a Prepared<'a>,
    cgroup: Option<&'a mut TaskCgroup>,
    /// When next to sample the cgroup's memory, and to ask whether the kernel has killed for it.
    memory_check_at: Option<Duration>,
    /// Until then the kernel may be choosing a victim on the node.
    awaits_victim_until: Duration,
    /// Held after an alarm for memory, since the runner must then kill the task before its shell starts the next
    /// command.
    _real_time: Option<RealTime>,
    launched_at: Duration,
    pid: Pid,
    /// Whether the task has a terminal. The started process is then a helper, and the command is its child.
    has_terminal: bool,
    /// Whether this node is not the task's first. The started process then only stands in for the task.
    follows: bool,
    /// Whether the command counts as a step, and not as a batch script.
    is_step: bool,
    /// The warning of the time limit, until it has been given.
    warning: Option<Warning>,
    /// The warning's signal, and the processes that handled it.
    warned: Option<(i32, Vec<Pid>)>,
    /// The leftover processes, and when to look at them next. It is set from the command's end until they end or are
    /// told to.
    leftovers: Option<(Leftovers, Duration)>,
    /// Names the leftovers that had to be killed.
    killed: Option<String>,
    attached_steps: AttachedSteps<'a>,
    started_at: Timestamp,
    pipes: [Option<Pipe>; 2],
    pipes_fill_until: Option<Duration>,
    grace: Duration,
    announce_at: Option<Duration>,
    time_limit_at: Option<Duration>,
    /// When the node's lease ends. It is None for a task that is never run again, and so never frozen.
    lease_end: Option<Duration>,
    stage: Stage,
    frozen: Vec<Pid>,
    cause: Option<StopCause>,
    node_shuts_down: bool,
    status: Option<ExitStatus>,
    usage: Usage,
    summary: EndSummary,
    left_shared_memory: bool,
}

pub struct StepEnd {
    /// None if the step was stuck, and its end has been reported for that reason.
    pub outcome: Option<Outcome>,
    pub summary: EndSummary,
    pub left_shared_memory: bool,
    pub was_warned: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Frozen { since: Duration },
    Terminating { until: Duration },
    Killing { since: Duration, again_at: Duration },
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
        let has_alarm = prepared.task.mem > 0 && cgroup.as_ref().is_some_and(|cgroup| cgroup.oom.alarm().is_some());
        Self {
            prepared,
            memory_check_at: cgroup.is_some().then(|| now + MEMORY_CHECK_INTERVAL),
            awaits_victim_until: now,
            _real_time: has_alarm.then(RealTime::begin).flatten(),
            launched_at: now,
            cgroup,
            pid: launched.pid,
            has_terminal: spec.input == Input::Terminal,
            follows: prepared.task.follows,
            is_step: spec.compat.as_ref().is_some_and(|compat| compat.is_step),
            warning: spec.warning.zip(spec.time_limit_ms).map(|(warning, limit)| {
                let lead_ms =
                    if warning.lead_ms < limit { warning.lead_ms } else { limit - SETTLING_MS.min(limit / 2) };
                Warning { lead_ms, ..warning }
            }),
            warned: None,
            leftovers: None,
            killed: None,
            attached_steps: AttachedSteps::new(prepared, launched.input),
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
            summary: EndSummary::default(),
            left_shared_memory: false,
        }
    }

    pub fn supervise(mut self, agent: &mut AgentSocket, child_ended: BorrowedFd) -> io::Result<StepEnd> {
        let mut reported = false;
        loop {
            let now = since_boot();
            self.heed(agent, now);
            self.keep_deadlines(agent, now);
            if matches!(self.stage, Stage::Killing { since, .. } if now >= since + STUCK_AFTER) {
                if !std::mem::replace(&mut reported, true) {
                    let outcome = self.conclude(agent, true);
                    agent.queue(&FromRunner::Ended { outcome, summary: self.summary, stuck: true });
                }
                if agent.closed {
                    break;
                }
            }
            agent.flush();
            if self.wait(agent, child_ended, now)? {
                // The Agent's messages are read first, since one of them may say why the step was killed.
                self.heed(agent, since_boot());
                if self.reap_children() {
                    break;
                }
            }
        }
        if !reported && self.cause.is_none() && self.status.is_some_and(|status| !status.success()) && take_sigterm() {
            self.await_shutdown(agent, child_ended)?;
        }
        let outcome = (!reported).then(|| self.conclude(agent, false));
        let was_warned = self.prepared.launcher.job.spec.warning.is_some() && self.warning.is_none();
        Ok(StepEnd { outcome, summary: self.summary, left_shared_memory: self.left_shared_memory, was_warned })
    }

    /// Whoever ends a node's allocation or service may signal all of its processes at once. The task has then not failed.
    fn await_shutdown(&mut self, agent: &mut AgentSocket, child_ended: BorrowedFd) -> io::Result<()> {
        let until = since_boot() + SHUTDOWN_WAIT;
        self.announce(agent);
        (self.stage, self.memory_check_at, self.lease_end) = (Stage::Terminating { until }, None, None);
        self.leftovers = None;
        while !self.node_shuts_down && !agent.closed && since_boot() < until {
            agent.flush();
            self.wait(agent, child_ended, since_boot())?;
            self.heed(agent, since_boot());
        }
        self.cause = self.node_shuts_down.then_some(StopCause::Shutdown);
        // The signal may have ended the attached steps before the runner could look.
        self.summary.had_steps |= self.node_shuts_down;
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
        for attach_id in agent.attachments.drain(..).filter(|_| self.stage == Stage::Running) {
            self.attached_steps
                .answer(attach_id, &self.cgroup.as_deref().map(TaskCgroup::entrances).unwrap_or_default());
        }
        if agent.closed {
            self.stop(StopCause::Disowned, now);
        }
    }

    /// The processes that a signal of this reach starts from. Each leads a process group.
    fn leaders(&self, reach: Reach) -> Vec<Pid> {
        // A frozen task gets no signal, since SIGCONT must not wake what has no lease.
        if self.status.is_some() || matches!(self.stage, Stage::Frozen { .. }) {
            return Vec::new();
        }
        let mut leaders = match (self.follows, self.has_terminal) {
            _ if reach == Reach::Steps && !self.is_step => Vec::new(),
            (true, _) => Vec::new(),
            (false, true) => tree::children(self.pid),
            (false, false) => vec![self.pid],
        };
        if matches!(reach, Reach::Steps | Reach::All) {
            leaders.extend(self.attached_steps.ranks());
        }
        leaders
    }

    fn signal(&self, TaskSignal { number, reach }: TaskSignal) {
        for leader in self.leaders(reach).into_iter().map(Pid::as_raw_pid) {
            send_signal(if reach == Reach::Command { leader } else { -leader }, number);
        }
    }

    fn warn(&mut self, signal @ TaskSignal { number, reach }: TaskSignal) {
        if reach == Reach::Command {
            return self.signal(signal);
        }
        let handlers = self.leaders(reach).into_iter().flat_map(|leader| tree::notify(leader, number));
        self.warned = Some((number, handlers.collect()));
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
        let alarm = self.cgroup.as_ref().and_then(|cgroup| cgroup.oom.alarm());
        let sources = [alarm, Some(child_ended), (!agent.closed).then(|| agent.as_fd()), pipe(0), pipe(1)];
        let mut polled: Vec<PollFd> = sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        match rustix::event::poll(&mut polled, timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut events = polled.iter().map(PollFd::revents);
        let [alarm, child, socket, stdout, stderr] =
            sources.map(|source| source.and_then(|_| events.next()).unwrap_or(PollFlags::empty()));
        if !alarm.is_empty() {
            self.on_memory_alarm(since_boot());
        }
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
                        self.attached_steps.stop_feeding();
                    } else if self.attached_steps.note_end(pid, status) && self.status.is_none() {
                        self.check_memory_kill(since_boot());
                        self.stop(StopCause::InputLost, since_boot());
                    }
                }
                Reaped::NoneEnded => {
                    if self.status.is_some() && matches!(self.stage, Stage::Running | Stage::Frozen { .. }) {
                        let now = since_boot();
                        self.leftovers.get_or_insert((Leftovers::new(now), now + leftovers::CHECK_INTERVAL));
                    }
                    return false;
                }
                Reaped::NoChildren => return true,
            }
        }
    }

    fn next_deadline(&self) -> Option<Duration> {
        let leftovers_check_at = self.leftovers.map(|(_, at)| at);
        let stage = match self.stage {
            Stage::Running => [self.warn_at().or(self.time_limit_at), self.lease_end, leftovers_check_at],
            Stage::Frozen { .. } => [None; 3],
            Stage::Terminating { until } => [Some(until), self.lease_end, None],
            Stage::Killing { again_at, .. } => [Some(again_at), None, None],
        };
        [self.announce_at, self.memory_check_at, self.pipes_fill_until].into_iter().chain(stage).flatten().min()
    }

    fn keep_deadlines(&mut self, agent: &mut AgentSocket, now: Duration) {
        let passed = |deadline: Option<Duration>| deadline.is_some_and(|at| now >= at);
        if passed(self.announce_at) {
            self.announce(agent);
        }
        if passed(self.memory_check_at) {
            self.check_memory(now);
        }
        if self.stage == Stage::Running
            && passed(self.warn_at())
            && let Some(warning) = self.warning.take()
        {
            self.warn(warning.signal);
        }
        match self.stage {
            Stage::Running if passed(self.time_limit_at) => self.stop(StopCause::TimeLimit, now),
            Stage::Running if passed(self.lease_end) => {
                self.frozen = tree::freeze_descendants(getpid());
                self.stage = Stage::Frozen { since: now };
            }
            Stage::Running if passed(self.leftovers.map(|(_, at)| at)) => self.check_leftovers(now),
            Stage::Terminating { .. } if passed(self.lease_end) => self.kill(now, now),
            Stage::Terminating { until } if now >= until => self.kill(now, now),
            Stage::Killing { since, again_at } if now >= again_at => self.kill(since, now),
            _ => {}
        }
    }

    /// What the command has left running. A shell that someone has attached is not among it, and just ends with the task.
    fn leftover_processes(&self) -> Vec<Pid> {
        tree::with_descendants(
            tree::children(getpid()).into_iter().filter(|pid| !self.attached_steps.is_helper(*pid)).collect(),
        )
    }

    fn check_leftovers(&mut self, now: Duration) {
        let processes = self.leftover_processes();
        // A program whose shell has died of the warning is no leftover: it has until the time limit to save its state.
        let is_saving = self.warned.as_ref().is_some_and(|(signal, handlers)| {
            let died_of_it =
                |status: ExitStatus| status.signal().or(status.code().map(|code| code - 128)) == Some(*signal);
            self.status.is_some_and(died_of_it) && handlers.iter().any(|pid| processes.contains(pid))
        });
        let Some((leftovers, check_at)) = &mut self.leftovers else { return };
        *check_at = now + leftovers::CHECK_INTERVAL;
        // The ranks count too, since a leftover `dunlin exec` does nothing but wait for them.
        let is_time_up = leftovers.is_time_up(&tree::with_descendants(tree::children(getpid())), now);
        if processes.is_empty() || (is_time_up && !is_saving) {
            self.give_up_leftovers();
            self.terminate(now + SHORT_GRACE.min(self.grace));
        }
    }

    fn give_up_leftovers(&mut self) {
        if self.leftovers.take().is_some() {
            self.killed = leftovers::describe(&self.leftover_processes());
        }
    }

    fn on_memory_alarm(&mut self, now: Duration) {
        if self.cgroup.as_ref().is_some_and(|cgroup| cgroup.oom.take_alarm()) {
            self.stop(StopCause::OutOfMemory, now);
        } else {
            self.awaits_victim_until = now + VICTIM_WAIT.0;
            self.memory_check_at = self.memory_check_at.map(|_| now);
        }
    }

    fn check_memory(&mut self, now: Duration) {
        self.check_memory_kill(now);
        if now < self.awaits_victim_until {
            self.memory_check_at = Some(now + VICTIM_WAIT.1);
        } else if let Some(cgroup) = &mut self.cgroup {
            cgroup.gauge.sample();
            self.memory_check_at = Some(now + MEMORY_CHECK_INTERVAL);
        }
    }

    fn check_memory_kill(&mut self, now: Duration) {
        if let Some(cause) = self.take_memory_kill() {
            self.stop(cause, now);
        }
    }

    fn take_memory_kill(&mut self) -> Option<StopCause> {
        Some(match self.cgroup.as_mut()?.oom.take_kill()? {
            Shortage::OfTask => StopCause::OutOfMemory,
            Shortage::OfNode => StopCause::Eviction,
        })
    }

    fn renew_lease(&mut self, end: Duration, now: Duration) {
        self.lease_end = self.lease_end.map(|_| end);
        if let Stage::Frozen { since } = self.stage
            && now < end
        {
            self.time_limit_at = self.time_limit_at.map(|at| at + (now - since));
            self.leftovers = self.leftovers.map(|_| (Leftovers::new(now), now));
            self.stage = Stage::Running;
            tree::thaw(getpid(), &self.frozen);
        }
    }

    /// Makes `cause` the reason for the step's end, unless that is settled already.
    fn blame(&mut self, cause: StopCause, now: Duration) {
        let overrules = match (cause, self.leftovers) {
            // A process was killed, whether or not the command has noticed.
            (StopCause::OutOfMemory | StopCause::Eviction, _) => {
                self.cause.take_if(|cause| *cause == StopCause::GangEnded);
                true
            }
            _ if self.status.is_none() => true,
            // A daemon that the command has left must not cost it its result.
            (StopCause::TimeLimit, Some((leftovers, _))) => leftovers.are_working(now),
            // Otherwise a command that has ended keeps its result, unless its leftovers are cut short.
            (_, leftovers) => leftovers.is_some(),
        };
        if overrules {
            self.cause.get_or_insert(cause);
        }
    }

    fn stop(&mut self, cause: StopCause, now: Duration) {
        // Leftover processes on the gang's first node need no other node, so they may go on.
        if cause == StopCause::GangEnded && self.leftovers.is_some() {
            return;
        }
        self.node_shuts_down |= cause == StopCause::Shutdown;
        self.summary.had_steps |= self.attached_steps.has_steps();
        self.blame(cause, now);
        self.give_up_leftovers();
        let has_no_grace = matches!(
            cause,
            StopCause::Disowned | StopCause::OutOfMemory | StopCause::Eviction | StopCause::OutputLimit
        );
        match self.stage {
            Stage::Killing { .. } => {}
            // Without a lease the task may be running elsewhere, so it must not be woken to handle SIGTERM.
            Stage::Frozen { .. } => self.kill(now, now),
            _ if has_no_grace => self.kill(now, now),
            Stage::Running if cause == StopCause::GangEnded => self.terminate(now + SHORT_GRACE.min(self.grace)),
            Stage::Running => self.terminate(now + self.grace),
            Stage::Terminating { .. } => {}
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
            // Killing the group is one call, which no fork loop in it can outrun. The group's id cannot be reused until
            // its leader is reaped.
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
            // This reads only what is in the pipe now, since a write end may have been handed to a process that is not
            // the task's.
            let descriptor = self.pipes[at].as_ref().and_then(|pipe| pipe.descriptor.as_ref());
            let mut left = descriptor.and_then(|end| rustix::io::ioctl_fionread(end).ok()).unwrap_or(0) as usize;
            while left > 0
                && let read @ 1.. = self.forward(at, agent)
            {
                left = left.saturating_sub(read);
            }
            self.summary.printed[at] = self.pipes[at].as_ref().map_or(0, |pipe| pipe.offset);
            if let Some(mut pipe) = self.pipes[at].take().filter(|pipe| pipe.mid_line) {
                pipe.send(&[], agent);
            }
        }
        let now = since_boot();
        if let Some(cause) = self.take_memory_kill() {
            self.blame(cause, now);
        }
        // A shorter task has had no time to take much, and keeps the peak of its largest process.
        if let Some(cgroup) = self.cgroup.as_mut().filter(|_| now >= self.launched_at + ANNOUNCE_AFTER) {
            self.left_shared_memory = cgroup.gauge.sample().shared > SHARED_MEMORY_IGNORED;
            self.usage.peak_mem = cgroup.gauge.peak(self.usage.peak_mem as u64) as i64;
        }
        let (exit_code, signal) = self.status.map_or((None, None), |status| (status.code(), status.signal()));
        let reason =
            if signal.is_some() { Some(Reason::Signal) } else { (exit_code != Some(0)).then_some(Reason::Exit) };
        let error = match stuck {
            true => Some("it left a process that cannot be killed".into()),
            false => self.killed.take().or_else(|| self.prepared.step_note()),
        };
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
