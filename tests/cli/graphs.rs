//! Dependencies, `--begin` and flows.

use crate::common::*;

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.02; done";

fn states(cluster: &Cluster) -> String {
    cluster.ok(&["sql", "--csv", "SELECT group_concat(state, ' ') AS s FROM jobs"]).replace("s\n", "").trim().into()
}

#[test]
fn each_kind_of_dependency_follows_its_parents_fate() {
    for (code, expected) in
        [("true", "succeeded succeeded succeeded cancelled"), ("false", "failed cancelled succeeded succeeded")]
    {
        let cluster = Cluster::with_cpus(4);
        cluster.submit(&[], &format!("{UNTIL_GO}; touch ended; {code}"));
        let depend = || {
            for option in ["--after", "--after-any", "--after-failure"] {
                cluster.submit(&[option, "1"], "test -e ended");
            }
        };
        depend();
        assert_eq!(cluster.reason("2"), "dependency");
        assert!(cluster.ok(&["why", "2"]).contains("it runs once job 1 has succeeded"));
        cluster.write("go", "");
        cluster.call(&["wait", "1-4"]).fails(1, &["dependency"]);
        assert_eq!(states(&cluster), expected);
        // The same again, now that the parent has left the queue.
        depend();
        cluster.call(&["wait", "5-7"]).fails(1, &["dependency"]);
        assert_eq!(states(&cluster), format!("{expected} {}", expected.split_once(' ').unwrap().1));
    }
}

#[test]
fn a_failure_cancels_the_chain_and_a_retry_brings_it_back_but_not_what_a_user_cancelled() {
    let cluster = Cluster::with_cpus(2);
    cluster.submit(&["--hold"], "test -e fixed && echo 1 >> order");
    for job in 2..=4 {
        cluster.submit(&["--after", "last"], &format!("echo {job} >> order"));
    }
    cluster.submit(&["--after", "2,3"], "echo 5 >> order");
    cluster.ok(&["cancel", "5"]);
    cluster.ok(&["release", "1"]);
    cluster.call(&["wait", "4"]).fails(1, &["job 4 was cancelled", "dunlin why 4"]);
    cluster.assert_task("4", json!({"state": "cancelled", "reason": "dependency", "attempts": 0}));
    assert_eq!(cluster.sql("SELECT count(*) AS n FROM tasks WHERE reason = 'dependency'")[0]["n"], 3);
    assert!(cluster.ok(&["why", "4"]).contains("job 1 did not succeed; `dunlin retry 1`"));
    assert!(cluster.call(&["retry", "3"]).stderr.contains("left cancelled"));

    cluster.kill_server();
    cluster.start_server();
    cluster.write("fixed", "");
    assert!(cluster.call(&["retry", "1"]).stderr.contains("4 tasks"));
    cluster.ok(&["wait", "4"]);
    assert_eq!(cluster.read("order"), "1\n2\n3\n4\n");
    cluster.assert_task("5", json!({"reason": "cancelled"}));
}

#[test]
fn after_each_pairs_tasks_by_index_and_survives_a_restart() {
    let cluster = Cluster::with_cpus(4);
    let parent =
        format!("case $DUNLIN_TASK_ID in 4) test -e fixed;; 6) {UNTIL_GO};; esac && touch made.$DUNLIN_TASK_ID");
    cluster.submit(&["--array", "1-9"], &parent);
    cluster.submit(&["--array", "2-8:2", "--after-each", "1"], "test -e made.$DUNLIN_TASK_ID");
    cluster.await_count("2", "succeeded", 2);
    cluster.await_count("2", "cancelled", 1);
    cluster.kill_server();
    cluster.start_server();
    assert_eq!(cluster.of_tasks("2", "state"), json!(["succeeded", "cancelled", "waiting", "succeeded"]));
    // Neither a release nor a retry gets a task past its dependency.
    for action in ["hold", "release", "cancel", "retry"] {
        cluster.ok(&[action, "2.6"]);
    }
    assert_eq!(cluster.reason("2"), "dependency");
    cluster.write("fixed", "");
    cluster.ok(&["retry", "1.4"]);
    cluster.write("go", "");
    cluster.ok(&["wait", "2"]);
    cluster.call(&["submit", "--array", "5-10", "--after-each", "1", "--", "true"]).fails(1, &["job 1", "within 1-9"]);
}

