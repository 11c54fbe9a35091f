//! Grid Engine's commands. docs/gridengine.md lists where they differ from its own.

mod control;
mod details;
mod hosts;
mod qacct;
mod qstat;
mod qsub;
mod request;

use std::collections::HashMap;
use std::ffi::OsString;

use super::getopt::{Grammar, Options, Style, split_list};
use super::job::System;
use super::rows::{self, Row};
use super::text::matches_pattern;
use super::{Shim, commands, own_name};
use crate::cli::error::Failure;
use crate::client::Client;
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth};
use crate::model::array::Array;
use crate::model::ids::JobId;
use crate::model::target::{Jobs, Target};

const SYSTEM: System = System::GridEngine;

pub const COMMANDS: &[Shim] = commands! {
    "qsub", 2: qsub::qsub;
    "qrsh", 1: qsub::qrsh;
    "qlogin", 1: qsub::qrsh;
    "qstat", 1: qstat::main;
    "qdel", 1: control::qdel;
    "qhold", 1: control::qhold;
    "qrls", 1: control::qrls;
    "qalter", 1: control::qalter;
    "qhost", 1: hosts::qhost;
    "qconf", 1: hosts::qconf;
    "qping", 1: hosts::qping;
    "qacct", 1: qacct::main;
};

#[cfg(test)]
pub const GRAMMARS: &[Grammar] =
    &[job_grammar('s'), qstat::GRAMMAR, control::GRAMMAR, hosts::QHOST, hosts::QPING, qacct::GRAMMAR];

const fn grammar(table: &'static str) -> Grammar {
    Grammar::of(table).in_style(Style::Words)
}

const fn job_grammar(command: char) -> Grammar {
    grammar(include_str!("job-options.txt")).only(command).in_order()
}

fn read_options(grammar: Grammar, words: Vec<OsString>) -> Result<(Options, Vec<OsString>), Failure> {
    super::read_options(grammar, words, "")
}

/// Those of `-u`, or else the caller. None are all.
fn users(options: &Options) -> Vec<String> {
    match options.list("u") {
        names if names.iter().any(|name| name == "*") => Vec::new(),
        names if names.is_empty() => vec![own_name()],
        names => names.into_iter().map(|name| if name == "$user" { own_name() } else { name }).collect(),
    }
}

/// Between commas or blanks.
fn words_in(lists: impl IntoIterator<Item = String>) -> Vec<String> {
    lists.into_iter().flat_map(|list| split_list(&list.replace(char::is_whitespace, ","))).collect()
}

/// `12`, `12.3` or `12.1-9:2`.
fn parse_id(word: &str) -> Option<Target> {
    word.parse().ok().filter(|target: &Target| matches!(target.jobs, Jobs::Ids(first, last) if first == last))
}

/// For each word, the unfinished jobs that it names: by an id, or among these users' by a name or a pattern.
async fn jobs_named(client: &mut Client, words: &[String], users: Vec<String>) -> Result<Vec<Vec<Row>>, Failure> {
    let (ids, query) = (
        Vec::from_iter(words.iter().filter_map(|word| parse_id(word))),
        CompatListingQuery { depth: Depth::Jobs, ..CompatListingQuery::default() },
    );
    let (mut by_name, mut by_id) = (Vec::new(), HashMap::<JobId, Row>::new());
    if ids.len() < words.len() {
        by_name = rows::all(client, CompatListingQuery { users, ..query.clone() }).await?;
    }
    if !ids.is_empty() {
        by_id.extend(
            rows::all(client, CompatListingQuery { targets: ids, ..query })
                .await?
                .into_iter()
                .map(|row| (row.job().id, row)),
        );
    }
    let named = |word: &String| match parse_id(word).map(|target| target.jobs) {
        Some(Jobs::Ids(id, _)) => Vec::from_iter(by_id.get(&id).cloned()),
        _ => by_name.iter().filter(|row| matches_pattern(word, &row.job().name)).cloned().collect(),
    };
    Ok(words.iter().map(named).collect())
}

/// As `1,3`, or `1-9:2`.
fn ranges(indices: &str) -> String {
    let Ok(array) = indices.parse::<Array>() else { return indices.into() };
    let parts = array.parts_of(array.all()).map(|part| match part.end - part.start {
        0 => part.start.to_string(),
        span if span == part.step => format!("{},{}", part.start, part.end),
        _ => format!("{}-{}:{}", part.start, part.end, part.step),
    });
    parts.collect::<Vec<_>>().join(",")
}

fn slots(row: &Row) -> u64 {
    row.compat().filter(|compat| compat.system == SYSTEM).and_then(|compat| compat.ranks).map_or(row.cpus(), u64::from)
}
