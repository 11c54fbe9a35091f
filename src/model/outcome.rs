//! How a step ended.

use serde::{Deserialize, Serialize};

use super::named::{self, is_default, named_record};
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
        // Killed within its own limit, because its node ran out of memory.
        Evicted = "evicted",
    }
);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Outcome {
    /// None if no process started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    pub finished_at: Timestamp,
    /// None means success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// More on the failure. With success, it names the leftover processes that had to be killed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// The node shut down, or its prolog failed, which is no mark against the task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub interrupted: bool,
}

named_record!(Outcome, named::deserialize);

/// What the step's processes used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_micros: i64,
    /// The most bytes that they held together on one node, counted as `--mem` counts them.
    pub peak_mem: i64,
}

impl Usage {
    /// With that of another node of the same task.
    pub fn plus(self, other: Self) -> Self {
        Self {
            cpu_micros: self.cpu_micros.saturating_add(other.cpu_micros),
            peak_mem: self.peak_mem.max(other.peak_mem),
        }
    }
}

const OUT_OF_MEMORY: &str = "it ran out of memory";

impl Reason {
    /// In words.
    pub fn describe(self, exit_code: Option<i32>, signal: Option<i32>, error: Option<&str>) -> String {
        let cause = match (self, exit_code, signal) {
            (Self::Exit, Some(code), _) => format!("exit code {code}"),
            (Self::Signal, _, Some(signal)) => format!("killed by signal {signal}"),
            (Self::TimeLimit, ..) => "it reached its time limit".into(),
            (Self::OutOfMemory, ..) => return format!("{}; ask for more with --mem", error.unwrap_or(OUT_OF_MEMORY)),
            (Self::Evicted, ..) => return error.unwrap_or("its node ran out of memory").into(),
            (Self::Dependency, ..) => "a dependency can no longer be met".into(),
            (Self::Input, ..) => "its input was cut off".into(),
            (Self::Preempted, ..) => "it gave way to other work".into(),
            (Self::OutputLimit, ..) => "it printed more than the limit on captured output; use --stdout FILE".into(),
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

    /// Keeps what `error` says already.
    pub fn add_error(&mut self, more: String) {
        self.error = Some(match self.error.take() {
            Some(first) => format!("{first}; {more}"),
            None => more,
        });
    }

    /// The task used more than its `--mem`, or without one all that the node has.
    pub fn out_of_memory(self, node: &str) -> Self {
        Self { reason: Some(Reason::OutOfMemory), error: Some(format!("{OUT_OF_MEMORY} on {node}")), ..self }
    }

    /// An end that no exit status describes.
    pub fn without_status(reason: Reason, error: String, finished_at: Timestamp) -> Self {
        Self { reason: Some(reason), error: Some(error), finished_at, ..Self::default() }
    }
}
