//! Finding slots for allotments, and taking them for gangs.

use super::Shard;
use crate::messages::negotiator::{Allotment, Cause, Proposal, ShardEvent};
use crate::model::ids::{Fence, LinkId, ReservationId};
use crate::model::shape::{SlotRequest, SlotReuse};

/// Keeps the handlers on both sides short. The rest is handed back, and allotted again at once.
const PLACEMENTS_PER_ANSWER: usize = 256;

impl Shard {
    /// Returns whether every slot was found.
    pub(super) fn place(&mut self, allotments: &[Allotment]) -> bool {
        let (mut placements, mut is_complete) = (0, true);
        let mut has_used_plain_node = false;
        for Allotment { request, slots, refill, blocks } in allotments {
            let mut left = *slots;
            while left > 0
                && let Some((link, room)) = self.best_fit(request)
            {
                // This answer has filled the shard's nodes without GPUs, but another shard may still have such nodes.
                let has_gpus = self.nodes[&link].has_gpus();
                let spills_onto_gpus = request.shape.need.gpus.0 == 0 && has_gpus && has_used_plain_node;
                if spills_onto_gpus || placements == PLACEMENTS_PER_ANSWER {
                    return false;
                }
                let count = if request.shape.reuse == SlotReuse::Never { 1 } else { room.min(left) };
                self.change(link, |node, outbox| {
                    let placement = node.take_slots(request, count, outbox.next_fence(), *refill, Cause::Allotment);
                    outbox.push(ShardEvent::Proposed(placement));
                });
                has_used_plain_node |= !has_gpus;
                placements += 1;
                left -= count;
            }
            if left > 0 {
                self.refuse(request);
                if *blocks {
                    return false;
                }
                is_complete = false;
            }
        }
        is_complete
    }

    /// Takes a slot on each of these nodes that still has room. The Queue gives them back unless the gang gets all.
    pub(super) fn prepare(
        &mut self,
        request: &SlotRequest,
        fence: Fence,
        links: &[LinkId],
        reservation: Option<ReservationId>,
    ) -> Vec<Proposal> {
        let (now, mut placements) = (self.now, Vec::new());
        for &link in links {
            self.change(link, |node, _| {
                if node.room_for(request, reservation.as_slice(), now) > 0 {
                    placements.push(node.take_slots(request, 1, fence, false, Cause::Allotment));
                }
                // Or the claim would wait for a second slot, and preempt for it.
                node.claims.retain(|claim| Some(claim.reservation) != reservation);
            });
        }
        placements
    }

    /// Tells the Queue how far the request really fits, unless the summary of the shard's room rules it out anyway.
    pub(super) fn refuse(&mut self, request: &SlotRequest) {
        if self.free.seem_to_fit(&request.shape.need) {
            let candidates = self.free.candidates(&request.shape.need).map(|link| &self.nodes[&link]);
            self.refusals.refuse(request, candidates, &mut self.outbox);
        }
    }

    /// The fullest node that has room, and for how many tasks.
    fn best_fit(&self, request: &SlotRequest) -> Option<(LinkId, u32)> {
        let with_room = |link| (link, self.nodes[&link].room_for(request, &[], self.now));
        self.free.candidates(&request.shape.need).map(with_room).find(|(_, room)| *room > 0)
    }
}
