//! HTCondor's commands.

use crate::common::*;

fn cluster() -> Cluster {
    Cluster::with_cpus(4).speaking("condor")
}

/// Submits this, with a log, and waits.
#[track_caller]
fn finish(cluster: &Cluster, text: &str) {
    cluster.write("job.sub", format!("log = job.log\n{text}"));
    let ended = cluster.shell("condor_submit job.sub && condor_wait job.log");
    assert_eq!(ended.stderr, "");
    assert!(ended.ok().ends_with("All jobs done.\n"));
}

/// The codes of one task's events.
fn story(cluster: &Cluster, log: &str, id: &str) -> String {
    let text = cluster.read(log);
    Vec::from_iter(text.lines().filter(|line| line.contains(&format!(" ({id}.000) "))).map(|line| &line[..3])).join(" ")
}

#[test]
fn each_form_of_queue_gives_its_tasks() {
    let cluster = cluster();
    cluster.shell("touch a.dat b.dat; mkdir c.dat; printf '\\xef\\xbb\\xbfx, 1 2\\r\\n\\r\\n#y 3\\r\\n' > list").ok();
    let cases = [
        ("$(Cluster).$(Process)\nqueue 2", "1.0,1.1"),
        ("$(Item) $(Step) $(ItemIndex)\nqueue 2 in (a, b)", "a 0 0,a 1 0,b 0 1,b 1 1"),
        ("$(b)-$(a)\nqueue a,b from list", "1 2-x,3-#y"),
        ("$(a)\nqueue a from (\n  p q\n  # no\n  r\n)", "p q,r"),
        ("$Fn(f)\nqueue f matching files *.dat", "a,b"),
        ("$(Item)\nqueue in [1::2] 0 1 2 3", "1,3"),
        ("$(n)\nqueue n from seq 8 9 |", "8,9"),
        ("$INT(late,%03d)\nn = 1\nlate = $(Process) + 7\nqueue $(n) + 1", "007,008"),
        (
            "first\nqueue\nif defined nothing\n arguments = no\nelif true\n arguments = $(arguments) again\nendif\nqueue",
            "first,first again",
        ),
    ];
    for (text, expected) in cases {
        finish(&cluster, &format!("executable = /bin/echo\noutput = out.$(Process)\narguments = {text}"));
        assert_eq!(cluster.shell("cat out.*; rm out.*").ok().trim().replace('\n', ","), expected, "{text}");
    }
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), cases.len());
}

#[test]
fn a_task_has_its_arguments_environment_folder_and_input() {
    let cluster = cluster();
    cluster.shell("mkdir run0 run1; echo zero > run0/in; echo one > run1/in").ok();
    cluster.write("show.sh", "#!/bin/sh\r\nprintf '[%s]' \"$@\" \"$A\" \"$B\" $OMP_NUM_THREADS ${PWD##*/} $(cat)\r\n");
    let text = "Executable = show.sh\nInitialDir = run$(Process)\nInput = in\nOutput = out\nRequest_Cpus = MY.Cores * 2\n+Cores = 1\n\
        Arguments = \"one 'two words' \"\"q\"\" 'it''s' '' {} \\\n $(Process)\"\nEnvironment = \"A='x y' B=$(DOLLAR)HOME\"\nQueue 2";
    finish(&cluster, &format!("log = ../job.log\n{}", text.replace('\n', " \t\r\n")));
    assert_eq!(cluster.read("run1/out"), "[one][two words][\"q\"][it's][][{}][1][x y][$HOME][2][run1][one]");
    assert!(cluster.read("run0/out").ends_with("[run0][zero]"));
    assert_eq!(cluster.json(&["job", "1"])["array"], "0-1");
}

