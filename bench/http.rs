//! The HTTP API and the dashboard.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::Workload;
use crate::cluster::{Cluster, System, millis, timed};
use crate::common::Api;
use crate::crowds::filled;
use crate::everyday::{TRUE, per_second};
use crate::report::{Goal, Report, interleaved, median};

pub const WORKLOADS: &[Workload] = &[("endpoints", endpoints), ("dashboards", dashboards), ("http-submits", submits)];

/// What each page of the dashboard asks for at a refresh.
const OVERVIEW: &[&str] = &["status", "history", "node-map", "jobs?limit=8", "events?limit=8"];
const JOBS: &[&str] = &["jobs?all=true&newest_first=true&partial=true&limit=50"];
const JOB: &[&str] = &[
    "jobs/last",
    "jobs/last/why",
    "jobs/last/timeline",
    "jobs/last/tasks?limit=50",
    "jobs/last.1/logs?tail_bytes=200000",
];
const NODES: &[&str] = &["node-map", "nodes?limit=50"];

fn api(cluster: &Cluster) -> Api {
    let [address, token] = [&["web"][..], &["token", "client"]]
        .map(|words| cluster.output(&mut cluster.command(words)).expect("it answers"));
    Api::new(&address, &token)
}

fn median_millis(mut work: impl FnMut()) -> f64 {
    let time = |_| {
        let began = Instant::now();
        work();
        millis(began)
    };
    median(&(0..15).map(time).collect::<Vec<_>>())
}

fn endpoints(report: &mut Report) {
    let clusters = [filled(10_000, 4000), filled(10_000_000, 1_000_000)];
    let apis = clusters.each_ref().map(api);
    let compare = |work: &dyn Fn(&Api)| interleaved(&[0, 1], 7, |at| [median_millis(|| work(&apis[at]))]).concat();
    let mut row = |name: &str, times: &[f64], goal| report.row(name, times[1], ("small", Some(times[0])), goal);
    for (name, paths) in [("overview", OVERVIEW), ("jobs", JOBS), ("job", JOB), ("nodes", NODES)] {
        let times = compare(&|api| paths.iter().for_each(|path| drop(api.text(path))));
        row(&format!("the {name} page, ms"), &times, Goal::AtMost(2.0));
    }
    let others = [
        "/metrics",
        "/healthz",
        "jobs",
        "jobs?all=true&search=true",
        "jobs/1",
        "jobs/1/wait",
        "nodes/sim-0",
        "events?after=1",
        "doctor",
        "me",
    ];
    let mut each: Vec<(String, Vec<f64>)> = [OVERVIEW, JOBS, JOB, NODES, &others]
        .concat()
        .into_iter()
        .map(|path| (format!("GET {path}"), compare(&|api| drop(api.text(path)))))
        .collect();
    let changes = [
        ("jobs/last.1999/hold", "jobs/last.1999/release", json!({})),
        ("nodes/sim-0/drain", "nodes/sim-0/resume", json!({})),
    ];
    for (there, back, body) in &changes {
        each.push((
            format!("POST {there}"),
            compare(&|api| [there, back].iter().for_each(|path| drop(api.post(path, body.clone())))),
        ));
    }
    let submit = |api: &Api| {
        drop(api.post(&format!("jobs/{}/cancel", api.post("jobs", json!({"command": TRUE}))["id"]), json!({})))
    };
    each.push(("POST jobs".into(), compare(&submit)));
    each.sort_by(|(_, one), (_, other)| (other[1] / other[0]).total_cmp(&(one[1] / one[0])));
    for ((path, times), place) in each.iter().zip(["worst", "second worst", "third worst"]) {
        row(&format!("the {place} of {} endpoints, `{path}`, ms", each.len()), times, Goal::AtMost(2.0));
    }
    for (name, partial) in [("a search that finds nothing, one look", true), ("the same, through all jobs", false)] {
        let times = compare(&|api| drop(api.text(&format!("jobs?all=true&search=nothing&partial={partial}"))));
        row(&format!("{name}, ms"), &times, Goal::AtMost(2.0));
    }
}

/// Each asks for what its page does, every two seconds.
fn dashboards(report: &mut Report) {
    const TASKS: u32 = 20_000;
    let cluster = Cluster::with_slots(System::Dunlin, 4);
    let mut run = cluster.run(&["--array", &format!("1-{TASKS}")], TRUE);
    timed(&mut run);
    let rates = interleaved(&[20, 0], 7, |count| {
        let (apis, is_over): (Vec<Api>, _) = ((0..count).map(|_| api(&cluster)).collect(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for ((api, paths), number) in apis.iter().zip([OVERVIEW, JOB, JOBS, NODES].into_iter().cycle()).zip(0..) {
                let is_over = &is_over;
                scope.spawn(move || {
                    std::thread::sleep(Duration::from_millis(100) * number);
                    while !is_over.load(Ordering::Relaxed) {
                        paths.iter().for_each(|path| drop(api.text(path)));
                        std::thread::sleep(Duration::from_secs(2));
                    }
                });
            }
            let took = timed(&mut run);
            is_over.store(true, Ordering::Relaxed);
            [per_second(TASKS, took)]
        })
    });
    report.row(
        "/bin/true on 4 slots, with 20 dashboards open, tasks/s",
        rates[0][0],
        ("with none", Some(rates[1][0])),
        Goal::AtLeast(0.95),
    );
}

/// With no node, so that only the submits are timed.
fn submits(report: &mut Report) {
    let job = json!({"command": TRUE, "cpus": 2, "mem": "1G", "time": "1h"});
    let rates = interleaved(&[0, 1, 100], 5, |at_once| {
        let cluster = Cluster::start(System::Dunlin, &[]);
        let (api, count, began) = (api(&cluster), [500, 3000, 20_000][at_once.min(2)], Instant::now());
        for _ in 0..count / at_once.max(1) {
            match at_once {
                0 => _ = timed(&mut cluster.submit(&["--cpus", "2", "--mem", "1G", "--time", "1h"], TRUE)),
                1 => drop(api.post("jobs", job.clone())),
                _ => drop(api.post("batches", json!({"jobs": Value::from(vec![job.clone(); at_once])}))),
            }
        }
        let rate = per_second(count as u32, millis(began));
        assert_eq!(api.get("status")["queue"]["jobs"], count);
        [rate]
    });
    for (name, rate) in [
        ("submits over one connection, 100 in a request, per s", rates[2][0]),
        ("the same, one in a request", rates[1][0]),
    ] {
        report.row(name, rate, ("command line", Some(rates[0][0])), Goal::AtLeast(10.0));
    }
}
