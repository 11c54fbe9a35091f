//! Each finding of `doctor`, from the real condition. tests/root has those that need root.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use dunlin::messages::findings::VERSION;
use dunlin::net::token::Token;

use crate::common::*;

#[test]
fn a_healthy_cluster_gets_one_line_and_the_worst_finding_comes_first() {
    let cluster = Cluster::with_cpus(2);
    cluster.run(&["--array", "1-20"], "true").ok();
    cluster.submit(&["--hold"], "true");
    until("all is well", || cluster.call(&["doctor"]).stdout == b"all is well, with 1 node up\n");
    cluster.submit(&["--mem", "96G"], "true");
    cluster.add_node("n2", &["--cpus", "1", "--mem", "1G"]);
    cluster.take_node("n2").signal(Signal::KILL);
    cluster.assert_finding("lost-nodes", &["n2", "dunlin remove"]);
    let text = String::from_utf8(cluster.call(&["doctor"]).fails(1, &[]).stdout).unwrap();
    let places = [
        "nodes are lost\n  - n2",
        "jobs that can never run: 1",
        "needs 96G; the largest node has 8G",
        "asking for 1 CPU and 96G",
    ];
    let places = places.map(|phrase| text.find(phrase).unwrap_or_else(|| panic!("no {phrase:?} in {text}")));
    assert!(places.is_sorted() && text.matches("what to do: ").count() >= 2, "{text}");
    cluster.ok(&["limit", &own_name(), "--cpus", "1"]);
    cluster.submit(&["--cpus", "2"], "true");
    cluster.assert_finding("unfit-jobs", &["never run: 2", "job 4 is too much"]);
    cluster.call(&["doctor", "n9"]).fails(1, &["no node named n9"]);
}

#[test]
fn a_locked_store_is_stuck_and_then_its_commits_were_slow() {
    let cluster = Cluster::with_cpus(1);
    let other_program = rusqlite::Connection::open(cluster.dir.join("store.db")).unwrap();
    other_program.execute_batch("BEGIN IMMEDIATE").unwrap();
    let submit = cluster.spawn(&["submit", "--", "true"]);
    cluster.assert_finding("stuck-actor", &["the actor store has been stuck for", "it is handling a commit", "locked"]);
    drop(other_program);
    submit.finish().ok();
    cluster.assert_finding("slow-commits", &["the slowest", "SSD"]);
}

#[test]
fn a_saturated_actor_is_put_down_to_the_job_that_does_it() {
    let cluster = Cluster::simulating(4, 64, &[]);
    cluster.submit(&["--hold"], "true");
    cluster.ok(&["submit", "--array", "1-1000000000", "--", "true"]);
    cluster.assert_finding("saturated-actor", &["has been saturated for", "for job 2", "dunlin hold 2"]);
}

#[test]
fn a_flood_is_put_down_to_its_user_and_request() {
    let cluster = Cluster::without_nodes(&[]);
    let _flood = cluster.spawn(&["ping", "--size", "64B", "--count", "2000000"]);
    cluster.assert_finding("flood", &[&format!("were `ping` of the user {}", own_name())]);
}

#[test]
fn a_node_that_keeps_rejoining_flaps_and_one_that_hangs_does_not_answer() {
    let cluster = Cluster::with_cpus(1);
    for _ in 0..3 {
        drop(cluster.take_node("n1"));
        cluster.add_node("n1", &["--cpus", "1"]);
    }
    cluster.assert_finding("flapping-nodes", &["n1 has joined 4 times within 10m"]);
    signal(cluster.node_pid("n1"), Signal::STOP);
    cluster.assert_finding("round-trip", &["n1 does not answer"]);
}

#[test]
fn cpus_that_are_idle_while_work_waits_are_explained() {
    let cluster = Cluster::with_cpus(2);
    cluster.ok(&["drain", "n1"]);
    cluster.submit(&["--hold"], "true");
    cluster.submit(&[], "true");
    cluster.assert_finding("idle-cpus", &["2 of 2 CPUs", "job 2: the nodes that would do are drained", "dunlin why 2"]);
}

/// Passes one connection on, and holds up what comes in pieces of about 3,000 bytes.
fn odd_link(server: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(server).unwrap());
        let pump = |mut from: &TcpStream, mut to: &TcpStream| {
            let mut buffer = vec![0; 1 << 20];
            to.set_nodelay(true).unwrap();
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                std::thread::sleep(Duration::from_millis(if (3000..3200).contains(&length) { 200 } else { 0 }));
                if to.write_all(&buffer[..length]).is_err() {
                    break;
                }
            }
            let _ = to.shutdown(Shutdown::Both);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| pump(&near, &far));
            pump(&far, &near);
        });
    });
    address
}

#[test]
fn a_round_trip_that_is_odd_for_one_size_is_found() {
    let cluster = Cluster::with_cpus(1);
    let mut token: Token = cluster.ok(&["token", "node"]).trim().parse().unwrap();
    token.addresses = vec![odd_link(token.addresses[0].clone())];
    cluster.adopt_node("odd", cluster.agent_command("odd", &["--cpus", "1"]).env("DUNLIN_TOKEN", token.to_string()));
    cluster.await_node("odd", "up");
    cluster.assert_finding("round-trip", &["to odd and back, 2.9K takes 4"]);
}

#[test]
fn other_versions_are_named() {
    let mut cluster = Cluster::without_nodes(&[]);
    let other = format!("{}x", &VERSION[..VERSION.len() - 1]);
    cluster.shell(&format!("LC_ALL=C sed 's/{VERSION}/{other}/g' {BINARY} > other; chmod +x other")).ok();
    let own = std::mem::replace(&mut cluster.binary, cluster.root.path().join("other"));
    cluster.assert_finding("version-skew", &[&format!("it is {other}, and the server {VERSION}")]);
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.binary = own;
    let mut older = std::os::unix::net::UnixStream::connect(cluster.dir.join("socket")).unwrap();
    older.write_all(b"DUNLIN\0\x01").and_then(|()| older.read_to_end(&mut Vec::new())).unwrap();
    cluster.assert_finding("version-skew", &[&format!("n1 runs {other}"), "speaks protocol 1"]);
}

#[test]
fn a_panic_is_reported() {
    let cluster = Cluster::unstarted();
    let _server = Process::start(cluster.command(&["server"]).env("DUNLIN_PANIC", "queue:1"));
    cluster.assert_finding("restarts", &["restarts of queue: 1"]);
}

#[test]
fn a_server_that_is_down_is_looked_at_from_outside() {
    let cluster = Cluster::unstarted();
    cluster.assert_finding("server-down", &["there is no cluster", "dunlin up"]);
    cluster.ok(&["up", "--cpus", "1"]);
    let pid = cluster.json(&["status"])["pid"].as_i64().unwrap() as i32;
    signal(pid, Signal::STOP);
    cluster.assert_finding("server-down", &["T (stopped)", &format!("kill -CONT {pid}")]);
    signal(pid, Signal::KILL);
    until("it has died", || process_state(pid).is_none());
    cluster.assert_finding("server-down", &["without stopping cleanly", "its log ends: ", "is free", "1 agent"]);
    cluster.shell("dunlin up && dunlin down").ok();
    cluster.assert_finding("server-down", &["stopped cleanly"]);
}
