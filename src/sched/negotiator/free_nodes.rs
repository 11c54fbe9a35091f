//! A shard's index of the nodes that have a free CPU, by free CPUs and memory.

use std::collections::BTreeSet;

use super::node::Node;
use crate::messages::negotiator::{Room, ShardRoom};
use crate::model::ids::LinkId;
use crate::model::need::Need;
use crate::model::resources::Resources;

#[derive(Default)]
pub struct FreeNodes {
    without_gpus: Index,
    with_gpus: Index,
    has_changed: bool,
}

#[derive(Default)]
struct Index {
    /// Sorted by free CPUs, and then by free memory.
    by_room: BTreeSet<(Resources, LinkId)>,
    total: Resources,
}

impl FreeNodes {
    pub fn update(&mut self, node: &mut Node) {
        let free = node.free_room();
        if free == node.indexed_room {
            return;
        }
        let index = if node.has_gpus() { &mut self.with_gpus } else { &mut self.without_gpus };
        if let Some(old) = std::mem::replace(&mut node.indexed_room, free) {
            index.by_room.remove(&(old, node.link));
            index.total = index.total.minus(old);
        }
        if let Some(new) = free {
            index.by_room.insert((new, node.link));
            index.total = index.total.plus(new);
        }
        self.has_changed = true;
    }

    /// The nodes with enough free CPUs and memory. The fullest come first, which keeps empty nodes whole for wide
    /// tasks. Nodes with GPUs come last, to be left for the work that needs them.
    pub fn candidates(&self, need: &Need) -> impl Iterator<Item = LinkId> {
        let without_gpus = (need.gpus.0 == 0).then(|| self.without_gpus.fitting(need.resources));
        without_gpus.into_iter().flatten().chain(self.with_gpus.fitting(need.resources))
    }

    /// Whether the summary of the shard's room promises a fit.
    pub fn seem_to_fit(&self, need: &Need) -> bool {
        [&self.without_gpus, &self.with_gpus].iter().any(|index| index.fitting(need.resources).next().is_some())
    }

    /// Makes the next `take_room` give a summary, even if nothing has changed.
    pub fn report_room(&mut self) {
        self.has_changed = true;
    }

    /// None if nothing has changed since the last call.
    pub fn take_room(&mut self) -> Option<ShardRoom> {
        if !std::mem::take(&mut self.has_changed) {
            return None;
        }
        let without_gpus = Room { total: self.without_gpus.total, largest: self.without_gpus.largest().collect() };
        let mut all = Room { total: without_gpus.total.plus(self.with_gpus.total), ..without_gpus.clone() };
        for free in self.with_gpus.largest() {
            all.largest.add(free);
        }
        Some(ShardRoom { all, without_gpus })
    }

    pub fn check_invariants<'a>(&self, nodes: impl Iterator<Item = &'a Node>) {
        let expected: BTreeSet<_> = nodes.filter_map(|node| Some((node.free_room()?, node.link))).collect();
        assert_eq!(expected, &self.without_gpus.by_room | &self.with_gpus.by_room);
        let total = expected.iter().fold(Resources::default(), |sum, (free, _)| sum.plus(*free));
        assert_eq!(total, self.without_gpus.total.plus(self.with_gpus.total));
    }
}

impl Index {
    /// Nodes with too little memory cost one look-up for each distinct number of free CPUs.
    fn fitting(&self, need: Resources) -> impl Iterator<Item = LinkId> {
        let mut rest = self.by_room.range((need, LinkId(0))..);
        std::iter::from_fn(move || {
            loop {
                let &(free, link) = rest.next()?;
                if free.covers(need) {
                    return Some(link);
                }
                rest = self.by_room.range((Resources { cpus: free.cpus, ..need }, LinkId(0))..);
            }
        })
    }

    /// For each distinct number of free CPUs, the most memory that is free with it.
    fn largest(&self) -> impl Iterator<Item = Resources> {
        let most_memory_below = |cpus| self.by_room.range(..(Resources { cpus, mem: 0 }, LinkId(0))).next_back();
        std::iter::successors(self.by_room.last(), move |(free, _)| most_memory_below(free.cpus)).map(|(free, _)| *free)
    }
}
