//! Removes staged archives that no job needs any more.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, Notify};

use super::raft::files::StoreFiles;
use super::readers::Readers;
use super::retention::Retention;
use crate::store::Result;

/// While there are archives, they are looked at no more often than this. The pause is also `REST_FACTOR` times as long
/// as the last look took.
const INTERVAL: Duration = Duration::from_secs(2);
const REST_FACTOR: u32 = 100;

pub struct StagingGc {
    readers: Readers,
    files: StoreFiles,
    retention: Arc<Retention>,
    /// An entry lasts until the first look after its pins have gone, by when any job that has the archive is on disk.
    pinned: Mutex<HashMap<String, Weak<()>>>,
    arrivals: Notify,
}

/// Keeps an archive from being removed while no job has it yet.
pub struct Pin(#[expect(dead_code, reason = "held for its drop")] Arc<()>);

impl StagingGc {
    pub fn new(readers: Readers, files: StoreFiles, retention: Arc<Retention>) -> Self {
        Self { readers, files, retention, pinned: Mutex::default(), arrivals: Notify::new() }
    }

    /// Pins an archive. This must be called before the archive is stored under that name.
    pub async fn pin(&self, name: String) -> Pin {
        let mut pinned = self.pinned.lock().await;
        let pin = pinned.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        pinned.insert(name, Arc::downgrade(&pin));
        self.arrivals.notify_one();
        Pin(pin)
    }

    pub async fn tidy_for_ever(self: Arc<Self>) {
        loop {
            let began = std::time::Instant::now();
            let tidied = self.tidy().await.inspect_err(|error| tracing::warn!(%error, "cannot tidy staged files"));
            let rest = (REST_FACTOR * began.elapsed()).clamp(INTERVAL, 100 * INTERVAL);
            if tidied.is_ok_and(|left| left == 0) {
                self.arrivals.notified().await;
            }
            tokio::time::sleep(rest).await;
        }
    }

    /// Removes the archives that are neither needed nor pinned. Returns how many are left, or on their way.
    async fn tidy(self: &Arc<Self>) -> Result<usize> {
        let _not_in_a_backup = self.retention.purging.lock().await;
        self.pinned.lock().await.retain(|_, pin| pin.strong_count() > 0);
        let (own, staged) = (self.clone(), self.files.location.staged());
        let tidying = self.readers.read(move |store| {
            let (mut left, mut removed) = (own.pinned.blocking_lock().len(), Vec::new());
            for name in staged.inputs()? {
                let is_needed = store.needs_staged(&name)?;
                let pinned = own.pinned.blocking_lock();
                if is_needed || pinned.contains_key(&name) {
                    left += 1;
                } else {
                    // Freeing a large file takes long. Keeping it open puts that off until after the lock is released.
                    let _open = std::fs::File::open(staged.input(&name))?;
                    std::fs::remove_file(removed.push_mut(staged.input(&name)))?;
                    drop(pinned);
                }
            }
            Ok((left, removed))
        });
        self.files.remove_everywhere(tidying).await
    }
}
