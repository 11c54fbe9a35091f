//! The pool of runner processes that run a real node's tasks. All that they report goes through the journal.

mod logins;
mod memory;
mod orphans;
mod watchdog;

use std::cell::Cell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Resource, Signal, WaitOptions, getrlimit, kill_process, waitpid};

use self::logins::{Found, Identity, Logins};
use self::memory::{Measurement, Meter, TaskMemory, Watched};
use self::watchdog::Watchdog;
use super::executor::Executor;
use super::journal::Journal;
use super::scripts::{ScriptFile, ScriptKey, Scripts};
use super::state::{AgentState, Start};
use crate::actors::mailbox::Mailbox;
use crate::exec::cpus::CpuPool;
use crate::exec::process::{own_binary, since_boot};
use crate::exec::{cgroup, context, runner, task_dir, tree};
use crate::messages::agent::ToAgentActor;
use crate::messages::wire::node::{Content, EndSummary, Event, Output};
use crate::messages::wire::runner::{
    Assignment, FromRunner, HOOK_TIME, Hooks, Login, OUTPUT_WINDOW, RunnerSetup, STUCK_AFTER, StopCause, TaskStart,
    ToRunner, output_charge,
};
use crate::model::ids::{AttemptKey, StepId};
use crate::model::memory::MemoryUse;
use crate::model::node::StuckTask;
use crate::model::outcome::{Outcome, Reason};
use crate::model::policy::ROOT;
use crate::model::resources::Resources;
use crate::model::spec::Program;
use crate::model::time::Timestamp;
use crate::net::connection::{Connection, Duplex, Stream};
use crate::net::lock::Lock;
use crate::net::unix;

/// Tasks' pipes block once this many bytes of output are unsent. The first bound is for output in the journal, and the
/// second for output in memory, where it stays if the disk is failing or slow.
const SPOOL_BYTES: u64 = 1 << 30;
const MEMORY_BYTES: u64 = 8 << 20;
/// One runner for each CPU is started ahead of need, up to this many, so that a first burst of tasks need not wait.
const WARM_RUNNERS: u64 = 256;
/// The pause between two runners that are started ahead of need.
const WARM_INTERVAL: Duration = Duration::from_millis(1);
/// How many runners may be starting at once for tasks that wait.
const SPAWNS_AT_ONCE: usize = 4;
/// The descriptors that runners may not take. They are for the server, the journal, and tasks that call `dunlin`.
const OWN_DESCRIPTORS: u64 = 256;

pub enum RunnerEvent {
    /// Starts runners ahead of need, until there are this many.
    Warm(u64),
    Spawned(io::Result<(Pid, Connection)>),
    ScriptWritten(ScriptKey, io::Result<ScriptFile>),
    Message(u64, io::Result<FromRunner>),
    ChildEnded,
    LookedUp(Identity, Found),
    SetHooks(Hooks),
    WatchdogDue,
    Measured(Box<Meter>, Measurement),
    /// Tries again to kill what dead runners have left, until this time since boot.
    KillOrphans(Duration),
}

/// What confines a node's tasks.
pub struct Confinement {
    /// The bytes of memory that all tasks together may use.
    pub memory: u64,
    /// The bytes of memory that the node offers, which may be more than it has.
    pub offered_memory: u64,
    /// The CPUs to hand out, if each task is confined to its own.
    pub cpus: CpuPool,
    pub hooks: Hooks,
}

pub struct Runners {
    setup: RunnerSetup,
    confinement: Confinement,
    lock: Rc<Lock>,
    journal: Journal,
    scripts: Scripts,
    /// Whether tasks run as their owners.
    changes_user: bool,
    logins: Logins,
    runners: HashMap<u64, Runner>,
    /// Each runner takes a descriptor, which bounds their number.
    most_runners: usize,
    /// How many runners are being started.
    spawning: usize,
    /// While a runner is being started ahead of need, how many there are to be.
    warm_runners: usize,
    /// The tasks that wait for a runner.
    backlog: VecDeque<Start>,
    /// Commands for tasks that wait for a runner or for their script.
    early_commands: Vec<(AttemptKey, ToRunner)>,
    last_number: u64,
    /// The idle runners, the most recently used last. That one is the likeliest to have the next task's job already.
    idle: Vec<u64>,
    busy: HashMap<AttemptKey, u64>,
    /// The runners that are owed credit to send more output.
    owed: HashSet<u64>,
    /// Runners that died, each with its task.
    dead: Vec<(Pid, Option<AttemptKey>)>,
    lease_end: Duration,
    watchdog: Watchdog,
}

