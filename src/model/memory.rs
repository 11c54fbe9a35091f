//! Memory beyond one `--mem` for a whole job: sizes that differ from task to task, and what is in use without a reservation.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::ids::JobId;
use super::{Invalid, invalid, limits};

const MIB: u64 = 1 << 20;

/// Two bytes for each row, which is all of a sweep that the Queue keeps.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowMemory {
    sizes: Vec<u64>,
    /// Places in `sizes`.
    rows: Vec<u16>,
}

impl RowMemory {
    pub fn new(of_rows: impl Iterator<Item = Result<u64, Invalid>>) -> Result<Self, Invalid> {
        let (mut places, mut memory) = (HashMap::new(), Self { sizes: Vec::new(), rows: Vec::new() });
        for size in of_rows {
            let place = *places.entry(size?).or_insert_with_key(|size| {
                memory.sizes.push(*size);
                memory.sizes.len() - 1
            });
            match u16::try_from(place) {
                Ok(place) if memory.rows.len() < limits::ROWS_WITH_MEMORY => memory.rows.push(place),
                _ => invalid!(
                    "--mem can come from {} rows at most, with 65536 sizes among them",
                    limits::ROWS_WITH_MEMORY
                ),
            }
        }
        Ok(memory)
    }

    /// Rows count from 1.
    pub fn of(&self, row: u32) -> Option<u64> {
        self.sizes.get(usize::from(*self.rows.get((row as usize).checked_sub(1)?)?)).copied()
    }

    pub fn at_least(&self, least: u64) -> Self {
        Self { sizes: self.sizes.iter().map(|size| least.max(*size)).collect(), rows: self.rows.clone() }
    }

    pub fn largest(&self) -> u64 {
        self.sizes.iter().copied().max().unwrap_or(0)
    }
}

/// What a task's memory is multiplied by each time that it runs out, in per cent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Growth(pub u32);

impl Growth {
    pub fn apply(self, mem: u64, times: u32) -> u64 {
        (0..times).fold(mem, |mem, _| (mem.saturating_mul(self.0.into()) / 100).next_multiple_of(MIB))
    }

    pub fn validate(self) -> Result<Self, Invalid> {
        if !(110..=10_000).contains(&self.0) {
            invalid!("write a factor from 1.1x to 100x, as in 2x");
        }
        Ok(self)
    }
}

impl FromStr for Growth {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let factor = text.trim().strip_suffix(['x', 'X', '×']).and_then(|factor| factor.parse::<f64>().ok());
        Self((factor.unwrap_or(0.0) * 100.0).round() as u32).validate()
    }
}

/// What is taken of a node's memory although no `--mem` has reserved it. Its agent measures it, in bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryUse {
    /// By the running tasks of each job that has no `--mem`.
    pub by_job: BTreeMap<JobId, u64>,
    /// By files in memory that belong to no running task, as in `/dev/shm`.
    pub left_behind: u64,
    /// The largest of those files.
    pub files: Vec<MemoryFile>,
    /// So little is really free that one more task would likely get another killed.
    pub is_exhausted: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryFile {
    pub path: String,
    pub owner: String,
    pub bytes: u64,
}

impl MemoryUse {
    /// What it takes beyond the reservations. `reserved` gives a job's on the node, or None once the job has left it.
    pub fn beyond(&self, reserved: impl Fn(JobId) -> Option<u64>) -> u64 {
        let excess = self.by_job.iter().filter_map(|(job, used)| Some(used.saturating_sub(reserved(*job)?)));
        excess.fold(self.left_behind, u64::saturating_add)
    }
}
