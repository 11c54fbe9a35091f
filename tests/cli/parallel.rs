//! `--nodes` and `exec`. tests/root has real MPI.

use crate::common::*;

fn with_nodes(count: u32, cpus: u32) -> Cluster {
    let mut cluster = Cluster::unstarted();
    cluster.configure("[server]\nshards = 3\nlease = '3s'\n[agent]\ngrace = '1s'");
    (1..=count).for_each(|number| cluster.add_node(&format!("n{number}"), &["--cpus", &cpus.to_string()]));
    cluster
}

fn sorted(text: String) -> Vec<String> {
    let mut lines: Vec<String> = text.lines().map(Into::into).collect();
    lines.sort();
    lines
}

fn assert_all_free(cluster: &Cluster) {
    assert_eq!(cluster.sql("SELECT sum(cpus_used) AS used FROM nodes")[0]["used"], 0);
}

#[test]
fn ranks_run_on_the_tasks_nodes_with_the_callers_environment() {
    let cluster = with_nodes(3, 2);
    let run = |code: &str| cluster.run(&["--nodes", "3", "--cpus", "2"], code);
    assert_eq!(run("cat $DUNLIN_NODE_FILE").ok(), "n1\nn2\nn3\n");
    assert_eq!(cluster.of_tasks("1", "nodes"), json!([["n1", "n2", "n3"]]));
    let say = "sh -c 'echo $DUNLIN_RANK/$DUNLIN_RANKS $DUNLIN_NODE $DUNLIN_LOCAL_RANK'";
    let all = ["0/6 n1 0", "1/6 n1 1", "2/6 n2 0", "3/6 n2 1", "4/6 n3 0", "5/6 n3 1"];
    assert_eq!(sorted(run(&format!("dunlin exec {say}")).ok()), all);
    assert_eq!(sorted(run(&format!("dunlin exec -n 4 {say}")).ok()), ["0/4 n1 0", "1/4 n1 1", "2/4 n2 0", "3/4 n3 0"]);
    assert_eq!(sorted(run(&format!("dunlin exec -n 2 --per-node 2 {say}")).ok()), ["0/2 n1 0", "1/2 n1 1"]);
    run("dunlin exec -n 7 --per-node 2 true").fails(2, &["need 4 nodes"]);
    let code = "cd $DUNLIN_SCRATCH; echo in | WORD=x dunlin exec --per-node 1 --prefix sh -c 'touch $DUNLIN_NODE; echo $WORD $(cat) *'";
    assert_eq!(sorted(run(code).ok()), ["0: x in n1", "1: x n2", "2: x n3"]);
    assert_eq!(run("$HYDRA_LAUNCHER_EXEC -x n3 echo '$DUNLIN_NODE'").ok(), "n3\n");
    cluster
        .run(&["--nodes", "2"], "$HYDRA_LAUNCHER_EXEC $(printf 'n%s\\n' 1 2 3 | grep -vf $DUNLIN_NODE_FILE) true")
        .fails(1, &["not running on"]);
    cluster.call(&["exec", "true"]).fails(2, &["inside a task"]);
    assert!(
        cluster
            .call(&["submit", "--nodes", "4", "--", "true"])
            .stderr
            .contains("needs 4 nodes with 1 CPU each, and the cluster has 3")
    );
    assert_all_free(&cluster);
}

#[test]
fn ranks_are_bound_to_their_own_cores_where_there_are_enough() {
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count().min(4);
    let cluster = with_nodes(1, cores);
    let lists = |ranks: u32| {
        let code = format!("dunlin exec -n {ranks} grep Cpus_allowed_list /proc/self/status");
        let mut lists = sorted(cluster.run(&["--cpus", &cores.to_string()], &code).ok());
        lists.dedup();
        lists.len() as u32
    };
    assert_eq!([lists(cores), lists(cores + 1)], [cores, 1]);
}

