//! The helpers that a runner starts beside a task's command, for clients that attach to the task.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, kill_process};

use super::launch::Prepared;
use crate::messages::wire::helper::Work;
use crate::messages::wire::runner::Attachment;
use crate::messages::wire::tunnel::{MAIN_ATTACH_ID, Purpose};

pub struct AttachedSteps<'a> {
    prepared: &'a Prepared<'a>,
    answered: HashSet<u64>,
    /// Kept open until the feeder has got to the end, so that input which is cut off never looks whole.
    input: Option<OwnedFd>,
    feeder: Option<Pid>,
    steps: HashSet<Pid>,
}

impl<'a> AttachedSteps<'a> {
    pub fn new(prepared: &'a Prepared<'a>, input: Option<OwnedFd>) -> Self {
        Self { prepared, answered: HashSet::new(), input, feeder: None, steps: HashSet::new() }
    }

    /// Starts the helper for an attach request. If that fails, the server sends the request again.
    pub fn answer(&mut self, Attachment { id: attach_id, purpose }: Attachment, cgroups: &[BorrowedFd]) {
        if attach_id == MAIN_ATTACH_ID || self.answered.contains(&attach_id) {
            return;
        }
        let started = match (purpose, &self.input) {
            (Purpose::Step, _) => {
                let (cpus, cpu_count) = (self.prepared.task.cpus.clone(), self.prepared.task.cpu_count);
                let work = Work::Step { attach_id, command: Vec::new(), cpus, cpu_count };
                self.prepared.send_helper(work, cgroups, None).ok().inspect(|helper| _ = self.steps.insert(*helper))
            }
            (Purpose::Input { .. }, Some(input)) if self.feeder.is_none() => {
                self.feeder = self.prepared.send_helper(Work::Feed { attach_id }, cgroups, Some(input.as_fd())).ok();
                self.feeder
            }
            (Purpose::Input { .. }, _) => None,
        };
        self.answered.extend(started.map(|_| attach_id));
    }

    /// Called for each process that ends. Returns whether the task's input has been cut off.
    pub fn note_end(&mut self, pid: Pid, status: ExitStatus) -> bool {
        self.steps.remove(&pid);
        let was_feeder = self.feeder.take_if(|feeder| *feeder == pid).is_some();
        self.input.take_if(|_| was_feeder && status.success());
        was_feeder && !status.success()
    }

    /// The processes that the steps' helpers have started. Each leads a process group.
    pub fn ranks(&self) -> impl Iterator<Item = Pid> {
        self.steps.iter().flat_map(|helper| super::tree::children(*helper))
    }

    /// Whether this child of the runner is one of the helpers, rather than a process of the command's.
    pub fn is_helper(&self, pid: Pid) -> bool {
        self.steps.contains(&pid) || self.feeder == Some(pid)
    }

    pub fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    /// Stops feeding the command's stdin, once the command has ended.
    pub fn stop_feeding(&mut self) {
        self.feeder.map(|feeder| kill_process(feeder, Signal::KILL));
    }
}
