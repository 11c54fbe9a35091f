//! A step: `srun` inside an allocation.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::need::Counts;
use super::{request, values};
use crate::cli::console::{Console, Diversion, Manner, Part};
use crate::cli::error::{Done, Failure};
use crate::cli::keyboard;
use crate::cli::output::say;
use crate::cli::steps::{as_this_process, parts_of};
use crate::compat::getopt::Options;
use crate::compat::job::slurm::step_variables;
use crate::compat::job::{CompatSpec, StepRank};
use crate::exec::process;
use crate::messages::wire::client::Allocation;
use crate::messages::wire::tunnel::{Launch, RankEnd};
use crate::model::environment::Environment;
use crate::model::limits::RANKS;
use crate::model::spec::Stream;
use crate::model::steps::{Room, StepNeed, StepPart};
use crate::model::{Invalid, invalid};

const JOB_OPTIONS: [&str; 5] = ["signal", "licenses", "dependency", "hold", "begin"];
const SIGNALS: [(i32, &str); 6] = [
    (libc::SIGHUP, "Hangup"),
    (libc::SIGINT, "Interrupt"),
    (libc::SIGABRT, "Aborted"),
    (libc::SIGKILL, "Killed"),
    (libc::SIGSEGV, "Segmentation fault"),
    (libc::SIGTERM, "Terminated"),
];

/// By `--immediate`.
pub fn patience(options: &Options) -> Result<Option<Duration>, Invalid> {
    let seconds = options.read("immediate", |text| text.parse::<u32>().ok())?.or(options.has("immediate").then_some(1));
    Ok(seconds.map(|seconds| Duration::from_secs(seconds.max(1).into())))
}

/// Returns the exit code that Slurm gives.
pub fn obituary(rank: u32, node: &str, end: &RankEnd) -> u8 {
    let code = if matches!(end, RankEnd::Unstarted(_)) { libc::ENOENT as u8 } else { end.exit_code() };
    let signal_name = SIGNALS.iter().find(|(number, _)| *end == RankEnd::Signal(*number));
    let cause = match (end, signal_name) {
        (RankEnd::Exit(_), _) => format!("Exited with exit code {code}"),
        (_, Some((_, name))) => name.to_string(),
        _ => end.to_string(),
    };
    say!("srun: error: {node}: task {rank}: {cause}");
    code
}

/// What the options leave open is as the job asked for it.
fn need(options: &Options, allocation: &Allocation) -> Result<StepNeed, Invalid> {
    let (counts, job) =
        (Counts::read(options)?, allocation.spec.compat.as_deref().cloned().unwrap_or(CompatSpec::default()));
    let (all, place_of) = (allocation.shares.len() as u32, |name: &String| {
        allocation.shares.iter().position(|share| share.node == *name)
    });
    let Some(mut required) = counts.listed.iter().map(place_of).collect::<Option<Vec<usize>>>() else {
        invalid!("--nodelist names a node that is not the job's");
    };
    if let Some(name) = counts
        .counted
        .iter()
        .find(|(name, count)| allocation.spec.counted.get(*name) < Some(count))
        .map(|(name, _)| name)
    {
        invalid!("Invalid generic resource (gres) specification: the job does not have that much of {name}");
    }
    let mut excluded: Vec<usize> = counts.excluded.iter().filter_map(place_of).collect();
    let first = options.read("relative", |text| text.parse().ok().filter(|first| *first < all as usize))?;
    excluded.extend(0..first.unwrap_or(0));
    let usable = if required.is_empty() { all.saturating_sub(excluded.len() as u32) } else { required.len() as u32 };
    let nodes = counts.nodes.map_or(usable, |(least, most)| usable.clamp(least, most));
    if nodes < required.len() as u32 {
        excluded.extend((0..all as usize).filter(|place| !required.contains(place)));
        required.clear();
    }
    let is_own_job =
        std::env::var("SLURM_JOB_ID").is_ok_and(|id| id == allocation.attempt_context().number().to_string());
    let exported = std::env::var("SLURM_NTASKS")
        .ok()
        .and_then(|text| text.parse::<u32>().ok())
        .filter(|ranks| is_own_job && *ranks > 0);
    let inherited = exported
        .or(job.ranks)
        .map(|ranks| if nodes == all { ranks } else { ranks.div_ceil(all).saturating_mul(nodes) });
    let ranks =
        counts.ranks.or(counts.ranks_per_node.map(|each| each.saturating_mul(nodes))).or(inherited).unwrap_or(nodes);
    if ranks > RANKS {
        invalid!("a step may have {RANKS} tasks at most");
    }
    let (ranks, nodes) = if options.has("pty") { (1, 1) } else { (ranks, nodes.min(ranks)) };
    let own_cpus = counts.cpus_per_rank.or(std::env::var("SRUN_CPUS_PER_TASK").ok().and_then(|text| text.parse().ok()));
    let gpus_per_node = counts.gpus_per_node.or(counts.gpus.map(|gpus| gpus.div_ceil(nodes.max(1)))).unwrap_or(0);
    let need = StepNeed {
        ranks,
        nodes,
        most_per_node: counts.ranks_per_node,
        cpus_per_rank: if options.has("overcommit") { 0 } else { own_cpus.unwrap_or(1) },
        gpus_per_rank: counts.gpus_per_rank.unwrap_or(0),
        gpus_per_node,
        required,
        excluded,
        // One inside another would wait for what that holds.
        overlaps: options.has("overlap") || std::env::var_os("DUNLIN_RANK").is_some(),
    };
    let cpus_per_rank =
        job.cpus_per_rank.filter(|_| own_cpus.is_none() && need.cpus_per_rank > 0).unwrap_or(need.cpus_per_rank);
    let gpus_per_rank =
        job.gpus_per_rank.filter(|_| need.gpus_per_rank + gpus_per_node == 0).unwrap_or(need.gpus_per_rank);
    let rooms: Vec<Room> = allocation.shares.iter().map(Room::from).collect();
    let choices = [StepNeed { cpus_per_rank, gpus_per_rank, ..need.clone() }, need];
    choices
        .into_iter()
        .find(|need| need.place(&rooms).is_some())
        .ok_or_else(|| Invalid("More processors, GPUs or nodes requested than permitted".into()))
}

