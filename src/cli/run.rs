//! `run`.

use std::pin::pin;

use clap::Args;

use super::Place;
use super::embedded::Embedded;
use super::error::{Done, Failure};
use super::job_options::JobArgs;
use super::output::say;
use super::progress::Watcher;
use super::submit::warn_of_misfit;
use crate::client::Client;
use crate::daemon::termination;
use crate::messages::client::{Follow, Submission, Watched};
use crate::model::ids::JobId;
use crate::model::outcome::Reason;
use crate::model::spec::Stream;
use crate::model::target::{Action, Selection, Target};
use crate::net::endpoint::Endpoint;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    job: JobArgs,
    /// Run on a temporary cluster on this host, even if there is another
    #[arg(long)]
    local: bool,
}

impl Run {
    pub async fn execute(self, place: &Place) -> Done {
        let (dry_run, submission) = (self.job.dry_run, self.job.into_submission()?);
        if dry_run {
            return super::sweep::print_first_commands(&submission.spec, &submission.rows);
        }
        if self.local {
            say!("running on an embedded cluster, which ends with this command");
        } else {
            let client = place.client()?;
            if !matches!(client.endpoint(), Endpoint::Folder(folder) if !folder.holds_cluster()) {
                return run_on(client, submission, false).await;
            }
            say!("no cluster is set up, so this runs on an embedded one; `dunlin up` starts one that lasts");
        }
        if submission.hold {
            return Err(Failure::Usage("nobody could release a held job on the embedded cluster".into()));
        }
        let embedded = Embedded::start()?;
        run_on(Client::new(Endpoint::Folder(embedded.folder())), submission, true).await
    }
}

async fn run_on(mut client: Client, submission: Submission, embedded: bool) -> Done {
    let is_single = submission.spec.array.count() == 1;
    // In place before the submit, so that no Ctrl-C can leave the job behind.
    let mut interrupted = pin!(termination(true)?);
    let mut canceller = Client::new(client.endpoint().clone());
    let mut signal = None;
    let submitted = {
        let mut submitting = pin!(client.submit(submission));
        tokio::select! {
            submitted = &mut submitting => submitted?,
            first = &mut interrupted => {
                signal = Some(first);
                unless_interrupted(async { Ok(submitting.await?) }).await?
            }
        }
    };
    let job = submitted.job;
    match &submitted.misfit {
        Some(misfit) if embedded => return Err(Failure::Refused(format!("it can never fit on this host: {misfit}"))),
        _ => warn_of_misfit(&submitted),
    }

    let mut watcher = Watcher::default();
    (watcher.whole_lines, watcher.wants_bar) = (!is_single, true);
    let follow = Follow { streams: vec![Stream::Stdout, Stream::Stderr], attempt: None, after: 0 };
    let watched = {
        let mut watching =
            pin!(watcher.watch(&mut client, Watched::Resolved(vec![Selection::whole(job)]), Some(follow)));
        let ended = match signal {
            Some(_) => None,
            None => tokio::select! {
                ended = &mut watching => Some(ended),
                first = &mut interrupted => {
                    signal = Some(first);
                    None
                }
            },
        };
        match ended {
            Some(ended) => ended,
            None => unless_interrupted(async { cancel(&mut canceller, job).await.and(Ok(watching))?.await }).await,
        }
    };
    watcher.clear_bar();
    match watched {
        Ok(()) => conclude(&watcher, is_single, signal),
        Err(Failure::Unreachable(cause)) => {
            Err(Failure::Unreachable(format!("{cause}. Job {job} is not cancelled: see `dunlin job {job}`")))
        }
        Err(failure @ Failure::Exit(_)) => Err(failure),
        // Its output has nowhere to go.
        Err(failure) => {
            cancel(&mut canceller, job).await?;
            Err(if matches!(failure, Failure::ClosedPipe) { killed_by(libc::SIGPIPE) } else { failure })
        }
    }
}

async fn cancel(client: &mut Client, job: JobId) -> Done {
    client.control(Action::Cancel, Target::from(job).into()).await?;
    Ok(())
}

/// A second Ctrl-C does not wait.
async fn unless_interrupted<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    tokio::select! {
        done = work => done,
        signal = termination(true)? => Err(killed_by(signal)),
    }
}

fn conclude(watcher: &Watcher, is_single: bool, signal: Option<i32>) -> Done {
    let Some(ended) = watcher.unsuccessful.values().next() else { return Ok(()) };
    let task = ended.example.as_ref().filter(|_| is_single);
    // A lone task that exits speaks for itself, as it would in a shell.
    if task.is_none_or(|task| task.reason != Some(Reason::Exit)) {
        watcher.report_unsuccessful();
    }
    Err(match (signal.or(task.and_then(|task| task.signal)), task.and_then(|task| task.exit_code)) {
        (Some(signal), _) => killed_by(signal),
        (None, Some(code @ 1..=255)) => Failure::Exit(code as u8),
        _ => Failure::Exit(1),
    })
}

fn killed_by(signal: i32) -> Failure {
    Failure::Exit(128 + signal as u8)
}
