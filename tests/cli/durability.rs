//! What survives `kill -9`.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;

use crate::common::*;

#[test]
fn submits_ride_out_kills_and_each_makes_one_job() {
    let cluster = Cluster::without_nodes(&[]);
    let submitter =
        Process::start(cluster.program("sh").args(["-c", "until [ -e go ]; do dunlin submit -- true; done"]));
    for round in 1..=8 {
        until("more are in", || submitter.stdout().lines().count() >= round * 10);
        cluster.kill_server();
        cluster.start_server();
    }
    cluster.write("go", "");
    let printed = submitter.finish().stdout;
    assert_eq!(cluster.ok(&["sql", "--csv", "SELECT id FROM jobs"]).as_bytes(), [b"id\n", &printed[..]].concat());
}

#[test]
fn a_submit_whose_answer_is_lost_is_repeated_without_a_second_job() {
    let cluster = Cluster::without_nodes(&[]);
    let proxy = UnixListener::bind(cluster.path("proxy")).unwrap();
    let client = Process::start(
        cluster.command(&["submit", "--", "true"]).env_remove("DUNLIN_DIR").env("DUNLIN_SOCKET", "proxy"),
    );
    for passes_answer_on in [false, true] {
        let (mut near, mut far) = (proxy.accept().unwrap().0, UnixStream::connect(cluster.dir.join("socket")).unwrap());
        let mut buffer = [0; 1 << 16];
        let length = near.read(&mut buffer).unwrap();
        far.write_all(&buffer[..length]).unwrap();
        let length = far.read(&mut buffer).unwrap();
        near.write_all(&buffer[..if passes_answer_on { length } else { 0 }]).unwrap();
    }
    assert_eq!(client.finish().ok(), "1\n");
    assert_eq!(cluster.sql("SELECT id FROM jobs"), json!([{"id": 1}]));
}

#[test]
fn tasks_go_on_while_the_server_is_dead() {
    let cluster = Cluster::with_cpus(2);
    let code = format!(
        "echo $$ >> pids; echo before; [ $DUNLIN_TASK_ID = 1 ] || until [ -e later ]; do sleep 0.02; done; {UNTIL_GO}; echo after"
    );
    let client = cluster.spawn(&["run", "--array", "1-2", "--", "sh", "-c", &code]);
    let pids = cluster.pids("pids", 2);
    until("both have spoken", || client.stdout() == "before\nbefore\n");
    cluster.kill_server();
    cluster.write("go", "");
    until("one task ends unheard", || pids.iter().any(|pid| process_state(*pid).is_none()));
    cluster.start_server();
    cluster.await_count("1", "succeeded", 1);
    assert_eq!((cluster.count("1", "running"), &cluster.json(&["nodes"])[0]["cpus_used"]), (1, &json!(1)));
    cluster.write("later", "");
    assert_eq!(client.finish().ok(), "before\nbefore\nafter\nafter\n");
    assert_eq!(cluster.of_tasks("1", "attempts"), json!([1, 1]));
    assert_eq!(cluster.pids("pids", 2), pids);
}

#[test]
fn no_task_runs_twice_across_repeated_kills() {
    let cluster = Cluster::with_cpus(3);
    cluster.add_node("n2", &["--cpus", "3"]);
    cluster.submit(&["--array", "1-3000"], "echo $DUNLIN_TASK_ID >> ran; echo $DUNLIN_TASK_ID");
    for round in 1..=5 {
        until("work goes on", || cluster.count("1", "succeeded") >= round * 400);
        cluster.kill_server();
        cluster.start_server();
    }
    cluster.ok(&["wait", "1"]);
    assert_each_once(&cluster.read("ran"), 1..=3000);
    assert_each_once(&cluster.ok(&["logs", "1"]), 1..=3000);
}

#[test]
fn a_cancel_outlasts_the_server_and_reaches_a_node_that_was_away() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&[], "echo $$ > pid; exec sleep 1000");
    let pid = cluster.pids("pid", 1)[0];
    cluster.await_count("1", "running", 1);
    signal(cluster.node_pid("n1"), Signal::STOP);
    cluster.kill_server();
    cluster.start_server();
    cluster.call(&["cancel", "1"]).fails(0, &["still ending"]);
    cluster.kill_server();
    cluster.start_server();
    signal(cluster.node_pid("n1"), Signal::CONT);
    cluster.await_count("1", "cancelled", 1);
    assert_eq!(process_state(pid), None);
}

