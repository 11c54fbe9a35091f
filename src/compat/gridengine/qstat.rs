//! `qstat`.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, Write};

use super::hosts::{self, Instance};
use super::{SYSTEM, details, grammar, ranges, read_options, slots, users};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{printable, stdout};
use crate::compat::columns::{Field, Layout, field};
use crate::compat::getopt::{Grammar, Options};
use crate::compat::rows::{self, Row};
use crate::compat::text::{element, local, matches_pattern};
use crate::compat::{nodes, quiet_client};
use crate::messages::why::WaitReason;
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::state::State;

pub const GRAMMAR: Grammar = grammar(
    "f         -  yes
     g=        -  yes
     help      -  yes
     j?        -  yes
     ne        -  yes
     q=        -  yes
     r         -  yes
     s=        -  yes
     u=        -  yes
     xml       -  yes
     ncb       -  idle
     explain=  -  no
     ext       -  no
     F?        -  no
     l=        -  no
     pe=       -  no
     pri       -  no
     qs=       -  no
     t         -  no
     U=        -  no
     urg       -  no",
);

const HEADER: &str = "job-ID  prior   name       user         state submit/start at     queue                          slots ja-task-ID ";
const USUAL: &str = "%.7i %p %10n %12u %5s %t %30q %.5c %a";
const IN_QUEUE: &str = "%.7i %p %10n %12u %5s %t %.5c %a";
const PENDING: &str = " - PENDING JOBS - PENDING JOBS - PENDING JOBS - PENDING JOBS - PENDING JOBS";

fn is_running(row: &Row) -> bool {
    row.native_state() == State::Running
}

fn state(row: &Row) -> &'static str {
    match (row.native_state(), row.job().reason) {
        (State::Running, _) => "r",
        (State::Held, _) | (_, Some(WaitReason::Dependency)) => "hqw",
        _ => "qw",
    }
}

fn instance(row: &Row) -> String {
    row.nodes().first().map(|node| format!("{}@{node}", row.queue(SYSTEM))).unwrap_or_default()
}

fn priority(row: &Row) -> String {
    if is_running(row) { "0.50000" } else { "0.00000" }.into()
}

fn time(row: &Row, format: &str) -> String {
    local(row.started_at().unwrap_or(row.job().submitted_at), format)
}

static FIELDS: &[Field<Row>] = &[
    field("i", "", "", |row| row.job().id.to_string()),
    field("p", "", "", priority),
    field("n", "", "", Row::name_as_word),
    field("u", "", "", |row| row.job().user.clone()),
    field("s", "", "", |row| state(row).into()),
    field("t", "", "", |row| time(row, "%m/%d/%Y %H:%M:%S")),
    field("q", "", "", instance),
    field("c", "", "", |row| slots(row).to_string()),
    field("a", "", "", |row| if row.spec().is_array() { ranges(&row.indices()) } else { " ".repeat(7) }),
];

