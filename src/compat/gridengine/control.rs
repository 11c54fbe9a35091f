//! `qdel`, `qhold`, `qrls` and `qalter`.

use std::ffi::OsString;

use super::{
    SYSTEM, grammar, job_grammar, jobs_named, parse_id, ranges, read_options, request, slots, users, words_in,
};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_line, printable};
use crate::client::Client;
use crate::compat::getopt::{Grammar, Options};
use crate::compat::rows::{self, Row};
use crate::compat::{as_text, own_name, partition_info, quiet_client, submit};
use crate::messages::wire::client::Request;
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::edit::Edit;
use crate::model::signal::{Reach, TaskSignal};
use crate::model::spec::JobSpec;
use crate::model::state::State;
use crate::model::target::{Action, Target};

pub const GRAMMAR: Grammar = grammar(
    "h=    -  yes  h
     help  -  yes
     t=    -  yes
     u=    -  yes
     f     -  idle d",
);
/// Between `-notify`'s warning and the end.
const NOTICE: std::time::Duration = std::time::Duration::from_secs(1);

/// Gives each job with the part of it that is meant, and whether some word named none. It says so of those.
async fn select(
    client: &mut Client,
    options: &Options,
    operands: &[OsString],
) -> Result<(Vec<(Row, Target)>, bool), Failure> {
    let mut words = words_in(as_text(operands));
    if options.has("t") && (words.len() != 1 || options.all("t").count() > 1) {
        return Err(Failure::Usage("-t goes with one job; for several, write each as JOB.RANGE".into()));
    }
    // An empty variable in `qdel -u "$WHO"` must not come to mean anyone.
    if (words.is_empty() || options.has("u")) && options.list("u").is_empty() {
        return Err(Failure::Usage("name a job, or a user with -u".into()));
    }
    let (is_all, users, range) = (words.is_empty(), users(options), options.read("t", |range| range.parse().ok())?);
    words.extend(is_all.then(|| "*".into()));
    words.iter_mut().filter(|word| *word == "all").for_each(|word| *word = "*".into());
    let (named, mut chosen, mut is_wanting) = (jobs_named(client, &words, users.clone()).await?, Vec::new(), false);
    for (word, jobs) in words.iter().zip(named) {
        let (id, word) = (parse_id(word), printable(word));
        let (tasks, before) = (id.as_ref().and_then(|id| id.tasks.clone()).or(range.clone()), chosen.len());
        let has_tasks = |row: &&Row| {
            tasks.as_ref().is_none_or(|tasks| row.spec().array.select(tasks).is_ok_and(|spans| !spans.is_empty()))
        };
        chosen.extend(
            jobs.iter()
                .filter(has_tasks)
                .map(|row| (row.clone(), Target { tasks: tasks.clone(), ..row.job().id.into() })),
        );
        if chosen.len() == before {
            is_wanting = true;
            print_line(match (jobs.first().zip(tasks), id) {
                (Some((row, tasks)), _) => format!("job \"{}\" task \"{tasks}\" does not exist", row.job().id),
                _ if is_all => {
                    format!("There is no job registered for the following users: {}", printable(&users.join(", ")))
                }
                (None, Some(_)) => format!("denied: job \"{word}\" does not exist"),
                (None, None) => format!("The job {word} of user(s) {} does not exist", printable(&users.join(", "))),
            })?;
        }
    }
    Ok((chosen, is_wanting))
}

fn targets(chosen: &[(Row, Target)]) -> Vec<Target> {
    chosen.iter().map(|(_, target)| target.clone()).collect()
}

fn subject((row, target): &(Row, Target)) -> String {
    match &target.tasks {
        None => format!("job {}", row.job().id),
        Some(task) if task.count() == 1 => format!("job-array task {}.{task}", row.job().id),
        Some(tasks) => {
            let own = row
                .spec()
                .array
                .select(tasks)
                .unwrap_or_default()
                .into_iter()
                .flat_map(|span| row.spec().array.parts_of(span));
            format!(
                "job-array tasks {} of job {}",
                ranges(&Vec::from_iter(own.map(|part| part.to_string())).join(",")),
                row.job().id
            )
        }
    }
}

fn conclude(lines: Vec<String>, failure_code: Option<u8>) -> Done {
    (!lines.is_empty()).then(|| print_line(lines.join("\n"))).transpose()?;
    failure_code.map_or(Ok(()), |code| Err(Failure::Exit(code)))
}

pub async fn qdel(place: Place, words: Vec<OsString>) -> Done {
    let ((options, operands), mut client) = (read_options(GRAMMAR.only('d'), words)?, quiet_client(&place)?);
    let (chosen, is_wanting) = select(&mut client, &options, &operands).await?;
    let busy =
        Vec::from_iter(chosen.iter().filter(|(row, _)| row.job().tasks.running > 0).map(|(_, target)| target.clone()));
    let mut running = if busy.is_empty() {
        Vec::new()
    } else {
        rows::all(&mut client, CompatListingQuery { targets: busy, ..CompatListingQuery::default() }).await?
    };
    running.retain(|row| row.native_state() == State::Running);
    let warned = Vec::from_iter(running.iter().filter(|row| row.spec().note("notify").is_some()).map(Row::target));
    if !warned.is_empty() {
        // Or the slots that they give up would go to the rest.
        rows::control(&mut client, Action::Hold, targets(&chosen)).await?;
        client.tell(&Request::Signal(warned, TaskSignal { number: libc::SIGUSR2, reach: Reach::Group })).await?;
        tokio::time::sleep(NOTICE).await;
    }
    let changed = rows::control(&mut client, Action::Cancel, targets(&chosen)).await?;
    if changed == 0 && running.is_empty() && !chosen.is_empty() {
        return conclude(
            chosen.iter().map(|one| format!("denied: {} does not exist", subject(one))).collect(),
            Some(1),
        );
    }
    let (me, mut lines) = (own_name(), Vec::new());
    for one @ (job, target) in &chosen {
        let own = &running[running.partition_point(|row| row.job().id < job.job().id)..];
        let own = Vec::from_iter(own.iter().take_while(|row| row.job().id == job.job().id));
        let part = |row: &Row| if row.spec().is_array() { row.target() } else { row.job().id.into() };
        lines.extend(
            own.iter()
                .map(|row| format!("{me} has registered the {} for deletion", subject(&((*row).clone(), part(row))))),
        );
        let all = target.tasks.as_ref().map_or(job.job().tasks.unfinished(), |tasks| tasks.count().into());
        lines.extend((all > own.len() as u64).then(|| format!("{me} has deleted {}", subject(one))));
    }
    conclude(lines, is_wanting.then_some(1))
}

