//! The jobs that could use another slot, in policy order: by tier, by the fair share of the account and then of the user,
//! by the user's own priority, and by age.
//!
//! One user's jobs of one shape form a lane. If its head cannot start, nor can the rest, so a walk skips the whole lane; and
//! it never sees a shape that no node could fit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;

use rustc_hash::FxHashMap;

use super::shares::{Level, ShareId};
use crate::model::ids::{JobId, ShapeId};
use crate::model::spec::JobDefinition;
use crate::model::usage::Load;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// By an admin, so fair share has no say.
    Lifted(Reverse<i32>),
    Ordinary,
    /// These preempt nothing. What a preemptible task submits is among them, or it would end that task, which would run and
    /// submit it again.
    Preemptible,
}

impl Tier {
    pub fn of(job: &JobDefinition) -> Self {
        match job.spec.admin_priority {
            1.. => Self::Lifted(Reverse(job.spec.admin_priority)),
            _ if job.spec.preemptible || job.environment.is_from_preemptible() => Self::Preemptible,
            _ => Self::Ordinary,
        }
    }
}

/// A job's place among its owner's.
pub type Turn = (Reverse<i32>, JobId);

const FIRST_TURN: Turn = (Reverse(i32::MAX), JobId(0));
const LAST_TURN: Turn = (Reverse(i32::MIN), JobId(u64::MAX));

/// In this order of fields, lanes lie together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub shape: ShapeId,
    pub tier: Tier,
    pub payer: ShareId,
    pub turn: Turn,
}

impl Entry {
    pub fn job(&self) -> JobId {
        self.turn.1
    }

    /// The same for all of a lane, and before any of them.
    pub fn lane(self) -> Self {
        Self { turn: FIRST_TURN, ..self }
    }

    /// Whatever anyone has used.
    pub fn always_precedes(&self, other: &Self) -> bool {
        self.tier < other.tier || ((self.tier, self.payer) == (other.tier, other.payer) && self.turn < other.turn)
    }

    fn before_all_of(shape: ShapeId) -> Self {
        Self { shape, tier: Tier::Lifted(Reverse(i32::MAX)), payer: ShareId(0), turn: FIRST_TURN }
    }

    fn as_head(&self) -> (Tier, ShareId, Turn, ShapeId) {
        (self.tier, self.payer, self.turn, self.shape)
    }
}

#[derive(Debug, Default)]
pub struct Order {
    jobs: BTreeSet<Entry>,
    /// These three hold only what leads to a shape that some node could fit.
    heads: BTreeSet<(Tier, ShareId, Turn, ShapeId)>,
    payers: BTreeSet<(Tier, ShareId, Level, ShareId)>,
    groups: BTreeSet<(Tier, Level, ShareId)>,
    /// The same heads, counted by shape.
    lanes: BTreeMap<ShapeId, usize>,
    /// For each share: its level, and its account or itself.
    shares: Vec<(Level, ShareId)>,
}

/// What a walk meets.
pub trait Visitor {
    /// Whether any room is left that this shape might fit.
    fn has_room_for(&self, shape: ShapeId) -> bool;

    /// `contested` says that others have an equal claim, so the user should take only a turn.
    fn visit(&mut self, entry: Entry, contested: bool) -> Next;

    fn level(&self, share: ShareId, promised: Load) -> Level;
}

pub enum Next {
    Took { load: Load, wants_more: bool, ends_turn: bool },
    SkipLane,
    Stop,
}

/// A sorted set from which things are taken, and put back under another key.
struct Line<K, V, I: Iterator<Item = K>> {
    untouched: Peekable<I>,
    put_back: BTreeMap<K, V>,
}

impl<K: Ord, V, I: Iterator<Item = K>> Line<K, V, I> {
    fn new(sorted: I) -> Self {
        Self { untouched: sorted.peekable(), put_back: BTreeMap::new() }
    }

    fn pop(&mut self) -> Option<(K, Option<V>)> {
        let first = self.put_back.keys().next();
        let untouched = self.untouched.next_if(|key| first.is_none_or(|first| key < first));
        untouched.map(|key| (key, None)).or_else(|| self.put_back.pop_first().map(|(key, value)| (key, Some(value))))
    }

    fn peek(&mut self) -> Option<&K> {
        self.untouched.peek().into_iter().chain(self.put_back.keys().next()).min()
    }
}

