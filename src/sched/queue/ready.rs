//! The jobs that could use another slot, in policy order, which is submit order.
//!
//! They are grouped by shape, so a pass over them skips a whole shape at once, and never sees a shape that no node
//! could fit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};

use crate::model::ids::JobId;
use crate::model::resources::{Frontier, Resources, Shape};

#[derive(Debug, Default)]
pub struct Ready {
    by_shape: HashMap<Shape, BTreeSet<JobId>>,
    /// The first job of each shape that some node could fit.
    heads: BTreeMap<JobId, Shape>,
    capacities: Frontier,
}

/// How a pass goes on after a job.
pub enum Next {
    Continue,
    SkipShape,
    Stop,
}

impl Ready {
    pub fn capacities(&self) -> &Frontier {
        &self.capacities
    }

    pub fn add_capacity(&mut self, capacity: Resources) {
        if self.capacities.add(capacity) {
            self.find_heads();
        }
    }

    pub fn set_capacities(&mut self, capacities: Frontier) {
        if self.capacities != capacities {
            self.capacities = capacities;
            self.find_heads();
        }
    }

    pub fn set(&mut self, job: JobId, shape: Shape, ready: bool) {
        let jobs = self.by_shape.entry(shape).or_default();
        if let Some(head) = jobs.first() {
            self.heads.remove(head);
        }
        if ready {
            jobs.insert(job);
        } else {
            jobs.remove(&job);
        }
        match jobs.first() {
            Some(&head) if self.capacities.covers(shape) => drop(self.heads.insert(head, shape)),
            Some(_) => {}
            None => drop(self.by_shape.remove(&shape)),
        }
    }

    /// Whether a job ahead of this one could run on a node of this capacity.
    pub fn outranks(&self, job: JobId, capacity: Resources) -> bool {
        self.heads.range(..job).any(|(_, shape)| capacity.covers(*shape))
    }

    pub fn pass(&self, mut visit: impl FnMut(JobId, Shape) -> Next) {
        let mut heads = self.heads.iter().map(|(job, shape)| (*job, *shape)).peekable();
        let mut followers: BinaryHeap<Reverse<(JobId, Shape)>> = BinaryHeap::new();
        loop {
            let head = heads.next_if(|head| followers.peek().is_none_or(|Reverse(follower)| head < follower));
            let Some((job, shape)) = head.or_else(|| followers.pop().map(|Reverse(follower)| follower)) else { return };
            match visit(job, shape) {
                Next::Continue => {
                    let follower = self.by_shape[&shape].range(JobId(job.0 + 1)..).next();
                    followers.extend(follower.map(|follower| Reverse((*follower, shape))));
                }
                Next::SkipShape => {}
                Next::Stop => return,
            }
        }
    }

    fn find_heads(&mut self) {
        let fitting = self.by_shape.iter().filter(|(shape, _)| self.capacities.covers(**shape));
        self.heads = fitting.filter_map(|(shape, jobs)| Some((*jobs.first()?, *shape))).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The jobs that a pass visits when only one CPU is free.
    fn visits(jobs: impl Iterator<Item = Shape>) -> Vec<u64> {
        let mut ready = Ready::default();
        ready.add_capacity(Resources { cpus: 32, mem: 0 });
        jobs.zip(1..).for_each(|(shape, id)| ready.set(JobId(id), shape, true));
        let mut visited = Vec::new();
        ready.pass(|job, shape| {
            visited.push(job.0);
            if shape.cpus == 1 { Next::Continue } else { Next::SkipShape }
        });
        visited
    }

    const SMALL: Shape = Shape { cpus: 1, mem: 0 };

    #[test]
    fn a_crowded_queue_costs_a_visit_for_each_shape() {
        let crowd = (0..4000).map(|job| Shape { cpus: 3 + job % 30, mem: 0 });
        assert_eq!(visits(crowd.chain([SMALL; 2])), (1..=30).chain([4001, 4002]).collect::<Vec<_>>());
    }

    #[test]
    fn shapes_that_fit_nowhere_cost_nothing() {
        assert_eq!(visits((0..10_000).map(|job| Shape { cpus: 33 + job, mem: 0 }).chain([SMALL])), [10_001]);
    }
}
