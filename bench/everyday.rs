//! Short tasks and single submits on one node.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, posix_spawn};
use nix::sys::wait::waitpid;

use crate::Workload;
use crate::cluster::{Cluster, System, command, millis, systems, timed};
use crate::report::{Goal, Report, interleaved, median, worst};

pub const WORKLOADS: &[Workload] = &[
    ("array-4", array_on_4_slots),
    ("array-64", array_on_64_slots),
    ("run", run_on_idle_cluster),
    ("start", start_latency),
    ("submits", submits_in_a_row),
    ("idle", idle_share),
];

pub const TRUE: &[&str] = &["/bin/true"];
const ARRAY_TASKS: u32 = 6000;
const PAUSE: Duration = Duration::from_millis(50);
const ROUNDS: usize = 5;

/// dunlin's figure, and HyperQueue's, from the results of `interleaved(&systems(), ..)`.
pub fn beside_hyperqueue<const N: usize>(report: &mut Report, results: &[[f64; N]], rows: [(&str, Goal); N]) {
    for (figure, (workload, goal)) in rows.into_iter().enumerate() {
        report.row(workload, results[0][figure], ("HyperQueue", results.get(1).map(|other| other[figure])), goal);
    }
}

pub fn per_second(count: u32, millis: f64) -> f64 {
    f64::from(count) * 1000.0 / millis
}

fn array_rate(system: System, slots: u32) -> f64 {
    let cluster = Cluster::with_slots(system, slots);
    per_second(ARRAY_TASKS, timed(&mut cluster.run(&["--array", &format!("1-{ARRAY_TASKS}")], TRUE)))
}

fn array_on_4_slots(report: &mut Report) {
    let xargs = format!("seq {ARRAY_TASKS} | xargs -n1 -P4 /bin/true");
    let rate = |contender: usize| match contender {
        0 => per_second(ARRAY_TASKS, timed(command("sh").args(["-c", &xargs]))),
        1 => per_second(ARRAY_TASKS, spawn_loops(4, ARRAY_TASKS, TRUE)),
        _ => array_rate(systems()[contender - 2], 4),
    };
    let results = interleaved(&Vec::from_iter(0..2 + systems().len()), ROUNDS, |contender| [rate(contender)]);
    beside_hyperqueue(report, &results[2..], [("6,000 × /bin/true, 4 slots, tasks/s", Goal::AtLeast(3.0))]);
    report.row("the same", results[2][0], ("`xargs -n1 -P4`", Some(results[0][0])), Goal::AtLeast(1.0));
    report.row("the same", results[2][0], ("4 bare `posix_spawn` loops", Some(results[1][0])), Goal::AtLeast(0.7));
}

/// Returns how many milliseconds they took.
fn spawn_loops(loops: u32, tasks: u32, task: &[&str]) -> f64 {
    let (began, variables) = (Instant::now(), std::env::vars_os().filter(|(name, _)| name != "LD_LIBRARY_PATH"));
    let variables = Vec::from_iter(variables.map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat()));
    let variables = Vec::from_iter(variables.into_iter().flat_map(CString::new));
    let words = Vec::from_iter(task.iter().flat_map(|word| CString::new(*word)));
    let spawn_all = || {
        let (actions, attributes) = (PosixSpawnFileActions::init()?, PosixSpawnAttr::init()?);
        (0..tasks / loops)
            .try_for_each(|_| waitpid(posix_spawn(task[0], &actions, &attributes, &words, &variables)?, None).map(drop))
    };
    std::thread::scope(|scope| (0..loops).for_each(|_| _ = scope.spawn(|| spawn_all().expect("they start"))));
    millis(began)
}

fn array_on_64_slots(report: &mut Report) {
    let results = interleaved(&systems(), ROUNDS, |system| [array_rate(system, 64)]);
    beside_hyperqueue(report, &results, [("6,000 × /bin/true, 64 slots, tasks/s", Goal::AtLeast(2.0))]);
}

