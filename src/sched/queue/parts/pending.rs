//! The jobs that could use another slot, in policy order: by tier, by the fair share of the account and then of the user,
//! by the user's own priority, and by age.
//!
//! Jobs are kept in sub-queues. If the head of one has no room, a walk skips all of it, and it never sees a shape that
//! no node could fit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::shares::FairShareKey;
use crate::model::ids::{JobId, ShapeId, ShareId};
use crate::model::sub_queue::{RunQueueKey, SubQueue, Tier};
use crate::model::usage::Load;

/// A search for a job that is short enough to backfill looks at this many in order, and then takes the shortest.
const BACKFILL_DEPTH: usize = 256;

/// A job's place among its owner's: by priority, and then by age.
pub type Rank = (Reverse<i32>, JobId);
const FIRST_RANK: Rank = (Reverse(i32::MAX), JobId(0));
const LAST_RANK: Rank = (Reverse(i32::MIN), JobId(u64::MAX));

/// A job's place in the pending queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pending {
    pub sub_queue: SubQueue,
    pub rank: Rank,
}

impl Pending {
    pub fn job(&self) -> JobId {
        self.rank.1
    }

    pub fn shape(&self) -> ShapeId {
        self.sub_queue.shape
    }

    /// Whether this job goes first, whatever anyone has used.
    pub fn always_precedes(&self, other: &Self) -> bool {
        let (own, theirs) = (self.sub_queue, other.sub_queue);
        own.tier < theirs.tier || ((own.tier, own.share) == (theirs.tier, theirs.share) && self.rank < other.rank)
    }
}

#[derive(Default)]
pub struct PendingQueue {
    sub_queues: BTreeMap<SubQueue, Jobs>,
    /// These three form a tree of groups, users and the heads of their sub-queues. A group is an account, or a user who
    /// is in none. Only feasible shapes are in the tree.
    groups: BTreeSet<(Tier, FairShareKey, ShareId)>,
    users: BTreeSet<(Tier, ShareId, FairShareKey, ShareId)>,
    heads: BTreeSet<(Tier, ShareId, Rank, ShapeId)>,
    /// How many heads each shape has.
    shapes: BTreeMap<ShapeId, usize>,
    /// By share id: its key, and its group.
    shares: Vec<(FairShareKey, ShareId)>,
    /// Rises whenever a job becomes ready, so that a decision can be known to be still good.
    arrivals: u64,
}

#[derive(Default)]
struct Jobs {
    /// With their time limits.
    by_rank: BTreeMap<Rank, Option<Duration>>,
    by_limit: BTreeSet<(Duration, Rank)>,
}

/// What a walk through the pending queue meets.
pub trait Visitor {
    /// Whether any room is left that this shape might fit.
    fn has_room_for(&self, shape: ShapeId) -> bool;
    /// `has_rivals` says that other users have an equal claim, so this one should take only a turn.
    fn visit(&mut self, job: Pending, has_rivals: bool) -> Next;
    /// The share's key as it would be if it also held this.
    fn key_with(&self, share: ShareId, promised: Load) -> FairShareKey;
}

pub enum Next {
    Took {
        load: Load,
        wants_more: bool,
        ends_turn: bool,
    },
    /// Go on with the next job of this sub-queue whose time limit is at most this.
    SkipLongerThan(Duration),
    SkipSubQueue,
    Stop,
}

impl PendingQueue {
    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    pub fn sub_queue_count(&self) -> usize {
        self.heads.len()
    }

    pub fn arrivals(&self) -> u64 {
        self.arrivals
    }

    pub fn is_waiting(&self, share: ShareId) -> bool {
        let (key, group) = self.shares[share.0];
        let is_in = |tier| self.users.contains(&(tier, group, key, share)) || self.groups.contains(&(tier, key, share));
        is_in(Tier::Ordinary) || is_in(Tier::Preemptible)
    }

    pub fn set_key(&mut self, share: ShareId, group: ShareId, key: FairShareKey) {
        self.shares.resize(self.shares.len().max(share.0 + 1), (FairShareKey::LOWEST, share));
        let (old, _) = std::mem::replace(&mut self.shares[share.0], (key, group));
        for tier in [Tier::Ordinary, Tier::Preemptible] {
            // A user who is in no account is alone in their group, so only the group's key matters.
            if share == group && self.groups.remove(&(tier, old, group)) {
                self.groups.insert((tier, key, group));
            } else if share != group && self.users.remove(&(tier, group, old, share)) {
                self.users.insert((tier, group, key, share));
            }
        }
    }

