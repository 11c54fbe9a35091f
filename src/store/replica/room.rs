//! A follower's lack of room on its disk.
//!
//! A prune frees room on a follower only when it gets to that entry of the log, which a full disk keeps it from. So it asks
//! the leader which files are left, deletes the others, and does not write them again.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::files;
use super::image::files_in;
use super::machine::read_applied;
use crate::messages::wire::raft::Inventory;
use crate::model::locked;
use crate::store::{Location, Result, Writer};

/// The folders in which a prune deletes files.
const PRUNED_FOLDERS: [&str; 3] = ["output", "staged/in", "staged/out"];
/// Longer than the pause between two tries at a write, or at a copy of the store.
const SHORT_FOR: Duration = Duration::from_secs(5);

/// A follower's log takes entries larger than the first of these only while the second stays free. Shrinking the log needs room too.
const RESERVE: (u64, u64) = (64 << 10, 4 << 20);

pub struct Room {
    location: Location,
    lacked_at: Mutex<Option<Instant>>,
    /// A follower waits for room. A leader that cannot write its log exits, so that another takes over.
    pub leads: AtomicBool,
    /// The leader's latest.
    inventory: Mutex<Option<Inventory>>,
}

pub fn list_files(root: &Path) -> io::Result<HashSet<PathBuf>> {
    let mut files = HashSet::new();
    PRUNED_FOLDERS.iter().try_for_each(|folder| files_in(root, folder.as_ref()).map(|found| files.extend(found)))?;
    Ok(files)
}

impl Room {
    pub(super) fn new(location: &Location) -> Self {
        let (lacked_at, leads, inventory) = Default::default();
        Self { location: location.clone(), lacked_at, leads, inventory }
    }

    pub(super) fn check_for_entries(&self, bytes: u64) -> io::Result<()> {
        if bytes > RESERVE.0 && self.may_wait() {
            let disk = rustix::fs::fstatvfs(self.location.handle())?;
            // They are written twice: to SQLite's own log, and then to the database. Some file systems have no size.
            if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < RESERVE.1 + 2 * bytes {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        Ok(())
    }

    pub fn note_lack(&self) {
        *locked(&self.lacked_at) = Some(Instant::now());
    }

    pub fn is_short(&self) -> bool {
        locked(&self.lacked_at).is_some_and(|at| at.elapsed() < SHORT_FOR)
    }

    pub(super) fn may_wait(&self) -> bool {
        !self.leads.load(Ordering::Relaxed)
    }

    /// Whether a later entry than this one deletes the file, which is within the cluster's folder.
    pub(super) fn is_deleted_later(&self, entry: u64, file: &Path) -> bool {
        locked(&self.inventory).as_ref().is_some_and(|leader| entry <= leader.applied && !leader.files.contains(file))
    }

    /// Takes the store's lock, so that no entry is applied meanwhile.
    pub fn delete_pruned_files(&self, leader: Inventory, writer: &Mutex<Writer>) -> Result<()> {
        let (writer, location) = (locked(writer), &self.location);
        // Otherwise this server may have files that the leader has yet to write.
        if read_applied(&writer.connection)?.0.is_some_and(|own| own.index > leader.applied) {
            return Ok(());
        }
        for file in list_files(location.folder())?.difference(&leader.files) {
            files::remove(&location.folder().join(file))?;
        }
        *locked(&self.inventory) = Some(leader);
        Ok(())
    }
}
