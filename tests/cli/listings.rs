//! `jobs`, `job`, `tasks` and `status`.

use crate::common::*;

#[test]
fn json_has_the_fixed_fields() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&["--name", "sweep", "--array", "3-4"], "exit $((DUNLIN_TASK_ID % 2 * 2))");
    let job = cluster.json(&["job", "1"]);
    let counts =
        json!({"total": 2, "waiting": 0, "held": 0, "running": 0, "succeeded": 1, "failed": 1, "cancelled": 0});
    assert_eq!(
        [&job["id"], &job["name"], &job["state"], &job["tasks"]],
        [&json!(1), &json!("sweep"), &json!("failed"), &counts]
    );
    let task = json!({"index": 3, "state": "failed", "node": "n1", "attempts": 1, "exit_code": 2, "signal": null, "reason": "exit", "error": null});
    cluster.assert_task("1", task);
    let task = &cluster.json(&["tasks", "1"])[0];
    let times = [&job["submitted_at"], &task["started_at"], &task["finished_at"]].map(|time| time.as_str().unwrap());
    assert!(times.is_sorted());
    for time in times {
        assert_eq!(time.replace(|c: char| c.is_ascii_digit(), "0"), "0000-00-00T00:00:00.000000Z");
    }
    let node = &cluster.json(&["nodes"])[0];
    assert_eq!(
        json!([node["name"], node["state"], node["cpus"], node["cpus_used"], node["stuck_tasks"]]),
        json!(["n1", "up", 1, 0, 0])
    );
}

#[test]
fn jobs_filters() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&[], "true").ok();
    cluster.run(&[], "false");
    cluster.submit(&["--hold"], "true");
    let ids = |options: &[&str]| -> Value {
        cluster.json(&[&["jobs"], options].concat()).as_array().unwrap().iter().map(|job| job["id"].clone()).collect()
    };
    assert_eq!(ids(&[]), json!([3]));
    assert_eq!(ids(&["--all"]), json!([1, 2, 3]));
    assert_eq!(ids(&["--state", "failed,held"]), json!([2, 3]));
    assert_eq!(ids(&["--user", cluster.json(&["job", "1"])["user"].as_str().unwrap()]), json!([3]));
    assert_eq!(ids(&["--all", "--user", "someone-else"]), json!([]));
}

#[test]
fn long_listings_are_whole() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&["--array", "1-5000"], "true");
    cluster.ok(&["hold", "1.2-5000:2"]);
    assert_eq!(cluster.of_tasks("1", "index"), (1..=5000).collect::<Value>());
    assert_eq!(cluster.ok(&["tasks", "1", "--state", "held"]).lines().count(), 2501);
    let held = cluster.ok(&["tasks", "1", "--state", "held", "--ids"]);
    cluster.submit(&["--array", held.trim()], "true");
    assert_eq!(cluster.of_tasks("2", "index"), (2..=5000).step_by(2).collect::<Value>());
}

#[test]
fn names_cannot_steer_the_terminal() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&["--name", "a\x1b[2J\nb"], "echo \x07");
    assert!(cluster.ok(&["jobs"]).contains(r"a\u{1b}[2J\nb"));
    assert!(!cluster.ok(&["job", "1"]).contains(['\x1b', '\x07']));
    assert_eq!(cluster.json(&["job", "1"])["name"], "a\x1b[2J\nb");
}

#[test]
fn status_shows_every_mailbox() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&[], "true").ok();
    let status = cluster.json(&["status"]);
    assert_eq!(status["pid"], cluster.server_pid());
    let actor = |name: &str| status["actors"].as_array().unwrap().iter().find(|actor| actor["name"] == name).unwrap();
    for name in ["supervisor", "queue", "negotiator-0", "negotiator-1", "store", "nodes", "sessions"] {
        assert!(actor(name)["handled"].as_u64().unwrap() > 0, "{name}");
        assert!(
            ["depth", "wait_p99_us", "handle_p99_us", "busy", "restarts"]
                .iter()
                .all(|field| actor(name)[field].is_number())
        );
        assert!(cluster.ok(&["status"]).contains(name));
    }
    assert!(actor("store")["handle_p99_us"].as_u64().unwrap() > 0);
    assert_eq!(actor("nodes")["worst"]["name"], "n1");
}
