//! Other schedulers' commands. The one binary serves them under their names, and they only translate.

mod columns;
mod condor;
pub mod condor_log_writer;
mod getopt;
mod gridengine;
pub mod job;
mod links;
mod nodes;
mod pbs;
mod rows;
pub mod server;
mod slurm;
mod submit;
mod text;
mod waiting;

use std::ffi::OsString;
use std::path::Path;

use futures_util::future::LocalBoxFuture;

use self::getopt::{Grammar, Options};
pub use self::links::Shims;
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_line, say};
use crate::client::{Client, pick};
use crate::exec::users;
use crate::messages::wire::client::Request;
use crate::messages::wire::compat_listing::PartitionInfo;
use crate::net::unix::own_uid;

pub struct Shim {
    name: &'static str,
    /// The exit code after wrong options.
    usage_code: u8,
    main: fn(Place, Vec<OsString>) -> LocalBoxFuture<'static, Done>,
}

macro_rules! commands {
    ($($name:literal, $code:literal: $main:expr;)+) => {
        &[$($crate::compat::Shim { name: $name, usage_code: $code, main: |place, words| Box::pin($main(place, words)) }),+]
    };
}
use commands;

/// Each under the name that `dunlin shims` takes.
static SYSTEMS: [(&str, &[Shim]); 5] = [
    ("slurm", slurm::COMMANDS),
    ("condor", condor::COMMANDS),
    ("gridengine", gridengine::COMMANDS),
    ("torque", pbs::TORQUE),
    ("pbspro", pbs::PRO),
];

/// Where several systems have a command of this name, the link that it was called through says which is meant.
pub fn named(program: &Path) -> Option<Result<&'static Shim, &'static str>> {
    let all = SYSTEMS.iter().flat_map(|(system, shims)| shims.iter().map(move |shim| (*system, shim)));
    match Vec::from_iter(all.filter(|(_, shim)| program.ends_with(shim.name)))[..] {
        [] => None,
        [(_, shim)] => Some(Ok(shim)),
        ref several => {
            let meant = links::own_system();
            let shim = several.iter().find(|(system, _)| Some(*system) == meant.as_deref()).map(|(_, shim)| *shim);
            Some(shim.ok_or("several schedulers have a command of this name; make it with `dunlin shims`"))
        }
    }
}

/// Returns the exit code.
pub fn run(shim: Result<&Shim, &str>, place: Place) -> u8 {
    let shim = match shim {
        Ok(shim) => shim,
        Err(cause) => return Failure::Usage(cause.into()).report(),
    };
    let (code, message) = match crate::cli::block_on((shim.main)(place, std::env::args_os().skip(1).collect())) {
        Ok(()) | Err(Failure::ClosedPipe) => return 0,
        Err(Failure::Exit(code)) => return code,
        Err(Failure::Usage(message)) => (shim.usage_code, message),
        Err(Failure::Refused(message) | Failure::Unreachable(message) | Failure::TimedOut(message)) => (1, message),
    };
    say!("{}: error: {message}", shim.name);
    code
}

/// It answers the options for help and for the version itself.
fn read_options(grammar: Grammar, words: Vec<OsString>, version: &str) -> Result<(Options, Vec<OsString>), Failure> {
    let (options, operands) = grammar.parse(words)?;
    match options.last_of(&["help", "version"]) {
        Some("help") => {
            let help = grammar.help();
            print_line(format!("This is dunlin, in place of a command whose manual applies.\n\n{}", help.trim_end()))?
        }
        Some(_) => print_line(version)?,
        None => return Ok((options, operands)),
    }
    Err(Failure::Exit(0))
}

fn as_text(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| word.to_string_lossy().into()).collect()
}

/// Programs read these commands' stderr too, so the server's remarks are left out.
fn quiet_client(place: &Place) -> Result<Client, Failure> {
    Ok(Client::new(place.client()?.endpoint().clone()))
}

async fn partition_info(client: &mut Client, with_members: bool) -> Result<PartitionInfo, Failure> {
    Ok(client.ask(&Request::PartitionInfo { with_members }, pick!(PartitionInfo)).await?)
}

fn own_name() -> String {
    users::name_of(own_uid()).unwrap_or_default()
}

/// For the messages that a command gives without its name.
fn bare_error(code: u8, message: &str) -> Failure {
    message.lines().for_each(|line| say!("{line}"));
    Failure::Exit(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_manual_lists_every_option_that_has_no_effect() {
        let systems = [
            ("slurm", slurm::GRAMMARS),
            ("condor", condor::GRAMMARS),
            ("gridengine", gridengine::GRAMMARS),
            ("pbs", pbs::GRAMMARS),
        ];
        for (system, grammars) in systems {
            let manual = std::fs::read_to_string(format!("{}/docs/{system}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
            let idle = grammars.iter().flat_map(|grammar| grammar.idle());
            let missing = Vec::from_iter(idle.filter(|option| !manual.contains(&format!("`{option}`"))));
            assert_eq!(missing, [""; 0], "{system}");
        }
    }
}
