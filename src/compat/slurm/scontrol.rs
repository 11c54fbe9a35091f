//! `scontrol`.

use std::ffi::OsString;
use std::io::Write;

use super::squeue::MIN_JOB_AGE;
use super::values::{parse_limit, parse_memory};
use super::{VERSION, quiet_client, read_options, records, rows, unknown_job};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_line, printable, stdout};
use crate::client::{Client, ClientError, pick};
use crate::compat::getopt::{Grammar, split_list};
use crate::compat::job::{CLUSTER_NAME, System};
use crate::compat::{as_text, nodes};
use crate::exec::signals::Signals;
use crate::messages::wire::client::{ErrorKind, NodeAction, Request};
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::edit::Edit;
use crate::model::hostlist;
use crate::model::target::{Action, Selector, Target};
use crate::model::time::Timestamp;

pub const GRAMMAR: Grammar = Grammar::of(
    "clusters=       M  yes
     cluster=        -  clusters
     help            h  yes
     oneliner        o  yes
     usage           -  help
     version         V  yes
     all             a  idle
     details         d  idle
     federation      -  idle
     hide            -  idle
     local           -  idle
     quiet           Q  idle
     sibling         -  idle
     verbose         v  idle
     json?           -  no
     uid=            u  no
     yaml?           -  no",
);
const VERBS: [&str; 10] =
    ["show", "hold", "uhold", "release", "requeue", "requeuehold", "update", "ping", "reconfigure", "version"];
const SUBJECTS: [&str; 7] = ["jobs", "nodes", "partitions", "config", "hostnames", "hostlist", "hostlistsorted"];

/// In any case, and perhaps cut short.
fn keyword<const N: usize>(word: &str, known: [&'static str; N]) -> Result<&'static str, Failure> {
    let word = word.to_lowercase();
    let found =
        known.into_iter().find(|name| word.len() > 1 && name.starts_with(if word == "jobid" { "job" } else { &word }));
    found.ok_or_else(|| Failure::Usage(format!("'{word}' is not supported by dunlin, which has {}", known.join(", "))))
}

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (options, operands) = read_options(GRAMMAR, words)?;
    let words = as_text(&operands);
    let (verb, rest) = words.split_first().map_or(("", &[][..]), |(verb, rest)| (verb, rest));
    let (verb, mut client) = (keyword(verb, VERBS)?, quiet_client(&place)?);
    match verb {
        "show" => show(&mut client, rest, options.has("oneliner")).await,
        "update" => update(&mut client, rest).await,
        "reconfigure" => Ok(client.tell(&Request::Reload).await?),
        "version" => Ok(print_line(format!("slurm {VERSION}"))?),
        "ping" => {
            let is_up = client.tell(&Request::Ping(Vec::new())).await.is_ok();
            print_line(format!("Slurmctld(primary) at {CLUSTER_NAME} is {}", if is_up { "UP" } else { "DOWN" }))?;
            if is_up { Ok(()) } else { Err(Failure::Exit(1)) }
        }
        _ => control(&mut client, verb, rest).await,
    }
}

fn strip_key<'a>(word: &'a str, key: &str) -> Option<&'a str> {
    word.split_once('=').filter(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

fn targets(words: &[impl AsRef<str>]) -> Result<Vec<Target>, Failure> {
    let ids: Vec<String> =
        words.iter().map(AsRef::as_ref).flat_map(|word| split_list(strip_key(word, "jobid").unwrap_or(word))).collect();
    if ids.is_empty() {
        return Err(Failure::Usage("too few arguments; name a job".into()));
    }
    Ok(rows::parse_ids(&ids)?)
}

fn in_slurms_words(error: ClientError) -> Failure {
    match error {
        ClientError::Refused(ErrorKind::Missing, cause) => {
            Failure::Refused(format!("Invalid job id specified: {cause}"))
        }
        ClientError::Refused(ErrorKind::Forbidden, cause) => {
            Failure::Refused(format!("Access/permission denied: {cause}"))
        }
        other => other.into(),
    }
}

async fn control(client: &mut Client, verb: &str, words: &[String]) -> Done {
    let actions: &[Action] = match verb {
        "release" => &[Action::Release],
        "requeue" => &[Action::Retry, Action::Requeue],
        "requeuehold" => &[Action::Hold, Action::Requeue, Action::Retry, Action::Hold],
        _ => &[Action::Hold],
    };
    // A job that requeues itself is sent SIGTERM at once, and must still get an answer.
    let (_shield, mut changed) = (Signals::catch(actions.contains(&Action::Requeue).then_some(libc::SIGTERM))?, 0);
    let name = words.first().and_then(|word| strip_key(word, "name").or(strip_key(word, "jobname"))).map(String::from);
    let selector =
        Selector { targets: if name.is_some() { Vec::new() } else { targets(words)? }, name, ..Selector::default() };
    for action in actions {
        let done = client.control(*action, selector.clone()).await.map_err(in_slurms_words)?;
        done.refusal.map_or(Ok(()), |cause| Err(Failure::Refused(cause)))?;
        changed += done.tasks;
    }
    if changed == 0 && actions.contains(&Action::Requeue) {
        return Err(Failure::Refused(
            "the job is pending, or has completed, and dunlin runs no task again that has succeeded".into(),
        ));
    }
    Ok(())
}

async fn update(client: &mut Client, words: &[String]) -> Done {
    let (mut edit, mut jobs, mut nodes, mut state, mut reason) = (Edit::default(), Vec::new(), None, None, "");
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let (key, value) = word.split_once('=').unwrap_or_else(|| (word, words.next().map_or("", String::as_str)));
        let invalid = || Failure::Usage(format!("Invalid {key} value: {value}"));
        match &*key.to_lowercase() {
            "jobid" | "job" => jobs.push(value),
            "nodename" | "node" => nodes = Some(hostlist::expand(value)?),
            "state" => state = Some(value.to_lowercase()),
            "reason" => reason = value,
            "timelimit" | "time" => {
                edit.time_limit_ms = Some(parse_limit(value).filter(|_| !value.starts_with('+')).ok_or_else(invalid)?)
            }
            "partition" => edit.partition = Some(value.into()),
            "mincpusnode" => edit.cpus = Some(value.parse().map_err(|_| invalid())?),
            "minmemorynode" => edit.mem = Some(parse_memory(value).ok_or_else(invalid)?),
            "nice" => edit.priority = Some(value.parse().ok().and_then(i32::checked_neg).ok_or_else(invalid)?),
            "arraytaskthrottle" => {
                edit.max_running = Some(Some(value.parse().map_err(|_| invalid())?).filter(|most| *most > 0))
            }
            "jobname" | "name" => edit.name = Some(value.into()),
            "comment" | "wckey" => drop(edit.notes.insert(key.to_lowercase(), value.into())),
            _ => return Err(Failure::Usage(format!("Update of this parameter is not supported by dunlin: {key}"))),
        }
    }
    let request = match (nodes, state.as_deref()) {
        (None, None) => Request::Edit(targets(&jobs)?, Box::new(edit)),
        (Some(names), Some("drain")) => Request::ChangeNodes(NodeAction::Drain { reason: reason.into() }, names),
        (Some(names), Some("resume" | "undrain" | "idle")) => Request::ChangeNodes(NodeAction::Resume, names),
        _ => return Err(Failure::Usage("for a node, dunlin has State=DRAIN and State=RESUME".into())),
    };
    client.tell(&request).await.map_err(in_slurms_words)
}

