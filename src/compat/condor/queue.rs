//! `condor_q` and `condor_history`.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, Write};

use super::ads::Proc;
use super::printing::{Printer, span};
use super::read_options;
use super::selection::{GRAMMAR, Selection};
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_fields, print_line, printable, stdout};
use crate::cli::{Place, why};
use crate::client::{Client, pick};
use crate::compat::columns::{Field, Layout, field};
use crate::compat::getopt::Options;
use crate::compat::job::CLUSTER_NAME;
use crate::compat::text::local;
use crate::compat::{own_name, quiet_client, rows};
use crate::messages::wire::client::Request;
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth};
use crate::model::array::Array;
use crate::model::ids::JobId;
use crate::model::state::State;
use crate::model::time::Timestamp;

/// Each is a header and a format.
const JOBS: (&str, &str) =
    (" ID      OWNER            SUBMITTED     RUN_TIME ST PRI SIZE CMD", "%i %o %d %.12t %2s %3p %.4m %c");
const RUNNING: (&str, &str) = (" ID      OWNER            SUBMITTED     RUN_TIME HOST(S)", "%i %o %d %.12t %h");
const HELD: (&str, &str) = (" ID      OWNER          HELD_SINCE  HOLD_REASON", "%i %o %d via condor_hold");
const HISTORY: (&str, &str) =
    (" ID      OWNER          SUBMITTED   RUN_TIME     ST COMPLETED   CMD", "%i %o %d %.12t %2s %e %c");

fn date(time: Timestamp) -> String {
    format!("{:>2}/{:2} {}", local(time, "%-m"), local(time, "%-d"), local(time, "%H:%M"))
}

static FIELDS: &[Field<Proc>] = &[
    field("i", "", "", |proc| format!("{:4}.{:3}", proc.row.job().id.0, proc.row.indices())),
    field("o", "", "", |proc| format!("{:14}", proc.row.job().user)),
    field("d", "", "", |proc| date(proc.row.job().submitted_at)),
    field("e", "", "", |proc| proc.row.ended_at().filter(|_| proc.status() == 4).map_or("    ???    ".into(), date)),
    field("t", "", "", |proc| span(proc.row.elapsed())),
    field("s", "", "", |proc| ["I", "R", "X", "C", "H"][proc.status() - 1].into()),
    field("p", "", "", |proc| proc.row.spec().priority.to_string()),
    field("m", "", "", |_| "0.0".into()),
    field("h", "", "", |proc| proc.row.nodes().first().map(|node| format!("slot1@{node}")).unwrap_or_default()),
    field("c", "", "", |proc| {
        let task_override = proc.task_override();
        format!("{} {}", task_override.program.rsplit('/').next().unwrap_or_default(), task_override.args.join(" "))
    }),
];

/// The clusters of one owner that share a name, or one cluster.
#[derive(Default)]
struct Batch {
    owner: String,
    name: String,
    submitted: Timestamp,
    /// Of its clusters, with the tasks that have left the queue.
    total: u64,
    done: u64,
    /// By status.
    counts: [u64; 6],
    first: (u64, u32),
    last: (u64, u32),
}

fn indices(proc: &Proc) -> Array {
    proc.row.indices().parse().unwrap_or_else(|_| Array::single())
}

fn write_batches(out: &mut impl Write, batches: &[Batch]) -> io::Result<()> {
    let width = |title: &str, read: fn(&Batch) -> &str| {
        batches.iter().map(|batch| read(batch).chars().count()).fold(title.len(), usize::max)
    };
    let (owners, names) = (width("OWNER", |batch| &batch.owner), width("BATCH_NAME", |batch| &batch.name));
    let shows_hold = batches.is_empty() || batches.iter().any(|batch| batch.counts[5] > 0);
    let hold = if shows_hold { "   HOLD" } else { "" };
    writeln!(out, "{:owners$} {:names$}   SUBMITTED   DONE    RUN   IDLE{hold}  TOTAL JOB_IDS", "OWNER", "BATCH_NAME")?;
    for Batch { owner, name, submitted, total, done, counts, first, last } in batches {
        let numbers = [Some(*done), Some(counts[2]), Some(counts[1]), shows_hold.then_some(counts[5]), Some(*total)];
        let numbers = numbers
            .into_iter()
            .flatten()
            .map(|count| format!(" {:>6}", if count == 0 { "_".into() } else { count.to_string() }));
        let rest = match last {
            _ if first == last => String::new(),
            (job, index) if *job == first.0 => format!("-{index}"),
            (job, index) => format!(" ... {job}.{index}"),
        };
        writeln!(
            out,
            "{owner:owners$} {name:names$} {}{} {}.{}{rest}",
            date(*submitted),
            String::from_iter(numbers),
            first.0,
            first.1
        )?;
    }
    Ok(())
}

