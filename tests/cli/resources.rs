//! GPUs, counted resources, requirements and nodes of one's own.

use crate::common::*;

/// So that tasks see the real indices of their GPUs, whoever runs the tests.
const UNCONFINED: &str = "[agent]\ncgroups = false";

fn lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort();
    lines
}

fn show_gpus() -> String {
    format!("echo \"[$CUDA_VISIBLE_DEVICES]\" >> gpus-$DUNLIN_JOB_ID; {UNTIL_GO}")
}

#[test]
fn gpus_are_handed_out_whole_or_in_parts_and_outlast_a_restart() {
    let cluster = Cluster::configured(UNCONFINED);
    cluster.add_node("n1", &["--cpus", "16", "--gpus", "4"]);
    let pair = cluster.submit(&["--gpus", "2"], &show_gpus());
    let halves = cluster.submit(&["--gpus", "0.5", "--array", "1-3"], &show_gpus());
    until("all have their GPUs", || {
        cluster.read("gpus-1").lines().count() + cluster.read("gpus-2").lines().count() == 4
    });
    assert_eq!((&*cluster.read("gpus-1"), lines(&cluster.read("gpus-2"))), ("[0,1]\n", vec!["[2]", "[2]", "[3]"]));
    assert_eq!(cluster.run(&[], "echo \"[${CUDA_VISIBLE_DEVICES-unset}]\"").ok(), "[]\n");

    cluster.kill_server();
    cluster.start_server();
    cluster.await_node("n1", "up");
    assert_eq!(cluster.json(&["node", "n1"])["gpus_used"], 3.5);
    let whole = cluster.submit(&["--gpus", "1"], "true");
    assert!(cluster.ok(&["why", &whole]).contains("needs 1 GPU; the most that is free is 0.5"));
    cluster.ok(&["cancel", &whole]);
    assert_eq!(cluster.run(&["--gpus", "0.5"], "echo $CUDA_VISIBLE_DEVICES").ok(), "3\n");
    cluster.write("go", "");
    cluster.ok(&["wait", &pair, &halves]);
    assert_eq!(cluster.run(&["--gpus", "4"], "echo $CUDA_VISIBLE_DEVICES").ok(), "0,1,2,3\n");
    cluster.run(&["--gpus", "1.5"], "true").fails(2, &["whole GPUs"]);
    cluster.run(&["--env", "CUDA_VISIBLE_DEVICES=0"], "true").fails(2, &["sets CUDA_VISIBLE_DEVICES itself"]);
}

/// Its agent has three GPUs, through a stand-in for NVML.
fn add_nvml_node(cluster: &Cluster, name: &str, visible: Option<&str>) {
    cluster.write("nvml.c", include_str!("../fixtures/nvml.c"));
    cluster.shell("[ -e libnvidia-ml.so.1 ] || cc -shared -fPIC -o libnvidia-ml.so.1 nvml.c").ok();
    let mut agent = cluster.agent_command(name, &["--cpus", "4"]);
    agent.env("LD_LIBRARY_PATH", cluster.root.path()).envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list)));
    cluster.adopt_node(name, &mut agent);
    cluster.await_node(name, "up");
}

fn all_gpus_of(cluster: &Cluster, node: &str) -> String {
    let options = ["--exclusive", "--require", &format!("name == '{node}'")];
    cluster.run(&options, "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER").ok()
}

#[test]
fn gpus_are_detected_through_nvml_and_named_by_number() {
    let cluster = Cluster::configured(UNCONFINED);
    for (name, visible) in [("all", None), ("some", Some("2,GPU-0")), ("mig", Some("MIG-a,MIG-b"))] {
        add_nvml_node(&cluster, name, visible);
    }
    let options = ["--gpus", "3", "--require", "gpu_model.contains('X100') && gpu_mem >= 80e9"];
    assert_eq!(cluster.run(&options, "echo $CUDA_VISIBLE_DEVICES").ok(), "0,1,2\n");
    assert_eq!(all_gpus_of(&cluster, "some"), "0,2 PCI_BUS_ID\n");
    assert_eq!(all_gpus_of(&cluster, "mig"), "MIG-a,MIG-b PCI_BUS_ID\n");
}

#[test]
fn declared_gpus_stay_within_the_agents_own_list() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.adopt_node("n1", cluster.agent_command("n1", &["--gpus", "3"]).env("CUDA_VISIBLE_DEVICES", "2,3"));
    cluster.await_node("n1", "up");
    assert_eq!(all_gpus_of(&cluster, "n1"), "2,3 PCI_BUS_ID\n");
}

#[test]
fn a_gpu_that_has_fallen_off_the_bus_is_not_offered_and_shifts_no_other() {
    let cluster = Cluster::configured(UNCONFINED);
    add_nvml_node(&cluster, "earlier", None);
    cluster.write("gpu-1-is-lost", "");
    add_nvml_node(&cluster, "later", None);
    cluster.assert_finding("lost-gpus", &["1 of 3 on earlier"]);
    for node in ["earlier", "later"] {
        let options = ["--gpus", "2", "--require", &format!("name == '{node}'")];
        assert_eq!(cluster.run(&options, "echo $CUDA_VISIBLE_DEVICES").ok(), "0,2\n");
    }
}

