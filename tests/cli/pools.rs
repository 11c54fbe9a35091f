//! Nodes on demand, and nodes that leave or restart by themselves. Another dunlin stands in for the site's scheduler.

use crate::common::*;

fn pool(cluster: &Cluster) -> Value {
    cluster.json(&["pool", "list"])[0].clone()
}

/// Adds a pool whose commands reach `site`.
fn add_pool(cluster: &Cluster, site: &Cluster, options: &str) {
    let wrappers = ["sbatch", "squeue", "scancel", "qsub", "qstat", "qdel"].map(|name| {
        let code = format!(
            "#!/bin/sh\nDUNLIN_DIR={} exec {} \"$@\"",
            site.dir.display(),
            site.path("shims").join(name).display()
        );
        cluster.write(name, code);
        name
    });
    cluster.shell(&format!("chmod +x {}; PATH=$PWD:$PATH dunlin pool add {options}", wrappers.join(" "))).ok();
}

#[test]
fn nodes_come_for_waiting_work_and_go_when_idle() {
    let systems = [
        ("slurm", "slurm", "-c 2 --mem 1G"),
        ("torque", "pbs", "-l nodes=1:ppn=2"),
        ("pbspro", "pbs", "-l select=1:ncpus=2"),
        ("gridengine", "gridengine", "-pe smp 2"),
    ];
    std::thread::scope(|scope| {
        for (system, provider, options) in systems {
            scope.spawn(move || {
                let (site, cluster) = (Cluster::with_cpus(8).speaking(system), Cluster::without_nodes(&[]));
                add_pool(&cluster, &site, &format!("{provider} --time 1h --max 3 --idle 1s -- {options}"));
                assert_eq!(cluster.call(&["submit", "--array", "1-20", "--", "sh", "-c", UNTIL_GO]).stderr, "");
                cluster.await_count("1", "running", 6);
                let node = &cluster.json(&["nodes"])[0];
                assert_eq!(json!([node["cpus"], node["gpus"], node["labels"]["pool"]]), json!([2, 0, provider]));
                assert!(system != "slurm" || node["mem"] == 1 << 30);
                cluster.submit(&["--cpus", "3"], "true");
                cluster.submit(&["--time", "2h"], "true");
                cluster.shell("touch go; dunlin wait 1").ok();
                until("all are given up", || pool(&cluster)["allocations"] == json!([]));
                assert_eq!(
                    json!([
                        site.json(&["jobs"]),
                        cluster.json(&["nodes"]),
                        site.json(&["jobs", "--all"]).as_array().unwrap().len()
                    ]),
                    json!([[], [], 3])
                );
            });
        }
    });
}

#[test]
fn down_gives_up_the_allocations_and_the_pool_asks_again_after_up() {
    let (site, cluster) = (Cluster::with_cpus(1).speaking("slurm"), Cluster::unstarted());
    cluster.ok(&["up", "--no-node"]);
    add_pool(&cluster, &site, "slurm --time 1h --max 2 --cpus 1");
    cluster.submit(&["--array", "1-2"], UNTIL_GO);
    cluster.await_count("1", "running", 1);
    until("a second one is queued", || site.json(&["jobs"]).as_array().unwrap().len() == 2);
    cluster.call(&["down"]).fails(0, &["giving up 2 allocations of the pool slurm"]);
    assert_eq!(site.json(&["jobs"]), json!([]));
    cluster.write("go", "");
    cluster.call(&["up"]).fails(0, &["without a node"]);
    cluster.ok(&["wait", "1"]);
    assert!(cluster.of_tasks("1", "attempts")[0].as_u64() > Some(1));
    assert!(cluster.of_tasks("1", "node")[0].as_str().unwrap().starts_with("slurm-"));
    cluster.call(&["up", "--node"]).fails(0, &["with node"]);
}

#[test]
fn down_waits_for_a_start_and_stops_machines_side_by_side_and_names_those_that_stay() {
    let cluster = Cluster::unstarted();
    cluster.ok(&["up", "--no-node"]);
    let start = format!("echo >> started; [ $(wc -l < started) = 1 ] || {UNTIL_GO}");
    let stop = "echo >> stopping; until [ $(wc -l < stopping) -ge 2 ]; do sleep 0.01; done; echo no access >&2; false";
    cluster.ok(&[
        "pool", "add", "commands", "--time", "1h", "--max", "2", "--cpus", "1", "--start", &start, "--stop", stop,
    ]);
    cluster.submit(&["--array", "1-2"], "true");
    until("the second is being started", || cluster.path("started").exists() && cluster.read("started") == "\n\n");
    let down = cluster.spawn(&["down"]);
    until("it has begun", || down.stderr().contains("giving up 2 allocations"));
    cluster.write("go", "");
    down.finish().fails(1, &["could not give up commands-", "no access", "is down"]);
}

