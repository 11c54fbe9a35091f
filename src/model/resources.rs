//! What a task asks for and a node offers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::format_size;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    pub cpus: u64,
    /// Bytes.
    pub mem: u64,
}

impl Resources {
    pub fn covers(self, need: Self) -> bool {
        self.cpus >= need.cpus && self.mem >= need.mem
    }

    /// How many times `need` fits.
    pub fn count_of(self, need: Self) -> u32 {
        let times = |have: u64, need: u64| have.checked_div(need).unwrap_or(u64::MAX);
        times(self.cpus, need.cpus).min(times(self.mem, need.mem)).try_into().unwrap_or(u32::MAX)
    }

    pub fn times(self, count: u32) -> Self {
        Self { cpus: self.cpus.saturating_mul(count.into()), mem: self.mem.saturating_mul(count.into()) }
    }

    pub fn plus(self, other: Self) -> Self {
        Self { cpus: self.cpus.saturating_add(other.cpus), mem: self.mem.saturating_add(other.mem) }
    }

    pub fn minus(self, other: Self) -> Self {
        Self { cpus: self.cpus.saturating_sub(other.cpus), mem: self.mem.saturating_sub(other.mem) }
    }
}

impl std::fmt::Display for Resources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} CPU{}", self.cpus, if self.cpus == 1 { "" } else { "s" })?;
        match self.mem {
            0 => Ok(()),
            mem => write!(f, " and {} of memory", format_size(mem)),
        }
    }
}

/// The largest of a set of resources: those that no other covers. It answers "does any of them fit this?" for a
/// whole set of nodes in a few comparisons.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frontier(Vec<Resources>);

impl Frontier {
    /// Returns whether the frontier moved.
    pub fn add(&mut self, resources: Resources) -> bool {
        let moves = !self.covers(resources);
        if moves {
            self.0.retain(|known| !resources.covers(*known));
            self.0.push(resources);
        }
        moves
    }

    pub fn covers(&self, need: Resources) -> bool {
        self.0.iter().any(|known| known.covers(need))
    }
}

impl FromIterator<Resources> for Frontier {
    fn from_iter<T: IntoIterator<Item = Resources>>(all: T) -> Self {
        let mut frontier = Self::default();
        for resources in all {
            frontier.add(resources);
        }
        frontier
    }
}

/// One node's part of an attempt's allocation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub node: String,
    pub resources: Resources,
    /// By their place among the node's.
    pub gpus: Vec<u32>,
}
