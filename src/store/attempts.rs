//! Writing attempts: their allocations, and the starts and ends of their steps.
//!
//! New rows are gathered and then inserted together. A short task starts and ends within one batch, so its row is written
//! only once.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use rusqlite::params;

use super::Result;
use super::columns::Json;
use super::statements::{BulkInsert, Statements};
use crate::messages::batch::StepKey;
use crate::model::ids::{Fence, JobId};
use crate::model::outcome::Outcome;
use crate::model::resources::Share;
use crate::model::time::Timestamp;

static INSERT_ALLOCATIONS: LazyLock<BulkInsert> = LazyLock::new(|| BulkInsert::new("allocations", 8));
static INSERT_STEPS: LazyLock<BulkInsert> = LazyLock::new(|| BulkInsert::new("steps", 13));

/// The rows that a batch adds, and that are not in their tables yet.
#[derive(Default)]
pub(super) struct NewAttempts<'batch> {
    allocations: Vec<NewAllocation<'batch>>,
    steps: BTreeMap<StepKey, NewStep<'batch>>,
}

struct NewAllocation<'batch> {
    job: JobId,
    fence: Fence,
    rank: usize,
    share: &'batch Share,
    time_limit_ms: Option<u64>,
}

struct NewStep<'batch> {
    fence: Fence,
    started_at: Timestamp,
    outcome: Option<&'batch Outcome>,
}

impl<'batch> NewAttempts<'batch> {
    pub fn allocate(&mut self, job: JobId, fence: Fence, shares: &'batch [Share], time_limit_ms: Option<u64>) {
        let ranked = shares.iter().enumerate();
        self.allocations.extend(ranked.map(|(rank, share)| NewAllocation { job, fence, rank, share, time_limit_ms }));
    }

    pub fn start(&mut self, step: StepKey, fence: Fence, started_at: Timestamp) {
        self.steps.insert(step, NewStep { fence, started_at, outcome: None });
    }

    /// A step keeps the fence and the time that its start was recorded with.
    pub fn end(
        &mut self,
        sql: &mut Statements,
        step: &StepKey,
        fence: Fence,
        outcome: &'batch Outcome,
    ) -> Result<usize> {
        if let Some(new) = self.steps.get_mut(step) {
            new.outcome = Some(outcome);
            return Ok(0);
        }
        let StepKey { job, index, attempt, step } = step;
        let Outcome { started_at, finished_at, reason, exit_code, signal, error, usage, .. } = outcome;
        let (cpu, mem) = usage.map(|usage| (usage.cpu_micros, usage.peak_mem)).unzip();
        sql.execute(
            "INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
                finished_at = excluded.finished_at, reason = excluded.reason, exit_code = excluded.exit_code,
                signal = excluded.signal, error = excluded.error, cpu_micros = excluded.cpu_micros, peak_mem = excluded.peak_mem",
            (job, index, attempt, step, fence, started_at, finished_at, reason, exit_code, signal, error, cpu, mem),
        )
    }

    /// Comes before the commit, and before any other use of the two tables.
    pub fn write(&mut self, sql: &mut Statements) -> Result<()> {
        let Self { mut allocations, steps } = std::mem::take(self);
        // In the order of the table's key, neighbours find their page in the CPU's cache.
        allocations.sort_by_key(|new| new.job);
        sql.insert_all(&INSERT_ALLOCATIONS, allocations.iter(), |new, row| {
            let NewAllocation { job, fence, rank, share, time_limit_ms } = new;
            let gpus = (!share.gpus.is_empty()).then_some(Json(&share.gpus));
            row(params![job, fence, rank, share.node, share.resources.cpus, share.resources.mem, gpus, time_limit_ms])
        })?;
        sql.insert_all(&INSERT_STEPS, steps.iter(), |(key, NewStep { fence, started_at, outcome }), row| {
            let usage = outcome.and_then(|outcome| outcome.usage);
            row(params![
                key.job,
                key.index,
                key.attempt,
                key.step,
                fence,
                started_at,
                outcome.map(|outcome| outcome.finished_at),
                outcome.and_then(|outcome| outcome.reason),
                outcome.and_then(|outcome| outcome.exit_code),
                outcome.and_then(|outcome| outcome.signal),
                outcome.and_then(|outcome| outcome.error.as_deref()),
                usage.map(|usage| usage.cpu_micros),
                usage.map(|usage| usage.peak_mem),
            ])
        })
    }
}
