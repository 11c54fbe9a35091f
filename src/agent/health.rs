//! The node's health check: a command that runs like a task, under a runner of its own, so that it is bounded in time
//! and leaves nothing behind.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::runners::start_runner;
use crate::messages::wire::runner::{Assignment, FromRunner, Hooks, RunnerSetup, TaskStart, ToRunner, output_charge};
use crate::model::environment::Environment;
use crate::model::ids::JobId;
use crate::model::outcome::{Outcome, Reason};
use crate::model::spec::{JobDefinition, JobSpec};
use crate::model::time::Timestamp;
use crate::net::lock::Lock;

const TIME_LIMIT: Duration = Duration::from_secs(30);
const REASON_BYTES: usize = 200;

pub struct HealthCheck {
    pub command: String,
    pub setup: RunnerSetup,
    pub lock: Rc<Lock>,
}

impl HealthCheck {
    /// Runs the check, and gives the reason why the node is unhealthy, if it is. An error means that the check could
    /// not run.
    pub async fn run(&self) -> io::Result<Option<String>> {
        let spec = JobSpec {
            args: vec!["-c".into(), (&self.command).into()],
            time_limit_ms: Some(TIME_LIMIT.as_millis() as u64),
            // A task that is never run again needs no lease, so the runner does not freeze the check.
            rerun: false,
            ..JobSpec::command("/bin/sh")
        };
        let environment =
            Arc::new(Environment::inherit(std::env::vars_os().map(|(name, value)| (name.into(), value.into())), &[]));
        let owner = String::new();
        let job = JobDefinition { id: JobId(0), revision: 0, owner, submitted_at: Timestamp::now(), spec, environment };
        // The check sees every GPU of the node.
        let task = TaskStart {
            attempt: 1,
            cpu_count: 1,
            gpus: (0..self.setup.gpus.offered.len() as u32).collect(),
            ..TaskStart::default()
        };
        let (_, mut runner) = start_runner(&self.lock).await?;
        runner.queue(&ToRunner::Setup(RunnerSetup { cgroup: None, grace: Duration::ZERO, ..self.setup.clone() }))?;
        runner.queue(&ToRunner::Job(Assignment {
            job: Arc::new(job),
            script: None,
            login: None,
            hooks: Hooks::default(),
        }))?;
        runner.send(&ToRunner::Start { task, lease_end: Duration::ZERO }).await?;
        let mut said = Vec::new();
        loop {
            match runner.receive_answer().await? {
                FromRunner::Output { data, .. } => {
                    said.extend(data.iter().take(REASON_BYTES - said.len()));
                    runner.send(&ToRunner::Credit(output_charge(data.len()))).await?;
                }
                FromRunner::Ended { outcome, .. } => return Ok(verdict(&String::from_utf8_lossy(&said), outcome)),
                FromRunner::Started(_) | FromRunner::Freed | FromRunner::Unfit(_) => {}
            }
        }
    }
}

fn verdict(said: &str, outcome: Outcome) -> Option<String> {
    let first_line = said.lines().map(str::trim).find(|line| !line.is_empty());
    Some(match (outcome.reason?, first_line, outcome.exit_code) {
        (Reason::TimeLimit, ..) => format!("no answer within {TIME_LIMIT:?}"),
        (_, Some(line), _) => line.into(),
        (_, None, Some(code)) => format!("exit code {code}"),
        (reason, None, None) => outcome.error.unwrap_or_else(|| reason.to_string()),
    })
}
