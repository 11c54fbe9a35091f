//! The Queue's side of its conversation with the shards: a summary of each one's room, and the question that is open.
//!
//! One question is open at a time, to any number of shards at once. The next is asked when all of them have answered.

use std::collections::{BTreeMap, BTreeSet};

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rustc_hash::FxHashMap;

use crate::messages::negotiator::{Answer, BidRequest, ShardRoom};
use crate::model::ids::{Fence, JobId, ReservationId, ShapeId};
use crate::model::shape::Shape;
use crate::model::sub_queue::{RunQueueKey, SubQueue};
use crate::model::time::Timestamp;

pub struct Dispatcher {
    shards: Vec<ShardView>,
    inquiry: Option<Inquiry>,
    last_inquiry: u64,
    /// Whether demand or room has changed since the Queue last found nothing to ask.
    is_due: bool,
    /// No task is granted while the store has no room for its result.
    is_paused: bool,
    /// Gangs for which the shards had too few nodes, with no change in any shard since.
    failed_gangs: BTreeSet<JobId>,
    /// Sub-queues for which no prefetched task has been recalled, since there seemed to be room for them.
    deferred_recalls: BTreeSet<SubQueue>,
    rng: ChaCha8Rng,
}

#[derive(Default)]
pub struct ShardView {
    pub room: ShardRoom,
    /// See `ShardEvent::Refused`.
    refusals: FxHashMap<ShapeId, Vec<Timestamp>>,
    /// It has let a whole tick pass without answering, and is asked nothing more until it does.
    is_overdue: bool,
    /// It has been given back slots that work waits for, and has not reported its room since.
    owes_room: bool,
}

struct Inquiry {
    number: u64,
    topic: Topic,
    awaited: BTreeSet<usize>,
    answers: BTreeMap<usize, Answer>,
    has_seen_tick: bool,
    /// Refusals have been forgotten since it was asked, so those in its answers may be wrong.
    is_outdated: bool,
}

/// What a question was for.
pub enum Topic {
    /// A round of allotments for these jobs.
    Round(Vec<JobId>),
    Auction(Vec<Lot>),
    Prepare {
        job: JobId,
        key: RunQueueKey,
        fence: Fence,
    },
}

/// One of the things that an auction asks bids for.
pub struct Lot {
    pub job: JobId,
    pub wanted: BidRequest,
    /// The reservation that would move to the new nodes.
    pub replaces: Option<ReservationId>,
}

/// A question to which no further answer is awaited.
pub struct Answered {
    pub topic: Topic,
    pub answers: BTreeMap<usize, Answer>,
}

impl ShardView {
    /// At most this many tasks could start, if they end by then.
    pub fn bound(&self, shape: &Shape, end: Timestamp) -> u32 {
        let bound = if self.is_overdue { 0 } else { self.room.all.bound(shape) };
        let is_refused = |deadlines: &Vec<Timestamp>| deadlines.first().is_none_or(|latest| *latest < end);
        if bound > 0 && self.refusals.get(&shape.id).is_some_and(is_refused) { 0 } else { bound }
    }
}

impl Dispatcher {
    pub fn new(shards: usize, rng: ChaCha8Rng) -> Self {
        Self {
            shards: (0..shards).map(|_| ShardView::default()).collect(),
            inquiry: None,
            last_inquiry: 0,
            is_due: false,
            is_paused: false,
            failed_gangs: BTreeSet::new(),
            deferred_recalls: BTreeSet::new(),
            rng,
        }
    }

    pub fn shards(&self) -> &[ShardView] {
        &self.shards
    }

    /// Those that may be asked.
    pub fn responsive_shards(&self) -> Vec<usize> {
        (0..self.shards.len()).filter(|shard| !self.shards[*shard].is_overdue).collect()
    }

    /// The one with more room of two random shards, where a round begins.
    pub fn pick_shard(&mut self) -> usize {
        let [first, second] = [(); 2].map(|()| self.rng.random_range(0..self.shards.len()));
        if self.shards[first].room.all.total >= self.shards[second].room.all.total { first } else { second }
    }

    /// Fences are only ever compared for equality. A random start keeps those of one shard apart from all others: from
    /// other shards, from another cluster, and from after the backup that the store was restored from.
    pub fn random_fence(&mut self) -> Fence {
        Fence(self.rng.random_range(0..1 << 46))
    }

    /// At most this many tasks of one node each could start, going by what the shards last said.
    pub fn room_for(&self, shape: &Shape, end: Timestamp) -> u32 {
        self.shards.iter().fold(0, |sum, view| sum.saturating_add(view.bound(shape, end)))
    }

