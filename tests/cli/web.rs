//! Who gets in over HTTP, and what a reader can cost.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::common::*;

fn listening_ports(pid: i32) -> usize {
    let sockets: Vec<_> = std::fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .filter_map(|fd| fd.ok()?.path().read_link().ok())
        .collect();
    let table = std::fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let listeners =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()).filter(|fields| fields[3] == "0A");
    listeners.filter(|fields| sockets.contains(&format!("socket:[{}]", fields[9]).into())).count()
}

#[test]
fn it_is_off_until_asked_for_and_then_needs_a_credential_everywhere() {
    let cluster = Cluster::without_nodes(&[]);
    assert_eq!(listening_ports(cluster.server_pid()), 1);
    let api = cluster.api();
    assert!(api.url.starts_with("http://127.0.0.1:") && listening_ports(cluster.server_pid()) == 2);
    let document = api.get("openapi.json");
    let operations = document["paths"].as_object().unwrap().iter().filter(|(path, _)| *path != "/healthz");
    let mut calls: Vec<(String, bool)> =
        operations.map(|(path, methods)| (path.replace(['{', '}'], ""), methods["post"].is_object())).collect();
    calls.extend(["/", "/assets/app.js", "/login", "/login?code=x", "/nothing"].map(|path| (path.into(), false)));
    for credential in [String::new(), "A".repeat(43), cluster.ok(&["token", "node"])] {
        let stranger = Api::new(&api.url, &credential);
        calls.iter().for_each(|(path, is_post)| drop(stranger.expect(401, path, is_post.then_some("{}"))));
        assert_eq!(stranger.text("/healthz"), "ok\n");
    }
    let mut stream = api.lines("events/stream");
    let tokens = cluster.json(&["token", "list"]);
    cluster.ok(&["token", "revoke", tokens[0]["id"].as_str().unwrap()]);
    assert_eq!(stream.find(|line| line.starts_with("data")), None);
    calls.iter().filter(|(_, is_post)| !is_post).for_each(|(path, _)| drop(api.expect(401, path, None)));
}

#[test]
fn an_address_logs_in_once_and_its_cookie_alone_can_do_nothing() {
    let cluster = Cluster::without_nodes(&[]);
    let address = cluster.ok(&["web"]);
    Api::new(&address, address.split('=').nth(1).unwrap()).refuses(401, "me", Value::Null, "unknown");
    let (api, cookie) = Api::log_in(&address);
    assert_eq!(api.agent.get(address.trim()).call().unwrap().status(), 401);
    assert_eq!(api.get("me")["user"], own_name());
    assert!(cookie.contains("HttpOnly"));
    let cookie = cookie.split(';').next().unwrap();
    let page = api.agent.get(api.address("/")).header("cookie", cookie).call().unwrap();
    assert!(
        page.status() == 200
            && page.headers()["content-security-policy"].to_str().unwrap().contains("frame-ancestors 'none'")
    );
    assert_eq!(
        api.agent.post(api.address("jobs")).header("cookie", cookie).send("{\"command\": \"true\"}").unwrap().status(),
        401
    );
    Api::new(&api.url, cookie.split('=').nth(1).unwrap()).refuses(401, "me", Value::Null, "unknown");

    let stream = api.lines("events/stream");
    cluster.ok(&["web", "--logout"]);
    assert_eq!(stream.filter(|line| line.starts_with("data")).count(), 0);
    api.expect(401, "me", None);
    assert_eq!(api.agent.get(api.address("/")).header("cookie", cookie).call().unwrap().status(), 401);
}

#[test]
fn a_monitors_token_shows_only_what_every_user_sees() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&[], "echo private").ok();
    cluster.submit(&["--hold"], "true");
    let token = cluster.ok(&["token", "monitor"]);
    let monitor = Api::new(&cluster.api().url, &token);
    assert!(monitor.text("/metrics").contains("dunlin_jobs 1"));
    assert_eq!(
        json!([column(&monitor.get("jobs?all=true"), "id"), column(&monitor.get("events?after=0"), "kind")]),
        json!([[2], ["node-up"]])
    );
    for (path, body) in [
        ("jobs/1/logs", Value::Null),
        ("doctor", Value::Null),
        ("jobs/2/cancel", json!({})),
        ("jobs", json!({"command": "true"})),
    ] {
        monitor.refuses(403, path, body, "monitor");
    }
    let (display, _) = Api::log_in(cluster.ok(&["web", "--display"]).trim());
    assert_eq!(display.get("me")["user"], Value::Null);
    display.post("logout", json!({}));
    Process::start(cluster.agent_command("n2", &[]).env("DUNLIN_TOKEN", token.trim()))
        .finish()
        .fails(1, &["node's token"]);
}

#[test]
fn a_reader_that_stalls_is_dropped_and_costs_no_memory() {
    let cluster = Cluster::with_cpus(1);
    cluster.ok(&["wait", &cluster.submit(&[], "head -c 200M /dev/zero")]);
    let (api, before) = (cluster.api(), peak_mib(cluster.server_pid()));
    let mut reader = TcpStream::connect(api.url.trim_start_matches("http://")).unwrap();
    write!(
        reader,
        "GET /api/v1/jobs/1/logs HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {}\r\n\r\n",
        api.credential
    )
    .unwrap();
    reader.read_exact(&mut [0; 1000]).unwrap();
    let sessions = || cluster.json(&["status"])["actors"].as_array().unwrap().last().unwrap()["count"].clone();
    until("only the one who asks is left", || sessions() == 1);
    assert!(peak_mib(cluster.server_pid()) < before + 40);
    assert!(std::io::copy(&mut reader, &mut std::io::sink()).is_err());
}

#[test]
fn a_stuck_store_shows_in_healthz() {
    let cluster = Cluster::without_nodes(&["--http", "0"]);
    let api = cluster.api();
    let other_program = rusqlite::Connection::open(cluster.dir.join("store.db")).unwrap();
    other_program.execute_batch("BEGIN IMMEDIATE").unwrap();
    let _submit = cluster.spawn(&["submit", "--", "true"]);
    until("it is unwell", || api.send("/healthz", None).status() == 503);
    drop(other_program);
    until("it is well", || api.send("/healthz", None).status() == 200);
}
