//! Slurm's commands. docs/slurm.md lists where they differ from Slurm's own.

mod accounting_format;
mod accounts;
mod need;
mod records;
mod request;
mod rows;
mod sacct;
mod salloc;
mod sbatch;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;
mod srun;
mod step;
mod values;

use std::ffi::OsString;

use super::getopt::{Grammar, Options};
use super::job::CLUSTER_NAME;
use super::{Shim, commands, own_name, partition_info, quiet_client};
use crate::cli::error::Failure;
use crate::exec::users;
use crate::model::{Invalid, invalid};

/// The Slurm whose behaviour is followed. Programs read this to choose their options.
const VERSION: &str = "22.05.8";

pub const COMMANDS: &[Shim] = commands! {
    "sbatch", 255: sbatch::main;
    "srun", 255: srun::main;
    "salloc", 255: salloc::main;
    "squeue", 1: squeue::main;
    "scancel", 1: scancel::main;
    "sacct", 1: sacct::main;
    "sinfo", 1: sinfo::main;
    "scontrol", 1: scontrol::main;
    "sacctmgr", 1: accounts::sacctmgr;
    "sshare", 1: accounts::sshare;
};

const fn job_grammar(command: char) -> Grammar {
    Grammar::of(include_str!("job-options.txt")).only(command).in_order()
}

fn read_options(grammar: Grammar, words: Vec<OsString>) -> Result<(Options, Vec<OsString>), Failure> {
    let (options, operands) = super::read_options(grammar, words, &format!("slurm {VERSION}"))?;
    Ok(check_cluster(&options).map(|()| (options, operands))?)
}

fn check_cluster(options: &Options) -> Result<(), Invalid> {
    match options.list("clusters").iter().find(|name| ![CLUSTER_NAME, "all"].contains(&name.as_str())) {
        Some(name) => invalid!("--clusters: there is no cluster {name}; this one is called {CLUSTER_NAME}"),
        None => Ok(()),
    }
}

/// By name or by uid.
fn users_named(options: &Options) -> Vec<String> {
    let name = |word: String| word.parse().ok().and_then(|uid| users::name_of(uid).ok()).unwrap_or(word);
    options.list("user").into_iter().map(name).chain(options.has("me").then(own_name)).collect()
}

fn unknown_job() -> Failure {
    super::bare_error(1, "slurm_load_jobs error: Invalid job id specified")
}

#[cfg(test)]
pub const GRAMMARS: &[Grammar] = &[
    job_grammar('b'),
    squeue::GRAMMAR,
    sacct::GRAMMAR,
    sinfo::GRAMMAR,
    scancel::GRAMMAR,
    scontrol::GRAMMAR,
    accounts::SACCTMGR,
    accounts::SSHARE,
];
