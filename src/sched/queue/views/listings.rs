//! What the Queue knows of shares, limits and partitions, for those who ask.

use std::collections::{BTreeMap, BTreeSet};

use crate::messages::views::{LimitView, PartitionView, ShareView};
use crate::messages::wire::compat_listing::{MaxNodeSize, PartitionInfo};
use crate::model::ids::JobId;
use crate::model::units::format_size;
use crate::sched::queue::Queue;
use crate::sched::queue::parts::job::Job;
use crate::sched::queue::parts::nodes::KnownNode;

impl Queue {
    /// The balances that it shows go into the next batch, so that they outlast a crash.
    pub fn shares(&mut self) -> Vec<ShareView> {
        self.accounting.shares.save_all();
        self.update_fair_share();
        self.accounting.shares.views(|share| self.pending.is_waiting(share), &self.policy, self.now)
    }

    pub fn limits(&self) -> Vec<LimitView> {
        self.accounting.quotas.views(&self.policy)
    }

    pub fn jobs_with_logs(&self) -> Vec<JobId> {
        self.jobs.iter().filter(|job| job.spec().has_logs()).map(Job::id).collect()
    }

    /// The accounts are left for the caller to fill in.
    pub fn partition_info(&self, with_members: bool) -> PartitionInfo {
        let extent = |partition: Option<&String>| {
            let nodes = self.nodes.iter().filter(|node| !node.record.removed && node.record.spec.capacity.cpus > 0);
            let nodes = nodes.filter(|node| partition.is_none_or(|name| node.class.partitions.contains(name)));
            nodes.map(|node| &node.record.spec).fold(MaxNodeSize::default(), |mut most, node| {
                most.least_mem = if most.cpus == 0 { node.capacity.mem } else { most.least_mem.min(node.capacity.mem) };
                (most.cpus, most.mem, most.gpus) =
                    (most.cpus.max(node.capacity.cpus), most.mem.max(node.capacity.mem), most.gpus.max(node.gpus));
                most.members.extend(with_members.then(|| node.name.clone()));
                most
            })
        };
        let partitions = self
            .partitions()
            .into_iter()
            .map(|view| (extent(Some(&view.name)), view))
            .map(|(extent, view)| (view, extent));
        let nodes = || self.nodes.iter().filter(|node| !node.record.removed).map(|node| &node.record.spec);
        let distinct = |names: BTreeSet<&String>| names.into_iter().cloned().collect();
        PartitionInfo {
            partitions: partitions.collect(),
            whole: extent(None),
            labels: distinct(nodes().flat_map(|node| node.labels.keys()).collect()),
            resources: distinct(
                nodes().flat_map(|node| node.resources.keys()).chain(self.policy.licences.keys()).collect(),
            ),
            ..PartitionInfo::default()
        }
    }

    pub fn partitions(&self) -> Vec<PartitionView> {
        let names = |names: &BTreeSet<String>| names.iter().cloned().collect();
        let mut views = BTreeMap::new();
        for (name, partition) in &self.policy.partitions {
            let view = PartitionView {
                name: name.clone(),
                default: partition.default,
                nodes: 0,
                cpus: 0,
                cpus_used: 0,
                gpus: 0,
                default_time_seconds: partition.default_time.map(|time| time.as_secs_f64()),
                max_time_seconds: partition.max_time.map(|time| time.as_secs_f64()),
                default_mem: partition.default_mem,
                users: partition.users.as_ref().map(|people| names(&people.0)),
                accounts: partition.accounts.as_ref().map(names),
                preemptible: partition.preemptible,
            };
            views.insert(name, view);
        }
        for node in self.nodes.iter().filter(|node| node.offers_cpus()) {
            for name in &node.class.partitions {
                let Some(view) = views.get_mut(name) else { continue };
                view.nodes += 1;
                view.cpus += node.capacity().resources.cpus;
                view.cpus_used +=
                    self.allocations.used_on(node.record.id).plus(&node.record.held_by_stuck()).resources.cpus;
                view.gpus += u64::from(node.record.spec.gpus);
            }
        }
        views.into_values().collect()
    }

    /// For `doctor`: each node on which files in memory take a part that tasks could use.
    pub fn memory_left_behind(&self) -> Vec<String> {
        let describe = |node: &KnownNode| {
            let mut text = format!("{} on {}", format_size(node.memory.left_behind), node.name());
            for file in &node.memory.files {
                text += &format!("; {} of {} takes {}", file.path, file.owner, format_size(file.bytes));
            }
            text
        };
        self.nodes.iter().filter(|node| node.is_admitted() && node.memory.left_behind > 0).map(describe).collect()
    }

    /// For `doctor`: each node that has lost GPUs.
    pub fn lost_gpus(&self) -> Vec<String> {
        let nodes = self.nodes.iter().filter(|node| node.is_admitted() && !node.lost_gpus.is_empty());
        nodes.map(|node| format!("{} of {} on {}", node.lost_gpus.len(), node.record.spec.gpus, node.name())).collect()
    }
}
