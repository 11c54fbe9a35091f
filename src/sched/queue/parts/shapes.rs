//! The shapes that jobs have, and the nodes that each may ever use.
//!
//! This is in the Queue because it covers nodes that are down, which no shard has: a submit is told at once if no known
//! node could run its job. A requirement is evaluated once for each class of nodes that differ only in name, and in
//! slices, so that a new one holds nobody up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::nodes::{KnownNode, NodeRegistry};
use crate::model::features::Features;
use crate::model::ids::{NodeId, ShapeId};
use crate::model::need::Need;
use crate::model::requirement::Requirement;
use crate::model::resources::Resources;
use crate::model::shape::{Shape, SlotReuse};
use crate::model::spec::{Input, JobDefinition};
use crate::model::sub_queue::Tier;

/// One slice looks at this many nodes. Evaluating a requirement counts as `EVALUATION_COST` of them.
const SLICE: i64 = 16_384;
const EVALUATION_COST: i64 = 64;
/// Shapes outlast their jobs, since the next job is likely to be alike, until the unused outnumber the used by this many.
const SPARE_SHAPES: usize = 64;

#[derive(Default)]
pub struct Shapes {
    ids: HashMap<ShapeKey, ShapeId>,
    all: FxHashMap<ShapeId, KnownShape>,
    unused: usize,
    node_set_ids: HashMap<NodeFilter, u64>,
    node_sets: BTreeMap<u64, NodeSet>,
    /// Node sets that have unchecked nodes.
    behind: BTreeSet<u64>,
    users_with_own_nodes: BTreeSet<String>,
    last_id: u64,
}

/// All that decides which nodes a job may use.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct NodeFilter {
    partition: Option<String>,
    require: Option<String>,
    /// Set only for a user who has nodes of their own, so that all others share their node sets.
    user: Option<String>,
    /// A node that runs an older version of dunlin may lack some of these.
    features: Features,
}

struct NodeSet {
    filter: NodeFilter,
    requirement: Option<Requirement>,
    /// Whether the requirement holds, by the hash of a node's class.
    results: HashMap<u64, bool>,
    nodes: Arc<FixedBitSet>,
    unchecked: Vec<NodeId>,
    shapes: BTreeSet<ShapeId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct ShapeKey {
    need: Need,
    width: u32,
    node_set: u64,
    avoid: Vec<NodeId>,
    reuse: SlotReuse,
    is_preemptible: bool,
    has_time_limit: bool,
    /// A limit on output stops only jobs that capture some, so they need sub-queues of their own.
    captures_output: bool,
}

pub struct KnownShape {
    pub shape: Arc<Shape>,
    /// What quotas must have room for. For an exclusive task that is the largest node that it could get.
    pub charge: Resources,
    key: ShapeKey,
    jobs: u32,
    /// A node that could fit a task when empty, if there are enough such nodes.
    example_node: Option<NodeId>,
}

impl KnownShape {
    pub fn is_feasible(&self) -> bool {
        self.example_node.is_some()
    }

