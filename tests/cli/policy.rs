//! Priorities, limits, partitions, reloading, editing and usage.

use crate::common::*;

#[test]
fn priority_orders_a_users_own_jobs_and_an_edit_keeps_the_place() {
    let cluster = Cluster::without_nodes(&[]);
    for priority in ["0", "-1", "0", "5", "0"] {
        cluster.submit(&["--priority", priority, "--cpus", "2"], "printf $DUNLIN_JOB_ID >> order");
    }
    cluster.ok(&["edit", "1", "--cpus", "1", "--time", "1m"]);
    cluster.ok(&["edit", "5", "--priority", "9"]);
    cluster.kill_server();
    cluster.start_server();
    cluster.add_node("n1", &["--cpus", "2"]);
    cluster.ok(&["wait", "1-5"]);
    assert_eq!(cluster.read("order"), "54132");
    cluster.call(&["edit", "1", "--mem", "1G"]).fails(1, &["has finished"]);
}

#[test]
fn an_edit_reaches_the_tasks_that_have_not_started() {
    let cluster = Cluster::with_cpus(4);
    let large = cluster.submit(&["--mem", "96G", "--key", "k"], "echo $DUNLIN_CPUS");
    let why = cluster.ok(&["why", &large]);
    assert!(why.contains("1 of 1: needs 96G; the largest node has 8G") && why.contains("edit 1 --mem 8G"), "{why}");
    cluster.call(&["edit", &large, "--mem", "9G"]).fails(0, &["warning", "needs 9G"]);
    cluster.ok(&["edit", &large, "--mem", "8G", "--cpus", "3"]);
    assert_eq!(cluster.ok(&["logs", "-f", &large]), "3\n");
    assert_eq!(cluster.submit(&["--mem", "96G", "--key", "k"], "echo $DUNLIN_CPUS"), large);

    let array = cluster.submit(&["--array", "1-9", "--max-running", "1"], UNTIL_GO);
    cluster.await_count(&array, "running", 1);
    assert_eq!(cluster.reason(&array), "max-running");
    cluster.call(&["edit", &array, "--cpus", "2"]).fails(1, &["running tasks", "dunlin hold"]);
    cluster.ok(&["edit", &array, "--max-running", "none"]);
    cluster.await_count(&array, "running", 4);
    cluster.call(&["edit", &array]).fails(2, &["what to change"]);
}

#[test]
fn limits_on_running_work_hold_for_short_tasks_too() {
    let cluster = Cluster::configured(&format!(
        "[limits]\ncpus = 6\n[accounts.lab]\nlimits.running_tasks = 2\nusers = ['{0}']\n[accounts.big]\nusers = '{0}'
        [partitions.all]\ndefault = true\n[partitions.small.limits]\nmem = '3G'",
        own_name()
    ));
    cluster.add_node("n1", &["--cpus", "8", "--mem", "8G"]);
    assert_eq!(cluster.most_at_once(&["--cpus", "2"]), 3);
    assert_eq!(cluster.most_at_once(&["--account", "lab"]), 2);
    assert_eq!(cluster.most_at_once(&["--partition", "small", "--mem", "1G"]), 3);

    cluster.ok(&["limit", &own_name(), "--running-tasks", "0"]);
    cluster.kill_server();
    cluster.start_server();
    cluster.await_node("n1", "up");
    let capped = cluster.submit(&[], "true");
    assert!(cluster.ok(&["why", &capped]).contains("capped by an admin at 0 running tasks"));
    cluster.ok(&["limit", &own_name(), "--clear"]);
    cluster.ok(&["wait", &capped]);
}

