//! Following a watch on the terminal: tasks' output, a progress bar, and a word on what did not succeed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressStyle};

use super::error::Done;
use super::output::{by_state, plural, say};
use crate::client::lines::Lines;
use crate::client::{Client, ClientError};
use crate::messages::views::TaskView;
use crate::messages::wire::client::{Follow, OutputChunk, Reply, Unsuccessful, Watch, Watched};
use crate::model::ids::JobId;
use crate::model::outcome::Reason;
use crate::model::spec::Stream;
use crate::model::state::Counts;

const MOST_JOBS_NAMED: usize = 10;

#[derive(Default)]
pub struct Watcher {
    pub counts: Counts,
    /// Only the first few. Of the others, only the ids are kept.
    pub unsuccessful: BTreeMap<JobId, Unsuccessful>,
    other_unsuccessful: BTreeSet<JobId>,
    /// Some job has not succeeded, and not because a dependency cancelled it.
    pub has_own_failure: bool,
    /// Why the output that was shown is not whole.
    pub incomplete: Option<String>,
    pub lines: Lines,
    /// For `logs`, where the chosen stream is the result.
    pub all_to_stdout: bool,
    bar: Option<ProgressBar>,
    /// No bar is drawn while it is false.
    pub wants_bar: bool,
    /// The job is cancelled if this process vanishes.
    pub cancel_on_disconnect: bool,
}

impl Watcher {
    pub async fn watch(&mut self, client: &mut Client, watched: Watched, output: Option<Follow>) -> Done {
        self.wants_bar &= io::stderr().is_terminal();
        let shows_output = output.is_some();
        let watch =
            Watch { watched, progress: self.wants_bar, output, cancel_on_disconnect: self.cancel_on_disconnect };
        client.watch(watch, |reply| Ok::<_, super::error::Failure>(self.take(reply, shows_output)?)).await?;
        self.clear_bar();
        while let Some((stream, line)) = self.lines.take_rest() {
            self.write(stream, &line)?;
        }
        Ok(())
    }

    pub fn clear_bar(&mut self) {
        self.wants_bar = false;
        self.bar.take().inspect(|bar| bar.finish_and_clear());
    }

    fn take(&mut self, reply: Result<Reply, ClientError>, shows_output: bool) -> io::Result<()> {
        match reply {
            Ok(Reply::Progress(counts)) => {
                self.counts = counts;
                // A lone task has the terminal to itself once it runs.
                if shows_output && !self.lines.whole && counts.waiting + counts.held == 0 {
                    self.clear_bar();
                }
                self.draw();
            }
            Ok(Reply::Output(chunks)) => {
                if !self.lines.whole {
                    self.clear_bar();
                }
                self.aside(|watcher| watcher.show(chunks))?;
            }
            Ok(Reply::Unsuccessful(ended)) => {
                self.has_own_failure |= ended.example.as_ref().and_then(|task| task.reason) != Some(Reason::Dependency);
                self.unsuccessful.insert(ended.job, ended);
                if self.unsuccessful.len() > MOST_JOBS_NAMED {
                    self.other_unsuccessful.extend(self.unsuccessful.pop_last().map(|(job, _)| job));
                }
            }
            Ok(Reply::Avoids(job, avoided)) => {
                self.aside(|_| {
                    say!("note: job {job} now avoids {}, and goes on elsewhere: {}", avoided.node, avoided.cause)
                });
            }
            Ok(Reply::Incomplete(cause)) => self.incomplete = Some(cause),
            Ok(_) => {}
            Err(error) => self.aside(|_| say!("{error}; waiting for it to come back")),
        }
        Ok(())
    }

    fn aside<T>(&mut self, print: impl FnOnce(&mut Self) -> T) -> T {
        match self.bar.clone() {
            Some(bar) => bar.suspend(|| print(self)),
            None => print(self),
        }
    }

    fn draw(&mut self) {
        if self.wants_bar {
            let bar = self.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("{bar:30.cyan/blue} {pos}/{len} {elapsed}  {wide_msg}");
                let bar = ProgressBar::no_length().with_style(style.expect("the template is constant"));
                bar.enable_steady_tick(std::time::Duration::from_millis(200));
                bar
            });
            bar.set_length(self.counts.total);
            bar.set_position(self.counts.total - self.counts.unfinished());
            bar.set_message(by_state(self.counts));
        }
    }

    fn show(&mut self, chunks: Vec<OutputChunk>) -> io::Result<()> {
        for same_stream in chunks.chunk_by(|a, b| a.stream == b.stream) {
            let bytes = self.lines.add(same_stream);
            self.write(same_stream[0].stream, &bytes)?;
        }
        Ok(())
    }

    fn write(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if stream == Stream::Stderr && !self.all_to_stdout {
            return io::stderr().write_all(bytes);
        }
        io::stdout().write_all(bytes)?;
        io::stdout().flush()
    }

    pub fn report_unsuccessful(&self) {
        for Unsuccessful { job, counts, example } in self.unsuccessful.values() {
            match (counts.total, example) {
                (1, Some(task)) if task.reason == Some(Reason::Cancelled) => say!("{} was cancelled", task_name(task)),
                (1, Some(task)) if task.reason == Some(Reason::Dependency) => {
                    say!("{} was cancelled: {}; see `dunlin why {job}`", task_name(task), ending(task))
                }
                (1, Some(task)) => say!("{} failed: {}", task_name(task), ending(task)),
                (_, Some(task)) if counts.failed > 0 => {
                    say!(
                        "job {job} failed ({}); first {job}.{}: {}; see `dunlin why {job}`",
                        by_state(*counts),
                        task.index,
                        ending(task)
                    );
                }
                _ => say!("job {job} was cancelled ({})", by_state(*counts)),
            }
        }
        if let more @ 1.. = self.other_unsuccessful.len() {
            say!("{} did not succeed; see `dunlin jobs --state failed,cancelled`", plural(more as u64, "more job"));
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.clear_bar();
    }
}

fn task_name(task: &TaskView) -> String {
    if task.index == 0 { format!("job {}", task.job) } else { format!("task {}.{}", task.job, task.index) }
}

/// Why a task did not succeed, in words. Empty otherwise.
pub fn ending(task: &TaskView) -> String {
    let reason = task.reason.filter(|reason| *reason != Reason::Cancelled || task.error.is_some());
    reason.map(|reason| reason.describe(task.exit_code, task.signal, task.error.as_deref())).unwrap_or_default()
}
