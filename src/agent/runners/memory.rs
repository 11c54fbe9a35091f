//! The memory that a node's tasks really use.
//!
//! The server counts what tasks request. What tasks without `--mem` use, and what files in memory take, only the node can see, so it
//! measures that and reports it. Without cgroups the same measurement also enforces the limits.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Pid;

use crate::exec::process::since_boot;
use crate::exec::{cgroup, hardware, memory, shared_memory, tree, users};
use crate::messages::wire::runner::{NodeCgroup, StopCause};
use crate::model::ids::{AttemptKey, JobId};
use crate::model::memory::{MemoryFile, MemoryUse};
use crate::model::time::Timestamp;

/// Memory use is reported only when it, or its change, is at least the node's memory divided by this. Each report costs
/// a commit.
const REPORT_STEP: u64 = 64;
/// A node counts as out of memory when its free memory is below both its total divided by the first number, and the
/// second number of bytes.
const EXHAUSTED_BELOW: (u64, u64) = (10, 1 << 30);
const MOST_FILES_NAMED: usize = 3;
/// A file's time comes from a clock that lags by up to a tick.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(20);

/// A task on a runner. Sizes are bytes.
#[derive(Debug, Clone, Copy)]
pub struct Watched {
    pub key: AttemptKey,
    pub runner: Pid,
    pub uid: u32,
    pub began_at: Timestamp,
    /// The task's limit. Zero means that it has none.
    pub limit: u64,
    /// The memory that the server has set aside for the task. A task without a limit has some only if its job is
    /// exclusive or has been evicted.
    pub reserved: u64,
    pub usage: TaskMemory,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct TaskMemory {
    pub now: u64,
    /// This field and the next are measured only on a node without cgroups.
    pub peak: u64,
    pub mapped_files: u64,
}

/// Measures the node's memory. It is moved to a blocking thread for each measurement, and comes back with the result.
pub struct Meter {
    cgroup: Option<NodeCgroup>,
    /// The bytes that all tasks together may use.
    memory: u64,
    /// The entries of `/dev/shm`, and its size when they were listed.
    listing: (u64, Vec<shared_memory::SharedFile>),
    /// Without cgroups: those entries that were written while a task of their owner's was running.
    of_tasks: HashSet<PathBuf>,
}

pub struct Measurement {
    pub taken_at: Duration,
    pub tasks: Vec<Watched>,
    pub left_behind: u64,
    pub files: Vec<MemoryFile>,
}

impl Meter {
    pub fn new(cgroup: Option<NodeCgroup>, memory: u64) -> Self {
        Self { cgroup, memory, listing: (0, Vec::new()), of_tasks: HashSet::new() }
    }

    /// `active` has each user whose tasks have run since the last call, and when the first of those began.
    pub fn measure(&mut self, mut tasks: Vec<Watched>, active: &HashMap<u32, Timestamp>) -> Measurement {
        let taken_at = since_boot();
        let (shared_by_tasks, left_by_tasks) = match self.cgroup.clone() {
            Some(node) => {
                let of_node = cgroup::memory_of(&node.memory, node.v2).unwrap_or_default();
                let mut shared = 0;
                for task in &mut tasks {
                    let group = cgroup::memory_of_runner(&node, task.runner);
                    (task.usage.now, shared) = (group.held, shared + group.shared);
                }
                (shared, of_node.shared.saturating_sub(shared))
            }
            None => {
                let shared = measure_processes(&mut tasks, self.memory);
                (shared, self.left_in_shared_memory(&tasks, active))
            }
        };
        // Files from before this agent, or from outside the cluster, count once they outgrow what is kept for the system.
        let kept_for_system = hardware::installed_memory().saturating_sub(self.memory);
        let of_others = shared_memory::of_host().saturating_sub(shared_by_tasks + kept_for_system);
        let left_behind = left_by_tasks.max(of_others);
        let files = if left_behind >= self.memory / REPORT_STEP { self.largest_files() } else { Vec::new() };
        Measurement { taken_at, tasks, left_behind, files }
    }

    fn entries(&mut self) -> &[shared_memory::SharedFile] {
        let used = shared_memory::used_bytes();
        if self.listing.0 != used {
            self.listing = (used, shared_memory::list());
        }
        &self.listing.1
    }

    fn left_in_shared_memory(&mut self, tasks: &[Watched], active: &HashMap<u32, Timestamp>) -> u64 {
        let known = std::mem::take(&mut self.of_tasks);
        let is_since = |entry: &shared_memory::SharedFile, at: Timestamp| entry.changed_at >= at.minus(FILE_CLOCK_LAG);
        let (mut of_tasks, mut sum) = (HashSet::new(), 0);
        for entry in self.entries() {
            if known.contains(&entry.path) || active.get(&entry.uid).is_some_and(|since| is_since(entry, *since)) {
                of_tasks.insert(entry.path.clone());
                // The file may be covered by the memory that a running task has requested.
                let is_covered =
                    tasks.iter().any(|task| task.uid == entry.uid && task.limit > 0 && is_since(entry, task.began_at));
                sum += if is_covered { 0 } else { entry.bytes };
            }
        }
        self.of_tasks = of_tasks;
        sum
    }

