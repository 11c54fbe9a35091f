//! The nodes of one attempt that has several. It ends only when all of them have given it up.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::ids::{NodeId, Position};
use super::named::{self, named_record};
use super::outcome::{Outcome, Reason, Usage};
use super::protocol_2;
use super::time::Timestamp;
use super::usage::Load;

/// Its JSON is the stored form.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct GangAllocation {
    pub position: Position,
    /// The first is the lead, which runs the job's command.
    pub nodes: Vec<NodeId>,
    /// Those that may still be running some of it.
    #[serde(rename = "aboard")]
    pub remaining: BTreeSet<NodeId>,
    /// None if the lead is remaining, or never began.
    command: Option<Outcome>,
    /// What went wrong on another node.
    mishap: Option<Outcome>,
    #[serde(default, deserialize_with = "protocol_2::absent")]
    others: OtherNodes,
    /// What the attempt holds on all of its nodes, which differ if it is exclusive.
    #[serde(default, deserialize_with = "protocol_2::absent")]
    pub held: Option<Load>,
}

named_record!(GangAllocation, named::strict::deserialize);

/// What the nodes other than the lead have reported as they left.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct OtherNodes {
    usage: Usage,
    /// The mishap killed running steps, so the command's success means nothing: a script may ignore the failed step.
    lost_work: bool,
    /// The first node's word on the leftover processes that it had to kill.
    leftovers: Option<String>,
}

impl GangAllocation {
    pub fn new(position: Position, nodes: Vec<NodeId>, held: Load) -> Self {
        Self {
            position,
            remaining: nodes.iter().copied().collect(),
            nodes,
            command: None,
            mishap: None,
            others: OtherNodes::default(),
            held: Some(held),
        }
    }

    pub fn lead(&self) -> NodeId {
        self.nodes[0]
    }

    /// The nodes that are remaining, other than the lead.
    pub fn followers(&self) -> impl Iterator<Item = NodeId> {
        self.remaining.iter().copied().filter(|node| *node != self.lead())
    }

    pub fn is_ending(&self) -> bool {
        self.remaining.len() < self.nodes.len()
    }

    /// `outcome` is None if the node never began its part. `had_steps` says that steps were running there as it was stopped.
    pub fn leave(&mut self, node: NodeId, name: &str, outcome: Option<Outcome>, had_steps: bool) {
        let is_first = !self.is_ending();
        self.remaining.remove(&node);
        if node == self.lead() {
            self.command = outcome;
            return;
        }
        let Some(outcome) = outcome else { return };
        self.others.usage = self.others.usage.plus(outcome.usage.unwrap_or_default());
        let on_node =
            |error: Option<String>| Some(error.map_or(format!("on {name}"), |error| format!("on {name}: {error}")));
        let is_for_memory = matches!(outcome.reason, Some(Reason::OutOfMemory | Reason::Evicted));
        let error = match outcome.reason {
            // It was only told that the task had ended.
            Some(Reason::Cancelled) => {
                if self.others.leftovers.is_none() && outcome.error.is_some() {
                    self.others.leftovers = on_node(outcome.error);
                }
                return;
            }
            // These befall all of the task's nodes alike.
            Some(Reason::TimeLimit | Reason::Preempted) => None,
            // The node has named itself.
            _ if is_for_memory => outcome.error,
            // A lost node is noticed last, long after the command has failed because of it.
            Some(Reason::NodeLost) => on_node(outcome.error),
            _ if is_first => on_node(outcome.error),
            _ => return,
        };
        self.others.lost_work |= had_steps || is_for_memory;
        if self.mishap.is_none() {
            self.mishap = Some(Outcome { error, reason: outcome.reason.or(Some(Reason::Exit)), ..outcome });
        }
    }

    /// Once all have left. None if there was no attempt to speak of.
    pub fn outcome(self, was_cancelled: bool, now: Timestamp) -> Option<Outcome> {
        let Some(command) = self.command else {
            return self.mishap.map(|mishap| Outcome { started_at: None, finished_at: now, usage: None, ..mishap });
        };
        let mut outcome = match self.mishap {
            _ if was_cancelled || (command.reason.is_none() && !self.others.lost_work) => command,
            // The other nodes' ranks fail as a result of this.
            _ if command.reason == Some(Reason::OutOfMemory) => command,
            Some(Outcome { reason, error, interrupted, .. }) => Outcome { reason, error, interrupted, ..command },
            None if command.reason == Some(Reason::Cancelled) => {
                let error = Some("another of its nodes gave it up".into());
                Outcome { reason: Some(Reason::NodeLost), error, interrupted: true, ..command }
            }
            None => command,
        };
        outcome.usage = outcome.usage.map(|usage| usage.plus(self.others.usage));
        if let Some(leftovers) = self.others.leftovers {
            outcome.add_error(leftovers);
        }
        Some(outcome)
    }
}