#[test]
fn files_travel_as_each_task_starts_and_new_ones_come_back() {
    let cluster = cluster();
    cluster.shell("mkdir data kept; echo 0 > data/in0; echo old > data/in1; echo common > shared").ok();
    cluster.write(
        "work.sh",
        "#!/bin/sh\ncat in$1 shared > made$1; echo m > moved; mkdir junk; touch junk/file; ls; echo newer > $2/shared",
    );
    let text = "executable = work.sh\narguments = $(Process) $ENV(HOME)\ntransfer_input_files = data/in$(Process), shared\noutput = kept/out$(Process)\n\
        transfer_output_remaps = \"moved = kept/moved$(Process)\"\nlog = job.log\nhold = true\nmax_materialize = 1\nqueue 2";
    cluster.write("job.sub", text);
    cluster.shell("condor_submit job.sub && echo 1 > data/in1 && condor_release 1 && condor_wait job.log").ok();
    let files = ["made0", "made1", "kept/moved1", "shared", "kept/out1"].map(|name| cluster.read(name));
    assert_eq!(files[..4], ["0\ncommon\n", "1\nnewer\n", "m\n", "newer\n"]);
    assert!(files[4].contains("in1\n") && !files[4].contains("in0"), "{}", files[4]);
    assert_eq!(["junk", "in0", "moved", "_condor_stdout"].map(|name| cluster.path(name).exists()), [false; 4]);
    finish(&cluster, "executable = /bin/true\ntransfer_output_files = lacking\nqueue");
    assert!(
        cluster.read("job.log").contains("Job was aborted.\n\tstaging: cannot stage out: the task left no lacking")
    );
}

#[test]
fn the_log_tells_each_event_once_even_across_a_crash() {
    let cluster = Cluster::with_cpus(1).speaking("condor");
    cluster.write(
        "job.sub",
        format!("executable = /bin/sh\narguments = \"-c '{UNTIL_GO}; exit 3'\"\nlog = job.log\nqueue 3"),
    );
    assert_eq!(cluster.shell("condor_submit job.sub").ok(), "Submitting job(s)...\n3 job(s) submitted to cluster 1.\n");
    assert_eq!(story(&cluster, "job.log", "001.002"), "000");
    let await_story = |id: &str, codes: &str| until(codes, || story(&cluster, "job.log", id) == codes);
    await_story("001.000", "000 001");
    assert_eq!(cluster.shell("condor_hold 1.1; condor_rm 1.2").ok(), "Job 1.1 held\nJob 1.2 marked for removal\n");
    await_story("001.002", "000 009");
    cluster.kill_server();
    cluster.start_server();
    cluster.await_node("n1", "up");
    cluster.shell("condor_hold 1.0").ok();
    await_story("001.000", "000 001 012");
    assert_eq!(cluster.shell("condor_wait -wait 0 job.log").fails(1, &[]).stdout, b"Time expired.\n");
    cluster.shell("touch go; condor_release 1; condor_wait job.log").ok();
    let stories = ["001.000", "001.001", "001.002"].map(|id| story(&cluster, "job.log", id));
    assert_eq!(stories, ["000 001 012 013 001 005", "000 012 013 001 005", "000 009"]);
    assert!(
        cluster
            .read("job.log")
            .contains("Job terminated.\n\t(1) Normal termination (return value 3)\n\t\tUsr 0 00:00:00, Sys")
    );
    assert_eq!(cluster.shell("condor_history -af:j JobStatus ExitCode").ok(), "1.2 3 undefined\n1.1 4 3\n1.0 4 3\n");
    cluster.shell("dunlin retry 1.2; dunlin wait 1").fails(1, &[]);
    await_story("001.002", "000 009 001 005");
}

