//! Nodes joining and leaving, and whether they take work.
//!
//! A node's tasks are taken back only when it says that it no longer runs them, or when its lease has surely ended.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Queue;
use super::inventory::Loss;
use super::parts::allocations::Recall;
use super::parts::job::Job;
use super::parts::nodes::KnownNode;
use super::parts::shapes::Shapes;
use crate::messages::batch::Change;
use crate::messages::negotiator::ToShard;
use crate::messages::node::{Link, Refusal};
use crate::messages::wire::hello::Join;
use crate::messages::wire::node::Command;
use crate::model::ids::{Digest, JobId, LinkId, NodeId};
use crate::model::memory::MemoryUse;
use crate::model::need::Amount;
use crate::model::node::{Avoided, NodeRecord, Presence};

impl Queue {
    /// Returns the link that this one replaces. `token` is None for the server's own user. The node gets work once its
    /// inventory has arrived.
    pub fn join(&mut self, link: Link, join: Join, token: Option<Digest>) -> Result<Option<LinkId>, Refusal> {
        let known = self.nodes.named(&join.spec.name);
        if let Some(refusal) = known.and_then(|known| self.refusal_of_name(known, &join, token)) {
            return Err(refusal);
        }
        let replaced = known.and_then(|known| known.connection.as_ref()).map(|old| old.link.id);
        let has_changed = known.is_none_or(|known| known.record.removed || known.record.spec != join.spec);
        let id = match known {
            Some(known) => known.record.id,
            None => self.enrol(&join),
        };
        if let Some(old) = replaced {
            self.disconnect(old);
        }
        let record = &mut self.nodes.edit(id).record;
        record.spec = join.spec;
        record.key = join.key.digest();
        record.lock_id = join.lock_id;
        record.token = token;
        record.lease = record.lease.max(self.settings.lease);
        record.removed = false;
        record.stuck.clear();
        self.nodes.connect(id, link, join.instance);
        if has_changed {
            self.classify(id);
        }
        Ok(replaced)
    }

    /// The node keeps its tasks until it comes back or its lease ends.
    pub fn disconnect(&mut self, link: LinkId) {
        if let Some(node) = self.unlink(link) {
            self.nodes.start_absence(node, self.now);
        }
    }

    /// The connected nodes that joined with this token.
    pub fn links_with(&self, token: Digest) -> Vec<LinkId> {
        let nodes = self.nodes.iter().filter(|node| node.record.token == Some(token));
        nodes.filter_map(|node| Some(node.connection.as_ref()?.link.id)).collect()
    }

    /// For a server that is stopping: lets tasks go on without it for longer than usual.
    pub fn extend_leases(&mut self, lease: Duration) {
        self.accounting.shares.save_all();
        for node in self.nodes.ids() {
            if self.nodes[node].connection.is_some() {
                let record = &mut self.nodes.edit(node).record;
                record.lease = record.lease.max(lease);
                self.command(node, Command::Extend(lease));
            }
        }
    }

    pub(super) fn restore_node(&mut self, record: NodeRecord) {
        let (id, is_gone, bench) = (record.id, record.presence == Presence::Gone, record.bench.clone());
        self.nodes.insert(NodeRecord { stuck: Vec::new(), ..record });
        self.classify(id);
        if let Some(reason) = bench {
            self.health.bench(id, reason);
        }
        if !is_gone {
            self.nodes.start_absence(id, self.now);
        }
    }

    /// To be called after a change in what a node is, or is for.
    pub(super) fn classify(&mut self, id: NodeId) {
        let growth = self.nodes.edit(id).classify(&self.policy, self.settings.shared);
        self.accounting.shares.resize_cluster(growth);
        self.shapes.node_changed(id);
        self.nodes.follow_maintenance(id, self.now);
        for user in &self.nodes[id].class.reserved_for {
            if self.shapes.note_own_nodes(user) {
                let own: Vec<JobId> =
                    self.jobs.iter().filter(|job| job.definition.owner == *user).map(Job::id).collect();
                own.into_iter().for_each(|job| self.jobs.mark_for_new_shape(job));
            }
        }
    }

    /// Tells the node's shard if the node has opened or closed, or has a new deadline.
    pub(super) fn update_availability(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let told = node.connection.as_ref().and_then(|connection| connection.admitted);
        if told.is_some_and(|told| told != node.availability()) {
            self.describe_to_shard(id);
            self.reservations.forget_failed_searches();
        }
    }

    pub(super) fn describe_to_shard(&mut self, id: NodeId) {
        let node = self.nodes.edit(id);
        let (capacity, availability) = (node.capacity().clone(), node.availability());
        if let Some(connection) = node.connection.as_mut().filter(|connection| connection.admitted.is_some()) {
            connection.admitted = Some(availability);
            let Link { id, shard } = connection.link;
            self.outbox.tell_shard(shard, ToShard::UpdateNode(id, capacity, availability));
        }
    }

