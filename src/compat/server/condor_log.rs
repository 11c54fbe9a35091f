//! Keeps a job's logs abreast of the store. A log is its own cursor: where it is in doubt, the helper reads what it says.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::actors::mailbox::Mailbox;
use crate::compat::job::user_log::{LOG_WRITER_IDLE, Logged};
use crate::messages::batch::Change;
use crate::messages::queue::ToQueue;
use crate::messages::wire::helper::{HomeHelperRequest, LogPage};
use crate::model::ids::{JobId, Position};
use crate::model::locked;
use crate::model::staging::Origin;
use crate::net::connection::Connection;
use crate::server::readers::Readers;
use crate::server::user_helpers::{self, RETRY_AFTER, UserHelpers};
use crate::server::watches::{Interest, Watches};
use crate::store::{self, Reader};

const PAGE_TASKS: usize = 2000;
/// A submit waits at most this long for its events to be written, since a reader of the log expects to find them.
const FIRST_PATIENCE: Duration = Duration::from_secs(20);
/// The pause between two writes for one job. It gathers a busy job's changes, and bounds the CPU that they cost.
const PAUSE: Duration = Duration::from_millis(20);

/// What the log says of a job's tasks, as ranges. Each range ends at its position, and begins where the one before
/// ends.
type Account = Vec<(Position, Logged)>;

pub struct CondorLogs {
    pub queue: Mailbox<ToQueue>,
    pub readers: Readers,
    pub watches: Arc<Watches>,
    pub user_helpers: Arc<UserHelpers>,
}

impl CondorLogs {
    pub async fn begin(self: &Arc<Self>, job: JobId) {
        let (written, first_events) = oneshot::channel();
        self.keep(job, Some(written));
        let _ = tokio::time::timeout(FIRST_PATIENCE, first_events).await;
    }

    /// Starts to keep the job's log, unless that is being done. `fresh` is given for a job that has just been
    /// submitted, and is dropped once its submit is in the log.
    pub fn keep(self: &Arc<Self>, job: JobId, fresh: Option<oneshot::Sender<()>>) {
        if locked(&self.user_helpers.notifying).insert(job) {
            actix_rt::spawn(self.clone().follow(job, fresh));
        }
    }

    pub async fn follow(self: Arc<Self>, job: JobId, mut fresh: Option<oneshot::Sender<()>>) {
        let subscription = self.watches.subscribe(vec![job], Interest { progress: true, output: false });
        let mut account = vec![(Position::MAX, if fresh.is_some() { Logged::Nothing } else { Logged::Unknown })];
        let reading = self
            .readers
            .read(move |store| store::Result::Ok(store.owner(job)?.zip(store.spec(job)?.and_then(|spec| spec.origin))));
        let whose = reading
            .await
            .inspect_err(|error| tracing::warn!(%job, %error, "cannot read whose log to keep"))
            .ok()
            .flatten();
        while let Some((user, origin)) = &whose {
            // One page at a time for each user, or a mass cancel would take every reader and core.
            let home = self.user_helpers.at_home(origin, user);
            let (mut log_writer, old) =
                (home.log_writer.lock().await, std::mem::replace(&mut account, vec![(Position::MAX, Logged::Unknown)]));
            let (page, new) = match self.readers.read(move |store| next_page(store, job, &old)).await {
                Ok(Some(found)) => found,
                Ok(None) => break,
                Err(error) => {
                    tracing::warn!(%job, %error, "cannot read what to log");
                    tokio::time::sleep(RETRY_AFTER).await;
                    continue;
                }
            };
            let (ended, is_full, is_last) = (page.job.finished_at, page.tasks.len() >= PAGE_TASKS, page.is_last);
            let written = self.write(origin, &mut log_writer, page).await;
            drop(log_writer);
            fresh.take_if(|_| {
                !matches!(written, Ok(Ok(()))) || new.iter().all(|(_, logged)| *logged != Logged::Nothing)
            });
            match (written, ended) {
                (Ok(result), Some(ended)) if is_last || result.is_err() => {
                    self.queue.record(vec![Change::Notice(job, ended, Some(result))]).await;
                    break;
                }
                (Ok(Ok(())), _) if is_full => account = new,
                (Ok(Ok(())), _) => {
                    account = new;
                    tokio::join!(subscription.woken(), tokio::time::sleep(PAUSE));
                }
                (failure, _) => {
                    tracing::debug!(%job, ?failure, "cannot write a job's log yet");
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        }
        locked(&self.user_helpers.notifying).remove(&job);
        self.watches.notices.notify_one();
    }

    /// Has a helper write one page. After the outer error nobody knows what was written; the inner one is the helper's
    /// answer.
    async fn write(
        &self,
        origin: &Origin,
        log_writer: &mut Option<(Connection, Instant)>,
        page: LogPage,
    ) -> io::Result<Result<(), String>> {
        if page.tasks.is_empty() {
            return Ok(Ok(()));
        }
        let mut helper = match log_writer.take().filter(|(_, used)| used.elapsed() < LOG_WRITER_IDLE / 2) {
            Some((helper, _)) => helper,
            None => self.user_helpers.start(origin, &page.job.user, page.job.id).await?,
        };
        helper.send(&HomeHelperRequest::Log(Box::new(page))).await?;
        let verdict = user_helpers::answer_of(&mut helper).await?;
        *log_writer = verdict.is_ok().then(|| (helper, Instant::now()));
        Ok(verdict)
    }
}

/// Reads the next changes to log, and gives them with the account as it will be once they are written. None means that
/// the job is gone.
fn next_page(store: &Reader, id: JobId, old: &Account) -> store::Result<Option<(LogPage, Account)>> {
    let Some((job, spec)) = store.job(id)?.zip(store.spec(id)?) else { return Ok(None) };
    let (mut tasks, mut new, mut at) = (Vec::new(), Account::new(), 0);
    let mut note = |span: Range<Position>, logged| match new.last_mut() {
        _ if span.is_empty() => {}
        Some((end, last)) if *last == logged => *end = span.end,
        _ => new.push((span.end, logged)),
    };
    for range in store.ranges(id, spec.array.all(), &[], u32::MAX as usize)? {
        let (now, mut start) = (Logged::As(range.status.state(), range.status.counts.attempts), range.span.start);
        while start < range.span.end {
            at += old[at..].partition_point(|(end, _)| *end <= start);
            let (end, before) = (old[at].0.min(range.span.end), old[at].1);
            let until = if before == now { start } else { end.min(start + (PAGE_TASKS - tasks.len()) as u32) };
            if until > start {
                let views = store.task_views(id, &spec.array, &range.clipped(&(start..until)))?;
                let (before, mut views): (Vec<_>, Vec<_>) = views.into_iter().map(|view| (before, view)).unzip();
                spec.sweep.iter().try_for_each(|sweep| store.add_values(sweep, spec.row_offset(), &mut views))?;
                tasks.extend(before.into_iter().zip(views));
            }
            note(start..until, now);
            note(until..end, before);
            start = end;
        }
    }
    let is_last = job.finished_at.is_some() && tasks.len() < PAGE_TASKS;
    Ok(Some((LogPage { job, spec: spec.outline(), tasks, is_last }, new)))
}
