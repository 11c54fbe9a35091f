//! A Negotiator's state: the free capacity of its nodes, and matching against it.
//!
//! Nothing else hands out these nodes' capacity, so shards never conflict.

use std::collections::{BTreeSet, HashMap};

use crate::messages::shard::{Demand, FromShard, Placed, Room, ToShard};
use crate::model::ids::{JobId, LinkId};
use crate::model::resources::{Resources, Shape};

/// Keeps the handlers on both sides short. The rest of an offer is handed back, and offered again at once.
const PLACEMENTS_PER_ANSWER: usize = 256;

#[derive(Debug, Default)]
pub struct Shard {
    index: usize,
    /// None until the Queue's `Reset`: a new shard ignores what was meant for the one before it.
    epoch: Option<u64>,
    nodes: HashMap<LinkId, Node>,
    /// Open nodes with a free CPU, by free CPUs and then free memory.
    by_room: BTreeSet<(Resources, LinkId)>,
    total_free: Resources,
    /// Since the Queue was last told.
    nodes_changed: bool,
}

#[derive(Debug, Clone, Copy)]
struct Node {
    capacity: Resources,
    used: Resources,
    open: bool,
}

impl Node {
    fn room(self) -> Option<Resources> {
        Some(self.capacity.minus(self.used))
            .filter(|free| self.open && free.cpus > 0 && self.capacity.covers(self.used))
    }
}

impl Shard {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    /// Returns the answer to an offer.
    pub fn handle(&mut self, message: ToShard) -> Option<FromShard> {
        self.nodes_changed |= !matches!(message, ToShard::Offer(_));
        match message {
            ToShard::Reset { epoch } => *self = Self { epoch: Some(epoch), ..Self::new(self.index) },
            _ if self.epoch.is_none() => {}
            ToShard::AddNode { link, capacity, used, open } => self.put(link, Node { capacity, used, open }),
            ToShard::RemoveNode(link) => drop(self.take(link)),
            ToShard::SetOpen(link, open) => self.change(link, |node| node.open = open),
            ToShard::Charge(link, amount) => self.change(link, |node| node.used = node.used.plus(amount)),
            ToShard::Release(link, amount) => self.change(link, |node| node.used = node.used.minus(amount)),
            ToShard::Offer(demands) => {
                let (mut placed, mut refused) = (Vec::new(), Vec::new());
                for demand in demands {
                    let is_met = self.place(&demand, &mut placed);
                    if !is_met && !demand.avoid.is_empty() && placed.len() < PLACEMENTS_PER_ANSWER {
                        refused.push(demand.job);
                    }
                }
                return self.tell(Some(placed), refused);
            }
        }
        None
    }

    /// What the Queue does not know yet, if anything.
    pub fn take_news(&mut self) -> Option<FromShard> {
        if self.nodes_changed { self.tell(None, Vec::new()) } else { None }
    }

    fn tell(&mut self, placed: Option<Vec<Placed>>, refused: Vec<JobId>) -> Option<FromShard> {
        let nodes_changed = std::mem::take(&mut self.nodes_changed);
        Some(FromShard { shard: self.index, epoch: self.epoch?, placed, refused, nodes_changed, room: self.room() })
    }

    /// Returns whether all of it was placed.
    fn place(&mut self, Demand { job, shape, slots: wanted, avoid }: &Demand, placed: &mut Vec<Placed>) -> bool {
        let mut left = *wanted;
        while left > 0
            && placed.len() < PLACEMENTS_PER_ANSWER
            && let Some((free, link)) = self.best_fit(*shape, avoid)
        {
            let slots = free.count_of(*shape).min(left);
            self.change(link, |node| node.used = node.used.plus(shape.times(slots)));
            placed.push(Placed { link, job: *job, shape: *shape, slots });
            left -= slots;
        }
        left == 0
    }

    /// The fullest node that fits, which keeps empty nodes whole for wide tasks. Takes a look-up for each distinct
    /// number of free CPUs at most.
    fn best_fit(&self, shape: Shape, avoid: &[LinkId]) -> Option<(Resources, LinkId)> {
        let mut from = shape;
        loop {
            let &(free, link) = self.by_room.range((from, LinkId(0))..).find(|(_, link)| !avoid.contains(link))?;
            if free.covers(shape) {
                return Some((free, link));
            }
            from.cpus = free.cpus;
        }
    }

    fn room(&self) -> Room {
        let most_memory_below = |cpus| self.by_room.range(..(Resources { cpus, mem: 0 }, LinkId(0))).next_back();
        let tops = std::iter::successors(self.by_room.last(), |(free, _)| most_memory_below(free.cpus));
        Room { total: self.total_free, largest: tops.map(|(free, _)| *free).collect() }
    }

    fn change(&mut self, link: LinkId, change: impl FnOnce(&mut Node)) {
        if let Some(mut node) = self.take(link) {
            change(&mut node);
            self.put(link, node);
        }
    }

    fn put(&mut self, link: LinkId, node: Node) {
        if let Some(free) = node.room() {
            self.by_room.insert((free, link));
            self.total_free = self.total_free.plus(free);
        }
        self.nodes.insert(link, node);
    }

    fn take(&mut self, link: LinkId) -> Option<Node> {
        let node = self.nodes.remove(&link)?;
        if let Some(free) = node.room() {
            self.by_room.remove(&(free, link));
            self.total_free = self.total_free.minus(free);
        }
        Some(node)
    }
}