    /// Acts on what black-hole detection has decided.
    pub(super) fn apply_health_changes(&mut self) {
        let changes = self.health.take_changes();
        for id in changes.nodes {
            if self.nodes.get(id).is_some() {
                let node = self.nodes.edit(id);
                node.record.bench = self.health.bench_reason(id).cloned();
                node.is_trusted = self.health.may_get_work(id);
                self.update_availability(id);
            }
        }
        for job in changes.jobs {
            let named = |(node, cause): (NodeId, &str)| {
                Some(Avoided { node: self.nodes.get(node)?.name().into(), cause: cause.into() })
            };
            self.outbox.store(Change::Avoids { job, nodes: self.health.exclusions(job).filter_map(named).collect() });
            self.reshape(job);
        }
    }

    pub(super) fn age_health(&mut self) {
        let has_node = |job| self.nodes.iter().any(|node| is_usable(node, &self.jobs[job], &self.shapes));
        self.health.tick(|node| self.allocations.is_idle(node), has_node);
    }

    pub(super) fn expire_leases(&mut self) {
        for node in self.nodes.expire_leases() {
            // A removed node is forgotten with the last gang that it shared with another of these.
            if self.nodes.get(node).is_some() {
                self.lose(node, Loss::Lease);
            }
        }
    }

    pub(super) fn on_goodbye(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let loss = if node.has_restarted() { Loss::Restart } else { Loss::Accounted };
        if let Some(connection) = &node.connection {
            self.unlink(connection.link.id);
        }
        self.lose(id, loss);
    }

    pub(super) fn forget_if_removed(&mut self, node: NodeId) {
        if self.nodes.get(node).is_some_and(|known| known.record.removed) && self.allocations.is_idle(node) {
            self.nodes.forget(node);
            self.allocations.forget_node(node);
            self.health.clear(node);
        }
    }

    /// Why this caller may not take the name of a known node, if it may not.
    fn refusal_of_name(&self, known: &KnownNode, join: &Join, token: Option<Digest>) -> Option<Refusal> {
        let (name, record) = (known.name(), &known.record);
        let has_same_key = record.key == join.key.digest();
        let is_same_node = has_same_key && record.lock_id == join.lock_id;
        if known.connection.as_ref().is_some_and(|old| !is_same_node || old.instance != join.instance) {
            let message = format!("a node named {name} is connected already; choose another with --name");
            // With the same key this may be a restart, which has overtaken the end of the old connection.
            return Some(Refusal { message, passing: has_same_key });
        }
        let is_stranger = !has_same_key && token.is_some() && record.token != token;
        if self.settings.shared && is_stranger && !record.removed {
            let message =
                format!("{name} is another node's name; if that one is gone for good, `dunlin remove {name}`");
            return Some(Refusal { message, passing: false });
        }
        if !is_same_node && !self.allocations.is_idle(record.id) {
            let message = format!("another node named {name} may still be running tasks; its lease must end first");
            return Some(Refusal { message, passing: true });
        }
        None
    }

    fn enrol(&mut self, join: &Join) -> NodeId {
        let id = self.outbox.new_node_id();
        self.nodes.insert(NodeRecord {
            id,
            spec: join.spec.clone(),
            key: join.key.digest(),
            token: None,
            window: None,
            reserved_for: None,
            instance: join.instance,
            lock_id: join.lock_id,
            lease: Duration::ZERO,
            health_failure: None,
            bench: None,
            presence: Presence::Away,
            since: self.now,
            drain: None,
            removed: false,
            used: Amount::default(),
            stuck: Vec::new(),
        });
        id
    }

    fn unlink(&mut self, link: LinkId) -> Option<NodeId> {
        let (node, connection) = self.nodes.disconnect(link)?;
        self.outbox.tell_shard(connection.link.shard, ToShard::RemoveNode(link));
        self.cancel_reservations(|_, reservation| reservation.nodes.contains_key(&link));
        for id in self.allocations.run_queues_on(node) {
            self.allocations.set_recall(id, Recall::Exhausted);
        }
        // The node forgets them with its connection.
        self.accounting.forget_output_holds_on(node);
        Some(node)
    }

    fn lose(&mut self, id: NodeId, loss: Loss) {
        self.take_back(id, &BTreeMap::new(), loss);
        let node = self.nodes.edit(id);
        node.record.stuck.clear();
        (node.memory, node.lost_gpus, node.withheld) = (MemoryUse::default(), Vec::new(), Amount::default());
        self.nodes.set_presence(id, Presence::Gone, self.now);
        self.forget_if_removed(id);
    }
}

/// Whether the node is open, and could run the job's tasks if it were empty.
pub(super) fn is_usable(node: &KnownNode, job: &Job, shapes: &Shapes) -> bool {
    node.is_open() && node.could_run(&shapes[job.pending.shape()].shape)
}
