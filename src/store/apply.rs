//! Applies a batch: the store's only writer. It decides nothing, and reads no clock.

use rusqlite::{CachedStatement, Connection, Params, params};

use super::columns::Json;
use super::{Result, Writer, prune};
use crate::messages::batch::{Batch, Change, Counters, StepKey};
use crate::messages::node::Content;
use crate::model::ids::{Digest, Fence, JobId};
use crate::model::node::NodeRecord;
use crate::model::outcome::Outcome;
use crate::model::resources::Resources;
use crate::model::spec::JobDefinition;
use crate::model::task_map::Run;

/// A step that ends without word from its node keeps the start that is on record.
const END_STEP: &str = "
    INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        finished_at = excluded.finished_at, reason = excluded.reason, exit_code = excluded.exit_code,
        signal = excluded.signal, error = excluded.error, cpu_micros = excluded.cpu_micros, peak_mem = excluded.peak_mem";

impl Writer {
    /// When this returns, the batch is on disk. On an error none of it is.
    pub fn apply(&mut self, batch: &Batch) -> Result<()> {
        let connection = &self.connection;
        let result = execute(connection, "BEGIN IMMEDIATE", []).and_then(|_| {
            write(connection, batch)?;
            execute(connection, "COMMIT", [])
        });
        if result.is_err() && !connection.is_autocommit() {
            execute(connection, "ROLLBACK", [])?;
        }
        result.map(drop)
    }
}

pub(super) fn execute(connection: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    Ok(connection.prepare_cached(sql)?.execute(params)?)
}

fn write(db: &Connection, batch: &Batch) -> Result<()> {
    let Counters { epoch, sequence, job, node, fence, chunk } = batch.counters;
    let sql = "UPDATE counters SET epoch = ?1, sequence = ?2, job = ?3, node = ?4, fence = ?5, chunk = ?6
               WHERE epoch <= ?1 AND sequence = ?2 - 1";
    if execute(db, sql, [epoch, sequence, job, node, fence, chunk])? != 1 {
        return Err(std::io::Error::other(format!("batch {sequence} of epoch {epoch} is out of sequence")).into());
    }
    // The one statement that runs for every task is looked up once.
    let mut end_step = db.prepare_cached(END_STEP)?;
    batch.changes.iter().try_for_each(|change| write_change(db, &mut end_step, change).map(drop))
}

