//! Shapes that a shard has the CPUs and memory for, but no node: for want of GPUs, say, or because of a reservation.
//!
//! The shard tells the Queue so once. From then on it tries only the nodes that change, until one of them fits better.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Outbox;
use super::node::Node;
use crate::messages::negotiator::ShardEvent;
use crate::model::ids::{LinkId, ShapeId};
use crate::model::shape::{Shape, SlotRequest};
use crate::model::time::Timestamp;

#[derive(Default)]
pub struct Refusals(BTreeMap<ShapeId, Refusal>);

struct Refusal {
    shape: Arc<Shape>,
    has_time_limit: bool,
    /// The nodes that had room for a short enough task, and when such a task had to end.
    deadlines: FxHashMap<LinkId, Timestamp>,
}

impl Refusals {
    /// `nodes` must include all that have room for the request.
    pub fn refuse<'a>(&mut self, request: &SlotRequest, nodes: impl Iterator<Item = &'a Node>, outbox: &mut Outbox) {
        let (shape, has_time_limit) = (request.shape.clone(), request.time_limit().is_some());
        let deadlines: FxHashMap<_, _> =
            nodes.filter_map(|node| Some((node.link, node.deadline_for(&shape, has_time_limit)?))).collect();
        let mut latest: Vec<Timestamp> = deadlines.values().copied().collect();
        latest.sort_unstable_by(|a, b| b.cmp(a));
        latest.truncate(shape.width as usize);
        outbox.push(ShardEvent::Refused(shape.id, latest));
        self.0.insert(shape.id, Refusal { shape, has_time_limit, deadlines });
    }

    /// Withdraws the refusals that this node has outgrown.
    pub fn lift_for(&mut self, node: &Node, outbox: &mut Outbox) {
        if node.indexed_room.is_none() {
            return;
        }
        let fits_better = |_: &ShapeId, refusal: &mut Refusal| {
            let deadline = node.deadline_for(&refusal.shape, refusal.has_time_limit);
            deadline.is_some() && deadline > refusal.deadlines.get(&node.link).copied()
        };
        for (shape, _) in self.0.extract_if(.., fits_better) {
            outbox.push(ShardEvent::MayFit(shape));
        }
    }
}
