//! A command that stays with its job, while that has yet to start.

use std::time::Duration;

use crate::cli::error::{Done, Failure};
use crate::cli::output::say;
use crate::cli::progress::Watcher;
use crate::cli::run::{self, Host};
use crate::client::Client;
use crate::messages::wire::client::Submitted;
use crate::model::ids::JobId;
use crate::model::state::State;
use crate::net::endpoint::Endpoint;

const SILENT_WAIT: Duration = Duration::from_secs(1);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Says that a job has to wait, and gives it up when its patience has run out.
pub struct Waiting {
    pub command: &'static str,
    pub endpoint: Endpoint,
    pub is_quiet: bool,
    pub patience: Option<Duration>,
}

impl Host for Waiting {
    const SHOWS_PROGRESS: bool = false;

    fn greet(&self, Submitted { misfit, .. }: &Submitted) -> Done {
        misfit.as_ref().inspect(|misfit| say!("{}: warning: {misfit}", self.command));
        Ok(())
    }

    fn conclude(&self, watcher: &Watcher, is_single: bool, signal: Option<i32>) -> Done {
        run::conclude(watcher, is_single, signal)
    }

    async fn oversee(&self, job: JobId) -> Failure {
        let (began, mut client, mut has_waited) =
            (std::time::Instant::now(), Client::new(self.endpoint.clone()), false);
        let tell = |news: &str| (!self.is_quiet).then(|| say!("{}: job {job} {news}", self.command));
        tokio::time::sleep(SILENT_WAIT).await;
        let state = async |client: &mut Client| client.job_detail(job.into()).await.map(|job| job.view.state).ok();
        loop {
            match state(&mut client).await {
                Some(State::Waiting | State::Held)
                    if self.patience.is_some_and(|patience| began.elapsed() >= patience) =>
                {
                    return Failure::Refused(format!(
                        "Unable to allocate resources: job {job} has not started in time"
                    ));
                }
                Some(State::Waiting | State::Held) if !std::mem::replace(&mut has_waited, true) => {
                    _ = tell("queued and waiting for resources")
                }
                Some(State::Waiting | State::Held) | None => {}
                Some(state) => {
                    (has_waited && state == State::Running).then(|| tell("has been allocated resources"));
                    drop(client);
                    return std::future::pending().await;
                }
            }
            tokio::time::sleep(CHECK_INTERVAL.max(began.elapsed() / 20).min(10 * SILENT_WAIT)).await;
        }
    }
}
