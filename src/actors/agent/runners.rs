//! The pool of runner processes that run a real node's tasks.
//!
//! The Agent is a subreaper too. If a runner dies, its task's processes come to the Agent, which kills them before it
//! reports the task.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Resource, Signal, WaitOptions, getpid, getrlimit, kill_process, waitpid};

use super::scripts::{ScriptFile, Scripts};
use super::{Agent, Executor, ToAgentActor};
use crate::actors::mailbox::Mailbox;
use crate::exec::process::{Reaped, own_binary, reap};
use crate::exec::{runner, tree};
use crate::messages::node::{Content, Event, Output};
use crate::messages::runner::{FromRunner, OUTPUT_WINDOW, RunnerSetup, StopCause, ToRunner, output_charge};
use crate::model::ids::{AttemptKey, StepId};
use crate::model::outcome::{Outcome, Reason};
use crate::model::resources::Resources;
use crate::model::spec::JobDefinition;
use crate::model::time::Timestamp;
use crate::net::connection::{Connection, Duplex, Stream};
use crate::net::folder::Folder;
use crate::net::lock::Lock;
use crate::sched::local::{Local, Start};

/// With this much output unsent, tasks' pipes block. It is small while the server listens, so that one chatty task does
/// not hold up the others' results, and large while it is away, so that tasks go on.
const UNSENT_WITH_SERVER: u64 = 8 << 20;
const UNSENT_WITHOUT_SERVER: u64 = 256 << 20;
/// Up to this many are started ahead of need, one for each CPU, so that a first burst of tasks does not wait for them.
const WARM_RUNNERS: u64 = 256;
/// They start one by one, so that the Agent goes on answering.
const WARM_INTERVAL: Duration = Duration::from_millis(1);
/// A start that has not finished this long after it was told to stop hangs on a file, and is killed from outside.
const HUNG_START_AFTER: Duration = Duration::from_secs(1);
/// Kept for the server and for tasks that call `dunlin`.
const OWN_DESCRIPTORS: u64 = 256;
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);
/// After this many sweeps, what is left has SIGKILL pending and can do nothing more.
const MOST_SWEEPS: u32 = 250;

pub enum RunnerEvent {
    Warm(u64),
    Message(u64, io::Result<FromRunner>),
    ChildEnded,
    CheckStart(AttemptKey),
    Sweep(u32),
}

pub struct Runners {
    setup: RunnerSetup,
    lock: Rc<Lock>,
    scripts: Scripts,
    runners: HashMap<u64, Runner>,
    /// Each takes a descriptor. Tasks beyond this many wait in the backlog.
    most_runners: usize,
    backlog: VecDeque<Start>,
    last_number: u64,
    /// The most recently used last: it is the likeliest to have the next task's job.
    idle: Vec<u64>,
    busy: HashMap<AttemptKey, u64>,
    /// Those that are owed credit.
    owed: HashSet<u64>,
    /// Tasks whose runner died.
    orphaned: Vec<AttemptKey>,
    lease_end: Duration,
}

struct Runner {
    pid: Pid,
    socket: Duplex<ToRunner>,
    job: Option<(Arc<JobDefinition>, Option<Rc<ScriptFile>>)>,
    task: Option<AttemptKey>,
    started: bool,
    /// What its last task's unkillable processes still hold.
    stuck: Option<Resources>,
    credit_owed: usize,
}

type AgentMailbox = Mailbox<Agent<Runners>>;

impl Runners {
    pub fn new(setup: RunnerSetup, folder: &Folder, lock: Rc<Lock>) -> io::Result<Self> {
        Ok(Self {
            setup,
            lock,
            scripts: Scripts::new(folder.0.join("scripts"))?,
            runners: HashMap::new(),
            most_runners: getrlimit(Resource::Nofile)
                .current
                .map_or(usize::MAX, |limit| (limit - (limit / 2).min(OWN_DESCRIPTORS)) as usize),
            backlog: VecDeque::new(),
            last_number: 0,
            idle: Vec::new(),
            busy: HashMap::new(),
            owed: HashSet::new(),
            orphaned: Vec::new(),
            lease_end: Duration::ZERO,
        })
    }

