//! Fair share, backfill and preemption, on nodes that never fail.

use std::collections::BTreeMap;
use std::time::Duration;

use dunlin::model::ids::JobId;
use dunlin::model::need::Gpus;
use dunlin::model::node::NodeSpec;
use dunlin::model::policy::{Account, Limits, People, Policy};
use dunlin::model::resources::Resources;
use dunlin::model::spec::JobSpec;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::each_seed;
use crate::workload::{self, Judged, Mix};
use crate::world::{LICENCE, World};

pub fn calm(seed: u64, shards: usize, policy: Policy, nodes: usize, cpus: u64) -> World {
    let node = NodeSpec { capacity: Resources { cpus, mem: 4 * cpus }, gpus: 2, ..NodeSpec::default() };
    let mut world = World::with_nodes(seed, shards, policy, vec![node; nodes]);
    world.nodes.iter_mut().for_each(|node| node.is_erratic = false);
    world.settle();
    world
}

pub fn job(tasks: u32, cpus: u64, millis: u64) -> JobSpec {
    let (name, array) = (millis.to_string(), format!("1-{tasks}").parse().unwrap());
    JobSpec { name, array, resources: Resources { cpus, mem: 0 }, ..JobSpec::command("task") }
}

pub fn limited(spec: JobSpec) -> JobSpec {
    JobSpec { time_limit_ms: Some(spec.name.parse().unwrap()), ..spec }
}

const ENDLESS: u32 = 1_000_000;

impl World {
    pub fn run_for(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while self.now < end {
            self.settle();
            self.advance();
        }
        self.settle();
    }

    pub fn start_of(&self, job: JobId) -> Option<Duration> {
        self.started.iter().find(|(_, key)| key.job == job).map(|(at, _)| *at)
    }

    /// The mean of the CPUs that each user has, in percent.
    fn split_over(&mut self, millis: u64) -> BTreeMap<String, f64> {
        let mut cpus = BTreeMap::<String, f64>::new();
        for _ in 0..millis / 100 {
            self.run_for(100);
            for process in self.nodes.iter().flat_map(|node| node.processes.values()) {
                *cpus.entry(process.start.job.owner.clone()).or_default() += process.start.resources.cpus as f64;
            }
        }
        let all: f64 = cpus.values().sum();
        cpus.into_iter().map(|(user, cpus)| (user, 100.0 * cpus / all)).collect()
    }
}

#[track_caller]
fn assert_near(split: &BTreeMap<String, f64>, user: &str, percent: f64) {
    assert!((split[user] - percent).abs() <= 5.0, "{user} should have {percent}% in {split:?}");
}

#[test]
fn equal_users_converge_whatever_their_tasks_are_like() {
    each_seed(0..12, |seed| {
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), [1, 3, 8][seed as usize % 3], 4);
        world.submit_as("alice", job(ENDLESS, 1, 200), false);
        world.run_for(5000);
        world.submit_as("bob", job(ENDLESS, [1, 2, 4, 1][seed as usize / 3], 900), false);
        world.run_for(15_000);
        assert_near(&world.split_over(40_000), "bob", 50.0);
    });
}

#[test]
fn accounts_share_by_weight_and_their_users_equally() {
    let account = |weight| Account { weight, users: People::default(), limits: Limits::default() };
    let policy =
        Policy { accounts: [("big".into(), account(3.0)), ("small".into(), account(1.0))].into(), ..Policy::default() };
    let mut world = calm(0, 2, policy, 4, 4);
    for (user, account) in [("a", "big"), ("b", "small"), ("c", "small")] {
        world.submit_as(user, JobSpec { account: Some(account.into()), ..job(ENDLESS, 1, 300) }, false);
    }
    let split = world.split_over(20_000);
    [("a", 75.0), ("b", 12.5), ("c", 12.5)].into_iter().for_each(|(user, percent)| assert_near(&split, user, percent));
}

#[test]
fn the_dominant_resource_counts() {
    // A task of the first takes a quarter of the memory, and one of the second a sixteenth of the CPUs.
    let mut world = calm(0, 1, Policy::default(), 1, 16);
    world.submit_as("hungry", JobSpec { resources: Resources { cpus: 1, mem: 16 }, ..job(ENDLESS, 1, 300) }, false);
    world.submit_as("lean", JobSpec { resources: Resources { cpus: 1, mem: 2 }, ..job(ENDLESS, 1, 300) }, false);
    world.run_for(5000);
    assert_near(&world.split_over(20_000), "lean", 80.0);
}

