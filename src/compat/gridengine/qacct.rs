//! `qacct`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Duration;

use super::{SYSTEM, grammar, parse_id, read_options, slots};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{printable, stdout};
use crate::compat::getopt::Grammar;
use crate::compat::rows::{self, Row};
use crate::compat::text::{CALENDAR, local, matches_pattern, parse_digits_of_time};
use crate::compat::{bare_error, quiet_client};
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::outcome::Reason;
use crate::model::time::Timestamp;

pub const GRAMMAR: Grammar = grammar(
    "b=      -  yes
     d=      -  yes
     e=      -  yes
     help    -  yes
     j?      -  yes
     o?      -  yes
     t=      -  yes
     A=      -  no
     f=      -  no
     g?      -  no
     h?      -  no
     l=      -  no
     P?      -  no
     pe?     -  no
     q?      -  no
     slots?  -  no",
);
const TOTALS: &str =
    "    WALLCLOCK         UTIME         STIME           CPU             MEMORY                 IO                IOW";

fn write_record(out: &mut impl Write, row: &Row) -> io::Result<()> {
    let (job, spec, Some(task)) = (row.job(), row.spec(), row.task()) else { return Ok(()) };
    let time = |at: Option<Timestamp>| at.map_or("-/-".into(), |at| local(at, CALENDAR));
    let failed = match task.reason {
        None | Some(Reason::Exit) => "0    ",
        Some(Reason::Launch) => "1   : assumedly before job",
        Some(Reason::TimeLimit | Reason::OutOfMemory) => "37  : qmaster enforced h_rt, h_cpu, or h_vmem limit",
        Some(_) => "100 : assumedly after job",
    };
    let padded = [
        ("qname", row.queue(SYSTEM).into()),
        ("hostname", task.node.clone().unwrap_or_default()),
        ("group", row.owner()[2].clone()),
        ("owner", job.user.clone()),
        ("project", row.account().unwrap_or("NONE").into()),
        ("department", "defaultdepartment".into()),
        ("jobname", job.name.clone()),
        ("jobnumber", job.id.to_string()),
        ("taskid", if spec.is_array() { task.index.to_string() } else { "undefined".into() }),
        ("account", spec.note("A").unwrap_or("sge").into()),
        ("priority", spec.priority.to_string()),
        ("qsub_time", time(Some(job.submitted_at))),
        ("start_time", time(task.started_at)),
        ("end_time", time(task.finished_at)),
        ("granted_pe", spec.note("pe").unwrap_or("NONE").into()),
        ("slots", slots(row).to_string()),
        ("failed", failed.into()),
        ("exit_status", task.signal.map_or(task.exit_code.unwrap_or(1), |signal| 128 + signal).to_string()),
        ("ru_wallclock", format!("{}s", row.elapsed())),
        ("ru_maxrss", format!("{:.3}KB", row.peak_mem() as f64 / 1024.0)),
        ("cpu", format!("{:.3}s", row.cpu_seconds())),
        ("maxvmem", format!("{:.3}MB", row.peak_mem() as f64 / 1048576.0)),
    ];
    writeln!(out, "{}", "=".repeat(62))?;
    padded.iter().try_for_each(|(label, text)| writeln!(out, "{label:13}{:20}", printable(text)))
}

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (options, operands) = read_options(GRAMMAR, words)?;
    if let Some(word) = operands.first() {
        return Err(Failure::Usage(format!("invalid option argument {word:?}")));
    }
    let days = options.count::<u16>("d")?.map(|days| Timestamp::now().minus(Duration::from_secs(86_400) * days.into()));
    let (since, until) = (options.read("b", parse_digits_of_time)?.or(days), options.read("e", parse_digits_of_time)?);
    let (named, mut id) = (options.text("j"), options.text("j").and_then(|word| parse_id(&word)));
    if let Some((id, tasks)) = id.as_mut().zip(options.read("t", |range| range.parse().ok())?) {
        id.tasks = Some(tasks);
    }
    let pattern = named.as_deref().filter(|_| id.is_none());
    let query = CompatListingQuery {
        targets: Vec::from_iter(id),
        users: options.list("o"),
        ended_since: since.or(Some(Timestamp(0))),
        ..CompatListingQuery::default()
    };
    let (mut out, mut totals) = (stdout(), BTreeMap::<String, (u64, f64)>::new());
    let take = |row: Row| {
        let is_in_time = row
            .task()
            .and_then(|task| task.started_at.or(task.finished_at))
            .is_some_and(|at| Some(at) >= since && until.is_none_or(|until| at <= until));
        if !is_in_time
            || !row.native_state().is_final()
            || pattern.is_some_and(|pattern| !matches_pattern(pattern, &row.job().name))
        {
            return Ok(());
        }
        let total = totals.entry(if options.has("o") { row.job().user.clone() } else { String::new() }).or_default();
        *total = (total.0 + row.elapsed(), total.1 + row.cpu_seconds());
        if options.has("j") { write_record(&mut out, &row) } else { Ok(()) }
    };
    rows::each(&mut quiet_client(&place)?, query, take).await?;
    match named {
        Some(word) if totals.is_empty() => return Err(bare_error(1, &format!("error: job id {word} not found"))),
        _ if options.has("j") => return Ok(out.flush()?),
        _ => {}
    }
    let width = totals.keys().map(|user| user.len() + 1).fold(6, usize::max) * usize::from(options.has("o"));
    let title = if options.has("o") { format!("{:width$}", "OWNER") } else { "Total System Usage\n".into() };
    writeln!(out, "{title}{TOTALS}\n{}", "=".repeat(width + TOTALS.len()))?;
    for (user, (wall, cpu)) in totals {
        writeln!(out, "{user:width$}{wall:13} {cpu:13.3} {0:13.3} {cpu:13.3} {0:18.3} {0:18.3} {0:18.3}", 0.0)?;
    }
    Ok(out.flush()?)
}
