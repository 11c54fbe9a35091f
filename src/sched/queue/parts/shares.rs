//! Fair share: what each user and account has used and holds, and the key by which that sorts them.
//!
//! A key is the logarithm of the decayed dominant share, plus the time in half-lives. Decay alone therefore changes no
//! key, and only those who hold something need to be looked at again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::f64::consts::LN_2;
use std::time::Duration;

use crate::messages::batch::Change;
use crate::messages::views::ShareView;
use crate::model::ids::ShareId;
use crate::model::policy::Policy;
use crate::model::time::Timestamp;
use crate::model::usage::{Association, Balance, Load, UsageRecord};

/// What is held counts as if it had been held this much longer, so that equals share the slots that are free at one moment.
const LOOK_AHEAD_SECONDS: f64 = 2.0;
/// Between rivals, free room goes out in turns, each a part of the cluster within these bounds.
const TURN_PARTS: (f64, f64) = (1.0 / 256.0, 1.0 / 4.0);
/// A turn is as large as the whole cluster could do in this time. Short tasks of one user so stay together, and with them the
/// rows that they write.
const TURN_SECONDS: f64 = 0.002;
/// Ticks come far more often, so a longer gap is a jump of the clock.
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// A balance is stored at most this often, and for running tasks at least that often.
const SAVE_INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// The share with the lower key goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FairShareKey(u64);

impl FairShareKey {
    pub const LOWEST: Self = Self(0);

    /// Maps a number to an integer that sorts in the same way.
    fn of(number: f64) -> Self {
        Self(if number.is_sign_negative() { !number.to_bits() } else { number.to_bits() | 1 << 63 })
    }
}

struct Share {
    association: Association,
    /// Its account, or itself.
    group: ShareId,
    weight: f64,
    usage: Load,
    at: Timestamp,
    held: Load,
    slots: i64,
    saved_at: Timestamp,
    /// The mean run time of its recent attempts.
    mean_seconds: Option<f64>,
    /// The part of the cluster that it has taken in this turn. Its place in the order stays until the turn is over.
    taken: f64,
}

pub struct Shares {
    ids: HashMap<Association, ShareId>,
    all: Vec<Share>,
    half_life: f64,
    origin: Timestamp,
    cluster: Load,
    holding: BTreeSet<ShareId>,
    /// Their keys have changed.
    moved: BTreeSet<ShareId>,
    all_moved: bool,
    unsaved: BTreeSet<ShareId>,
    /// Unsaved, and not saved lately.
    due: BTreeSet<ShareId>,
    unsaved_usage: BTreeMap<(ShareId, i64), UsageRecord>,
}

fn weight(association: &Association, policy: &Policy) -> f64 {
    let weight = match (&association.user, &association.account) {
        (Some(user), _) => policy.users.get(user).map(|user| user.weight),
        (None, account) => account.as_ref().and_then(|name| policy.accounts.get(name)).map(|account| account.weight),
    };
    weight.unwrap_or(1.0)
}

impl Share {
    fn usage_at(&self, now: Timestamp, half_life: f64) -> Load {
        let span = now.since(self.at);
        let gained = -libm::expm1(-LN_2 * span.min(LONGEST_GAP).as_secs_f64() / half_life) * half_life / LN_2;
        self.usage.times(libm::exp2(-span.as_secs_f64() / half_life)).plus(self.held.times(gained))
    }

    fn turn(&self) -> f64 {
        self.mean_seconds.map_or(0.0, |mean| TURN_SECONDS / mean).clamp(TURN_PARTS.0, TURN_PARTS.1)
    }

    fn accrue(&mut self, now: Timestamp, half_life: f64) {
        if self.at != now {
            (self.usage, self.at) = (self.usage_at(now, half_life), now);
        }
    }
}

impl Shares {
    pub fn new(policy: &Policy, balances: Vec<Balance>, now: Timestamp) -> Self {
        let mut shares = Self {
            ids: HashMap::new(),
            all: Vec::new(),
            half_life: policy.half_life.as_secs_f64(),
            origin: now,
            cluster: Load::default(),
            holding: BTreeSet::new(),
            moved: BTreeSet::new(),
            all_moved: true,
            unsaved: BTreeSet::new(),
            due: BTreeSet::new(),
            unsaved_usage: BTreeMap::new(),
        };
        for Balance { association, usage, at } in balances {
            let id = shares.id(association, policy);
            (shares.all[id.0].usage, shares.all[id.0].at) = (usage, at.min(now));
        }
        shares
    }