#[test]
fn a_newcomer_takes_the_next_free_slot() {
    each_seed(0..20, |seed| {
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), 3, 4);
        world.submit_as("flood", job(ENDLESS, 1, 100), false);
        world.run_for(2000);
        let (newcomer, before) = (world.submit_as("new", job(1, 1, 100), false), world.now);
        world.run_for(100);
        assert_eq!(world.start_of(newcomer), Some(before + world.step));
    });
}

#[test]
fn a_wide_job_starts_under_an_endless_stream_without_time_limits() {
    each_seed(0..20, |seed| {
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), 1 + seed as usize % 3, 4);
        let mut wide = None;
        for step in 0..150 {
            let (user, millis) = (["a", "b"][step % 2], world.rng.random_range(500..2000));
            world.submit_as(user, job(2, 1, millis), false);
            wide = wide.or((step == 3).then(|| world.submit_as("a", job(1, 4, 100), false)));
            world.run_for(100);
        }
        assert!(world.start_of(wide.unwrap()).is_some_and(|at| at < Duration::from_secs(8)));
    });
}

#[test]
fn a_reservation_leaves_a_node_whose_task_never_ends() {
    let mut world = calm(0, 1, Policy::default(), 2, 2);
    world.submit_as("a", job(1, 1, 10_000_000), false);
    world.submit_as("a", job(3, 1, 1500), false);
    world.run_for(100);
    let wide = world.submit_as("a", job(1, 2, 100), false);
    world.submit_as("a", job(ENDLESS, 1, 1500), false);
    world.run_for(30_000);
    assert!(world.start_of(wide).is_some());
}

#[test]
fn a_task_that_needs_many_licences_is_not_starved_by_those_that_need_one() {
    let mut world = calm(0, 2, Policy { licences: [("licence".into(), 3)].into(), ..Policy::default() }, 2, 4);
    let needing = |count, spec| JobSpec { counted: [("licence".into(), count)].into(), ..spec };
    for millis in [300, 500, 700] {
        world.submit_as("a", JobSpec { max_running: Some(1), ..needing(1, job(ENDLESS, 1, millis)) }, false);
    }
    world.run_for(1000);
    let (greedy, free) =
        (world.submit_as("b", needing(3, job(1, 1, 100)), false), world.submit_as("a", job(1, 1, 100), false));
    world.run_for(800);
    let [greedy, free] = [greedy, free].map(|job| world.start_of(job).expect("it starts"));
    assert!(free < greedy, "{free:?} {greedy:?}");
}

#[test]
fn backfill_never_delays_the_first_job_in_line() {
    each_seed(0..40, |seed| {
        let start = |backlog: usize| {
            let (mut world, mut rng) =
                (calm(seed, [1, 8][seed as usize % 2], Policy::default(), 3, 8), ChaCha8Rng::seed_from_u64(seed));
            let mut small = |world: &mut World| {
                world.submit_as("a", limited(job(1, rng.random_range(1..4), 100 * rng.random_range(1..40))), false)
            };
            (0..10).for_each(|_| _ = small(&mut world));
            // So that the wide job is the first in line.
            while world.started.len() < 10 {
                world.run_for(100);
            }
            let (wide, submitted) = (world.submit_as("a", limited(job(1, 8, 1000)), false), world.now);
            (0..backlog).for_each(|_| _ = small(&mut world));
            world.run_for(6000);
            let at = world.start_of(wide).unwrap();
            (at - submitted, world.started.iter().filter(|(started, key)| key.job > wide && *started < at).count())
        };
        let ((alone, _), (followed, backfilled)) = (start(0), start(100));
        assert_eq!(followed, alone);
        assert!(backfilled > 0 || alone < Duration::from_millis(1500));
    });
}

#[test]
fn preemption_takes_the_fewest_victims() {
    each_seed(0..10, |seed| {
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), 2, 4);
        let mut fill = |spec| {
            let id = world.submit_as("a", JobSpec { preemptible: true, ..spec }, false);
            world.run_for(200);
            id
        };
        let (large, with_gpu) = (fill(job(1, 3, 60_000)), fill(JobSpec { gpus: Gpus(1000), ..job(1, 1, 60_000) }));
        let small = fill(job(4, 1, 60_000));
        let urgent = world.submit_as("b", job(1, 3, 60_000), false);
        world.run_for(500);
        assert!(world.start_of(urgent).is_some());
        assert_eq!([large, with_gpu, small].map(|job| world.disk.jobs[&job].counts.waiting), [1, 0, 0]);
    });
}

