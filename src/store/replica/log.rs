//! Raft's log, in a database of its own. One thread writes it, and the newest entries are also in memory.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{EntryPayload, LogState, RaftLogReader};
use rusqlite::{Connection, OpenFlags, OptionalExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::Room;
use super::machine::RETRY_AFTER;
use crate::messages::wire::codec;
use crate::messages::wire::raft::{LOG_FILE as FILE, RaftIdentity, Record, Servers};
use crate::messages::wire::version::Conversation;
use crate::model::{locked, protocol_2};
use crate::store::apply::execute;
use crate::store::columns::Json;
use crate::store::{Location, Result, wal};

type LogEntry = EntryOf<Servers>;
type Work = Box<dyn FnOnce(&mut Connection) + Send>;

const VERSION: u16 = Conversation::Raft.version() as u16;
const WAL_FILE: &str = "raft.db-wal";
const RECENT_BYTES: usize = 16 << 20;
/// One call carries about this much.
const CALL_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Log {
    state: Arc<Mutex<State>>,
    writer: mpsc::Sender<Work>,
    pub room: Arc<Room>,
}

struct State {
    reader: Connection,
    /// Ends with the last entry, and has all that are not on disk yet.
    recent: VecDeque<LogEntry>,
    recent_bytes: usize,
    vote: Option<VoteOf<Servers>>,
    purged: Option<LogIdOf<Servers>>,
}

fn size(entry: &LogEntry) -> usize {
    size_of::<LogEntry>() + if let EntryPayload::Normal(sealed) = &entry.payload { sealed.0.len() } else { 0 }
}

fn get<T: DeserializeOwned>(db: &Connection, name: &str) -> Result<Option<T>> {
    let value = db.query_row("SELECT value FROM facts WHERE name = ?", [name], |row| row.get::<_, Json<T>>(0));
    Ok(value.optional()?.map(|value| value.0))
}

fn set(db: &Connection, name: &str, value: impl Serialize) -> Result<()> {
    execute(db, "INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, Json(value))).map(drop)
}

fn delete_upto(db: &Connection, upto: LogIdOf<Servers>) -> Result<()> {
    // A write that waits for room does the latest purge ahead of its turn.
    let upto = get(db, "purged")?.map_or(upto, |earlier| upto.max(earlier));
    execute(db, "DELETE FROM entries WHERE position <= ?", [upto.index]).and_then(|_| set(db, "purged", upto))
}

fn commit(db: &mut Connection, change: &impl Fn(&Connection) -> Result<()>) -> Result<()> {
    let transaction = db.transaction()?;
    change(&transaction)?;
    Ok(transaction.commit()?)
}

/// Gives free pages back to the file system. In slices, since each page that moves takes room in SQLite's own log first.
fn give_back_space(db: &Connection) -> Result<()> {
    let free_pages = || db.pragma_query_value(None, "freelist_count", |row| row.get::<_, u64>(0));
    for _ in 0..free_pages()?.div_ceil(256) {
        db.query_row("PRAGMA wal_checkpoint(RESTART)", [], |_| Ok(()))?;
        db.prepare_cached("PRAGMA incremental_vacuum(256)")?.query_map([], |_| Ok(()))?.try_for_each(|step| step)?;
    }
    Ok(db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?)
}

/// Encodes each entry anew, in one commit.
fn migrate_from_protocol_2(db: &mut Connection) -> Result<()> {
    let transaction = db.transaction()?;
    let positions: Vec<u64> = {
        let mut statement = transaction.prepare("SELECT position FROM entries")?;
        statement.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?
    };
    for position in positions {
        let stored: Vec<u8> =
            transaction.query_row("SELECT entry FROM entries WHERE position = ?", [position], |row| row.get(0))?;
        let mut entry: LogEntry = codec::decode(&stored).map_err(io::Error::from)?;
        let EntryPayload::Normal(sealed) = &mut entry.payload else { continue };
        let record: Record = protocol_2::decode(|| codec::decode(&sealed.0)).map_err(io::Error::from)?;
        sealed.0 = Arc::new(codec::encode(&record).map_err(io::Error::from)?.into());
        let row = (codec::encode(&entry).map_err(io::Error::from)?, position);
        execute(&transaction, "UPDATE entries SET entry = ? WHERE position = ?", row)?;
    }
    transaction.pragma_update(None, "user_version", VERSION)?;
    Ok(transaction.commit()?)
}

impl Log {
    /// A server has it from when it is first one of several.
    pub fn file(folder: &Path) -> PathBuf {
        folder.join(FILE)
    }

    /// What it takes on the disk.
    pub fn bytes(folder: &Path) -> u64 {
        [FILE, WAL_FILE].iter().filter_map(|name| folder.join(name).metadata().ok()).map(|file| file.len()).sum()
    }

    pub fn create(location: &Location, identity: RaftIdentity) -> Result<()> {
        let (name, flags) = ("raft.new", OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE);
        for leftover in [name, "raft.new-journal", WAL_FILE, "raft.db-shm"] {
            let _ = std::fs::remove_file(location.folder().join(leftover));
        }
        let db = Location::connect_to(location.handle(), name, flags)?;
        db.execute_batch(&format!(
            "PRAGMA auto_vacuum = INCREMENTAL;
             CREATE TABLE entries (position INTEGER PRIMARY KEY, entry BLOB NOT NULL) STRICT;
             CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
             PRAGMA user_version = {VERSION}"
        ))?;
        set(&db, "seat", identity)?;
        drop(db);
        std::fs::rename(location.folder().join(name), Self::file(location.folder()))?;
        Ok(File::sync_all(location.handle())?)
    }

    pub fn open(location: &Location) -> Result<(Self, RaftIdentity)> {
        let connect = || Location::connect_to(location.handle(), FILE, OpenFlags::SQLITE_OPEN_READ_WRITE);
        wal::check(&location.folder().join(WAL_FILE))?;
        let mut db = connect()?;
        let protocol: u16 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if protocol != VERSION && protocol != 2 {
            let advice =
                if protocol > VERSION { "use a newer dunlin" } else { "no release of dunlin has written that" };
            let cause = format!("it is of protocol {protocol}, and this dunlin speaks {VERSION}; {advice}");
            return Err(io::Error::other(cause).into());
        }
        db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864")?;
        if protocol == 2 {
            migrate_from_protocol_2(&mut db)?;
        }
        // A log of protocol 2 cannot shrink until it has been rebuilt, which takes room for a copy.
        if db.pragma_query_value(None, "auto_vacuum", |row| row.get::<_, u8>(0))? == 0
            && let Err(error) = db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        {
            tracing::warn!(%error, "cannot rebuild {FILE}, so it will not shrink; the next start tries again");
        }
        let identity = get(&db, "seat")?.ok_or(io::Error::other("it names no server"))?;
        let (vote, purged) = (get(&db, "vote")?, get(&db, "purged")?);
        let state = State { reader: connect()?, recent: VecDeque::new(), recent_bytes: 0, vote, purged };
        let (writer, works) = mpsc::channel::<Work>();
        std::thread::Builder::new()
            .name("raft-log".into())
            .spawn(move || works.into_iter().for_each(|work| work(&mut db)))?;
        Ok((Self { state: Arc::new(Mutex::new(state)), writer, room: Arc::new(Room::new(location)) }, identity))
    }

    /// It has taken part in nothing yet.
    pub fn is_new(&self) -> bool {
        self.state().vote.is_none()
    }

    /// Whether this server has ever been a full member.
    pub fn was_admitted(&self) -> Result<bool> {
        Ok(get(&self.state().reader, "admitted")?.unwrap_or(false))
    }

    pub async fn note_admission(&self) -> io::Result<()> {
        self.write_and_wait(|db| set(db, "admitted", true)).await
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    /// After the writes that are under way.
    pub fn shrink(&self) {
        let work = |db: &mut Connection| {
            if let Err(error) = give_back_space(db) {
                tracing::debug!(%error, "cannot shrink the log");
            }
        };
        let _ = self.writer.send(Box::new(work));
    }

    /// Writes are done in order, each in one commit. A follower waits for room on the disk.
    fn write(
        &self,
        change: impl Fn(&Connection) -> Result<()> + Send + 'static,
        then: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        let (state, room) = (self.state.clone(), self.room.clone());
        let work = move |db: &mut Connection| {
            let mut written = commit(db, &change);
            while let Err(error) = &written
                && error.may_pass()
                && room.may_wait()
            {
                if !room.is_short() {
                    tracing::error!(%error, "cannot write {FILE}; trying again until it works");
                }
                room.note_lack();
                std::thread::sleep(RETRY_AFTER);
                // A purge that would free room may be queued behind this write.
                let purged = locked(&state).purged;
                let _ = give_back_space(db);
                let _ = purged.map(|upto| commit(db, &|db| delete_upto(db, upto)));
                written = commit(db, &change);
            }
            then(written.map_err(|error| io::Error::other(format!("cannot write {FILE}: {error}"))))
        };
        self.writer.send(Box::new(work)).map_err(|_| io::Error::other("the log's writer has ended"))
    }

    async fn write_and_wait(&self, change: impl Fn(&Connection) -> Result<()> + Send + 'static) -> io::Result<()> {
        let (done, result) = oneshot::channel();
        self.write(change, |written| drop(done.send(written)))?;
        result.await.map_err(io::Error::other)?
    }

    /// Stops after the entry that exceeds `budget`.
    fn read(&self, from: u64, end: u64, budget: usize) -> Result<Vec<LogEntry>> {
        let state = self.state();
        let (from, end) = (from.max(state.purged.map_or(0, |id| id.index + 1)), end.min(i64::MAX as u64));
        let in_memory = state.recent.front().map_or(u64::MAX, |first| first.log_id.index);
        let (mut entries, mut bytes) = (Vec::new(), 0);
        if from < in_memory.min(end) {
            let sql = "SELECT entry FROM entries WHERE position >= ? AND position < ? ORDER BY position";
            let mut statement = state.reader.prepare_cached(sql)?;
            let mut rows = statement.query([from, in_memory.min(end)])?;
            while bytes <= budget
                && let Some(row) = rows.next()?
            {
                bytes += size(entries.push_mut(codec::decode(&row.get::<_, Vec<u8>>(0)?).map_err(io::Error::from)?));
            }
        }
        let first = state.recent.partition_point(|entry| entry.log_id.index < from);
        for entry in state.recent.range(first..).take_while(|entry| entry.log_id.index < end) {
            if bytes > budget {
                break;
            }
            bytes += size(entries.push_mut(entry.clone()));
        }
        Ok(entries)
    }
}

impl State {
    fn forget_old(&mut self, written: u64) {
        while self.recent_bytes > RECENT_BYTES
            && let Some(old) = self.recent.pop_front_if(|entry| entry.log_id.index <= written)
        {
            self.recent_bytes -= size(&old);
        }
    }
}

impl RaftLogReader<Servers> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<LogEntry>> {
        let from = match range.start_bound() {
            Bound::Included(&index) => index,
            Bound::Excluded(index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index.saturating_add(1),
            Bound::Excluded(&index) => index,
            Bound::Unbounded => u64::MAX,
        };
        self.read(from, end, usize::MAX).map_err(io::Error::other)
    }

    async fn limited_get_log_entries(&mut self, from: u64, end: u64) -> io::Result<Vec<LogEntry>> {
        self.read(from, end, CALL_BYTES).map_err(io::Error::other)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Servers>>> {
        Ok(self.state().vote)
    }
}

impl RaftLogStorage<Servers> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Servers>> {
        let (purged, last) = {
            let state = self.state();
            let stored = state.reader.query_row("SELECT max(position) FROM entries", [], |row| row.get(0));
            (state.purged, state.recent.back().map(|entry| entry.log_id.index).or(stored.map_err(io::Error::other)?))
        };
        let last = self.read(last.unwrap_or(0), u64::MAX, 0).map_err(io::Error::other)?.pop();
        Ok(LogState { last_purged_log_id: purged, last_log_id: last.map(|entry| entry.log_id).or(purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, &vote: &VoteOf<Servers>) -> io::Result<()> {
        self.write_and_wait(move |db| set(db, "vote", vote)).await.map(|()| self.state().vote = Some(vote))
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Servers>) -> io::Result<()>
    where
        I: IntoIterator<Item = LogEntry> + Send,
    {
        let (entries, log) = (Vec::from_iter(entries), self.clone());
        let (last, mut state) = (entries.last().map_or(0, |entry| entry.log_id.index), self.state());
        let bytes = entries.iter().map(size).sum::<usize>();
        state.recent_bytes += bytes;
        let room = self.room.clone();
        state.recent.extend(entries.iter().cloned());
        let insert = move |db: &Connection| {
            room.check_for_entries(bytes as u64)?;
            entries.iter().try_for_each(|entry| {
                let row = (entry.log_id.index, codec::encode(entry).map_err(io::Error::from)?);
                execute(db, "INSERT OR REPLACE INTO entries VALUES (?, ?)", row).map(drop)
            })
        };
        self.write(insert, move |written| flushed.io_completed(written.map(|()| log.state().forget_old(last))))
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Servers>>) -> io::Result<()> {
        let from = last.map_or(0, |id| id.index + 1);
        // From the end, so that a reader meanwhile finds no hole.
        {
            let mut state = self.state();
            while let Some(entry) = state.recent.pop_back_if(|entry| entry.log_id.index >= from) {
                state.recent_bytes -= size(&entry);
            }
        }
        self.write_and_wait(move |db| execute(db, "DELETE FROM entries WHERE position >= ?", [from]).map(drop)).await
    }

    /// Nothing waits for the disk: later writes come after this one, and entries that outlast a crash do no harm.
    async fn purge(&mut self, upto: LogIdOf<Servers>) -> io::Result<()> {
        let mut state = self.state();
        state.purged = Some(upto);
        while let Some(entry) = state.recent.pop_front_if(|entry| entry.log_id.index <= upto.index) {
            state.recent_bytes -= size(&entry);
        }
        self.write(
            move |db| delete_upto(db, upto),
            |written| drop(written.inspect_err(|error| tracing::warn!(%error, "cannot shorten the log"))),
        )
    }
}
