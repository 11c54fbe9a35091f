//! Applies a batch: the store's only writer. It decides nothing, and reads no clock.

use rusqlite::{Connection, Params, params};

use super::attempts::NewAttempts;
use super::columns::Json;
use super::statements::Statements;
use super::totals_cache::{JobProgress, NodeChange, TotalsCache};
use super::{Result, Writer, gangs, gaps, graph, notices, prune, rows, specs, staged, usage};
use crate::messages::batch::{Batch, Change, Counters, StepKey};
use crate::messages::wire::hello::Credential;
use crate::messages::wire::node::Content;
use crate::model::ids::JobId;
use crate::model::node::NodeRecord;
use crate::model::resources::Resources;
use crate::model::spec::{JobDefinition, Stream};
use crate::model::task_map::{AttemptCounts, Phase, TaskRange};

impl Writer {
    /// When this returns, the batch is on disk. On an error none of it is.
    pub fn apply(&mut self, batch: &Batch) -> Result<()> {
        self.apply_with(batch, |_| Ok(()))
    }

    /// `also` is part of the same commit.
    pub(super) fn apply_with(&mut self, batch: &Batch, also: impl FnOnce(&Connection) -> Result<()>) -> Result<()> {
        let connection = &self.connection;
        let mut totals_cache = self.totals_cache.take().map_or_else(|| TotalsCache::load(connection), Ok)?;
        let result = execute(connection, "BEGIN IMMEDIATE", []).and_then(|_| {
            write(connection, &mut totals_cache, batch).and_then(|()| also(connection))?;
            execute(connection, "COMMIT", [])
        });
        if result.is_err() {
            self.abandon_transaction()?;
        }
        result.map(|_| self.totals_cache = Some(totals_cache))
    }

    pub fn abandon_transaction(&self) -> Result<()> {
        if self.connection.is_autocommit() { Ok(()) } else { execute(&self.connection, "ROLLBACK", []).map(drop) }
    }
}

pub(super) fn execute(connection: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    Ok(connection.prepare_cached(sql)?.execute(params)?)
}

fn write(db: &Connection, totals_cache: &mut TotalsCache, batch: &Batch) -> Result<()> {
    let Counters { epoch, sequence, job, node, fence, chunk } = batch.counters;
    let sql = "UPDATE counters SET epoch = ?1, sequence = ?2, job = ?3, node = ?4, fence = ?5, chunk = ?6
               WHERE epoch <= ?1 AND sequence = ?2 - 1";
    if execute(db, sql, [epoch, sequence, job, node, fence, chunk])? != 1 {
        return Err(std::io::Error::other(format!("batch {sequence} of epoch {epoch} is out of sequence")).into());
    }
    let (mut sql, mut attempts) = (Statements::new(db), NewAttempts::default());
    totals_cache.begin(batch.at);
    for change in &batch.changes {
        write_change(&mut sql, totals_cache, &mut attempts, change)?;
    }
    attempts.write(&mut sql)?;
    totals_cache.write_events(&mut sql)
}

