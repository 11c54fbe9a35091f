//! The conversation between the Queue and a Negotiator.

use std::sync::Arc;
use std::time::Duration;

use fixedbitset::FixedBitSet;

use crate::model::ids::{JobId, LinkId, NodeId, ShapeId};
use crate::model::need::{Amount, Need};
use crate::model::resources::{Frontier, Resources};
use crate::model::time::Timestamp;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ToShard {
    /// Forget everything. Later answers carry this epoch.
    Reset {
        epoch: u64,
    },
    AddNode(LinkId, NodeId, Box<Site>),
    RemoveNode(LinkId),
    SetDoor(LinkId, Door),
    SetCapacity(LinkId, Amount),
    /// Taken by something that the shard did not place.
    Charge(LinkId, Amount),
    Release(LinkId, Amount),
    /// In policy order. Always answered.
    Offer(Vec<Demand>, Timestamp),
    /// Nobody waits any more for room for this shape, or with None for any.
    Forget(Option<ShapeId>),
}

/// All that matching looks at. Jobs of one shape are interchangeable to it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shape {
    pub id: ShapeId,
    pub need: Need,
    pub time_limit: Option<Duration>,
    /// How many nodes a task needs. Only the Queue places those that need several.
    pub width: u32,
    /// By id: those of its partition that meet its requirement, and that its user may have.
    pub nodes: Arc<FixedBitSet>,
    pub avoid: Vec<NodeId>,
}

impl Shape {
    pub fn allows(&self, node: NodeId) -> bool {
        self.nodes.contains(node.0 as usize) && !self.avoid.contains(&node)
    }
}

/// A node, as matching sees it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Site {
    pub capacity: Amount,
    pub used: Amount,
    pub door: Door,
}

/// Which tasks may start on a node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Door {
    pub open: bool,
    /// Its memory is nearly all in use, so even a task that reserves none must wait.
    pub is_out_of_memory: bool,
    /// For maintenance: only tasks that end before then.
    pub closes_at: Option<Timestamp>,
    /// The same, but tasks without a limit may try.
    pub expires_at: Option<Timestamp>,
    pub gate: Option<Gate>,
}

/// Keeps room for a reservation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gate {
    /// When the reservation will be met at the latest, if that is known. A task that ends before then may use any room.
    pub until: Option<Timestamp>,
    /// What other tasks must leave free.
    pub kept: Amount,
}

impl Site {
    /// How many such tasks could start now.
    pub fn room_for(&self, shape: &Shape, now: Timestamp) -> u32 {
        let room = self.room_despite_gate(shape, now);
        match &self.door.gate {
            Some(gate) if room > 0 && !ends_by(shape, now, gate.until) => {
                self.capacity.room_for(&shape.need, &self.used.clone().plus(&gate.kept))
            }
            _ => room,
        }
    }

    pub fn room_despite_gate(&self, shape: &Shape, now: Timestamp) -> u32 {
        if self.admits(shape, now) && !self.is_out_of_memory() {
            self.capacity.room_for(&shape.need, &self.used)
        } else {
            0
        }
    }

    /// No task like this with a longer time limit could start now. None if no such task could at all.
    pub fn backfill_window(&self, shape: &Shape, now: Timestamp) -> Option<Duration> {
        let need = &shape.need;
        if !self.door.open || self.is_out_of_memory() || self.capacity.room_for(need, &self.used) == 0 {
            return None;
        }
        let mut window = self.deadline(shape).map_or(Duration::MAX, |at| at.since(now));
        if let Some(gate) = &self.door.gate
            && self.capacity.room_for(need, &self.used.clone().plus(&gate.kept)) == 0
        {
            window = window.min(gate.until?.since(now));
        }
        Some(window)
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.door.is_out_of_memory || self.used.resources.mem > self.capacity.resources.mem
    }

    /// If it had the room.
    pub fn admits(&self, shape: &Shape, now: Timestamp) -> bool {
        self.door.open && self.deadline(shape).is_none_or(|deadline| ends_by(shape, now, Some(deadline)))
    }

    /// When such a task must have ended.
    fn deadline(&self, shape: &Shape) -> Option<Timestamp> {
        self.door.closes_at.into_iter().chain(shape.time_limit.and(self.door.expires_at)).min()
    }
}

fn ends_by(shape: &Shape, now: Timestamp, deadline: Option<Timestamp>) -> bool {
    shape.time_limit.zip(deadline).is_some_and(|(limit, deadline)| now.plus(limit) <= deadline)
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Demand {
    pub job: JobId,
    pub shape: Arc<Shape>,
    pub slots: u32,
    /// Unless this is met, the rest of the offer is handed back: the job is owed a reservation before any goes past it.
    pub blocks: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FromShard {
    pub shard: usize,
    pub epoch: u64,
    /// The answer to an offer. What is not in it is handed back.
    pub placed: Option<Vec<Placed>>,
    /// Refused earlier, but now they may fit.
    pub admitted: Vec<ShapeId>,
    /// Shapes of that offer that fit on none of its nodes, although by CPUs and memory they would.
    pub refused: Vec<ShapeId>,
    pub room: Room,
    /// The part of that which is on nodes without GPUs.
    pub room_without_gpus: Room,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placed {
    pub link: LinkId,
    pub job: JobId,
    pub shape: ShapeId,
    pub slots: u32,
    /// What the shard has charged for them.
    pub claim: Amount,
}

/// What a shard could fit.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Room {
    /// Over all its open nodes.
    pub total: Resources,
    /// On any one of them.
    pub largest: Frontier,
}

impl Room {
    /// At most this many fit.
    pub fn bound(&self, need: Resources) -> u32 {
        if self.largest.covers(need) { self.total.count_of(need) } else { 0 }
    }
}