#[test]
fn a_killed_agent_takes_its_tasks_along_and_they_run_again() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.adopt_node("n1", cluster.agent_command("n1", &["--cpus", "2"]).process_group(0));
    let code = "[ $DUNLIN_ATTEMPT = 2 ] || { setsid sleep 1000 & echo $! >> pids; wait; }";
    let jobs = [cluster.submit(&[], code), cluster.submit(&["--no-rerun"], code)];
    let pids = cluster.pids("pids", 2);
    jobs.iter().for_each(|job| cluster.await_count(job, "running", 1));
    cluster.shell(&format!("kill -KILL -- -{}", cluster.node_pid("n1"))).ok();
    until("the tasks end", || pids.iter().all(|pid| process_state(*pid).is_none()));
    cluster.await_node("n1", "lost");
    cluster.add_node("n1", &["--cpus", "2"]);
    cluster.ok(&["wait", "1"]);
    cluster.assert_task("2", json!({"state": "failed", "reason": "node-lost", "attempts": 1}));
}

#[test]
fn a_task_that_keeps_killing_its_runner_fails_and_leaves_nothing() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&[], "setsid sleep 1000 & echo $! >> pids; kill -9 $PPID; wait").fails(1, &["runner died"]);
    cluster.assert_task("1", json!({"reason": "node-lost", "attempts": 3}));
    assert!(cluster.pids("pids", 3).into_iter().all(|pid| process_state(pid).is_none()));
}

#[test]
fn a_silent_node_freezes_its_task_before_it_runs_elsewhere() {
    let cluster = Cluster::configured("[server]\nlease = '2s'");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(
        &[],
        "if [ $DUNLIN_ATTEMPT = 1 ]; then echo $$ > pid; exec sleep 1000; fi; cut -d' ' -f3 /proc/$(cat pid)/stat",
    );
    let pid = cluster.pids("pid", 1)[0];
    cluster.await_count("1", "running", 1);
    signal(cluster.node_pid("n1"), Signal::STOP);
    cluster.add_node("n2", &["--cpus", "1"]);
    cluster.ok(&["wait", "1"]);
    assert_eq!(cluster.ok(&["logs", "1"]), "T\n");
    signal(cluster.node_pid("n1"), Signal::CONT);
    until("the first attempt is killed", || process_state(pid).is_none());
    cluster.await_node("n1", "up");
    cluster.assert_task("1", json!({"state": "succeeded", "node": "n2", "attempts": 2}));
}

#[test]
fn an_outage_longer_than_the_lease_loses_no_work() {
    let cluster = Cluster::configured("[server]\nlease = '2s'");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(&[], &format!("echo $$ > pid; {UNTIL_GO}"));
    let pid = cluster.pids("pid", 1)[0];
    cluster.kill_server();
    until("the task is frozen", || process_state(pid) == Some('T'));
    cluster.start_server();
    cluster.write("go", "");
    cluster.ok(&["wait", "1"]);
    cluster.assert_task("1", json!({"attempts": 1}));
}

#[test]
fn results_and_output_outlast_the_agent_that_could_not_report_them() {
    for how in [Signal::KILL, Signal::TERM] {
        let cluster = Cluster::with_cpus(1);
        let mut agent = cluster.agent_command("n1", &["--cpus", "1"]);
        cluster.submit(&["--no-rerun"], &format!("echo x >> ran; seq 3; {UNTIL_GO}; seq 4 3000000"));
        until("it has begun", || cluster.ok(&["logs", "1"]) == "1\n2\n3\n");
        cluster.kill_server();
        cluster.write("go", "");
        until("its end is in the journal", || {
            cluster.shell("grep -q Ended hosts/nodes/n1/journal-1/*.events").code == 0
        });
        let old = cluster.take_node("n1");
        old.signal(how);
        old.finish();
        cluster.start_server();
        cluster.adopt_node("n1", &mut agent);
        cluster.ok(&["wait", "1"]);
        cluster.shell("dunlin logs 1 | cmp - <(seq 3000000)").ok();
        assert_eq!(cluster.read("ran"), "x\n");
        until("the journal is emptied", || cluster.shell("find hosts/nodes/n1/journal-1 -size +100k").ok().is_empty());
    }
}

