//! Sends the same lines of shell code to a real scheduler and to dunlin.
//!
//! Stdout and the exit code must agree. A line `! PHRASE :: CODE` must not, and the manual must have that phrase.
//! Each line runs in an empty folder, on an idle cluster, after the prelude, which also masks ids and times.

use crate::common::*;
use crate::peer::{Peer, in_project};

/// Both sides number their jobs from here, so that ids can be told from other numbers.
const FIRST_ID: u64 = 700_000;

fn dunlin(system: &str, nodes: &[&str], cpus: &str) -> Cluster {
    let cluster = Cluster::without_nodes(&[]).speaking(system);
    drop(cluster.take_server());
    let store = rusqlite::Connection::open(cluster.dir.join("store.db")).unwrap();
    store.execute("UPDATE counters SET job = ?", [FIRST_ID]).unwrap();
    drop(store);
    cluster.start_server();
    nodes.iter().for_each(|name| cluster.add_node(name, &["--cpus", cpus, "--mem", "4G"]));
    cluster
}

fn answers(place: &Cluster, system: &str, setup: &str, cases: &[(Option<&str>, &str)]) -> Vec<String> {
    let prelude = in_project(&format!("tests/compatibility/{system}/prelude.sh"));
    let answer = |(number, (_, code)): (usize, &(Option<&str>, &str))| {
        let (prelude, folder) = (prelude.display(), format!("case{number}"));
        let whole =
            format!("{setup}\n. {prelude}; mkdir {folder}; cd {folder}\n( ({code}\n); echo exit $?) | mask; tidy");
        let ended = place.shell(&whole);
        assert_eq!(ended.code, 0, "{code}: {}", ended.stderr);
        String::from_utf8(ended.stdout).unwrap()
    };
    cases.iter().enumerate().map(answer).collect()
}

fn compare(system: &'static str, peer: &Peer, cluster: &Cluster, at_least: usize) {
    let read = |path: String| std::fs::read_to_string(in_project(&path)).unwrap();
    let (lines, manual) = (read(format!("tests/compatibility/{system}/lines.txt")), read(format!("docs/{system}.md")));
    let cases: Vec<(Option<&str>, &str)> = lines
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(|line| match line.strip_prefix("! ").and_then(|rest| rest.split_once(" :: ")) {
            Some((phrase, code)) => (Some(phrase), code),
            None => (None, line),
        })
        .collect();
    assert!(cases.iter().filter(|(phrase, _)| phrase.is_none()).count() >= at_least);
    let (setup, mut faults) = (peer.setup(), Vec::new());
    let (real, own) = std::thread::scope(|scope| {
        let real = scope.spawn(|| answers(&Cluster::unstarted(), system, &setup, &cases));
        let own = answers(cluster, system, "", &cases);
        (real.join().unwrap(), own)
    });
    for (((phrase, code), real), own) in cases.iter().zip(real).zip(own) {
        if (real == own) != phrase.is_none() {
            faults.push(format!("$ {code}\n--- {system}\n{real}--- dunlin\n{own}"));
        }
        faults.extend(phrase.filter(|phrase| !manual.contains(phrase)).map(|phrase| format!("not in docs: {phrase}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn slurm_answers_the_same() {
    let first_id = format!("FirstJobId={FIRST_ID}");
    let settings = [
        ("SLURM_PEER_ACCT", "1"),
        ("SLURM_PEER_STOCK", "1"),
        ("SLURM_PEER_SCHED", "batch_sched_delay=0,sched_interval=1"),
        ("SLURM_PEER_CONF", &first_id),
    ];
    compare("slurm", &Peer::start("slurm", &settings), &dunlin("slurm", &["node1", "node2"], "4"), 60);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn gridengine_answers_the_same() {
    let peer = Peer::start("gridengine", &[("SGE_PEER_FIRST_ID", &FIRST_ID.to_string())]);
    compare("gridengine", &peer, &dunlin("gridengine", &[&dunlin::exec::hardware::host_name()], "8"), 50);
}
