//! A task for each line of a file.

use crate::Workload;
use crate::cluster::{Cluster, System, command, systems, timed};
use crate::everyday::{TRUE, beside_hyperqueue, per_second};
use crate::report::{Goal, Report, interleaved};

pub const WORKLOADS: &[Workload] = &[("sweep", sweep)];

const LINES: u32 = 100_000;
/// GNU parallel keeps no queue, so a shorter list gives its rate.
const LINES_FOR_PARALLEL: u32 = 10_000;

fn sweep(report: &mut Report) {
    let list = |lines: u32| {
        let file = tempfile::NamedTempFile::new().expect("a temporary file");
        let text: String = (0..lines).map(|line| format!("samples/batch {}/{line}.fastq\n", line % 97)).collect();
        std::fs::write(&file, text).expect("the list is written");
        file
    };
    let long = list(LINES);
    let results = interleaved(&systems(), 1, |system| {
        // HyperQueue passes the line in a variable. With just one argument, GNU's `true` would load its locale.
        let task = if system == System::Dunlin { &["/bin/true", "--", "{}"] } else { TRUE };
        let options = ["--each-line", long.path().to_str().expect("a plain path")];
        [per_second(LINES, timed(&mut Cluster::with_slots(system, 4).run(&options, task)))]
    });
    beside_hyperqueue(report, &results, [("100,000 lines × /bin/true, tasks/s", Goal::AtLeast(2.0))]);
    let parallel = command("parallel").arg("--version").status().is_ok().then(|| {
        let short = list(LINES_FOR_PARALLEL);
        per_second(
            LINES_FOR_PARALLEL,
            timed(command("parallel").args(["-j4", "/bin/true", "--", "::::"]).arg(short.path())),
        )
    });
    report.row("the same", results[0][0], ("GNU parallel", parallel), Goal::AtLeast(5.0));
}
