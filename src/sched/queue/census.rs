//! Which condition rules out how many nodes for a job, and by how little the nearest misses.

use std::collections::BTreeMap;

use super::Queue;
use super::job::Job;
use super::member::Member;
use crate::messages::shard::Shape;
use crate::messages::why::RuledOut;
use crate::model::ids::JobId;
use crate::model::need::{Amount, Gpus, Need};
use crate::model::units::{format_duration, format_size};

pub struct Census {
    pub nodes: u64,
    pub ruled_out: Vec<RuledOut>,
    /// For the nodes that come nearest.
    pub advice: Option<String>,
}

/// In the order in which they are tried.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Condition {
    Partition,
    Guest,
    Requirement,
    Lacks(Dimension),
    Avoided,
    Lost,
    InMaintenance,
    Closed,
    Maintenance,
    Busy(Dimension),
    OutOfMemory,
    InUse,
    Kept,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Dimension {
    Gpus,
    Counted(String),
    Cpus,
    Mem,
}

impl Dimension {
    /// The first in which the task does not fit, and how much of it there is.
    fn short(need: &Need, capacity: &Amount, used: &Amount) -> Option<(Self, u64)> {
        let free = capacity.clone().minus(used);
        let (devices, part) = need.gpus.split();
        let gpus = match devices {
            0 | 1 => free.gpus.iter().copied().max().unwrap_or(0),
            _ => free.gpus.iter().filter(|free| **free >= part).sum(),
        };
        let counted = need.counted.iter().map(|(name, count)| (Self::Counted(name.clone()), free.count(name), *count));
        let rest = [
            (Self::Cpus, free.resources.cpus, need.resources.cpus),
            (Self::Mem, free.resources.mem, need.resources.mem),
        ];
        let mut all = [(Self::Gpus, gpus.into(), need.gpus.0.into())].into_iter().chain(counted).chain(rest);
        all.find(|(_, have, need)| have < need).map(|(dimension, have, _)| (dimension, have))
    }

    fn needed(&self, need: &Need) -> String {
        match self {
            Self::Gpus => need.gpus.to_string(),
            Self::Counted(name) => format!("{} of {name}", need.counted[name]),
            Self::Cpus => crate::model::policy::Measure::Cpus.describe(need.resources.cpus),
            Self::Mem => format_size(need.resources.mem),
        }
    }

    fn amount(&self, amount: u64) -> String {
        match self {
            _ if amount == 0 => "none".into(),
            Self::Gpus => Gpus(amount as u32).count().to_string(),
            Self::Mem => format_size(amount),
            Self::Cpus | Self::Counted(_) => amount.to_string(),
        }
    }

    /// The option that asks for this much, or for a little less.
    fn option(&self, amount: u64) -> String {
        match self {
            Self::Gpus => format!("--gpus {}", Gpus(amount as u32).count()),
            Self::Counted(name) => format!("--resource {name}={amount}"),
            Self::Cpus => format!("--cpus {amount}"),
            Self::Mem if amount >= 8 << 30 => format!("--mem {}G", amount >> 30),
            Self::Mem => format!("--mem {}M", amount >> 20),
        }
    }
}

impl Queue {
    /// The first that the node fails, and how near it comes.
    fn condition(&self, job: &Job, shape: &Shape, member: &Member) -> Option<(Condition, u64)> {
        let (site, node) = (&member.site, member.record.id);
        let plain = |condition, fails: bool| fails.then_some((condition, 0));
        let lacks = || Dimension::short(&shape.need, &site.capacity, &Amount::default());
        let busy = || Dimension::short(&shape.need, &site.capacity, &site.used);
        let time_left = |until| crate::model::time::Timestamp::since(until, self.now).as_secs();
        plain(Condition::Partition, !member.is_in(job.definition.spec.partition.as_ref()))
            .or(plain(Condition::Guest, !member.serves(Some(&job.definition.owner))))
            .or(plain(Condition::Requirement, !shape.nodes.contains(node.0 as usize)))
            .or_else(|| lacks().map(|(dimension, have)| (Condition::Lacks(dimension), have)))
            .or(plain(Condition::Avoided, !shape.allows(node)))
            .or(plain(Condition::Lost, !member.admitted))
            .or(plain(Condition::InMaintenance, member.record.window.as_ref().is_some_and(|window| window.begun)))
            .or(plain(Condition::Closed, !member.is_open()))
            .or(site
                .door
                .closes_at
                .into_iter()
                .chain(site.door.expires_at)
                .min()
                .filter(|_| !site.admits(shape, self.now))
                .map(|at| (Condition::Maintenance, time_left(at))))
            .or_else(|| busy().map(|(dimension, have)| (Condition::Busy(dimension), have)))
            .or(plain(Condition::OutOfMemory, site.is_out_of_memory()))
            .or_else(|| plain(Condition::InUse, site.room_despite_gate(shape, self.now) == 0))
            .or_else(|| {
                let until = site.door.gate.as_ref().filter(|_| site.room_for(shape, self.now) == 0)?.until;
                Some((Condition::Kept, until.map_or(0, time_left)))
            })
    }

