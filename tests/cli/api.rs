//! The HTTP API does what the command line does.

use crate::common::*;

#[test]
fn a_job_is_submitted_watched_and_read() {
    let cluster = Cluster::with_cpus(2);
    let (api, folder) = (cluster.api(), cluster.path(""));
    let job = json!({"command": "echo $DUNLIN_TASK_ID $A $PWD; echo oops >&2; exit $((DUNLIN_TASK_ID == 3))", "array": "1-3",
        "env": {"A": "a b"}, "cwd": folder, "mem": "64M", "hold": false, "name": null, "key": "once"});
    assert_eq!(
        [api.post("jobs", job.clone()), api.post("jobs", job)],
        [(); 2].map(|()| json!({"id": 1, "warnings": []}))
    );
    api.refuses(400, "jobs", json!({"command": "true", "key": "once"}), "belongs to job 1");
    let waited = api.get("jobs/last/wait");
    assert_eq!(json!([waited["finished"], waited["unsuccessful"], waited["tasks"]["failed"]]), json!([true, [1], 1]));
    assert_eq!(api.text("jobs/1.2/logs"), format!("2 a b {}\n", cluster.root.path().display()));
    assert_eq!(api.text("jobs/1/logs?stderr=true&prefix=true&state=failed"), "1.3: oops\n");
    assert_eq!(
        [api.text("jobs/1.1/logs?stderr=true&tail_bytes=3"), api.text("jobs/1.1/logs?stderr=true&tail=1&tail_bytes=9")],
        ["ps\n", "oops\n"]
    );
    for (path, command) in [("jobs/1", "job"), ("jobs/1/why", "why"), ("nodes/n1", "node")] {
        assert_eq!(api.get(path), cluster.json(&[command, path.split('/').nth(1).unwrap()]));
    }
    assert_eq!(api.get("jobs/1/tasks")["items"], cluster.json(&["tasks", "1"]));
    assert_eq!(api.get("jobs/1/timeline")["attempts"][2]["reason"], "exit");

    assert_eq!(api.post("jobs/1/retry", json!({"command": ["echo", "mended"], "mem": "128M"}))["tasks"], 1);
    assert_eq!(api.text("jobs/1.3/logs?follow=true&attempt=2"), "mended\n");
    assert_eq!(api.post("prune", json!({"jobs": ["1"]}))["jobs"], 1);
    api.refuses(404, "jobs/1", Value::Null, "no job 1");
}

#[test]
fn nothing_of_the_servers_process_or_files_reaches_a_job() {
    let cluster = Cluster::with_cpus(1);
    let api = cluster.api();
    api.post("jobs", json!({"command": ["env"], "cwd": "/"}));
    let variables = api.text("jobs/1/logs?follow=true");
    assert!(
        variables.contains(&format!("USER={}", own_name()))
            && !variables.contains("DUNLIN_RUN_DIR")
            && !variables.contains("target")
    );
    cluster.write("secret", "line\n");
    for option in ["each-line", "each-row", "stage-in"] {
        let script = format!("#!/bin/sh\n#DUNLIN --{option} {}\ntrue", cluster.path("secret").display());
        api.refuses(400, "jobs", json!({"script": script}), "cannot be read from here");
        api.refuses(400, "flows", json!({"name": "f", "steps": {"a": {"script": script}}}), "cannot be read from here");
        api.refuses(
            400,
            "jobs",
            json!({"command": "true", option.replace('-', "_"): "secret"}),
            &option.replace('-', "_"),
        );
    }
}

#[test]
fn scripts_sweeps_batches_and_flows_are_submitted() {
    let cluster = Cluster::with_cpus(2);
    let api = cluster.api();
    api.post("jobs", json!({"script": "\u{feff}#!/bin/sh\r\n#DUNLIN --array 4-5 --cwd /\r\necho $1 $DUNLIN_TASK_ID\r\n", "args": ["x"]}));
    api.post(
        "jobs",
        json!({"command": ["echo", "{b}-{a}"], "cwd": "/", "open": true, "each_row": [{"a": 1, "b": "; id"}]}),
    );
    assert_eq!(api.post("jobs/2/add", json!({"each_row": [{"b": "y", "a": 2}]})), json!({"tasks": ["2.2"]}));
    api.post("jobs/2/close", json!({}));
    let steps = json!({"a-late": {"command": "echo late", "after": ["z-early"]}, "z-early": {"command": "echo early"}});
    assert_eq!(api.post("flows", json!({"name": "pipeline", "defaults": {"cwd": "/"}, "steps": steps}))["id"], 4);
    let jobs = [
        json!({"command": "echo one", "cwd": "/"}),
        json!({"command": "true", "after": [99]}),
        json!({"command": "echo two", "cwd": "/"}),
    ];
    let results = &api.post("batches", json!({"jobs": jobs}))["results"];
    assert_eq!(json!([results[0]["id"], results[1]["error"], results[2]["id"]]), json!([5, "there is no job 99", 6]));
    assert_eq!(api.get("jobs/1-6/wait")["unsuccessful"], json!([]));
    assert_eq!(api.text("jobs/1-6/logs"), "x 4\nx 5\n; id-1\ny-2\nearly\nlate\none\ntwo\n");
    assert_eq!(api.get("jobs/pipeline%2Fa-late")["id"], 4);
}

