//! Steps that share a task's CPUs, signals that reach some of its processes, warnings, and requeue.

use crate::common::*;

/// Shell code that notes each USR1 under this name.
fn listener(name: &str) -> String {
    format!("trap \"echo {name} >> heard\" USR1; touch {name}; {UNTIL_GO}")
}

#[test]
fn steps_with_cpus_take_turns() {
    let cluster = Cluster::with_cpus(4);
    let step = "dunlin exec -n 1 --cpus 2 sh -c 'echo 1 >> trace; until [ $(wc -l < trace) -ge 2 ]; do sleep 0.01; done; echo -1 >> trace'";
    cluster.run(&["--cpus", "4"], &format!("for i in 1 2 3 4 5 6; do {step} < /dev/null & done; wait")).ok();
    let trace = cluster.read("trace");
    let levels = trace.lines().scan(0, |level, step| {
        *level += step.parse::<i32>().unwrap();
        Some(*level)
    });
    assert_eq!((trace.lines().count(), levels.max()), (12, Some(2)));
    cluster.run(&["--cpus", "2"], "dunlin exec -n 1 --cpus 3 true").fails(1, &[]);
}

#[test]
fn a_signal_reaches_the_command_or_the_steps() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit(&[], &format!("dunlin exec sh -c '{}' & {}; wait", listener("step"), listener("command")));
    until("both listen", || cluster.path("step").exists() && cluster.path("command").exists());
    for (to, heard) in [("steps", "step\n"), ("command", "step\ncommand\n")] {
        cluster.ok(&["signal", &job, "USR1", "--to", to]);
        until(to, || cluster.read("heard") == heard);
    }
}

#[test]
fn a_warning_comes_before_the_time_limit() {
    let cluster = Cluster::with_cpus(1);
    let code = "trap 'echo saved; exit' USR2; while :; do sleep 0.02; done";
    assert_eq!(cluster.run(&["--time", "1h", "--warn", "command:USR2@3599s"], code).ok(), "saved\n");
    cluster.run(&["--warn", "USR2"], "true").fails(2, &["USR1@90s"]);
}

#[test]
fn requeue_runs_a_task_again_at_no_cost_and_its_file_can_be_appended_to() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit(&["--stdout", "out", "--append"], &format!("echo $DUNLIN_ATTEMPT; {UNTIL_GO}"));
    until("it runs", || cluster.read("out") == "1\n");
    cluster.ok(&["requeue", &job]);
    until("it runs again", || cluster.read("out") == "1\n2\n");
    cluster.write("go", "");
    cluster.ok(&["wait", &job]);
    assert_eq!(
        cluster.sql("SELECT reason FROM attempts ORDER BY attempt"),
        json!([{"reason": "requeued"}, {"reason": null}])
    );
}

#[test]
fn a_warning_that_is_due_at_once_still_comes_and_stdin_can_be_a_file() {
    let cluster = Cluster::with_cpus(1);
    cluster.write("in0", "saved\n");
    let code = "trap 'cat; exit' USR2; while :; do sleep 0.02; done";
    assert_eq!(
        cluster.run(&["--time", "6s", "--warn", "command:USR2@1m", "--stdin", "in{task}"], code).ok(),
        "saved\n"
    );
    cluster.run(&["--stdin", "lacking"], "true").fails(1, &["cannot read", "lacking"]);
}
