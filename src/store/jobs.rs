//! Reading jobs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rusqlite::Row;

use super::columns::{Json, state_filter};
use super::{Reader, Result};
use crate::messages::batch::StoredJob;
use crate::messages::client::JobFilter;
use crate::messages::views::{JobView, QueueTotals};
use crate::model::ids::{JobId, Position};
use crate::model::resources::{Frontier, Resources};
use crate::model::spec::{Environment, JobDefinition, JobSpec, User};
use crate::model::state::{Counts, State};
use crate::model::task_map::TaskMap;
use crate::model::text::OsText;

/// A listing is read, and sent, in pages of this many rows, so that none holds a read transaction for long.
pub const PAGE_ROWS: usize = 1000;
/// A page of rows that can be long ends once it holds this much.
pub const PAGE_BYTES: usize = 1 << 20;

macro_rules! select_jobs {
    ($rest:literal) => {
        concat!(
            "SELECT waiting, held, running, succeeded, failed, cancelled, id, name, user, submitted_at, started_at,
                 finished_at, avoids, prunings > 0 FROM job_records ",
            $rest
        )
    };
}

macro_rules! select_definitions {
    ($rest:literal) => {
        concat!(
            "SELECT id, job_records.revision, uid, user, submitted_at, started_at, environment, spec, avoids NOT NULL
             FROM job_records JOIN specs ON job = id AND specs.revision = job_records.revision ",
            $rest
        )
    };
}

impl Reader {
    pub fn job(&self, id: JobId) -> Result<Option<JobView>> {
        self.first(select_jobs!("WHERE id = ?"), [id], job_view)
    }

    pub fn spec(&self, id: JobId) -> Result<Option<JobSpec>> {
        let sql = "SELECT spec FROM specs WHERE job = ? ORDER BY revision DESC";
        self.first(sql, [id], |row| row.get(0).map(|Json(spec)| spec))
    }

    /// One page, in order of id.
    pub fn jobs(&self, filter: &JobFilter, after: JobId) -> Result<Vec<JobView>> {
        let wants_finished = filter.finished_too || filter.states.iter().any(|state| state.is_final());
        let sql = match filter.finished_since {
            Some(_) => select_jobs!(
                "INDEXED BY jobs_by_end WHERE finished_at >= ?5
                 AND id > ?1 AND instr(?2, state) AND user = coalesce(?3, user) ORDER BY id LIMIT ?4"
            ),
            None if wants_finished => select_jobs!(
                "WHERE ?5 IS NULL AND id > ?1 AND instr(?2, state) AND user = coalesce(?3, user) ORDER BY id LIMIT ?4"
            ),
            None => select_jobs!(
                "INDEXED BY jobs_by_end WHERE finished_at IS ?5
                 AND id > ?1 AND instr(?2, state) AND user = coalesce(?3, user) ORDER BY id LIMIT ?4"
            ),
        };
        self.all(sql, (after, state_filter(&filter.states), &filter.user, PAGE_ROWS, filter.finished_since), job_view)
    }

    pub fn job_ids_between(&self, first: JobId, last: JobId, name: Option<&str>) -> Result<Vec<JobId>> {
        let sql = "SELECT id FROM job_records WHERE id BETWEEN ? AND ? AND name = coalesce(?, name) ORDER BY id";
        self.all(sql, (first, last, name), |row| row.get(0))
    }

    pub fn unfinished_job_ids(&self, uid: u32, name: Option<&str>) -> Result<Vec<JobId>> {
        let sql =
            "SELECT id FROM job_records WHERE finished_at IS NULL AND uid = ? AND name = coalesce(?, name) ORDER BY id";
        self.all(sql, (uid, name), |row| row.get(0))
    }

    pub fn last_job_id(&self, uid: u32) -> Result<Option<JobId>> {
        let kept = self.first("SELECT id FROM job_records WHERE uid = ? ORDER BY id DESC", [uid], |row| row.get(0))?;
        Ok(kept.max(self.first("SELECT job FROM newest_pruned WHERE uid = ?", [uid], |row| row.get(0))?))
    }

    pub fn job_id_by_key(&self, uid: u32, key: &str) -> Result<Option<JobId>> {
        self.first("SELECT id FROM job_records WHERE uid = ? AND submit_key = ?", (uid, key), |row| row.get(0))
    }

