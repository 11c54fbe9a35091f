//! `qstat`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use super::jobs::{self, Listed};
use super::records::{self, Form, Kind, attributes};
use super::{FINISHED_JOB, UNKNOWN_JOB, read_options, version};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{say, stdout};
use crate::client::Client;
use crate::compat::columns::{Field, Layout, field};
use crate::compat::getopt::{Grammar, Options};
use crate::compat::job::{CLUSTER_NAME, System};
use crate::compat::text::clock;
use crate::compat::{as_text, partition_info, quiet_client, rows};
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth};
use crate::model::time::Timestamp;

pub const GRAMMAR: Grammar = Grammar::of(
    "1        1  yes
     a        a  yes
     B        B  yes
     c        c  yes   t
     f        f  yes
     F=       F  yes   p
     H        H  yes   p
     help     -  yes
     i        i  yes
     n        n  yes
     q        q  Q
     Q        Q  yes
     r        r  yes
     t        t  yes
     u=       u  yes
     version  -  yes
     x        x  yes
     e        e  idle
     E        E  idle
     l        l  idle  t
     w        w  idle  p
     G        G  no
     J        J  no
     M        M  no
     p        p  no
     R        R  no
     s        s  no
     T        T  no",
);

/// For how long TORQUE lists a job that has ended.
const KEEP_COMPLETED: Duration = Duration::from_secs(300);
const JOB: Kind = Kind { heading: "Job Id: ", tags: ["Job", "Job_Id"], key: "Jobs" };
const QUEUE: Kind = Kind { heading: "Queue: ", tags: ["Queue", "name"], key: "Queue" };
const SERVER: Kind = Kind { heading: "Server: ", tags: ["Server", "name"], key: "Server" };

/// Each is a header and a format.
const TORQUE_TABLE: (&str, &str) = (
    "Job ID                    Name             User            Time Use S Queue\n\
     ------------------------- ---------------- --------------- -------- - -----",
    "%25i %16n %15u %.8t %s %15q",
);
const PRO_TABLE: (&str, &str) = (
    "Job id            Name             User              Time Use S Queue\n\
     ----------------  ---------------- ----------------  -------- - -----",
    "%#17i %16n %16u  %.8t %s %16q",
);
const WIDE_TABLE: (&str, &str) = (
    "                                                                                  Req'd       Req'd       Elap\n\
     Job ID                  Username    Queue    Jobname          SessID  NDS   TSK   Memory      Time    S   Time\n\
     ----------------------- ----------- -------- ---------------- ------ ----- ------ --------- --------- - ---------",
    "%23i %11u %8q %16n     -- %.5N %.6c %.9m %.9l %s %.9e",
);

fn or_dashes(text: Option<String>) -> String {
    text.unwrap_or("--".into())
}

static FIELDS: &[Field<Listed>] = &[
    field("i", "", "", Listed::id),
    field("n", "", "", |job| job.row.name_as_word()),
    field("u", "", "", |job| job.row.job().user.clone()),
    field("t", "", "", |job| {
        if job.row.job().started_at.is_some() { clock(job.row.cpu_seconds() as u64) } else { "0".into() }
    }),
    field("s", "", "", |job| job.state().into()),
    field("q", "", "", |job| job.row.queue(job.system).into()),
    field("N", "", "", |job| job.row.node_count().to_string()),
    field("c", "", "", |job| job.row.cpus().to_string()),
    field("m", "", "", |job| {
        or_dashes(
            Some(job.row.spec().resources.mem >> 20)
                .filter(|mib| *mib > 0)
                .map(|mib| format!("{}mb", mib * job.row.node_count())),
        )
    }),
    field("l", "", "", |job| or_dashes(job.row.limit().map(clock))),
    field("e", "", "", |job| or_dashes(job.row.started_at().map(|_| clock(job.row.elapsed())))),
    field("h", "", "", |job| or_dashes(Some(job.hosts()).filter(|hosts| !hosts.is_empty()))),
];

