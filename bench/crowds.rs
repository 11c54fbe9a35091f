//! Long queues and long histories: none may slow what people do beside them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dunlin::model::resources::Resources;

use crate::cluster::{Cluster, System, millis, systems, timed, wait_until};
use crate::everyday::{TRUE, beside_hyperqueue, idle_runs, per_second};
use crate::report::{Goal, Report, interleaved, median, quantile, worst};
use crate::{Workload, bulk};

pub const WORKLOADS: &[Workload] = &[
    ("cancel", mass_cancel),
    ("huge-array", huge_array),
    ("crowded", crowded_queue),
    ("unfit", unfit_shapes),
    ("storm", query_storm),
    ("history", long_history),
    ("ping", round_trips),
];

const ONE_CPU: Resources = Resources { cpus: 1, mem: 0 };

/// Half of the live tasks are in jobs of ten, and half in the last job, which fills the nodes.
pub fn filled(history: usize, live: usize) -> Cluster {
    let mut cluster = Cluster::start(System::Dunlin, &["--allow-simulated"]);
    cluster.simulate("sim", 32, &["--cpus", "32"]);
    bulk::submit(&cluster, history / 100, false, |_| ("1-100", ONE_CPU));
    cluster.wait_for_all();
    bulk::submit(&cluster, live / 20, true, |_| ("1-10", ONE_CPU));
    timed(&mut cluster.submit(&["--mem", "2M", "--array", &format!("1-{}", live / 2)], &["sleep", "10000"]));
    cluster
}

fn beside_empty<const N: usize>(report: &mut Report, results: &[[f64; N]], rows: [(&str, Goal); N]) {
    for (figure, (workload, goal)) in rows.into_iter().enumerate() {
        report.row(workload, results[1][figure], ("when empty", Some(results[0][figure])), goal);
    }
}

fn mass_cancel(report: &mut Report) {
    let results = interleaved(&systems(), 5, |system| {
        let cluster = Cluster::start(system, &[]);
        for _ in 0..300 {
            timed(&mut cluster.submit(&["--array", "1-1000"], TRUE));
        }
        let polling = AtomicBool::new(true);
        let (cancel, listings) = std::thread::scope(|scope| {
            let list =
                || polling.load(Ordering::Relaxed).then(|| timed(&mut cluster.either(&["jobs"], &["job", "list"])));
            let poller = scope.spawn(move || std::iter::from_fn(list).collect::<Vec<_>>());
            std::thread::sleep(Duration::from_millis(200));
            let cancel = timed(&mut cluster.either(&["cancel", "--all"], &["job", "cancel", "all"]));
            if system == System::Dunlin {
                assert_eq!(cluster.number("SELECT count(*) FROM tasks WHERE state = 'cancelled'"), 300_000.0);
            }
            std::thread::sleep(Duration::from_millis(200));
            polling.store(false, Ordering::Relaxed);
            (cancel, poller.join().expect("the poller ends"))
        });
        [cancel, worst(&listings), cluster.peak_memory()]
    });
    let rows = ["300 × 1,000 waiting tasks: cancel all, ms", "worst listing meanwhile, ms", "peak server memory, MiB"];
    beside_hyperqueue(report, &results, rows.map(|row| (row, Goal::AtMost(0.25))));
}

fn huge_array(report: &mut Report) {
    let submit = |system, array| {
        let cluster = Cluster::start(system, &[]);
        let took = timed(&mut cluster.submit(&["--array", array], TRUE));
        [took, cluster.peak_memory()]
    };
    let results = interleaved(&systems(), 3, |system| submit(system, "1-2000000"));
    beside_hyperqueue(
        report,
        &results,
        [("one array of 2,000,000: submit, ms", Goal::AtMost(0.01)), ("server memory, MiB", Goal::None)],
    );
    let sizes = interleaved(&["1-2000000", "1-100000000"], 15, |array| submit(System::Dunlin, array));
    report.row(
        "one array of 100,000,000: submit, ms",
        sizes[1][0],
        ("of 2,000,000", Some(sizes[0][0])),
        Goal::AtMost(1.25),
    );
}

fn crowded_queue(report: &mut Report) {
    crowded_in_order(report, "mixed", |job| (13 * job + 17) % 30);
    crowded_in_order(report, "rising", |job| job % 30);
}

/// The order of sizes affects how busy HyperQueue's scheduler is, so two are measured.
fn crowded_in_order(report: &mut Report, order: &str, size: fn(u32) -> u32) {
    let results = interleaved(&systems(), 3, |system| {
        let mut cluster = Cluster::start(system, &[]);
        cluster.add_nodes(100, 32);
        cluster.add_nodes(1, 1);
        // Each task sleeps from 2 to 4 s, by its index.
        let sleep = "n=$((200 + $DUNLIN_TASK_ID$HQ_TASK_ID * 37 % 200)); exec sleep ${n}e-2";
        for job in 0..400 {
            timed(
                &mut cluster
                    .submit(&["--array", "1-500", "--cpus", &(3 + size(job)).to_string()], &["sh", "-c", sleep]),
            );
        }
        std::thread::sleep(Duration::from_secs(8));
        let runs = idle_runs(&cluster, 100);
        [median(&runs), worst(&runs)]
    });
    let row = format!("100 full nodes, 400 waiting arrays in 30 sizes, {order}: `run`, median ms");
    let rows = [&row, "the same, worst ms"];
    beside_hyperqueue(report, &results, rows.map(|row| (row, Goal::AtMost(0.25))));
}

