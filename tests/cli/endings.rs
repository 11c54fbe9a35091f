//! A task that did not do its work never looks as if it had: leftover processes, warnings, and gaps in output.

use crate::common::*;

#[test]
fn a_process_that_outlives_the_command_gets_time_to_finish() {
    let cluster = Cluster::with_cpus(2);
    cluster.write("job.sh", "seq 1000 | tee >(sleep 2; gzip > copy.gz) > /dev/null");
    // It works for longer than an idle one is given.
    cluster.submit(&[], "(for second in $(seq 7); do sleep 1; echo $second; done > slow) &");
    assert_eq!(cluster.call(&["run", "job.sh"]).stderr, "");
    cluster.shell("zcat copy.gz | cmp - <(seq 1000) && dunlin wait 1 && cmp slow <(seq 7)").ok();
    cluster.assert_task("1", json!({"state": "succeeded", "error": null}));
}

#[test]
fn a_process_that_has_to_be_killed_is_named() {
    let cluster = Cluster::with_cpus(1);
    let ran = cluster.run(&[], "sleep 1000 & echo $! > pid");
    let pid = cluster.pids("pid", 1)[0];
    let named = format!("killed what outlived its command: sleep (pid {pid})");
    ran.fails(0, &[&named]);
    cluster.assert_task("1", json!({"error": named}));
    cluster.call(&["wait", "1"]).fails(0, &[&named]);
    cluster.call(&["job", "1"]).fails(0, &[&named]);
    assert_eq!(process_state(pid), None);
}

#[test]
fn a_warning_lets_the_program_behind_a_shell_save_its_checkpoint() {
    let cluster = Cluster::with_cpus(2);
    cluster.write("train", "trap 'sleep 1; touch saved.$1; exit' USR1; while :; do sleep 0.05; done");
    let jobs = ["sh train plain; touch after.plain", "dunlin exec sh -c 'sh train rank; true'; touch after.rank"];
    jobs.into_iter().for_each(|code| drop(cluster.submit(&["--time", "60s", "--warn", "USR1@58s"], code)));
    cluster.ok(&["wait", "1", "2"]);
    cluster.shell("ls saved.plain after.plain saved.rank after.rank").ok();
}

#[test]
fn logs_fails_on_output_that_a_restore_has_left_a_gap_in() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(
        &[],
        &format!("echo 1; until [ -e saved ]; do sleep 0.02; done; sleep 0.5; echo 2; {UNTIL_GO}; echo 3"),
    );
    until("it has begun", || cluster.call(&["logs", "1"]).stdout == b"1\n");
    cluster.shell("dunlin backup backup && mv backup saved").ok();
    until("the server has more", || cluster.call(&["logs", "1"]).stdout == b"1\n2\n");
    // The node forgets the line once the server has acknowledged it, which is before it gets another task.
    cluster.ok(&["attach", "1", "true"]);
    drop(cluster.take_server());
    cluster.shell("mv cluster lost && cp -r saved cluster && touch go").ok();
    cluster.start_server();
    cluster.ok(&["wait", "1"]);
    for follow in [&[][..], &["-f"]] {
        let logs =
            cluster.call(&[&["logs", "1"], follow].concat()).fails(1, &["stdout of task 1.0 lacks 2B after byte 2"]);
        assert_eq!(logs.stdout, b"1\n3\n");
    }
    cluster.ok(&["logs", "1", "--stderr"]);
}

#[test]
fn a_warning_spares_a_bash_that_traps_only_its_exit_and_reaches_one_that_traps_both() {
    let cluster = Cluster::with_cpus(2);
    cluster.write("train", "trap 'exit 0' USR1; while :; do sleep 0.05; done");
    cluster.write("exit.sh", "#!/bin/bash\n#DUNLIN --warn USR1@58s\ntrap 'echo bye' EXIT\nsh train\necho after");
    cluster.write("both.sh", "#!/bin/bash\ntrap 'echo bye' EXIT\ntrap 'echo warned' SIGUSR1\nsh train\necho after");
    for script in ["exit.sh", "both.sh"] {
        cluster.ok(&["submit", "--time", "60s", "--warn", "USR1@58s", script]);
    }
    cluster.ok(&["wait", "1", "2"]);
    assert_eq!(cluster.ok(&["logs", "1-2"]), "after\nbye\nwarned\nafter\nbye\n");
}

#[test]
fn a_script_does_not_go_on_after_a_rank_has_run_out_of_memory_on_another_node() {
    let cluster = Cluster::without_nodes(&[]);
    ["n1", "n2"].into_iter().for_each(|name| cluster.add_node(name, &["--cpus", "1", "--mem", "1G"]));
    cluster.write("rank", format!("[ $DUNLIN_RANK = 0 ] || {}", hog(300)));
    cluster.run(&["--nodes", "2", "--mem", "100M"], "dunlin exec sh rank; : > done");
    cluster.assert_task("1", json!({"reason": "out-of-memory"}));
    assert!(!cluster.path("done").exists());
}
