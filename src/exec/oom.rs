//! Noticing the kernel's kills for memory in a task's cgroup, and whose limit caused them.
//!
//! A task must die whole: a script that outlives its killed child would go on with a cut-off result. On cgroup v2 the kernel
//! sees to that. On v1 it kills one process, but signals an eventfd just before, and the runner then kills the rest.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::event::{EventfdFlags, eventfd};

use super::cgroup::number;
use crate::messages::wire::runner::NodeCgroup;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortage {
    /// The task has reached its own limit.
    OfTask,
    /// The node has run out, and the kernel chose this task.
    OfNode,
}

pub struct OomWatch {
    /// `memory.events`, or on v1 `memory.oom_control`.
    events: File,
    kills_seen: u64,
    /// On v2: how often the task's own limit was reached.
    shortages_seen: u64,
    /// On v1: the eventfds of the task's group and of the node's. A shortage signals its own group's and all beneath it.
    alarms: Option<[OwnedFd; 2]>,
}

fn alarm(group: &Path) -> io::Result<OwnedFd> {
    let (alarm, control) =
        (eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?, File::open(group.join("memory.oom_control"))?);
    fs::write(group.join("cgroup.event_control"), format!("{} {}", alarm.as_raw_fd(), control.as_raw_fd()))?;
    Ok(alarm)
}

fn take_count(alarm: &OwnedFd) -> u64 {
    let mut count = [0; 8];
    rustix::io::read(alarm, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
}

impl OomWatch {
    pub fn new(node: &NodeCgroup, group: &Path) -> io::Result<Self> {
        let (events, alarms) = if node.v2 {
            fs::write(group.join("memory.oom.group"), "1")?;
            (File::open(group.join("memory.events"))?, None)
        } else {
            (File::open(group.join("memory.oom_control"))?, Some([alarm(group)?, alarm(&node.memory)?]))
        };
        let (kills_seen, shortages_seen) = (number(&events, "oom_kill ")?, number(&events, "oom ").unwrap_or(0));
        Ok(Self { events, kills_seen, shortages_seen, alarms })
    }

    /// Readable when the kernel is about to kill, in this task or elsewhere on the node.
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.alarms.as_ref().map(|[own, _]| own.as_fd())
    }

    /// Clears the alarm. Returns whether the task's own limit raised it.
    pub fn take_alarm(&self) -> bool {
        // The task's alarm is read first, since the kernel signals the node's group first.
        self.alarms.as_ref().is_some_and(|[own, node]| take_count(own) > take_count(node))
    }

    /// Whether the kernel has killed a process here since the last call, and why.
    pub fn take_kill(&mut self) -> Option<Shortage> {
        let kills = number(&self.events, "oom_kill ").ok()?;
        if std::mem::replace(&mut self.kills_seen, kills) == kills {
            return None;
        }
        let shortages = number(&self.events, "oom ").unwrap_or(0);
        let is_own = self.take_alarm() || std::mem::replace(&mut self.shortages_seen, shortages) != shortages;
        Some(if is_own { Shortage::OfTask } else { Shortage::OfNode })
    }
}