#[test]
fn a_crash_during_a_submit_neither_doubles_nor_leaks_an_allocation() {
    let (site, cluster) = (Cluster::without_nodes(&[]).speaking("slurm"), Cluster::without_nodes(&[]));
    add_pool(&cluster, &site, "slurm --time 1h --max 5 --cpus 4");
    cluster.write("sbatch", cluster.read("sbatch").replace("exec ", "") + "; touch asked; " + UNTIL_GO);
    cluster.submit(&[], "true");
    until("it has been asked for", || cluster.path("asked").exists());
    cluster.kill_server();
    cluster.write("go", "");
    cluster.start_server();
    until("it is found again", || pool(&cluster)["allocations"][0]["id"] == "1");
    cluster.ok(&["pool", "remove", "slurm"]);
    until("the pool has gone", || pool(&cluster).is_null());
    assert_eq!(
        json!([site.of_tasks("1", "state"), site.json(&["jobs", "--all"]).as_array().unwrap().len()]),
        json!([["cancelled"], 1])
    );
    assert_eq!(cluster.json(&["token", "list"]), json!([]));
}

#[test]
fn failures_back_off_and_show_in_doctor() {
    let (site, cluster) = (Cluster::with_cpus(1).speaking("slurm"), Cluster::without_nodes(&[]));
    add_pool(&cluster, &site, "slurm --time 1h --max 5 -- -p nowhere");
    cluster.submit(&[], "true");
    cluster.assert_finding("failing-pools", &["slurm, 1 in a row", "nowhere"]);
    add_pool(&cluster, &site, "slurm --name stillborn --time 1h --max 5 -- --export PATH=/lacking");
    until("doctor knows", || cluster.finding("failing-pools").contains("no node has joined from stillborn-"));
    assert!(cluster.finding("failing-pools").contains("mktemp"));
    cluster.call(&["pool", "add", "slurm", "--time", "1h", "--max", "1"]).fails(1, &["named slurm already"]);
    assert_eq!(cluster.json(&["token", "list"]).as_array().unwrap().len(), 2);
}

#[test]
fn a_pair_of_commands_starts_and_stops_machines_with_no_token_on_a_command_line() {
    let cluster = Cluster::without_nodes(&[]);
    let start = "cat > $DUNLIN_NODE.sh; sh $DUNLIN_NODE.sh > /dev/null 2>&1 & echo $! > $DUNLIN_NODE.pid";
    let stop = "kill $(cat $DUNLIN_NODE.pid) && rm $DUNLIN_NODE.pid; true";
    cluster.ok(&[
        "pool", "add", "commands", "--time", "1h", "--max", "2", "--cpus", "1", "--idle", "1s", "--start", start,
        "--stop", stop,
    ]);
    let look = "sed -n \"s/export DUNLIN_TOKEN='\\(.*\\)'/\\1/p\" *.sh > token; cat /proc/[0-9]*/cmdline 2>/dev/null | grep -acFf token; wc -l < token";
    assert_eq!(cluster.run(&["--nodes", "2"], look).ok(), "0\n2\n");
    until("both are stopped", || pool(&cluster)["allocations"] == json!([]));
    assert_eq!(cluster.shell("ls | grep -c pid").stdout, b"0\n");
}

#[test]
fn a_node_with_little_time_starts_only_what_can_end_and_hands_the_rest_back() {
    let cluster = Cluster::without_nodes(&[]);
    let (long, endless) = (cluster.submit(&["--time", "1m"], "true"), cluster.submit(&[], UNTIL_GO));
    let agent = Process::start(&mut cluster.agent_command("brief", &["--cpus", "2", "--time", "20s"]));
    agent.finish().ok();
    cluster.assert_task(&long, json!({"state": "waiting", "attempts": 0}));
    cluster.assert_task(&endless, json!({"state": "waiting", "attempts": 1}));
}

#[test]
fn a_task_that_is_signalled_along_with_its_node_runs_again() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.submit(&[], &format!("echo $PPID > pids; echo $$ >> pids; {UNTIL_GO}"));
    let pids = cluster.pids("pids", 2);
    // In the order that is worst for it.
    pids.iter().for_each(|pid| signal(*pid, Signal::TERM));
    until("it has ended", || process_state(pids[1]).is_none());
    signal(cluster.node_pid("n1"), Signal::TERM);
    cluster.await_count("1", "waiting", 1);
    cluster.await_node("n1", "lost");
    cluster.assert_task("1", json!({"state": "waiting", "attempts": 1}));
}

#[test]
fn an_agent_restarts_as_the_new_binary_once_its_tasks_have_ended() {
    let mut cluster = Cluster::without_nodes(&[]);
    cluster.shell(&format!("cp {BINARY} dunlin")).ok();
    cluster.binary = cluster.path("dunlin");
    cluster.add_node("n1", &["--cpus", "2"]);
    let (first, running_from) = (cluster.submit(&[], UNTIL_GO), || {
        std::fs::read_link(format!("/proc/{}/exe", cluster.node_pid("n1"))).unwrap()
    });
    cluster.await_count(&first, "running", 1);
    cluster.shell("cp dunlin new; mv new dunlin").ok();
    signal(cluster.node_pid("n1"), Signal::USR2);
    cluster.await_node("n1", "draining");
    let second = cluster.submit(&[], "true");
    assert_ne!(running_from(), cluster.binary);
    cluster.shell(&format!("touch go; dunlin wait {first} {second}")).ok();
    assert_eq!((running_from(), cluster.of_tasks(&first, "attempts")), (cluster.binary.clone(), json!([1])));
}

