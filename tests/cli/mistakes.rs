//! What a newcomer gets wrong, and the way on from there.

use std::os::unix::fs::PermissionsExt;

use crate::common::*;
use crate::terminal::Terminal;

#[test]
fn a_guess_leads_to_what_was_meant() {
    let cluster = Cluster::unstarted();
    cluster.call(&["stop"]).fails(2, &["'down'"]);
    cluster.call(&["kill", "1"]).fails(2, &["'cancel'"]);
    cluster.call(&["submit", "--cores", "2", "--", "true"]).fails(2, &["'--cpus'"]);
    assert!(!cluster.call(&["retry", "1", "--wait"]).fails(2, &["--wait"]).stderr.contains("-- --wait"));
    cluster.ok(&["submit", "--dry-run", "--time", "1hour30min", "--", "true"]);
}

#[test]
fn what_is_seldom_meant_gets_a_warning() {
    let cluster = Cluster::unstarted();
    cluster.write("job.sh", "true");
    let dry = |words: &[&str]| cluster.call(&[&["submit", "--dry-run"], words].concat());
    dry(&["job.sh", "--mem=1G"]).fails(0, &["--mem=1G goes to job.sh"]);
    dry(&["--", "echo", "{task}"]).fails(0, &["$DUNLIN_TASK_ID"]);
    dry(&["--stdout", "slurm-%j.out", "job.sh"]).fails(0, &["write {job}"]);
    assert!(!dry(&["--stdout", "{task}.out", "--", "prog", "--mem", "1G"]).stderr.contains("warning"));
}

#[test]
fn a_script_without_its_first_line_runs_under_bash_unless_it_is_in_another_language() {
    let cluster = Cluster::with_cpus(1);
    cluster.write("job.sh", "[[ a < b ]] && echo yes");
    assert_eq!(cluster.ok(&["run", "job.sh"]), "yes\n");
    cluster.write("fit.R", "print(1)");
    cluster.call(&["submit", "fit.R"]).fails(2, &["-- Rscript fit.R"]);
    cluster.write("steps.toml", "[steps.a]");
    cluster.call(&["submit", "steps.toml"]).fails(2, &["dunlin flow"]);
    cluster.write("main.sh", "#!/bin/sh\ncat \"${0%/*}/beside\"");
    cluster.call(&["run", "main.sh"]).fails(1, &[]);
    assert!(cluster.ok(&["why", "last"]).contains("runs from a copy"));
}

#[test]
fn a_command_that_cannot_start_says_what_to_change() {
    let cluster = Cluster::with_cpus(1);
    cluster.write("sim", "#!/bin/sh");
    for (command, hint) in [("./sim", "chmod +x"), ("sim", "./ before"), ("sim 1", "quotes"), ("smi", "not on PATH")] {
        cluster.call(&["run", "--", command]).fails(1, &[hint]);
    }
    cluster.call(&["run", "--cwd", "nowhere", "--", "printenv", "PWD"]).fails(1, &["--cwd"]);
    std::fs::create_dir(cluster.path("here")).unwrap();
    cluster.ok(&["retry", "last", "--cwd", "here"]);
    cluster.ok(&["wait", "last"]);
    assert!(cluster.ok(&["logs", "last"]).ends_with("/here\n"));
}

#[test]
fn a_fix_for_one_row_does_not_become_the_result_of_all() {
    let cluster = Cluster::with_cpus(1);
    cluster.write("x.csv", "x\n1\n2\n3\n");
    cluster.ok(&["submit", "--each-row", "x.csv", "--", "false", "{x}"]);
    cluster.call(&["wait", "1"]).fails(1, &["`dunlin why 1`"]);
    cluster.call(&["logs", "1.2"]).fails(0, &["--stderr"]);
    cluster.write("x.csv", "x\n4\n5\n6\n");
    cluster.call(&["retry", "1.1", "--", "echo", "1"]).fails(1, &["other tasks too"]);
    cluster.call(&["retry", "1", "--", "echo", "{x}"]).fails(0, &["x.csv has changed"]);
    cluster.ok(&["wait", "1"]);
    assert_eq!(cluster.ok(&["logs", "1"]), "1\n2\n3\n");
}

#[test]
fn rows_that_would_share_a_file_need_consent() {
    let cluster = Cluster::with_cpus(1);
    cluster.write("x.csv", "x\n1\n2\n1\n");
    let sweep = |more: &[&str]| {
        cluster.call(&[&["run", "--each-row", "x.csv", "--stdout", "{x}.out"], more, &["--", "echo", "{x}"]].concat())
    };
    sweep(&[]).fails(2, &["rows 1 and 3", "--append"]);
    sweep(&["--append"]).ok();
    assert_eq!(cluster.read("1.out"), "1\n1\n");
    let in_folders = ["submit", "--each-row", "x.csv", "--cwd", "{x}"];
    cluster.call(&[&in_folders[..], &["--stdout", "out", "--", "true"]].concat()).fails(2, &["--append"]);
    cluster.ok(&[&in_folders[..], &["--hold", "--", "true"]].concat());
    cluster.call(&["edit", "last", "--cwd", "."]).fails(1, &["comes from the rows"]);
    cluster
        .call(&["run", "--each-row", "x.csv", "--stderr", "{x}.{job}", "--", "false"])
        .fails(1, &["all tasks append"]);
    assert!(cluster.ok(&["why", "last"]).contains("see 1.3"));
}

#[test]
fn an_edit_of_a_range_passes_over_what_has_started() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&[], UNTIL_GO);
    cluster.await_count("1", "running", 1);
    cluster.submit(&["--name", "second"], "true");
    cluster.call(&["edit", "1-2", "--mem", "1G"]).fails(0, &["1 of those jobs had started", "edited: 1 job"]);
    assert_eq!(cluster.sql("SELECT mem FROM jobs ORDER BY id"), json!([{"mem": 0}, {"mem": 1 << 30}]));
    assert_eq!(cluster.json(&["jobs", "--name", "second"]).as_array().unwrap().len(), 1);
    cluster.ok(&["cancel", "2"]);
    assert_eq!(cluster.json(&["jobs", "--since", "1h"])[0]["id"], 2);
    cluster.call(&["submit", "--after", "2", "--", "true"]).fails(0, &["can no longer be met"]);
}

#[test]
fn a_wait_that_would_never_end_says_so() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&["--hold"], "true");
    let mut terminal = Terminal::start(cluster.command(&["wait", "--all"]));
    terminal.expect("job 1 cannot start by itself (held)");
    cluster.ok(&["release", "1"]);
    assert_eq!(terminal.finish(), Some(0));
}

#[test]
fn a_file_with_a_token_is_private() {
    let cluster = Cluster::without_nodes(&[]);
    Process::start(cluster.program("sh").args(["-c", "umask 022; dunlin token node > token"])).finish().ok();
    assert_eq!(cluster.path("token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
