//! Damaged stores, backups, and other versions.

use std::io::{Read, Write};
use std::os::unix::fs::FileExt;

use crate::common::*;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// Stopped, with everything in `store.db` and nothing in its log.
fn restored(cluster: &Cluster) {
    cluster.ok(&["backup", "saved"]);
    drop(cluster.take_server());
    cluster.shell("mv cluster lost && cp -r saved cluster").ok();
}

fn overwrite(cluster: &Cluster, offset: u64, bytes: &[u8]) {
    std::fs::File::options()
        .write(true)
        .open(cluster.dir.join("store.db"))
        .unwrap()
        .write_all_at(bytes, offset)
        .unwrap();
}

#[test]
fn a_torn_log_recovers_unaided() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&["--name", "whole"], "true");
    cluster.submit(&["--name", "torn-in-the-middle"], "true");
    cluster.kill_server();
    let log = std::fs::read(cluster.dir.join("store.db-wal")).unwrap();
    let middle = log.windows(18).position(|window| window == b"torn-in-the-middle").unwrap();
    std::fs::write(cluster.dir.join("store.db-wal"), [&log[..middle], b"rubbish"].concat()).unwrap();
    cluster.start_server();
    assert_eq!(cluster.sql("SELECT name FROM jobs"), json!([{"name": "whole"}]));
    cluster.submit(&[], "true");
}

#[test]
fn damage_inside_the_log_is_not_taken_for_a_torn_end() {
    let cluster = Cluster::without_nodes(&[]);
    (1..=10).for_each(|job| drop(cluster.submit(&["--name", &format!("job-number-{job}")], "true")));
    cluster.kill_server();
    let whole = std::fs::read(cluster.dir.join("store.db-wal")).unwrap();
    let fifth = whole.windows(12).position(|window| window == b"job-number-5").unwrap();
    for harm in [0..8192, fifth..fifth + 8192, fifth..fifth + 1, fifth..whole.len()] {
        let mut log = whole.clone();
        log[harm].fill(0);
        cluster.write("cluster/store.db-wal", &log);
        cluster.call(&["server"]).fails(1, &["store.db-wal is damaged", "dunlin backup", "store.db-mark"]);
        assert!(std::fs::read(cluster.dir.join("store.db-wal")).unwrap() == log);
    }
    // After a power loss the mark may be too old to tell.
    let mut log = whole.clone();
    log[fifth] = 0;
    cluster.write("cluster/store.db-wal", &log);
    cluster.shell("rm cluster/store.db-mark").ok();
    cluster.call(&["server"]).fails(1, &["acknowledged changes lie beyond"]);
    cluster.write("cluster/store.db-wal", &log[..fifth]);
    cluster.start_server();
    assert_eq!(cluster.sql("SELECT count(*) AS jobs FROM jobs")[0]["jobs"], 4);
}

#[test]
fn deeper_damage_stops_the_server_with_the_file_and_a_way_forward() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&[], "true");
    restored(&cluster);
    let whole = std::fs::read(cluster.dir.join("store.db")).unwrap();
    let harms: [&dyn Fn(); 4] = [
        &|| overwrite(&cluster, 0, b"rubbish"),
        &|| overwrite(&cluster, 5 * 4096, &[0xaa; 3 * 4096]),
        &|| cluster.write("cluster/store.db", ""),
        &|| drop(cluster.shell("rm cluster/store.db")),
    ];
    for harm in harms {
        cluster.write("cluster/store.db", &whole);
        harm();
        cluster.call(&["server"]).fails(1, &["cluster/store.db is damaged", "dunlin backup"]);
    }
}

#[test]
fn a_store_of_an_unknown_format_is_refused_untouched() {
    let cluster = Cluster::without_nodes(&[]);
    restored(&cluster);
    for (format, advice) in [(99u32, "newer dunlin"), (3, "empty folder")] {
        overwrite(&cluster, 60, &format.to_be_bytes());
        let before = std::fs::read(cluster.dir.join("store.db")).unwrap();
        cluster.call(&["server"]).fails(1, &["store.db", &format!("version {format}"), advice]);
        assert!(std::fs::read(cluster.dir.join("store.db")).unwrap() == before);
    }
}

