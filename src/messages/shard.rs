//! The conversation between the Queue and a Negotiator.

use crate::model::ids::{JobId, LinkId};
use crate::model::resources::{Frontier, Resources, Shape};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ToShard {
    /// Forget everything. Later answers carry this epoch.
    Reset {
        epoch: u64,
    },
    AddNode {
        link: LinkId,
        capacity: Resources,
        used: Resources,
        open: bool,
    },
    RemoveNode(LinkId),
    /// Only open nodes get work.
    SetOpen(LinkId, bool),
    /// Resources taken by something that was not placed.
    Charge(LinkId, Resources),
    Release(LinkId, Resources),
    /// In policy order. Always answered.
    Offer(Vec<Demand>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Demand {
    pub job: JobId,
    pub shape: Shape,
    pub slots: u32,
    pub avoid: Vec<LinkId>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FromShard {
    pub shard: usize,
    pub epoch: u64,
    /// The answer to an offer. What is not in it is handed back.
    pub placed: Option<Vec<Placed>>,
    /// Jobs of that offer that fit only on nodes that they avoid.
    pub refused: Vec<JobId>,
    /// Whether any node has changed since the last message, other than by placing.
    pub nodes_changed: bool,
    pub room: Room,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placed {
    pub link: LinkId,
    pub job: JobId,
    pub shape: Shape,
    pub slots: u32,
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
    /// At most this many fit; zero exactly when none does.
    pub fn bound(&self, shape: Shape) -> u32 {
        if self.largest.covers(shape) { self.total.count_of(shape) } else { 0 }
    }
}
