//! From the options of `qsub` and `qrsh` to a job.

use std::collections::BTreeMap;
use std::path::Path;

use super::{SYSTEM, jobs_named, words_in};
use crate::cli::error::Failure;
use crate::cli::job_args::context;
use crate::client::Client;
use crate::client::options::spec::Work;
use crate::compat::getopt::{Options, split_list};
use crate::compat::text::{
    binary_unit, matches_pattern, parse_amount, parse_clock, parse_digits_of_time, split_quoted,
};
use crate::compat::{own_name, partition_info, submit};
use crate::messages::wire::client::Submission;
use crate::messages::wire::compat_listing::PartitionInfo;
use crate::model::dependency::After;
use crate::model::need::{Gpus, WHOLE_GPU};
use crate::model::signal::{Reach, TaskSignal, Warning};
use crate::model::spec::JobSpec;
use crate::model::{Invalid, invalid};

/// Each is for one slot, and the largest counts.
const MEMORY: [&str; 8] = ["h_vmem", "h_rss", "h_data", "mem_free", "mf", "m_mem_free", "virtual_free", "vf"];
const UNSUPPORTED: [&str; 11] =
    ["h_cpu", "s_cpu", "s_vmem", "s_rss", "s_data", "h_fsize", "s_fsize", "h_stack", "s_stack", "h_core", "s_core"];
/// Parallel environments whose slots are all on one node.
pub const SHARED_MEMORY: [&str; 8] = ["smp", "openmp", "omp", "shm", "shared", "sharedmem", "threads", "threaded"];
const NOTICE_MS: u64 = 60_000;

/// The values of one option, but not those that are mere wishes.
fn hard(options: &Options, wanted: &str) -> Vec<Vec<String>> {
    let mut is_soft = false;
    let values = options.iter().filter(|(name, _)| {
        is_soft = (is_soft || *name == "soft") && *name != "hard";
        *name == wanted && !is_soft
    });
    values.map(|(_, list)| split_list(&list)).collect()
}

fn is_builtin(name: &str) -> bool {
    [&MEMORY[..], &UNSUPPORTED, &["h_rt", "s_rt", "slots", "gpu", "exclusive", "hostname", "arch"]]
        .concat()
        .contains(&name)
}

/// Those of `-l`, by name.
pub fn resources(options: &Options) -> BTreeMap<String, String> {
    let pair = |item: String| {
        item.split_once('=')
            .map_or((item.clone(), "true".into()), |(name, value)| (name.trim().into(), value.trim().into()))
    };
    let own = |(name, value): (String, String)| {
        (Some(name.to_lowercase()).filter(|name| is_builtin(name)).unwrap_or(name), value)
    };
    hard(options, "l").concat().into_iter().map(pair).map(own).collect()
}

/// A small letter is a power of 1000.
fn unit(suffix: &str) -> Option<u64> {
    ["k", "m", "g", "t"]
        .iter()
        .position(|letter| *letter == suffix)
        .map(|at| 1000_u64.pow(at as u32 + 1))
        .or_else(|| binary_unit(suffix))
}

