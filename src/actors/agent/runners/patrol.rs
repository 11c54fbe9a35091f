//! What a runner cannot watch by itself: a start that hangs, and memory that no cgroup limits.

use std::time::Duration;

use rustix::process::Signal;

use super::{AgentMailbox, Runner, RunnerEvent, Runners, Task};
use crate::actors::agent::ToAgentActor;
use crate::exec::process::since_boot;
use crate::exec::{memory, tree};
use crate::messages::runner::{STUCK_AFTER, ToRunner};
use crate::model::outcome::{Outcome, Reason};
use crate::model::time::Timestamp;
use crate::sched::local::Local;

/// Only while there is something to look at.
const PATROL_INTERVAL: Duration = Duration::from_millis(200);

impl Runners {
    pub(super) fn send_patrol(&mut self, agent: &AgentMailbox) {
        let watches_memory = self.setup.cgroup.is_none();
        if self.patrolling || !self.tasks().any(|(.., task)| watches_memory || (!task.started && task.abort.is_some()))
        {
            return;
        }
        self.patrolling = true;
        let watched = |(_, runner, task): (u64, &Runner, &Task)| (task.key, runner.pid, task.mem);
        let (tasks, limit): (Vec<_>, _) =
            (self.tasks().filter(|_| watches_memory).map(watched).collect(), self.confinement.memory);
        agent.send_when(async move {
            tokio::time::sleep(PATROL_INTERVAL).await;
            let measuring = tokio::task::spawn_blocking(move || memory::offenders(&tasks, limit));
            ToAgentActor::Executor(RunnerEvent::Patrol(measuring.await.unwrap_or_default()))
        });
    }

    pub(super) fn end_hung_starts(&mut self, local: &mut Local) {
        let now = since_boot();
        let hung = |(number, runner, task): (u64, &Runner, &Task)| {
            let (at, cause) = task.abort.filter(|(at, _)| !task.started && now >= *at)?;
            runner.socket.send(ToRunner::Stop(cause));
            // Not before the next patrol, so that the runner has the cause by the time that it wakes.
            if task.abort_sent.replace(true) {
                tree::signal_descendants(runner.pid, Signal::KILL);
            }
            (now >= at + STUCK_AFTER).then_some((number, cause))
        };
        for (number, cause) in self.tasks().filter_map(hung).collect::<Vec<_>>() {
            let outcome = Outcome::without_status(
                Reason::Launch,
                "its start hangs, and cannot be killed".into(),
                Timestamp::now(),
            );
            self.on_end(number, cause.overrule(outcome), true, local);
        }
    }
}