struct Runner {
    pid: Pid,
    socket: Duplex<ToRunner>,
    job: Option<(Assignment, Option<Rc<ScriptFile>>)>,
    task: Option<Task>,
    cpus: Vec<usize>,
    /// The runner's last task, if it left a process that cannot be killed.
    stuck: Option<StuckTask>,
    credit_owed: usize,
}

struct Task {
    key: AttemptKey,
    resources: Resources,
    memory: Watched,
    gpus: Vec<u32>,
    started: bool,
    /// A runner cannot act while its task's start hangs on a file. From this time on, the Agent ends such a start.
    abort: Option<(Duration, StopCause)>,
    abort_sent: Cell<bool>,
}

type AgentMailbox = Mailbox<ToAgentActor<RunnerEvent>>;

/// The runner holds `lock` for as long as it lives. Another thread starts it, since that reads dunlin's binary, which may
/// lie on a network file system.
pub fn start_runner(lock: &Lock) -> impl Future<Output = io::Result<(Pid, Connection)>> + use<> {
    let lock = lock.share();
    async move {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let stream = Stream::Unix(tokio::net::UnixStream::from_std(ours)?);
        let mut command = own_binary();
        command.arg(runner::ARGUMENT).env_clear().stdin(OwnedFd::from(theirs)).stdout(lock?);
        let child = tokio::task::spawn_blocking(move || command.spawn()).await??;
        Ok((Pid::from_child(&child), Connection::within_one_binary(stream)))
    }
}

impl Runners {
    pub fn new(
        setup: RunnerSetup,
        confinement: Confinement,
        scripts: Scripts,
        lock: Rc<Lock>,
        journal: Journal,
    ) -> Self {
        let descriptors = getrlimit(Resource::Nofile).current;
        Self {
            watchdog: Watchdog::new(Meter::new(setup.cgroup.clone(), confinement.memory)),
            setup,
            confinement,
            lock,
            journal,
            scripts,
            changes_user: false,
            logins: Logins::default(),
            runners: HashMap::new(),
            most_runners: descriptors.map_or(usize::MAX, |limit| (limit - (limit / 2).min(OWN_DESCRIPTORS)) as usize),
            spawning: 0,
            warm_runners: 0,
            backlog: VecDeque::new(),
            early_commands: Vec::new(),
            last_number: 0,
            idle: Vec::new(),
            busy: HashMap::new(),
            owed: HashSet::new(),
            dead: Vec::new(),
            lease_end: Duration::ZERO,
        }
    }

