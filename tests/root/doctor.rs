//! Findings of `doctor` whose conditions take root or an outside program. Others are in the tests that cause them anyway.

use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::common::*;

#[test]
#[ignore = "needs root"]
fn it_answers_while_the_queue_is_wedged() {
    let cluster = Cluster::with_cpus(1);
    let threads =
        std::fs::read_dir(format!("/proc/{}/task", cluster.server_pid())).unwrap().map(|thread| thread.unwrap());
    let mut queues = threads
        .filter(|thread| std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "queue\n"));
    let queue = Pid::from_raw(queues.next().unwrap().file_name().to_str().unwrap().parse().unwrap());
    ptrace::seize(queue, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(queue)).unwrap();
    waitpid(queue, Some(WaitPidFlag::__WALL)).unwrap();
    let first = cluster.call(&["doctor"]);
    ptrace::detach(queue, None).unwrap();
    let text = String::from_utf8(first.fails(1, &[]).stdout).unwrap();
    assert!(text.starts_with("the actor queue has been stuck for") && text.contains("restart the server"), "{text}");
    until("all is well", || cluster.call(&["doctor"]).code == 0);
}

#[test]
#[ignore = "needs libfaketime"]
fn a_skewed_clock_is_named() {
    let cluster = Cluster::with_cpus(1);
    let library = cluster.shell("ls /usr/lib/*/faketime/libfaketimeMT.so.1").ok();
    let variables = [("LD_PRELOAD", library.trim()), ("FAKETIME", "-90s"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")];
    cluster.adopt_node("late", cluster.agent_command("late", &["--cpus", "1"]).envs(variables));
    cluster.assert_finding("clock-skew", &["late is 1m30s behind", "NTP"]);
    assert!(!cluster.finding("clock-skew").contains("n1"));
}
