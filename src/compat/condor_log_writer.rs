//! Writes HTCondor's user log.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, BufReader, Write};

use super::job::user_log::{
    ABORTED, ATTEMPT_LINE, EXECUTING, Endings, HELD, Heading, Logged, RELEASED, SUBMITTED, TERMINATED, endings,
};
use crate::messages::views::{JobView, TaskView};
use crate::messages::wire::helper::LogPage;
use crate::model::outcome::Reason;
use crate::model::state::State;
use crate::model::time::{Timestamp, display_zone};

const NO_USAGE: &str = "Usr 0 00:00:00, Sys 0 00:00:00";

pub struct CondorLogWriter {
    /// Of logs that were in doubt, how each ended when it was read. Each entry serves once.
    read: HashMap<String, Endings>,
}

impl CondorLogWriter {
    pub(crate) fn new() -> Self {
        Self { read: HashMap::new() }
    }

    pub fn write(&mut self, LogPage { job, spec, tasks, is_last }: LogPage) -> Result<(), String> {
        let (mut texts, host) = (BTreeMap::<String, String>::new(), spec.note("submit-host").unwrap_or_default());
        let logs_of = |task: &TaskView| {
            let task_override =
                spec.task_override(job.id, 1, task.item.as_deref().map(str::as_bytes)).map_err(|cause| cause.0)?;
            Ok::<_, String>(task_override.map(|task_override| task_override.logs).unwrap_or_default())
        };
        let (mut logs, mut fresh) = (Vec::new(), HashSet::new());
        for (at, (before, task)) in tasks.iter().enumerate() {
            if at == 0 || task.item.is_some() {
                logs = logs_of(task)?;
            }
            for path in &logs {
                let before = match before {
                    Logged::Unknown => self
                        .look_up(path, &job, task, &mut fresh)
                        .map_err(|error| format!("cannot read {path}: {error}"))?,
                    known => *known,
                };
                self.read.get_mut(path).map(|read| read.remove(&(job.id.0, task.index)));
                self.add_events(texts.entry(path.clone()).or_default(), &job, host, before, task);
            }
        }
        rustix::process::umask(rustix::fs::Mode::from_bits_truncate(spec.umask));
        let write = |(path, text): (&String, &String)| {
            append(path, text, is_last)
                .err()
                .filter(|error| !is_given_up(error))
                .map(|error| format!("cannot write to {path}: {error}"))
        };
        Vec::from_iter(texts.iter().filter_map(write)).pop().map_or(Ok(()), Err)
    }

    /// `fresh` has the logs that were read for this page.
    fn look_up(
        &mut self,
        path: &str,
        job: &JobView,
        task: &TaskView,
        fresh: &mut HashSet<String>,
    ) -> io::Result<Logged> {
        let key = (job.id.0, task.index);
        if self.read.get(path).is_none_or(|read| !read.contains_key(&key)) && fresh.insert(path.into()) {
            let events = match File::open(path) {
                Err(error) if is_given_up(&error) => HashMap::new(),
                file => endings(BufReader::new(file?))?,
            };
            self.read.insert(path.into(), events);
        }
        // An older one is of another cluster's job with the same id.
        let last = self.read[path].get(&key).filter(|(last, _)| last.time >= self.text(job.submitted_at));
        let Some((last, attempt)) = last else { return Ok(Logged::Nothing) };
        // An attempt that never started has only its end.
        let is_whole = task.started_at.is_none() && task.finished_at.is_none_or(|at| last.time >= self.text(at));
        let state = match last.code {
            _ if last.is_end() => State::Cancelled,
            HELD => State::Held,
            _ => State::Waiting,
        };
        Ok(Logged::As(state, if is_whole { task.attempts } else { *attempt }))
    }

    fn text(&self, time: Timestamp) -> String {
        display_zone().to_datetime(time.to_jiff()).strftime("%Y-%m-%d %H:%M:%S").to_string()
    }

    fn add_events(&self, log: &mut String, job: &JobView, host: &str, before: Logged, task: &TaskView) {
        let mut event = |code: u16, at: Option<Timestamp>, text: &str| {
            // A node's clock may be behind.
            let at = self.text(at.unwrap_or_else(Timestamp::now).max(job.submitted_at));
            let _ = write!(log, "{code:03} ({:03}.{:03}.000) {at} {text}\n...\n", job.id.0, task.index);
        };
        let (was, attempts) = match before {
            Logged::As(state, attempts) => (state, attempts),
            _ => {
                event(SUBMITTED, Some(job.submitted_at), &format!("Job submitted from host: <{host}:0>"));
                (State::Waiting, 0)
            }
        };
        let started_at = task.started_at.filter(|_| task.attempts > attempts);
        if was == State::Held && (task.state == State::Waiting || started_at.is_some()) {
            event(RELEASED, started_at, "Job was released.\n\tvia condor_release");
        }
        if let Some(node) = task.node.as_ref().filter(|_| started_at.is_some()) {
            let again = if task.attempts > 1 { format!("\n{ATTEMPT_LINE}{}", task.attempts) } else { String::new() };
            event(
                EXECUTING,
                started_at,
                &format!("Job executing on host: <{node}:0>\n\tSlotName: slot1@{node}{again}"),
            );
        }
        match (task.state, task.reason) {
            (State::Held, _) if was != State::Held => {
                event(HELD, None, "Job was held.\n\tvia condor_hold\n\tCode 1 Subcode 0")
            }
            (state, _) if !state.is_final() || (was.is_final() && task.attempts <= attempts) => {}
            (State::Succeeded, _) | (_, Some(Reason::Exit | Reason::Signal)) => {
                event(TERMINATED, task.finished_at, &termination(task))
            }
            (_, None | Some(Reason::Cancelled)) => {
                event(ABORTED, task.finished_at, "Job was aborted.\n\tvia condor_rm")
            }
            (_, Some(reason)) => {
                let detail = task.error.as_ref().map(|error| format!(": {}", error.replace(char::is_control, " ")));
                event(
                    ABORTED,
                    task.finished_at,
                    &format!("Job was aborted.\n\t{reason}{}", detail.unwrap_or_default()),
                );
            }
        }
    }
}

fn termination(task: &TaskView) -> String {
    let outcome = match task.signal {
        Some(signal) => format!("(0) Abnormal termination (signal {signal})\n\t(0) No core file"),
        None => format!("(1) Normal termination (return value {})", task.exit_code.unwrap_or(0)),
    };
    let cpu = task.cpu_seconds.unwrap_or(0.0) as u64;
    let used =
        format!("Usr {} {:02}:{:02}:{:02}, Sys 0 00:00:00", cpu / 86_400, cpu / 3600 % 24, cpu / 60 % 60, cpu % 60);
    let usages = [(&*used, "Run Remote"), (NO_USAGE, "Run Local"), (&used, "Total Remote"), (NO_USAGE, "Total Local")];
    format!(
        "Job terminated.\n\t{outcome}{}",
        usages.map(|(usage, which)| format!("\n\t\t{usage}  -  {which} Usage")).concat()
    )
}

/// Its owner has removed or locked it, which must not hold up other logs.
fn is_given_up(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::PermissionDenied)
}

fn append(path: &str, text: &str, syncs: bool) -> io::Result<()> {
    let is_new = Heading::of(text).is_some_and(|first| first.code == SUBMITTED);
    std::path::Path::new(path).parent().filter(|_| is_new).map(std::fs::create_dir_all).transpose()?;
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(text.as_bytes())?;
    if syncs && file.metadata()?.is_file() { file.sync_data() } else { Ok(()) }
}
