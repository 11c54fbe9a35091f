//! A Negotiator: one shard of the nodes, on an Arbiter that it shares only with their Node actors.

use super::mailbox::{Behaviour, Mailbox, This};
use crate::messages::activity::Activity;
use crate::messages::negotiator::{Question, ToNegotiator, ToShard};
use crate::messages::queue::ToQueue;
use crate::messages::supervisor::ToSupervisor;
use crate::model::time::Timestamp;
use crate::sched::negotiator::Shard;

pub struct Negotiator {
    index: usize,
    shard: Shard,
    queue: Mailbox<ToQueue>,
    supervisor: Mailbox<ToSupervisor>,
}

impl Negotiator {
    pub fn new(index: usize, queue: Mailbox<ToQueue>, supervisor: Mailbox<ToSupervisor>) -> Self {
        Self { index, shard: Shard::new(index), queue, supervisor }
    }
}

impl Behaviour for Negotiator {
    type Message = ToNegotiator;

    fn handle(&mut self, message: ToNegotiator, _: &mut This<Self>) {
        match message {
            ToNegotiator::Shard(message) => self.shard.handle(message, Timestamp::now()),
            ToNegotiator::Snapshot(shape, reply) => _ = reply.send(self.shard.snapshot(&shape, Timestamp::now())),
        }
    }

    /// All that has happened since the mailbox was last empty goes to the Queue as one update.
    fn drained(&mut self, _: &mut This<Self>) {
        if let Some(update) = self.shard.take_update() {
            self.queue.send(ToQueue::Shard(update));
        }
    }

    fn activity(message: &ToNegotiator) -> Activity {
        match message {
            ToNegotiator::Shard(ToShard::Ask(_, Question::Bid { .. })) => Activity::plain("backfill and preemption"),
            ToNegotiator::Shard(ToShard::Ask(..)) => Activity::plain("matching"),
            ToNegotiator::Shard(ToShard::Report(..)) => Activity::plain("nodes' reports"),
            _ => Activity::plain("changes in its nodes"),
        }
    }

    fn recover(&mut self, this: &mut This<Self>) {
        self.shard = Shard::new(self.index);
        self.queue.send(ToQueue::ShardLost(self.index));
        self.supervisor.send(ToSupervisor::Restarted(this.mailbox.name().into()));
    }
}
