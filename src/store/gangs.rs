//! Attempts with several nodes, while they last.

use std::collections::BTreeMap;

use rusqlite::Connection;

use super::apply::execute;
use super::columns::Json;
use super::{Reader, Result};
use crate::model::gang::GangAllocation;
use crate::model::ids::{Fence, JobId, NodeId};

pub(super) fn write(db: &Connection, job: JobId, fence: Fence, gang: Option<&GangAllocation>) -> Result<usize> {
    match gang {
        Some(gang) => execute(db, "INSERT OR REPLACE INTO crews VALUES (?, ?, ?)", (job, fence, Json(gang))),
        None => execute(db, "DELETE FROM crews WHERE job = ? AND fence = ?", (job, fence)),
    }
}

impl Reader {
    pub(super) fn gangs(&self, job: JobId) -> Result<BTreeMap<Fence, GangAllocation>> {
        let gang = |row: &rusqlite::Row| row.try_into().map(|(fence, Json(gang))| (fence, gang));
        Ok(self.all("SELECT fence, crew FROM crews WHERE job = ?", [job], gang)?.into_iter().collect())
    }

    /// The attempts that the node is a part of, without leading them: of this user, or of any.
    pub(super) fn followed_by(&self, node: NodeId, user: Option<&str>) -> Result<Vec<(JobId, Fence)>> {
        let sql =
            "SELECT job, fence, crew FROM crews CROSS JOIN job_records ON id = job WHERE user = coalesce(?, user)";
        let gangs: Vec<(JobId, Fence, Json<GangAllocation>)> = self.all(sql, [user], |row| row.try_into())?;
        let own = gangs.into_iter().filter(|(.., Json(gang))| gang.lead() != node && gang.remaining.contains(&node));
        Ok(own.map(|(job, fence, _)| (job, fence)).collect())
    }

    /// Those of the task's latest attempt.
    pub fn nodes_of(&self, job: JobId, index: u32) -> Result<Vec<String>> {
        let sql = "SELECT node FROM allocations WHERE job = ?1 AND fence =
                   (SELECT fence FROM steps WHERE job = ?1 AND task_index = ?2 ORDER BY attempt DESC) ORDER BY rank";
        self.all(sql, (job, index), |row| row.get(0))
    }
}