/// Sets what one slot takes. Gives the tests for its node.
pub fn apply_resources(
    resources: &BTreeMap<String, String>,
    partition_info: &PartitionInfo,
    spec: &mut JobSpec,
) -> Result<Vec<String>, Failure> {
    let (mut tests, mut soft_limit) = (Vec::new(), None);
    for (name, value) in resources {
        let wrong = |kind: &str| Failure::Refused(format!("attribute {name:?} is not a {kind} value: {value}"));
        match name.as_str() {
            "h_rt" => spec.time_limit_ms = parse_clock(value).ok_or_else(|| wrong("time"))?,
            "s_rt" => soft_limit = parse_clock(value).ok_or_else(|| wrong("time"))?,
            _ if MEMORY.contains(&name.as_str()) && value.eq_ignore_ascii_case("infinity") => {}
            _ if MEMORY.contains(&name.as_str()) => {
                spec.resources.mem = spec.resources.mem.max(parse_amount(value, unit).ok_or_else(|| wrong("memory"))?)
            }
            "slots" | "s" => spec.resources.cpus = value.parse::<u32>().map_err(|_| wrong("whole"))?.into(),
            "gpu" | "gpus" | "ngpus" => {
                let count = if value == "true" { 1 } else { value.parse::<u32>().map_err(|_| wrong("whole"))? };
                spec.gpus = Gpus(count.saturating_mul(WHOLE_GPU));
            }
            "exclusive" | "excl" => spec.exclusive = !["false", "0"].contains(&&*value.to_lowercase()),
            "hostname" | "h" => tests.push(on_hosts(value, partition_info)?),
            "arch" | "a" => {
                let known = [("lx-amd64", "x86_64"), ("lx-arm64", "aarch64")]
                    .into_iter()
                    .filter(|(own, _)| matches_pattern(value, own));
                tests.push(format!("arch in {:?}", Vec::from_iter(known.map(|(_, arch)| arch))));
            }
            _ if UNSUPPORTED.contains(&name.as_str()) => {
                return Err(Failure::Refused(format!("-l {name} is not supported by dunlin")));
            }
            _ => tests.extend(submit::other_resource(partition_info, spec, name, value)?),
        }
    }
    if let Some(soft) = soft_limit {
        let hard = *spec.time_limit_ms.get_or_insert(soft + NOTICE_MS);
        spec.warning = (soft < hard).then(|| warning(libc::SIGUSR1, hard - soft));
    }
    Ok(tests)
}

fn warning(number: i32, lead_ms: u64) -> Warning {
    Warning { signal: TaskSignal { number, reach: Reach::Group }, lead_ms }
}

/// `a|b*`, or `!(a|b*)`.
pub fn on_hosts(expression: &str, partition_info: &PartitionInfo) -> Result<String, Failure> {
    let patterns =
        Vec::from_iter(expression.trim_start_matches('!').trim_matches(['(', ')']).split('|').map(str::trim));
    if patterns.iter().any(|pattern| pattern.contains(['!', '&', '(', '@'])) {
        return Err(Failure::Refused(format!(
            "the hosts {expression} are not supported by dunlin; write a|b* or !(a|b*)"
        )));
    }
    let names = Vec::from_iter(
        partition_info
            .whole
            .members
            .iter()
            .filter(|name| patterns.iter().any(|pattern| matches_pattern(pattern, name))),
    );
    // A cluster that has no nodes yet takes any name.
    let names = if partition_info.whole.cpus == 0 { patterns } else { names.into_iter().map(String::as_str).collect() };
    match (expression.starts_with('!'), names.is_empty()) {
        (true, _) => Ok(format!("!(name in {names:?})")),
        (false, false) => Ok(format!("name in {names:?}")),
        (false, true) => Err(Failure::Refused(format!("unknown host {expression:?}"))),
    }
}

/// The last `QUEUE[@HOST],...`. Gives the queues, and the hosts as an expression.
pub fn queues(options: &Options) -> Result<(Option<String>, Option<String>), Invalid> {
    let (mut queues, mut hosts, items) = (Vec::new(), Vec::new(), hard(options, "q").pop().unwrap_or_default());
    for (queue, host) in items.iter().map(|item| item.split_once('@').unwrap_or((item, "*"))) {
        if host.starts_with('@') {
            invalid!("-q with a group of hosts is not supported by dunlin");
        }
        queues.extend(Some(queue).filter(|queue| *queue != "*" && !queues.contains(queue)));
        hosts.push(host);
    }
    Ok((
        (!queues.is_empty()).then(|| queues.join(",")),
        (!hosts.is_empty() && !hosts.contains(&"*")).then(|| hosts.join("|")),
    ))
}

pub fn check_name(name: &str) -> Result<(), Failure> {
    match name.chars().find(|c| "/:@\\*?".contains(*c) || c.is_whitespace()) {
        Some(letter) => Err(Failure::Usage(format!("argument to -N option must not contain {letter:?}"))),
        None if name.starts_with(|c: char| c.is_ascii_digit()) => {
            Err(Failure::Refused(format!("{name:?} is not a valid name: it cannot start with a digit")))
        }
        None => Ok(()),
    }
}

