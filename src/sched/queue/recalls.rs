//! Asking nodes for prefetched tasks back: when a job ahead could use their slots, when a slot is free for them elsewhere,
//! and when they may no longer start. A node also returns a task by itself once that has waited too long.

use std::collections::BTreeSet;

use super::Queue;
use super::parts::allocations::{Recall, RunQueue, RunQueueId};
use super::parts::pending::Pending;
use super::parts::quotas::Promised;
use super::ranking::QuotaCheck;
use crate::messages::wire::node::Command;
use crate::model::ids::{JobId, NodeId};
use crate::model::shape::latest_end;
use crate::model::sub_queue::RunQueueKey;
use crate::model::usage::Load;

impl Queue {
    /// Someone waits for single tasks of this job, so its nodes must stop gathering results.
    pub fn watch_closely(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id).filter(|job| !job.is_watched && !job.spec().is_lone_task()) else { return };
        let queues = self.allocations.prefetching().get(&job.run_queue_key()).cloned().unwrap_or_default();
        self.jobs[id].is_watched = true;
        for RunQueueId { node, .. } in queues {
            self.command(node, Command::Watch(id));
        }
    }

    /// Asks for up to `count` of the run queue's prefetched tasks, unless they have been asked for.
    pub(super) fn recall(&mut self, id: RunQueueId, count: u32) {
        let Some(queue) = self.allocations.get(id) else { return };
        let (count, asked) = (count.min(queue.prefetched()), asked_of(queue));
        if count > asked && queue.recall != Recall::Exhausted {
            self.allocations.set_recall(id, Recall::Asked(count));
            self.command(id.node, Command::Recall { run_queue: id.fence, count: count - asked });
        }
    }

    pub(super) fn recall_job_on(&mut self, job: JobId, node: NodeId) {
        for (id, _) in self.allocations.grants_of(node, job).collect::<Vec<_>>() {
            self.recall(id, u32::MAX);
        }
    }

    pub(super) fn recall_job(&mut self, job: JobId) {
        for node in self.jobs[job].tasks().placed().map(|(node, _)| node).collect::<BTreeSet<_>>() {
            self.recall_job_on(job, node);
        }
    }

    pub(super) fn recall_all_on(&mut self, node: NodeId) {
        for id in self.allocations.run_queues_on(node).into_iter().collect::<BTreeSet<_>>() {
            self.recall(id, u32::MAX);
        }
    }

    /// `ahead` has become ready, with this demand. Later jobs must not go on starting prefetched tasks where it could run.
    pub(super) fn recall_behind(&mut self, ahead: Pending, demand: u32) {
        let behind = self.allocations.prefetching().iter().filter(|(key, _)| self.goes_before(ahead, key));
        let behind: Vec<RunQueueId> = behind.flat_map(|(_, queues)| queues).copied().collect();
        if behind.is_empty() {
            return;
        }
        let job = &self.jobs[ahead.job()];
        let (shape, check) = (self.shape_of(job), self.check_quota(job, &Promised::default()));
        let room = self.dispatcher.room_for(shape, latest_end(job.spec().time_limit(), self.now));
        if check == QuotaCheck::Allowed && !shape.is_gang() && room >= demand {
            return self.dispatcher.defer_recall(ahead.sub_queue);
        }
        let is_in_the_way = |id: &RunQueueId| match (check, self.allocations.get(*id)) {
            (QuotaCheck::Allowed, _) => self.nodes[id.node].could_run(shape),
            (QuotaCheck::Waits(shortage), Some(queue)) => {
                queue.cost.quotas.takes_from(shortage, queue.cost.slot.resources)
            }
            _ => false,
        };
        for id in behind.into_iter().filter(is_in_the_way).collect::<Vec<_>>() {
            self.recall(id, u32::MAX);
        }
    }

    /// The room that a sub-queue counted on may have gone to others, or lie on nodes that it cannot use.
    pub(super) fn make_deferred_recalls(&mut self) {
        for sub_queue in self.dispatcher.take_deferred_recalls() {
            let head = self.pending.jobs_in(sub_queue).next();
            if let Some(head) = head {
                self.recall_behind(head, 1);
            }
        }
    }

    /// To be called when no waiting task can use the room that is free. Prefetched tasks would rather start there than wait.
    pub(super) fn recall_for_free_room(&mut self) {
        let mut recalls = Vec::new();
        for (key, queues) in self.allocations.prefetching() {
            let queues = || queues.iter().filter_map(|id| Some((*id, self.allocations.get(*id)?)));
            let Some((_, example)) = queues().next() else { continue };
            let mut room = self.room_for_prefetched(*key, example);
            if room > 0 {
                room = room.saturating_sub(queues().map(|(_, queue)| asked_of(queue)).sum());
            }
            for (id, queue) in queues().filter(|(_, queue)| queue.recall == Recall::NotAsked) {
                if room == 0 {
                    break;
                }
                // Taking half at once saves asking again and again as further slots come free.
                let count = room.max(queue.prefetched() / 2).min(queue.prefetched());
                recalls.push((id, count));
                room = room.saturating_sub(count);
            }
        }
        for (id, count) in recalls {
            self.recall(id, count);
        }
    }

    /// How many more slots the tasks of this key could have now, if none of them waits for one in the Queue.
    fn room_for_prefetched(&self, key: RunQueueKey, example: &RunQueue) -> u32 {
        let Some(known) = self.shapes.get(key.sub_queue.shape) else { return 0 };
        let room = self.dispatcher.room_for(&known.shape, latest_end(key.time_limit, self.now));
        if room == 0 || self.first_job_for(key).is_some() {
            return 0;
        }
        let allowance = key.only_job.and_then(|id| self.jobs.get(id)).map_or(i64::MAX, |job| self.allowance(job));
        let headroom = self.accounting.quotas.headroom(&example.cost.quotas, known.charge, &Promised::default());
        allowance.clamp(0, room.min(headroom.unwrap_or(0)).into()) as u32
    }

    /// Whether the job goes before some of the tasks that are prefetched under this key.
    fn goes_before(&self, job: Pending, key: &RunQueueKey) -> bool {
        let (own, theirs) = (job.sub_queue, key.sub_queue);
        if own.tier != theirs.tier || own.share == theirs.share {
            return job.always_precedes(&Pending { sub_queue: theirs, rank: self.allocations.totals(key).last_rank });
        }
        let shares = &self.accounting.shares;
        let place = |share| [shares.group_of(share), share].map(|share| shares.key(share, Load::default(), self.now));
        place(own.share) < place(theirs.share)
    }
}

fn asked_of(queue: &RunQueue) -> u32 {
    if let Recall::Asked(count) = queue.recall { count } else { 0 }
}