/// Prints the table in docs/scaling.md, with `--nocapture`.
#[test]
fn backfill_raises_utilisation_and_shortens_waits() {
    const MIX: Mix = Mix { nodes: 16, cpus: 16, jobs: 1500, users: 8, unit: Duration::from_secs(10) };
    let replay = |backfill, shards| {
        let mut world = calm(1, shards, Policy { backfill, ..Policy::default() }, MIX.nodes, MIX.cpus);
        (world.step, world.is_checked) = (Duration::from_secs(1), false);
        let (jobs, began) = (workload::generate(&MIX, 1), world.now);
        let mut arrivals = jobs.iter().peekable();
        while world.started.len() < jobs.len() {
            while let Some(one) = arrivals.next_if(|one| began + one.arrives <= world.now) {
                let spec = job(1, one.cpus, one.length.as_millis() as u64);
                world.submit_as(
                    &format!("u{}", one.user),
                    JobSpec { time_limit_ms: Some(one.limit.as_millis() as u64), ..spec },
                    false,
                );
            }
            world.run_for(1000);
        }
        let starts: BTreeMap<JobId, Duration> = world.started.iter().map(|(at, key)| (key.job, *at - began)).collect();
        let result = workload::judge(&MIX, &jobs, &starts.into_values().collect::<Vec<_>>());
        let Judged { utilisation, mean_wait, narrow_wait, wide_wait } = result;
        println!(
            "| {backfill} | {shards} | {utilisation:.1}% | {mean_wait:.0} s | {narrow_wait:.0} s | {wide_wait:.0} s |"
        );
        result
    };
    let [off, on, sharded] = [(false, 1), (true, 1), (true, 8)].map(|(backfill, shards)| replay(backfill, shards));
    assert!(on.utilisation > off.utilisation && on.mean_wait < off.mean_wait && on.narrow_wait < off.narrow_wait / 2.0);
    assert!((on.utilisation - sharded.utilisation).abs() < 2.0);
}

#[test]
fn jobs_that_wait_for_other_nodes_do_not_use_up_the_reservations() {
    let node = |gpus| NodeSpec { capacity: Resources { cpus: 4, mem: 100 }, gpus, ..NodeSpec::default() };
    let mut world = World::with_nodes(0, 1, Policy::default(), [node(1), node(0)]);
    world.nodes.iter_mut().for_each(|node| node.is_erratic = false);
    // Each needs less memory than the one before, so none stands for those behind it.
    for minutes in 1..100 {
        let resources = Resources { cpus: 4, mem: 100 - minutes };
        world.submit_as("a", JobSpec { gpus: Gpus(1000), resources, ..limited(job(1, 4, 60_000 * minutes)) }, false);
    }
    world.submit_as("a", job(1, 1, 700), false);
    world.run_for(200);
    let wide = world.submit_as("a", job(1, 4, 100), false);
    world.submit_as("a", job(ENDLESS, 1, 1100), false);
    world.run_for(2000);
    assert!(world.start_of(wide).is_some());
}

#[test]
fn preemption_works_on_a_cluster_too_large_to_look_at_whole() {
    let mut world = calm(0, 2, Policy::default(), 80, 256);
    world.is_checked = false;
    world.submit_as("a", JobSpec { preemptible: true, ..job(ENDLESS, 1, 600_000) }, false);
    world.run_for(200);
    world.submit_as("b", JobSpec { require: Some("name == 'n3'".into()), gpus: Gpus(3000), ..job(1, 1, 100) }, false);
    let urgent = world.submit_as("b", job(1, 1, 100), false);
    world.run_for(1500);
    assert!(world.start_of(urgent).is_some());
}

#[test]
fn a_reservation_holds_against_fair_share_and_why_says_so() {
    let mut world = calm(0, 1, Policy::default(), 1, 4);
    world.submit_as("a", job(1, 1, 60_000), false);
    let wide = world.submit_as("a", job(1, 4, 100), false);
    world.submit_as("a", job(1, 1, 100), false);
    world.run_for(500);
    let newcomer = world.submit_as("b", job(1, 1, 100), false);
    world.run_for(500);
    let why = world.why(newcomer).unwrap();
    assert_eq!((why.ahead[0].job, &*why.ahead[0].because, why.estimated_start), (wide, "it has a reservation", None));
}

