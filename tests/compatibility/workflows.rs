//! Unmodified workflow tools, each of which checks its results, a failing job and a cancel; and HTCondor's own library.

use std::path::Path;

use crate::common::*;

fn run(system: &str, program: &str, argument: &str) {
    let cluster = Cluster::with_cpus(4).speaking(system);
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compatibility/workflows").join(program);
    let tools = std::env::var_os("PATH").unwrap();
    let tools = std::env::split_paths(&tools).find(|folder| folder.join("snakemake").exists()).expect("snakemake");
    let code = format!("PATH={}:$PATH exec timeout 240 python {} {argument}", tools.display(), program.display());
    let ended = cluster
        .program("bash")
        .args(["-c", &code])
        .env("USER", own_name())
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .output()
        .unwrap();
    let [stdout, stderr] = [&ended.stdout, &ended.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(ended.status.success(), "{stdout}\n{stderr}\n{}", cluster.ok(&["jobs", "--all"]));
    until("nothing is left running", || cluster.json(&["jobs"]) == json!([]));
}

macro_rules! workflows {
    ($($name:ident: $system:literal, $program:literal, $argument:literal;)+) => {
        $(#[test]
        #[ignore = "needs the programs of tests/requirements.txt"]
        fn $name() {
            run($system, $program, $argument);
        })+
    };
}

workflows! {
    snakemake_on_slurm: "slurm", "with_snakemake.py", "slurm";
    submitit_on_slurm: "slurm", "with_submitit.py", "";
    dask_on_slurm: "slurm", "with_dask.py", "SLURMCluster";
    parsl_on_slurm: "slurm", "with_parsl.py", "SlurmProvider";
    dask_on_gridengine: "gridengine", "with_dask.py", "SGECluster";
    dask_on_torque: "torque", "with_dask.py", "PBSCluster";
    dask_on_pbspro: "pbspro", "with_dask.py", "PBSCluster";
    dask_on_condor: "condor", "with_dask.py", "HTCondorCluster";
    parsl_on_gridengine: "gridengine", "with_parsl.py", "GridEngineProvider";
    parsl_on_torque: "torque", "with_parsl.py", "TorqueProvider";
    parsl_on_condor: "condor", "with_parsl.py", "CondorProvider";
    snakemake_on_gridengine: "gridengine", "with_snakemake.py", "gridengine";
    snakemake_on_torque: "torque", "with_snakemake.py", "torque";
    htcondors_bindings_agree: "condor", "with_bindings.py", "";
}