    /// When a task on this many nodes would have to end if it started now. None if too few nodes have room for it.
    pub fn deadline_for(&self, shape: &Shape, nodes: u32) -> Option<Timestamp> {
        let (mut unrestricted, mut deadlines) = (0u32, Vec::<Timestamp>::new());
        for view in self.shards.iter().filter(|view| !view.is_overdue) {
            let bound = view.room.all.bound(shape);
            match view.refusals.get(&shape.id).filter(|_| bound > 0) {
                Some(refusal) => deadlines.extend(refusal),
                None => unrestricted = unrestricted.saturating_add(bound),
            }
            if unrestricted >= nodes {
                return Some(Timestamp::NEVER);
            }
        }
        let at = (nodes - unrestricted - 1) as usize;
        (at < deadlines.len()).then(|| *deadlines.select_nth_unstable_by(at, |a, b| b.cmp(a)).1)
    }

    pub fn set_room(&mut self, shard: usize, room: ShardRoom) {
        (self.shards[shard].room, self.shards[shard].owes_room) = (room, false);
        self.note_change_in_shard();
    }

    pub fn expect_room(&mut self, shard: usize) {
        self.shards[shard].owes_room = true;
    }

    pub fn note_refusal(&mut self, shard: usize, shape: ShapeId, deadlines: Vec<Timestamp>) {
        if self.inquiry.as_ref().is_some_and(|inquiry| inquiry.awaited.contains(&shard) && !inquiry.is_outdated) {
            self.shards[shard].refusals.insert(shape, deadlines);
        }
    }

    pub fn lift_refusal(&mut self, shard: usize, shape: ShapeId) {
        self.shards[shard].refusals.remove(&shape);
        self.note_change_in_shard();
    }

    /// Returns the shards that must be told to do the same.
    pub fn forget_refusals(&mut self) -> Vec<usize> {
        self.note_change_in_shard();
        let mut told = Vec::new();
        for (shard, view) in self.shards.iter_mut().enumerate() {
            let is_awaited = self.inquiry.as_ref().is_some_and(|inquiry| inquiry.awaited.contains(&shard));
            if !std::mem::take(&mut view.refusals).is_empty() || is_awaited {
                told.push(shard);
            }
        }
        if let Some(inquiry) = &mut self.inquiry {
            inquiry.is_outdated = true;
        }
        told
    }

    pub fn note_change_in_shard(&mut self) {
        self.failed_gangs.clear();
        self.is_due = true;
    }

    pub fn note_failed_gang(&mut self, job: JobId) {
        self.failed_gangs.insert(job);
    }

    pub fn has_gang_failed(&self, job: JobId) -> bool {
        self.failed_gangs.contains(&job)
    }

    pub fn defer_recall(&mut self, sub_queue: SubQueue) {
        self.deferred_recalls.insert(sub_queue);
    }

    pub fn take_deferred_recalls(&mut self) -> BTreeSet<SubQueue> {
        std::mem::take(&mut self.deferred_recalls)
    }

    /// To be called when more tasks may be able to start.
    pub fn wake(&mut self) {
        self.is_due = true;
    }

    /// Whether the Queue should look for something to ask now.
    pub fn is_due(&self) -> bool {
        self.is_due && !self.is_paused && self.inquiry.is_none()
    }

    pub fn rest(&mut self) {
        self.is_due = false;
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.is_due = true;
    }

    pub fn is_asking(&self) -> bool {
        self.inquiry.is_some()
    }

    /// Whether a shard's next update is likely to lead to a grant.
    pub fn awaits_shard(&self) -> bool {
        self.is_asking() || self.shards.iter().any(|view| view.owes_room)
    }

    /// Returns the number that the question must carry.
    pub fn open_inquiry(&mut self, topic: Topic, awaited: BTreeSet<usize>) -> u64 {
        self.last_inquiry += 1;
        let (number, answers) = (self.last_inquiry, BTreeMap::new());
        self.inquiry = Some(Inquiry { number, topic, awaited, answers, has_seen_tick: false, is_outdated: false });
        number
    }

    /// Gives the answer back if it comes too late.
    pub fn note_answer(&mut self, shard: usize, number: u64, answer: Answer) -> Option<Answer> {
        self.shards[shard].is_overdue = false;
        self.is_due = true;
        let Some(inquiry) = self.inquiry.as_mut().filter(|inquiry| inquiry.number == number) else {
            return Some(answer);
        };
        inquiry.awaited.remove(&shard);
        inquiry.answers.insert(shard, answer);
        None
    }

    pub fn take_answered(&mut self) -> Option<Answered> {
        let Inquiry { topic, answers, .. } = self.inquiry.take_if(|inquiry| inquiry.awaited.is_empty())?;
        self.is_due = true;
        Some(Answered { topic, answers })
    }

    /// For a shard that has lost its state.
    pub fn reset_shard(&mut self, shard: usize) {
        self.shards[shard] = ShardView::default();
        if let Some(inquiry) = &mut self.inquiry {
            inquiry.awaited.remove(&shard);
        }
    }

    /// Stops waiting for shards that have let a whole tick pass, so that one that is stuck does not stop the others.
    pub fn tick(&mut self) {
        self.note_change_in_shard();
        let Some(inquiry) = &mut self.inquiry else { return };
        if std::mem::replace(&mut inquiry.has_seen_tick, true) {
            for shard in std::mem::take(&mut inquiry.awaited) {
                self.shards[shard].is_overdue = true;
            }
        }
    }
}