pub fn wide(nodes: u32, spec: JobSpec) -> JobSpec {
    JobSpec { nodes: Some(nodes), ..spec }
}

#[test]
fn jobs_with_several_nodes_start_whole_and_in_turn_under_a_stream_of_small_ones() {
    each_seed(0..12, |seed| {
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), 8, 4);
        let small = job(ENDLESS, 1, 700);
        world.submit_as("alice", if seed % 4 < 2 { limited(small) } else { small }, false);
        world.run_for(2000);
        // No two of them fit at once, and each could hold what the next waits for.
        let jobs = ["bob", "carol", "dave"].map(|user| world.submit_as(user, wide(6, job(1, 4, 1000)), false));
        for _ in 0..80 {
            world.run_for(100);
            for job in jobs {
                let parts = world.nodes.iter().flat_map(|node| node.processes.iter()).filter(|(key, _)| key.job == job);
                let parts = parts.filter(|(_, process)| process.stop.is_none()).count();
                assert!([0, 6].contains(&parts), "job {job} has {parts} nodes");
            }
        }
        assert!(jobs.iter().all(|job| world.disk.jobs[job].counts.succeeded == 1));
    });
}

#[test]
fn short_tasks_use_the_nodes_that_wait_for_the_last_of_a_wide_job_and_never_delay_it() {
    each_seed(0..4, |seed| {
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), 4, 4);
        let began = world.now;
        world.submit_as("alice", limited(job(1, 4, 5000)), false);
        world.run_for(100);
        let all = world.submit_as("alice", wide(4, job(1, 4, 1000)), false);
        let [long, short] = [9000, 1000].map(|millis| world.submit_as("alice", limited(job(100, 1, millis)), false));
        world.run_for(8000);
        let [all, long, short] = [all, long, short].map(|job| world.start_of(job).unwrap() - began);
        assert!(
            short < Duration::from_millis(500) && all < Duration::from_millis(5300) && long > all,
            "{:?}",
            [all, long, short]
        );
    });
}

#[test]
fn a_job_with_several_nodes_preempts_on_all_of_them_or_on_none() {
    let mut world = calm(0, 2, Policy::default(), 3, 4);
    let fixed = world.submit_as("alice", job(1, 4, 5000), false);
    world.run_for(100);
    let yielding = world.submit_as("alice", JobSpec { preemptible: true, ..wide(2, job(1, 4, 60_000)) }, false);
    world.run_for(500);
    let urgent = world.submit_as("bob", wide(3, job(1, 4, 1000)), false);
    world.run_for(3000);
    let starts = |world: &World, job| world.started.iter().filter(|(_, key)| key.job == job).count();
    assert_eq!([world.disk.jobs[&yielding].counts.running, starts(&world, urgent) as u64], [1, 0]);
    world.run_for(6000);
    assert_eq!([fixed, urgent, yielding].map(|job| starts(&world, job)), [1, 1, 2]);
}

#[test]
fn prefetched_jobs_keep_nobody_from_a_slot_or_a_licence() {
    each_seed(0..6, |seed| {
        let licences = [(LICENCE.to_owned(), 4)];
        let side = |side: &str| NodeSpec {
            capacity: Resources { cpus: 4, mem: 0 },
            labels: [("side".into(), side.into())].into(),
            ..NodeSpec::default()
        };
        let policy = Policy { licences: licences.clone().into(), ..Policy::default() };
        let mut world = World::with_nodes(seed, 2, policy, ["left", "right"].map(side));
        world.nodes.iter_mut().for_each(|node| node.is_erratic = false);
        let on = |side: &str, count| JobSpec {
            require: Some(format!("labels.side == '{side}'")),
            counted: [(LICENCE.into(), count)].into(),
            ..job(1, 1, 5)
        };
        (0..1000).for_each(|_| _ = world.submit_as("alice", on("left", 1), false));
        world.run_for(1000);
        assert!(world.prefetched_jobs >= 20, "{}", world.prefetched_jobs);
        for rival in [on("left", 1), on("right", 3)] {
            let (id, submitted) = (world.submit_as("bob", rival, false), world.now);
            world.run_for(1000);
            assert!(world.start_of(id).is_some_and(|at| at - submitted <= Duration::from_millis(300)));
        }
    });
}

