//! Nodes joining, leaving and being drained.
//!
//! A node's tasks are taken back only when it says that it no longer runs them, or when its lease has surely ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Queue;
use super::reports::Loss;
use super::suspicion::Reputation;
use crate::messages::client::NodeAction;
use crate::messages::hello::Join;
use crate::messages::node::Command;
use crate::messages::shard::ToShard;
use crate::model::ids::{JobId, LinkId, NodeId};
use crate::model::node::{NodeRecord, Presence, StuckTask};
use crate::model::resources::Resources;
use crate::model::time::Timestamp;

/// Leases are counted in ticks, so that only time in which the server was running counts.
pub const TICK: Duration = Duration::from_secs(1);

pub struct Member {
    pub record: NodeRecord,
    pub link: Option<Link>,
    /// Its inventory has arrived on this link, and its shard knows it.
    pub admitted: bool,
    /// The Agent on this link is not the one that was last admitted.
    pub restarted: bool,
    instance: i64,
    leaving: bool,
    pub reputation: Reputation,
    /// Those with a holding here.
    pub jobs: BTreeSet<JobId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    pub id: LinkId,
    pub shard: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    pub message: String,
    /// The same call may succeed later.
    pub passing: bool,
}

impl Member {
    fn new(record: NodeRecord) -> Self {
        let (instance, reputation, jobs) = (record.instance, Reputation::default(), BTreeSet::new());
        Self { record, link: None, admitted: false, restarted: false, instance, leaving: false, reputation, jobs }
    }

    pub fn is_open(&self) -> bool {
        self.admitted && !self.leaving && !self.record.is_drained() && self.reputation.may_get_work()
    }

    pub fn was_lost(&self) -> bool {
        self.record.presence == Presence::Gone
    }

    /// Stuck processes can put a node over its capacity until it has given up slots.
    pub fn takes_work(&self) -> bool {
        self.is_open() && self.record.spec.capacity.covers(self.record.used)
    }

    /// What its shard needs to know of it.
    pub fn introduction(&self) -> Option<(usize, ToShard)> {
        let link = self.link.filter(|_| self.admitted)?;
        let (capacity, used) = (self.record.spec.capacity, self.record.used);
        Some((link.shard, ToShard::AddNode { link: link.id, capacity, used, open: self.is_open() }))
    }
}

impl Queue {
    /// Returns the link that this one replaces.
    pub fn join(&mut self, link: Link, join: Join, now: Timestamp) -> Result<Option<LinkId>, Refusal> {
        let Join { spec, key, instance, seat } = join;
        let (key, name) = (key.digest(), &spec.name);
        let known = self.by_name.get(name).map(|id| &self.members[id]);
        if let Some(member) = known {
            let same_node = (member.record.key, member.record.seat) == (key, seat);
            if member.link.is_some() && !(same_node && member.instance == instance) {
                let message = format!("a node named {name} is connected already; choose another with --name");
                // With the same key this may be a restart, which has overtaken the end of the old connection.
                return Err(Refusal { message, passing: member.record.key == key });
            }
            if !same_node && !member.jobs.is_empty() {
                let message = format!("another node named {name} may still be running tasks; its lease must end first");
                return Err(Refusal { message, passing: true });
            }
        }
        let replaced = known.and_then(|member| member.link).map(|old| old.id);
        let id = known.map(|member| member.record.id).unwrap_or_else(|| {
            self.counters.node += 1;
            NodeId(self.counters.node)
        });
        replaced.into_iter().for_each(|old| self.disconnect(old, now));
        self.by_name.insert(name.clone(), id);
        self.by_link.insert(link.id, id);
        self.away.remove(&id);
        self.changed_nodes.insert(id);
        if self.members.contains_key(&id) {
            self.on_stuck(id, Vec::new());
        }
        let member = self.members.entry(id).or_insert_with(|| {
            Member::new(NodeRecord {
                id,
                spec: spec.clone(),
                key,
                instance,
                seat,
                lease: Duration::ZERO,
                ailment: None,
                bench: None,
                presence: Presence::Away,
                since: now,
                drain: None,
                removed: false,
                used: Resources::default(),
                stuck: Vec::new(),
            })
        });
        (member.record.seat, member.record.lease) = (seat, member.record.lease.max(self.settings.lease));
        let capacity = spec.capacity;
        let shrunk = !capacity.covers(member.record.spec.capacity);
        (member.record.spec, member.record.key, member.record.removed) = (spec, key, false);
        (member.link, member.instance, member.leaving) = (Some(link), instance, false);
        member.restarted = member.record.instance != instance;
        self.ready.add_capacity(capacity);
        if shrunk {
            self.recount_capacities();
        }
        Ok(replaced)
    }

