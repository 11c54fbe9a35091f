//! Reaching into tasks that run, and to the hosts that jobs came from.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Queue;
use super::parts::job::Job;
use crate::messages::queue::AttachOutcome;
use crate::messages::wire::client::Allocation;
use crate::messages::wire::hello::Secret;
use crate::messages::wire::node::Command;
use crate::messages::wire::runner::Attachment;
use crate::messages::wire::tunnel::{AttachRequest, MAIN_ATTACH_ID, Purpose};
use crate::model::ids::{AttemptKey, JobId, NodeId, Position};
use crate::model::resources::Share;
use crate::model::signal::TaskSignal;
use crate::model::spec::{Input, JobSpec};
use crate::model::target::Selection;
use crate::model::task_map::Placement;

impl Queue {
    /// None unless the task has been placed.
    pub fn allocation(&self, id: JobId, index: u32) -> Option<Allocation> {
        let ((key, _), definition) = (self.attempt_at(id, index)?, &self.jobs[id].definition);
        let (attempt, shares) = (self.attempt(key)?, self.shares_of(key)?);
        Some(Allocation {
            key,
            index,
            attempt,
            owner: definition.owner.clone(),
            spec: definition.spec.outline(),
            shares,
        })
    }

    /// What the attempt holds on each of its nodes. None if the task has been taken from it.
    pub fn shares_of(&self, key: AttemptKey) -> Option<Vec<Share>> {
        let job = self.jobs.get(key.job)?;
        let (_, placed) = job.attempt(key)?;
        let share = |node| self.share_of(self.allocations.run_queue_of(node, key.job, key.fence)?);
        job.nodes_of(placed).into_iter().map(share).collect()
    }

    /// The attempt's number, unless the task has been taken from it.
    pub fn attempt(&self, key: AttemptKey) -> Option<u32> {
        let (status, placed) = self.jobs.get(key.job)?.attempt(key)?;
        Some(status.counts.attempts + u32::from(!placed.started))
    }

    pub fn is_requeued(&self, key: AttemptKey) -> bool {
        let status = self.jobs.get(key.job).and_then(|job| job.tasks().get(key.position));
        status.and_then(|status| status.placement()).is_some_and(Placement::is_requeued)
    }

    /// Has the task's node start a helper, which then connects to the client that waits under this id.
    pub fn attach(
        &mut self,
        id: JobId,
        attach_id: u64,
        AttachRequest { index, node, purpose }: &AttachRequest,
    ) -> AttachOutcome {
        let Some((key, placed)) = self.attempt_at(id, *index) else {
            let may_start = self.jobs.get(id).is_some_and(|job| !job.has_finished());
            if may_start && (attach_id == MAIN_ATTACH_ID || *purpose != Purpose::Step) {
                return AttachOutcome::NotYet;
            }
            return AttachOutcome::Refused(format!("task {id}.{index} is not running"));
        };
        let job = &self.jobs[id];
        let named = node.as_ref().map_or(Some(placed.node), |name| Some(self.nodes.named(name)?.record.id));
        let Some(host) = named.filter(|node| job.nodes_of(placed).contains(node)) else {
            let name = node.as_deref().unwrap_or("its node");
            return AttachOutcome::Refused(format!("task {id}.{index} is not running on {name}"));
        };
        if let (Purpose::Input { matters }, Input::Open) = (purpose, job.spec().input) {
            let input = if *matters { Input::Taken } else { Input::Nothing };
            self.amend(id, JobSpec { input, ..job.spec().clone() });
            self.settle();
        }
        self.command(host, Command::Attach(key, Attachment { id: attach_id, purpose: *purpose }));
        AttachOutcome::Sent
    }

    /// Returns how many tasks the signal was sent to: those that run on a node that is in contact.
    pub fn signal(&mut self, selection: &Selection, signal: TaskSignal) -> u64 {
        let Some(job) = self.jobs.get(selection.job) else { return 0 };
        let mut by_node: BTreeMap<NodeId, Vec<Range<Position>>> = BTreeMap::new();
        let mut count = 0;
        for (_, range) in job.tasks().placed().filter(|(node, _)| self.nodes[*node].is_admitted()) {
            let Some(placed) = range.status.placement().filter(|placed| self.may_be_running(job, *placed)) else {
                continue;
            };
            for position in range.span.filter(|position| selection.contains(*position)) {
                count += 1;
                for node in job.nodes_of(placed) {
                    by_node.entry(node).or_default().push(position..position + 1);
                }
            }
        }
        for (node, mut spans) in by_node {
            spans.sort_by_key(|span| span.start);
            self.command(node, Command::Signal { job: selection.job, spans, signal });
        }
        count
    }

    /// The jobs whose input comes from a client.
    pub fn attended_jobs(&self) -> Vec<JobId> {
        self.jobs.iter().filter(|job| job.spec().input != Input::Nothing).map(Job::id).collect()
    }

    /// Returns whether the node is in contact.
    pub fn send_helper(&mut self, node: &str, user: String, group: Option<String>, ticket: Secret) -> bool {
        let Some(node) = self.nodes.named(node).filter(|node| node.is_admitted()) else { return false };
        self.command(node.record.id, Command::StartHelper { user, group, ticket });
        true
    }

    fn attempt_at(&self, id: JobId, index: u32) -> Option<(AttemptKey, Placement)> {
        let job = self.jobs.get(id)?;
        let position = job.spec().array.position_of(index)?;
        let placed = job.tasks().get(position)?.placement()?;
        Some((AttemptKey { job: id, position, fence: placed.fence }, placed))
    }

    /// A task that has a slot may have started without word of it yet.
    fn may_be_running(&self, job: &Job, placed: Placement) -> bool {
        let run_queue = self.allocations.run_queue_of(placed.node, job.id(), placed.fence);
        placed.started || run_queue.and_then(|id| self.allocations.get(id)).is_none_or(|queue| queue.prefetched() == 0)
    }
}
