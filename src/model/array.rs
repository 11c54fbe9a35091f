//! A set of task indices, held as ascending (start, end, step) parts so that its size costs nothing.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::ids::Position;
use super::{Invalid, invalid, limits, whole_number};

/// Positions count the indices in ascending order. On the wire and on disk an array is its text, so every copy has
/// passed the parser.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Array {
    /// Each part with the position of its first index. Parts do not overlap.
    parts: Vec<(Position, Part)>,
}

/// `end` is itself a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub start: u32,
    pub end: u32,
    pub step: u32,
}

impl Part {
    pub fn single(index: u32) -> Self {
        Self { start: index, end: index, step: 1 }
    }

    fn count(self) -> u64 {
        u64::from((self.end - self.start) / self.step) + 1
    }

    fn indices(self) -> impl Iterator<Item = u32> {
        (self.start..=self.end).step_by(self.step as usize)
    }

    /// Takes in `next` if it continues this part.
    pub fn absorb(&mut self, next: Part) -> bool {
        let step_fits = next.step == self.step || next.start == next.end;
        let continues = step_fits && self.end.checked_add(self.step) == Some(next.start);
        if continues {
            self.end = next.end;
        }
        continues
    }

    fn parse(text: &str) -> Result<Self, Invalid> {
        let (span, step) = text.split_once(':').unwrap_or((text, "1"));
        let (start, end) = span.split_once('-').unwrap_or((span, span));
        let [Some(start), Some(end), Some(step)] = [start, end, step].map(|field| whole_number::<u32>(field.trim()))
        else {
            if text.contains('%') {
                invalid!("an array takes no %N; limit how many tasks run at once with --max-running N");
            }
            invalid!("write indices from 0 to {} as in 1-1000, 0-99:5 or 1,3,10-20", u32::MAX);
        };
        if end < start {
            invalid!("the range {start}-{end} runs backwards; write {end}-{start}");
        }
        if step == 0 {
            invalid!("the step after ':' must be at least 1");
        }
        let end = end - (end - start) % step;
        Ok(if start == end { Self::single(start) } else { Self { start, end, step } })
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Part { start, end, .. } if start == end => write!(f, "{start}"),
            Part { start, end, step: 1 } => write!(f, "{start}-{end}"),
            Part { start, end, step } => write!(f, "{start}-{end}:{step}"),
        }
    }
}

impl Array {
    /// The one task of a job that is no array.
    pub fn single() -> Self {
        Self { parts: vec![(0, Part::single(0))] }
    }

    pub fn count(&self) -> u32 {
        self.parts.last().map_or(0, |(first, part)| first + part.count() as u32)
    }

    pub fn all(&self) -> Range<Position> {
        0..self.count()
    }

    /// 1 unless it is one range.
    pub fn step(&self) -> u32 {
        self.parts_of(self.all()).next().filter(|part| part.end == self.last()).map_or(1, |part| part.step)
    }

    pub fn last(&self) -> u32 {
        self.index_at(self.count() - 1)
    }

    /// Positions stay as they are, so the new indices must be higher.
    pub fn extended(&self, more: &Array) -> Result<Self, Invalid> {
        if more.index_at(0) <= self.last() {
            invalid!("new tasks come after the job's last, which is {}", self.last());
        }
        format!("{self},{more}").parse()
    }

    pub fn index_at(&self, position: Position) -> u32 {
        let (first, part) = self.parts[self.part_at(position)];
        part.start + (position - first) * part.step
    }

    pub fn position_of(&self, index: u32) -> Option<Position> {
        let span = self.positions_between(index, index);
        (!span.is_empty()).then_some(span.start)
    }

