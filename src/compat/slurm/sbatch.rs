//! `sbatch`.

use std::ffi::OsString;
use std::path::Path;

use super::{job_grammar, quiet_client, read_options, request, rows};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::print_line;
use crate::client::Client;
use crate::client::options::spec::Work;
use crate::client::script::{Directive, Scheduler, Script};
use crate::compat::getopt::{Grammar, Options};
use crate::compat::job::CLUSTER_NAME;
use crate::compat::submit;
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::ids::JobId;
use crate::model::spec::{JobSpec, Sink};
use crate::model::time::Timestamp;
use crate::model::{Invalid, invalid};

const GRAMMAR: Grammar = job_grammar('b');

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (given, operands) = read_options(GRAMMAR, words)?;
    let given = GRAMMAR.read_variables("SBATCH_")?.under(given);
    let (work, name) = read_work(&given, operands).map_err(|cause| Failure::Refused(cause.0))?;
    let options = directives(&work, &given)?.under(given);
    let mut client = quiet_client(&place)?;
    let mut submission = request::submission(&options, work, name, &mut client).await?;
    take_array_and_files(&options, &mut submission.spec)?;
    let job = submit::send(&mut client, submission)
        .await
        .map_err(|error| Failure::Refused(format!("Batch job submission failed: {error}")))?;
    match (options.has("parsable"), options.has("clusters")) {
        (true, true) => print_line(format!("{job};{CLUSTER_NAME}"))?,
        (true, false) => print_line(job)?,
        _ if options.has("quiet") => {}
        (false, true) => print_line(format!("Submitted batch job {job} on cluster {CLUSTER_NAME}"))?,
        (false, false) => print_line(format!("Submitted batch job {job}"))?,
    }
    if options.has("wait") { wait(&mut client, job).await } else { Ok(()) }
}

/// With the job's name, unless that is the script's.
fn read_work(options: &Options, operands: Vec<OsString>) -> Result<(Work, Option<&'static str>), Invalid> {
    let (work, name) = match (options.raw("wrap"), operands.first()) {
        (Some(_), Some(_)) => invalid!("Script arguments not permitted with --wrap option"),
        (Some(code), None) => {
            (Work::made_script([b"#!/bin/sh\n", code.as_encoded_bytes(), b"\n"].concat()), Some("wrap"))
        }
        (None, None) => (Work::script_file(["/dev/stdin"])?, Some("sbatch")),
        (None, Some(path)) if !Path::new(path).exists() => invalid!("Unable to open file {}", path.display()),
        (None, Some(_)) => (Work::script_file(operands)?, None),
    };
    match work.script.as_ref().map(|script| &script.text[..]) {
        Some([b'#', b'!', ..]) => Ok((work, name)),
        Some([]) => invalid!("Batch script is empty!"),
        _ => invalid!(
            "This does not look like a batch script. The first line must start with #! followed by the path to an interpreter."
        ),
    }
}

fn directives(work: &Work, given: &Options) -> Result<Options, Invalid> {
    let (all, path) = (
        Vec::from_iter(work.script.iter().filter(|_| !given.has("wrap")).flat_map(Script::directives)),
        work.path.display(),
    );
    let own = all.iter().filter(|one| one.scheduler == Scheduler::Other("Slurm"));
    let own = Vec::from_iter(own.map(|one| Directive { options: without_comment(one.options), ..*one }));
    let options = submit::directives(GRAMMAR, &work.path, own.iter())?;
    if options.has("wrap") {
        invalid!("{path}: --wrap cannot stand in a script");
    }
    // Slurm would obey these.
    let is_obeyed = |one: &&Directive| one.effective && matches!(one.scheduler, Scheduler::Other("PBS" | "LSF"));
    if let Some(Directive { line, .. }) =
        all.iter().find(is_obeyed).filter(|_| !options.has("ignore-pbs") && !given.has("ignore-pbs"))
    {
        invalid!("{path}:{line}: #PBS and #BSUB lines are not supported by dunlin's sbatch; pass --ignore-pbs");
    }
    Ok(options)
}

/// A `#` begins a comment even within a word.
fn without_comment(text: &[u8]) -> &[u8] {
    let (mut quote, mut is_escaped) = (None, false);
    let comment = text.iter().position(|byte| {
        let is_plain = !std::mem::replace(&mut is_escaped, false);
        match (*byte, quote) {
            (b'\\', _) if is_plain => is_escaped = true,
            (b'"' | b'\'', None) if is_plain => quote = Some(*byte),
            (byte, Some(open)) if is_plain && byte == open => quote = None,
            _ => {}
        }
        is_plain && quote.is_none() && *byte == b'#'
    });
    &text[..comment.unwrap_or(text.len())]
}

fn take_array_and_files(options: &Options, spec: &mut JobSpec) -> Done {
    if let Some(text) = options.text("array") {
        let invalid =
            || Failure::Refused(format!("Batch job submission failed: Invalid job array specification: {text}"));
        let (indices, most) = text.split_once('%').unwrap_or((&text, "0"));
        spec.array = indices.trim_matches(['[', ']']).parse().map_err(|_| invalid())?;
        spec.max_running = Some(most.trim_end_matches(']').parse().map_err(|_| invalid())?).filter(|most| *most > 0);
        spec.compat.iter_mut().for_each(|compat| compat.is_array = true);
    }
    let sink = |name| {
        options
            .raw(name)
            .filter(|path| !path.is_empty())
            .map(|path| if path == "none" || path == "/dev/null" { Sink::Discard } else { Sink::File(path.into()) })
    };
    spec.stdout =
        sink("output").unwrap_or(Sink::File(if spec.is_array() { "slurm-%A_%a.out" } else { "slurm-%j.out" }.into()));
    spec.stdin = sink("input").as_ref().and_then(Sink::path).cloned();
    spec.stderr = sink("error").unwrap_or(spec.stdout.clone());
    Ok(())
}

/// Exits with the highest code of its tasks, or with 1 for one that ended in another way.
async fn wait(client: &mut Client, job: JobId) -> Done {
    if submit::succeeds(client, job).await? {
        return Ok(());
    }
    let (query, mut highest) = (
        CompatListingQuery {
            targets: vec![job.into()],
            ended_since: Some(Timestamp(0)),
            ..CompatListingQuery::default()
        },
        1,
    );
    let note = |row: rows::Row| {
        highest = highest.max(row.task().and_then(|task| task.exit_code).unwrap_or(0));
        Ok(())
    };
    rows::each(client, query, note).await?;
    Err(Failure::Exit(highest as u8))
}
