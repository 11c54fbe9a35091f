//! Keeps this server's copy of the cluster within its disk: the log short, and pruned files deleted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use openraft::RaftMetrics;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::{KEPT, LEASE, Replica};
use crate::messages::wire::raft::Servers;
use crate::store::replica::Log;

/// A log that is larger than this is emptied once the cluster is quiet.
const LARGE_LOG_BYTES: u64 = 16 << 20;
/// The cluster is quiet after this many looks in a row, between which the log has grown by less than this many bytes.
const QUIET: (u32, u64) = (5, 256 << 10);

impl Replica {
    /// Shortens the log by its bytes. Raft itself goes only by the number of entries, and these can be large.
    pub(super) async fn keep_log_short(self: Arc<Self>, applied_bytes: Arc<AtomicU64>) {
        let (mut mark, mut bytes_since_mark, mut quiet_looks) = (None, 0, 0);
        loop {
            sleep(LEASE).await;
            let bytes = applied_bytes.swap(0, Ordering::Relaxed);
            bytes_since_mark += bytes;
            quiet_looks = if bytes < QUIET.1 { quiet_looks + 1 } else { 0 };
            if bytes_since_mark >= KEPT.1 {
                bytes_since_mark = 0;
                if let Some(earlier) = std::mem::replace(&mut mark, self.metrics().last_applied) {
                    self.drop_log_upto(earlier.index).await;
                }
            }
            if quiet_looks >= QUIET.0 || self.log.room.is_short() {
                quiet_looks = 0;
                self.shrink_log().await;
            }
        }
    }

    async fn shrink_log(&self) {
        let folder = self.location.folder().to_owned();
        if spawn_blocking(move || Log::bytes(&folder)).await.unwrap_or(0) < LARGE_LOG_BYTES {
            return;
        }
        // A leader keeps the entries that a follower still lacks.
        let metrics = self.metrics();
        let followers = metrics.replication.iter().flatten().map(|(_, reached)| *reached);
        if let Some(upto) = followers.chain([metrics.last_applied]).min().flatten() {
            // While an entry cannot be applied for lack of room, the store cannot be synced either.
            let _ = timeout(2 * LEASE, self.drop_log_upto(upto.index)).await;
            let _ = timeout(LEASE, self.until(|metrics| metrics.purged >= Some(upto))).await;
        }
        self.log.shrink();
    }

    pub(super) async fn drop_log_upto(&self, index: u64) {
        let is_synced = |metrics: &RaftMetrics<Servers>| metrics.snapshot.is_some_and(|id| id.index >= index);
        while !is_synced(&self.metrics()) && self.raft.trigger().snapshot().await.is_ok() {
            let _ = timeout(LEASE, self.until(is_synced)).await;
        }
        let _ = self.raft.trigger().purge_log(index).await;
    }

    /// While this follower lacks room, deletes the files that the leader has pruned.
    pub(super) async fn follow_prunes(self: Arc<Self>) {
        loop {
            sleep(LEASE).await;
            let metrics = self.metrics();
            self.log.room.leads.store(metrics.state.is_leader(), Ordering::Relaxed);
            if self.log.room.is_short()
                && let Some(leader) = metrics.current_leader.filter(|leader| *leader != self.identity.id)
                && let Some(mut leader) = self.peer(leader)
                && let Ok(inventory) = leader.inventory().await
            {
                let this = self.clone();
                let deleting = move || this.log.room.delete_pruned_files(inventory, &this.writer);
                if let Ok(Err(error)) = spawn_blocking(deleting).await {
                    tracing::warn!(%error, "cannot delete the files that the leader has pruned");
                }
            }
        }
    }
}
