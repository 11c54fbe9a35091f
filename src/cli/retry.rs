//! `retry`, with or without a fix.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;

use super::Place;
use super::control::report;
use super::error::{Done, Failure};
use super::job_args::context;
use super::output::say;
use crate::client::Client;
use crate::client::options::edit::FixOptions;
use crate::client::options::spec::Work;
use crate::client::script::Script;
use crate::messages::wire::client::{Reply, Request};
use crate::model::state::State;
use crate::model::target::{Action, Jobs, Selector, Target};
use crate::model::text::OsText;
use crate::model::time::Timestamp;

#[derive(Args)]
pub struct Retry {
    /// Jobs or tasks
    #[arg(value_name = "JOB[.TASK]", required = true)]
    targets: Vec<Target>,
    /// Only the failed tasks, or only the cancelled ones
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
    #[command(flatten)]
    fix: FixOptions,
    /// Run this script instead; with the same arguments, unless others follow --
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// Run this command instead
    #[arg(value_name = "COMMAND", last = true)]
    words: Vec<OsString>,
}

impl Retry {
    pub async fn execute(mut self, place: &Place) -> Done {
        let work = match self.script {
            Some(path) => Some(Work::own_script_file([path.into()].into_iter().chain(self.words))?),
            None => Work::command(self.words).ok(),
        };
        self.fix.cwd = self.fix.cwd.map(std::path::absolute).transpose()?;
        let keeps_braces = self.fix.keep_braces;
        let fix = self.fix.into_edit(work.map(|work| work.into_replacement(&context())));
        let mut client = place.client()?;
        mention_changed_files(&mut client, &self.targets, fix.command.is_some()).await?;
        let selector = Selector { targets: self.targets, states: self.states, ..Selector::default() };
        let done = client.retry::<Failure>(selector, fix, keeps_braces).await?;
        report(Action::Retry, done, &mut client).await
    }
}

async fn mention_changed_files(client: &mut Client, targets: &[Target], has_new_command: bool) -> Done {
    // A range may be a great many jobs.
    for target in targets.iter().filter(|target| !target.is_range() || matches!(target.jobs, Jobs::Flow { .. })) {
        let compare = |reply| {
            let Reply::Job(job, spec, _) = reply else { return Ok(()) };
            if job.tasks.failed + job.tasks.cancelled == 0 {
                return Ok(());
            }
            let changed_at = |path: &OsText| {
                Path::new(path.as_os_str()).metadata().ok().filter(|file| file.is_file())?.modified().ok()
            };
            if let Some(source) = spec.sweep.as_ref().and_then(|sweep| sweep.source.as_ref())
                && changed_at(source).is_some_and(|at| Timestamp::of(at) > job.submitted_at)
            {
                say!(
                    "note: {source} has changed, but job {0} keeps its own rows; for the new ones, submit again with \
                     --array $(dunlin tasks {0} --state failed --ids)",
                    job.id
                );
            }
            if !has_new_command
                && let (Some(text), Some(source)) = (spec.program.script(), &spec.source)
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
