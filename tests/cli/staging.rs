//! `--stage-in`, `--stage-out`, `--scratch` and `fetch`.

use crate::common::*;

fn left_in(cluster: &Cluster, folder: &str) -> String {
    cluster.shell(&format!("find {folder} -type f ! -name '*.lock' -printf '%P\\n' 2>/dev/null | sort")).ok()
}

#[test]
fn files_and_folders_go_there_and_come_back() {
    let cluster = Cluster::with_cpus(1);
    let long = "x".repeat(200);
    let make = format!(
        "mkdir -p data/deep/empty out; echo a > 'data/a b'; echo b > data/deep/{long}; ln -s 'a b' data/link; : > data/$'\\xff'
         printf '#!/bin/sh\\nls\\n' > tool; chmod +x tool; echo old > out/kept; echo old > out/new"
    );
    cluster.shell(&make).ok();
    let absolute = cluster.path("tool").display().to_string();
    let options =
        ["--stage-in", "./data/", "--stage-in", &absolute, "--stage-out", "out", "--stdout", "logs/{job}.txt"];
    let job = cluster
        .submit(&options, "./tool; [ $PWD = $DUNLIN_SCRATCH ] && mkdir out && cp -r data out && echo new > out/new");
    cluster.shell("cp -rL data sent; rm -r data").ok();
    cluster.ok(&["wait", &job]);
    cluster.shell("diff -r sent out/data").ok();
    assert_eq!(
        [cluster.read("out/kept"), cluster.read("out/new"), cluster.read("logs/1.txt")],
        ["old\n", "new\n", "data\nlogs\ntool\n"]
    );
    assert!(left_in(&cluster, "tmp").lines().all(|file| file.contains("/cache-")));
    until("the server has let go of them", || left_in(&cluster, "cluster/staged").is_empty());
}

#[test]
fn a_node_fetches_the_same_content_once_and_each_task_has_its_own_copy() {
    let cluster = Cluster::with_cpus(4);
    cluster.shell("head -c 3M /dev/urandom > one; cp one two").ok();
    let sum = cluster.shell("cksum < one").ok();
    let inodes = || cluster.shell("find tmp -type f -size +1M -printf '%i\\n'").ok();
    assert_eq!(cluster.run(&["--array", "1-8", "--stage-in", "one"], "cksum < one; : > one").ok(), sum.repeat(8));
    let cached = inodes();
    assert_eq!(cluster.run(&["--stage-in", "two"], "cksum < two").ok(), sum);
    assert_eq!((inodes(), cached.lines().count()), (cached.clone(), 1));
}

#[test]
fn a_large_file_streams_and_waits_on_the_server_for_a_retry() {
    let cluster = Cluster::with_cpus(1);
    cluster.shell("head -c 300M /dev/zero > big; echo end >> big").ok();
    let go = cluster.path("go").display().to_string();
    cluster.run(&["--stage-in", "big", "--stage-out", "back"], &format!("[ -e {go} ] && mv big back")).fails(1, &[]);
    assert!([cluster.server_pid(), cluster.node_pid("n1")].map(peak_mib).iter().all(|peak| *peak < 100));
    cluster.kill_server();
    cluster.start_server();
    drop(cluster.take_node("n1"));
    assert_eq!(left_in(&cluster, "tmp"), "");
    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.shell("touch go; dunlin retry 1 && dunlin wait 1 && cmp big back").ok();
}

#[test]
fn tasks_never_overwrite_each_others_results() {
    let cluster = Cluster::with_cpus(2);
    cluster.write("rows.csv", "name,kind\na,x\nb,x\n");
    let options =
        ["--each-row", "rows.csv", "--stage-out", "{name}.txt", "--stage-out", "{kind}.txt", "--stage-out", "t{task}"];
    let ended = cluster.run(
        &options,
        "for file in $DUNLIN_COL_name.txt x.txt t$DUNLIN_TASK_ID; do echo $DUNLIN_COL_name > $file; done",
    );
    ended.fails(0, &["folder JOB.TASK"]);
    assert_eq!(cluster.shell("cat a.txt b.txt 1.1/x.txt 1.2/x.txt t1 t2").ok(), "a\nb\n".repeat(3));
}

