//! Signals for tasks: from a user, or as a warning of the time limit.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::state::named_enum;
use super::units::parse_duration;
use super::{Invalid, invalid};

named_enum!(
    /// Which of a task's processes a signal goes to.
    #[derive(Default)]
    Reach {
        #[default]
        Group = "group",
        Command = "command",
        Steps = "steps",
        All = "all",
    }
);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskSignal {
    pub number: i32,
    pub reach: Reach,
}

impl TaskSignal {
    pub fn named(word: &str) -> Option<i32> {
        let name = word.to_uppercase();
        let signal = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse::<nix::sys::signal::Signal>();
        signal.ok().map(|signal| signal as i32)
    }

    /// By its name, or in digits.
    pub fn number_of(word: &str) -> Option<i32> {
        Self::named(word).or(word.parse().ok().filter(|number| (1..=libc::SIGRTMAX()).contains(number)))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: TaskSignal,
    /// How long before the time limit.
    pub lead_ms: u64,
}

/// `USR1@90s`, or `steps:USR1@90s`.
impl FromStr for Warning {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let Some((signal, lead)) = text.split_once('@') else { invalid!("write a signal and a time, as in USR1@90s") };
        let (reach, name) = signal.split_once(':').unwrap_or((Reach::default().name(), signal));
        let Some(number) = TaskSignal::number_of(name) else { invalid!("there is no signal {name}") };
        Ok(Self {
            signal: TaskSignal { number, reach: reach.parse()? },
            lead_ms: parse_duration(lead)?.as_millis() as u64,
        })
    }
}
