//! Bad input gets one clear message and the documented exit code, and creates nothing.

use crate::common::*;

#[test]
fn malformed_options_are_wrong_usage() {
    let cluster = Cluster::without_nodes(&[]);
    let cases = [
        ("--array", "5-1", "backwards"),
        ("--array", "1-x", "0-99:5"),
        ("--array", "1-9%2", "--max-running"),
        ("--array", "0-2000000000", "at most 1000000000 tasks"),
        ("--mem", "4", "4G"),
        ("--mem", "-1G", "4G"),
        ("--time", "90", "90s"),
        ("--time", "0s", "above zero"),
        ("--cpus", "0", "--cpus"),
        ("--env", "NOVALUE", "NAME=VALUE"),
        ("--env", "DUNLIN_TASK_ID=1", "sets DUNLIN_TASK_ID itself"),
    ];
    for (option, value, phrase) in cases {
        assert_eq!(cluster.call(&["submit", option, value, "--", "true"]).fails(2, &[phrase]).stdout, b"");
    }
    cluster.call(&["submit"]).fails(2, &["COMMAND"]);
    cluster.call(&["cancel"]).fails(2, &["JOB"]);
    cluster.call(&["job", "7even"]).fails(2, &["7.42"]);
    cluster.call(&["jobs", "--state", "done"]).fails(2, &["succeeded"]);
    cluster.call(&["drain", "n[3-"]).fails(2, &["n[01-20]"]);
    assert_eq!(cluster.submit(&[], "true"), "1");
}

#[test]
fn unknown_jobs_tasks_and_nodes_are_refused() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.call(&["wait", "last"]).fails(1, &["no last job"]);
    cluster.submit(&["--array", "1-5"], "true");
    for command in ["job", "tasks", "logs", "wait", "cancel", "hold", "release", "retry"] {
        assert_eq!(cluster.call(&[command, "7"]).fails(1, &["there is no job 7"]).stdout, b"");
        cluster.call(&[command, "1.6"]).fails(1, &["no task 6", "1.5"]);
    }
    cluster.call(&["cancel", "1", "7"]).fails(1, &["there is no job 7"]);
    assert_eq!(cluster.count("1", "waiting"), 5);
    for command in ["node", "drain", "resume", "remove"] {
        cluster.call(&[command, "ghost"]).fails(1, &["no node named ghost"]);
    }
}

#[test]
fn without_a_cluster_commands_say_how_to_get_one() {
    let cluster = Cluster::unstarted();
    for command in [&["jobs"][..], &["status"], &["submit", "--", "true"]] {
        cluster.call(command).fails(3, &["there is no cluster", "dunlin up"]);
    }
    assert!(!cluster.dir.exists());
}
