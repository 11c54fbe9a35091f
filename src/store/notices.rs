//! `--on-end` commands that are due, or have failed.

use rusqlite::Connection;

use super::apply::execute;
use super::{Reader, Result};
use crate::model::ids::JobId;
use crate::model::time::Timestamp;

pub(super) fn write(
    db: &Connection,
    job: JobId,
    ended: Timestamp,
    result: Option<&std::result::Result<(), String>>,
) -> Result<usize> {
    match result {
        None => execute(db, "INSERT OR REPLACE INTO notices VALUES (?, ?, NULL)", (job, ended)),
        Some(Ok(())) => execute(db, "DELETE FROM notices WHERE job = ? AND ended = ?", (job, ended)),
        Some(Err(failure)) => {
            execute(db, "UPDATE notices SET failure = ? WHERE job = ? AND ended = ?", (failure, job, ended))
        }
    }
}

impl Reader {
    /// The first few of each user.
    pub fn due_notices(&self, each: usize) -> Result<Vec<(JobId, Timestamp)>> {
        let sql =
            "SELECT job, ended FROM (SELECT job, ended, row_number() OVER (PARTITION BY user ORDER BY job) AS place
                   FROM notices CROSS JOIN job_records ON id = job WHERE failure IS NULL) WHERE place <= ?";
        self.all(sql, [each], |row| row.try_into())
    }

    pub fn is_notice_due(&self, job: JobId) -> Result<bool> {
        Ok(self.first("SELECT 1 FROM notices WHERE job = ? AND failure IS NULL", [job], |_| Ok(()))?.is_some())
    }

    pub fn notice_failure(&self, job: JobId) -> Result<Option<String>> {
        Ok(self.first("SELECT failure FROM notices WHERE job = ?", [job], |row| row.get(0))?.flatten())
    }
}
