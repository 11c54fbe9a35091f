//! A Negotiator's state: the free capacity of its nodes, and matching against it.
//!
//! Nodes are indexed by free CPUs and memory. A shape that those would fit, but that no node takes for another reason,
//! is refused once; from then on only nodes that change are tried for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::messages::shard::{Demand, FromShard, Placed, Room, Shape, Site, ToShard};
use crate::model::ids::{LinkId, NodeId, ShapeId};
use crate::model::resources::Resources;
use crate::model::time::Timestamp;

/// Keeps the handlers on both sides short. The rest of an offer is handed back, and offered again at once.
const PLACEMENTS_PER_ANSWER: usize = 256;

#[derive(Debug, Default)]
pub struct Shard {
    index: usize,
    /// None until the Queue's `Reset`: a new shard ignores what was meant for the one before it.
    epoch: Option<u64>,
    nodes: HashMap<LinkId, Node>,
    without_gpus: FreeNodes,
    with_gpus: FreeNodes,
    refused: BTreeMap<ShapeId, Arc<Shape>>,
    /// Since the Queue was last told, other than by placing.
    changed: BTreeSet<LinkId>,
    /// Of the last offer.
    now: Timestamp,
}

/// How a demand has fared.
enum Placing {
    Whole,
    NoRoom,
    /// The rest of the offer goes back untried.
    HandedBack,
}

/// Open nodes with a free CPU.
#[derive(Debug, Default)]
struct FreeNodes {
    /// By free CPUs and then free memory.
    by_room: BTreeSet<(Resources, LinkId)>,
    total: Resources,
}

impl FreeNodes {
    /// Those with these CPUs and this memory free, the fullest first. Those with too little memory cost one look-up for
    /// each distinct number of free CPUs.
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

#[derive(Debug)]
struct Node {
    id: NodeId,
    site: Site,
}

impl Node {
    fn room(&self) -> Option<Resources> {
        let Site { capacity, used, door } = &self.site;
        let kept = door.gate.as_ref().filter(|gate| gate.until.is_none()).map(|gate| gate.kept.resources);
        Some(capacity.resources.minus(used.resources).minus(kept.unwrap_or_default()))
            .filter(|free| door.open && free.cpus > 0 && capacity.resources.covers(used.resources))
    }

    fn room_for(&self, shape: &Shape, now: Timestamp) -> u32 {
        if shape.allows(self.id) { self.site.room_for(shape, now) } else { 0 }
    }
}

impl Shard {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    /// Returns the answer to an offer.
    pub fn handle(&mut self, message: ToShard) -> Option<FromShard> {
        let link = match message {
            ToShard::Reset { epoch } => {
                *self = Self { epoch: Some(epoch), ..Self::new(self.index) };
                return None;
            }
            _ if self.epoch.is_none() => return None,
            ToShard::Offer(demands, now) => return self.answer(demands, now),
            ToShard::Forget(shape) => {
                self.refused.retain(|refused, _| shape.is_some_and(|shape| shape != *refused));
                return None;
            }
            ToShard::AddNode(link, id, site) => {
                self.nodes.entry(link).or_insert(Node { id, site: Site::default() });
                self.change(link, |known| *known = *site)
            }
            ToShard::RemoveNode(link) => {
                self.change(link, |site| site.door.open = false);
                self.nodes.remove(&link);
                link
            }
            ToShard::SetDoor(link, door) => self.change(link, |site| site.door = door),
            ToShard::SetCapacity(link, capacity) => self.change(link, |site| site.capacity = capacity),
            ToShard::Charge(link, amount) => self.change(link, |site| site.used.add(&amount)),
            ToShard::Release(link, amount) => self.change(link, |site| site.used.remove(&amount)),
        };
        self.changed.insert(link);
        None
    }

    /// What the Queue does not know yet, if anything.
    pub fn take_news(&mut self) -> Option<FromShard> {
        if self.changed.is_empty() { None } else { self.tell() }
    }

    fn answer(&mut self, demands: Vec<Demand>, now: Timestamp) -> Option<FromShard> {
        self.now = now;
        let (mut placed, mut refused) = (Vec::new(), Vec::new());
        for demand in demands {
            let is_met = match self.place(&demand, &mut placed) {
                Placing::Whole => true,
                Placing::NoRoom => false,
                Placing::HandedBack => break,
            };
            if !is_met && self.candidates(demand.shape.need.resources).next().is_some() {
                refused.push(demand.shape.clone());
            }
            if !is_met && demand.blocks {
                break;
            }
        }
        let news = self.tell()?;
        let ids = refused.iter().map(|shape| shape.id).collect();
        self.refused.extend(refused.into_iter().map(|shape| (shape.id, shape)));
        Some(FromShard { placed: Some(placed), refused: ids, ..news })
    }

