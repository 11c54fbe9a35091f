//! `sacct`.

use std::ffi::OsString;
use std::io::Write;

use super::rows::{self, Filter, Row};
use super::values::{long_span, moment, parse_moment, size};
use super::{accounting_format, own_name, quiet_client, read_options, users_named};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_line, stdout};
use crate::compat::columns::{Field, field};
use crate::compat::getopt::{Grammar, Options, split_list};
use crate::compat::job::CLUSTER_NAME;
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::spec::Program;
use crate::model::time::Timestamp;
use crate::net::unix::own_uid;

pub const GRAMMAR: Grammar = Grammar::of(
    "accounts=       A  account
     account=        -  yes
     allocations     X  yes
     allusers        a  yes
     array           -  yes
     brief           b  yes
     clusters=       M  yes
     cluster=        -  clusters
     delimiter=      -  yes
     endtime=        E  yes
     format=         o  yes    -  FORMAT
     fields=         -  format
     help            h  yes
     helpformat      e  yes
     jobs=           j  yes
     long            l  yes
     name=           -  yes
     nodelist=       N  yes
     noheader        n  yes
     parsable        p  yes
     parsable2       P  yes
     partition=      r  yes
     qos=            q  yes
     starttime=      S  yes
     state=          s  states
     states=         -  yes
     uid=            -  user
     units=          -  yes
     usage           -  help
     user=           u  yes
     version         V  yes
     allclusters     L  idle
     duplicates      D  idle
     federation      -  idle
     local           -  idle
     noconvert       -  idle
     verbose         v  idle
     associations=   x  no
     batch-script    B  no
     completion      c  no
     constraints=    C  no
     env-vars        -  no
     file=           f  no
     flags=          F  no
     gid=            g  no
     group=          -  no
     json?           -  no
     ncpus=          I  no
     nnodes=         i  no
     reason=         R  no
     timelimit-max=  K  no
     timelimit-min=  k  no
     truncate        T  no
     wckeys=         W  no
     yaml?           -  no",
);

const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF: &str = "JobID,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxRSS,AveRSS,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES";
const WIDTHS: &str = "JobID%-12 JobIDRaw%-12 ExitCode%8 Submit%19 Start%19 End%19 Eligible%19 NNodes%8 NTasks%8 ReqCPUS%8 ReqNodes%8 User%9 \
    Group%9 UID%6 GID%6 NodeList%15 Reason%22 Comment%14 WorkDir%20 DerivedExitCode%15 Constraints%19 SubmitLine%20";

/// The columns that a job's summary is enough for.
const IN_SUMMARY: &str = "JobID JobIDRaw JobName Partition Account AllocCPUS NCPUS NNodes State ExitCode User NodeList Submit Start End \
    Elapsed Timelimit TotalCPU MaxRSS ReqMem";

thread_local! {
    /// A power of 1024, and its letter.
    static UNIT: std::cell::Cell<Option<(i32, char)>> = const { std::cell::Cell::new(None) };
}

fn in_unit(bytes: u64, usual: impl FnOnce(u64) -> String) -> String {
    let scaled = |(power, letter)| {
        format!("{:.2}", bytes as f64 / 1024f64.powi(power)).trim_end_matches(".00").to_owned() + &String::from(letter)
    };
    UNIT.get().map_or_else(|| usual(bytes), scaled)
}

/// A step's row leaves it blank.
fn of_job(row: &Row, value: impl ToString) -> String {
    if row.is_batch { String::new() } else { value.to_string() }
}

fn note(row: &Row, name: &str) -> String {
    of_job(row, row.spec().note(name).unwrap_or_default())
}

fn step_name(row: &Row) -> &'static str {
    if matches!(row.spec().program, Program::Script { .. }) || row.compat().is_none() { "batch" } else { "0" }
}

fn with_step(row: &Row, id: impl ToString) -> String {
    id.to_string() + &if row.is_batch { format!(".{}", step_name(row)) } else { String::new() }
}

fn cpu_time(row: &Row) -> String {
    match (row.task().and_then(|task| task.cpu_seconds).unwrap_or(0.0) * 1000.0) as u64 {
        millis @ 1..3_600_000 => format!("{:02}:{:02}.{:03}", millis / 60_000, millis / 1000 % 60, millis % 1000),
        millis => long_span(millis / 1000),
    }
}