fn unfit_shapes(report: &mut Report) {
    let results = interleaved(&[0, 10_000], 3, |jobs| {
        let cluster = Cluster::with_slots(System::Dunlin, 4);
        bulk::submit(&cluster, jobs, false, |job| ("0", Resources { cpus: 5 + job as u64 % 100, mem: job as u64 }));
        [median(&idle_runs(&cluster, 40)), timed(&mut cluster.run(&["--array", "1-6000"], TRUE))]
    });
    let rows = ["10,000 waiting shapes that fit nowhere: `run`, median ms", "the same: 6,000 × /bin/true, ms"];
    beside_empty(report, &results, rows.map(|row| (row, Goal::AtMost(1.5))));
}

fn query_storm(report: &mut Report) {
    let results = interleaved(&[1, 100_000], 3, |jobs| {
        let cluster = Cluster::with_slots(System::Dunlin, 1);
        timed(&mut cluster.submit(&[], &["/bin/sleep", "600"]));
        bulk::submit(&cluster, jobs - 1, false, |_| ("0", ONE_CPU));
        // `timed` fails on a refusal.
        let call = |number: usize| match number % 2 {
            0 => timed(&mut cluster.command(&["job", &rand::random_range(1..=jobs).to_string()])),
            _ => timed(&mut cluster.command(&["nodes"])),
        };
        let calls: Vec<f64> = std::thread::scope(|scope| {
            let clients = [(); 16].map(|()| scope.spawn(|| (0..625).map(call).collect::<Vec<_>>()));
            clients.into_iter().flat_map(|client| client.join().expect("none is refused")).collect()
        });
        [quantile(&calls, 0.99), worst(&calls), median(&calls)]
    });
    let row = "10,000 `job` and `nodes` calls by 16 clients, 100,000 jobs queued: p99 ms";
    report.row(row, results[1][0], ("when empty", Some(results[0][0])), Goal::AtMost(2.0));
    report.row("the same, worst ms", results[1][1], ("median", Some(results[1][2])), Goal::AtMost(20.0));
}

fn long_history(report: &mut Report) {
    let clusters = [1, 100_000].map(|jobs| {
        let mut cluster = Cluster::start(System::Dunlin, &["--allow-simulated"]);
        cluster.simulate("sim", 8, &["--cpus", "32"]);
        bulk::submit(&cluster, jobs, false, |_| (if jobs == 1 { "0" } else { "1-100" }, ONE_CPU));
        cluster.wait_for_all();
        cluster.stop_nodes();
        std::sync::Mutex::new(cluster)
    });
    let cluster = |at: usize| clusters[at].lock().expect("nothing has panicked");
    assert_eq!(cluster(1).number("SELECT sum(succeeded) FROM jobs"), 1e7);
    let results = interleaved(&[0, 1], 9, |at| {
        let mut cluster = cluster(at);
        let start_up = cluster.restart_server();
        let time =
            |arguments: &[&str]| median(&(0..30).map(|_| timed(&mut cluster.command(arguments))).collect::<Vec<_>>());
        let figures = [start_up, time(&["submit", "--", "true"]), time(&["jobs"]), time(&["job", "1"])];
        timed(&mut cluster.command(&["cancel", "--all"]));
        figures
    });
    let rows = [
        "10,000,000 tasks of 100,000 jobs in history: start-up, ms",
        "the same: `submit`, ms",
        "the same: `jobs`, ms",
        "the same: `job`, ms",
    ];
    beside_empty(report, &results, rows.map(|row| (row, Goal::AtMost(1.5))));
    prune_beside_submits(report, &cluster(1));
}

fn prune_beside_submits(report: &mut Report, cluster: &Cluster) {
    let submit = || timed(&mut cluster.submit(&[], TRUE));
    let before: Vec<f64> = (0..3000).map(|_| submit()).collect();
    let size =
        || std::fs::metadata(cluster.path("cluster/store.db")).expect("the store").len() as f64 / f64::from(1 << 20);
    let (full, began) = (size(), Instant::now());
    timed(&mut cluster.command(&["prune", "--older-than", "0s"]));
    let during: Vec<f64> = (0..3000).map(|_| submit()).collect();
    wait_until("the store has shrunk", || size() < full / 20.0);
    let row = "`submit` while that history is pruned, p99 ms";
    report.row(row, quantile(&during, 0.99), ("before", Some(quantile(&before, 0.99))), Goal::None);
    report.figure(&format!("pruning those {full:.0} MiB, tasks/s"), per_second(10_000_000, millis(began)));
}

fn round_trips(report: &mut Report) {
    let cluster = Cluster::start(System::Dunlin, &[]);
    let token = cluster.output(&mut cluster.command(&["token", "client"])).expect("a token");
    let sizes: Vec<usize> = (6..=20).map(|power| 1 << power).collect();
    let results = interleaved(&sizes, 9, |size| {
        let mut ping = cluster.command(&["ping", "--json", "--count", "100", "--size", &format!("{size}B")]);
        let answer = cluster.json(ping.env_remove("DUNLIN_DIR").env("DUNLIN_TOKEN", token.trim())).expect("an answer");
        [answer[0]["median_us"].as_f64().expect("a time")]
    });
    let pairs = (0..sizes.len()).flat_map(|small| (small + 1..sizes.len()).map(move |large| (small, large)));
    let ratio = |&(small, large): &(usize, usize)| results[small][0] / results[large][0];
    let (small, large) = pairs.max_by(|a, b| ratio(a).total_cmp(&ratio(b))).expect("there are sizes");
    let row = format!("TLS round trip, 64 B to 1 MiB, the pair least in order: {} B, µs", sizes[small]);
    report.row(&row, results[small][0], (&format!("{} B", sizes[large]), Some(results[large][0])), Goal::AtMost(1.25));
    report.figure("the same, 1 MiB, µs", results[sizes.len() - 1][0]);
}