#[test]
fn limits_on_queued_work_refuse_submits_and_retries() {
    let cluster = Cluster::configured("[limits]\nqueued_jobs = 2\nqueued_tasks = 100");
    cluster.call(&["submit", "--array", "1-101", "--", "true"]).fails(1, &["limited to 100 unfinished tasks"]);
    assert_eq!([(); 2].map(|()| cluster.submit(&["--array", "1-40"], "true")), ["1", "2"]);
    cluster.call(&["submit", "--", "true"]).fails(1, &["limited to 2 unfinished jobs"]);
    cluster.ok(&["cancel", "1", "2.1-39"]);
    cluster.submit(&["--array", "1-99"], "true");
    cluster.call(&["retry", "1"]).fails(1, &["2 unfinished jobs"]);
    cluster.call(&["retry", "2"]).fails(1, &["100 unfinished tasks"]);
    assert_eq!(cluster.json(&["limits"])[1]["used"], 100.0);
}

#[test]
fn the_limit_on_output_ends_the_task_that_passes_it_until_some_is_pruned() {
    let cluster = Cluster::configured("[limits]\noutput = '1M'");
    cluster.add_node("n1", &["--cpus", "1"]);
    let (chatty, next) = (cluster.submit(&["--hold"], "trap '' TERM; yes"), cluster.submit(&["--hold"], "echo hello"));
    cluster.ok(&["release", &chatty, &next]);
    cluster.call(&["wait", &chatty]).fails(1, &["limit on captured output"]);
    cluster.kill_server();
    cluster.start_server();
    cluster.await_node("n1", "up");
    assert_eq!(cluster.reason(&next), "limit");
    cluster.run(&[], "true").fails(1, &["1M of captured output", "prune"]);
    cluster.run(&["--stdout", "none", "--stderr", "none"], "true").ok();
    cluster.ok(&["prune", "--output-only", &chatty]);
    assert_eq!(cluster.ok(&["logs", "-f", &next]), "hello\n");
}

#[test]
fn old_logs_make_a_tasks_output_wait_and_never_end_it() {
    let cluster = Cluster::configured("[limits]\noutput = '4M'");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.run(&[], "head -c 3M /dev/zero").ok();
    let code = format!("head -c 1500K /dev/zero; {UNTIL_GO}; head -c 1500K /dev/zero; touch printed");
    let wait = cluster.spawn(&["wait", &cluster.submit(&[], &code)]);
    cluster.assert_finding("output-limit", &["dunlin prune --output-only 1"]);
    until("the user is told", || wait.stderr().contains("dunlin prune --output-only 1"));
    cluster.write("go", "");
    until("the task goes on", || cluster.path("printed").exists());
    assert_eq!(cluster.count("2", "running"), 1);
    cluster.ok(&["prune", "1"]);
    wait.finish().ok();
    assert_eq!(cluster.call(&["logs", "2"]).stdout.len(), 3000 << 10);
}

#[test]
fn partitions_choose_nodes_and_give_defaults_and_reload_with_the_configuration() {
    let partitions = "[partitions.short]\nnodes = 'a[1-2]'\ndefault_time = '5m'\nmax_time = '1h'\ndefault_mem = '1G'\n";
    let cluster = Cluster::configured(partitions);
    ["a1", "b1"].into_iter().for_each(|name| cluster.add_node(name, &["--cpus", "1", "--mem", "2G"]));
    assert_eq!(cluster.run(&["--partition", "short"], "printf $DUNLIN_NODE").ok(), "a1");
    let job = cluster.json(&["job", "1"]);
    assert_eq!((&job["time_limit_seconds"], &job["mem"]), (&json!(300.0), &json!(1 << 30)));
    assert_eq!(cluster.run(&["--array", "1-3"], "printf $DUNLIN_NODE").ok(), "b1b1b1");
    cluster.run(&["--partition", "long"], "true").fails(1, &["no partition named \"long\"", "short"]);

    for (bad, phrase) in [
        ("max_tim = '2h'", "dunlin.toml:6"),
        ("accounts = ['lab']", "[accounts.lab]"),
        ("require = 'cpus >'", "not an expression"),
    ] {
        cluster.write("dunlin.toml", format!("{partitions}{bad}\n[partitions.long]"));
        cluster.call(&["reload"]).fails(1, &[phrase, "nothing has changed"]);
        assert_eq!(cluster.json(&["partitions"]).as_array().unwrap().len(), 1);
    }
    let waiting = cluster.submit(&["--partition", "short", "--require", "name == 'b1'"], "true");
    cluster.write("dunlin.toml", "[server]\nshards = 7\n[partitions.short]\nrequire = 'name.startsWith(\"b\")'");
    cluster.call(&["reload"]).fails(0, &["restarts: shards"]);
    cluster.ok(&["wait", &waiting]);
    cluster.write("dunlin.toml", "");
    signal(cluster.server_pid(), Signal::HUP);
    until("SIGHUP reloads", || cluster.json(&["partitions"]) == json!([]));
}