pub async fn run(console: Console, options: &Options, command: Vec<OsString>) -> Done {
    let limit = options.read("time", values::parse_limit)?.flatten().map(Duration::from_millis);
    let after_first = options.read("wait", |text| text.parse::<u32>().ok())?.filter(|seconds| *seconds > 0);
    if let Some(name) = options.last_of(&JOB_OPTIONS) {
        return Err(Failure::Usage(format!("--{name} for a step is not supported by dunlin; give it to the job")));
    }
    let (mut client, allocation) = console.allocation().await?;
    let refused = |cause| {
        Failure::Refused(format!("Unable to create step for job {}: {cause}", allocation.attempt_context().number()))
    };
    let need = need(options, &allocation).map_err(refused)?;
    let (gpus_per_rank, ranks) = (need.gpus_per_rank, need.ranks);
    let claiming = tokio::time::timeout(
        patience(options)?.unwrap_or(Duration::MAX),
        console.claim(&mut client, &allocation, need),
    );
    let (number, placed) = claiming.await.map_err(|_| refused(Invalid("Requested nodes are busy".into())))??;
    let folder = std::path::absolute(options.raw("chdir").unwrap_or(".".as_ref()))?;
    let launch = Launch {
        command: command.into_iter().map(Into::into).collect(),
        folder: Some(folder.clone().into()),
        ..as_this_process()
    };
    let mut parts = parts_of(&allocation.shares, placed.clone(), &launch);
    describe(&mut parts, &placed, number, gpus_per_rank, options, &allocation);
    let kills = options.text("kill-on-bad-exit").or(options.has("kill-on-bad-exit").then(|| "1".into()));
    let manner = Manner {
        prefix: options.has("label").then(|| (ranks - 1).to_string().len()),
        diversion: files(options, &allocation, number, &placed, &folder)?,
        kills_on_term: true,
        patience: after_first.map(|seconds| Duration::from_secs(seconds.into())),
        time_limit: limit,
        obituary: Some(obituary),
        spares_others: kills.is_none_or(|value| value == "0"),
    };
    Console { parts, manner, ..console }.attend().await?.into()
}

