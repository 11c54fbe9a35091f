//! Reading nodes, and the credentials that let them in.

use std::time::Duration;

use rusqlite::Row;

use super::columns::Json;
use super::{PAGE_ROWS, Reader, Result};
use crate::messages::hello::TokenKind;
use crate::messages::views::{NodeTask, NodeTotals};
use crate::model::ids::{Digest, JobId, NodeId};
use crate::model::node::{NodeRecord, NodeSpec, NodeState};
use crate::model::resources::Resources;

macro_rules! select_nodes {
    ($rest:literal) => {
        concat!(
            "SELECT name, cpus, mem, gpus, resources, labels, simulated, id, key_digest, instance, presence, since, drain,
                 removed, cpus_used, mem_used, seat, lease_ms, ailment, bench, stuck, enforcement, pins_cpus
             FROM node_records ",
            $rest
        )
    };
}

impl Reader {
    pub fn node(&self, name: &str) -> Result<Option<NodeRecord>> {
        self.first(select_nodes!("WHERE name = ? AND NOT removed"), [name], node_record)
    }

    /// One page, in order of name.
    pub fn nodes(&self, after: &str) -> Result<Vec<NodeRecord>> {
        self.all(select_nodes!("WHERE name > ? AND NOT removed ORDER BY name LIMIT ?"), (after, PAGE_ROWS), node_record)
    }

    pub(super) fn node_records(&self) -> Result<Vec<NodeRecord>> {
        self.all(select_nodes!(""), [], node_record)
    }

    pub fn node_totals(&self) -> Result<NodeTotals> {
        let sql = "SELECT state, count(*), sum(cpus), sum(cpus_used), total(mem), total(mem_used), sum(stuck_tasks)
                   FROM node_records WHERE NOT removed GROUP BY state";
        let groups: Vec<(NodeState, u64, u64, u64, f64, f64, u64)> = self.all(sql, [], |row| row.try_into())?;
        let mut totals = NodeTotals::default();
        for (state, count, cpus, cpus_used, mem, mem_used, stuck_tasks) in groups {
            totals.stuck_tasks += stuck_tasks;
            totals.states.insert(state, count);
            if state != NodeState::Lost {
                totals.cpus += cpus;
                totals.cpus_used += cpus_used;
                totals.mem = totals.mem.saturating_add(mem as u64);
                totals.mem_used = totals.mem_used.saturating_add(mem_used as u64);
            }
        }
        Ok(totals)
    }

    pub fn tasks_running_on(&self, node: NodeId) -> Result<Vec<NodeTask>> {
        let sql = "SELECT id, name, first, count, attempts FROM job_records CROSS JOIN task_runs ON job = id
                   WHERE finished_at IS NULL AND running > 0 AND node = ? AND task_runs.state = 'running' ORDER BY id, first";
        let runs: Vec<(JobId, String, u32, u32, u32)> = self.all(sql, [node], |row| row.try_into())?;
        let mut tasks = Vec::new();
        for runs in runs.chunk_by(|a, b| a.0 == b.0) {
            let Some(spec) = self.spec(runs[0].0)? else { continue };
            for (job, name, first, count, attempt) in runs {
                for index in (*first..first + count).map(|position| spec.array.index_at(position)) {
                    let sql =
                        "SELECT started_at FROM steps WHERE job = ? AND task_index = ? AND attempt = ? AND step = 0";
                    let started_at = self.first(sql, (job, index, attempt), |row| row.get(0))?;
                    tasks.push(NodeTask { job: *job, name: name.clone(), index, started_at });
                }
            }
        }
        Ok(tasks)
    }

    pub fn credential(&self, digest: Digest) -> Result<Option<TokenKind>> {
        self.first("SELECT kind FROM credentials WHERE digest = ?", [digest], |row| row.get(0))
    }
}

fn node_record(row: &Row) -> rusqlite::Result<NodeRecord> {
    let (name, cpus, mem, gpus, Json(resources), Json(labels), simulated) = row.try_into()?;
    Ok(NodeRecord {
        spec: NodeSpec {
            name,
            capacity: Resources { cpus, mem },
            gpus,
            resources,
            labels,
            simulated,
            enforcement: row.get(21)?,
            confines_cpus: row.get(22)?,
        },
        id: row.get(7)?,
        key: row.get(8)?,
        instance: row.get(9)?,
        presence: row.get(10)?,
        since: row.get(11)?,
        drain: row.get(12)?,
        removed: row.get(13)?,
        used: Resources { cpus: row.get(14)?, mem: row.get(15)? },
        seat: row.get(16)?,
        lease: Duration::from_millis(row.get(17)?),
        ailment: row.get(18)?,
        bench: row.get(19)?,
        stuck: row.get::<_, Json<_>>(20)?.0,
    })
}
