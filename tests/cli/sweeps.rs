//! `--each-line`, `--each-row`, `--dry-run` and `--max-failures`.

use crate::common::*;

#[test]
fn a_line_is_one_argument_and_never_code() {
    let cluster = Cluster::with_cpus(2);
    let lines = "a b\r\n\r\n$(touch made); 'x\r\n{} {task}\r\n";
    cluster.write("list", [b"\xef\xbb\xbf", lines.as_bytes(), b"\xff"].concat());
    let code = r#"printf '%s|%s|%s|%s\n' $# "$1" "$DUNLIN_ITEM" "$COPY""#;
    let submit = [
        "submit",
        "--each-line",
        "list",
        "--keep-braces",
        "--env",
        "COPY={}",
        "--",
        "sh",
        "-c",
        code,
        "sh",
        "<{}>${}{x}",
    ];
    cluster.ok(&submit);
    cluster.ok(&["wait", "1"]);
    for (task, line) in [&b"a b"[..], b"$(touch made); 'x", b"{} {task}", b"\xff"].into_iter().enumerate() {
        let expected = [b"1|<", line, b">${}{x}|", line, b"|", line, b"\n"].concat();
        assert_eq!(cluster.call(&["logs", &format!("1.{}", task + 1)]).stdout, expected);
    }
    assert!(!cluster.path("made").exists());
    cluster.assert_task("1.1", json!({"item": "a b", "row": null}));
    assert!(cluster.ok(&["tasks", "1.1"]).ends_with("a b\n"));

    for command in [
        &["sh", "-c", "echo {}"][..],
        &["timeout", "5", "/bin/bash", "-euo", "pipefail", "-c", "--", "echo {}"],
        &["env", "A=1", "bash", "-lc", "echo '{}'"],
        &["python3.11", "-c", "print('{}')"],
        &["ssh", "host", "echo", "{}"],
        &["bash", "--rcfile", "/dev/null", "-c", "echo {}"],
        &["python3", "-X", "utf8", "-c", "{}"],
        &["R", "-e", "{}"],
        &["timeout", "5", "flock", "lock", "--command", "echo {}"],
    ] {
        cluster.call(&[&["submit", "--each-line", "list", "--"], command].concat()).fails(2, &["\"$DUNLIN_ITEM\""]);
    }
    for command in [
        &["gzip", "-c", "{}"][..],
        &["rsync", "-e", "ssh", "{}", "there"],
        &["sh", "-c", "echo $1", "sh", "{}"],
        &["bash", "tool.sh", "-c", "{}"],
        &["python", "-u", "tool.py", "-c", "{}"],
    ] {
        cluster.ok(&[&["submit", "--dry-run", "--each-line", "list", "--"], command].concat());
    }
}

