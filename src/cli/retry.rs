//! `retry`, with or without a fix.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, value_parser};

use super::Place;
use super::control::report;
use super::error::{Done, Failure};
use super::job_options::read_script;
use super::output::say;
use crate::client::script::Script;
use crate::client::{Client, pick};
use crate::messages::client::{Reply, Request};
use crate::model::edit::{Command, Edit};
use crate::model::spec::Program;
use crate::model::state::State;
use crate::model::target::{Action, Jobs, Selector, Target};
use crate::model::units::{parse_duration, parse_size};

#[derive(Args)]
pub struct Retry {
    /// Jobs or tasks
    #[arg(value_name = "JOB[.TASK]", required = true)]
    targets: Vec<Target>,
    /// Only the failed tasks, or only the cancelled ones
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
    /// CPUs for each task. This and the fixes below change the job for good, and need one with no running task
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Memory for each task
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    mem: Option<u64>,
    /// Time limit for each task
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Set a variable
    #[arg(long, value_name = "K=V")]
    env: Vec<OsString>,
    /// Run this script instead; with the same arguments, unless others follow --
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// Run this command instead
    #[arg(value_name = "COMMAND", last = true)]
    words: Vec<OsString>,
}

impl Retry {
    pub async fn execute(self, place: &Place) -> Done {
        let fix = Edit {
            cpus: self.cpus,
            mem: self.mem,
            mem_is_floor: self.mem.is_some(),
            time_limit_ms: self.time.map(|time| Some(time.as_millis() as u64)),
            env: self.env.into_iter().map(Into::into).collect(),
            command: new_command(self.script.as_deref(), self.words)?,
            ..Edit::default()
        };
        let mut client = place.client()?;
        if fix.command.is_none() {
            mention_changed_scripts(&mut client, &self.targets).await?;
        }
        let selector = Selector { targets: self.targets, states: self.states, ..Selector::default() };
        let done = client.ask(&Request::Retry(selector, Box::new(fix)), pick!(Controlled)).await?;
        report(Action::Retry, done, &mut client).await
    }
}

fn new_command(script: Option<&Path>, words: Vec<OsString>) -> Result<Option<Command>, Failure> {
    let mut words = words.into_iter().map(Into::into);
    let Some(path) = script else {
        return Ok(words.next().map(|first| Command {
            program: Program::Command(first),
            source: None,
            args: Some(words.collect()),
        }));
    };
    let (script, program, source) = read_script(path)?;
    if script.directives().next().is_some() {
        say!(
            "note: the option lines of {} are not read again; give changes as --mem, --time and so on",
            path.display()
        );
    }
    Ok(Some(Command { program, source, args: Some(Vec::from_iter(words)).filter(|args| !args.is_empty()) }))
}

async fn mention_changed_scripts(client: &mut Client, targets: &[Target]) -> Done {
    // A range may be a great many jobs.
    for target in targets.iter().filter(|target| !target.is_range() || matches!(target.jobs, Jobs::Flow { .. })) {
        let compare = |reply| {
            if let Reply::Job(job, spec, _) = reply
                && job.tasks.failed + job.tasks.cancelled > 0
                && let (Program::Script { text, .. }, Some(source)) = (&spec.program, &spec.source)
                && let path = Path::new(source.as_os_str())
                && path.is_file()
                && Script::read(path).is_ok_and(|now| now.text != text.0)
            {
                say!("note: {source} has changed, but job {} runs its own copy; `--script` takes the new one", job.id);
            }
            Done::Ok(())
        };
        client.call(&Request::Job(target.clone()), compare).await?;
    }
    Ok(())
}
