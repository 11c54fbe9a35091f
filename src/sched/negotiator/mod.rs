//! A Negotiator's state. A shard owns the capacity and the slots of its nodes, and does all matching against them.
//!
//! The Queue says how many tasks of which kind may start. The shard finds slots for them, and proposes placements. It
//! sees its nodes' reports before the Queue does, so a freed slot is refilled or released at once.
//!
//! Nothing here is stored. If a shard is lost, its nodes join again, and their inventories rebuild it.

mod backfill;
mod bids;
mod free_nodes;
mod node;
mod placing;
mod preemption;
mod refusals;
mod run_queues;

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use self::free_nodes::FreeNodes;
use self::node::{Claim, Node};
use self::refusals::Refusals;
use crate::messages::negotiator::{
    Answer, Correction, NewNode, NewReservation, NodeSnapshot, Question, ShardEvent, ShardUpdate, ToShard,
};
use crate::messages::wire::node::Event;
use crate::model::ids::{Fence, LinkId, ReservationId};
use crate::model::shape::Shape;
use crate::model::time::Timestamp;

/// A snapshot for `why` copies at most this many slots.
const SLOTS_IN_SNAPSHOT: usize = 100_000;

#[derive(Default)]
pub struct Shard {
    index: usize,
    /// None until the Queue's `Reset`, so that a restarted shard ignores what was meant for the one before it.
    epoch: Option<u64>,
    now: Timestamp,
    nodes: FxHashMap<LinkId, Node>,
    free: FreeNodes,
    refusals: Refusals,
    /// The nodes of each reservation. What is reserved on them is kept with each node.
    reservations: BTreeMap<ReservationId, Vec<LinkId>>,
    /// Nodes that may have gained room, or whose reservations need another look.
    changed: BTreeSet<LinkId>,
    outbox: Outbox,
}

/// What the shard has to tell the Queue.
#[derive(Default)]
struct Outbox {
    events: Vec<ShardEvent>,
    last_fence: u64,
}

impl Outbox {
    fn push(&mut self, event: ShardEvent) {
        self.events.push(event);
    }

    fn next_fence(&mut self) -> Fence {
        self.last_fence += 1;
        Fence(self.last_fence)
    }
}

impl Shard {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn handle(&mut self, message: ToShard, now: Timestamp) {
        self.now = now;
        match message {
            ToShard::Report(link, events) => self.on_report(link, events),
            ToShard::Disconnected(link) => {
                self.remove_node(link);
                self.outbox.push(ShardEvent::Disconnected(link));
            }
            ToShard::Reset { epoch, first_fence } => self.reset(epoch, first_fence),
            _ if self.epoch.is_none() => {}
            ToShard::AddNode(node) => self.add_node(*node),
            ToShard::RemoveNode(link) => self.remove_node(link),
            ToShard::UpdateNode(link, capacity, availability) => self.change(link, |node, outbox| {
                node.resources.capacity = capacity;
                node.resources.availability = availability;
                node.recall_if_closed(now, outbox);
            }),
            ToShard::Correct(correction) => self.correct(&correction),
            ToShard::ForgetRefusals => self.refusals = Refusals::default(),
            ToShard::Ask(number, question) => {
                // A reservation that can be met goes before any new work.
                self.review_changed_nodes();
                let answer = self.answer(question);
                // The Queue acts on the answer, so it must first hear of all that has led to it.
                self.review_changed_nodes();
                self.outbox.push(ShardEvent::Answer(number, answer));
            }
            ToShard::Reserve(reservation) => self.reserve(reservation),
            ToShard::SetReadyBy(id, ready_by) => {
                for link in self.reservations.get(&id).cloned().unwrap_or_default() {
                    self.change(link, |node, _| {
                        for claim in node.claims.iter_mut().filter(|claim| claim.reservation == id) {
                            claim.ready_by = ready_by;
                        }
                    });
                }
            }
            ToShard::CancelReservation(id) => {
                for link in self.reservations.remove(&id).unwrap_or_default() {
                    self.change(link, |node, _| node.claims.retain(|claim| claim.reservation != id));
                }
            }
        }
    }

    /// What the Queue does not know yet, if anything.
    pub fn take_update(&mut self) -> Option<ShardUpdate> {
        self.review_changed_nodes();
        let room = self.free.take_room();
        let events = std::mem::take(&mut self.outbox.events);
        (room.is_some() || !events.is_empty()).then_some(ShardUpdate {
            shard: self.index,
            epoch: self.epoch,
            events,
            room,
        })
    }

