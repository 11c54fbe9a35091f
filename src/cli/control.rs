//! `cancel`, `hold`, `release` and `retry`.

use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{plural, say};
use crate::messages::client::{Request, Watch, Watched};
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

#[derive(Args)]
pub struct Retry {
    /// Jobs or tasks
    #[arg(value_name = "JOB[.TASK]", required = true)]
    targets: Vec<Target>,
    /// Only the failed tasks, or only the cancelled ones
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
}

impl Control {
    pub async fn execute(self, action: Action, place: &Place) -> Done {
        apply(action, Selector { targets: self.targets, name: self.name, user: self.user, states: self.states }, place)
            .await
    }
}

impl Retry {
    pub async fn execute(self, place: &Place) -> Done {
        apply(Action::Retry, Selector { targets: self.targets, name: None, user: None, states: self.states }, place)
            .await
    }
}

async fn apply(action: Action, selector: Selector, place: &Place) -> Done {
    let mut client = place.client()?;
    let done = client.control(action, selector).await?;
    let (verb, eligible) = match action {
        Action::Cancel => ("cancelled", "unfinished"),
        Action::Hold => ("held", "waiting"),
        Action::Release => ("released", "held"),
        Action::Retry => ("queued again", "failed or cancelled"),
    };
    if action == Action::Hold && done.running > 0 {
        say!("going on, and held if they come to run again: {}", plural(done.running, "running task"));
    }
    match done.tasks {
        0 if done.running > 0 || done.refusal.is_some() => {}
        0 => say!("nothing to do: no {eligible} task was selected"),
        tasks => say!("{verb}: {}", plural(tasks, "task")),
    }
    if !done.ending.is_empty() {
        let watch = Request::Watch(Watch { watched: Watched::Resolved(done.ending), progress: false, output: None });
        if !matches!(tokio::time::timeout(ENDING_PATIENCE, client.tell(&watch)).await, Ok(Ok(()))) {
            say!("some are still ending, and are killed after their grace period; `dunlin wait` waits for that");
        }
    }
    done.refusal.map_or(Ok(()), |cause| Err(Failure::Refused(cause)))
}
