//! Captured output and output files.

use crate::common::*;

#[test]
fn large_binary_output_arrives_whole() {
    let cluster = Cluster::with_cpus(2);
    let bytes: Vec<u8> = (0..20_000_000u64).map(|at| (at * at / 7) as u8).collect();
    cluster.write("blob", &bytes);
    assert!(cluster.run(&[], "cat blob").stdout == bytes);
    cluster.run(&["--array", "1-2", "--stdout", "none"], "cat blob >&2").fails(0, &[]);
    cluster.kill_server();
    cluster.start_server();
    assert!(cluster.call(&["logs", "1"]).stdout == bytes);
    assert!(cluster.call(&["logs", "2", "--stderr"]).stdout == [&bytes[..], &bytes].concat());
}

#[test]
fn logs_come_in_index_order_and_can_be_narrowed() {
    let cluster = Cluster::with_cpus(4);
    let code = "sleep 0.0$((4 - DUNLIN_TASK_ID)); seq -f $DUNLIN_TASK_ID.%g 3; echo err$DUNLIN_TASK_ID >&2; [ $DUNLIN_TASK_ID != 2 ]";
    cluster.run(&["--array", "1-3"], code);
    let all = cluster.call(&["logs", "1"]).fails(0, &["1 of 3 tasks have not succeeded"]);
    assert_eq!(all.ok(), "1.1\n1.2\n1.3\n2.1\n2.2\n2.3\n3.1\n3.2\n3.3\n");
    assert_eq!(cluster.ok(&["logs", "1.2-3", "--tail", "1"]), "2.3\n3.3\n");
    assert_eq!(cluster.ok(&["logs", "1", "--stderr", "--state", "failed"]), "err2\n");
    assert_eq!(cluster.call(&["logs", "1.1"]).stderr, "");
}

#[test]
fn tail_counts_lines_across_chunks() {
    let cluster = Cluster::with_cpus(1);
    let all = cluster.run(&[], "seq 500000; printf last").ok();
    for lines in [0, 1, 2, 300_000, 600_000] {
        let expected: String = all.split_inclusive('\n').skip(500_001usize.saturating_sub(lines)).collect();
        assert!(cluster.ok(&["logs", "1", "--tail", &lines.to_string()]) == expected, "{lines} lines");
    }
}

#[test]
fn follow_prints_what_is_there_and_what_comes() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&[], &format!("printf early; {UNTIL_GO}; echo late"));
    until("the first output is stored", || cluster.ok(&["logs", "1"]) == "early");
    let follower = cluster.spawn(&["logs", "-f", "1"]);
    until("it is shown", || follower.stdout() == "early");
    cluster.write("go", "");
    assert_eq!(follower.finish().ok(), "earlylate\n");
}

#[test]
fn output_files_expand_and_their_folders_are_made() {
    let cluster = Cluster::with_cpus(2);
    let options = ["--array", "4-5", "--stdout", "logs/{job}/{task}.{attempt}.{x}", "--stderr", "none"];
    assert_eq!(cluster.run(&options, "echo $DUNLIN_TASK_ID; echo gone >&2").ok(), "");
    assert_eq!([cluster.read("logs/1/4.1.{x}"), cluster.read("logs/1/5.1.{x}")], ["4\n", "5\n"]);
    cluster.call(&["logs", "1"]).fails(0, &["logs/{job}"]);
}

#[test]
fn writers_that_share_a_file_lose_nothing() {
    let cluster = Cluster::with_cpus(4);
    cluster.write("both", "stale\n");
    cluster.run(&["--stdout", "both", "--stderr", "both"], "echo 1; echo 2 >&2; echo 3").ok();
    assert_eq!(cluster.read("both"), "1\n2\n3\n");
    cluster.run(&["--array", "1-50", "--stdout", "shared"], "echo $DUNLIN_TASK_ID").ok();
    assert_each_once(&cluster.read("shared"), 1..=50);
}

#[test]
fn device_paths_mean_the_tasks_own_streams() {
    let cluster = Cluster::with_cpus(1);
    let lock = cluster.read("hosts/nodes/n1/lock");
    let streams = |options: &[&str]| {
        let ended = cluster.run(options, "echo out; echo err >&2");
        (ended.stderr.clone(), ended.ok())
    };
    assert_eq!(streams(&["--stdout", "/dev/stdout"]), ("err\n".into(), "out\n".into()));
    assert_eq!(streams(&["--stdout", "/dev/stderr"]), ("out\nerr\n".into(), String::new()));
    assert_eq!(streams(&["--stderr", "/dev/stdout"]), (String::new(), "out\nerr\n".into()));
    assert_eq!(streams(&["--stdout", "/proc/self/fd/1"]), ("err\n".into(), String::new()));
    assert_eq!(cluster.read("hosts/nodes/n1/lock"), lock);
}
