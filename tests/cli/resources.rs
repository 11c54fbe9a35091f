//! GPUs, counted resources, requirements and nodes of one's own.

use crate::common::*;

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
    let cluster = Cluster::without_nodes(&[]);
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

#[test]
fn gpus_are_detected_through_nvml() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.write("nvml.c", include_str!("../fixtures/nvml.c"));
    cluster.shell("cc -shared -fPIC -o libnvidia-ml.so.1 nvml.c").ok();
    for (name, visible) in [("all", None), ("some", Some("2,GPU-0"))] {
        let mut agent = cluster.agent_command(name, &["--cpus", "4"]);
        agent.env("LD_LIBRARY_PATH", cluster.root.path()).envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list)));
        cluster.adopt_node(name, &mut agent);
        cluster.await_node(name, "up");
    }
    let run = |gpus, require| cluster.run(&["--gpus", gpus, "--require", require], "echo $CUDA_VISIBLE_DEVICES").ok();
    assert_eq!(run("3", "gpu_model.contains('X100') && gpu_mem >= 80e9"), "GPU-0,GPU-1,GPU-2\n");
    assert_eq!(run("2", "name == 'some'"), "GPU-0,GPU-2\n");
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