#[test]
fn a_table_as_people_save_it_gives_the_same_tasks() {
    let cluster = Cluster::unstarted();
    let dry_run = |table: &[u8]| {
        cluster.write("t.csv", table);
        cluster.call(&["submit", "--dry-run", "--each-row", "t.csv", "--", "fit", "{sample id}", "{dose}", "{print}"])
    };
    for table in [
        "sample id,dose\na b,\"1,5\"\nc,2\n",
        "\u{feff}Sample ID,DOSE\r\n\"a b\",\"1,5\"\r\n\r\n,\r\n c , 2 ,",
        "sample_id;dose\ra b;1,5\rc;2\r",
        "Trial 7, second batch\n\nsample id\tdose\na b\t1,5\nc\t2\n",
        "Trial 7;;\n;;\n;dose;sample id\n0;1,5;a b\n1;2;c\n",
        "sep=;\nsample id;dose\na b;1,5\nc;2\n",
    ] {
        assert_eq!(dry_run(table.as_bytes()).ok(), "fit 'a b' '1,5' '{print}'\nfit c 2 '{print}'\n", "{table:?}");
    }
    cluster.write("t.csv", ",dose\n0,\"1\"\" \"\"\"\n1,2\"\n");
    assert_eq!(
        cluster.shell("dunlin submit --dry-run --each-row t.csv -- fit {dose}").ok(),
        "fit '1\" \"'\nfit '2\"'\n"
    );
    for (table, phrase) in [
        (&b"sample id,dose\na,1\n\nb,1,5\n"[..], "line 4: it has 3 cells"),
        (b"sample id,dose\na,1\nb\n", "line 3: it has 1 cells"),
        (b"sample id,dose\na\nb,1\nc,2\n", "line 1 has several cells"),
        (b"sample id,dose\na,\"1\nb,2\n", "line 2: a quote is not closed"),
        (b"sample id,dose\n\"a,1\nb,2\n\"c\",3\n", "line 2: a quote is not closed"),
        (b"sample id,dose\na, \"1\"\n", "line 2: a space stands before a quote"),
        (b"sample id,dose\na,1\nsample id,dose\n", "line 3: it repeats the header"),
        (b"sample id,dose,Dose\na,1,2\n", "two columns are named"),
        (b"made by,hand\nsample id,dose\na,1\n", "columns are on line 2"),
        (b"dose\n1,5\n2,5\n", "columns are on line 1"),
        (b"sample id,dose\n,mg\na,1\n", "line 2: it looks like units"),
        (b"sample id,dose\na,1\nTotal,1\n", "line 3: it looks like a total"),
        (b"1,2\n3,4\n", "needs a header"),
        (b"dose,x;dose\n1,2;3\n", "more than one of comma"),
        (b"sample id,dose\n\xe9,1\n", "line 2 is not UTF-8"),
        (b"d\0o\0", "UTF-16 without its mark"),
        (b"sample id,dose\n", "no rows"),
        (b"", "no rows"),
    ] {
        dry_run(table).fails(2, &["t.csv", phrase]);
    }
}

#[test]
fn cells_expand_in_paths_and_a_shared_file_is_not_emptied() {
    let cluster = Cluster::with_cpus(1);
    let elsewhere = cluster.path("far away");
    cluster.shell("mkdir near 'far away'").ok();
    cluster.write("t.csv", format!("Name,dir,group\na,near,g\nb,{},g\nc,near,g\nd,near,g\n", elsewhere.display()));
    let shared = cluster.path("g.err");
    let options = ["--each-row", "t.csv", "--array", "1-2,4", "--cwd", "{dir}", "--stdout", "{name}.out", "--stderr"];
    let code = "echo $DUNLIN_COL_name $DUNLIN_COL_NAME; echo $DUNLIN_TASK_ID >&2; test -e ../fixed";
    cluster.run(&[&options[..], &[shared.to_str().unwrap()]].concat(), code).fails(1, &["3 failed"]);
    cluster.kill_server();
    cluster.start_server();
    cluster.write("fixed", "");
    cluster.ok(&["retry", "1"]);
    cluster.ok(&["wait", "1"]);
    assert_eq!(
        ["near/a.out", "far away/b.out", "near/d.out"].map(|file| cluster.read(file)),
        ["a a\n", "b b\n", "d d\n"]
    );
    assert_eq!(cluster.read("g.err"), "1\n2\n4\n".repeat(2));
    cluster.assert_task("1.4", json!({"row": {"Name": "d", "dir": "near", "group": "g"}}));
    for array in ["0-2", "4-5"] {
        cluster.call(&["submit", "--each-row", "t.csv", "--array", array, "--", "true"]).fails(2, &["from 1 to 4"]);
    }
}

#[test]
fn each_prefetched_task_gets_its_own_row_across_a_restart() {
    let cluster = Cluster::with_cpus(2);
    cluster.add_node("other", &["--cpus", "2"]);
    cluster.shell("seq 10001 20000 | dunlin submit --each-line - --array 2-10000:4 -- echo {}").ok();
    until("some have run", || cluster.count("1", "succeeded") > 100);
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["wait", "1"]);
    cluster.shell("dunlin logs 1 | cmp - <(seq 10002 4 20000)").ok();
}

#[test]
fn many_rows_cost_the_server_no_memory() {
    let cluster = Cluster::simulating(1, 64, &[]);
    let sweep =
        |rows: u32| cluster.shell(&format!("seq -f %0200g {rows} | dunlin run --each-line - -- true {{}}")).ok();
    sweep(40_000);
    let before = peak_mib(cluster.server_pid());
    sweep(300_000);
    assert!(peak_mib(cluster.server_pid()) < before + 30, "the rows are 57 MiB");
    assert_eq!(cluster.stored("SELECT count(*) FROM sweep_rows"), 340_000);
}