/// Each call follows a pause, so that it finds the cluster asleep.
pub fn idle_runs(cluster: &Cluster, count: usize) -> Vec<f64> {
    let run = |_| {
        std::thread::sleep(PAUSE);
        timed(&mut cluster.run(&[], TRUE))
    };
    (0..count).map(run).collect()
}

fn run_on_idle_cluster(report: &mut Report) {
    let results = interleaved(&systems(), ROUNDS, |system| {
        let cluster = Cluster::with_slots(system, 4);
        let after_a_pause = median(&idle_runs(&cluster, 40));
        let in_a_row: Vec<f64> = (0..40).map(|_| timed(&mut cluster.run(&[], TRUE))).collect();
        [after_a_pause, median(&in_a_row)]
    });
    let rows = ["`run -- /bin/true`, idle cluster, 50 ms apart, median ms", "the same, one right after another"];
    beside_hyperqueue(report, &results, rows.map(|row| (row, Goal::AtMost(0.5))));
    report.row("the same, 50 ms apart", results[0][0], ("floor", Some(run_floor())), Goal::None);
}

/// What no durable scheduler can avoid: a client's process, a sync, the task's process, and another sync.
fn run_floor() -> f64 {
    let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).expect("a temporary file");
    let once = |_| {
        std::thread::sleep(PAUSE);
        let began = Instant::now();
        for _ in 0..2 {
            timed(&mut command(TRUE[0]));
            file.write_all_at(&[1; 4096], 0).and_then(|()| file.sync_data()).expect("the file can be written");
        }
        millis(began)
    };
    median(&(0..100).map(once).collect::<Vec<_>>())
}

fn start_latency(report: &mut Report) {
    let results = interleaved(&systems(), 3 * ROUNDS, |system| {
        let cluster = Cluster::with_slots(system, 50);
        let submit = |number| {
            let file = cluster.path(&format!("started-{number}"));
            let mut submit = cluster.submit(&["--stdout", &file.to_string_lossy()], &["/bin/date", "+%s%N"]);
            let submitted = SystemTime::now().duration_since(UNIX_EPOCH).expect("the clock is past 1970");
            timed(&mut submit);
            (file, submitted)
        };
        let submits: Vec<_> = (0..10).map(submit).collect();
        cluster.wait_for_all();
        let latency = |(file, submitted): &(_, Duration)| {
            let started = std::fs::read_to_string::<&std::path::PathBuf>(file).expect("the task wrote its time");
            (Duration::from_nanos(started.trim().parse().expect("nanoseconds")) - *submitted).as_secs_f64() * 1000.0
        };
        let latencies: Vec<f64> = submits.iter().map(latency).collect();
        [median(&latencies), worst(&latencies)]
    });
    let median_row = "ten submits on 50 idle slots, submit to first instruction, median ms";
    beside_hyperqueue(report, &results, [(median_row, Goal::AtMost(0.5)), ("the same, worst ms", Goal::AtMost(0.5))]);
}

fn submits_in_a_row(report: &mut Report) {
    let results = interleaved(&systems(), ROUNDS, |system| {
        let cluster = Cluster::with_slots(system, 4);
        let took = (0..300).map(|_| timed(&mut cluster.submit(&[], TRUE))).sum();
        cluster.wait_for_all();
        [per_second(300, took)]
    });
    beside_hyperqueue(report, &results, [("300 submits in a row, run as they come, per s", Goal::AtLeast(2.0))]);
}

fn idle_share(report: &mut Report) {
    let share = |took: f64| 100.0 * (1.0 - 10_000.0 / took);
    let results = interleaved(&systems(), 3, |system| {
        [share(timed(&mut Cluster::with_slots(system, 64).run(&["--array", "1-6400"], &["/bin/sleep", "0.1"])))]
    });
    beside_hyperqueue(report, &results, [("6,400 × 0.1 s on 64 slots, idle share, %", Goal::AtMost(0.5))]);
    let floor = share(spawn_loops(64, 6400, &["/bin/sleep", "0.1"]));
    report.row("the same", results[0][0], ("64 bare `posix_spawn` loops", Some(floor)), Goal::None);
}
