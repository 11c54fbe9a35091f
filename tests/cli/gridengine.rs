//! Grid Engine's commands, where tests/compatibility cannot compare them with the real ones.

use crate::common::*;

#[test]
fn slots_spread_over_nodes_unless_they_share_memory() {
    let cluster = Cluster::with_cpus(2).speaking("gridengine");
    cluster.add_node("n2", &["--cpus", "2", "--mem", "8G"]);
    cluster.write("job.sh", "#$ -cwd -j y -o out\r\n#$\t-pe mpi 4 -l h_vmem=1G \r\nsort $PE_HOSTFILE; echo $NSLOTS $NHOSTS\r\nqrsh -inherit n2 echo '$DUNLIN_NODE'\r\n");
    cluster.shell("qsub -sync y job.sh").ok();
    assert_eq!(cluster.read("out"), "n1 2 all.q@n1 UNDEFINED\nn2 2 all.q@n2 UNDEFINED\n4 2\nn2\n");
    assert_eq!(cluster.json(&["job", "1"])["mem"], 2u64 << 30);
    cluster.shell("qsub -pe smp 4 job.sh").fails(0, &["no node can ever fit"]);
}

#[test]
fn a_task_follows_its_counterpart_however_that_ends() {
    let cluster = Cluster::with_cpus(4).speaking("gridengine");
    cluster.write("first.sh", format!("[ $SGE_TASK_ID = 1 ] && exit 1; {UNTIL_GO}"));
    cluster.shell("qsub -cwd -t 1-2 first.sh; qsub -cwd -t 1-2 -hold_jid_ad first.sh -b y true").ok();
    cluster.await_count("2", "succeeded", 1);
    assert_eq!(cluster.of_tasks("2", "state"), json!(["succeeded", "waiting"]));
    cluster.shell("touch go; dunlin wait 2").ok();
}

#[test]
fn a_job_that_asked_for_notice_gets_it_before_it_is_deleted() {
    let cluster = Cluster::with_cpus(1).speaking("gridengine");
    cluster.write("job.sh", format!("#$ -notify -cwd\ntrap 'touch warned' USR2; touch began; {UNTIL_GO}"));
    cluster.shell("qsub job.sh").ok();
    until("it runs", || cluster.path("began").exists() && cluster.count("1", "running") == 1);
    cluster.shell("qdel 1").ok();
    until("it has heard", || cluster.path("warned").exists() && cluster.count("1", "cancelled") == 1);
}

#[test]
fn mistakes_are_named_and_qping_gives_the_findings() {
    let cluster = Cluster::with_cpus(1).speaking("gridengine");
    cluster.write("job.sh", "#$HOME/old\ntrue\n#$ -ckpt often\n");
    cluster.shell("qsub job.sh").fails(2, &["job.sh:3: -ckpt is not supported"]);
    cluster.shell("qsub -l h_cpu=5 -b y true").fails(1, &["-l h_cpu is not supported"]);
    assert!(cluster.shell("qping -info head 6444 qmaster 1").ok().ends_with("info:                     OK\n"));
    cluster.shell("qsub -l h_vmem=99G -N 'a<b' -b y true; qdel -u ' '").fails(1, &["name a job"]);
    assert!(
        String::from_utf8_lossy(&cluster.shell("qping -info").fails(1, &[]).stdout)
            .contains("jobs that can never run: 1")
    );
    assert!(cluster.shell("qstat -xml").ok().contains("<JB_name>a&lt;b</JB_name>"));
}

#[test]
fn only_what_is_meant_is_deleted_wished_for_or_waited_for() {
    let cluster = Cluster::with_cpus(1).speaking("gridengine");
    cluster.write("job.sh", "#$ -e ~/err -l H_RT=60 -soft -l nice\ntrue");
    cluster.shell("qsub -h -t 1-3 job.sh; qsub -h -l h_vmem=1G job.sh; qsub -hold_jid '1 2' job.sh").ok();
    let job = cluster.json(&["job", "2"]);
    assert_eq!(
        json!([job["mem"], job["time_limit_seconds"], cluster.json(&["job", "3"])["after"].as_array().unwrap().len()]),
        json!([1 << 30, 60.0, 2])
    );
    ["1 -t ''", "-u root -t 1", "1 -t 2 2 -t 1"]
        .iter()
        .for_each(|words| drop(cluster.shell(&format!("qdel {words}")).fails(1, &["-t"])));
    assert_eq!(cluster.count("1", "held"), 3);
    cluster.shell("qrls 1 2; dunlin wait 3; test -e err").ok();
    cluster.write("job.sh", "\n#$ -l h_rt=soon\n");
    cluster.shell("qsub job.sh").fails(1, &["job.sh:2", "soon"]);
}
