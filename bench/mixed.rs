//! A small mixed workload, with real sleeps, on dunlin and on Slurm with backfill.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use crate::Workload;
use crate::cluster::{Cluster, System, timed, wait_until};
use crate::report::{Goal, Report};
use crate::slurm::Slurm;
use crate::workload::{self, Judged, Mix, Planned};

pub const WORKLOADS: &[Workload] = &[("mixed", mixed)];

const MIX: Mix = Mix { nodes: 4, cpus: 8, jobs: 200, users: 1, unit: Duration::from_secs(1) };
/// The quickest that Slurm can be told to react and to backfill.
const SLURM_TUNING: &str = "batch_sched_delay=0,sched_min_interval=2,sched_interval=1,bf_interval=1,bf_resolution=60";

/// `submit` gets a job's CPUs, its time limit in minutes, and its shell code. Slurm's limits are whole minutes, so on both
/// systems each second of a limit is given as a minute.
fn replay(folder: &Path, submit: impl Fn(&str, u64, &str) -> Command) -> Judged {
    let (jobs, began, clock) = (workload::generate(&MIX, 1), Instant::now(), SystemTime::now());
    let mark = |number: usize| folder.join(format!("started-{number}"));
    for (number, Planned { arrives, cpus, length, limit, .. }) in jobs.iter().enumerate() {
        std::thread::sleep(arrives.saturating_sub(began.elapsed()));
        let code = format!(": > '{}'; exec sleep {}", mark(number).display(), length.as_secs());
        timed(&mut submit(&cpus.to_string(), limit.as_secs(), &code));
    }
    wait_until("all have started", || (0..jobs.len()).all(|number| mark(number).exists()));
    let start = |number| {
        mark(number)
            .metadata()
            .and_then(|mark| mark.modified())
            .expect("a time")
            .duration_since(clock)
            .unwrap_or_default()
    };
    workload::judge(&MIX, &jobs, &(0..jobs.len()).map(start).collect::<Vec<_>>())
}

fn mixed(report: &mut Report) {
    let ours = {
        let mut cluster = Cluster::start(System::Dunlin, &[]);
        cluster.add_nodes(MIX.nodes, MIX.cpus as u32);
        replay(&cluster.path(""), |cpus, minutes, code| {
            cluster.submit(&["--cpus", cpus, "--time", &format!("{minutes}m")], &["sh", "-c", code])
        })
    };
    let tuning = [("SLURM_PEER_STOCK", "1"), ("SLURM_PEER_SCHED", SLURM_TUNING)];
    let slurm = Slurm::start(MIX.nodes, MIX.cpus, &tuning).map(|slurm| {
        replay(slurm.folder(), |cpus, minutes, code| {
            let mut sbatch = slurm.command("sbatch");
            sbatch.args(["-o", "/dev/null", "-c", cpus, "-t", &minutes.to_string(), "--wrap", code]);
            sbatch
        })
    });
    let figures = |judged: Judged| [judged.utilisation, judged.mean_wait, judged.narrow_wait, judged.wide_wait];
    for (at, name) in ["utilisation, %", "mean wait, s", "of narrow jobs, s", "of wide jobs, s"].into_iter().enumerate()
    {
        report.row(
            &format!("200 mixed jobs on 4 nodes × 8: {name}"),
            figures(ours)[at],
            ("Slurm", slurm.map(|slurm| figures(slurm)[at])),
            Goal::None,
        );
    }
}