pub async fn submission(
    options: &Options,
    work: Work,
    default_name: Option<String>,
    client: &mut Client,
) -> Result<Submission, Failure> {
    options.text("N").as_deref().map(check_name).transpose()?;
    options.check_each("l", |one| {
        apply_resources(&resources(one), &PartitionInfo::default(), &mut JobSpec::command("")).map(drop)
    })?;
    let (mut spec, resources, (partition, hosts)) =
        (submit::job(SYSTEM, work, options.text("N").or(default_name)), resources(options), queues(options)?);
    let mut compat = spec.compat.take().unwrap_or_default();
    spec.cwd = match options.last_of(&["cwd", "wd"]) {
        Some("cwd") => context().default_folder()?,
        Some(_) => context().folder(options.raw("wd").map(Path::new))?,
        None => std::env::home_dir().ok_or(Failure::Refused("you have no home; pass -cwd".into()))?.into(),
    };
    (spec.partition, spec.account, spec.appends, spec.scratch) = (partition, options.text("P"), true, true);
    spec.priority = options.read("p", |text| text.parse().ok())?.unwrap_or(0);
    (spec.begin, spec.rerun) = (options.read("a", parse_digits_of_time)?, options.flag("r")?.unwrap_or(true));
    let names_hosts = hosts.is_some() || resources.contains_key("hostname") || resources.contains_key("h");
    let partition_info = if options.last_of(&["l", "q", "P", "pe"]).is_some() {
        partition_info(client, names_hosts).await?
    } else {
        PartitionInfo::default()
    };
    let largest = submit::settle_queue(&partition_info, &mut spec, &mut compat)?;
    let mut tests = apply_resources(&resources, &partition_info, &mut spec)?;
    tests.extend(hosts.as_ref().map(|hosts| on_hosts(hosts, &partition_info)).transpose()?);
    spec.require = submit::all_of(tests);
    if let Some((name, range)) = options.text("pe").as_deref().and_then(|text| text.split_once('\0')) {
        let least = range
            .split(['-', ','])
            .next()
            .map(|least| if least.is_empty() { Some(1) } else { least.parse::<u32>().ok() });
        let slots = least
            .flatten()
            .filter(|slots| *slots > 0)
            .ok_or_else(|| Failure::Usage(format!("-pe {name} needs a number of slots, not {range}")))?;
        let room = largest.cpus.min(largest.mem.checked_div(spec.resources.mem).unwrap_or(u64::MAX));
        let (nodes, each) = if SHARED_MEMORY.contains(&name) { (1, slots) } else { submit::spread(slots, room) };
        (spec.resources.cpus, spec.resources.mem) = (each.into(), spec.resources.mem.saturating_mul(each.into()));
        (spec.nodes, compat.ranks) = ((slots > 1).then_some(nodes), Some(slots));
        compat.notes.insert("pe".into(), name.into());
    }
    if options.has("notify") {
        spec.warning =
            spec.warning.or(spec.time_limit_ms.map(|limit| warning(libc::SIGUSR2, NOTICE_MS.min(limit / 2))));
        compat.notes.insert("notify".into(), String::new());
    }
    let listed = Vec::from_iter(resources.iter().map(|(name, value)| format!("{name}={value}"))).join(",");
    compat.notes.extend(
        [("l", Some(listed)), ("A", options.text("A")), ("hosts", hosts)]
            .into_iter()
            .filter_map(|(name, text)| Some((name.into(), text?))),
    );
    let named = Vec::from_iter(options.all("v"));
    let mut variables =
        submit::variables(options.has("V"), named.iter().flat_map(|list| split_quoted(list.as_bytes())));
    variables.retain(|(name, _)| {
        !name.to_str().is_some_and(|name| name.starts_with("SGE_O_") || ["PE", "PE_HOSTFILE"].contains(&name))
    });
    variables.extend(submit::origin_variables("SGE_O_", &compat));
    let (environment, mut after) = (submit::environment(variables), Vec::new());
    // A job that is unknown, or has ended, holds nothing up.
    for (name, kind) in [("hold_jid", After::End), ("hold_jid_ad", After::EachEnd)] {
        after.extend(
            jobs_named(client, &words_in(options.all(name)), vec![own_name()])
                .await?
                .iter()
                .flatten()
                .map(|row| (kind, row.job().id.into())),
        );
    }
    spec.compat = Some(compat);
    Ok(Submission { environment, after, hold: options.has("h"), ..spec.into() })
}
