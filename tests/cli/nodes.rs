//! Joining, draining and removing nodes.

use crate::common::*;

#[test]
fn a_node_shows_what_it_declared_and_what_it_runs() {
    let cluster = Cluster::without_nodes(&[]);
    cluster
        .add_node("n1", &["--cpus", "3", "--mem", "2G", "--gpus", "2", "--resource", "disk=4", "--label", "rack=r=1"]);
    cluster.submit(&["--array", "5-6"], UNTIL_GO);
    cluster.await_count("1", "running", 2);
    let node = cluster.json(&["node", "n1"]);
    assert_eq!(
        json!([node["mem"], node["gpus"], node["resources"], node["labels"]]),
        json!([2u64 << 30, 2, {"disk": 4}, {"rack": "r=1"}])
    );
    assert_eq!(json!([node["tasks"][0]["index"], node["tasks"][1]["index"]]), json!([5, 6]));
}

#[test]
fn a_drained_node_finishes_its_tasks_and_gets_no_more() {
    let cluster = Cluster::without_nodes(&[]);
    for name in ["n01", "n02"] {
        cluster.add_node(name, &["--cpus", "1"]);
    }
    cluster.submit(&["--array", "1-3"], UNTIL_GO);
    cluster.await_count("1", "running", 2);
    let draining = cluster.spawn(&["drain", "n[01-02]", "--reason", "new fans", "--wait"]);
    cluster.await_node("n02", "draining");
    cluster.write("go", "");
    draining.finish().ok();
    assert_eq!((cluster.count("1", "succeeded"), cluster.count("1", "waiting")), (2, 1));
    cluster.kill_server();
    cluster.start_server();
    cluster.await_node("n01", "drained");
    assert_eq!(cluster.json(&["node", "n01"])["reason"], "new fans");
    cluster.ok(&["resume", "n02"]);
    cluster.ok(&["wait", "1"]);
    cluster.assert_task("1.3", json!({"node": "n02"}));
}

#[test]
fn a_node_that_says_goodbye_hands_its_tasks_back_at_once() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&[], "[ $DUNLIN_NODE = n2 ] || exec sleep 1000");
    cluster.await_count("1", "running", 1);
    cluster.add_node("n2", &["--cpus", "1"]);
    cluster.call(&["remove", "n1"]).fails(1, &["connected"]);
    let agent = cluster.take_node("n1");
    agent.signal(Signal::TERM);
    agent.finish().ok();
    cluster.ok(&["wait", "1", "--timeout", "30s"]);
    cluster.await_node("n1", "lost");
    until("n1 can be removed", || cluster.call(&["remove", "n1"]).code == 0);
    assert_eq!(cluster.json(&["nodes"]).as_array().unwrap().len(), 1);
}

#[test]
fn a_second_agent_under_a_live_name_is_refused() {
    let cluster = Cluster::with_cpus(1);
    Process::start(&mut cluster.agent_command("n1", &[])).finish().fails(1, &["runs already", "--name"]);
    let mut elsewhere = cluster.agent_command("n1", &[]);
    Process::start(elsewhere.env("DUNLIN_DIR", cluster.path("other")))
        .finish()
        .fails(1, &["connected already", "--name"]);
    cluster.run(&[], "true").ok();
}
