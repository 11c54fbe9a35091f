//! The commands with which a pool asks for allocations, finds them again and gives them up.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::model::pool::{Allocation, LABEL, PoolSettings, Provider};
use crate::model::text::OsText;

pub const PATIENCE: Duration = Duration::from_secs(120);
/// A user's own defaults, such as `SQUEUE_PARTITION`, would hide the pool's allocations from these commands.
const FILTER_PREFIXES: [&[u8]; 2] = [b"SQUEUE_", b"SCANCEL_"];

/// Why a provider's command failed, in one line.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The command has done nothing at all.
    #[error("{0}")]
    Unrun(String),
    #[error("{0}")]
    Failed(String),
}

/// Runs one of the provider's commands, and gives its stdout.
async fn run(
    settings: &PoolSettings,
    words: Vec<OsString>,
    variables: &[(&str, &str)],
    input: &[u8],
) -> Result<String, Fault> {
    let (mut command, name) = (Command::new(&words[0]), words[0].display());
    let is_filter = |name: &OsStr| FILTER_PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix));
    let inherited =
        settings.environment.pairs().filter(|(name, _)| settings.provider == Provider::Commands || !is_filter(name));
    command.args(&words[1..]).env_clear().envs(inherited).envs(variables.iter().copied());
    command
        .current_dir(settings.folder.as_os_str())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command.process_group(0);
    // Starting a process waits for its folder and its program, which may lie on a network file system.
    let spawned = tokio::task::spawn_blocking(move || command.spawn()).await.unwrap_or_else(|panic| Err(panic.into()));
    let mut child = spawned.map_err(|error| Fault::Unrun(format!("cannot run {name}: {error}")))?;
    let group = child.id().and_then(|id| Pid::from_raw(id as i32));
    let running = async {
        if let Some(mut stdin) = child.stdin.take() {
            // The command need not read its input, so a failure to write is ignored.
            let _ = stdin.write_all(input).await;
        }
        child.wait_with_output().await
    };
    let Ok(ended) = tokio::time::timeout(PATIENCE, running).await else {
        group.map(|group| kill_process_group(group, Signal::KILL));
        return Err(Fault::Failed(format!("{name} has not ended within {PATIENCE:?}")));
    };
    let ended = ended.map_err(|error| Fault::Failed(format!("{name}: {error}")))?;
    let [stdout, stderr] =
        [&ended.stdout, &ended.stderr].map(|text| String::from_utf8_lossy(text).replace(&settings.token, "TOKEN"));
    let said = Vec::from_iter(stderr.lines().chain(stdout.lines()).take(3)).join("; ");
    if ended.status.success() {
        Ok(stdout)
    } else {
        Err(Fault::Failed(format!("{name}: {}: {said:.500}", ended.status)))
    }
}

fn words<const N: usize>(words: [&str; N]) -> Vec<OsString> {
    words.map(Into::into).into()
}

fn shell(code: &OsText) -> Vec<OsString> {
    vec!["/bin/sh".into(), "-c".into(), code.as_os_str().into()]
}

/// The script that starts a node. The token is in the script, so that it is on no command line and the node needs no
/// shared file.
fn script(settings: &PoolSettings, node: &str) -> Vec<u8> {
    let PoolSettings { name, time, cpus, mem, gpus, labels, binary, token, .. } = settings;
    let amounts = [
        ("cpus", cpus.map(|cpus| cpus.to_string())),
        ("mem", mem.map(|mem| format!("{}K", mem >> 10))),
        ("gpus", gpus.map(|gpus| gpus.to_string())),
    ];
    let mut options =
        vec![format!("--name={node}"), format!("--time={}s", time.as_secs()), format!("--label={LABEL}={name}")];
    options.extend((settings.provider != Provider::Commands).then(|| "--in-allocation".into()));
    options.extend(amounts.into_iter().filter_map(|(name, amount)| Some(format!("--{name}={}", amount?))));
    options.extend(labels.iter().map(|(name, value)| format!("--label={name}={value}")));
    let command =
        shlex::bytes::try_join([&binary.0[..], b"agent"].into_iter().chain(options.iter().map(String::as_bytes)))
            .unwrap_or_default();
    let before =
        format!("#!/bin/sh\nexport DUNLIN_TOKEN='{token}'\nDUNLIN_DIR=$(mktemp -d) || exit\nexport DUNLIN_DIR\n");
    let after = " &\nagent=$!\ntrap 'kill $agent' TERM INT\nwhile kill -0 $agent 2>/dev/null; do wait $agent; code=$?; done\nrm -rf \"$DUNLIN_DIR\"\nexit $code\n";
    [before.as_bytes(), &command, after.as_bytes()].concat()
}

