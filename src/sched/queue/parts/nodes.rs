//! Which nodes exist, what they are for, and whether they are in contact. What is free on them is known only to their shards.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Index;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::messages::batch::Change;
use crate::messages::node::Link;
use crate::model::ids::{LinkId, NodeId};
use crate::model::memory::MemoryUse;
use crate::model::need::Amount;
use crate::model::node::{NodeRecord, NodeSpec, Presence};
use crate::model::node_resources::Availability;
use crate::model::policy::Policy;
use crate::model::shape::Shape;
use crate::model::time::Timestamp;
use crate::model::usage::Load;

/// Leases are counted in ticks, so that only time in which the server was running counts.
pub const TICK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct NodeRegistry {
    nodes: BTreeMap<NodeId, Box<KnownNode>>,
    by_name: HashMap<String, NodeId>,
    by_link: FxHashMap<LinkId, NodeId>,
    /// Nodes out of contact, and the ticks that are left until their tasks are taken back.
    away: BTreeMap<NodeId, u32>,
    /// Nodes whose maintenance has yet to begin or to end, or whose own allocation will end.
    with_deadlines: BTreeSet<NodeId>,
    /// Nodes whose record must be stored again.
    unsaved: BTreeSet<NodeId>,
}

pub struct KnownNode {
    /// Its `used` is as it was last stored.
    pub record: NodeRecord,
    pub connection: Option<Connection>,
    /// False while black-hole detection keeps work from it.
    pub is_trusted: bool,
    /// These two are as the node has last reported them.
    pub memory: MemoryUse,
    pub lost_gpus: Vec<u32>,
    /// What its shard has set aside for those.
    pub withheld: Amount,
    pub class: NodeClass,
}

pub struct Connection {
    pub link: Link,
    /// Changes whenever the node's Agent restarts.
    pub instance: i64,
    /// Once the node's inventory has arrived and its shard has it: what the shard was last told.
    pub admitted: Option<Availability>,
    pub is_leaving: bool,
}

/// All that follows from a node's record and the policy.
#[derive(Default)]
pub struct NodeClass {
    /// The same for nodes that differ only in name.
    pub hash: u64,
    pub capacity: Amount,
    pub partitions: Vec<String>,
    /// The users that it is reserved for. With two, it serves nobody.
    pub reserved_for: BTreeSet<String>,
    /// What it adds to the size of the cluster.
    pub size: Load,
}

impl KnownNode {
    pub fn name(&self) -> &str {
        &self.record.spec.name
    }

    pub fn capacity(&self) -> &Amount {
        &self.class.capacity
    }

    /// Its link, once its shard knows it.
    pub fn admitted_link(&self) -> Option<Link> {
        self.connection.as_ref().filter(|connection| connection.admitted.is_some()).map(|connection| connection.link)
    }

    pub fn is_admitted(&self) -> bool {
        self.admitted_link().is_some()
    }

    /// Whether the Agent that is connected is another than the one that was last admitted.
    pub fn has_restarted(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.instance != self.record.instance)
    }

    /// A login host offers none.
    pub fn offers_cpus(&self) -> bool {
        !self.record.removed && self.record.spec.capacity.cpus > 0
    }

    /// A job that names no partition gets the nodes that are in none.
    pub fn is_in(&self, partition: Option<&String>) -> bool {
        partition.map_or(self.class.partitions.is_empty(), |name| self.class.partitions.contains(name))
    }

    pub fn serves(&self, user: Option<&String>) -> bool {
        self.class.reserved_for.iter().all(|only| Some(only) == user)
    }

    /// Whether the node could run such a task if it were empty and open.
    pub fn could_run(&self, shape: &Shape) -> bool {
        shape.allows(self.record.id) && self.capacity().could_fit(&shape.need)
    }

    pub fn is_open(&self) -> bool {
        let stays = |connection: &Connection| connection.admitted.is_some() && !connection.is_leaving;
        self.connection.as_ref().is_some_and(stays) && !self.record.is_drained() && self.is_trusted
    }

    pub fn availability(&self) -> Availability {
        let closes_at = self.record.window.as_ref().map(|window| window.from);
        Availability { is_open: self.is_open(), closes_at, expires_at: self.record.spec.expires_at }
    }

    /// Returns how much that has added to the size of the cluster.
    pub fn classify(&mut self, policy: &Policy, is_shared: bool) -> Load {
        let NodeRecord { spec, reserved_for, .. } = &self.record;
        let mut hasher = DefaultHasher::new();
        NodeSpec { name: String::new(), ..spec.clone() }.hash(&mut hasher);
        let mut capacity = spec.amount();
        // No single node can run out of a licence. Quotas count them for the cluster as a whole.
        for name in policy.licences.keys() {
            capacity.counted.entry(name.clone()).or_insert(u64::MAX);
        }
        let partitions = policy.partitions.iter().filter(|(_, partition)| partition.has(spec));
        let new = NodeClass {
            hash: hasher.finish(),
            size: Load::new(spec.capacity, capacity.gpu_total()).times(self.offers_cpus().into()),
            capacity,
            partitions: partitions.map(|(name, _)| name.clone()).collect(),
            reserved_for: reserved_for.iter().chain(spec.unprivileged.iter().filter(|_| is_shared)).cloned().collect(),
        };
        let old = std::mem::replace(&mut self.class, new);
        self.class.size.plus(old.size.times(-1.0))
    }
}