    pub fn id(&mut self, association: Association, policy: &Policy) -> ShareId {
        if let Some(id) = self.ids.get(&association) {
            return *id;
        }
        let account = (association.user.is_some() && association.account.is_some())
            .then(|| self.id(Association { user: None, ..association.clone() }, policy));
        let id = ShareId(self.all.len());
        self.ids.insert(association.clone(), id);
        self.all.push(Share {
            weight: weight(&association, policy),
            association,
            group: account.unwrap_or(id),
            usage: Load::default(),
            at: self.origin,
            held: Load::default(),
            slots: 0,
            saved_at: Timestamp(0),
            mean_seconds: None,
            taken: 0.0,
        });
        self.moved.insert(id);
        id
    }

    pub fn group_of(&self, id: ShareId) -> ShareId {
        self.all[id.0].group
    }

    pub fn association(&self, id: ShareId) -> &Association {
        &self.all[id.0].association
    }

    pub fn set_policy(&mut self, policy: &Policy, now: Timestamp) {
        for share in &mut self.all {
            share.accrue(now, self.half_life);
            share.weight = weight(&share.association, policy);
        }
        (self.half_life, self.origin, self.all_moved) = (policy.half_life.as_secs_f64(), now, true);
    }

    pub fn cluster(&self) -> Load {
        self.cluster
    }

    pub fn resize_cluster(&mut self, by: Load) {
        self.cluster = self.cluster.plus(by);
        self.all_moved |= by != Load::default();
    }

    fn with_group(&self, id: ShareId) -> impl Iterator<Item = ShareId> + use<> {
        [id].into_iter().chain(Some(self.group_of(id)).filter(|group| *group != id))
    }

    /// A negative count gives slots back.
    pub fn hold(&mut self, id: ShareId, each: Load, slots: i64, now: Timestamp) {
        for id in self.with_group(id) {
            let share = &mut self.all[id.0];
            share.accrue(now, self.half_life);
            share.slots += slots;
            if share.slots > 0 {
                share.held = share.held.plus(each.times(slots as f64));
                self.holding.insert(id);
            } else {
                share.held = Load::default();
                self.holding.remove(&id);
                self.unsaved.insert(id);
            }
            share.taken += each.dominant_part_of(self.cluster) * slots.max(0) as f64;
            // The turn ends once no other such slot would fit into it.
            if share.taken == 0.0 || share.taken + each.dominant_part_of(self.cluster) > share.turn() {
                share.taken = 0.0;
                self.moved.insert(id);
            }
        }
    }

    /// The share's key as it would be if it also held `more`.
    pub fn key(&self, id: ShareId, more: Load, now: Timestamp) -> FairShareKey {
        let share = &self.all[id.0];
        let usage = share.usage_at(now, self.half_life).plus(share.held.plus(more).times(LOOK_AHEAD_SECONDS));
        let half_lives = (now.0 - self.origin.0) as f64 / 1e6 / self.half_life;
        FairShareKey::of(libm::log2(usage.dominant_part_of(self.cluster) / share.weight) + half_lives)
    }

    /// As parts of the cluster: what is left of its present turn, and a whole one.
    pub fn turns(&self, id: ShareId) -> (f64, f64) {
        let share = &self.all[id.0];
        (share.turn() - share.taken, share.turn())
    }

    /// The keys that have changed.
    pub fn take_moved(&mut self, now: Timestamp) -> impl Iterator<Item = (ShareId, FairShareKey)> {
        if std::mem::take(&mut self.all_moved) {
            self.moved = (0..self.all.len()).map(ShareId).collect();
        }
        std::mem::take(&mut self.moved).into_iter().map(move |id| (id, self.key(id, Load::default(), now)))
    }

