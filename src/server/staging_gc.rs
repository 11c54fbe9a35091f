//! Removes staged archives that no job needs any more.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::Notify;

use super::cluster::Cluster;
use crate::model::locked;
use crate::store::Result;

/// Only while there are archives; and never for more than a small part of the time.
const INTERVAL: Duration = Duration::from_secs(2);
const REST_FACTOR: u32 = 100;

#[derive(Default)]
pub struct StagingGc {
    /// An entry lasts until the first look after its pins have gone, by when any job that has the archive is on disk.
    pinned: Mutex<HashMap<String, Weak<()>>>,
    arrivals: Notify,
}

/// Keeps an archive that no job has yet.
pub struct Pin(#[expect(dead_code, reason = "held for its drop")] Arc<()>);

impl StagingGc {
    /// Comes before the archive gets its name.
    pub fn pin(&self, name: String) -> Pin {
        let mut pinned = locked(&self.pinned);
        let pin = pinned.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        pinned.insert(name, Arc::downgrade(&pin));
        self.arrivals.notify_one();
        Pin(pin)
    }
}

pub async fn tidy_for_ever(cluster: Arc<Cluster>) {
    loop {
        let began = std::time::Instant::now();
        let tidied = tidy(&cluster).await.inspect_err(|error| tracing::warn!(%error, "cannot tidy staged files"));
        let rest = (REST_FACTOR * began.elapsed()).clamp(INTERVAL, 100 * INTERVAL);
        if tidied.is_ok_and(|left| left == 0) {
            cluster.staging_gc.arrivals.notified().await;
        }
        tokio::time::sleep(rest).await;
    }
}

/// Returns how many are left, or on their way.
async fn tidy(cluster: &Arc<Cluster>) -> Result<usize> {
    let _not_in_a_backup = cluster.retention.purging.lock().await;
    locked(&cluster.staging_gc.pinned).retain(|_, pin| pin.strong_count() > 0);
    let (own, staged) = (cluster.clone(), cluster.settings.store.staged());
    let tidying = cluster.readers.read(move |store| {
        let (mut left, mut removed) = (locked(&own.staging_gc.pinned).len(), Vec::new());
        for name in staged.inputs()? {
            let is_needed = store.needs_staged(&name)?;
            let pinned = locked(&own.staging_gc.pinned);
            if is_needed || pinned.contains_key(&name) {
                left += 1;
            } else {
                // Freeing a large file takes long, and happens only once this is closed, outside the lock.
                let _open = std::fs::File::open(staged.input(&name))?;
                std::fs::remove_file(removed.push_mut(staged.input(&name)))?;
                drop(pinned);
            }
        }
        Ok((left, removed))
    });
    cluster.remove_everywhere(tidying).await
}
