//! HTCondor's user log, as far as it must be read back.

use std::collections::HashMap;
use std::io::{self, BufRead};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::state::State;

/// The helper that writes a user's logs ends after so long without work.
pub const LOG_WRITER_IDLE: Duration = Duration::from_secs(20);

pub const SUBMITTED: u16 = 0;
pub const EXECUTING: u16 = 1;
pub const TERMINATED: u16 = 5;
pub const ABORTED: u16 = 9;
pub const HELD: u16 = 12;
pub const RELEASED: u16 = 13;

/// What a log says of a task.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Logged {
    Unknown,
    Nothing,
    /// With its count of attempts.
    As(State, u32),
}

#[derive(Debug, Clone)]
pub struct Heading {
    pub code: u16,
    pub job: u64,
    pub index: u32,
    /// Local, and so written that later ones sort after it.
    pub time: String,
}

impl Heading {
    /// `005 (012.000.000) 2027-01-02 08:00:00 Job terminated.`
    pub fn of(line: &str) -> Option<Self> {
        let (code, rest) = line.split_once(" (").filter(|(code, _)| code.len() == 3)?;
        let (id, rest) = rest.split_once(") ")?;
        let mut numbers = id.split('.');
        let (job, index) = (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?);
        Some(Self { code: code.parse().ok()?, job, index, time: rest.chars().take(19).collect() })
    }

    pub fn is_end(&self) -> bool {
        matches!(self.code, TERMINATED | ABORTED)
    }
}

/// A line of the event for any start but the first.
pub const ATTEMPT_LINE: &str = "\tNumJobStarts = ";

/// By job and task: its last event, and the last attempt whose start is there.
pub type Endings = HashMap<(u64, u32), (Heading, u32)>;

pub fn endings(log: impl BufRead) -> io::Result<Endings> {
    let (mut all, mut current) = (Endings::new(), None);
    for line in log.split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        if let Some(event) = Heading::of(&line) {
            let key = *current.insert((event.job, event.index));
            let attempt = match event.code {
                SUBMITTED => 0,
                EXECUTING => 1,
                _ => all.get(&key).map_or(0, |(_, attempt)| *attempt),
            };
            all.insert(key, (event, attempt));
        } else if let Some((key, attempt)) =
            current.zip(line.strip_prefix(ATTEMPT_LINE).and_then(|number| number.parse().ok()))
        {
            all.entry(key).and_modify(|(_, last)| *last = attempt);
        }
    }
    Ok(all)
}
