//! Prunes history, on request and by the configured retention, sweeps up afterwards, and watches free space. All of it goes through the
//! Queue in small changes, so other work shares every commit.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify, RwLock};

use super::cluster::Cluster;
use crate::messages::batch::Change;
use crate::messages::queue::QueueRequest;
use crate::model::ids::JobId;
use crate::model::time::Timestamp;
use crate::store::{Reader, Result, StoreError};

const JOBS_PER_CHANGE: usize = 256;
/// Retention is checked ten times in its span, within these bounds.
const CHECK_INTERVALS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(600));
const SPACE_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Retention {
    /// Pruning holds this alone, and `retry` shares it: a job must not come back to life while it is being pruned.
    pub finished_jobs: RwLock<()>,
    pub purging: Mutex<()>,
    /// The sweeps whose rows are still arriving.
    uploads: std::sync::Mutex<HashSet<i64>>,
    work: Notify,
}

impl Retention {
    /// Returns the id for a sweep's rows, which are left alone until `end_upload`.
    pub fn begin_upload(&self) -> i64 {
        let id = rand::random();
        self.uploads().insert(id);
        id
    }

    pub fn end_upload(&self, id: i64) {
        self.uploads().remove(&id);
        self.work.notify_one();
    }

    fn uploads(&self) -> std::sync::MutexGuard<'_, HashSet<i64>> {
        crate::model::locked(&self.uploads)
    }
}

/// How long history is kept. None is for ever.
#[derive(Debug, Clone, Copy, Default)]
pub struct RetentionPolicy {
    pub jobs: Option<Duration>,
    pub output: Option<Duration>,
}

pub fn start(cluster: &Arc<Cluster>) {
    actix_rt::spawn(purge_for_ever(cluster.clone()));
    actix_rt::spawn(watch_space(cluster.clone()));
    let RetentionPolicy { jobs, output } = cluster.settings.retention;
    for (span, output_only) in [(jobs, false), (output, true)] {
        span.map(|span| actix_rt::spawn(retain(cluster.clone(), span, output_only)));
    }
}

/// Which finished jobs to prune, and how.
#[derive(Debug, Clone)]
pub struct Pruning {
    pub ended_before: Option<Timestamp>,
    /// None is any user.
    pub user: Option<String>,
    pub output_only: bool,
}

/// Returns how many of `jobs` had anything to prune.
pub async fn prune(cluster: &Cluster, jobs: &[JobId], pruning: &Pruning) -> Result<u64> {
    let mut count = 0;
    for jobs in jobs.chunks(JOBS_PER_CHANGE).map(<[JobId]>::to_vec) {
        let _alone = cluster.retention.finished_jobs.write().await;
        let Pruning { ended_before, user, output_only } = pruning.clone();
        let staged = cluster.settings.store.staged();
        let choosing = cluster.readers.read(move |store| {
            let mut chosen = Vec::new();
            for job in jobs {
                let view = store.job(job)?.filter(|job| user.as_ref().is_none_or(|user| *user == job.user));
                if view.and_then(|job| job.finished_at).is_some_and(|at| ended_before.is_none_or(|before| at < before))
                    && if output_only { store.has_output(job)? } else { store.unfinished_dependant(job)?.is_none() }
                    // Results that nobody has fetched go only with a job that is named.
                    && (output_only || ended_before.is_none() || staged.results(job)?.is_empty())
                {
                    chosen.extend(store.output_of(job)?.map(|output| (job, output)));
                }
            }
            Result::Ok(chosen)
        });
        let chosen = choosing.await?;
        count += chosen.len() as u64;
        committed(cluster.queue.request(|reply| QueueRequest::Prune { jobs: chosen, output_only, reply }).await)?;
        cluster.retention.work.notify_one();
    }
    Ok(count)
}

/// Prunes among the jobs that ended from `since` on.
pub async fn prune_ended(cluster: &Cluster, since: Timestamp, pruning: &Pruning) -> Result<u64> {
    let before = pruning.ended_before.unwrap_or_else(Timestamp::now);
    let (mut after, mut count) = ((since, JobId(0)), 0);
    loop {
        let ended = cluster.readers.read(move |store| store.jobs_ended_before(before, after, JOBS_PER_CHANGE)).await?;
        let Some(last) = ended.last() else { return Ok(count) };
        after = *last;
        let jobs: Vec<JobId> = ended.into_iter().map(|(_, job)| job).collect();
        count += prune(cluster, &jobs, pruning).await?;
    }
}

