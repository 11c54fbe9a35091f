//! What a submit file asks for, apart from its files.

use std::collections::BTreeMap;

use super::files::expression;
use super::macros::Macros;
use crate::compat::job::classad::{Ad, Expr, Scope, Value};
use crate::compat::job::task_override::{JOB_MARK, TaskOverride};
use crate::compat::text::{binary_unit, parse_amount};
use crate::model::need::{Gpus, WHOLE_GPU};
use crate::model::requirement::CLASSAD_PREFIX;
use crate::model::spec::JobSpec;
use crate::model::time::Timestamp;
use crate::model::{Invalid, invalid};

/// All tasks of a cluster must agree in these.
pub const COMMON: [&str; 13] = [
    "requirements",
    "priority prio my.jobprio",
    "hold",
    "getenv",
    "accounting_group my.accountinggroup",
    "max_retries",
    "max_materialize",
    "concurrency_limits",
    "deferral_time",
    "periodic_remove my.periodicremove",
    "allowed_execute_duration allowed_job_duration my.maxruntime",
    "leave_in_queue",
    "nice_user",
];
pub const IDLE: &str = "accounting_group_user description email_attributes image_size job_lease_duration job_max_vacate_time \
    max_idle notification notify_user rank request_disk stream_error stream_input stream_output want_graceful_removal";
/// Unless they have the value that changes nothing.
const REFUSED: &str = "checkpoint_exit_code container_image cron_day_of_month cron_day_of_week cron_hour cron_minute cron_month \
    cuda_version deferral_window docker_image encrypt_execute_directory gpus_maximum_capability gpus_minimum_capability \
    gpus_minimum_memory gpus_minimum_runtime grid_resource jar_files kill_sig=sigterm log_xml machine_count=1 noop_job \
    next_job_start_delay on_exit_hold on_exit_remove=true output_destination periodic_hold periodic_release periodic_vacate \
    remote_initialdir require_gpus retry_until success_exit_code=0 transfer_plugins universe=vanilla use_oauth_services \
    use_x509userproxy x509userproxy hold_kill_sig=sigterm max_transfer_input_mb max_transfer_output_mb output_directory \
    remove_kill_sig=sigterm retry_request_memory stack_size my.onexithold my.onexitremove=true my.periodichold my.periodicrelease \
    my.singularityimage";
const REQUESTS: [(&str, &str); 3] =
    [("request_cpus", "RequestCpus"), ("request_memory", "RequestMemory"), ("request_gpus", "RequestGPUs")];
/// What a limit on time can be told from.
const CLOCKS: [&str; 4] =
    ["enteredcurrentstatus", "jobcurrentstartdate", "jobcurrentstartexecutingdate", "jobstartdate"];
const LONGEST: i64 = 1 << 32;

pub fn check_commands(macros: &Macros) -> Result<(), Invalid> {
    for (name, harmless) in
        REFUSED.split_ascii_whitespace().map(|entry| entry.split_once('=').unwrap_or((entry, "false")))
    {
        if let Some(value) = macros.get(name)?.filter(|value| !value.eq_ignore_ascii_case(harmless)) {
            return Err(macros.blame(name, format!("{value} is not supported by dunlin")));
        }
    }
    Ok(())
}

/// What the task's expressions can refer to.
pub fn own_ad(macros: &Macros, task_override: &TaskOverride) -> Result<Ad, Invalid> {
    let mut ad = Ad::default();
    [
        ("RequestCpus", 1),
        ("RequestMemory", 0),
        ("RequestGPUs", 0),
        ("RequestDisk", 0),
        ("NumJobStarts", 0),
        ("JobUniverse", 5_i64),
    ]
    .into_iter()
    .for_each(|(name, value)| ad.set(name, value));
    for (name, text) in &task_override.attributes {
        ad.set(name, expression(text)?);
    }
    for (command, name) in REQUESTS {
        let with_unit = |text: &str| {
            parse_amount(text, binary_unit).filter(|_| name == "RequestMemory" && text.ends_with(char::is_alphabetic))
        };
        let read =
            |text: &str| with_unit(text).map_or_else(|| expression(text), |bytes| Ok(bytes.div_ceil(1 << 20).into()));
        macros.read(command, read)?.into_iter().for_each(|amount| ad.set(name, amount));
    }
    Ok(ad)
}

fn amount(ad: &Ad, expression: &Expr) -> Result<u32, Invalid> {
    match ad.evaluate(expression).number().map(libm::ceil) {
        Some(number @ 0.0..4e9) => Ok(number as u32),
        _ => invalid!("{expression} comes to {}, which is no amount", ad.evaluate(expression)),
    }
}

/// Raises what each task of the job takes to what this one asks for.
pub fn cover(macros: &Macros, ad: &Ad, spec: &mut JobSpec) -> Result<(), Invalid> {
    let [cpus, mem, gpus] = REQUESTS.map(|(command, name)| {
        ad.get(name).map_or(Ok(0), |own| amount(ad, own)).map_err(|cause| macros.blame(command, cause))
    });
    (spec.resources.cpus, spec.resources.mem) =
        (spec.resources.cpus.max(cpus?.into()), spec.resources.mem.max(u64::from(mem?) << 20));
    spec.gpus = Gpus(spec.gpus.0.max(gpus?.saturating_mul(WHOLE_GPU)));
    let is_other =
        |(key, _): &(&str, &str)| *key != "request_disk" && REQUESTS.iter().all(|(command, _)| command != key);
    for (key, written) in macros.names_from("request_").filter(is_other) {
        if let Some(count @ 1..) = macros.read(key, |text| amount(ad, &expression(text)?))? {
            let most = spec.counted.entry(written["request_".len()..].into()).or_default();
            *most = u64::from(count).max(*most);
        }
    }
    Ok(())
}

