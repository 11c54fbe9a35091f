//! Measuring the memory of a task's processes through /proc, on a node without cgroups.

use std::collections::HashSet;

use rustix::process::Pid;

/// The memory of a tree of processes, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TreeMemory {
    /// The memory that only a kill frees. The pages of files are left out, since the kernel can take them back.
    pub held: u64,
    /// The part of `held` that is mapped from `/dev/shm` or other shared memory.
    pub shared: u64,
    /// The most pages of files that one process has mapped.
    pub mapped_files: u64,
}

/// Adds up the processes' resident memory. This is quick, but a page that several of them share counts in each.
pub fn resident(processes: &HashSet<Pid>) -> TreeMemory {
    let mut sum = TreeMemory::default();
    for status in processes.iter().filter_map(|pid| read(*pid, "status")) {
        sum.held += sum_of(&status, &["RssAnon:", "RssShmem:", "VmSwap:"]);
        sum.shared += sum_of(&status, &["RssShmem:"]);
        sum.mapped_files = sum.mapped_files.max(sum_of(&status, &["RssFile:"]));
    }
    sum
}

/// Counts each shared page once. The kernel walks the page tables for it, which takes about 10 ms for each GiB.
pub fn proportional(processes: &HashSet<Pid>) -> u64 {
    let of_process = |pid: &Pid| match read(*pid, "smaps_rollup") {
        Some(rollup) if rollup.contains("Pss_Anon:") => sum_of(&rollup, &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"]),
        // Linux before 5.3 lacks the summary, so this reads every mapping.
        _ => match read(*pid, "smaps") {
            Some(mappings) => held_in_mappings(&mappings),
            // A process that is not dumpable shows only its status.
            None => resident(&HashSet::from([*pid])).held,
        },
    };
    processes.iter().filter(|pid| !borrows_parents_memory(**pid)).map(of_process).sum()
}

/// Between `vfork` and `exec`, a child shows all of its parent's memory as its own.
fn borrows_parents_memory(pid: Pid) -> bool {
    let parent = read(pid, "status")
        .and_then(|status| status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok()));
    parent.and_then(Pid::from_raw).is_some_and(|parent| super::process::share_memory(pid, parent))
}

/// The bytes that a process holds, from the text of its `smaps`. That gives each mapping's proportional size, but not
/// how much of it is anonymous.
fn held_in_mappings(smaps: &str) -> u64 {
    let (mut sum, mut is_shared_memory, mut proportional) = (0, false, 0);
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Pss:", ..] => proportional = sum_of(line, &["Pss:"]),
            ["Anonymous:", ..] if is_shared_memory => sum += proportional,
            ["Anonymous:", ..] => sum += proportional.min(sum_of(line, &["Anonymous:"])),
            ["SwapPss:", ..] => sum += sum_of(line, &["SwapPss:"]),
            [range, _, _, _, _, ref path @ ..] if range.contains('-') => {
                let is_in_memory = |path: &&str| {
                    ["/dev/shm/", "/dev/zero", "/SYSV", "/memfd:"].iter().any(|start| path.starts_with(start))
                };
                is_shared_memory = path.first().is_some_and(is_in_memory);
            }
            _ => {}
        }
    }
    sum
}

fn read(pid: Pid, file: &str) -> Option<String> {
    std::fs::read(format!("/proc/{pid}/{file}")).ok().map(|text| String::from_utf8_lossy(&text).into())
}

/// Adds up the lines with these labels, which give KiB.
pub fn sum_of(text: &str, labels: &[&str]) -> u64 {
    let kib = |line: &str| {
        labels.iter().find_map(|label| line.strip_prefix(label)?.trim_end_matches("kB").trim().parse::<u64>().ok())
    };
    text.lines().filter_map(kib).sum::<u64>() << 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_pages_count_once_without_pss_anon() {
        let mapping = |path: &str, pss: u64, anonymous: u64| {
            format!(
                "7f00-7f10 rw-p 00000000 00:00 0 {path}\nRss: 400 kB\nPss: {pss} kB\nAnonymous: {anonymous} kB\nSwapPss: 0 kB\nVmFlags: rd wr mr mw me ac\n"
            )
        };
        // A heap that four forked workers share, a library with a little data of its own, and a segment that two map.
        let smaps =
            [mapping("[heap]", 100, 400), mapping("/usr/lib/libc.so.6", 300, 8), mapping("/dev/shm/pool", 200, 0)];
        assert_eq!(held_in_mappings(&smaps.concat()), (100 + 8 + 200) << 10);
    }
}
