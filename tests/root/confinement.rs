//! Cgroups, and processes that cannot be killed.

use std::path::PathBuf;

use crate::common::*;

#[test]
#[ignore = "needs root"]
fn cgroups_enforce_memory_and_are_removed() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.add_node("n1", &["--cpus", "4", "--mem", "400M"]);
    assert!(cluster.json(&["nodes"])[0]["enforcement"].as_str().unwrap().starts_with("cgroup"));
    let group = cluster.run(&[], "grep -o 'dunlin-[0-9a-f]*' /proc/self/cgroup | head -n 1").ok();
    // What one task leaves in memory is not held against the next on its runner.
    let left = format!("/dev/shm/{}", group.trim());
    let code = format!("head -c 20M /dev/zero > {left}-$DUNLIN_TASK_ID");
    let ended = cluster.run(&["--array", "1-3", "--max-running", "1", "--mem", "32M"], &code);
    cluster.shell(&format!("rm {left}-*")).ok();
    ended.ok();
    assert_memory_is_enforced(&cluster);
    drop(cluster.take_node("n1"));
    assert_eq!(cluster.shell(&format!("find /sys/fs/cgroup -name {}", group.trim())).stdout, b"");
}

#[test]
#[ignore = "needs root and two CPUs"]
fn cpu_sets_confine() {
    let cluster = Cluster::with_cpus(2);
    assert_eq!(cluster.json(&["nodes"])[0]["confines_cpus"], true);
    // It tries to get out first.
    let code =
        format!("taskset -pc 0-1023 $$ > /dev/null; nproc; grep Cpus_allowed_list /proc/$$/status >> cpus; {UNTIL_GO}");
    cluster.submit(&["--array", "1-2"], &code);
    until("both have looked", || cluster.read("cpus").lines().count() == 2);
    cluster.write("go", "");
    assert_eq!(cluster.ok(&["logs", "-f", "1"]), "1\n1\n");
    assert_ne!(cluster.read("cpus").lines().next(), cluster.read("cpus").lines().last());
    assert_eq!(cluster.run(&["--cpus", "2"], "nproc").ok(), "2\n");
}

/// A FUSE mount whose server never answers, in a mount namespace of its own. Closing its device ends it.
struct HungMount {
    device: Option<std::fs::File>,
    holder: Process,
}

impl HungMount {
    fn new(cluster: &Cluster) -> Self {
        let device = std::fs::File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let mount = "mkdir hung && mount -i -t fuse -o fd=0,rootmode=40000,user_id=0,group_id=0 hung hung && echo ready && exec sleep 600 <&-";
        let holder = Process::start(
            cluster.program("unshare").args(["--mount", "sh", "-c", mount]).stdin(device.try_clone().unwrap()),
        );
        until("it is mounted", || holder.stdout() == "ready\n");
        Self { device: Some(device), holder }
    }

