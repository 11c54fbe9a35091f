//! The runner: a small, reusable child of the Agent that runs one attempt at a time.
//!
//! Its stdin is its socket to the Agent, and its stdout is the node's lock, which so stays taken until the last runner
//! has gone. When the socket closes, it kills its tree and ends.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bytes::BytesMut;
use rustix::net::SendFlags;

use super::cgroup::TaskCgroup;
use super::hook::{Heard, Hook, start_shell};
use super::launch::{Launcher, Prepared};
use super::spawn::Spawner;
use super::step::Step;
use super::{process, task_dir};
use crate::messages::wire::codec;
use crate::messages::wire::helper::Work;
use crate::messages::wire::node::EndSummary;
use crate::messages::wire::runner::{
    Attachment, FromRunner, HOOK_TIME, OUTPUT_WINDOW, RunnerSetup, StopCause, TaskStart, ToRunner,
};
use crate::model::limits::FRAME_BYTES;
use crate::model::outcome::{Outcome, Reason};
use crate::model::staging::Ending;
use crate::model::time::Timestamp;

/// The first argument of a runner process.
pub const ARGUMENT: &str = "__runner";
/// A node that shuts down waits this long for results to reach the server, which may be down too.
const STAGE_OUT_AT_SHUTDOWN: Duration = Duration::from_secs(45);
/// What `ps` shows.
pub const NAME: &std::ffi::CStr = c"dunlin-runner";

pub fn main() -> io::Result<()> {
    process::close_inherited_descriptors()?;
    let spawner = Spawner::new()?;
    // A signal to the Agent's whole group must leave the runner alive to end its task.
    rustix::process::setsid()?;
    process::become_subreaper()?;
    rustix::thread::set_name(NAME)?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let mut agent = AgentSocket::new();
    let Some(ToRunner::Setup(setup)) = agent.wait_for_message() else { return Ok(()) };
    process::set_open_file_limit(setup.open_files)?;
    let (mut launcher, mut runner) = (
        None,
        Runner {
            setup,
            agent,
            cgroup: None,
            summary: EndSummary::default(),
            was_warned: false,
            null: null.as_fd(),
            spawner: &spawner,
        },
    );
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
                runner.agent.attachments.clear();
                runner.summary = EndSummary::default();
                let last_word = match runner.run(launcher, &task, lease_end)? {
                    Some(outcome) => FromRunner::Ended { outcome, summary: runner.summary, stuck: false },
                    None => FromRunner::Freed,
                };
                runner.agent.queue(&last_word);
            }
            // The message was meant for a step that has ended meanwhile.
            _ => {}
        }
    }
    let Runner { setup, cgroup, .. } = runner;
    drop(cgroup);
    setup.cgroup.iter().for_each(super::cgroup::remove_if_empty);
    Ok(())
}

struct Runner<'a> {
    setup: RunnerSetup,
    agent: AgentSocket,
    cgroup: Option<TaskCgroup>,
    /// The summary of the task that the runner is running.
    summary: EndSummary,
    was_warned: bool,
    null: BorrowedFd<'a>,
    spawner: &'a Spawner,
}

