//! The rules of a shared cluster: who may do what, and how much. All of it can be reloaded.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::need::{Counted, Gpus, WHOLE_GPU};
use super::node::NodeSpec;
use super::requirement::Requirement;
use super::spec::JobSpec;
use super::state::named_enum;
use super::units::format_duration;
use super::{Invalid, invalid};

pub const ROOT: &str = "root";

#[derive(Debug, Clone, PartialEq)]
pub struct Policy {
    pub admins: People,
    pub half_life: Duration,
    pub backfill: bool,
    /// For each user.
    pub limits: Limits,
    /// For each user but root, where no other limit is set.
    pub safeguards: Limits,
    pub users: BTreeMap<String, UserRules>,
    pub accounts: BTreeMap<String, Account>,
    pub partitions: BTreeMap<String, Partition>,
    /// Counted over the whole cluster.
    pub licences: Counted,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            admins: People::default(),
            half_life: Duration::from_secs(7 * 86_400),
            backfill: true,
            limits: Limits::default(),
            safeguards: Limits::default(),
            users: BTreeMap::new(),
            accounts: BTreeMap::new(),
            partitions: BTreeMap::new(),
            licences: Counted::new(),
        }
    }
}

named_enum!(
    /// What a limit bounds. The first four concern running tasks.
    Measure {
        Tasks = "running_tasks",
        Cpus = "cpus",
        Mem = "mem",
        Gpus = "gpus",
        QueuedJobs = "queued_jobs",
        QueuedTasks = "queued_tasks",
        Output = "output",
    }
);

impl Measure {
    pub const RUNNING: [Self; 4] = [Self::Tasks, Self::Cpus, Self::Mem, Self::Gpus];

    /// For a limit.
    pub fn parse_amount(self, text: &str) -> Result<u64, Invalid> {
        let whole = || super::whole_number::<u32>(text.trim()).map(u64::from);
        match self {
            Self::Mem | Self::Output => super::units::parse_size(text),
            Self::Gpus => whole()
                .map(|gpus| gpus * u64::from(WHOLE_GPU))
                .map_or_else(|| text.parse().map(|Gpus(part)| part.into()), Ok),
            _ => whole().ok_or_else(|| Invalid("write a whole number".into())),
        }
    }

    /// In words.
    pub fn describe(self, amount: u64) -> String {
        let counted = |noun| format!("{amount} {noun}{}", if amount == 1 { "" } else { "s" });
        match self {
            Self::Tasks => counted("running task"),
            Self::Cpus => counted("CPU"),
            Self::Mem => format!("{} of memory", super::units::format_size(amount)),
            Self::Gpus => Gpus(amount.try_into().unwrap_or(u32::MAX)).to_string(),
            Self::QueuedJobs => counted("unfinished job"),
            Self::QueuedTasks => counted("unfinished task"),
            Self::Output => format!("{} of captured output", super::units::format_size(amount)),
        }
    }
}

/// GPUs are in thousandths. What is not named has no limit.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits(pub BTreeMap<Measure, u64>);

impl Limits {
    pub fn over(&self, weaker: &Self) -> Self {
        Self(weaker.0.iter().chain(&self.0).map(|(measure, most)| (*measure, *most)).collect())
    }
}

/// What a limit applies to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Scope {
    User(String),
    Account(String),
    Partition(String),
    Licence(String),
}

impl std::fmt::Display for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::User(name) => write!(f, "user {name}"),
            Self::Account(name) => write!(f, "account {name}"),
            Self::Partition(name) => write!(f, "partition {name}"),
            Self::Licence(name) => write!(f, "resource {name}"),
        }
    }
}

/// Whom a job's work counts against.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QuotaSubject {
    pub user: String,
    pub account: Option<String>,
    pub partition: Option<String>,
}

impl QuotaSubject {
    pub fn scopes(self) -> impl Iterator<Item = Scope> {
        [Some(Scope::User(self.user)), self.account.map(Scope::Account), self.partition.map(Scope::Partition)]
            .into_iter()
            .flatten()
    }
}

/// A user, with those groups of theirs that the policy could name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Person {
    pub name: String,
    pub groups: Vec<String>,
}

/// Users by name, and groups as `@name`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct People(pub BTreeSet<String>);

