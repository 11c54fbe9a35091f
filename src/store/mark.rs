//! The number of the last commit, kept beside the store, so that a log which has lost its end cannot pass for a whole one.
//!
//! It is written after each commit and never synced. So it may lag after a power loss, but is never ahead.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{Location, Result, StoreError};

pub const FILE: &str = "store.db-mark";

pub struct Mark(File);

impl Mark {
    pub fn open(location: &Location) -> io::Result<Self> {
        File::options().write(true).create(true).truncate(false).open(location.folder().join(FILE)).map(Self)
    }

    /// A mark that cannot be written only lags.
    pub fn set(&self, sequence: u64) {
        let _ = self.0.write_all_at(format!("{sequence:020}\n").as_bytes(), 0);
    }

    /// `sequence` is the last commit that the store has.
    pub fn check(location: &Location, sequence: u64) -> Result<()> {
        let marked = std::fs::read_to_string(location.folder().join(FILE)).ok();
        match marked.and_then(|text| text.trim().parse::<u64>().ok()).unwrap_or(0).saturating_sub(sequence) {
            0 => {}
            // A disk that is switched off in the middle of a write can harm the block before it. The cluster goes on.
            1 => tracing::error!("the end of the store's log is damaged, and its last commit is lost"),
            lost => return Err(StoreError::DamagedLog(location.log(), format!("its last {lost} commits are missing"))),
        }
        Ok(())
    }
}
