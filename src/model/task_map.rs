//! The state of every task of a job, as ranges of neighbouring positions that have the same status.
//!
//! The store holds the same ranges, a row each, so cancelling or granting a million neighbours writes one row.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::ids::{Fence, NodeId, Position};
use super::state::{Counts, State, named_enum};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskStatus {
    pub phase: Phase,
    pub counts: AttemptCounts,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It waits for a dependency, or for its time.
    Blocked,
    Waiting,
    Held,
    Placed(Placement),
    Succeeded,
    Failed,
    Cancelled,
    /// Cancelled, because a dependency can no longer be met.
    Abandoned,
}

/// A task that a node has been granted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub node: NodeId,
    pub fence: Fence,
    pub started: bool,
    pub pending: Option<PendingAction>,
}

named_enum!(
    /// What a user asked for, which takes effect once the node has given the task up.
    PendingAction { Hold = "hold", Cancel = "cancel", Requeue = "requeue", RequeueHeld = "requeue-held" }
);

impl Placement {
    pub fn is_requeued(self) -> bool {
        matches!(self.pending, Some(PendingAction::Requeue | PendingAction::RequeueHeld))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptCounts {
    /// Attempts so far, a running one included.
    pub attempts: u32,
    /// Those that counted against `--retries`.
    pub failures: u32,
    /// Those that went down with their node.
    pub losses: u32,
    /// Those that ran out of memory, and were given more.
    pub enlargements: u32,
    /// Until the task is granted again, the node that it was taken from can still bring its result.
    pub expired: Option<ExpiredGrant>,
}

/// A grant that was taken back because the node's lease had ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpiredGrant {
    pub node: NodeId,
    pub fence: Fence,
    pub started: bool,
}

impl TaskStatus {
    pub fn fresh(phase: Phase) -> Self {
        Self { phase, counts: AttemptCounts::default() }
    }

    pub fn with(self, phase: Phase) -> Self {
        Self { phase, ..self }
    }

    pub fn placement(self) -> Option<Placement> {
        match self.phase {
            Phase::Placed(placement) => Some(placement),
            _ => None,
        }
    }