impl Runner<'_> {
    /// Runs one task, between its prolog and its epilog. Gives None if the task was stuck, since its end has then been
    /// reported already.
    fn run(&mut self, launcher: &Launcher, task: &TaskStart, lease_end: Duration) -> io::Result<Option<Outcome>> {
        let mut heard = Heard { stop: None, lease_end };
        let outcome = match (self.hook(launcher, task, true, &mut heard)?, heard.stop) {
            (_, Some(cause)) => Some(cause.before_start()),
            (Some(error), _) => Some(Outcome { interrupted: true, ..unstarted(Reason::Launch, error) }),
            (None, None) => match launcher.prepare(task, self.null, self.spawner) {
                Ok(prepared) => self.run_with_files(&prepared, &mut heard)?,
                Err(error) => Some(unstarted(Reason::Launch, error)),
            },
        };
        self.hook(launcher, task, false, &mut heard)?;
        Ok(outcome)
    }

    fn run_with_files(&mut self, prepared: &Prepared, heard: &mut Heard) -> io::Result<Option<Outcome>> {
        let (job, task) = (&prepared.launcher.job, prepared.task);
        let results = match job.spec.results(job.id, task.index, task.attempt, task.row.as_ref()) {
            Ok(results) => results,
            Err(invalid) => return Ok(Some(unstarted(Reason::Staging, invalid.0))),
        };
        let manifest = || prepared.task_dir.as_ref()?.manifest.clone();
        let bringing = prepared.task_dir.as_ref().and_then(|task_dir| match &prepared.task_override {
            Some(task_override) => {
                let names = task_override.inputs.iter().map(|(_, name)| name.into()).collect();
                let program = Some(task_override.local(&task_override.program))
                    .filter(|name| *name != task_override.program)
                    .map(Into::into);
                Some(Work::Transfer { manifest: manifest()?, names, program })
            }
            None if job.spec.stage_in.is_empty() => None,
            None => Some(Work::StageIn {
                cache: task_dir.cache.clone(),
                manifest: manifest(),
                items: job.spec.stage_in.clone(),
            }),
        });
        let has_checkpoints = !results.is_empty() && !task.follows && prepared.task_override.is_none();
        let restoring = (has_checkpoints && task.attempt > 1).then(|| Work::Restore { items: results.clone() });
        if prepared.task_dir.is_some() {
            task_dir::trim_caches_if_tight(&self.setup.scratch);
        }
        for work in bringing.into_iter().chain(restoring) {
            match (self.stage(prepared, work, no_grace, None, heard)?, heard.stop) {
                (_, Some(cause)) => return Ok(Some(cause.before_start())),
                (Some(error), _) => return Ok(Some(unstarted(Reason::Staging, format!("cannot stage in: {error}")))),
                (None, None) => {}
            }
        }
        let Some(mut outcome) = self.run_step(prepared, heard.lease_end)? else { return Ok(None) };
        if let Some(write) = prepared.termination_message(&outcome) {
            let hook = Hook { grace: no_grace, time_limit: None, child_ended: self.spawner.child_ended.as_fd() };
            hook.run(|_| write(), &mut self.agent, heard)?;
        }
        let runs_again = outcome.interrupted || matches!(outcome.reason, Some(Reason::Preempted | Reason::Evicted));
        let is_wanted = match outcome.reason {
            _ if runs_again => has_checkpoints,
            // A node that has lost the task must not overwrite what another attempt hands in.
            Some(Reason::Cancelled | Reason::NodeLost) => false,
            _ => !results.is_empty() && !task.follows,
        };
        if !is_wanted || outcome.started_at.is_none() {
            return Ok(Some(outcome));
        }
        let ending = match outcome.reason {
            None => Ending::Success,
            Some(_) if runs_again => Ending::Interruption,
            Some(reason) if has_checkpoints && (reason == Reason::TimeLimit || self.was_warned) => Ending::Interruption,
            Some(_) => Ending::Failure,
        };
        let work = Work::StageOut { items: results, manifest: manifest(), ending };
        let time_limit = outcome.interrupted.then_some(STAGE_OUT_AT_SHUTDOWN);
        match (self.stage(prepared, work, stage_out_grace, time_limit, heard)?, heard.stop) {
            (_, Some(cause)) => outcome = cause.overrule(outcome),
            (Some(error), _) => {
                outcome.reason.get_or_insert(Reason::Staging);
                outcome.add_error(format!("cannot stage out: {error}"));
            }
            (None, None) => {}
        }
        Ok(Some(outcome))
    }

    /// Runs a helper that stages files. It runs outside the task's cgroup, whose memory limit is not meant for those
    /// files.
    fn stage(
        &mut self,
        prepared: &Prepared,
        work: Work,
        grace: fn(StopCause) -> Option<Duration>,
        time_limit: Option<Duration>,
        heard: &mut Heard,
    ) -> io::Result<Option<String>> {
        let hook = Hook { grace, time_limit, child_ended: self.spawner.child_ended.as_fd() };
        hook.run(|output| prepared.send_helper(work, &[], Some(output)), &mut self.agent, heard)
    }

    fn run_step(&mut self, prepared: &Prepared, lease_end: Duration) -> io::Result<Option<Outcome>> {
        let Self { setup, agent, cgroup, summary, was_warned, spawner, .. } = self;
        let (launcher, task, started_at) = (prepared.launcher, prepared.task, Timestamp::now());
        let spec = &launcher.job.spec;
        let foreign =
            (0..).zip(&setup.gpus.offered).filter(|(at, _)| !task.gpus.contains(at)).filter_map(|(_, gpu)| gpu.minor);
        let denied: Vec<u32> = foreign.chain(setup.gpus.others.iter().copied()).collect();
        let confined = setup.cgroup.iter().try_for_each(|node| TaskCgroup::prepare(cgroup, node, task, &denied));
        let launched = match confined {
            Ok(()) => prepared.launch(
                spec.rerun.then_some(lease_end),
                &cgroup.as_ref().map(TaskCgroup::entrances).unwrap_or_default(),
            ),
            Err(error) => Err((Reason::Launch, format!("cannot set up a cgroup on {}: {error}", setup.node))),
        };
        match launched {
            Ok(launched) => {
                let mut step = Step::new(launched, started_at, prepared, setup.grace, lease_end, cgroup.as_mut());
                if launcher.hooks.epilog.is_some() || prepared.task_dir.is_some() {
                    // The start is announced now, or the Agent would take whatever follows the command for a start that
                    // hangs.
                    step.announce(agent);
                }
                let end = step.supervise(agent, spawner.child_ended.as_fd())?;
                (*summary, *was_warned) = (end.summary, end.was_warned);
                if end.left_shared_memory {
                    // What is left stays charged to the group and would count as the next task's, so the group is not
                    // used again.
                    *cgroup = None;
                }
                Ok(end.outcome)
            }
            Err((reason, error)) => Ok(Some(unstarted(reason, error))),
        }
    }

    /// Runs the prolog or the epilog. A failure makes the node unfit, and is returned.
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
        let grace = if is_prolog { no_grace } else { |_| None };
        let hook = Hook { grace, time_limit: Some(HOOK_TIME), child_ended: self.spawner.child_ended.as_fd() };
        let failure = hook.run(
            |output| start_shell(self.spawner, command, &variables, self.null, output),
            &mut self.agent,
            heard,
        )?;
        let failure =
            failure.map(|cause| format!("the {name} failed for task {}.{}: {cause}", launcher.job.id, task.index));
        failure.iter().for_each(|failure| self.agent.queue(&FromRunner::Unfit(failure.clone())));
        Ok(failure)
    }
}

