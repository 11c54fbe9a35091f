//! Full disks.

use crate::common::*;

/// A small tmpfs in a mount namespace of its own, reached through the process that holds it.
fn small_disk(size: &str) -> (Process, String) {
    let mount = format!("mount -t tmpfs -o size={size},mode=700 none /mnt && echo ready && exec sleep 600");
    let holder = Process::start(std::process::Command::new("unshare").args(["--mount", "sh", "-c", &mount]));
    until("it is mounted", || holder.stdout() == "ready\n");
    let path = format!("/proc/{}/root/mnt", holder.pid());
    (holder, path)
}

fn cluster_on(disk: &str) -> Cluster {
    let mut cluster = Cluster::unstarted();
    cluster.dir = format!("{disk}/cluster").into();
    cluster.start_server();
    cluster
}

#[test]
#[ignore = "needs root"]
fn on_a_full_disk_submits_are_refused_and_the_rest_goes_on() {
    let (_holder, disk) = small_disk("64m");
    let cluster = cluster_on(&disk);
    cluster.add_node("n1", &["--cpus", "3"]);
    let printer = cluster.submit(&[], &format!("{UNTIL_GO}; seq 200000; touch printed"));
    let quiet = cluster.submit(&[], UNTIL_GO);
    let doomed = cluster.submit(&["--array", "1-1000"], &format!("{UNTIL_GO}; echo unsent; touch spoke; sleep 1000"));
    cluster.await_count(&doomed, "running", 1);
    cluster.shell(&format!("cat /dev/zero > {disk}/filler")).fails(1, &["No space"]);

    cluster.call(&["submit", "--", "true"]).fails(1, &["disk is full"]);
    assert!(cluster.ok(&["status"]).contains("disk is full"));
    cluster.assert_finding("low-disk", &["disk is full", "is free in", "dunlin prune"]);
    cluster.write("go", "");
    until("running tasks go on", || cluster.path("printed").exists() && cluster.path("spoke").exists());
    cluster.ok(&["wait", &quiet]);
    cluster.ok(&["cancel", &doomed]);
    cluster.await_count(&doomed, "cancelled", 1000);
    assert!(cluster.json(&["tasks", "3.1"])[0]["error"].as_str().unwrap().contains("dropped its last 7B"));
    assert_eq!(cluster.count(&printer, "running"), 1);

    cluster.shell(&format!("rm {disk}/filler")).ok();
    cluster.ok(&["wait", &printer]);
    cluster.shell("dunlin logs 1 | cmp - <(seq 200000)").ok();
    cluster.run(&[], "true").ok();
}

#[test]
#[ignore = "needs root"]
fn output_never_takes_the_last_space_and_a_prune_makes_room_for_it() {
    let (_holder, disk) = small_disk("96m");
    let cluster = cluster_on(&disk);
    cluster.add_node("n1", &["--cpus", "2"]);
    cluster.submit(&[], "head -c 50M /dev/zero");
    cluster.ok(&["wait", "1"]);
    cluster.submit(&[], "head -c 50M /dev/zero; touch printed");
    until("it is all spooled", || cluster.path("printed").exists());
    cluster.call(&["wait", "2", "--timeout", "2s"]).fails(124, &[]);
    cluster.run(&["--array", "1-100"], "true").ok();
    cluster.ok(&["prune", "1"]);
    cluster.ok(&["wait", "2"]);
    assert_eq!(cluster.shell("dunlin logs 2 | wc -c").ok().trim(), (50 << 20).to_string());
}

#[test]
#[ignore = "needs root"]
fn by_default_a_user_other_than_root_can_fill_only_a_quarter_of_the_disk() {
    let (_holder, disk) = small_disk("96m");
    let cluster = cluster_on(&disk);
    cluster.add_node("n1", &["--cpus", "2"]);
    assert_eq!(cluster.json(&["limits"])[0]["most"], f64::from(24 << 20));
    let as_nobody = "DUNLIN_TOKEN=$(dunlin token user nobody) env -u DUNLIN_DIR dunlin";
    let stage = format!("head -c 10M /dev/urandom > input; {as_nobody} submit --hold --stage-in input -- true");
    cluster.shell(&format!("{stage} && {stage}")).ok();
    cluster.shell(&stage).fails(1, &["limited to 24M"]);
    cluster.shell(&format!("{as_nobody} submit --cwd / -- head -c 60M /dev/zero")).ok();
    cluster.call(&["wait", "3"]).fails(1, &[]);
    cluster.assert_task("3", json!({"state": "failed", "reason": "output-limit"}));
    cluster.shell(&format!("{as_nobody} submit --cwd / -- true")).fails(1, &["24M of captured output", "dunlin prune"]);
    assert_eq!(cluster.run(&[], "echo others go on").ok(), "others go on\n");
}