fn peak_memory(row: &Row) -> String {
    let peak = row.task().and_then(|task| task.peak_mem).filter(|_| row.is_batch);
    peak.map(|bytes| in_unit(bytes as u64, |bytes| format!("{}K", bytes >> 10))).unwrap_or_default()
}

macro_rules! fields {
    ($($name:literal => $read:expr,)+) => { &[$(field("", $name, $name, $read)),+] };
}

static FIELDS: &[Field<Row>] = fields! {
    "Account" => |row| row.account().unwrap_or_default().into(),
    "AllocCPUS" => |row| row.cpus().to_string(),
    "AllocNodes" => |row| row.node_count().to_string(),
    "AllocTRES" => |row| row.task().map(|_| row.resources()).unwrap_or_default(),
    "AveCPU" => |row| if row.is_batch { cpu_time(row) } else { String::new() },
    "AveRSS" => peak_memory,
    "Cluster" => |_| CLUSTER_NAME.into(),
    "Comment" => |row| note(row, "comment"),
    "Constraints" => |row| note(row, "constraint"),
    "CPUTime" => |row| long_span(row.elapsed() * row.cpus()),
    "CPUTimeRAW" => |row| (row.elapsed() * row.cpus()).to_string(),
    "DerivedExitCode" => |row| of_job(row, "0:0"),
    "Elapsed" => |row| long_span(row.elapsed()),
    "ElapsedRaw" => |row| row.elapsed().to_string(),
    "Eligible" => |row| moment(row.spec().begin.or(Some(row.job().submitted_at)), ""),
    "End" => |row| moment(row.ended_at(), "Unknown"),
    "ExitCode" => Row::exit,
    "GID" => |row| of_job(row, &row.owner()[1]),
    "Group" => |row| of_job(row, &row.owner()[2]),
    "JobID" => |row| with_step(row, row.id()),
    "JobIDRaw" => |row| with_step(row, row.number()),
    "JobName" => |row| if row.is_batch && step_name(row) == "batch" { "batch".into() } else { row.job().name.clone() },
    "MaxRSS" => peak_memory,
    "NCPUS" => |row| row.cpus().to_string(),
    "NNodes" => |row| row.node_count().to_string(),
    "NodeList" => |row| if row.nodes().is_empty() { "None assigned".into() } else { row.node_list() },
    "NTasks" => |row| if row.is_batch { row.ranks().to_string() } else { String::new() },
    "Partition" => |row| of_job(row, row.partition()),
    "Priority" => |row| of_job(row, row.spec().priority),
    "QOS" => |row| of_job(row, "normal"),
    "Reason" => |row| of_job(row, if row.state() == "PENDING" { row.reason() } else { "None" }),
    "ReqCPUS" => |row| row.cpus().to_string(),
    "ReqMem" => |row| of_job(row, in_unit(row.spec().resources.mem.saturating_mul(row.node_count()), size)),
    "ReqNodes" => |row| row.node_count().to_string(),
    "ReqTRES" => |row| of_job(row, row.resources()),
    "Reserved" => |row| of_job(row, long_span(row.started_at().or(row.ended_at()).unwrap_or_else(Timestamp::now).since(row.job().submitted_at).as_secs())),
    "Restarts" => |row| of_job(row, row.restarts()),
    "Start" => |row| moment(row.started_at(), if row.native_state().is_final() { "None" } else { "Unknown" }),
    "State" => |row| row.state().into(),
    "Submit" => |row| moment(row.started_at().filter(|_| row.is_batch).or(Some(row.job().submitted_at)), ""),
    "Suspended" => |_| long_span(0),
    "Timelimit" => |row| of_job(row, row.limit().map_or("UNLIMITED".into(), long_span)),
    "TimelimitRaw" => |row| of_job(row, row.limit().map_or("UNLIMITED".into(), |limit| limit.div_ceil(60).to_string())),
    "TotalCPU" => cpu_time,
    "UID" => |row| of_job(row, &row.owner()[0]),
    "User" => |row| of_job(row, &row.job().user),
    "WCKey" => |row| note(row, "wckey"),
    "WorkDir" => |row| of_job(row, &row.spec().cwd),
    // Not measured, and blank as where Slurm gathers no such figures.
    "AveDiskRead" => blank, "AveDiskWrite" => blank, "AvePages" => blank, "AveVMSize" => blank, "ConsumedEnergy" => blank,
    "MaxDiskRead" => blank, "MaxDiskWrite" => blank, "MaxPages" => blank, "MaxRSSNode" => blank, "MaxRSSTask" => blank,
    "MaxVMSize" => blank, "MinCPU" => blank, "Reservation" => blank, "SubmitLine" => blank, "SystemCPU" => blank, "UserCPU" => blank,
};

