//! The same Slurm commands, sent to dunlin and to a Slurm that is tuned for short jobs.

use std::path::Path;
use std::process::Command;

use crate::Workload;
use crate::cluster::{Cluster, System, timed};
use crate::report::{Goal, Report, interleaved, median};
use crate::slurm::{Slurm, await_empty_queue};

pub const WORKLOADS: &[Workload] = &[("sbatch-array", array), ("slurm-commands", commands)];

const TASKS: u32 = 1500;
const LONG_QUEUE: usize = 5000;

#[derive(Clone, Copy)]
enum Side<'a> {
    Dunlin(&'a Cluster),
    Slurm(&'a Slurm),
}

impl Side<'_> {
    fn command(self, folder: &Path, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = match self {
            Self::Dunlin(cluster) => cluster.shim(program),
            Self::Slurm(slurm) => slurm.command(program),
        };
        command.args(arguments.split_whitespace()).current_dir(folder);
        command
    }
}

fn beside(nodes: usize, cpus: u32, settings: &[(&str, &str)], measure: impl FnOnce(&[Side], &Path)) {
    let (mut cluster, slurm) = (Cluster::start(System::Dunlin, &[]), Slurm::start(nodes, cpus.into(), settings));
    cluster.add_nodes(nodes, cpus);
    cluster.speak("slurm");
    std::fs::write(cluster.path("empty.sh"), "#!/bin/sh\n").expect("the script is written");
    measure(
        &Vec::from_iter([Side::Dunlin(&cluster)].into_iter().chain(slurm.as_ref().map(Side::Slurm))),
        &cluster.path(""),
    );
}

/// Until `squeue` is empty, because Slurm's `--wait` looks only every few seconds.
fn array(report: &mut Report) {
    beside(4, 64, &[], |sides, folder| {
        let rates = interleaved(sides, 3, |side| {
            let began = std::time::Instant::now();
            timed(&mut side.command(folder, &format!("sbatch --array 1-{TASKS} -o /dev/null empty.sh")));
            await_empty_queue(|| side.command(folder, "squeue"));
            [f64::from(TASKS) / began.elapsed().as_secs_f64()]
        });
        let slurm = ("Slurm", rates.get(1).map(|rate| rate[0]));
        report.row(
            "`sbatch` array of 1,500 empty scripts on 256 slots, tasks/s",
            rates[0][0],
            slurm,
            Goal::AtLeast(20.0),
        );
    });
}

fn commands(report: &mut Report) {
    beside(1, 4, &[("SLURM_PEER_ACCT", "1")], |sides, folder| {
        let mut compare = |line: &str, queue: &str, calls: usize, most: f64| {
            let times = interleaved(sides, 3, |side| {
                [median(&Vec::from_iter((0..calls).map(|_| timed(&mut side.command(folder, line)))))]
            });
            let slurm = ("Slurm", times.get(1).map(|time| time[0]));
            report.row(&format!("`{line}`{queue}, median ms"), times[0][0], slurm, Goal::AtMost(most));
        };
        compare("srun true", "", 20, 0.25);
        for queue in [", 60 jobs queued", ", 5,000 jobs queued"] {
            // These are not held, so that both schedulers have them to think about, and Slurm's database gets them.
            let submit = "sbatch --begin now+1day empty.sh";
            for side in sides.iter().filter(|_| queue.contains("5,000")) {
                (120..LONG_QUEUE).for_each(|_| _ = timed(&mut side.command(folder, submit)));
            }
            compare(submit, queue, 20, 0.5);
            std::thread::sleep(std::time::Duration::from_secs(8));
            for line in ["squeue", "squeue --name empty.sh -t running", "sacct -E now+2days", "sacct -j 1"] {
                compare(line, queue, 10, 0.5);
            }
        }
    });
}