impl Order {
    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    pub fn is_waiting(&self, share: ShareId) -> bool {
        let (level, group) = self.shares[share.0];
        [Tier::Ordinary, Tier::Preemptible].into_iter().any(|tier| {
            self.payers.contains(&(tier, group, level, share)) || self.groups.contains(&(tier, level, share))
        })
    }

    pub fn set_level(&mut self, share: ShareId, group: ShareId, level: Level) {
        self.shares.resize(self.shares.len().max(share.0 + 1), (Level::LOWEST, share));
        let (old, _) = std::mem::replace(&mut self.shares[share.0], (level, group));
        for tier in [Tier::Ordinary, Tier::Preemptible] {
            // One who is in no account is alone in their group, where a level would mean nothing.
            if share == group && self.groups.remove(&(tier, old, group)) {
                self.groups.insert((tier, level, group));
            } else if share != group && self.payers.remove(&(tier, group, old, share)) {
                self.payers.insert((tier, group, level, share));
            }
        }
    }

    fn level_in(&self, tier: Tier, share: ShareId) -> Level {
        if matches!(tier, Tier::Lifted(_)) { Level::LOWEST } else { self.shares[share.0].0 }
    }

    pub fn set(&mut self, entry: Entry, present: bool, feasible: bool) {
        let old = self.lane(entry.lane()).next();
        _ = if present { self.jobs.insert(entry) } else { self.jobs.remove(&entry) };
        let new = self.lane(entry.lane()).next();
        if feasible && old != new {
            new.into_iter().for_each(|head| self.set_head(head, true));
            old.into_iter().for_each(|head| self.set_head(head, false));
        }
    }

    pub fn set_feasible(&mut self, shape: ShapeId, feasible: bool) {
        let mut from = Entry::before_all_of(shape);
        while let Some(&head) = self.jobs.range(from..).next().filter(|head| head.shape == shape) {
            self.set_head(head, feasible);
            from = Entry { turn: LAST_TURN, ..head };
        }
    }

    fn set_head(&mut self, head: Entry, present: bool) {
        let Entry { shape, tier, payer, .. } = head;
        let group = self.shares[payer.0].1;
        let payer_key = (tier, group, if payer == group { Level::LOWEST } else { self.level_in(tier, payer) }, payer);
        let group_key = (tier, self.level_in(tier, group), group);
        let lanes = self.lanes.entry(shape).or_default();
        if present {
            *lanes += 1;
            self.heads.insert(head.as_head());
            self.payers.insert(payer_key);
            self.groups.insert(group_key);
            return;
        }
        *lanes -= 1;
        if *lanes == 0 {
            self.lanes.remove(&shape);
        }
        self.heads.remove(&head.as_head());
        if self.heads_of(tier, payer).next().is_none() {
            self.payers.remove(&payer_key);
            if self.payers_of(tier, group).next().is_none() {
                self.groups.remove(&group_key);
            }
        }
    }

    pub fn jobs_of(&self, shape: ShapeId) -> impl Iterator<Item = JobId> {
        self.jobs.range(Entry::before_all_of(shape)..).take_while(move |entry| entry.shape == shape).map(Entry::job)
    }

    /// This entry, and those behind it in its lane.
    pub fn lane(&self, from: Entry) -> impl Iterator<Item = Entry> {
        self.jobs.range(from..=Entry { turn: LAST_TURN, ..from }).copied()
    }

    fn heads_of(&self, tier: Tier, payer: ShareId) -> impl Iterator<Item = Entry> {
        let heads = self.heads.range((tier, payer, FIRST_TURN, ShapeId(0))..=(tier, payer, LAST_TURN, ShapeId(0)));
        heads.map(|&(tier, payer, turn, shape)| Entry { shape, tier, payer, turn })
    }

    fn payers_of(&self, tier: Tier, group: ShareId) -> impl Iterator<Item = (Level, ShareId)> {
        let from = self.payers.range((tier, group, Level::LOWEST, ShareId(0))..);
        from.take_while(move |key| (key.0, key.1) == (tier, group)).map(|&(.., level, payer)| (level, payer))
    }

    fn heads_in(&self, tier: Tier, group: ShareId) -> impl Iterator<Item = Entry> {
        self.payers_of(tier, group).flat_map(move |(_, payer)| self.heads_of(tier, payer))
    }

    /// The heads of all lanes.
    pub fn heads(&self) -> impl Iterator<Item = Entry> {
        self.groups.iter().flat_map(|&(tier, _, group)| self.heads_in(tier, group))
    }

