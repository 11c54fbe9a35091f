//! The scheduler alone, on nodes that start no process.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dunlin::model::resources::Resources;

use crate::cluster::{Cluster, System, millis, timed};
use crate::everyday::{TRUE, per_second};
use crate::report::{Goal, Report, interleaved, worst};
use crate::{Workload, bulk};

pub const WORKLOADS: &[Workload] = &[("no-op", no_op_tasks), ("nodes", ten_thousand_nodes), ("shards", shards)];

fn simulating(shards: Option<usize>) -> Cluster {
    let shards = shards.map(|shards| format!("--shards={shards}"));
    Cluster::start(System::Dunlin, &["--allow-simulated"].into_iter().chain(shards.as_deref()).collect::<Vec<_>>())
}

/// What each of the server's threads has spent on the CPU since `before`, in µs for each of `tasks`.
fn cpu_by_thread(cluster: &Cluster, before: &BTreeMap<String, f64>, tasks: u32) -> BTreeMap<String, f64> {
    let spent = |(name, seconds): (String, f64)| {
        let micros = (seconds - before.get(&name).unwrap_or(&0.0)) * 1e6;
        (name, micros / f64::from(tasks))
    };
    cluster.cpu_seconds().into_iter().map(spent).collect()
}

fn negotiators(cpu: &BTreeMap<String, f64>) -> Vec<f64> {
    cpu.iter().filter(|(name, _)| name.starts_with("negotiator")).map(|(_, micros)| *micros).collect()
}

fn no_op_tasks(report: &mut Report) {
    const TASKS: u32 = 1_000_000;
    let array = format!("1-{TASKS}");
    let stubbed = std::env::var_os("HQ_ZERO").map(|binary| {
        let rates = interleaved(&[(8, 32), (100, 32), (32, 256)], 1, |(nodes, slots)| {
            let mut cluster = Cluster::start_binary(System::HyperQueue, binary.clone().into(), &[]);
            cluster.add_nodes(nodes, slots);
            // At its rate on 8 nodes, a million tasks would take minutes.
            let tasks = if nodes == 8 { TASKS / 10 } else { TASKS };
            [per_second(tasks, timed(&mut cluster.run(&["--array", &format!("1-{tasks}")], TRUE)))]
        });
        worst(&rates.concat())
    });
    let results = interleaved(&[8, 1000], 3, |nodes| {
        let mut cluster = simulating(None);
        cluster.simulate("sim", nodes, &["--cpus", "32"]);
        let before = cluster.cpu_seconds();
        let rate = per_second(TASKS, timed(&mut cluster.run(&["--array", &array], TRUE)));
        let cpu = cpu_by_thread(&cluster, &before, TASKS);
        assert_eq!(cluster.number("SELECT count(*) FROM attempts WHERE state = 'succeeded'"), f64::from(TASKS));
        [rate, cpu["store"], cpu["queue"], negotiators(&cpu).iter().sum()]
    });
    for (nodes, result) in ["8", "1,000"].into_iter().zip(&results) {
        let row = format!("1,000,000 no-op tasks on {nodes} nodes × 32, tasks/s");
        report.row(&row, result[0], ("HyperQueue's best, stubbed out", stubbed), Goal::AtLeast(2.0));
    }
    for (actor, micros) in ["Store", "Queue", "all shards"].into_iter().zip(&results[1][1..]) {
        report.figure(&format!("CPU for each task on 1,000 nodes: {actor}, µs"), *micros);
    }
}

fn ten_thousand_nodes(report: &mut Report) {
    let mut cluster = simulating(None);
    cluster.simulate("sim", 10_000, &["--cpus", "32"]);
    let submitted = jiff::Timestamp::now();
    timed(&mut cluster.submit(&["--array", "1-100000000"], &["sleep", "30"]));
    std::thread::sleep(Duration::from_secs(123));
    let memory = cluster.peak_memory();
    // From the attempts' own times, as the nodes took them.
    let [from, to] = [30.0, 120.0].map(|second| submitted.as_duration().as_secs_f64() + second);
    let busy = cluster.number(&format!(
        "SELECT sum(max(0, min(coalesce(unixepoch(finished_at, 'subsec'), {to}), {to}) - max(unixepoch(started_at, 'subsec'), {from})))
         FROM attempts"
    ));
    let row = "10,000 nodes × 32, tasks of 30 s: CPUs busy from second 30 to 120, %";
    report.row(row, 100.0 * busy / (320_000.0 * 90.0), ("all", Some(100.0)), Goal::AtLeast(0.98));
    report.row("the same: peak server memory, MiB", memory, ("1 GiB", Some(1024.0)), Goal::AtMost(1.0));
    let began = Instant::now();
    cluster.restart_server();
    cluster.await_nodes();
    report.figure("the same: `kill -9` until all have rejoined, s", millis(began) / 1000.0);
    assert_eq!(cluster.number("SELECT count(*) FROM attempts WHERE attempt > 1 OR state = 'failed'"), 0.0);
}

/// Single jobs of many shapes, so that each needs a match of its own, on nodes of many sizes.
fn shards(report: &mut Report) {
    const JOBS: u32 = 50_000;
    let results = interleaved(&[1, 2, 8], 3, |shards| {
        let mut cluster = simulating(Some(shards));
        for class in 0..40 {
            let (cpus, mem) = ((8 + 3 * class).to_string(), format!("{}G", 16 + (class * 37) % 40 * 12));
            cluster.simulate(&format!("class{class}"), 25, &["--cpus", &cpus, "--mem", &mem]);
        }
        let shape = |job: usize| Resources { cpus: 1 + job as u64 % 50, mem: (1 + job as u64 / 50 % 40 * 5) << 30 };
        bulk::submit(&cluster, JOBS as usize, true, |job| ("0", shape(job)));
        let (before, began) = (cluster.cpu_seconds(), Instant::now());
        timed(&mut cluster.command(&["release", "--all"]));
        cluster.wait_for_all();
        let cpu = cpu_by_thread(&cluster, &before, JOBS);
        [per_second(JOBS, millis(began)), worst(&negotiators(&cpu)), cpu["queue"], cpu["store"]]
    });
    let row = "50,000 jobs in 2,000 shapes on 1,000 nodes in 40 classes, two shards, jobs/s";
    report.row(row, results[1][0], ("one shard", Some(results[0][0])), Goal::None);
    for (shards, result) in [("two", results[1]), ("eight", results[2])] {
        report.row(
            &format!("CPU for each job: the busiest of {shards} shards, µs"),
            result[1],
            ("one shard", Some(results[0][1])),
            Goal::None,
        );
    }
    report.figure("CPU for each job at eight shards: Queue, µs", results[2][2]);
    report.figure("CPU for each job at eight shards: Store, µs", results[2][3]);
}