    /// Reaps the Agent's children from now on, and starts the first runners.
    pub fn attend(agent: &AgentMailbox, cpus: u64) -> io::Result<()> {
        let mut signals = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::child())?;
        agent.send(ToAgentActor::Executor(RunnerEvent::Warm(cpus.min(WARM_RUNNERS))));
        let agent = agent.clone();
        actix_rt::spawn(async move {
            while signals.recv().await.is_some() {
                agent.send(ToAgentActor::Executor(RunnerEvent::ChildEnded));
            }
        });
        Ok(())
    }

    fn add_runner(&mut self, agent: &AgentMailbox) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let stream = Stream::Unix(tokio::net::UnixStream::from_std(ours)?);
        let mut command = own_binary();
        command.arg(runner::ARGUMENT).env_clear().stdin(OwnedFd::from(theirs)).stdout(self.lock.share()?);
        let pid = Pid::from_child(&command.spawn()?);
        self.last_number += 1;
        let (number, agent) = (self.last_number, agent.clone());
        let socket = Connection::within_one_binary(stream)
            .into_duplex(move |message| agent.send(ToAgentActor::Executor(RunnerEvent::Message(number, message))));
        socket.send(ToRunner::Setup(self.setup.clone()));
        self.runners
            .insert(number, Runner { pid, socket, job: None, task: None, started: false, stuck: None, credit_owed: 0 });
        self.idle.push(number);
        Ok(())
    }

    fn hand_over(
        &mut self,
        Start { key, attempt, job }: Start,
        lease_end: Duration,
        agent: &AgentMailbox,
    ) -> Result<(), String> {
        let node = self.setup.node.clone();
        let script = self.scripts.file_for(&job);
        let script = script.map_err(|error| {
            format!("cannot write the script to {} on {node}: {error}", self.scripts.folder().display())
        })?;
        if self.idle.is_empty() {
            self.add_runner(agent).map_err(|error| format!("cannot start a runner on {node}: {error}"))?;
        }
        let number = self.idle.pop().expect("a runner was just added");
        let runner = self.runners.get_mut(&number).expect("idle runners are in the pool");
        let index = job.spec.array.index_at(key.position);
        if !runner.job.as_ref().is_some_and(|(known, _)| Arc::ptr_eq(known, &job)) {
            runner.socket.send(ToRunner::Job(job.clone(), script.as_ref().map(|script| script.path.clone())));
            runner.job = Some((job, script));
        }
        runner.socket.send(ToRunner::Start { index, attempt, lease_end });
        (runner.task, runner.started) = (Some(key), false);
        self.busy.insert(key, number);
        Ok(())
    }

    fn on_message(&mut self, number: u64, message: FromRunner, local: &mut Local) {
        let Some(runner) = self.runners.get_mut(&number) else { return };
        let step = StepId::MAIN;
        match (message, runner.task) {
            (FromRunner::Started(at), Some(key)) => {
                runner.started = true;
                local.record(key.job, Event::Started { key, step, at });
            }
            (FromRunner::Output { stream, offset, data }, Some(key)) => {
                runner.credit_owed += output_charge(data.len());
                if runner.credit_owed >= OUTPUT_WINDOW / 2 {
                    self.owed.insert(number);
                }
                local.record(
                    key.job,
                    Event::Output(Output { key, step, stream, offset, content: Content::Bytes(data) }),
                );
            }
            (FromRunner::Ended { outcome, stuck }, Some(key)) => {
                runner.task = None;
                self.busy.remove(&key);
                if stuck {
                    tracing::warn!(job = %key.job, runner = %runner.pid, "a task left a process that cannot be killed");
                    runner.stuck = runner.job.as_ref().map(|(job, _)| job.spec.resources);
                    self.report_stuck(local);
                } else {
                    self.idle.push(number);
                }
                local.ended(key, outcome);
            }
            (FromRunner::Freed, _) => {
                runner.stuck = None;
                self.idle.push(number);
                self.report_stuck(local);
            }
            (_, None) => {}
        }
    }

    fn report_stuck(&self, local: &mut Local) {
        local.set_stuck(self.runners.values().filter_map(|runner| runner.stuck).collect());
    }

    fn on_runner_lost(&mut self, number: u64, local: &mut Local, agent: &AgentMailbox) {
        let Some(runner) = self.runners.remove(&number) else { return };
        tracing::warn!(runner = %runner.pid, "a runner died");
        self.idle.retain(|idle| *idle != number);
        if runner.stuck.is_some() {
            self.report_stuck(local);
        }
        if let Some(key) = runner.task {
            self.busy.remove(&key);
            self.orphaned.push(key);
            self.sweep(0, local, agent);
        }
    }

    /// Kills every child that is not a runner. Once none is left, the orphaned tasks have really ended.
    fn sweep(&mut self, sweeps: u32, local: &mut Local, agent: &AgentMailbox) {
        reap_all();
        let runners: HashSet<Pid> = self.runners.values().map(|runner| runner.pid).collect();
        let strays = tree::children(getpid()).into_iter().filter(|child| !runners.contains(child)).collect();
        if !tree::signal(strays, Signal::KILL).is_empty() && sweeps < MOST_SWEEPS {
            return agent.send_after(SWEEP_INTERVAL, ToAgentActor::Executor(RunnerEvent::Sweep(sweeps + 1)));
        }
        for key in self.orphaned.drain(..) {
            local.ended(key, Outcome::without_status(Reason::NodeLost, "its runner died".into(), Timestamp::now()));
        }
    }

    fn has_room(&self) -> bool {
        !self.idle.is_empty() || self.runners.len() < self.most_runners
    }

    fn runner_of(&self, key: AttemptKey) -> Option<&Runner> {
        self.runners.get(self.busy.get(&key)?)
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
    }
}

