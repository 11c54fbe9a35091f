//! What runs before or after a task's command, and to its own end: a prolog, an epilog, or the staging of files.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, getpid};

use super::process::{Reaped, reap, since_boot};
use super::runner::AgentSocket;
use super::spawn::{Outlet, Plan, SHELL, Spawner};
use super::tree;
use crate::messages::wire::runner::{STUCK_AFTER, StopCause, ToRunner};

const PATH: &std::ffi::CStr = c"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const KILL_INTERVAL: Duration = Duration::from_millis(20);
const REASON_BYTES: usize = 600;

pub struct Hook<'a> {
    /// How long the hook may go on once its task is stopped for a cause. None lets it run to its end.
    pub grace: fn(StopCause) -> Option<Duration>,
    pub time_limit: Option<Duration>,
    pub child_ended: BorrowedFd<'a>,
}

/// What the Agent has said to the runner while a hook ran.
pub struct Heard {
    pub stop: Option<StopCause>,
    pub lease_end: Duration,
}

/// Starts a prolog or an epilog as the Agent's user, with nothing of the task's environment.
pub fn start_shell(
    spawner: &Spawner,
    command: &str,
    variables: &[CString],
    null: BorrowedFd,
    output: BorrowedFd,
) -> io::Result<Pid> {
    let argv = [SHELL.into(), c"-c".into(), CString::new(command).unwrap_or_default()];
    let plan = Plan {
        stdin_file: None,
        programs: &argv[..1],
        argv: &argv,
        envp: variables.iter().map(CString::as_c_str).chain([PATH]).collect(),
        checked_variables: &[],
        cwd: c"/",
        umask: 0o022,
        limits: &[],
        lease_end: None,
        cgroups: &[],
        affinity: None,
        login: None,
        stdin: null,
        stdout: Outlet::Descriptor(output),
        stderr: Outlet::Descriptor(output),
    };
    spawner.spawn(&plan).map_err(|(_, error)| error)
}

impl Hook<'_> {
    /// Runs the hook that `start` starts, and kills whatever that leaves running. `start` is given the place for its
    /// output. Returns how the hook failed, if it did.
    pub fn run(
        &self,
        start: impl FnOnce(BorrowedFd) -> io::Result<Pid>,
        agent: &mut AgentSocket,
        heard: &mut Heard,
    ) -> io::Result<Option<String>> {
        let said = File::from(memfd_create(c"hook", MemfdFlags::CLOEXEC)?);
        let pid = match start(said.as_fd()) {
            Ok(pid) => pid,
            Err(error) => return Ok(Some(error.to_string())),
        };
        agent.flush();
        let time_limit = self.time_limit.map_or(Duration::MAX / 2, |limit| since_boot() + limit);
        let (mut deadline, mut status, mut stop) = (time_limit, None, None);
        loop {
            let mut causes = Vec::from_iter(agent.closed.then_some(StopCause::Disowned));
            while let Some(message) = agent.take_message() {
                match message {
                    ToRunner::Stop(cause) => causes.push(cause),
                    ToRunner::Lease(end) => heard.lease_end = end,
                    _ => {}
                }
            }
            for cause in causes {
                let Some(end) = (self.grace)(cause).map(|grace| since_boot() + grace) else { continue };
                if stop.is_none() || end < deadline {
                    (deadline, stop) = (end.min(deadline), Some(cause));
                }
            }
            if status.is_none() && since_boot() >= deadline {
                heard.stop = heard.stop.or(stop);
            }
            match reap() {
                Reaped::Child(child, ended, _) => {
                    status = status.or((child == pid).then_some(ended));
                    continue;
                }
                Reaped::NoChildren => break,
                Reaped::NoneEnded => {}
            }
            let now = since_boot();
            if status.is_some() {
                deadline = deadline.min(now);
            }
            if now >= deadline + STUCK_AFTER {
                return Ok(Some("it left a process that cannot be killed".into()));
            }
            if now >= deadline {
                tree::signal_descendants(getpid(), Signal::KILL);
            }
            self.wait(agent, deadline.saturating_sub(now).max(KILL_INTERVAL))?;
        }
        // The task itself must not start after a stop, even if the hook ran to its end.
        heard.stop = heard.stop.or(stop.filter(|cause| (self.grace)(*cause) == Some(Duration::ZERO)));
        let mut text = [0; REASON_BYTES];
        let length = said.read_at(&mut text, 0)?;
        let text = String::from_utf8_lossy(&text[..length]);
        Ok(match (status.and_then(|status| status.code()), text.lines().map(str::trim).find(|line| !line.is_empty())) {
            (Some(0), _) => None,
            (None, _) if stop.is_some() && heard.stop.is_some() => None,
            (None, _) if since_boot() < time_limit => Some("it was killed".into()),
            (None, _) => Some(format!("it took over {:?}", self.time_limit.unwrap_or_default())),
            (Some(_), Some(line)) => Some(line.into()),
            (Some(code), None) => Some(format!("exit code {code}")),
        })
    }

    fn wait(&self, agent: &mut AgentSocket, patience: Duration) -> io::Result<()> {
        let sources = [self.child_ended, rustix::stdio::stdin()];
        let mut polled = sources.each_ref().map(|source| PollFd::new(source, PollFlags::IN));
        let heeded = &mut polled[..if agent.closed { 1 } else { 2 }];
        rustix::io::retry_on_intr(|| rustix::event::poll(heeded, Timespec::try_from(patience).ok().as_ref()))?;
        let [child, socket] = polled.map(|polled| !polled.revents().is_empty());
        if child {
            rustix::io::read(self.child_ended, &mut [0; 128])?;
        }
        if socket {
            agent.read();
        }
        Ok(())
    }
}
