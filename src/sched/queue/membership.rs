//! Nodes joining and leaving.
//!
//! A node's tasks are taken back only when it says that it no longer runs them, or when its lease has surely ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Queue;
use super::member::Member;
use super::reports::Loss;
use crate::messages::node::{Link, Refusal};
use crate::messages::shard::{Door, ToShard};
use crate::messages::wire::hello::Join;
use crate::messages::wire::node::Command;
use crate::model::ids::{Digest, JobId, LinkId, NodeId};
use crate::model::need::Amount;
use crate::model::node::{NodeRecord, Presence, StuckTask};

/// Leases are counted in ticks, so that only time in which the server was running counts.
pub const TICK: Duration = Duration::from_secs(1);

impl Queue {
    /// Returns the link that this one replaces. `token` is None for the server's own user.
    pub fn join(&mut self, link: Link, join: Join, token: Option<Digest>) -> Result<Option<LinkId>, Refusal> {
        let Join { spec, key, instance, lock_id } = join;
        let (key, name) = (key.digest(), &spec.name);
        let known = self.by_name.get(name).map(|id| &self.members[id]);
        if let Some(member) = known {
            let same_node = (member.record.key, member.record.lock_id) == (key, lock_id);
            if member.link.is_some() && !(same_node && member.instance == instance) {
                let message = format!("a node named {name} is connected already; choose another with --name");
                // With the same key this may be a restart, which has overtaken the end of the old connection.
                return Err(Refusal { message, passing: member.record.key == key });
            }
            let is_stranger = member.record.key != key && token.is_some() && member.record.token != token;
            if self.settings.shared && is_stranger && !member.record.removed {
                let message =
                    format!("{name} is another node's name; if that one is gone for good, `dunlin remove {name}`");
                return Err(Refusal { message, passing: false });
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
        replaced.into_iter().for_each(|old| self.disconnect(old));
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
                token,
                window: None,
                reserved_for: None,
                instance,
                lock_id,
                lease: Duration::ZERO,
                health_failure: None,
                bench: None,
                presence: Presence::Away,
                since: self.now,
                drain: None,
                removed: false,
                used: Amount::default(),
                stuck: Vec::new(),
            })
        });
        (member.record.lock_id, member.record.lease) = (lock_id, member.record.lease.max(self.settings.lease));
        let has_changed = member.class == 0 || member.record.removed || member.record.spec != spec;
        member.record.token = token;
        (member.record.spec, member.record.key, member.record.removed) = (spec, key, false);
        (member.link, member.instance, member.leaving) = (Some(link), instance, false);
        member.restarted = member.record.instance != instance;
        if has_changed {
            self.classify(id);
        }
        Ok(replaced)
    }

    /// After a change in what the node is, or is for.
    pub(super) fn classify(&mut self, node: NodeId) {
        let (policy, shared) = (self.policy.clone(), self.settings.shared);
        let member = self.member_mut(node);
        let old = member.size;
        member.classify(&policy, shared);
        let (new, guests) = (member.size, member.guests.clone());
        self.shares.resize_cluster(new.plus(old.times(-1.0)));
        self.shapes.node_changed(node);
        self.keep_window(node);
        for guest in guests.into_iter().filter(|guest| self.shapes.add_guest(guest)) {
            self.misshapen.extend(self.jobs.iter().filter(|(_, job)| job.definition.owner == guest).map(|(id, _)| id));
        }
    }

    /// The connected nodes that joined with this token.
    pub fn links_with(&self, token: Digest) -> Vec<LinkId> {
        let members = self.members.values().filter(|member| member.record.token == Some(token));
        members.filter_map(|member| Some(member.link?.id)).collect()
    }

    pub fn disconnect(&mut self, link: LinkId) {
        let Some(node) = self.unlink(link) else { return };
        self.start_absence(node);
        for id in self.members[&node].jobs.clone() {
            self.change_holding(id, node, |holding| holding.silent = true);
            self.release_slots(id, node, u32::MAX);
            self.settle(id);
        }
    }

    pub fn needs_ticks(&self) -> bool {
        let is_quiet =
            self.away.is_empty() && self.recalls.is_empty() && self.avoiding.is_empty() && self.on_trial.is_empty();
        !is_quiet
            || !self.windows.is_empty()
            || !self.successions.is_empty()
            || !self.precedents.is_empty()
            || self.shares.needs_ticks()
            || self.graph.needs_ticks()
    }

    /// To be called no sooner than [`TICK`] after the last call.
    pub fn tick(&mut self) {
        self.shares.tick(self.now);
        self.keep_windows();
        self.end_deferrals();
        self.age_reservations();
        // Planning may have run out of effort, and maintenance that nears may have ruled a waiting job out.
        self.worth_offering |= !self.preemptible.is_empty() || !self.windows.is_empty();
        self.age_recalls();
        self.age_successions();
        self.age_precedents();
        self.age_suspicions();
        self.away.values_mut().for_each(|ticks| *ticks -= 1);
        for node in Vec::from_iter(self.away.iter().filter(|(_, ticks)| **ticks == 0).map(|(node, _)| *node)) {
            // One that was removed is forgotten with the last task that it shared with another of these.
            if self.away.remove(&node).is_some() {
                self.lose(node, Loss::Lease);
            }
        }
    }

    /// For a server that is stopping: lets tasks go on for longer than usual without it.
    pub fn extend_leases(&mut self, lease: Duration) {
        self.shares.save_all();
        for node in self.by_link.values().copied().collect::<BTreeSet<_>>() {
            let record = &mut self.member_mut(node).record;
            record.lease = record.lease.max(lease);
            self.changed_nodes.insert(node);
            self.command(node, Command::Extend(lease));
        }
    }

    pub(super) fn restore_node(&mut self, record: NodeRecord) {
        let (id, gone) = (record.id, record.presence == Presence::Gone);
        self.by_name.insert(record.spec.name.clone(), id);
        let bench = record.bench.clone();
        self.members.insert(id, Member::new(NodeRecord { used: Amount::default(), stuck: Vec::new(), ..record }));
        self.classify(id);
        self.keep_window(id);
        bench.into_iter().for_each(|reason| self.bench(id, reason));
        if !gone {
            self.start_absence(id);
        }
    }

    pub(super) fn admit(&mut self, node: NodeId) {
        self.set_presence(node, Presence::Present);
        let lease = self.settings.lease;
        let member = self.member_mut(node);
        // The node gave up any longer lease before it sent its inventory.
        (member.admitted, member.record.instance, member.record.lease) = (true, member.instance, lease);
        let door = self.door(node);
        self.member_mut(node).site.door = door;
        self.to_shards.extend(self.members[&node].introduction());
        self.unplannable.clear();
    }

    pub(super) fn on_leaving(&mut self, node: NodeId) {
        self.member_mut(node).leaving = true;
        self.reconsider(node);
    }

    pub(super) fn on_goodbye(&mut self, node: NodeId, vacated: BTreeSet<JobId>) {
        let member = &self.members[&node];
        let loss = if member.restarted && !member.admitted { Loss::Restart } else { Loss::Accounted };
        if let Some(link) = member.link {
            self.unlink(link.id);
        }
        self.lose(node, loss);
        vacated.into_iter().for_each(|id| self.settle(id));
    }

    pub(super) fn on_health(&mut self, node: NodeId, health_failure: Option<String>) {
        if self.members[&node].record.health_failure != health_failure {
            self.member_mut(node).record.health_failure = health_failure;
            self.changed_nodes.insert(node);
            self.reconsider(node);
        }
    }

    pub(super) fn on_unfit(&mut self, node: NodeId, cause: String) {
        self.member_mut(node).record.drain.get_or_insert(cause);
        self.changed_nodes.insert(node);
        self.reconsider(node);
    }

    pub(super) fn on_stuck(&mut self, node: NodeId, tasks: Vec<StuckTask>) {
        let Member { record, site, .. } = self.member_mut(node);
        let old = record.held_by_stuck();
        record.stuck = tasks;
        let new = record.held_by_stuck();
        site.used.add(&new);
        site.used.remove(&old);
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

    fn door(&self, node: NodeId) -> Door {
        let member = &self.members[&node];
        let closes_at = member.record.window.as_ref().map(|window| window.from);
        Door {
            open: member.is_open(),
            is_out_of_memory: member.withheld.memory.is_exhausted,
            closes_at,
            expires_at: member.record.spec.expires_at,
            gate: member.site.door.gate.clone(),
        }
    }

    pub(super) fn set_door(&mut self, node: NodeId, door: Door) {
        if self.members[&node].site.door != door {
            self.member_mut(node).site.door = door.clone();
            self.tell_shard(node, |link| ToShard::SetDoor(link, door));
        }
    }

    pub(super) fn tell_whether_open(&mut self, node: NodeId) {
        let door = self.door(node);
        if self.members[&node].site.door != door {
            self.set_door(node, door);
            self.disturb(node);
        }
    }

    /// After a change in whether the node takes work.
    pub(super) fn reconsider(&mut self, node: NodeId) {
        self.tell_whether_open(node);
        self.members[&node].jobs.clone().into_iter().for_each(|id| self.resupply(id, node));
    }

    fn unlink(&mut self, link: LinkId) -> Option<NodeId> {
        let node = self.by_link.remove(&link)?;
        self.tell_shard(node, ToShard::RemoveNode);
        let member = self.member_mut(node);
        (member.link, member.admitted, member.site.door.open) = (None, false, false);
        self.drop_reservation(node);
        // The node forgets them with its connection.
        self.output_holds.retain(|(_, holder)| *holder != node);
        Some(node)
    }

    /// The node's lease began before now, so it ends within one lease from now. The margin covers the first, partial
    /// tick, clocks that run at different rates, and the time that a freeze takes.
    fn start_absence(&mut self, node: NodeId) {
        let lease = self.members[&node].record.lease;
        let wait = lease + lease / 10;
        self.away.insert(node, wait.div_duration_f64(TICK).ceil() as u32 + 2);
        self.set_presence(node, Presence::Away);
    }

    fn lose(&mut self, node: NodeId, loss: Loss) {
        let jobs = self.take_back(node, &BTreeMap::new(), loss);
        self.on_stuck(node, Vec::new());
        self.member_mut(node).withheld.memory = Default::default();
        self.on_lost_gpus(node, Vec::new());
        self.set_presence(node, Presence::Gone);
        jobs.into_iter().for_each(|id| self.settle(id));
        self.forget_if_removed(node);
    }

    pub(super) fn forget_if_removed(&mut self, node: NodeId) {
        let member = &self.members[&node];
        if member.record.removed && member.jobs.is_empty() {
            self.by_name.remove(&member.record.spec.name);
            self.members.remove(&node);
            self.away.remove(&node);
            self.windows.remove(&node);
        }
    }

    fn set_presence(&mut self, node: NodeId, presence: Presence) {
        let now = self.now;
        let record = &mut self.member_mut(node).record;
        if record.presence != presence {
            (record.presence, record.since) = (presence, now);
        }
        self.changed_nodes.insert(node);
    }
}