#[test]
fn rows_that_no_job_has_are_deleted() {
    let cluster = Cluster::with_cpus(1);
    let submit = |rows: u32, options: &str| {
        cluster.shell(&format!("seq {rows} | dunlin submit --each-line - --array 1 {options} -- true"))
    };
    assert_eq!([(); 2].map(|()| submit(2500, "--key k").ok()), ["1\n", "1\n"]);
    submit(2501, "--key k").fails(1, &["different submit"]);
    submit(2500, "--after 9").fails(1, &["no job 9"]);
    let rows = || cluster.stored("SELECT count(*) FROM sweep_rows") + cluster.stored("SELECT count(*) FROM sweeps");
    until("only the job's rows are left", || rows() == 2501);
    cluster.ok(&["wait", "1"]);
    cluster.ok(&["prune", "1"]);
    until("those are gone too", || rows() == 0);
}

#[test]
fn max_failures_cancels_what_has_not_started() {
    let cluster = Cluster::with_cpus(1);
    let code = "test $DUNLIN_TASK_ID -le 2 -o -e fixed";
    cluster.run(&["--array", "1-1000000", "--max-failures", "3"], code).fails(1, &["failed"]);
    assert_eq!(cluster.count("1", "succeeded"), 2);
    assert!(cluster.ok(&["why", "1"]).contains("--max-failures of 3"));
    // A node goes on with the tasks that it has, until the news has been to the server and back.
    assert!(cluster.count("1", "failed") >= 3 && cluster.count("1", "cancelled") > 990_000);
    cluster.write("fixed", "");
    cluster.ok(&["retry", "1.1-50"]);
    cluster.ok(&["wait", "1.1-50"]);
}

#[test]
fn each_row_has_its_own_memory_and_one_that_fits_nowhere_holds_up_no_other() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.add_node("n1", &["--cpus", "4", "--mem", "1G"]);
    cluster.write("rows.csv", "name,mb\na,5000\nb,600\nc,300\nd,600\ne,100\n");
    let submitted = cluster.call(&["submit", "--each-row", "rows.csv", "--mem", "{mb}M", "--", "sh", "-c", UNTIL_GO]);
    submitted.fails(0, &["needs 4.9G"]);
    cluster.await_count("1", "running", 1);
    cluster.write("go", "");
    cluster.ok(&["wait", "1.2-5"]);
    let used =
        cluster.sql("SELECT group_concat(mem >> 20) AS used FROM (SELECT mem FROM attempts ORDER BY task_index)");
    assert_eq!((&used[0]["used"], cluster.reason("1")), (&json!("600,300,600,100"), json!("no-node")));

    cluster.shell("rm go; printf '500M\\n300M\\n200M\\n100M\\n' > sizes").ok();
    cluster.submit(&["--each-line", "sizes", "--mem", "{}"], UNTIL_GO);
    cluster.await_count("2", "running", 3);
    cluster.kill_server();
    cluster.start_server();
    cluster.await_node("n1", "up");
    assert_eq!(
        (cluster.json(&["node", "n1"])["mem_used"].clone(), cluster.count("2", "waiting")),
        (json!(1000 << 20), 1)
    );
    cluster.shell("dunlin cancel 2; dunlin wait 2; touch go; dunlin retry 2 --mem 250M && dunlin wait 2").ok();
    let used = cluster.sql("SELECT group_concat(mem >> 20) AS used FROM tasks WHERE job_id = 2");
    assert_eq!(used[0]["used"], "500,300,250,250");
    cluster.call(&["submit", "--each-row", "rows.csv", "--mem", "{mb}", "--", "true"]).fails(2, &["'5000' in row 1"]);
    cluster.call(&["submit", "--mem", "{mb}M", "--", "true"]).fails(2, &["--each-row"]);
}