    pub fn disconnect(&mut self, link: LinkId, now: Timestamp) {
        let Some(node) = self.unlink(link) else { return };
        self.start_absence(node, now);
        for id in self.members[&node].jobs.clone() {
            self.change_holding(id, node, |holding| holding.silent = true);
            self.release_slots(id, node, u32::MAX);
            self.settle(id);
        }
    }

    pub fn needs_ticks(&self) -> bool {
        !(self.away.is_empty() && self.recalls.is_empty() && self.avoiding.is_empty() && self.on_trial.is_empty())
    }

    /// To be called no sooner than [`TICK`] after the last call.
    pub fn tick(&mut self, now: Timestamp) {
        self.age_recalls();
        self.age_suspicions();
        self.away.values_mut().for_each(|ticks| *ticks -= 1);
        let expired: Vec<NodeId> = self.away.extract_if(.., |_, ticks| *ticks == 0).map(|(node, _)| node).collect();
        expired.into_iter().for_each(|node| self.lose(node, Loss::Lease, now));
    }

    /// For a server that is stopping: lets tasks go on for longer than usual without it.
    pub fn extend_leases(&mut self, lease: Duration) {
        for node in self.by_link.values().copied().collect::<BTreeSet<_>>() {
            let record = &mut self.member_mut(node).record;
            record.lease = record.lease.max(lease);
            self.changed_nodes.insert(node);
            self.command(node, Command::Extend(lease));
        }
    }

    /// All or nothing. The error names the node at fault.
    pub fn change_nodes(&mut self, action: &NodeAction, names: &[String]) -> Result<(), String> {
        let mut nodes = BTreeSet::new();
        for name in names {
            let member = self.by_name.get(name).map(|id| &self.members[id]).filter(|member| !member.record.removed);
            let member = member.ok_or_else(|| format!("there is no node named {name}"))?;
            if *action == NodeAction::Remove && member.link.is_some() {
                return Err(format!("{name} is connected; stop its agent first, or use `dunlin drain {name}`"));
            }
            nodes.insert(member.record.id);
        }
        for node in nodes {
            self.changed_nodes.insert(node);
            let Member { record, reputation, .. } = self.member_mut(node);
            match action {
                NodeAction::Drain { reason } => record.drain = Some(reason.clone()),
                NodeAction::Resume => (record.drain, record.bench, *reputation) = (None, None, Reputation::default()),
                NodeAction::Remove => (record.removed, record.drain) = (true, None),
            }
            self.reconsider(node);
            self.forget_if_removed(node);
        }
        if *action == NodeAction::Remove {
            self.recount_capacities();
        }
        Ok(())
    }

    pub(super) fn restore_node(&mut self, record: NodeRecord, now: Timestamp) {
        let (id, gone) = (record.id, record.presence == Presence::Gone);
        if !record.removed {
            self.ready.add_capacity(record.spec.capacity);
        }
        self.by_name.insert(record.spec.name.clone(), id);
        let bench = record.bench.clone();
        self.members.insert(id, Member::new(NodeRecord { used: Resources::default(), stuck: Vec::new(), ..record }));
        bench.into_iter().for_each(|reason| self.bench(id, reason));
        if !gone {
            self.start_absence(id, now);
        }
    }

    pub(super) fn admit(&mut self, node: NodeId, now: Timestamp) {
        self.set_presence(node, Presence::Present, now);
        let lease = self.settings.lease;
        let member = self.member_mut(node);
        // The node gave up any longer lease before it sent its inventory.
        (member.admitted, member.record.instance, member.record.lease) = (true, member.instance, lease);
        let introduction = member.introduction();
        self.to_shards.extend(introduction);
    }

