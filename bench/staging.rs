//! Staging beside `cp`, on one file system.

use std::path::Path;

use rand::Rng;

use crate::Workload;
use crate::cluster::{Cluster, System, command, timed};
use crate::report::{Goal, Report, interleaved};

pub const WORKLOADS: &[Workload] = &[("staging", staging)];

#[derive(Clone, Copy)]
enum Way {
    In,
    Out,
    Copy,
    SyncedCopy,
}

/// New content each time, so that nothing is found in a cache.
fn fill(folder: &Path, files: usize, bytes: usize) {
    let _ = std::fs::remove_dir_all(folder);
    let mut content = vec![0; bytes];
    for number in 0..files {
        let part = folder.join((number % 50).to_string());
        rand::rng().fill_bytes(&mut content);
        std::fs::create_dir_all(&part)
            .and_then(|()| std::fs::write(part.join(number.to_string()), &content))
            .expect("it is written");
    }
}

fn staging(report: &mut Report) {
    let cluster = Cluster::with_slots(System::Dunlin, 1);
    let (source, copy) = (cluster.path("source"), cluster.path("copy"));
    let path = source.to_str().expect("a plain path");
    for (name, files, bytes) in [("a file of 1 GiB", 1, 1 << 30), ("5,000 files of 16 KiB", 5000, 16 << 10)] {
        let times = interleaved(&[Way::In, Way::Out, Way::Copy, Way::SyncedCopy], 3, |way| {
            let _ = std::fs::remove_dir_all(&copy);
            fill(&source, files, bytes);
            timed(command("sync").args(["-f", path]));
            [match way {
                // The task moves the files out of its scratch folder, since `cp` is not timed removing them either.
                Way::In => timed(cluster.run(&["--stage-in", path], &["mv", "source"]).arg(&copy)),
                Way::Out => timed(
                    cluster.run(&["--stage-out", "copy"], &["ln", "-s", path, "copy"]).current_dir(cluster.path("")),
                ),
                Way::Copy => timed(command("cp").args(["-r", path]).arg(&copy)),
                Way::SyncedCopy => {
                    timed(command("sh").args(["-c", "cp -r \"$0\" \"$1\" && sync -f \"$1\"", path]).arg(&copy))
                }
            }]
        });
        for (at, way) in ["in", "out"].into_iter().enumerate() {
            report.row(
                &format!("staging {name} {way}, ms"),
                times[at][0],
                ("`cp`", Some(times[2][0])),
                Goal::AtMost(2.0),
            );
            report.row("the same", times[at][0], ("`cp` and `sync`", Some(times[3][0])), Goal::None);
        }
    }
}
