//! The runner: a small, reusable child of the Agent that runs one step at a time.
//!
//! Its stdin is its socket to the Agent, and its stdout is the node's lock, which so stays taken until the last runner
//! has gone. When the socket closes, it kills its tree and ends.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bytes::BytesMut;
use rustix::net::SendFlags;

use super::cgroup::TaskCgroup;
use super::hook::{Heard, Hook};
use super::launch::Launcher;
use super::process;
use super::step::Step;
use crate::messages::codec;
use crate::messages::runner::{FromRunner, OUTPUT_WINDOW, RunnerSetup, TaskStart, ToRunner};
use crate::model::limits::FRAME_BYTES;
use crate::model::outcome::{Outcome, Reason};
use crate::model::time::Timestamp;

/// The first argument of a runner process.
pub const ARGUMENT: &str = "__runner";
/// What `ps` shows.
pub const NAME: &std::ffi::CStr = c"dunlin-runner";

pub fn main() -> io::Result<()> {
    process::close_inherited_descriptors()?;
    let child_ended = process::take_over_signals()?;
    // A signal to the Agent's whole group must leave the runner alive to end its task.
    rustix::process::setsid()?;
    process::become_subreaper()?;
    rustix::thread::set_name(NAME)?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let mut agent = AgentSocket::new();
    let Some(ToRunner::Setup(setup)) = agent.wait_for_message() else { return Ok(()) };
    process::set_open_file_limit(setup.open_files)?;
    let (mut launcher, mut runner) = (None, Runner { setup, agent, cgroup: None, null, child_ended });
    let mut uid = None;
    while let Some(message) = runner.agent.wait_for_message() {
        match (message, &launcher) {
            (ToRunner::Job(assignment), _) => {
                if std::mem::replace(&mut uid, assignment.login.as_ref().map(|login| login.uid)) != uid {
                    process::leave_session_keyring();
                }
                launcher = Some(Launcher::new(assignment, &runner.setup));
            }
            (ToRunner::Start { task, lease_end }, Some(launcher)) => {
                let last_word = match runner.run(launcher, &task, lease_end)? {
                    Some(outcome) => FromRunner::Ended { outcome, stuck: false },
                    None => FromRunner::Freed,
                };
                runner.agent.queue(&last_word);
            }
            // Meant for a step that has ended meanwhile.
            _ => {}
        }
    }
    let Runner { setup, cgroup, .. } = runner;
    drop(cgroup);
    setup.cgroup.iter().for_each(super::cgroup::remove_if_empty);
    Ok(())
}

struct Runner {
    setup: RunnerSetup,
    agent: AgentSocket,
    cgroup: Option<TaskCgroup>,
    null: File,
    child_ended: OwnedFd,
}

impl Runner {
    /// One task, between its prolog and its epilog. None if its end has been reported already, because it was stuck.
    fn run(&mut self, launcher: &Launcher, task: &TaskStart, lease_end: Duration) -> io::Result<Option<Outcome>> {
        let mut heard = Heard { stop: None, lease_end };
        let outcome = match (self.hook(launcher, task, true, &mut heard)?, heard.stop) {
            (_, Some(cause)) => Some(cause.overrule(Outcome { finished_at: Timestamp::now(), ..Outcome::default() })),
            (Some(error), _) => {
                Some(Outcome { interrupted: true, ..Outcome::without_status(Reason::Launch, error, Timestamp::now()) })
            }
            (None, None) => self.run_step(launcher, task, heard.lease_end)?,
        };
        self.hook(launcher, task, false, &mut heard)?;
        Ok(outcome)
    }

