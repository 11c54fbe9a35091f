//! Finding out what went wrong, and retrying with a fix.

use crate::common::*;

#[test]
fn job_groups_failures_by_their_last_words_and_shows_what_was_used() {
    let cluster = Cluster::with_cpus(2);
    let code = "case $DUNLIN_TASK_ID in 1) exit;; 2) echo no licence;; *) printf 'begun\\ncannot read /in/%s at line %s\\n' $$ $$;; esac >&2; false";
    cluster.run(&["--array", "1-5", "--mem", "100M"], code).fails(1, &["4 failed"]);
    let job = cluster.json(&["job", "1"]);
    let groups = job["failures"].as_array().unwrap().iter().map(|cause| json!([cause["tasks"], cause["stderr"][0]]));
    assert_eq!(Value::from_iter(groups), json!([[3, "begun"], [1, "no licence"]]));
    assert_eq!(job["used"]["attempts"], 5);
    let text = cluster.ok(&["job", "1"]);
    assert!(["3 tasks from 1.3", "cannot read /in/", "of 100M"].iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn a_prefix_names_the_task_of_every_line() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&["--array", "1-2", "--hold"], "printf 'a\\nb'; sleep 0.05; printf 'c\\nd'");
    let following = cluster.spawn(&["logs", "-f", "--prefix", "1"]);
    cluster.ok(&["release", "1"]);
    let expected = ["1.1: a", "1.1: bc", "1.1: d", "1.2: a", "1.2: bc", "1.2: d"];
    let followed = following.finish().ok();
    let mut lines: Vec<&str> = followed.lines().collect();
    lines.sort();
    assert_eq!(lines, expected);
    assert_eq!(cluster.ok(&["logs", "--prefix", "1"]), expected.join("\n"));
}

#[test]
fn a_retry_applies_its_fix_and_says_when_the_script_has_changed() {
    let cluster = Cluster::with_cpus(2);
    cluster.write("job.sh", "echo old $1; test $DUNLIN_TASK_ID = 1");
    cluster.call(&["run", "--array", "1-4", "job.sh", "arg"]).fails(1, &["3 failed"]);
    cluster.write("job.sh", "echo new $1 $FIX $DUNLIN_CPUS");
    assert!(cluster.call(&["retry", "1.2"]).stderr.contains("job.sh has changed"));
    cluster.call(&["wait", "1"]).fails(1, &["3 failed"]);
    cluster.call(&["retry", "1.2", "--env", "nameless"]).fails(1, &["NAME=VALUE"]);
    assert_eq!(cluster.count("1", "failed"), 3);

    cluster.ok(&[
        "retry", "1.2-3", "--script", "job.sh", "--env", "FIX=yes", "--cpus", "2", "--mem", "64M", "--time", "1h",
    ]);
    cluster.ok(&["wait", "1.2-3"]);
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["retry", "1", "--", "printenv", "FIX"]);
    cluster.ok(&["wait", "1"]);
    assert_eq!(cluster.ok(&["logs", "1"]), "old arg\nnew arg yes 2\nnew arg yes 2\nyes\n");
    let job = cluster.json(&["job", "1"]);
    assert_eq!(json!([job["mem"], job["time_limit_seconds"]]), json!([64 << 20, 3600.0]));
}

#[test]
fn on_end_runs_once_for_each_end_however_that_comes() {
    let cluster = Cluster::with_cpus(1);
    let notice = "echo $DUNLIN_JOB_ID $DUNLIN_JOB_STATE $DUNLIN_FAILED_TASKS \"$DUNLIN_JOB_NAME\" $(dunlin tasks $DUNLIN_JOB_ID --ids) >> told";
    let mut expected = String::new();
    let mut expect = |line: &str| {
        expected.push_str(line);
        until(line, || cluster.read("told") == expected);
    };
    cluster.submit(&["--on-end", notice, "--name", "$(touch x)", "--array", "1-2"], "test -e go");
    expect("1 failed 2 $(touch x) 1-2\n");
    cluster.shell("touch go; dunlin retry 1").ok();
    expect("1 succeeded 0 $(touch x) 1-2\n");
    drop(cluster.take_node("n1"));
    cluster.submit(&["--on-end", notice], "true");
    cluster.ok(&["cancel", "2"]);
    expect("2 cancelled 0 sh 0\n");
    cluster.submit(&["--on-end", "echo no mailer >&2; exit 5"], "true");
    cluster.ok(&["cancel", "3"]);
    until("job says so", || {
        cluster.call(&["job", "3"]).stderr.contains("--on-end command of job 3 failed: exit status: 5: no mailer")
    });
}

#[test]
fn an_embedded_cluster_stays_for_its_notice() {
    let cluster = Cluster::unstarted();
    cluster.run(&["--on-end", "sleep 0.3; touch told; false"], "true").fails(0, &["--on-end command of job 1 failed"]);
    assert!(cluster.path("told").exists());
}

#[test]
fn a_second_end_is_told_while_the_first_notice_still_runs_and_in_the_submitters_folder() {
    let cluster = Cluster::with_cpus(1);
    let notice = format!("echo $DUNLIN_JOB_STATE >> told; {UNTIL_GO}");
    cluster.submit(&["--on-end", &notice, "--cwd", "/"], "[ $DUNLIN_ATTEMPT = 2 ]");
    until("the first is told", || cluster.read("told") == "failed\n");
    cluster.shell("dunlin retry 1 && dunlin wait 1 && touch go").ok();
    until("the second is told", || cluster.read("told") == "failed\nsucceeded\n");
}