#[test]
fn counted_resources_hold_on_a_node_and_over_the_cluster() {
    let cluster = Cluster::configured("[resources]\nmatlab = 3");
    cluster.add_node("n1", &["--cpus", "8", "--resource", "disk=2"]);
    cluster.add_node("n2", &["--cpus", "2"]);
    for (resource, most) in [("disk=1", 2), ("matlab=1", 3), ("matlab=2", 1)] {
        assert_eq!(cluster.most_at_once(&["--resource", resource]), most, "{resource}");
    }
    let holder = cluster.submit(&["--resource", "matlab=3"], UNTIL_GO);
    cluster.await_count(&holder, "running", 1);
    let waiter = cluster.submit(&["--resource", "matlab=1"], "true");
    assert_eq!(cluster.reason(&waiter), "licence");
    assert!(cluster.ok(&["why", &waiter]).contains("the cluster has 3 of matlab, with 3 in use"));
    cluster.call(&["submit", "--resource", "matlab=4", "--", "true"]).fails(0, &["warning", "too much"]);
    cluster.call(&["submit", "--resource", "matlob=1", "--", "true"]).fails(0, &["needs 1 of matlob", "none"]);
    cluster.call(&["submit", "--resource", "gpu=1", "--", "true"]).fails(2, &["--gpus"]);
    cluster.write("go", "");
    cluster.ok(&["wait", &waiter]);
    cluster.run(&["--resource", "matlab=1"], "true").ok();
}

#[test]
fn a_requirement_chooses_nodes_and_is_checked_at_submit() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.add_node("plain", &["--cpus", "1"]);
    cluster.add_node("fast", &["--cpus", "2", "--label", "disk=ssd", "--label", "gen=12"]);
    let arch = format!("labels.arch == '{}' && cpus < 2", std::env::consts::ARCH);
    let cases = [
        ("labels.disk == \"ssd\"", "fast"),
        ("int(labels.gen) >= 9", "fast"),
        ("!has(labels.disk)", "plain"),
        ("name in ['x', 'fast']", "fast"),
        (&arch, "plain"),
    ];
    for (require, node) in cases {
        assert_eq!(cluster.run(&["--require", require], "printf $DUNLIN_NODE").ok(), node, "{require}");
    }
    let (deep, long) = (format!("{}1{} == 1", "[".repeat(200), "]".repeat(200)), format!("{}1 > 0", "1+".repeat(500)));
    let refused = [
        ("labels.disk = 'ssd'", "not an expression"),
        ("labels.disk == ssd", "\"ssd\" for text"),
        ("labels.disk", "true or false"),
        ("labels.gen > 3", "int(labels.x)"),
        ("name.startswith('a')", "no function startswith"),
        ("['a'].map(x, x + x).size() > 0", "no loops"),
        (&deep, "not an expression"),
        (&long, "32 deep"),
    ];
    for (require, phrase) in refused {
        cluster.run(&["--require", require], "true").fails(2, &[phrase]);
    }
    let later = cluster
        .call(&["submit", "--require", "labels.disk == 'tape'", "--", "true"])
        .fails(0, &["not as required"])
        .ok();
    cluster.add_node("old", &["--cpus", "1", "--label", "disk=tape"]);
    cluster.ok(&["wait", later.trim()]);
}

#[test]
fn an_exclusive_task_has_its_node_alone() {
    let cluster = Cluster::with_cpus(4);
    let first = cluster.submit(&[], UNTIL_GO);
    cluster.await_count(&first, "running", 1);
    let alone = cluster.submit(&["--exclusive"], "echo $DUNLIN_CPUS; until [ -e done ]; do sleep 0.02; done");
    assert!(cluster.ok(&["why", &alone]).contains("needs a node of its own"));
    let last = cluster.submit(&[], "true");
    cluster.write("go", "");
    cluster.await_count(&alone, "running", 1);
    assert_eq!((cluster.count(&last, "waiting"), &cluster.json(&["node", "n1"])["cpus_used"]), (1, &json!(4)));
    cluster.write("done", "");
    cluster.ok(&["wait", &last]);
    assert_eq!(cluster.ok(&["logs", &alone]), "4\n");
}

#[test]
fn a_licence_that_is_removed_while_in_use_stops_no_other_job() {
    let cluster = Cluster::configured("[resources]\nmatlab = 1");
    cluster.add_node("n1", &["--cpus", "2", "--gpus", "1"]);
    let holder = cluster.submit(&["--resource", "matlab=1"], UNTIL_GO);
    cluster.await_count(&holder, "running", 1);
    cluster.write("dunlin.toml", "");
    cluster.ok(&["reload"]);
    cluster.run(&["--gpus", "1", "--array", "1-3"], "true").ok();
}