#[test]
#[ignore = "needs root"]
fn a_commit_that_finds_no_room_at_all_waits_for_some() {
    let (_holder, disk) = small_disk("64m");
    let cluster = cluster_on(&disk);
    cluster.submit(&["--array", "1-1000000"], "true");
    cluster.shell(&format!("cat /dev/zero > {disk}/filler")).fails(1, &["No space"]);
    // A million rows, which is more than the store's reserve holds.
    let holding = cluster.spawn(&["hold", "1.1-1000000:2"]);
    until("the store stalls", || cluster.server_log().contains("cannot commit"));
    assert!((1..500_000).contains(&cluster.count("1", "held")));
    cluster.shell(&format!("rm {disk}/filler")).ok();
    holding.finish().ok();
    assert_eq!(cluster.count("1", "held"), 500_000);
}

#[test]
#[ignore = "needs root"]
fn a_node_with_a_full_disk_still_delivers_all_output() {
    let cluster = Cluster::without_nodes(&[]);
    let (_holder, disk) = small_disk("1m");
    cluster.adopt_node("n1", cluster.agent_command("n1", &[]).env("DUNLIN_DIR", format!("{disk}/node")));
    cluster.await_node("n1", "up");
    cluster.shell(&format!("cat /dev/zero > {disk}/filler")).fails(1, &["No space"]);
    cluster.shell("dunlin run -- seq 3000000 | cmp - <(seq 3000000)").ok();
    assert!(peak_mib(cluster.node_pid("n1")) < 150);
    drop(cluster.take_node("n1"));
}

#[test]
#[ignore = "needs root"]
fn a_follower_whose_disk_has_filled_is_named_and_catches_up_after_a_prune() {
    let ((_holder, disk), cluster) = (small_disk("80m"), Cluster::with_cpus(1));
    cluster.write("server.token", cluster.ok(&["token", "server"]));
    let join = |folder: &str| cluster.spawn(&["server", "--dir", folder, "--join", "server.token"]);
    let (second, _third) = (join("second"), join(&format!("{disk}/third")));
    let level = "dunlin servers --json | grep -c '\"behind\": *0'";
    until("both follow", || cluster.call(&["doctor"]).code == 0 && cluster.shell(level).stdout != b"1\n");
    let has_caught_up = || !String::from_utf8_lossy(&cluster.call(&["doctor", "--json"]).stdout).contains("-servers");
    for (size, job) in [("70M", "1"), ("300M", "2")] {
        cluster.shell(&format!("dunlin submit -- head -c {size} /dev/zero && dunlin wait {job}")).ok();
        cluster.assert_finding("lagging-servers", &["entries behind, and its disk is full"]);
        cluster.ok(&["prune", job]);
        until("it has caught up", has_caught_up);
    }
    // It has no room for a second copy of the output that is kept.
    let filler = format!("{disk}/filler");
    cluster.shell("dunlin submit -- head -c 40M /dev/zero && dunlin wait 3").ok();
    until("it has that", has_caught_up);
    cluster.shell(&format!("cat /dev/zero > {filler}; dunlin submit -- head -c 300M /dev/zero && dunlin wait 4")).ok();
    cluster.shell(&format!("dunlin prune 4 && rm {filler}")).ok();
    until("it has caught up", has_caught_up);
    cluster.shell(&format!("cmp cluster/output/3/* {disk}/third/output/3/*")).ok();
    drop(second);
    cluster.run(&[], "true").ok();
}

#[test]
#[ignore = "needs root"]
fn up_brings_a_cluster_back_on_a_full_disk() {
    let ((_holder, disk), mut cluster) = (small_disk("64m"), Cluster::unstarted());
    cluster.dir = format!("{disk}/cluster").into();
    cluster.shell(&format!("dunlin up --cpus 1 && dunlin down && ! cat /dev/zero > {disk}/filler")).ok();
    cluster.call(&["up"]).fails(0, &["with node"]);
}

#[test]
#[ignore = "needs root"]
fn the_cache_of_staged_files_gives_way_when_a_task_needs_the_disk() {
    let ((_holder, disk), cluster) = (small_disk("100m"), Cluster::without_nodes(&[]));
    cluster.adopt_node("n1", cluster.agent_command("n1", &["--cpus", "1"]).env("TMPDIR", &disk));
    cluster
        .shell(
            "for name in a b c; do head -c 30M /dev/urandom > $name; dunlin run --stage-in $name -- true || exit; done",
        )
        .ok();
    cluster
        .run(
            &["--scratch"],
            "for part in $(seq 9); do head -c 10M /dev/zero >> $DUNLIN_SCRATCH/big || exit; sleep 0.6; done",
        )
        .ok();
}
