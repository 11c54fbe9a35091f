//! Free space on the store's disk, for threads that must not wait for that disk.
//!
//! Measuring calls `statvfs`, which hangs while a network file system is away. So it runs on a thread of its own, one
//! call at a time, and a recent result is shared.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::watches::Watches;
use crate::actors::mailbox::Mailbox;
use crate::messages::queue::{QueueRequest, ToQueue};
use crate::model::locked;
use crate::store::Space;

/// A reading that shows ample room is used for this long.
const FRESH_FOR: Duration = Duration::from_millis(20);
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// A caller waits this long for a new reading, and then goes on with the last one.
const MEASURE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct DiskSpace {
    /// Measures the disk directly. Its methods block, so they are only for threads that may wait.
    pub blocking: Arc<Space>,
    last: Mutex<Reading>,
    measuring: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Default)]
pub struct Reading {
    taken_at: Option<Instant>,
    /// Why no new work can be taken, if that is so.
    pub shortage: Option<String>,
    /// What the lack of room is doing to the cluster, if anything.
    pub problem: Option<String>,
    /// The free bytes, if they are few.
    pub low_on_room: Option<u64>,
}

impl DiskSpace {
    pub fn new(blocking: Arc<Space>) -> Self {
        Self { blocking, last: Mutex::default(), measuring: Arc::default() }
    }

    pub fn last(&self) -> Reading {
        locked(&self.last).clone()
    }

    /// Whether the disk had ample room a moment ago.
    pub fn is_known_to_be_ample(&self) -> bool {
        let last = locked(&self.last);
        last.taken_at.is_some_and(|at| at.elapsed() < FRESH_FOR) && last.problem.is_none() && last.low_on_room.is_none()
    }

    /// Measures again, unless the disk had ample room a moment ago.
    pub async fn read(self: &Arc<Self>) -> Reading {
        let measuring = async {
            let (only_one, this) = (self.measuring.clone().lock_owned().await, self.clone());
            if !self.is_known_to_be_ample() {
                let _ = tokio::task::spawn_blocking(move || {
                    this.measure();
                    drop(only_one);
                })
                .await;
            }
        };
        if !self.is_known_to_be_ample() {
            let _ = tokio::time::timeout(MEASURE_TIMEOUT, measuring).await;
        }
        self.last()
    }

    fn measure(&self) {
        let space = &self.blocking;
        let (shortage, problem, low_on_room) = (space.shortage(), space.problem(), space.low_on_room());
        *locked(&self.last) = Reading { taken_at: Some(Instant::now()), shortage, problem, low_on_room };
    }
}

/// Pauses the Queue while the disk is full. Looks only while something is written, or while it is full.
pub async fn pause_while_full(space: Arc<DiskSpace>, watches: Arc<Watches>, queue: Mailbox<ToQueue>) {
    let mut was_short = false;
    loop {
        if !was_short {
            watches.commits.notified().await;
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
        let shortage = space.read().await.shortage;
        let is_short = shortage.is_some();
        match shortage {
            Some(cause) if !was_short => tracing::error!("{cause}; no more tasks start until there is room"),
            None if was_short => tracing::info!("there is room on the disk again"),
            _ => {}
        }
        if std::mem::replace(&mut was_short, is_short) || is_short {
            queue.request(|reply| QueueRequest::SetPaused { paused: is_short, reply }).await;
        }
    }
}