    /// Has the Agent reap its children from now on, and starts the first runners.
    pub fn attend(agent: &AgentMailbox, cpus: u64) -> io::Result<()> {
        let mut signals = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::child())?;
        agent.send(ToAgentActor::Executor(RunnerEvent::ChildEnded));
        agent.send(ToAgentActor::Executor(RunnerEvent::Warm(cpus.min(WARM_RUNNERS))));
        let agent = agent.clone();
        actix_rt::spawn(async move {
            while signals.recv().await.is_some() {
                agent.send(ToAgentActor::Executor(RunnerEvent::ChildEnded));
            }
        });
        Ok(())
    }

    fn spawn_runner(&mut self, agent: &AgentMailbox) {
        self.spawning += 1;
        let starting = start_runner(&self.lock);
        agent.send_when(async { ToAgentActor::Executor(RunnerEvent::Spawned(starting.await)) });
    }

    /// A failure ends the task that has waited longest for a runner.
    fn on_spawned(&mut self, spawned: io::Result<(Pid, Connection)>, state: &mut AgentState, agent: &AgentMailbox) {
        self.spawning -= 1;
        match spawned {
            Ok((pid, connection)) => {
                self.add_runner(pid, connection, agent);
                let wanted = std::mem::take(&mut self.warm_runners);
                if self.runner_count() < wanted {
                    agent.send_after(WARM_INTERVAL, ToAgentActor::Executor(RunnerEvent::Warm(wanted as u64)));
                }
            }
            Err(error) => match self.backlog.pop_front() {
                Some(start) => {
                    self.fail_launch(start.key, format!("cannot start a runner on {}: {error}", self.setup.node), state)
                }
                None => tracing::warn!(%error, "cannot start a runner"),
            },
        }
    }

    fn add_runner(&mut self, pid: Pid, connection: Connection, agent: &AgentMailbox) {
        self.last_number += 1;
        let (number, agent) = (self.last_number, agent.clone());
        let socket = connection
            .into_duplex(move |message| agent.send(ToAgentActor::Executor(RunnerEvent::Message(number, message))));
        socket.send(ToRunner::Setup(self.setup.clone()));
        self.runners.insert(
            number,
            Runner { pid, socket, job: None, task: None, cpus: Vec::new(), stuck: None, credit_owed: 0 },
        );
        self.idle.push(number);
    }

    /// Hands a task to an idle runner, of which there must be one.
    fn assign(
        &mut self,
        Start { key, attempt, job, resources, gpus, row, follows, allocation }: Start,
        login: Option<Login>,
        script: Option<Rc<ScriptFile>>,
        lease_end: Duration,
    ) {
        let number = self.idle.pop().expect("a runner is idle");
        let runner = self.runners.get_mut(&number).expect("idle runners are in the pool");
        let (spec, hooks) = (&job.spec, &self.confinement.hooks);
        runner.cpus = self.confinement.cpus.take(resources.cpus as usize);
        let (index, cpus) = (spec.array.index_at(key.position), runner.cpus.clone());
        let mem = if spec.varies_in_memory() { resources.mem } else { spec.resources.mem };
        let task = TaskStart {
            key,
            index,
            attempt,
            cpu_count: resources.cpus,
            mem,
            is_unreserved: resources.mem == 0,
            follows,
            allocation,
            cpus,
            gpus: gpus.clone(),
            row,
        };
        let prolog_time = if hooks.prolog.is_some() { HOOK_TIME } else { Duration::ZERO };
        // The time limit does not cover staging in, so a start that stages files gets no deadline.
        let limit = spec.time_limit().filter(|_| spec.stage_in.is_empty() && !spec.transfers());
        let abort = limit.map(|limit| (since_boot() + prolog_time + limit, StopCause::TimeLimit));
        let memory = Watched {
            key,
            runner: runner.pid,
            uid: login.as_ref().map_or_else(unix::own_uid, |login| login.uid),
            began_at: Timestamp::now(),
            limit: mem,
            reserved: resources.mem,
            usage: TaskMemory::default(),
        };
        self.watchdog.note_start(&memory);
        let is_known =
            |known: &Assignment| Arc::ptr_eq(&known.job, &job) && known.login == login && known.hooks == *hooks;
        if !runner.job.as_ref().is_some_and(|(known, _)| is_known(known)) {
            let assignment = Assignment {
                job,
                script: script.as_ref().map(|script| script.path.clone()),
                login,
                hooks: hooks.clone(),
            };
            runner.socket.send(ToRunner::Job(Assignment { job: assignment.job.abridged(), ..assignment.clone() }));
            runner.job = Some((assignment, script));
        }
        runner.socket.send(ToRunner::Start { task, lease_end });
        runner.task = Some(Task { key, resources, memory, gpus, started: false, abort, abort_sent: Cell::new(false) });
        self.busy.insert(key, number);
        for (_, command) in self.early_commands.extract_if(.., |(own, _)| *own == key) {
            runner.socket.send(command);
        }
    }

    fn record(&mut self, key: AttemptKey, event: Event, state: &mut AgentState) {
        state.record(key.job, self.journal.append(event));
    }

    fn end(&mut self, key: AttemptKey, outcome: Outcome, summary: EndSummary, state: &mut AgentState) {
        self.journal.append(Event::Ended { key, step: StepId::MAIN, outcome: outcome.clone(), summary });
        self.early_commands.retain(|(own, _)| *own != key);
        state.ended(key, outcome, summary);
    }

    fn fail_launch(&mut self, key: AttemptKey, error: String, state: &mut AgentState) {
        self.end(key, Outcome::without_status(Reason::Launch, error, Timestamp::now()), EndSummary::default(), state);
    }

    /// Starts a task, or lets it wait for a runner, an account or its script. If its memory is taken, the task goes
    /// back to the server, after the report that shows this.
    fn start_if_it_fits(&mut self, start: Start, state: &mut AgentState, agent: &AgentMailbox) {
        if !self.has_memory_for(&start, state.memory()) {
            self.early_commands.retain(|(key, _)| *key != start.key);
            return state.decline(&start);
        }
        if self.idle.is_empty() {
            return self.backlog.push_back(start);
        }
        let is_agents_own = start.job.owner == ROOT && context::group(&start.job.environment).is_none();
        let (start, login) = if self.changes_user && !is_agents_own {
            let Some((start, found)) = self.logins.resolve(start, agent) else { return };
            let login =
                found.map(Some).map_err(|cause| format!("the user {} {cause} on {}", start.job.owner, self.setup.node));
            (start, login)
        } else {
            (start, Ok(None))
        };
        let login = match login {
            Ok(login) => login,
            Err(error) => return self.fail_launch(start.key, error, state),
        };
        let script = self.scripts.written(&start.job);
        if script.is_none() && matches!(start.job.spec.program, Program::Script { .. }) {
            return self.write_script(start, login, agent);
        }
        self.assign(start, login, script, state.lease_end());
    }

    fn write_script(&mut self, start: Start, login: Option<Login>, agent: &AgentMailbox) {
        let key = ScriptKey::of(&start.job);
        if let Some(write) = self.scripts.wait(start, login) {
            agent.send_when(async move {
                let written = tokio::task::spawn_blocking(write).await.unwrap_or_else(|panic| Err(panic.into()));
                ToAgentActor::Executor(RunnerEvent::ScriptWritten(key, written))
            });
        }
    }

    fn on_script_written(
        &mut self,
        key: ScriptKey,
        written: io::Result<ScriptFile>,
        state: &mut AgentState,
        agent: &AgentMailbox,
    ) {
        let file = written.map(|file| self.scripts.keep(key, file));
        for start in self.scripts.take_waiting(key) {
            match &file {
                Ok(_) => self.start_if_it_fits(start, state, agent),
                Err(error) => {
                    let (folder, node) = (self.scripts.folder().display(), &self.setup.node);
                    self.fail_launch(
                        start.key,
                        format!("cannot write the script to {folder} on {node}: {error}"),
                        state,
                    );
                }
            }
        }
    }

    fn stop_task(&mut self, key: AttemptKey, cause: StopCause, state: &mut AgentState) {
        let waiting = self.backlog.iter().position(|start| start.key == key);
        if waiting.and_then(|at| self.backlog.remove(at)).is_some()
            || self.logins.forget(key)
            || self.scripts.forget(key)
            || self.watchdog.waiting.extract_if(.., |start| start.key == key).count() > 0
        {
            return self.end(key, cause.before_start(), EndSummary::default(), state);
        }
        let Some(runner) = self.busy.get(&key).and_then(|number| self.runners.get_mut(number)) else { return };
        runner.socket.send(ToRunner::Stop(cause));
        let now = since_boot();
        runner
            .task
            .iter_mut()
            .for_each(|task| task.abort = task.abort.filter(|(at, _)| *at < now).or(Some((now, cause))));
    }

    fn on_message(&mut self, number: u64, message: FromRunner, state: &mut AgentState) {
        let Some(runner) = self.runners.get_mut(&number) else { return };
        let step = StepId::MAIN;
        match (message, &mut runner.task) {
            (FromRunner::Started(at), Some(Task { key, started, .. })) => {
                *started = true;
                let key = *key;
                self.record(key, Event::Started { key, step, at }, state);
            }
            (FromRunner::Output { stream, offset, data }, task) => {
                runner.credit_owed += output_charge(data.len());
                if runner.credit_owed >= OUTPUT_WINDOW / 2 {
                    self.owed.insert(number);
                }
                if let Some(key) = task.as_ref().map(|task| task.key) {
                    self.record(
                        key,
                        Event::Output(Output { key, step, stream, offset, content: Content::Bytes(data) }),
                        state,
                    );
                }
            }
            (FromRunner::Ended { outcome, summary, stuck }, Some(_)) => {
                self.on_end(number, outcome, summary, stuck, state)
            }
            // The Agent has ended this task itself, and its start has now come unstuck.
            (FromRunner::Ended { stuck: false, .. }, None) | (FromRunner::Freed, _) => {
                runner.stuck = None;
                self.rest(number);
                self.report_stuck(state);
            }
            (FromRunner::Unfit(cause), _) => {
                tracing::warn!(cause, "asking to be drained");
                state.declare_unfit(cause);
            }
            (_, None) => {}
        }
    }

    fn on_end(&mut self, number: u64, outcome: Outcome, summary: EndSummary, stuck: bool, state: &mut AgentState) {
        let Some(runner) = self.runners.get_mut(&number) else { return };
        let Some((Task { key, resources, gpus, memory, started, .. }, (Assignment { job, .. }, _))) =
            runner.task.take().zip(runner.job.as_ref())
        else {
            return;
        };
        self.busy.remove(&key);
        if stuck {
            let (pid, wchan) = tree::first_sleeper(runner.pid);
            tracing::warn!(job = %key.job, pid, wchan, "a task left a process that cannot be killed");
            let index = job.spec.array.index_at(key.position);
            runner.stuck = Some(StuckTask {
                job: key.job,
                index,
                resources,
                gpus,
                pid,
                wchan,
                since: Timestamp::now().minus(STUCK_AFTER),
            });
            self.report_stuck(state);
        } else {
            self.rest(number);
        }
        self.watchdog.note_end(started);
        if *state.memory() != MemoryUse::default() {
            self.report_memory(state);
        }
        self.end(key, self.settle_memory(&memory, outcome), summary, state);
    }

    fn rest(&mut self, number: u64) {
        if let Some(runner) = self.runners.get_mut(&number) {
            self.confinement.cpus.give_back(std::mem::take(&mut runner.cpus));
            self.idle.push(number);
        }
    }

    fn report_stuck(&self, state: &mut AgentState) {
        state.set_stuck(self.runners.values().filter_map(|runner| runner.stuck.clone()).collect());
    }

    fn tasks(&self) -> impl Iterator<Item = (u64, &Runner, &Task)> {
        self.busy.values().filter_map(|number| {
            self.runners.get(number).and_then(|runner| Some((*number, runner, runner.task.as_ref()?)))
        })
    }

    /// The runners that exist, and those that are being started.
    fn runner_count(&self) -> usize {
        self.runners.len() + self.spawning
    }
}

