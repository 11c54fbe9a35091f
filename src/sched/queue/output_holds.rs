//! Jobs at a limit on captured output. Their output waits on the nodes until a prune or a higher limit makes room.

use std::collections::BTreeSet;

use super::Queue;
use crate::messages::wire::node::Command;
use crate::model::ids::{JobId, NodeId};
use crate::model::policy::{Measure, Scope};

impl Queue {
    /// After the node has sent output of the job.
    pub(super) fn hold_output_at_limit(&mut self, id: JobId, node: NodeId) {
        let draws = &self.jobs[&id].draws;
        if self.quotas.would_exceed(draws, Measure::Output, 0).is_some() && self.output_holds.insert((id, node)) {
            self.command(
                node,
                Command::HoldOutput { job: id, limit: Some(self.quotas.lowest(draws, Measure::Output)) },
            );
            self.recall(id, node, u32::MAX);
        }
    }

    /// After a prune, a change of limits, or a job's end. Each node hears of its job's limit again, or that there is room.
    pub(super) fn review_output_holds(&mut self) {
        for (id, node) in std::mem::take(&mut self.output_holds) {
            if !self.members.contains_key(&node) {
                continue;
            }
            if self.jobs.contains_key(&id) {
                self.hold_output_at_limit(id, node);
            }
            if !self.output_holds.contains(&(id, node)) {
                self.command(node, Command::HoldOutput { job: id, limit: None });
            }
        }
    }

    pub fn jobs_with_held_output(&self) -> BTreeSet<JobId> {
        self.output_holds.iter().map(|(id, _)| *id).collect()
    }

    /// The limit that the job's output waits for, and how far it is used in words.
    pub fn output_hold_of(&self, id: JobId) -> Option<(Scope, String)> {
        self.output_holds.range((id, NodeId(0))..).next().filter(|(held, _)| *held == id)?;
        let shortage = self.quotas.output_shortage(&self.jobs.get(&id)?.draws)?;
        Some((self.quotas.scope(shortage).clone(), self.quotas.describe(shortage)))
    }

    /// Every limit on output that is reached, in the same form.
    pub fn output_limits_reached(&self) -> Vec<(Scope, String)> {
        let reached = self.quotas.reached(Measure::Output);
        reached.map(|shortage| (self.quotas.scope(shortage).clone(), self.quotas.describe(shortage))).collect()
    }
}
