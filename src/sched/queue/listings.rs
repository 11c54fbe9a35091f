//! What the Queue knows of shares, limits and partitions, for those who ask.

use std::collections::{BTreeMap, BTreeSet};

use super::Queue;
use crate::messages::views::{LimitView, PartitionView, ShareView};
use crate::messages::wire::compat_listing::{MaxNodeSize, PartitionInfo};
use crate::model::ids::JobId;

impl Queue {
    /// What it shows goes into the next batch.
    pub fn shares(&mut self) -> Vec<ShareView> {
        self.shares.save_all();
        self.update_levels();
        self.shares.views(|share| self.order.is_waiting(share), &self.policy, self.now)
    }

    pub fn limits(&self) -> Vec<LimitView> {
        self.quotas.views(&self.policy)
    }

    pub fn jobs_with_logs(&self) -> Vec<JobId> {
        self.jobs.iter().filter(|(_, job)| job.definition.spec.has_logs()).map(|(id, _)| *id).collect()
    }

    /// Without the accounts.
    pub fn partition_info(&self, with_members: bool) -> PartitionInfo {
        let extent = |partition: Option<&String>| {
            let members =
                self.members.values().filter(|member| !member.record.removed && member.record.spec.capacity.cpus > 0);
            let members = members.filter(|member| partition.is_none_or(|name| member.partitions.contains(name)));
            members.map(|member| &member.record.spec).fold(MaxNodeSize::default(), |mut most, node| {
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
        let nodes = || self.members.values().filter(|member| !member.record.removed).map(|member| &member.record.spec);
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
        for member in self.members.values().filter(|member| member.offers_cpus()) {
            for name in &member.partitions {
                let Some(view) = views.get_mut(name) else { continue };
                view.nodes += 1;
                view.cpus += member.site.capacity.resources.cpus;
                view.cpus_used += member.site.used.resources.cpus;
                view.gpus += u64::from(member.record.spec.gpus);
            }
        }
        views.into_values().collect()
    }
}