    /// Records what an attempt has used, once it has ended.
    pub fn charge(&mut self, id: ShareId, load: Load, length: Duration, ended: Timestamp, now: Timestamp) {
        for entry in UsageRecord::of_attempt(load, ended.minus(length), ended) {
            self.unsaved_usage.entry((id, entry.hour())).and_modify(|known| known.absorb(entry)).or_insert(entry);
        }
        for id in self.with_group(id) {
            let (mean, seconds) = (&mut self.all[id.0].mean_seconds, length.as_secs_f64());
            *mean = Some(mean.map_or(seconds, |mean| mean + (seconds - mean) / 16.0));
            let is_due = now.since(self.all[id.0].saved_at) >= SAVE_INTERVALS.0;
            (if is_due { &mut self.due } else { &mut self.unsaved }).insert(id);
        }
    }

    pub fn needs_ticks(&self) -> bool {
        !(self.holding.is_empty() && self.unsaved.is_empty())
    }

    pub fn tick(&mut self, now: Timestamp) {
        for &id in self.holding.union(&self.unsaved) {
            let share = &mut self.all[id.0];
            share.accrue(now, self.half_life);
            share.taken = 0.0;
            self.moved.insert(id);
            self.due.extend((now.since(share.saved_at) >= SAVE_INTERVALS.1).then_some(id));
        }
        self.due.append(&mut self.unsaved);
    }

    pub fn save_all(&mut self) {
        self.due.append(&mut self.unsaved);
        self.due.extend(&self.holding);
    }

    pub fn take_changes(&mut self, now: Timestamp, changes: &mut Vec<Change>) {
        let unsaved_usage = std::mem::take(&mut self.unsaved_usage).into_iter();
        changes.extend(unsaved_usage.map(|((id, _), entry)| Change::Used(self.association(id).clone(), entry)));
        for id in std::mem::take(&mut self.due) {
            let share = &mut self.all[id.0];
            // A tick must still end its turn.
            if share.taken == 0.0 {
                self.unsaved.remove(&id);
            } else {
                self.unsaved.insert(id);
            }
            share.accrue(now, self.half_life);
            share.saved_at = now;
            changes.push(Change::Balance(Balance {
                association: share.association.clone(),
                usage: share.usage,
                at: now,
            }));
        }
    }

    /// Who goes first comes first, and an account is followed by its users.
    pub fn views(&self, is_waiting: impl Fn(ShareId) -> bool, policy: &Policy, now: Timestamp) -> Vec<ShareView> {
        let is_active = |id: ShareId| self.all[id.0].slots > 0 || is_waiting(id);
        let exists =
            |id: &ShareId| self.association(*id).account.as_ref().is_none_or(|name| policy.accounts.contains_key(name));
        let mut ids: Vec<ShareId> =
            (0..self.all.len()).map(ShareId).filter(|id| is_active(*id) || exists(id)).collect();
        let key = |id| self.key(id, Load::default(), now);
        let parent = |id: ShareId| Some(self.group_of(id)).filter(|group| *group != id);
        ids.sort_by_cached_key(|id| (key(self.group_of(*id)), self.group_of(*id), parent(*id), key(*id)));
        let used = |share: &Share| share.usage_at(now, self.half_life).dominant_part_of(self.cluster);
        let all_used: f64 = ids.iter().filter(|id| parent(**id).is_none()).map(|id| used(&self.all[id.0])).sum();
        let mut active_weights = HashMap::<Option<ShareId>, f64>::new();
        ids.iter()
            .filter(|id| is_active(**id))
            .for_each(|id| *active_weights.entry(parent(*id)).or_default() += self.all[id.0].weight);
        let part = |id: ShareId| {
            let (weight, active) = (self.all[id.0].weight, active_weights.get(&parent(id)).copied().unwrap_or(0.0));
            weight / (active + if is_active(id) { 0.0 } else { weight })
        };
        let view = |id: ShareId| {
            let (share, usage) = (&self.all[id.0], self.all[id.0].usage_at(now, self.half_life));
            ShareView {
                account: share.association.account.clone(),
                user: share.association.user.clone(),
                weight: share.weight,
                share: part(id) * parent(id).map_or(1.0, part),
                usage: if all_used > 0.0 { used(share) / all_used } else { 0.0 },
                cpu_seconds: usage.cpus,
                mem_byte_seconds: usage.mem,
                gpu_seconds: usage.gpus,
                running_cpus: share.held.cpus as u64,
                running_gpus: (share.held.gpus * 1000.0).round() / 1000.0,
                waiting: is_waiting(id),
            }
        };
        ids.iter().copied().map(view).collect()
    }
}
