//! What survives `kill -9`.

use std::os::unix::process::CommandExt;

use crate::common::*;

#[test]
fn every_printed_id_survives() {
    let cluster = Cluster::without_nodes(&[]);
    let submitter = Process::start(cluster.program("sh").args(["-c", "while dunlin submit -- true; do :; done"]));
    until("some are in", || submitter.stdout().lines().count() >= 20);
    cluster.kill_server();
    let printed = submitter.finish().ok();
    cluster.start_server();
    let jobs = cluster.json(&["jobs"]);
    for (at, id) in printed.lines().enumerate() {
        assert_eq!(jobs[at]["id"].to_string(), id);
    }
    assert_eq!(cluster.submit(&[], "true"), (jobs.as_array().unwrap().len() + 1).to_string());
}

#[test]
fn tasks_go_on_while_the_server_is_dead() {
    let cluster = Cluster::with_cpus(2);
    let code = format!(
        "echo $$ >> pids; echo before; [ $DUNLIN_TASK_ID = 1 ] || until [ -e later ]; do sleep 0.02; done; {UNTIL_GO}; echo after"
    );
    let client = cluster.spawn(&["run", "--array", "1-2", "--", "sh", "-c", &code]);
    let pids = cluster.pids("pids", 2);
    until("both have spoken", || client.stdout() == "before\nbefore\n");
    cluster.kill_server();
    cluster.write("go", "");
    until("one task ends unheard", || pids.iter().any(|pid| process_state(*pid).is_none()));
    cluster.start_server();
    cluster.await_count("1", "succeeded", 1);
    assert_eq!((cluster.count("1", "running"), &cluster.json(&["nodes"])[0]["cpus_used"]), (1, &json!(1)));
    cluster.write("later", "");
    assert_eq!(client.finish().ok(), "before\nbefore\nafter\nafter\n");
    assert_eq!(cluster.of_tasks("1", "attempts"), json!([1, 1]));
    assert_eq!(cluster.pids("pids", 2), pids);
}

#[test]
fn no_task_runs_twice_across_repeated_kills() {
    let cluster = Cluster::with_cpus(3);
    cluster.add_node("n2", &["--cpus", "3"]);
    cluster.submit(&["--array", "1-3000"], "echo $DUNLIN_TASK_ID >> ran; echo $DUNLIN_TASK_ID");
    for round in 1..=5 {
        until("work goes on", || cluster.count("1", "succeeded") >= round * 400);
        cluster.kill_server();
        cluster.start_server();
    }
    cluster.ok(&["wait", "1"]);
    assert_each_once(&cluster.read("ran"), 1..=3000);
    assert_each_once(&cluster.ok(&["logs", "1"]), 1..=3000);
}

#[test]
fn a_cancel_outlasts_the_server_and_reaches_a_node_that_was_away() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&[], "echo $$ > pid; exec sleep 1000");
    let pid = cluster.pids("pid", 1)[0];
    cluster.await_count("1", "running", 1);
    signal(cluster.node_pid("n1"), Signal::STOP);
    cluster.kill_server();
    cluster.start_server();
    cluster.call(&["cancel", "1"]).fails(0, &["still ending"]);
    cluster.kill_server();
    cluster.start_server();
    signal(cluster.node_pid("n1"), Signal::CONT);
    cluster.await_count("1", "cancelled", 1);
    assert_eq!(process_state(pid), None);
}

#[test]
fn a_killed_agent_takes_its_tasks_along_and_they_run_again() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.adopt_node("n1", cluster.agent_command("n1", &["--cpus", "2"]).process_group(0));
    let code = "[ $DUNLIN_ATTEMPT = 2 ] || { setsid sleep 1000 & echo $! >> pids; wait; }";
    let jobs = [cluster.submit(&[], code), cluster.submit(&["--no-rerun"], code)];
    let pids = cluster.pids("pids", 2);
    jobs.iter().for_each(|job| cluster.await_count(job, "running", 1));
    cluster.shell(&format!("kill -KILL -- -{}", cluster.node_pid("n1"))).ok();
    until("the tasks end", || pids.iter().all(|pid| process_state(*pid).is_none()));
    cluster.await_node("n1", "lost");
    cluster.add_node("n1", &["--cpus", "2"]);
    cluster.ok(&["wait", "1"]);
    cluster.assert_task("2", json!({"state": "failed", "reason": "node-lost", "attempts": 1}));
}

#[test]
fn a_task_that_keeps_killing_its_runner_fails_and_leaves_nothing() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&[], "setsid sleep 1000 & echo $! >> pids; kill -9 $PPID; wait").fails(1, &["runner died"]);
    cluster.assert_task("1", json!({"reason": "node-lost", "attempts": 3}));
    assert!(cluster.pids("pids", 3).into_iter().all(|pid| process_state(pid).is_none()));
}

#[test]
fn a_silent_node_freezes_its_task_before_it_runs_elsewhere() {
    let cluster = Cluster::configured("[server]\nlease = '2s'");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(
        &[],
        "if [ $DUNLIN_ATTEMPT = 1 ]; then echo $$ > pid; exec sleep 1000; fi; cut -d' ' -f3 /proc/$(cat pid)/stat",
    );
    let pid = cluster.pids("pid", 1)[0];
    cluster.await_count("1", "running", 1);
    signal(cluster.node_pid("n1"), Signal::STOP);
    cluster.add_node("n2", &["--cpus", "1"]);
    cluster.ok(&["wait", "1"]);
    assert_eq!(cluster.ok(&["logs", "1"]), "T\n");
    signal(cluster.node_pid("n1"), Signal::CONT);
    until("the first attempt is killed", || process_state(pid).is_none());
    cluster.await_node("n1", "up");
    cluster.assert_task("1", json!({"state": "succeeded", "node": "n2", "attempts": 2}));
}

#[test]
fn an_outage_longer_than_the_lease_loses_no_work() {
    let cluster = Cluster::configured("[server]\nlease = '2s'");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(&[], &format!("echo $$ > pid; {UNTIL_GO}"));
    let pid = cluster.pids("pid", 1)[0];
    cluster.kill_server();
    until("the task is frozen", || process_state(pid) == Some('T'));
    cluster.start_server();
    cluster.write("go", "");
    cluster.ok(&["wait", "1"]);
    cluster.assert_task("1", json!({"attempts": 1}));
}
