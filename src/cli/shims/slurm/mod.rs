//! Slurm's commands. docs/slurm.md lists where they differ from Slurm's own.

mod accounts;
mod ledger_format;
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

use futures_util::FutureExt;

use super::Shim;
use super::getopt::{Grammar, Options};
use crate::cli::Place;
use crate::cli::error::Failure;
use crate::cli::output::{print_line, say};
use crate::client::{Client, pick};
use crate::exec::users;
use crate::messages::client::Request;
use crate::messages::roll::Survey;
use crate::model::guise::CLUSTER_NAME;
use crate::model::{Invalid, invalid};
use crate::net::unix::own_uid;

/// The Slurm whose behaviour is followed. Programs read this to choose their options.
const VERSION: &str = "22.05.8";

macro_rules! commands {
    ($($name:literal, $code:literal: $main:path;)+) => {
        [$(Shim { name: $name, usage_code: $code, main: |place, words| $main(place, words).boxed_local() }),+]
    };
}

pub static COMMANDS: [Shim; 10] = commands! {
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
    Grammar { table: include_str!("job-options.txt"), command, permutes: false }
}

/// It answers `--help` and `--version` itself.
fn read_options(grammar: Grammar, words: Vec<OsString>) -> Result<(Options, Vec<OsString>), Failure> {
    let (options, operands) = grammar.parse(words)?;
    match options.last_of(&["help", "version"]) {
        Some("help") => print_line(format!(
            "This is dunlin, in place of Slurm's command, whose manual applies.\n\n{}",
            grammar.help().trim_end()
        ))?,
        Some(_) => print_line(format!("slurm {VERSION}"))?,
        None => return Ok(check_cluster(&options).map(|()| (options, operands))?),
    }
    Err(Failure::Exit(0))
}

fn check_cluster(options: &Options) -> Result<(), Invalid> {
    match options.list("clusters").iter().find(|name| ![CLUSTER_NAME, "all"].contains(&name.as_str())) {
        Some(name) => invalid!("--clusters: there is no cluster {name}; this one is called {CLUSTER_NAME}"),
        None => Ok(()),
    }
}

/// Programs read these commands' stderr too, so the server's remarks are left out.
fn quiet_client(place: &Place) -> Result<Client, Failure> {
    Ok(Client::new(place.client()?.endpoint().clone()))
}

async fn survey(client: &mut Client, with_members: bool) -> Result<Survey, Failure> {
    Ok(client.ask(&Request::Survey { with_members }, pick!(Survey)).await?)
}

fn own_name() -> String {
    users::name_of(own_uid()).unwrap_or_default()
}

/// By name or by uid.
fn users_named(options: &Options) -> Vec<String> {
    let name = |word: String| word.parse().ok().and_then(|uid| users::name_of(uid).ok()).unwrap_or(word);
    options.list("user").into_iter().map(name).chain(options.has("me").then(own_name)).collect()
}

/// For the messages that Slurm gives without the command's name.
fn bare_error(message: &str) -> Failure {
    say!("{message}");
    Failure::Exit(1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_option_that_has_no_effect() {
        let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/slurm.md")).unwrap();
        let tables = [
            super::job_grammar('b'),
            super::squeue::GRAMMAR,
            super::sacct::GRAMMAR,
            super::sinfo::GRAMMAR,
            super::scancel::GRAMMAR,
            super::scontrol::GRAMMAR,
            super::accounts::SACCTMGR,
            super::accounts::SSHARE,
        ];
        for line in tables.iter().flat_map(|grammar| grammar.table.lines()).filter(|line| line.contains(" idle")) {
            let name = line.trim().split([' ', '=', '?']).next().unwrap();
            assert!(manual.contains(&format!("`--{name}`")), "{name}");
        }
    }
}
