//! `sql`. Each query has a thread of low priority and a deadline, which also bounds how long it pins the store's log.

use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::{Exchange, Failure, Served, refuse};
use crate::messages::client::Reply;
use crate::model::limits::{SQL_BYTES, SQL_TIME};
use crate::model::units::format_duration;
use crate::store::sql::{SqlError, SqlPage, query};

/// Further queries wait their turn, within their time limit.
pub const QUERIES_AT_ONCE: usize = 8;
const LOWEST_PRIORITY: i32 = 19;

impl Exchange {
    pub(super) async fn sql(&mut self, sql: String, limit: Duration) -> Served {
        if sql.len() > SQL_BYTES || limit > SQL_TIME {
            refuse!("a query may have {} KiB, and run for {}, at most", SQL_BYTES >> 10, format_duration(SQL_TIME));
        }
        let too_slow = || {
            let limit = format_duration(limit);
            Failure::Refused(format!(
                "the query was stopped at its time limit of {limit}; narrow it, or raise --timeout"
            ))
        };
        let deadline = Instant::now() + limit;
        let turn = tokio::time::timeout(limit, self.cluster.sql_turns.clone().acquire_owned())
            .await
            .map_err(|_| too_slow())?;
        let (location, runtime) = (self.cluster.settings.store.clone(), tokio::runtime::Handle::current());
        let (sender, mut pages) = mpsc::channel(2);
        let (finish, finished) = tokio::sync::oneshot::channel();
        let thread = std::thread::Builder::new().name("sql".into()).spawn(move || {
            let _turn = turn;
            // On Linux this affects only the calling thread. If it fails, the query merely competes on equal terms.
            let _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
            let listener = sender.clone();
            let should_stop = move || listener.is_closed() || Instant::now() >= deadline;
            let deliver = |page| {
                runtime.block_on(sender.send_timeout(page, deadline.saturating_duration_since(Instant::now()))).is_ok()
            };
            let _ = finish.send(query(&location, &sql, should_stop, deliver));
        });
        thread.map_err(|error| Failure::Refused(format!("the server cannot start the query: {error}")))?;
        loop {
            let page = tokio::select! {
                page = pages.recv() => page,
                () = self.connection.interrupted() => return Err(Failure::Connection),
            };
            match page {
                Some(SqlPage::Columns(names)) => self.reply(Reply::Columns(names))?,
                Some(SqlPage::Rows(rows)) => self.connection.send(&Reply::Rows(rows)).await?,
                None => break,
            }
        }
        match finished.await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(SqlError::Stopped)) => Err(too_slow()),
            Ok(Err(error)) => refuse!("{error}"),
            Err(_) => refuse!("the query failed; the server's log says why"),
        }
    }
}
