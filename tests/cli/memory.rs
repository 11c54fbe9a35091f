//! One job never pays for another's memory, and the figures for memory and CPU time are true.

use crate::common::*;

/// Without cgroups, as any user gets it. The tests that need root check the same with them.
fn watched_node() -> Cluster {
    let cluster = Cluster::configured("[agent]\ncgroups = false");
    cluster.add_node("n1", &["--cpus", "4", "--mem", "400M"]);
    cluster
}

#[test]
fn a_job_waits_for_memory_that_a_task_without_mem_is_using() {
    assert_used_memory_counts(&watched_node());
}

#[test]
fn a_task_that_is_evicted_runs_again_at_no_cost_and_is_told_why() {
    assert_eviction_is_free(&watched_node());
}

#[test]
fn what_a_task_leaves_in_shared_memory_counts_and_is_named() {
    assert_files_in_memory_count(&watched_node());
}

#[test]
fn the_figures_cover_all_processes_on_all_nodes() {
    let cluster = Cluster::without_nodes(&[]);
    ["n1", "n2"].into_iter().for_each(|name| cluster.add_node(name, &["--cpus", "2", "--mem", "1G"]));
    let hold = "{ head -c 60M /dev/zero; sleep 1.5; } | tail -n 1 > /dev/null";
    let burn = "(ulimit -t 1; while :; do :; done) 2> /dev/null";
    cluster.write("rank", format!("[ $DUNLIN_NODE = n2 ] || exit 0; {burn}; for one in 1 2 3; do {hold} & done; wait"));
    cluster
        .run(&["--nodes", "2", "--cpus", "2", "--mem", "500M", "--time", "5m"], "dunlin exec -n 2 --per-node 1 sh rank")
        .ok();
    let attempt = &cluster.sql("SELECT * FROM attempts")[0];
    assert!(attempt["cpu_seconds"].as_f64() >= Some(0.95), "{attempt}");
    assert!((175 << 20..260 << 20).contains(&attempt["peak_mem"].as_u64().unwrap()), "{attempt}");
    assert_eq!(json!([attempt["nodes"], attempt["total_cpus"], attempt["time_limit_seconds"]]), json!([2, 4, 300.0]));

    let example = include_str!("../../docs/sql.md").split("```sql\n").nth(1).unwrap().split("```").next().unwrap();
    let held = cluster.sql(example)[0]["cpu_hours_held"].as_f64().unwrap() * 3600.0;
    let charged = cluster.json(&["usage"])[0]["cpu_seconds"].as_f64().unwrap();
    assert!((held / charged - 1.0).abs() < 0.05, "{held} in SQL, and {charged} in usage");
}

#[test]
fn pages_that_processes_share_count_once() {
    let cluster = watched_node();
    let code = "big=$(head -c 30M /dev/zero | tr '\\0' x); for one in $(seq 8); do (sleep 1.5; :) & done; wait";
    cluster.run(&["--mem", "150M"], code).ok();
    assert!(cluster.json(&["tasks", "1"])[0]["peak_mem"].as_u64() < Some(150 << 20));
}