fn no_grace(_: StopCause) -> Option<Duration> {
    Some(Duration::ZERO)
}

/// How long staging out may go on after a stop. The results of a command that has ended are worth waiting for, unless
/// nobody wants them.
fn stage_out_grace(cause: StopCause) -> Option<Duration> {
    match cause {
        StopCause::Cancel | StopCause::Disowned => Some(Duration::ZERO),
        StopCause::Shutdown => Some(STAGE_OUT_AT_SHUTDOWN),
        _ => None,
    }
}

fn unstarted(reason: Reason, error: String) -> Outcome {
    Outcome::without_status(reason, error, Timestamp::now())
}

/// The runner's connection to its Agent. Any failure on it means that the Agent is gone.
pub(super) struct AgentSocket {
    input: BytesMut,
    output: Vec<u8>,
    /// How many more bytes of output may be sent. The end of a step may overdraw this.
    pub credit: isize,
    /// Attach requests wait here while the task has yet to start.
    pub attachments: Vec<Attachment>,
    pub closed: bool,
}

impl AsFd for AgentSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        rustix::stdio::stdin()
    }
}

impl AgentSocket {
    fn new() -> Self {
        Self {
            input: BytesMut::new(),
            output: Vec::new(),
            credit: OUTPUT_WINDOW as isize,
            attachments: Vec::new(),
            closed: false,
        }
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

    /// Reads from the socket. This blocks unless the socket is readable.
    pub fn read(&mut self) {
        let mut buffer = [std::mem::MaybeUninit::uninit(); 16 << 10];
        match rustix::io::read(&*self, &mut buffer) {
            Err(rustix::io::Errno::INTR) => {}
            Ok(([], _)) | Err(_) => self.closed = true,
            Ok((bytes, _)) => self.input.extend_from_slice(bytes),
        }
    }

    /// Gives the next message that has been read already. Credit and attach requests are dealt with here, and not
    /// given.
    pub fn take_message(&mut self) -> Option<ToRunner> {
        loop {
            let message = codec::take_frame(&mut self.input, FRAME_BYTES);
            self.closed |= message.is_err();
            match message.ok()?? {
                ToRunner::Credit(bytes) => self.credit += bytes as isize,
                ToRunner::Attach(attach_id) if self.attachments.contains(&attach_id) => {}
                ToRunner::Attach(attach_id) => self.attachments.push(attach_id),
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
