//! The states that users see, of tasks and of jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Declares an enum whose overrides have fixed names in JSON, SQL and on the command line.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$mark:meta])* $task_override:ident = $text:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[derive(schemars::JsonSchema)]
        pub enum $name {
            $($(#[$mark])* #[serde(rename = $text)] $task_override),+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$task_override),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$task_override => $text),+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let known = Self::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(text.trim()));
                known.copied().ok_or_else(|| $crate::model::Invalid(format!("choose from {}", [$($text),+].join(", "))))
            }
        }
    };
}
pub(crate) use named_enum;

named_enum!(State {
    Waiting = "waiting",
    Held = "held",
    Running = "running",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
});

impl State {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }

    /// An empty filter admits every state.
    pub fn passes(self, filter: &[State]) -> bool {
        filter.is_empty() || filter.contains(&self)
    }
}

/// How many tasks are in each state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub total: u64,
    pub waiting: u64,
    pub held: u64,
    pub running: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
}

impl Counts {
    fn field(&mut self, state: State) -> &mut u64 {
        match state {
            State::Waiting => &mut self.waiting,
            State::Held => &mut self.held,
            State::Running => &mut self.running,
            State::Succeeded => &mut self.succeeded,
            State::Failed => &mut self.failed,
            State::Cancelled => &mut self.cancelled,
        }
    }

    pub fn of(mut self, state: State) -> u64 {
        *self.field(state)
    }

    pub fn add(&mut self, state: State, tasks: u64) {
        *self.field(state) += tasks;
        self.total += tasks;
    }

    pub fn remove(&mut self, state: State, tasks: u64) {
        *self.field(state) -= tasks;
        self.total -= tasks;
    }

    /// Swaps one summand of a sum of counts for another.
    pub fn replace(&mut self, old: Counts, new: Counts) {
        for &state in State::ALL {
            self.add(state, new.of(state));
            self.remove(state, old.of(state));
        }
    }

    pub fn unfinished(self) -> u64 {
        self.waiting + self.held + self.running
    }

    /// With the failed tasks counted as succeeded, unless there are more than `allowed`.
    pub fn excusing(self, allowed: u32) -> Self {
        if self.failed > allowed.into() {
            self
        } else {
            Self { succeeded: self.succeeded + self.failed, failed: 0, ..self }
        }
    }

    /// The state of a job with these tasks.
    pub fn state(self) -> State {
        let by_weight = [State::Running, State::Waiting, State::Held, State::Failed, State::Cancelled];
        by_weight.into_iter().find(|state| self.of(*state) > 0).unwrap_or(State::Succeeded)
    }
}