/// Busy runners see their sockets close, and end their tasks. Idle ones are collected here, so that none is left to init.
impl Drop for Runners {
    fn drop(&mut self) {
        let idle: Vec<Pid> = self.idle.iter().map(|number| self.runners[number].pid).collect();
        idle.iter().for_each(|pid| kill_process(*pid, Signal::KILL).unwrap_or_default());
        for pid in idle {
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
        self.setup.cgroup.iter().for_each(cgroup::remove);
        task_dir::remove_all(&self.setup.scratch);
        self.scripts.remove_all();
        if let Err(error) = self.journal.sync() {
            tracing::warn!(%error, "cannot sync the journal");
        }
    }
}

impl Executor for Runners {
    type Event = RunnerEvent;

    fn start(&mut self, start: Start, state: &mut AgentState, agent: &AgentMailbox) {
        if self.must_measure_for(&start) {
            self.watchdog.waiting.push(start);
        } else {
            self.start_if_it_fits(start, state, agent);
        }
    }

    fn stop(&mut self, key: AttemptKey, cause: StopCause, state: &mut AgentState, _: &AgentMailbox) {
        self.stop_task(key, cause, state);
    }

    fn handle(&mut self, event: RunnerEvent, state: &mut AgentState, agent: &AgentMailbox) {
        match event {
            RunnerEvent::Warm(count) => {
                let wanted = self.most_runners.min(count as usize);
                if self.runner_count() < wanted {
                    self.warm_runners = wanted;
                    self.spawn_runner(agent);
                }
            }
            RunnerEvent::Spawned(spawned) => self.on_spawned(spawned, state, agent),
            RunnerEvent::ScriptWritten(key, written) => self.on_script_written(key, written, state, agent),
            RunnerEvent::Message(number, Ok(message)) => self.on_message(number, message, state),
            RunnerEvent::Message(number, Err(_)) => self.on_runner_lost(number, state, agent),
            RunnerEvent::LookedUp(user, found) => {
                self.logins.note(user, found).into_iter().for_each(|start| self.start(start, state, agent))
            }
            RunnerEvent::SetHooks(hooks) => self.confinement.hooks = hooks,
            RunnerEvent::ChildEnded => orphans::reap_all(),
            RunnerEvent::WatchdogDue => self.on_watchdog_due(state, agent),
            RunnerEvent::Measured(meter, measurement) => self.on_measured(meter, measurement, state, agent),
            RunnerEvent::KillOrphans(until) => self.kill_orphans(until, state, agent),
        }
    }