#[test]
fn what_survives_both_agent_and_runner_dies_before_the_node_returns() {
    let cluster = Cluster::configured("[agent]\ncgroups = false");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(&[], "[ $DUNLIN_ATTEMPT = 2 ] || { setsid sleep 1000 & printf '%s\\n' $! $PPID > pids; wait; }");
    let pids = cluster.pids("pids", 2);
    cluster.await_count("1", "running", 1);
    let agent = cluster.take_node("n1");
    agent.signal(Signal::STOP);
    signal(pids[1], Signal::KILL);
    agent.signal(Signal::KILL);
    agent.finish();
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.ok(&["wait", "1"]);
    until("the stray is dead", || process_state(pids[0]).is_none());
}

#[test]
fn a_node_that_returns_after_its_lease_keeps_what_nobody_else_was_given() {
    let cluster = Cluster::configured("[server]\nlease = '2s'");
    cluster.add_node("n1", &["--cpus", "2"]);
    cluster.submit(
        &["--array", "1-2"],
        &format!(
            "echo $$ >> pids; [ $DUNLIN_TASK_ID = 1 ] || until [ -e later ]; do sleep 0.02; done; {UNTIL_GO}; echo done"
        ),
    );
    cluster.await_count("1", "running", 2);
    signal(cluster.node_pid("n1"), Signal::STOP);
    cluster.write("go", "");
    cluster.await_count("1", "waiting", 2);
    signal(cluster.node_pid("n1"), Signal::CONT);
    cluster.write("later", "");
    cluster.ok(&["wait", "1"]);
    assert_eq!((cluster.read("pids").lines().count(), cluster.ok(&["logs", "1"])), (2, "done\ndone\n".into()));
    assert_eq!(
        cluster.sql("SELECT DISTINCT attempt, state FROM attempts"),
        json!([{"attempt": 1, "state": "succeeded"}])
    );
}

#[test]
fn a_copy_of_a_nodes_folder_must_wait_for_the_lease() {
    let cluster = Cluster::configured("[server]\nlease = '2s'");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(
        &[],
        "if [ $DUNLIN_ATTEMPT = 1 ]; then echo $$ > pid; exec sleep 1000; fi; cut -d' ' -f3 /proc/$(cat pid)/stat",
    );
    cluster.await_count("1", "running", 1);
    cluster.shell("cp -r hosts copy").ok();
    signal(cluster.node_pid("n1"), Signal::STOP);
    cluster.adopt_node("twin", cluster.agent_command("n1", &["--cpus", "1"]).env("DUNLIN_DIR", cluster.path("copy")));
    cluster.ok(&["wait", "1"]);
    assert_eq!(cluster.ok(&["logs", "1"]), "T\n");
}

#[test]
fn a_stopped_server_loses_no_node_and_times_nothing_out() {
    let cluster = Cluster::configured("[server]\nlease = '1s'");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(&["--time", "5s"], &format!("echo $$ > pid; {UNTIL_GO}"));
    let pid = cluster.pids("pid", 1)[0];
    cluster.add_node("n2", &["--cpus", "1"]);
    signal(cluster.server_pid(), Signal::STOP);
    until("the task is frozen", || process_state(pid) == Some('T'));
    // Longer than both the time limit, and the lease with its margin.
    cluster.shell("sleep 5.5").ok();
    cluster.write("go", "");
    signal(cluster.server_pid(), Signal::CONT);
    cluster.ok(&["wait", "1"]);
    cluster.assert_task("1", json!({"attempts": 1, "node": "n1"}));
}

#[test]
fn a_server_that_stops_cleanly_leaves_a_longer_lease() {
    let cluster = Cluster::configured("[server]\nlease = '2s'");
    cluster.add_node("n1", &["--cpus", "1"]);
    // It outlasts an ordinary lease.
    cluster.submit(&[], &format!("{UNTIL_GO}; sleep 3; touch done"));
    cluster.await_count("1", "running", 1);
    drop(cluster.take_server());
    cluster.write("go", "");
    until("the task has gone on", || cluster.path("done").exists());
    cluster.start_server();
    cluster.ok(&["wait", "1"]);
}

