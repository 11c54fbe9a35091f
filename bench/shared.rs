//! What a shared cluster costs: many users, and tasks that run as another user. These need root.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use dunlin::model::resources::Resources;
use dunlin::model::spec::JobSpec;

use crate::cluster::{Cluster, System, millis, timed, wait_until};
use crate::everyday::{TRUE, per_second};
use crate::report::{Goal, Report, interleaved, median};
use crate::{Workload, bulk};

pub const WORKLOADS: &[Workload] = &[("users", many_users), ("as-user", as_another_user)];

const JOBS: usize = 100_000;
const NOBODY: u32 = 65_534;

pub fn is_root(workload: &str) -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        eprintln!("{workload} needs root, so it is left out");
    }
    is_root
}

/// Each user's jobs come in one stretch, so fair share serves them far from the order of their ids.
fn backlog(users: usize, spec: &JobSpec) -> Cluster {
    let mut cluster = Cluster::start(System::Dunlin, &["--allow-simulated"]);
    cluster.simulate("sim", 100, &["--cpus", "32"]);
    timed(&mut cluster.command(&["drain", "sim-[0-99]"]));
    bulk::submit_as_users(&cluster, users, JOBS / users, spec);
    cluster
}

fn many_users(report: &mut Report) {
    if !is_root("users") {
        return;
    }
    for tasks in [1, 10] {
        let spec = JobSpec { array: format!("1-{tasks}").parse().expect("an array"), ..JobSpec::command("true") };
        let rates = interleaved(&[1000, 1], 5, |users| {
            let cluster = backlog(users, &spec);
            let began = Instant::now();
            timed(&mut cluster.command(&["resume", "sim-[0-99]"]));
            // Cheap enough to ask often, unlike a listing of the queue.
            wait_until("all have ended", || {
                let usage = cluster.json(&mut cluster.command(&["usage", "--by", "account", "--json"])).expect("usage");
                usage[0]["attempts"] == JOBS * tasks
            });
            [per_second((JOBS * tasks) as u32, millis(began))]
        });
        let row = format!("1,000 users, 100,000 jobs of {tasks} no-op tasks on 100 nodes × 32, tasks/s");
        report.row(&row, rates[0][0], ("one user", Some(rates[1][0])), Goal::AtLeast(0.8));
    }
    let sleep =
        JobSpec { args: vec!["3".into()], resources: Resources { cpus: 2, mem: 0 }, ..JobSpec::command("sleep") };
    let latencies = interleaved(&[1000, 1], 3, |users| {
        let mut cluster = backlog(users, &sleep);
        timed(&mut cluster.command(&["resume", "sim-[0-99]"]));
        cluster.add_nodes(1, 1);
        let call = |_| {
            std::thread::sleep(Duration::from_millis(50));
            timed(&mut cluster.run(&["--require", "!name.startsWith('sim')"], TRUE))
        };
        [median(&(0..150).map(call).collect::<Vec<_>>())]
    });
    let row = "`run` on a free node, behind 100,000 jobs of 1,000 users, median ms";
    report.row(row, latencies[0][0], ("one user", Some(latencies[1][0])), Goal::AtMost(1.25));
}

fn as_another_user(report: &mut Report) {
    const TASKS: u32 = 10_000;
    if !is_root("as-user") {
        return;
    }
    let results = interleaved(&[NOBODY, 0], 5, |uid| {
        let cluster = Cluster::open_to_all(4);
        let run = |options: &[&str]| timed(cluster.run(&[options, &["--cwd", "/"]].concat(), TRUE).uid(uid).gid(uid));
        let rate = per_second(TASKS, run(&["--array", &format!("1-{TASKS}")]));
        let call = |_| {
            std::thread::sleep(Duration::from_millis(20));
            run(&[])
        };
        [rate, median(&(0..100).map(call).collect::<Vec<_>>())]
    });
    report.row(
        "/bin/true as another user on 4 slots, tasks/s",
        results[0][0],
        ("as root", Some(results[1][0])),
        Goal::AtLeast(0.9),
    );
    report.row("`run` as another user, median ms", results[0][1], ("as root", Some(results[1][1])), Goal::AtMost(1.1));
}
