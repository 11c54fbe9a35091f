//! What a task with a grant of its own holds beyond its slot: GPUs, and memory that differs from task to task.

use super::Queue;
use crate::messages::shard::ToShard;
use crate::model::ids::{Fence, JobId, NodeId};
use crate::model::need::{Amount, Gpus, WHOLE_GPU};
use crate::model::policy::Measure;
use crate::model::resources::{Resources, Share};
use crate::model::usage::Load;

impl Queue {
    /// `seat` has been charged at the shard. An exclusive task gets the node's other GPUs too, as far as its limits allow.
    pub(super) fn seat_new_task(&mut self, id: JobId, node: NodeId, fence: Fence, mut seat: Amount) {
        let (job, site) = (&self.jobs[&id], &self.members[&node].site);
        if job.need.exclusive {
            let allowed = self.quotas.left_for(&job.draws, Measure::Gpus) / u64::from(WHOLE_GPU * job.width());
            let taken = site.used.clone().plus(&seat).devices();
            let free = site.capacity.devices().into_iter().filter(|device| !taken.contains(device));
            let others = Amount::of_devices(&free.take(allowed as usize).collect::<Vec<_>>(), WHOLE_GPU);
            seat.add(&others);
            self.tell_shard(node, |link| ToShard::Charge(link, others));
        }
        self.seat(id, node, fence, seat);
    }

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

    /// Quotas and shares count by the slot, with the GPUs that the job has asked for. So a slot with the seat's memory and
    /// further GPUs takes the place of one without.
    fn count_seat(&mut self, id: JobId, node: NodeId, seat: &Amount, sign: i64) {
        let job = &self.jobs[&id];
        let further_gpus = Gpus(seat.gpu_total().0.saturating_sub(job.need.gpus.0));
        if seat.resources.mem > 0 || further_gpus.0 > 0 {
            let swap = [(seat.resources, further_gpus, sign), (Resources::default(), Gpus(0), -sign)];
            for (each, gpus, slots) in if sign > 0 { swap } else { [swap[1], swap[0]] } {
                self.quotas.hold(&job.draws, each, slots);
                self.shares.hold(job.entry.payer, Load::new(each, gpus), slots, self.now);
            }
            self.quotas.add(&job.draws, Measure::Gpus, sign * i64::from(further_gpus.0));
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

    pub(super) fn load_held(&self, id: JobId, node: NodeId, fence: Fence) -> Load {
        let seated = self.members[&node].seats.get(&fence).map_or(0, |seat| seat.gpu_total().0);
        Load::new(self.resources_held(id, node, fence), Gpus(seated.max(self.jobs[&id].need.gpus.0)))
    }

    pub(super) fn share(&self, id: JobId, node: NodeId, fence: Fence) -> Share {
        let member = &self.members[&node];
        let gpus = member.seats.get(&fence).map(Amount::devices).unwrap_or_default();
        Share { node: member.record.spec.name.clone(), resources: self.resources_held(id, node, fence), gpus }
    }
}
