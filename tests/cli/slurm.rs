//! Slurm's commands. tests/compatibility compares them with the real ones.

use crate::common::*;

fn cluster() -> Cluster {
    Cluster::with_cpus(4).speaking("slurm")
}

#[test]
fn a_listing_by_state_has_just_those_tasks() {
    let cluster = Cluster::with_cpus(1).speaking("slurm");
    cluster.run(&["--array", "1-3"], "exit $((DUNLIN_TASK_ID % 2))").fails(1, &[]);
    cluster.submit(&["--hold"], "true");
    let listed = |states| Process::start(cluster.program("sacct").args(["-nXPo", "JobID", "-s", states])).finish().ok();
    assert_eq!(["F", "CD,PD", "R"].map(listed), ["1_1\n1_3\n", "1_2\n2\n", ""]);
}

#[test]
fn a_job_is_the_same_through_either_door() {
    let cluster = cluster();
    cluster.shell("sbatch -H -a 1-9:2%2 -c 2 --mem 1G -t 1:30 --nice=5 -J both --wrap true; dunlin submit --hold --name own -- true").ok();
    let job = cluster.json(&["job", "1"]);
    let fields =
        ["array", "max_running", "cpus", "mem", "time_limit_seconds", "priority", "name"].map(|name| &job[name]);
    assert_eq!(json!(fields), json!(["1-9:2", 2, 2, 1 << 30, 120.0, -5, "both"]));
    let listing =
        "scancel 10000000003; dunlin cancel 1_5; scancel 2; squeue -h -r -o '%i %A'; sacct -nXP -j 2 -o jobname,state";
    assert_eq!(cluster.shell(listing).ok(), "1_1 10000000001\n1_7 10000000007\n1_9 10000000009\nown|CANCELLED\n");
}

#[test]
fn what_nextflow_sends_gets_the_answers_that_it_parses() {
    let cluster = cluster();
    let directives = [
        "-J nf-align_(1)",
        "-o .command.log",
        "--no-requeue",
        "--signal B:USR2@30",
        "-c 2",
        "-t 01:00:00",
        "--mem 2048M",
    ];
    let body = format!("trap 'echo 143 > .exitcode; exit' TERM\ntouch began\n{UNTIL_GO}");
    cluster.write(".command.run", format!("#!/bin/bash\n#SBATCH {}\n{body}", directives.join("\n#SBATCH ")));
    assert_eq!(cluster.shell("sbatch .command.run 2>&1").ok(), "Submitted batch job 1\n");
    let status = || cluster.shell(&format!("squeue --noheader -o '%i %t' -t all -u {} 2>&1", own_name())).ok();
    until("it runs", || status() == "1 R\n" && cluster.path("began").exists());
    assert_eq!(cluster.shell("scancel 1 2>&1").ok(), "");
    until("it is cancelled", || status() == "1 CA\n");
    assert_eq!(cluster.read(".exitcode"), "143\n");
}

