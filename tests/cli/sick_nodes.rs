//! Black holes and health checks.

use crate::common::*;

/// On "bad", the link `here` leads nowhere: each agent has its own working folder.
fn with_a_bad_node(configuration: &str) -> Cluster {
    let cluster = Cluster::configured(configuration);
    cluster.shell("mkdir good bad good/data; cp dunlin.toml good; cp dunlin.toml bad").ok();
    // The smaller node is the first choice.
    for (name, cpus) in [("good", "3"), ("bad", "2")] {
        cluster.adopt_node(name, cluster.agent_command(name, &["--cpus", cpus]).current_dir(cluster.path(name)));
        cluster.await_node(name, "up");
    }
    cluster
}

/// A folder that only some nodes have.
const DATA: [&str; 2] = ["--cwd", "/proc/self/cwd/data"];

#[test]
fn a_job_avoids_a_node_that_lacks_its_folder_and_says_so() {
    let cluster = with_a_bad_node("");
    let job = cluster.submit(&[&DATA[..], &["--array", "1-10"]].concat(), UNTIL_GO);
    cluster.await_count(&job, "running", 3);
    let avoided =
        eventually("it says so", || Some(cluster.json(&["job", &job])["avoids"][0].clone()).filter(Value::is_object));
    assert!(avoided["node"] == "bad" && avoided["cause"].as_str().unwrap().contains("/data"));
    assert_eq!(cluster.run(&[], "echo $DUNLIN_NODE").ok(), "bad\n");
    cluster.write("good/data/go", "");
    cluster.ok(&["wait", &job]);
    cluster.await_node("bad", "up");
}

#[test]
fn a_node_that_fails_several_jobs_is_benched_and_returns_by_itself() {
    let cluster = with_a_bad_node("[server]\nbench_time = '5s'");
    for _ in 0..2 {
        cluster.run(&[&DATA[..], &["--array", "1-10"]].concat(), "true").ok();
    }
    let node = cluster.json(&["node", "bad"]);
    assert!(node["state"] == "benched" && node["reason"].as_str().unwrap().contains("jobs 1, 2"), "{node}");

    cluster.await_node("bad", "up");
    cluster.run(&[&DATA[..], &["--array", "1-10"]].concat(), "true").ok();
    assert_eq!(
        cluster.sql("SELECT count(*) AS probes FROM attempts WHERE job_id = 3 AND node = 'bad'"),
        json!([{"probes": 1}])
    );
    assert_eq!(cluster.json(&["node", "bad"])["state"], "benched");

    cluster.shell("mkdir bad/data").ok();
    cluster.await_node("bad", "up");
    cluster.run(&["--array", "1-10"], "false").fails(1, &[]);
    assert_eq!(cluster.json(&["node", "bad"])["state"], "up");
    until("a probe succeeds", || cluster.run(&DATA, "echo $DUNLIN_NODE").ok() == "bad\n");
    let job = cluster.submit(&[&DATA[..], &["--array", "1-5"]].concat(), UNTIL_GO);
    cluster.await_count(&job, "running", 5);
}

#[test]
fn a_node_on_which_tasks_exit_with_an_error_swallows_only_a_few() {
    let cluster = with_a_bad_node("");
    for job in ["1", "2"] {
        cluster.run(&["--array", "1-150"], "[ $DUNLIN_NODE = good ] && sleep 0.01").fails(1, &[]);
        assert!(cluster.count(job, "failed") <= 20);
    }
    assert!(cluster.json(&["node", "bad"])["reason"].as_str().unwrap().contains("exit code 1"));
    cluster.assert_finding("benched-nodes", &["bad: ", "exit code 1", "dunlin resume"]);
}

#[test]
fn a_job_that_fails_everywhere_benches_nobody() {
    let cluster = with_a_bad_node("");
    for _ in 0..3 {
        cluster.run(&["--array", "1-60", "--retries", "1"], "false").fails(1, &["60 failed"]);
        cluster.call(&["run", "--array", "1-60", "--", "no-such-program"]).fails(1, &["60 failed", "no-such-program"]);
        cluster.call(&["run", "--", "no-such-program"]).fails(1, &["no-such-program"]);
    }
    assert_eq!(cluster.sql("SELECT DISTINCT state FROM nodes"), json!([{"state": "up"}]));
}

#[test]
fn a_health_check_drains_and_resumes_its_node() {
    let check = "[agent]\nhealth_interval = '50ms'\nhealth_check = 'cd $HOME; test -e well || { echo no scratch disk; exit 1; }'";
    let cluster = Cluster::configured(check);
    cluster.submit(&[], "test -e well");
    cluster.adopt_node("n1", &mut cluster.agent_command("n1", &[]));
    cluster.await_node("n1", "drained");
    assert_eq!(cluster.json(&["node", "n1"])["reason"], "health check: no scratch disk");
    cluster.write("well", "");
    cluster.ok(&["wait", "1"]);
    cluster.shell("rm well").ok();
    cluster.await_node("n1", "drained");
}

#[test]
fn a_retry_goes_to_another_node() {
    let cluster = with_a_bad_node("");
    cluster.run(&["--array", "1-30", "--retries", "1"], "[ $DUNLIN_NODE = good ]").fails(0, &["now avoids bad"]);
}