#[test]
fn jobs_and_nodes_are_changed() {
    let cluster = Cluster::with_cpus(1);
    let api = cluster.api();
    cluster.submit(&["--array", "1-4"], "trap 'echo got it' USR1; echo ready; while :; do sleep 0.02; done");
    let mut output = api.lines("jobs/1.1/logs?follow=true");
    assert_eq!(output.next().unwrap(), "ready");
    assert_eq!(api.post("jobs/1/signal", json!({"signal": "USR1", "to": "command"}))["tasks"], 1);
    assert_eq!(output.next().unwrap(), "got it");
    assert_eq!(api.get("jobs/1/wait?timeout=1ms")["finished"], false);
    assert_eq!(api.post("jobs/1.3-4/hold", json!({}))["tasks"], 2);
    assert_eq!(api.post("release", json!({"jobs": ["1.4"]}))["tasks"], 1);
    assert_eq!(api.post("jobs/1/cancel", json!({"state": ["held"]}))["tasks"], 1);
    api.post("jobs/1/edit", json!({"priority": -2, "max_running": 1}));
    assert_eq!(
        json!([api.get("jobs/1")["priority"], cluster.of_tasks("1", "state")]),
        json!([-2, ["running", "waiting", "cancelled", "waiting"]])
    );

    api.post("nodes/n%5B1%5D/drain", json!({"reason": "fans"}));
    api.post("nodes/n1/reserve", json!({"user": own_name()}));
    let node = &api.get("nodes?state=draining")["items"][0];
    assert_eq!(json!([node["reason"], node["reserved_for"]]), json!(["fans", own_name()]));
    ["unreserve", "resume"].iter().for_each(|verb| drop(api.post(&format!("nodes/n1/{verb}"), json!({}))));
    assert_eq!(api.get("node-map"), json!([{"name": "n1", "state": "up", "cpus": 1, "cpus_used": 1}]));
    api.post("cancel", json!({"all": true}));
    assert_eq!(output.last(), None);
    drop(cluster.take_node("n1"));
    cluster.await_node("n1", "lost");
    api.post("nodes/n1/remove", json!({}));
    api.refuses(404, "nodes/n1", Value::Null, "no node");
}

#[test]
fn a_mistake_is_named_and_changes_nothing() {
    let cluster = Cluster::without_nodes(&[]);
    let api = cluster.api();
    cluster.submit(&[], "true");
    let cases = [
        ("jobs", json!({"command": "true", "cpu": 2}), "no key \"cpu\""),
        ("jobs", json!({"command": "true", "mem": 4}), "mem takes a string"),
        ("jobs", json!({"command": "true", "mem": "4"}), "4G"),
        ("jobs", json!({"command": "true", "env": {"A=B": "c"}}), "cannot have an ="),
        ("jobs", json!({"command": "echo {}", "each_line": ["a"]}), "DUNLIN_ITEM"),
        ("jobs", json!({"command": ["a"], "each_row": [{"a": 1}, {"b": 1}]}), "row 2"),
        ("jobs", json!({}), "a command or a script"),
        ("jobs", json!([]), "JSON object"),
        ("batches", json!({"jobs": [{"command": "true"}, {"command": "true", "time": "x"}]}), "jobs[1]"),
        ("cancel", json!({}), "either jobs or all"),
        ("cancel", json!({"jobs": []}), "jobs is empty"),
        ("prune", json!({}), "give jobs or older_than"),
        ("jobs/1/cancel?state=held", json!({}), "in the body"),
        ("jobs?stat=failed", Value::Null, "unknown field `stat`"),
        ("jobs?limit=1001", Value::Null, "1 to 1000"),
    ];
    cases.into_iter().for_each(|(path, body, phrase)| api.refuses(400, path, body, phrase));
    api.refuses(405, "jobs/1/cancel", Value::Null, "POST");
    assert_eq!(column(&api.get("jobs?all=true"), "state"), json!(["waiting"]));
}