    pub fn insert(&mut self, Pending { sub_queue, rank }: Pending, time_limit: Option<Duration>, is_feasible: bool) {
        self.arrivals += 1;
        let jobs = self.sub_queues.entry(sub_queue).or_default();
        let old_head = jobs.head();
        jobs.by_rank.insert(rank, time_limit);
        if let Some(limit) = time_limit {
            jobs.by_limit.insert((limit, rank));
        }
        if is_feasible && old_head.is_none_or(|old| rank < old) {
            self.replace_head(sub_queue, old_head, Some(rank));
        }
    }

    pub fn remove(&mut self, Pending { sub_queue, rank }: Pending, is_feasible: bool) {
        let Some(jobs) = self.sub_queues.get_mut(&sub_queue) else { return };
        if let Some(Some(limit)) = jobs.by_rank.remove(&rank) {
            jobs.by_limit.remove(&(limit, rank));
        }
        let new_head = jobs.head();
        if new_head.is_none() {
            self.sub_queues.remove(&sub_queue);
        }
        if is_feasible && new_head.is_none_or(|new| rank < new) {
            self.replace_head(sub_queue, Some(rank), new_head);
        }
    }

    pub fn set_feasible(&mut self, shape: ShapeId, is_feasible: bool) {
        self.arrivals += 1;
        let heads: Vec<_> = self.sub_queues_of(shape).map(|(sub_queue, jobs)| (*sub_queue, jobs.head())).collect();
        for (sub_queue, head) in heads {
            if is_feasible {
                self.replace_head(sub_queue, None, head);
            } else {
                self.replace_head(sub_queue, head, None);
            }
        }
    }

    pub fn jobs_of(&self, shape: ShapeId) -> impl Iterator<Item = JobId> {
        self.sub_queues_of(shape).flat_map(|(_, jobs)| jobs.by_rank.keys().map(|rank| rank.1))
    }

    /// The jobs of a sub-queue, in order.
    pub fn jobs_in(&self, sub_queue: SubQueue) -> impl Iterator<Item = Pending> {
        let ranks = self.sub_queues.get(&sub_queue).into_iter().flat_map(|jobs| jobs.by_rank.keys());
        ranks.map(move |&rank| Pending { sub_queue, rank })
    }

    pub fn count_in(&self, sub_queue: SubQueue) -> usize {
        self.sub_queues.get(&sub_queue).map_or(0, |jobs| jobs.by_rank.len())
    }

    /// The jobs with this key's sub-queue and time limit, in order.
    pub fn jobs_with_limit(&self, key: RunQueueKey) -> impl Iterator<Item = JobId> {
        let jobs = self.sub_queues.get(&key.sub_queue);
        // Either all jobs of a sub-queue have a time limit, or none has.
        let unlimited = jobs.filter(|_| key.time_limit.is_none()).into_iter().flat_map(|jobs| jobs.by_rank.keys());
        let limited = jobs.zip(key.time_limit).into_iter();
        let limited = limited.flat_map(|(jobs, limit)| jobs.by_limit.range((limit, FIRST_RANK)..=(limit, LAST_RANK)));
        unlimited.chain(limited.map(|(_, rank)| rank)).map(|rank| rank.1)
    }

    /// The heads of all sub-queues, in order.
    pub fn heads(&self) -> impl Iterator<Item = Pending> {
        self.groups.iter().flat_map(|&(tier, _, group)| self.heads_in(tier, group))
    }

    /// The heads of one user's sub-queues, in order.
    pub fn heads_of(&self, tier: Tier, share: ShareId) -> impl Iterator<Item = Pending> {
        let heads = self.heads.range((tier, share, FIRST_RANK, ShapeId(0))..=(tier, share, LAST_RANK, ShapeId(0)));
        heads.map(|&(tier, share, rank, shape)| Pending { sub_queue: SubQueue { shape, tier, share }, rank })
    }

    /// The heads of other users, and of earlier tiers, that go before this sub-queue. `key` gives the fair-share key of
    /// its user or its account.
    pub fn rivals_of(
        &self,
        own: SubQueue,
        key: impl Fn(ShareId) -> FairShareKey + Copy,
    ) -> impl Iterator<Item = Pending> {
        let SubQueue { tier, share, .. } = own;
        let group = self.shares[share.0].1;
        let key = move |share| if tier.has_fair_share() { key(share) } else { FairShareKey::LOWEST };
        // A key is costly to work out, and most often nobody else is waiting.
        let (mut group_key, mut user_key) = (None, None);
        let groups = self.groups.iter().filter(move |other| (other.0, other.2) != (tier, group));
        let groups =
            groups.take_while(move |other| **other < (tier, *group_key.get_or_insert_with(|| key(group)), group));
        let users = self.users_of(tier, group).filter(move |(_, other)| *other != share);
        let users = users.take_while(move |other| *other < (*user_key.get_or_insert_with(|| key(share)), share));
        let of_groups = groups.flat_map(|&(tier, _, group)| self.heads_in(tier, group));
        of_groups.chain(users.flat_map(move |(_, user)| self.heads_of(tier, user)))
    }

