//! The nodes of one attempt that has several. It ends only when all of them have given it up.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::ids::{NodeId, Position};
use super::outcome::{Outcome, Reason};
use super::time::Timestamp;

/// Its JSON is the stored form.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Crew {
    pub position: Position,
    /// The first is the lead, which runs the job's command.
    pub nodes: Vec<NodeId>,
    /// Those that may still be running some of it.
    pub aboard: BTreeSet<NodeId>,
    /// None if the lead is aboard, or never began.
    command: Option<Outcome>,
    /// What went wrong on another node.
    mishap: Option<Outcome>,
}

impl Crew {
    pub fn new(position: Position, nodes: Vec<NodeId>) -> Self {
        Self { position, aboard: nodes.iter().copied().collect(), nodes, command: None, mishap: None }
    }

    pub fn lead(&self) -> NodeId {
        self.nodes[0]
    }

    /// The nodes that are aboard, other than the lead.
    pub fn followers(&self) -> impl Iterator<Item = NodeId> {
        self.aboard.iter().copied().filter(|node| *node != self.lead())
    }

    pub fn is_breaking_up(&self) -> bool {
        self.aboard.len() < self.nodes.len()
    }

    /// `outcome` is None if the node never began its part.
    pub fn leave(&mut self, node: NodeId, name: &str, outcome: Option<Outcome>) {
        let is_first = !self.is_breaking_up();
        self.aboard.remove(&node);
        if node == self.lead() {
            self.command = outcome;
            return;
        }
        // A lost node is noticed last, long after the command has failed because of it.
        let explains = |outcome: &Outcome| match outcome.reason {
            Some(Reason::NodeLost | Reason::Preempted | Reason::OutOfMemory | Reason::TimeLimit) => true,
            Some(Reason::Cancelled) => false,
            _ => is_first,
        };
        if let Some(outcome) = outcome.filter(explains).filter(|_| self.mishap.is_none()) {
            let error = Some(outcome.error.map_or(format!("on {name}"), |error| format!("on {name}: {error}")));
            // These befall all of its nodes alike.
            let error = error.filter(|_| !matches!(outcome.reason, Some(Reason::TimeLimit | Reason::Preempted)));
            self.mishap = Some(Outcome { error, reason: outcome.reason.or(Some(Reason::Exit)), ..outcome });
        }
    }

    /// Once all have left. None if there was no attempt to speak of.
    pub fn outcome(self, was_cancelled: bool, now: Timestamp) -> Option<Outcome> {
        match (self.command, self.mishap) {
            (Some(command), _) if command.reason.is_none() || was_cancelled => Some(command),
            (Some(command), Some(Outcome { reason, error, interrupted, .. })) => {
                Some(Outcome { reason, error, interrupted, ..command })
            }
            (Some(command), None) if command.reason == Some(Reason::Cancelled) => {
                let error = Some("another of its nodes gave it up".into());
                Some(Outcome { reason: Some(Reason::NodeLost), error, interrupted: true, ..command })
            }
            (None, Some(mishap)) => Some(Outcome { started_at: None, finished_at: now, usage: None, ..mishap }),
            (command, None) => command,
        }
    }
}
