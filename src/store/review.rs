//! Looking back on a job: why its tasks failed, and what they used.

use std::collections::HashMap;

use super::{PAGE_ROWS, Reader, Result};
use crate::messages::views::{Consumption, TaskView};
use crate::messages::why::Cause;
use crate::model::array::Array;
use crate::model::ids::JobId;
use crate::model::state::State;
use crate::model::target::Selection;

/// Of a job with more tasks than this, the first are looked at.
const TASKS_READ: usize = 10_000;
const STDERR_LINES: usize = 3;
const STDERR_BYTES: usize = 1024;

impl Reader {
    /// The failed tasks by what ended them and what they said last, the commonest cause first, each with its first task.
    pub fn failures(&self, selection: &Selection, array: &Array) -> Result<Vec<(Cause, TaskView)>> {
        let (mut causes, mut read) = (HashMap::<_, (Cause, TaskView)>::new(), 0);
        for span in selection.spans() {
            let mut span = span.clone();
            while read < TASKS_READ
                && let page = self.tasks(selection.job, array, &mut span, &[State::Failed], PAGE_ROWS)?
                && !page.is_empty()
            {
                read += page.len();
                for task in page {
                    let stderr = self.last_lines(&task)?;
                    let last_words = stderr.last().map(|line| masked(line));
                    let key = (task.reason, task.exit_code, task.signal, last_words);
                    let (cause, _) = causes.entry(key).or_insert_with(|| {
                        let describe = |reason: crate::model::outcome::Reason| {
                            reason.describe(task.exit_code, task.signal, task.error.as_deref())
                        };
                        let (cause, node) = (task.reason.map(describe).unwrap_or_default(), task.node.clone());
                        (Cause { cause, tasks: 0, first_task: task.index, node, advice: None, stderr }, task.clone())
                    });
                    cause.tasks += 1;
                    cause.node.take_if(|node| Some(&*node) != task.node.as_ref());
                }
            }
        }
        let mut causes: Vec<_> = causes.into_values().collect();
        causes.sort_by_key(|(cause, _)| (std::cmp::Reverse(cause.tasks), cause.first_task));
        Ok(causes)
    }

    fn last_lines(&self, task: &TaskView) -> Result<Vec<String>> {
        let end = self.end_of_stderr(task.job, task.index, task.attempts, STDERR_BYTES)?;
        let text = String::from_utf8_lossy(&end);
        let lines: Vec<&str> = text.split(['\n', '\r']).map(str::trim_end).filter(|line| !line.is_empty()).collect();
        Ok(lines[lines.len().saturating_sub(STDERR_LINES)..].iter().map(|line| line.to_string()).collect())
    }

    /// Up to `limit` attempts that were evicted, or whose leftover processes were killed: each one's task, whether it was
    /// evicted, and what happened.
    pub fn notes(&self, job: JobId, limit: usize) -> Result<Vec<(u32, bool, String)>> {
        let sql = "SELECT task_index, reason IS 'evicted', error FROM steps INDEXED BY steps_with_notes
                   WHERE job = ? AND error NOT NULL AND (reason IS NULL OR reason = 'exit' OR reason = 'evicted') LIMIT ?";
        self.all(sql, (job, limit), |row| row.try_into())
    }

    /// None until an attempt has ended.
    pub fn consumption(&self, job: JobId) -> Result<Option<Consumption>> {
        let sql = "SELECT count(*), total(cpu_micros) / total(micros), max(peak_mem), max(micros) / 1e6
                   FROM (SELECT cpu_micros, peak_mem, max(1, finished_at - started_at) AS micros FROM steps
                         WHERE job = ? AND step = 0 AND cpu_micros NOT NULL AND started_at NOT NULL LIMIT ?)
                   HAVING count(*) > 0";
        self.first(sql, (job, TASKS_READ), |row| {
            let (attempts, mean_cpus, peak_mem, longest_seconds) = row.try_into()?;
            Ok(Consumption { attempts, mean_cpus, peak_mem, longest_seconds })
        })
    }
}

/// Without what differs from task to task: the words that hold a number, or look like a path or a file's name.
fn masked(line: &str) -> String {
    let is_particular = |word: &str| {
        word.contains(|c: char| c.is_ascii_digit() || c == '/')
            || word.trim_end_matches('.').contains('.') && !word.contains("Error")
    };
    line.split_whitespace().map(|word| if is_particular(word) { "*" } else { word }).collect::<Vec<_>>().join(" ")
}
