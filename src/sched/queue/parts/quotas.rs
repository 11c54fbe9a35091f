//! Limits on users, accounts and partitions, and the cluster's licences. Use is counted whether or not there is a limit,
//! so one can be set at any time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::messages::views::LimitView;
use crate::model::need::{Gpus, WHOLE_GPU};
use crate::model::policy::{Limits, Measure, Policy, QuotaSubject, Scope};
use crate::model::resources::Resources;
use crate::model::spec::JobDefinition;

/// Users choose the names of counted resources, so beyond this many quotas those without a limit go uncounted.
const MOST_QUOTAS: usize = 100_000;

type ByMeasure = [u64; Measure::ALL.len()];

struct Quota {
    scope: Scope,
    used: ByMeasure,
    most: ByMeasure,
    limits_running: bool,
}

#[derive(Default)]
pub struct Quotas {
    ids: HashMap<Scope, usize>,
    all: Vec<Quota>,
    caps: BTreeMap<String, Limits>,
}

/// The quotas that one job counts against.
#[derive(Debug, Clone, Default)]
pub struct QuotaIds {
    /// A licence comes with the number that each task takes.
    quotas: Arc<[(usize, Option<u64>)]>,
    gpus: Gpus,
    /// A task takes a slot on this many nodes.
    width: u32,
    captures: bool,
}

/// One limit of one quota.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shortage {
    quota: usize,
    pub measure: Measure,
}

/// What one round has allotted, or keeps for a job that is ahead.
#[derive(Default)]
pub struct Promised(HashMap<Shortage, u64>);

impl QuotaIds {
    /// What one slot takes.
    fn each(&self, resources: Resources) -> impl Iterator<Item = (Shortage, u64)> {
        self.quotas.iter().flat_map(move |&(quota, licences)| {
            let amounts =
                licences.map_or([1, resources.cpus, resources.mem, self.gpus.0.into()], |count| [count, 0, 0, 0]);
            let taken = Measure::RUNNING.into_iter().zip(amounts).filter(|(_, amount)| *amount > 0);
            taken.map(move |(measure, amount)| (Shortage { quota, measure }, amount))
        })
    }

    /// Those of the user, the account and the partition.
    fn subjects(&self) -> impl Iterator<Item = usize> {
        self.quotas.iter().filter(|(_, licences)| licences.is_none()).map(|(quota, _)| *quota)
    }

    pub fn takes_from(&self, shortage: Shortage, resources: Resources) -> bool {
        self.each(resources).any(|(taken, _)| taken == shortage)
    }
}

impl Quotas {
    pub fn new(caps: BTreeMap<String, Limits>, output: Vec<(QuotaSubject, u64)>, policy: &Policy) -> Self {
        let mut quotas = Self { caps, ..Self::default() };
        quotas.set_policy(policy);
        output.into_iter().for_each(|(subject, bytes)| quotas.add_output(subject, bytes as i64, policy));
        quotas
    }

    fn id(&mut self, scope: Scope, policy: &Policy) -> usize {
        if let Some(id) = self.ids.get(&scope) {
            return *id;
        }
        let id = self.all.len();
        self.ids.insert(scope.clone(), id);
        self.all.push(Quota { scope, used: ByMeasure::default(), most: ByMeasure::default(), limits_running: false });
        self.read_limits(id, policy);
        id
    }

    fn cap(&self, scope: &Scope) -> Option<&Limits> {
        if let Scope::User(name) = scope { self.caps.get(name) } else { None }
    }

    fn read_limits(&mut self, id: usize, policy: &Policy) {
        let configured = policy.limits_of(&self.all[id].scope);
        let Limits(limits) = self.cap(&self.all[id].scope).map_or(configured.clone(), |cap| cap.over(&configured));
        let quota = &mut self.all[id];
        quota.most = std::array::from_fn(|at| limits.get(&Measure::ALL[at]).copied().unwrap_or(u64::MAX));
        quota.limits_running =
            limits.keys().any(|measure| !matches!(measure, Measure::QueuedJobs | Measure::QueuedTasks));
    }

    pub fn set_policy(&mut self, policy: &Policy) {
        (0..self.all.len()).for_each(|id| self.read_limits(id, policy));
        // So that they are listed before anyone has used them.
        let named = (policy.users.keys().chain(self.caps.keys()).cloned().map(Scope::User))
            .chain(policy.accounts.keys().cloned().map(Scope::Account))
            .chain(policy.partitions.keys().cloned().map(Scope::Partition))
            .chain(policy.licences.keys().cloned().map(Scope::Licence));
        named.collect::<Vec<_>>().into_iter().for_each(|scope| _ = self.id(scope, policy));
    }

