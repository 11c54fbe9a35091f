//! Leftover processes: those that outlive the command that started them, such as the `gzip` behind `tee >(gzip > f)`.
//!
//! They get time to finish, since they may still be writing the task's results. A daemon never finishes, so the wait is bounded.

use std::time::Duration;

use rustix::process::Pid;

use super::tree;

/// Leftovers are killed once none of them has worked for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(5);
/// They are killed after this long in any case.
const TIME_LIMIT: Duration = Duration::from_secs(60);
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const MOST_NAMED: usize = 3;

/// Watches a command's leftover processes. All times in it are since boot.
#[derive(Debug, Clone, Copy)]
pub struct Leftovers {
    command_ended_at: Duration,
    /// When they were last seen to work.
    worked_at: Option<Duration>,
    /// `tree::work_done` at the last check.
    work_done: Option<u64>,
}

impl Leftovers {
    pub fn new(now: Duration) -> Self {
        Self { command_ended_at: now, worked_at: None, work_done: None }
    }

    /// Looks at the processes, and returns whether they have had their time.
    pub fn is_time_up(&mut self, processes: &[Pid], now: Duration) -> bool {
        let work_done = processes.iter().map(|pid| tree::work_done(*pid)).fold(0, u64::wrapping_add);
        let has_changed = self.work_done.replace(work_done).is_some_and(|before| before != work_done);
        if has_changed || processes.iter().any(|pid| tree::is_busy(*pid)) {
            self.worked_at = Some(now);
        }
        now >= self.worked_at.unwrap_or(self.command_ended_at) + IDLE_LIMIT || now >= self.command_ended_at + TIME_LIMIT
    }

    pub fn are_working(&self, now: Duration) -> bool {
        self.worked_at.is_some_and(|at| now < at + IDLE_LIMIT)
    }
}

/// Names the leftover processes for the task's record, just before they are killed. None means that all have ended.
pub fn describe(processes: &[Pid]) -> Option<String> {
    let mut named: Vec<(i32, String)> =
        processes.iter().filter_map(|pid| Some((pid.as_raw_pid(), tree::name(*pid)?))).collect();
    named.sort_unstable();
    let mut words: Vec<String> =
        named.iter().take(MOST_NAMED).map(|(pid, name)| format!("{name} (pid {pid})")).collect();
    if named.len() > MOST_NAMED {
        words.push(format!("{} more", named.len() - MOST_NAMED));
    }
    (!words.is_empty()).then(|| format!("killed what outlived its command: {}", words.join(", ")))
}
