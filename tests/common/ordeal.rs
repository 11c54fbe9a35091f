//! Three servers on hosts of their own, whose leader is lost again and again under load.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Cluster, Process, Signal, UNTIL_GO, Value, eventually, network, until};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Killed,
    /// Its packets vanish.
    Unplugged,
    /// Nodes and clients still reach it, and the other servers do not.
    Isolated,
}

/// Submits without pause, and notes each job that is acknowledged.
const LOAD: &str = r#"until [ -e stop ]; do
    job=$(dunlin submit --array 1-20 -- sh -c 'echo $DUNLIN_JOB_ID.$DUNLIN_TASK_ID >> ran') && echo $job >> acknowledged && dunlin wait $job
done > /dev/null; true"#;

/// Asserts that nothing is lost, and that nothing runs twice. Gives the time from each fault until a new job has run.
pub fn lose_the_leader(cluster: &Cluster, times: usize) -> Vec<(Fault, Duration)> {
    let ([head, hosts @ ..], root) = (network::<4>(cluster), cluster.root.path().display());
    let on =
        |at: usize, code: &str| hosts[at].shell(cluster, &format!("cd {root}; export DUNLIN_DIR={root}/s{at}; {code}"));
    let start = |at: usize| {
        let join = if at > 0 { "--join server.token" } else { "" };
        Process::start(&mut on(at, &format!("exec dunlin server --listen 10.77.0.{}:7411 {join}", at + 2)))
    };
    let first = |code: &str| Process::start(&mut on(0, code)).finish();
    let mut servers = vec![Some(start(0))];
    until("the first server answers", || first("dunlin token server > server.token").code == 0);
    // The node's token is from before there were others.
    let node_token = first("dunlin token node").ok();
    let _node = Process::start(head.shell(cluster, "exec dunlin agent --cpus 8").env("DUNLIN_TOKEN", node_token));
    first(&format!("dunlin submit -- sh -c 'echo began >> long; {UNTIL_GO}'")).ok();
    until("the long task runs", || cluster.path("long").exists());
    servers.extend([1, 2].map(start).map(Some));
    let leader_of_all = || {
        let listed: Vec<Value> = serde_json::from_slice(&first("dunlin servers --json").stdout).ok()?;
        let is_well = |server: &&Value| {
            server["up"] == true && server["role"] != "joining" && server["behind"].as_u64() < Some(20)
        };
        let leader = (0..3).find(|at| listed[0]["address"] == format!("10.77.0.{}:7411", at + 2));
        leader.filter(|_| listed.iter().filter(is_well).count() == 3)
    };
    eventually("all three are members", leader_of_all);
    let token = first("dunlin token client").ok();
    let client =
        |code: &str| Process::start(head.shell(cluster, &format!("cd {root}; {code}")).env("DUNLIN_TOKEN", &token));
    let (load, mut outages) = ([client(LOAD), client(LOAD)], Vec::new());

    for fault in [Fault::Killed, Fault::Unplugged, Fault::Isolated].into_iter().cycle().take(times) {
        let (at, jobs) = (eventually("all three are well", leader_of_all), cluster.read("acknowledged").len());
        until("there is load", || cluster.read("acknowledged").len() > jobs);
        let route = |change: &str| {
            let others = (0..3)
                .filter(|other| *other != at)
                .map(|other| format!("ip route {change} blackhole 10.77.0.{}", other + 2));
            hosts[at].call(cluster, &Vec::from_iter(others).join(" && ")).ok()
        };
        let plug = |master: &str| head.call(cluster, &format!("ip link set to{} {master}", at + 2)).ok();
        let began = Instant::now();
        match fault {
            Fault::Killed => drop(servers[at].take().inspect(|server| server.signal(Signal::KILL))),
            Fault::Unplugged => drop(plug("nomaster")),
            Fault::Isolated => drop(route("add")),
        }
        client("dunlin run -- true").finish().ok();
        outages.push((fault, began.elapsed()));
        match fault {
            Fault::Killed => servers[at] = Some(start(at)),
            Fault::Unplugged => drop(plug("master hub")),
            Fault::Isolated => drop(route("del")),
        }
    }

    ["stop", "go"].iter().for_each(|file| cluster.write(file, ""));
    load.into_iter().for_each(|load| drop(load.finish().ok()));
    client("dunlin wait 1 $(cat acknowledged)").finish().ok();
    let ran = cluster.read("ran");
    let tasks = HashSet::<&str>::from_iter(ran.lines());
    assert_eq!((tasks.len(), cluster.read("long").as_str()), (ran.lines().count(), "began\n"), "a task ran twice");
    let jobs = cluster.read("acknowledged");
    assert_eq!(HashSet::<&str>::from_iter(jobs.lines()).len(), jobs.lines().count(), "an id was given out twice");
    jobs.lines()
        .for_each(|job| assert!((1..=20).all(|task| tasks.contains(&*format!("{job}.{task}"))), "job {job} was lost"));
    outages
}
