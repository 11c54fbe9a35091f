//! How a step ended.

use serde::{Deserialize, Serialize};

use super::state::named_enum;
use super::time::Timestamp;

named_enum!(
    /// Why a task did not succeed.
    Reason {
        Exit = "exit",
        Signal = "signal",
        TimeLimit = "time-limit",
        OutOfMemory = "out-of-memory",
        Launch = "launch",
        NodeLost = "node-lost",
        Cancelled = "cancelled",
        Dependency = "dependency",
        Preempted = "preempted",
        Requeued = "requeued",
        OutputLimit = "output-limit",
        Input = "input",
        Staging = "staging",
    }
);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// None if no process started.
    pub started_at: Option<Timestamp>,
    pub finished_at: Timestamp,
    /// None means success.
    pub reason: Option<Reason>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub error: Option<String>,
    pub usage: Option<Usage>,
    /// The node shut down, or its prolog failed, which is no mark against the task.
    pub interrupted: bool,
}

/// What the step's processes used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_micros: i64,
    /// The peak resident bytes of the largest process.
    pub peak_mem: i64,
}

impl Reason {
    /// In words.
    pub fn describe(self, exit_code: Option<i32>, signal: Option<i32>, error: Option<&str>) -> String {
        let cause = match (self, exit_code, signal) {
            (Self::Exit, Some(code), _) => format!("exit code {code}"),
            (Self::Signal, _, Some(signal)) => format!("killed by signal {signal}"),
            (Self::TimeLimit, ..) => "it reached its time limit".into(),
            (Self::OutOfMemory, ..) => "it ran out of memory; ask for more with --mem".into(),
            (Self::Dependency, ..) => "a dependency can no longer be met".into(),
            (Self::Input, ..) => "its input was cut off".into(),
            (Self::Preempted, ..) => "it gave way to other work".into(),
            (Self::OutputLimit, ..) => "the limit on captured output was reached; free some with `dunlin prune`".into(),
            _ => return error.unwrap_or(self.name()).into(),
        };
        error.map_or(cause.clone(), |error| format!("{cause}; {error}"))
    }
}

impl Outcome {
    pub fn describe(&self) -> String {
        self.reason
            .map(|reason| reason.describe(self.exit_code, self.signal, self.error.as_deref()))
            .unwrap_or_default()
    }

    /// An end that no exit status describes.
    pub fn without_status(reason: Reason, error: String, finished_at: Timestamp) -> Self {
        Self { reason: Some(reason), error: Some(error), finished_at, ..Self::default() }
    }
}
