//! Gaps in captured output: what a task has printed and the store does not have, as after a restore from a backup.

use rusqlite::{Connection, OptionalExtension};

use super::apply::execute;
use super::{Reader, Result};
use crate::messages::batch::StepKey;
use crate::model::ids::JobId;
use crate::model::spec::Stream;
use crate::model::target::Selection;

pub struct Gap {
    pub index: u32,
    pub stream: Stream,
    pub offset: u64,
    /// None where the attempt was lost, and may have printed more.
    pub length: Option<u64>,
}

/// Where the stream's stored output ends.
pub(super) fn stored_length(db: &Connection, step: &StepKey, stream: Stream) -> Result<u64> {
    let sql = "SELECT offset + length FROM output WHERE job = ? AND stream = ? AND task_index = ? AND attempt = ? AND step = ?
               ORDER BY offset DESC LIMIT 1";
    let key = (step.job, stream, step.index, step.attempt, step.step);
    Ok(db.prepare_cached(sql)?.query_row(key, |row| row.get(0)).optional()?.unwrap_or(0))
}

/// The stream has reached `reached` on its node, and `stored` here. Records the difference, if there may be any.
pub(super) fn note(
    db: &Connection,
    step: &StepKey,
    stream: Stream,
    stored: u64,
    reached: Option<u64>,
) -> Result<usize> {
    if reached.is_some_and(|reached| reached <= stored) {
        return Ok(0);
    }
    let length = reached.map(|reached| (reached - stored).min(i64::MAX as u64));
    let values = (step.job, step.index, step.attempt, stream, stored, length);
    execute(db, "INSERT OR REPLACE INTO output_gaps VALUES (?, ?, ?, ?, ?, ?)", values)
}

/// The attempt's node has come back with it, and will send the rest.
pub(super) fn forget_lost_end(db: &Connection, step: &StepKey) -> Result<usize> {
    let sql = "DELETE FROM output_gaps WHERE job = ? AND task_index = ? AND attempt = ? AND length IS NULL";
    execute(db, sql, (step.job, step.index, step.attempt))
}

impl Reader {
    /// Whether a prune may have taken output of this attempt of the selected tasks, or with None of their last. Only a task
    /// that has printed since, in a retry, is known to be whole.
    pub fn has_pruned_output(&self, selection: &Selection, attempt: Option<u32>) -> Result<bool> {
        let job = selection.job;
        if self.prunings(job)? == Some(0) {
            return Ok(false);
        }
        let Some(spec) = self.spec(job)?.filter(|_| self.is_being_pruned(job).is_ok_and(|is| !is)) else {
            return Ok(true);
        };
        let sql = "SELECT 1 FROM steps AS s WHERE job = ?1 AND task_index BETWEEN ?2 AND ?3
                   AND attempt = coalesce(?4, (SELECT max(attempt) FROM steps WHERE job = ?1 AND task_index = s.task_index))
                   AND NOT EXISTS (SELECT 1 FROM output WHERE job = ?1 AND stream IN (1, 2) AND task_index = s.task_index
                                   AND attempt = s.attempt)";
        for span in selection.positions.clone().unwrap_or_else(|| vec![spec.array.all()]) {
            let (first, last) = (spec.array.index_at(span.start), spec.array.index_at(span.end - 1));
            if self.first(sql, (job, first, last, attempt), |_| Ok(()))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Calls `wanted` on the gaps of this attempt of each task, or with None of its last, and returns the first that passes.
    pub fn first_gap(
        &self,
        job: JobId,
        attempt: Option<u32>,
        mut wanted: impl FnMut(&Gap) -> Result<bool>,
    ) -> Result<Option<Gap>> {
        let sql = "SELECT task_index, stream, offset, length FROM output_gaps AS gap WHERE job = ?1
                   AND attempt = coalesce(?2, (SELECT max(attempt) FROM steps WHERE job = ?1 AND task_index = gap.task_index))";
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query((job, attempt))?;
        while let Some(row) = rows.next()? {
            let (index, stream, offset, length) = row.try_into()?;
            let gap = Gap { index, stream, offset, length };
            if wanted(&gap)? {
                return Ok(Some(gap));
            }
        }
        Ok(None)
    }
}
