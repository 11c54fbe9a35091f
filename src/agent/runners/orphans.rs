//! When a runner dies. The Agent is a subreaper too, so the task's processes come to it, and it kills them before it
//! reports the task.

use std::collections::HashSet;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid};

use super::{AgentMailbox, RunnerEvent, Runners};
use crate::agent::state::AgentState;
use crate::exec::process::{Reaped, reap, since_boot};
use crate::exec::{cgroup, task_dir, tree};
use crate::messages::agent::ToAgentActor;
use crate::messages::wire::node::EndSummary;
use crate::messages::wire::runner::STUCK_AFTER;
use crate::model::outcome::{Outcome, Reason};
use crate::model::time::Timestamp;

const KILL_INTERVAL: Duration = Duration::from_millis(20);

impl Runners {
    pub(super) fn on_runner_lost(&mut self, number: u64, state: &mut AgentState, agent: &AgentMailbox) {
        let Some(runner) = self.runners.remove(&number) else { return };
        tracing::warn!(runner = %runner.pid, "a runner died");
        self.idle.retain(|idle| *idle != number);
        self.confinement.cpus.give_back(runner.cpus);
        if runner.stuck.is_some() {
            self.report_stuck(state);
        }
        let key = runner.task.map(|task| task.key);
        key.and_then(|key| self.busy.remove(&key));
        self.dead.push((runner.pid, key));
        self.kill_orphans(since_boot() + STUCK_AFTER, state, agent);
    }

    /// Kills every child that is not a runner. Once none is left, or what is left has long had SIGKILL pending, the
    /// dead runners' tasks have really ended.
    pub(super) fn kill_orphans(&mut self, until: Duration, state: &mut AgentState, agent: &AgentMailbox) {
        // A runner that is being started is a child already, and cannot be told from an orphan yet.
        if self.spawning > 0 && since_boot() < until {
            return agent.send_after(KILL_INTERVAL, ToAgentActor::Executor(RunnerEvent::KillOrphans(until)));
        }
        reap_all();
        let runners: HashSet<Pid> = self.runners.values().map(|runner| runner.pid).collect();
        let strays = tree::children(getpid()).into_iter().filter(|child| !runners.contains(child)).collect();
        if !tree::signal(strays, Signal::KILL).is_empty() && since_boot() < until {
            return agent.send_after(KILL_INTERVAL, ToAgentActor::Executor(RunnerEvent::KillOrphans(until)));
        }
        for (runner, task) in std::mem::take(&mut self.dead) {
            self.setup.cgroup.iter().for_each(|node| cgroup::remove_runners_groups(node, runner));
            let scratch = self.setup.scratch.clone();
            tokio::task::spawn_blocking(move || task_dir::remove_those_of(&scratch, runner.as_raw_pid()));
            if let Some(key) = task {
                self.end(
                    key,
                    Outcome::without_status(Reason::NodeLost, "its runner died".into(), Timestamp::now()),
                    EndSummary::default(),
                    state,
                );
            }
        }
    }
}

pub(super) fn reap_all() {
    while let Reaped::Child(..) = reap() {}
}
