//! `--on-end` commands that are due, or have failed.

use rusqlite::Connection;

use super::apply::execute;
use super::{Reader, Result};
use crate::model::ids::JobId;

pub(super) fn write(db: &Connection, job: JobId, result: Option<&std::result::Result<(), String>>) -> Result<usize> {
    match result {
        None => execute(db, "INSERT OR REPLACE INTO notices VALUES (?, NULL)", [job]),
        Some(Ok(())) => execute(db, "DELETE FROM notices WHERE job = ?", [job]),
        Some(Err(failure)) => execute(db, "UPDATE notices SET failure = ? WHERE job = ?", (failure, job)),
    }
}

impl Reader {
    /// The first few of each user.
    pub fn due_notices(&self, each: usize) -> Result<Vec<JobId>> {
        let sql = "SELECT job FROM (SELECT job, row_number() OVER (PARTITION BY user ORDER BY job) AS place
                   FROM notices CROSS JOIN job_records ON id = job WHERE failure IS NULL) WHERE place <= ?";
        self.all(sql, [each], |row| row.get(0))
    }

    pub fn notice_failure(&self, job: JobId) -> Result<Option<String>> {
        Ok(self.first("SELECT failure FROM notices WHERE job = ?", [job], |row| row.get(0))?.flatten())
    }
}
