//! The shapes that jobs have, and the nodes that each may use.
//!
//! A pool is the nodes of one partition that meet one requirement. A requirement is evaluated once for each class of
//! nodes that differ only in name, and in slices, so that a new one holds nobody up.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::member::Member;
use crate::messages::shard::Shape;
use crate::model::ids::{NodeId, ShapeId};
use crate::model::need::Need;
use crate::model::requirement::Requirement;
use crate::model::resources::Resources;
use crate::model::spec::JobDefinition;

/// One slice looks at this many nodes, where an evaluation counts as many.
const SLICE: i64 = 16_384;
const EVALUATION_COST: i64 = 64;

type Members = BTreeMap<NodeId, Member>;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct PoolKey {
    partition: Option<String>,
    require: Option<String>,
    /// Set for a user who has nodes of their own.
    guest: Option<String>,
}

struct Pool {
    key: PoolKey,
    requirement: Option<Requirement>,
    verdicts: HashMap<u64, bool>,
    nodes: Arc<FixedBitSet>,
    unjudged: Vec<NodeId>,
    shapes: BTreeSet<ShapeId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct ShapeKey {
    need: Need,
    width: u32,
    time_limit: Option<Duration>,
    pool: u64,
    avoid: Vec<NodeId>,
    /// A limit on output stops only these, so they need lanes of their own.
    captures: bool,
}

pub struct Known {
    pub shape: Arc<Shape>,
    key: ShapeKey,
    jobs: u32,
    /// A node that could fit it when empty, if there are enough.
    witness: Option<NodeId>,
    /// What limits must have room for: for an exclusive task, the largest node that it could get.
    pub charge: Resources,
}

impl Known {
    pub fn is_feasible(&self) -> bool {
        self.witness.is_some()
    }

    /// `changed` has every node that may have come to fit.
    fn find_witness(&mut self, members: &Members, changed: Option<&[NodeId]>) {
        let shape = &self.shape;
        let capacity =
            |node: &NodeId| Some(&members.get(node)?.site.capacity).filter(|_| shape.nodes.contains(node.0 as usize));
        let fits = |node: &NodeId| capacity(node).is_some_and(|capacity| capacity.could_fit(&shape.need));
        let all = || shape.nodes.ones().map(|node| NodeId(node as u64)).filter(fits);
        self.witness = match (self.witness, changed) {
            _ if shape.width > 1 => all().nth(shape.width as usize - 1),
            (Some(witness), _) if fits(&witness) => Some(witness),
            (None, Some(changed)) => changed.iter().copied().find(fits),
            _ => all().next(),
        };
        if shape.need.exclusive {
            let sizes = all().filter_map(|node| Some(capacity(&node)?.resources));
            self.charge = sizes.fold(shape.need.resources, |most, size| Resources {
                cpus: most.cpus.max(size.cpus),
                mem: most.mem.max(size.mem),
            });
        }
    }
}

#[derive(Default)]
pub struct Shapes {
    pool_ids: HashMap<PoolKey, u64>,
    pools: BTreeMap<u64, Pool>,
    ids: HashMap<ShapeKey, ShapeId>,
    all: FxHashMap<ShapeId, Known>,
    last_id: u64,
    guests: BTreeSet<String>,
    /// Pools with unjudged nodes.
    behind: BTreeSet<u64>,
    /// Pools outlast their jobs until there are this many, since the next job is likely to be alike.
    sweep_at: usize,
}

impl std::ops::Index<ShapeId> for Shapes {
    type Output = Known;

    fn index(&self, id: ShapeId) -> &Known {
        &self.all[&id]
    }
}

impl Pool {
    /// Returns the nodes that it got to.
    fn judge(&mut self, members: &Members, budget: &mut i64) -> Vec<NodeId> {
        let mut judged = Vec::new();
        while *budget > 0
            && let Some(node) = self.unjudged.pop()
        {
            *budget -= 1;
            let belongs = members.get(&node).is_some_and(|member| self.admits(member, budget));
            if self.nodes.contains(node.0 as usize) != belongs {
                let nodes = Arc::make_mut(&mut self.nodes);
                nodes.grow(node.0 as usize + 1);
                nodes.set(node.0 as usize, belongs);
            }
            judged.push(node);
        }
        judged
    }

    fn admits(&mut self, member: &Member, budget: &mut i64) -> bool {
        if member.record.removed
            || !member.is_in(self.key.partition.as_ref())
            || !member.serves(self.key.guest.as_ref())
        {
            return false;
        }
        let Some(requirement) = &self.requirement else { return self.key.require.is_none() };
        let mut evaluate = || {
            *budget -= EVALUATION_COST;
            requirement.admits(&member.record.spec)
        };
        if requirement.uses_name() { evaluate() } else { *self.verdicts.entry(member.class).or_insert_with(evaluate) }
    }
}

impl Shapes {
    pub fn contains(&self, id: ShapeId) -> bool {
        self.all.contains_key(&id)
    }

