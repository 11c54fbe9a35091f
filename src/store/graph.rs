//! Dependencies between jobs, and the names of flows.

use std::collections::btree_map::Entry;
use std::sync::Arc;

use rusqlite::Connection;

use super::apply::execute;
use super::{Reader, Result};
use crate::model::dependency::{Dependency, Ending, Endings};
use crate::model::ids::{JobId, Position};
use crate::model::spec::JobDefinition;
use crate::model::task_map::TaskMap;
use crate::model::time::Timestamp;

pub(super) fn write_dependencies(db: &Connection, job: &JobDefinition) -> Result<usize> {
    let write = |parent: JobId| execute(db, "INSERT OR IGNORE INTO dependencies VALUES (?, ?)", (parent, job.id));
    job.spec.after.iter().map(|dependency| write(dependency.job)).sum()
}

/// For a job whose record has been deleted. A flow's name goes with its last job.
pub(super) fn forget(db: &Connection, job: JobId) -> Result<usize> {
    execute(db, "DELETE FROM dependencies WHERE job = ?", [job])?;
    let sql = "DELETE FROM flows WHERE first = (SELECT max(first) FROM flows WHERE first <= ?)
               AND NOT EXISTS (SELECT 1 FROM job_records WHERE id BETWEEN first AND last)";
    execute(db, sql, [job])
}

impl Reader {
    /// `known` spares reading again what an earlier call has read.
    pub fn endings(&self, after: &[Dependency], known: &mut Endings) -> Result<Endings> {
        let mut endings = Endings::new();
        for &Dependency { job, .. } in after {
            let ending = match known.entry(job) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(new) => match self.job(job)? {
                    Some(view) if view.finished_at.is_none() => continue,
                    Some(_) => {
                        let tasks = TaskMap::from_stored(self.ranges(job, 0..Position::MAX, &[], u32::MAX as usize)?);
                        new.insert(self.spec(job)?.map(|spec| Arc::new(Ending::new(&spec, tasks)))).clone()
                    }
                    None => None,
                },
            };
            endings.insert(job, ending);
        }
        Ok(endings)
    }

    /// Those of this user, or of any.
    pub fn dependants(&self, parent: JobId, user: Option<&str>) -> Result<Vec<JobId>> {
        let sql = "SELECT job FROM dependencies CROSS JOIN job_records ON id = job WHERE parent = ? AND user = coalesce(?, user)";
        self.all(sql, (parent, user), |row| row.get(0))
    }

    /// While there is one, the parent must not be pruned.
    pub fn unfinished_dependant(&self, parent: JobId) -> Result<Option<JobId>> {
        let sql =
            "SELECT job FROM dependencies CROSS JOIN job_records ON id = job WHERE parent = ? AND finished_at IS NULL";
        self.first(sql, [parent], |row| row.get(0))
    }

    /// The earliest end among the jobs that have an unfinished dependant.
    pub fn oldest_needed_end(&self) -> Result<Option<Timestamp>> {
        let sql = "SELECT min(p.finished_at) FROM job_records c CROSS JOIN dependencies d ON d.job = c.id
                   CROSS JOIN job_records p ON p.id = d.parent WHERE c.finished_at IS NULL";
        Ok(self.first(sql, [], |row| row.get(0))?.flatten())
    }

    /// Whether a dependency has cancelled tasks of it.
    pub fn has_abandoned(&self, job: JobId) -> Result<bool> {
        let sql = "SELECT 1 FROM task_runs WHERE job = ? AND dependent AND state = 'cancelled'";
        Ok(self.first(sql, [job], |_| Ok(()))?.is_some())
    }

    /// The first and last job of the user's newest flow of that name.
    pub fn flow(&self, user: &str, name: &str) -> Result<Option<(JobId, JobId)>> {
        self.first("SELECT first, last FROM flows WHERE user = ? AND name = ?", (user, name), |row| row.try_into())
    }

    pub fn has_unfinished_between(&self, first: JobId, last: JobId) -> Result<bool> {
        let sql = "SELECT 1 FROM job_records WHERE finished_at IS NULL AND id BETWEEN ? AND ?";
        Ok(self.first(sql, (first, last), |_| Ok(()))?.is_some())
    }
}
