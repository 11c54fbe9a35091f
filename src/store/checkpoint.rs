//! Checkpoints, on a thread of their own so that no commit waits for one.
//!
//! SQLite starts its log over only when a commit finds all of it copied, which a busy writer never allows. So the thread
//! copies the bulk, and the writer then copies the few pages that came meanwhile.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::mpsc::{self, SyncSender};

use rusqlite::{Connection, OpenFlags};
use rustix::fs::{FallocateFlags, fallocate};

use super::{Location, Result};

/// A checkpoint begins whenever the log has grown by this many pages.
const CHECKPOINT_PAGES: i32 = 1000;
/// The thread goes round until a pass has no more than this to copy, or it has made this many passes.
const FEW_PAGES: i64 = 32;
const MOST_PASSES: usize = 4;
/// A little more than the log holds on a quiet cluster.
const LOG_BYTES: u64 = 4400 << 10;
/// The database and the log each own this much room ahead of need, which whoever fills the disk cannot take.
const RESERVE_BYTES: u64 = 6 << 20;

pub struct Checkpointer {
    /// The log's length after the last commit.
    pages: Arc<AtomicI32>,
    /// Its length when the last checkpoint began.
    begun_at: i32,
    begin: SyncSender<()>,
    nearly_done: Arc<AtomicBool>,
}

impl Checkpointer {
    /// The thread ends with the value returned.
    pub fn start(location: &Location, writer: &mut Connection) -> Result<Self> {
        let (pages, nearly_done) = (Arc::new(AtomicI32::new(0)), Arc::new(AtomicBool::new(false)));
        let seen = pages.clone();
        // This also turns SQLite's own checkpoints off.
        writer.wal_hook(Some(move |_: &mut _, pages| {
            seen.store(pages, Ordering::Relaxed);
            Ok(())
        }))?;
        let connection = location.connect(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        // Which opens the log, if nothing has yet.
        connection.execute_batch("PRAGMA synchronous = FULL; SELECT 1 FROM counters")?;
        if let Err(error) = extend_log(location) {
            tracing::warn!(%error, "cannot extend the store's log ahead of need");
        }
        // Never closed, since closing any descriptor of a file drops the locks that SQLite has on it.
        let database = Box::leak(Box::new(File::options().write(true).open(location.database())?));
        let log = File::options().write(true).open(location.log())?;
        let reserve = move || {
            // Not every file system can, and a full one cannot. The reserve is then merely smaller.
            let length = database.metadata().map_or(0, |metadata| metadata.len());
            let _ = fallocate(&*database, FallocateFlags::KEEP_SIZE, length, RESERVE_BYTES);
            let _ = fallocate(&log, FallocateFlags::KEEP_SIZE, 0, RESERVE_BYTES);
        };
        reserve();
        let ((begin, begun), done) = (mpsc::sync_channel(1), nearly_done.clone());
        std::thread::Builder::new().name("checkpoint".into()).spawn(move || {
            for () in begun {
                match copy_bulk(&connection) {
                    Ok(()) => done.store(true, Ordering::Relaxed),
                    Err(error) => tracing::warn!(%error, "a checkpoint failed"),
                }
                reserve();
            }
        })?;
        Ok(Self { pages, begun_at: 0, begin, nearly_done })
    }

    /// To be called between commits. `soon` asks for a checkpoint however short the log is.
    pub fn tend(&mut self, writer: &Connection, soon: bool) {
        let pages = self.pages.load(Ordering::Relaxed);
        if pages < self.begun_at {
            self.begun_at = 0;
        }
        if self.nearly_done.swap(false, Ordering::Relaxed) && self.begun_at > 0 {
            // Failing costs only a longer log, and the next pass says why.
            let _ = copy(writer);
        } else if pages >= self.begun_at + CHECKPOINT_PAGES {
            self.begun_at = pages;
            let _ = self.begin.try_send(());
        }
        if soon {
            let _ = self.begin.try_send(());
        }
    }
}

fn copy_bulk(connection: &Connection) -> rusqlite::Result<()> {
    let mut before = 0;
    for _ in 0..MOST_PASSES {
        let copied = copy(connection)?;
        if copied - std::mem::replace(&mut before, copied) <= FEW_PAGES {
            break;
        }
    }
    Ok(())
}

/// Waits for nobody. Returns how much of the log has been copied so far.
fn copy(connection: &Connection) -> rusqlite::Result<i64> {
    connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.get(2))
}

/// Fills the log with zeroes, which SQLite takes for the end of it. Syncing a file that grows costs more than syncing
/// one that is overwritten.
fn extend_log(location: &Location) -> io::Result<()> {
    let mut log = File::options().append(true).open(location.log())?;
    let missing = LOG_BYTES.saturating_sub(log.metadata()?.len());
    // Page by page: a larger write makes a larger unit in the page cache, all of which each sync would then write.
    (0..missing.div_ceil(4096)).try_for_each(|_| log.write_all(&[0; 4096]))?;
    log.sync_data()
}
