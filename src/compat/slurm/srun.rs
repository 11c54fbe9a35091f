//! `srun`: inside an allocation a step, and otherwise a job that is one.

use std::ffi::OsString;

use super::{job_grammar, quiet_client, read_options, request, rows, step};
use crate::cli::Place;
use crate::cli::console::{Console, Manner, TRIES};
use crate::cli::error::{Done, Failure};
use crate::cli::output::say;
use crate::cli::progress::{Watcher, ending};
use crate::cli::run::{self, Host};
use crate::cli::steps::own_console;
use crate::client::options::spec::Work;
use crate::client::{Client, pick};
use crate::compat::getopt::{Grammar, Options};
use crate::compat::waiting::Waiting;
use crate::messages::wire::client::{Request, Submitted};
use crate::messages::wire::tunnel::RankEnd;
use crate::model::ids::JobId;
use crate::model::outcome::Reason;
use crate::model::spec::Program;
use crate::model::text::OsText;
use crate::net::endpoint::Endpoint;

const GRAMMAR: Grammar = job_grammar('r');
/// Those that a step reads. The others describe its job.
const STEP_VARIABLES: Grammar = Grammar::of(
    "label              -  yes  -  LABELIO
     overlap            -  yes  -  OVERLAP
     wait=              -  yes  -  WAIT
     kill-on-bad-exit=  -  yes  -  KILL_BAD_EXIT",
);
/// Those that a job of its own passes on to its step. With any of them, even one rank needs a step.
const STEP_OPTIONS: [&str; 5] = ["label", "output", "error", "kill-on-bad-exit", "wait"];

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (options, command) = read_options(GRAMMAR, words)?;
    if command.is_empty() {
        return Err(Failure::Refused("No command given to execute.".into()));
    }
    request::check_choices(&options)?;
    redirect_input(&options)?;
    if command.iter().any(|word| word == ":") {
        return Err(Failure::Usage("a heterogeneous job, with `:`, is not supported by dunlin".into()));
    }
    let outer = std::env::var("SLURM_JOB_ID").or_else(|_| std::env::var("SLURM_JOBID")).ok();
    let console = match (options.text("jobid"), outer, own_console()) {
        (None, None, _) => {
            return run_as_job(GRAMMAR.read_variables("SLURM_")?.under(options), command, quiet_client(&place)?).await;
        }
        (None, Some(_), Ok(console)) => console,
        (Some(id), ..) | (None, Some(id), Err(_)) => console_of(&id, quiet_client(&place)?).await?,
    };
    step::run(console, &STEP_VARIABLES.read_variables("SLURM_")?.under(options), command).await
}

/// Only the first rank gets any.
fn redirect_input(options: &Options) -> Done {
    let path = match options.text("input").as_deref() {
        None | Some("0") => return Ok(()),
        Some("none") => "/dev/null".to_owned(),
        Some(other) if other == "all" || other.contains('%') || other.parse::<u32>().is_ok() => {
            return Err(Failure::Usage(format!(
                "--input={other} is not supported by dunlin, which gives input to task 0"
            )));
        }
        Some(path) => path.into(),
    };
    let file = std::fs::File::open(&path)
        .map_err(|error| Failure::Refused(format!("Could not open stdin file {path}: {error}")))?;
    Ok(rustix::stdio::dup2_stdin(file).map_err(std::io::Error::from)?)
}

async fn console_of(id: &str, mut client: Client) -> Result<Console, Failure> {
    let unconfirmed = |cause: String| Failure::Refused(format!("Unable to confirm allocation for job {id}: {cause}"));
    let target = rows::parse_id(id).ok_or_else(|| unconfirmed("Invalid job id specified".into()))?;
    let found = client
        .ask(&Request::Allocation(target), pick!(Allocation))
        .await
        .map_err(|error| unconfirmed(error.to_string()))?;
    Ok(Console {
        endpoint: client.endpoint().clone(),
        job: found.key.job,
        index: found.index,
        parts: Vec::new(),
        manner: Manner::default(),
        tries: TRIES,
    })
}

async fn run_as_job(options: Options, command: Vec<OsString>, mut client: Client) -> Done {
    let mut submission = request::submission(&options, Work::command(command.clone())?, None, &mut client).await?;
    let (spec, has_terminal) = (&mut submission.spec, options.has("pty"));
    if let Some(name) = options.last_of(&STEP_OPTIONS).filter(|_| has_terminal) {
        return Err(Failure::Usage(format!("--{name} with --pty is not supported by dunlin")));
    }
    let is_direct = has_terminal || (spec.nodes.is_none() && options.last_of(&STEP_OPTIONS).is_none());
    if !is_direct {
        let words =
            options.words(&STEP_OPTIONS).chain(options.words(&["overcommit"])).chain(["--".into()]).chain(command);
        (spec.program, spec.args) = (Program::Command("srun".into()), words.map(OsText::from).collect());
    }
    let nodes = spec.width();
    for compat in spec.compat.iter_mut() {
        (compat.is_step, compat.is_own_program, compat.ranks) = (is_direct, !is_direct, compat.ranks.or(Some(nodes)));
    }
    // Its output has been shown, and Slurm never runs such a job again.
    (spec.rerun, submission.stays, submission.cancel_on_disconnect) = (false, true, true);
    let first_input = run::choose_input(&mut submission, has_terminal)?;
    let host = waiting("srun", &options, client.endpoint().clone())?;
    run::run_on(client, submission, first_input, Srun { waiting: host, is_direct }).await
}

pub fn waiting(command: &'static str, options: &Options, endpoint: Endpoint) -> Result<Waiting, Failure> {
    Ok(Waiting { command, endpoint, is_quiet: options.has("quiet"), patience: step::patience(options)? })
}

struct Srun {
    waiting: Waiting,
    is_direct: bool,
}

impl Host for Srun {
    const SHOWS_PROGRESS: bool = false;

    fn greet(&self, Submitted { misfit, .. }: &Submitted) -> Done {
        misfit.as_ref().inspect(|misfit| say!("srun: Requested partition configuration not available now: {misfit}"));
        Ok(())
    }

    async fn oversee(&self, job: JobId) -> Failure {
        self.waiting.oversee(job).await
    }

    fn conclude(&self, watcher: &Watcher, _: bool, signal: Option<i32>) -> Done {
        let Some(task) = watcher.unsuccessful.values().next().and_then(|ended| ended.example.as_ref()) else {
            return Ok(());
        };
        let end = match (task.reason, task.signal, task.exit_code) {
            // Its step has said what there is to say.
            (Some(Reason::Exit), _, Some(code)) if !self.is_direct => return Err(Failure::Exit(code as u8)),
            (Some(Reason::Launch), ..) => Some(RankEnd::Unstarted(ending(task))),
            (reason, signal, code) => {
                (!matches!(reason, Some(Reason::Exit | Reason::Signal)))
                    .then(|| say!("srun: error: job {}: {}", task.job, reason.unwrap_or(Reason::Cancelled)));
                signal.map(RankEnd::Signal).or(code.filter(|code| *code != 0).map(RankEnd::Exit))
            }
        };
        let code = end.map_or(1, |end| step::obituary(0, task.node.as_deref().unwrap_or_default(), &end));
        Err(Failure::Exit(signal.map_or(code, |signal| 128 + signal as u8)))
    }
}