/// Asks the provider for an allocation, and gives its id. In another Slurm cluster than the local one, that is
/// `ID;CLUSTER`.
pub async fn ask(
    settings: &PoolSettings,
    Allocation { tag, node, .. }: &Allocation,
    log: &Path,
) -> Result<String, Fault> {
    let (seconds, log, script) = (settings.time.as_secs(), &*log.to_string_lossy(), script(settings, node));
    let clock = format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    // The user's options come after those that they may override, and before those that they must not.
    let (mut all, last) = match settings.provider {
        Provider::Slurm => (
            words(["sbatch", "-o", &log.replace('%', "%%")]),
            words(["--parsable", "--no-requeue", "-N1", "-J", tag, "-t", &clock]),
        ),
        Provider::Pbs => {
            (words(["qsub", "-j", "oe", "-o", log]), words(["-r", "n", "-N", tag, "-l", &format!("walltime={clock}")]))
        }
        Provider::GridEngine => (
            words(["qsub", "-j", "y", "-o", log, "-S", "/bin/sh"]),
            words(["-terse", "-r", "n", "-N", tag, "-l", &format!("h_rt={clock}")]),
        ),
        Provider::Commands => {
            let variables = [("DUNLIN_NODE", &**node), ("DUNLIN_TOKEN", &settings.token)];
            return run(settings, shell(&settings.words[0]), &variables, &script).await.map(|_| node.clone());
        }
    };
    all.extend(settings.words.iter().map(|word| word.as_os_str().into()).chain(last));
    let reply = run(settings, all, &[], &script).await?;
    let id = reply.lines().rev().find(|line| line.starts_with(char::is_numeric)).map(str::trim);
    id.map(Into::into).ok_or_else(|| Fault::Failed(format!("the reply has no job's id: {:.200}", reply.trim())))
}

/// The value of an option among those that the user gave for `sbatch` or `qsub`.
fn option(settings: &PoolSettings, short: &str, long: &[&str]) -> Option<String> {
    let words = Vec::from_iter(settings.words.iter().map(ToString::to_string));
    let value_at = |at: usize| match words[at].split_once('=') {
        _ if words[at] == short || long.contains(&&*words[at]) => words.get(at + 1).cloned(),
        Some((name, value)) if long.contains(&name) => Some(value.into()),
        _ => words[at].strip_prefix(short).map(Into::into),
    };
    (0..words.len()).rev().find_map(value_at)
}

/// The Slurm clusters in which the pool may have allocations. None is the local one.
fn slurm_clusters(settings: &PoolSettings, allocations: &[Allocation]) -> BTreeSet<Option<String>> {
    let inherited = || ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"].iter().find_map(|name| settings.environment.get(name));
    let mut clusters = match option(settings, "-M", &["--clusters", "--cluster"]).as_deref().or_else(inherited) {
        Some(list) => list.split(',').map(|name| Some(name.into())).collect(),
        None => BTreeSet::from([None]),
    };
    clusters.extend(allocations.iter().filter_map(|one| Some(Some(one.id.as_ref()?.split_once(';')?.1.into()))));
    clusters
}

/// By tag, the id of each of the user's allocations that has not ended, and whether it is stuck.
pub type Listing = HashMap<String, (String, bool)>;

/// Lists the user's allocations. Gives None for a provider that cannot list them.
pub async fn list(settings: &PoolSettings, user: &str, allocations: &[Allocation]) -> Result<Option<Listing>, Fault> {
    let mut listing = Listing::new();
    match settings.provider {
        Provider::Slurm => {
            for cluster in slurm_clusters(settings, allocations) {
                let mut command = words(["squeue", "-h", "-a", "-u", user, "-t", "PD,CF,R,S,CG", "-o", "%i %j"]);
                command.extend(cluster.iter().flat_map(|name| words(["-M", name])));
                let text = run(settings, command, &[], &[]).await?;
                listing.extend(entries(&text, 1, cluster.as_deref().filter(|name| *name != "all")));
            }
        }
        Provider::Pbs => {
            let mut command = words(["qstat", "-u", user]);
            // `-q QUEUE@SERVER` goes to another server than the default one.
            command.extend(option(settings, "-q", &[]).and_then(|queue| Some(queue[queue.find('@')?..].into())));
            listing.extend(entries(&run(settings, command, &[], &[]).await?, 3, None));
        }
        Provider::GridEngine => {
            listing.extend(entries(&run(settings, words(["qstat", "-u", user]), &[], &[]).await?, 2, None))
        }
        Provider::Commands => return Ok(None),
    }
    Ok(Some(listing))
}

/// Parses a listing. `name_at` is the column with the job's name. `squeue -M` may name each cluster above its jobs.
fn entries<'a>(
    text: &'a str,
    name_at: usize,
    mut cluster: Option<&'a str>,
) -> impl Iterator<Item = (String, (String, bool))> {
    text.lines().filter_map(move |line| {
        cluster = line.strip_prefix("CLUSTER: ").or(cluster);
        let cells = Vec::from_iter(line.split_whitespace());
        let (id, later) = (cells.first()?.split('.').next()?, cells.get(name_at + 1..)?);
        let id = cluster.map_or(id.into(), |cluster| format!("{id};{cluster}"));
        (!later.contains(&"C") && !later.contains(&"F")).then(|| (cells[name_at].into(), (id, later.contains(&"Eqw"))))
    })
}

pub async fn give_up(settings: &PoolSettings, Allocation { id, node, .. }: &Allocation) -> Result<(), Fault> {
    let command = match (settings.provider, id) {
        (Provider::Commands, _) => shell(&settings.words[1]),
        (_, None) => return Ok(()),
        (Provider::Slurm, Some(id)) => match id.split_once(';') {
            Some((id, cluster)) => words(["scancel", "-M", cluster, id]),
            None => words(["scancel", id]),
        },
        (_, Some(id)) => words(["qdel", id]),
    };
    run(settings, command, &[("DUNLIN_NODE", node)], &[]).await.map(drop)
}