    /// `changed` has every node that may have come to fit, or is None if that could be any.
    fn check_feasibility(&mut self, nodes: &NodeRegistry, changed: Option<&[NodeId]>) {
        let shape = &self.shape;
        let capacity =
            |id: &NodeId| nodes.get(*id).filter(|_| shape.nodes.contains(id.0 as usize)).map(KnownNode::capacity);
        let fits = |id: &NodeId| capacity(id).is_some_and(|capacity| capacity.could_fit(&shape.need));
        let fitting = || shape.nodes.ones().map(|id| NodeId(id as u64)).filter(fits);
        self.example_node = match (self.example_node, changed) {
            _ if shape.is_gang() => fitting().nth(shape.width as usize - 1),
            (Some(example), _) if fits(&example) => Some(example),
            (None, Some(changed)) => changed.iter().copied().find(fits),
            _ => fitting().next(),
        };
        if shape.need.exclusive {
            let sizes = fitting().filter_map(|id| Some(capacity(&id)?.resources));
            self.charge = sizes.fold(shape.need.resources, |most, size| Resources {
                cpus: most.cpus.max(size.cpus),
                mem: most.mem.max(size.mem),
            });
        }
    }
}

impl NodeSet {
    /// Checks unchecked nodes while the budget lasts, and returns them.
    fn check(&mut self, nodes: &NodeRegistry, budget: &mut i64) -> Vec<NodeId> {
        let mut checked = Vec::new();
        while *budget > 0
            && let Some(id) = self.unchecked.pop()
        {
            *budget -= 1;
            let belongs = nodes.get(id).is_some_and(|node| self.admits(node, budget));
            if self.nodes.contains(id.0 as usize) != belongs {
                let members = Arc::make_mut(&mut self.nodes);
                members.grow(id.0 as usize + 1);
                members.set(id.0 as usize, belongs);
            }
            checked.push(id);
        }
        checked
    }

    fn admits(&mut self, node: &KnownNode, budget: &mut i64) -> bool {
        if node.record.removed || !node.is_in(self.filter.partition.as_ref()) || !node.serves(self.filter.user.as_ref())
        {
            return false;
        }
        if node.record.spec.features.first_missing(&self.filter.features).is_some() {
            return false;
        }
        let Some(requirement) = &self.requirement else { return self.filter.require.is_none() };
        let mut evaluate = || {
            *budget -= EVALUATION_COST;
            requirement.admits(&node.record.spec)
        };
        if requirement.uses_name() { evaluate() } else { *self.results.entry(node.class.hash).or_insert_with(evaluate) }
    }
}

impl Index<ShapeId> for Shapes {
    type Output = KnownShape;

    fn index(&self, id: ShapeId) -> &KnownShape {
        &self.all[&id]
    }
}

/// What one slice of checking nodes has changed.
#[derive(Default)]
pub struct Rechecked {
    /// Shapes that have become feasible, or ceased to be.
    pub flipped: Vec<ShapeId>,
    pub has_changed_nodes: bool,
}

impl Shapes {
    /// None if no job has had it for a while.
    pub fn get(&self, id: ShapeId) -> Option<&KnownShape> {
        self.all.get(&id)
    }

    pub fn is_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    /// Whether all nodes have been checked for it, and too few could ever fit it.
    pub fn is_infeasible(&self, id: ShapeId) -> bool {
        !self[id].is_feasible() && !self.behind.contains(&self[id].key.node_set)
    }

    pub fn infeasible(&self) -> impl Iterator<Item = ShapeId> {
        self.all.keys().copied().filter(|id| self.is_infeasible(*id))
    }

    /// Returns true the first time for each user, whose jobs then need new shapes.
    pub fn note_own_nodes(&mut self, user: &str) -> bool {
        self.users_with_own_nodes.insert(user.into())
    }

    pub fn acquire(&mut self, job: &JobDefinition, need: Need, avoid: Vec<NodeId>, nodes: &NodeRegistry) -> ShapeId {
        let spec = &job.spec;
        let user = self.users_with_own_nodes.get(&job.owner).cloned();
        let filter = NodeFilter {
            partition: spec.partition.clone(),
            require: spec.require.clone(),
            user,
            features: spec.features(),
        };
        let reuse = if spec.has_own_grants() {
            SlotReuse::Never
        } else if spec.rerun && spec.input == Input::Nothing {
            SlotReuse::Prefetch
        } else {
            SlotReuse::Refill
        };
        let key = ShapeKey {
            need,
            width: spec.width(),
            node_set: self.node_set(filter, nodes),
            avoid,
            reuse,
            is_preemptible: spec.preemptible && Tier::of(job) == Tier::Preemptible,
            has_time_limit: spec.time_limit().is_some(),
            captures_output: spec.captures_output(),
        };
        let Some(known) = self.ids.get(&key).and_then(|id| self.all.get_mut(id)) else { return self.add(key, nodes) };
        if known.jobs == 0 {
            self.unused -= 1;
        }
        known.jobs += 1;
        known.shape.id
    }

