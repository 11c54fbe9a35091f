//! The tables of the configuration that make up the [`Policy`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{Config, duration, parsed, size};
use crate::model::hostlist;
use crate::model::node::{validate_user, validate_word};
use crate::model::policy::{Account, Limits, Measure, Partition, People, Policy, UserRules};
use crate::model::requirement::Requirement;
use crate::model::{Invalid, invalid};

macro_rules! limits_table {
    ($($key:ident, $parser:literal: $measure:ident;)+) => {
        #[derive(Debug, Clone, Default, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct LimitsTable {
            $(#[serde(deserialize_with = $parser)] $key: Option<u64>),+
        }

        $(fn $key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
            parsed(from, |text| Measure::$measure.parse_amount(text))
        })+

        impl LimitsTable {
            fn limits(&self) -> Limits {
                Limits([$(self.$key.map(|most| (Measure::$measure, most))),+].into_iter().flatten().collect())
            }
        }
    };
}

limits_table! {
    running_tasks, "running_tasks": Tasks;
    cpus, "cpus": Cpus;
    mem, "mem": Mem;
    gpus, "gpus": Gpus;
    queued_jobs, "queued_jobs": QueuedJobs;
    queued_tasks, "queued_tasks": QueuedTasks;
    output, "output": Output;
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UserTable {
    #[serde(deserialize_with = "weight")]
    weight: Option<f64>,
    account: Option<String>,
    limits: LimitsTable,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccountTable {
    #[serde(deserialize_with = "weight")]
    weight: Option<f64>,
    #[serde(deserialize_with = "people")]
    users: Option<People>,
    limits: LimitsTable,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PartitionTable {
    #[serde(deserialize_with = "nodes")]
    nodes: Option<BTreeSet<String>>,
    #[serde(deserialize_with = "requirement")]
    require: Option<Requirement>,
    default: bool,
    #[serde(deserialize_with = "duration")]
    default_time: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    max_time: Option<Duration>,
    #[serde(deserialize_with = "size")]
    default_mem: Option<u64>,
    #[serde(deserialize_with = "people")]
    users: Option<People>,
    accounts: Option<BTreeSet<String>>,
    preemptible: bool,
    limits: LimitsTable,
}

fn weight<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    parsed(from, |text| {
        text.parse().ok().filter(|weight| (1e-6..=1e9).contains(weight)).ok_or("write a number above zero")
    })
}

fn requirement<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Requirement>, D::Error> {
    parsed(from, str::parse)
}

/// One string, or several.
fn strings<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::String(one) => Ok(vec![one]),
        several => {
            several.try_into().map_err(|_| D::Error::custom("expected a list of strings, such as [\"a\", \"b\"]"))
        }
    }
}

fn nodes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<BTreeSet<String>>, D::Error> {
    let mut names = BTreeSet::new();
    for list in strings(from)? {
        names.extend(hostlist::expand(&list).map_err(D::Error::custom)?);
    }
    names.iter().try_for_each(|name| crate::model::node::validate_name(name)).map_err(D::Error::custom)?;
    Ok(Some(names))
}

pub(super) fn people<'de, D: Deserializer<'de>>(from: D) -> Result<Option<People>, D::Error> {
    let names: BTreeSet<String> =
        strings(from)?.iter().flat_map(|names| names.split(',')).map(|name| name.trim().into()).collect();
    let check = |name: &String| validate_user(name.strip_prefix('@').unwrap_or(name));
    names.iter().try_for_each(check).map_err(D::Error::custom)?;
    Ok(Some(People(names)))
}

impl Config {
    /// Checks what no single line shows.
    pub fn policy(&self) -> Result<Policy, Invalid> {
        let mut names = self.accounts.keys().chain(self.partitions.keys()).chain(self.resources.keys());
        names.try_for_each(|name| validate_word("the name of an account, partition or resource", name))?;
        self.users.keys().try_for_each(|name| validate_user(name))?;
        let listed = self.partitions.values().flat_map(|partition| partition.accounts.iter().flatten());
        let mut accounts = self.users.values().flat_map(|user| &user.account).chain(listed);
        if let Some(name) = accounts.find(|name| !self.accounts.contains_key(*name)) {
            invalid!("the account {name} is used, but has no [accounts.{name}]");
        }
        if let [first, second, ..] =
            self.partitions.iter().filter(|(_, one)| one.default).map(|(name, _)| name).collect::<Vec<_>>()[..]
        {
            invalid!("the partitions {first} and {second} cannot both be the default");
        }
        for (name, PartitionTable { default_time, max_time, .. }) in &self.partitions {
            if [default_time, max_time].contains(&&Some(Duration::ZERO))
                || (max_time.is_some() && default_time > max_time)
            {
                invalid!("in the partition {name}, default_time and max_time must be above zero, and in that order");
            }
        }
        let user = |UserTable { weight, account, limits }: &UserTable| UserRules {
            weight: weight.unwrap_or(1.0),
            account: account.clone(),
            limits: limits.limits(),
        };
        let account = |AccountTable { weight, users, limits }: &AccountTable| Account {
            weight: weight.unwrap_or(1.0),
            users: users.clone().unwrap_or_default(),
            limits: limits.limits(),
        };
        let partition = |table: &PartitionTable| {
            let PartitionTable {
                nodes,
                require,
                default,
                default_time,
                max_time,
                default_mem,
                users,
                accounts,
                preemptible,
                limits,
            } = table.clone();
            let limits = limits.limits();
            Partition {
                nodes,
                require,
                default,
                default_time,
                max_time,
                default_mem,
                users,
                accounts,
                preemptible,
                limits,
            }
        };
        let standard = Policy::default();
        Ok(Policy {
            admins: self.server.admins.clone().unwrap_or_default(),
            half_life: self.server.half_life.unwrap_or(standard.half_life),
            backfill: self.server.backfill.unwrap_or(standard.backfill),
            limits: self.limits.limits(),
            safeguards: standard.safeguards,
            users: each(&self.users, user),
            accounts: each(&self.accounts, account),
            partitions: each(&self.partitions, partition),
            licences: self.resources.clone(),
        })
    }
}

fn each<T, U>(tables: &BTreeMap<String, T>, convert: impl Fn(&T) -> U) -> BTreeMap<String, U> {
    tables.iter().map(|(name, table)| (name.clone(), convert(table))).collect()
}