fn write_change<'batch>(
    sql: &mut Statements,
    totals_cache: &mut TotalsCache,
    attempts: &mut NewAttempts<'batch>,
    change: &'batch Change,
) -> Result<usize> {
    let db = sql.db;
    totals_cache.note(db, change)?;
    match change {
        Change::Submitted { job, key, nonce } => write_job(db, job, key.as_deref(), *nonce),
        Change::Flow { user, name, first, last } => {
            execute(db, "INSERT OR REPLACE INTO flows VALUES (?, ?, ?, ?)", (first, last, user, name))
        }
        Change::Rows { sweep, first, rows } => rows::write(db, *sweep, *first, rows),
        Change::DropRows(sweep) => rows::delete(db, *sweep),
        Change::Revised(job) => revise_job(db, job),
        Change::AdminHold(job, held) => execute(db, "UPDATE job_records SET admin_hold = ? WHERE id = ?", (held, job)),
        Change::Captured(job, bytes) => {
            usage::add_to_output_total(db, *job, *bytes, 0)?;
            execute(db, "UPDATE job_records SET output_bytes = output_bytes + ? WHERE id = ?", (bytes, job))
        }
        Change::Used(association, entry) => usage::write_entry(db, association, entry),
        Change::Balance(balance) => usage::write_balance(db, balance),
        Change::Cap(user, cap) => usage::write_cap(db, user, cap),
        Change::Avoids { job, nodes } => execute(
            db,
            "UPDATE job_records SET avoids = ? WHERE id = ?",
            ((!nodes.is_empty()).then_some(Json(nodes)), job),
        ),
        &Change::Progress { job, state, counts, started_at, finished_at } => {
            totals_cache.write_progress(sql, job, JobProgress { state, counts, started_at, finished_at })
        }
        Change::Range { job, range: Some(range), .. } => write_range(sql, *job, range),
        Change::Range { job, first, range: None } => {
            sql.execute("DELETE FROM task_runs WHERE job = ? AND first = ?", (job, first))
        }
        Change::Allocation { job, fence, shares } => {
            attempts.allocate(*job, *fence, shares, totals_cache.time_limit_ms(sql, *job)?);
            Ok(0)
        }
        Change::Gang(job, fence, gang) => gangs::write(db, *job, *fence, gang.as_deref()),
        Change::Notice(job, ended, result) => notices::write(db, *job, *ended, result.as_ref()),
        Change::StepStarted { step, fence, at } => {
            attempts.start(*step, *fence, *at);
            Ok(0)
        }
        Change::StepResumed(step) => {
            attempts.write(sql)?;
            gaps::forget_lost_end(db, step)?;
            let sql = "UPDATE steps SET finished_at = NULL, reason = NULL, error = NULL
                       WHERE job = ? AND task_index = ? AND attempt = ? AND step = ?";
            execute(db, sql, (step.job, step.index, step.attempt, step.step))
        }
        Change::OutputEnded { step, stream, length } => {
            gaps::note(db, step, *stream, gaps::stored_length(db, step, *stream)?, *length)
        }
        Change::StepEnded { step, fence, outcome } => attempts.end(sql, step, *fence, outcome),
        Change::Output { id, step, stream, offset, content } => write_output(db, *id, step, *stream, *offset, content),
        Change::Pruned { job, output_only } => prune::mark(db, *job, *output_only),
        Change::Purge(jobs) => attempts.write(sql).and_then(|()| prune::purge(db, jobs)),
        Change::Node(record) => match totals_cache.note_node(record) {
            NodeChange::Nothing => Ok(0),
            NodeChange::UseOnly => write_node_use(sql, record),
            NodeChange::More => write_node(db, record),
        },
        Change::NodeForgotten(id) => execute(db, "DELETE FROM node_records WHERE id = ?", [id]),
        Change::Credential(digest, Credential { kind, user, tasks_only, created_at }) => {
            execute(db, "INSERT INTO credentials VALUES (?, ?, ?, ?, ?)", (digest, kind, created_at, user, tasks_only))
        }
        Change::Pool(name, Some(pool)) => execute(db, "INSERT OR REPLACE INTO pools VALUES (?, ?)", (name, pool)),
        Change::Pool(name, None) => execute(db, "DELETE FROM pools WHERE name = ?", [name]),
        Change::Revoked(digest) => execute(db, "DELETE FROM credentials WHERE digest = ?", [digest]),
    }
}

fn write_job(db: &Connection, job: &JobDefinition, key: Option<&str>, nonce: i64) -> Result<usize> {
    let (spec, Resources { cpus, mem }) = (&job.spec, job.spec.resources);
    graph::write_dependencies(db, job)?;
    staged::write(db, job)?;
    spec.sweep.as_ref().map(|sweep| rows::claim(db, sweep.stored.id, job.id)).transpose()?;
    specs::write(db, job)?;
    execute(
        db,
        "INSERT INTO job_records (id, name, user, submit_key, nonce, revision, cpus, mem, gpus, account, partition, priority,
            submitted_at, nodes, time_limit_ms, state) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'waiting')",
        (job.id, &spec.name, &job.owner, key, nonce, job.revision, cpus, mem, spec.gpus.0, &spec.account, &spec.partition, spec.priority, job.submitted_at,
            spec.width(), spec.time_limit_ms),
    )
}

fn revise_job(db: &Connection, job: &JobDefinition) -> Result<usize> {
    let (id, spec) = (job.id, &job.spec);
    specs::write(db, job)?;
    // Its output moves with it to another partition.
    usage::add_to_output_total(db, id, 0, -1)?;
    let sql = "UPDATE job_records SET revision = ?, cpus = ?, mem = ?, gpus = ?, partition = ?, priority = ?, name = ?,
               nodes = ?, time_limit_ms = ? WHERE id = ?";
    execute(
        db,
        sql,
        (
            job.revision,
            spec.resources.cpus,
            spec.resources.mem,
            spec.gpus.0,
            &spec.partition,
            spec.priority,
            &spec.name,
            spec.width(),
            spec.time_limit_ms,
            id,
        ),
    )?;
    usage::add_to_output_total(db, id, 0, 1)
}

