//! Applies the log through the same [`Writer`] as a single server has.
//!
//! The log is what is synced. The store records how far it has come, and is synced only before the log is shortened.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership};
use rusqlite::{Connection, ErrorCode};

use super::{Image, Log, Room, blocking, files};
use crate::messages::wire::codec;
use crate::messages::wire::raft::{FileChange, Record, Servers};
use crate::model::locked;
use crate::store::apply::execute;
use crate::store::columns::Json;
use crate::store::{Location, Result, TotalsCache, Writer};

pub(super) const RETRY_AFTER: Duration = Duration::from_millis(250);

pub(super) type Applied = (Option<LogIdOf<Servers>>, StoredMembershipOf<Servers>);

#[derive(Clone)]
pub struct Machine {
    pub writer: Arc<Mutex<Writer>>,
    /// Since it was last read.
    pub applied_bytes: Arc<AtomicU64>,
    location: Location,
    room: Arc<Room>,
    applied: Applied,
    /// How far the store is known to be on disk.
    synced: Arc<Mutex<Option<SnapshotMetaOf<Servers>>>>,
}

pub(super) fn read_applied(db: &Connection) -> Result<Applied> {
    let stored: Option<Json<Applied>> = db.query_row("SELECT applied FROM counters", [], |row| row.get(0))?;
    Ok(stored.map(|applied| applied.0).unwrap_or_default())
}

fn write_applied(db: &Connection, applied: &Applied) -> Result<()> {
    execute(db, "UPDATE counters SET applied = ?", [Json(applied)]).map(drop)
}

impl Machine {
    /// Beside a new log, the store may be a copy from another cluster, whose place in the log means nothing.
    pub fn new(writer: Writer, location: Location, log: &Log) -> Result<Self> {
        if log.is_new() {
            write_applied(&writer.connection, &Applied::default())?;
        }
        writer.connection.execute_batch("PRAGMA synchronous = NORMAL")?;
        let applied = read_applied(&writer.connection)?;
        Ok(Self {
            writer: Arc::new(Mutex::new(writer)),
            applied_bytes: Arc::default(),
            location,
            room: log.room.clone(),
            applied,
            synced: Arc::default(),
        })
    }

    /// The inner error is of a batch that every server rejects alike.
    fn apply_one(&mut self, entry: &EntryOf<Servers>) -> Result<std::result::Result<(), String>> {
        let (mut writer, mut outcome) = (locked(&self.writer), Ok(()));
        self.applied.0 = Some(entry.log_id);
        match &entry.payload {
            // A new leader's first entry.
            EntryPayload::Blank => files::drop_uploads(&self.location)?,
            EntryPayload::Membership(members) => {
                self.applied.1 = StoredMembership::new(Some(entry.log_id), members.clone())
            }
            EntryPayload::Normal(sealed) => {
                self.applied_bytes.fetch_add(sealed.0.len() as u64, Ordering::Relaxed);
                match codec::decode(&sealed.0).map_err(io::Error::from)? {
                    Record::Files(change) if self.is_needless(entry.log_id.index, &change) => {}
                    Record::Files(change) => files::apply(&self.location, change)?,
                    Record::Batch(batch) => match writer.apply_with(&batch, |db| write_applied(db, &self.applied)) {
                        Err(error) if error.code() == Some(ErrorCode::ConstraintViolation) => {
                            outcome = Err(error.to_string())
                        }
                        applied => return applied.map(|()| writer.tend(&batch)).map(Ok),
                    },
                }
            }
        }
        write_applied(&writer.connection, &self.applied).map(|()| outcome)
    }

    fn is_needless(&self, entry: u64, change: &FileChange) -> bool {
        let FileChange::Output { job, segment, .. } = *change else { return false };
        let file = self.location.segments().path(job, segment);
        file.strip_prefix(self.location.folder()).is_ok_and(|file| self.room.is_deleted_later(entry, file))
    }

    /// Waits for room on the disk.
    fn apply_patiently(&mut self, entry: &EntryOf<Servers>) -> Result<std::result::Result<(), String>> {
        let mut has_said = false;
        loop {
            match self.apply_one(entry) {
                Err(error) if error.may_pass() => {
                    if !std::mem::replace(&mut has_said, true) {
                        tracing::error!(%error, "cannot apply the log; trying again until it works");
                    }
                    self.room.note_lack();
                    locked(&self.writer).make_room();
                    std::thread::sleep(RETRY_AFTER);
                }
                Err(error) => return Err(io::Error::other(self.location.explain(&error)).into()),
                applied => return applied,
            }
        }
    }

    fn snapshot(&self, meta: SnapshotMetaOf<Servers>) -> SnapshotOf<Servers, Image> {
        Snapshot { meta, snapshot: Image::Live(self.location.clone()) }
    }
}

impl RaftSnapshotBuilder<Servers> for Machine {
    type SnapshotData = Image;

    /// The store is its own snapshot. It is copied only for a server that needs it.
    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Servers, Image>> {
        let log = self.location.log();
        blocking(move || Ok(File::open(log)?.sync_data()?)).await?;
        let meta = SnapshotMeta { last_log_id: self.applied.0, last_membership: self.applied.1.clone() };
        locked(&self.synced).take_if(|synced| synced.last_log_id < meta.last_log_id);
        locked(&self.synced).get_or_insert(meta.clone());
        Ok(self.snapshot(meta))
    }
}

impl RaftStateMachine<Servers> for Machine {
    type SnapshotData = Image;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<Applied> {
        Ok(self.applied.clone())
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Servers>>> + Unpin + Send,
    {
        let (entries, mut machine): (Vec<_>, _) = (entries.try_collect().await?, self.clone());
        let applying = blocking(move || {
            for (entry, responder) in entries {
                let outcome = machine.apply_patiently(&entry)?;
                if let Some(responder) = responder {
                    responder.send(outcome);
                }
            }
            Ok(machine.applied)
        });
        applying.await.map(|applied| self.applied = applied)
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Servers>, image: Image) -> io::Result<()> {
        let machine = self.clone();
        let installing = blocking(move || {
            let mut writer = locked(&machine.writer);
            image.install(&machine.location, &mut writer.connection)?;
            writer.totals_cache = Some(TotalsCache::load(&writer.connection)?);
            writer.make_room();
            read_applied(&writer.connection)
        });
        self.applied = installing.await?;
        *locked(&self.synced) = Some(meta.clone());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Servers, Image>>> {
        Ok(locked(&self.synced).clone().map(|meta| self.snapshot(meta)))
    }
}