#[test]
fn usage_and_shares_outlast_pruning_and_a_crash() {
    let cluster = Cluster::configured(&format!("[accounts.lab]\nusers = ['{}']", own_name()));
    cluster.add_node("n1", &["--cpus", "4", "--gpus", "1"]);
    cluster.run(&["--array", "1-2", "--cpus", "2", "--gpus", "0.5"], "sleep 0.3").ok();
    let held = cluster.sql("SELECT sum(seconds) AS seconds FROM attempts")[0]["seconds"].as_f64().unwrap();
    cluster.ok(&["prune", "1"]);
    cluster.kill_server();
    cluster.start_server();
    for (by, name) in [("user", own_name()), ("account", "lab".into())] {
        let usage = &cluster.json(&["usage", "--since", "1d", "--by", by])[0];
        assert_eq!((&usage[by], &usage["attempts"]), (&json!(name), &json!(2)));
        assert!(
            [("cpu_seconds", 2.0), ("gpu_seconds", 0.5)]
                .iter()
                .all(|(field, each)| (usage[field].as_f64().unwrap() - each * held).abs() < 1e-3)
        );
    }
    assert_eq!(cluster.json(&["usage", "--since", "0s"]), json!([]));
    let shares = cluster.json(&["shares"]);
    assert!(shares[1]["user"] == own_name() && shares[1]["cpu_seconds"].as_f64().unwrap() > 1.0, "{shares}");
    let running = cluster.submit(&[], UNTIL_GO);
    cluster.await_count(&running, "running", 1);
    until("a running task counts", || cluster.json(&["usage"])[0]["cpu_seconds"].as_f64().unwrap() > 2.0 * held + 0.05);
}

#[test]
fn why_gives_the_causes_of_a_failure() {
    let cluster = Cluster::with_cpus(4);
    let code = "case $DUNLIN_TASK_ID in 1) sleep 100;; 2|3) exit 3;; esac";
    cluster.run(&["--array", "1-4", "--time", "1s"], code).fails(1, &[]);
    let expected = "job 1 has failed\n\
        failed  2 tasks from 1.2 on, all on n1: exit code 3; see `dunlin logs 1.2 --stderr`\n\
        failed  task 1.1 on n1: it reached its time limit; it had 1s; ask for more with --time\n";
    assert_eq!(cluster.ok(&["why", "1"]), expected);
    assert_eq!(cluster.ok(&["why", "1.4"]), "1.4 has succeeded\n");
}

#[test]
fn why_points_to_the_partition_that_would_do_and_a_move_leaves_the_old_ones_rules() {
    let cluster = Cluster::configured(
        "[partitions.spare]\nrequire = 'gpus == 0'\ndefault = true\npreemptible = true\n[partitions.gpu]",
    );
    cluster.add_node("plain", &["--cpus", "1"]);
    cluster.add_node("gpu", &["--cpus", "1", "--gpus", "1"]);
    let job = cluster.submit(&["--gpus", "1"], "true");
    assert!(cluster.ok(&["why", &job]).contains("`dunlin edit 1 --partition gpu`"));
    cluster.ok(&["edit", &job, "--partition", "gpu"]);
    cluster.ok(&["wait", &job]);
    assert_eq!(cluster.json(&["job", &job])["preemptible"], false);
}
