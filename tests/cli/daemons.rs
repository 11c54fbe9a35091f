//! `up`, `down` and `server`.

use crate::common::*;

#[test]
fn up_is_idempotent_and_down_counts_what_it_interrupts() {
    let cluster = Cluster::unstarted();
    // Through a pipe, which would never close if a daemon kept it.
    cluster.shell("dunlin up --cpus 2 2>&1 3>&1 | cat").ok();
    let pid = cluster.json(&["status"])["pid"].clone();
    cluster.call(&["up"]).fails(0, &["already"]);
    assert_eq!(cluster.json(&["status"])["pid"], pid);
    cluster.submit(&["--array", "1-3"], &format!("echo $$ >> pids; {UNTIL_GO}"));
    let pids = cluster.pids("pids", 2);
    cluster.call(&["down"]).fails(0, &["interrupted 2 running tasks"]);
    assert!(pids.into_iter().all(|pid| process_state(pid).is_none()));
    cluster.call(&["jobs"]).fails(3, &["is down"]);
    cluster.write("go", "");
    cluster.ok(&["up"]);
    cluster.ok(&["wait", "1"]);
    assert_eq!(cluster.of_tasks("1", "attempts"), json!([2, 2, 1]));
}

#[test]
fn up_restarts_a_killed_server_under_running_tasks() {
    let cluster = Cluster::unstarted();
    cluster.ok(&["up"]);
    cluster.submit(&[], UNTIL_GO);
    cluster.await_count("1", "running", 1);
    let status = cluster.json(&["status"]);
    let pid = status["pid"].as_i64().unwrap() as i32;
    signal(pid, Signal::KILL);
    until("the server has died", || process_state(pid).is_none());
    cluster.ok(&["up"]);
    assert_eq!(cluster.json(&["status"])["listen"], status["listen"]);
    assert_eq!(cluster.json(&["nodes"])[0]["state"], "up");
    cluster.write("go", "");
    cluster.ok(&["wait", "1"]);
    cluster.assert_task("1", json!({"attempts": 1}));
}

#[test]
fn clusters_run_side_by_side_in_folders_of_any_depth() {
    let shallow = Cluster::with_cpus(1);
    let mut deep = Cluster::unstarted();
    deep.dir = deep.path("a long name for a folder/".repeat(20));
    deep.ok(&["up", "--cpus", "2"]);
    assert_eq!(deep.run(&[], "dunlin run -- echo deep").ok(), "deep\n");
    assert_eq!(shallow.submit(&[], "true"), "1");
    assert!(shallow.ok(&["jobs", "--all", "--dir", deep.dir.to_str().unwrap()]).contains("echo"));
}

#[test]
fn a_folder_has_one_server_and_up_passes_on_why_it_failed() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.call(&["server"]).fails(1, &["runs there already", &cluster.server_pid().to_string()]);
    cluster.call(&["down"]).fails(1, &["not started by `dunlin up`"]);
    let taken = cluster.json(&["status"])["listen"].as_str().unwrap().to_owned();
    Cluster::unstarted().call(&["up", "--listen", &taken]).fails(1, &[&taken, "in use"]);
}

#[test]
fn a_folder_whose_server_is_on_another_host_is_reached_over_tls_and_not_taken_over() {
    let cluster = Cluster::with_cpus(1);
    let mut shared = Cluster::unstarted();
    shared.dir = shared.root.path().into();
    shared.write("lock", r#"{"pid": 7, "host": "far-away", "boot": "another", "background": false}"#);
    shared.write("owner.token", cluster.read("cluster/owner.token"));
    assert_eq!(shared.run(&[], "echo $DUNLIN_NODE").ok(), "n1\n");
    shared.call(&["server"]).fails(1, &["far-away"]);
}

#[test]
fn logs_can_be_json() {
    let cluster = Cluster::without_nodes(&["--log-format", "json"]);
    cluster.add_node("n1", &[]);
    let log = cluster.take_server().stderr();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "node joined" && line["node"] == "n1"), "{log}");
}

#[test]
fn up_brings_back_the_cluster_that_it_started() {
    let cluster = Cluster::unstarted();
    cluster.ok(&["up", "--cpus", "77", "--listen", "127.0.0.2:0"]);
    let address = cluster.json(&["status"])["listen"].clone();
    cluster.call(&["up", "--cpus", "5"]).fails(0, &["--cpus=5 was not applied"]);
    cluster.ok(&["down"]);
    cluster.call(&["up", "--mem", "1G"]).fails(0, &["77 CPUs and 1G"]);
    assert_eq!(cluster.json(&["status"])["listen"], address);
}
