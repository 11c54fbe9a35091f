//! `logs`.

use std::io::Write;

use clap::{Args, value_parser};

use super::Place;
use super::error::{Done, Failure};
use super::output::{say, stdout};
use super::progress::Watcher;
use crate::client::Client;
use crate::client::lines::Lines;
use crate::messages::wire::client::{Follow, LogQuery, Reply, Request, Watched};
use crate::model::spec::{Sink, Stream};
use crate::model::state::{Counts, State};
use crate::model::target::Target;

#[derive(Args)]
pub struct Logs {
    /// The job, or some of its tasks
    #[arg(value_name = "JOB[.TASK]")]
    target: Target,
    /// Print stderr instead of stdout
    #[arg(long)]
    stderr: bool,
    /// Only tasks in these states, such as failed
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', conflicts_with = "follow")]
    states: Vec<State>,
    /// This attempt, from 1, instead of each task's last
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// Only the last N lines of each task
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Begin each line with its task
    #[arg(long)]
    prefix: bool,
    /// Go on printing new output until the tasks have ended
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub async fn execute(self, place: &Place) -> Done {
        let Self { target, stderr, states, attempt, tail, prefix, follow } = self;
        let mut lines = Lines::new(prefix);
        if follow && target.is_range() {
            return Err(Failure::Usage("--follow takes one job".into()));
        }
        let stream = if stderr { Stream::Stderr } else { Stream::Stdout };
        let mut client = place.client()?;
        let (mut selections, mut cursor, mut counts, mut is_empty) = (Vec::new(), 0, Counts::default(), true);
        let (mut out, mut incomplete) = (stdout(), None);
        let take = |reply| {
            match reply {
                Reply::Resolved(resolved) => selections = resolved,
                Reply::Cursor(newest) => cursor = newest,
                Reply::Progress(now) => counts = now,
                Reply::Incomplete(cause) => incomplete = Some(cause),
                Reply::Output(chunks) => {
                    is_empty = false;
                    out.write_all(&lines.add(&chunks))?;
                }
                _ => {}
            }
            Done::Ok(())
        };
        client
            .call(
                &Request::Logs(LogQuery { target: target.clone(), stream, states, attempt, tail, tail_bytes: None }),
                take,
            )
            .await?;
        out.flush()?;
        if let Some(attempt) = attempt.filter(|_| is_empty && !follow) {
            say!("note: there is no output of an attempt {attempt}; `dunlin tasks` shows how many there were");
        }
        if is_empty && incomplete.is_none() {
            explain_silence(&mut client, target, stream).await?;
        }
        if follow {
            let mut watcher = Watcher::default();
            lines.whole = counts.total > 1;
            (watcher.lines, watcher.all_to_stdout) = (lines, true);
            let follow = Follow { streams: vec![stream], attempt, after: cursor };
            watcher.watch(&mut client, Watched::Resolved(selections), Some(follow)).await?;
            // A task that was lost before may have run again since.
            (counts, incomplete) = (watcher.counts, watcher.incomplete.take());
        }
        let advice =
            if counts.failed > 0 && !stderr { "; --stderr shows errors, and `dunlin why` the causes" } else { "" };
        match counts.total - counts.succeeded {
            0 => {}
            _ if counts.total == 1 => {
                say!("note: this task has not succeeded: its state is {}{advice}", counts.state())
            }
            others => {
                let states = super::output::by_state(Counts { succeeded: 0, ..counts });
                say!("note: {others} of {} tasks have not succeeded ({states}){advice}", counts.total);
            }
        }
        incomplete.map_or(Ok(()), |cause| Err(Failure::Refused(cause)))
    }
}

async fn explain_silence(client: &mut Client, target: Target, stream: Stream) -> Done {
    let explain = |reply| {
        if let Reply::Job(job, spec, _) = reply {
            match if stream == Stream::Stdout { spec.stdout } else { spec.stderr } {
                Sink::Capture => {}
                Sink::Discard => say!("note: job {} discards this output", job.id),
                Sink::File(path) => say!("note: job {} writes this output to {path} on its nodes", job.id),
            }
        }
        Ok(())
    };
    client.call(&Request::Job(target), explain).await
}
