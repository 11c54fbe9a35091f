//! Real MPI, at 32 ranks on 8 nodes.

use crate::common::*;
use crate::confinement::Freezer;

/// One at a time, since ranks spin while they wait for each other.
fn with_program(compiler: &str) -> (Cluster, std::sync::MutexGuard<'static, ()>) {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let turn = dunlin::model::locked(&TURN);
    let cluster = Cluster::without_nodes(&["--shards", "3"]);
    (1..=8).for_each(|number| cluster.add_node(&format!("n{number}"), &["--cpus", "4"]));
    cluster.write("mpi.c", include_str!("../fixtures/mpi.c"));
    // Whoever tries these fails.
    cluster
        .shell(&format!("{compiler} -o mpi mpi.c && mkdir bin && ln -s /bin/false bin/ssh && ln -s /bin/false bin/rsh"))
        .ok();
    (cluster, turn)
}

fn run(cluster: &Cluster, code: &str) -> Ended {
    let code = format!("export PATH=$PWD/bin:$PATH OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1; {code}");
    let ended = cluster.run(&["--nodes", "8", "--cpus", "4"], &code);
    assert_eq!(cluster.sql("SELECT sum(cpus_used) AS used FROM nodes")[0]["used"], 0);
    ended
}

#[track_caller]
fn assert_all_ranks_met(output: String) {
    let mut lines: Vec<&str> = output.lines().filter(|line| line.contains(" of ")).collect();
    lines.sort_by_key(|line| line.split(' ').next().unwrap().parse::<u32>().unwrap());
    let expected =
        (0..32).map(|rank| format!("{rank} of 32 on n{}: sum 496, after {}", rank / 4 + 1, (rank + 31) % 32));
    assert_eq!(lines, expected.collect::<Vec<_>>());
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_starts_directly_and_through_its_mpirun() {
    let (cluster, _turn) = with_program("mpicc.mpich");
    assert_all_ranks_met(run(&cluster, "dunlin exec ./mpi").ok());
    assert_all_ranks_met(run(&cluster, "mpirun.mpich ./mpi").ok());
    run(&cluster, "dunlin exec ./mpi 13").fails(137, &["rank 13 on n4 was killed by signal 9"]);
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_starts_through_its_mpirun_and_never_as_lone_ranks() {
    let (cluster, _turn) = with_program("mpicc.openmpi");
    assert_all_ranks_met(run(&cluster, "mpirun.openmpi ./mpi").ok());
    run(&cluster, "mpirun.openmpi ./mpi 13").fails(137, &["rank 13", "n4"]);
    let direct = run(&cluster, "dunlin exec -n 2 ./mpi");
    assert!(direct.code != 0 && direct.stdout.is_empty(), "{direct:?}");
}

#[test]
#[ignore = "needs Open MPI 5, in the prefix that OPEN_MPI_5 names"]
fn open_mpi_5_fails_under_exec_and_srun_with_the_remedy() {
    let prefix = std::env::var("OPEN_MPI_5").expect("OPEN_MPI_5 names its prefix");
    let (cluster, _turn) = with_program(&format!("OMPI_CC=cc {prefix}/bin/mpicc"));
    let cluster = cluster.speaking("slurm");
    for launch in ["dunlin run --cpus 2 -- dunlin exec ./mpi", "srun -n 2 ./mpi"] {
        let direct = cluster.shell(launch);
        assert!(direct.code != 0 && direct.stdout.is_empty() && direct.stderr.contains("mpirun"), "{direct:?}");
    }
    // These nodes are one host, which confuses the collectives that go by hosts.
    let mpirun = format!("{prefix}/bin/mpirun --mca coll ^han --mca btl_tcp_if_include lo ./mpi");
    assert_all_ranks_met(run(&cluster, &mpirun).ok());
}

#[test]
#[ignore = "needs root and the cgroup v1 freezer"]
fn a_rank_that_hangs_unkillably_is_named_and_costs_only_its_own_node() {
    let cluster = Cluster::without_nodes(&[]);
    (1..=3).for_each(|number| cluster.add_node(&format!("n{number}"), &["--cpus", "1"]));
    cluster.submit(
        &["--nodes", "3"],
        &format!("dunlin exec sh -c '[ $DUNLIN_RANK != 1 ] || {{ echo $$ > pid; exec sleep 1000; }}; {UNTIL_GO}'"),
    );
    let _frozen = Freezer::holding(cluster.pids("pid", 1)[0]);
    cluster.write("go", "");
    cluster.call(&["wait", "1"]).fails(1, &["exit code 1"]);
    assert!(cluster.call(&["logs", "1", "--stderr"]).stdout.starts_with(b"error: rank 1 on n2 hangs in the kernel"));
    let nodes = cluster.sql("SELECT cpus_used + stuck_tasks AS taken FROM nodes ORDER BY name");
    assert_eq!(nodes, json!([{"taken": 0}, {"taken": 2}, {"taken": 0}]));
}
