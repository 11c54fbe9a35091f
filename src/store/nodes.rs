//! Reading nodes.

use std::time::Duration;

use rusqlite::Row;

use super::columns::Json;
use super::{PAGE_ROWS, Reader, Result};
use crate::messages::monitoring::NodeLoad;
use crate::messages::views::NodeTask;
use crate::messages::wire::client::NodeQuery;
use crate::model::features::Features;
use crate::model::ids::{JobId, NodeId};
use crate::model::need::Amount;
use crate::model::node::{NodeRecord, NodeSpec};
use crate::model::resources::Resources;

macro_rules! select_nodes {
    ($rest:literal) => {
        concat!(
            "SELECT name, cpus, mem, gpus, resources, labels, simulated, id, key_digest, instance, presence, since, drain,
                 removed, cpus_used, mem_used, seat, lease_ms, ailment, bench, stuck, enforcement, pins_cpus,
                token_digest, window, reserved_for, unprivileged, facts, confines_gpus, gpus_used, resources_used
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

    pub fn node_page(&self, query: &NodeQuery) -> Result<Vec<NodeRecord>> {
        let sql = select_nodes!(
            "WHERE name > ?1 AND NOT removed AND instr(name, ?2) AND (?3 = '' OR instr(?3, state)) ORDER BY name LIMIT ?4"
        );
        let states = query.states.iter().map(|state| state.name()).collect::<Vec<_>>().join(",");
        self.all(sql, (&query.after, &query.search, states, query.limit.min(PAGE_ROWS)), node_record)
    }

    /// One page, in order of name.
    pub fn node_loads(&self, after: &str) -> Result<Vec<NodeLoad>> {
        let sql = "SELECT name, state, cpus, cpus_used FROM node_records WHERE name > ? AND NOT removed ORDER BY name LIMIT ?";
        self.all(sql, (after, PAGE_ROWS), |row| {
            let (name, state, cpus, cpus_used) = row.try_into()?;
            Ok(NodeLoad { name, state, cpus, cpus_used })
        })
    }

    pub fn tasks_running_on(&self, node: NodeId) -> Result<Vec<NodeTask>> {
        let sql = "SELECT id FROM job_records INDEXED BY running_jobs WHERE running > 0
            AND EXISTS (SELECT 1 FROM task_runs WHERE job = id AND node = ? AND state = 'running')";
        let (mut jobs, followed) =
            (self.all(sql, [node], |row| row.get::<_, JobId>(0))?, self.followed_by(node, None)?);
        jobs.extend(followed.iter().map(|(job, _)| job));
        jobs.sort_unstable();
        jobs.dedup();
        let mut tasks = Vec::new();
        for job in jobs {
            let Some((view, spec)) = self.job(job)?.zip(self.spec(job)?) else { continue };
            let mut running = self.running_tasks(job, &spec.array, Some(node))?;
            if spec.width() > 1 {
                let all = self.running_tasks(job, &spec.array, None)?;
                running.extend(all.into_iter().filter(|task| followed.contains(&(job, task.fence))));
            }
            tasks.extend(running.into_iter().map(|task| NodeTask {
                job,
                name: view.name.clone(),
                user: view.user.clone(),
                index: spec.array.index_at(task.position),
                started_at: Some(task.started_at),
            }));
        }
        Ok(tasks)
    }

    /// Whether the node has been granted a task of this user's, and has not given it up.
    pub fn hosts_user(&self, node: NodeId, user: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM job_records CROSS JOIN task_runs ON job = id
            WHERE finished_at IS NULL AND user = ? AND node = ? AND lapsed IS NULL";
        Ok(self.first(sql, (user, node), |_| Ok(()))?.is_some() || !self.followed_by(node, Some(user))?.is_empty())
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
            unprivileged: row.get(26)?,
            facts: row.get::<_, Json<_>>(27)?.0,
            confines_gpus: row.get(28)?,
            // It says these two again whenever it joins.
            expires_at: None,
            features: Features::default(),
        },
        id: row.get(7)?,
        key: row.get(8)?,
        instance: row.get(9)?,
        presence: row.get(10)?,
        since: row.get(11)?,
        drain: row.get(12)?,
        removed: row.get(13)?,
        used: Amount {
            resources: Resources { cpus: row.get(14)?, mem: row.get(15)? },
            gpus: row.get::<_, Json<_>>(29)?.0,
            counted: row.get::<_, Json<_>>(30)?.0,
        },
        token: row.get(23)?,
        window: row.get::<_, Option<Json<_>>>(24)?.map(|Json(window)| window),
        reserved_for: row.get(25)?,
        lock_id: row.get(16)?,
        lease: Duration::from_millis(row.get(17)?),
        health_failure: row.get(18)?,
        bench: row.get(19)?,
        stuck: row.get::<_, Json<_>>(20)?.0,
    })
}
