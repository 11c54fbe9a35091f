//! `prune`, retention, and a store that looks after itself.

use crate::common::*;

fn size(cluster: &Cluster, file: &str) -> u64 {
    cluster.dir.join(file).metadata().unwrap().len()
}

#[test]
fn prune_removes_finished_jobs_and_no_others() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&[], "head -c 1000000 /dev/zero").ok();
    cluster.run(&[], "echo kept").ok();
    cluster.submit(&["--hold"], "echo $HOME");
    cluster.call(&["prune", "1-3"]).fails(1, &["job 3 has not finished"]);
    cluster.call(&["prune", "1.0"]).fails(2, &["whole jobs"]);
    cluster.call(&["prune", "--older-than", "1h"]).fails(0, &["0 jobs"]);
    assert!(cluster.dir.join("output/1").exists());
    cluster.call(&["prune", "1"]).fails(0, &["1 job"]);
    cluster.call(&["logs", "1"]).fails(1, &["no job 1"]);
    assert_eq!(cluster.sql("SELECT job_id FROM attempts"), json!([{"job_id": 2}]));
    assert_eq!(cluster.ok(&["logs", "2"]), "kept\n");
    cluster.call(&["prune", "--older-than", "0s"]).fails(0, &["1 job"]);
    until("all is swept", || cluster.stored("SELECT count(*) FROM pruned") == 0);
    assert!(!cluster.dir.join("output/1").exists());

    // The job that is left shared its environment with those pruned.
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["release", "3"]);
    assert_eq!(cluster.ok(&["logs", "-f", "3"]).trim(), cluster.root.path().to_str().unwrap());
    cluster.ok(&["prune", "3"]);
    assert_eq!(cluster.submit(&[], "true"), "4");
}

#[test]
fn output_can_go_alone_and_the_job_can_still_be_retried() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&[], "yes $DUNLIN_ATTEMPT | head -c 100000; exit 3").fails(3, &[]);
    cluster.call(&["prune", "--output-only", "--older-than", "0s"]).fails(0, &["output of 1 job"]);
    assert_eq!(cluster.call(&["logs", "1"]).fails(1, &["has been pruned"]).stdout, b"");
    cluster.assert_task("1", json!({"exit_code": 3}));
    cluster.ok(&["retry", "1"]);
    cluster.call(&["wait", "1"]).fails(1, &[]);
    assert!(cluster.ok(&["logs", "1"]) == "2\n".repeat(50_000));
}

#[test]
fn a_configured_retention_prunes_unasked() {
    let cluster = Cluster::configured("[server]\nretention = '1s'");
    cluster.submit(&[], "true");
    cluster.submit(&[], "true");
    cluster.ok(&["cancel", "1"]);
    until("job 1 is pruned", || cluster.sql("SELECT id FROM jobs") == json!([{"id": 2}]));
    let cluster = Cluster::configured("[server]\noutput_retention = '1s'");
    cluster.add_node("n1", &[]);
    cluster.submit(&[], "echo soon gone");
    cluster.ok(&["wait", "1"]);
    until("the output is pruned", || cluster.call(&["logs", "1"]).stderr.contains("has been pruned"));
    assert_eq!(cluster.count("1", "succeeded"), 1);
}

#[test]
fn space_comes_back_even_across_a_crash() {
    let cluster = Cluster::simulating(4, 32, &[]);
    cluster.ok(&["run", "--array", "1-150000", "--", "true"]);
    until("the log has been checkpointed", || size(&cluster, "store.db") > 3 << 20);
    cluster.ok(&["prune", "1"]);
    cluster.kill_server();
    cluster.start_server();
    until("the file shrinks", || size(&cluster, "store.db") < 1 << 20);
}

#[test]
fn the_log_starts_over_under_constant_writes() {
    let cluster = Cluster::simulating(1, 1, &[]);
    // A commit of several pages for each task: over 100 MiB in all.
    cluster.ok(&["run", "--array", "1-6000", "--no-rerun", "--", "true"]);
    assert!(size(&cluster, "store.db-wal") < 48 << 20);
}

#[test]
fn last_never_comes_to_mean_an_older_job() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&[], "true");
    cluster.submit(&[], "true");
    cluster.ok(&["cancel", "last"]);
    cluster.ok(&["prune", "last"]);
    cluster.call(&["cancel", "last"]).fails(1, &["no job 2"]);
    assert_eq!(cluster.count("1", "waiting"), 1);
}

#[test]
fn a_listing_that_a_prune_cuts_short_says_so() {
    let cluster = Cluster::with_cpus(1);
    let cut_short = |listing: &str, prune: &str| {
        let code = format!(
            "set -o pipefail; dunlin {listing} | (head -c 1; dunlin wait last; dunlin prune last {prune}; cat) > /dev/null"
        );
        cluster.shell(&code).fails(1, &["pruned while it was being read"]);
    };
    cut_short("run -- head -c 20M /dev/zero", "--output-only");
    cluster.call(&["logs", "1"]).fails(1, &["has been pruned"]);
    cluster.submit(&[], "head -c 20M /dev/zero");
    cluster.ok(&["wait", "2"]);
    cut_short("logs 2", "--output-only");
    cluster.submit(&["--hold", "--array", "1-1000000"], "true");
    cluster.ok(&["cancel", "3"]);
    cut_short("tasks 3 --json", "");
}
