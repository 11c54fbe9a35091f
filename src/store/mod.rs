//! The store: SQLite in WAL mode with full sync, which is both the queue's journal and its history.
//!
//! One [`Writer`] applies batches. Any number of [`Reader`]s see exactly what has been committed.

mod apply;
mod attempts;
pub mod backup;
mod checkpoint;
mod columns;
mod credentials;
mod disk;
mod events;
mod gangs;
mod gaps;
mod graph;
mod jobs;
mod location;
mod mark;
mod nodes;
mod notices;
mod output;
mod prune;
pub mod replica;
mod review;
mod rows;
pub mod segments;
mod space;
mod specs;
pub mod sql;
pub mod staged;
mod statements;
mod tasks;
#[cfg(test)]
mod tests;
mod timeline;
mod totals_cache;
mod usage;
mod wal;

use std::cell::Cell;

use rusqlite::{Connection, ErrorCode, OpenFlags, Params, Row};

use self::checkpoint::Checkpointer;
pub use self::jobs::{PAGE_BYTES, PAGE_ROWS};
pub use self::location::Location;
use self::mark::Mark;
pub use self::output::LogCursor;
use self::segments::Segments;
pub use self::space::Space;
pub use self::totals_cache::{Totals, TotalsCache};
use crate::messages::batch::{Batch, Change, Counters, Snapshot};

/// Creates a store of `FIRST_FORMAT`. No earlier format was released.
const SCHEMA: &str = include_str!("migrations/004-schema.sql");
const FIRST_FORMAT: usize = 4;
/// Each of these takes a store to the next format.
const MIGRATIONS: &[&str] = &[include_str!("migrations/005-gaps.sql")];
const FORMAT: usize = FIRST_FORMAT + MIGRATIONS.len();
const CHECKED_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("its format is version {0}, and this dunlin knows only up to {FORMAT}; use a newer dunlin")]
    TooNew(usize),
    #[error("its format is version {0}, which no release of dunlin has written; start afresh in an empty folder")]
    TooOld(usize),
    #[error("{0}")]
    Damaged(String),
    #[error("{} is damaged: {}", .0.display(), .1)]
    DamagedLog(std::path::PathBuf, String),
}

impl StoreError {
    fn code(&self) -> Option<ErrorCode> {
        if let Self::Sql(error) = self { error.sqlite_error_code() } else { None }
    }

    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_))
            || matches!(self.code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
    }

    /// A full disk, a quota, or a file server that is away.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == std::io::ErrorKind::StorageFull)
            || matches!(self.code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::DatabaseBusy))
    }
}

pub type Result<T> = std::result::Result<T, StoreError>;

pub struct Writer {
    connection: Connection,
    checkpointer: Checkpointer,
    /// None if a full disk has no room for it.
    mark: Option<Mark>,
    /// None after a batch has failed, until it is read again.
    totals_cache: Option<TotalsCache>,
}

impl Writer {
    /// Brings the store's format up to date, and keeps a copy of it as it was. Creates the store, unless it is `expected` to be there.
    pub fn open(location: &Location, expected: bool) -> Result<Self> {
        // One of several servers syncs Raft's log instead, and applies that again after a crash.
        let is_single = !replica::Log::file(location.folder()).exists();
        if is_single {
            wal::check(&location.log())?;
        }
        let version = if location.database().exists() { Reader::open(location)?.inspect(location)? } else { 0 };
        if version == 0 && expected {
            return Err(StoreError::Damaged("it is missing or empty".into()));
        }
        let pending = match version {
            0 => [&[SCHEMA], MIGRATIONS].concat(),
            1..FIRST_FORMAT => return Err(StoreError::TooOld(version)),
            FIRST_FORMAT..=FORMAT => MIGRATIONS[version - FIRST_FORMAT..].to_vec(),
            _ => return Err(StoreError::TooNew(version)),
        };
        if is_single && version > 0 {
            let sequence = Reader::open(location)?.first("SELECT sequence FROM counters", [], |row| row.get(0))?;
            Mark::check(location, sequence.unwrap_or(0))?;
        }
        let mut connection = location.connect(OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE)?;
        connection.execute_batch(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
             PRAGMA cache_size = -16384; PRAGMA journal_size_limit = 67108864",
        )?;
        if !pending.is_empty() && version > 0 {
            let (copy, unfinished) = (
                location.database().with_extension(format!("format-{version}.db")),
                location.database().with_extension("copying"),
            );
            let _ = std::fs::remove_file(&unfinished);
            connection.execute("VACUUM INTO ?", [unfinished.to_string_lossy()])?;
            std::fs::File::open(&unfinished)?.sync_all().and_then(|()| std::fs::rename(&unfinished, copy))?;
        }
        if !pending.is_empty() {
            let transaction = connection.transaction()?;
            pending.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
            transaction.pragma_update(None, "user_version", FORMAT)?;
            transaction.commit()?;
        }
        let checkpointer = Checkpointer::start(location, &mut connection)?;
        let mark = Mark::open(location).ok();
        // One of several servers does not sync its store, so a mark could get ahead of it.
        mark.iter().for_each(|mark| mark.set(0));
        let mark = mark.filter(|_| is_single);
        Ok(Self { totals_cache: Some(TotalsCache::load(&connection)?), connection, checkpointer, mark })
    }