#[test]
fn listings_show_clusters_jobs_and_ads() {
    let cluster = Cluster::with_cpus(1).speaking("condor");
    cluster.write("job.sub", "executable = /bin/sleep\narguments = 10$(Process)\n+Colour = \"red\"\n+Twice = ProcId * 2\nrequest_memory = 1.5 GB\nqueue 3");
    cluster.shell("condor_submit -terse job.sub -batch-name naps; condor_submit hold=true job.sub").ok();
    cluster.await_count("1", "running", 1);
    let cells = |command: &str, skipped: [usize; 3]| {
        let listing = cluster.shell(command).ok();
        let rows = listing.lines().skip(4).take_while(|line| !line.is_empty());
        Vec::from_iter(rows.map(|row| {
            Vec::from_iter(
                row.split_whitespace().enumerate().filter(|(at, _)| !skipped.contains(at)).map(|(_, cell)| cell),
            )
            .join(" ")
        }))
    };
    assert_eq!(cells("condor_q 1", [0, 2, 3]), ["naps _ 1 2 3 1.0-2"]);
    assert_eq!(
        cells("condor_q -nobatch 1.1 2.2 | sed 's/0+[0-9:]*//'", [1, 2, 3]),
        ["1.1 I 0 0.0 sleep 101", "2.2 H 0 0.0 sleep 102"]
    );
    assert!(cluster.shell("condor_q").ok().contains("6 jobs; 0 completed, 0 removed, 2 idle, 1 running, 3 held"));
    let answers = [
        ("condor_q 1.0 2.1 -af:jr JobStatus", "1.0 2\n2.1 5\n"),
        (
            "condor_q -const 'Twice > 2 && colour == \"RED\"' -af ClusterId Args RequestMemory/2",
            "1 102 768\n2 102 768\n",
        ),
        ("condor_q 1.0 -format '%s@' Colour -format '%s\\n' RemoteHost", "red@slot1@n1\n"),
        ("condor_q 2.0 -l -attributes twice,jobstatus", "JobStatus = 5\nTwice = ProcId * 2\n\n"),
        ("condor_status -af Machine State TotalCpus -constraint 'Memory < TotalMemory'", "n1 Claimed 1\n"),
        ("condor_rm -constraint 'ProcId == 1' > /dev/null; condor_q -af:j", "1.0\n1.2\n2.0\n2.2\n"),
    ];
    answers.into_iter().for_each(|(command, answer)| assert_eq!(cluster.shell(command).ok(), answer, "{command}"));
    let ads: Value = serde_json::from_str(&cluster.shell("condor_q -json 2").ok()).unwrap();
    assert_eq!(
        json!([ads[1]["ProcId"], ads[1]["Twice"], ads[1]["Cmd"]]),
        json!([2, "/Expr(ProcId * 2)/", "/bin/sleep"])
    );
    assert_eq!(cluster.shell("condor_rm -all").ok(), "All jobs have been marked for removal\n");
    cluster.shell("condor_rm 9").fails(1, &["Couldn't find/remove all jobs in cluster 9"]);
}

#[test]
fn requirements_choose_machines_and_the_analysis_says_why_none_fits() {
    let cluster = cluster();
    cluster.add_node("n2", &["--cpus", "1", "--label", "HasDocker=true", "--label", "gen=4"]);
    finish(
        &cluster,
        "executable = /bin/printenv\narguments = DUNLIN_NODE\noutput = out\n+Least = 3\nrequirements = HasDocker && Gen > Least && OpSys == \"LINUX\"\nqueue",
    );
    assert_eq!(cluster.read("out"), "n2\n");
    cluster.write("job.sub", "executable = /bin/true\nrequirements = TARGET.Machine =?= \"n3\"\nperiodic_remove = (RemoteWallClockTime - CumulativeSuspensionTime) > 90\nqueue");
    cluster.shell("condor_submit job.sub").fails(0, &["no node can ever fit"]);
    let analysis = cluster.shell("condor_q -better-analyze 2").ok();
    assert!(analysis.contains("TARGET.Machine =?= \"n3\"") && analysis.contains("2 of 2"), "{analysis}");
    assert_eq!(cluster.json(&["job", "2"])["time_limit_seconds"], 91.0);
}

#[test]
fn a_mistake_names_its_line_and_submits_nothing() {
    let cluster = cluster();
    let cases = [
        ("queue\nthis is wrong", "job.sub:3: this is neither"),
        ("arguments = \"it's\"\nqueue", "job.sub:2: arguments: a single quote"),
        ("request_memory = lots\nqueue", "job.sub:2: request_memory"),
        ("queue\nrequirements = (1\nqueue", "job.sub:3: requirements"),
        ("Universe = docker\nqueue", "job.sub:2: Universe: docker is not supported"),
        ("periodic_remove = MemoryUsage > 5\nqueue", "job.sub:2: periodic_remove"),
        ("transfer_input_files = lacking\nqueue", "lacking does not exist"),
        ("queue x from (\na", "job.sub:2: no line"),
        ("noop_job = $(Item)\nqueue in (false, true)", "noop_job: true is not supported"),
        ("+OnExitRemove = false\nqueue", "+OnExitRemove"),
        ("log = job.sub/$(Cluster)\nqueue", "cannot write to the log"),
        ("include : job.sub", "without end"),
        ("", "no queue statement"),
    ];
    for (text, phrase) in cases {
        cluster.write("job.sub", format!("executable = /bin/true\n{text}"));
        cluster.shell("condor_submit job.sub").fails(1, &[phrase]);
    }
    assert_eq!(cluster.json(&["jobs", "--all"]), json!([]));
    cluster.write("job.sub", "executable = /bin/true\nrequest_cpu = 2\nouptut = x\nhold = true\nqueue 900000000");
    cluster.shell("condor_submit job.sub").fails(1, &["ouptut was unused"]);
    cluster.shell("sed -i /cpu/d job.sub; condor_submit job.sub; condor_q | grep -q '900000000 1.0-899999999'").ok();
}

