//! What users have used: the decaying figure that fair share goes by, and the totals that are kept for good.

use serde::{Deserialize, Serialize};

use super::need::Gpus;
use super::resources::Resources;
use super::time::Timestamp;

/// CPUs, bytes of memory and GPUs; or those times seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub cpus: f64,
    pub mem: f64,
    pub gpus: f64,
}

impl Load {
    pub fn new(resources: Resources, gpus: Gpus) -> Self {
        Self { cpus: resources.cpus as f64, mem: resources.mem as f64, gpus: gpus.count() }
    }

    pub fn times(self, factor: f64) -> Self {
        Self { cpus: self.cpus * factor, mem: self.mem * factor, gpus: self.gpus * factor }
    }

    pub fn plus(self, other: Self) -> Self {
        Self { cpus: self.cpus + other.cpus, mem: self.mem + other.mem, gpus: self.gpus + other.gpus }
    }

    /// The largest part that this is of any of the three.
    pub fn dominant_part_of(self, all: Self) -> f64 {
        let part = |own: f64, all: f64| if all > 0.0 { own / all } else { 0.0 };
        part(self.cpus, all.cpus).max(part(self.mem, all.mem)).max(part(self.gpus, all.gpus)).max(0.0)
    }
}

/// A user within an account, or outside any; or with no user, a whole account.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Association {
    pub account: Option<String>,
    pub user: Option<String>,
}

/// Decayed usage, as it stood at one time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Balance {
    pub association: Association,
    pub usage: Load,
    pub at: Timestamp,
}

/// Usage within one hour of the clock.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct UsageRecord {
    pub from: Timestamp,
    pub to: Timestamp,
    /// Attempts that ended.
    pub attempts: u64,
    pub usage: Load,
}

const HOUR_MICROS: i64 = 3_600_000_000;
/// A node's clock may be wrong by decades, and this bounds the entries that one attempt can make.
const LONGEST_HOURS: i64 = 400 * 24;

impl UsageRecord {
    pub fn hour(&self) -> i64 {
        self.from.0.div_euclid(HOUR_MICROS)
    }

    /// An attempt, cut at the hours.
    pub fn of_attempt(load: Load, started: Timestamp, ended: Timestamp) -> impl Iterator<Item = Self> {
        let started = started.0.clamp(ended.0.saturating_sub(LONGEST_HOURS * HOUR_MICROS), ended.0);
        (started.div_euclid(HOUR_MICROS)..=ended.0.div_euclid(HOUR_MICROS)).map(move |hour| {
            let [from, to] =
                [hour, hour + 1].map(|hour| Timestamp(hour.saturating_mul(HOUR_MICROS).clamp(started, ended.0)));
            let attempts = (hour == ended.0.div_euclid(HOUR_MICROS)).into();
            Self { from, to, attempts, usage: load.times(to.since(from).as_secs_f64()) }
        })
    }

    pub fn absorb(&mut self, other: Self) {
        (self.from, self.to) = (self.from.min(other.from), self.to.max(other.to));
        (self.attempts, self.usage) = (self.attempts + other.attempts, self.usage.plus(other.usage));
    }
}