#[test]
fn prefetched_tasks_go_back_once_the_task_before_them_has_turned_out_long() {
    let on_node =
        |world: &World, id| world.disk.jobs[&id].ranges.values().any(|range| range.status.placement().is_some());
    let mut world = calm(0, 1, Policy::default(), 1, 1);
    let lengths = [10, 10, 60_000, 10, 10];
    let jobs = lengths.map(|millis| world.submit_as("alice", job(1, 1, millis), false));
    world.run_for(300);
    assert!(world.start_of(jobs[2]).is_some() && on_node(&world, jobs[3]), "the fourth waits behind the third");
    world.run_for(500);
    assert_eq!([on_node(&world, jobs[3]), on_node(&world, jobs[4])], [false; 2]);
}

#[test]
fn jobs_with_several_nodes_preempt_side_by_side() {
    each_seed(0..4, |seed| {
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), 12, 4);
        world.submit_as("alice", JobSpec { preemptible: true, ..job(12, 4, 60_000) }, false);
        world.run_for(300);
        let urgent =
            [1, 2, 3, 4].map(|minutes| world.submit_as("bob", limited(wide(3, job(1, 4, minutes * 60_000))), false));
        // A victim takes 300 ms to end.
        world.run_for(400);
        assert!(urgent.iter().all(|job| world.start_of(*job).is_some()));
    });
}

#[test]
fn an_array_is_prefetched_for_on_the_node_that_is_reserved_for_it() {
    let mut world = calm(0, 1, Policy::default(), 1, 4);
    let wide = world.submit_as("alice", job(ENDLESS, 3, 10), false);
    world.submit_as("alice", job(ENDLESS, 1, 10), false);
    world.run_for(3000);
    let started = |world: &World| world.started.iter().filter(|(_, key)| key.job == wide).count();
    let before = started(&world);
    world.nodes[0].cut_off = true;
    world.run_for(1000);
    assert!(started(&world) > before);
}

#[test]
fn a_job_that_waits_for_a_gpu_or_a_whole_node_leaves_the_next_one_its_reservation() {
    each_seed(0..24, |seed| {
        let (nodes, has_limits, blocked) = ([4, 1][seed as usize / 12], seed / 2 % 2 == 0, seed / 4 % 3);
        let mut world = calm(seed, [1, 8][seed as usize % 2], Policy::default(), nodes as usize, 8);
        let with_gpus = |tasks| JobSpec { gpus: Gpus(2000), ..limited(job(tasks, 1, 12_000)) };
        let narrow = |world: &mut World, count| {
            for _ in 0..count {
                let spec = job(1, 1, 100 * world.rng.random_range(10..20));
                world.submit_as("a", if has_limits { limited(spec) } else { spec }, false);
            }
        };
        let began = world.now;
        world.submit_as("a", with_gpus(nodes), false);
        world.run_for(3000);
        narrow(&mut world, 7 * nodes);
        world.run_for(100);
        let first = match blocked {
            0 => with_gpus(1),
            1 => job(1, 8, 100),
            _ => wide(nodes, job(1, 8, 100)),
        };
        let first = world.submit_as("a", first, false);
        let second = world.submit_as("a", limited(job(1, 6, 100)), false);
        narrow(&mut world, 300);
        world.run_for(2500);
        assert!(world.start_of(second).is_some());
        world.run_for(7000);
        assert!(world.start_of(first).is_some_and(|at| at - began <= Duration::from_millis(12_200)));
    });
}

#[test]
fn a_job_that_shares_a_reserved_node_never_delays_the_one_that_has_it() {
    each_seed(0..60, |seed| {
        let (mut world, mut rng) = (calm(seed, 1, Policy::default(), 1, 8), ChaCha8Rng::seed_from_u64(seed));
        let began = world.now;
        world.submit_as("a", limited(job(1, 1, 6000)), false);
        (0..7).for_each(|_| _ = world.submit_as("a", limited(job(1, 1, 100 * rng.random_range(5..50))), false));
        world.run_for(100);
        let first = world.submit_as("a", job(1, 8, 100), false);
        for _ in 0..40 {
            let (cpus, millis) = (rng.random_range(1..7), 100 * rng.random_range(5..50));
            world.submit_as("a", limited(job(1, cpus, millis)), false);
        }
        world.run_for(6300);
        assert!(world.start_of(first).is_some_and(|at| at - began <= Duration::from_millis(6200)));
    });
}