    /// Adds to the user's cap, or lifts it. Returns the cap.
    pub fn set_cap(&mut self, user: &str, more: Option<Limits>, policy: &Policy) -> Limits {
        let old = self.caps.remove(user).unwrap_or_default();
        let cap = more.map(|more| more.over(&old));
        self.caps.extend(cap.clone().map(|cap| (user.into(), cap)));
        let id = self.id(Scope::User(user.into()), policy);
        self.read_limits(id, policy);
        cap.unwrap_or_default()
    }

    pub fn ids_of(&mut self, job: &JobDefinition, policy: &Policy) -> QuotaIds {
        let licences = job.spec.counted.iter().map(|(name, count)| (Scope::Licence(name.clone()), Some(*count)));
        let licences: Vec<_> =
            licences.filter(|(scope, _)| self.all.len() < MOST_QUOTAS || self.ids.contains_key(scope)).collect();
        let scopes = job.quota_subject().scopes().map(|scope| (scope, None)).chain(licences);
        let quotas = scopes.map(|(scope, licences)| (self.id(scope, policy), licences)).collect();
        QuotaIds { quotas, gpus: job.spec.gpus, width: job.spec.width(), captures: job.spec.captures_output() }
    }

    /// A negative count gives slots back.
    pub fn hold(&mut self, ids: &QuotaIds, each: Resources, slots: i64) {
        for (Shortage { quota, measure }, amount) in ids.each(each) {
            let used = &mut self.all[quota].used[measure as usize];
            *used = used.wrapping_add_signed((amount as i64).wrapping_mul(slots));
        }
    }

    pub fn add(&mut self, ids: &QuotaIds, measure: Measure, amount: i64) {
        ids.subjects().for_each(|quota| self.all[quota].add(measure, amount));
    }

    /// Counts one job with this many unfinished tasks. A sign of -1 takes it out again.
    pub fn add_queued(&mut self, ids: &QuotaIds, tasks: u64, sign: i64) {
        self.add(ids, Measure::QueuedJobs, sign * tasks.min(1) as i64);
        self.add(ids, Measure::QueuedTasks, sign * tasks as i64);
    }

    pub fn add_output(&mut self, subject: QuotaSubject, bytes: i64, policy: &Policy) {
        for scope in subject.scopes() {
            let id = self.id(scope, policy);
            self.all[id].add(Measure::Output, bytes);
        }
    }

    fn limits_running(&self, ids: &QuotaIds) -> bool {
        ids.quotas.iter().any(|(quota, _)| self.all[*quota].limits_running)
    }

    fn left(&self, Shortage { quota, measure }: Shortage) -> u64 {
        self.all[quota].most[measure as usize].saturating_sub(self.all[quota].used[measure as usize])
    }

    /// The quota that this much more would break.
    pub fn would_exceed(&self, ids: &QuotaIds, measure: Measure, more: u64) -> Option<Shortage> {
        let breaks = |quota: &Quota| quota.used[measure as usize].saturating_add(more) > quota.most[measure as usize];
        ids.subjects().find(|quota| breaks(&self.all[*quota])).map(|quota| Shortage { quota, measure })
    }

    /// The lowest of the job's limits.
    pub fn lowest(&self, ids: &QuotaIds, measure: Measure) -> u64 {
        ids.subjects().map(|quota| self.all[quota].most[measure as usize]).min().unwrap_or(u64::MAX)
    }

    /// How much more the job's limits allow.
    pub fn left_for(&self, ids: &QuotaIds, measure: Measure) -> u64 {
        ids.subjects().map(|quota| self.left(Shortage { quota, measure })).min().unwrap_or(u64::MAX)
    }

    /// The limits that some use has exhausted.
    pub fn reached(&self, measure: Measure) -> impl Iterator<Item = Shortage> {
        let used = (0..self.all.len()).filter(move |quota| self.all[*quota].used[measure as usize] > 0);
        used.map(move |quota| Shortage { quota, measure }).filter(|shortage| self.left(*shortage) == 0)
    }

    pub fn output_shortage(&self, ids: &QuotaIds) -> Option<Shortage> {
        self.would_exceed(ids, Measure::Output, 1).filter(|_| ids.captures)
    }

