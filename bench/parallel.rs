//! Starting a shell, and a program of 32 ranks.

use std::process::Command;
use std::time::Duration;

use crate::Workload;
use crate::cluster::{Cluster, System, command, timed};
use crate::everyday::TRUE;
use crate::report::{Goal, Report, interleaved, median};
use crate::slurm::Slurm;

pub const WORKLOADS: &[Workload] = &[("pty", terminal), ("ranks", ranks)];

/// Each call follows a pause, so that the last has been cleared away.
fn median_of(calls: usize, pause: Duration, command: impl Fn() -> Command) -> f64 {
    let call = |_| {
        std::thread::sleep(pause);
        timed(&mut command())
    };
    median(&(0..calls).map(call).collect::<Vec<_>>())
}

fn terminal(report: &mut Report) {
    let cluster = Cluster::with_slots(System::Dunlin, 3);
    let time = |options: &[&str]| [median_of(30, Duration::from_millis(50), || cluster.run(options, TRUE))];
    let idle = interleaved(&[&["--pty"][..], &[]], 3, time);
    report.row("`run --pty -- /bin/true`, median ms", idle[0][0], ("without a terminal", Some(idle[1][0])), Goal::None);
    timed(&mut cluster.submit(&["--array", "1-1000000", "--cpus", "2"], &["sleep", "1"]));
    let [behind] = time(&["--pty"]);
    report.row(
        "the same, behind 1,000,000 tasks that leave one CPU",
        behind,
        ("idle", Some(idle[0][0])),
        Goal::AtMost(1.25),
    );
}

fn ranks(report: &mut Report) {
    let mut cluster = Cluster::start(System::Dunlin, &[]);
    cluster.add_nodes(8, 4);
    let slurm = Slurm::start(8, 4, &[]);
    let program = cluster.path("mpi");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/mpi.c");
    let has_mpi =
        command("mpicc.mpich").arg(source).arg("-o").arg(&program).status().is_ok_and(|status| status.success());
    let mpi = has_mpi.then(|| ("an MPICH program", program.to_str().expect("a plain path"), 2));
    for (name, program, calls) in [("/bin/true", "/bin/true", 10)].into_iter().chain(mpi) {
        let contenders: Vec<Option<&Slurm>> = [None].into_iter().chain(slurm.as_ref().map(Some)).collect();
        let times = interleaved(&contenders, 3, |slurm| {
            let start = || match slurm {
                None => cluster.run(&["--nodes", "8", "--cpus", "4"], &[env!("CARGO_BIN_EXE_dunlin"), "exec", program]),
                Some(slurm) => {
                    let mut srun = slurm.command("srun");
                    srun.args([
                        "-N8",
                        "--ntasks-per-node=4",
                        if program == "/bin/true" { "--mpi=none" } else { "--mpi=pmi2" },
                        program,
                    ]);
                    srun
                }
            };
            [median_of(calls, Duration::from_millis(500), start)]
        });
        let goal = if program == "/bin/true" { Goal::AtMost(0.5) } else { Goal::None };
        report.row(
            &format!("32 ranks of {name} on 8 nodes, median ms"),
            times[0][0],
            ("`srun`", times.get(1).map(|time| time[0])),
            goal,
        );
    }
}
