//! From the options of `sbatch`, `srun` and `salloc` to a job.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::need::{self, Counts, MEMORY_OPTIONS};
use super::{own_name, partition_info, values};
use crate::cli::error::Failure;
use crate::cli::job_args::context;
use crate::client::Client;
use crate::client::options::spec::Work;
use crate::compat::getopt::Options;
use crate::compat::job::System;
use crate::compat::text::split_quoted;
use crate::compat::{rows, submit};
use crate::messages::wire::client::Submission;
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth, PartitionInfo};
use crate::model::dependency::After;
use crate::model::need::WHOLE_GPU;
use crate::model::spec::JobSpec;
use crate::model::target::Target;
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
/// After `SLURM_`, how those variables begin that describe the job or the step that the caller runs in.
const JOB_VARIABLES: &str =
    "JOB STEP ARRAY_ NODE NNODES NTASKS NPROCS TASK CPUS_ GPUS MEM_PER_ PROCID LOCALID GTIDS SUBMIT_ RESTART_ CLUSTER_";

pub fn check_choices(options: &Options) -> Result<(), Invalid> {
    for (name, allowed) in CHOICES {
        if let Some(value) = options.text(name).filter(|value| !allowed.contains(&&*value.to_lowercase())) {
            invalid!("--{name}={value} is not supported by dunlin, which has --{name}={}", allowed[0]);
        }
    }
    super::check_cluster(options)
}

pub fn describes_a_job(name: &OsStr) -> bool {
    let begins = |rest: &[u8]| JOB_VARIABLES.split(' ').any(|start| rest.starts_with(start.as_bytes()));
    name == "SLURMD_NODENAME" || name.as_bytes().strip_prefix(b"SLURM_").is_some_and(begins)
}

/// What `--export` leaves of this process's variables.
pub fn exported(list: Option<&OsStr>) -> Vec<(OsString, OsString)> {
    let is = |item: &[u8], word: &str| item.eq_ignore_ascii_case(word.as_bytes());
    let items = Vec::from_iter(split_quoted(list.map_or(b"ALL", OsStr::as_bytes)));
    let named = items.iter().copied().filter(|item| !["all", "none", "nil"].iter().any(|word| is(item, word)));
    submit::variables(items.iter().any(|item| is(item, "all")), named)
}

pub async fn submission(
    options: &Options,
    work: Work,
    default_name: Option<&str>,
    client: &mut Client,
) -> Result<Submission, Failure> {
    check_choices(options)?;
    let mut plain = submit::job(System::Slurm, work, options.text("job-name").or(default_name.map(Into::into)));
    let (context, mut compat) = (context(), plain.compat.take().unwrap_or_default());
    let mut spec = JobSpec {
        cwd: options
            .raw("chdir")
            .map_or_else(|| context.default_folder(), |folder| context.folder(Some(Path::new(folder))))?,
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
        ..plain
    };
    compat.notes.extend(NOTED.iter().filter_map(|name| Some((name.to_string(), options.text(name)?))));
    let counts = Counts::read(options)?;
    let names_things = ["partition", "account", "gres", "licenses", "constraint", "nodelist"];
    let needs_partition_info =
        counts.needs_max_node_size() || options.last_of(&[&MEMORY_OPTIONS[..], &names_things].concat()).is_some();
    let partition_info = if needs_partition_info {
        partition_info(client, !counts.listed.is_empty()).await?
    } else {
        PartitionInfo::default()
    };
    let largest = submit::settle_queue(&partition_info, &mut spec, &mut compat)?;
    submit::check_known(&partition_info, "node", &counts.listed, &partition_info.whole.members)?;
    let mut tests = counts.apply(options, largest, &mut spec, &mut compat)?;
    submit::check_known(&partition_info, "resource", spec.counted.keys(), &partition_info.resources)?;
    if let Some(text) = options.text("constraint") {
        tests.push(need::features(&text)?);
        let names = Vec::from_iter(
            text.split(['&', ',']).map(|name| name.trim().into()).filter(|_| !text.contains(['|', '('])),
        );
        submit::check_known(&partition_info, "feature", &names, &partition_info.labels)?;
    }
    spec.require = submit::all_of(tests);
    if largest.cpus > 0 && spec.resources.mem > largest.mem {
        return Err(Failure::Refused("Memory specification can not be satisfied: no node has that much".into()));
    }
    if largest.cpus > 0 && spec.gpus.0.div_ceil(WHOLE_GPU) > largest.gpus {
        return Err(Failure::Refused(
            "Invalid generic resource (gres) specification: no node has that many GPUs".into(),
        ));
    }
    spec.compat = Some(compat);
    let mut variables = exported(options.raw("export"));
    variables.retain(|(name, _)| !describes_a_job(name));
    variables.extend(
        options
            .raw("export")
            .filter(|list| list.eq_ignore_ascii_case("none"))
            .map(|none| ("SLURM_EXPORT_ENV".into(), none.into())),
    );
    let environment = submit::environment(variables);
    let after = dependencies(options, &spec.name, client).await?;
    Ok(Submission { environment, after, hold: options.has("hold"), ..spec.into() })
}

async fn dependencies(options: &Options, name: &str, client: &mut Client) -> Result<Vec<(After, Target)>, Failure> {
    let (list, mut all) = (options.text("dependency").unwrap_or_default(), Vec::new());
    let unsupported = |what: &str| Failure::Refused(format!("--dependency {what} is not supported by dunlin"));
    if list.contains('?') {
        return Err(unsupported("on any one of several jobs"));
    }
    for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        if item.eq_ignore_ascii_case("singleton") {
            let query = CompatListingQuery {
                users: vec![own_name()],
                names: vec![name.into()],
                ..CompatListingQuery::default()
            };
            all.extend(
                rows::all(client, CompatListingQuery { depth: Depth::Jobs, is_summary: true, ..query })
                    .await?
                    .iter()
                    .map(|row| (After::End, row.job().id.into())),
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