    fn run_step(&mut self, launcher: &Launcher, task: &TaskStart, lease_end: Duration) -> io::Result<Option<Outcome>> {
        let Self { setup, agent, cgroup, null, child_ended } = self;
        let (spec, started_at) = (&launcher.job.spec, Timestamp::now());
        let foreign =
            (0..).zip(&setup.gpus.offered).filter(|(at, _)| !task.gpus.contains(at)).map(|(_, gpu)| gpu.minor);
        let denied: Vec<u32> = foreign.chain(setup.gpus.others.iter().copied()).collect();
        let prepared = setup
            .cgroup
            .iter()
            .try_for_each(|node| TaskCgroup::prepare(cgroup, node, spec.resources.mem, &task.cpus, &denied));
        let launched = match prepared {
            Ok(()) => {
                let cgroups = cgroup.as_ref().map(TaskCgroup::entrances).unwrap_or_default();
                launcher.launch(task, spec.rerun.then_some(lease_end), null.as_fd(), &cgroups)
            }
            Err(error) => Err((Reason::Launch, format!("cannot set up a cgroup on {}: {error}", setup.node))),
        };
        match launched {
            Ok(launched) => {
                let mut step = Step::new(launched, started_at, spec, setup.grace, lease_end, cgroup.as_mut());
                if launcher.hooks.epilog.is_some() {
                    // Or the Agent would take a long epilog for a start that hangs.
                    step.announce(agent);
                }
                step.supervise(agent, child_ended.as_fd())
            }
            Err((reason, error)) => Ok(Some(Outcome::without_status(reason, error, Timestamp::now()))),
        }
    }

    /// The prolog, or else the epilog. A failure makes the node unfit, and is returned.
    fn hook(
        &mut self,
        launcher: &Launcher,
        task: &TaskStart,
        is_prolog: bool,
        heard: &mut Heard,
    ) -> io::Result<Option<String>> {
        let (name, command) =
            if is_prolog { ("prolog", &launcher.hooks.prolog) } else { ("epilog", &launcher.hooks.epilog) };
        let Some(command) = command else { return Ok(None) };
        let variables = launcher.hook_variables(task);
        let (null, child_ended) = (self.null.as_fd(), self.child_ended.as_fd());
        let failure = Hook { command, variables: &variables, heeds_stop: is_prolog, null, child_ended }
            .run(&mut self.agent, heard)?;
        let failure =
            failure.map(|cause| format!("the {name} failed for task {}.{}: {cause}", launcher.job.id, task.index));
        failure.iter().for_each(|failure| self.agent.queue(&FromRunner::Unfit(failure.clone())));
        Ok(failure)
    }
}

/// Any failure on it means that the Agent is gone.
pub(super) struct AgentSocket {
    input: BytesMut,
    output: Vec<u8>,
    /// How much more output may be sent. The end of a step may overdraw it.
    pub credit: isize,
    pub closed: bool,
}

impl AsFd for AgentSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        rustix::stdio::stdin()
    }
}

impl AgentSocket {
    fn new() -> Self {
        Self { input: BytesMut::new(), output: Vec::new(), credit: OUTPUT_WINDOW as isize, closed: false }
    }

    pub fn queue(&mut self, message: &FromRunner) {
        self.closed |= codec::put_frame(&mut self.output, message).is_err();
    }

    pub fn flush(&mut self) {
        let mut rest = &self.output[..];
        while !rest.is_empty() && !self.closed {
            match rustix::io::retry_on_intr(|| rustix::net::send(rustix::stdio::stdin(), rest, SendFlags::NOSIGNAL)) {
                Ok(sent) => rest = &rest[sent..],
                Err(_) => self.closed = true,
            }
        }
        self.output.clear();
    }

    /// Blocks unless the socket is readable.
    pub fn read(&mut self) {
        let mut buffer = [std::mem::MaybeUninit::uninit(); 16 << 10];
        match rustix::io::read(&*self, &mut buffer) {
            Err(rustix::io::Errno::INTR) => {}
            Ok(([], _)) | Err(_) => self.closed = true,
            Ok((bytes, _)) => self.input.extend_from_slice(bytes),
        }
    }

    /// The next message that has been read already. Credit is taken here.
    pub fn take_message(&mut self) -> Option<ToRunner> {
        loop {
            let message = codec::take_frame(&mut self.input, FRAME_BYTES);
            self.closed |= message.is_err();
            match message.ok()?? {
                ToRunner::Credit(bytes) => self.credit += bytes as isize,
                other => return Some(other),
            }
        }
    }

    fn wait_for_message(&mut self) -> Option<ToRunner> {
        self.flush();
        while !self.closed {
            match self.take_message() {
                None => self.read(),
                message => return message,
            }
        }
        None
    }
}