    pub fn state(self) -> State {
        match self.phase {
            Phase::Placed(Placement { started: true, .. }) => State::Running,
            Phase::Held | Phase::Placed(Placement { pending: Some(PendingAction::Hold), .. }) => State::Held,
            Phase::Blocked | Phase::Waiting | Phase::Placed(_) => State::Waiting,
            Phase::Succeeded => State::Succeeded,
            Phase::Failed => State::Failed,
            Phase::Cancelled | Phase::Abandoned => State::Cancelled,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskRange {
    pub span: Range<Position>,
    pub status: TaskStatus,
}

impl TaskRange {
    pub fn count(&self) -> u32 {
        self.span.end - self.span.start
    }

    /// Its part within `bounds`, which must overlap it.
    pub fn clipped(&self, bounds: &Range<Position>) -> TaskRange {
        TaskRange { span: self.span.start.max(bounds.start)..self.span.end.min(bounds.end), status: self.status }
    }

    /// Its key in `TaskMap::lookup`.
    fn lookup_key(&self) -> Option<(Option<NodeId>, Position)> {
        match self.status.phase {
            Phase::Waiting => Some((None, self.span.start)),
            Phase::Placed(placement) => Some((Some(placement.node), self.span.start)),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct TaskMap {
    /// By first position. The ranges cover the array, and neighbours differ.
    ranges: BTreeMap<Position, TaskRange>,
    /// The waiting ranges (under no node) and the placed ones, which scheduling must find without a scan.
    lookup: BTreeSet<(Option<NodeId>, Position)>,
    counts: Counts,
    unplaced: u32,
    placed: u32,
    blocked: u32,
    /// The ranges changed since `take_changes`, and whether the store has a row for each.
    changed: BTreeMap<Position, bool>,
}

impl TaskMap {
    pub fn new(tasks: u32, phase: Phase) -> Self {
        let mut map = Self::default();
        map.insert(TaskRange { span: 0..tasks, status: TaskStatus::fresh(phase) });
        map
    }

    pub fn from_stored(ranges: impl IntoIterator<Item = TaskRange>) -> Self {
        let mut map = Self::default();
        ranges.into_iter().for_each(|range| map.insert(range));
        map.changed.clear();
        map
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Tasks that wait for room, and are on no node.
    pub fn unplaced(&self) -> u32 {
        self.unplaced
    }

    /// Tasks that are on a node, whether or not they have started.
    pub fn placed_count(&self) -> u32 {
        self.placed
    }

    pub fn blocked(&self) -> u32 {
        self.blocked
    }

    pub fn get(&self, position: Position) -> Option<TaskStatus> {
        self.range_at(position).map(|range| range.status)
    }

    pub fn first_unplaced(&self) -> Option<TaskRange> {
        self.looked_up(None).next()
    }

    /// One by one.
    pub fn unplaced_from(&self, first: Position) -> impl Iterator<Item = (Position, TaskStatus)> {
        let start = self.range_at(first).map_or(first, |range| range.span.start);
        let ranges = self.lookup.range((None, start)..=(None, Position::MAX)).map(|(_, first)| &self.ranges[first]);
        ranges.flat_map(move |range| {
            (range.span.start.max(first)..range.span.end).map(|position| (position, range.status))
        })
    }

    pub fn placed_on(&self, node: NodeId) -> impl Iterator<Item = TaskRange> {
        self.looked_up(Some(node))
    }

    pub fn placed(&self) -> impl Iterator<Item = (NodeId, TaskRange)> {
        self.lookup.iter().filter_map(|(node, first)| Some(((*node)?, self.ranges[first].clone())))
    }

    /// The ranges that overlap `span`, cut to it.
    pub fn within(&self, span: Range<Position>) -> impl DoubleEndedIterator<Item = TaskRange> {
        let first = self.range_at(span.start).map_or(span.start, |range| range.span.start);
        let end = if span.is_empty() { first } else { span.end };
        self.ranges.range(first..end).map(move |(_, range)| range.clipped(&span))
    }

    /// `span` must lie within the array, or begin at its end.
    pub fn set(&mut self, span: Range<Position>, status: TaskStatus) {
        let mut new = TaskRange { span: span.clone(), status };
        // From the right, takes out each run that overlaps the span, or touches it and stands alike.
        let mut from = span.end;
        while let Some(old) = self.ranges.range(..=from).next_back().map(|(_, range)| range.clone()) {
            if old.status == status {
                self.remove(&old);
                new.span = new.span.start.min(old.span.start)..new.span.end.max(old.span.end);
            } else if old.span.start < span.end && old.span.end > span.start {
                self.remove(&old);
                for rest in [old.span.start..span.start, span.end..old.span.end] {
                    if !rest.is_empty() {
                        self.insert(TaskRange { span: rest, status: old.status });
                    }
                }
            }
            if old.span.start < span.start || old.span.start == 0 {
                break;
            }
            from = old.span.start - 1;
        }
        self.insert(new);
    }

    /// The rows to write (Some) and to delete (None), by first position.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Position, Option<TaskRange>)> {
        std::mem::take(&mut self.changed).into_iter().filter_map(|(first, stored)| {
            let range = self.ranges.get(&first).cloned();
            (stored || range.is_some()).then_some((first, range))
        })
    }

    fn range_at(&self, position: Position) -> Option<&TaskRange> {
        self.ranges.range(..=position).next_back().map(|(_, range)| range).filter(|range| position < range.span.end)
    }

    fn looked_up(&self, node: Option<NodeId>) -> impl Iterator<Item = TaskRange> {
        self.lookup.range((node, 0)..=(node, Position::MAX)).map(|(_, first)| self.ranges[first].clone())
    }

    fn insert(&mut self, range: TaskRange) {
        self.counts.add(range.status.state(), range.count().into());
        self.unplaced += if range.status.phase == Phase::Waiting { range.count() } else { 0 };
        self.placed += if range.status.placement().is_some() { range.count() } else { 0 };
        self.blocked += if range.status.phase == Phase::Blocked { range.count() } else { 0 };
        self.lookup.extend(range.lookup_key());
        self.changed.entry(range.span.start).or_insert(false);
        self.ranges.insert(range.span.start, range);
    }

    fn remove(&mut self, range: &TaskRange) {
        self.counts.remove(range.status.state(), range.count().into());
        self.unplaced -= if range.status.phase == Phase::Waiting { range.count() } else { 0 };
        self.placed -= if range.status.placement().is_some() { range.count() } else { 0 };
        self.blocked -= if range.status.phase == Phase::Blocked { range.count() } else { 0 };
        if let Some(key) = range.lookup_key() {
            self.lookup.remove(&key);
        }
        self.changed.entry(range.span.start).or_insert(true);
        self.ranges.remove(&range.span.start);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_map_and_its_stored_rows_follow_a_plain_list() {
        let placed = Phase::Placed(Placement { node: NodeId(1), fence: Fence(1), started: true, pending: None });
        for seed in 0..300 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let mut map = TaskMap::new(30, Phase::Waiting);
            let mut list = vec![TaskStatus::fresh(Phase::Waiting); 30];
            let mut stored = BTreeMap::new();
            for _ in 0..40 {
                let start = rng.random_range(0..30);
                let end = (start + rng.random_range(1..8)).min(30);
                let status = TaskStatus::fresh([Phase::Waiting, Phase::Failed, placed][rng.random_range(0..3)]);
                map.set(start..end, status);
                list[start as usize..end as usize].fill(status);

                let ranges: Vec<TaskRange> = map.within(0..30).collect();
                let expanded = ranges.iter().flat_map(|range| range.span.clone().map(|_| range.status));
                assert!(expanded.eq(list.iter().copied()), "seed {seed}");
                assert_eq!(ranges.len(), list.chunk_by(|a, b| a == b).count(), "seed {seed}");
                let count = |phase| list.iter().filter(|status| status.phase == phase).count() as u32;
                assert_eq!(map.unplaced(), count(Phase::Waiting), "seed {seed}");
                assert_eq!(
                    map.placed_on(NodeId(1)).map(|range| range.count()).sum::<u32>(),
                    count(placed),
                    "seed {seed}"
                );
                if rng.random_bool(0.3) {
                    for (first, range) in map.take_changes() {
                        match range {
                            Some(range) => drop(stored.insert(first, range)),
                            None => assert!(stored.remove(&first).is_some(), "seed {seed}"),
                        }
                    }
                    assert!(stored.values().eq(&ranges), "seed {seed}");
                }
            }
        }
    }
}
