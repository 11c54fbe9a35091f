//! What admins change while the cluster runs: the policy, caps on users, and what nodes are for.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Queue;
use super::parts::nodes::KnownNode;
use crate::messages::batch::Change;
use crate::messages::wire::client::NodeAction;
use crate::model::policy::{Limits, Policy};
use crate::model::{Invalid, invalid};

impl Queue {
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// Running tasks go on, even if the new policy would not have let them start.
    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        let changes_nodes = (&policy.partitions, &policy.licences) != (&self.policy.partitions, &self.policy.licences);
        self.accounting.shares.set_policy(&policy, self.now);
        self.accounting.quotas.set_policy(&policy);
        self.policy = policy;
        if changes_nodes {
            for node in self.nodes.ids() {
                self.classify(node);
                self.describe_to_shard(node);
            }
            self.update_shapes();
        }
        self.apply_new_limits();
    }

    /// Adds to what the user is capped at. None lifts the cap.
    pub fn set_cap(&mut self, user: String, more: Option<Limits>) {
        let cap = self.accounting.quotas.set_cap(&user, more, &self.policy);
        self.outbox.store(Change::Cap(user, cap));
        self.apply_new_limits();
    }

    pub fn unknown_node<'a>(&self, names: &'a [String]) -> Option<&'a String> {
        names.iter().find(|name| self.listed_node(name).is_none())
    }

    /// Changes all of the nodes or none. The error names the node at fault.
    pub fn change_nodes(&mut self, action: &NodeAction, names: &[String]) -> Result<(), Invalid> {
        let mut nodes = BTreeSet::new();
        for name in names {
            let Some(node) = self.listed_node(name) else { invalid!("there is no node named {name}") };
            if *action == NodeAction::Remove && node.connection.is_some() {
                invalid!("{name} is connected; stop its agent first, or use `dunlin drain {name}`");
            }
            nodes.insert(node.record.id);
        }
        for &node in &nodes {
            let record = &mut self.nodes.edit(node).record;
            match action {
                NodeAction::Drain { reason } => record.drain = Some(reason.clone()),
                NodeAction::DrainAt(window) => record.window = Some(window.clone()),
                NodeAction::Resume => {
                    (record.drain, record.window) = (None, None);
                    self.health.clear(node);
                }
                NodeAction::Remove => {
                    record.removed = true;
                    (record.drain, record.window, record.reserved_for) = (None, None, None);
                    self.classify(node);
                }
                NodeAction::Reserve(user) => {
                    record.reserved_for = user.clone();
                    self.classify(node);
                    self.recall_all_on(node);
                }
            }
            self.nodes.follow_maintenance(node, self.now);
        }
        self.settle();
        self.update_shapes();
        for node in nodes {
            self.update_availability(node);
            self.forget_if_removed(node);
        }
        Ok(())
    }

    /// Begins and ends the maintenance whose time has come.
    pub(super) fn follow_maintenance(&mut self) {
        for node in self.nodes.with_deadlines().clone() {
            if self.nodes.follow_maintenance(node, self.now) {
                self.update_availability(node);
            }
        }
    }

    pub(super) fn listed_node(&self, name: &str) -> Option<&KnownNode> {
        self.nodes.named(name).filter(|node| !node.record.removed)
    }

    /// Reservations and prefetched tasks were allowed under the old limits, so they are taken back and decided anew.
    fn apply_new_limits(&mut self) {
        self.review_output_holds();
        self.cancel_reservations(|_, _| true);
        for id in self.allocations.prefetching().values().flatten().copied().collect::<Vec<_>>() {
            self.recall(id, u32::MAX);
        }
        self.dispatcher.wake();
    }
}