#[test]
fn work_that_needs_no_gpu_fills_the_other_nodes_first_on_any_number_of_shards() {
    each_seed(0..30, |seed| {
        let node = |gpus, cpus| NodeSpec { capacity: Resources { cpus, mem: 8 }, gpus, ..NodeSpec::default() };
        // The nodes with GPUs are smaller, and so the better fit.
        let nodes = [vec![node(2, 3); 40], vec![node(0, 4); 8]].concat();
        let mut world = World::with_nodes(seed, [1, 2, 8][seed as usize % 3], Policy::default(), nodes);
        world.nodes.iter_mut().for_each(|node| node.is_erratic = false);
        world.settle();
        let (jobs, tasks, cpus) = [(1, 32, 1), (32, 1, 1), (4, 4, 2), (1, 8, 3), (8, 1, 3)][seed as usize / 3 % 5];
        (0..jobs).for_each(|_| _ = world.submit_as("a", job(tasks, cpus, 60_000), false));
        world.run_for(100);
        let on_gpu_nodes = |world: &World| world.nodes[..40].iter().map(|node| node.processes.len()).sum::<usize>();
        assert_eq!((world.started.len() as u32, on_gpu_nodes(&world)), (jobs * tasks, 0));
        world.submit_as("a", job(5, 2, 60_000), false);
        world.run_for(100);
        assert_eq!(on_gpu_nodes(&world), 5);
    });
}

#[test]
fn prefetched_tasks_give_way_to_an_urgent_job_that_cannot_have_the_idle_room() {
    each_seed(0..8, |seed| {
        let mut world = calm(seed, 1 + seed as usize % 2, Policy::default(), 2, 1);
        let on_first = |spec| JobSpec { require: Some("name == 'n0'".into()), ..spec };
        let sweep = world.submit_as("a", on_first(job(100, 1, 1500)), false);
        // Its second task has just begun, and its third is prefetched.
        world.run_for(1700);
        let urgent = |spec| JobSpec { priority: 100, ..spec };
        if seed < 4 {
            world.submit_as("a", urgent(on_first(job(1, 1, 60_000))), false);
        } else {
            // Each sees room for one task.
            (0..2).for_each(|_| _ = world.submit_as("a", urgent(job(1, 1, 60_000)), false));
        }
        world.run_for(1500);
        assert_eq!(world.started.iter().filter(|(_, key)| key.job == sweep).count(), 2);
    });
}

#[test]
fn later_jobs_that_reserve_nodes_in_turn_do_not_starve_one_that_needs_them_all() {
    each_seed(0..12, |seed| {
        let nodes = [1, 16][seed as usize % 2];
        let mut world = calm(seed, 1, Policy::default(), nodes as usize, 8);
        for _ in 0..600 {
            let (cpus, millis) = ([1, 1, 3, 5][world.rng.random_range(0..4)], 100 * world.rng.random_range(5..20));
            world.submit_as("a", limited(job(nodes, cpus, millis)), false);
        }
        world.run_for(3000);
        let all = world.submit_as("b", wide(nodes, job(1, 8, 100)), false);
        world.run_for(7000);
        assert!(world.start_of(all).is_some());
    });
}

#[test]
fn an_exclusive_job_that_waits_leaves_the_next_one_its_reservation() {
    let mut world = calm(0, 1, Policy::default(), 2, 4);
    world.submit_as("a", JobSpec { gpus: Gpus(2000), ..limited(job(2, 1, 600_000)) }, false);
    world.run_for(100);
    (1..=6).for_each(|tenths| _ = world.submit_as("a", limited(job(1, 1, 500 + 100 * tenths)), false));
    world.run_for(100);
    world.submit_as("a", JobSpec { exclusive: true, ..job(1, 1, 100) }, false);
    let next = world.submit_as("a", job(1, 3, 100), false);
    world.submit_as("a", job(ENDLESS, 1, 1100), false);
    world.run_for(3000);
    assert!(world.start_of(next).is_some());
}

#[test]
fn a_gang_starts_early_although_a_later_job_shares_one_of_its_nodes() {
    let mut world = calm(0, 1, Policy::default(), 2, 4);
    world.submit_as("a", JobSpec { time_limit_ms: Some(60_000), ..job(1, 4, 1000) }, false);
    world.submit_as("a", limited(job(1, 2, 30_000)), false);
    world.run_for(100);
    let gang = world.submit_as("a", wide(2, job(1, 2, 100_000)), false);
    world.submit_as("a", limited(job(1, 4, 1000)), false);
    world.submit_as("a", limited(job(1, 1, 100)), false);
    world.run_for(1500);
    assert!(world.start_of(gang).is_some());
}
