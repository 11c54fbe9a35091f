//! No user can stop the server, or keep others out. Here the server runs under a cap on its memory.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use crate::common::*;

/// Each listener greets 100 connections at once.
fn capped_server() -> (Process, Cluster) {
    let cluster = Cluster::unstarted();
    let code = "ulimit -d 1500000 -n 800; exec dunlin server --shards 2";
    let server = Process::start(cluster.program("bash").args(["-c", code]));
    until("the server answers", || cluster.call(&["status"]).code == 0);
    (server, cluster)
}

#[test]
fn a_small_request_never_expands_into_much_memory() {
    let (server, cluster) = capped_server();
    let api = cluster.api();
    let drain = |list: String| format!("nodes/{}/drain", list.replace('[', "%5B").replace(']', "%5D"));
    api.refuses(400, &drain(format!("{}[1-1000000]", "x".repeat(10_000))), json!({}), "253 bytes");
    api.refuses(400, &drain(format!("{}[1-1000000]", "x".repeat(200))), json!({}), "MiB of names");
    api.refuses(400, &drain(format!("n[{}1-999999]", "0".repeat(10_000))), json!({}), "bytes at most");
    let monitor = Api::new(&api.url, &cluster.ok(&["token", "monitor"]));
    monitor.refuses(403, &drain("n[1-1000000]".into()), json!({}), "can change nothing");
    api.refuses(404, &drain("n[1-1000000]".into()), json!({}), "no node named n1");

    let interleaved = "0-599999:2,1-599999:3";
    api.refuses(400, "cancel", json!({"jobs": vec![format!("1.{interleaved}"); 1000]}), "interleave");
    api.refuses(
        400,
        "batches",
        json!({"jobs": vec![json!({"command": "true", "array": interleaved}); 1000]}),
        "interleave",
    );
    let steps = serde_json::Map::from_iter((0..5000).map(|step| (format!("s{step}"), json!({"command": "true"}))));
    let defaults = json!({"env": {"A": "x".repeat(1 << 20)}});
    api.refuses(400, "flows", json!({"name": "f", "defaults": defaults, "steps": steps}), "may total 32 MiB");
    let sweep = json!({"command": ["echo", "{}".repeat(100_000)], "each_line": ["x".repeat(16_000)]});
    api.refuses(400, "jobs", sweep, "pairs of braces");
    api.refuses(400, "jobs", json!({"script": "#DUNLIN --env A=1\n".repeat(50_000) + "true"}), "option lines");
    api.refuses(400, "jobs", json!({"command": "true", "each_row": vec![json!({"a": 1}); 300_000]}), "250000 objects");
    let doubling = (1..=12).map(|at| {
        format!(", a{at} AS NOT MATERIALIZED (SELECT (SELECT x FROM a{0}) + (SELECT x FROM a{0}) AS x)", at - 1)
    });
    let first = format!("WITH a0 AS NOT MATERIALIZED (SELECT 1 AS x WHERE 1 IN ({}1))", "1,".repeat(20_000));
    let query = first + &doubling.collect::<String>() + " SELECT * FROM a12";
    cluster.call(&["sql", "--timeout", "1m", &query]).fails(1, &["128 MiB of memory"]);
    cluster.submit(&["--array", "0-99999999"], "true");
    api.refuses(400, "hold", json!({"jobs": vec!["1.0-1999999:2"; 1000]}), "jobs and ranges of tasks");
    assert!(peak_mib(server.pid()) < 400, "{}", peak_mib(server.pid()));
}

#[test]
fn silent_connections_keep_nobody_out() {
    let (_server, cluster) = capped_server();
    let (token, api) = (cluster.ok(&["token", "client"]), cluster.api());
    let address = cluster.json(&["status"])["listen"].as_str().unwrap().to_owned();
    let _local = Vec::from_iter((0..250).map(|_| UnixStream::connect(cluster.dir.join("socket")).unwrap()));
    let _remote = Vec::from_iter((0..250).map(|_| TcpStream::connect(&address).unwrap()));
    // These would stay open for a minute.
    let _idle = Vec::from_iter((0..250).map(|_| {
        let mut socket = TcpStream::connect(api.url.trim_start_matches("http://")).unwrap();
        socket.write_all(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        socket
    }));
    // Waiting for the silent ones to time out would take 20 s.
    cluster
        .shell(&format!("timeout 9 dunlin jobs && DUNLIN_DIR=none DUNLIN_TOKEN={} timeout 9 dunlin jobs", token.trim()))
        .ok();
    assert_eq!(api.get("jobs")["items"], json!([]));
}

#[test]
fn a_wait_for_more_jobs_than_are_watched_at_once_counts_them_all() {
    let cluster = Cluster::without_nodes(&[]);
    let api = cluster.api();
    for _ in 0..21 {
        api.post("batches", json!({"jobs": vec![json!({"command": "true", "cwd": "/"}); 1000]}));
    }
    assert_eq!(api.get("jobs/1-1000000/wait?timeout=0s")["tasks"]["waiting"], 21_000);
    let wait = cluster.spawn(&["wait", "1-1000000"]);
    cluster.ok(&["cancel", "--all"]);
    wait.finish().fails(1, &["job 10 was cancelled", "20990 more jobs"]);
}