/// By the letters of `-s`.
fn selection(letters: &str) -> Result<impl Fn(&Row) -> bool + use<>, Failure> {
    let (mut wanted, mut rest) = (Vec::new(), letters);
    while !rest.is_empty() {
        let known = ["hu", "ho", "hs", "hd", "hj", "ha", "h", "p", "r", "s", "a"]
            .into_iter()
            .find(|known| rest.starts_with(known));
        let known = known.ok_or_else(|| Failure::Usage(format!("-s {rest} is not supported by dunlin")))?;
        wanted.push(known);
        rest = &rest[known.len()..];
    }
    Ok(move |row: &Row| {
        let own: &[&str] = match (row.native_state(), row.job().reason) {
            (State::Running, _) => &["r"],
            (State::Held, Some(WaitReason::AdminHold)) => &["p", "h", "ho"],
            (State::Held, _) => &["p", "h", "hu"],
            (_, Some(WaitReason::Dependency)) => &["p", "h", "hj", "hd"],
            (_, Some(WaitReason::Begin)) => &["p", "h", "ha"],
            _ => &["p"],
        };
        wanted.iter().any(|letter| *letter == "a" || own.contains(letter))
    })
}

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (options, operands) = read_options(GRAMMAR, words)?;
    if let Some(word) = operands.first() {
        return Err(Failure::Usage(format!("invalid option argument {word:?}")));
    }
    let (mut client, grouping, queues) = (quiet_client(&place)?, options.list("g").concat(), options.list("q"));
    if grouping.contains(|letter| !"cd".contains(letter)) {
        return Err(Failure::Usage(format!("-g {grouping} is not supported by dunlin")));
    } else if options.has("j") {
        return details::show(&mut client, &options).await;
    }
    let is_wanted = |queue: &str, node: Option<&String>| {
        let fits = |item: &String| {
            let (own_queue, host) = item.split_once('@').unwrap_or((item, "*"));
            matches_pattern(own_queue, queue) && node.is_none_or(|node| matches_pattern(host, node))
        };
        queues.is_empty() || queues.iter().any(fits)
    };
    let needs_queues = options.has("f") || grouping.contains('c') || !queues.is_empty();
    let mut groups = if needs_queues { nodes::partitions(&mut client, SYSTEM).await? } else { Vec::new() };
    groups.retain(|group| is_wanted(&group.partition.name, None));
    groups.iter_mut().for_each(|group| group.nodes.retain(|node| is_wanted(&group.partition.name, Some(&node.name))));
    if !queues.is_empty() && groups.is_empty() {
        return Err(Failure::Refused(format!("there is no queue {}", queues.join(","))));
    } else if grouping.contains('c') {
        return hosts::summarise(&groups, options.has("xml"));
    }
    let is_selected = selection(&options.text("s").unwrap_or("a".into()))?;
    let mut rows = rows::all(
        &mut client,
        CompatListingQuery { users: users(&options), is_summary: !options.has("r"), ..CompatListingQuery::default() },
    )
    .await?;
    rows.retain(|row| is_selected(row) && is_wanted(row.queue(SYSTEM), row.nodes().first()));
    let (running, pending): (Vec<Row>, Vec<Row>) = rows.into_iter().partition(is_running);
    let mut by_instance = HashMap::<String, Vec<&Row>>::new();
    running.iter().for_each(|row| by_instance.entry(instance(row)).or_default().push(row));
    let instances = hosts::instances(&groups).filter(|one| !options.has("ne") || by_instance.contains_key(&one.name));
    let instances = Vec::from_iter(instances.map(|one| (by_instance.get(&one.name).cloned().unwrap_or_default(), one)));
    let listing =
        Listing { options: &options, expands: grouping.contains('d'), running: &running, pending: &pending, instances };
    let mut out = stdout();
    if options.has("xml") {
        listing.write_xml(&mut out)?
    } else {
        listing.write(&mut out)?
    }
    Ok(out.flush()?)
}

struct Listing<'a> {
    options: &'a Options,
    expands: bool,
    running: &'a [Row],
    pending: &'a [Row],
    instances: Vec<(Vec<&'a Row>, Instance)>,
}

