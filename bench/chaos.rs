//! Kills the server, agents and runners at random under load, and checks the result against what the tasks wrote.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dunlin::exec::tree;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rustix::process::{Signal, kill_process};

use crate::Workload;
use crate::cluster::{Cluster, System, millis, timed, wait_until};
use crate::report::{Goal, Report};

pub const WORKLOADS: &[Workload] = &[("chaos", chaos), ("torrent", torrent)];

const TASKS: usize = 100_000;
const KILLS: usize = 200;
const NODES: usize = 3;
const SLOTS: u32 = 4;

/// Each attempt writes a line as it begins and another as it ends, with its process id to tell attempts apart.
const TASK: &str = r#"echo "$DUNLIN_TASK_ID begin $$ $DUNLIN_NODE" >> trace; echo $DUNLIN_TASK_ID; echo "$DUNLIN_TASK_ID end $$" >> trace"#;

fn chaos(report: &mut Report) {
    let mut cluster = Cluster::start(System::Dunlin, &[]);
    cluster.add_nodes(NODES, SLOTS);
    let folder = cluster.path("");
    timed(
        &mut cluster
            .submit(&["--array", &format!("1-{TASKS}"), "--cwd", &folder.to_string_lossy()], &["sh", "-c", TASK]),
    );
    let (mut rng, began) = (ChaCha8Rng::seed_from_u64(rand::random()), Instant::now());
    // How many tasks the kills on each node can have interrupted.
    let mut interrupted = [0; NODES];
    for kill in 0..KILLS {
        let due = (kill * TASKS / (KILLS + 2)) as f64;
        while cluster.number("SELECT succeeded FROM jobs") < due {
            std::thread::sleep(Duration::from_millis(rng.random_range(5..50)));
        }
        let node = rng.random_range(0..NODES);
        match (rng.random_range(0..3), &tree::children(cluster.node_pid(node))[..]) {
            (0, runners @ [_, ..]) => {
                kill_process(runners[rng.random_range(0..runners.len())], Signal::KILL).unwrap_or_default();
                interrupted[node] += 1;
            }
            (1, _) => {
                cluster.restart_node(node, SLOTS);
                interrupted[node] += SLOTS;
            }
            _ => _ = cluster.restart_server(),
        }
    }
    timed(&mut cluster.command(&["wait", "1"]));
    let took = millis(began);

    let output = cluster.output(&mut cluster.command(&["logs", "1"])).expect("the output");
    assert!(
        output.lines().map(|line| line.parse::<usize>().ok()).eq((1..=TASKS).map(Some)),
        "output was lost or doubled"
    );
    let results = cluster.number("SELECT count(*) FROM attempts WHERE state = 'succeeded'");
    assert_eq!(results, TASKS as f64, "each task has one result");
    let reruns = reruns_by_node(&std::fs::read_to_string(cluster.path("trace")).expect("the trace"));
    for (node, allowed) in interrupted.iter().enumerate() {
        assert!(
            reruns.get(&format!("n{node}")).is_none_or(|reruns| reruns <= allowed),
            "{reruns:?} of {interrupted:?}"
        );
    }
    cluster.stop_nodes();
    let is_orphan = |process: &std::fs::DirEntry| process.path().join("cwd").read_link().is_ok_and(|cwd| cwd == folder);
    wait_until("no task is left", || {
        !std::fs::read_dir("/proc").expect("/proc").flatten().any(|process| is_orphan(&process))
    });

    let (reruns, interrupted) = (reruns.values().sum::<u32>(), interrupted.iter().sum::<u32>());
    let row = "200 kills over 100,000 tasks: tasks that began again";
    report.row(row, reruns.into(), ("slots on what was killed", Some(interrupted.into())), Goal::AtMost(1.0));
    report.figure("the same, s", took / 1000.0);
}

/// Counts, by the node of the earlier attempt. Checks that every task ended, and that no two attempts overlapped.
fn reruns_by_node(trace: &str) -> BTreeMap<String, u32> {
    let (mut latest, mut reruns) = (BTreeMap::new(), BTreeMap::new());
    for line in trace.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            [task, "begin", pid, node] => {
                if let Some((_, earlier_node, _)) = latest.insert(task, (pid, node, false)) {
                    *reruns.entry(earlier_node.to_owned()).or_default() += 1;
                }
            }
            [task, "end", pid] => match latest.get_mut(task) {
                Some((latest_pid, _, ended)) if *latest_pid == pid => *ended = true,
                _ => panic!("task {task} ran in two places at once"),
            },
            _ => panic!("a torn line: {line:?}"),
        }
    }
    assert_eq!(latest.values().filter(|(.., ended)| *ended).count(), TASKS, "every task ran to its end");
    reruns
}

fn torrent(report: &mut Report) {
    let cluster = Cluster::with_slots(System::Dunlin, 4);
    timed(&mut cluster.submit(&[], &["head", "-c", "10G", "/dev/zero"]));
    let took = timed(&mut cluster.command(&["wait", "1"]));
    report.figure("one task that prints 10 GiB, MiB/s", 10.0 * 1024.0 * 1000.0 / took);
    report.figure("the same: peak server memory, MiB", cluster.peak_memory());
    report.figure("the same: peak agent memory, MiB", crate::cluster::peak_memory(cluster.node_pid(0)));
}