fn all_pages(api: &Api, path: &str, field: &str) -> Vec<Value> {
    let (mut items, mut after) = (Vec::new(), String::new());
    loop {
        let page = api.get(&format!("{path}{after}"));
        items.extend(column(&page, field).as_array().unwrap().clone());
        match &page["next"] {
            Value::Null => return items,
            next => after = format!("&after={}", next.to_string().trim_matches('"')),
        }
    }
}

#[test]
fn pages_have_each_item_once() {
    let cluster = Cluster::simulating(7, 1, &[]);
    let api = cluster.api();
    let job = |id: u32| json!({"command": "true", "hold": true, "name": if id % 2100 == 1 { "100%_Rare" } else { "100 rare" }});
    (0..5).for_each(|batch| {
        drop(api.post("batches", json!({"jobs": (1..=1000).map(|at| job(batch * 1000 + at)).collect::<Vec<_>>()})))
    });
    assert_eq!(all_pages(&api, "jobs?limit=1000", "id"), (1..=5000).collect::<Vec<_>>());
    cluster.ok(&["cancel", "2-4000"]);
    assert_eq!(column(&api.get("jobs?search=0%25_r&all=true"), "id"), json!([1, 2101, 4201]));
    assert_eq!(api.get("jobs?search=0%25_r&all=true&partial=true")["next"], 2000);
    assert_eq!(all_pages(&api, "jobs?search=0%25_r&newest_first=true&limit=1", "id"), [4201, 1]);
    assert_eq!(column(&api.get("jobs?search=77&state=cancelled"), "id"), json!([77]));
    cluster.ok(&["submit", "--hold", "--array", "10-100:10,200-1000000000", "--", "true"]);
    cluster.ok(&["cancel", "last.20-50,999999999"]);
    assert_eq!(all_pages(&api, "jobs/last/tasks?state=cancelled&limit=2", "index"), [20, 30, 40, 50, 999_999_999]);
    assert_eq!(all_pages(&api, "nodes?limit=3", "name"), (0..7).map(|at| format!("sim-{at}")).collect::<Vec<_>>());
}

#[test]
fn totals_history_and_metrics_agree_with_the_store() {
    let cluster = Cluster::with_cpus(2);
    let api = cluster.api();
    cluster.run(&["--array", "1-1200"], "exit $((DUNLIN_TASK_ID == 9))").fails(1, &[]);
    let timeline = api.get("jobs/1/timeline");
    assert_eq!(
        json!([timeline["sampled"], timeline["attempts"][0]["index"], timeline["attempts"][499]["index"]]),
        json!([true, 1, 1200])
    );
    cluster.submit(&["--array", "1-5", "--mem", "1G"], UNTIL_GO);
    cluster.await_count("2", "running", 2);
    cluster.ok(&["retry", "1"]);
    until("the history has it all", || {
        let points = api.get("history")["points"].as_array().unwrap().clone();
        let sum = |field: &str| points.iter().map(|point| 2.0 * point[field].as_f64().unwrap()).sum::<f64>();
        [sum("succeeded"), sum("failed")] == [1199.0, 1.0] && points.last().unwrap()["cpus_used"].as_f64() > Some(1.99)
    });
    let metrics = api.text("/metrics");
    let lines = [
        "jobs 2",
        "tasks{state=\"waiting\"} 4",
        "tasks{state=\"succeeded\"} 1199",
        "attempts_total{result=\"exit\"} 1",
        "cpus_used 2",
        "memory_used_bytes 2147483648",
        "nodes{state=\"up\"} 1",
        "start_latency_seconds_count 2",
    ];
    for line in lines {
        assert!(
            metrics.lines().any(|one| one.trim_end_matches(".0") == format!("dunlin_{line}")),
            "no {line} in {metrics}"
        );
    }
    let before = cluster.json(&["status"]);
    cluster.kill_server();
    cluster.start_server();
    cluster.await_nodes_up(1);
    let after = cluster.json(&["status"]);
    assert_eq!([&before["nodes"], &before["queue"]], [&after["nodes"], &after["queue"]]);
}
