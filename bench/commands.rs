//! Every command, of every front end, on a large cluster beside a small one.

use std::process::Stdio;

use crate::Workload;
use crate::cluster::{Cluster, millis, timed};
use crate::crowds::filled;
use crate::report::{Goal, Report, interleaved};

pub const WORKLOADS: &[Workload] = &[("commands", commands)];

/// What they print is as long on either cluster. Job 1 has finished, HELD is held, and `;` parts calls that undo each other.
const BOUNDED: &str = "\
submit --hold -- true; cancel last
run --require cpus==1 -- true
wait 1
job 1
job HELD
job BIG
tasks 1
tasks BIG --state running --ids
tasks BIG --state failed
why HELD
why BIG
logs 1
logs BIG.1
release HELD; hold HELD
cancel HELD; retry HELD; hold HELD
requeue BIG.1
edit HELD --priority 1
signal BIG.2 CONT
shares
usage
limits
partitions
sql SELECT*FROM(jobs)WHERE(id=1)
sql SELECT(count(*))FROM(attempts)WHERE(job_id=1)
prune --older-than 1000d
status
nodes
node sim-0
drain sim-0; resume sim-0
token list
pool list
servers
slurm/sbatch --hold --wrap true; cancel last
slurm/squeue -j HELD
slurm/squeue -t running -j BIG_1
slurm/sacct -j 1
slurm/sinfo
slurm/sinfo -N
slurm/sshare
slurm/scontrol show job HELD
slurm/scontrol show node sim-0
slurm/scontrol release HELD; slurm/scontrol hold HELD
condor/condor_q HELD
condor/condor_q HELD -long
condor/condor_history 1
condor/condor_status
condor/condor_release HELD; condor/condor_hold HELD
gridengine/qsub -h -b y true; cancel last
gridengine/qstat -j HELD
gridengine/qacct -j 1
gridengine/qhost
gridengine/qrls HELD; gridengine/qhold HELD
torque/qstat HELD
torque/qstat -f HELD
torque/pbsnodes -a
pbspro/qstat -x -f -F json 1";

/// What they print or look through grows with the cluster.
const LISTINGS: &str = "\
jobs --state running
jobs --user nobody
slurm/scancel --name nothing
slurm/sacct -s R
slurm/sacct -s F
condor/condor_history -limit 10
torque/qstat -B
torque/qstat -Q
jobs
jobs --json
jobs --all
tasks BIG
events
slurm/squeue
slurm/sacct -X -S now
condor/condor_q
condor/condor_q -af ClusterId ProcId
gridengine/qstat
gridengine/qstat -xml
torque/qstat";

struct Subject {
    cluster: Cluster,
    held: usize,
    big: usize,
}

impl Subject {
    fn new(history: usize, live: usize) -> Self {
        let mut cluster = filled(history, live);
        cluster.simulate("spare", 1, &["--cpus", "1", "--mem", "1M"]);
        for system in ["slurm", "condor", "gridengine", "torque", "pbspro"] {
            timed(cluster.command(&["shims", system]).arg(cluster.path("shims").join(system)));
        }
        let big = cluster.number("SELECT max(id) FROM jobs") as usize;
        timed(&mut cluster.submit(&["--hold", "--cpus", "8", "--array", "1-10"], &["true"]));
        Self { cluster, held: big + 1, big }
    }

    /// Returns the milliseconds that it took, and the lines that it printed.
    fn call(&self, line: &str) -> [f64; 2] {
        let line = line.replace("HELD", &self.held.to_string()).replace("BIG", &self.big.to_string());
        let printed = tempfile::tempfile().expect("a temporary file");
        let took = line.split("; ").map(|call| {
            let words = Vec::from_iter(call.split(' '));
            let is_native = !words[0].contains('/');
            let mut command = if is_native { self.cluster.command(&words[..1]) } else { self.cluster.shim(words[0]) };
            timed(command.args(&words[1..]).stdout(Stdio::from(printed.try_clone().expect("a descriptor"))))
        });
        let (took, mut printed) = (took.sum(), std::io::BufReader::new(printed));
        std::io::Seek::rewind(&mut printed).expect("it is a file");
        [took, std::io::BufRead::lines(printed).count() as f64]
    }
}

fn commands(report: &mut Report) {
    let subjects = [Subject::new(10_000, 4000), Subject::new(10_000_000, 1_000_000)];
    for line in BOUNDED.lines() {
        let times = interleaved(&[0, 1], 15, |at| subjects[at].call(line));
        report.row(&format!("`{line}`, ms"), times[1][0], ("small", Some(times[0][0])), Goal::AtMost(2.0));
    }
    // It exits 1 if it has findings, as it may after such a load.
    let examine = |at: usize| {
        let began = std::time::Instant::now();
        assert!(matches!(
            subjects[at].cluster.command(&["doctor"]).status().map(|status| status.code()),
            Ok(Some(0 | 1))
        ));
        [millis(began)]
    };
    let times = interleaved(&[0, 1], 15, examine);
    report.row("`doctor`, ms", times[1][0], ("small", Some(times[0][0])), Goal::AtMost(2.0));
    for line in LISTINGS.lines() {
        let [took, lines] = interleaved(&[1], 3, |at| subjects[at].call(line))[0];
        report.figure(&format!("`{line}`, {lines} lines, ms"), took);
    }
}