#[test]
fn a_peer_on_another_protocol_is_told_so() {
    let cluster = Cluster::without_nodes(&[]);
    let mut newer_client = std::os::unix::net::UnixStream::connect(cluster.dir.join("socket")).unwrap();
    newer_client.write_all(b"DUNLIN\0\x63").unwrap();
    let mut answer = Vec::new();
    newer_client.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, b"DUNLIN\0\x04\0\x01\x01\x01\x04");

    cluster.kill_server();
    std::fs::remove_file(cluster.dir.join("socket")).unwrap();
    let newer_server = std::os::unix::net::UnixListener::bind(cluster.dir.join("socket")).unwrap();
    for command in ["jobs", "agent"] {
        let peer = cluster.spawn(&[command]);
        let mut connection = newer_server.accept().unwrap().0;
        connection.write_all(b"DUNLIN\0\x63").unwrap();
        peer.finish().fails(1, &["protocol 99", "same version"]);
    }
    // This server differs in the version of one conversation.
    for (command, versions, name) in [("jobs", [99, 1, 1, 4], "client"), ("agent", [1, 99, 1, 4], "node")] {
        let peer = cluster.spawn(&[command]);
        let mut connection = newer_server.accept().unwrap().0;
        connection.write_all(&[&b"DUNLIN\0\x04\0"[..], &versions].concat()).unwrap();
        peer.finish().fails(1, &[&format!("version 99 of the {name} protocol"), "upgrade"]);
    }
}

#[test]
fn a_backup_of_a_busy_cluster_restores() {
    let cluster = Cluster::with_cpus(3);
    let printed = cluster.run(&[], "seq 100000").ok();
    cluster.submit(&[], UNTIL_GO);
    cluster.submit(&["--array", "1-1500"], "echo $DUNLIN_TASK_ID");
    until("it is under way", || cluster.count("3", "succeeded") > 100);
    cluster.ok(&["backup", "saved"]);
    cluster.call(&["backup", "saved"]).fails(1, &["exists already"]);
    assert_eq!(cluster.shell("find saved -perm /077").ok(), "");
    cluster.ok(&["wait", "3"]);
    // After the restore this job is unknown, and another takes its id.
    cluster.submit(&[], "echo $$ > pid; exec sleep 1000");
    let forgotten = cluster.pids("pid", 1)[0];
    cluster.kill_server();
    cluster.shell("mv cluster lost && cp -r saved cluster").ok();
    cluster.start_server();
    assert_eq!((cluster.run(&[], "echo $DUNLIN_JOB_ID").ok(), process_state(forgotten)), ("4\n".into(), None));
    cluster.write("go", "");
    cluster.ok(&["wait", "2", "3"]);
    cluster.assert_task("2", json!({"attempts": 1}));
    assert_each_once(&cluster.ok(&["logs", "3"]), 1..=1500);
    assert!(cluster.ok(&["logs", "1"]) == printed);
}

/// A copy of a folder in tests/fixtures, whose README says what is in it.
fn stored_folder(name: &str) -> Cluster {
    let cluster = Cluster::unstarted();
    cluster.shell(&format!("cp -r {FIXTURES}/{name} cluster; chmod -R u+w,go= cluster")).ok();
    // A server that has never been admitted may start at another address than the log has for it.
    let log = rusqlite::Connection::open(cluster.dir.join("raft.db")).unwrap();
    log.execute("DELETE FROM facts WHERE name = 'admitted'", []).unwrap();
    cluster
}

#[test]
fn a_store_of_format_4_opens_whole() {
    let mut cluster = stored_folder("format-4");
    cluster.shell("rm cluster/raft.db").ok();
    cluster.configure(LAB);
    let copy = rusqlite::Connection::open(cluster.dir.join("store.format-4.db")).unwrap();
    let kept =
        copy.query_row("SELECT user_version, count(*) FROM pragma_user_version, job_records", [], |row| row.try_into());
    assert_eq!(kept.ok(), Some((4, 17)));
    check_format_4(cluster);
}

#[test]
fn the_log_beside_a_store_of_format_4_gives_the_same_cluster() {
    let mut cluster = stored_folder("format-4");
    cluster.shell("cd cluster; mv store-before-log.db store.db; rm -r output staged").ok();
    cluster.configure(LAB);
    check_format_4(cluster);
}

const LAB: &str = "[accounts.lab]\nusers = ['root']";

