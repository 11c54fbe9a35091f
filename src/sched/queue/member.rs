//! One node, as the Queue knows it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::suspicion::Reputation;
use super::withheld::Withheld;
use crate::messages::node::Link;
use crate::messages::shard::{Shape, Site, ToShard};
use crate::model::ids::{Fence, JobId};
use crate::model::need::Amount;
use crate::model::node::{NodeRecord, NodeSpec, Presence};
use crate::model::policy::Policy;
use crate::model::usage::Load;

pub struct Member {
    /// Its `used` is filled in from `site` when it is stored.
    pub record: NodeRecord,
    /// Its shard's copy differs only by what is on its way between the two.
    pub site: Site,
    pub link: Option<Link>,
    /// Its inventory has arrived on this link, and its shard knows it.
    pub admitted: bool,
    /// The Agent on this link is not the one that was last admitted.
    pub restarted: bool,
    pub instance: i64,
    pub leaving: bool,
    pub reputation: Reputation,
    pub withheld: Withheld,
    /// Those with a holding here.
    pub jobs: BTreeSet<JobId>,
    /// What each task with a grant of its own has beyond its slot: its GPUs, and memory that differs from task to task.
    pub seats: BTreeMap<Fence, Amount>,
    /// The same for nodes that differ only in name.
    pub class: u64,
    pub partitions: Vec<String>,
    /// The users that it is bound to. With two, it serves nobody.
    pub guests: BTreeSet<String>,
    /// What it adds to the size of the cluster.
    pub size: Load,
}

impl Member {
    pub fn new(record: NodeRecord) -> Self {
        Self {
            instance: record.instance,
            record,
            site: Site::default(),
            link: None,
            admitted: false,
            restarted: false,
            leaving: false,
            reputation: Reputation::default(),
            withheld: Withheld::default(),
            jobs: BTreeSet::new(),
            seats: BTreeMap::new(),
            class: 0,
            partitions: Vec::new(),
            guests: BTreeSet::new(),
            size: Load::default(),
        }
    }

    /// Works out all that follows from its record and the policy.
    pub fn classify(&mut self, policy: &Policy, shared: bool) {
        let NodeRecord { spec, reserved_for, .. } = &self.record;
        let mut hasher = DefaultHasher::new();
        NodeSpec { name: String::new(), ..spec.clone() }.hash(&mut hasher);
        self.class = hasher.finish();
        self.partitions =
            policy.partitions.iter().filter(|(_, one)| one.has(spec)).map(|(name, _)| name.clone()).collect();
        self.guests = reserved_for.iter().chain(spec.unprivileged.iter().filter(|_| shared)).cloned().collect();
        self.site.capacity = spec.amount();
        // No node can run out of these. The cluster as a whole can.
        self.site.capacity.counted.extend(
            policy.licences.keys().map(|name| (name.clone(), spec.resources.get(name).copied().unwrap_or(u64::MAX))),
        );
        self.size = Load::new(spec.capacity, self.site.capacity.gpu_total()).times(self.offers_cpus().into());
    }

    /// A login host does not.
    pub fn offers_cpus(&self) -> bool {
        !self.record.removed && self.record.spec.capacity.cpus > 0
    }

    /// A job that names no partition gets the nodes that are in none.
    pub fn is_in(&self, partition: Option<&String>) -> bool {
        partition.map_or(self.partitions.is_empty(), |name| self.partitions.contains(name))
    }

    pub fn serves(&self, user: Option<&String>) -> bool {
        self.guests.iter().all(|guest| Some(guest) == user)
    }

    pub fn could_run(&self, shape: &Shape) -> bool {
        shape.allows(self.record.id) && self.site.capacity.could_fit(&shape.need)
    }

    pub fn is_open(&self) -> bool {
        self.admitted && !self.leaving && !self.record.is_drained() && self.reputation.may_get_work()
    }

    pub fn was_lost(&self) -> bool {
        self.record.presence == Presence::Gone
    }

    /// Stuck processes can put a node over its capacity until it has given up slots.
    pub fn takes_work(&self) -> bool {
        self.is_open() && self.site.capacity.resources.covers(self.site.used.resources)
    }

    /// What its shard needs to know of it.
    pub fn introduction(&self) -> Option<(usize, ToShard)> {
        let link = self.link.filter(|_| self.admitted)?;
        Some((link.shard, ToShard::AddNode(link.id, self.record.id, Box::new(self.site.clone()))))
    }
}
