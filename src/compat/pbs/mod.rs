//! The commands of TORQUE and PBS Pro. docs/pbs.md lists where they differ from their own.

mod control;
mod jobs;
mod pbsdsh;
mod pbsnodes;
mod qstat;
mod qsub;
mod records;
mod resources;

use std::ffi::OsString;

use super::getopt::{Grammar, Options};
use super::job::{CLUSTER_NAME, System};
use super::{Shim, commands};
use crate::cli::error::Failure;
use crate::model::ids::JobId;
use crate::model::target::{Action, Target};

macro_rules! commands_of {
    ($system:expr) => {
        commands! {
            "qsub", 2: |place, words| qsub::main($system, place, words);
            "qstat", 2: |place, words| qstat::main($system, place, words);
            "qdel", 2: |place, words| control::main($system, Action::Cancel, place, words);
            "qhold", 2: |place, words| control::main($system, Action::Hold, place, words);
            "qrls", 2: |place, words| control::main($system, Action::Release, place, words);
            "pbsnodes", 1: |place, words| pbsnodes::main($system, place, words);
            "pbsdsh", 1: |_, words| pbsdsh::main($system, words);
        }
    };
}

pub const TORQUE: &[Shim] = commands_of!(System::Torque);
pub const PRO: &[Shim] = commands_of!(System::PbsPro);

#[cfg(test)]
pub const GRAMMARS: &[Grammar] = &[qsub::GRAMMAR, qstat::GRAMMAR, control::GRAMMAR, pbsnodes::GRAMMAR, pbsdsh::GRAMMAR];

/// The exit codes for a job that is unknown, and for one that has ended.
const UNKNOWN_JOB: u8 = 153;
const FINISHED_JOB: u8 = 35;

fn version(system: System) -> &'static str {
    if system == System::PbsPro { "22.05.11" } else { "6.1.3" }
}

/// In a table, `t` is TORQUE and `p` PBS Pro.
fn dialect(grammar: Grammar, system: System) -> Grammar {
    grammar.only(if system == System::PbsPro { 'p' } else { 't' })
}

fn read_options(grammar: Grammar, system: System, words: Vec<OsString>) -> Result<(Options, Vec<OsString>), Failure> {
    let label = if system == System::PbsPro { "pbs_version =" } else { "Version:" };
    super::read_options(dialect(grammar, system), words, &format!("{label} {}", version(system)))
}

/// `12`, `12.dunlin`, `12[].dunlin` or `12[3].dunlin`.
fn parse_id(word: &str) -> Option<Target> {
    let mut parts = word.split(['.', '@']);
    // A table may have cut the server's name short.
    let own = parts.next().filter(|_| parts.all(|server| CLUSTER_NAME.starts_with(server)))?;
    let (number, tasks) = own.strip_suffix(']').and_then(|own| own.split_once('[')).unwrap_or((own, ""));
    let tasks = (!tasks.is_empty()).then(|| tasks.parse()).transpose().ok()?;
    Some(Target { tasks, ..JobId(number.parse::<u32>().ok()?.into()).into() })
}

/// `subscript` is None for a job that is no array, and empty for the whole of one.
fn id_of(job: JobId, subscript: Option<&str>) -> String {
    format!("{job}{}.{CLUSTER_NAME}", subscript.map(|index| format!("[{index}]")).unwrap_or_default())
}