#[test]
fn a_submit_that_fails_and_is_accepted_all_the_same_is_cancelled() {
    let cluster = Cluster::without_nodes(&[]);
    let sbatch =
        r#"while [ "$1" != -J ]; do shift; done; [ -e tag ] || echo "7 $2" > tag; echo Socket timed out; exit 1"#;
    // It shows only in the third listing.
    let squeue = "echo >> listings; [ $(wc -l < listings) -lt 3 ] || [ -e cancelled ] || cat tag";
    std::fs::create_dir(cluster.path("shims")).unwrap();
    for (name, code) in [("sbatch", sbatch), ("squeue", squeue), ("scancel", "echo $1 > cancelled")] {
        cluster.write(&format!("shims/{name}"), format!("#!/bin/sh\n{code}\n"));
    }
    cluster.shell("chmod +x shims/*; dunlin pool add slurm --time 1h --max 1 && dunlin submit -- true").ok();
    until("it is cancelled", || cluster.read("cancelled") == "7\n");
}

#[test]
fn a_machine_whose_start_outlasts_the_server_is_not_forgotten() {
    let cluster = Cluster::without_nodes(&[]);
    let start = format!("touch began; {UNTIL_GO}; touch machine");
    let stop = "echo >> stops; if [ -e machine ]; then mv machine removed; fi";
    cluster.ok(&["pool", "add", "commands", "--time", "1h", "--max", "1", "--start", &start, "--stop", stop]);
    cluster.submit(&[], "true");
    until("the start has begun", || cluster.path("began").exists());
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["pool", "remove", "commands"]);
    until("a stop has come too early", || cluster.path("stops").exists());
    cluster.write("go", "");
    until("the machine is removed", || cluster.path("removed").exists());
    cluster.ok(&["pool", "remove", "--force", "commands"]);
    until("the pool has gone", || cluster.json(&["pool", "list"]) == json!([]));
}

#[test]
fn a_pool_whose_commands_are_missing_can_be_removed() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.shell(&format!("PATH=/nowhere {BINARY} pool add slurm --time 1h --max 1 && dunlin submit -- true")).ok();
    cluster.assert_finding("failing-pools", &["cannot run sbatch"]);
    cluster.ok(&["pool", "remove", "slurm"]);
    until("the pool has gone", || cluster.json(&["pool", "list"]) == json!([]));
}

#[test]
fn an_allocation_that_a_plain_squeue_does_not_list_is_neither_forgotten_nor_leaked() {
    let cluster = Cluster::without_nodes(&[]);
    let sbatch = "echo >> asked; while [ $1 != -J ]; do shift; done; echo 7 $2 > queued; echo '7;far'";
    let squeue = "echo >> listings; case \"$SQUEUE_PARTITION$*\" in -h*'-M far') cat queued;; esac";
    let scancel = "[ \"$SCANCEL_PARTITION$*\" = '-M far 7' ] && : > queued";
    std::fs::create_dir(cluster.path("shims")).unwrap();
    for (name, code) in [("sbatch", sbatch), ("squeue", squeue), ("scancel", scancel)] {
        cluster.write(&format!("shims/{name}"), format!("#!/bin/sh\n{code}\n"));
    }
    let add = "SQUEUE_PARTITION=own SCANCEL_PARTITION=own dunlin pool add slurm --time 1h --max 1 -- -M far";
    cluster.shell(&format!("chmod +x shims/*; {add} && dunlin submit -- true")).ok();
    until("it has been listed twice", || cluster.read("listings").len() >= 2);
    assert_eq!(json!([pool(&cluster)["allocations"][0]["id"], pool(&cluster)["failures"]]), json!(["7;far", 0]));
    cluster.ok(&["pool", "remove", "slurm"]);
    until("the pool has gone", || pool(&cluster).is_null());
    assert_eq!([cluster.read("asked"), cluster.read("queued")], ["\n", ""]);
}

#[test]
fn a_pool_asks_for_nodes_for_tasks_that_are_prefetched_behind_a_long_one() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&["--array", "1-6"], &format!("[ $DUNLIN_TASK_ID -le 3 ] && exit; echo $$ >> pids; {UNTIL_GO}"));
    cluster.pids("pids", 1);
    let start = format!("echo asked >> {}", cluster.path("asked").display());
    let options = ["--time", "1h", "--max", "4", "--cpus", "1", "--start", &start, "--stop", "true"];
    cluster.ok(&[&["pool", "add", "commands"], &options[..]].concat());
    until("nodes are asked for", || cluster.read("asked").contains("asked"));
}