impl Index<NodeId> for NodeRegistry {
    type Output = KnownNode;

    fn index(&self, id: NodeId) -> &KnownNode {
        self.get(id).expect("a node stays known while anything refers to it")
    }
}

impl NodeRegistry {
    pub fn get(&self, id: NodeId) -> Option<&KnownNode> {
        self.nodes.get(&id).map(|node| &**node)
    }

    /// The node's record is stored again with the next batch.
    pub fn edit(&mut self, id: NodeId) -> &mut KnownNode {
        self.unsaved.insert(id);
        self.nodes.get_mut(&id).expect("a node stays known while anything refers to it")
    }

    pub fn iter(&self) -> impl Iterator<Item = &KnownNode> {
        self.nodes.values().map(|node| &**node)
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    /// This finds a removed node too, while that may still have tasks.
    pub fn named(&self, name: &str) -> Option<&KnownNode> {
        self.by_name.get(name).map(|id| &self[*id])
    }

    pub fn on_link(&self, link: LinkId) -> Option<NodeId> {
        self.by_link.get(&link).copied()
    }

    /// The node must be classified next.
    pub fn insert(&mut self, record: NodeRecord) {
        self.by_name.insert(record.spec.name.clone(), record.id);
        let node = KnownNode {
            record,
            connection: None,
            is_trusted: true,
            memory: MemoryUse::default(),
            lost_gpus: Vec::new(),
            withheld: Amount::default(),
            class: NodeClass::default(),
        };
        self.nodes.insert(node.record.id, Box::new(node));
    }

    pub fn forget(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.remove(&id) {
            self.by_name.remove(node.name());
            self.away.remove(&id);
            self.with_deadlines.remove(&id);
            self.unsaved.insert(id);
        }
    }

    pub fn connect(&mut self, id: NodeId, link: Link, instance: i64) {
        self.by_link.insert(link.id, id);
        self.away.remove(&id);
        self.edit(id).connection = Some(Connection { link, instance, admitted: None, is_leaving: false });
    }

    pub fn disconnect(&mut self, link: LinkId) -> Option<(NodeId, Connection)> {
        let id = self.by_link.remove(&link)?;
        Some((id, self.edit(id).connection.take()?))
    }

    pub fn set_presence(&mut self, id: NodeId, presence: Presence, now: Timestamp) {
        let record = &mut self.edit(id).record;
        if record.presence != presence {
            (record.presence, record.since) = (presence, now);
        }
    }

    /// The node's lease began before now, so it ends within one lease from now. The margin covers the first, partial
    /// tick, clocks that run at different rates, and the time that a freeze takes.
    pub fn start_absence(&mut self, id: NodeId, now: Timestamp) {
        let lease = self[id].record.lease;
        self.away.insert(id, (lease + lease / 10).div_duration_f64(TICK).ceil() as u32 + 2);
        self.set_presence(id, Presence::Away, now);
    }

    /// Counts one tick. Returns the nodes whose lease has now surely ended.
    pub fn expire_leases(&mut self) -> Vec<NodeId> {
        let has_expired = |_: &NodeId, ticks: &mut u32| {
            *ticks -= 1;
            *ticks == 0
        };
        self.away.extract_if(.., has_expired).map(|(id, _)| id).collect()
    }

    /// Begins or ends the node's maintenance, if its time has come. Returns whether it did either.
    pub fn follow_maintenance(&mut self, id: NodeId, now: Timestamp) -> bool {
        let Some(record) = self.nodes.get_mut(&id).map(|node| &mut node.record) else { return false };
        let mut has_changed = record.window.take_if(|window| window.until.is_some_and(|until| until <= now)).is_some();
        if let Some(window) = record.window.as_mut().filter(|window| !window.begun && window.from <= now) {
            window.begun = true;
            has_changed = true;
        }
        let expires = record.spec.expires_at.is_some_and(|at| at > now);
        if expires || record.window.as_ref().is_some_and(|window| !window.begun || window.until.is_some()) {
            self.with_deadlines.insert(id);
        } else {
            self.with_deadlines.remove(&id);
        }
        if has_changed {
            self.unsaved.insert(id);
        }
        has_changed
    }

    pub fn with_deadlines(&self) -> &BTreeSet<NodeId> {
        &self.with_deadlines
    }

    pub fn needs_ticks(&self) -> bool {
        !self.away.is_empty() || !self.with_deadlines.is_empty()
    }

    /// Adds the records that have changed to a batch. `in_slots` gives what a node's slots take, and `reallocated` has
    /// the nodes on which that may have changed.
    pub fn take_changes(
        &mut self,
        reallocated: Vec<NodeId>,
        in_slots: impl Fn(NodeId) -> Amount,
        changes: &mut Vec<Change>,
    ) {
        let unsaved = std::mem::take(&mut self.unsaved);
        for id in unsaved.iter().copied().chain(reallocated.into_iter().filter(|id| !unsaved.contains(id))) {
            let Some(node) = self.nodes.get_mut(&id) else {
                changes.push(Change::NodeForgotten(id));
                continue;
            };
            let used = in_slots(id).plus(&node.withheld).plus(&node.record.held_by_stuck());
            if used != node.record.used || unsaved.contains(&id) {
                node.record.used = used;
                changes.push(Change::Node(Box::new(node.record.clone())));
            }
        }
    }
}
