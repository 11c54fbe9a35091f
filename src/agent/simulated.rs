//! The tasks of a simulated node, which start no process: `sleep N` takes N seconds, and anything else succeeds at once.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use super::executor::{AgentMailbox, Executor};
use super::state::{AgentState, Start};
use crate::exec::process::since_boot;
use crate::messages::agent::ToAgentActor;
use crate::messages::wire::node::{EndSummary, Event};
use crate::messages::wire::runner::StopCause;
use crate::model::ids::{AttemptKey, StepId};
use crate::model::outcome::Outcome;
use crate::model::spec::{JobSpec, Program};
use crate::model::time::Timestamp;
use crate::model::units::parse_duration;

const FOREVER: Duration = Duration::from_secs(1_000_000_000);

/// Runs the tasks of one simulated node. All times in it are since boot.
#[derive(Default)]
pub struct Simulated {
    sleeping: BTreeMap<AttemptKey, Sleeper>,
    by_end: BTreeSet<(Duration, AttemptKey)>,
    /// When the timer that is set goes off.
    alarm: Option<Duration>,
}

struct Sleeper {
    started_at: Timestamp,
    ends: Duration,
    /// Why the task will be stopped, if its time limit comes before the end of its sleep.
    cause: Option<StopCause>,
}

fn length(spec: &JobSpec) -> Option<Duration> {
    let (Program::Command(command), [argument]) = (&spec.program, &spec.args[..]) else { return None };
    let argument = (Path::new(command.as_os_str()).file_name()? == "sleep").then(|| argument.to_string())?;
    let seconds = argument
        .parse::<f64>()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds.clamp(0.0, FOREVER.as_secs_f64())).ok());
    seconds.or_else(|| parse_duration(&argument).ok())
}

fn outcome(started_at: Timestamp, finished_at: Timestamp, cause: Option<StopCause>) -> Outcome {
    let (exit_code, signal) = if cause.is_some() { (None, Some(libc::SIGTERM)) } else { (Some(0), None) };
    let outcome = Outcome { started_at: Some(started_at), finished_at, exit_code, signal, ..Outcome::default() };
    cause.into_iter().fold(outcome, |outcome, cause| cause.overrule(outcome))
}

impl Simulated {
    fn end(&mut self, key: AttemptKey, cause: Option<StopCause>, state: &mut AgentState) {
        if let Some(sleeper) = self.sleeping.remove(&key) {
            self.by_end.remove(&(sleeper.ends, key));
            state.ended(
                key,
                outcome(sleeper.started_at, Timestamp::now(), cause.or(sleeper.cause)),
                EndSummary::default(),
            );
        }
    }
}

impl Executor for Simulated {
    /// The only event is that the timer for this time has gone off.
    type Event = Duration;

    fn start(&mut self, Start { key, job, follows, .. }: Start, state: &mut AgentState, _: &AgentMailbox<Self>) {
        let started_at = Timestamp::now();
        // The command runs on a task's first node. The others hold their room until the server stops them.
        let length = if follows { Some(FOREVER) } else { length(&job.spec) };
        let Some(length) = length else {
            return state.ended(key, outcome(started_at, started_at, None), EndSummary::default());
        };
        let limit = job.spec.time_limit_ms.map(Duration::from_millis).filter(|limit| *limit < length && !follows);
        let ends = since_boot() + limit.unwrap_or(length);
        self.sleeping.insert(key, Sleeper { started_at, ends, cause: limit.map(|_| StopCause::TimeLimit) });
        self.by_end.insert((ends, key));
        state.record(key.job, Event::Started { key, step: StepId::MAIN, at: started_at });
    }

    fn stop(&mut self, key: AttemptKey, cause: StopCause, state: &mut AgentState, _: &AgentMailbox<Self>) {
        self.end(key, Some(cause), state);
    }

    fn handle(&mut self, alarm: Duration, state: &mut AgentState, _: &AgentMailbox<Self>) {
        self.alarm.take_if(|set| *set == alarm);
        let now = since_boot();
        while let Some(&(_, key)) = self.by_end.first().filter(|(ends, _)| *ends <= now) {
            self.end(key, None, state);
        }
    }

    fn follow(&mut self, _: &mut AgentState, agent: &AgentMailbox<Self>) {
        if let Some(&(ends, _)) = self.by_end.first().filter(|(ends, _)| self.alarm.is_none_or(|set| *ends < set)) {
            self.alarm = Some(ends);
            agent.send_after(ends.saturating_sub(since_boot()), ToAgentActor::Executor(ends));
        }
    }
}
