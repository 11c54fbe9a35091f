//! What nodes report.
//!
//! Reports may be late or repeated. An event counts only if its task is still placed on that node under that fence.

use super::Queue;
use super::parts::allocations::{Recall, RunQueueId};
use crate::messages::batch::Change;
use crate::messages::wire::node::{Command, EndSummary, Event, GrantedRange, Output};
use crate::model::ids::{AttemptKey, Fence, JobId, LinkId, NodeId, StepId};
use crate::model::outcome::Outcome;
use crate::model::policy::Measure;
use crate::model::task_map::{Phase, Placement, TaskRange, TaskStatus};
use crate::model::time::Timestamp;

impl Queue {
    pub(super) fn on_report(&mut self, link: LinkId, events: Vec<Event>) {
        let Some(node) = self.nodes.on_link(link) else { return };
        self.command(node, Command::Acknowledge);
        let was_admitted = self.nodes[node].is_admitted();
        for event in events {
            if !was_admitted {
                self.reclaim_tasks_in(&event, node);
            }
            match event {
                Event::Started { key, step, at } => self.on_started(node, key, step, at),
                Event::Output(output) => self.on_output(node, output),
                Event::Ended { key, step: StepId::MAIN, outcome, summary } => {
                    self.on_ended(node, key, outcome, summary)
                }
                Event::Ended { .. } => {}
                Event::Returned { run_queue, ranges } => self.on_returned(node, run_queue, ranges),
                Event::Inventory(running) => self.on_inventory(node, &running),
                Event::Goodbye => return self.on_goodbye(node),
                news => self.on_news_of_node(node, news),
            }
        }
        if !was_admitted {
            self.hand_to_shard(node);
        }
    }

    /// The attempt's task, if its command is still this node's to run.
    pub(super) fn current(&self, node: NodeId, key: AttemptKey) -> Option<(TaskStatus, Placement)> {
        let job = self.jobs.get(key.job).filter(|job| !job.is_gang() || self.has_part_in_gang(node, key))?;
        job.attempt(key).filter(|(_, placed)| placed.node == node)
    }

    fn on_started(&mut self, node: NodeId, key: AttemptKey, step: StepId, at: Timestamp) {
        if self.jobs.get(key.job).is_some_and(|job| job.spec().preemptible) {
            self.reservations.note_preemptible_start();
            self.dispatcher.wake();
        }
        let Some((mut status, placed)) = self.current(node, key).filter(|(_, placed)| !placed.started) else { return };
        status.counts.attempts += 1;
        status.phase = Phase::Placed(Placement { started: true, ..placed });
        self.jobs.set_tasks(key.job, key.position..key.position + 1, status);
        let job = &mut self.jobs[key.job];
        job.started_at.get_or_insert(at);
        job.starts.insert(key.position, at.if_plausible(self.now));
        let step = self.step_key(key, status.counts.attempts, step);
        self.outbox.store(Change::StepStarted { step, fence: key.fence, at });
    }

    fn on_output(&mut self, node: NodeId, Output { key, step, stream, offset, content }: Output) {
        let Some((status, _)) = self.current(node, key).filter(|(_, placed)| placed.started) else { return };
        let job = self.jobs.touch(key.job);
        job.output_bytes += content.length();
        self.accounting.quotas.add(&job.quotas, Measure::Output, content.length() as i64);
        self.hold_output_at_limit(key.job, node);
        let (id, step) = (self.outbox.new_chunk_id(), self.step_key(key, status.counts.attempts, step));
        self.outbox.store(Change::Output { id, step, stream, offset, content });
    }

    fn on_ended(&mut self, node: NodeId, key: AttemptKey, outcome: Outcome, summary: EndSummary) {
        let current = self.current(node, key);
        if let Some((status, _)) = current.filter(|(_, placed)| placed.started) {
            // An end without a start does not come from the runner, so nobody knows what the task had printed.
            self.record_printed(key, status, outcome.started_at.map(|_| summary.printed));
        }
        if self.has_part_in_gang(node, key) {
            self.leave_gang(key, node, Some(outcome), summary.had_steps);
        } else if let Some((status, _)) = current {
            self.end_attempt(key, status, outcome, None);
        }
    }

    /// The node has given up tasks that it had not started: because they were recalled, or had waited too long.
    fn on_returned(&mut self, node: NodeId, run_queue: Fence, ranges: Vec<(JobId, GrantedRange)>) {
        let id = RunQueueId { node, fence: run_queue };
        if self.allocations.get(id).is_some_and(|queue| queue.recall != Recall::NotAsked) {
            let has_more = !ranges.is_empty() && self.nodes[node].is_admitted();
            self.allocations.set_recall(id, if has_more { Recall::NotAsked } else { Recall::Exhausted });
            self.dispatcher.wake();
        }
        for (id, GrantedRange { span, fence, .. }) in ranges {
            let Some(job) = self.jobs.get(id) else { continue };
            let key = AttemptKey { job: id, position: span.start, fence };
            if job.is_gang() {
                if self.has_part_in_gang(node, key) {
                    self.leave_gang(key, node, None, false);
                }
                continue;
            }
            let is_unstarted = |range: &TaskRange| {
                range
                    .status
                    .placement()
                    .is_some_and(|placed| (placed.node, placed.fence, placed.started) == (node, fence, false))
            };
            for range in job.tasks().within(span).filter(is_unstarted).collect::<Vec<_>>() {
                self.unplace(id, range, Phase::Waiting);
            }
        }
    }

    /// The node's shard has seen these too, and has set aside what they make unusable.
    fn on_news_of_node(&mut self, id: NodeId, news: Event) {
        let node = self.nodes.edit(id);
        match news {
            Event::Stuck(tasks) => node.record.stuck = tasks,
            Event::Memory(memory) => node.memory = memory,
            Event::LostGpus(lost) => {
                node.lost_gpus = lost.into_iter().filter(|gpu| *gpu < node.record.spec.gpus).collect()
            }
            Event::Health(failure) => node.record.health_failure = failure,
            Event::Unfit(cause) => _ = node.record.drain.get_or_insert(cause),
            Event::Leaving => node.connection.iter_mut().for_each(|connection| connection.is_leaving = true),
            _ => {}
        }
        self.update_availability(id);
    }
}