async fn change_hold(place: Place, words: Vec<OsString>, action: Action) -> Done {
    let ((options, operands), mut client) = (read_options(GRAMMAR.only('h'), words)?, quiet_client(&place)?);
    let (chosen, is_wanting) = select(&mut client, &options, &operands).await?;
    let changed = rows::control(&mut client, action, targets(&chosen)).await?;
    let lines = chosen
        .iter()
        .filter(|(row, _)| changed > 0 || row.job().tasks.running > 0)
        .map(|one| format!("modified hold of {}", subject(one)));
    conclude(lines.collect(), is_wanting.then_some(3))
}

pub async fn qhold(place: Place, words: Vec<OsString>) -> Done {
    change_hold(place, words, Action::Hold).await
}

pub async fn qrls(place: Place, words: Vec<OsString>) -> Done {
    change_hold(place, words, Action::Release).await
}

/// A list of resources takes the place of the job's own, but a time limit stays unless another is given.
async fn edit(client: &mut Client, options: &Options, row: &Row) -> Result<Edit, Failure> {
    options.text("N").as_deref().map(request::check_name).transpose()?;
    let (partition, hosts) = request::queues(options)?;
    if hosts.is_some() {
        return Err(Failure::Usage("-q with a host is not supported by dunlin's qalter; use -l hostname".into()));
    }
    let mut edit = Edit {
        name: options.text("N"),
        priority: options.read("p", |text| text.parse().ok())?,
        max_running: options.read("tc", |text| text.parse().ok())?.map(|most| Some(most).filter(|most| *most > 0)),
        partition: partition.filter(|name| name != row.queue(SYSTEM)),
        ..Edit::default()
    };
    if options.has("l") {
        let (resources, mut spec) = (request::resources(options), JobSpec::command(""));
        if let Some(name) = ["s_rt", "slots", "s"].into_iter().find(|name| resources.contains_key(*name)) {
            return Err(Failure::Usage(format!("-l {name} is not supported by dunlin's qalter")));
        }
        let partition_info = partition_info(client, true).await?;
        let mut tests = request::apply_resources(&resources, &partition_info, &mut spec)?;
        tests.extend(row.spec().note("hosts").map(|hosts| request::on_hosts(hosts, &partition_info)).transpose()?);
        edit.counted = row.spec().counted.keys().map(|name| (name.clone(), 0)).chain(spec.counted).collect();
        (edit.time_limit_ms, edit.gpus, edit.exclusive) =
            (spec.time_limit_ms.map(Some), Some(spec.gpus), Some(spec.exclusive));
        (edit.mem, edit.require) = (
            Some(spec.resources.mem.saturating_mul(slots(row).div_ceil(row.node_count()))),
            Some(submit::all_of(tests)),
        );
        edit.notes.insert("l".into(), options.list("l").join(","));
    }
    Ok(edit)
}

pub async fn qalter(place: Place, words: Vec<OsString>) -> Done {
    let ((options, operands), mut client) =
        (read_options(Grammar { permutes: true, ..job_grammar('a') }, words)?, quiet_client(&place)?);
    if options.iter().next().is_none() {
        return Err(Failure::Usage("say what to change".into()));
    }
    let is_hold = |letters: &str| {
        letters.chars().all(|letter| "usoUSOn".contains(letter)).then(|| letters.contains(['u', 's', 'o']))
    };
    let (holds, (chosen, is_wanting), mut lines) =
        (options.read("h", is_hold)?, select(&mut client, &options, &operands).await?, Vec::new());
    for one @ (row, target) in &chosen {
        let edit = edit(&mut client, &options, row).await?;
        if edit != Edit::default() {
            client.tell(&Request::Edit(vec![target.clone()], Box::new(edit))).await?;
        }
        if let Some(holds) = holds {
            rows::control(&mut client, if holds { Action::Hold } else { Action::Release }, vec![target.clone()])
                .await?;
        }
        lines.extend(
            options
                .text("p")
                .map(|priority| format!("{} sets scheduling priority of {} to {priority}", own_name(), subject(one))),
        );
        let changes = [
            ("h", "hold"),
            ("l", "hard resource list"),
            ("q", "hard queue list"),
            ("N", "job name"),
            ("tc", "task concurrency"),
        ];
        lines.extend(
            changes
                .iter()
                .filter(|(name, _)| options.has(name))
                .map(|(_, what)| format!("modified {what} of {}", subject(one))),
        );
    }
    conclude(lines, is_wanting.then_some(1))
}