#[test]
fn a_panic_in_any_actor_is_counted_logged_and_healed() {
    for drill in ["queue:4", "queue:60", "store:40", "negotiator-0:3", "nodes:50", "sessions:40", "supervisor:1"] {
        let (cluster, actor) = (Cluster::unstarted(), drill.split(':').next().unwrap());
        let server = Process::start(cluster.command(&["server", "--shards", "1"]).env("DUNLIN_PANIC", drill));
        until("the server answers", || cluster.call(&["status"]).code == 0);
        cluster.adopt_node("n1", &mut cluster.command(&["agent", "--name", "n1", "--cpus", "2"]));
        // Without prefetch, so that each task is several messages.
        cluster.submit(&["--array", "1-150", "--no-rerun"], "echo $DUNLIN_TASK_ID >> ran; echo $DUNLIN_TASK_ID");
        until("it is counted", || {
            let status: Value = serde_json::from_slice(&cluster.call(&["status", "--json"]).stdout).unwrap_or_default();
            status["actors"]
                .as_array()
                .is_some_and(|actors| actors.iter().any(|one| one["name"] == actor && one["restarts"] == 1))
        });
        cluster.ok(&["wait", "1"]);
        assert_each_once(&cluster.read("ran"), 1..=150);
        assert_each_once(&cluster.ok(&["logs", "1"]), 1..=150);
        assert!(server.stderr().contains("restarting after a panic"), "{drill}");
        drop(cluster.take_node("n1"));
    }
}

#[test]
fn an_agent_that_panics_starts_afresh() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.adopt_node("n1", cluster.agent_command("n1", &["--cpus", "2"]).env("DUNLIN_PANIC", "agent:100"));
    cluster.run(&["--array", "1-200"], "echo $DUNLIN_TASK_ID").ok();
    assert_each_once(&cluster.ok(&["logs", "1"]), 1..=200);
    assert!(cluster.take_node("n1").stderr().contains("restarting after a panic"));
}

#[test]
fn a_task_does_not_notice_being_frozen() {
    let cluster = Cluster::configured("[server]\nlease = '2s'");
    cluster.add_node("n1", &["--cpus", "6"]);
    // With job control, a shell that saw its child stop would go on without it.
    let code = "set -m; sh -c 'echo $$ >> pids; exec tail -f --pid $0 -s 0.02 /dev/null' $HOLDER; echo status $?";
    let holder = Process::start(cluster.program("sleep").arg("1000"));
    cluster.ok(&["submit", "--array", "1-6", "--env", &format!("HOLDER={}", holder.pid()), "--", "bash", "-c", code]);
    let pids = cluster.pids("pids", 6);
    signal(cluster.server_pid(), Signal::STOP);
    until("all are frozen", || pids.iter().all(|pid| process_state(*pid) == Some('T')));
    signal(cluster.server_pid(), Signal::CONT);
    until("all are thawed", || pids.iter().all(|pid| process_state(*pid) != Some('T')));
    drop(holder);
    cluster.ok(&["wait", "1"]);
    assert_eq!(cluster.ok(&["logs", "1"]), "status 0\n".repeat(6));
}

#[test]
fn a_hung_start_does_not_keep_the_next_agent_out() {
    let cluster = Cluster::with_cpus(1);
    cluster.shell("mkfifo unread").ok();
    cluster.submit(&["--no-rerun", "--stdout", "unread"], "true");
    let agent = rustix::process::Pid::from_raw(cluster.node_pid("n1")).unwrap();
    let hung =
        eventually("the start hangs", || Some(dunlin::exec::tree::descendants(agent)).filter(|all| all.len() == 2));
    cluster.take_node("n1").signal(Signal::KILL);
    cluster.await_node("n1", "lost");
    cluster.add_node("n1", &["--cpus", "1"]);
    until("they are gone", || hung.iter().all(|pid| process_state(pid.as_raw_pid()).is_none()));
}