fn reap_all() {
    while let Reaped::Child(..) = reap() {}
}

impl Executor for Runners {
    type Event = RunnerEvent;

    fn start(&mut self, start: Start, local: &mut Local, agent: &AgentMailbox) {
        if !self.has_room() {
            return self.backlog.push_back(start);
        }
        let key = start.key;
        if let Err(error) = self.hand_over(start, local.lease_end(), agent) {
            local.ended(key, Outcome::without_status(Reason::Launch, error, Timestamp::now()));
        }
    }

    fn stop(&mut self, key: AttemptKey, cause: StopCause, local: &mut Local, agent: &AgentMailbox) {
        if let Some(at) = self.backlog.iter().position(|start| start.key == key) {
            self.backlog.remove(at);
            return local.ended(key, cause.overrule(Outcome { finished_at: Timestamp::now(), ..Outcome::default() }));
        }
        let Some(runner) = self.runner_of(key) else { return };
        runner.socket.send(ToRunner::Stop(cause));
        if !runner.started {
            agent.send_after(HUNG_START_AFTER, ToAgentActor::Executor(RunnerEvent::CheckStart(key)));
        }
    }

    fn handle(&mut self, event: RunnerEvent, local: &mut Local, agent: &AgentMailbox) {
        match event {
            RunnerEvent::Warm(count) if self.runners.len() >= self.most_runners.min(count as usize) => {}
            RunnerEvent::Warm(count) => match self.add_runner(agent) {
                Ok(()) => agent.send_after(WARM_INTERVAL, ToAgentActor::Executor(RunnerEvent::Warm(count))),
                Err(error) => tracing::warn!(%error, "cannot start a runner"),
            },
            RunnerEvent::Message(number, Ok(message)) => self.on_message(number, message, local),
            RunnerEvent::Message(number, Err(_)) => self.on_runner_lost(number, local, agent),
            RunnerEvent::ChildEnded => reap_all(),
            RunnerEvent::CheckStart(key) => {
                if let Some(runner) = self.runner_of(key).filter(|runner| !runner.started) {
                    tree::signal_descendants(runner.pid, Signal::KILL);
                }
            }
            RunnerEvent::Sweep(sweeps) => self.sweep(sweeps, local, agent),
        }
    }

    fn follow(&mut self, local: &mut Local, agent: &AgentMailbox) {
        while self.has_room()
            && let Some(start) = self.backlog.pop_front()
        {
            self.start(start, local, agent);
        }
        if self.lease_end != local.lease_end() {
            self.lease_end = local.lease_end();
            self.busy.values().for_each(|number| self.runners[number].socket.send(ToRunner::Lease(self.lease_end)));
        }
        if local.unsent_output() < if local.is_connected() { UNSENT_WITH_SERVER } else { UNSENT_WITHOUT_SERVER } {
            for number in self.owed.drain() {
                if let Some(runner) = self.runners.get_mut(&number) {
                    runner.socket.send(ToRunner::Credit(std::mem::take(&mut runner.credit_owed)));
                }
            }
        }
    }
}