/// Gives each node's ranks their variables.
fn describe(
    parts: &mut [Part],
    placed: &[StepPart],
    number: u32,
    gpus_per_rank: u32,
    options: &Options,
    allocation: &Allocation,
) {
    let attempt_context = allocation.attempt_context();
    let nodes: Vec<&str> = placed.iter().map(|part| &*allocation.shares[part.place].node).collect();
    let counts: Vec<u64> = placed.iter().map(|part| part.ranks.into()).collect();
    let export = options.raw("export").map(Into::into).or_else(|| std::env::var_os("SLURM_EXPORT_ENV"));
    let mut common = BTreeMap::from_iter(request::exported(export.as_deref()));
    let cpus = options.text("cpus-per-task").map(|cpus| ("SLURM_CPUS_PER_TASK", cpus));
    let wants_no_gpus = options.text("gres").is_some_and(|gres| gres.eq_ignore_ascii_case("none") || gres == "gpu:0");
    let chosen = [cpus, options.text("job-name").map(|name| ("SLURM_JOB_NAME", name))].into_iter().flatten();
    let named = |(name, value): (&str, String)| (OsString::from(name), OsString::from(value));
    common.extend(
        attempt_context
            .job_variables()
            .into_iter()
            .chain(step_variables(number, &nodes, &counts))
            .chain(chosen)
            .map(named),
    );
    for ((part, placed), node_number) in parts.iter_mut().zip(placed).zip(0u32..) {
        let Some(ranks) = &mut part.launch.ranks else { continue };
        let own_ranks =
            (ranks.first..ranks.first + ranks.count).map(|rank| rank.to_string()).collect::<Vec<_>>().join(",");
        let own = [("SLURM_NODEID", node_number.to_string()), ("SLURM_GTIDS", own_ranks)];
        let mut variables = common.clone();
        variables.extend(attempt_context.node_variables(placed.place).into_iter().chain(own).map(named));
        if wants_no_gpus || !placed.gpus.is_empty() {
            let devices = placed.gpus.iter().filter_map(|at| allocation.shares[placed.place].gpus.get(*at as usize));
            let devices = Vec::from_iter(devices.map(u32::to_string));
            variables.extend(
                [("SLURM_GPUS_ON_NODE", devices.len().to_string()), ("SLURM_STEP_GPUS", devices.join(","))].map(named),
            );
        }
        ranks.sees_no_gpus = wants_no_gpus;
        (ranks.counters, ranks.gpus_per_rank) =
            (vec![("SLURM_PROCID".into(), ranks.first), ("SLURM_LOCALID".into(), 0)], gpus_per_rank);
        if options.has("pty") {
            variables.extend(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| named((name, "0".into()))));
            (part.launch.terminal, part.launch.ranks) = (Some(keyboard::terminal()), None);
        }
        part.launch.environment = Some(Environment::of(variables));
    }
}

/// They are written here, not on the nodes. Without `--error`, stderr goes where stdout does.
fn files(
    options: &Options,
    allocation: &Allocation,
    step: u32,
    placed: &[StepPart],
    folder: &Path,
) -> Result<Option<Diversion>, Failure> {
    let patterns = [options.raw("output"), options.raw("error").or(options.raw("output"))]
        .map(|pattern| pattern.filter(|pattern| *pattern != "all"));
    if patterns == [None, None] {
        return Ok(None);
    }
    process::raise_open_file_limit()?;
    let appends = options.text("open-mode").map_or(allocation.spec.appends, |mode| mode.eq_ignore_ascii_case("append"));
    let (mut opened, mut places, mut by_rank) = (Vec::new(), HashMap::<PathBuf, usize>::new(), HashMap::new());
    let nodes = placed.iter().zip(0..).flat_map(|(part, number)| {
        std::iter::repeat_n((&*allocation.shares[part.place].node, number), part.ranks as usize)
    });
    for ((node, node_number), rank) in nodes.zip(0..) {
        for (pattern, stream) in patterns
            .iter()
            .zip([Stream::Stdout, Stream::Stderr])
            .filter_map(|(pattern, stream)| Some(((*pattern)?, stream)))
        {
            let (path, _) = allocation
                .attempt_context()
                .path(pattern.as_encoded_bytes(), Some(StepRank { step, rank, node, node_number }));
            let path = if pattern == "none" { "/dev/null".into() } else { folder.join(path.as_os_str()) };
            if !places.contains_key(&path) {
                opened.push(
                    open(&path, appends)
                        .map_err(|error| Failure::Refused(format!("Could not open {}: {error}", path.display())))?,
                );
                places.insert(path.clone(), opened.len() - 1);
            }
            by_rank.insert((rank, stream), places[&path]);
        }
    }
    Ok(Some(Box::new(move |rank, stream, text| {
        by_rank.get(&(rank, stream)).map(|at| opened[*at].write_all(text)).transpose().map(|written| written.is_some())
    })))
}

fn open(path: &Path, appends: bool) -> io::Result<File> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    let file = File::options().create(true).append(true).open(path)?;
    if !appends && file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}
