//! `cancel`, `hold`, `release` and `requeue`.

use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{plural, say};
use crate::client::Client;
use crate::messages::wire::client::{Controlled, Request, Watch, Watched};
use crate::model::state::State;
use crate::model::target::{Action, Selector, Target};

/// Most tasks end at SIGTERM, and then the next command sees them cancelled. The others are not waited for.
const ENDING_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Control {
    /// Jobs or tasks
    #[arg(value_name = "JOB[.TASK]", required_unless_present_any = ["all", "name", "states", "user"])]
    targets: Vec<Target>,
    /// All of your jobs
    #[arg(long, conflicts_with = "targets")]
    all: bool,
    /// Only jobs of this name
    #[arg(long)]
    name: Option<String>,
    /// Only this user's jobs; for another user, that takes an admin, whose hold they cannot lift
    #[arg(long)]
    user: Option<String>,
    /// Only tasks in these states, such as waiting,held
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
}

impl Control {
    pub async fn execute(self, action: Action, place: &Place) -> Done {
        let mut client = place.client()?;
        let selector = Selector { targets: self.targets, name: self.name, user: self.user, states: self.states };
        report(action, client.control(action, selector).await?, &mut client).await
    }
}

pub async fn report(action: Action, done: Controlled, client: &mut Client) -> Done {
    let (verb, eligible) = match action {
        Action::Cancel => ("cancelled", "unfinished"),
        Action::Requeue => ("requeued", "running"),
        Action::Hold => ("held", "waiting"),
        Action::Release => ("released", "held"),
        Action::Retry | Action::Revive => ("queued again", "failed or cancelled"),
    };
    if action == Action::Hold && done.running > 0 {
        say!("going on, and held if they come to run again: {}", plural(done.running, "running task"));
    }
    match done.tasks {
        0 if done.open_jobs > 0 => say!("{verb}: {}", plural(done.open_jobs, "open job")),
        0 if done.running + done.abandoned > 0 || done.refusal.is_some() => {}
        0 => say!("nothing to do: no {eligible} task was selected"),
        tasks => say!("{verb}: {}", plural(tasks, "task")),
    }
    if done.abandoned > 0 {
        say!("left cancelled, since a dependency cannot be met: {}; see `dunlin why`", plural(done.abandoned, "task"));
    }
    if !done.ending.is_empty() {
        let watch = Request::Watch(Watch {
            watched: Watched::Resolved(done.ending),
            progress: false,
            output: None,
            cancel_on_disconnect: false,
        });
        if !matches!(tokio::time::timeout(ENDING_PATIENCE, client.tell(&watch)).await, Ok(Ok(()))) {
            say!("some are still ending, and are killed after their grace period; `dunlin wait` waits for that");
        }
    }
    done.refusal.map_or(Ok(()), |cause| Err(Failure::Refused(cause)))
}
