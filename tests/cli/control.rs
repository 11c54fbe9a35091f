//! Cancel, hold, release, retry and submit keys.

use crate::common::*;

#[test]
fn cancel_gives_the_whole_tree_sigterm_and_then_sigkill() {
    let cluster = Cluster::configured("[agent]\ngrace = '1s'");
    cluster.add_node("n1", &["--cpus", "1"]);
    let code = "setsid sh -c 'trap \"echo saved > state; exit\" TERM; echo $$ >> pids; sleep 1000 & wait' &
                trap '' TERM; echo $$ >> pids; exec sleep 1000";
    let job = cluster.submit(&["--array", "1-3", "--retries", "5"], code);
    let pids = cluster.pids("pids", 2);
    cluster.ok(&["cancel", &job]);
    cluster.call(&["wait", &job]).fails(1, &["cancelled"]);
    assert!(pids.into_iter().all(|pid| process_state(pid).is_none()));
    assert_eq!(cluster.read("state"), "saved\n");
    cluster.assert_task(&job, json!({"state": "cancelled", "reason": "cancelled", "signal": 9, "attempts": 1}));
    cluster.assert_task("1.2", json!({"state": "cancelled", "reason": "cancelled", "node": null, "attempts": 0}));
    assert_eq!(cluster.json(&["nodes"])[0]["cpus_used"], 0);
}

#[test]
fn selectors_pick_jobs_and_tasks() {
    let cluster = Cluster::without_nodes(&[]);
    for name in ["a", "b", "a", "c", "d"] {
        cluster.submit(&["--name", name, "--array", "0-20:2"], "true");
    }
    cluster.ok(&["cancel", "--name", "a"]);
    cluster.ok(&["hold", "2.3-9", "2.20", "last.0-20:4"]);
    assert_eq!(cluster.ok(&["tasks", "2", "--state", "held", "--ids"]), "4-8:2,20\n");
    assert_eq!(cluster.count("5", "held"), 6);
    cluster.ok(&["cancel", "--all", "--state", "held"]);
    cluster.ok(&["cancel", "3-4"]);
    let cancelled: Vec<u64> = ["1", "2", "3", "4", "5"].map(|job| cluster.count(job, "cancelled")).into();
    assert_eq!(cancelled, [11, 4, 11, 11, 6]);
    cluster.ok(&["cancel", "--all"]);
    assert_eq!(cluster.json(&["jobs"]), json!([]));
}

#[test]
fn held_tasks_wait_for_release() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit(&["--hold", "--array", "1-3"], "echo $DUNLIN_TASK_ID >> ran");
    cluster.run(&[], "true").ok();
    assert_eq!(cluster.json(&["job", &job])["state"], "held");
    cluster.ok(&["release", "1.2"]);
    cluster.ok(&["wait", "1.2"]);
    assert_eq!(cluster.read("ran"), "2\n");
    cluster.ok(&["release", "--all"]);
    cluster.ok(&["wait", &job]);
    assert_eq!(cluster.read("ran"), "2\n1\n3\n");
}

#[test]
fn hold_and_cancel_reach_prefetched_tasks() {
    for (command, state) in [("hold", "held"), ("cancel", "cancelled")] {
        let cluster = Cluster::with_cpus(1);
        let code = format!("[ $DUNLIN_TASK_ID != 20 ] || {UNTIL_GO}; echo $DUNLIN_TASK_ID >> ran");
        let job = cluster.submit(&["--array", "1-100"], &code);
        cluster.await_count(&job, "succeeded", 19);
        cluster.await_count(&job, "running", 1);
        cluster.ok(&[command, "1.21-99"]);
        cluster.await_count(&job, state, 79);
        until("the node has given them up", || {
            cluster.stored("SELECT count(*) FROM task_runs WHERE ordered NOT NULL") == 0
        });
        cluster.write("go", "");
        cluster.ok(&["wait", "1.100"]);
        assert_eq!(cluster.read("ran").lines().count(), 21);
    }
}

#[test]
fn retry_queues_failed_and_cancelled_tasks_in_the_same_job() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster
        .submit(&["--array", "1-3", "--hold"], "echo $DUNLIN_TASK_ID >> ran; [ $DUNLIN_TASK_ID = 1 -o -e fixed ]");
    cluster.ok(&["cancel", "1.3"]);
    cluster.ok(&["release", &job]);
    cluster.call(&["wait", &job]).fails(1, &[]);
    cluster.write("fixed", "");
    cluster.ok(&["retry", &job]);
    cluster.ok(&["wait", &job]);
    assert_eq!(cluster.read("ran"), "1\n2\n2\n3\n");
    assert_eq!(cluster.of_tasks(&job, "attempts"), json!([1, 2, 1]));
    cluster.call(&["retry", &job]).fails(0, &["nothing to do"]);
}

#[test]
fn a_key_makes_a_submit_happen_once() {
    let cluster = Cluster::with_cpus(1);
    let submit = ["submit", "--key", "nightly", "--", "sh", "-c", "echo x >> ran"];
    let racing: Vec<Process> = (0..8).map(|_| cluster.spawn(&submit)).collect();
    racing.into_iter().for_each(|client| assert_eq!(client.finish().ok(), "1\n"));
    cluster.ok(&["wait", "1"]);
    cluster.kill_server();
    cluster.start_server();
    assert_eq!(Process::start(cluster.command(&submit).env("SHLVL", "7")).finish().ok(), "1\n");
    cluster.call(&["submit", "--key", "nightly", "--", "false"]).fails(1, &["job 1", "different"]);
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 1);
    assert_eq!(cluster.read("ran"), "x\n");
}
