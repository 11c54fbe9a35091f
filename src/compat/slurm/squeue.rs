//! `squeue`.

use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use super::rows::{self, Filter, Row};
use super::values::{date_line, moment, or_null, short_span, short_state};
use super::{quiet_client, read_options, unknown_job, users_named};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::stdout;
use crate::client::Client;
use crate::compat::columns::{self, Field, Layout, field};
use crate::compat::getopt::{Grammar, Options, split_list};
use crate::compat::job::CLUSTER_NAME;
use crate::compat::rows::all;
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth};
use crate::model::time::Timestamp;

/// For how long a job that has ended can be asked for.
pub const MIN_JOB_AGE: Duration = Duration::from_secs(300);

pub const GRAMMAR: Grammar = Grammar::of(
    "account=        A  yes    -  ACCOUNT
     array           r  yes    -  ARRAY
     clusters=       M  yes
     cluster=        -  clusters
     format=         o  yes    -  FORMAT
     Format=         O  yes    -  FORMAT2
     help            -  yes
     iterate=        i  yes
     jobs?           j  yes
     long            l  yes
     me              -  yes
     name=           n  yes    -  NAMES
     nodelist=       w  yes
     noheader        h  yes
     partition=      p  yes    -  PARTITION
     partitions=     -  partition
     qos=            q  yes    -  QOS
     sort=           S  yes    -  SORT
     start           -  yes
     states=         t  yes    -  STATES
     usage           -  help
     user=           u  yes    -  USERS
     users=          -  user
     version         V  yes
     all             a  idle
     federation      -  idle
     hide            -  idle
     local           -  idle
     noconvert       -  idle
     only-job-state  -  idle
     priority        P  idle
     sibling         -  idle
     verbose         v  idle
     json?           -  no
     licenses=       L  no
     reservation=    R  no
     steps?          s  no
     yaml?           -  no",
);

const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const STARTS: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

/// The columns that a job's summary is enough for.
const IN_SUMMARY: &str = "JOBID PARTITION NAME USER ST STATE TIME TIME_LIMIT TIME_LEFT NODES CPUS NODELIST NODELIST(REASON) REASON ACCOUNT \
    ARRAY_JOB_ID ARRAY_TASK_ID SUBMIT_TIME";

fn note(row: &Row, name: &str) -> String {
    or_null(row.spec().note(name))
}

fn limited(seconds: Option<u64>) -> String {
    seconds.map_or("UNLIMITED".into(), short_span)
}

fn gres(row: &Row) -> String {
    if row.spec().gpus.0 > 0 { format!("gres:gpu:{}", row.spec().gpus.count()) } else { "N/A".into() }
}