    pub(super) fn on_leaving(&mut self, node: NodeId) {
        self.member_mut(node).leaving = true;
        self.reconsider(node);
    }

    pub(super) fn on_goodbye(&mut self, node: NodeId, vacated: BTreeSet<JobId>, now: Timestamp) {
        let member = &self.members[&node];
        let loss = if member.restarted && !member.admitted { Loss::Restart } else { Loss::Accounted };
        if let Some(link) = member.link {
            self.unlink(link.id);
        }
        self.lose(node, loss, now);
        vacated.into_iter().for_each(|id| self.settle(id));
    }

    pub(super) fn on_health(&mut self, node: NodeId, ailment: Option<String>) {
        if self.members[&node].record.ailment != ailment {
            self.member_mut(node).record.ailment = ailment;
            self.changed_nodes.insert(node);
            self.reconsider(node);
        }
    }

    pub(super) fn on_stuck(&mut self, node: NodeId, tasks: Vec<StuckTask>) {
        let record = &mut self.member_mut(node).record;
        let old = record.held_by_stuck();
        record.stuck = tasks;
        let new = record.held_by_stuck();
        record.used = record.used.plus(new).minus(old);
        self.changed_nodes.insert(node);
        if new != old {
            self.tell_shard(node, |link| ToShard::Charge(link, new));
            self.tell_shard(node, |link| ToShard::Release(link, old));
            self.reconsider(node);
        }
    }

    pub(super) fn tell_shard(&mut self, node: NodeId, message: impl FnOnce(LinkId) -> ToShard) {
        let member = &self.members[&node];
        if let Some(link) = member.link.filter(|_| member.admitted) {
            self.to_shards.push((link.shard, message(link.id)));
        }
    }

    pub(super) fn tell_whether_open(&mut self, node: NodeId) {
        let open = self.members[&node].is_open();
        self.tell_shard(node, |link| ToShard::SetOpen(link, open));
    }

    /// After a change in whether the node takes work.
    fn reconsider(&mut self, node: NodeId) {
        self.tell_whether_open(node);
        self.members[&node].jobs.clone().into_iter().for_each(|id| self.resupply(id, node));
    }

    fn unlink(&mut self, link: LinkId) -> Option<NodeId> {
        let node = self.by_link.remove(&link)?;
        self.tell_shard(node, ToShard::RemoveNode);
        let member = self.member_mut(node);
        (member.link, member.admitted) = (None, false);
        Some(node)
    }

    /// The node's lease began before now, so it ends within one lease from now. The margin covers the first, partial
    /// tick, clocks that run at different rates, and the time that a freeze takes.
    fn start_absence(&mut self, node: NodeId, now: Timestamp) {
        let lease = self.members[&node].record.lease;
        let wait = lease + lease / 10;
        self.away.insert(node, wait.div_duration_f64(TICK).ceil() as u32 + 2);
        self.set_presence(node, Presence::Away, now);
    }

    fn lose(&mut self, node: NodeId, loss: Loss, now: Timestamp) {
        let jobs = self.take_back(node, &BTreeMap::new(), loss, now);
        self.on_stuck(node, Vec::new());
        self.set_presence(node, Presence::Gone, now);
        jobs.into_iter().for_each(|id| self.settle(id));
        self.forget_if_removed(node);
    }

    fn forget_if_removed(&mut self, node: NodeId) {
        let member = &self.members[&node];
        if member.record.removed && member.jobs.is_empty() {
            self.by_name.remove(&member.record.spec.name);
            self.members.remove(&node);
            self.away.remove(&node);
        }
    }

    fn set_presence(&mut self, node: NodeId, presence: Presence, now: Timestamp) {
        let record = &mut self.member_mut(node).record;
        if record.presence != presence {
            (record.presence, record.since) = (presence, now);
        }
        self.changed_nodes.insert(node);
    }

    fn recount_capacities(&mut self) {
        let kept = self.members.values().map(|member| &member.record).filter(|record| !record.removed);
        self.ready.set_capacities(kept.map(|record| record.spec.capacity).collect());
    }
}
