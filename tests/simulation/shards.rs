//! What sharding may and may not change.

use dunlin::model::need::Gpus;
use dunlin::model::node::NodeSpec;
use dunlin::model::policy::Policy;
use dunlin::model::resources::Resources;
use dunlin::model::spec::JobSpec;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::each_seed;
use crate::policy::{calm, job};
use crate::world::World;

/// Nodes that differ in CPUs, memory and GPUs, and never fail.
fn varied(seed: u64, shards: usize, jobs_per_round: usize, nodes: usize) -> World {
    let mut rng = ChaCha8Rng::seed_from_u64(!seed);
    let mut node = |_| NodeSpec {
        capacity: Resources { cpus: rng.random_range(2..=9), mem: rng.random_range(4..=16) },
        gpus: rng.random_range(0..5u32).saturating_sub(2),
        ..NodeSpec::default()
    };
    let nodes: Vec<NodeSpec> = (0..nodes).map(&mut node).collect();
    let mut world = World::with_round_size(seed, shards, jobs_per_round, Policy::default(), nodes);
    world.nodes.iter_mut().for_each(|node| node.is_erratic = false);
    world.settle();
    world
}

#[test]
fn all_shards_hold_work_at_once_for_jobs_of_one_task() {
    each_seed(0..4, |seed| {
        let mut world = calm(seed, 8, Policy::default(), 96, 4);
        world.is_checked = false;
        (0..384).for_each(|_| _ = world.submit_as("a", job(1, 1, 60_000), false));
        world.run_for(100);
        assert_eq!((world.started.len(), world.server.unwrap().most_shards_at_work), (384, 8));
    });
}

#[test]
fn one_shard_and_eight_start_the_same_tasks_at_the_same_times() {
    each_seed(0..20, |seed| {
        let starts = |shards| {
            let (mut world, mut rng) = (varied(seed, shards, 256, 10), ChaCha8Rng::seed_from_u64(seed));
            let slots: u64 = world.nodes.iter().map(|node| node.join.spec.capacity.cpus / 2).sum();
            // No two tasks end at one moment, for then chance would decide which the server hears of first.
            for _ in 0..slots {
                world.submit_as("a", job(1, 2, 100 * slots), false);
                world.run_for(100);
            }
            for _ in 0..60 {
                let tasks = job(rng.random_range(4..12), 2, 100 * slots);
                let spec = JobSpec { priority: rng.random_range(0..3), rerun: false, ..tasks };
                world.submit_as(["a", "b", "c", "d"][rng.random_range(0..4)], spec, false);
                world.run_for(300);
            }
            let mut starts: Vec<_> = world.started.iter().map(|(at, key)| (*at, key.job, key.position)).collect();
            starts.sort();
            starts
        };
        assert_eq!(starts(1), starts(8));
    });
}

/// A later job that needs at least as much as one that still waits has taken room that the earlier one could have had.
#[test]
fn a_job_is_overtaken_by_no_more_than_the_other_shards_get_in_one_round() {
    const SHARDS: usize = 4;
    const JOBS_PER_ROUND: usize = 2;
    let overtaken = std::cell::Cell::new(0);
    each_seed(0..60, |seed| {
        let mut world = varied(seed, SHARDS, JOBS_PER_ROUND, 24);
        world.is_checked = false;
        let mut needs = Vec::new();
        for _ in 0..150 {
            let resources = Resources { cpus: world.rng.random_range(1..=3), mem: world.rng.random_range(0..=4) };
            let gpus = Gpus(if world.rng.random_bool(0.15) { 1000 } else { 0 });
            let id = world.submit_as("a", JobSpec { resources, gpus, ..job(1, 1, 60_000) }, false);
            needs.push((id, resources, gpus));
        }
        world.run_for(100);
        let (started, waiting): (Vec<_>, Vec<_>) =
            needs.into_iter().partition(|(id, ..)| world.start_of(*id).is_some());
        for (id, resources, gpus) in waiting {
            let later = || started.iter().filter(|other| other.0 > id);
            assert!(later().all(|other| (other.1, other.2) != (resources, gpus)), "jobs of one shape keep their order");
            let count = later().filter(|other| other.1.covers(resources) && other.2.0 >= gpus.0).count();
            assert!(count <= (SHARDS - 1) * JOBS_PER_ROUND, "job {id} is overtaken by {count}");
            overtaken.set(overtaken.get() + count);
        }
    });
    assert!(overtaken.get() > 0 || std::env::var_os("SEEDS").is_some(), "the shards never reordered anything");
}

#[test]
fn a_result_shares_its_commit_with_the_grant_that_it_allows() {
    each_seed(0..8, |seed| {
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), 1, 2);
        world.commits_wait = true;
        let first = world.submit_as("a", job(1, 2, 500), false);
        let second = world.submit_as("b", job(1, 1, 500), false);
        world.run_for(1000);
        assert_eq!(world.disk.jobs[&first].ended_in, world.disk.jobs[&second].granted_in);
        assert!(world.disk.jobs[&first].ended_in.is_some());
    });
}

#[test]
fn a_stuck_shard_stops_the_others_for_two_ticks_at_most() {
    each_seed(0..8, |seed| {
        let mut world = calm(seed, 4, Policy::default(), 32, 1);
        world.commits_wait = false;
        world.server.as_mut().unwrap().shards[seed as usize % 4].is_stuck = true;
        let array = world.submit_as("a", job(32, 1, 200), false);
        world.run_for(3000);
        assert_eq!(world.disk.jobs[&array].counts.succeeded, 32);
    });
}