/// The listing ends there, with no error.
fn within_limit(count: &mut usize, limit: Option<usize>) -> io::Result<()> {
    *count += 1;
    if limit.is_some_and(|limit| *count > limit) { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
}

fn unless_cut(done: Done) -> Done {
    done.or_else(|failure| if matches!(failure, Failure::ClosedPipe) { Ok(()) } else { Err(failure) })
}

pub async fn condor_q(place: Place, words: Vec<OsString>) -> Done {
    let ((options, operands), mut client) = (read_options(GRAMMAR.only('q'), words)?, quiet_client(&place)?);
    let (mut selection, mut printer) = (Selection::read(&options, &operands)?, Printer::of(&options)?);
    if selection.targets.is_empty()
        && selection.users.is_empty()
        && selection.constraint.is_none()
        && !options.has("allusers")
    {
        selection.users.push(own_name());
    }
    if options.has("analyze") {
        return analyze(&mut client, &selection).await;
    }
    let (only, limit) = (options.last_of(&["run", "idle", "held"]), options.count::<usize>("limit")?);
    let table = match only {
        _ if options.has("totals") || printer.is_some() => None,
        Some("run") => Some(RUNNING),
        Some("held") => Some(HELD),
        _ => (only.is_some() || options.last_of(&["batch", "nobatch"]) == Some("nobatch")).then_some(JOBS),
    };
    let (layout, mut out) = (Layout::of_format(table.unwrap_or(JOBS).1, FIELDS)?, stdout());
    let status = only.map(|name| {
        [("idle", 1), ("run", 2), ("held", 5)].into_iter().find(|(own, _)| *own == name).map_or(0, |(_, status)| status)
    });
    let (each_alone, mut counts, mut listed) = (printer.is_some() || table.is_some(), [0_u64; 6], 0);
    let (mut batches, mut places, mut last_job) = (Vec::<Batch>::new(), HashMap::new(), None::<JobId>);
    let is_summary = !each_alone && selection.constraint.is_none();
    let query = CompatListingQuery {
        ended_since: stays_listed(&mut client, &selection).await?,
        is_summary,
        ..CompatListingQuery::default()
    };
    if printer.is_none() {
        writeln!(
            out,
            "\n\n-- Schedd: {CLUSTER_NAME} : <{CLUSTER_NAME}> @ {}",
            local(Timestamp::now(), "%m/%d/%y %H:%M:%S")
        )?;
        table.map(|(header, _)| writeln!(out, "{header}")).transpose()?;
    }
    let take = |proc: Proc| {
        let (job, has_left) =
            (proc.row.job(), proc.row.native_state().is_final() && proc.row.spec().note("leave-in-queue").is_none());
        if has_left || status.is_some_and(|status| status != proc.status()) {
            return Ok(());
        }
        within_limit(&mut listed, limit)?;
        let array = indices(&proc);
        counts[proc.status()] += u64::from(array.count());
        if let Some(printer) = &mut printer {
            let ad = proc.ad(printer.wanted.as_ref());
            return printer.write(&mut out, &proc.id(), &ad);
        } else if table.is_some() {
            return layout.write_row(&mut out, &proc);
        }
        let name = printable(&proc.batch_name().unwrap_or_else(|| format!("ID: {}", job.id))).into_owned();
        let (first, place) =
            ((job.id.0, array.index_at(0)), *places.entry((job.user.clone(), name.clone())).or_insert(batches.len()));
        batches.extend((place == batches.len()).then(|| Batch {
            owner: job.user.clone(),
            name,
            submitted: job.submitted_at,
            first,
            ..Batch::default()
        }));
        let batch = &mut batches[place];
        if last_job.replace(job.id) != Some(job.id) {
            (batch.total, batch.done) =
                (batch.total + job.tasks.total, batch.done + job.tasks.total - job.tasks.unfinished());
        }
        batch.counts[proc.status()] += u64::from(array.count());
        (batch.first, batch.last) = (batch.first.min(first), batch.last.max((job.id.0, array.last())));
        Ok(())
    };
    unless_cut(selection.each(&mut client, query, each_alone, take).await)?;
    if let Some(printer) = printer {
        printer.finish(&mut out)?;
        return Ok(out.flush()?);
    }
    (table.is_none() && !options.has("totals")).then(|| write_batches(&mut out, &batches)).transpose()?;
    let ([_, idle, running, removed, completed, held], all) = (counts, counts.iter().sum::<u64>());
    writeln!(
        out,
        "\nTotal for query: {all} jobs; {completed} completed, {removed} removed, {idle} idle, {running} running, {held} held, 0 suspended\n"
    )?;
    Ok(out.flush()?)
}

/// Finished jobs count only if one that is named has `leave_in_queue`.
async fn stays_listed(client: &mut Client, selection: &Selection) -> Result<Option<Timestamp>, Failure> {
    let (since, depth) = (Some(Timestamp(0)), Depth::Jobs);
    let query = CompatListingQuery {
        targets: selection.targets.clone(),
        ended_since: since,
        depth,
        ..CompatListingQuery::default()
    };
    let named = if selection.targets.is_empty() { Vec::new() } else { rows::all(client, query).await? };
    Ok(since.filter(|_| named.iter().any(|row| row.spec().note("leave-in-queue").is_some())))
}

async fn analyze(client: &mut Client, selection: &Selection) -> Done {
    let mut procs = Vec::<Proc>::new();
    let note = |proc: Proc| {
        procs.extend(procs.last().is_none_or(|last| last.row.job().id != proc.row.job().id).then_some(proc));
        Ok(())
    };
    selection.each(client, CompatListingQuery::default(), false, note).await?;
    for row in procs.iter().map(|proc| &proc.row) {
        let (id, requirements) = (row.job().id, row.spec().note("requirements").map(printable));
        requirements
            .map(|text| print_line(format!("\nThe Requirements expression for cluster {id} is\n\n    {text}")))
            .transpose()?;
        let (headline, fields) =
            why::describe(*client.ask(&Request::Why(id.into()), pick!(Why)).await?, &format!("cluster {id}"));
        print_line(format!("\n{}", printable(&headline)))?;
        print_fields(&fields)?;
    }
    Ok(())
}

pub async fn condor_history(place: Place, words: Vec<OsString>) -> Done {
    let ((options, operands), mut client) = (read_options(GRAMMAR.only('h'), words)?, quiet_client(&place)?);
    let (selection, mut printer, limit) =
        (Selection::read(&options, &operands)?, Printer::of(&options)?, options.count::<usize>("limit")?);
    let (since, layout, mut out, mut listed) =
        (completed_since(&options)?, Layout::of_format(HISTORY.1, FIELDS)?, stdout(), 0);
    printer.is_none().then(|| writeln!(out, "{}", HISTORY.0)).transpose()?;
    let take = |proc: Proc| {
        if !proc.row.native_state().is_final() || proc.row.ended_at().is_some_and(|at| at < since) {
            return Ok(());
        }
        within_limit(&mut listed, limit)?;
        let Some(printer) = &mut printer else { return layout.write_row(&mut out, &proc) };
        let ad = proc.ad(printer.wanted.as_ref());
        printer.write(&mut out, &proc.id(), &ad)
    };
    let states = State::ALL.iter().copied().filter(|state| state.is_final()).collect();
    let query = CompatListingQuery {
        ended_since: Some(since),
        newest_first: !options.has("forwards"),
        states,
        ..CompatListingQuery::default()
    };
    unless_cut(selection.each(&mut client, query, true, take).await)?;
    printer.map(|printer| printer.finish(&mut out)).transpose()?;
    Ok(out.flush()?)
}

fn completed_since(options: &Options) -> Result<Timestamp, Failure> {
    let second = options.read("completedsince", |text| {
        super::macros::value_of(text).ok()?.number().filter(|second| (0.0..1e11).contains(second))
    })?;
    Ok(Timestamp((second.unwrap_or(0.0) * 1e6) as i64))
}
