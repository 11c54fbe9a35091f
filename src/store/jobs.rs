//! Reading jobs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rusqlite::Row;

use super::columns::{Json, state_filter};
use super::{Reader, Result, specs};
use crate::messages::batch::StoredJob;
use crate::messages::views::JobView;
use crate::messages::wire::client::{JobFilter, JobQuery};
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::dependency::Endings;
use crate::model::environment::Environment;
use crate::model::ids::{JobId, Position};
use crate::model::spec::{JobDefinition, JobSpec};
use crate::model::state::{Counts, State};
use crate::model::target::Jobs;
use crate::model::task_map::TaskMap;
use crate::model::text::OsText;

/// A listing is read, and sent, in pages of this many rows, so that none holds a read transaction for long.
pub const PAGE_ROWS: usize = 1000;
/// A page of rows that can be long ends once it holds this much.
pub const PAGE_BYTES: usize = 1 << 20;
/// A search looks at this many jobs for each page.
const SEARCHED: usize = 2000;

macro_rules! select_jobs {
    ($rest:literal) => {
        concat!(
            "SELECT waiting, held, running, succeeded, failed, cancelled, id, name, user, submitted_at, started_at,
                 finished_at, avoids, prunings > 0, account, partition, priority, state, revision FROM job_records ",
            $rest
        )
    };
}

macro_rules! select_definitions {
    ($rest:literal) => {
        concat!(
            "SELECT spec, (SELECT text FROM scripts WHERE scripts.id = script), id, job_records.revision, user, submitted_at,
                started_at, environment, avoids NOT NULL, admin_hold, output_bytes
             FROM job_records JOIN specs ON job = id AND specs.revision = job_records.revision ",
            $rest
        )
    };
}

impl Reader {
    pub fn job(&self, id: JobId) -> Result<Option<JobView>> {
        self.first(select_jobs!("WHERE id = ?"), [id], job_view)
    }

    /// Those that exist, each with the revision of its spec.
    pub fn these_jobs(&self, ids: Vec<JobId>) -> Result<Vec<(JobView, u32)>> {
        let sql = select_jobs!("WHERE id IN (SELECT value FROM json_each(?))");
        self.all(sql, [Json(ids)], |row| Ok((job_view(row)?, row.get(18)?)))
    }

    pub fn spec(&self, id: JobId) -> Result<Option<JobSpec>> {
        let sql = "SELECT spec, text FROM specs LEFT JOIN scripts ON id = script WHERE job = ? ORDER BY revision DESC";
        self.first(sql, [id], specs::read)
    }

    /// As it was submitted.
    pub fn first_spec(&self, id: JobId) -> Result<Option<JobSpec>> {
        let sql = "SELECT spec, text FROM specs LEFT JOIN scripts ON id = script WHERE job = ? ORDER BY revision";
        self.first(sql, [id], specs::read)
    }

    pub fn owner(&self, id: JobId) -> Result<Option<String>> {
        self.first("SELECT user FROM job_records WHERE id = ?", [id], |row| row.get(0))
    }

    /// One page, in order of id. With a `viewer`, the finished jobs of other users are left out.
    pub fn jobs(&self, filter: &JobFilter, viewer: Option<&str>, after: JobId) -> Result<Vec<JobView>> {
        let wants_finished = filter.finished_too || filter.states.iter().any(|state| state.is_final());
        let sql = match filter.finished_since {
            Some(_) => select_jobs!(
                "INDEXED BY jobs_by_end WHERE finished_at >= ?5
                 AND id > ?1 AND instr(?2, state) AND user = coalesce(?3, user)
                AND (finished_at IS NULL OR user = coalesce(?6, user)) ORDER BY id LIMIT ?4"
            ),
            None if wants_finished => select_jobs!(
                "WHERE ?5 IS NULL AND id > ?1 AND instr(?2, state) AND user = coalesce(?3, user)
                AND (finished_at IS NULL OR user = coalesce(?6, user)) ORDER BY id LIMIT ?4"
            ),
            None => select_jobs!(
                "INDEXED BY jobs_by_end WHERE finished_at IS ?5
                 AND id > ?1 AND instr(?2, state) AND user = coalesce(?3, user)
                AND (finished_at IS NULL OR user = coalesce(?6, user)) ORDER BY id LIMIT ?4"
            ),
        };
        self.all(
            sql,
            (after, state_filter(&filter.states), &filter.user, PAGE_ROWS, filter.finished_since, viewer),
            job_view,
        )
    }

