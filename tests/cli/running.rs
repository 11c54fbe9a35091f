//! `run` and `wait`.

use std::io::Read;
use std::os::fd::OwnedFd;

use crate::common::*;

#[test]
fn run_needs_no_set_up_and_leaves_nothing() {
    let cluster = Cluster::unstarted();
    std::fs::create_dir(cluster.path("tmp")).unwrap();
    let ended = cluster.shell("TMPDIR=$PWD/tmp dunlin run --array 1-100 -- sh -c 'echo $DUNLIN_TASK_ID'");
    assert!(ended.stderr.contains("embedded"));
    assert_each_once(&ended.ok(), 1..=100);
    assert!(!cluster.dir.exists());
    assert_eq!(std::fs::read_dir(cluster.path("tmp")).unwrap().count(), 0);
}

#[test]
fn an_embedded_cluster_ends_with_a_killed_client() {
    let cluster = Cluster::unstarted();
    std::fs::create_dir(cluster.path("tmp")).unwrap();
    let mut command = cluster.command(&["run", "--", "sh", "-c", "echo $$ > pid; echo $PPID >> pid; exec sleep 1000"]);
    let client = Process::start(command.env("TMPDIR", cluster.path("tmp")));
    let pids = cluster.pids("pid", 2);
    client.signal(Signal::KILL);
    until("the task and its runner end", || pids.iter().all(|pid| process_state(*pid).is_none()));
    until("the folder is removed", || std::fs::read_dir(cluster.path("tmp")).unwrap().count() == 0);
}

#[test]
fn local_ignores_the_cluster_and_a_cluster_that_is_down_is_no_excuse() {
    let cluster = Cluster::without_nodes(&[]);
    assert_eq!(cluster.run(&["--local"], "echo here").ok(), "here\n");
    assert_eq!(cluster.json(&["jobs", "--all"]), json!([]));
    cluster.kill_server();
    cluster.run(&[], "true").fails(3, &["is down", "dunlin up", "--local"]);
    cluster.call(&["wait", "1"]).fails(3, &["is down"]);
}

#[test]
fn run_of_one_task_passes_on_its_streams_and_its_code() {
    let cluster = Cluster::with_cpus(1);
    let ended = cluster.run(&[], "printf out; printf err >&2; exit 42").fails(42, &[]);
    assert_eq!((&ended.stdout[..], &ended.stderr[..]), (&b"out"[..], "err"));
    cluster.run(&[], "kill -USR1 $$").fails(138, &["signal 10"]);
    cluster.assert_task("last", json!({"state": "failed", "reason": "signal", "signal": 10, "exit_code": null}));
    cluster
        .run(&["--array", "1-3"], "exit $((DUNLIN_TASK_ID / 3 * 7))")
        .fails(1, &["2 succeeded, 1 failed", "3.3: exit code 7"]);
}

#[test]
fn the_lines_of_parallel_tasks_stay_whole() {
    let cluster = Cluster::with_cpus(2);
    let code = format!("printf 'begin%s ' $DUNLIN_TASK_ID; {UNTIL_GO}; echo end$DUNLIN_TASK_ID");
    let client = cluster.spawn(&["run", "--array", "1-2", "--", "sh", "-c", &code]);
    until("both have begun", || cluster.call(&["logs", "1"]).stdout == b"begin1 begin2 ");
    cluster.write("go", "");
    let mut lines: Vec<String> = client.finish().ok().lines().map(Into::into).collect();
    lines.sort();
    assert_eq!(lines, ["begin1 end1", "begin2 end2"]);
}

#[test]
fn ctrl_c_cancels_the_job() {
    let cluster = Cluster::with_cpus(1);
    let client = cluster.spawn(&["run", "--array", "1-5", "--", "sh", "-c", "echo $$ > pid; exec sleep 1000"]);
    let pid = cluster.pids("pid", 1)[0];
    client.signal(Signal::INT);
    client.finish().fails(130, &["cancelled"]);
    assert_eq!(process_state(pid), None);
    assert_eq!(cluster.count("1", "cancelled"), 5);
}

#[test]
fn a_closed_pipe_ends_commands_quietly() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&["--hold", "--array", "1-1000000"], "true");
    let ended = cluster
        .shell("dunlin tasks 1 | head -n 1; dunlin run -- sh -c 'while echo y; do sleep 0.01; done' | head -n 1");
    assert_eq!(ended.stderr, "");
    assert!(ended.ok().ends_with("\ny\n"));
    cluster.await_count("2", "cancelled", 1);
}

#[test]
fn wait_reports_the_outcome_or_times_out() {
    let cluster = Cluster::with_cpus(2);
    let job = cluster.submit(&["--array", "1-2"], &format!("[ $DUNLIN_TASK_ID = 1 ] || {{ {UNTIL_GO}; exit 3; }}"));
    cluster.ok(&["wait", "1.1"]);
    cluster.call(&["wait", &job, "--timeout", "100ms"]).fails(124, &["not finished"]);
    cluster.write("go", "");
    cluster.call(&["wait", "last"]).fails(1, &["1.2: exit code 3"]);
}

#[test]
fn wait_all_covers_what_tasks_submit() {
    let cluster = Cluster::with_cpus(1);
    cluster.ok(&["wait", "--all"]);
    cluster.submit(&[], "dunlin submit -- sh -c 'sleep 0.2; touch done'");
    cluster.ok(&["wait", "--all"]);
    assert!(cluster.path("done").exists());
}

#[test]
fn a_progress_bar_shows_on_a_terminal() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&["--array", "1-3"], &format!("[ $DUNLIN_TASK_ID = 1 ] || {UNTIL_GO}"));
    let terminal =
        nix::pty::openpty(&nix::pty::Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let slave: OwnedFd = terminal.slave;
    let mut client =
        cluster.command(&["wait", "1", "--timeout", "60s"]).env("TERM", "xterm").stderr(slave).spawn().unwrap();
    let (mut master, mut screen) = (std::fs::File::from(terminal.master), Vec::new());
    while !String::from_utf8_lossy(&screen).contains("1/3") {
        let mut buffer = [0; 1024];
        let read = master.read(&mut buffer).unwrap();
        screen.extend(&buffer[..read]);
    }
    cluster.write("go", "");
    assert!(client.wait().unwrap().success());
    assert_eq!(cluster.call(&["wait", "1"]).stderr, "");
}

#[test]
fn run_cancels_when_its_terminal_or_its_output_is_gone() {
    let cluster = Cluster::with_cpus(1);
    cluster.shell("dunlin run -- sh -c 'echo a; exec sleep 1000' > /dev/full").fails(1, &["No space"]);
    let client = cluster.spawn(&["run", "--", "sh", "-c", "echo $$ > pid; exec sleep 1000"]);
    cluster.pids("pid", 1);
    client.signal(Signal::HUP);
    client.finish().fails(129, &[]);
    assert_eq!([cluster.count("1", "cancelled"), cluster.count("2", "cancelled")], [1, 1]);
}

#[test]
fn a_nodes_folder_leads_to_its_cluster() {
    let cluster = Cluster::with_cpus(1);
    assert_eq!(cluster.json(&["nodes", "--dir", "hosts"])[0]["name"], "n1");
    let ran = cluster.run(&["--dir", "hosts"], "echo $DUNLIN_NODE");
    if is_root() {
        ran.fails(1, &["may not speak for root"]);
    } else {
        assert_eq!(ran.ok(), "n1\n");
    }
}
