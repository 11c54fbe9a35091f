//! Tests that need root, for namespaces and other users: `cargo test --test root -- --ignored`.

mod common;

use std::os::unix::process::CommandExt;
use std::process::Command;

use common::*;

const NOBODY: u32 = 65_534;

/// A network and mount namespace with a private `/mnt`. It ends with the process that holds it.
struct Host(Process);

impl Host {
    fn new(cluster: &Cluster, name: &str) -> Self {
        let set_up =
            format!("hostname {name} && mount -t tmpfs none /mnt && ip link set lo up && echo ready && exec sleep 600");
        let holder =
            Process::start(cluster.program("unshare").args(["--net", "--mount", "--uts", "sh", "-c", &set_up]));
        until("the host is ready", || holder.stdout() == "ready\n");
        Self(holder)
    }

    fn shell(&self, cluster: &Cluster, code: &str) -> Command {
        let mut command = cluster.program("nsenter");
        command.args(["--net", "--mount", "--uts", "--target", &self.0.pid().to_string(), "sh", "-c"]);
        command.arg(format!("cd /mnt; {code}")).env("DUNLIN_DIR", "/mnt/dunlin");
        command
    }

    #[track_caller]
    fn call(&self, cluster: &Cluster, code: &str) -> Ended {
        Process::start(&mut self.shell(cluster, code)).finish()
    }
}

/// The tests' binary, in a folder that every user and every host can reach.
fn open_cluster() -> Cluster {
    let mut cluster = Cluster::unstarted();
    cluster.shell(&format!("chmod 755 . && cp {BINARY} dunlin")).ok();
    cluster.binary = cluster.path("dunlin");
    cluster
}

#[test]
#[ignore = "needs root"]
fn a_cluster_spans_hosts_that_share_no_files() {
    let cluster = open_cluster();
    let [head, a, b] = ["head", "a", "b"].map(|name| Host::new(&cluster, name));
    head.call(&cluster, "ip link add hub type bridge && ip addr add 10.77.0.1/24 dev hub && ip link set hub up").ok();
    for (host, number) in [(&a, 2), (&b, 3)] {
        let pid = host.0.pid();
        head.call(&cluster, &format!("ip link add to{number} master hub up type veth peer eth0 netns {pid}")).ok();
        host.call(&cluster, &format!("ip addr add 10.77.0.{number}/24 dev eth0 && ip link set eth0 up")).ok();
    }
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

#[test]
#[ignore = "needs root"]
fn another_user_can_read_nothing_and_run_nothing() {
    let cluster = open_cluster();
    cluster.ok(&["up"]);
    let socket = cluster.run(&[], "printf %s $DUNLIN_SOCKET").ok();
    let as_nobody = |command: &mut Command| Process::start(command.uid(NOBODY).gid(NOBODY)).finish();
    let attempts: [&[&str]; 4] = [&["jobs", "--all"], &["logs", "1"], &["run", "--", "true"], &["token", "node"]];
    for arguments in attempts {
        assert_eq!(as_nobody(&mut cluster.command(arguments)).fails(3, &["Permission denied"]).stdout, b"");
    }
    // Even with the folder thrown open, the kernel's word on who is calling decides.
    cluster.shell("find cluster -type d -exec chmod 755 {} + && find cluster -type s -exec chmod 777 {} +").ok();
    for arguments in attempts {
        assert_eq!(as_nobody(&mut cluster.command(arguments)).fails(1, &["only the user who started it"]).stdout, b"");
        let through_node = as_nobody(cluster.command(arguments).env_remove("DUNLIN_DIR").env("DUNLIN_SOCKET", &socket));
        assert_eq!(through_node.fails(3, &[]).stdout, b"");
    }
    assert_eq!(as_nobody(cluster.program("find").args(["cluster", "-type", "f", "-readable"])).ok(), "");
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_needs_no_privilege() {
    let cluster = open_cluster();
    cluster.shell(&format!("mkdir home && chown {NOBODY} home")).ok();
    let code = "cd home; export HOME=$PWD; unset DUNLIN_DIR; dunlin up; dunlin run -- id -u; dunlin run --stdout /denied -- true;
                dunlin down; ls -d .local/state/dunlin";
    let ended = Process::start(cluster.program("sh").args(["-c", code]).uid(NOBODY).gid(NOBODY)).finish();
    assert_eq!(ended.fails(0, &["/denied", "Permission denied"]).ok(), format!("{NOBODY}\n.local/state/dunlin\n"));
}