    /// Also gives the job after which to go on, unless none is left.
    pub fn job_page(&self, query: &JobQuery, viewer: Option<&str>) -> Result<(Vec<JobView>, Option<JobId>)> {
        let wants_finished = query.finished_too || query.states.iter().any(|state| state.is_final());
        let scope = if wants_finished { "WHERE" } else { "INDEXED BY jobs_by_end WHERE finished_at IS NULL AND" };
        let (beyond, order, start) = if query.newest_first { ("<", "DESC", i64::MAX as u64) } else { (">", "", 0) };
        let mut scan = self.connection.prepare_cached(&format!(
            "SELECT id, instr(?2, state) AND user = coalesce(?3, user) AND (finished_at IS NULL OR user = coalesce(?4, user))
                 AND (?5 IS NULL OR name LIKE ?5 ESCAPE '\\' OR user LIKE ?5 ESCAPE '\\' OR id IS ?6)
             FROM job_records {scope} id {beyond} ?1 ORDER BY id {order}"
        ))?;
        let search = query.search.as_deref().map(str::trim);
        let pattern =
            search.map(|text| format!("%{}%", text.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_")));
        let after = query.after.map_or(start, |after| after.0.min(i64::MAX as u64));
        let id = search.and_then(|text| text.parse::<i64>().ok());
        let mut rows = scan.query((after, state_filter(&query.states), &query.user, viewer, pattern, id))?;
        let (mut page, mut last, mut looked_at) = (Vec::new(), None, 0);
        while let Some(row) = rows.next()? {
            if page.len() >= query.limit.clamp(1, PAGE_ROWS) || looked_at == SEARCHED {
                return Ok((page, last));
            }
            let (id, is_wanted): (JobId, bool) = row.try_into()?;
            page.extend(if is_wanted { self.job(id)? } else { None });
            (last, looked_at) = (Some(id), looked_at + 1);
        }
        Ok((page, None))
    }

    /// In order.
    pub fn compat_listing(&self, query: &CompatListingQuery, viewer: Option<&str>) -> Result<Vec<JobId>> {
        let among = |names: &'_ [String]| (!names.is_empty()).then(|| Json(names.to_vec()));
        let has_tasks =
            if query.states.is_empty() { "1".into() } else { state_filter(&query.states).replace(',', " + ") };
        let read = |scope: &str, first: JobId, last: JobId| {
            let sql = format!(
                "SELECT id FROM job_records {scope} AND (finished_at IS NULL OR finished_at >= ?3 AND user = coalesce(?4, user))
                 AND (?5 IS NULL OR user IN (SELECT value FROM json_each(?5))) AND (?6 IS NULL OR name IN (SELECT value FROM json_each(?6)))
                 AND {has_tasks} > 0"
            );
            self.all(&sql, (first, last, query.ended_since, viewer, among(&query.users), among(&query.names)), |row| {
                row.get::<_, JobId>(0)
            })
        };
        let mut ids = Vec::new();
        for target in &query.targets {
            if let Jobs::Ids(first, last) = target.jobs {
                ids.extend(read("WHERE id BETWEEN ?1 AND ?2", first, last)?);
            }
        }
        let scopes: &[&str] = match query.states == [State::Running] {
            _ if !query.targets.is_empty() => &[],
            true => &["running_jobs WHERE running > 0"],
            false => &["jobs_by_end WHERE finished_at IS NULL", "jobs_by_end WHERE finished_at >= ?3"],
        };
        for scope in scopes {
            ids.extend(read(&format!("INDEXED BY {scope} AND ?1 = ?2"), JobId(0), JobId(0))?);
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    pub fn job_ids_between(
        &self,
        first: JobId,
        last: JobId,
        name: Option<&str>,
        user: Option<&str>,
    ) -> Result<Vec<JobId>> {
        let sql = "SELECT id FROM job_records
            WHERE id BETWEEN ? AND ? AND name = coalesce(?, name) AND user = coalesce(?, user) ORDER BY id";
        self.all(sql, (first, last, name, user), |row| row.get(0))
    }

    pub fn unfinished_job_ids(&self, user: &str, name: Option<&str>) -> Result<Vec<JobId>> {
        let sql = "SELECT id FROM job_records WHERE finished_at IS NULL AND user = ? AND name = coalesce(?, name) ORDER BY id";
        self.all(sql, (user, name), |row| row.get(0))
    }

    pub fn last_job_id(&self, user: &str) -> Result<Option<JobId>> {
        let kept =
            self.first("SELECT id FROM job_records WHERE user = ? ORDER BY id DESC", [user], |row| row.get(0))?;
        Ok(kept.max(self.first("SELECT job FROM newest_pruned WHERE user = ?", [user], |row| row.get(0))?))
    }

    pub fn job_id_by_key(&self, user: &str, key: &str) -> Result<Option<JobId>> {
        self.first("SELECT id FROM job_records WHERE user = ? AND submit_key = ?", (user, key), |row| row.get(0))
    }

    /// Only for a submit that is repeated, so it needs no index: such a job is among the newest.
    pub fn job_id_by_nonce(&self, user: &str, nonce: i64) -> Result<Option<JobId>> {
        let sql = "SELECT id FROM job_records
            WHERE id > (SELECT job - 2000000 FROM counters) AND nonce = ? AND user = ? ORDER BY id DESC";
        self.first(sql, (nonce, user), |row| row.get(0))
    }

    /// None unless the job has finished with something to retry.
    pub fn retriable_job(&self, id: JobId) -> Result<Option<StoredJob>> {
        let sql = select_definitions!("WHERE id = ? AND finished_at IS NOT NULL AND failed + cancelled > 0");
        Ok(self.stored_jobs(sql, [id])?.pop())
    }

    pub fn environment(&self, id: JobId) -> Result<Option<Environment>> {
        let sql = "SELECT variables FROM specs CROSS JOIN environments ON id = environment WHERE job = ?";
        self.first(sql, [id], |row| Ok(Environment(OsText(row.get(0)?))))
    }

    pub(super) fn unfinished_jobs(&self) -> Result<Vec<StoredJob>> {
        self.stored_jobs(select_definitions!("WHERE finished_at IS NULL ORDER BY id"), [])
    }

    fn stored_jobs(&self, sql: &str, params: impl rusqlite::Params) -> Result<Vec<StoredJob>> {
        let mut environments: HashMap<i64, Arc<Environment>> = HashMap::new();
        let (mut jobs, mut endings) = (Vec::new(), Endings::new());
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query(params)?;
        while let Some(row) = rows.next()? {
            let (spec, id, revision, owner) = (specs::read(row)?, row.get(2)?, row.get(3)?, row.get(4)?);
            let (submitted_at, started_at, environment) = (row.get(5)?, row.get(6)?, row.get(7)?);
            let (avoided_nodes, admin_hold, output_bytes) = (row.get(8)?, row.get(9)?, row.get(10)?);
            let environment = match environments.entry(environment) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(new) => {
                    let mut read = self.connection.prepare_cached("SELECT variables FROM environments WHERE id = ?")?;
                    let variables = read.query_row([environment], |row| row.get(0))?;
                    new.insert(Arc::new(Environment(OsText(variables)))).clone()
                }
            };
            let definition = JobDefinition { id, revision, owner, submitted_at, spec, environment };
            let tasks = TaskMap::from_stored(self.ranges(id, 0..Position::MAX, &[], u32::MAX as usize)?);
            let running = if tasks.counts().running > 0 {
                self.running_tasks(id, &definition.spec.array, None)?
            } else {
                Vec::new()
            };
            let starts = running.into_iter().map(|task| (task.position, task.started_at)).collect();
            jobs.push(StoredJob {
                gangs: if definition.spec.width() > 1 { self.gangs(id)? } else { Default::default() },
                parents: self.endings(&definition.spec.after, &mut endings)?,
                definition: Arc::new(definition),
                started_at,
                tasks,
                avoided_nodes,
                admin_hold,
                output_bytes,
                starts,
            });
        }
        Ok(jobs)
    }
}

/// From the first columns, which follow the order of `State::ALL`.
pub(super) fn counts(row: &Row) -> rusqlite::Result<Counts> {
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
        state: row.get(17)?,
        submitted_at: row.get(9)?,
        started_at: row.get(10)?,
        finished_at: row.get(11)?,
        tasks,
        output_pruned: row.get(13)?,
        account: row.get(14)?,
        partition: row.get(15)?,
        priority: row.get(16)?,
        reason: None,
        avoids: row.get::<_, Option<Json<_>>>(12)?.map(|Json(nodes)| nodes).unwrap_or_default(),
    })
}