    /// Returns whether unused shapes have been forgotten.
    pub fn release(&mut self, id: ShapeId) -> bool {
        let Some(known) = self.all.get_mut(&id) else { return false };
        known.jobs -= 1;
        if known.jobs == 0 {
            self.unused += 1;
        }
        if self.unused <= self.all.len() - self.unused + SPARE_SHAPES {
            return false;
        }
        self.unused = 0;
        self.all.retain(|_, known| known.jobs > 0);
        self.ids.retain(|_, id| self.all.contains_key(id));
        self.node_sets.retain(|_, set| {
            set.shapes.retain(|id| self.all.contains_key(id));
            !set.shapes.is_empty()
        });
        self.node_set_ids.retain(|_, id| self.node_sets.contains_key(id));
        self.behind.retain(|id| self.node_sets.contains_key(id));
        true
    }

    pub fn node_changed(&mut self, node: NodeId) {
        for (id, set) in &mut self.node_sets {
            set.unchecked.push(node);
            self.behind.insert(*id);
        }
    }

    /// Checks a bounded number of the nodes that have changed.
    pub fn catch_up(&mut self, nodes: &NodeRegistry) -> Rechecked {
        let (mut budget, mut result) = (SLICE, Rechecked::default());
        while budget > 0
            && let Some(id) = self.behind.pop_first()
            && let Some(set) = self.node_sets.get_mut(&id)
        {
            let checked = set.check(nodes, &mut budget);
            if !set.unchecked.is_empty() {
                self.behind.insert(id);
            }
            for id in &set.shapes {
                let Some(known) = self.all.get_mut(id) else { continue };
                if !Arc::ptr_eq(&known.shape.nodes, &set.nodes) {
                    Arc::make_mut(&mut known.shape).nodes = set.nodes.clone();
                    result.has_changed_nodes = true;
                }
                budget -= if known.shape.need.exclusive || known.shape.is_gang() { nodes.count() as i64 } else { 1 };
                let was_feasible = known.is_feasible();
                known.check_feasibility(nodes, Some(&checked));
                if known.is_feasible() != was_feasible {
                    result.flipped.push(*id);
                }
            }
        }
        result
    }

    fn add(&mut self, key: ShapeKey, nodes: &NodeRegistry) -> ShapeId {
        self.last_id += 1;
        let id = ShapeId(self.last_id);
        let set = self.node_sets.get_mut(&key.node_set).expect("it was just looked up");
        set.shapes.insert(id);
        let ShapeKey { need, width, avoid, reuse, is_preemptible, .. } = key.clone();
        let shape = Arc::new(Shape { id, need, width, nodes: set.nodes.clone(), avoid, reuse, is_preemptible });
        let mut known = KnownShape { shape, charge: key.need.resources, key: key.clone(), jobs: 1, example_node: None };
        known.check_feasibility(nodes, None);
        self.ids.insert(key, id);
        self.all.insert(id, known);
        id
    }

    fn node_set(&mut self, filter: NodeFilter, nodes: &NodeRegistry) -> u64 {
        if let Some(id) = self.node_set_ids.get(&filter) {
            return *id;
        }
        self.last_id += 1;
        let mut set = NodeSet {
            requirement: filter.require.as_ref().and_then(|text| text.parse().ok()),
            filter: filter.clone(),
            results: HashMap::new(),
            nodes: Arc::default(),
            unchecked: nodes.ids(),
            shapes: BTreeSet::new(),
        };
        set.check(nodes, &mut { SLICE });
        if !set.unchecked.is_empty() {
            self.behind.insert(self.last_id);
        }
        self.node_set_ids.insert(filter, self.last_id);
        self.node_sets.insert(self.last_id, set);
        self.last_id
    }
}
