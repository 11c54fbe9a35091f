//! Free space on the store's file system. As it runs out, output is refused first, then new work; the last of it is for
//! results, cancels and pruning.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::Location;
use crate::model::units::format_size;

/// New work needs this much to be free, and output twice as much; on a small file system, a sixteenth of it.
const FLOOR_BYTES: u64 = 64 << 20;

pub struct Space {
    location: Location,
    /// Output that has been let in and is still being written.
    promised: AtomicU64,
    /// A commit is being tried again and again. This also catches a quota, which free space does not show.
    pub stalled: AtomicBool,
}

/// Room for some output, until this is dropped.
pub struct Promise<'a>(&'a Space, u64);

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        self.0.promised.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Space {
    pub fn new(location: Location) -> Self {
        Self { location, promised: AtomicU64::new(0), stalled: AtomicBool::new(false) }
    }

    /// What is free, and the floor.
    fn measure(&self) -> io::Result<(u64, u64)> {
        let system = rustix::fs::fstatvfs(self.location.handle())?;
        Ok((
            system.f_bavail.saturating_mul(system.f_frsize),
            (system.f_blocks.saturating_mul(system.f_frsize) / 16).min(FLOOR_BYTES),
        ))
    }

    /// Why no new work can be taken, if that is so.
    pub fn shortage(&self) -> Option<String> {
        let folder = self.location.folder().display();
        match self.measure() {
            Ok((free, floor)) if free < floor => Some(format!(
                "the server's disk is full: {} is free in {folder}, and {} must be",
                format_size(free),
                format_size(floor)
            )),
            _ => self
                .stalled
                .load(Ordering::Relaxed)
                .then(|| format!("the server cannot write to {folder}: its disk is full or failing")),
        }
    }

    /// What is free, if that is within twice the bound at which output is refused.
    pub fn low_on_room(&self) -> Option<u64> {
        self.measure().ok().filter(|(free, floor)| *free < 4 * floor).map(|(free, _)| free)
    }

    /// What the lack of room is doing to the cluster.
    pub fn problem(&self) -> Option<String> {
        let no_output = || {
            (!self.has_room_for_output())
                .then(|| "the server's disk is nearly full, so output waits on the nodes".into())
        };
        self.shortage().map(|cause| format!("{cause}; no task starts until there is room")).or_else(no_output)
    }

    pub fn has_room_for_output(&self) -> bool {
        self.promise_output(0).is_some()
    }

    pub fn promise_output(&self, bytes: u64) -> Option<Promise<'_>> {
        let promised = self.promised.fetch_add(bytes, Ordering::Relaxed) + bytes;
        Some(Promise(self, bytes))
            .filter(|_| self.measure().is_ok_and(|(free, floor)| floor == 0 || free >= 2 * floor + promised))
    }
}
