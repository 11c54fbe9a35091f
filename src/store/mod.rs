//! The store: SQLite in WAL mode with full sync, which is both the queue's journal and its history.
//!
//! One [`Writer`] applies batches. Any number of [`Reader`]s see exactly what has been committed.

mod apply;
mod checkpoint;
mod columns;
mod jobs;
mod location;
mod nodes;
mod output;
mod prune;
pub mod segments;
pub mod sql;
mod tasks;
#[cfg(test)]
mod tests;

use rusqlite::{Connection, OpenFlags, Params, Row};

use self::checkpoint::Checkpointer;
pub use self::jobs::PAGE_ROWS;
pub use self::location::Location;
pub use self::output::LogCursor;
use self::segments::Segments;
use crate::messages::batch::{Batch, Change, Counters, Snapshot};

/// The store's format version is the number of these that it has had.
const MIGRATIONS: &[&str] = &[include_str!("migrations/001-first.sql")];

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("its format is version {0}, and this dunlin knows only up to {known}; use a newer dunlin", known = MIGRATIONS.len())]
    TooNew(usize),
}

pub type Result<T> = std::result::Result<T, StoreError>;

pub struct Writer {
    connection: Connection,
    checkpointer: Checkpointer,
}

impl Writer {
    /// Creates the store if there is none, and brings its format up to date.
    pub fn open(location: &Location) -> Result<Self> {
        let mut connection = location.connect(OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE)?;
        let version: usize = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let pending = MIGRATIONS.get(version..).ok_or(StoreError::TooNew(version))?;
        connection.execute_batch(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
             PRAGMA cache_size = -16384; PRAGMA journal_size_limit = 67108864",
        )?;
        if !pending.is_empty() {
            let transaction = connection.transaction()?;
            pending.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
            transaction.pragma_update(None, "user_version", MIGRATIONS.len())?;
            transaction.commit()?;
        }
        let checkpointer = Checkpointer::start(location, &mut connection)?;
        Ok(Self { connection, checkpointer })
    }

    /// To be called after each batch, once those who waited for it have been told.
    pub fn tend(&mut self, batch: &Batch) {
        // The file shrinks only at a checkpoint.
        let swept = batch.changes.iter().any(|change| matches!(change, Change::Sweep(_)));
        self.checkpointer.tend(&self.connection, swept);
    }
}

pub struct Reader {
    connection: Connection,
    segments: Segments,
}

impl Reader {
    pub fn open(location: &Location) -> Result<Self> {
        let connection = location.connect(OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        Ok(Self { connection, segments: location.segments() })
    }

    /// Runs `read` against one committed state.
    pub fn consistently<T, E: From<StoreError>>(
        &self,
        read: impl FnOnce(&Self) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let run = |sql| self.connection.prepare_cached(sql)?.execute([]).map_err(StoreError::from);
        run("BEGIN")?;
        let result = read(self);
        run("ROLLBACK")?;
        result
    }

    /// Reads only what is unfinished, however long the history.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.consistently(|_| {
            Ok(Snapshot { counters: self.counters()?, jobs: self.unfinished_jobs()?, nodes: self.node_records()? })
        })
    }

    pub fn counters(&self) -> Result<Counters> {
        let sql = "SELECT epoch, sequence, job, node, fence, chunk FROM counters";
        Ok(self.connection.prepare_cached(sql)?.query_row([], |row| {
            let (epoch, sequence, job, node, fence, chunk) = row.try_into()?;
            Ok(Counters { epoch, sequence, job, node, fence, chunk })
        })?)
    }

    fn all<T>(&self, sql: &str, params: impl Params, read: impl FnMut(&Row) -> rusqlite::Result<T>) -> Result<Vec<T>> {
        Ok(self.connection.prepare_cached(sql)?.query_map(params, read)?.collect::<rusqlite::Result<_>>()?)
    }

    fn first<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.connection.prepare_cached(sql)?.query(params)?.next()?.map(read).transpose()?)
    }
}
