//! The conversation with the shards: taking their updates, and choosing the next question.

use std::collections::BTreeMap;

use super::Queue;
use super::parts::allocations::RunQueueId;
use super::parts::dispatcher::{Answered, Topic};
use crate::messages::negotiator::{Answer, Question, ShardEvent, ShardUpdate, ToShard};
use crate::model::ids::{JobId, LinkId};

impl Queue {
    pub fn on_shard(&mut self, ShardUpdate { shard, epoch, events, room }: ShardUpdate) {
        let is_current = epoch == Some(self.epoch());
        if let Some(room) = room.filter(|_| is_current) {
            self.dispatcher.set_room(shard, room);
        }
        for event in events {
            match event {
                // A node may join this Queue, and leave again, before its shard has been reset.
                ShardEvent::Disconnected(link) => self.disconnect(link),
                _ if !is_current => {}
                ShardEvent::Report(link, events) => {
                    self.on_report(link, events);
                    self.apply_health_changes();
                }
                ShardEvent::Proposed(placement) => self.on_proposal(&placement),
                ShardEvent::Recall(link, fence) => {
                    if let Some(node) = self.nodes.on_link(link) {
                        self.recall(RunQueueId { node, fence }, u32::MAX);
                    }
                }
                ShardEvent::Preempt(link, victims) => self.preempt(link, &victims),
                ShardEvent::Withheld(link, amount) => {
                    if let Some(node) = self.nodes.on_link(link) {
                        self.nodes.edit(node).withheld = amount;
                        self.reservations.forget_failed_searches();
                    }
                }
                ShardEvent::Refused(shape, deadlines) => self.dispatcher.note_refusal(shard, shape, deadlines),
                ShardEvent::MayFit(shape) => self.dispatcher.lift_refusal(shard, shape),
                ShardEvent::Claim(id, link, status) => self.on_claim_status(id, link, status),
                ShardEvent::ReservationFailed(id) => _ = self.cancel_reservation(id),
                ShardEvent::Answer(number, answer) => {
                    if let Some(Answer::Prepared(too_late)) = self.dispatcher.note_answer(shard, number, answer) {
                        too_late.iter().for_each(|placement| self.decline(placement));
                    }
                }
            }
        }
        self.settle();
        self.act_on_answers();
    }

    /// A Negotiator has lost its state. Returns the links of its nodes, which must be closed: the nodes then join again,
    /// and their inventories say what they run.
    pub fn rebuild_shard(&mut self, shard: usize) -> Vec<LinkId> {
        let links = self.nodes.iter().filter_map(|node| Some(node.connection.as_ref()?.link));
        let links: Vec<LinkId> = links.filter(|link| link.shard == shard).map(|link| link.id).collect();
        links.iter().for_each(|link| self.disconnect(*link));
        self.reset_shard(shard);
        self.act_on_answers();
        links
    }

    pub(super) fn reset_shard(&mut self, shard: usize) {
        self.dispatcher.reset_shard(shard);
        let reset = ToShard::Reset { epoch: self.epoch(), first_fence: self.dispatcher.random_fence() };
        self.outbox.tell_shard(shard, reset);
    }

    /// Asks the shards the most pressing question, unless one is open or nothing has changed.
    pub(super) fn dispatch(&mut self) {
        if !self.dispatcher.is_due() {
            return;
        }
        self.update_fair_share();
        self.make_deferred_recalls();
        let has_asked =
            self.prepare_ready_gang() || self.seek_victims() || self.seek_better_nodes() || self.start_round();
        if !has_asked {
            self.recall_for_free_room();
            self.dispatcher.rest();
        }
    }

    /// There must be a question for at least one shard.
    pub(super) fn ask(&mut self, topic: Topic, questions: BTreeMap<usize, Question>) {
        let number = self.dispatcher.open_inquiry(topic, questions.keys().copied().collect());
        for (shard, question) in questions {
            self.outbox.tell_shard(shard, ToShard::Ask(number, question));
        }
    }

    /// Does nothing unless all the shards that were asked have answered.
    pub(super) fn act_on_answers(&mut self) {
        let Some(Answered { topic, answers }) = self.dispatcher.take_answered() else { return };
        match topic {
            Topic::Round(jobs) => {
                if answers.values().any(|answer| matches!(answer, Answer::Placed { is_complete: false })) {
                    self.note_handed_back(&jobs);
                }
            }
            Topic::Auction(lots) => self.award(lots, answers),
            Topic::Prepare { job, key, fence } => {
                let prepared = answers.into_values().flat_map(|answer| match answer {
                    Answer::Prepared(placements) => placements,
                    _ => Vec::new(),
                });
                self.commit_gang(job, key, fence, prepared.collect());
            }
        }
        self.settle();
    }

    fn note_handed_back(&mut self, jobs: &[JobId]) {
        for &id in jobs {
            if self.jobs.get(id).is_some_and(|job| job.is_ready) {
                self.jobs[id].was_handed_back = true;
            }
        }
    }
}