fn committed(answer: Option<()>) -> Result<()> {
    answer.ok_or_else(|| StoreError::Io(std::io::Error::other("a commit failed")))
}

async fn retain(cluster: Arc<Cluster>, span: Duration, output_only: bool) {
    let mut since = Timestamp(0);
    loop {
        let before = Timestamp::now().minus(span);
        let pruning = async {
            // Those that are spared for their dependants must be looked at again.
            let needed = cluster.readers.read(Reader::oldest_needed_end).await?;
            prune_ended(&cluster, since, &Pruning { ended_before: Some(before), user: None, output_only }).await?;
            Result::Ok([needed, cluster.readers.read(Reader::oldest_needed_end).await?])
        };
        match pruning.await {
            // With a margin for jobs that had ended but were not yet on disk.
            Ok(needed) => since = needed.into_iter().flatten().fold(before.minus(CHECK_INTERVALS.1), Ord::min),
            Err(error) => tracing::warn!(%error, "cannot prune history"),
        }
        tokio::time::sleep((span / 10).clamp(CHECK_INTERVALS.0, CHECK_INTERVALS.1)).await;
    }
}

/// Pauses the Queue while the disk is full. Looks only while something is written, or while it is full.
async fn watch_space(cluster: Arc<Cluster>) {
    let mut was_short = false;
    loop {
        if !was_short {
            cluster.watches.commits.notified().await;
        }
        tokio::time::sleep(SPACE_INTERVAL).await;
        let shortage = cluster.space.read().await.shortage;
        let is_short = shortage.is_some();
        match shortage {
            Some(cause) if !was_short => tracing::error!("{cause}; no more tasks start until there is room"),
            None if was_short => tracing::info!("there is room on the disk again"),
            _ => {}
        }
        if std::mem::replace(&mut was_short, is_short) || is_short {
            cluster.queue.request(|reply| QueueRequest::SetPaused { paused: is_short, reply }).await;
        }
    }
}

async fn purge_for_ever(cluster: Arc<Cluster>) {
    loop {
        let began = Instant::now();
        match async { Result::Ok(drop_loose_rows(&cluster).await? | sweep(&cluster, Reader::next_purge).await?) }.await
        {
            Ok(false) => cluster.retention.work.notified().await,
            // Resting three times as long as it worked leaves most commits free of sweeping.
            Ok(true) => tokio::time::sleep((3 * began.elapsed()).min(RETRY_AFTER)).await,
            Err(error) => {
                tracing::warn!(%error, "cannot sweep pruned history");
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }
}

/// One slice. Returns whether there were any.
async fn drop_loose_rows(cluster: &Cluster) -> Result<bool> {
    let loose = cluster.readers.read(Reader::loose_sweeps).await?;
    let Some(sweep) = loose.into_iter().find(|id| !cluster.retention.uploads().contains(id)) else { return Ok(false) };
    committed(cluster.queue.record(vec![Change::DropRows(sweep)]).await).map(|()| true)
}

/// Sweeps this job ahead of its turn.
pub async fn finish_purging(cluster: &Cluster, job: JobId) -> Result<()> {
    // Asked first without the lock, which a backup may hold for long.
    while cluster.readers.read(move |store| store.is_being_pruned(job)).await? {
        sweep(cluster, move |store| Ok(store.is_being_pruned(job)?.then(|| vec![job]))).await?;
    }
    Ok(())
}

/// Returns whether `choose` found anything to sweep.
async fn sweep(
    cluster: &Cluster,
    choose: impl FnOnce(&Reader) -> Result<Option<Vec<JobId>>> + Send + 'static,
) -> Result<bool> {
    let _alone = cluster.retention.purging.lock().await;
    let (segments, staged) = (cluster.settings.store.segments(), cluster.settings.store.staged());
    let next = cluster.readers.read(move |store| {
        let (jobs, mut removed) = (choose(store)?, Vec::new());
        // The files go first: the mark that leads to them must outlast a crash.
        for &job in jobs.iter().flatten() {
            segments.remove(job)?;
            removed.push(segments.folder_of(job));
            if store.owner(job)?.is_none() {
                staged.remove_results(job)?;
                removed.push(staged.results_of(job));
            }
        }
        Result::Ok((jobs, removed))
    });
    let Some(jobs) = cluster.remove_everywhere(next).await? else { return Ok(false) };
    committed(cluster.queue.record(vec![Change::Purge(jobs)]).await).map(|()| true)
}
