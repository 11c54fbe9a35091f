//! The conversation between the Queue and a Negotiator. docs/architecture.md explains it under "Placement".

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::wire::node::Event;
use crate::model::ids::{AttemptKey, Fence, LinkId, NodeId, ReservationId, ShapeId};
use crate::model::memory::MemoryUse;
use crate::model::need::Amount;
use crate::model::node_resources::{Availability, NodeResources};
use crate::model::resources::{Frontier, Resources};
use crate::model::shape::{Shape, SlotRequest};
use crate::model::sub_queue::RunQueueKey;
use crate::model::time::Timestamp;
use crate::model::timeline::RunningSlot;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ToShard {
    /// From a Node actor. The shard frees the slots of the tasks that have left, and passes the report on to the Queue.
    Report(LinkId, Vec<Event>),
    /// From a Node actor. It takes the same way as the node's reports, so that it cannot overtake them.
    Disconnected(LinkId),
    /// The shard forgets everything. Its later updates carry this epoch, and its grants are numbered from this fence.
    Reset {
        epoch: u64,
        first_fence: Fence,
    },
    AddNode(Box<NewNode>),
    RemoveNode(LinkId),
    /// The node's capacity, or when it takes tasks, has changed.
    UpdateNode(LinkId, Amount, Availability),
    /// The Queue has granted less than a placement proposed.
    Correct(Correction),
    /// The Queue has forgotten what the shard refused, because the nodes that shapes may use have changed.
    ForgetRefusals,
    /// The shard answers with one `ShardEvent::Answer` that carries the same number.
    Ask(u64, Question),
    Reserve(NewReservation),
    /// A gang's nodes will all have room by this time, so other tasks may use them until then. It is sent for every
    /// reservation at every tick, which also makes the shard look at its nodes again.
    SetReadyBy(ReservationId, Option<Timestamp>),
    CancelReservation(ReservationId),
}

/// A node whose inventory the Queue has accepted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewNode {
    pub link: LinkId,
    pub id: NodeId,
    pub capacity: Amount,
    pub availability: Availability,
    pub unusable: Unusable,
    pub attempts: Vec<KeptAttempt>,
}

/// What a node has reported as taken, although no slot holds it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Unusable {
    pub held_by_stuck: Amount,
    pub lost_gpus: Vec<u32>,
    pub memory: MemoryUse,
}

/// An attempt that was running on a node when the node joined.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeptAttempt {
    pub key: AttemptKey,
    pub request: SlotRequest,
    pub slot: Amount,
    pub started: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Question {
    /// Place these, in this order.
    Place(Vec<Allotment>),
    /// Name the best nodes for each of these, and change nothing. A search should look at about `effort` nodes and slots.
    Bid { requests: Vec<BidRequest>, effort: usize },
    /// Take one slot on each of these nodes for a gang. The reservation is the gang's own, and does not stand in its way.
    Prepare { request: SlotRequest, fence: Fence, links: Vec<LinkId>, reservation: Option<ReservationId> },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Answer {
    /// The placements come before this, as events. `is_complete` is false if the shard hands some slots back.
    Placed { is_complete: bool },
    /// One for each request that the shard got to, and the number of nodes and slots that the shard looked at.
    Bids { bids: Vec<Bids>, effort: usize },
    /// The nodes that still had room.
    Prepared(Vec<Proposal>),
}

/// Leave to find slots for this many tasks, which the order and the quotas allow to start.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Allotment {
    pub request: SlotRequest,
    pub slots: u32,
    /// More such tasks wait, so the shard should propose to refill each slot when its task ends.
    pub refill: bool,
    /// If these do not all fit, the shard hands back the later allotments too, so that none overtakes a job before
    /// that job could get a reservation.
    pub blocks: bool,
}

