//! The log of events. It commits with the changes that it tells of, so a cursor outlasts a crash.

use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock};

use rusqlite::params;
use rusqlite::types::Null;

use super::statements::{BulkInsert, Statements};
use super::{Reader, Result};
use crate::messages::monitoring::{EventKind, EventView};
use crate::model::ids::JobId;
use crate::model::limits::EVENTS_KEPT;
use crate::model::time::Timestamp;

const TRIM_EVERY: i64 = 1000;
/// One read looks at this many, since most may be other users'.
const SCANNED: u64 = 10_000;

pub(super) struct NewEvent {
    pub kind: EventKind,
    /// None for a node.
    pub job: Option<JobId>,
    /// The job's user, or the node's name.
    pub subject: Arc<str>,
}

static INSERT: LazyLock<BulkInsert> = LazyLock::new(|| BulkInsert::new("events", 5));

pub(super) fn write(sql: &mut Statements, at: Timestamp, events: &[NewEvent]) -> Result<()> {
    sql.insert_all(&INSERT, events.iter(), |event, row| {
        row(params![Null, at, event.kind, event.job, &*event.subject])
    })?;
    if !events.is_empty() {
        let newest = sql.db.last_insert_rowid();
        let trim_point = newest - newest % TRIM_EVERY;
        if trim_point > newest - events.len() as i64 {
            sql.execute("DELETE FROM events WHERE id <= ?", [trim_point - EVENTS_KEPT as i64])?;
        }
    }
    Ok(())
}

impl Reader {
    /// Those after which nothing is missing.
    pub fn event_cursors(&self) -> Result<RangeInclusive<u64>> {
        let sql = "SELECT coalesce((SELECT min(id) - 1 FROM events), 0), coalesce((SELECT max(id) FROM events), 0)";
        Ok(self.first(sql, [], |row| Ok(row.get(0)?..=row.get(1)?))?.unwrap_or(0..=0))
    }

    /// The cursor after which up to `count` events are left for this viewer.
    pub fn cursor_before_latest(&self, count: u32, viewer: Option<&str>) -> Result<u64> {
        let kept = self.event_cursors()?;
        let sql = "SELECT id FROM events WHERE job IS NULL OR subject = coalesce(?, subject) ORDER BY id DESC LIMIT 1 OFFSET ?";
        let from_end = (count > 0).then(|| self.first(sql, (viewer, count), |row| row.get(0))).transpose()?;
        Ok(from_end.map_or(*kept.end(), |found| found.unwrap_or(*kept.start())))
    }

    /// Moves `after` on, up to `newest`. With a `viewer`, other users' jobs are left out.
    pub fn events(&self, after: &mut u64, newest: u64, viewer: Option<&str>, limit: usize) -> Result<Vec<EventView>> {
        let sql =
            "SELECT events.id, at, kind, job, name, subject FROM events LEFT JOIN job_records ON job_records.id = job
                   WHERE events.id > ? AND events.id <= ? AND (job IS NULL OR subject = coalesce(?, subject))
                   ORDER BY events.id LIMIT ?";
        let until = newest.min(*after + SCANNED);
        let page = self.all(sql, (*after, until, viewer, limit), |row| {
            let (cursor, at, kind, job, name, subject): (_, _, _, Option<JobId>, _, String) = row.try_into()?;
            let (user, node) = if job.is_some() { (Some(subject), None) } else { (None, Some(subject)) };
            Ok(EventView { cursor, at, kind, job, name, user, node })
        })?;
        *after = page.last().filter(|_| page.len() == limit).map_or(until, |last| last.cursor);
        Ok(page)
    }
}