#[test]
fn a_dag_runs_in_order_with_its_variables_retries_and_scripts() {
    let cluster = cluster();
    cluster.write("step.sh", "#!/bin/sh\n[ $1 = B -a $2 = 0 ] && exit 1\ncat *.txt > all; echo $1 >> all; mv all $1.txt; [ $1 != C ] || exit 7");
    cluster.write("step.sub", "executable = step.sh\narguments = $(JOB) $(RETRY)\ntransfer_input_files = $(inputs)\nshould_transfer_files = YES\nqueue");
    cluster.write("note.sh", "#!/bin/sh\r\necho \"$@\" >> notes\r\n");
    cluster.write("each.sub", "executable = /bin/true\nqueue matching *.txt");
    let dag = "job D step.sub\nJOB A step.sub\nJOB B step.sub\nJOB C step.sub\nVARS B inputs=\"A.txt\"\nVARS C inputs=\"A.txt\"\nVARS D inputs=\"B.txt, C.txt\"\n\
        PARENT A CHILD B C\nParent B C Child D\nRETRY B 2\nSCRIPT PRE A note.sh before $JOB\nSCRIPT POST C note.sh after $RETURN\n";
    cluster.write("x.dag", dag.replace('\n', "\r\n"));
    let reply = cluster.shell("condor_submit_dag x.dag && condor_wait x.dag.dagman.log").ok();
    assert!(reply.contains("1 job(s) submitted to cluster 7."), "{reply}");
    assert_eq!([cluster.read("D.txt"), cluster.read("notes")], ["A\nB\nA\nC\nD\n", "before A\nafter 7\n"]);
    assert!(cluster.read("x.dag.dagman.log").contains("(return value 0)"));
    cluster.shell("condor_submit_dag x.dag").fails(1, &["-force"]);

    cluster.write("y.dag", "JOB C step.sub\nJOB E step.sub\nPARENT C CHILD E");
    cluster.shell("condor_submit_dag y.dag && condor_wait y.dag.dagman.log").ok();
    assert!(cluster.read("y.dag.dagman.log").contains("(return value 1)") && !cluster.path("E.txt").exists());
    for (text, phrase) in [
        ("PARENT A CHILD A", "A after A"),
        ("JOB B lacking.sub", "z.dag:2: cannot read"),
        ("JOB B each.sub\nPARENT A CHILD B", "each.sub:2: items from files"),
        ("SPLICE S x.dag", "z.dag:2: SPLICE"),
    ] {
        cluster.write("z.dag", format!("JOB A step.sub\n{text}"));
        cluster.shell("condor_submit_dag z.dag").fails(1, &[phrase]);
    }
    cluster.write("z.dag", "JOB A step.sub\nVARS A hold=\"true\"");
    assert!(
        cluster
            .shell("condor_submit_dag z.dag && ! condor_submit_dag -f z.dag && condor_rm 12")
            .ok()
            .ends_with("cluster 12 have been marked for removal\n")
    );
    until("its node has gone too", || cluster.json(&["jobs"]) == json!([]));
}

#[test]
fn a_log_that_is_gone_holds_up_no_other_and_a_failure_can_spare_old_results() {
    let cluster = cluster();
    cluster.write("job.sub", format!("shell = {UNTIL_GO}\nlog = run$(Cluster).$(Process)/log\nqueue 2"));
    cluster
        .shell("condor_submit job.sub && rm -r run1.0 && touch go && condor_wait run1.1/log && test ! -e run1.0")
        .ok();
    cluster.write("result", "good");
    finish(
        &cluster,
        "shell = echo partial | tee result; exit 1\noutput = out\ntransfer_output_files = result\nwhen_to_transfer_output = ON_SUCCESS\nqueue",
    );
    assert_eq!([cluster.read("result"), cluster.read("out")], ["good", "partial\n"]);
}
