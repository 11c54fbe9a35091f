//! The runner: a small, reusable child of the Agent that runs one step at a time.
//!
//! Its stdin is its socket to the Agent, and its stdout is the node's lock, which so stays taken until the last runner
//! has gone. When the socket closes, it kills its tree and ends.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use bytes::BytesMut;
use rustix::net::SendFlags;

use super::cgroup::TaskCgroup;
use super::launch::Launcher;
use super::process;
use super::step::Step;
use crate::messages::codec;
use crate::messages::runner::{FromRunner, OUTPUT_WINDOW, ToRunner};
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
    let (mut launcher, mut cgroup) = (None, None);
    while let Some(message) = agent.wait_for_message() {
        match (message, &launcher) {
            (ToRunner::Job(job, script), _) => launcher = Some(Launcher::new(job, script, &setup)),
            (ToRunner::Start { index, attempt, lease_end, cpus }, Some(launcher)) => {
                let spec = &launcher.job.spec;
                let started_at = Timestamp::now();
                let prepared = setup
                    .cgroup
                    .iter()
                    .try_for_each(|node| TaskCgroup::prepare(&mut cgroup, node, spec.resources.mem, &cpus));
                let launched = match prepared {
                    Ok(()) => {
                        let cgroups = cgroup.as_ref().map(TaskCgroup::entrances).unwrap_or_default();
                        launcher.launch(index, attempt, spec.rerun.then_some(lease_end), null.as_fd(), &cgroups)
                    }
                    Err(error) => Err((Reason::Launch, format!("cannot set up a cgroup on {}: {error}", setup.node))),
                };
                match launched {
                    Ok(launched) => Step::new(launched, started_at, spec, setup.grace, lease_end, cgroup.as_mut())
                        .supervise(&mut agent, child_ended.as_fd())?,
                    Err((reason, error)) => {
                        let outcome = Outcome::without_status(reason, error, Timestamp::now());
                        agent.queue(&FromRunner::Ended { outcome, stuck: false });
                    }
                }
            }
            // Meant for a step that has ended meanwhile.
            _ => {}
        }
    }
    drop(cgroup);
    setup.cgroup.iter().for_each(super::cgroup::remove_if_empty);
    Ok(())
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
