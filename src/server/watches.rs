//! Wakes the sessions that wait for something, once the commit that they wait for is on disk.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::messages::batch::{Batch, Change};
use crate::model::ids::JobId;
use crate::model::locked;

#[derive(Default)]
pub struct Watches {
    by_job: Mutex<HashMap<JobId, Vec<Arc<Watcher>>>>,
    pub nodes: Notify,
    pub events: Notify,
    /// Notified after each commit, for the one task that watches free space.
    pub commits: Notify,
    /// Notified when an `--on-end` command may be due, for the one task that runs those.
    pub notices: Notify,
    /// The jobs whose output waits on their nodes for a limit.
    pub held_output: tokio::sync::watch::Sender<BTreeSet<JobId>>,
}

/// What wakes a watcher, besides the end of one of its jobs.
#[derive(Debug, Clone, Copy)]
pub struct Interest {
    pub progress: bool,
    pub output: bool,
}

/// A watcher that falls behind costs one entry for each of its jobs, however much happens.
struct Watcher {
    interest: Interest,
    changed: Mutex<BTreeSet<JobId>>,
    wake: Notify,
}

pub struct Subscription {
    watches: Arc<Watches>,
    watcher: Arc<Watcher>,
    jobs: Vec<JobId>,
}

impl Watches {
    /// Subscribes to changes of these jobs. Every job starts out as changed.
    pub fn subscribe(self: &Arc<Self>, jobs: Vec<JobId>, interest: Interest) -> Subscription {
        let watcher =
            Arc::new(Watcher { interest, changed: Mutex::new(jobs.iter().copied().collect()), wake: Notify::new() });
        jobs.iter().for_each(|job| locked(&self.by_job).entry(*job).or_default().push(watcher.clone()));
        Subscription { watches: self.clone(), watcher, jobs }
    }

    pub fn publish(&self, batch: &Batch) {
        self.commits.notify_one();
        let by_job = locked(&self.by_job);
        for change in &batch.changes {
            let (job, wakes): (_, fn(Interest) -> bool) = match change {
                Change::Progress { job, finished_at: Some(_), .. } | Change::Avoids { job, .. } => (job, |_| true),
                Change::Progress { job, .. } => (job, |interest| interest.progress),
                Change::Output { step, .. } => (&step.job, |interest| interest.output),
                Change::Notice(job, ..) => {
                    self.notices.notify_one();
                    (job, |_| true)
                }
                Change::Node(_) | Change::NodeForgotten(_) => {
                    self.nodes.notify_waiters();
                    continue;
                }
                _ => continue,
            };
            for watcher in by_job.get(job).into_iter().flatten() {
                locked(&watcher.changed).insert(*job);
                if wakes(watcher.interest) {
                    watcher.wake.notify_one();
                }
            }
        }
    }
}

impl Subscription {
    pub fn take_changed(&self) -> BTreeSet<JobId> {
        std::mem::take(&mut locked(&self.watcher.changed))
    }

    pub async fn woken(&self) {
        self.watcher.wake.notified().await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        for job in &self.jobs {
            let mut by_job = locked(&self.watches.by_job);
            let watchers = by_job.entry(*job).or_default();
            watchers.retain(|watcher| !Arc::ptr_eq(watcher, &self.watcher));
            if watchers.is_empty() {
                by_job.remove(job);
            }
        }
    }
}