/// Each rank tells the next a word.
const RING: &str = r#"
ask() { echo "$1" >&$PMI_FD; read -r answer <&$PMI_FD; }
ask 'cmd=init pmi_version=1 pmi_subversion=1'
[ "$PMI_RANK" = "$DESERTER" ] && exit
[ "$PMI_RANK" = "$ABORTER" ] && ask 'cmd=abort exitcode=9'
ask "cmd=put kvsname=x key=of-$PMI_RANK value=from-$DUNLIN_NODE"
ask cmd=barrier_in
ask "cmd=get kvsname=x key=of-$(( (PMI_RANK + 1) % PMI_SIZE ))"; word=${answer##*value=}
ask 'cmd=get kvsname=x key=PMI_process_mapping'
echo $PMI_RANK $word ${answer##*value=}
ask cmd=finalize
"#;

#[test]
fn ranks_find_each_other_through_pmi() {
    let cluster = with_nodes(2, 2);
    cluster.write("ring", RING);
    let run = |variable: &str| cluster.run(&["--nodes", "2", "--env", variable], "dunlin exec -n 3 bash ring");
    let expected = ["0 from-n1", "1 from-n2", "2 from-n1"].map(|line| format!("{line} (vector,(0,1,2),(1,1,1))"));
    assert_eq!(sorted(run("NOBODY=1").ok()), expected);
    run("DESERTER=2").fails(1, &["rank 2 on n2 exited without calling MPI_Finalize"]);
    run("ABORTER=1").fails(9, &["rank 1 on n1 called MPI_Abort with code 9"]);
}

#[test]
fn a_rank_that_dies_is_named_and_ends_the_others() {
    let cluster = with_nodes(3, 1);
    let job = cluster
        .submit(&["--nodes", "3"], "dunlin exec sh -c 'trap \"\" TERM; echo $$ > pid-$DUNLIN_RANK; exec sleep 1000'");
    let pids = [0, 1, 2].map(|rank| cluster.pids(&format!("pid-{rank}"), 1)[0]);
    cluster.await_count(&job, "running", 1);
    assert_eq!(cluster.json(&["node", "n3"])["tasks"][0]["job"], 1);
    signal(pids[1], Signal::KILL);
    cluster.call(&["wait", &job]).fails(1, &["137"]);
    assert!(cluster.ok(&["job", &job]).contains("rank 1 on n2 was killed by signal 9"));
    assert_eq!(pids.map(process_state), [None; 3]);
    assert_all_free(&cluster);
    let code = "dunlin exec --wait 1s sh -c '[ $DUNLIN_RANK != 2 ] || sleep 1000'";
    cluster.run(&["--nodes", "3"], code).fails(1, &["rank 2 on n3 has not ended"]);
    cluster.run(&["--nodes", "3"], "dunlin exec nothing").fails(127, &["did not start: cannot run nothing"]);
    let hog = format!("[ $DUNLIN_NODE != n2 ] || {}; {UNTIL_GO}", hog(200));
    cluster.call(&["run", "--nodes", "3", "--mem", "60M", "--", "dunlin", "exec", "sh", "-c", &hog]);
    cluster.assert_task("last", json!({"reason": "out-of-memory", "error": "it ran out of memory on n2"}));
}

#[test]
fn wide_jobs_never_hold_a_part_of_their_nodes() {
    let cluster = with_nodes(3, 1);
    let code = "mkdir lock && dunlin exec true && rmdir lock";
    let jobs: Vec<String> = (0..6).map(|_| cluster.submit(&["--nodes", "2", "--array", "1-3"], code)).collect();
    cluster.ok(&["wait", &format!("1-{}", jobs.len())]);
    let blocker = cluster.submit(&[], UNTIL_GO);
    let wide = cluster.submit(&["--nodes", "3"], "touch wide");
    let later = cluster.submit(&[], "test -e wide");
    until("it has its reservation", || cluster.reason(&wide) == "reserved");
    assert!(cluster.ok(&["why", &wide]).contains("next on 3 nodes"));
    assert_eq!(cluster.sql("SELECT sum(cpus_used) AS used FROM nodes")[0]["used"], 1);
    cluster.write("go", "");
    cluster.ok(&["wait", &blocker, &wide, &later]);
}

#[test]
fn a_parallel_program_outlasts_the_server_and_runs_again_without_a_lost_node() {
    let cluster = with_nodes(2, 1);
    let code = format!("dunlin exec sh -c 'echo $$ >> pids; {UNTIL_GO}; echo $DUNLIN_NODE'");
    let first = cluster.submit(&["--nodes", "2"], &code);
    cluster.pids("pids", 2);
    cluster.kill_server();
    cluster.write("go", "");
    cluster.start_server();
    cluster.ok(&["wait", &first]);
    assert_eq!(sorted(cluster.ok(&["logs", &first])), ["n1", "n2"]);
    cluster.assert_task(&first, json!({"attempts": 1}));

    cluster.shell("rm go pids").ok();
    let second = cluster.submit(&["--nodes", "2"], &code);
    let old = cluster.pids("pids", 2);
    cluster.add_node("n3", &["--cpus", "1"]);
    cluster.take_node("n2").signal(Signal::KILL);
    cluster.pids("pids", 4);
    assert!(old.into_iter().all(|pid| process_state(pid).is_none()));
    cluster.write("go", "");
    cluster.ok(&["wait", &second]);
    assert_eq!(sorted(cluster.ok(&["logs", &second])), ["n1", "n3"]);
    assert_all_free(&cluster);
}

#[test]
fn each_rank_gets_one_sigterm_and_the_whole_grace_period() {
    let cluster = Cluster::without_nodes(&[]);
    ["n1", "n2"].into_iter().for_each(|name| cluster.add_node(name, &["--cpus", "1"]));
    // Longer than the others are given after a rank has failed.
    let saver = "trap 'echo term >> seen' TERM; echo $$ >> pids; sleep 1000 & wait; sleep 3; echo saved >> seen";
    cluster.write("rank", format!("[ $DUNLIN_RANK = 1 ] || {{ echo $$ >> pids; exec sleep 1000; }}; {saver}"));
    cluster.submit(&["--nodes", "2"], "dunlin exec sh rank");
    cluster.pids("pids", 2);
    cluster.shell("dunlin cancel 1; dunlin wait 1").fails(1, &["cancelled"]);
    assert_eq!(cluster.read("seen"), "term\nsaved\n");
    let code = "ulimit -s 4321; umask 027; dunlin exec sh -c '(trap \"\" TERM; sleep 0.4; printf \"$(ulimit -s) $(umask)\") &'";
    assert_eq!(cluster.run(&["--nodes", "2"], code).ok(), "4321 0027\n".repeat(2));
}
