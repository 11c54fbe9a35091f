//! Memory limits without cgroups: the tasks' process trees are measured, and those over their limit are named.

use std::collections::HashSet;
use std::time::Duration;

use rustix::process::Pid;

use super::tree;

const SECOND_LOOK_AFTER: Duration = Duration::from_millis(100);

/// A running task: what names it, its runner, and the bytes reserved for it, which may be none.
pub type Watched<K> = (K, Pid, u64);

/// The tasks that are over their reservation; and of those with none, the largest, if together they use what is
/// reserved for others or lies beyond the node's `memory`.
pub fn offenders<K: Copy>(tasks: &[Watched<K>], memory: u64) -> Vec<K> {
    // Resident sizes are quick to read but count shared pages in every process, so they only raise the suspicion.
    let trees: Vec<HashSet<Pid>> = tasks.iter().map(|(_, runner, _)| tree::descendants(*runner)).collect();
    if judge(tasks, &trees, memory, resident).is_empty() {
        return Vec::new();
    }
    // A child that was just being started showed its parent's memory as its own. By now it has its own, or has ended.
    std::thread::sleep(SECOND_LOOK_AFTER);
    judge(tasks, &trees, memory, proportional)
}

fn judge<K: Copy>(
    tasks: &[Watched<K>],
    trees: &[HashSet<Pid>],
    memory: u64,
    measure: fn(Pid) -> Option<u64>,
) -> Vec<K> {
    let used = |tree: &HashSet<Pid>| tree.iter().copied().filter_map(measure).sum::<u64>();
    let (reserving, others): (Vec<_>, Vec<_>) = tasks
        .iter()
        .zip(trees)
        .map(|(&(key, _, reserved), tree)| (key, used(tree), reserved))
        .partition(|(.., reserved)| *reserved > 0);
    let unreserved = memory.saturating_sub(reserving.iter().map(|(.., reserved)| reserved).sum());
    // Reserved memory that lies unused may be borrowed, up to half of it: a task can grow fast between two looks.
    let lent: u64 = reserving.iter().map(|(_, used, reserved)| reserved.saturating_sub(*used) / 2).sum();
    let too_much = others.iter().map(|(_, used, _)| used).sum::<u64>() > unreserved + lent;
    let largest = others.iter().max_by_key(|(_, used, _)| *used).filter(|_| too_much);
    reserving.iter().filter(|(_, used, reserved)| used > reserved).chain(largest).map(|(key, ..)| *key).collect()
}

/// Without the pages of files, which the kernel can take back.
fn resident(pid: Pid) -> Option<u64> {
    sum_of(pid, "status", &["RssAnon:", "RssShmem:", "VmSwap:"])
}

fn proportional(pid: Pid) -> Option<u64> {
    sum_of(pid, "smaps_rollup", &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
        .filter(|bytes| *bytes > 0)
        .or_else(|| resident(pid))
}

fn sum_of(pid: Pid, file: &str, labels: &[&str]) -> Option<u64> {
    let text = std::fs::read(format!("/proc/{pid}/{file}")).ok()?;
    let kib = |line: &str| {
        labels.iter().find_map(|label| line.strip_prefix(label)?.trim_end_matches("kB").trim().parse::<u64>().ok())
    };
    Some(String::from_utf8_lossy(&text).lines().filter_map(kib).sum::<u64>() << 10)
}
