//! Prunes history, on request and by the configured retention. Pruning only marks a job, and purging then deletes its
//! files and rows. All of it goes through the Queue in small changes, so other work shares every commit.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify, RwLock};

use super::raft::files::StoreFiles;
use super::readers::Readers;
use crate::actors::mailbox::Mailbox;
use crate::messages::batch::Change;
use crate::messages::queue::{QueueRequest, ToQueue};
use crate::model::ids::JobId;
use crate::model::policy::Scope;
use crate::model::time::Timestamp;
use crate::store::{Reader, Result, StoreError};

const MOST_JOBS_TO_PRUNE: usize = 5;
const JOBS_PER_CHANGE: usize = 256;
/// History is checked for pruning ten times within the time for which it is kept, but at an interval within these
/// bounds.
const CHECK_INTERVALS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(600));
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct Retention {
    queue: Mailbox<ToQueue>,
    readers: Readers,
    files: StoreFiles,
    /// Pruning takes this for writing, and `retry` for reading: a job must not come back to life while it is being
    /// pruned.
    pub finished_jobs: RwLock<()>,
    pub purging: Mutex<()>,
    /// The sweeps whose rows are still arriving.
    uploads: std::sync::Mutex<HashSet<i64>>,
    work: Notify,
}

impl Retention {
    pub fn new(queue: Mailbox<ToQueue>, readers: Readers, files: StoreFiles) -> Self {
        let (finished_jobs, purging, uploads, work) = Default::default();
        Self { queue, readers, files, finished_jobs, purging, uploads, work }
    }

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

/// How long history is kept. None means for ever.
#[derive(Debug, Clone, Copy, Default)]
pub struct RetentionPolicy {
    pub jobs: Option<Duration>,
    pub output: Option<Duration>,
}

impl Retention {
    pub fn start(self: &Arc<Self>, RetentionPolicy { jobs, output }: RetentionPolicy) {
        actix_rt::spawn(self.clone().purge_for_ever());

        for (span, output_only) in [(jobs, false), (output, true)] {
            span.map(|span| actix_rt::spawn(self.clone().retain(span, output_only)));
        }
    }

    /// Marks finished jobs as pruned. Returns how many of `jobs` had anything to prune.
    pub async fn prune(&self, jobs: &[JobId], pruning: &Pruning) -> Result<u64> {
        let mut count = 0;
        for jobs in jobs.chunks(JOBS_PER_CHANGE).map(<[JobId]>::to_vec) {
            let _alone = self.finished_jobs.write().await;
            let Pruning { ended_before, user, output_only } = pruning.clone();
            let staged = self.files.location.staged();
            let choosing = self.readers.read(move |store| {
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
            committed(self.queue.request(|reply| QueueRequest::Prune { jobs: chosen, output_only, reply }).await)?;
            self.work.notify_one();
        }
        Ok(count)
    }

    /// Prunes among the jobs that ended from `since` on.
    pub async fn prune_ended(&self, since: Timestamp, pruning: &Pruning) -> Result<u64> {
        let before = pruning.ended_before.unwrap_or_else(Timestamp::now);
        let (mut after, mut count) = ((since, JobId(0)), 0);
        loop {
            let ended = self.readers.read(move |store| store.jobs_ended_before(before, after, JOBS_PER_CHANGE)).await?;
            let Some(last) = ended.last() else { return Ok(count) };
            after = *last;
            let jobs: Vec<JobId> = ended.into_iter().map(|(_, job)| job).collect();
            count += self.prune(&jobs, pruning).await?;
        }
    }

    async fn retain(self: Arc<Self>, span: Duration, output_only: bool) {
        let mut since = Timestamp(0);
        loop {
            let before = Timestamp::now().minus(span);
            let pruning = async {
                // Jobs that are spared because they have unfinished dependants must be looked at again.
                let needed = self.readers.read(Reader::oldest_needed_end).await?;
                self.prune_ended(since, &Pruning { ended_before: Some(before), user: None, output_only }).await?;
                Result::Ok([needed, self.readers.read(Reader::oldest_needed_end).await?])
            };
            match pruning.await {
                // The next look starts a little earlier, for jobs that had ended but were not yet on disk.
                Ok(needed) => since = needed.into_iter().flatten().fold(before.minus(CHECK_INTERVALS.1), Ord::min),
                Err(error) => tracing::warn!(%error, "cannot prune history"),
            }
            tokio::time::sleep((span / 10).clamp(CHECK_INTERVALS.0, CHECK_INTERVALS.1)).await;
        }
    }

    async fn purge_for_ever(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            match async { Result::Ok(self.drop_loose_rows().await? | self.purge(Reader::next_purge).await?) }.await {
                Ok(false) => self.work.notified().await,
                // Resting three times as long as it has worked leaves most commits free of purging.
                Ok(true) => tokio::time::sleep((3 * began.elapsed()).min(RETRY_AFTER)).await,
                Err(error) => {
                    tracing::warn!(%error, "cannot purge pruned history");
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    /// Deletes a bounded number of a sweep's rows that no job has taken. Returns whether there were any.
    async fn drop_loose_rows(&self) -> Result<bool> {
        let loose = self.readers.read(Reader::loose_sweeps).await?;
        let Some(sweep) = loose.into_iter().find(|id| !self.uploads().contains(id)) else { return Ok(false) };
        committed(self.queue.record(vec![Change::DropRows(sweep)]).await).map(|()| true)
    }

    /// Purges what is left of a pruned job now, ahead of its turn.
    pub async fn finish_purging(&self, job: JobId) -> Result<()> {
        // This asks first without the lock, which a backup may hold for long.
        while self.readers.read(move |store| store.is_being_pruned(job)).await? {
            self.purge(move |store| Ok(store.is_being_pruned(job)?.then(|| vec![job]))).await?;
        }
        Ok(())
    }

    /// Deletes the files, and a bounded number of rows, of the pruned jobs that `choose` gives. Returns whether it gave
    /// any.
    async fn purge(&self, choose: impl FnOnce(&Reader) -> Result<Option<Vec<JobId>>> + Send + 'static) -> Result<bool> {
        let _alone = self.purging.lock().await;
        let (segments, staged) = (self.files.location.segments(), self.files.location.staged());
        let next = self.readers.read(move |store| {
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
        let Some(jobs) = self.files.remove_everywhere(next).await? else { return Ok(false) };
        committed(self.queue.record(vec![Change::Purge(jobs)]).await).map(|()| true)
    }
}

/// Which finished jobs to prune, and how.
#[derive(Debug, Clone)]
pub struct Pruning {
    pub ended_before: Option<Timestamp>,
    /// Only this user's jobs are pruned. None means those of all users.
    pub user: Option<String>,
    pub output_only: bool,
}

fn committed(answer: Option<()>) -> Result<()> {
    answer.ok_or_else(|| StoreError::Io(std::io::Error::other("a commit failed")))
}

/// Advice on what to prune to get back under a limit on captured output.
pub fn what_to_prune(store: &Reader, scope: &Scope) -> Result<String> {
    let jobs = Vec::from_iter(store.largest_outputs(scope, MOST_JOBS_TO_PRUNE)?.iter().map(JobId::to_string));
    Ok(match jobs.is_empty() {
        true => "all of it is of unfinished jobs, so cancel and prune one, or have an admin raise the limit".into(),
        false => format!("`dunlin prune --output-only {}` frees the most", jobs.join(" ")),
    })
}
