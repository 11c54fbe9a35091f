//! Files in `/dev/shm`. They take memory for as long as they exist, and no kill frees it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::memory::sum_of;
use crate::model::time::Timestamp;

const FOLDER: &str = "/dev/shm";
/// Users choose how many files there are, so a listing stops at this many.
const MOST_ENTRIES: usize = 100_000;

/// A file or a folder directly in `/dev/shm`.
#[derive(Debug, Clone)]
pub struct SharedFile {
    pub path: PathBuf,
    pub uid: u32,
    /// The size with all that is beneath it. The next field covers all of that too.
    pub bytes: u64,
    pub changed_at: Timestamp,
}

/// The bytes that the files take in all. A listing is needed only when this has changed.
pub fn used_bytes() -> u64 {
    rustix::fs::statvfs(FOLDER).map_or(0, |system| system.f_blocks.saturating_sub(system.f_bfree) * system.f_frsize)
}

/// All of the host's shared memory, which includes every tmpfs.
pub fn of_host() -> u64 {
    sum_of(&std::fs::read_to_string("/proc/meminfo").unwrap_or_default(), &["Shmem:"])
}

/// Lists what lies directly in `/dev/shm`, the largest first.
pub fn list() -> Vec<SharedFile> {
    let (mut entries, mut seen) = (Vec::new(), 0);
    for top in std::fs::read_dir(FOLDER).into_iter().flatten().flatten().take(MOST_ENTRIES) {
        let Ok(uid) = top.metadata().map(|metadata| metadata.uid()) else { continue };
        let mut entry = SharedFile { path: top.path(), uid, bytes: 0, changed_at: Timestamp(0) };
        let mut pending = vec![top.path()];
        while let Some(path) = pending.pop() {
            let Ok(metadata) = path.symlink_metadata() else { continue };
            entry.bytes += metadata.blocks() * 512;
            entry.changed_at =
                entry.changed_at.max(Timestamp(metadata.ctime() * 1_000_000 + metadata.ctime_nsec() / 1000));
            if metadata.is_dir() {
                let (beneath, before) = (path.read_dir().into_iter().flatten().flatten(), pending.len());
                pending.extend(beneath.take(MOST_ENTRIES - seen).map(|entry| entry.path()));
                seen += pending.len() - before;
            }
        }
        entries.push(entry);
    }
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.bytes));
    entries
}
