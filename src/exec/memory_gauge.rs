//! The peak memory of the task in a cgroup, as `--mem` counts it: without the page cache, which the kernel can take back.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::cgroup::{self, GroupMemory, number};

pub struct MemoryGauge {
    group: PathBuf,
    v2: bool,
    /// The kernel's high-water mark, which includes the page cache. Cgroup v2 has it from Linux 5.19.
    mark: Option<File>,
    /// The mark as of the last sample. Cgroup v2 resets it only from Linux 6.12, so it counts only where it has risen.
    last_mark: u64,
    last: GroupMemory,
    peak: u64,
}

impl MemoryGauge {
    pub fn new(group: &Path, v2: bool) -> Self {
        let path = group.join(if v2 { "memory.peak" } else { "memory.max_usage_in_bytes" });
        let mark = File::options().read(true).write(true).open(&path).or_else(|_| File::open(&path)).ok();
        Self { group: group.into(), v2, mark, last_mark: 0, last: GroupMemory::default(), peak: 0 }
    }

    /// Before each task.
    pub fn reset(&mut self) {
        self.peak = 0;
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
            self.peak = self.peak.max(mark.saturating_sub(now.reclaimable.max(self.last.reclaimable)));
        }
        self.reset_mark();
        (self.peak, self.last) = (self.peak.max(now.held), now);
        now
    }

    /// As of the last sample.
    pub fn peak(&self) -> u64 {
        self.peak
    }
}