    /// Goes through the jobs in the order that results if each gets what it takes.
    pub fn walk(&self, visitor: &mut impl Visitor) {
        let mut shortcut = Shortcut { pending: self, skipped: 0, fitting: None };
        let mut promised: FxHashMap<ShareId, Load> = FxHashMap::default();
        let mut groups = Cursor::new(self.groups.iter().copied());
        while let Some(((tier, _, group), users)) = groups.pop() {
            let mut users = users.unwrap_or_else(|| Cursor::new(self.users_of(tier, group)));
            let has_rival_group = groups.peek().is_some_and(|rival| rival.0 == tier);
            while let Some(((_, user), heads)) = users.pop() {
                if heads.is_none() && shortcut.rules_out(tier, user) {
                    continue;
                }
                let mut heads =
                    heads.unwrap_or_else(|| Cursor::new(self.heads_of(tier, user).map(|head| (head.rank, head))));
                let has_rivals = tier.has_fair_share() && (has_rival_group || users.peek().is_some());
                let Some(taken) = self.take_turn(&mut heads, has_rivals, &mut shortcut, visitor) else { return };
                if has_rivals && taken != Load::default() {
                    // What the user has taken moves them, and their group, back among their rivals.
                    let mut new_key = |share| {
                        let promised = promised.entry(share).or_default();
                        *promised = promised.plus(taken);
                        visitor.key_with(share, *promised)
                    };
                    users.put_back((if user == group { FairShareKey::LOWEST } else { new_key(user) }, user), heads);
                    groups.put_back((tier, new_key(group), group), users);
                    break;
                }
            }
        }
    }

    pub fn check_invariants(&self, is_feasible: impl Fn(ShapeId) -> bool) {
        let feasible = self.sub_queues.iter().filter(|(sub_queue, _)| is_feasible(sub_queue.shape));
        let expected =
            feasible.map(|(&sub_queue, jobs)| Pending { sub_queue, rank: jobs.head().expect("none is empty") });
        assert_eq!(expected.collect::<BTreeSet<_>>(), self.heads().collect());
        assert_eq!(self.shapes.values().sum::<usize>(), self.heads.len());
    }

    /// Visits one user's jobs. Returns what they took, or None if the walk is over.
    fn take_turn(
        &self,
        heads: &mut Cursor<(Rank, Pending), (), impl Iterator<Item = (Rank, Pending)>>,
        has_rivals: bool,
        shortcut: &mut Shortcut,
        visitor: &mut impl Visitor,
    ) -> Option<Load> {
        let mut taken = Load::default();
        while let Some(((rank, job), _)) = heads.pop() {
            let jobs = || &self.sub_queues[&job.sub_queue];
            let (next, ends_turn) = match visitor.visit(job, has_rivals) {
                Next::Took { load, wants_more, ends_turn } => {
                    taken = taken.plus(load);
                    (if wants_more { Some(rank) } else { jobs().after(rank) }, ends_turn)
                }
                Next::SkipLongerThan(longest) => (jobs().next_within(rank, longest), false),
                Next::SkipSubQueue if shortcut.is_worth_going_on(visitor) => (None, false),
                Next::SkipSubQueue | Next::Stop => return None,
            };
            if let Some(rank) = next {
                heads.put_back((rank, Pending { rank, ..job }), ());
            }
            if ends_turn {
                break;
            }
        }
        Some(taken)
    }

    fn replace_head(&mut self, SubQueue { shape, tier, share }: SubQueue, old: Option<Rank>, new: Option<Rank>) {
        if let Some(rank) = old {
            self.heads.remove(&(tier, share, rank, shape));
        }
        if let Some(rank) = new {
            self.heads.insert((tier, share, rank, shape));
        }
        if old.is_some() == new.is_some() {
            return;
        }
        let group = self.shares[share.0].1;
        let key_of = |share: ShareId| if tier.has_fair_share() { self.shares[share.0].0 } else { FairShareKey::LOWEST };
        let user_entry = (tier, group, if share == group { FairShareKey::LOWEST } else { key_of(share) }, share);
        let group_entry = (tier, key_of(group), group);
        let count = self.shapes.entry(shape).or_default();
        if new.is_some() {
            *count += 1;
            self.users.insert(user_entry);
            self.groups.insert(group_entry);
            return;
        }
        *count -= 1;
        if *count == 0 {
            self.shapes.remove(&shape);
        }
        if self.heads_of(tier, share).next().is_none() {
            self.users.remove(&user_entry);
            if self.users_of(tier, group).next().is_none() {
                self.groups.remove(&group_entry);
            }
        }
    }

