//! Settling what a node runs after a break in contact, and taking back the rest.
//!
//! A joining node first sends the events that were never acknowledged, and then an inventory of all that it still has. A
//! restart of the server, a lost shard and a broken connection all end in this one exchange.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Queue;
use super::parts::accounting::SlotCost;
use super::parts::allocations::{Recall, RunQueue, RunQueueId};
use crate::messages::batch::Change;
use crate::messages::negotiator::{KeptAttempt, NewNode, ToShard, Unusable};
use crate::messages::wire::node::{Command, Event};
use crate::messages::wire::runner::StopCause;
use crate::model::ids::{AttemptKey, Fence, JobId, NodeId, Position, StepId};
use crate::model::need::Amount;
use crate::model::node::Presence;
use crate::model::outcome::{Outcome, Reason};
use crate::model::shape::SlotReuse;
use crate::model::task_map::{ExpiredGrant, PendingAction, Phase, Placement, TaskRange};
use crate::model::time::Timestamp;

/// Why a node's tasks are taken back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// The Agent that was granted them has said what became of each that it started.
    Accounted,
    /// A new Agent is there, and they are dead.
    Restart,
    /// They are frozen or dead, and the node may yet come back with them.
    Lease,
}

impl Loss {
    pub fn outcome(self, now: Timestamp) -> Outcome {
        let cause = if self == Self::Restart { "its node restarted" } else { "its node was lost" };
        Outcome::without_status(Reason::NodeLost, cause.into(), now)
    }
}

/// The tasks that stay on a node, by job.
type Kept = BTreeMap<JobId, BTreeSet<Position>>;

impl Queue {
    /// Takes the node's word for what it runs, each attempt with its GPUs. All else that was placed there is taken back.
    pub(super) fn on_inventory(&mut self, node: NodeId, running: &[(AttemptKey, Vec<u32>)]) {
        if self.nodes[node].is_admitted() {
            return;
        }
        let (mut kept, mut disown) = (Kept::new(), Vec::new());
        for (key, gpus) in running {
            let kept = kept.entry(key.job).or_default();
            if self.may_keep(node, *key, kept.len()) {
                kept.insert(key.position);
                self.set_devices(node, *key, gpus);
            } else {
                disown.push(*key);
            }
        }
        self.command(node, Command::Admit { disown });
        // The Agent that was granted a task knows that it never started it. A new Agent cannot know.
        self.take_back(node, &kept, if self.nodes[node].has_restarted() { Loss::Restart } else { Loss::Accounted });
        for id in self.allocations.run_queues_on(node) {
            let change = self.allocations.change(id, |queue| queue.slots = queue.tasks);
            self.charge(change);
        }
        self.repeat_stops(node);
        self.admit(node);
    }

    /// Gives a node that has just been admitted to its shard, with what it runs.
    pub(super) fn hand_to_shard(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let Some(link) = node.admitted_link() else { return };
        let mut attempts = Vec::new();
        for job in self.allocations.jobs_on(id).into_iter().map(|job| &self.jobs[job]) {
            let mut keys: Vec<AttemptKey> = job.gangs_on(id).collect();
            for range in job.tasks().placed_on(id).filter(|_| !job.is_gang()) {
                let Some(Placement { fence, .. }) = range.status.placement() else { continue };
                keys.extend(range.span.map(|position| AttemptKey { job: job.id(), position, fence }));
            }
            for key in keys {
                let Some(cost) = self.allocations.cost_of(id, key.job, key.fence) else { continue };
                let started = job.starts.get(&key.position).copied().unwrap_or(self.now);
                attempts.push(KeptAttempt { key, request: self.slot_request(job), slot: cost.slot.clone(), started });
            }
        }
        let unusable = Unusable {
            held_by_stuck: node.record.held_by_stuck(),
            lost_gpus: node.lost_gpus.clone(),
            memory: node.memory.clone(),
        };
        let (capacity, availability) = (node.capacity().clone(), node.availability());
        let new = NewNode { link: link.id, id, capacity, availability, unusable, attempts };
        self.outbox.tell_shard(link.shard, ToShard::AddNode(Box::new(new)));
        self.reservations.forget_failed_searches();
    }

