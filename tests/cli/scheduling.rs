//! Who runs when, and where.

use crate::common::*;

#[test]
fn jobs_and_their_tasks_start_in_submit_order() {
    let cluster = Cluster::without_nodes(&[]);
    for _ in 0..4 {
        cluster.submit(&["--array", "0-49"], "echo $((DUNLIN_JOB_ID * 50 + DUNLIN_TASK_ID)) >> order");
    }
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.ok(&["wait", "1-4"]);
    assert_eq!(cluster.read("order"), (50..250).map(|number| format!("{number}\n")).collect::<String>());
}

#[test]
fn short_single_jobs_follow_each_other_in_order_and_each_has_what_it_asked_for() {
    let cluster = Cluster::without_nodes(&[]);
    for _ in 0..80 {
        cluster.submit(&["--cpus", "2", "--mem", "64M"], "echo $DUNLIN_JOB_ID $DUNLIN_CPUS >> order");
    }
    cluster.add_node("n1", &["--cpus", "2"]);
    cluster.ok(&["wait", "1-80"]);
    assert_eq!(cluster.read("order"), (1..=80).map(|job| format!("{job} 2\n")).collect::<String>());
    assert_eq!(cluster.sql("SELECT DISTINCT cpus, mem FROM attempts"), json!([{"cpus": 2, "mem": 64 << 20}]));
    assert_eq!(cluster.json(&["nodes"])[0]["cpus_used"], 0);
}

#[test]
fn a_small_job_uses_room_that_an_earlier_one_cannot() {
    let cluster = Cluster::with_cpus(4);
    cluster.submit(&["--cpus", "3"], UNTIL_GO);
    let wide = cluster.submit(&["--cpus", "2"], "true");
    cluster.run(&[], "true").ok();
    assert_eq!(cluster.json(&["job", &wide])["state"], "waiting");
    assert_eq!(cluster.json(&["nodes"])[0]["cpus_used"], 3);
    cluster.write("go", "");
    cluster.ok(&["wait", &wide]);
}

#[test]
fn memory_is_accounted_for() {
    let cluster = Cluster::with_cpus(8);
    let job = cluster.submit(&["--array", "1-5", "--mem", "3G"], UNTIL_GO);
    cluster.await_count(&job, "running", 2);
    cluster.run(&["--mem", "2G"], "true").ok();
    let node = &cluster.json(&["nodes"])[0];
    assert_eq!((&node["cpus_used"], &node["mem_used"]), (&json!(2), &json!(6u64 << 30)));
}

#[test]
fn limits_hold_for_short_tasks_too() {
    let cluster = Cluster::with_cpus(4);
    cluster.add_node("n2", &["--cpus", "4"]);
    assert_eq!([["--max-running", "3"], ["--cpus", "3"]].map(|options| cluster.most_at_once(&options)), [3, 2]);
}

#[test]
fn nodes_of_every_shard_get_work() {
    let cluster = Cluster::without_nodes(&["--shards", "3"]);
    for name in ["a", "b", "c"] {
        cluster.add_node(name, &["--cpus", "2"]);
    }
    let job = cluster.submit(&["--array", "1-7"], UNTIL_GO);
    cluster.await_count(&job, "running", 6);
    assert!((0..3).all(|shard| cluster.handled(&format!("negotiator-{shard}")) >= 3));
}

#[test]
fn a_long_task_strands_no_prefetched_one() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit(&["--array", "1-100"], &format!("[ $DUNLIN_TASK_ID != 20 ] || {UNTIL_GO}"));
    cluster.await_count(&job, "succeeded", 19);
    cluster.add_node("n2", &["--cpus", "1"]);
    cluster.await_count(&job, "succeeded", 99);
}

#[test]
fn failed_tasks_are_retried_as_often_as_asked() {
    let cluster = Cluster::with_cpus(2);
    cluster
        .run(&["--array", "1-4", "--retries", "2"], "echo try $DUNLIN_ATTEMPT; [ $DUNLIN_ATTEMPT -ge $DUNLIN_TASK_ID ]")
        .fails(1, &[]);
    assert_eq!(cluster.of_tasks("1", "attempts"), json!([1, 2, 3, 3]));
    assert_eq!(cluster.of_tasks("1", "state"), json!(["succeeded", "succeeded", "succeeded", "failed"]));
    assert_eq!(cluster.ok(&["logs", "1"]), "try 1\ntry 2\ntry 3\ntry 3\n");
    assert_eq!(cluster.ok(&["logs", "1", "--attempt", "2"]), "try 2\ntry 2\ntry 2\n");
}

#[test]
fn a_job_that_fits_nowhere_is_accepted_with_a_warning() {
    let cluster = Cluster::with_cpus(2);
    let ended =
        cluster.call(&["submit", "--cpus", "3", "--", "true"]).fails(0, &["warning", "no node can ever fit", "3 CPUs"]);
    assert_eq!(ended.stdout, b"1\n");
    assert_eq!(cluster.call(&["submit", "--cpus", "2", "--", "true"]).stderr, "");
    assert!(cluster.ok(&["status"]).contains("no node can ever fit: 1; see `dunlin why 1`"));
    cluster.add_node("big", &["--cpus", "3"]);
    cluster.ok(&["wait", "1"]);
    cluster.run(&["--local", "--cpus", "100000"], "true").fails(1, &["can never fit"]);
}