    /// Only for a submit that is repeated, so it needs no index: such a job is among the newest.
    pub fn job_id_by_nonce(&self, nonce: i64) -> Result<Option<JobId>> {
        let sql =
            "SELECT id FROM job_records WHERE id > (SELECT job - 2000000 FROM counters) AND nonce = ? ORDER BY id DESC";
        self.first(sql, [nonce], |row| row.get(0))
    }

    pub fn queue_totals(&self) -> Result<QueueTotals> {
        let sql = "SELECT sum(waiting), sum(held), sum(running), sum(succeeded), sum(failed), sum(cancelled), count(*)
                   FROM job_records WHERE finished_at IS NULL HAVING count(*) > 0";
        Ok(self.first(sql, [], |row| Ok(QueueTotals { tasks: counts(row)?, jobs: row.get(6)? }))?.unwrap_or_default())
    }

    /// The jobs with waiting tasks that no known node could fit: how many, and the first.
    pub fn unfit_jobs(&self) -> Result<Option<(u64, JobId)>> {
        let shape = |row: &Row| Ok(Resources { cpus: row.get(0)?, mem: row.get(1)? });
        let nodes = self.all("SELECT cpus, max(mem) FROM node_records WHERE NOT removed GROUP BY cpus", [], shape)?;
        let largest: Frontier = nodes.into_iter().collect();
        let sql = "SELECT cpus, mem, id FROM job_records WHERE finished_at IS NULL AND waiting > 0 ORDER BY id";
        let waiting = self.all(sql, [], |row| Ok((shape(row)?, row.get(2)?)))?;
        let mut unfit = waiting.into_iter().filter(|(shape, _)| !largest.covers(*shape));
        Ok(unfit.next().map(|(_, first)| (1 + unfit.count() as u64, first)))
    }

    /// None unless the job has finished with something to retry.
    pub fn retriable_job(&self, id: JobId) -> Result<Option<StoredJob>> {
        let sql = select_definitions!("WHERE id = ? AND finished_at IS NOT NULL AND state != 'succeeded'");
        Ok(self.stored_jobs(sql, [id])?.pop())
    }

    pub(super) fn unfinished_jobs(&self) -> Result<Vec<StoredJob>> {
        self.stored_jobs(select_definitions!("WHERE finished_at IS NULL ORDER BY id"), [])
    }

    fn stored_jobs(&self, sql: &str, params: impl rusqlite::Params) -> Result<Vec<StoredJob>> {
        let mut environments: HashMap<i64, Arc<Environment>> = HashMap::new();
        let mut jobs = Vec::new();
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query(params)?;
        while let Some(row) = rows.next()? {
            let (id, revision, uid, name, submitted_at, started_at, environment, Json(spec), avoided_nodes) =
                row.try_into()?;
            let environment = match environments.entry(environment) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(new) => {
                    let mut read = self.connection.prepare_cached("SELECT variables FROM environments WHERE id = ?")?;
                    let variables = read.query_row([environment], |row| row.get(0))?;
                    new.insert(Arc::new(Environment(OsText(variables)))).clone()
                }
            };
            let definition = JobDefinition { id, revision, owner: User { uid, name }, submitted_at, spec, environment };
            let tasks = TaskMap::from_stored(self.runs(id, 0..Position::MAX, &[], u32::MAX as usize)?);
            jobs.push(StoredJob { definition: Arc::new(definition), started_at, tasks, avoided_nodes });
        }
        Ok(jobs)
    }
}

/// From the first columns, which follow the order of `State::ALL`.
fn counts(row: &Row) -> rusqlite::Result<Counts> {
    let mut counts = Counts::default();
    for (column, state) in State::ALL.iter().enumerate() {
        counts.add(*state, row.get(column)?);
    }
    Ok(counts)
}

fn job_view(row: &Row) -> rusqlite::Result<JobView> {
    let tasks = counts(row)?;
    Ok(JobView {
        id: row.get(6)?,
        name: row.get(7)?,
        user: row.get(8)?,
        state: tasks.state(),
        submitted_at: row.get(9)?,
        started_at: row.get(10)?,
        finished_at: row.get(11)?,
        tasks,
        output_pruned: row.get(13)?,
        avoids: row.get::<_, Option<Json<_>>>(12)?.map(|Json(nodes)| nodes).unwrap_or_default(),
    })
}
