//! From the options of `sbatch`, `srun` and `salloc` to a job.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::need::{self, Counts, MEMORY_OPTIONS};
use super::{own_name, survey, values};
use crate::cli::error::Failure;
use crate::cli::job_args::desk;
use crate::cli::shims::getopt::Options;
use crate::client::options::spec::Work;
use crate::client::{Client, pick};
use crate::exec::hardware;
use crate::messages::client::{Request, Submission};
use crate::messages::roll::{RollQuery, Survey};
use crate::model::dependency::After;
use crate::model::guise::{Guise, SOLE_PARTITION};
use crate::model::need::WHOLE_GPU;
use crate::model::spec::{Environment, JobSpec};
use crate::model::target::Target;
use crate::model::text::OsText;
use crate::model::{Invalid, invalid};

const NOTED: [&str; 12] = [
    "comment",
    "wckey",
    "constraint",
    "dependency",
    "nodelist",
    "exclude",
    "licenses",
    "ntasks-per-node",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "cpus-per-gpu",
];
/// Options of which only some values can be honoured.
const CHOICES: [(&str, &[&str]); 6] = [
    ("qos", &["normal"]),
    ("distribution", &["block", "*", "block:block", "block:*", "*:block"]),
    ("kill-on-invalid-dep", &["yes"]),
    ("exclusive", &["exclusive", "1"]),
    ("mpi", &["none", "pmi2"]),
    ("open-mode", &["append", "truncate"]),
];
const DEPENDENCIES: [(&str, After); 4] =
    [("afterok", After::Success), ("afterany", After::End), ("afternotok", After::Failure), ("aftercorr", After::Each)];
/// Settings of the user's own, unlike the other variables with Slurm's prefix, which describe the job that the caller runs in.
const SETTINGS: [&str; 4] = ["SLURM_CONF", "SLURM_TIME_FORMAT", "SLURM_EXPORT_ENV", "SLURM_KILL_BAD_EXIT"];
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub fn check_choices(options: &Options) -> Result<(), Invalid> {
    for (name, allowed) in CHOICES {
        if let Some(value) = options.text(name).filter(|value| !allowed.contains(&&*value.to_lowercase())) {
            invalid!("--{name}={value} is not supported by dunlin, which has --{name}={}", allowed[0]);
        }
    }
    super::check_cluster(options)
}

pub fn describes_a_job(name: &OsStr) -> bool {
    (name.as_bytes().starts_with(b"SLURM_") || name == "SLURMD_NODENAME")
        && !SETTINGS.iter().any(|setting| name == *setting)
}

/// What `--export` leaves of this process's variables. Even with none, a job can find the commands that made it.
pub fn exported(list: Option<&OsStr>) -> Vec<(OsString, OsString)> {
    let mut is_quoted = false;
    let items = list.map_or(&b"ALL"[..], OsStr::as_bytes).split(|byte| {
        is_quoted ^= b"'\"".contains(byte);
        *byte == b',' && !is_quoted
    });
    let (mut all, mut named) = (false, Vec::new());
    for item in items.filter(|item| !item.eq_ignore_ascii_case(b"none") && !item.eq_ignore_ascii_case(b"nil")) {
        let mut halves = item.splitn(2, |byte| *byte == b'=');
        match (OsStr::from_bytes(halves.next().unwrap_or_default()), halves.next()) {
            (name, None) if name.eq_ignore_ascii_case("all") => all = true,
            (name, None) => named.extend(std::env::var_os(name).map(|value| (name.to_owned(), value))),
            (name, Some([b'\'', value @ .., b'\''] | [b'"', value @ .., b'"'] | value)) => {
                named.push((name.into(), OsStr::from_bytes(value).into()))
            }
        }
    }
    let is_basic = |name: &OsString| ["HOME", "USER", "LOGNAME", "SHELL", "TERM"].iter().any(|basic| name == basic);
    let mut variables: Vec<_> = std::env::vars_os().filter(|(name, _)| all || is_basic(name)).collect();
    if !all {
        let path = own_folder().into_iter().chain(std::env::split_paths(SYSTEM_PATH));
        variables.push(("PATH".into(), std::env::join_paths(path).unwrap_or(SYSTEM_PATH.into())));
    }
    variables.retain(|(name, _)| named.iter().all(|(own, _)| own != name));
    variables.into_iter().chain(named).collect()
}

/// The one with the commands.
fn own_folder() -> Option<PathBuf> {
    let called = PathBuf::from(std::env::args_os().next()?);
    match called.parent().filter(|folder| !folder.as_os_str().is_empty()) {
        Some(folder) => std::path::absolute(folder).ok(),
        None => std::env::split_paths(&std::env::var_os("PATH")?).find(|folder| folder.join(&called).exists()),
    }
}

