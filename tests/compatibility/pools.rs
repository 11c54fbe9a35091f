//! Nodes on demand, from the real schedulers.

use crate::common::*;
use crate::peer::Peer;

fn nodes_come_and_go(system: &str, options: &str, listing: &str) {
    let (peer, cluster) = (Peer::start(system, &[]), Cluster::without_nodes(&[]));
    let with_peer = |code: &str| cluster.shell(&format!("{}\n{code}", peer.setup())).ok();
    with_peer(&format!("dunlin pool add {system} --time 10m --max 2 --idle 1s -- {options}"));
    let job = cluster.submit(&["--array", "1-100", "--time", "5m"], UNTIL_GO);
    cluster.await_count(&job, "running", 6);
    cluster.kill_server();
    cluster.start_server();
    cluster.await_nodes_up(2);
    assert_eq!(with_peer(&format!("{listing} | grep -c ' dl'")), "2\n");
    cluster.shell(&format!("touch go; dunlin wait {job}")).ok();
    assert_eq!(cluster.sql("SELECT count(*) AS n FROM attempts")[0]["n"], 100);
    until("both are given up", || cluster.json(&["pool", "list"])[0]["allocations"] == json!([]));
    assert_eq!((with_peer(listing), cluster.json(&["nodes"])), (String::new(), json!([])));
}

#[test]
#[ignore = "needs root and Slurm"]
fn slurm_gives_nodes() {
    nodes_come_and_go("slurm", "-c 3", "squeue -h -o '%i %j'");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn gridengine_gives_nodes() {
    nodes_come_and_go("gridengine", "-pe smp 3", "qstat");
}