    /// The positions of those indices that `wanted` has too, ascending.
    pub fn select(&self, wanted: &Array) -> Result<Vec<Range<Position>>, Invalid> {
        let mut budget = Budget::default();
        let mut spans: Vec<Range<Position>> = Vec::new();
        let mut add = |span: Range<Position>| match spans.last_mut() {
            _ if span.is_empty() => {}
            Some(last) if last.end == span.start => last.end = span.end,
            _ => spans.push(span),
        };
        for &(_, part) in &wanted.parts {
            let span = self.positions_between(part.start, part.end);
            if part.step == 1 || self.parts_of(span.clone()).eq([part]) {
                add(span);
            } else {
                budget.spell_out(part)?.for_each(|index| add(self.positions_between(index, index)));
            }
        }
        Ok(spans)
    }

    /// At most how many spans this array selects in another, which is also the work of selecting them.
    pub fn most_spans(&self) -> u64 {
        let of_part = |part: &Part| if part.step == 1 { 1 } else { part.count() };
        self.parts.iter().map(|(_, part)| of_part(part)).sum::<u64>().min(2 * limits::ARRAY_PARTS as u64)
    }

    /// The indices at these positions.
    pub fn parts_of(&self, span: Range<Position>) -> impl Iterator<Item = Part> {
        let from = if span.is_empty() { self.parts.len() } else { self.part_at(span.start) };
        self.parts[from..].iter().take_while(move |(first, _)| *first < span.end).map(move |&(first, part)| {
            let start = part.start + span.start.saturating_sub(first) * part.step;
            let end = part.start + (span.end - 1 - first).min(part.count() as u32 - 1) * part.step;
            if start == end { Part::single(start) } else { Part { start, end, step: part.step } }
        })
    }

    fn part_at(&self, position: Position) -> usize {
        self.parts.partition_point(|(first, _)| *first <= position) - 1
    }

    /// Of the indices from `low` to `high`, ends included.
    pub fn positions_between(&self, low: u32, high: u32) -> Range<Position> {
        self.count_below(u64::from(low))..self.count_below(u64::from(high) + 1)
    }

    fn count_below(&self, bound: u64) -> u32 {
        let started = self.parts.partition_point(|(_, part)| u64::from(part.start) < bound);
        self.parts[..started].last().map_or(0, |(first, part)| {
            first + (bound - u64::from(part.start)).div_ceil(u64::from(part.step)).min(part.count()) as u32
        })
    }
}

/// Bounds the work spent on stepped parts that have to be taken index by index.
#[derive(Default)]
struct Budget(u64);

impl Budget {
    fn spell_out(&mut self, part: Part) -> Result<impl Iterator<Item = u32> + use<>, Invalid> {
        self.0 += part.count();
        if self.0 > limits::ARRAY_PARTS as u64 {
            invalid!(
                "ranges with a step may hold at most {} indices when they interleave, or select tasks",
                limits::ARRAY_PARTS
            );
        }
        Ok(part.indices())
    }
}

thread_local! {
    /// What has been spent within [`with_one_budget`].
    static SHARED_BUDGET: Cell<Option<u64>> = const { Cell::new(None) };
}

/// All the arrays that `parse` reads share one limit on indices to spell out. Twenty bytes can stand for a million of them,
/// so a request with many arrays could otherwise take all of the server's memory.
pub fn with_one_budget<T>(parse: impl FnOnce() -> T) -> T {
    SHARED_BUDGET.set(Some(0));
    let parsed = parse();
    SHARED_BUDGET.set(None);
    parsed
}

/// Sorts the parts and resolves overlaps. An index named twice counts once.
fn disjoint(mut parts: Vec<Part>, budget: &mut Budget) -> Result<Vec<Part>, Invalid> {
    parts.sort_unstable();
    let mut result: Vec<Part> = Vec::new();
    let mut add = |part: Part| {
        if !result.last_mut().is_some_and(|last| last.absorb(part)) {
            result.push(part);
        }
    };
    let mut rest = &parts[..];
    while let Some(&first) = rest.first() {
        let (mut end, mut overlapping) = (first.end, 1);
        while let Some(next) = rest.get(overlapping).filter(|next| next.start <= end) {
            end = end.max(next.end);
            overlapping += 1;
        }
        let group = rest.split_off(..overlapping).unwrap_or_default();
        if group.iter().all(|part| part.step == first.step) && (first.step == 1 || overlapping == 1) {
            add(Part { end, ..first });
            continue;
        }
        let mut indices = Vec::new();
        for part in group {
            indices.extend(budget.spell_out(*part)?);
        }
        indices.sort_unstable();
        indices.dedup();
        indices.into_iter().map(Part::single).for_each(&mut add);
    }
    Ok(result)
}