async fn show(client: &mut Client, words: &[String], one_line: bool) -> Done {
    let (subject, name) = match words {
        [word] => word.split_once('=').map_or((&**word, None), |(subject, name)| (subject, Some(name))),
        [subject, name] => (&**subject, Some(&**name)),
        _ => return Err(Failure::Usage("say what to show, as in `scontrol show job 7`".into())),
    };
    let mut out = stdout();
    let mut write = |lines: Vec<String>| {
        let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
        if one_line { writeln!(out, "{}", lines.join(" ")) } else { writeln!(out, "{}\n", lines.join("\n   ")) }
    };
    let missing = |what: &str, name: &str| {
        print_line(format!("{what} {} not found", printable(name))).map_or_else(Failure::from, |()| Failure::Exit(1))
    };
    match keyword(subject, SUBJECTS)? {
        "jobs" => {
            let (targets, mut count) = (name.map(|name| targets(&[name])).transpose()?.unwrap_or_default(), 0);
            let since = if name.is_some() { Timestamp(0) } else { Timestamp::now().minus(MIN_JOB_AGE) };
            let write_job = |row| {
                count += 1;
                write(records::job(&row))
            };
            rows::each(
                client,
                CompatListingQuery { targets, ended_since: Some(since), ..CompatListingQuery::default() },
                write_job,
            )
            .await?;
            match (count, name) {
                (0, Some(_)) => return Err(unknown_job()),
                (0, None) => print_line("No jobs in the system")?,
                _ => {}
            }
        }
        "nodes" => {
            let (groups, names) = (
                nodes::partitions(client, System::Slurm).await?,
                name.map(hostlist::expand).transpose()?.unwrap_or_default(),
            );
            let mut partitions = std::collections::HashMap::<&str, Vec<&str>>::new();
            groups.iter().for_each(|group| {
                group
                    .nodes
                    .iter()
                    .for_each(|node| partitions.entry(&node.name).or_default().push(&group.partition.name))
            });
            let nodes = match client.page(&Request::Nodes(names), pick!(Nodes)).await {
                Err(ClientError::Refused(ErrorKind::Missing, _)) => {
                    return Err(missing("Node", name.unwrap_or_default()));
                }
                page => page?.items,
            };
            nodes.iter().try_for_each(|node| {
                write(records::node(node, partitions.get(&*node.name).map_or(&[], Vec::as_slice)))
            })?;
        }
        "partitions" => {
            let mut groups = nodes::partitions(client, System::Slurm).await?;
            groups.retain(|group| name.is_none_or(|name| name == group.partition.name));
            groups.first().ok_or_else(|| missing("Partition", name.unwrap_or_default()))?;
            groups.iter().try_for_each(|group| write(records::partition(group)))?;
        }
        "config" => print_line(records::configuration().join("\n"))?,
        form => {
            let list = name
                .map(String::from)
                .or(std::env::var("SLURM_JOB_NODELIST").ok())
                .ok_or(Failure::Usage("host list is empty".into()))?;
            let mut names = hostlist::expand(&list.split_whitespace().collect::<Vec<_>>().join(","))?;
            (form == "hostlistsorted").then(|| hostlist::sort(&mut names));
            print_line(if form == "hostnames" { names.join("\n") } else { hostlist::compress(&names) })?;
        }
    }
    Ok(out.flush()?)
}