pub async fn main(system: System, place: Place, words: Vec<OsString>) -> Done {
    let ((options, operands), mut client) = (read_options(GRAMMAR, system, words)?, quiet_client(&place)?);
    let (ids, places): (Vec<String>, Vec<String>) =
        as_text(&operands).into_iter().partition(|word| word.starts_with(char::is_numeric));
    let queues = Vec::from_iter(
        places
            .iter()
            .filter_map(|place| place.split('@').next())
            .filter(|queue| !queue.is_empty() && !options.has("B")),
    );
    let (form, is_pro) = (Form::of(system, &options)?, system == System::PbsPro);
    let known =
        if queues.is_empty() && !options.has("Q") { Vec::new() } else { queue_names(&mut client, system).await? };
    if let Some(queue) = queues.iter().find(|queue| known.iter().all(|name| name != *queue)) {
        say!("qstat: Unknown queue destination {queue}");
        return Err(Failure::Exit(170));
    }
    if options.has("B") || options.has("Q") {
        let wanted = known.into_iter().filter(|name| queues.is_empty() || queues.contains(&name.as_str()));
        return totals(&mut client, system, &options, if options.has("B") { None } else { Some(wanted.collect()) })
            .await;
    }
    let has_history = if is_pro { options.has("x") || options.has("H") } else { !options.has("c") };
    let (mut targets, mut code) = (Vec::new(), 0);
    for (id, (target, row)) in ids.iter().zip(jobs::find(&mut client, &ids).await?) {
        match row {
            None => {
                say!("qstat: Unknown Job Id {id}");
                code = UNKNOWN_JOB;
            }
            Some(row) if is_pro && !has_history && row.job().finished_at.is_some() => {
                say!("qstat: {id} Job has finished, use -x or -H to obtain historical job information");
                code = FINISHED_JOB;
            }
            Some(row) => targets.push((row.job().id, target)),
        }
    }
    let named = |is_part: bool| {
        BTreeSet::from_iter(targets.iter().filter(|(_, target)| target.tasks.is_some() == is_part).map(|(id, _)| *id))
    };
    let (wholes, parted, is_full) = (named(false), named(true), options.has("f") || form != Form::Text);
    let is_wide = options.last_of(&["a", "u", "n", "i", "r", "H"]).is_some();
    let since = if is_pro || !ids.is_empty() { Timestamp(0) } else { Timestamp::now().minus(KEEP_COMPLETED) };
    let query = CompatListingQuery {
        targets: targets.into_iter().map(|(_, target)| target).collect(),
        users: options.list("u").iter().filter_map(|user| Some(user.split('@').next()?.into())).collect(),
        // An array's finished tasks are listed for as long as it is.
        ended_since: has_history.then_some(since).or((options.has("t") || !ids.is_empty()).then(Timestamp::now)),
        depth: if is_full || is_wide || options.has("t") || !ids.is_empty() { Depth::Ranges } else { Depth::Jobs },
        is_summary: !is_full,
        ..CompatListingQuery::default()
    };
    let mut rows =
        if query.targets.is_empty() && !ids.is_empty() { Vec::new() } else { rows::all(&mut client, query).await? };
    rows.retain(|row| queues.is_empty() || queues.contains(&row.queue(system)));
    let is_whole = |id| (wholes.contains(&id) || !parted.contains(&id)) && (is_pro || !options.has("t"));
    let mut listed = jobs::arrange(system, rows, is_whole, |id| options.has("t") || parted.contains(&id));
    for (letter, states) in [("i", "QHW"), ("r", "RB"), ("H", "F")] {
        listed.retain(|job| !options.has(letter) || states.contains(job.state()));
    }
    let mut out = stdout();
    if is_full {
        records::write(&mut out, form, &JOB, listed.iter().map(|job| (job.id(), job.attributes())))?;
    } else if !listed.is_empty() {
        let (header, format) = if is_wide {
            WIDE_TABLE
        } else if is_pro {
            PRO_TABLE
        } else {
            TORQUE_TABLE
        };
        let hosts = if !options.has("n") {
            ""
        } else if options.has("1") {
            "   %h"
        } else {
            "\n   %h"
        };
        let mut layout = Layout::of_format(&format!("{format}{hosts}"), FIELDS)?;
        layout.fit(listed.iter());
        writeln!(out, "{}{header}", if is_wide { format!("\n{CLUSTER_NAME}: \n") } else { String::new() })?;
        listed.iter().try_for_each(|job| layout.write_row(&mut out, job))?;
    }
    out.flush()?;
    if code == 0 { Ok(()) } else { Err(Failure::Exit(code)) }
}