static FIELDS: &[Field<Row>] = &[
    field("a", "Account", "ACCOUNT", |row| or_null(row.account())),
    field("b", "tres-per-node Gres", "TRES_PER_NODE", gres),
    field("c", "MinCpus", "MIN_CPUS", |row| row.spec().resources.cpus.to_string()),
    field("d", "MinTmpDisk", "MIN_TMP_DISK", |_| "0".into()),
    field("e", "EndTime", "END_TIME", |row| moment(row.end(), if row.started_at().is_some() { "NONE" } else { "N/A" })),
    field("f", "Feature", "FEATURES", |row| note(row, "constraint")),
    field("g", "GroupName", "GROUP", |row| row.owner()[2].clone()),
    field("h", "OverSubscribe", "OVER_SUBSCRIBE", |row| if row.spec().exclusive { "NO" } else { "OK" }.into()),
    field("i", "JobArrayID", "JOBID", Row::id),
    field("j", "Name", "NAME", |row| row.job().name.clone()),
    field("k", "Comment", "COMMENT", |row| note(row, "comment")),
    field("l", "TimeLimit", "TIME_LIMIT", |row| limited(row.limit())),
    field("m", "MinMemory", "MIN_MEMORY", Row::memory),
    field("n", "ReqNodes", "REQ_NODES", |row| row.spec().note("nodelist").unwrap_or_default().into()),
    field("o", "Command", "COMMAND", |row| or_null(row.command().as_deref())),
    field("pQ", "Priority PriorityLong", "PRIORITY", |row| row.spec().priority.to_string()),
    field("q", "QOS", "QOS", |_| "normal".into()),
    field("r", "Reason", "REASON", |row| row.reason().into()),
    field("t", "StateCompact", "ST", |row| short_state(row.state()).into()),
    field("u", "UserName", "USER", |row| row.job().user.clone()),
    field("v", "Reservation", "RESERVATION", |_| or_null(None)),
    field("w", "WCKey", "WCKEY", |row| note(row, "wckey")),
    field("x", "ExcNodes", "EXC_NODES", |row| row.spec().note("exclude").unwrap_or_default().into()),
    field("y", "Nice", "NICE", |row| (-i64::from(row.spec().priority)).to_string()),
    field("z", "sct", "S:C:T", |_| "*:*:*".into()),
    field("A", "JobID", "JOBID", |row| row.number().to_string()),
    field("B", "BatchHost", "EXEC_HOST", |row| row.nodes().first().map_or("n/a".into(), Clone::clone)),
    field("C", "NumCPUs", "CPUS", |row| row.cpus().to_string()),
    field("D", "NumNodes", "NODES", |row| row.node_count().to_string()),
    field("E", "Dependency", "DEPENDENCY", |row| or_null(row.dependency().as_deref())),
    field("F", "ArrayJobID", "ARRAY_JOB_ID", |row| row.job().id.to_string()),
    field("G", "GroupID", "GROUP", |row| row.owner()[1].clone()),
    field("H", "Sockets", "SOCKETS_PER_NODE", |_| "*".into()),
    field("I", "Cores", "CORES_PER_SOCKET", |_| "*".into()),
    field("J", "Threads", "THREADS_PER_CORE", |_| "*".into()),
    field(
        "K",
        "ArrayTaskID",
        "ARRAY_TASK_ID",
        |row| if row.spec().is_array() { row.index_text() } else { "N/A".into() },
    ),
    field("L", "TimeLeft", "TIME_LEFT", |row| limited(row.limit().map(|limit| limit.saturating_sub(row.elapsed())))),
    field("M", "TimeUsed", "TIME", |row| short_span(row.elapsed())),
    field("N", "NodeList", "NODELIST", Row::node_list),
    field("O", "Contiguous", "CONTIGUOUS", |_| "0".into()),
    field("P", "Partition", "PARTITION", |row| row.partition().into()),
    field("R", "ReasonList", "NODELIST(REASON)", |row| {
        if row.reason() == "None" && row.state() != "PENDING" { row.node_list() } else { format!("({})", row.reason()) }
    }),
    field("S", "StartTime", "START_TIME", |row| moment(row.started_at().or(row.spec().begin), "N/A")),
    field("T", "State", "STATE", |row| row.state().into()),
    field("U", "UserID", "UID", |row| row.owner()[0].clone()),
    field("V", "SubmitTime", "SUBMIT_TIME", |row| moment(Some(row.job().submitted_at), "")),
    field("W", "Licenses", "LICENSES", |row| note(row, "licenses")),
    field("X", "CoreSpec", "CORE_SPEC", |_| "N/A".into()),
    field("Y", "SchedNodes", "SCHEDNODES", |_| or_null(None)),
    field("Z", "WorkDir", "WORK_DIR", |row| row.spec().cwd.to_string()),
    field("", "Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
    field("", "cpus-per-task", "CPUS_PER_TASK", |row| {
        row.compat().and_then(|compat| compat.cpus_per_rank).unwrap_or(1).to_string()
    }),
    field("", "EligibleTime", "ELIGIBLE_TIME", |row| moment(row.spec().begin.or(Some(row.job().submitted_at)), "")),
    field("", "exit_code", "EXIT_CODE", |row| {
        row.task().map_or(0, |task| task.exit_code.unwrap_or(0) << 8 | task.signal.unwrap_or(0)).to_string()
    }),
    field("", "NumTasks", "TASKS", |row| row.ranks().to_string()),
    field("", "PendingTime", "PENDING_TIME", |row| {
        row.started_at().unwrap_or_else(Timestamp::now).since(row.job().submitted_at).as_secs().to_string()
    }),
    field("", "Requeue", "REQUEUE", |row| u8::from(row.spec().rerun).to_string()),
    field("", "RestartCnt", "RESTART_COUNT", |row| row.restarts().to_string()),
    field("", "StdErr", "STDERR", |row| row.file(&row.spec().stderr)),
    field("", "StdOut", "STDOUT", |row| row.file(&row.spec().stdout)),
    field("", "tres-alloc tres", "TRES_ALLOC", Row::resources),
];

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (given, operands) = read_options(GRAMMAR, words)?;
    let options = GRAMMAR.read_variables("SQUEUE_")?.under(given);
    let mut ids = options.list("jobs");
    match &operands[..] {
        [] => {}
        [list] if options.has("jobs") => ids.extend(split_list(&list.to_string_lossy())),
        [.., word] => return Err(Failure::Usage(format!("Unrecognized option: {}", word.display()))),
    }
    let query = CompatListingQuery {
        targets: rows::parse_ids(&ids)?,
        users: users_named(&options),
        names: options.list("name"),
        ..CompatListingQuery::default()
    };
    let (mut client, pause) = (quiet_client(&place)?, options.count::<u64>("iterate")?);
    loop {
        list(&mut client, query.clone(), &options).await?;
        let Some(seconds) = pause else { return Ok(()) };
        writeln!(std::io::stdout())?;
        tokio::time::sleep(Duration::from_secs(seconds)).await;
    }
}