#[test]
fn a_script_as_people_save_it_gives_the_same_job() {
    let cluster = cluster();
    let clean = "#!/bin/sh\n#SBATCH --job-name=saved\n#SBATCH -c 2\necho $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK\n";
    for text in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        clean.replace('\n', " \t\n").replace(" -", "\t-"),
        clean.trim().into(),
        clean.replace("saved\n#SBATCH ", "saved\u{a0}"),
    ] {
        cluster.write("job.sh", &text);
        assert_eq!(cluster.shell("sbatch -QW -o out job.sh && cat out").ok(), "saved 2\n", "{text:?}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_and_submits_nothing() {
    let cluster = cluster();
    cluster.write("job.sh", "#!/bin/sh\n\n#SBATCH --reservation=mine\ntrue\n");
    cluster.shell("sbatch job.sh").fails(255, &["job.sh:3", "--reservation is not supported"]);
    for (options, code, phrase) in [
        ("--tmp 1G", 255, "--tmp"),
        ("-q high", 255, "--qos=high"),
        ("-d after:1", 1, "after"),
        ("-d afterok:9", 1, "9"),
    ] {
        cluster.shell(&format!("sbatch {options} --wrap true")).fails(code, &[phrase]);
    }
    assert_eq!(cluster.json(&["jobs", "--all"]), json!([]));
}

#[test]
fn a_job_can_requeue_itself_when_it_is_warned() {
    let cluster = cluster();
    let script = "#!/bin/bash\n#SBATCH -t 60 --signal=B:USR1@3599 --open-mode=append -o out\necho run $SLURM_RESTART_COUNT\n\
        trap 'scontrol requeue $SLURM_JOB_ID; exit 1' USR1\n[ $SLURM_RESTART_COUNT ] || { sleep 100 & wait; }";
    cluster.write("job.sh", script);
    cluster.shell("sbatch -W job.sh").ok();
    assert_eq!(
        cluster.read("out").lines().filter(|line| line.starts_with("run")).collect::<Vec<_>>(),
        ["run", "run 1"]
    );
}

#[test]
fn partitions_accounts_and_gpus_are_the_clusters_own() {
    let toml = "[partitions.gpu]\nnodes = \"g1\"\nmax_time = \"1h\"\n[accounts.lab]\nusers = [\"USER\"]\n";
    let cluster = Cluster::configured(&toml.replace("USER", &own_name())).speaking("slurm");
    cluster.add_node("g1", &["--cpus", "2", "--gpus", "2", "--label", "fast=yes"]);
    let code = "srun -p gpu -A lab -C fast -t 5 --gres gpu:2 printenv CUDA_VISIBLE_DEVICES SLURM_JOB_ACCOUNT; sinfo -h -o '%P %l %G';
        sacctmgr -nsP list user $(id -un) format=account; sshare -UnP --format Account";
    assert_eq!(cluster.shell(code).ok(), "0,1\nlab\nbatch* infinite gpu:2\ngpu 1:00:00 gpu:2\nlab\nlab\n");
    cluster.shell("sbatch -A other --wrap true").fails(1, &["other"]);
}

#[test]
fn a_huge_array_is_one_line_and_other_programs_are_not_replaced() {
    let cluster = cluster();
    assert_eq!(cluster.shell("sbatch -QH -a 1-900000000 --wrap true; squeue -h -o %i").ok(), "1_[1-900000000]\n");
    cluster.shell("mkdir bin; touch bin/srun; dunlin shims slurm bin").fails(1, &["srun is there already"]);
    assert!(!cluster.path("bin/sbatch").exists());
}

#[test]
fn a_blank_filter_cancels_nothing_and_a_name_that_no_node_has_is_refused() {
    let cluster = cluster();
    cluster.shell("sbatch -H --wrap true").ok();
    for filter in ["-n ' '", "-n ,", "-u ,", "-p ''", "-t ,", "-w ,"] {
        cluster.shell(&format!("scancel {filter}")).fails(1, &["No job identification"]);
    }
    ["-w typo", "--gres typo:1", "-C typo", "-L typo"]
        .iter()
        .for_each(|option| drop(cluster.shell(&format!("sbatch {option} --wrap true")).fails(1, &["unknown", "typo"])));
    assert_eq!(cluster.shell("squeue -h -o %i").ok(), "1\n");
    cluster.shell("sbatch -c 99 --wrap true").fails(0, &["no node can ever fit"]);
}

#[test]
fn a_job_gets_all_memory_its_own_variables_its_input_and_word_of_its_end() {
    let cluster = Cluster::configured("[partitions.main]\ndefault = true\ndefault_mem = \"200M\"\n").speaking("slurm");
    cluster.add_node("n1", &["--cpus", "4", "--mem", "8G", "--gpus", "2"]);
    let code = "echo text > in; SLURM_TMPDIR=/x SLURM_NTASKS=9 sbatch -QW --mem 0 -i in -o out --wrap 'cat; echo $SLURM_MEM_PER_NODE $SLURM_TMPDIR $SLURM_NTASKS'; cat out";
    assert_eq!(cluster.shell(code).ok(), "text\n8192 /x\n");
    let steps = "SLURM_NTASKS=1 srun printenv CUDA_VISIBLE_DEVICES; srun -n1 --gres=none printenv CUDA_VISIBLE_DEVICES; srun -L x true";
    assert_eq!(
        cluster
            .shell(&format!("salloc -Q -n4 --ntasks-per-gpu=2 sh -c '{steps}'"))
            .fails(255, &["--licenses for a step"])
            .stdout,
        b"0,1\n\n"
    );
    cluster.shell("printf '#!/bin/lacking\\n' | sbatch -W -o out").fails(1, &[]);
    assert!(cluster.read("out").contains("DID NOT START: cannot run /bin/lacking"));
}
