//! Hosts that are namespaces. They need root.

use std::process::Command;

use super::{Cluster, Ended, Process, until};

/// A network and mount namespace with a private `/mnt`. It ends with the process that holds it.
pub struct Host(Process);

impl Host {
    fn new(cluster: &Cluster, name: &str) -> Self {
        let set_up =
            format!("hostname {name} && mount -t tmpfs none /mnt && ip link set lo up && echo ready && exec sleep 600");
        let holder =
            Process::start(cluster.program("unshare").args(["--net", "--mount", "--uts", "sh", "-c", &set_up]));
        until("the host is ready", || holder.stdout() == "ready\n");
        Self(holder)
    }

    pub fn shell(&self, cluster: &Cluster, code: &str) -> Command {
        let mut command = cluster.program("nsenter");
        command.args(["--net", "--mount", "--uts", "--target", &self.0.pid().to_string(), "sh", "-c"]);
        command.arg(format!("cd /mnt; {code}")).env("DUNLIN_DIR", "/mnt/dunlin");
        command
    }

    #[track_caller]
    pub fn call(&self, cluster: &Cluster, code: &str) -> Ended {
        Process::start(&mut self.shell(cluster, code)).finish()
    }
}

/// A head at 10.77.0.1, and more hosts on its bridge: a at 10.77.0.2, and so on.
pub fn network<const HOSTS: usize>(cluster: &Cluster) -> [Host; HOSTS] {
    let hosts: [Host; HOSTS] = std::array::from_fn(|at| Host::new(cluster, ["head", "a", "b", "c"][at]));
    hosts[0]
        .call(cluster, "ip link add hub type bridge && ip addr add 10.77.0.1/24 dev hub && ip link set hub up")
        .ok();
    for (host, number) in hosts[1..].iter().zip(2..) {
        let pid = host.0.pid();
        hosts[0].call(cluster, &format!("ip link add to{number} master hub up type veth peer eth0 netns {pid}")).ok();
        host.call(cluster, &format!("ip addr add 10.77.0.{number}/24 dev eth0 && ip link set eth0 up")).ok();
    }
    hosts
}
