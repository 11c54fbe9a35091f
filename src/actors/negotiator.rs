//! A Negotiator: one shard of the nodes, on an Arbiter that it shares only with their Node actors.

use super::mailbox::{Behaviour, Mailbox, This};
use crate::messages::activity::Activity;
use crate::messages::queue::ToQueue;
use crate::messages::shard::ToShard;
use crate::messages::supervisor::ToSupervisor;
use crate::sched::shard::Shard;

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
    type Message = ToShard;

    fn handle(&mut self, message: ToShard, _: &mut This<Self>) {
        if let Some(answer) = self.shard.handle(message) {
            self.queue.send(ToQueue::Shard(answer));
        }
    }

    fn drained(&mut self, _: &mut This<Self>) {
        if let Some(news) = self.shard.take_news() {
            self.queue.send(ToQueue::Shard(news));
        }
    }

    fn activity(message: &ToShard) -> Activity {
        match message {
            ToShard::Offer(demands, _) => Activity::for_job("matching", demands.first().map(|demand| demand.job)),
            _ => Activity::plain("changes in its nodes"),
        }
    }

    fn recover(&mut self, this: &mut This<Self>) {
        self.shard = Shard::new(self.index);
        self.queue.send(ToQueue::ShardLost(self.index));
        self.supervisor.send(ToSupervisor::Restarted(this.mailbox.name().into()));
    }
}
