//! `sql`. Each query has a thread of low priority, and is stopped before it costs others time or disk.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{self, error::SendTimeoutError};
use tokio::time::timeout_at;

use super::{Exchange, Failure, Served, refuse};
use crate::messages::wire::client::Reply;
use crate::model::limits::{SQL_BYTES, SQL_DISK_BYTES, SQL_TIME};
use crate::model::units::{format_duration, format_size};
use crate::server::admission::QUERIES_AT_ONCE;
use crate::server::cluster::Cluster;
use crate::store::sql::{SqlError, SqlPage, query};

const LOWEST_PRIORITY: i32 = 19;
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// The bytes that a query may write to a disk that is nearly full.
const SPARE_BYTES: u64 = 4 << 20;

/// Lives on the query's thread, and says when it must stop.
#[derive(Clone)]
struct Guard {
    cluster: Arc<Cluster>,
    pages: mpsc::Sender<SqlPage>,
    deadline: Instant,
    next_disk_check: Instant,
    log_bytes: u64,
    disk_limit_passed: Arc<OnceLock<u64>>,
}

fn log_bytes(cluster: &Cluster) -> u64 {
    cluster.settings.store.log().metadata().map_or(0, |metadata| metadata.len())
}

impl Guard {
    fn should_stop(&mut self) -> bool {
        let now = Instant::now();
        if now >= self.next_disk_check {
            self.next_disk_check = now + DISK_CHECK_INTERVAL;
            // All that the thread writes is temporary files, for sorting; and the log cannot start over while it reads.
            let counters = std::fs::read_to_string("/proc/thread-self/io").unwrap_or_default();
            let written = counters.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok()).unwrap_or(0);
            let limit = if self.cluster.space.blocking.has_room_for_output() { SQL_DISK_BYTES } else { SPARE_BYTES };
            if written + log_bytes(&self.cluster).saturating_sub(self.log_bytes) > limit {
                self.disk_limit_passed.get_or_init(|| limit);
            }
        }
        now >= self.deadline || self.pages.is_closed() || self.disk_limit_passed.get().is_some()
    }

    fn deliver(&mut self, mut page: SqlPage, runtime: &tokio::runtime::Handle) -> bool {
        loop {
            match runtime.block_on(async { self.pages.send_timeout(page, 10 * DISK_CHECK_INTERVAL).await }) {
                Err(SendTimeoutError::Timeout(unsent)) if !self.should_stop() => page = unsent,
                sent => return sent.is_ok(),
            }
        }
    }
}

impl Exchange {
    pub(super) async fn sql(&mut self, sql: String, limit: Duration) -> Served {
        if sql.len() > SQL_BYTES || limit > SQL_TIME {
            refuse!("a query may have {} KiB, and run for {}, at most", SQL_BYTES >> 10, format_duration(SQL_TIME));
        }
        let (cluster, deadline, limit) = (self.cluster.clone(), Instant::now() + limit, format_duration(limit));
        let too_slow = format!("the query was stopped at its time limit of {limit}; narrow it, or raise --timeout");
        let Ok(turn) = timeout_at(deadline.into(), self.share.query_turn()).await else {
            refuse!("the limit of {QUERIES_AT_ONCE} queries at once is reached, and none ended within {limit}");
        };
        let ((sender, mut pages), (finish, finished)) = (mpsc::channel(2), tokio::sync::oneshot::channel());
        let (disk_limit_passed, runtime) = (Arc::new(OnceLock::new()), tokio::runtime::Handle::current());
        let mut guard = Guard {
            log_bytes: 0,
            cluster: cluster.clone(),
            pages: sender,
            deadline,
            next_disk_check: Instant::now() + DISK_CHECK_INTERVAL,
            disk_limit_passed: disk_limit_passed.clone(),
        };
        let viewer = self.requester().confined_to().map(String::from);
        let thread = std::thread::Builder::new().name("sql".into()).spawn(move || {
            guard.log_bytes = log_bytes(&cluster);
            let (_turn, mut twin) = (turn, guard.clone());
            // On Linux this affects only the calling thread. If it fails, the query merely competes on equal terms.
            let _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
            let result = query(
                &cluster.settings.store,
                &sql,
                viewer,
                move || twin.should_stop(),
                |page| guard.deliver(page, &runtime),
            );
            let _ = finish.send(result);
        });
        thread.map_err(|error| Failure::unable(format!("the server cannot start the query: {error}")))?;
        loop {
            let page = tokio::select! {
                page = timeout_at(deadline.into(), pages.recv()) => page,
                () = self.connection.interrupted() => return Err(Failure::Connection),
            };
            match page {
                Ok(Some(SqlPage::Columns(names))) => self.reply(Reply::Columns(names))?,
                Ok(Some(SqlPage::Rows(rows))) => self.connection.send(&Reply::Rows(rows)).await?,
                Ok(None) => break,
                // The client is answered at the deadline, even if the query is inside one long call and cannot stop
                // yet.
                Err(_) => refuse!("{too_slow}"),
            }
        }
        match (finished.await, disk_limit_passed.get()) {
            (Ok(Ok(())), _) => Ok(()),
            (Ok(Err(SqlError::Stopped)), None) => refuse!("{too_slow}"),
            (Ok(Err(SqlError::Stopped)), Some(bytes)) => {
                refuse!(
                    "the query was stopped at its limit of {} of disk; narrow it, or sort less",
                    format_size(*bytes)
                )
            }
            (Ok(Err(error)), _) => refuse!("{error}"),
            (Err(_), _) => refuse!("the query failed; the server's log says why"),
        }
    }
}
