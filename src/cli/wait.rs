//! `wait`.

use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::jobs::mention_failures;
use super::progress::Watcher;
use crate::messages::client::{JobFilter, Unsuccessful, Watched};
use crate::model::outcome::Reason;
use crate::model::target::{Jobs, Target};
use crate::model::units::{format_duration, parse_duration};

/// Even with `--timeout 0s`, there is time to hear that the jobs have ended.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(50);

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
        let watched = if self.all { Watched::All(Vec::new()) } else { Watched::Named(self.targets) };
        let watching = watcher.watch(&mut client, watched, None);
        match self.timeout {
            None => watching.await?,
            Some(timeout) => tokio::time::timeout(timeout.max(SHORTEST_TIMEOUT), watching)
                .await
                .map_err(|_| Failure::TimedOut(format!("still not finished after {}", format_duration(timeout))))??,
        }
        // With no other failure in a flow, what dependencies have cancelled is its handling of failures.
        let reason = |ended: &Unsuccessful| ended.example.as_ref().and_then(|task| task.reason);
        if are_flows && watcher.unsuccessful.values().all(|ended| reason(ended) == Some(Reason::Dependency)) {
            watcher.unsuccessful.clear();
        }
        watcher.report_unsuccessful();
        if self.all && watcher.unsuccessful.is_empty() {
            mention_failures(&mut client, JobFilter::default()).await?;
        }
        if watcher.unsuccessful.is_empty() { Ok(()) } else { Err(Failure::Exit(1)) }
    }
}
