//! Backfill, preemption, maintenance, reserved nodes, and the commands around a task.

use crate::common::*;

fn seconds_until(time: &Value) -> i64 {
    time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second() - jiff::Timestamp::now().as_second()
}

#[test]
fn only_tasks_that_cannot_delay_a_wide_job_go_past_it() {
    let cluster = Cluster::with_cpus(4);
    let running = cluster.submit(&["--cpus", "2", "--time", "1h"], UNTIL_GO);
    cluster.await_count(&running, "running", 1);
    let wide = cluster.submit(&["--cpus", "4", "--time", "1h"], "echo wide >> order");
    let later = [&["--time", "2h"][..], &[]].map(|options| cluster.submit(options, "echo later >> order"));
    cluster.run(&["--time", "30m"], "true").ok();
    assert_eq!([&wide, &later[0], &later[1]].map(|job| cluster.reason(job)), ["reserved", "priority", "priority"]);
    assert!((3500..=3600).contains(&seconds_until(&cluster.json(&["why", &wide])["waiting"]["estimated_start"])));
    let why = &cluster.json(&["why", &later[0]])["waiting"];
    assert!((7100..=7200).contains(&seconds_until(&why["estimated_start"])), "{why}");
    assert_eq!(why["ahead"], json!([{"job": 2, "user": own_name(), "because": "it was submitted earlier"}]));
    assert!(why["advice"][0].as_str().unwrap().contains("under 59m"), "{why}");
    cluster.write("go", "");
    cluster.ok(&["wait", "--all"]);
    assert_eq!(cluster.read("order"), "wide\nlater\nlater\n");
}

#[test]
fn a_wide_job_starts_under_an_endless_stream_without_time_limits() {
    let cluster = Cluster::with_cpus(4);
    let stream = cluster.submit(&["--array", "1-1000000"], "sleep 0.0$((DUNLIN_TASK_ID % 10))");
    until("the stream flows", || cluster.count(&stream, "succeeded") > 20);
    cluster.run(&["--cpus", "4", "--priority", "1"], "true").ok();
    let before = cluster.count(&stream, "succeeded");
    until("it flows again", || cluster.count(&stream, "succeeded") > before + 20);
}

#[test]
fn a_preempted_task_gets_its_grace_and_runs_again_at_no_cost() {
    let cluster = Cluster::configured("[partitions.spare]\npreemptible = true\n[partitions.main]\ndefault = true");
    cluster.add_node("n1", &["--cpus", "4"]);
    let code = format!("trap 'echo saved; exit 0' TERM; echo $$ >> pids; {UNTIL_GO}");
    let firm = cluster.submit(&[], UNTIL_GO);
    let spare = cluster.submit(&["--array", "1-3", "--partition", "spare"], &code);
    cluster.pids("pids", 3);
    let hopeless = cluster.submit(&["--cpus", "4"], "true");
    assert_eq!(cluster.reason(&hopeless), "resources");
    cluster.ok(&["cancel", &hopeless]);
    cluster.run(&["--cpus", "2"], "true").ok();
    cluster.pids("pids", 5);
    cluster.write("go", "");
    cluster.ok(&["wait", &firm, &spare]);
    assert_eq!(
        cluster.sql("SELECT job_id, count(*) AS n FROM attempts WHERE reason = 'preempted'"),
        json!([{"job_id": 2, "n": 2}])
    );
    assert_eq!(cluster.ok(&["logs", &spare, "--attempt", "1"]), "saved\nsaved\n");
    cluster.run(&["--preemptible", "--no-rerun"], "true").fails(1, &["--no-rerun"]);
}

#[test]
fn maintenance_admits_only_tasks_that_end_before_it_and_ends_by_itself() {
    let cluster = Cluster::with_cpus(2);
    cluster.ok(&["drain", "n1", "--at", "+1h", "--reason", "new disks"]);
    cluster.kill_server();
    cluster.start_server();
    cluster.await_node("n1", "up");
    let waiting = [&["--time", "2h"][..], &[]].map(|options| cluster.submit(options, "true"));
    cluster.run(&["--time", "10m"], "true").ok();
    for job in &waiting {
        assert!(cluster.ok(&["why", job]).contains("maintenance begins within 59m"));
    }
    cluster.ok(&["drain", "n1", "--at", "1s", "--for", "2s", "--reason", "new disks"]);
    cluster.await_node("n1", "drained");
    assert_eq!(cluster.json(&["node", "n1"])["reason"], "new disks");
    cluster.ok(&["wait", "1-2"]);
    for time in ["2999-03-01T08:00", "2999-03-01 08:00:00+01:00", "2999-03-01", "8:00", "now+2h"] {
        cluster.ok(&["drain", "n1", "--at", time]);
        assert!(seconds_until(&cluster.json(&["node", "n1"])["maintenance"]["from"]) >= 0, "{time}");
    }
    cluster.call(&["drain", "n1", "--at", "0800"]).fails(2, &["+2h"]);
}