    pub fn is_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    pub fn infeasible(&self) -> impl Iterator<Item = ShapeId> {
        self.all.iter().filter(|(id, known)| !known.is_feasible() && self.is_judged(**id)).map(|(id, _)| *id)
    }

    /// Whether every node has been looked at for it.
    pub fn is_judged(&self, id: ShapeId) -> bool {
        !self.behind.contains(&self[id].key.pool)
    }

    /// Returns whether the user is new as one, so that their jobs need new shapes.
    pub fn add_guest(&mut self, user: &str) -> bool {
        self.guests.insert(user.into())
    }

    pub fn acquire(&mut self, job: &JobDefinition, need: Need, avoid: Vec<NodeId>, members: &Members) -> ShapeId {
        let spec = &job.spec;
        let guest = self.guests.get(&job.owner).cloned();
        let pool =
            self.pool(PoolKey { partition: spec.partition.clone(), require: spec.require.clone(), guest }, members);
        let key = ShapeKey {
            need,
            width: spec.width(),
            time_limit: spec.time_limit(),
            pool,
            avoid,
            captures: spec.captures_output(),
        };
        if let Some(known) = self.ids.get(&key).and_then(|id| self.all.get_mut(id)) {
            known.jobs += 1;
            return known.shape.id;
        }
        self.last_id += 1;
        let (id, pool) = (ShapeId(self.last_id), self.pools.get_mut(&pool).expect("it was just looked up"));
        pool.shapes.insert(id);
        let shape = Shape {
            id,
            need: key.need.clone(),
            time_limit: key.time_limit,
            width: key.width,
            nodes: pool.nodes.clone(),
            avoid: key.avoid.clone(),
        };
        let mut known =
            Known { shape: Arc::new(shape), key: key.clone(), jobs: 1, witness: None, charge: key.need.resources };
        known.find_witness(members, None);
        self.ids.insert(key, id);
        self.all.insert(id, known);
        id
    }

    /// Returns whether no job has it any more.
    pub fn release(&mut self, id: ShapeId) -> bool {
        let Entry::Occupied(mut known) = self.all.entry(id) else { return false };
        known.get_mut().jobs -= 1;
        if known.get().jobs > 0 {
            return false;
        }
        let known = known.remove();
        self.ids.remove(&known.key);
        self.pools.entry(known.key.pool).and_modify(|pool| _ = pool.shapes.remove(&id));
        true
    }

    fn pool(&mut self, key: PoolKey, members: &Members) -> u64 {
        if let Some(id) = self.pool_ids.get(&key) {
            return *id;
        }
        if self.pools.len() >= self.sweep_at {
            self.pools.retain(|_, pool| !pool.shapes.is_empty());
            self.pool_ids.retain(|_, id| self.pools.contains_key(id));
            self.behind.retain(|id| self.pools.contains_key(id));
            self.sweep_at = 2 * self.pools.len() + 16;
        }
        self.last_id += 1;
        let mut pool = Pool {
            requirement: key.require.as_ref().and_then(|text| text.parse().ok()),
            key: key.clone(),
            verdicts: HashMap::new(),
            nodes: Arc::default(),
            unjudged: members.keys().copied().collect(),
            shapes: BTreeSet::new(),
        };
        pool.judge(members, &mut { SLICE });
        self.behind.extend((!pool.unjudged.is_empty()).then_some(self.last_id));
        self.pool_ids.insert(key, self.last_id);
        self.pools.insert(self.last_id, pool);
        self.last_id
    }

    pub fn node_changed(&mut self, node: NodeId) {
        for (id, pool) in &mut self.pools {
            pool.unjudged.push(node);
            self.behind.insert(*id);
        }
    }

    /// One slice. Returns the shapes that have become feasible, or ceased to be; and whether any shape's nodes changed.
    pub fn catch_up(&mut self, members: &Members) -> (Vec<ShapeId>, bool) {
        let (mut budget, mut flipped, mut any_changed) = (SLICE, Vec::new(), false);
        while budget > 0
            && let Some(id) = self.behind.pop_first()
            && let Some(pool) = self.pools.get_mut(&id)
        {
            let judged = pool.judge(members, &mut budget);
            self.behind.extend((!pool.unjudged.is_empty()).then_some(id));
            for id in &pool.shapes {
                let Some(known) = self.all.get_mut(id) else { continue };
                if !Arc::ptr_eq(&known.shape.nodes, &pool.nodes) {
                    Arc::make_mut(&mut known.shape).nodes = pool.nodes.clone();
                    any_changed = true;
                }
                budget -= if known.shape.need.exclusive || known.shape.width > 1 { members.len() as i64 } else { 1 };
                let was_feasible = known.is_feasible();
                known.find_witness(members, Some(&judged));
                flipped.extend((known.is_feasible() != was_feasible).then_some(*id));
            }
        }
        (flipped, any_changed)
    }
}
