//! Drives dunlin and its peers through their command lines, side by side, and prints ratios.
//!
//! `HQ=/path/to/hq cargo bench [-- WORKLOAD...]`. docs/performance.md explains the workloads.

mod awkward;
mod bulk;
mod chaos;
mod chart;
mod cluster;
mod commands;
#[path = "../tests/common/mod.rs"]
mod common;
mod complaints;
mod crowds;
mod everyday;
mod failover;
mod graphs;
mod http;
mod link;
mod mixed;
mod parallel;
mod pools;
mod report;
mod shared;
mod simulated;
mod slurm;
mod slurm_commands;
mod staging;
mod sweeps;
#[expect(dead_code, reason = "only the simulation has several users")]
mod workload;

use std::process::ExitCode;

use report::Report;

pub type Workload = (&'static str, fn(&mut Report));

fn main() -> ExitCode {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if chosen == ["chart"] {
        chart::draw().expect("the docs can be read and written");
        return ExitCode::SUCCESS;
    }
    let all = [
        everyday::WORKLOADS,
        awkward::WORKLOADS,
        commands::WORKLOADS,
        graphs::WORKLOADS,
        sweeps::WORKLOADS,
        parallel::WORKLOADS,
        staging::WORKLOADS,
        crowds::WORKLOADS,
        simulated::WORKLOADS,
        shared::WORKLOADS,
        mixed::WORKLOADS,
        http::WORKLOADS,
        slurm_commands::WORKLOADS,
        complaints::WORKLOADS,
        pools::WORKLOADS,
        failover::WORKLOADS,
        chaos::WORKLOADS,
    ]
    .concat();
    if let Some(unknown) = chosen.iter().find(|name| all.iter().all(|(known, _)| known != name)) {
        let names: Vec<&str> = all.iter().map(|(name, _)| *name).collect();
        eprintln!("there is no workload {unknown}; choose from {}", names.join(", "));
        return ExitCode::from(2);
    }
    if cluster::hyperqueue().is_none() {
        eprintln!("HQ does not name HyperQueue's binary, so it is left out");
    }
    let mut report = Report::start();
    for (_, run) in all.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|wanted| wanted == name)) {
        run(&mut report);
    }
    report.finish()
}
