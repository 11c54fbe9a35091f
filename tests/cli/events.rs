//! Events, on the command line and over HTTP.

use crate::common::*;

fn story(cluster: &Cluster, subject: Value) -> String {
    let events = cluster.json(&["events", "--after", "0"]);
    let own = events.as_array().unwrap().iter().filter(|event| event["job"] == subject || event["node"] == subject);
    own.map(|event| event["kind"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_turn_of_a_job_or_a_node_is_one_event() {
    let cluster = Cluster::with_cpus(1);
    let steps = "submit --hold --array 1-50 -- test -e fixed; edit 1 --priority 1; release 1; wait 1";
    cluster.shell(&format!("dunlin {}", steps.replace("; ", "; dunlin "))).fails(1, &[]);
    cluster.shell("touch fixed; dunlin retry 1; dunlin wait 1; dunlin submit --hold -- true; dunlin cancel 2; dunlin drain n1").ok();
    drop(cluster.take_node("n1"));
    cluster.await_node("n1", "lost");
    cluster.ok(&["remove", "n1"]);
    assert_eq!(story(&cluster, json!(1)), "submitted held edited released started failed retried succeeded");
    assert_eq!(story(&cluster, json!(2)), "submitted held cancelled");
    assert_eq!(story(&cluster, json!("n1")), "node-up node-drained node-lost node-removed");
    assert!(cluster.ok(&["events", "--tail", "1"]).ends_with("node-removed   n1\n"));
    cluster.call(&["events", "--after", "99"]).fails(1, &["the last event is 15"]);
}

#[test]
fn following_has_no_gap_across_a_crash() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&[], "true");
    let follower = cluster.spawn(&["events", "-f", "--json"]);
    let cursors = || {
        follower
            .stdout()
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok()?["cursor"].as_u64())
            .collect::<Vec<_>>()
    };
    until("it follows", || cursors() == [1]);
    let mut stream = cluster.api().lines("events/stream");
    assert_eq!(stream.next().unwrap(), "id: 1");
    cluster.submit(&[], "true");
    assert!(stream.find(|line| line.starts_with("data: ")).unwrap().starts_with("data: {\"cursor\":2,"));
    follower.signal(Signal::STOP);
    cluster.submit(&[], "true");
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["cancel", "--all"]);
    follower.signal(Signal::CONT);
    until("it has them all", || cursors() == [1, 2, 3, 4, 5, 6]);

    let api = cluster.api();
    let resumed = api
        .agent
        .get(api.address("events/stream?after=0"))
        .header("authorization", format!("Bearer {}", api.credential));
    let reader =
        std::io::BufReader::new(resumed.header("last-event-id", "2").call().unwrap().into_body().into_reader());
    assert_eq!(std::io::BufRead::lines(reader).next().unwrap().unwrap(), "id: 3");
    let page = api.get("events?after=2&limit=3");
    assert_eq!(json!([column(&page, "cursor"), page["next"]]), json!([[3, 4, 5], 5]));
}

#[test]
fn a_cursor_that_is_no_longer_kept_is_refused() {
    let cluster = Cluster::without_nodes(&[]);
    let store = rusqlite::Connection::open(cluster.dir.join("store.db")).unwrap();
    store.execute_batch("INSERT INTO events VALUES (1000, 0, 'node-up', NULL, 'a'), (1001, 0, 'node-up', NULL, 'b'), (1000999, 0, 'node-up', NULL, 'c')").unwrap();
    cluster.submit(&[], "true");
    cluster.call(&["events", "-f", "--after", "999"]).fails(1, &["those after 1000"]);
    cluster.api().refuses(410, "events/stream?after=999", Value::Null, "those after 1000");
    assert_eq!(cluster.json(&["events", "--after", "1000"])[0]["node"], "b");
}

#[test]
fn holding_the_rest_of_a_running_array_is_an_event_and_a_long_tail_is_whole() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit(&["--array", "1-3"], UNTIL_GO);
    cluster.await_count(&job, "running", 1);
    cluster.shell("dunlin hold 1; dunlin release 1; touch go; dunlin wait 1").ok();
    assert_eq!(story(&cluster, json!(1)), "submitted started held released succeeded");
    let (api, jobs) = (cluster.api(), vec![json!({"command": "true", "hold": true, "cwd": "/"}); 1000]);
    (0..6).for_each(|_| drop(api.post("batches", json!({"jobs": jobs}))));
    assert_eq!(cluster.json(&["events", "--tail", "11000"]).as_array().unwrap().len(), 11_000);
}