fn write_change(db: &Connection, end_step: &mut CachedStatement, change: &Change) -> Result<usize> {
    match change {
        Change::Submitted { job, key } => write_job(db, job, key.as_deref()),
        Change::Progress { job, counts: n, started_at, finished_at } => {
            // Naming finished_at rewrites its index entry, so it is set only when it changes.
            let sql = "UPDATE job_records SET finished_at = ?2 WHERE id = ?1 AND finished_at IS NOT ?2";
            execute(db, sql, (job, finished_at))?;
            execute(
                db,
                "UPDATE job_records SET state = ?, started_at = ?, waiting = ?, held = ?, running = ?, succeeded = ?,
                     failed = ?, cancelled = ? WHERE id = ?",
                (n.state(), started_at, n.waiting, n.held, n.running, n.succeeded, n.failed, n.cancelled, job),
            )
        }
        Change::Run { job, run: Some(run), .. } => write_run(db, *job, run),
        Change::Run { job, first, run: None } => {
            execute(db, "DELETE FROM task_runs WHERE job = ? AND first = ?", (job, first))
        }
        Change::Allocation { job, fence, shares } => shares.iter().enumerate().try_fold(0, |_, (rank, share)| {
            let values = (job, fence, rank, &share.node, share.resources.cpus, share.resources.mem);
            execute(db, "INSERT INTO allocations VALUES (?, ?, ?, ?, ?, ?)", values)
        }),
        Change::StepStarted { step, fence, at } => execute(
            db,
            "INSERT INTO steps (job, task_index, attempt, step, fence, started_at) VALUES (?, ?, ?, ?, ?, ?)",
            (step.job, step.index, step.attempt, step.step, fence, at),
        ),
        Change::StepEnded { step, fence, outcome } => write_end(end_step, step, *fence, outcome),
        Change::Output { id, step, stream, offset, content } => {
            let (segment, position, data) = match content {
                Content::Bytes(bytes) => (None, None, Some(bytes)),
                Content::Filed { segment, position, .. } => (Some(segment), Some(position), None),
            };
            let StepKey { job, index, attempt, step } = step;
            let values = (id, job, index, attempt, step, stream, offset, content.length(), segment, position, data);
            execute(db, "INSERT OR IGNORE INTO output VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        }
        Change::Pruned { job, output_only } => prune::mark(db, *job, *output_only),
        Change::Sweep(jobs) => prune::sweep(db, jobs),
        Change::Node(record) => write_node(db, record),
        Change::NodeForgotten(id) => execute(db, "DELETE FROM node_records WHERE id = ?", [id]),
        Change::Credential { digest, kind, created_at } => {
            execute(db, "INSERT INTO credentials VALUES (?, ?, ?)", (digest, kind, created_at))
        }
    }
}

fn write_job(db: &Connection, job: &JobDefinition, key: Option<&str>) -> Result<usize> {
    let variables = &job.environment.0.0;
    let (digest, Resources { cpus, mem }) = (Digest::of(variables), job.spec.resources);
    execute(db, "INSERT OR IGNORE INTO environments (digest, variables) VALUES (?, ?)", (digest, variables))?;
    execute(
        db,
        "INSERT INTO specs VALUES (?, ?, (SELECT id FROM environments WHERE digest = ?), ?)",
        (job.id, job.revision, digest, Json(&job.spec)),
    )?;
    execute(
        db,
        "INSERT INTO job_records (id, name, uid, user, submit_key, revision, cpus, mem, state, submitted_at)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'waiting', ?)",
        (job.id, &job.spec.name, job.owner.uid, &job.owner.name, key, job.revision, cpus, mem, job.submitted_at),
    )
}

fn write_run(db: &Connection, job: JobId, run: &Run) -> Result<usize> {
    let (tries, placed) = (run.standing.tries, run.standing.placement());
    let (node, fence, order) = (placed.map(|p| p.node), placed.map(|p| p.fence), placed.and_then(|p| p.order));
    let state = run.standing.state();
    execute(
        db,
        "INSERT OR REPLACE INTO task_runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (job, run.span.start, run.count(), state, tries.attempts, tries.failures, tries.losses, node, fence, order),
    )
}

fn write_end(statement: &mut CachedStatement, step: &StepKey, fence: Fence, outcome: &Outcome) -> Result<usize> {
    let StepKey { job, index, attempt, step } = step;
    let Outcome { started_at, finished_at, reason, exit_code, signal, error, usage, .. } = outcome;
    let (cpu, mem) = usage.map(|usage| (usage.cpu_micros, usage.peak_mem)).unzip();
    let values =
        (job, index, attempt, step, fence, started_at, finished_at, reason, exit_code, signal, error, cpu, mem);
    Ok(statement.execute(values)?)
}

fn write_node(db: &Connection, record: &NodeRecord) -> Result<usize> {
    let NodeRecord { id, spec, key, instance, presence, since, drain, removed, used, stuck_tasks } = record;
    // A node's name never changes, and leaving it out of the update spares its index a write.
    execute(
        db,
        "INSERT INTO node_records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18)
         ON CONFLICT DO UPDATE SET
             (state, cpus, mem, cpus_used, mem_used, stuck_tasks, gpus, resources, labels, simulated, key_digest,
              instance, presence, since, drain, removed)
           = (?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18)",
        params![
            id,
            spec.name,
            record.state(),
            spec.capacity.cpus,
            spec.capacity.mem,
            used.cpus,
            used.mem,
            stuck_tasks,
            spec.gpus,
            Json(&spec.resources),
            Json(&spec.labels),
            spec.simulated,
            key,
            instance,
            presence,
            since,
            drain,
            removed,
        ],
    )
}
