//! How an attempt with several nodes ends. The first node to leave has the others stopped, and the task's fate is decided when
//! the last has left, so it never runs again while any of it may be left.

use std::collections::BTreeSet;

use super::Queue;
use super::reports::Loss;
use crate::messages::wire::node::Command;
use crate::messages::wire::runner::StopCause;
use crate::model::ids::{AttemptKey, Fence, JobId, NodeId, Position};
use crate::model::outcome::Outcome;
use crate::model::task_map::{PendingAction, Phase};

impl Queue {
    pub(super) fn is_aboard(&self, node: NodeId, key: AttemptKey) -> bool {
        let gang = self.jobs.get(&key.job).and_then(|job| job.gangs.get(&key.fence));
        gang.is_some_and(|gang| gang.position == key.position && gang.remaining.contains(&node))
    }

    /// The job's attempts that the node is a part of.
    pub(super) fn crews_with(&self, id: JobId, node: NodeId) -> impl Iterator<Item = AttemptKey> {
        let own = self.jobs[&id].gangs.iter().filter(move |(_, gang)| gang.remaining.contains(&node));
        own.map(move |(fence, gang)| AttemptKey { job: id, position: gang.position, fence: *fence })
    }

    /// The node must be aboard. `outcome` is None if it never began its part.
    pub(super) fn leave_crew(
        &mut self,
        id: JobId,
        fence: Fence,
        node: NodeId,
        outcome: Option<Outcome>,
        had_steps: bool,
    ) {
        let name = self.members[&node].record.spec.name.clone();
        self.changed_jobs.insert(id);
        let job = self.job_mut(id);
        job.changed_crews.insert(fence);
        let Some(gang) = job.gangs.get_mut(&fence) else { return };
        let to_stop = if gang.is_ending() { BTreeSet::new() } else { gang.remaining.clone() };
        gang.leave(node, &name, outcome, had_steps);
        let (position, lead, is_last) = (gang.position, gang.lead(), gang.remaining.is_empty());
        // The lead's slot goes with the task.
        if node != lead {
            self.change_holding(id, node, |holding| holding.tasks -= 1);
            self.vacate(id, node, fence);
        }
        to_stop.into_iter().filter(|other| *other != node).for_each(|other| self.disband(id, position, other));
        if is_last {
            self.end_crew(id, fence);
            if node != lead {
                self.forget_if_removed(lead);
            }
        }
    }

    fn disband(&mut self, id: JobId, position: Position, node: NodeId) {
        let spans = std::iter::once(position..position + 1).collect();
        self.command(node, Command::Stop { job: id, spans, cause: StopCause::GangEnded });
    }

    fn end_crew(&mut self, id: JobId, fence: Fence) {
        let (now, job) = (self.now, self.job_mut(id));
        let Some(gang) = job.gangs.remove(&fence) else { return };
        let (position, status) = (gang.position, job.tasks.get(gang.position));
        let Some((status, placed)) = status.and_then(|status| Some((status, status.placement()?))) else {
            return;
        };
        let held = gang.held;
        match gang.outcome(placed.pending == Some(PendingAction::Cancel), now) {
            Some(outcome) => self.end_attempt(id, position, status, placed, outcome, held),
            None => self.unplace(id, position..position + 1, status, Phase::Waiting),
        }
    }

    /// Takes the node out of the job's attempts, other than those kept. Orders to end these may have been lost.
    pub(super) fn take_back_parts(&mut self, id: JobId, node: NodeId, kept: Option<&BTreeSet<Position>>, loss: Loss) {
        for AttemptKey { position, fence, .. } in self.crews_with(id, node).collect::<Vec<_>>() {
            let job = &self.jobs[&id];
            let Some(placed) = job.tasks.get(position).and_then(|status| status.placement()) else { continue };
            if !kept.is_some_and(|kept| kept.contains(&position)) {
                let may_have_run = placed.started || (loss != Loss::Accounted && !job.definition.spec.rerun);
                // One that says nothing of its part was never given it, since the grant went down with a connection.
                let interrupted = loss == Loss::Accounted && node != placed.node;
                if placed.started && node == placed.node {
                    self.record_printed(id, position, None);
                }
                let outcome = may_have_run.then(|| Outcome { interrupted, ..loss.outcome(self.now) });
                self.leave_crew(id, fence, node, outcome, false);
            } else if job.gangs[&fence].is_ending() || placed.pending == Some(PendingAction::Cancel) {
                self.disband(id, position, node);
            }
        }
    }
}