    fn largest_files(&mut self) -> Vec<MemoryFile> {
        let describe = |entry: &shared_memory::SharedFile| MemoryFile {
            path: entry.path.to_string_lossy().replace(char::is_control, "?"),
            owner: users::name_of(entry.uid).unwrap_or_else(|_| entry.uid.to_string()),
            bytes: entry.bytes,
        };
        self.entries().iter().take(MOST_FILES_NAMED).filter(|entry| entry.bytes > 0).map(describe).collect()
    }
}

/// Measures the tasks' processes on a node without cgroups. Returns the bytes of shared memory that they have mapped.
fn measure_processes(tasks: &mut [Watched], memory: u64) -> u64 {
    let trees: Vec<HashSet<Pid>> = tasks.iter().map(|task| tree::descendants(task.runner)).collect();
    let resident: Vec<_> = trees.iter().map(memory::resident).collect();
    let is_tight = resident.iter().map(|tree| tree.held).sum::<u64>() > memory / 2;
    for ((task, processes), tree) in tasks.iter_mut().zip(&trees).zip(&resident) {
        // The exact figure is slow to get, and differs only where processes share pages.
        let matters = is_tight || task.limit == 0 || tree.held > task.usage.peak.min(task.limit);
        let now = if matters && processes.len() > 1 { memory::proportional(processes) } else { tree.held };
        task.usage = TaskMemory {
            now,
            peak: task.usage.peak.max(now),
            mapped_files: task.usage.mapped_files.max(tree.mapped_files),
        };
    }
    resident.iter().map(|tree| tree.shared).sum()
}

/// Chooses the tasks to kill on a node without cgroups: all that are over their limits, and one more if the others
/// together use more than the node has.
pub fn offenders(tasks: &[Watched], memory: u64) -> Vec<(AttemptKey, StopCause)> {
    let (limited, unlimited): (Vec<&Watched>, Vec<&Watched>) = tasks.iter().partition(|task| task.limit > 0);
    let over_limit = limited.iter().filter(|task| task.usage.now > task.limit);
    // Other tasks may borrow only half of the memory that a task has requested and not used, since that task can grow
    // fast between two measurements.
    let kept: u64 = limited.iter().map(|task| task.limit - task.limit.saturating_sub(task.usage.now) / 2).sum();
    let missing = unlimited.iter().map(|task| task.usage.now).sum::<u64>().saturating_sub(memory.saturating_sub(kept));
    // Of the tasks whose end frees enough memory, the youngest loses the least work.
    let excess = |task: &Watched| task.usage.now.saturating_sub(task.reserved);
    let youngest = unlimited.iter().filter(|task| excess(task) >= missing).max_by_key(|task| task.began_at);
    let victim =
        youngest.or_else(|| unlimited.iter().max_by_key(|task| (excess(task), task.usage.now))).filter(|_| missing > 0);
    over_limit
        .map(|task| (task.key, StopCause::OutOfMemory))
        .chain(victim.map(|task| (task.key, StopCause::Eviction)))
        .collect()
}

/// Gives the memory use to tell the server, or None if `reported`, which it was last told, is still close enough.
pub fn report(
    tasks: &[Watched],
    left_behind: u64,
    files: &[MemoryFile],
    memory: u64,
    reported: &MemoryUse,
) -> Option<MemoryUse> {
    let step = (memory / REPORT_STEP).max(1);
    let mut by_job: BTreeMap<JobId, u64> = BTreeMap::new();
    for task in tasks.iter().filter(|task| task.limit == 0 && task.usage.now > 0) {
        *by_job.entry(task.key.job).or_default() += task.usage.now;
    }
    if by_job.values().sum::<u64>() < step {
        by_job.clear();
    }
    let (left_behind, files) = if left_behind < step { (0, &[][..]) } else { (left_behind, files) };
    let free = memory.saturating_sub(left_behind + tasks.iter().map(|task| task.usage.now).sum::<u64>());
    let is_exhausted = free < (memory / EXHAUSTED_BELOW.0).min(EXHAUSTED_BELOW.1);
    let jobs: HashSet<&JobId> = by_job.keys().chain(reported.by_job.keys()).collect();
    let of = |used: &BTreeMap<JobId, u64>, job| used.get(job).copied().unwrap_or(0);
    let change: u64 = jobs.into_iter().map(|job| of(&by_job, job).abs_diff(of(&reported.by_job, job))).sum();
    let is_news = change >= step
        || left_behind.abs_diff(reported.left_behind) >= step
        || is_exhausted != reported.is_exhausted
        || (by_job.is_empty(), left_behind == 0) != (reported.by_job.is_empty(), reported.left_behind == 0);
    is_news.then(|| MemoryUse { by_job, left_behind, files: files.into(), is_exhausted })
}