impl People {
    pub fn include(&self, person: &Person) -> bool {
        self.0.contains(&person.name) || person.groups.iter().any(|group| self.0.contains(&format!("@{group}")))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct UserRules {
    pub weight: f64,
    /// The one that jobs get which name none.
    pub account: Option<String>,
    pub limits: Limits,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Account {
    pub weight: f64,
    pub users: People,
    pub limits: Limits,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Partition {
    /// With neither of these two, it has every node.
    pub nodes: Option<BTreeSet<String>>,
    pub require: Option<Requirement>,
    pub default: bool,
    pub default_time: Option<Duration>,
    pub max_time: Option<Duration>,
    pub default_mem: Option<u64>,
    /// With neither of these two, it is open to all.
    pub users: Option<People>,
    pub accounts: Option<BTreeSet<String>>,
    pub preemptible: bool,
    pub limits: Limits,
}

impl Partition {
    pub fn has(&self, node: &NodeSpec) -> bool {
        self.nodes.as_ref().is_none_or(|names| names.contains(&node.name))
            && self.require.as_ref().is_none_or(|requirement| requirement.admits(node))
    }

    fn is_open_to(&self, person: &Person, account: Option<&String>) -> bool {
        (self.users.is_none() && self.accounts.is_none())
            || self.users.as_ref().is_some_and(|users| users.include(person))
            || self.accounts.as_ref().zip(account).is_some_and(|(accounts, account)| accounts.contains(account))
    }
}

impl Policy {
    /// The users and `@groups` that are named anywhere.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let accounts = self.accounts.values().map(|account| &account.users);
        let lists = self.partitions.values().filter_map(|partition| partition.users.as_ref()).chain(accounts);
        lists.chain([&self.admins]).flat_map(|people| &people.0).chain(self.users.keys()).map(String::as_str)
    }

    pub fn groups(&self) -> BTreeSet<&str> {
        self.names().filter_map(|name| name.strip_prefix('@')).collect()
    }

    /// For a user other than root who has no rules of their own.
    pub fn ordinary_limits(&self) -> Limits {
        self.limits.over(&self.safeguards)
    }

    pub fn limits_of(&self, scope: &Scope) -> Limits {
        let limits = match scope {
            Scope::User(name) => {
                let common = if name == ROOT { self.limits.clone() } else { self.ordinary_limits() };
                return self.users.get(name).map_or_else(|| common.clone(), |user| user.limits.over(&common));
            }
            Scope::Account(name) => self.accounts.get(name).map(|account| account.limits.clone()),
            Scope::Partition(name) => self.partitions.get(name).map(|partition| partition.limits.clone()),
            Scope::Licence(name) => self.licences.get(name).map(|count| Limits([(Measure::Tasks, *count)].into())),
        };
        limits.unwrap_or_default()
    }

    /// Gives the job its account, its partition and that partition's defaults, or says why it cannot be had.
    pub fn apply(&self, spec: &mut JobSpec, owner: &Person, by_admin: bool) -> Result<(), Invalid> {
        let mut own = self.accounts.iter().filter(|(_, account)| account.users.include(owner)).map(|(name, _)| name);
        match &spec.account {
            None => {
                let chosen = self.users.get(&owner.name).and_then(|user| user.account.as_ref());
                spec.account = chosen.or(own.next()).cloned();
            }
            Some(name) if !self.accounts.contains_key(name) => return Err(unknown("account", name, &self.accounts)),
            Some(name) => {
                let is_default = self.users.get(&owner.name).is_some_and(|user| user.account.as_ref() == Some(name));
                if !(by_admin || is_default || own.any(|own| own == name)) {
                    invalid!("{} is not a member of the account {name}", owner.name);
                }
            }
        }
        if spec.partition.is_none() {
            spec.partition = self.partitions.iter().find(|(_, one)| one.default).map(|(name, _)| name.clone());
        }
        if let Some(name) = &spec.partition {
            let partition = self.partitions.get(name).ok_or_else(|| unknown("partition", name, &self.partitions))?;
            if !by_admin && !partition.is_open_to(owner, spec.account.as_ref()) {
                invalid!("the partition {name} is not open to {}; see `dunlin partitions`", owner.name);
            }
            let limit = spec.time_limit().or(partition.default_time).or(partition.max_time);
            if let Some(most) = partition.max_time.filter(|most| !by_admin && limit > Some(*most)) {
                invalid!("the partition {name} allows a --time of {} at most", format_duration(most));
            }
            spec.time_limit_ms = limit.map(|limit| limit.as_millis() as u64);
            if spec.resources.mem == 0 {
                spec.resources.mem = partition.default_mem.unwrap_or(0);
            }
            spec.preemptible |= partition.preemptible;
        }
        if spec.preemptible && !spec.rerun {
            invalid!("a preempted task runs again, so --no-rerun does not go with a preemptible job or partition");
        }
        Ok(())
    }
}

fn unknown<T>(kind: &str, name: &str, known: &BTreeMap<String, T>) -> Invalid {
    let choice = match known.keys().map(String::as_str).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "this cluster has none".into(),
        names => format!("choose from {names}"),
    };
    Invalid(format!("there is no {kind} named {name:?}; {choice}"))
}
