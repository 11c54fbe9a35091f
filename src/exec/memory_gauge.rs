//! The peak memory of the task in a cgroup, as `--mem` counts it: without the page cache, which the kernel can take back.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::cgroup::{self, GroupMemory, number};
use super::process;

/// This is 4 MiB, in blocks of 512 bytes.
const FEW_BLOCKS: u64 = 8192;

pub struct MemoryGauge {
    group: PathBuf,
    v2: bool,
    /// The kernel's high-water mark, which includes the page cache. Cgroup v2 has it from Linux 5.19.
    mark: Option<File>,
    /// The mark as of the last sample. Cgroup v2 resets it only from Linux 6.12, so it counts only where it has risen.
    last_mark: u64,
    last: GroupMemory,
    /// The most memory that any sample has found held, and in the next field the most in mapped files.
    sampled: u64,
    mapped_files: u64,
    /// The highest mark so far: as it was read, and in the next field less the page cache of the samples around it.
    highest_mark: u64,
    spike: u64,
    /// What the runner's children had read from disks and written to them before this task, in blocks of 512 bytes.
    blocks_before: u64,
}

impl MemoryGauge {
    pub fn new(group: &Path, v2: bool) -> Self {
        let path = group.join(if v2 { "memory.peak" } else { "memory.max_usage_in_bytes" });
        let mark = File::options().read(true).write(true).open(&path).or_else(|_| File::open(&path)).ok();
        Self {
            group: group.into(),
            v2,
            mark,
            last_mark: 0,
            last: GroupMemory::default(),
            sampled: 0,
            mapped_files: 0,
            highest_mark: 0,
            spike: 0,
            blocks_before: 0,
        }
    }

    /// Starts the measurement afresh, before each task.
    pub fn reset(&mut self) {
        (self.sampled, self.mapped_files, self.highest_mark, self.spike) = (0, 0, 0, 0);
        self.blocks_before = process::blocks_of_children();
        self.reset_mark();
    }

    fn reset_mark(&mut self) {
        if self.mark.as_ref().is_some_and(|mark| mark.write_at(b"0", 0).is_ok()) {
            self.last_mark = 0;
        }
    }

    pub fn sample(&mut self) -> GroupMemory {
        let now = cgroup::memory_of(&self.group, self.v2).unwrap_or_default();
        let mark = self.mark.as_ref().and_then(|mark| number(mark, "").ok()).unwrap_or(0);
        // The mark catches a spike between two samples.
        if mark > std::mem::replace(&mut self.last_mark, mark) {
            self.highest_mark = self.highest_mark.max(mark);
            self.spike = self.spike.max(mark.saturating_sub(now.reclaimable.max(self.last.reclaimable)));
        }
        self.reset_mark();
        (self.sampled, self.mapped_files) = (self.sampled.max(now.held), self.mapped_files.max(now.mapped_files));
        self.last = now;
        now
    }

    /// The task's peak in bytes, as of the last sample. `largest` is the peak resident size of its largest process.
    pub fn peak(&self, largest: u64) -> u64 {
        // The cache of a file that came and went between two samples would pass for a spike.
        let has_used_files = process::blocks_of_children() - self.blocks_before > FEW_BLOCKS;
        let of_one_process = largest.saturating_sub(self.mapped_files).min(self.highest_mark);
        self.sampled.max(of_one_process).max(if has_used_files { 0 } else { self.spike })
    }
}
