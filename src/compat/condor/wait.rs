//! `condor_wait`. It reads only the log, so it works on any host that has that.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use super::{grammar, read_options};
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_line, printable};
use crate::compat::getopt::Grammar;
use crate::compat::job::user_log::{ABORTED, EXECUTING, Heading, SUBMITTED, TERMINATED};

pub const GRAMMAR: Grammar = grammar(
    "echo     -  yes
     help     -  yes
     num=     -  yes
     status   -  yes
     version  -  yes
     wait=    -  yes
     debug    -  idle",
);
/// The log may be on NFS, where nothing tells of a change.
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(200));

pub async fn main(words: Vec<OsString>) -> Done {
    let (options, operands) = read_options(GRAMMAR, words)?;
    let (path, only) = match &operands[..] {
        [path] => (path, None),
        [path, id] => (path, Some(id)),
        _ => return Err(Failure::Usage("name a log, and perhaps a job".into())),
    };
    let (patience, enough) =
        (options.read("wait", |text| text.parse().ok().map(Duration::from_secs))?, options.count::<usize>("num")?);
    let mut log =
        BufReader::new(File::open(path).map_err(|error| Failure::Refused(format!("cannot read {path}: {error}")))?);
    let is_meant = |Heading { job, index, .. }: &Heading| {
        only.is_none_or(|id| *id == job.to_string() || *id == format!("{job}.{index}"))
    };
    let (began, mut line, mut unfinished, mut ended) = (Instant::now(), Vec::new(), HashSet::new(), 0);
    loop {
        while log.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            let text = String::from_utf8_lossy(&std::mem::take(&mut line)).into_owned();
            options
                .has("echo")
                .then(|| print_line(text.trim_end().split('\t').map(printable).collect::<Vec<_>>().join("\t")))
                .transpose()?;
            let Some(event) = Heading::of(&text).filter(is_meant) else { continue };
            let (key, news) = (
                (event.job, event.index),
                [(SUBMITTED, "submitted"), (EXECUTING, "executing"), (TERMINATED, "completed"), (ABORTED, "aborted")],
            );
            if let Some((_, news)) = news.iter().find(|(code, _)| *code == event.code && options.has("status")) {
                print_line(format!("{}.{}.0 {news}", key.0, key.1))?;
            }
            if event.is_end() {
                ended += usize::from(unfinished.remove(&key));
            } else if matches!(event.code, SUBMITTED | EXECUTING) {
                unfinished.insert(key);
            }
        }
        match enough {
            Some(enough) if ended >= enough => {
                return Ok(print_line(format!("Specified number of jobs ({enough}) done."))?);
            }
            _ if unfinished.is_empty() && ended == 0 => {
                return Err(Failure::Refused(format!("{path} tells of no such job")));
            }
            None if unfinished.is_empty() => return Ok(print_line("All jobs done.")?),
            _ if patience.is_some_and(|patience| began.elapsed() >= patience) => {
                print_line("Time expired.")?;
                return Err(Failure::Exit(1));
            }
            _ => tokio::time::sleep((began.elapsed() / 20).clamp(PAUSES.0, PAUSES.1)).await,
        }
    }
}
