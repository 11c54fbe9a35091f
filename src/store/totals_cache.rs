//! What follows from comparing a batch with the store: events, which commit with it, totals that need no scan, and which
//! writes can be left out. After a failed batch all of this is thrown away, and loaded again.

use std::sync::Arc;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension};
use rustc_hash::FxHashMap;

use super::columns::Json;
use super::events::NewEvent;
use super::jobs::counts;
use super::statements::Statements;
use super::{Result, events};
use crate::messages::batch::Change;
use crate::messages::monitoring::EventKind;
use crate::messages::views::{NodeTotals, QueueTotals};
use crate::model::ids::{JobId, NodeId};
use crate::model::need::WHOLE_GPU;
use crate::model::node::{NodeRecord, NodeState};
use crate::model::spec::JobDefinition;
use crate::model::state::{Counts, State};
use crate::model::time::Timestamp;

/// Bounds the memory that a long queue costs here, at about 150 bytes a job. A job with a grant is always cached.
const MOST_CACHED_JOBS: usize = 100_000;
/// Room for this many events is kept from one batch to the next.
const KEPT_EVENT_ROOM: usize = 4096;

#[derive(Debug, Clone, Default)]
pub struct Totals {
    pub nodes: NodeTotals,
    pub queue: QueueTotals,
}

#[derive(Default)]
pub struct TotalsCache {
    pub totals: Totals,
    /// Of the jobs that started in the last batch: how long after their submits.
    pub start_waits: Vec<Duration>,
    /// Whether the last batch had any.
    pub has_events: bool,
    at: Timestamp,
    /// Those of this batch, until its end.
    events: Vec<NewEvent>,
    /// Copies of unfinished jobs' rows, which spare each change a read. A job that is missing here is read from its table.
    jobs: FxHashMap<JobId, JobRow>,
    nodes: FxHashMap<NodeId, NodeEntry>,
    /// Each node's record as it was last written, if that was since the start.
    node_records: FxHashMap<NodeId, NodeRecord>,
    /// Thousandths, so that no rounding builds up.
    gpus_used: u64,
}

#[derive(Clone, Copy)]
struct NodeEntry {
    state: NodeState,
    stuck_tasks: u64,
    /// CPUs, memory and GPUs, each followed by how much of it is used.
    amounts: [u64; 6],
}

impl From<&NodeRecord> for NodeEntry {
    fn from(record: &NodeRecord) -> Self {
        let (all, used) = (record.spec.capacity, record.used.resources);
        let amounts =
            [all.cpus, used.cpus, all.mem, used.mem, record.spec.gpus.into(), record.used.gpu_total().0.into()];
        Self { state: record.state(), stuck_tasks: record.stuck.len() as u64, amounts }
    }
}

/// How a node's record differs from its row.
pub(super) enum NodeChange {
    Nothing,
    /// Only in what its tasks use, as with nearly every change.
    UseOnly,
    More,
}

/// What applying a batch needs to know of a job's row.
#[derive(Clone)]
struct JobRow {
    progress: JobProgress,
    submitted_at: Timestamp,
    user: Arc<str>,
    time_limit_ms: Option<u64>,
}

impl JobRow {
    /// As the job's insert leaves it.
    fn submitted(job: &JobDefinition) -> Self {
        Self {
            progress: JobProgress {
                state: State::Waiting,
                counts: Counts::default(),
                started_at: None,
                finished_at: None,
            },
            submitted_at: job.submitted_at,
            user: job.owner.as_str().into(),
            time_limit_ms: job.spec.time_limit_ms,
        }
    }

    fn read(sql: &mut Statements, job: JobId) -> Result<Option<Self>> {
        let select = sql.get(
            "SELECT waiting, held, running, succeeded, failed, cancelled, state, started_at, finished_at, submitted_at, user,
                 time_limit_ms FROM job_records WHERE id = ?",
        )?;
        let row = select.query_row([job], |row| {
            let progress = JobProgress {
                counts: counts(row)?,
                state: row.get(6)?,
                started_at: row.get(7)?,
                finished_at: row.get(8)?,
            };
            Ok(Self { progress, submitted_at: row.get(9)?, user: row.get(10)?, time_limit_ms: row.get(11)? })
        });
        Ok(row.optional()?)
    }
}

/// How a job stands.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct JobProgress {
    pub state: State,
    pub counts: Counts,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