async fn list(client: &mut Client, mut query: CompatListingQuery, options: &Options) -> Done {
    let layout = match options.last_of(&["format", "Format", "long", "start"]) {
        Some("format") => Layout::of_format(&options.text("format").unwrap_or_default(), FIELDS),
        Some("Format") => Layout::of_names(&options.text("Format").unwrap_or_default(), FIELDS),
        Some("long") => Layout::of_format(LONG, FIELDS),
        Some(_) => Layout::of_format(STARTS, FIELDS),
        None => Layout::of_format(USUAL, FIELDS),
    }?;
    query.is_summary = layout.is_within(IN_SUMMARY) && !options.has("sort");
    let mut filter = Filter::read(options)?;
    if filter.states.is_empty() {
        filter.states = if options.has("start") { vec!["PENDING"] } else { vec!["PENDING", "RUNNING"] };
    }
    let is_unfinished =
        |state: &&str| matches!(*state, "PENDING" | "RUNNING" | "COMPLETING" | "CONFIGURING" | "SUSPENDED");
    let (recently, mut rows) = (Timestamp::now().minus(MIN_JOB_AGE), Vec::new());
    query.ended_since = (!filter.states.iter().all(is_unfinished)).then_some(recently);
    query.states = filter.native_states();
    let keep = |row: Row| {
        rows.extend((filter.admits(&row) && row.ended_at().is_none_or(|at| at >= recently)).then_some(row));
        Ok(())
    };
    rows::each(client, query.clone(), keep).await?;
    if rows.is_empty()
        && query.targets.len() == 1
        && all(
            client,
            CompatListingQuery {
                targets: query.targets,
                ended_since: Some(recently),
                depth: Depth::Jobs,
                ..CompatListingQuery::default()
            },
        )
        .await?
        .is_empty()
    {
        return Err(unknown_job());
    }
    rows.sort_by(|one, other| order(one).cmp(&order(other)));
    columns::sort(&mut rows, &options.list("sort"), FIELDS)?;
    let mut out = stdout();
    if !options.has("noheader") {
        (options.has("long") || options.has("iterate")).then(|| writeln!(out, "{}", date_line())).transpose()?;
        options.has("clusters").then(|| writeln!(out, "CLUSTER: {CLUSTER_NAME}")).transpose()?;
        layout.write_header(&mut out)?;
    }
    for row in &rows {
        if options.has("array") {
            row.expanded().try_for_each(|row| layout.write_row(&mut out, &row))
        } else {
            layout.write_row(&mut out, row)
        }?;
    }
    Ok(out.flush()?)
}

/// By partition and state, and then by priority, which held jobs have none of.
fn order(row: &Row) -> (&str, &'static str, bool, std::cmp::Reverse<i32>) {
    (
        row.partition(),
        row.state(),
        row.native_state() == crate::model::state::State::Held,
        std::cmp::Reverse(row.spec().priority),
    )
}