    /// As of the last batch, unless that failed.
    pub fn totals_cache(&self) -> Option<&TotalsCache> {
        self.totals_cache.as_ref()
    }

    /// After a commit found no room: a checkpoint lets the log start over.
    pub fn make_room(&mut self) {
        self.checkpointer.tend(&self.connection, true);
    }

    /// To be called after each batch, once those who waited for it have been told.
    pub fn tend(&mut self, batch: &Batch) {
        self.mark.iter().for_each(|mark| mark.set(batch.counters.sequence));
        // The file shrinks only at a checkpoint.
        let purged = batch.changes.iter().any(|change| matches!(change, Change::Purge(_)));
        self.checkpointer.tend(&self.connection, purged);
    }
}

pub struct Reader {
    connection: Connection,
    segments: Segments,
    /// What a read has found, kept here because callers turn errors into messages.
    damage: Cell<Option<StoreError>>,
}

impl Reader {
    pub fn open(location: &Location) -> Result<Self> {
        let connection = location.connect(OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        Ok(Self { connection, segments: location.segments(), damage: Cell::new(None) })
    }

    /// Returns the format's version. A small store is checked whole; in a large one, damage is found when it is read.
    fn inspect(&self, location: &Location) -> Result<usize> {
        let version = self.connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version <= FORMAT && location.database().metadata()?.len() <= CHECKED_BYTES {
            let verdict: String = self.connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            if verdict != "ok" {
                return Err(StoreError::Damaged(verdict.lines().last().unwrap_or_default().into()));
            }
        }
        Ok(version)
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
            Ok(Snapshot {
                counters: self.counters()?,
                jobs: self.unfinished_jobs()?,
                nodes: self.node_records()?,
                balances: self.balances()?,
                caps: self.caps()?,
                output: self.output_totals()?,
            })
        })
    }

    pub fn counters(&self) -> Result<Counters> {
        let sql = "SELECT epoch, sequence, job, node, fence, chunk FROM counters";
        Ok(self.connection.prepare_cached(sql)?.query_row([], |row| {
            let (epoch, sequence, job, node, fence, chunk) = row.try_into()?;
            Ok(Counters { epoch, sequence, job, node, fence, chunk })
        })?)
    }

    pub fn pools(&self) -> Result<Vec<crate::model::pool::Pool>> {
        self.all("SELECT pool FROM pools", [], |row| Ok(row.get::<_, columns::Json<_>>(0)?.0))
    }

    fn all<T>(&self, sql: &str, params: impl Params, read: impl FnMut(&Row) -> rusqlite::Result<T>) -> Result<Vec<T>> {
        self.heeding_damage(|| self.connection.prepare_cached(sql)?.query_map(params, read)?.collect())
    }

    fn first<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        self.heeding_damage(|| self.connection.prepare_cached(sql)?.query(params)?.next()?.map(read).transpose())
    }

    fn heeding_damage<T>(&self, read: impl FnOnce() -> rusqlite::Result<T>) -> Result<T> {
        read().map_err(StoreError::from).inspect_err(|error| {
            if error.is_damage() {
                self.damage.set(Some(StoreError::Damaged(error.to_string())));
            }
        })
    }

    pub fn take_damage(&self) -> Option<StoreError> {
        self.damage.take()
    }
}
