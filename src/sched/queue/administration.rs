//! What admins change while the cluster runs: the policy, caps on users, and what nodes are for.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Queue;
use super::member::Member;
use super::suspicion::Reputation;
use crate::messages::batch::Change;
use crate::messages::shard::ToShard;
use crate::messages::wire::client::NodeAction;
use crate::model::ids::NodeId;
use crate::model::policy::{Limits, Policy, QuotaSubject};
use crate::model::{Invalid, invalid};

impl Queue {
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// Running tasks go on, even if the new policy would not have let them start.
    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        let moves_nodes = (&policy.partitions, &policy.licences) != (&self.policy.partitions, &self.policy.licences);
        self.shares.set_policy(&policy, self.now);
        self.quotas.set_policy(&policy);
        self.policy = policy;
        for node in self.members.keys().copied().filter(|_| moves_nodes).collect::<Vec<_>>() {
            let capacity = self.members[&node].site.capacity.clone();
            self.classify(node);
            if self.members[&node].site.capacity != capacity {
                // Its shard may have placed what the Queue has not heard of, so only the capacity is replaced.
                let capacity = self.members[&node].site.capacity.clone();
                self.tell_shard(node, |link| ToShard::SetCapacity(link, capacity));
            }
        }
        self.reconsider_limits();
    }

    /// Adds to what the user is capped at, or with None lifts the cap.
    pub fn set_cap(&mut self, user: String, more: Option<Limits>) {
        let cap = self.quotas.set_cap(&user, more, &self.policy);
        self.changes.push(Change::Cap(user, cap));
        self.reconsider_limits();
    }

    /// For output that has been pruned.
    pub fn free_output(&mut self, quota_subject: QuotaSubject, bytes: u64) {
        self.quotas.add_output(quota_subject, -(bytes as i64), &self.policy);
        self.review_output_holds();
        self.worth_offering = true;
    }

    fn reconsider_limits(&mut self) {
        self.review_output_holds();
        self.reservations.keys().copied().collect::<Vec<_>>().into_iter().for_each(|node| self.drop_reservation(node));
        self.catch_up();
        let holdings =
            self.prefetching.iter().flat_map(|id| self.jobs[id].prefetched.nodes.iter().map(|node| (*id, *node)));
        holdings.collect::<Vec<_>>().into_iter().for_each(|(id, node)| self.resupply(id, node));
        self.worth_offering = true;
    }

    fn member_named(&self, name: &str) -> Option<&Member> {
        self.by_name.get(name).map(|id| &self.members[id]).filter(|member| !member.record.removed)
    }

    pub fn unknown_node<'a>(&self, names: &'a [String]) -> Option<&'a String> {
        names.iter().find(|name| self.member_named(name).is_none())
    }

    /// All or nothing. The error names the node at fault.
    pub fn change_nodes(&mut self, action: &NodeAction, names: &[String]) -> Result<(), Invalid> {
        let mut nodes = BTreeSet::new();
        for name in names {
            let Some(member) = self.member_named(name) else { invalid!("there is no node named {name}") };
            if *action == NodeAction::Remove && member.link.is_some() {
                invalid!("{name} is connected; stop its agent first, or use `dunlin drain {name}`");
            }
            nodes.insert(member.record.id);
        }
        for &node in &nodes {
            self.changed_nodes.insert(node);
            let member = self.member_mut(node);
            let record = &mut member.record;
            match action {
                NodeAction::Drain { reason } => record.drain = Some(reason.clone()),
                NodeAction::DrainAt(window) => record.window = Some(window.clone()),
                NodeAction::Resume => {
                    (record.drain, record.window, record.bench, member.reputation) =
                        (None, None, None, Reputation::default())
                }
                NodeAction::Remove => {
                    (record.removed, record.drain, record.window, record.reserved_for) = (true, None, None, None)
                }
                NodeAction::Reserve(user) => record.reserved_for = user.clone(),
            }
            self.keep_window(node);
            if matches!(action, NodeAction::Remove | NodeAction::Reserve(_)) {
                self.classify(node);
            }
        }
        self.catch_up();
        for node in nodes {
            self.reconsider(node);
            self.forget_if_removed(node);
        }
        Ok(())
    }

    /// Begins and ends the node's maintenance. Returns whether it did either.
    pub(super) fn keep_window(&mut self, node: NodeId) -> bool {
        let now = self.now;
        let Some(record) = self.members.get_mut(&node).map(|member| &mut member.record) else { return false };
        let has_ended = record.window.take_if(|window| window.until.is_some_and(|until| until <= now)).is_some();
        let begins = record
            .window
            .as_mut()
            .is_some_and(|window| window.from <= now && !std::mem::replace(&mut window.begun, true));
        let expires = record.spec.expires_at.is_some_and(|at| at > now);
        if expires || record.window.as_ref().is_some_and(|window| !window.begun || window.until.is_some()) {
            self.windows.insert(node);
        } else {
            self.windows.remove(&node);
        }
        has_ended || begins
    }

    pub(super) fn keep_windows(&mut self) {
        for node in self.windows.clone() {
            if self.keep_window(node) {
                self.changed_nodes.insert(node);
                self.reconsider(node);
            }
        }
    }
}
