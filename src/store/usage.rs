//! What users have used, and what they are capped at.

use std::collections::BTreeMap;

use rusqlite::Connection;

use super::apply::execute;
use super::columns::Json;
use super::{Reader, Result};
use crate::messages::views::UsageView;
use crate::model::ids::JobId;
use crate::model::need::Gpus;
use crate::model::policy::{Limits, QuotaSubject};
use crate::model::resources::Resources;
use crate::model::time::Timestamp;
use crate::model::usage::{Association, Balance, Load, UsageRecord};

/// Keys cannot be NULL.
fn key(name: &Option<String>) -> &str {
    name.as_deref().unwrap_or_default()
}

fn unless_empty(name: String) -> Option<String> {
    Some(name).filter(|name| !name.is_empty())
}

pub(super) fn write_entry(db: &Connection, association: &Association, entry: &UsageRecord) -> Result<usize> {
    let sql = "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE SET
        first_at = min(first_at, ?4), last_at = max(last_at, ?5), attempts = attempts + ?6,
        cpu_seconds = cpu_seconds + ?7, mem_seconds = mem_seconds + ?8, gpu_seconds = gpu_seconds + ?9";
    let (UsageRecord { from, to, attempts, usage: Load { cpus, mem, gpus } }, hour) = (entry, entry.hour());
    execute(db, sql, (hour, key(&association.user), key(&association.account), from, to, attempts, cpus, mem, gpus))
}

pub(super) fn write_balance(db: &Connection, Balance { association, usage, at }: &Balance) -> Result<usize> {
    let values = (key(&association.account), key(&association.user), at, usage.cpus, usage.mem, usage.gpus);
    execute(db, "INSERT OR REPLACE INTO balances VALUES (?, ?, ?, ?, ?, ?)", values)
}

pub(super) fn write_cap(db: &Connection, user: &str, cap: &Limits) -> Result<usize> {
    if cap.0.is_empty() {
        return execute(db, "DELETE FROM caps WHERE user = ?", [user]);
    }
    execute(db, "INSERT OR REPLACE INTO caps VALUES (?, ?)", (user, Json(cap)))
}

/// Adds these bytes, and this multiple of those that the job has, to the total that the job counts in.
pub(super) fn add_to_output_total(db: &Connection, job: JobId, bytes: u64, multiple: i64) -> Result<usize> {
    let sql = "INSERT INTO output_totals
        SELECT user, coalesce(account, ''), coalesce(partition, ''), ?2 + ?3 * output_bytes FROM job_records WHERE id = ?1
        ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes";
    execute(db, sql, (job, bytes, multiple))
}

impl Reader {
    pub(super) fn balances(&self) -> Result<Vec<Balance>> {
        self.all("SELECT * FROM balances", [], |row| {
            let (account, user, at, cpus, mem, gpus) = row.try_into()?;
            let association = Association { account: unless_empty(account), user: unless_empty(user) };
            Ok(Balance { association, at, usage: Load { cpus, mem, gpus } })
        })
    }

    pub(super) fn caps(&self) -> Result<BTreeMap<String, Limits>> {
        let caps = self.all("SELECT * FROM caps", [], |row| Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0)))?;
        Ok(caps.into_iter().collect())
    }

    pub(super) fn output_totals(&self) -> Result<Vec<(QuotaSubject, u64)>> {
        self.all("SELECT * FROM output_totals WHERE bytes > 0", [], |row| {
            let (user, account, partition, bytes) = row.try_into()?;
            Ok((QuotaSubject { user, account: unless_empty(account), partition: unless_empty(partition) }, bytes))
        })
    }

    /// Whom the job's captured output counts against, and its bytes.
    pub fn output_of(&self, job: JobId) -> Result<Option<(QuotaSubject, u64)>> {
        self.first("SELECT user, account, partition, output_bytes FROM job_records WHERE id = ?", [job], |row| {
            let (user, account, partition, bytes) = row.try_into()?;
            Ok((QuotaSubject { user, account, partition }, bytes))
        })
    }

    /// The largest first. Running tasks count until `now`. Of the hour that `since` falls in, a part counts, as if the use
    /// had been even.
    pub fn usage(&self, since: Timestamp, now: Timestamp, by_account: bool) -> Result<Vec<UsageView>> {
        let sql = "SELECT iif(?2, account, user) AS name, round(total(attempts * part)), total(cpu_seconds * part),
                total(mem_seconds * part), total(gpu_seconds * part)
            FROM (SELECT *, iif(first_at >= ?1, 1.0, 1.0 * (last_at - ?1) / (last_at - first_at)) AS part
                FROM usage WHERE hour >= ?1 / 3600000000 AND last_at >= ?1)
            GROUP BY name";
        let ended = self.all(sql, (since, by_account), |row| {
            let (name, attempts, cpus, mem, gpus): (String, f64, _, _, _) = row.try_into()?;
            Ok((name, (attempts as u64, Load { cpus, mem, gpus })))
        })?;
        let mut totals: BTreeMap<String, (u64, Load)> = ended.into_iter().collect();
        let sql = "SELECT id, iif(?, coalesce(account, ''), user), gpus FROM job_records WHERE running > 0";
        for (job, name, gpus) in self.all(sql, [by_account], |row| <(JobId, String, u32)>::try_from(row))? {
            let Some(spec) = self.spec(job)? else { continue };
            let (_, total) = totals.entry(name).or_default();
            for task in self.running_tasks(job, &spec.array, None)? {
                let sql = "SELECT cpus, mem, coalesce(json_array_length(gpus), 0) FROM allocations WHERE job = ? AND fence = ?";
                let seconds = now.since(task.started_at.max(since)).as_secs_f64();
                for (cpus, mem, devices) in
                    self.all(sql, (job, task.fence), |row| <(u64, u64, usize)>::try_from(row))?
                {
                    *total =
                        total.plus(Load::new(Resources { cpus, mem }, Gpus(gpus).on_devices(devices)).times(seconds));
                }
            }
        }
        let view = |(name, (attempts, load)): (String, (u64, Load))| {
            let (user, account) = if by_account { (None, unless_empty(name)) } else { (Some(name), None) };
            UsageView {
                user,
                account,
                attempts,
                cpu_seconds: load.cpus,
                mem_byte_seconds: load.mem,
                gpu_seconds: load.gpus,
            }
        };
        let mut views: Vec<UsageView> = totals.into_iter().map(view).collect();
        views.sort_by(|a, b| b.cpu_seconds.total_cmp(&a.cpu_seconds));
        Ok(views)
    }
}
