//! Which condition rules out how many nodes for a job, and by how little the nearest misses.

use std::collections::BTreeMap;

use crate::messages::negotiator::NodeSnapshot;
use crate::messages::why::RuledOut;
use crate::model::ids::JobId;
use crate::model::need::{Amount, Gpus, Need};
use crate::model::node_resources::NodeResources;
use crate::model::shape::Shape;
use crate::model::time::Timestamp;
use crate::model::units::{format_duration, format_size};
use crate::sched::queue::Queue;
use crate::sched::queue::parts::job::Job;
use crate::sched::queue::parts::nodes::KnownNode;

pub struct FilterReport {
    pub nodes: u64,
    pub ruled_out: Vec<RuledOut>,
    /// What to change in the job so that the nodes which come nearest would do.
    pub advice: Option<String>,
}

/// What can rule a node out, in the order in which it is checked.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Condition {
    Partition,
    OtherUser,
    OldVersion,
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
    /// The first dimension in which the task does not fit, and how much of it is free.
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
    /// The first condition that the node fails, and how near it comes. `load` is its shard's word on it, if there is any.
    fn condition(
        &self,
        job: &Job,
        shape: &Shape,
        node: &KnownNode,
        load: Option<&NodeResources>,
    ) -> Option<(Condition, u64)> {
        let (id, availability, time_limit) = (node.record.id, node.availability(), job.spec().time_limit());
        let seconds_until = |at: Timestamp| at.since(self.now).as_secs();
        let condition = if !node.is_in(job.spec().partition.as_ref()) {
            Condition::Partition
        } else if !node.serves(Some(&job.definition.owner)) {
            Condition::OtherUser
        } else if node.record.spec.features.first_missing(&job.spec().features()).is_some() {
            Condition::OldVersion
        } else if !shape.nodes.contains(id.0 as usize) {
            Condition::Requirement
        } else if let Some((dimension, has)) = Dimension::short(&shape.need, node.capacity(), &Amount::default()) {
            return Some((Condition::Lacks(dimension), has));
        } else if !shape.allows(id) {
            Condition::Avoided
        } else if !node.is_admitted() {
            Condition::Lost
        } else if node.record.window.as_ref().is_some_and(|window| window.begun) {
            Condition::InMaintenance
        } else if !availability.is_open {
            Condition::Closed
        } else if !availability.admits(time_limit, self.now) {
            let deadline = availability.closes_at.into_iter().chain(availability.expires_at).min()?;
            return Some((Condition::Maintenance, seconds_until(deadline)));
        } else if let Some((dimension, free)) = Dimension::short(&shape.need, node.capacity(), &load?.used) {
            return Some((Condition::Busy(dimension), free));
        } else if load?.is_out_of_memory() {
            Condition::OutOfMemory
        } else if load?.room_ignoring_reservations(&shape.need, time_limit, self.now) == 0 {
            Condition::InUse
        } else if load?.room_for(&shape.need, time_limit, self.now) == 0 {
            return Some((Condition::Kept, load?.backfill.as_ref()?.until.map_or(0, seconds_until)));
        } else {
            return None;
        };
        Some((condition, 0))
    }

    pub(super) fn filter_report(&self, job: &Job, snapshots: &[NodeSnapshot]) -> FilterReport {
        let loads: BTreeMap<_, _> = snapshots.iter().map(|node| (node.id, &node.resources)).collect();
        let (spec, id) = (&job.definition.spec, job.definition.id);
        let shape = self.shape_of(job);
        let (mut nodes, mut tally) = (0, BTreeMap::<Condition, (u64, u64)>::new());
        for node in self.nodes.iter().filter(|node| node.offers_cpus()) {
            nodes += 1;
            if let Some((condition, near)) = self.condition(job, shape, node, loads.get(&node.record.id).copied()) {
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
            (Condition::OtherUser, _) => "reserved for another user".into(),
            (Condition::OldVersion, _) => "its dunlin is too old for one of the job's options".into(),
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
        let is_feasible = self.shapes[job.pending.shape()].is_feasible();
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
        FilterReport {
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
        let elsewhere =
            self.nodes.iter().filter(|node| node.offers_cpus() && !node.is_in(job.definition.spec.partition.as_ref()));
        elsewhere.filter(|node| node.capacity().could_fit(&job.need)).find_map(|node| node.class.partitions.first())
    }

    pub(super) fn describe_too_few_nodes(&self, job: &Job) -> String {
        let shape = self.shape_of(job);
        let suitable = self.nodes.iter().filter(|node| node.could_run(shape)).count();
        format!("it needs {} nodes with {} each, and the cluster has {suitable}", shape.width, shape.need)
    }

    /// Why no node that the cluster knows could ever run the job, if that is so.
    pub(in crate::sched::queue) fn misfit(&self, id: JobId) -> Option<String> {
        let job = &self.jobs[id];
        let known = &self.shapes[job.pending.shape()];
        if !self.shapes.is_infeasible(job.pending.shape()) {
            let shortage = self.accounting.quotas.never_allows(&job.quotas, known.charge)?;
            return Some(format!(
                "even one task of job {id} is too much: {}",
                self.accounting.quotas.describe(shortage)
            ));
        }
        Some(match self.filter_report(job, &[]).ruled_out.pop() {
            _ if job.is_gang() => format!("job {id} cannot start: {}", self.describe_too_few_nodes(job)),
            Some(nearest) => {
                let within = job.definition.spec.partition.as_ref().map(|name| format!(" in the partition {name}"));
                format!("no node can ever fit job {id}{}: {}", within.unwrap_or_default(), nearest.condition)
            }
            None => format!("no node can fit job {id}: the cluster has no nodes yet"),
        })
    }
}