impl TotalsCache {
    pub(super) fn load(db: &Connection) -> Result<Self> {
        let sql = "SELECT sum(waiting), sum(held), sum(running), sum(succeeded), sum(failed), sum(cancelled), count(*)
                   FROM job_records WHERE finished_at IS NULL HAVING count(*) > 0";
        let queue = db.query_row(sql, [], |row| Ok(QueueTotals { tasks: counts(row)?, jobs: row.get(6)? }));
        let mut totals_cache = Self::default();
        totals_cache.totals.queue = queue.optional()?.unwrap_or_default();
        let sql = "SELECT id, state, stuck_tasks, cpus, cpus_used, mem, mem_used, gpus, gpus_used FROM node_records WHERE NOT removed";
        let mut statement = db.prepare(sql)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let (id, state, stuck_tasks, cpus, cpus_used, mem, mem_used, gpus, Json::<Vec<u64>>(devices)) =
                row.try_into()?;
            let amounts = [cpus, cpus_used, mem, mem_used, gpus, devices.iter().sum()];
            totals_cache.replace_node(id, Some(NodeEntry { state, stuck_tasks, amounts }));
        }
        Ok(totals_cache)
    }

    pub(super) fn begin(&mut self, at: Timestamp) {
        self.start_waits.clear();
        (self.at, self.has_events) = (at, false);
    }

    /// Comes before the change is written.
    pub(super) fn note(&mut self, db: &Connection, change: &Change) -> Result<()> {
        match change {
            Change::Submitted { job, .. } => {
                self.totals.queue.jobs += 1;
                let row = JobRow::submitted(job);
                self.tell(EventKind::Submitted, Some(job.id), row.user.clone());
                if self.jobs.len() < MOST_CACHED_JOBS {
                    self.jobs.insert(job.id, row);
                }
            }
            Change::Revised(job) => {
                self.jobs.remove(&job.id);
                self.tell(EventKind::Edited, Some(job.id), job.owner.as_str().into());
            }
            Change::Pruned { job, .. } => drop(self.jobs.remove(job)),
            Change::NodeForgotten(id) => {
                self.node_records.remove(id);
                if self.replace_node(*id, None).is_some() {
                    let name = db.query_row("SELECT name FROM node_records WHERE id = ?", [id], |row| row.get(0))?;
                    self.tell(EventKind::NodeRemoved, None, name);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The caller then writes as much of the record as has changed.
    pub(super) fn note_node(&mut self, record: &NodeRecord) -> NodeChange {
        let change = self.node_records.get_mut(&record.id).map_or(NodeChange::More, |written| {
            let has_same_use = written.used == record.used;
            written.used.clone_from(&record.used);
            match (written == record, has_same_use) {
                (true, true) => NodeChange::Nothing,
                (true, false) => NodeChange::UseOnly,
                (false, _) => NodeChange::More,
            }
        });
        match change {
            NodeChange::Nothing => return change,
            NodeChange::UseOnly => {}
            NodeChange::More => drop(self.node_records.insert(record.id, record.clone())),
        }
        let new = (!record.removed).then(|| NodeEntry::from(record));
        let states = [self.replace_node(record.id, new), new].map(|entry| entry.map(|entry| entry.state));
        // A new node counts as lost until it has said what it runs.
        if states[0] != states[1] && states != [None, Some(NodeState::Lost)] {
            self.tell(node_event(states[1]), None, record.spec.name.as_str().into());
        }
        change
    }

    /// The time limit of a job that is being granted a task.
    pub(super) fn time_limit_ms(&mut self, sql: &mut Statements, job: JobId) -> Result<Option<u64>> {
        if let Some(row) = self.jobs.get(&job) {
            return Ok(row.time_limit_ms);
        }
        let Some(row) = JobRow::read(sql, job)? else { return Ok(None) };
        Ok(self.jobs.entry(job).insert_entry(row).get().time_limit_ms)
    }

    pub(super) fn write_progress(&mut self, sql: &mut Statements, job: JobId, new: JobProgress) -> Result<usize> {
        let stored = match self.jobs.get_mut(&job) {
            Some(_) if new.finished_at.is_some() => self.jobs.remove(&job),
            Some(row) if row.progress == new => return Ok(0),
            Some(row) => Some(JobRow { progress: std::mem::replace(&mut row.progress, new), ..row.clone() }),
            None => JobRow::read(sql, job)?,
        };
        let Some(JobRow { progress: old, submitted_at, user, .. }) = stored else { return Ok(0) };
        let live = |progress: &JobProgress| {
            if progress.finished_at.is_none() { (1, progress.counts) } else { Default::default() }
        };
        let (queue, (was, old_counts), (is, new_counts)) = (&mut self.totals.queue, live(&old), live(&new));
        queue.jobs = queue.jobs + is - was;
        queue.tasks.replace(old_counts, new_counts);
        if let (None, Some(at)) = (old.started_at, new.started_at) {
            // The node's clock is the more exact, unless it is wrong.
            let at = if (submitted_at..=self.at).contains(&at) { at } else { self.at };
            self.start_waits.push(at.since(submitted_at));
        }
        job_events(&old, &new).for_each(|kind| self.tell(kind, Some(job), user.clone()));
        let JobProgress { state, counts: n, started_at, finished_at } = new;
        // Naming finished_at rewrites its index entry, so it is set only when it changes.
        if finished_at == old.finished_at {
            sql.execute(
                "UPDATE job_records SET state = ?, started_at = ?, waiting = ?, held = ?, running = ?, succeeded = ?,
                     failed = ?, cancelled = ? WHERE id = ?",
                (state, started_at, n.waiting, n.held, n.running, n.succeeded, n.failed, n.cancelled, job),
            )
        } else {
            sql.execute(
                "UPDATE job_records SET state = ?, started_at = ?, waiting = ?, held = ?, running = ?, succeeded = ?,
                     failed = ?, cancelled = ?, finished_at = ? WHERE id = ?",
                (state, started_at, n.waiting, n.held, n.running, n.succeeded, n.failed, n.cancelled, finished_at, job),
            )
        }
    }

    fn tell(&mut self, kind: EventKind, job: Option<JobId>, subject: Arc<str>) {
        self.has_events = true;
        self.events.push(NewEvent { kind, job, subject });
    }

    /// Comes after the batch's last change.
    pub(super) fn write_events(&mut self, sql: &mut Statements) -> Result<()> {
        events::write(sql, self.at, &self.events)?;
        self.events.clear();
        self.events.shrink_to(KEPT_EVENT_ROOM);
        Ok(())
    }

    fn replace_node(&mut self, id: NodeId, new: Option<NodeEntry>) -> Option<NodeEntry> {
        let old = match new {
            Some(new) => self.nodes.insert(id, new),
            None => self.nodes.remove(&id),
        };
        old.into_iter().for_each(|old| self.count(old, u64::wrapping_sub));
        new.into_iter().for_each(|new| self.count(new, u64::wrapping_add));
        old
    }

    fn count(&mut self, entry: NodeEntry, combine: fn(u64, u64) -> u64) {
        let NodeTotals { states, cpus, cpus_used, mem, mem_used, gpus, gpus_used, stuck_tasks } =
            &mut self.totals.nodes;
        match combine(states.get(&entry.state).copied().unwrap_or(0), 1) {
            0 => states.remove(&entry.state),
            count => states.insert(entry.state, count),
        };
        *stuck_tasks = combine(*stuck_tasks, entry.stuck_tasks);
        if entry.state != NodeState::Lost {
            let sums = [cpus, cpus_used, mem, mem_used, gpus, &mut self.gpus_used];
            sums.into_iter().zip(entry.amounts).for_each(|(sum, amount)| *sum = combine(*sum, amount));
            *gpus_used = self.gpus_used as f64 / f64::from(WHOLE_GPU);
        }
    }
}

/// An array goes back and forth between waiting and running, and that is no news.
fn job_events(old: &JobProgress, new: &JobProgress) -> impl Iterator<Item = EventKind> {
    let (was_held, is_held) = (old.counts.held > 0, new.counts.held > 0);
    let end = match new.state {
        State::Succeeded => EventKind::Succeeded,
        State::Failed => EventKind::Failed,
        _ => EventKind::Cancelled,
    };
    let events = [
        (EventKind::Retried, old.finished_at.is_some() && new.finished_at.is_none()),
        (EventKind::Released, was_held && !is_held && new.counts.cancelled == old.counts.cancelled),
        (EventKind::Started, old.started_at.is_none() && new.started_at.is_some()),
        (EventKind::Held, is_held && !was_held),
        (end, new.finished_at.is_some() && new.finished_at != old.finished_at),
    ];
    events.into_iter().filter(|(_, has_happened)| *has_happened).map(|(kind, _)| kind)
}

fn node_event(state: Option<NodeState>) -> EventKind {
    match state {
        Some(NodeState::Up) => EventKind::NodeUp,
        Some(NodeState::Draining) => EventKind::NodeDraining,
        Some(NodeState::Drained) => EventKind::NodeDrained,
        Some(NodeState::Benched) => EventKind::NodeBenched,
        Some(NodeState::Lost) => EventKind::NodeLost,
        None => EventKind::NodeRemoved,
    }
}
