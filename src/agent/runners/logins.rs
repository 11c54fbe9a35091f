//! The accounts that tasks run as. A look-up may hang on a directory server, so it holds up only that user's tasks.

use std::collections::HashMap;
use std::time::Instant;

use super::{AgentMailbox, RunnerEvent};
use crate::agent::state::Start;
use crate::exec::{context, users};
use crate::messages::agent::ToAgentActor;
use crate::messages::wire::runner::Login;
use crate::model::ids::AttemptKey;

/// A user's account on this node, or the reason why the user cannot run here.
pub type Found = Result<Login, String>;

/// A user's name, and that of the primary group that they submitted with.
pub type Identity = (String, Option<String>);

#[derive(Default)]
pub struct Logins {
    known: HashMap<Identity, (Instant, Found)>,
    waiting: HashMap<Identity, Vec<Start>>,
}

impl Logins {
    /// Gives the task back with its owner's account. If that must be looked up first, it keeps the task and gives None.
    pub fn resolve(&mut self, start: Start, agent: &AgentMailbox) -> Option<(Start, Found)> {
        let user = &(start.job.owner.clone(), context::group(&start.job.environment).map(String::from));
        if let Some((_, found)) = self.known.get(user).filter(|(at, _)| at.elapsed() < users::KEPT_FOR) {
            return Some((start, found.clone()));
        }
        let waiting = self.waiting.entry(user.clone()).or_insert_with(|| {
            let (user, (name, group)) = (user.clone(), user.clone());
            agent.send_when(async move {
                let found = tokio::task::spawn_blocking(move || users::login_with_group(&name, group.as_deref())).await;
                ToAgentActor::Executor(RunnerEvent::LookedUp(
                    user,
                    found.unwrap_or_else(|panic| Err(panic.to_string())),
                ))
            });
            Vec::new()
        });
        waiting.push(start);
        None
    }

    /// Records the result of a look-up, and returns the tasks that waited for it.
    pub fn note(&mut self, user: Identity, found: Found) -> Vec<Start> {
        let waiting = self.waiting.remove(&user).unwrap_or_default();
        // Users choose the names of groups, so without this they could make the map grow without end.
        self.known.retain(|_, (at, _)| at.elapsed() < users::KEPT_FOR);
        self.known.insert(user, (Instant::now(), found));
        waiting
    }

    /// Drops a task that waits for a look-up. Returns whether there was one.
    pub fn forget(&mut self, key: AttemptKey) -> bool {
        self.waiting.values_mut().any(|waiting| waiting.extract_if(.., |start| start.key == key).count() > 0)
    }
}
