//! Jobs that depend on each other: a flow beside HyperQueue's job file.

use std::fmt::Write;

use crate::Workload;
use crate::cluster::{Cluster, System, systems, timed};
use crate::everyday::{beside_hyperqueue, per_second};
use crate::report::{Goal, Report, interleaved};

pub const WORKLOADS: &[Workload] = &[("chain", chain), ("fan", fan)];

fn chain(report: &mut Report) {
    let results = interleaved(&systems(), 3, |system| [rate(&Cluster::with_slots(system, 4), &[1; 1000])]);
    beside_hyperqueue(report, &results, [("a chain of 1,000 × /bin/true, tasks/s", Goal::AtLeast(2.0))]);
}

fn fan(report: &mut Report) {
    let layers: Vec<u32> = [1, 999].repeat(100);
    let results = interleaved(&systems(), 1, |system| [rate(&Cluster::with_slots(system, 4), &layers)]);
    let workload = "100,000 × /bin/true that fan out to 999 and in to 1, tasks/s";
    beside_hyperqueue(report, &results, [(workload, Goal::AtLeast(2.0))]);
}

/// Each layer has this many tasks, each of which waits for the whole layer before it.
pub fn rate(cluster: &Cluster, layers: &[u32]) -> f64 {
    let (mut text, mut before) = (String::new(), 0..0);
    for (layer, &tasks) in layers.iter().enumerate() {
        let own = before.end..before.end + tasks;
        if cluster.system == System::Dunlin {
            let after = layer.checked_sub(1).map(|parent| format!("after = 's{parent}'")).unwrap_or_default();
            let array = if tasks > 1 { format!("array = '1-{tasks}'") } else { String::new() };
            let _ = writeln!(text, "[steps.s{layer}]\ncommand = ['/bin/true']\n{after}\n{array}");
        } else {
            let rest = format!(
                "command = ['/bin/true']\nstdout = 'none'\nstderr = 'none'\ndeps = {:?}",
                Vec::from_iter(before)
            );
            own.clone().for_each(|id| _ = writeln!(text, "[[task]]\nid = {id}\n{rest}"));
        }
        before = own;
    }
    let file = cluster.path("graph.toml");
    std::fs::write(&file, text).expect("the file is written");
    let submitting = timed(cluster.either(&["flow"], &["job", "submit-file"]).arg(file));
    per_second(before.end, submitting + timed(&mut cluster.either(&["wait", "graph"], &["job", "wait", "last"])))
}
