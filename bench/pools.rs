//! Many short tasks through one allocation of Slurm's, from their submit, and so with the wait for that allocation.

use std::time::Instant;

use crate::Workload;
use crate::cluster::{Cluster, millis, systems, timed};
use crate::everyday::per_second;
use crate::report::{Goal, Report};
use crate::slurm::{Slurm, await_empty_queue};

pub const WORKLOADS: &[Workload] = &[("pool", pool)];

const TASKS: u32 = 10_000;
/// Slurm would take minutes for them all.
const SLURMS_TASKS: u32 = 2000;

fn pool(report: &mut Report) {
    let Some(slurm) = Slurm::start(1, 256, &[]) else { return };
    let conf = slurm.folder().join("slurm.conf");
    // A new Slurm takes 3 s longer over its first job, which would fall on whoever goes first.
    timed(slurm.command("sbatch").args(["--wait", "-o", "/dev/null", "--wrap", "true"]));
    let through_allocation = |system| {
        // HyperQueue's server runs `sbatch` with its own environment.
        let cluster = Cluster::start_with(system, &[("SLURM_CONF", conf.as_os_str())]);
        let dunlin = ["pool", "add", "slurm", "--time", "1h", "--max", "1", "--", "-c", "256"];
        let hyperqueue = [
            "alloc",
            "add",
            "slurm",
            "--time-limit",
            "1h",
            "--max-worker-count",
            "1",
            "--no-dry-run",
            "--cpus",
            "256",
            "--",
            "-c",
            "256",
        ];
        timed(cluster.either(&dunlin, &hyperqueue).env("SLURM_CONF", &conf));
        let rate = per_second(TASKS, timed(&mut cluster.run(&["--array", &format!("1-{TASKS}")], &["sleep", "0.1"])));
        drop(cluster);
        timed(slurm.command("scancel").args(["-p", "batch"]));
        await_empty_queue(|| slurm.command("squeue"));
        rate
    };
    let (rates, began) = (Vec::from_iter(systems().into_iter().map(through_allocation)), Instant::now());
    timed(slurm.command("sbatch").args([
        "-o",
        "/dev/null",
        "--array",
        &format!("1-{SLURMS_TASKS}"),
        "--wrap",
        "exec sleep 0.1",
    ]));
    await_empty_queue(|| slurm.command("squeue"));
    let (workload, plain) =
        ("10,000 × 0.1 s through an allocation of 256 CPUs, tasks/s", per_second(SLURMS_TASKS, millis(began)));
    report.row(workload, rates[0], ("plain Slurm", Some(plain)), Goal::AtLeast(10.0));
    report.row("the same", rates[0], ("HyperQueue", rates.get(1).copied()), Goal::AtLeast(2.0));
}