/// Those in `COMMON`, but for `hold` and `getenv`.
pub fn apply_common(
    macros: &Macros,
    ad: &Ad,
    spec: &mut JobSpec,
    notes: &mut BTreeMap<String, String>,
) -> Result<(), Invalid> {
    let count = |names| macros.read(names, |text| amount(ad, &expression(text)?));
    let whole =
        |text: &str| ad.evaluate(&expression(text)?).number().ok_or_else(|| Invalid("this is no number".into()));
    spec.priority = macros.read("priority prio my.jobprio", whole)?.unwrap_or(0.0) as i32;
    (spec.retries, spec.max_running) = (count("max_retries")?.unwrap_or(0), count("max_materialize")?);
    (spec.account, spec.preemptible) = (
        macros.get("accounting_group my.accountinggroup")?.map(|name| name.trim_matches('"').into()),
        macros.flag("nice_user")?.unwrap_or(false),
    );
    spec.begin = count("deferral_time")?.map(|second| Timestamp(i64::from(second) * 1_000_000));
    let limits = [
        count(COMMON[10])?,
        macros.read("periodic_remove my.periodicremove", |text| time_limit(ad, &expression(text)?))?.flatten(),
    ];
    spec.time_limit_ms = limits.into_iter().flatten().min().map(|seconds| u64::from(seconds) * 1000);
    spec.require = macros.read("requirements", |text| requirement(ad, &expression(text)?))?;
    let licence = |item: &str| {
        let (name, count) = item.split_once(':').unwrap_or((item, "1"));
        Ok((
            name.trim().to_owned(),
            count.trim().parse::<u64>().map_err(|_| Invalid(format!("{item} is not NAME[:COUNT]")))?,
        ))
    };
    spec.counted.extend(
        macros
            .read("concurrency_limits", |list| list.split(',').map(licence).collect::<Result<Vec<_>, _>>())?
            .unwrap_or_default(),
    );
    let batch = macros.get("batch_name")?.or_else(|| ad.get("JobBatchName").map(|name| ad.evaluate(name).plain()));
    let batch = batch.map(|name| name.trim_matches('"').to_owned());
    batch.iter().for_each(|name| spec.name = name.replace(JOB_MARK, ""));
    let stays = macros.flag("leave_in_queue")?.filter(|stays| *stays).map(|_| String::new());
    let noted = [("batch", batch), ("requirements", macros.get("requirements")?), ("leave-in-queue", stays)];
    notes.extend(noted.into_iter().filter_map(|(name, text)| Some((name.into(), text?))));
    Ok(())
}

/// With the job's own attributes filled in, so that only the machine's are left.
fn requirement(ad: &Ad, written: &Expr) -> Result<String, Invalid> {
    fn fill(ad: &Ad, expression: &Expr, effort: &mut usize) -> Expr {
        expression.replacing(&mut |part| {
            *effort += 1;
            match part {
                _ if *effort > crate::model::limits::NAME_BYTES => Some(Value::Error.into()),
                Expr::Name(Scope::Target, _) => None,
                Expr::Name(scope, name) => match ad.get(name) {
                    Some(own @ Expr::Literal(_)) => Some(own.clone()),
                    Some(own) => {
                        *effort += 20;
                        Some(Expr::Parenthesised(fill(ad, own, effort).into()))
                    }
                    None => (*scope == Scope::My).then(|| Value::Undefined.into()),
                },
                _ => None,
            }
        })
    }
    let mut effort = 0;
    let text = format!("{CLASSAD_PREFIX}{}", fill(ad, written, &mut effort));
    if effort.max(text.len()) > crate::model::limits::NAME_BYTES {
        invalid!("with the job's attributes filled in, it may have {} bytes at most", crate::model::limits::NAME_BYTES);
    }
    Ok(text)
}

/// For how many seconds a task can run before this holds. Nothing but that may decide.
fn time_limit(ad: &Ad, removal: &Expr) -> Result<Option<u32>, Invalid> {
    let removal = removal.replacing(&mut |part| {
        matches!(part, Expr::Call(name, _) if name.eq_ignore_ascii_case("time"))
            .then(|| Expr::Name(Scope::Any, "CurrentTime".into()))
    });
    let after = |status: i64, seconds: i64| {
        let mut ad = ad.clone();
        CLOCKS.iter().filter(|name| status == 2 || name.starts_with("entered")).for_each(|name| ad.set(name, LONGEST));
        let own = [
            ("JobStatus", status),
            ("CurrentTime", LONGEST + seconds),
            ("CumulativeSuspensionTime", 0),
            ("RemoteWallClockTime", if status == 2 { seconds } else { 0 }),
        ];
        own.into_iter().for_each(|(name, value)| ad.set(name, value));
        ad
    };
    let is_known = |name: &String| after(2, 0).get(name).is_some() && name != "numjobstarts";
    let holds = |status, seconds| after(status, seconds).holds(&removal);
    if !removal.names().iter().all(is_known) || holds(2, 0) || holds(1, LONGEST) || holds(5, LONGEST) {
        invalid!("only a limit on the time that a job runs is supported by dunlin, as in RemoteWallClockTime > 3600");
    }
    let (mut spared, mut removed) = (0, LONGEST);
    while removed - spared > 1 {
        let middle = i64::midpoint(spared, removed);
        (spared, removed) = if holds(2, middle) { (spared, middle) } else { (middle, removed) };
    }
    Ok(u32::try_from(removed).ok())
}
