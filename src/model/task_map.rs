//! The state of every task of a job, as runs of neighbouring positions that stand alike.
//!
//! The store holds the same runs, a row each, so cancelling or granting a million neighbours writes one row.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::ids::{Fence, NodeId, Position};
use super::state::{Counts, State, named_enum};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub phase: Phase,
    pub tries: Tries,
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
    pub order: Option<Order>,
}

named_enum!(
    /// What a user asked for, which takes effect once the node has given the task up.
    Order { Hold = "hold", Cancel = "cancel", Requeue = "requeue", RequeueHeld = "requeue-held" }
);

impl Placement {
    pub fn is_requeued(self) -> bool {
        matches!(self.order, Some(Order::Requeue | Order::RequeueHeld))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tries {
    /// Attempts so far, a running one included.
    pub attempts: u32,
    /// Those that counted against `--retries`.
    pub failures: u32,
    /// Those that went down with their node.
    pub losses: u32,
    /// Those that ran out of memory, and were given more.
    pub enlargements: u32,
    /// Until the task is granted again, the node that it was taken from can still bring its result.
    pub lapsed: Option<Lapsed>,
}

/// A grant that was taken back because the node's lease had ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lapsed {
    pub node: NodeId,
    pub fence: Fence,
    pub started: bool,
}

impl Standing {
    pub fn fresh(phase: Phase) -> Self {
        Self { phase, tries: Tries::default() }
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
            Phase::Held | Phase::Placed(Placement { order: Some(Order::Hold), .. }) => State::Held,
            Phase::Blocked | Phase::Waiting | Phase::Placed(_) => State::Waiting,
            Phase::Succeeded => State::Succeeded,
            Phase::Failed => State::Failed,
            Phase::Cancelled | Phase::Abandoned => State::Cancelled,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub span: Range<Position>,
    pub standing: Standing,
}

impl Run {
    pub fn count(&self) -> u32 {
        self.span.end - self.span.start
    }

    /// Its part within `bounds`, which must overlap it.
    pub fn clipped(&self, bounds: &Range<Position>) -> Run {
        Run { span: self.span.start.max(bounds.start)..self.span.end.min(bounds.end), standing: self.standing }
    }

