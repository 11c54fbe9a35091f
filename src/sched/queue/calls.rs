//! Reaching into tasks that run, and to the hosts that jobs came from.

use std::collections::BTreeMap;

use super::Queue;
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
use crate::model::state::State;
use crate::model::target::Selection;
use crate::model::task_map::Placement;

impl Queue {
    fn placement(&self, id: JobId, index: u32) -> Option<(Position, Placement)> {
        let job = self.jobs.get(&id)?;
        let position = job.definition.spec.array.position_of(index)?;
        Some((position, job.tasks.get(position)?.placement()?))
    }

    /// Those that have not given the attempt up, the lead first.
    fn nodes_of(&self, id: JobId, placed: Placement) -> Vec<NodeId> {
        match self.jobs[&id].gangs.get(&placed.fence) {
            Some(gang) => gang.nodes.iter().copied().filter(|node| gang.remaining.contains(node)).collect(),
            None => vec![placed.node],
        }
    }

    /// None unless the task has been placed.
    pub fn allocation(&self, id: JobId, index: u32) -> Option<Allocation> {
        let (position, placed) = self.placement(id, index)?;
        let (key, definition) = (AttemptKey { job: id, position, fence: placed.fence }, &self.jobs[&id].definition);
        let shares = self.shares_of(key)?;
        Some(Allocation {
            key,
            index,
            attempt: self.attempt(key)?,
            owner: definition.owner.clone(),
            spec: definition.spec.outline(),
            shares,
        })
    }

    /// None if the task has been taken from the attempt.
    pub fn shares_of(&self, key: AttemptKey) -> Option<Vec<Share>> {
        let placed =
            self.jobs.get(&key.job)?.tasks.get(key.position)?.placement().filter(|placed| placed.fence == key.fence)?;
        Some(self.nodes_of(key.job, placed).into_iter().map(|node| self.share(key.job, node, key.fence)).collect())
    }

    /// The attempt's number, unless the task has been taken from it.
    pub fn attempt(&self, key: AttemptKey) -> Option<u32> {
        let status = self.jobs.get(&key.job)?.tasks.get(key.position)?;
        let placed = status.placement().filter(|placed| placed.fence == key.fence)?;
        Some(status.counts.attempts + u32::from(!placed.started))
    }

    pub fn is_requeued(&self, key: AttemptKey) -> bool {
        let status = self.jobs.get(&key.job).and_then(|job| job.tasks.get(key.position));
        status.and_then(|status| status.placement()).is_some_and(Placement::is_requeued)
    }

    pub fn attach(
        &mut self,
        id: JobId,
        attach_id: u64,
        AttachRequest { index, node, purpose }: &AttachRequest,
    ) -> AttachOutcome {
        let Some((position, placed)) = self.placement(id, *index) else {
            let waits = self.jobs.get(&id).is_some_and(|job| !job.has_finished());
            return match waits && (attach_id == MAIN_ATTACH_ID || *purpose != Purpose::Step) {
                true => AttachOutcome::NotYet,
                false => AttachOutcome::Refused(format!("task {id}.{index} is not running")),
            };
        };
        let named = node.as_ref().map_or(Some(placed.node), |name| self.by_name.get(name).copied());
        let is_own = |node: &NodeId| {
            self.jobs[&id].gangs.get(&placed.fence).map_or(*node == placed.node, |gang| gang.remaining.contains(node))
        };
        let Some(host) = named.filter(is_own) else {
            return AttachOutcome::Refused(format!(
                "task {id}.{index} is not running on {}",
                node.as_deref().unwrap_or("its node")
            ));
        };
        if let (Purpose::Input { matters }, spec @ JobSpec { input: Input::Open, .. }) =
            (purpose, &self.jobs[&id].definition.spec)
        {
            let input = if *matters { Input::Taken } else { Input::Nothing };
            let _ = self.revise(id, JobSpec { input, ..spec.clone() }, false);
        }
        let key = AttemptKey { job: id, position, fence: placed.fence };
        self.command(host, Command::Attach(key, Attachment { id: attach_id, purpose: *purpose }));
        AttachOutcome::Sent
    }

    /// Returns how many tasks it was sent to: those that run on a node that is in contact.
    pub fn signal(&mut self, selection: &Selection, signal: TaskSignal) -> u64 {
        let Some(job) = self.jobs.get(&selection.job) else { return 0 };
        let (mut by_node, mut count) = (BTreeMap::<NodeId, Vec<std::ops::Range<Position>>>::new(), 0);
        for (node, range) in job.tasks.placed().filter(|(node, _)| self.members[node].admitted) {
            // One that has just started may not be known to.
            let may_run = range.status.state() == State::Running || job.holding(node).prefetched() == 0;
            let nodes = range.status.placement().map(|placed| self.nodes_of(selection.job, placed)).unwrap_or_default();
            for position in range.span.filter(|position| may_run && selection.contains(*position)) {
                count += 1;
                nodes.iter().for_each(|node| by_node.entry(*node).or_default().push(position..position + 1));
            }
        }
        by_node.values_mut().for_each(|spans| spans.sort_by_key(|span| span.start));
        by_node
            .into_iter()
            .for_each(|(node, spans)| self.command(node, Command::Signal { job: selection.job, spans, signal }));
        count
    }

    /// Those whose input comes from a client.
    pub fn attended_jobs(&self) -> Vec<JobId> {
        let attended = self.jobs.values().filter(|job| job.definition.spec.input != Input::Nothing);
        attended.map(|job| job.definition.id).collect()
    }

    /// Returns whether the node is in contact.
    pub fn send_helper(&mut self, node: &str, user: String, group: Option<String>, ticket: Secret) -> bool {
        let node = self.by_name.get(node).copied().filter(|node| self.members[node].admitted);
        node.map(|node| self.command(node, Command::StartHelper { user, group, ticket })).is_some()
    }
}