/// A shard's proposal to give tasks to a node. It has taken the capacity already, and the Queue chooses the tasks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Proposal {
    pub link: LinkId,
    pub key: RunQueueKey,
    /// A run queue is known by the fence of the placement that opened it.
    pub run_queue: Fence,
    pub fence: Fence,
    /// What each slot takes of the node, with its GPUs.
    pub slot: Amount,
    /// How many slots the run queue is to have in all.
    pub slots: u32,
    /// How many tasks are to be added to it.
    pub tasks: u32,
    pub cause: Cause,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Cause {
    Allotment,
    Reservation(ReservationId),
    /// Tasks have ended. `spare` is what the node would have free without the slots that they used.
    Refill {
        spare: Amount,
        mean_runtime: Option<std::time::Duration>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Correction {
    pub link: LinkId,
    pub fence: Fence,
    /// How many of the proposed tasks were not granted.
    pub missing_tasks: u32,
    /// The slots that the run queue has, if they are fewer than proposed.
    pub slots: Option<u32>,
    pub refill: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BidRequest {
    pub request: SlotRequest,
    /// How many slots are wanted. A gang's are each on another node.
    pub slots: u32,
    /// The job's own reservations. Their nodes count as unreserved.
    pub own: Vec<ReservationId>,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Purpose {
    /// Nodes that have room now.
    Start,
    /// Nodes that are likely to have room soon, and sooner than for these jobs, which are ahead and have no room either.
    Reserve { rivals: Vec<Rival> },
    /// Nodes that would have room if preemptible tasks were ended.
    Preempt,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rival {
    pub request: SlotRequest,
    pub has_reservation: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Bids {
    pub best: Vec<(Bid, LinkId)>,
    /// How many of the shard's nodes could run such a task if they were empty.
    pub suitable_nodes: usize,
}

/// Of two bids for one purpose, the lesser is the better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Bid {
    /// The job's own nodes come first, then those with the fewest GPUs, then the fullest.
    Start { is_unreserved: bool, gpus: usize, free: Resources },
    /// `is_shared` says that another job has reserved the node, and would not be delayed. `is_certain` says that time
    /// limits guarantee a start.
    Reserve { is_shared: bool, likely_start: Timestamp, is_certain: bool },
    /// Of nodes with equally many victims, that whose oldest victim started last loses the least work.
    Preempt { victims: usize, oldest_start: Reverse<Timestamp> },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewReservation {
    pub id: ReservationId,
    pub request: SlotRequest,
    /// Those of its nodes that belong to this shard.
    pub links: Vec<LinkId>,
    /// A gang preempts only if that clears all of its nodes, which only the Queue can tell.
    pub may_preempt: bool,
}

/// How a reservation stands on one of its nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimStatus {
    pub has_room: bool,
    /// When it will have room at the latest, if it has none and time limits say so.
    pub room_by: Option<Timestamp>,
    /// Tasks are being ended for it.
    pub is_preempting: bool,
}

/// All that has happened in a shard since its last update.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ShardUpdate {
    pub shard: usize,
    /// None from a shard that has yet to get its `Reset`.
    pub epoch: Option<u64>,
    pub events: Vec<ShardEvent>,
    /// As it is after the events. None if it has not changed.
    pub room: Option<ShardRoom>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ShardEvent {
    Report(LinkId, Vec<Event>),
    Disconnected(LinkId),
    Proposed(Proposal),
    /// The prefetched tasks of this run queue must not start.
    Recall(LinkId, Fence),
    Preempt(LinkId, Vec<AttemptKey>),
    /// The node's lost GPUs, and its memory that is in use without a slot for it. The Queue stores it for `nodes` to show.
    Withheld(LinkId, Amount),
    /// The shape fits less well than the shard's room suggests. For the best nodes that have room, at most as many as
    /// a task needs, this says when a task must have ended there, the latest first.
    Refused(ShapeId, Vec<Timestamp>),
    /// A refusal no longer holds.
    MayFit(ShapeId),
    Claim(ReservationId, LinkId, ClaimStatus),
    /// One of the reservation's nodes can no longer meet it.
    ReservationFailed(ReservationId),
    Answer(u64, Answer),
}

/// A summary of a shard's free CPUs and memory, by which the Queue chooses where to send allotments.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ShardRoom {
    pub all: Room,
    pub without_gpus: Room,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Room {
    /// Over all open nodes.
    pub total: Resources,
    /// On any one of them.
    pub largest: Frontier,
}

impl Room {
    /// At most this many tasks fit.
    pub fn bound(&self, shape: &Shape) -> u32 {
        if self.largest.covers(shape.need.resources) { self.total.count_of(shape.need.resources) } else { 0 }
    }
}

/// A copy of what a shard knows of one node, for `why`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeSnapshot {
    pub id: NodeId,
    pub resources: NodeResources,
    /// None if the shard has too many slots to copy.
    pub slots: Option<Vec<RunningSlot>>,
    pub claims: Vec<SlotRequest>,
}

/// What the Negotiator actor's mailbox takes.
pub enum ToNegotiator {
    Shard(ToShard),
    /// Asks for the nodes that could run this shape.
    Snapshot(Arc<Shape>, tokio::sync::oneshot::Sender<Vec<NodeSnapshot>>),
}