    pub(super) fn census(&self, job: &Job) -> Census {
        let (spec, id) = (&job.definition.spec, job.definition.id);
        let shape = &self.shapes[job.entry.shape].shape;
        let (mut nodes, mut tally) = (0, BTreeMap::<Condition, (u64, u64)>::new());
        for member in self.members.values().filter(|member| member.offers_cpus()) {
            nodes += 1;
            if let Some((condition, near)) = self.condition(job, shape, member) {
                let (count, nearest) = tally.entry(condition).or_default();
                (*count, *nearest) = (*count + 1, near.max(*nearest));
            }
        }
        let within = |seconds| format_duration(std::time::Duration::from_secs(seconds));
        let describe = |condition: &Condition, nearest: u64| match (condition, &spec.partition) {
            (Condition::Partition, Some(name)) if !self.policy.partitions.contains_key(name) => {
                format!("needs the partition {name}, which no longer exists")
            }
            (Condition::Partition, Some(name)) => format!("not in the partition {name}"),
            (Condition::Partition, None) => "in a partition, and the job names none".into(),
            (Condition::Guest, _) => "reserved for another user".into(),
            (Condition::Requirement, _) => format!("not as required: {}", spec.require.as_deref().unwrap_or_default()),
            (Condition::Lacks(what), _) => {
                let largest = match nearest {
                    0 => "these nodes have",
                    _ if tally.len() > 1 => "the largest of these has",
                    _ => "the largest node has",
                };
                format!("needs {}; {largest} {}", what.needed(&shape.need), what.amount(nearest))
            }
            (Condition::Avoided, _) => "its tasks fail there".into(),
            (Condition::Lost, _) => "lost".into(),
            (Condition::InMaintenance, _) => "in maintenance".into(),
            (Condition::Closed, _) => "drained or benched".into(),
            (Condition::Maintenance, _) => {
                format!(
                    "maintenance begins within {}, or its own time ends, and a task might not end by then",
                    within(nearest)
                )
            }
            (Condition::Busy(what), _) => {
                format!("busy: needs {}; the most that is free is {}", what.needed(&shape.need), what.amount(nearest))
            }
            (Condition::OutOfMemory, _) => "busy: its memory is all in use".into(),
            (Condition::InUse, _) => "in use, and it needs a node of its own".into(),
            (Condition::Kept, _) => "kept for a job that it could delay".into(),
        };
        let edit = |option: String| format!("`dunlin edit {id} {option}`");
        let is_feasible = self.shapes[job.entry.shape].is_feasible();
        let advice = tally.iter().rev().find_map(|(condition, &(_, nearest))| {
            Some(match condition {
                // Where some node will do, those that never will are beside the point.
                _ if is_feasible && *condition <= Condition::Avoided => None,
                Condition::Kept | Condition::Maintenance if nearest > 1 => Some(format!(
                    "it could start now if a task takes under {}: {}",
                    within(nearest),
                    edit("--time D".into())
                )),
                Condition::Kept => return None,
                Condition::Busy(what @ (Dimension::Cpus | Dimension::Mem)) if nearest > 0 => {
                    Some(format!("a smaller task would find room sooner: {}", edit(what.option(nearest))))
                }
                Condition::Lacks(what) if nearest > 0 => Some(format!("ask for less: {}", edit(what.option(nearest)))),
                Condition::Lacks(what) => {
                    Some(format!("check the name against `dunlin node NAME`, or do without: {}", edit(what.option(0))))
                        .filter(|_| *what != Dimension::Gpus)
                }
                Condition::Requirement => {
                    Some(format!("compare with `dunlin node NAME`, and change it: {}", edit("--require EXPR".into())))
                }
                Condition::Partition => {
                    Some(format!("choose from `dunlin partitions`: {}", edit("--partition P".into())))
                }
                Condition::Lost | Condition::InMaintenance | Condition::Closed => {
                    Some("`dunlin nodes` says more".into())
                }
                _ => None,
            })
        });
        let ruled_out = tally
            .iter()
            .map(|(condition, &(nodes, nearest))| RuledOut { nodes, condition: describe(condition, nearest) });
        Census {
            nodes,
            ruled_out: ruled_out.collect(),
            advice: (!is_feasible)
                .then(|| self.other_partition(job))
                .flatten()
                .map(|name| format!("it may fit in another partition: {}", edit(format!("--partition {name}"))))
                .or(advice.flatten()),
        }
    }

    fn other_partition(&self, job: &Job) -> Option<&String> {
        let elsewhere = self
            .members
            .values()
            .filter(|member| member.offers_cpus() && !member.is_in(job.definition.spec.partition.as_ref()));
        elsewhere
            .filter(|member| member.site.capacity.could_fit(&job.need))
            .find_map(|member| member.partitions.first())
    }

    pub(super) fn describe_too_few_nodes(&self, job: &Job) -> String {
        let shape = &self.shapes[job.entry.shape].shape;
        let suitable = self.members.values().filter(|member| member.could_run(shape)).count();
        format!("it needs {} nodes with {} each, and the cluster has {suitable}", shape.width, shape.need)
    }

    /// Why no node that the cluster knows could ever run the job, if that is so.
    pub(super) fn misfit(&self, id: JobId) -> Option<String> {
        let job = &self.jobs[&id];
        let known = &self.shapes[job.entry.shape];
        if known.is_feasible() || !self.shapes.is_judged(job.entry.shape) {
            let shortage = self.quotas.hopeless(&job.draws, known.charge)?;
            return Some(format!("even one task of job {id} is too much: {}", self.quotas.describe(shortage)));
        }
        Some(match self.census(job).ruled_out.pop() {
            _ if job.is_gang() => format!("job {id} cannot start: {}", self.describe_too_few_nodes(job)),
            Some(nearest) => {
                let within = job.definition.spec.partition.as_ref().map(|name| format!(" in the partition {name}"));
                format!("no node can ever fit job {id}{}: {}", within.unwrap_or_default(), nearest.condition)
            }
            None => format!("no node can fit job {id}: the cluster has no nodes yet"),
        })
    }
}