impl FromStr for Array {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut budget = Budget(SHARED_BUDGET.get().unwrap_or(0));
        let array = Self::parse(text, &mut budget);
        SHARED_BUDGET.set(SHARED_BUDGET.get().map(|_| budget.0));
        array
    }
}

impl Array {
    fn parse(text: &str, budget: &mut Budget) -> Result<Self, Invalid> {
        let written = text.split(',').take(limits::ARRAY_PARTS + 1).map(Part::parse).collect::<Result<Vec<_>, _>>()?;
        if written.len() > limits::ARRAY_PARTS {
            invalid!("an array may have at most {} parts", limits::ARRAY_PARTS);
        }
        let mut total = 0;
        let mut parts = Vec::new();
        for part in disjoint(written, budget)? {
            parts.push((total as Position, part));
            total += part.count();
            if total > limits::TASKS_PER_JOB {
                invalid!("a job may have at most {} tasks", limits::TASKS_PER_JOB);
            }
        }
        Ok(Self { parts })
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parts.iter().try_for_each(|(first, part)| write!(f, "{}{part}", if *first == 0 { "" } else { "," }))
    }
}

impl TryFrom<String> for Array {
    type Error = Invalid;

    /// The parts of an array that dunlin has written never interleave, so there is no budget for that.
    fn try_from(text: String) -> Result<Self, Invalid> {
        Self::parse(&text, &mut Budget(limits::ARRAY_PARTS as u64))
    }
}

impl From<Array> for String {
    fn from(array: Array) -> String {
        array.to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn random_array(rng: &mut ChaCha8Rng) -> (Array, Vec<u32>) {
        let mut indices = BTreeSet::new();
        let mut parts = Vec::new();
        for _ in 0..rng.random_range(1..5) {
            let (start, step) = (rng.random_range(0..60u32), rng.random_range(1..4usize));
            let end = start + rng.random_range(0..15);
            indices.extend((start..=end).step_by(step));
            parts.push(format!("{start}-{end}:{step}"));
        }
        (parts.join(",").parse().unwrap(), indices.into_iter().collect())
    }

    #[test]
    fn an_array_is_the_set_of_its_indices() {
        for seed in 0..2000 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let (array, indices) = random_array(&mut rng);
            assert_eq!(array.all().map(|at| array.index_at(at)).collect::<Vec<_>>(), indices, "seed {seed}");
            assert_eq!(array.to_string().parse().as_ref(), Ok(&array), "seed {seed}");

            let (wanted, wanted_indices) = random_array(&mut rng);
            let spans = array.select(&wanted).unwrap();
            let selected = spans.into_iter().flat_map(|span| array.parts_of(span)).flat_map(Part::indices);
            assert!(selected.eq(indices.into_iter().filter(|index| wanted_indices.contains(index))), "seed {seed}");
        }
    }

    #[test]
    fn malformed_arrays_are_refused() {
        for text in ["", "a", "5-1", "1-", "-3", "1,,2", "1-9:0", "1-9%2", "+1", "4294967296", "0-4294967295"] {
            assert!(text.parse::<Array>().is_err(), "{text}");
        }
        assert!("0-100000000:2,1-100000000:2".parse::<Array>().is_err());
        assert_eq!("4294967295".parse::<Array>().unwrap().position_of(u32::MAX), Some(0));
    }
}