#[test]
fn a_parent_must_exist_and_is_kept_while_it_is_needed() {
    let cluster = Cluster::with_cpus(1);
    cluster.call(&["submit", "--after", "1", "--", "true"]).fails(1, &["no job 1"]);
    cluster.run(&[], "true").ok();
    cluster.call(&["submit", "--after", "1-9", "--", "true"]).fails(1, &["no job 9"]);
    cluster.call(&["submit", "--after", "1.0", "--", "true"]).fails(1, &["whole jobs"]);
    assert_eq!(cluster.submit(&["--after", "1", "--hold"], "test -e fixed"), "2");
    cluster.call(&["prune", "1"]).fails(1, &["job 2 depends on job 1"]);
    cluster.ok(&["prune", "--older-than", "1ms"]);
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["release", "2"]);
    cluster.call(&["wait", "2"]).fails(1, &["exit code 1"]);
    cluster.ok(&["prune", "1"]);
    cluster.write("fixed", "");
    cluster.ok(&["retry", "2"]);
    cluster.ok(&["wait", "2"]);
}

#[test]
fn begin_defers_a_start_across_a_restart() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&["--begin", "+1h"], "true");
    cluster.submit(&["--begin", "+1s"], "true");
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["wait", "2"]);
    let time = |value: &Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let job = cluster.json(&["job", "2"]);
    assert!(time(&job["started_at"]) >= time(&job["begin"]));
    assert_eq!(cluster.reason("1"), "begin");
}

const PIPELINE: &str = r#"
[defaults]
env = { WORD = "plain" }

[steps.report]
command = ["sh", "-c", "cat part.* && echo $WORD $0", "a b"]
after = ["work"]

[steps.work]
script = ["work.sh", "x"]
after-each = "split"
array = "1-3"

[steps.split]
command = "test $DUNLIN_TASK_ID != 2 -o -e fixed && echo $WORD > in.$DUNLIN_TASK_ID"
array = "1-3"
env = ["WORD=own"]
"#;

#[test]
fn a_flow_is_waited_for_retried_and_cancelled_by_its_name() {
    let cluster = Cluster::with_cpus(2);
    cluster.write("pipeline.toml", format!("\u{feff}{}", PIPELINE.replace('\n', "\r\n")));
    cluster
        .write("work.sh", "#DUNLIN --cpus 2\necho $(cat in.$DUNLIN_TASK_ID) $1 $DUNLIN_CPUS > part.$DUNLIN_TASK_ID\n");
    let drawn = cluster.ok(&["flow", "pipeline.toml", "--dot"]);
    assert!(
        drawn.contains("\"split\" -> \"work\" [label=\"after-each\"];") && drawn.contains("\"work\" -> \"report\";")
    );
    assert_eq!(cluster.ok(&["flow", "pipeline.toml"]), "pipeline\n");
    cluster.call(&["wait", "pipeline"]).fails(1, &["job 1 failed"]);
    cluster.write("fixed", "");
    cluster.ok(&["retry", "pipeline"]);
    cluster.ok(&["wait", "pipeline"]);
    assert_eq!(cluster.ok(&["logs", "pipeline/report"]), "own x 2\n".repeat(3) + "plain a b\n");
    assert_eq!(cluster.of_tasks("pipeline/split", "attempts"), json!([1, 2, 1]));

    cluster.write("pipeline.toml", "[steps.a]\ncommand='true'\nhold=true\n[steps.b]\ncommand='true'\nafter_any='a'");
    cluster.ok(&["flow", "pipeline.toml"]);
    cluster.call(&["flow", "pipeline.toml"]).fails(1, &["has not finished", "--name"]);
    cluster.ok(&["cancel", "pipeline"]);
    assert_eq!(states(&cluster), "succeeded succeeded succeeded cancelled cancelled");
    cluster.ok(&["prune", "pipeline"]);
    cluster.call(&["wait", "pipeline"]).fails(1, &["no flow named pipeline"]);
}

#[test]
fn a_faulty_flow_names_its_fault_and_submits_nothing() {
    let cluster = Cluster::configured("[limits]\nqueued_jobs = 3");
    let step = |name: &str, rest: &str| format!("[steps.{name}]\ncommand = 'true'\n{rest}\n");
    let looped =
        [("d", "a"), ("a", "b"), ("b", "c"), ("c", "a")].map(|(name, on)| step(name, &format!("after='{on}'")));
    for (rest, code, phrase) in [
        (looped.concat(), 2, "a after b after c after a"),
        (step("a", "after = 'typo'"), 2, "f.toml:4: step \"a\": after names \"typo\""),
        (step("a", "mem = 4"), 2, "--mem"),
        (step("a", "memory = '4G'"), 2, "--memory"),
        (step("a", "env = { V = 3.10 }"), 2, "in quotes"),
        (step("first", ""), 2, "f.toml:4"),
        ("[steps.a]\ncpus = 2".into(), 2, "a command or a script"),
        (step("a", "partition = 'none'"), 1, "step a:"),
        (step("a", "array = '1-2'\nafter-each = 'first'"), 1, "step a:"),
        (["a", "b", "c"].map(|name| step(name, "")).concat(), 1, "step c:"),
    ] {
        cluster.write("f.toml", step("first", "") + &rest);
        cluster.call(&["flow", "f.toml"]).fails(code, &[phrase]);
    }
    cluster.write("f.toml", ["a", "b", "c"].map(|name| step(name, "")).concat());
    cluster.ok(&["flow", "f.toml"]);
    assert_eq!(cluster.json(&["job", "f/a"])["id"], 1);
}