impl Listing<'_> {
    fn each<'a>(
        &self,
        rows: impl IntoIterator<Item = &'a Row>,
        mut write: impl FnMut(&Row) -> io::Result<()>,
    ) -> io::Result<()> {
        rows.into_iter()
            .try_for_each(|row| if self.expands { row.expanded().try_for_each(|row| write(&row)) } else { write(row) })
    }

    fn write(&self, out: &mut impl Write) -> Done {
        let layout = Layout::of_format(if self.options.has("f") { IN_QUEUE } else { USUAL }, FIELDS)?;
        let write_rows = |out: &mut _, rows: Vec<&Row>| {
            self.each(rows, |row| {
                layout.write_row(out, row)?;
                if self.options.has("r") { write_requests(out, row) } else { Ok(()) }
            })
        };
        if !self.options.has("f") {
            if self.running.len() + self.pending.len() > 0 {
                writeln!(out, "{HEADER}\n{}", "-".repeat(HEADER.len() - 1))?;
            }
            return Ok(write_rows(out, self.running.iter().chain(self.pending).collect())?);
        }
        writeln!(out, "queuename                      qtype resv/used/tot. load_avg arch          states")?;
        for (rows, Instance { name, used, total, arch, state }) in &self.instances {
            let (slots, load) = (format!("0/{used}/{total}"), format!("{used}.00"));
            writeln!(out, "{}\n{name:30.30} BIP   {slots:14} {load:8} {arch:13} {state}", "-".repeat(81))?;
            write_rows(out, rows.clone())?;
        }
        if !self.pending.is_empty() {
            writeln!(out, "\n{0}\n{PENDING}\n{0}", "#".repeat(PENDING.len() + 1))?;
        }
        Ok(write_rows(out, self.pending.iter().collect())?)
    }

    fn write_xml(&self, out: &mut impl Write) -> io::Result<()> {
        let is_full = self.options.has("f");
        writeln!(out, "<?xml version='1.0'?>\n<job_info>\n  <queue_info>")?;
        for (rows, Instance { name, used, total, arch, state }) in self.instances.iter().filter(|_| is_full) {
            let numbers = [used.to_string(), total.to_string(), format!("{used}.00000")];
            let fields = [
                ("name", &**name),
                ("qtype", "BIP"),
                ("slots_used", &numbers[0]),
                ("slots_resv", "0"),
                ("slots_total", &numbers[1]),
                ("load_avg", &numbers[2]),
                ("arch", arch),
                ("state", state),
            ];
            writeln!(out, "    <Queue-List>")?;
            fields
                .iter()
                .filter(|(_, text)| !text.is_empty())
                .try_for_each(|(name, text)| writeln!(out, "      {}", element(name, text)))?;
            self.each(rows.iter().copied(), |row| write_job(out, row, "      ", false))?;
            writeln!(out, "    </Queue-List>")?;
        }
        self.each(self.running.iter().filter(|_| !is_full), |row| write_job(out, row, "    ", true))?;
        writeln!(out, "  </queue_info>\n  <job_info>")?;
        self.each(self.pending, |row| write_job(out, row, "    ", !is_full))?;
        writeln!(out, "  </job_info>\n</job_info>")
    }
}

fn write_job(out: &mut impl Write, row: &Row, indent: &str, names_queue: bool) -> io::Result<()> {
    let (job, (kind, moment)) =
        (row.job(), if is_running(row) { ("running", "JAT_start_time") } else { ("pending", "JB_submission_time") });
    let fields = [
        ("JB_job_number", Some(job.id.to_string())),
        ("JAT_prio", Some(priority(row))),
        ("JB_name", Some(job.name.clone())),
        ("JB_owner", Some(job.user.clone())),
        ("state", Some(state(row).into())),
        (moment, Some(time(row, "%Y-%m-%dT%H:%M:%S"))),
        ("queue_name", names_queue.then(|| instance(row))),
        ("slots", Some(slots(row).to_string())),
        ("tasks", row.spec().is_array().then(|| ranges(&row.indices()))),
    ];
    writeln!(out, "{indent}<job_list state=\"{kind}\">")?;
    fields
        .into_iter()
        .filter_map(|(name, text)| Some(element(name, &text?)))
        .try_for_each(|line| writeln!(out, "{indent}  {line}"))?;
    writeln!(out, "{indent}</job_list>")
}

fn write_requests(out: &mut impl Write, row: &Row) -> io::Result<()> {
    let environment = row.spec().note("pe").map(|name| format!("{name} {}", slots(row)));
    let resources = row
        .spec()
        .note("l")
        .into_iter()
        .flat_map(|list| list.split_terminator(','))
        .map(|item| format!("{item} (0.000000)"));
    let lines = [
        ("Full jobname:", Some(row.job().name.clone())),
        ("Master Queue:", is_running(row).then(|| instance(row))),
        ("Requested PE:", environment.clone()),
        ("Granted PE:", environment.filter(|_| is_running(row))),
        ("Hard Resources:", Some(resources.collect::<Vec<_>>().join(" "))),
        ("Soft Resources:", Some(String::new())),
        ("Binding:", Some("NONE".into())),
    ];
    lines.into_iter().try_for_each(|(label, text)| {
        text.map_or(Ok(()), |text| writeln!(out, "       {label:18}{}", printable(&text)))
    })
}
