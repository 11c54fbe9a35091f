//! `salloc`: a job that only holds its nodes, while a command runs here.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::Command;

use tokio::sync::Notify;

use super::srun::waiting;
use super::{job_grammar, quiet_client, read_options, request};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::say;
use crate::cli::run::Host;
use crate::client::options::spec::Work;
use crate::client::{Client, ClientError, pick};
use crate::compat::getopt::Grammar;
use crate::exec::process::send_signal;
use crate::exec::signals::Signals;
use crate::messages::wire::client::{Allocation, Follow, Reply, Request, Watch, Watched};
use crate::model::signal::{Reach, TaskSignal};
use crate::model::spec::Stream;
use crate::model::target::{Action, Target};

const GRAMMAR: Grammar = job_grammar('a');
/// It says when it is ready, and ends well on one signal and badly on another.
const HOLDER: &str =
    "sleep 2147483647 & trap 'kill $!; exit 0' ALRM; trap 'kill $!; exit 1' VTALRM; echo allocated; wait";

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (given, command) = read_options(GRAMMAR, words)?;
    let (options, mut client) = (GRAMMAR.read_variables("SALLOC_")?.under(given), quiet_client(&place)?);
    let mut submission =
        request::submission(&options, Work::command(["/bin/sh", "-c", HOLDER])?, Some("interactive"), &mut client)
            .await?;
    let (cancel_on_disconnect, folder) =
        (!options.has("no-shell"), std::mem::replace(&mut submission.spec.cwd, "/".into()));
    (submission.spec.rerun, submission.cancel_on_disconnect) = (false, cancel_on_disconnect);
    submission.spec.warning.iter_mut().for_each(|warning| warning.signal.reach = Reach::Steps);
    let tell = |news: String| (!options.has("quiet")).then(|| say!("salloc: {news}"));
    let mut signals = Signals::catch([libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP])?;
    let (mut other, waiting) = (quiet_client(&place)?, waiting("salloc", &options, client.endpoint().clone())?);
    let job = client
        .submit(submission)
        .await
        .map_err(|error| Failure::Refused(format!("Job submit/allocate failed: {error}")))?
        .job;

    let (ready, output) = (Notify::new(), Some(Follow { streams: vec![Stream::Stdout], attempt: None, after: 0 }));
    let note = |reply| {
        matches!(reply, Ok(Reply::Output(_))).then(|| ready.notify_one());
        Ok::<_, ClientError>(())
    };
    let mut ended = pin!(client.watch(
        Watch { watched: Watched::Named(vec![job.into()]), progress: false, output, cancel_on_disconnect },
        note
    ));
    let failure = tokio::select! {
        biased;
        () = ready.notified() => None,
        _ = &mut ended => Some(Failure::Refused(format!("Job allocation {job} has been revoked."))),
        failure = waiting.oversee(job) => Some(failure),
        _ = signals.arrival() => Some(Failure::Refused("Job aborted due to signal".into())),
    };
    if let Some(failure) = failure {
        other.control(Action::Cancel, Target::from(job).into()).await?;
        return Err(failure);
    }
    tell(format!("Granted job allocation {job}"));
    if !cancel_on_disconnect {
        return Ok(());
    }

    let allocation = other.ask(&Request::Allocation(job.into()), pick!(Allocation)).await?;
    let mut child = local_command(command, &allocation)
        .current_dir(folder.as_os_str())
        .spawn()
        .map_err(|error| Failure::Refused(format!("Unable to exec command: {error}")))?;
    let (pid, mut is_held) = (child.id() as i32, true);
    let mut exited = tokio::task::spawn_blocking(move || child.wait());
    let status = loop {
        tokio::select! {
            status = &mut exited => break status.map_err(std::io::Error::from)??,
            _ = &mut ended, if is_held => {
                is_held = false;
                say!("salloc: Job allocation {job} has been revoked.");
            }
            // The terminal sends the other two to the command as well.
            signal = signals.arrival() => {
                if matches!(signal, libc::SIGTERM | libc::SIGHUP) {
                    send_signal(pid, signal);
                }
            }
        }
    };
    if is_held {
        tell(format!("Relinquishing job allocation {job}"));
        release(&mut other, job.into(), status.success()).await?;
        ended.await?;
    }
    if status.success() {
        Ok(())
    } else {
        Err(Failure::Exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8))
    }
}

fn local_command(words: Vec<OsString>, allocation: &Allocation) -> Command {
    let mut words = words.into_iter();
    let mut command = Command::new(words.next().or_else(|| std::env::var_os("SHELL")).unwrap_or("/bin/sh".into()));
    // Or `srun` would take the job that this runs in for the allocation.
    for (name, _) in std::env::vars_os()
        .filter(|(name, _)| request::describes_a_job(name) || name == "DUNLIN_JOB_ID" || name == "DUNLIN_RANK")
    {
        command.env_remove(name);
    }
    command.args(words).envs(allocation.attempt_context().job_variables());
    command
}

async fn release(client: &mut Client, job: Target, has_succeeded: bool) -> Done {
    let signal =
        TaskSignal { number: if has_succeeded { libc::SIGALRM } else { libc::SIGVTALRM }, reach: Reach::Command };
    if client.ask(&Request::Signal(vec![job.clone()], signal), pick!(Signalled)).await? == 0 {
        client.control(Action::Cancel, job.into()).await?;
    }
    Ok(())
}
