//! Clusters across network namespaces.

use std::process::Command;

use crate::common::*;
use crate::open_cluster;

#[test]
#[ignore = "needs root"]
fn a_cluster_spans_hosts_that_share_no_files() {
    let cluster = open_cluster();
    let [head, a, b] = network(&cluster);
    let start_server = || {
        let server = Process::start(&mut head.shell(&cluster, "exec dunlin server --listen 0.0.0.0:7411"));
        until("the server answers", || head.call(&cluster, "dunlin status").code == 0);
        server
    };
    let server = start_server();
    let token = head.call(&cluster, "dunlin token node").ok();
    let agents = [&a, &b]
        .map(|host| Process::start(host.shell(&cluster, "exec dunlin agent --cpus 1").env("DUNLIN_TOKEN", &token)));
    until("both join", || head.call(&cluster, "dunlin status").ok().contains("2 up"));

    // The script exists on the head only. Each task waits for the other, so they run on both hosts.
    let script = "#DUNLIN --array 1-2\nuntil dunlin tasks 1 --state waiting --ids | wc -l | grep -q 0; do sleep 0.02; done\n\
                  echo $DUNLIN_NODE $(hostname) $(ls /mnt)";
    let output = head.call(&cluster, &format!("cat > job.sh <<'END'\n{script}\nEND\ndunlin run job.sh | sort")).ok();
    assert_eq!(output, "a a dunlin\nb b dunlin\n");
    head.call(&cluster, "mkdir only-here && cd only-here && dunlin run -- true").fails(1, &["/mnt/only-here", "--cwd"]);

    head.call(&cluster, &format!("dunlin submit --array 1-2 -- sh -c '{UNTIL_GO}; dunlin submit -- true'")).ok();
    until("both run", || head.call(&cluster, "dunlin jobs").ok().contains("2 running"));
    server.signal(Signal::KILL);
    server.finish();
    let _server = start_server();
    for host in [&a, &b] {
        host.call(&cluster, "touch go").ok();
    }
    head.call(&cluster, "dunlin wait 3 && dunlin wait 4 5").ok();
    assert_eq!(head.call(&cluster, "dunlin tasks 3 --json | grep -c '\"attempts\":1'").ok(), "2\n");
    drop(agents);
}

/// The task appends its attempt's number to a file that all hosts see, for as long as it makes progress.
fn partition(hooks: &[&str]) {
    let cluster = open_cluster();
    let [head, a, b] = network(&cluster);
    let root = cluster.root.path().display();
    cluster.write("dunlin.toml", "[server]\nlease = '2s'\nlisten = '10.77.0.1:7411'");
    let _server = Process::start(&mut head.shell(&cluster, &format!("exec dunlin server --config {root}/dunlin.toml")));
    until("the server answers", || head.call(&cluster, "dunlin status").code == 0);
    let token = head.call(&cluster, "dunlin token node").ok();
    let agent =
        |host: &Host| Process::start(host.shell(&cluster, "exec dunlin agent --cpus 1").env("DUNLIN_TOKEN", &token));
    let _first = agent(&a);
    let code = "echo $$ >> pids; until [ -e go ]; do echo $DUNLIN_ATTEMPT >> trace; sleep 0.01; done";
    head.call(&cluster, &format!("dunlin submit --cwd {root} -- sh -c '{code}'")).ok();
    until("it runs", || head.call(&cluster, "dunlin jobs").ok().contains("1 running"));
    let _second = agent(&b);

    let chains: String = hooks
        .iter()
        .map(|hook| format!("chain {hook} {{ type filter hook {hook} priority 0; policy drop; }};"))
        .collect();
    a.call(&cluster, &format!("nft 'table ip cut {{ {chains} }}'")).ok();
    let pids = cluster.pids("pids", 2);
    assert_eq!(process_state(pids[0]), Some('T'));
    a.call(&cluster, "nft delete table ip cut").ok();
    until("the first attempt is killed", || process_state(pids[0]).is_none());
    cluster.write("go", "");
    head.call(&cluster, "dunlin wait 1").ok();
    let trace = cluster.read("trace");
    assert!(trace.lines().is_sorted() && trace.starts_with('1') && trace.ends_with("2\n"));
    until("both are up", || head.call(&cluster, "dunlin status").ok().contains("2 up"));
}

#[test]
#[ignore = "needs root and nft"]
fn a_node_that_hears_nothing_never_runs_beside_its_successor() {
    partition(&["input"]);
}

#[test]
#[ignore = "needs root and nft"]
fn a_node_that_is_not_heard_never_runs_beside_its_successor() {
    partition(&["output"]);
}

#[test]
#[ignore = "needs root and nft"]
fn a_node_cut_off_both_ways_never_runs_beside_its_successor() {
    partition(&["input", "output"]);
}

#[test]
#[ignore = "needs libfaketime"]
fn a_clock_that_jumps_times_nothing_out() {
    let cluster = Cluster::unstarted();
    cluster.write("dunlin.toml", "[server]\nlease = '2s'");
    cluster.write("clock", "+0");
    let library = cluster.shell("ls /usr/lib/*/faketime/libfaketimeMT.so.1").ok();
    let faked = |command: &mut Command| {
        command.env("LD_PRELOAD", library.trim()).env("FAKETIME_TIMESTAMP_FILE", cluster.path("clock"));
        Process::start(command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1"))
    };
    let server = faked(&mut cluster.command(&["server", "--config", "dunlin.toml"]));
    until("the server answers", || cluster.call(&["status"]).code == 0);
    let _agent = faked(&mut cluster.command(&["agent", "--name", "n1", "--cpus", "2"]));
    cluster.submit(&["--time", "1h"], UNTIL_GO);
    cluster.await_count("1", "running", 1);
    for jump in ["+400d", "-400d"] {
        cluster.shell(&format!("echo {jump} > new && mv new clock")).ok();
        // Longer than a lease.
        cluster.run(&[], "sleep 2.5").ok();
    }
    let days =
        cluster.sql("SELECT round(julianday(max(submitted_at)) - julianday(min(submitted_at))) AS days FROM jobs");
    assert_eq!(days, json!([{"days": 800.0}]));
    cluster.write("go", "");
    cluster.ok(&["wait", "1"]);
    cluster.assert_task("1", json!({"attempts": 1}));
    assert!(!server.stderr().contains("disconnected"));
}

#[test]
#[ignore = "needs root"]
fn three_servers_outlast_leaders_that_are_killed_or_cut_off() {
    assert_eq!(ordeal::lose_the_leader(&open_cluster(), 6).len(), 6);
}