fn blank(_: &Row) -> String {
    String::new()
}

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (given, operands) = read_options(GRAMMAR, words)?;
    if !operands.is_empty() {
        return Err(Failure::Usage(format!("Unknown arguments: {}", operands.join(" ".as_ref()).display())));
    }
    if given.has("helpformat") {
        return Ok(print_line(FIELDS.iter().map(|field| field.title).collect::<Vec<_>>().join("\n"))?);
    }
    let options = if given.last_of(&["format", "brief", "long"]).is_some() {
        given
    } else {
        GRAMMAR.read_variables("SACCT_")?.under(given)
    };
    let mut items = [options.has("brief").then_some(BRIEF), options.has("long").then_some(LONG)]
        .into_iter()
        .flatten()
        .flat_map(split_list)
        .collect::<Vec<_>>();
    items.extend(options.list("format"));
    let items = if items.is_empty() { split_list(USUAL) } else { items };
    let layout = accounting_format::layout(&items, FIELDS, WIDTHS, &options)?;
    UNIT.set(options.read("units", |text| {
        "KMGTP"
            .chars()
            .zip(1..)
            .find(|(letter, _)| text.to_uppercase().starts_with(*letter))
            .map(|(letter, power)| (power, letter))
    })?);
    let (mut query, until) = read_query(&options)?;
    query.is_summary = layout.is_within(IN_SUMMARY);
    let (since, filter, mut out) = (query.ended_since, Filter::read(&options)?, stdout());
    query.states = filter.native_states();
    let ids = options.list("jobs");
    let wants_step = |row: &Row| {
        ids.is_empty() || ids.iter().any(|id| id.split_once('.').is_none_or(|(_, step)| step == step_name(row)))
    };
    // Whoever has only these numbers, and did not name jobs by them, could not find an array that they have submitted.
    let shows = |title| layout.columns.iter().any(|column| column.field.title == title);
    let (sums_up, mut summed) = (options.has("name") && shows("JobIDRaw") && !shows("JobID"), None);
    accounting_format::write_header(&layout, &options, &mut out)?;
    let write = |row: Row| {
        if !filter.admits(&row)
            || row.ended_at().is_some_and(|at| Some(at) < since)
            || until.is_some_and(|until| row.job().submitted_at > until)
        {
            return Ok(());
        }
        if sums_up && row.spec().is_array() && summed.replace(row.job().id) != Some(row.job().id) {
            layout.write_row(&mut out, &row.summary())?;
        }
        match row.task() {
            None if options.has("array") => row.expanded().try_for_each(|row| layout.write_row(&mut out, &row)),
            None if sums_up && row.index().is_none() => Ok(()),
            Some(_) if !options.has("allocations") && wants_step(&row) => {
                layout.write_row(&mut out, &row)?;
                layout.write_row(&mut out, &row.into_batch_step())
            }
            _ => layout.write_row(&mut out, &row),
        }
    };
    rows::each(&mut quiet_client(&place)?, query, write).await?;
    Ok(out.flush()?)
}

/// With the latest submit that is wanted.
fn read_query(options: &Options) -> Result<(CompatListingQuery, Option<Timestamp>), Failure> {
    let ids: Vec<String> =
        options.list("jobs").iter().map(|id| id.split('.').next().unwrap_or_default().into()).collect();
    let time = |name| options.read(name, |text| parse_moment(text, false));
    let usual = if ids.is_empty() { parse_moment("today", false) } else { Some(Timestamp(0)) };
    let mut users = users_named(options);
    users.extend((users.is_empty() && ids.is_empty() && !options.has("allusers") && own_uid() != 0).then(own_name));
    let query = CompatListingQuery {
        targets: rows::parse_ids(&ids)?,
        users,
        names: options.list("name"),
        ended_since: time("starttime")?.or(usual),
        ..CompatListingQuery::default()
    };
    Ok((query, time("endtime")?))
}