#[test]
fn nothing_is_written_outside_its_target_and_no_result_is_lost() {
    let cluster = Cluster::with_cpus(1);
    for path in ["../up", "/etc/x", "a/../../b"] {
        cluster.run(&["--stage-out", path], "true").fails(2, &["outside the scratch folder"]);
    }
    cluster.run(&["--stage-in", "nothing"], "true").fails(2, &["nothing", "No such file"]);
    cluster
        .shell("mkdir loop; ln -s . loop/again; mkfifo pipe; mkdir -p out elsewhere; ln -s ../elsewhere out/link")
        .ok();
    cluster.run(&["--stage-in", "loop"], "true").fails(1, &["loop/again", "a link to a folder"]);
    cluster.run(&["--stage-in", "pipe"], "true").fails(1, &["neither a file nor a folder"]);
    cluster
        .shell("echo ../escaped | dunlin run --each-line - --stage-out {} -- touch {}")
        .fails(2, &["outside the scratch folder"]);
    cluster
        .shell("printf 'a,b\\n1,\\n' | dunlin run --each-row - --stage-out {b} -- true")
        .fails(2, &["line 2", "an empty cell"]);
    let odd = "mkdir -m 700 some; echo kept > some/z; mkfifo some/pipe; ln -s gone some/link; echo x >> $HOME/attempts";
    cluster
        .run(&["--stage-out", "some", "--retries", "1"], odd)
        .fails(1, &["2 files", "some/link: it is a broken link"]);
    assert_eq!(cluster.shell("cat some/z attempts; stat -c %a some").ok(), "kept\nx\n700\n");
    cluster.run(&["--stage-out", "made", "--stage-out", "forgotten"], "touch made").fails(1, &["left no forgotten"]);
    cluster.run(&["--stage-out", "core", "--stage-out", "forgotten"], "touch core; exit 3").fails(3, &[]);
    assert!(cluster.path("made").exists() && cluster.path("core").exists());

    let job = cluster.submit(&["--stage-out", "out"], "mkdir -p out/link; echo result > out/link/file");
    cluster.call(&["wait", &job]).fails(1, &["link is a link", "dunlin fetch"]);
    assert_eq!(left_in(&cluster, "elsewhere"), "");
    cluster.ok(&["prune", "--output-only", &job]);
    cluster.ok(&["fetch", &job, "--to", "rescued"]);
    assert_eq!(cluster.read("rescued/out/link/file"), "result\n");
    assert!(cluster.call(&["fetch", &job]).stderr.contains("nothing to do"));
}

#[test]
fn results_reach_a_login_node_by_themselves_and_another_host_on_request() {
    let cluster = Cluster::with_cpus(1);
    let remote = format!("unset DUNLIN_DIR; export DUNLIN_TOKEN={}", cluster.ok(&["token", "client"]).trim());
    cluster.shell(&format!("{remote}; dunlin run --stage-out a -- touch a; test -e a")).ok();
    cluster
        .shell(&format!("{remote}; dunlin submit --stage-out b -- touch b; dunlin wait 2; ! test -e b"))
        .fails(0, &["dunlin fetch"]);
    cluster.call(&["job", "2"]).fails(0, &["dunlin fetch 2"]);
    cluster.shell(&format!("{remote}; dunlin fetch 2; test -e b")).ok();

    cluster.add_node("login", &["--cpus", "0"]);
    // Root may use a node only while that runs a task of root's.
    let through = "unset DUNLIN_DIR; export DUNLIN_SOCKET=hosts/nodes/login/socket; dunlin submit --stage-out c --on-end 'cp c d' -- touch c";
    if cluster.shell(through).fails(is_root().into(), &[]).code == 0 {
        cluster.shell("dunlin wait 3; test -e c").ok();
        until("the notice has run", || cluster.path("d").exists());
    }
}

#[test]
fn a_scratch_folder_goes_with_its_task_however_that_ends() {
    let cluster = Cluster::with_cpus(1);
    let code = "mkdir -p $DUNLIN_SCRATCH/a/b; touch $DUNLIN_SCRATCH/a/b/file $TMPDIR/file; chmod 500 $DUNLIN_SCRATCH/a/b; echo $PPID > runner";
    cluster.run(&["--scratch"], code).ok();
    assert_eq!(left_in(&cluster, "tmp"), "");
    for end in ["dunlin cancel last", "kill -9 $(cat runner)"] {
        cluster.write("runner", "");
        cluster.submit(&["--scratch", "--no-rerun"], &format!("{code}; exec sleep 1000"));
        cluster.pids("runner", 1);
        assert_eq!(left_in(&cluster, "tmp").lines().count(), 2);
        cluster.shell(end).ok();
        until("it has gone", || left_in(&cluster, "tmp").is_empty());
    }
    // A job that a task submits must not be left with a TMPDIR that is gone.
    let inner = cluster.run(&["--scratch"], "dunlin submit -- sh -c 'echo ${TMPDIR-none}'").ok();
    assert_eq!(cluster.ok(&["logs", "-f", inner.trim()]), "none\n");
}

