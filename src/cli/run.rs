//! `run`.

use super::console::{self, Console, Part, Parting};
use super::{keyboard, staging};
use crate::client::tunnel::Tunnel;
use crate::messages::wire::tunnel::{AttachRequest, FromStep, Launch, MAIN_ATTACH_ID, Purpose, Rendezvous, ToStep};
use std::io::{self, IsTerminal};
use std::num::NonZero;
use std::pin::pin;

use clap::Args;

use super::Place;
use super::embedded::Embedded;
use super::error::{Done, Failure};
use super::job_args::{JobArgs, print_first_commands};
use super::output::{plural, say};
use super::progress::Watcher;
use super::submit::warn_of_misfit;
use crate::client::Client;
use crate::exec::signals::termination;
use crate::messages::wire::client::{Follow, Request, Submission, Submitted, Watched};
use crate::model::ids::JobId;
use crate::model::outcome::Reason;
use crate::model::spec::{Input, JobSpec, Stream};
use crate::model::target::{Action, Selection, Target};
use crate::net::endpoint::Endpoint;

const ENDING_PATIENCE: std::time::Duration = std::time::Duration::from_secs(20);

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    job: JobArgs,
    /// Give the task a terminal, as for a shell. What it shows there is not captured
    #[arg(long, conflicts_with_all = ["array", "each_line", "each_row", "stdout", "stderr", "retries", "retry_mem"])]
    pty: bool,
    /// Run on a temporary cluster on this host, even if there is another
    #[arg(long)]
    local: bool,
}

impl Run {
    pub async fn execute(self, place: &Place) -> Done {
        let (dry_run, mut submission) = (self.job.dry_run, self.job.into_submission(true)?);
        if dry_run {
            return print_first_commands(&submission.spec, &submission.rows);
        }
        let first_input = choose_input(&mut submission, self.pty)?;
        if self.local {
            say!("running on an embedded cluster, which ends with this command");
        } else {
            let mut client = place.client()?;
            if !matches!(client.endpoint(), Endpoint::Folder(folder) if !folder.holds_cluster()) {
                // A shared cluster's login host is no place for the work.
                if matches!(client.endpoint(), Endpoint::Folder(_)) {
                    client.reach().await.map_err(|cause| Failure::Unreachable(format!("{cause}, or pass --local")))?;
                }
                return run_on(client, submission, first_input, Native { embedded: false }).await;
            }
            if crate::net::system::socket().is_some() {
                return Err(Failure::Unreachable(format!(
                    "there is no cluster {}, and this host has a shared one; to use that, leave out DUNLIN_DIR and --dir, \
                     or pass --local to run on this host",
                    client.endpoint()
                )));
            }
            say!("no cluster is set up, so this runs on an embedded one; `dunlin up` starts one that lasts");
        }
        if submission.hold || submission.spec.is_open() {
            return Err(Failure::Usage("on the embedded cluster, nobody could release a job or close it".into()));
        }
        let embedded = Embedded::start()?;
        run_on(
            super::client_of(Endpoint::Folder(embedded.folder())),
            submission,
            first_input,
            Native { embedded: true },
        )
        .await
    }
}

/// Returns what it has read of stdin. Where that is at its end already, as `/dev/null` is, the task needs no pipe.
pub fn choose_input(
    Submission { spec, cancel_on_disconnect, .. }: &mut Submission,
    has_terminal: bool,
) -> Result<Option<Vec<u8>>, Failure> {
    let is_fed = *cancel_on_disconnect && spec.stdin.is_none();
    let first = (is_fed && !has_terminal).then(keyboard::peek).flatten().transpose();
    let first = first.map_err(|error| Failure::Usage(format!("cannot read stdin: {error}")))?;
    spec.input = match first.as_deref() {
        _ if has_terminal => Input::Terminal,
        _ if !is_fed => Input::Nothing,
        Some([]) => Input::Nothing,
        Some(_) => Input::Taken,
        None => Input::Open,
    };
    Ok(first)
}

/// Passes stdin on. The task hears of it only once there is some, or its end. If this stops short, the task is ended.
async fn feed(endpoint: Endpoint, job: JobId, spec: &JobSpec, first: Option<Vec<u8>>) -> Done {
    let mut pieces = keyboard::listen(first);
    let Some(first) = pieces.recv().await else { return Ok(()) };
    let matters = !io::stdin().is_terminal() && !first.as_ref().is_ok_and(Vec::is_empty);
    if matters && (spec.retries > 0 || spec.retry_mem.is_some()) {
        say!("warning: stdin can be sent only once, so the task is not retried; give it a file to read instead");
    }
    let rendezvous = Rendezvous { job, attach_id: rand::random::<NonZero<u64>>().get(), is_caller: true };
    let attach_request =
        AttachRequest { index: spec.array.index_at(0), node: None, purpose: Purpose::Input { matters } };
    let mut tunnel: Tunnel<FromStep, ToStep> =
        Tunnel::open(endpoint, rendezvous, Some(attach_request), console::TRIES).await?;
    let mut piece = Some(first);
    loop {
        match piece.take() {
            Some(Ok(data)) => tunnel.send(&ToStep::Input(data.into())),
            Some(Err(error)) => {
                say!("error: cannot read stdin: {error}");
                return Ok(());
            }
            None => {}
        }
        tokio::select! {
            Some(next) = pieces.recv(), if tunnel.has_room() => piece = Some(next),
            heard = tunnel.next() => if heard.is_err() { return Ok(()) },
        }
    }
}

