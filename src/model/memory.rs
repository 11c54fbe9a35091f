//! Memory that differs from task to task: by a sweep's values, or because a task has run out of it.

use std::collections::HashMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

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
