//! The rows of sweeps. They are written ahead of their job, and are *loose* while no job has them.

use std::ops::Range;

use rusqlite::Connection;

use super::apply::execute;
use super::{Reader, Result};
use crate::messages::views::TaskView;
use crate::model::ids::{JobId, Position};
use crate::model::spec::JobSpec;
use crate::model::sweep::{Sweep, cells};
use crate::model::text::OsText;

const DELETED_AT_ONCE: usize = 1000;

pub(super) fn write(db: &Connection, sweep: i64, first: u32, rows: &[OsText]) -> Result<usize> {
    execute(db, "INSERT OR IGNORE INTO sweeps (id) VALUES (?)", [sweep])?;
    let mut insert = db.prepare_cached("INSERT INTO sweep_rows VALUES (?, ?, ?)")?;
    rows.iter().zip(first..).map(|(row, number)| Ok(insert.execute((sweep, number, &row.0))?)).sum()
}

pub(super) fn claim(db: &Connection, sweep: i64, job: JobId) -> Result<usize> {
    execute(db, "UPDATE sweeps SET job = ? WHERE id = ?", (job, sweep))
}

pub(super) fn let_go(db: &Connection, job: JobId) -> Result<usize> {
    execute(db, "UPDATE sweeps SET job = NULL WHERE job = ?", [job])
}

/// One slice, and only if they are still loose.
pub(super) fn delete(db: &Connection, sweep: i64) -> Result<usize> {
    let sql = "DELETE FROM sweep_rows WHERE sweep = (SELECT id FROM sweeps WHERE id = ?1 AND job IS NULL)
               AND number > (SELECT max(number) FROM sweep_rows WHERE sweep = ?1) - ?2";
    execute(db, sql, (sweep, DELETED_AT_ONCE))?;
    execute(db, "DELETE FROM sweeps WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM sweep_rows WHERE sweep = ?1)", [sweep])
}

impl Reader {
    /// Those of the tasks in `span`.
    pub fn rows(&self, spec: &JobSpec, span: Range<Position>) -> Result<Vec<(Position, OsText)>> {
        let Some(sweep) = spec.sweep.as_ref().map(|sweep| sweep.stored.id) else { return Ok(Vec::new()) };
        let offset = spec.row_offset();
        let mut rows = Vec::with_capacity(span.len());
        for part in spec.array.parts_of(span.clone()) {
            let sql =
                "SELECT cells FROM sweep_rows WHERE sweep = ?1 AND number BETWEEN ?2 AND ?3 AND (number - ?2) % ?4 = 0
                       ORDER BY number";
            rows.extend(
                self.all(sql, (sweep, part.start + offset, part.end + offset, part.step), |row| {
                    row.get(0).map(OsText)
                })?,
            );
        }
        Ok(span.zip(rows).collect())
    }

    pub fn add_values(&self, sweep: &Sweep, row_offset: u32, tasks: &mut [TaskView]) -> Result<()> {
        for task in tasks {
            let sql = "SELECT cells FROM sweep_rows WHERE sweep = ? AND number = ?";
            let Some(row) =
                self.first(sql, (sweep.stored.id, task.index + row_offset), |row| row.get(0).map(OsText))?
            else {
                continue;
            };
            let mut cells = cells(&row).map(|cell| String::from_utf8_lossy(cell).into_owned());
            if sweep.columns.is_empty() {
                task.item = cells.next();
            } else {
                task.row = Some(sweep.columns.iter().cloned().zip(cells).collect());
            }
        }
        Ok(())
    }

    pub fn loose_sweeps(&self) -> Result<Vec<i64>> {
        self.all("SELECT id FROM sweeps WHERE job IS NULL", [], |row| row.get(0))
    }
}