async fn queue_names(client: &mut Client, system: System) -> Result<Vec<String>, Failure> {
    let partition_info = partition_info(client, false).await?;
    let sole = partition_info.lacks_default(system).then(|| system.sole_queue().into());
    Ok(sole.into_iter().chain(partition_info.partitions.into_iter().map(|(view, _)| view.name)).collect())
}

/// Of these queues, or with None of the server.
async fn totals(client: &mut Client, system: System, options: &Options, queues: Option<Vec<String>>) -> Done {
    let rows =
        rows::all(client, CompatListingQuery { depth: Depth::Jobs, is_summary: true, ..CompatListingQuery::default() })
            .await?;
    let (listed, is_server, mut out) = (jobs::arrange(system, rows, |_| true, |_| false), queues.is_none(), stdout());
    let counted = queues.unwrap_or(vec![CLUSTER_NAME.into()]).into_iter().map(|name| {
        let own = || listed.iter().filter(|job| is_server || job.row.queue(system) == name);
        let counts = ["Q", "RB", "H", "W"].map(|states| own().filter(|job| states.contains(job.state())).count());
        (name, counts.iter().sum::<usize>(), counts)
    });
    if options.has("f") {
        let record = |(name, total, [queued, running, held, waiting]): (String, usize, [usize; 4])| {
            let counts = format!("Transit:0 Queued:{queued} Held:{held} Waiting:{waiting} Running:{running} Exiting:0");
            let own: &[(&str, &str)] = match is_server {
                true => &[("server_state", "Active"), ("scheduling", "True"), ("pbs_version", version(system))],
                false => &[("queue_type", "Execution"), ("enabled", "True"), ("started", "True")],
            };
            let own = own.iter().map(|(name, value)| (*name, Some(value.to_string())));
            (name, attributes(own.chain([("total_jobs", Some(total.to_string())), ("state_count", Some(counts))])))
        };
        records::write(
            &mut out,
            Form::of(system, options)?,
            if is_server { &SERVER } else { &QUEUE },
            counted.map(record),
        )?;
        return Ok(out.flush()?);
    }
    let (first, middle, last) = if is_server { ("Server", "", "Status") } else { ("Queue", "Ena Str", "Type") };
    let titles =
        Vec::from_iter(["Max Tot", middle, "Que Run Hld Wat Trn Ext"].into_iter().flat_map(str::split_whitespace));
    let mut line = |first: &str, cells: Vec<String>, last: &str| {
        writeln!(out, "{first:16} {}{last}", String::from_iter(cells.iter().map(|cell| format!("{cell:>5} "))))
    };
    line(first, titles.iter().map(ToString::to_string).collect(), last)?;
    line(&"-".repeat(16), vec!["-----".into(); titles.len()], &"-".repeat(last.len()))?;
    for (name, total, counts) in counted {
        let cells = [0, total]
            .map(|count| count.to_string())
            .into_iter()
            .chain(middle.split_whitespace().map(|_| "yes".into()));
        line(
            &name,
            cells.chain(counts.iter().chain(&[0, 0]).map(ToString::to_string)).collect(),
            if is_server { "Active" } else { "Exec" },
        )?;
    }
    Ok(out.flush()?)
}