    fn sub_queues_of(&self, shape: ShapeId) -> impl Iterator<Item = (&SubQueue, &Jobs)> {
        let first = SubQueue { shape, tier: Tier::Admin(Reverse(i32::MAX)), share: ShareId(0) };
        self.sub_queues.range(first..).take_while(move |(sub_queue, _)| sub_queue.shape == shape)
    }

    fn users_of(&self, tier: Tier, group: ShareId) -> impl Iterator<Item = (FairShareKey, ShareId)> {
        let from = self.users.range((tier, group, FairShareKey::LOWEST, ShareId(0))..);
        from.take_while(move |user| (user.0, user.1) == (tier, group)).map(|&(.., key, user)| (key, user))
    }

    fn heads_in(&self, tier: Tier, group: ShareId) -> impl Iterator<Item = Pending> {
        self.users_of(tier, group).flat_map(move |(_, user)| self.heads_of(tier, user))
    }
}

impl Jobs {
    fn head(&self) -> Option<Rank> {
        self.by_rank.keys().next().copied()
    }

    fn after(&self, rank: Rank) -> Option<Rank> {
        self.by_rank.range((Excluded(rank), Unbounded)).next().map(|(rank, _)| *rank)
    }

    /// A later job whose time limit is at most `longest`.
    fn next_within(&self, rank: Rank, longest: Duration) -> Option<Rank> {
        let mut short_enough = self.by_limit.range(..=(longest, LAST_RANK)).map(|(_, rank)| *rank).peekable();
        short_enough.peek()?;
        let mut following = self.by_rank.range((Excluded(rank), Unbounded)).take(BACKFILL_DEPTH);
        let first = following.find(|(_, limit)| limit.is_some_and(|limit| limit <= longest)).map(|(rank, _)| *rank);
        first.or_else(|| short_enough.find(|other| *other > rank))
    }
}

/// Goes through a sorted set, and lets what was taken from it be put back under another key.
struct Cursor<K, V, I: Iterator<Item = K>> {
    untouched: Peekable<I>,
    put_back: BTreeMap<K, V>,
}

impl<K: Ord, V, I: Iterator<Item = K>> Cursor<K, V, I> {
    fn new(sorted: I) -> Self {
        Self { untouched: sorted.peekable(), put_back: BTreeMap::new() }
    }

    fn put_back(&mut self, key: K, value: V) {
        self.put_back.insert(key, value);
    }

    /// The first key, with the value that it was put back with.
    fn pop(&mut self) -> Option<(K, Option<V>)> {
        let first = self.put_back.keys().next();
        match self.untouched.next_if(|key| first.is_none_or(|first| key < first)) {
            Some(key) => Some((key, None)),
            None => self.put_back.pop_first().map(|(key, value)| (key, Some(value))),
        }
    }

    fn peek(&mut self) -> Option<&K> {
        self.untouched.peek().into_iter().chain(self.put_back.keys().next()).min()
    }
}

/// Shortens a walk that finds little, as when thousands of users wait with the same few shapes. Once the walk has skipped
/// more sub-queues than there are shapes, this asks which shapes have room at all.
struct Shortcut<'a> {
    pending: &'a PendingQueue,
    skipped: usize,
    fitting: Option<Vec<ShapeId>>,
}

impl Shortcut<'_> {
    /// To be called for each sub-queue that is skipped.
    fn is_worth_going_on(&mut self, visitor: &impl Visitor) -> bool {
        self.skipped += 1;
        if self.skipped == self.pending.shapes.len() + 16 {
            self.fitting =
                Some(self.pending.shapes.keys().copied().filter(|shape| visitor.has_room_for(*shape)).collect());
        }
        self.fitting.as_ref().is_none_or(|fitting| !fitting.is_empty())
    }

    fn rules_out(&self, tier: Tier, share: ShareId) -> bool {
        let has_jobs = |&shape: &ShapeId| self.pending.sub_queues.contains_key(&SubQueue { shape, tier, share });
        self.fitting.as_ref().is_some_and(|fitting| fitting.len() <= 8 && !fitting.iter().any(has_jobs))
    }
}
