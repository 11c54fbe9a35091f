//! What must hold between any two events. The simulation checks it after every step.

use std::collections::BTreeMap;

use crate::model::ids::{Fence, JobId, LinkId, NodeId};
use crate::model::policy::Measure;
use crate::sched::queue::Queue;

impl Queue {
    /// Panics unless the parts agree with each other. Returns how many slots and tasks each admitted node has, which its
    /// shard must agree with once no message is on its way.
    pub fn check_invariants(&self) -> BTreeMap<LinkId, (u32, u32)> {
        self.allocations.check_invariants();
        self.pending.check_invariants(|shape| self.shapes[shape].is_feasible());
        self.check_jobs();
        let (mut by_link, mut cpus) = (BTreeMap::new(), 0);
        for node in self.nodes.iter() {
            let queues = self.allocations.run_queues_on(node.record.id);
            let queues = || queues.iter().filter_map(|id| self.allocations.get(*id));
            let used: u64 = queues().map(|queue| queue.cost.slot.resources.cpus * u64::from(queue.slots)).sum();
            assert_eq!(used, self.allocations.used_on(node.record.id).resources.cpus);
            cpus += used;
            if let Some(link) = node.admitted_link() {
                by_link.insert(
                    link.id,
                    (queues().map(|queue| queue.slots).sum(), queues().map(|queue| queue.tasks).sum()),
                );
            }
        }
        for (_, reservation) in self.reservations.iter() {
            cpus += reservation.charge.cpus * reservation.nodes.len() as u64;
            assert!(
                reservation.nodes.keys().all(|link| self.nodes.on_link(*link).is_some()),
                "reserved nodes are in contact"
            );
        }
        assert_eq!(
            cpus,
            self.accounting.quotas.used_by_users(Measure::Cpus),
            "users are charged for slots and reservations"
        );
        by_link
    }

    /// The names of the nodes that are reserved for a waiting job.
    pub fn reserved_nodes(&self) -> Vec<String> {
        let nodes = self.reservations.iter().flat_map(|(_, reservation)| reservation.nodes.values());
        nodes.map(|node| self.nodes[node.id].name().into()).collect()
    }

    fn check_jobs(&self) {
        let mut placed: BTreeMap<(NodeId, JobId), u32> = BTreeMap::new();
        for job in self.jobs.iter() {
            let (id, demand) = (job.id(), self.demand(job));
            assert_eq!(job.is_ready, demand > 0, "job {id} is in the pending queue just when it could use a slot");
            assert!(self.reservations.count_of(id) <= demand, "job {id} has reserved no more than it could use");
            for (_, range) in job.tasks().placed() {
                let placement = range.status.placement().expect("it is placed");
                for node in job.nodes_of(placement) {
                    assert!(self.has_grant(node, id, placement.fence), "job {id} is charged for each task on a node");
                    *placed.entry((node, id)).or_default() += range.count();
                }
            }
        }
        for node in self.nodes.ids() {
            for job in self.allocations.jobs_on(node) {
                let granted: u32 = self.allocations.grants_of(node, job).map(|(_, tasks)| tasks).sum();
                assert_eq!(Some(&granted), placed.get(&(node, job)), "job {job} is charged for no more than it has");
            }
        }
    }

    fn has_grant(&self, node: NodeId, job: JobId, fence: Fence) -> bool {
        self.allocations.run_queue_of(node, job, fence).is_some()
    }
}