#[test]
fn a_reserved_node_takes_only_its_users_tasks() {
    let cluster = Cluster::with_cpus(1);
    cluster.call(&["reserve", "n1", "--user", "someone"]).fails(0, &["knows no user someone"]);
    let job = cluster.call(&["submit", "--", "true"]).fails(0, &["reserved for another user"]).ok();
    cluster.ok(&["reserve", "n1", "--user", &own_name()]);
    cluster.ok(&["wait", job.trim()]);
    cluster.ok(&["unreserve", "n1"]);
    assert_eq!(cluster.json(&["node", "n1"])["reserved_for"], Value::Null);
}

fn with_hooks(prolog: &str, epilog: &str) -> Cluster {
    let cluster = Cluster::configured("");
    set_hooks(&cluster, prolog, epilog);
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster
}

fn set_hooks(cluster: &Cluster, prolog: &str, epilog: &str) {
    let folder = cluster.root.path().display();
    cluster.write(
        "dunlin.toml",
        format!("[agent]\nprolog = '''cd {folder}; {prolog}'''\nepilog = '''cd {folder}; {epilog}'''"),
    );
}

#[test]
fn a_prolog_and_an_epilog_surround_each_task_and_leave_nothing() {
    let cluster = with_hooks(
        "echo pro $DUNLIN_TASK_ID $DUNLIN_USER$SECRET >> trace; sleep 1000 & echo $! >> pids",
        "echo epi $DUNLIN_JOB_ID.$DUNLIN_TASK_ID >> trace",
    );
    cluster.run(&["--array", "1-2", "--env", "SECRET=x"], "echo task >> trace; exit 1").fails(1, &[]);
    let user = own_name();
    assert_eq!(cluster.read("trace"), format!("pro 1 {user}\ntask\nepi 1.1\npro 2 {user}\ntask\nepi 1.2\n"));
    assert!(cluster.pids("pids", 2).into_iter().all(|pid| process_state(pid).is_none()));

    set_hooks(&cluster, "echo $$ > slow; sleep 1000", "touch cleaned");
    cluster.write("dunlin.toml", cluster.read("dunlin.toml") + "\nlabels.new = 'yes'");
    signal(cluster.node_pid("n1"), Signal::HUP);
    let job = cluster.submit(&["--require", "has(labels.new)"], "touch ran");
    cluster.pids("slow", 1);
    cluster.ok(&["cancel", &job]);
    cluster.call(&["wait", &job]).fails(1, &["cancelled"]);
    assert!(cluster.path("cleaned").exists() && !cluster.path("ran").exists());
    cluster.await_node("n1", "up");
}

#[test]
fn a_failing_prolog_or_epilog_drains_the_node_and_costs_the_task_nothing() {
    let cluster = with_hooks("test -e pro-ok || { echo no scratch; exit 1; }", "test -e epi-ok || ! test -e pro-ok");
    let job = cluster.submit(&["--no-rerun"], "echo ran");
    cluster.await_node("n1", "drained");
    assert_eq!(cluster.json(&["node", "n1"])["reason"], "the prolog failed for task 1.0: no scratch");
    assert_eq!(cluster.reason(&job), "nodes-unavailable");
    cluster.write("pro-ok", "");
    cluster.ok(&["resume", "n1"]);
    cluster.ok(&["wait", &job]);
    assert_eq!(cluster.ok(&["logs", &job]), "ran\n");
    assert_eq!(cluster.json(&["node", "n1"])["reason"], "the epilog failed for task 1.0: exit code 1");
}

#[test]
fn what_a_preemptible_task_submits_does_not_preempt_it_and_is_not_preempted() {
    let cluster = Cluster::with_cpus(2);
    cluster.write("child", "dunlin submit -- sh grandchild");
    cluster.write("grandchild", format!("echo $$ >> pids; {UNTIL_GO}"));
    let parent = cluster.submit(&["--preemptible"], &format!("dunlin submit -- sh child; {UNTIL_GO}"));
    cluster.pids("pids", 1);
    // As the grandchild would, had it found no room.
    let within = cluster.shell("DUNLIN_FROM_PREEMPTIBLE=1 dunlin submit -- true").ok();
    assert_eq!(cluster.reason(within.trim()), "resources");
    let preempted = || cluster.sql("SELECT DISTINCT job_id FROM attempts WHERE reason = 'preempted'");
    assert_eq!(preempted(), json!([]));
    cluster.run(&[], "true").ok();
    assert_eq!(preempted(), json!([{"job_id": 1}]));
    cluster.write("go", "");
    cluster.ok(&["wait", &parent]);
}

#[test]
fn a_preemptible_task_on_a_full_cluster_submits_its_job_once() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(
        &["--preemptible"],
        &format!("dunlin submit -- sh -c 'echo $DUNLIN_FROM_PREEMPTIBLE' >> ids; {UNTIL_GO}"),
    );
    until("it has submitted", || cluster.read("ids").ends_with('\n'));
    assert_eq!(cluster.reason("2"), "resources");
    cluster.write("go", "");
    cluster.ok(&["wait", "1-2"]);
    assert_eq!((cluster.read("ids"), cluster.ok(&["logs", "2"])), ("2\n".into(), "1\n".into()));
}