    /// A node that was taken for lost gets back the tasks that this event names, unless they have been granted elsewhere since.
    pub(super) fn reclaim_tasks_in(&mut self, event: &Event, node: NodeId) {
        match event {
            _ if self.nodes[node].is_admitted() => {}
            Event::Started { key, .. } | Event::Ended { key, .. } => self.reclaim(node, *key),
            Event::Output(output) => self.reclaim(node, output.key),
            Event::Inventory(keys) => keys.iter().for_each(|(key, _)| self.reclaim(node, *key)),
            _ => {}
        }
    }

    /// Takes back every task on the node but those that are kept.
    pub(super) fn take_back(&mut self, node: NodeId, kept: &Kept, loss: Loss) {
        let nothing = BTreeSet::new();
        for id in self.allocations.jobs_on(node) {
            let kept = kept.get(&id).unwrap_or(&nothing);
            if self.jobs[id].is_gang() {
                self.take_back_gang_parts(id, node, kept, loss);
                continue;
            }
            for range in self.jobs[id].tasks().placed_on(node).collect::<Vec<_>>() {
                let mut from = range.span.start;
                for next_kept in kept.range(range.span.clone()).copied().chain([range.span.end]) {
                    self.take_back_range(id, TaskRange { span: from..next_kept, status: range.status }, loss);
                    from = next_kept + 1;
                }
            }
        }
    }

    /// Charges a job for tasks that are on a node which is not in contact. How many of them hold a slot is unknown until
    /// the node's inventory, so as many are assumed to as could. `position` is that of any one of the tasks.
    pub(super) fn assume_grant(&mut self, node: NodeId, id: JobId, position: Position, fence: Fence, tasks: u32) {
        let (job, capacity) = (&self.jobs[id], self.nodes[node].capacity());
        let (key, shape, mut need) = (job.run_queue_key(), self.shape_of(job), job.need.clone());
        if let Some(status) = job.tasks().get(position).filter(|_| job.spec().varies_in_memory()) {
            need.resources.mem = job.memory_of(position, status);
        }
        let is_alike = |other: &RunQueueId| self.allocations.get(*other).is_some_and(|other| other.key == key);
        let alike = self.allocations.run_queues_on(node).into_iter().filter(is_alike).min();
        let run_queue = alike.filter(|_| shape.reuse != SlotReuse::Never).unwrap_or(RunQueueId { node, fence });
        let most = capacity.room_for(&need, &Amount::default()).max(1);
        let slot = need.times(need.on(capacity), 1);
        let cost = SlotCost { quotas: job.quotas.clone(), share: key.sub_queue.share, slot, asked_gpus: need.gpus };
        let is_preemptible = shape.is_preemptible;
        self.allocations.open(run_queue, || RunQueue::new(key, cost, is_preemptible));
        self.allocations.add_grant(run_queue, id, fence, tasks);
        let change = self.allocations.change(run_queue, |queue| {
            queue.tasks += tasks;
            queue.slots = queue.slots.max(most);
            queue.recall = Recall::Exhausted;
        });
        self.charge(change);
    }

    /// `kept` says how many of the job's attempts the node keeps already.
    fn may_keep(&self, node: NodeId, key: AttemptKey, kept: usize) -> bool {
        if self.has_part_in_gang(node, key) {
            return true;
        }
        if self.current(node, key).is_none() {
            return false;
        }
        let job = &self.jobs[key.job];
        if job.spec().max_running.is_none() || self.nodes[node].record.presence != Presence::Gone {
            return true;
        }
        // While the node was taken for lost, other tasks may have used up what `--max-running` allows.
        let queues: BTreeSet<_> = self.allocations.grants_of(node, key.job).map(|(id, _)| id).collect();
        let slots_here: u32 =
            queues.into_iter().filter_map(|id| self.allocations.get(id)).map(|queue| queue.slots).sum();
        (kept as i64) < self.allowance(job) + i64::from(slots_here)
    }

