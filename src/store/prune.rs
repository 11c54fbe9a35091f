//! Removing history. A pruned job vanishes in one commit; its rows are then swept away in slices, each a short commit.

use rusqlite::Connection;

use super::apply::execute;
use super::{Reader, Result};
use crate::model::ids::JobId;
use crate::model::policy::Scope;
use crate::model::time::Timestamp;

/// What one sweep deletes, in rows. A row of output may hold several pages, and each job costs some look-ups.
const PURGE_ROWS: usize = 2000;
const OUTPUT_ROW_COST: usize = 8;
const JOB_COST: usize = 16;
/// What one sweep gives back to the file system.
const VACUUM: &str = "PRAGMA incremental_vacuum(128)";

/// Deletes a job's first rows, by a column that orders them.
macro_rules! delete_first {
    ($table:literal, $order:literal) => {
        concat!(
            "DELETE FROM ",
            $table,
            " WHERE job = ?1 AND ",
            $order,
            " <= coalesce((SELECT ",
            $order,
            " FROM ",
            $table,
            " WHERE job = ?1 ORDER BY ",
            $order,
            " LIMIT 1 OFFSET ?2), 9223372036854775807)"
        )
    };
}

const OUTPUT: (&str, usize) = (delete_first!("output", "id"), OUTPUT_ROW_COST);
const RECORDS: [(&str, usize); 4] = [
    (delete_first!("output_gaps", "task_index"), 1),
    (delete_first!("steps", "task_index"), 1),
    (delete_first!("allocations", "fence"), 1),
    (delete_first!("task_runs", "first"), 1),
];

pub(super) fn mark(db: &Connection, job: JobId, output_only: bool) -> Result<usize> {
    super::usage::add_to_output_total(db, job, 0, -1)?;
    if output_only {
        execute(db, "UPDATE job_records SET prunings = prunings + 1, output_bytes = 0 WHERE id = ?", [job])?;
    } else {
        let sql = "INSERT INTO newest_pruned SELECT user, id FROM job_records WHERE id = ?
                   ON CONFLICT DO UPDATE SET job = max(job, excluded.job)";
        execute(db, sql, [job])?;
        execute(db, "DELETE FROM job_records WHERE id = ?", [job])?;
        super::graph::forget(db, job)?;
        super::rows::let_go(db, job)?;
        execute(db, "DELETE FROM notices WHERE job = ?", [job])?;
        execute(db, "DELETE FROM staged WHERE job = ?", [job])?;
    }
    execute(db, "INSERT OR REPLACE INTO pruned VALUES (?, ?)", (job, output_only))
}

/// Goes through `jobs` until the slice is used up.
pub(super) fn purge(db: &Connection, jobs: &[JobId]) -> Result<usize> {
    let mut budget = PURGE_ROWS;
    'jobs: for job in jobs {
        let output_only: bool = db
            .prepare_cached("SELECT total(output_only) > 0 FROM pruned WHERE job = ?")?
            .query_row([job], |row| row.get(0))?;
        for (sql, cost) in [OUTPUT].iter().chain(if output_only { &[] } else { &RECORDS[..] }) {
            let allowed = budget / cost;
            let deleted = execute(db, sql, (job, allowed))?;
            if deleted > allowed {
                break 'jobs;
            }
            budget -= deleted * cost;
        }
        if !output_only {
            super::specs::delete(db, *job)?;
        }
        execute(db, "DELETE FROM pruned WHERE job = ?", [job])?;
        let Some(left) = budget.checked_sub(JOB_COST) else { break };
        budget = left;
    }
    // It frees one page for each step.
    Ok(db.prepare_cached(VACUUM)?.query_map([], |_| Ok(()))?.count())
}

impl Reader {
    /// Up to `limit` finished jobs that ended before `before` and come after `after`, by end and then id.
    pub fn jobs_ended_before(
        &self,
        before: Timestamp,
        after: (Timestamp, JobId),
        limit: usize,
    ) -> Result<Vec<(Timestamp, JobId)>> {
        let sql = "SELECT finished_at, id FROM job_records INDEXED BY jobs_by_end
                   WHERE finished_at < ?1 AND finished_at >= ?2 AND (finished_at > ?2 OR id > ?3) ORDER BY finished_at, id LIMIT ?4";
        self.all(sql, (before, after.0, after.1, limit), |row| row.try_into())
    }

    pub fn has_output(&self, job: JobId) -> Result<bool> {
        Ok(self.first("SELECT 1 FROM output WHERE job = ?", [job], |_| Ok(()))?.is_some()
            && !self.is_being_pruned(job)?)
    }

    /// The finished jobs of a user, an account or a partition that have the most captured output.
    pub fn largest_outputs(&self, scope: &Scope, limit: usize) -> Result<Vec<JobId>> {
        let (column, name) = match scope {
            Scope::User(name) => ("user", name),
            Scope::Account(name) => ("account", name),
            Scope::Partition(name) => ("partition", name),
            Scope::Licence(_) => return Ok(Vec::new()),
        };
        let sql = format!(
            "SELECT id FROM job_records WHERE {column} = ? AND output_bytes > 0 AND finished_at NOT NULL
             ORDER BY output_bytes DESC LIMIT ?"
        );
        self.all(&sql, (name, limit), |row| row.get(0))
    }

    /// How often the job's output has been pruned, or None if the job itself has.
    pub fn prunings(&self, job: JobId) -> Result<Option<u64>> {
        self.first("SELECT prunings FROM job_records WHERE id = ?", [job], |row| row.get(0))
    }

    pub fn is_being_pruned(&self, job: JobId) -> Result<bool> {
        Ok(self.first("SELECT 1 FROM pruned WHERE job = ?", [job], |_| Ok(()))?.is_some())
    }

    /// The jobs for the next sweep, or None if it has nothing to do.
    pub fn next_purge(&self) -> Result<Option<Vec<JobId>>> {
        let jobs =
            self.all("SELECT job FROM pruned ORDER BY job LIMIT ?", [PURGE_ROWS / JOB_COST], |row| row.get(0))?;
        let free_pages: Option<u64> = self.first("PRAGMA freelist_count", [], |row| row.get(0))?;
        Ok(Some(jobs).filter(|jobs| !jobs.is_empty() || free_pages > Some(128)))
    }
}
