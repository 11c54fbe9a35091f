//! Three servers: what they cost beside one, and how long the loss of their leader shows.

use crate::Workload;
use crate::cluster::{Cluster, System, timed};
use crate::common::ordeal::{Fault, lose_the_leader};
use crate::common::{self, is_root};
use crate::everyday::per_second;
use crate::report::{Goal, Report, interleaved, median, worst};

pub const WORKLOADS: &[Workload] = &[("servers", servers), ("failover", failover)];

fn servers(report: &mut Report) {
    let figures = interleaved(&[true, false], 5, |has_three| {
        let mut cluster = Cluster::start(System::Dunlin, &[]);
        if has_three {
            cluster.grow();
        }
        cluster.add_nodes(1, 4);
        let rate = per_second(6000, timed(&mut cluster.run(&["--array", "1-6000"], &["/bin/true"])));
        [rate, median(&[(); 50].map(|()| timed(&mut cluster.run(&[], &["/bin/true"]))))]
    });
    report.row(
        "6,000 × /bin/true, 4 slots, three servers, tasks/s",
        figures[0][0],
        ("one", Some(figures[1][0])),
        Goal::AtLeast(0.5),
    );
    report.row("`run -- /bin/true`, three servers, median ms", figures[0][1], ("one", Some(figures[1][1])), Goal::None);
}

fn failover(report: &mut Report) {
    if !is_root() {
        return;
    }
    let outages = lose_the_leader(&common::Cluster::unstarted(), 51);
    for (fault, name) in [
        (Fault::Killed, "killed"),
        (Fault::Unplugged, "unplugged"),
        (Fault::Isolated, "cut off from the other servers"),
    ] {
        let seconds =
            Vec::from_iter(outages.iter().filter(|(one, _)| *one == fault).map(|(_, outage)| outage.as_secs_f64()));

        report.row(
            &format!("the leader {name} 17 times: until a new job has run, worst s"),
            worst(&seconds),
            ("limit", Some(3.0)),
            Goal::AtMost(1.0),
        );
        report.row("the same, median s", median(&seconds), ("limit", Some(3.0)), Goal::None);
    }
}
