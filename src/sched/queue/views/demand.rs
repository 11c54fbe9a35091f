//! What the autoscaler needs to know: how many more of a pool's nodes the waiting work could use, and what its nodes are doing.

use std::collections::HashMap;

use crate::messages::queue::ScaleDemand;
use crate::messages::why::WaitReason::{NoNode, Priority, Reserved, Resources, Unavailable};
use crate::model::need::Amount;
use crate::model::pool::Pool;
use crate::model::requirement::Requirement;
use crate::sched::queue::Queue;

/// The autoscaler asks about twice a second, so the answer must be cheap.
const JOBS_LOOKED_AT: usize = 20_000;

impl Queue {
    pub fn scale_demand(&self, pool: &Pool) -> ScaleDemand {
        let nodes = pool.allocations.iter().map(|allocation| {
            let node = self.listed_node(&allocation.node)?;
            Some((node.record.clone(), !self.allocations.is_idle(node.record.id)))
        });
        let mut demand = ScaleDemand { nodes: nodes.collect(), ..ScaleDemand::default() };
        let node = pool.likely_node();
        let capacity = node.amount();
        let partitions: Vec<_> =
            self.policy.partitions.iter().filter(|(_, one)| one.has(&node)).map(|(name, _)| name).collect();
        let (mut outlooks, mut requirements, mut wanted) = (HashMap::new(), HashMap::new(), 0.0);
        let unstarted = self.jobs.iter().map(|job| (job, job.tasks().unplaced() + self.prefetched_of(job)));
        for (job, tasks) in unstarted.filter(|(_, tasks)| *tasks > 0).take(JOBS_LOOKED_AT) {
            let (spec, room) = (job.spec(), capacity.room_for(&job.need, &Amount::default()));
            // Until one of the pool's nodes has been seen, nobody knows what they lack.
            let meets_requirement = spec.require.as_ref().filter(|_| pool.seen.is_some()).is_none_or(|text| {
                let evaluate = || text.parse::<Requirement>().is_ok_and(|requirement| requirement.admits(&node));
                *requirements.entry(text).or_insert_with(evaluate)
            });
            let is_in_partition =
                spec.partition.as_ref().map_or(partitions.is_empty(), |name| partitions.contains(&name));
            let fits = room > 0 && meets_requirement && is_in_partition && pool.lasts_for(spec);
            if fits
                && matches!(
                    self.wait_reason(job, &mut outlooks),
                    Some(NoNode | Unavailable | Resources | Priority | Reserved)
                )
            {
                let tasks = f64::from(tasks).min(self.allowance(job).max(0) as f64);
                wanted += (tasks / f64::from(room)).max(f64::from(job.is_gang())) * f64::from(spec.width());
                demand.is_for_gangs |= job.is_gang();
            }
            if wanted >= f64::from(pool.settings.most) {
                break;
            }
        }
        ScaleDemand { nodes_wanted: libm::ceil(wanted) as u32, ..demand }
    }
}