    /// The heads that go before this job. `level` gives that of its user or its account.
    pub fn ahead_of(&self, own: Entry, level: impl Fn(ShareId) -> Level + Copy) -> impl Iterator<Item = Entry> {
        let (tier, group) = (own.tier, self.shares[own.payer.0].1);
        let level = move |share| if matches!(tier, Tier::Lifted(_)) { Level::LOWEST } else { level(share) };
        // Levels are costly, and most often nobody else is there.
        let (mut group_level, mut payer_level) = (None, None);
        let groups = self.groups.iter().filter(move |key| (key.0, key.2) != (tier, group));
        let groups =
            groups.take_while(move |key| **key < (tier, *group_level.get_or_insert_with(|| level(group)), group));
        let payers = self.payers_of(tier, group).filter(move |(_, payer)| *payer != own.payer);
        let payers =
            payers.take_while(move |key| *key < (*payer_level.get_or_insert_with(|| level(own.payer)), own.payer));
        (groups.flat_map(|&(tier, _, group)| self.heads_in(tier, group)))
            .chain(payers.flat_map(move |(_, payer)| self.heads_of(tier, payer)))
            .chain(self.heads_of(tier, own.payer).take_while(move |head| head.turn < own.turn))
    }

    /// Goes through the jobs in the order that results if each gets what it takes.
    pub fn walk(&self, visitor: &mut impl Visitor) {
        let mut sieve = Sieve { order: self, skipped: 0, fitting: None };
        let mut promised: FxHashMap<ShareId, Load> = FxHashMap::default();
        let mut groups = Line::new(self.groups.iter().copied());
        while let Some(((tier, _, group), payers)) = groups.pop() {
            let mut payers = payers.unwrap_or_else(|| Line::new(self.payers_of(tier, group)));
            let is_fair = !matches!(tier, Tier::Lifted(_));
            let has_rival = groups.peek().is_some_and(|rival| rival.0 == tier);
            while let Some(((_, payer), lanes)) = payers.pop() {
                if lanes.is_none() && !sieve.passes(tier, payer) {
                    continue;
                }
                let mut lanes =
                    lanes.unwrap_or_else(|| Line::new(self.heads_of(tier, payer).map(|head| (head.turn, head))));
                let contested = is_fair && (has_rival || payers.peek().is_some());
                let mut taken = Load::default();
                while let Some(((_, entry), _)) = lanes.pop() {
                    match visitor.visit(entry, contested) {
                        Next::Took { load, wants_more, ends_turn } => {
                            taken = taken.plus(load);
                            let next = self.lane(entry).nth((!wants_more).into());
                            lanes.put_back.extend(next.map(|next| ((next.turn, next), ())));
                            if ends_turn {
                                break;
                            }
                        }
                        Next::SkipLane if sieve.note_skip(visitor) => {}
                        Next::SkipLane | Next::Stop => return,
                    }
                }
                if contested && taken != Load::default() {
                    let mut raise = |share| {
                        let promised = promised.entry(share).or_default();
                        *promised = promised.plus(taken);
                        visitor.level(share, *promised)
                    };
                    payers.put_back.insert((if payer == group { Level::LOWEST } else { raise(payer) }, payer), lanes);
                    groups.put_back.insert((tier, raise(group), group), payers);
                    break;
                }
            }
        }
    }
}

/// Shortens a walk that finds little. Once it has skipped more lanes than there are shapes, it asks about each shape.
struct Sieve<'a> {
    order: &'a Order,
    skipped: usize,
    fitting: Option<Vec<ShapeId>>,
}

impl Sieve<'_> {
    /// Returns whether the walk is worth going on with.
    fn note_skip(&mut self, visitor: &impl Visitor) -> bool {
        self.skipped += 1;
        if self.skipped == self.order.lanes.len() + 16 {
            self.fitting =
                Some(self.order.lanes.keys().copied().filter(|shape| visitor.has_room_for(*shape)).collect());
        }
        self.fitting.as_ref().is_none_or(|fitting| !fitting.is_empty())
    }

    fn passes(&self, tier: Tier, payer: ShareId) -> bool {
        let has_lane =
            |shape: &ShapeId| self.order.lane(Entry { shape: *shape, tier, payer, turn: FIRST_TURN }).next().is_some();
        self.fitting.as_ref().is_none_or(|fitting| fitting.len() > 8 || fitting.iter().any(has_lane))
    }
}