fn write_range(sql: &mut Statements, job: JobId, range: &TaskRange) -> Result<usize> {
    let (AttemptCounts { attempts, failures, losses, enlargements, expired }, placed) =
        (range.status.counts, range.status.placement());
    let (node, fence) = placed.map(|p| (p.node, p.fence)).or(expired.map(|l| (l.node, l.fence))).unzip();
    let (expired, pending) = (expired.map(|expired| expired.started), placed.and_then(|placed| placed.pending));
    sql.execute(
        "INSERT OR REPLACE INTO task_runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            job,
            range.span.start,
            range.count(),
            range.status.state(),
            attempts,
            failures,
            losses,
            expired,
            node,
            fence,
            pending,
            matches!(range.status.phase, Phase::Blocked | Phase::Abandoned),
            enlargements,
        ),
    )
}

/// Stores only what lies beyond the bytes on record. Output that is sent again may be cut into other chunks.
fn write_output(
    db: &Connection,
    id: u64,
    step: &StepKey,
    stream: Stream,
    offset: u64,
    content: &Content,
) -> Result<usize> {
    let stored = gaps::stored_length(db, step, stream)?;
    gaps::note(db, step, stream, stored, Some(offset))?;
    let (StepKey { job, index, attempt, step }, known) = (step, stored.saturating_sub(offset));
    if known > 0 && known >= content.length() {
        return Ok(0);
    }
    let (segment, position, data) = match content {
        Content::Bytes(bytes) => (None, None, Some(&bytes[known as usize..])),
        Content::Filed { segment, position, .. } => (Some(segment), Some(position + known), None),
    };
    let values =
        (id, job, index, attempt, step, stream, offset + known, content.length() - known, segment, position, data);
    execute(db, "INSERT OR IGNORE INTO output VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
}

fn write_node_use(sql: &mut Statements, record: &NodeRecord) -> Result<usize> {
    let used = &record.used;
    sql.execute(
        "UPDATE node_records SET state = ?, cpus_used = ?, mem_used = ?, gpus_used = ?, resources_used = ? WHERE id = ?",
        (record.state(), used.resources.cpus, used.resources.mem, Json(&used.gpus), Json(&used.counted), record.id),
    )
}

fn write_node(db: &Connection, record: &NodeRecord) -> Result<usize> {
    let (spec, used) = (&record.spec, &record.used);
    // A node's name never changes, and leaving it out of the update spares its index a write.
    execute(
        db,
        "INSERT INTO node_records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17,
            ?18, ?19, ?20, ?21, ?22, ?23, ?24, ?25, ?26, ?27, ?28, ?29, ?30, ?31, ?32, ?33)
        ON CONFLICT DO UPDATE SET
            (state, cpus, mem, cpus_used, mem_used, stuck_tasks, gpus, resources, labels, simulated, key_digest,
            instance, presence, since, drain, removed, seat, lease_ms, ailment, bench, stuck, enforcement, pins_cpus,
            token_digest, window, reserved_for, unprivileged, facts, confines_gpus, gpus_used, resources_used)
            = (?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20, ?21, ?22,
            ?23, ?24, ?25, ?26, ?27, ?28, ?29, ?30, ?31, ?32, ?33)",
        params![
            record.id,
            spec.name,
            record.state(),
            spec.capacity.cpus,
            spec.capacity.mem,
            used.resources.cpus,
            used.resources.mem,
            record.stuck.len(),
            spec.gpus,
            Json(&spec.resources),
            Json(&spec.labels),
            spec.simulated,
            record.key,
            record.instance,
            record.presence,
            record.since,
            record.drain,
            record.removed,
            record.lock_id,
            record.lease.as_millis() as u64,
            record.health_failure,
            record.bench,
            Json(&record.stuck),
            spec.enforcement,
            spec.confines_cpus,
            record.token,
            record.window.as_ref().map(Json),
            record.reserved_for,
            spec.unprivileged,
            Json(&spec.facts),
            spec.confines_gpus,
            Json(&used.gpus),
            Json(&used.counted),
        ],
    )
}
