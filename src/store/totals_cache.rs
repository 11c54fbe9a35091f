//! What follows from comparing a batch with the store: events, which commit with it, and totals that need no scan.

use std::collections::HashMap;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension};

use super::apply::execute;
use super::columns::Json;
use super::jobs::counts;
use super::{Result, events};
use crate::messages::batch::Change;
use crate::messages::monitoring::EventKind;
use crate::messages::views::{NodeTotals, QueueTotals};
use crate::model::ids::{JobId, NodeId};
use crate::model::need::WHOLE_GPU;
use crate::model::node::{NodeRecord, NodeState};
use crate::model::state::{Counts, State};
use crate::model::time::Timestamp;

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
    nodes: HashMap<NodeId, NodeEntry>,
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

/// How a job stands.
pub(super) struct NodeCondition {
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
                self.tell(db, EventKind::Submitted, Some(job.id), &job.owner)
            }
            Change::Revised(job) => self.tell(db, EventKind::Edited, Some(job.id), &job.owner),
            Change::Node(record) => {
                let new = (!record.removed).then(|| NodeEntry::from(&**record));
                let states = [self.replace_node(record.id, new), new].map(|entry| entry.map(|entry| entry.state));
                // A new node counts as lost until it has said what it runs.
                if states[0] == states[1] || states == [None, Some(NodeState::Lost)] {
                    Ok(())
                } else {
                    self.tell(db, node_event(states[1]), None, &record.spec.name)
                }
            }
            Change::NodeForgotten(id) if self.replace_node(*id, None).is_some() => {
                let name: String =
                    db.query_row("SELECT name FROM node_records WHERE id = ?", [id], |row| row.get(0))?;
                self.tell(db, EventKind::NodeRemoved, None, &name)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn write_progress(&mut self, db: &Connection, job: JobId, new: &NodeCondition) -> Result<usize> {
        let sql = "SELECT waiting, held, running, succeeded, failed, cancelled, state, started_at, finished_at, submitted_at, user
                   FROM job_records WHERE id = ?";
        let stored = db.prepare_cached(sql)?.query_row([job], |row| {
            let old = NodeCondition {
                counts: counts(row)?,
                state: row.get(6)?,
                started_at: row.get(7)?,
                finished_at: row.get(8)?,
            };
            Ok((old, row.get::<_, Timestamp>(9)?, row.get::<_, String>(10)?))
        });
        let Some((old, submitted_at, user)) = stored.optional()? else { return Ok(0) };
        let live = |condition: &NodeCondition| {
            if condition.finished_at.is_none() { (1, condition.counts) } else { Default::default() }
        };
        let (queue, (was, old_counts), (is, new_counts)) = (&mut self.totals.queue, live(&old), live(new));
        queue.jobs = queue.jobs + is - was;
        queue.tasks.replace(old_counts, new_counts);
        if let (None, Some(at)) = (old.started_at, new.started_at) {
            // The node's clock is the more exact, unless it is wrong.
            let at = if (submitted_at..=self.at).contains(&at) { at } else { self.at };
            self.start_waits.push(at.since(submitted_at));
        }
        job_events(&old, new).try_for_each(|kind| self.tell(db, kind, Some(job), &user))?;
        // Naming finished_at rewrites its index entry, so it is set only when it changes.
        if new.finished_at != old.finished_at {
            execute(db, "UPDATE job_records SET finished_at = ? WHERE id = ?", (new.finished_at, job))?;
        }
        let NodeCondition { state, counts: n, started_at, .. } = new;
        execute(
            db,
            "UPDATE job_records SET state = ?, started_at = ?, waiting = ?, held = ?, running = ?, succeeded = ?,
                 failed = ?, cancelled = ? WHERE id = ?",
            (state, started_at, n.waiting, n.held, n.running, n.succeeded, n.failed, n.cancelled, job),
        )
    }

    fn tell(&mut self, db: &Connection, kind: EventKind, job: Option<JobId>, subject: &str) -> Result<()> {
        self.has_events = true;
        events::write(db, self.at, kind, job, subject)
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
fn job_events(old: &NodeCondition, new: &NodeCondition) -> impl Iterator<Item = EventKind> {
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