/// How the task ends is for the watch to say. This returns only with a signal to this process, or for a task that is left
/// waiting for its client.
async fn attend(endpoint: Endpoint, job: JobId, spec: &JobSpec, first_input: Option<Vec<u8>>) -> Result<i32, Failure> {
    let parting = match spec.input {
        Input::Nothing => Ok(None),
        Input::Open | Input::Taken => feed(endpoint, job, spec, first_input).await.map(|()| None),
        Input::Terminal => {
            let parts = vec![Part {
                node: None,
                attach_id: MAIN_ATTACH_ID,
                launch: Launch { terminal: Some(keyboard::terminal()), ..Launch::default() },
            }];
            let index = spec.array.index_at(0);
            Console { endpoint, job, index, parts, manner: Default::default(), tries: console::TRIES }
                .attend()
                .await
                .map(Some)
        }
    };
    match parting {
        Ok(Some(Parting::Interrupted(signal))) => Ok(signal),
        Ok(_) => std::future::pending().await,
        Err(failure) => {
            // Most likely the task is ending, and that is the cause.
            tokio::time::sleep(ENDING_PATIENCE).await;
            Err(failure)
        }
    }
}

/// What differs between the commands that stay with their job.
pub trait Host {
    const SHOWS_PROGRESS: bool;

    fn greet(&self, submitted: &Submitted) -> Done;

    /// Goes on beside the job, which is cancelled if this ends.
    async fn oversee(&self, _job: JobId) -> Failure {
        std::future::pending().await
    }

    /// `signal` is what this process has been ended with.
    fn conclude(&self, watcher: &Watcher, is_single: bool, signal: Option<i32>) -> Done;

    fn is_embedded(&self) -> bool {
        false
    }
}

struct Native {
    embedded: bool,
}

impl Host for Native {
    const SHOWS_PROGRESS: bool = true;

    fn greet(&self, submitted: &Submitted) -> Done {
        if let Some(misfit) = submitted.misfit.as_ref().filter(|_| self.embedded) {
            return Err(Failure::Refused(format!("it can never fit on this host: {misfit}")));
        }
        warn_of_misfit(submitted);
        Ok(())
    }

    fn conclude(&self, watcher: &Watcher, is_single: bool, signal: Option<i32>) -> Done {
        conclude(watcher, is_single, signal)
    }

    fn is_embedded(&self) -> bool {
        self.embedded
    }
}

pub async fn run_on<H: Host>(
    mut client: Client,
    submission: Submission,
    first_input: Option<Vec<u8>>,
    host: H,
) -> Done {
    let (is_single, cancel_on_disconnect, spec) =
        (submission.spec.is_lone_task(), submission.cancel_on_disconnect, submission.spec.clone());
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
    host.greet(&submitted)?;

    let mut watcher = Watcher::default();
    (watcher.lines.whole, watcher.wants_bar, watcher.cancel_on_disconnect) =
        (!is_single, H::SHOWS_PROGRESS && spec.input != Input::Terminal, cancel_on_disconnect);
    let follow = Follow { streams: vec![Stream::Stdout, Stream::Stderr], attempt: None, after: 0 };
    let watched = {
        let mut watching =
            pin!(watcher.watch(&mut client, Watched::Resolved(vec![Selection::whole(job)]), Some(follow)));
        let ended = match signal {
            Some(_) => None,
            None => tokio::select! {
                ended = &mut watching => Some(ended),
                parting = attend(canceller.endpoint().clone(), job, &spec, first_input) => {
                    signal = parting.as_ref().ok().copied();
                    parting.err().map(Err)
                }
                failure = host.oversee(job) => Some(Err(failure)),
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
        Ok(()) => {
            let concluded = host.conclude(&watcher, is_single, signal);
            let fetched = fetch_results(&mut client, job, &spec, concluded.is_err()).await;
            // The cluster ends with this command.
            if host.is_embedded() && spec.on_end.is_some() {
                unless_interrupted(async { Ok(client.tell(&Request::AwaitNotice(job)).await?) }).await?;
            }
            concluded.and(fetched)
        }
        Err(Failure::Unreachable(cause)) => {
            Err(Failure::Unreachable(format!("{cause}. Job {job} may still be running: see `dunlin job {job}`")))
        }
        Err(failure @ Failure::Exit(_)) => Err(failure),
        // Its output has nowhere to go.
        Err(failure) => {
            cancel(&mut canceller, job).await?;
            Err(if matches!(failure, Failure::ClosedPipe) { killed_by(libc::SIGPIPE) } else { failure })
        }
    }
}

/// Those that the server could not deliver by itself.
async fn fetch_results(client: &mut Client, job: JobId, spec: &JobSpec, has_failed: bool) -> Done {
    if !spec.stage_out.is_empty() {
        staging::enter(spec.cwd.as_os_str().as_ref())?;
        if unless_interrupted(async { Ok(client.fetch(vec![job.into()]).await?) }).await? > 0 && has_failed {
            say!("note: the results that the server kept have now been fetched");
        }
    }
    Ok(())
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

pub fn conclude(watcher: &Watcher, is_single: bool, signal: Option<i32>) -> Done {
    let Some(ended) = watcher.unsuccessful.values().next() else {
        if watcher.counts.failed > 0 {
            say!("note: {} failed, which --allow-failures allows", plural(watcher.counts.failed, "task"));
        }
        return watcher.incomplete.clone().map_or(Ok(()), |cause| Err(Failure::Refused(cause)));
    };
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
