//! `wait`.

use std::io::IsTerminal;
use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::jobs::mention_failures;
use super::output::say;
use super::progress::Watcher;
use crate::client::Client;
use crate::exec::users;
use crate::messages::views::JobView;
use crate::messages::why::WaitReason;
use crate::messages::wire::client::{JobFilter, Reply, Request, Watched};
use crate::model::target::{Jobs, Target};
use crate::model::units::{format_duration, parse_duration};
use crate::net::unix::own_uid;

/// Even with `--timeout 0s`, there is time to hear that the jobs have ended.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(50);
const STANDSTILL_AFTER: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Wait {
    /// Jobs or tasks
    #[arg(value_name = "JOB", required_unless_present = "all")]
    targets: Vec<Target>,
    /// All of your unfinished jobs, and any that are submitted meanwhile
    #[arg(long, conflicts_with = "targets")]
    all: bool,
    /// Give up after this long, with exit code 124; the jobs go on
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl Wait {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let mut watcher = Watcher::default();
        watcher.wants_bar = true;
        let are_flows =
            !self.all && self.targets.iter().all(|target| matches!(target.jobs, Jobs::Flow { step: None, .. }));
        let named = self.targets.clone();
        let watched = if self.all { Watched::All(Vec::new()) } else { Watched::Named(self.targets) };
        let mut asker = Client::new(client.endpoint().clone());
        let watching = async {
            tokio::select! {
                done = watcher.watch(&mut client, watched, None) => done,
                never = mention_standstill(&mut asker, &named) => never,
            }
        };
        match self.timeout {
            None => watching.await?,
            Some(timeout) => tokio::time::timeout(timeout.max(SHORTEST_TIMEOUT), watching)
                .await
                .map_err(|_| Failure::TimedOut(format!("still not finished after {}", format_duration(timeout))))??,
        }
        // With no other failure in a flow, what dependencies have cancelled is its handling of failures.
        if are_flows && !watcher.has_own_failure {
            return Ok(());
        }
        watcher.report_unsuccessful();
        if self.all && watcher.unsuccessful.is_empty() {
            mention_failures(&mut client, JobFilter::default()).await?;
        }
        if watcher.unsuccessful.is_empty() { Ok(()) } else { Err(Failure::Exit(1)) }
    }
}

/// For a job that waits for something that only a person can do. This never returns.
async fn mention_standstill(client: &mut Client, targets: &[Target]) -> Done {
    if std::io::stderr().is_terminal() {
        tokio::time::sleep(STANDSTILL_AFTER).await;
        let own = JobFilter { user: users::name_of(own_uid()).ok(), ..JobFilter::default() };
        let is_stuck =
            |job: &JobView| matches!(job.reason, Some(WaitReason::Held | WaitReason::AdminHold | WaitReason::NoNode));
        let pick = |reply| match reply {
            Reply::Job(job, ..) => Some(*job).filter(is_stuck),
            Reply::Jobs(page) => page.into_iter().find(is_stuck),
            _ => None,
        };
        let request = targets.first().map_or(Request::Jobs(own), |target| Request::Job(target.clone()));
        if let Ok([JobView { id, reason: Some(reason), .. }, ..]) = client.gather(&request, pick).await.as_deref() {
            say!("note: job {id} cannot start by itself ({reason}); see `dunlin why {id}`");
        }
    }
    std::future::pending().await
}
