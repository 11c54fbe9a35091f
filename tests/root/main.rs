//! Tests that need root or an outside program: `cargo test --test root -- --ignored`.

#[path = "../common/mod.rs"]
mod common;

mod browser;
mod confinement;
mod dashboard;
mod disks;
mod doctor;
mod hosts;
mod monitoring;
mod mpi;
mod packages;
mod trust;
mod users;

use common::*;

/// The tests' binary, in a folder that every user and every host can reach.
fn open_cluster() -> Cluster {
    let mut cluster = Cluster::unstarted();
    cluster.shell(&format!("chmod 755 . && cp {BINARY} dunlin")).ok();
    cluster.binary = cluster.path("dunlin");
    cluster
}