    fn follow(&mut self, state: &mut AgentState, agent: &AgentMailbox) {
        while !self.idle.is_empty()
            && let Some(start) = self.backlog.pop_front()
        {
            self.start(start, state, agent);
        }
        while self.spawning < self.backlog.len().min(SPAWNS_AT_ONCE) && self.runner_count() < self.most_runners {
            self.spawn_runner(agent);
        }
        let outbox = state.outbox();
        self.journal.flush(outbox.is_empty(), outbox.next_number(), |numbers| outbox.has_any_of(numbers));
        if self.lease_end != state.lease_end() {
            self.lease_end = state.lease_end();
            self.tasks().for_each(|(_, runner, _)| runner.socket.send(ToRunner::Lease(self.lease_end)));
        }
        let (unsent, most) =
            (state.outbox().output_bytes(), if self.journal.is_failing() { MEMORY_BYTES } else { SPOOL_BYTES });
        let disk_keeps_up = self.journal.queued_bytes() < MEMORY_BYTES;
        // Output that waits for its owner to prune must leave room for other users'.
        let has_room_for_held = unsent.max(self.journal.size_on_disk()) < most / 2;
        self.owed.retain(|number| {
            let Some(runner) = self.runners.get_mut(number) else { return false };
            let is_held = runner.task.as_ref().is_some_and(|task| state.outbox().is_held(task.key));
            let gets_credit = disk_keeps_up && unsent < most && (!is_held || has_room_for_held);
            if gets_credit {
                runner.socket.send(ToRunner::Credit(std::mem::take(&mut runner.credit_owed)));
            }
            !gets_credit
        });
        self.plan_watchdog(state, agent);
    }

    fn command_runner(&mut self, key: AttemptKey, message: ToRunner) {
        match self.busy.get(&key).and_then(|number| self.runners.get(number)) {
            Some(runner) => runner.socket.send(message),
            None if self.scripts.is_waiting(key) || self.backlog.iter().any(|start| start.key == key) => {
                self.early_commands.push((key, message))
            }
            None => {}
        }
    }

    fn set_shared(&mut self, shared: bool) {
        self.changes_user = shared && unix::own_uid() == 0;
    }

    fn load(&mut self, report: Vec<Event>, connection: u64, agent: &AgentMailbox) {
        let agent = agent.clone();
        self.journal.load(report, move |loaded| agent.send(ToAgentActor::Loaded(connection, loaded)));
    }
}