#[test]
fn a_long_chain_is_given_up_and_brought_back_whole() {
    let cluster = Cluster::simulating(1, 2, &[]);
    let steps = (1..=700).map(|at| format!("[steps.s{at}]\ncommand = ['true']\nafter = 's{}'\n", at - 1));
    cluster
        .write("chain.toml", "[steps.s0]\ncommand = ['true']\nhold = true\n".to_owned() + &steps.collect::<String>());
    cluster.ok(&["flow", "chain.toml"]);
    cluster.ok(&["cancel", "1"]);
    cluster.call(&["wait", "701"]).fails(1, &["dependency"]);
    cluster.ok(&["retry", "1"]);
    cluster.ok(&["wait", "chain"]);
}

#[test]
fn a_handler_waits_for_all_that_runs_above_it_and_is_no_failure_if_it_is_not_needed() {
    let cluster = Cluster::with_cpus(3);
    let work = format!("test -e fixed && exit; test $DUNLIN_TASK_ID = 2 && {UNTIL_GO} && touch ended");
    let rest = "[steps.b]\ncommand='true'\nafter='a'\n[steps.c]\ncommand='test -e ended'\nafter-failure='b'";
    cluster.write("f.toml", format!("[steps.a]\narray='1-2'\ncommand='{work}'\n{rest}"));
    cluster.ok(&["flow", "f.toml"]);
    cluster.await_count("1", "failed", 1);
    assert_eq!(cluster.count("2", "waiting"), 1);
    cluster.write("go", "");
    cluster.call(&["wait", "f"]).fails(1, &["job 1 failed"]);
    assert_eq!(states(&cluster), "failed cancelled succeeded");
    cluster.write("fixed", "");
    cluster.ok(&["flow", "f.toml"]);
    cluster.ok(&["wait", "f"]);
    cluster.assert_task("f/c", json!({"reason": "dependency"}));
}

#[test]
fn a_task_with_many_parents_waits_for_the_last_and_is_given_up_at_the_first_failure() {
    let cluster = Cluster::with_cpus(4);
    for parent in 1..=12 {
        let code = if parent == 7 { "[ $DUNLIN_TASK_ID != 2 ]" } else { "true" };
        cluster.submit(&["--array", "1-3", "--hold"], code);
    }
    let parents = Vec::from_iter((1..=12).map(|id| id.to_string())).join(",");
    let child = cluster.submit(&["--array", "1-3", "--after-each", &parents], "true");
    let states = || {
        cluster.sql("SELECT group_concat(state, ' ' ORDER BY task_index) AS s FROM tasks WHERE job_id = 13")[0]["s"]
            .clone()
    };
    cluster.ok(&["release", "7"]);
    until("its second task is given up", || states() == "waiting cancelled waiting");
    cluster.ok(&["release", "1-3", "5-6", "8-12", "4.3"]);
    until("its third task has run", || states() == "waiting cancelled succeeded");
    cluster.ok(&["release", "4"]);
    cluster.call(&["wait", &child]).fails(1, &[]);
    assert_eq!(states(), "succeeded cancelled succeeded");
}

#[test]
fn a_retry_brings_back_hundreds_of_dependants_of_which_some_depend_on_others() {
    let cluster = Cluster::with_cpus(4);
    let mut flow = String::from("[steps.s0]\ncommand = 'test -e mended'\n");
    for step in 1..600 {
        let parent = if step % 290 == 0 { step - 1 } else { 0 };
        flow += &format!("[steps.s{step}]\ncommand = 'true'\nafter = ['s{parent}']\n");
    }
    cluster.write("wide.toml", flow);
    cluster.ok(&["flow", "wide.toml"]);
    cluster.call(&["wait", "1-600"]).fails(1, &[]);
    cluster.write("mended", "");
    cluster.ok(&["retry", "1"]);
    cluster.ok(&["wait", "1-600"]);
}
