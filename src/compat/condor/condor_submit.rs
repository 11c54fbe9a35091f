//! `condor_submit`.

use std::ffi::OsString;

use super::cluster::{Cluster, Extras};
use super::description::Lines;
use super::{grammar, read_options};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::print_line;
use crate::compat::getopt::Grammar;
use crate::compat::{partition_info, quiet_client, submit};
use crate::messages::wire::compat_listing::PartitionInfo;

pub const GRAMMAR: Grammar = grammar(
    "append=          -  yes
     batch-name=      -  yes
     file=            -  yes
     help             -  yes
     queue*           -  yes
     terse            -  yes
     debug            -  idle
     disable          -  idle
     factory          -  idle
     single-cluster   -  idle
     unused           -  idle
     verbose          -  idle
     version          -  yes
     addr=            -  no
     dry-run=         -  no
     dump=            -  no
     interactive      -  no
     maxjobs=         -  no
     name=            -  no
     pool=            -  no
     remote=          -  no
     spool            -  no",
);
const MOST_DOTS: u32 = 1000;

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (options, operands) = read_options(GRAMMAR, words)?;
    let (prepended, mut files): (Vec<String>, Vec<String>) = operands.into_iter().partition(|word| word.contains('='));
    files.extend(options.text("file"));
    let path = match &files[..] {
        [path] if path != "-" => path,
        [] | [_] => "/dev/stdin",
        _ => return Err(Failure::Usage("name one submit file".into())),
    };
    let appended =
        options.all("append").chain(options.text("batch-name").map(|name| format!("batch_name = {name}"))).collect();
    let extras = Extras {
        prepended,
        appended,
        queue: options.all("queue").last().map(|words| words.replace('\0', " ")),
        ..Extras::default()
    };
    let (cluster, mut client) = (Cluster::read(Lines::read(path.as_ref())?, path, extras)?, quiet_client(&place)?);
    let (count, partition_info) = (
        cluster.count,
        if cluster.names_an_account() { partition_info(&mut client, false).await? } else { PartitionInfo::default() },
    );
    let Some(submission) = cluster.into_submission(&partition_info)? else {
        return Ok(if options.has("terse") { Ok(()) } else { print_line("Submitting job(s)\n0 job(s) submitted.") }?);
    };
    let job = submit::send(&mut client, submission).await?;
    Ok(print_line(match options.has("terse") {
        true => format!("{job}.0 - {job}.{}", count - 1),
        false => format!(
            "Submitting job(s){}\n{count} job(s) submitted to cluster {job}.",
            ".".repeat(count.min(MOST_DOTS) as usize)
        ),
    })?)
}
