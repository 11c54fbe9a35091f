//! Outages are named, and a signal that asks a daemon to reload or restart never ends it or hangs it.

use crate::common::*;

#[test]
fn sighup_stops_no_daemon_however_early_it_comes() {
    let cluster = Cluster::unstarted();
    // Reading this configuration blocks until the signal has been sent.
    cluster.shell("mkfifo slow.toml").ok();
    let server = cluster.spawn(&["server", "--config", "slow.toml"]);
    cluster.shell(&format!("exec 3> slow.toml; kill -HUP {}; rm slow.toml; touch slow.toml", server.pid())).ok();
    let agent = cluster.spawn(&["agent", "--cpus", "1"]);
    until("the node is up", || cluster.call(&["nodes"]).stdout.windows(4).any(|word| word == b" up "));
    for _ in 0..2 {
        [&server, &agent].into_iter().for_each(|daemon| daemon.signal(Signal::HUP));
        cluster.run(&[], "true").ok();
    }
    for daemon in [agent, server] {
        assert!(process_state(daemon.pid()).is_some());
        daemon.signal(Signal::TERM);
        daemon.finish().ok();
    }
}

#[test]
fn an_agent_that_is_told_to_restart_does_not_wait_for_frozen_tasks() {
    let cluster = Cluster::configured("[server]\nlease = '1s'\n[agent]\ngrace = '100ms'");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(&[], "echo $$ >> pids; [ $DUNLIN_ATTEMPT = 2 ] || exec sleep 1000");
    let task = cluster.pids("pids", 1)[0];
    cluster.await_count("1", "running", 1);
    cluster.kill_server();
    let agent = cluster.take_node("n1");
    agent.signal(Signal::USR2);
    until("it restarts", || agent.stderr().contains("the agent restarts"));
    assert_eq!(process_state(task), None);
    cluster.start_server();
    cluster.ok(&["wait", "1"]);
}

#[test]
fn run_never_falls_back_to_the_host_of_a_node_whose_agent_is_down() {
    let cluster = Cluster::with_cpus(1);
    drop(cluster.take_node("n1"));
    cluster.shell("DUNLIN_DIR=hosts dunlin run -- touch ran").fails(3, &["server or agent is down"]);
    assert!(!cluster.path("ran").exists());
}

#[test]
fn doctor_names_a_partition_without_nodes() {
    let cluster = Cluster::configured("[partitions.main]\nnodes = 'n[01-02]'\ndefault = true");
    cluster.add_node("n01.example.org", &["--cpus", "1"]);
    cluster.assert_finding("empty-partitions", &["main, the default", "with any domain"]);
    cluster.add_node("n02", &["--cpus", "1"]);
    assert!(!String::from_utf8_lossy(&cluster.call(&["doctor"]).stdout).contains("partitions"));
}
