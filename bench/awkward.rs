//! Work and surroundings that are not the easy case: each kind of work, in each kind of place.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use crate::Workload;
use crate::cluster::{Cluster, System, command, millis, systems, timed};
use crate::everyday::{TRUE, beside_hyperqueue, idle_runs, per_second};
use crate::graphs;
use crate::report::{Goal, Report, interleaved, median};

pub const WORKLOADS: &[Workload] = &[
    ("big-env", big_environment),
    ("long-script", long_script),
    ("nearby", |report| in_surroundings(report, "", |system| Cluster::start(system, &[]))),
    ("slow-link", |report| in_surroundings(report, "5 ms each way: ", behind_slow_link)),
    ("slow-disk", |report| in_surroundings(report, "syncs of 10 ms: ", on_slow_disk)),
];

const FASTER: Goal = Goal::AtLeast(1.0);
const SOONER: Goal = Goal::AtMost(1.0);

fn behind_slow_link(system: System) -> Cluster {
    let mut cluster = Cluster::start(system, &[]);
    cluster.delay_nodes(Duration::from_millis(5));
    cluster
}

fn on_slow_disk(system: System) -> Cluster {
    let library = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("slow_sync.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/bench/slow_sync.c");
    timed(command("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library));
    Cluster::start_with(system, &[("LD_PRELOAD", library.as_os_str())])
}

/// One `run` after a pause, and an array.
fn alone_and_as_array(run: impl Fn(&[&str]) -> std::process::Command) -> [f64; 2] {
    let once = |_| {
        std::thread::sleep(Duration::from_millis(50));
        timed(&mut run(&[]))
    };
    [median(&Vec::from_iter((0..20).map(once))), per_second(2000, timed(&mut run(&["--array", "1-2000"])))]
}

fn big_environment(report: &mut Report) {
    let variables = Vec::from_iter((0..1000).map(|number| format!("MODULE_{number}={}", "/opt/lib:".repeat(22))));
    let results = interleaved(&systems(), 3, |system| {
        let cluster = Cluster::with_slots(system, 4);
        alone_and_as_array(|options| {
            // HyperQueue passes on only what it is given.
            let given = variables.iter().flat_map(|entry| ["--env", entry]).filter(|_| system == System::HyperQueue);
            let mut run = cluster.run(&Vec::from_iter(given.chain(options.iter().copied())), TRUE);
            run.envs(variables.iter().filter_map(|entry| entry.split_once('=')).filter(|_| system == System::Dunlin));
            run
        })
    });
    let rows = [("1,000 variables of 200 bytes: `run`, median ms", SOONER), ("the same: an array, tasks/s", FASTER)];
    beside_hyperqueue(report, &results, rows);
}

fn long_script(report: &mut Report) {
    let text =
        format!("#!/bin/sh\nexit 0\n{}", "echo \"a line of data that the script carries along\"\n".repeat(20_000));
    let results = interleaved(&systems(), 3, |system| {
        let cluster = Cluster::with_slots(system, 4);
        let script = cluster.path("long.sh");
        std::fs::write(&script, &text).expect("the script is written");
        std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).expect("it is ours");
        alone_and_as_array(|options| {
            let mut run = cluster.run(options, &[]);
            run.arg(&script);
            run
        })
    });
    let rows = [("a script of 1 MB: `run`, median ms", SOONER), ("the same: an array, tasks/s", FASTER)];
    beside_hyperqueue(report, &results, rows);
}

/// Small arrays, which wait for 4 slots. Returns tasks a second.
fn mixed_sizes(cluster: &Cluster) -> f64 {
    let (began, mut tasks) = (Instant::now(), 0);
    for job in 0..100 {
        let (count, cpus) = (1 + job * 37 % 50, (1 + job * 7 % 4).to_string());
        timed(&mut cluster.submit(&["--array", &format!("1-{count}"), "--cpus", &cpus], TRUE));
        tasks += count;
    }
    cluster.wait_for_all();
    per_second(tasks, millis(began))
}

/// As `xargs -P` would submit them.
fn submit_single_jobs(cluster: &Cluster, count: u32) {
    const CLIENTS: u32 = 8;
    std::thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| (0..count / CLIENTS).map(|_| timed(&mut cluster.submit(&[], TRUE))).sum::<f64>());
        }
    });
}

fn in_surroundings(report: &mut Report, place: &str, start: fn(System) -> Cluster) {
    const JOBS: u32 = 2000;
    const CHATTY_TASKS: u32 = 200;
    let results = interleaved(&systems(), 3, |system| {
        let mut cluster = start(system);
        submit_single_jobs(&cluster, JOBS);
        let began = Instant::now();
        cluster.start_nodes(1, 4);
        cluster.wait_for_all();
        let backlog = per_second(JOBS, millis(began));
        let began = Instant::now();
        submit_single_jobs(&cluster, JOBS);
        cluster.wait_for_all();
        let as_they_come = per_second(JOBS, millis(began));
        let run = median(&idle_runs(&cluster, 20));
        let in_a_row = per_second(100, (0..100).map(|_| timed(&mut cluster.submit(&[], TRUE))).sum());
        let array = per_second(4000, timed(&mut cluster.run(&["--array", "1-4000"], TRUE)));
        let stream = cluster.path("stream");
        std::fs::create_dir(&stream).expect("a folder");
        // HyperQueue's nodes write their output to a folder that it takes to be shared.
        let mut chatty = cluster.either(&["submit"], &["submit", "--stream", &stream.to_string_lossy()]);
        chatty.args(["--array", &format!("1-{CHATTY_TASKS}"), "--", "seq", "150000"]);
        let began = Instant::now();
        timed(&mut chatty);
        cluster.wait_for_all();
        let chatty = per_second(CHATTY_TASKS, millis(began));
        [run, in_a_row, array, backlog, as_they_come, mixed_sizes(&cluster), chatty, graphs::rate(&cluster, &[1; 100])]
    });
    let rows = [
        ("`run`, median ms", SOONER),
        ("submits in a row, per s", FASTER),
        ("an array, tasks/s", FASTER),
        ("2,000 waiting single jobs, jobs/s", FASTER),
        ("2,000 single jobs from 8 clients, jobs/s", FASTER),
        ("100 arrays of 1 to 50 tasks of 1 to 4 CPUs, tasks/s", FASTER),
        ("tasks that print 0.9 MiB, tasks/s", FASTER),
        ("a chain of 100, tasks/s", FASTER),
    ];
    let rows = rows.map(|(row, goal)| (format!("{place}{row}"), goal));
    beside_hyperqueue(report, &results, rows.each_ref().map(|(row, goal)| (row.as_str(), *goal)));
}
