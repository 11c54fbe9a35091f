//! Simulated nodes, limits, and what guards against slowness at scale: these tests count work, and take no times.

use std::os::unix::net::UnixStream;

use dunlin::messages::wire::codec;
use dunlin::messages::wire::hello::{Hello, Role};
use dunlin::messages::wire::version::Conversation;

use crate::common::*;

#[test]
fn simulated_nodes_need_the_servers_consent_and_start_no_process() {
    let closed = Cluster::without_nodes(&[]);
    Process::start(&mut closed.agent_command("sim", &["--simulate", "2"])).finish().fails(1, &["--allow-simulated"]);
    assert_eq!(closed.json(&["nodes"]), json!([]));

    let cluster = Cluster::simulating(3, 1, &[]);
    cluster.run(&[], "touch made; exit 1").ok();
    assert!(!cluster.path("made").exists());
    cluster.ok(&["run", "--array", "1-3", "--", "/bin/sleep", "0.3"]);
    let slept = cluster.sql("SELECT node FROM tasks WHERE job_id = 2 AND seconds >= 0.3 ORDER BY node");
    assert_eq!(slept, json!([{"node": "sim-0"}, {"node": "sim-1"}, {"node": "sim-2"}]));
    cluster.call(&["run", "--time", "50ms", "--", "sleep", "1000"]).fails(143, &["time limit"]);
}

#[test]
fn hundreds_of_nodes_fill_up_and_rejoin_with_their_tasks() {
    let cluster = Cluster::simulating(600, 4, &["--shards=8"]);
    cluster.ok(&["submit", "--array", "1-2500", "--", "sleep", "1000"]);
    cluster.await_count("1", "running", 2400);
    cluster.kill_server();
    cluster.start_server();
    cluster.await_nodes_up(600);
    assert_eq!(
        cluster.sql("SELECT count(*) AS n, max(attempt) AS most FROM attempts WHERE state = 'running'"),
        json!([{"n": 2400, "most": 1}])
    );
    cluster.ok(&["cancel", "1"]);
    cluster.await_count("1", "cancelled", 2500);
    assert_eq!(cluster.json(&["status"])["nodes"]["cpus_used"], 0);
}

#[test]
fn a_mass_cancel_costs_a_row_for_each_job_and_one_commit() {
    let cluster = Cluster::without_nodes(&[]);
    for _ in 0..30 {
        cluster.submit(&["--array", "1-100000000"], "true");
    }
    let commits = cluster.handled("store");
    cluster.call(&["cancel", "--all"]).fails(0, &["3000000000 tasks"]);
    assert!(cluster.handled("store") - commits <= 2);
    assert_eq!(
        ["*", "nullif(state, 'cancelled')"].map(|rows| cluster.stored(&format!("SELECT count({rows}) FROM task_runs"))),
        [30, 0]
    );
}

#[test]
fn a_job_in_many_pieces_is_changed_in_slices_and_whole() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&["--array", "1-20000"], "true");
    cluster.call(&["hold", "1.1-20000:2"]).fails(0, &["10000 tasks"]);
    let commits = cluster.handled("store");
    cluster.call(&["cancel", "1", "--state", "waiting"]).fails(0, &["10000 tasks"]);
    assert!(cluster.handled("store") - commits >= 9);
    cluster.call(&["retry", "1"]).fails(0, &["10000 tasks"]);
    cluster.call(&["release", "1"]).fails(0, &["10000 tasks"]);
    assert_eq!(cluster.ok(&["tasks", "1", "--state", "waiting", "--ids"]), "1-20000\n");
}

#[test]
fn queries_never_reach_the_writer_and_ask_the_queue_only_why_jobs_wait() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&["--hold", "--array", "1-3000"], "true");
    let questions = |queries: &[&[&str]]| {
        let before = cluster.handled("queue");
        queries.iter().for_each(|query| drop(cluster.ok(query)));
        cluster.handled("queue") - before
    };
    // The first rounds may count what start-up and the submit left in the mailbox.
    until("these ask the Queue nothing", || {
        questions(&[&["tasks", "1"], &["nodes"], &["usage"], &["sql", "SELECT * FROM tasks"], &["ping", "--count=1"]])
            == 0
    });
    until("these ask it once each", || questions(&[&["jobs"], &["job", "1"]]) == 2);
    assert_eq!([&cluster.json(&["jobs"])[0]["reason"], &cluster.json(&["job", "1"])["reason"]], ["held"; 2]);
    assert_eq!(cluster.handled("store"), 1);
}

#[test]
fn a_listing_that_nobody_reads_costs_the_server_nothing() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&["--hold", "--array", "1-1000000000"], "true");
    let stalled = Process::start(
        cluster.program("bash").args(["-c", "exec dunlin tasks 1 > >(head -n 2; tail -f --pid $$ /dev/null)"]),
    );
    until("it has begun", || stalled.stdout().lines().count() == 2);
    cluster.run(&["--array", "1-50"], "true").ok();
    assert!(peak_mib(cluster.server_pid()) < 100);
}

#[test]
fn a_server_at_its_connection_limit_says_so_and_recovers() {
    let cluster = Cluster::unstarted();
    let server = Process::start(
        cluster.program("sh").args(["-c", "ulimit -Sn 100; ulimit -Hn 200; exec dunlin server --shards 2"]),
    );
    until("the server answers", || cluster.call(&["status"]).code == 0);
    let mut greeting = Vec::new();
    codec::put_preamble(&mut greeting, Some(Conversation::Client));
    codec::put_frame(&mut greeting, &Hello { secret: None, role: Role::Client }).unwrap();
    let hello = |_| {
        let mut socket = UnixStream::connect(cluster.dir.join("socket")).unwrap();
        std::io::Write::write_all(&mut socket, &greeting).unwrap();
        socket
    };
    let crowd: Vec<UnixStream> = (0..300).map(hello).collect();
    cluster.call(&["jobs"]).fails(1, &["limit of 100 connections", "open files"]);
    drop(crowd);
    until("there is room again", || cluster.call(&["submit", "--", "true"]).code == 0);
    drop(server);
}

#[test]
fn an_agent_short_of_descriptors_fails_no_task() {
    let cluster = Cluster::without_nodes(&[]);
    cluster
        .adopt_node("n1", cluster.program("sh").args(["-c", "ulimit -n 48; exec dunlin agent --name n1 --cpus 100"]));
    cluster.await_node("n1", "up");
    assert_each_once(&cluster.run(&["--array", "1-200"], "sleep 0.05; echo $DUNLIN_TASK_ID").ok(), 1..=200);
}

#[test]
fn on_simulated_nodes_a_task_with_several_nodes_ends_with_its_first() {
    let cluster = Cluster::simulating(1, 2, &[]);
    cluster.adopt_node("first", &mut cluster.agent_command("first", &["--simulate", "1", "--cpus", "1"]));
    cluster.await_nodes_up(2);
    // The first node is late, by more than the task's length.
    signal(cluster.node_pid("first"), Signal::STOP);
    cluster.ok(&["submit", "--nodes", "2", "--", "sleep", "0.05"]);
    until("it is placed", || cluster.json(&["nodes"])[0]["cpus_used"] == 1);
    cluster.ok(&["run", "--", "sleep", "0.1"]);
    signal(cluster.node_pid("first"), Signal::CONT);
    cluster.ok(&["wait", "1"]);
    cluster.call(&["run", "--nodes", "2", "--time", "50ms", "--", "sleep", "1000"]).fails(143, &["time limit"]);
}