    /// How many more slots it may have, which is enough for a task; or what is short.
    pub fn headroom(&self, ids: &QuotaIds, each: Resources, promised: &Promised) -> Result<u32, Shortage> {
        if !self.limits_running(ids) {
            return Ok(u32::MAX);
        }
        self.output_shortage(ids).map_or(Ok(()), Err)?;
        ids.each(each).try_fold(u32::MAX, |least, (at, amount)| {
            match self.left(at).saturating_sub(promised.0.get(&at).copied().unwrap_or(0)) / amount {
                slots if slots < ids.width.into() => Err(at),
                slots => Ok(slots.min(least.into()) as u32),
            }
        })
    }

    pub fn promise(&self, ids: &QuotaIds, each: Resources, tasks: u32, promised: &mut Promised) {
        for (at, amount) in ids.each(each).filter(|(at, _)| self.all[at.quota].limits_running) {
            let sum = promised.0.entry(at).or_default();
            *sum = sum.saturating_add(amount.saturating_mul(tasks.into()));
        }
    }

    /// Keeps later jobs off what is short, so that a task that needs much of it is not starved by those that need little.
    pub fn keep_back(&self, shortage: Shortage, promised: &mut Promised) {
        promised.0.insert(shortage, u64::MAX);
    }

    /// A limit that even one of its tasks is over.
    pub fn never_allows(&self, ids: &QuotaIds, each: Resources) -> Option<Shortage> {
        let most = |at: &Shortage| self.all[at.quota].most[at.measure as usize];
        ids.each(each).find(|(at, amount)| amount.saturating_mul(ids.width.into()) > most(at)).map(|(at, _)| at)
    }

    /// Whether more is in use than a limit allows, as after it was lowered.
    pub fn is_overdrawn(&self, ids: &QuotaIds, each: Resources) -> bool {
        let is_over = |Shortage { quota, measure }| {
            self.all[quota].used[measure as usize] > self.all[quota].most[measure as usize]
        };
        self.limits_running(ids) && (self.output_shortage(ids).is_some() || ids.each(each).any(|(at, _)| is_over(at)))
    }

    pub fn scope(&self, shortage: Shortage) -> &Scope {
        &self.all[shortage.quota].scope
    }

    /// Such as "user ada is limited to 8 CPUs, and has 6 CPUs".
    pub fn describe(&self, Shortage { quota, measure }: Shortage) -> String {
        let Quota { scope, used, most, .. } = &self.all[quota];
        let [used, most] = [used, most].map(|amounts| amounts[measure as usize]);
        let verb = if self.cap(scope).is_some_and(|cap| cap.0.contains_key(&measure)) {
            "capped by an admin at"
        } else {
            "limited to"
        };
        match scope {
            Scope::Licence(name) => format!("the cluster has {most} of {name}, with {used} in use"),
            _ => format!("{scope} is {verb} {}, and has {}", measure.describe(most), measure.describe(used)),
        }
    }

    pub fn views(&self, policy: &Policy) -> Vec<LimitView> {
        let in_units =
            |measure, amount: u64| amount as f64 / if measure == Measure::Gpus { WHOLE_GPU.into() } else { 1.0 };
        let mut quotas: Vec<&Quota> = self.all.iter().collect();
        quotas.sort_by_key(|quota| &quota.scope);
        let view = |quota: &Quota, measure: Measure| {
            let [used, most] = [quota.used, quota.most].map(|amounts| amounts[measure as usize]);
            (most < u64::MAX).then(|| LimitView {
                scope: quota.scope.to_string(),
                limit: Some(measure).filter(|_| !matches!(quota.scope, Scope::Licence(_))),
                used: in_units(measure, used),
                most: in_units(measure, most),
                capped: self.cap(&quota.scope).is_some_and(|cap| cap.0.contains_key(&measure)),
            })
        };
        let of_newcomers = policy.ordinary_limits().0.into_iter().map(|(measure, most)| LimitView {
            scope: "any other user".into(),
            limit: Some(measure),
            used: 0.0,
            most: in_units(measure, most),
            capped: false,
        });
        let known =
            quotas.into_iter().flat_map(|quota| Measure::ALL.iter().filter_map(move |measure| view(quota, *measure)));
        known.chain(of_newcomers).collect()
    }

    /// What all users together have of this measure.
    pub fn used_by_users(&self, measure: Measure) -> u64 {
        self.all
            .iter()
            .filter(|quota| matches!(quota.scope, Scope::User(_)))
            .map(|quota| quota.used[measure as usize])
            .sum()
    }
}

impl Quota {
    fn add(&mut self, measure: Measure, amount: i64) {
        self.used[measure as usize] = self.used[measure as usize].saturating_add_signed(amount);
    }
}