    /// Its key in `TaskMap::lookup`.
    fn lookup_key(&self) -> Option<(Option<NodeId>, Position)> {
        match self.standing.phase {
            Phase::Waiting => Some((None, self.span.start)),
            Phase::Placed(placement) => Some((Some(placement.node), self.span.start)),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct TaskMap {
    /// By first position. The runs cover the array, and neighbours differ.
    runs: BTreeMap<Position, Run>,
    /// The waiting runs (under no node) and the placed ones, which scheduling must find without a scan.
    lookup: BTreeSet<(Option<NodeId>, Position)>,
    counts: Counts,
    unplaced: u32,
    blocked: u32,
    /// The runs changed since `take_changes`, and whether the store has a row for each.
    changed: BTreeMap<Position, bool>,
}

impl TaskMap {
    pub fn new(tasks: u32, phase: Phase) -> Self {
        let mut map = Self::default();
        map.insert(Run { span: 0..tasks, standing: Standing::fresh(phase) });
        map
    }

    pub fn from_stored(runs: impl IntoIterator<Item = Run>) -> Self {
        let mut map = Self::default();
        runs.into_iter().for_each(|run| map.insert(run));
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

    pub fn blocked(&self) -> u32 {
        self.blocked
    }

    pub fn get(&self, position: Position) -> Option<Standing> {
        self.run_at(position).map(|run| run.standing)
    }

    pub fn first_unplaced(&self) -> Option<Run> {
        self.looked_up(None).next()
    }

    /// One by one.
    pub fn unplaced_from(&self, first: Position) -> impl Iterator<Item = (Position, Standing)> {
        let start = self.run_at(first).map_or(first, |run| run.span.start);
        let runs = self.lookup.range((None, start)..=(None, Position::MAX)).map(|(_, first)| &self.runs[first]);
        runs.flat_map(move |run| (run.span.start.max(first)..run.span.end).map(|position| (position, run.standing)))
    }

    pub fn placed_on(&self, node: NodeId) -> impl Iterator<Item = Run> {
        self.looked_up(Some(node))
    }

    pub fn placed(&self) -> impl Iterator<Item = (NodeId, Run)> {
        self.lookup.iter().filter_map(|(node, first)| Some(((*node)?, self.runs[first].clone())))
    }

    /// The runs that overlap `span`, cut to it.
    pub fn within(&self, span: Range<Position>) -> impl DoubleEndedIterator<Item = Run> {
        let first = self.run_at(span.start).map_or(span.start, |run| run.span.start);
        let end = if span.is_empty() { first } else { span.end };
        self.runs.range(first..end).map(move |(_, run)| run.clipped(&span))
    }

    /// `span` must lie within the array, or begin at its end.
    pub fn set(&mut self, span: Range<Position>, standing: Standing) {
        let mut new = Run { span: span.clone(), standing };
        // From the right, takes out each run that overlaps the span, or touches it and stands alike.
        let mut from = span.end;
        while let Some(old) = self.runs.range(..=from).next_back().map(|(_, run)| run.clone()) {
            if old.standing == standing {
                self.remove(&old);
                new.span = new.span.start.min(old.span.start)..new.span.end.max(old.span.end);
            } else if old.span.start < span.end && old.span.end > span.start {
                self.remove(&old);
                for rest in [old.span.start..span.start, span.end..old.span.end] {
                    if !rest.is_empty() {
                        self.insert(Run { span: rest, standing: old.standing });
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
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Position, Option<Run>)> {
        std::mem::take(&mut self.changed).into_iter().filter_map(|(first, stored)| {
            let run = self.runs.get(&first).cloned();
            (stored || run.is_some()).then_some((first, run))
        })
    }

    fn run_at(&self, position: Position) -> Option<&Run> {
        self.runs.range(..=position).next_back().map(|(_, run)| run).filter(|run| position < run.span.end)
    }

    fn looked_up(&self, node: Option<NodeId>) -> impl Iterator<Item = Run> {
        self.lookup.range((node, 0)..=(node, Position::MAX)).map(|(_, first)| self.runs[first].clone())
    }

    fn insert(&mut self, run: Run) {
        self.counts.add(run.standing.state(), run.count().into());
        self.unplaced += if run.standing.phase == Phase::Waiting { run.count() } else { 0 };
        self.blocked += if run.standing.phase == Phase::Blocked { run.count() } else { 0 };
        self.lookup.extend(run.lookup_key());
        self.changed.entry(run.span.start).or_insert(false);
        self.runs.insert(run.span.start, run);
    }

    fn remove(&mut self, run: &Run) {
        self.counts.remove(run.standing.state(), run.count().into());
        self.unplaced -= if run.standing.phase == Phase::Waiting { run.count() } else { 0 };
        self.blocked -= if run.standing.phase == Phase::Blocked { run.count() } else { 0 };
        if let Some(key) = run.lookup_key() {
            self.lookup.remove(&key);
        }
        self.changed.entry(run.span.start).or_insert(true);
        self.runs.remove(&run.span.start);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_map_and_its_stored_rows_follow_a_plain_list() {
        let placed = Phase::Placed(Placement { node: NodeId(1), fence: Fence(1), started: true, order: None });
        for seed in 0..300 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let mut map = TaskMap::new(30, Phase::Waiting);
            let mut list = vec![Standing::fresh(Phase::Waiting); 30];
            let mut stored = BTreeMap::new();
            for _ in 0..40 {
                let start = rng.random_range(0..30);
                let end = (start + rng.random_range(1..8)).min(30);
                let standing = Standing::fresh([Phase::Waiting, Phase::Failed, placed][rng.random_range(0..3)]);
                map.set(start..end, standing);
                list[start as usize..end as usize].fill(standing);

                let runs: Vec<Run> = map.within(0..30).collect();
                let expanded = runs.iter().flat_map(|run| run.span.clone().map(|_| run.standing));
                assert!(expanded.eq(list.iter().copied()), "seed {seed}");
                assert_eq!(runs.len(), list.chunk_by(|a, b| a == b).count(), "seed {seed}");
                let count = |phase| list.iter().filter(|standing| standing.phase == phase).count() as u32;
                assert_eq!(map.unplaced(), count(Phase::Waiting), "seed {seed}");
                assert_eq!(map.placed_on(NodeId(1)).map(|run| run.count()).sum::<u32>(), count(placed), "seed {seed}");
                if rng.random_bool(0.3) {
                    for (first, run) in map.take_changes() {
                        match run {
                            Some(run) => drop(stored.insert(first, run)),
                            None => assert!(stored.remove(&first).is_some(), "seed {seed}"),
                        }
                    }
                    assert!(stored.values().eq(&runs), "seed {seed}");
                }
            }
        }
    }
}