#[test]
fn only_a_task_that_runs_out_of_memory_gets_more_and_no_more_than_a_node_has() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.add_node("n1", &["--cpus", "1", "--mem", "300M"]);
    cluster.write("sizes", "1\n90\n400\n");
    let code = "{ head -c ${DUNLIN_ITEM}M /dev/zero; sleep 0.6; } | tail -n 1 > /dev/null";
    cluster
        .run(&["--each-line", "sizes", "--mem", "32M", "--retry-mem", "2x"], code)
        .fails(1, &["1.3", "out of memory"]);
    let last = cluster.sql("SELECT attempts, mem >> 20 AS mem FROM tasks");
    assert_eq!(last, json!([{"attempts": 1, "mem": 32}, {"attempts": 3, "mem": 128}, {"attempts": 4, "mem": 256}]));
    cluster.run(&["--retry-mem", "2x"], "true").fails(2, &["--mem"]);
    cluster.run(&["--mem", "1M", "--retry-mem", "1x"], "true").fails(2, &["1.1x"]);
}

#[test]
fn a_job_can_succeed_despite_a_few_failures() {
    let cluster = Cluster::with_cpus(2);
    let run =
        |allowed| cluster.run(&["--array", "1-5", "--allow-failures", allowed], "[ $DUNLIN_TASK_ID -gt 2 -o -e go ]");
    run("1").fails(1, &["2 failed"]);
    run("2").fails(0, &["2 tasks failed"]);
    assert_eq!(
        cluster.sql("SELECT state, failed FROM jobs WHERE id = 2"),
        json!([{"state": "succeeded", "failed": 2}])
    );
    cluster.run(&["--after", "2"], "true").ok();
    cluster.run(&["--after", "1"], "true").fails(1, &["dependency"]);
    cluster.call(&["wait", "2.1"]).fails(1, &[]);
    cluster.shell("touch go; dunlin retry 2 && dunlin wait 2").ok();
    assert_eq!(cluster.count("2", "succeeded"), 5);
}

#[test]
fn an_open_job_takes_tasks_until_it_is_closed() {
    let cluster = Cluster::with_cpus(2);
    cluster.submit(
        &["--open"],
        "echo $DUNLIN_TASK_ID; [ $DUNLIN_TASK_ID != 1 ] || dunlin add $DUNLIN_JOB_ID --array 10-12 >&2",
    );
    let after = cluster.submit(&["--after", "1"], "true");
    cluster.ok(&["wait", "1.0"]);
    cluster.kill_server();
    cluster.start_server();
    assert_eq!([cluster.reason("1"), cluster.reason(&after)], ["open", "dependency"]);
    cluster.call(&["wait", "1", "--timeout", "0s"]).fails(124, &[]);
    assert_eq!(cluster.ok(&["add", "1"]), "1.1\n");
    cluster.await_count("1", "succeeded", 5);
    cluster.call(&["add", "1", "--array", "5"]).fails(1, &["last, which is 12"]);
    cluster.ok(&["close", "1"]);
    cluster.ok(&["wait", "1", &after]);
    assert_eq!(cluster.ok(&["logs", "1"]), "0\n1\n10\n11\n12\n");
    cluster.call(&["add", "1"]).fails(1, &["not open"]);

    cluster.shell("printf 'a,b\\n1,2\\n' | dunlin submit --open --each-row - -- echo {a}{b}").ok();
    assert_eq!(cluster.shell("printf 'B;A\\r\\n4;3\\r\\n6;5\\r\\n' | dunlin add 3 --each-row -").ok(), "3.2-3\n");
    cluster.shell("printf 'a,c\\n1,2\\n' | dunlin add 3 --each-row -").fails(2, &["a, b"]);
    cluster.call(&["add", "3"]).fails(1, &["is a sweep"]);
    cluster.ok(&["wait", "3.1-3"]);
    cluster.ok(&["cancel", "3"]);
    assert_eq!(
        (cluster.ok(&["logs", "3"]).as_str(), &cluster.json(&["job", "3"])["state"]),
        ("12\n34\n56\n", &json!("cancelled"))
    );
    cluster.run(&["--after", "3"], "true").fails(1, &["dependency"]);

    let held = cluster.submit(&["--open", "--hold"], "true");
    for (action, state) in [("add", "held"), ("release", "succeeded"), ("hold", "succeeded")] {
        cluster.ok(&[action, &held]);
        cluster.await_count(&held, state, 2);
    }
    cluster.ok(&["add", &held]);
    assert_eq!(cluster.count(&held, "held"), 1);
}
