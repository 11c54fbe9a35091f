//! When a job's attempts ran. Of a large job it reads a sample, so the cost does not grow with the job.

use super::{Reader, Result};
use crate::messages::monitoring::{AttemptSpan, Timeline};
use crate::model::array::Array;
use crate::model::ids::JobId;

const TASKS: u64 = 500;
const ATTEMPTS_OF_EACH: u32 = 8;

impl Reader {
    pub fn timeline(&self, job: JobId, array: &Array) -> Result<Timeline> {
        let sql = "SELECT (SELECT min(task_index) FROM steps WHERE job = ?1), (SELECT max(task_index) FROM steps WHERE job = ?1)";
        let Some((Some(low), Some(high))) =
            self.first(sql, [job], |row| <(Option<u32>, Option<u32>)>::try_from(row))?
        else {
            return Ok(Timeline::default());
        };
        let begun = array.positions_between(low, high);
        let count = begun.len() as u64;
        let sql = "SELECT task_index, attempt, node, started_at, finished_at, reason
                   FROM steps LEFT JOIN allocations ON allocations.job = ?1 AND allocations.fence = steps.fence AND rank = 0
                   WHERE steps.job = ?1 AND task_index = ?2 AND step = 0 AND started_at NOT NULL ORDER BY attempt DESC LIMIT ?3";
        let mut attempts = Vec::new();
        for number in 0..count.min(TASKS) {
            // Both ends are among them.
            let offset = if count > TASKS { number * (count - 1) / (TASKS - 1) } else { number };
            attempts.extend(self.all(
                sql,
                (job, array.index_at(begun.start + offset as u32), ATTEMPTS_OF_EACH),
                |row| {
                    let (index, attempt, node, started_at, finished_at, reason) = row.try_into()?;
                    Ok(AttemptSpan { index, attempt, node, started_at, finished_at, reason })
                },
            )?);
        }
        Ok(Timeline { sampled: count > TASKS, attempts })
    }
}