    /// The store does not keep which GPUs a slot has, so the node says.
    fn set_devices(&mut self, node: NodeId, key: AttemptKey, gpus: &[u32]) {
        let job = &self.jobs[key.job];
        let Some(id) = self.allocations.run_queue_of(node, key.job, key.fence) else { return };
        let Some(old) = self.allocations.get(id).map(|queue| &queue.cost).filter(|_| job.spec().has_own_grants())
        else {
            return;
        };
        let slot = Amount { gpus: job.need.of_devices(gpus).gpus, ..old.slot.clone() };
        let cost = Arc::new(SlotCost { quotas: old.quotas.clone(), slot, ..**old });
        let change = self.allocations.change(id, |queue| queue.slots = 0);
        self.charge(change);
        let change = self.allocations.change(id, |queue| (queue.cost, queue.slots) = (cost, queue.tasks));
        self.charge(change);
    }

    /// The commands to stop cancelled and requeued tasks may have been lost with the node's last connection.
    fn repeat_stops(&mut self, node: NodeId) {
        for id in self.allocations.jobs_on(node) {
            let (mut cancelled, mut requeued) = (Vec::new(), Vec::new());
            for TaskRange { span, status } in self.jobs[id].tasks().placed_on(node) {
                match status.placement() {
                    Some(placed) if placed.pending == Some(PendingAction::Cancel) => cancelled.push(span),
                    Some(placed) if placed.is_requeued() => requeued.push(span),
                    _ => {}
                }
            }
            for (spans, cause) in [(cancelled, StopCause::Cancel), (requeued, StopCause::Preemption)] {
                if !spans.is_empty() {
                    self.command(node, Command::Stop { job: id, spans, cause });
                }
            }
        }
    }

    fn admit(&mut self, id: NodeId) {
        self.nodes.set_presence(id, Presence::Present, self.now);
        let node = self.nodes.edit(id);
        let Some(connection) = &mut node.connection else { return };
        connection.admitted = Some(Default::default());
        node.record.instance = connection.instance;
        // The node gave up any longer lease before it sent its inventory.
        node.record.lease = self.settings.lease;
        // Its shard will say how much that is.
        node.withheld = Amount::default();
        let availability = node.availability();
        node.connection.iter_mut().for_each(|connection| connection.admitted = Some(availability));
    }

    fn reclaim(&mut self, node: NodeId, key: AttemptKey) {
        let Some(mut status) = self.jobs.get(key.job).and_then(|job| job.tasks().get(key.position)) else { return };
        let expired = status.counts.expired.take().filter(|grant| (grant.node, grant.fence) == (node, key.fence));
        let (Some(ExpiredGrant { fence, started, .. }), Phase::Waiting | Phase::Held) = (expired, status.phase) else {
            return;
        };
        let pending = (status.phase == Phase::Held).then_some(PendingAction::Hold);
        status.phase = Phase::Placed(Placement { node, fence, started, pending });
        if started {
            status.counts.losses -= 1;
            self.jobs[key.job].starts.insert(key.position, self.now);
            self.outbox.store(Change::StepResumed(self.step_key(key, status.counts.attempts, StepId::MAIN)));
        }
        self.jobs.set_tasks(key.job, key.position..key.position + 1, status);
        self.assume_grant(node, key.job, key.position, fence, 1);
    }

    fn take_back_range(&mut self, id: JobId, mut range: TaskRange, loss: Loss) {
        let Some(placed @ Placement { node, fence, started, .. }) = range.status.placement() else { return };
        // A requeued attempt must end, so its node cannot come back with it.
        let may_resume = loss == Loss::Lease && !placed.is_requeued();
        range.status.counts.expired = may_resume.then_some(ExpiredGrant { node, fence, started });
        // A task that must never run twice may have started without word of it.
        let may_have_run = started || (loss != Loss::Accounted && !self.jobs[id].spec().rerun);
        if may_have_run {
            for position in range.span {
                let key = AttemptKey { job: id, position, fence };
                if started {
                    self.record_printed(key, range.status, None);
                }
                self.end_attempt(key, range.status, loss.outcome(self.now), None);
            }
        } else if !range.span.is_empty() {
            self.unplace(id, range, Phase::Waiting);
        }
    }
}