#[test]
fn a_file_that_the_task_has_not_changed_never_undoes_an_edit() {
    let cluster = Cluster::with_cpus(1);
    cluster.shell("mkdir work far; cd work; echo 1 | tee code same ../far/data; ln -s ../far link").ok();
    let submit =
        "dunlin submit --hold --stage-in . --stage-out . -- sh -c 'echo 3 1<> same; cat code link/data > result'";
    let read = cluster.shell(&format!(
        "cd work; {submit} >&2; echo 2 > code; dunlin release 1; dunlin wait 1 && cat code same result"
    ));
    assert_eq!(read.ok(), "2\n3\n1\n1\n");
    cluster.run(&["--stage-in", &cluster.path("far/data").display().to_string(), "--stage-out", "data"], "true").ok();
    assert_eq!(cluster.read("data"), "1\n");
}

#[test]
fn what_a_preempted_task_saves_comes_back_and_the_next_attempt_finds_it() {
    let cluster = Cluster::with_cpus(1);
    let ready = cluster.path("ready").display().to_string();
    let code = format!(
        "cat saved 2> /dev/null && exit; trap 'echo step 7 > saved; exit 1' TERM; touch {ready}; sleep 1000 & wait"
    );
    cluster.submit(&["--preemptible", "--stage-out", "saved"], &code);
    until("it can save", || cluster.path("ready").exists());
    cluster.submit(&[], UNTIL_GO);
    until("the checkpoint is back", || cluster.read("saved") == "step 7\n");
    cluster.shell("touch go; dunlin wait 1").ok();
    assert_eq!(cluster.ok(&["logs", "1"]), "step 7\n");
}

#[test]
fn a_link_at_the_target_and_the_times_of_files_are_kept() {
    let cluster = Cluster::with_cpus(1);
    cluster
        .shell("mkdir project d; echo old > project/result; ln -s project/result result; touch d/s.bai d/s.bam lone")
        .ok();
    cluster.shell("touch -d '1 hour ago' d/s.bam; touch -d '2 hours ago' lone").ok();
    let times = "stat -c %y d/s.bai d/s.bam lone";
    let code = format!("{times}; echo new > result; mkdir o; touch -d 2020-01-02 o/a; touch -d 2020-01-01 o/b");
    let options = ["--stage-in", "d", "--stage-in", "lone", "--stage-out", "result", "--stage-out", "o"];
    assert_eq!(cluster.run(&options, &code).ok(), cluster.shell(times).ok());
    assert!(cluster.path("result").is_symlink() && cluster.read("project/result") == "new\n");
    assert_eq!(cluster.shell("date -r o/a +%F; date -r o/b +%F").ok(), "2020-01-02\n2020-01-01\n");
}

#[test]
fn a_checkpoint_keeps_its_links_and_never_undoes_a_later_attempts_results() {
    let cluster = Cluster::with_cpus(1);
    let save =
        "mkdir -p ck/$DUNLIN_ATTEMPT; echo $DUNLIN_ATTEMPT > ck/$DUNLIN_ATTEMPT/w; ln -sfn $DUNLIN_ATTEMPT ck/latest";
    let code = format!(
        "case $DUNLIN_ATTEMPT in 1) {save}; touch $HOME/saved; sleep 1000;; 2) cat ck/latest/w; {save}; exit 1;; 3) mkdir ck;; esac"
    );
    cluster.submit(&["--retries", "1", "--stage-out", "ck"], &code);
    until("it has saved", || cluster.path("saved").exists());
    cluster.shell("dunlin requeue 1 && dunlin wait 1").ok();
    assert_eq!(cluster.ok(&["logs", "1", "--attempt", "2"]), "1\n");
    assert!(cluster.path("ck/latest").is_symlink() && cluster.read("ck/latest/w") == "2\n");
}

#[test]
fn a_link_that_is_in_the_way_keeps_no_other_result_from_coming_and_folders_keep_their_times() {
    let cluster = Cluster::with_cpus(1);
    cluster.shell("mkdir -p out d/index; ln -s ../kept out/x; echo kept > kept; touch d/source d/index/i; touch -d '1 hour ago' d/index").ok();
    let code = "[ d/source -nt d/index ] && mkdir out && echo new | tee out/a out/x out/z";
    cluster.run(&["--stage-in", "d", "--stage-out", "out"], code).fails(1, &["out/x", "it is a link"]);
    assert_eq!(["out/a", "out/z", "kept"].map(|name| cluster.read(name)), ["new\n", "new\n", "kept\n"]);
}
