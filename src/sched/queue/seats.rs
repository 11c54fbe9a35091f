//! What a task with a grant of its own holds beyond its slot: GPUs, and memory that differs from task to task.

use super::Queue;
use crate::messages::shard::ToShard;
use crate::model::ids::{Fence, JobId, NodeId};
use crate::model::need::{Amount, Gpus};
use crate::model::resources::{Resources, Share};
use crate::model::usage::Load;

impl Queue {
    pub(super) fn seat(&mut self, id: JobId, node: NodeId, fence: Fence, seat: Amount) {
        self.count_seat(id, node, &seat, 1);
        let member = self.member_mut(node);
        member.site.used.add(&seat);
        member.seats.insert(fence, seat);
    }

    pub(super) fn unseat(&mut self, id: JobId, node: NodeId, fence: Fence) {
        let member = self.member_mut(node);
        if let Some(seat) = member.seats.remove(&fence) {
            member.site.used.remove(&seat);
            self.count_seat(id, node, &seat, -1);
            self.tell_shard(node, |link| ToShard::Release(link, seat));
        }
    }

    /// Quotas and shares count by the slot, so a slot with the seat's memory takes the place of one without.
    fn count_seat(&mut self, id: JobId, node: NodeId, seat: &Amount, sign: i64) {
        let job = &self.jobs[&id];
        let swap = [(seat.resources, sign), (Resources::default(), -sign)];
        for (each, slots) in
            if sign > 0 { swap } else { [swap[1], swap[0]] }.into_iter().filter(|_| seat.resources.mem > 0)
        {
            self.quotas.hold(&job.draws, each, slots);
            self.shares.hold(job.entry.payer, Load::new(each, Gpus(0)), slots, self.now);
        }
        self.changed_nodes.insert(node);
    }

    /// Of a task with a grant of its own, which has left the node.
    pub(super) fn vacate(&mut self, id: JobId, node: NodeId, fence: Fence) {
        self.unseat(id, node, fence);
        self.release_slots(id, node, u32::MAX);
    }

    /// What each attempt under this fence holds of the node.
    pub(super) fn resources_held(&self, id: JobId, node: NodeId, fence: Fence) -> Resources {
        let seat = self.members[&node].seats.get(&fence).map(|seat| seat.resources);
        self.jobs[&id].holding(node).each.plus(seat.unwrap_or_default())
    }

    pub(super) fn share(&self, id: JobId, node: NodeId, fence: Fence) -> Share {
        let member = &self.members[&node];
        let gpus = member.seats.get(&fence).map(Amount::devices).unwrap_or_default();
        Share { node: member.record.spec.name.clone(), resources: self.resources_held(id, node, fence), gpus }
    }
}