    fn tell(&mut self) -> Option<FromShard> {
        let changed = std::mem::take(&mut self.changed).into_iter().filter_map(|link| self.nodes.get(&link));
        let roomy: Vec<&Node> = changed.filter(|node| !self.refused.is_empty() && node.room().is_some()).collect();
        let mut admitted = Vec::new();
        if !roomy.is_empty() {
            let fits = |shape: &Shape| roomy.iter().any(|node| node.room_for(shape, self.now) > 0);
            admitted.extend(self.refused.extract_if(.., |_, shape| fits(shape)).map(|(id, _)| id));
        }
        let (without, with) = (&self.without_gpus, &self.with_gpus);
        Some(FromShard {
            shard: self.index,
            epoch: self.epoch?,
            placed: None,
            admitted,
            refused: Vec::new(),
            room: Room {
                total: without.total.plus(with.total),
                largest: without.largest().chain(with.largest()).collect(),
            },
            room_without_gpus: Room { total: without.total, largest: without.largest().collect() },
        })
    }

    fn place(&mut self, Demand { job, shape, slots: wanted, .. }: &Demand, placed: &mut Vec<Placed>) -> Placing {
        let mut left = *wanted;
        while left > 0 {
            let Some((link, room)) = self.best_fit(shape) else { return Placing::NoRoom };
            // This answer has used up the shard's nodes without GPUs, and another shard may still have some.
            let has_gpus = |link| !self.nodes[&link].site.capacity.gpus.is_empty();
            let spills =
                shape.need.gpus.0 == 0 && has_gpus(link) && placed.last().is_some_and(|last| !has_gpus(last.link));
            if spills || placed.len() == PLACEMENTS_PER_ANSWER {
                return Placing::HandedBack;
            }
            let slots = room.min(if shape.need.gpus.0 > 0 { 1 } else { left });
            let Site { capacity, used, door } = &self.nodes[&link].site;
            // Devices that a reservation counts on come last.
            let wary = door.gate.as_ref().map(|gate| used.clone().plus(&gate.kept));
            let wary = wary.filter(|wary| capacity.room_for(&shape.need, wary) > 0);
            let claim = capacity.claim(&shape.need, wary.as_ref().unwrap_or(used), slots);
            self.change(link, |site| site.used.add(&claim));
            placed.push(Placed { link, job: *job, shape: shape.id, slots, claim });
            left -= slots;
        }
        Placing::Whole
    }

    /// The fullest node that fits, which keeps empty nodes whole for wide tasks.
    fn best_fit(&self, shape: &Shape) -> Option<(LinkId, u32)> {
        let with_room = |link| (link, self.nodes[&link].room_for(shape, self.now));
        let has_room = |(_, room): &(LinkId, u32)| *room > 0;
        if shape.need.gpus.0 > 0 {
            self.with_gpus.fitting(shape.need.resources).map(with_room).find(has_room)
        } else {
            self.candidates(shape.need.resources).map(with_room).find(has_room)
        }
    }

    /// The nodes with these CPUs and this memory free. Those with GPUs come last, to be left for work that needs them.
    fn candidates(&self, need: Resources) -> impl Iterator<Item = LinkId> {
        self.without_gpus.fitting(need).chain(self.with_gpus.fitting(need))
    }

    fn change(&mut self, link: LinkId, change: impl FnOnce(&mut Site)) -> LinkId {
        let Some(node) = self.nodes.get_mut(&link) else { return link };
        if let Some(free) = node.room() {
            let index = if node.site.capacity.gpus.is_empty() { &mut self.without_gpus } else { &mut self.with_gpus };
            index.by_room.remove(&(free, link));
            index.total = index.total.minus(free);
        }
        change(&mut node.site);
        if let Some(free) = node.room() {
            let index = if node.site.capacity.gpus.is_empty() { &mut self.without_gpus } else { &mut self.with_gpus };
            index.by_room.insert((free, link));
            index.total = index.total.plus(free);
        }
        link
    }
}