fn check_format_4(cluster: Cluster) {
    let cluster = cluster.speaking("slurm");
    assert_eq!(cluster.json(&["pool", "list"])[0]["name"], "cloud");
    cluster.ok(&["pool", "remove", "cloud"]);
    assert!(cluster.ok(&["events"]).lines().any(|line| line.contains("succeeded") && line.contains("job 15")));
    assert_eq!(cluster.shell("squeue -h -j 3 -o '%j %k'").ok(), "wrapped kept\n");
    assert_eq!(cluster.of_tasks("5", "state"), json!(["succeeded", "succeeded", "failed", "cancelled"]));
    assert_eq!(cluster.of_tasks("5", "attempts"), json!([1, 2, 2, 0]));
    assert_eq!(cluster.ok(&["logs", "5", "--stderr"]), "1.1\n2.2\n3.2\n");
    cluster.shell("dunlin logs 6 | cmp - <(seq 6000)").ok();
    assert_eq!(cluster.json(&["job", "7"])["time_limit_seconds"], 3600.0);
    cluster.assert_task("8.2", json!({"state": "failed", "row": {"name": "b", "dose": "2"}}));
    assert_eq!(cluster.of_tasks("9", "reason"), json!([null, "dependency", null]));
    assert_eq!(["11", "12", "13"].map(|job| cluster.reason(job)), ["dependency", "begin", "open"]);
    let later = cluster.json(&["job", "12"]);
    assert_eq!(json!([later["account"], later["gpus"], later["priority"]]), json!(["lab", 0.5, -3]));
    assert_eq!(cluster.json(&["tasks", "15"])[0]["nodes"].as_array().map(Vec::len), Some(2));
    assert_eq!((cluster.count("16", "running"), &cluster.json(&["job", "16"])["nodes"]), (1, &json!(2)));
    assert_eq!(cluster.json(&["usage", "--by", "account"])[0]["attempts"], 13);
    assert!(cluster.json(&["shares"]).as_array().unwrap().iter().any(|one| one["cpu_seconds"].as_f64() > Some(0.0)));
    assert!(cluster.json(&["limits"]).as_array().unwrap().iter().any(|one| one["most"] == 7.0));
    assert_eq!(cluster.sql("SELECT drain_reason FROM nodes WHERE name = 'a'")[0]["drain_reason"], "kept");
    assert_eq!(cluster.json(&["node", "c"])["labels"], json!({"rack": "r1"}));

    // The node's journal has the end of job 17. Its lock is a copy, so the server waits out its lease of 1 s.
    cluster.adopt_node("c", &mut cluster.command(&["agent", "--name", "c", "--cpus", "2", "--mem", "1G"]));
    cluster.ok(&["wait", "17"]);
    cluster.assert_task("17", json!({"attempts": 1}));
    assert_eq!(cluster.ok(&["logs", "17"]), "from the journal\n");

    cluster.ok(&["release", "2-4", "7.10"]);
    cluster.call(&["wait", "2-4"]).fails(1, &[]);
    assert_eq!(cluster.ok(&["logs", "1-2"]), "long\nlong\n");
    assert_eq!(cluster.of_tasks("3", "state"), json!(["succeeded", "failed"]));
    assert_eq!(cluster.of_tasks("4", "state"), json!(["failed", "succeeded"]));
    assert_eq!(cluster.call(&["logs", "-f", "7.10"]).stdout, b"10 kept \xff\n");
    cluster.ok(&["retry", "8"]);
    cluster.ok(&["release", "pipeline", "--user", "root"]);
    cluster.ok(&["wait", "8-11"]);
    assert_eq!(cluster.ok(&["logs", "8-11"]), "a\nb\nc\neach\neach\neach\nsecond\n");
    // Submit keys and staged files are their owner's alone, and the jobs are root's.
    if rustix::process::geteuid().is_root() {
        cluster.call(&["submit", "--key", "k", "--", "true"]).fails(1, &["job 6"]);
        cluster.ok(&["release", "14"]);
        assert_eq!(cluster.ok(&["logs", "-f", "14"]), "staged\n");
        assert_eq!(cluster.sql("SELECT mem >> 20 AS mem FROM attempts WHERE job_id = 14")[0]["mem"], 100);
    }
    assert_eq!(cluster.submit(&[], "true"), "18");
}

#[test]
fn a_raft_log_of_protocol_2_opens_whole() {
    let cluster = stored_folder("protocol-2");
    cluster.start_server();
    assert_eq!(cluster.of_tasks("1", "state"), json!(["succeeded", "failed", "succeeded"]));
    assert_eq!(cluster.ok(&["logs", "1.1"]), "task 1\n");
    cluster.assert_task("2", json!({"state": "succeeded", "nodes": ["a", "b"]}));
    assert_eq!(cluster.json(&["job", "3"])["time_limit_seconds"], 3600.0);
    assert_eq!([cluster.count("3", "held"), cluster.count("4", "running")], [2, 1]);
    assert_eq!(cluster.submit(&[], "true"), "5");
}