    fn path(&self, cluster: &Cluster) -> String {
        format!("/proc/{}/root{}", self.holder.pid(), cluster.path("hung").display())
    }
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_hung_mount_blocks_nobody_else_and_its_tasks_can_be_cancelled() {
    let cluster = Cluster::with_cpus(3);
    let mut mount = HungMount::new(&cluster);
    let path = mount.path(&cluster);
    cluster.submit(&["--cwd", &format!("{path}/folder")], "true");
    cluster.submit(&["--stdout", &format!("{path}/out")], "true");
    cluster.run(&["--array", "1-20"], "true").ok();
    assert_eq!(cluster.json(&["nodes"])[0]["cpus_used"], 2);
    cluster.ok(&["cancel", "1", "2"]);
    cluster.call(&["wait", "1", "2"]).fails(1, &["job 1 was cancelled", "job 2 was cancelled"]);
    mount.device.take();
}

/// A frozen cgroup v1 freezer: not even SIGKILL acts on what is in it.
pub struct Freezer(PathBuf);

impl Freezer {
    pub fn holding(pid: i32) -> Self {
        let freezer = Self(format!("/sys/fs/cgroup/freezer/dunlin-test-{pid}").into());
        std::fs::create_dir(&freezer.0).unwrap();
        std::fs::write(freezer.0.join("cgroup.procs"), pid.to_string()).unwrap();
        std::fs::write(freezer.0.join("freezer.state"), "FROZEN").unwrap();
        until("it is frozen", || std::fs::read_to_string(freezer.0.join("freezer.state")).unwrap() == "FROZEN\n");
        freezer
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        std::fs::write(self.0.join("freezer.state"), "THAWED").unwrap();
        until("the freezer is empty", || {
            let members = std::fs::read_to_string(self.0.join("cgroup.procs")).unwrap();
            members.lines().for_each(|pid| drop(std::fs::write("/sys/fs/cgroup/freezer/cgroup.procs", pid)));
            std::fs::remove_dir(&self.0).is_ok()
        });
    }
}

#[test]
#[ignore = "needs root and the cgroup v1 freezer"]
fn an_unkillable_process_costs_its_own_cpus() {
    let cluster = Cluster::configured("[agent]\ngrace = '100ms'\ncgroups = false");
    cluster.add_node("n1", &["--cpus", "4"]);
    let freezers = ["1", "2"].map(|job| {
        cluster.submit(&[], &format!("echo $$ > pid-{job}; exec sleep 1000"));
        let pid = cluster.pids(&format!("pid-{job}"), 1)[0];
        (pid, Freezer::holding(pid))
    });
    cluster.ok(&["cancel", "1", "2"]);
    cluster.call(&["wait", "1", "2"]).fails(1, &["cancelled"]);
    let [(first, thawed_first), (second, _frozen)] = freezers;
    let node = cluster.json(&["node", "n1"]);
    assert_eq!(json!([node["state"], node["cpus_used"], node["stuck_tasks"]]), json!(["up", 2, 2]));
    let stuck = node["stuck"].as_array().unwrap().iter().find(|task| task["job"] == 1).unwrap();
    assert!(stuck["pid"] == first && stuck["wchan"] != "" && stuck["since"].is_string(), "{stuck}");
    assert!(cluster.ok(&["nodes"]).contains(&format!("pid {second}")));

    cluster.assert_finding("stuck-processes", &[&format!("pid {first} of task 1.0 on n1"), "holds 1 CPU"]);

    let others = cluster.submit(&["--array", "1-4"], UNTIL_GO);
    cluster.await_count(&others, "running", 2);
    assert_eq!(cluster.count(&others, "waiting"), 2);
    drop(thawed_first);
    cluster.await_count(&others, "running", 3);
    let agent = cluster.take_node("n1");
    agent.signal(Signal::TERM);
    agent.finish().ok();
    cluster.add_node("n1", &["--cpus", "4"]);
}

/// Without a driver, opening one of these fails either way; the error says whether the cgroup allowed it.
const OPEN_GPUS: &str = "for n in 0 1 2; do (exec 3< gpu$n) 2>&1 | grep -q 'not permitted' || printf $n; done";

fn with_gpu_files(cluster: &Cluster) {
    cluster.shell("for n in 0 1 2; do mknod gpu$n c 195 $n; done").ok();
}

#[test]
#[ignore = "needs root"]
fn a_task_can_open_only_its_own_gpus() {
    let cluster = Cluster::without_nodes(&[]);
    with_gpu_files(&cluster);
    cluster.add_node("n1", &["--cpus", "2", "--gpus", "3"]);
    assert_eq!(cluster.json(&["node", "n1"])["confines_gpus"], true);
    let first = cluster.submit(&["--gpus", "1"], UNTIL_GO);
    cluster.await_count(&first, "running", 1);
    assert_eq!(["2", "0", "0.5"].map(|gpus| cluster.run(&["--gpus", gpus], OPEN_GPUS).ok()), ["12", "", "1"]);
    // CUDA counts only the devices that it may open.
    assert_eq!(cluster.run(&["--gpus", "2"], "echo $CUDA_VISIBLE_DEVICES").ok(), "0,1\n");
}

/// A host on v1 has the other hierarchy too, without controllers, and this takes none.
#[test]
#[ignore = "needs root"]
fn the_program_for_cgroup_v2_denies_just_the_gpus_named() {
    let cluster = Cluster::unstarted();
    with_gpu_files(&cluster);
    let mount = cluster.shell("findmnt -n -t cgroup2 -o TARGET | head -n 1").ok();
    let group = tempfile::TempDir::new_in(mount.trim()).unwrap().keep();
    let denied = dunlin::exec::devices::deny_gpus(&group, true, &[0, 2]);
    let opened = cluster.shell(&format!("echo 0 > {}/cgroup.procs; : < /dev/zero && {OPEN_GPUS}", group.display()));
    std::fs::remove_dir(group).unwrap();
    denied.unwrap();
    assert_eq!(opened.ok(), "1");
}

#[test]
#[ignore = "needs root"]
fn on_a_numa_host_tasks_are_bound_even_without_cgroups() {
    let cluster = Cluster::configured("[agent]\ncgroups = false");
    let cpus: Vec<usize> = dunlin::exec::hardware::allowed_cpus().collect();
    cpus.iter().for_each(|cpu| std::fs::create_dir_all(cluster.path(format!("cpu/cpu{cpu}/node{}", cpu % 2))).unwrap());
    let agent = cluster.agent_command("n1", &["--cpus", "2"]);
    let mut inside = cluster.program("unshare");
    inside
        .args(["--mount", "sh", "-c", "mount --bind cpu /sys/devices/system/cpu && exec dunlin \"$@\"", "sh"])
        .args(agent.get_args());
    cluster.adopt_node("n1", inside.envs(agent.get_envs().filter_map(|(name, value)| Some((name, value?)))));
    cluster.await_node("n1", "up");
    let bound = cluster.run(&[], "taskset -cp $$ | sed 's/.*: //'").ok();
    assert!(cpus.contains(&bound.trim().parse().unwrap()));
}

#[test]
#[ignore = "needs root"]
fn with_cgroups_one_job_never_pays_for_anothers_memory() {
    for check in [assert_used_memory_counts, assert_eviction_is_free, assert_files_in_memory_count] {
        let cluster = Cluster::without_nodes(&[]);
        cluster.add_node("n1", &["--cpus", "4", "--mem", "400M"]);
        check(&cluster);
    }
}

#[test]
#[ignore = "needs root"]
fn a_script_never_goes_on_after_its_child_is_killed_for_memory() {
    let cluster = Cluster::with_cpus(2);
    let code = "head -c 200M /dev/zero | tail -n 1 > /dev/null; : > done.$DUNLIN_TASK_ID";
    cluster.run(&["--array", "1-10", "--mem", "30M"], code).fails(1, &["10 failed", "out of memory on n1"]);
    assert_eq!(cluster.shell("ls | grep done").stdout, b"");
}

#[test]
#[ignore = "needs root"]
fn the_peak_of_memory_leaves_out_the_cache_of_files_and_nothing_else() {
    let cluster = Cluster::with_cpus(1);
    let peak_mib = |code: &str| {
        cluster.run(&[], code).ok();
        cluster.json(&["tasks", "last"])[0]["peak_mem"].as_u64().unwrap() >> 20
    };
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let write = format!("head -c 200M /dev/zero > {}/big", folder.path().display());
    assert!((140..180).contains(&peak_mib(&format!("head -c 150M /dev/zero | tail -n 1 > /dev/null; {write}"))));
    assert!(peak_mib(&format!("{write}; rm {}/big", folder.path().display())) < 60);
}

#[test]
#[ignore = "needs root"]
fn a_task_that_files_in_memory_leave_no_room_for_waits_until_they_are_gone() {
    let (cluster, file) = (Cluster::without_nodes(&[]), tempfile::NamedTempFile::new_in("/dev/shm").unwrap());
    cluster.add_node("n1", &["--cpus", "1", "--mem", "200M"]);
    cluster.run(&[], &format!("head -c 60M /dev/zero > {}; touch go", file.path().display())).ok();
    cluster.submit(&[], &hog(160));
    until("it waits", || {
        cluster.sql("SELECT * FROM attempts WHERE reason = 'evicted'") != json!([])
            && cluster.reason("2") == "resources"
    });
    drop(file);
    cluster.ok(&["wait", "2"]);
    assert!(cluster.json(&["tasks", "2"])[0]["attempts"].as_u64() <= Some(3));
}
