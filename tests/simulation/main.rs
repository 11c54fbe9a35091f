//! The real state machines of Queue, shards and Agents, driven through seeded faults. `SEEDS=A-B` picks the seeds.

mod disk;
mod node;
mod policy;
mod server;
mod shards;
#[path = "../../bench/workload.rs"]
mod workload;
mod world;

use world::World;

fn each_seed(default: impl IntoIterator<Item = u64>, scenario: impl Fn(u64)) {
    let chosen = std::env::var("SEEDS").ok().map(|text| {
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        first.parse().unwrap()..last.parse::<u64>().unwrap() + 1
    });
    for seed in chosen.map_or_else(|| Vec::from_iter(default), Vec::from_iter) {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| scenario(seed)));
        assert!(outcome.is_ok(), "failed with SEEDS={seed}");
    }
}

#[test]
fn the_promises_hold_through_crashes_and_partitions() {
    each_seed(0..200, |seed| {
        let mut world = World::new(seed, 1 + seed as usize % 3, 4, seed % 2 == 1);
        for _ in 0..400 {
            world.maybe_use();
            world.maybe_break();
            world.maybe_administer();
            world.stir();
            world.advance();
        }
        world.heal();
        world.run_to_the_end();
    });
}

#[test]
fn no_task_waits_beside_room_and_earlier_jobs_go_first_with_any_number_of_shards() {
    each_seed(0..100, |seed| {
        let mut world = World::new(seed, [1, 8][seed as usize % 2], 12, false);
        for _ in 0..200 {
            world.maybe_use();
            world.settle();
            world.assert_no_room_is_wasted();
            world.advance();
        }
        world.heal();
        world.run_to_the_end();
    });
}

#[test]
fn a_backlog_starts_in_submit_order_across_shards() {
    each_seed(0..100, |seed| World::new(seed, 8, 12, false).assert_backlog_starts_in_order());
}

#[test]
fn limits_and_licences_hold_and_all_work_ends() {
    each_seed(0..100, |seed| {
        let mut world = World::new(seed, [1, 8][seed as usize % 2], 6, true);
        for _ in 0..400 {
            world.maybe_use();
            world.stir();
            world.assert_limits_hold();
            world.advance();
        }
        world.run_to_the_end();
    });
}

#[test]
fn short_jobs_take_over_each_others_slots_within_all_limits_and_through_faults() {
    let prefetched = std::cell::Cell::new(0);
    each_seed(0..60, |seed| {
        let (mut world, has_faults) = (World::new(seed, 1 + seed as usize % 3, 3, seed % 4 == 3), seed % 3 > 0);
        for step in 0..200 {
            if step % 50 == 0 {
                world.submit_burst();
            }
            if step % 3 == 0 {
                world.maybe_use();
            }
            if has_faults {
                world.maybe_break();
            } else {
                world.assert_limits_hold();
            }
            world.stir();
            world.advance();
        }
        world.heal();
        world.run_to_the_end();
        prefetched.set(prefetched.get() + world.prefetched_jobs);
    });
    assert!(prefetched.get() > 0, "no job was prefetched");
}