pub async fn submission(
    options: &Options,
    work: Work,
    default_name: Option<&str>,
    client: &mut Client,
) -> Result<Submission, Failure> {
    check_choices(options)?;
    let (desk, name) = (desk(), options.text("job-name").or(default_name.map(Into::into)));
    let (name, (program, source, args)) = (name.unwrap_or_else(|| work.default_name()), work.into_parts());
    let mut spec = JobSpec {
        name,
        program,
        source,
        args,
        cwd: desk.folder(options.raw("chdir").map(Path::new))?,
        umask: desk.umask,
        time_limit_ms: options.read("time", values::parse_limit)?.flatten(),
        warning: options.read("signal", values::parse_warning)?,
        begin: options.read("begin", |text| values::parse_moment(text, true))?,
        priority: options
            .read("nice", |text| text.parse::<i32>().ok()?.checked_neg())?
            .unwrap_or(if options.has("nice") { -100 } else { 0 }),
        rerun: options.last_of(&["requeue", "no-requeue"]) != Some("no-requeue"),
        exclusive: options.has("exclusive"),
        appends: options.text("open-mode").is_some_and(|mode| mode.eq_ignore_ascii_case("append")),
        partition: options.text("partition"),
        account: options.text("account"),
        ..JobSpec::command("")
    };
    let notes = NOTED.iter().filter_map(|name| Some((name.to_string(), options.text(name)?)));
    let mut guise = Guise { notes: notes.collect(), ..Guise::default() };
    guise.notes.extend([
        ("submit-dir".into(), desk.folder(None).unwrap_or_default().to_string()),
        ("submit-host".into(), hardware::host_name()),
    ]);
    let counts = Counts::read(options)?;
    let needs_survey = counts.needs_extent()
        || options.last_of(&MEMORY_OPTIONS).is_some()
        || spec.partition.is_some()
        || spec.account.is_some();
    let survey = if needs_survey { survey(client, false).await? } else { Survey::default() };
    take_partition_and_account(&survey, &mut spec, &mut guise)?;
    let partition = survey
        .partitions
        .iter()
        .find(|(view, _)| spec.partition.as_ref().map_or(view.default, |name| *name == view.name));
    let largest = partition.map_or(&survey.whole, |(_, extent)| extent);
    let mut tests = counts.apply(options, largest, &mut spec, &mut guise)?;
    tests.extend(options.text("constraint").map(|text| need::features(&text)).transpose()?);
    spec.require = (!tests.is_empty()).then(|| tests.join(" && "));
    if largest.cpus > 0 && spec.resources.mem > largest.mem {
        return Err(Failure::Refused("Memory specification can not be satisfied: no node has that much".into()));
    }
    if largest.cpus > 0 && spec.gpus.0.div_ceil(WHOLE_GPU) > largest.gpus {
        return Err(Failure::Refused(
            "Invalid generic resource (gres) specification: no node has that many GPUs".into(),
        ));
    }
    spec.guise = Some(Box::new(guise));
    let variables = exported(options.raw("export")).into_iter().filter(|(name, _)| !describes_a_job(name));
    let variables = variables.map(|(name, value)| {
        if name == "PWD" && options.has("chdir") {
            (name.into(), spec.cwd.clone())
        } else {
            (name.into(), OsText::from(value))
        }
    });
    let (environment, after) = (Environment::inherit(variables), dependencies(options, &spec.name, client).await?);
    Ok(Submission { environment, after, hold: options.has("hold"), ..spec.into() })
}

/// A cluster without accounts takes any, as Slurm does.
fn take_partition_and_account(survey: &Survey, spec: &mut JobSpec, guise: &mut Guise) -> Result<(), Failure> {
    spec.partition.take_if(|name| survey.lacks_default() && name == SOLE_PARTITION);
    guise.notes.extend(spec.account.take_if(|_| survey.accounts.is_empty()).map(|name| ("account".into(), name)));
    match &spec.partition {
        Some(names) if names.contains(',') => {
            Err(Failure::Usage("--partition with several is not supported by dunlin; name one".into()))
        }
        Some(name) if survey.partitions.iter().all(|(view, _)| view.name != *name) => {
            Err(Failure::Refused(format!("invalid partition specified: {name}")))
        }
        _ => Ok(()),
    }
}

async fn dependencies(options: &Options, name: &str, client: &mut Client) -> Result<Vec<(After, Target)>, Failure> {
    let (list, mut all) = (options.text("dependency").unwrap_or_default(), Vec::new());
    let unsupported = |what: &str| Failure::Refused(format!("--dependency {what} is not supported by dunlin"));
    if list.contains('?') {
        return Err(unsupported("on any one of several jobs"));
    }
    for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        if item.eq_ignore_ascii_case("singleton") {
            let query = RollQuery { users: vec![own_name()], names: vec![name.into()], ..RollQuery::default() };
            all.extend(
                client
                    .page(&Request::Roll(query), pick!(Roll))
                    .await?
                    .items
                    .iter()
                    .map(|entry| (After::End, entry.job.id.into())),
            );
            continue;
        }
        let (kind, ids) = item.split_once(':').unwrap_or(("afterany", item));
        let Some(&(_, kind)) = DEPENDENCIES.iter().find(|(known, _)| known.eq_ignore_ascii_case(kind)) else {
            return Err(unsupported(&format!("of the type {kind}")));
        };
        for id in ids.split(':') {
            match super::rows::parse_id(id) {
                Some(target) if target.tasks.is_none() => all.push((kind, target)),
                Some(_) => return Err(unsupported("on one task of an array")),
                None => return Err(Failure::Refused(format!("Job dependency problem: {id:?} is no job id"))),
            }
        }
    }
    Ok(all)
}
