//! What pools need to know: how many more of their nodes the waiting work could use, and what theirs are doing.

use std::collections::HashMap;

use super::Queue;
use crate::messages::queue::ScaleDemand;
use crate::messages::why::WaitReason::{NoNode, Priority, Reserved, Resources, Unavailable};
use crate::model::node::NodeSpec;
use crate::model::pool::Pool;
use crate::model::requirement::Requirement;

/// It is asked about twice a second.
const JOBS_LOOKED_AT: usize = 20_000;

impl Queue {
    pub fn demand(&self, pool: &Pool) -> ScaleDemand {
        let member = |name| self.by_name.get(name).map(|id| &self.members[id]).filter(|member| !member.record.removed);
        let nodes = pool
            .allocations
            .iter()
            .map(|one| member(&one.node).map(|member| (member.record.clone(), !member.jobs.is_empty())));
        let (node, mut prospect) =
            (pool.likely_node(), ScaleDemand { nodes: nodes.collect(), ..ScaleDemand::default() });
        let partitions =
            Vec::from_iter(self.policy.partitions.iter().filter(|(_, one)| one.has(&node)).map(|(name, _)| name));
        let (mut seen, mut verdicts, mut wanted, capacity) = (HashMap::new(), HashMap::new(), 0.0, node.amount());
        let meets =
            |text: &str, node: &NodeSpec| text.parse::<Requirement>().is_ok_and(|requirement| requirement.admits(node));
        for job in self.jobs.values().filter(|job| job.unstarted() > 0).take(JOBS_LOOKED_AT) {
            let (spec, room) = (&job.definition.spec, capacity.room_for(&job.need, &Default::default()));
            // Until one of its nodes has been seen, nobody knows what they lack.
            let is_eligible = pool.seen.is_none() && spec.require.is_some()
                || spec.require.as_ref().is_none_or(|text| *verdicts.entry(text).or_insert_with(|| meets(text, &node)));
            let fits = room > 0
                && is_eligible
                && pool.lasts_for(spec)
                && spec.partition.as_ref().map_or(partitions.is_empty(), |name| partitions.contains(&name));
            if fits
                && matches!(
                    self.wait_reason(job, &mut seen),
                    Some(NoNode | Unavailable | Resources | Priority | Reserved)
                )
            {
                let tasks = f64::from(job.unstarted()).min(job.allowance().max(0) as f64);
                wanted += (tasks / f64::from(room)).max(f64::from(spec.width() > 1)) * f64::from(spec.width());
                prospect.is_for_gangs |= spec.width() > 1;
            }
            if wanted >= f64::from(pool.settings.most) {
                break;
            }
        }
        ScaleDemand { nodes_wanted: libm::ceil(wanted) as u32, ..prospect }
    }
}
