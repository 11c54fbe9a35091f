//! Limits, as any user gets them. The tests with cgroups need root.

use crate::common::*;

#[test]
fn without_cgroups_memory_is_watched() {
    let cluster = Cluster::configured("[agent]\ncgroups = false");
    cluster.add_node("n1", &["--cpus", "4", "--mem", "400M"]);
    assert_eq!(cluster.json(&["nodes"])[0]["enforcement"], "watch");
    assert_memory_is_enforced(&cluster);
}

#[test]
fn fork_loops_and_stopped_processes_die_on_cancel() {
    let cluster = Cluster::configured("[agent]\ngrace = '200ms'");
    cluster.add_node("n1", &["--cpus", "1"]);
    // Each link of the chain starts the next in a new session, and ends. The chain stops by itself with the folder.
    cluster.write("chain", "trap '' TERM; [ -e chain ] || exit; echo >> links; setsid sh chain &");
    cluster.submit(
        &[],
        "sh chain; sh chain; (sh -c 'trap \"\" TERM; echo $$ > pid; kill -STOP $$; sleep 1000' &); sleep 1000",
    );
    until("the loops turn", || cluster.read("links").len() > 50);
    let stopped = cluster.pids("pid", 1)[0];
    cluster.ok(&["cancel", "1"]);
    cluster.call(&["wait", "1"]).fails(1, &["cancelled"]);
    let links = cluster.read("links").len();
    cluster.run(&["--array", "1-50"], "true").ok();
    assert_eq!((cluster.read("links").len(), process_state(stopped)), (links, None));
    cluster.assert_task("1", json!({"error": null}));
}

#[test]
fn a_torrent_of_output_costs_bounded_memory() {
    let cluster = Cluster::with_cpus(2);
    let torrent = cluster.submit(&[], "head -c 300M /dev/zero");
    assert_eq!(cluster.run(&[], "echo quiet").ok(), "quiet\n");
    cluster.ok(&["wait", &torrent]);
    assert_eq!(cluster.shell("dunlin logs 1 | wc -c").ok().trim(), (300 << 20).to_string());
    assert!([cluster.server_pid(), cluster.node_pid("n1")].map(peak_mib).iter().all(|peak| *peak < 100));
}