    /// The nodes that could run this shape if they were empty.
    pub fn snapshot(&self, shape: &Shape, now: Timestamp) -> Vec<NodeSnapshot> {
        let mut copied = 0;
        let copy = |node: &Node| {
            let slots = (copied < SLOTS_IN_SNAPSHOT).then(|| node.timeline(now).slots);
            copied += 1 + slots.as_ref().map_or(0, Vec::len);
            let claims = node.claims.iter().map(|claim| claim.request.clone()).collect();
            NodeSnapshot { id: node.id, resources: node.resources.clone(), slots, claims }
        };
        self.nodes.values().filter(|node| node.could_run(shape)).map(copy).collect()
    }

    /// Panics unless the indexes agree with the nodes. Returns how many slots and tasks each node has.
    pub fn check_invariants(&self) -> BTreeMap<LinkId, (u32, u32)> {
        self.free.check_invariants(self.nodes.values());
        for node in self.nodes.values() {
            let is_listed = |claim: &Claim| self.reservations[&claim.reservation].contains(&node.link);
            assert!(node.claims.iter().all(is_listed), "each claim belongs to a reservation");
        }
        self.nodes.values().map(|node| (node.link, node.check_invariants())).collect()
    }

    fn reset(&mut self, epoch: u64, first_fence: Fence) {
        // The new Queue may know a connection that has ended already.
        let mut events = std::mem::take(&mut self.outbox.events);
        events.retain(|event| matches!(event, ShardEvent::Disconnected(_)));
        let outbox = Outbox { events, last_fence: first_fence.0 };
        *self = Self { epoch: Some(epoch), now: self.now, outbox, ..Self::new(self.index) };
    }

    fn answer(&mut self, question: Question) -> Answer {
        match question {
            Question::Place(allotments) => Answer::Placed { is_complete: self.place(&allotments) },
            Question::Bid { requests, effort } => self.bid(&requests, effort),
            Question::Prepare { request, fence, links, reservation } => {
                Answer::Prepared(self.prepare(&request, fence, &links, reservation))
            }
        }
    }

    fn add_node(&mut self, new: NewNode) {
        let link = new.link;
        self.nodes.insert(link, Node::new(new));
        self.change(link, Node::update_withheld);
    }

    fn remove_node(&mut self, link: LinkId) {
        self.change(link, |node, _| node.resources.availability.is_open = false);
        self.nodes.remove(&link);
    }

    fn on_report(&mut self, link: LinkId, events: Vec<Event>) {
        let now = self.now;
        let mut freed = Vec::new();
        self.change(link, |node, _| freed = node.apply_report(&events, now));
        // The Queue must hear that tasks have ended before it hears of those that are to follow them.
        self.outbox.push(ShardEvent::Report(link, events));
        self.change(link, |node, outbox| node.reuse_slots(&freed, now, outbox));
    }

    fn correct(&mut self, correction: &Correction) {
        self.change(correction.link, |node, _| node.correct(correction));
        if correction.slots.is_some() {
            // The Queue holds its commit back for a moment, in case the freed slots let another task start.
            self.free.report_room();
        }
    }

    fn reserve(&mut self, NewReservation { id, request, links, may_preempt }: NewReservation) {
        for &link in &links {
            let claim = Claim { reservation: id, request: request.clone(), may_preempt, ready_by: None, status: None };
            self.change(link, |node, _| node.claims.push(claim));
        }
        self.reservations.insert(id, links);
    }

    fn review_changed_nodes(&mut self) {
        for link in std::mem::take(&mut self.changed) {
            let Some(node) = self.nodes.get_mut(&link) else { continue };
            backfill::review(node, self.now, &mut self.outbox);
            self.free.update(node);
            self.refusals.lift_for(node, &mut self.outbox);
        }
    }

    /// The one way to change a node, which keeps the index of free nodes right. A node that has left is ignored.
    fn change(&mut self, link: LinkId, change: impl FnOnce(&mut Node, &mut Outbox)) {
        if let Some(node) = self.nodes.get_mut(&link) {
            change(node, &mut self.outbox);
            self.free.update(node);
            self.changed.insert(link);
        }
    }
}
