//! What users of HTCondor, Grid Engine and TORQUE complain of, in their own commands.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Workload;
use crate::cluster::{Cluster, System, command, timed};
use crate::report::{Goal, Report, interleaved, median, quantile, worst};

pub const WORKLOADS: &[Workload] =
    &[("condor-rm", mass_removal), ("condor-starts", starts), ("qrsh", qrsh), ("qstat", polling)];

fn speaking(system: &str, options: &[&str]) -> Cluster {
    let cluster = Cluster::start(System::Dunlin, options);
    cluster.speak(system);
    cluster
}

fn line(cluster: &Cluster, line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = cluster.shim(words.next().expect("a command"));
    command.args(words).current_dir(cluster.path(""));
    command
}

fn write(cluster: &Cluster, name: &str, text: &str) {
    std::fs::write(cluster.path(name), text).expect("the file is written");
}

fn times(count: usize, mut command: impl FnMut() -> Command) -> Vec<f64> {
    (0..count).map(|_| timed(&mut command())).collect()
}

fn mass_removal(report: &mut Report) {
    for (log, with) in [("", ""), ("log = many.log\n", ", with a log")] {
        let rounds = interleaved(&[()], 3, |()| {
            let mut cluster = speaking("condor", &[]);
            cluster.add_nodes(1, 4);
            write(&cluster, "many.sub", &format!("executable = /bin/sleep\narguments = 1000\n{log}queue 1000"));
            write(&cluster, "one.sub", "executable = /bin/sleep\narguments = 1000\nbatch_name = meanwhile\nqueue");
            let submit = median(&times(300, || line(&cluster, "condor_submit many.sub")));
            let (idle, is_over) = (median(&times(50, || line(&cluster, "condor_q"))), AtomicBool::new(false));
            std::thread::scope(|scope| {
                let polling = scope.spawn(|| {
                    let mut all = vec![timed(&mut line(&cluster, "condor_q"))];
                    while !is_over.load(Ordering::Relaxed) {
                        all.push(timed(&mut line(&cluster, "condor_q")));
                    }
                    worst(&all)
                });
                let removal = timed(&mut line(&cluster, "condor_rm -all"));
                let shown =
                    timed(&mut line(&cluster, "condor_submit one.sub")) + timed(&mut line(&cluster, "condor_q"));
                assert!(
                    cluster
                        .output(&mut line(&cluster, "condor_q"))
                        .is_some_and(|listing| listing.contains("meanwhile"))
                );
                // The log is still being written.
                std::thread::sleep(std::time::Duration::from_secs(2));
                is_over.store(true, Ordering::Relaxed);
                [submit, removal, shown, idle, polling.join().expect("the polling ends")]
            })
        });
        let [submit, removal, shown, idle, slowest] = rounds[0];
        report.figure(&format!("`condor_submit` of `queue 1000`{with}, median ms"), submit);
        report.figure(&format!("`condor_rm` of 300 such{with}, ms"), removal);
        report.figure("a submit right after it, and the `condor_q` that shows it, ms", shown);
        report.row(
            "the slowest `condor_q` during it and for 2 s after, ms",
            slowest,
            ("before, median", Some(idle)),
            Goal::AtMost(3.0),
        );
    }
}

/// The log has whole seconds, so this also times when its events appear.
fn starts(report: &mut Report) {
    let mut cluster = speaking("condor", &[]);
    cluster.add_nodes(50, 1);
    write(&cluster, "ten.sub", "executable = /bin/sleep\narguments = 10\nlog = ten.log\nqueue 10");
    let (began, log) = (std::time::Instant::now(), || std::fs::read_to_string(cluster.path("ten.log")).expect("a log"));
    timed(&mut line(&cluster, "condor_submit ten.sub"));
    while log().lines().filter(|line| line.starts_with("001 ")).count() < 10 {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    report.row(
        "ten jobs on 50 idle nodes: from `condor_submit` to the last 001 in the log, ms",
        crate::cluster::millis(began),
        ("a second", Some(1000.0)),
        Goal::AtMost(1.0),
    );
    timed(&mut line(&cluster, "condor_wait ten.log"));
}

struct GridEngine(tempfile::TempDir);

impl GridEngine {
    fn start() -> Option<Self> {
        let is_there = Path::new("/usr/lib/gridengine/sge_qmaster").exists() && crate::shared::is_root("Grid Engine");
        let cell = is_there.then(|| Self(tempfile::tempdir().expect("a temporary folder")))?;
        timed(cell.script("up").args(["1", "4"]));
        Some(cell)
    }

    fn script(&self, action: &str) -> Command {
        let mut script = command(concat!(env!("CARGO_MANIFEST_DIR"), "/bench/peers/gridengine"));
        script.arg(action).arg(self.0.path());
        script
    }

    fn line(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = command(Path::new("/usr/lib/gridengine").join(words.next().expect("a command")));
        command
            .env("SGE_ROOT", self.0.path().join("root"))
            .envs([("SGE_QMASTER_PORT", "16444"), ("SGE_EXECD_PORT", "16445")])
            .args(words);
        command
    }
}

impl Drop for GridEngine {
    fn drop(&mut self) {
        let _ = self.script("down").status();
    }
}

/// The arrays wait for whole nodes, which a long task on each keeps from them.
fn qrsh(report: &mut Report) {
    let cluster_with = |arrays: usize| {
        let mut cluster = speaking("gridengine", &[]);
        cluster.add_nodes(100, 4);
        if arrays > 0 {
            timed(&mut line(&cluster, "qsub -cwd -o /dev/null -j y -t 1-100 -pe smp 3 -b y sleep 1000"));
            crate::cluster::wait_until("each node is busy", || {
                cluster.number("SELECT count(*) FROM tasks WHERE state = 'running'") == 100.0
            });
            times(arrays, || line(&cluster, "qsub -t 1-1000 -pe smp 2 -b y true"));
        }
        median(&times(100, || line(&cluster, "qrsh true")))
    };
    let (idle, loaded) = (cluster_with(0), cluster_with(400));
    let real = GridEngine::start().map(|cell| {
        timed(&mut cell.line("qsub -o /dev/null -j y -pe smp 3 -b y sleep 1000"));
        times(400, || cell.line("qsub -t 1-1000 -pe smp 2 -b y true"));
        median(&times(20, || cell.line("qrsh -now n true")))
    });
    let workload = "`qrsh true` with 100 nodes and 400 waiting arrays, median ms";
    report.row(workload, loaded, ("idle", Some(idle)), Goal::AtMost(2.0));
    report.row(workload, loaded, ("Grid Engine, on one host", real), Goal::AtMost(0.01));
}

fn polling(report: &mut Report) {
    let mut cluster = speaking("torque", &[]);
    cluster.add_nodes(10, 4);
    write(&cluster, "job.sh", "#!/bin/sh\nexec sleep 1000\n");
    times(2000, || line(&cluster, "qsub -o /dev/null -j oe job.sh"));
    for call in ["qstat", "qstat 1000", "pbsnodes -a"] {
        let all = times(if call == "qstat 1000" { 500 } else { 2500 }, || line(&cluster, call));
        report.row(
            &format!("`{call}` with 2,000 jobs: the slowest of {}, ms", all.len()),
            worst(&all),
            ("median", Some(quantile(&all, 0.5))),
            Goal::AtMost(20.0),
        );
    }
}
