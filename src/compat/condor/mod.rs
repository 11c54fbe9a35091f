//! HTCondor's commands. docs/condor.md lists where they differ from its own.

mod ads;
mod cluster;
mod condor_submit;
mod control;
mod dag;
mod dagman;
mod description;
mod files;
mod functions;
mod items;
mod macros;
mod printing;
mod queue;
mod request;
mod selection;
mod status;
mod wait;
mod words;

use std::ffi::OsString;

use super::getopt::{Grammar, Options, Style};
use super::{Shim, as_text, commands};
use crate::cli::error::Failure;
use crate::model::target::Action;

pub const COMMANDS: &[Shim] = commands! {
    "condor_submit", 1: condor_submit::main;
    "condor_submit_dag", 1: dagman::submit;
    "condor_dagman", 1: dagman::run_post_script;
    "condor_q", 1: queue::condor_q;
    "condor_history", 1: queue::condor_history;
    "condor_rm", 1: |place, words| control::main(Action::Cancel, place, words);
    "condor_hold", 1: |place, words| control::main(Action::Hold, place, words);
    "condor_release", 1: |place, words| control::main(Action::Release, place, words);
    "condor_status", 1: status::main;
    "condor_wait", 1: |_, words| wait::main(words);
};

#[cfg(test)]
pub const GRAMMARS: &[Grammar] = &[condor_submit::GRAMMAR, dagman::GRAMMAR, selection::GRAMMAR, wait::GRAMMAR];

const fn grammar(table: &'static str) -> Grammar {
    Grammar::of(table).in_style(Style::ShortenedWords)
}

fn read_options(grammar: Grammar, words: Vec<OsString>) -> Result<(Options, Vec<String>), Failure> {
    let (options, operands) = super::read_options(grammar, words, "$CondorVersion: 23.0.0 dunlin $")?;
    Ok((options, as_text(&operands)))
}

#[cfg(test)]
mod tests;
