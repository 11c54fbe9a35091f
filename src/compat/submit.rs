//! What the commands that submit have in common.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::getopt::{Grammar, Options};
use super::job::{CompatSpec, System};
use super::links;
use crate::cli::error::Failure;
use crate::cli::job_args::context;
use crate::cli::output::say;
use crate::client::options::spec::Work;
use crate::client::script::Directive;
use crate::client::{Client, ClientError, pick};
use crate::exec::{context, hardware};
use crate::messages::wire::client::{Reply, Request, Submission, Submitted, Watch, Watched};
use crate::messages::wire::compat_listing::{MaxNodeSize, PartitionInfo};
use crate::model::environment::Environment;
use crate::model::ids::JobId;
use crate::model::spec::{JobSpec, Sink};
use crate::model::{Invalid, invalid};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// With every option at its default.
pub fn job(system: System, work: Work, name: Option<String>) -> JobSpec {
    let (context, name, (program, source, args)) =
        (context(), name.unwrap_or_else(|| work.default_name()), work.into_parts());
    let notes =
        [("submit-dir", context.folder(None).unwrap_or_default().to_string()), ("submit-host", hardware::host_name())];
    let compat =
        CompatSpec { system, notes: notes.map(|(name, text)| (name.into(), text)).into(), ..CompatSpec::default() };
    JobSpec { name, program, source, args, umask: context.umask, compat: Some(compat.into()), ..JobSpec::command("") }
}

/// From the first operand, or from stdin.
pub fn script(operands: Vec<OsString>) -> Result<(Work, Option<String>), Invalid> {
    let (work, name) = match operands.first() {
        None => (Work::script_file(["/dev/stdin"])?, Some("STDIN".into())),
        Some(path) if !Path::new(path).exists() => {
            invalid!("cannot open the script {}: there is no such file", path.display())
        }
        Some(_) => (Work::script_file(operands)?, None),
    };
    if work.script.as_ref().is_some_and(|script| script.text.trim_ascii().is_empty()) {
        invalid!("the script {} is empty", work.path.display());
    }
    Ok((work, name))
}

pub fn login_shell() -> String {
    std::env::var("SHELL").ok().filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into())
}

/// A shell that is chosen goes before the script's own `#!` line, and without either the user's serves.
pub fn choose_shell(work: &mut Work, chosen: Option<String>) {
    let Some(text) = work.script.as_mut().map(|script| &mut script.text) else { return };
    let own =
        text.starts_with(b"#!").then(|| text.iter().position(|byte| *byte == b'\n').map_or(text.len(), |end| end + 1));
    if let Some(shell) = chosen.or(own.is_none().then(login_shell)) {
        text.splice(..own.unwrap_or(0), format!("#!{shell}\n").into_bytes());
    }
}

/// A later line wins over an earlier one.
pub fn directives<'a>(
    grammar: Grammar,
    path: &Path,
    lines: impl Iterator<Item = &'a Directive<'a>>,
) -> Result<Options, Invalid> {
    let mut options = Options::default();
    for directive @ Directive { line, effective, .. } in lines {
        if !effective {
            say!("warning: {}:{line} is ignored, since it comes after the first command", path.display());
            continue;
        }
        let parsed = split(&directive.text()).and_then(|words| match grammar.parse(words)? {
            (options, operands) if operands.is_empty() => Ok(options),
            (_, operands) => invalid!("invalid directive: {} is no option", operands[0].display()),
        });
        let origin = format!("{}:{line}", path.display());
        options = options.under(parsed.map_err(|cause| Invalid(format!("{origin}: {cause}")))?.written_at(&origin));
    }
    Ok(options)
}

/// The lines that begin with this, anywhere in the script. Only those before its first command are marked effective.
pub fn lines_with<'a>(work: &'a Work, prefix: &str) -> Vec<Directive<'a>> {
    work.script.iter().filter(|_| !prefix.is_empty()).flat_map(|script| script.lines_with(prefix)).collect()
}

/// As a shell would.
pub fn split(text: &[u8]) -> Result<Vec<OsString>, Invalid> {
    let cause =
        if text.ends_with(b"\\") { "an option line cannot go on after a backslash" } else { "a quote is not closed" };
    Ok(shlex::bytes::split(text).ok_or_else(|| Invalid(cause.into()))?.into_iter().map(OsString::from_vec).collect())
}

/// All of this process's, or those of a login, with which a job can find the commands that made it. Each of `named` is
/// `NAME=VALUE`, or a name to take the value of.
pub fn variables<'a>(all: bool, named: impl IntoIterator<Item = &'a [u8]>) -> Vec<(OsString, OsString)> {
    let is_basic =
        |name: &OsString| ["HOME", "USER", "LOGNAME", "SHELL", "TERM", "TZ"].iter().any(|basic| name == basic);
    let mut variables: BTreeMap<_, _> = std::env::vars_os().filter(|(name, _)| all || is_basic(name)).collect();
    if !all {
        let path = links::own_folder().into_iter().chain(std::env::split_paths(SYSTEM_PATH));
        variables.insert("PATH".into(), std::env::join_paths(path).unwrap_or(SYSTEM_PATH.into()));
    }
    for item in named.into_iter().map(<[u8]>::trim_ascii_start).filter(|item| !item.is_empty()) {
        let mut halves = item.splitn(2, |byte| *byte == b'=');
        let name = OsStr::from_bytes(halves.next().unwrap_or_default());
        let value = match halves.next() {
            None => std::env::var_os(name),
            Some([b'\'', value @ .., b'\''] | [b'"', value @ .., b'"'] | value) => {
                Some(OsStr::from_bytes(value).into())
            }
        };
        variables.extend(value.map(|value| (name.into(), value)));
    }
    variables.into_iter().collect()
}

/// How the submitter's own are handed to a job, such as `PBS_O_HOME`.
pub fn origin_variables(prefix: &str, compat: &CompatSpec) -> impl Iterator<Item = (OsString, OsString)> {
    let own = ["HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ"].map(|name| (name, std::env::var_os(name)));
    let noted = [("WORKDIR", "submit-dir"), ("HOST", "submit-host")]
        .map(|(name, note)| (name, compat.notes.get(note).map(Into::into)));
    own.into_iter().chain(noted).filter_map(move |(name, value)| Some((format!("{prefix}{name}").into(), value?)))
}

pub fn environment(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Environment {
    Environment::inherit(variables.into_iter().map(|(name, value)| (name.into(), value.into())), &context::capture())
}

/// For a path in Slurm's notation.
pub fn literal(text: &str) -> String {
    text.replace('%', "%%")
}

/// For `$NAME`, also in braces.
fn with_value(text: &str, name: &str, value: &str) -> String {
    text.replace(name, value).replace(&format!("${{{}}}", name.trim_start_matches('$')), value)
}

/// `[HOST:]PATH`, in which these names stand for Slurm's patterns. In a folder, the file has its usual name.
pub fn output_file(given: &str, base: &Path, names: &[(&str, &str)], usual: &str) -> Sink {
    let path = given.split_once(':').filter(|(host, _)| !host.contains('/')).map_or(given, |(_, path)| path);
    let path = path
        .strip_prefix('~')
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
        .map_or(path.into(), |rest| format!("$HOME{rest}"));
    let folders =
        [("$HOME", std::env::var("HOME").unwrap_or_default()), ("$PBS_O_WORKDIR", base.display().to_string())];
    let path = folders.iter().fold(path, |path, (name, folder)| with_value(&path, name, folder));
    let (is_folder, whole) = (path.is_empty() || path.ends_with('/') || base.join(&path).is_dir(), base.join(&path));
    let pattern = names
        .iter()
        .fold(literal(&whole.to_string_lossy()), |pattern, (name, letter)| with_value(&pattern, name, letter));
    match &*pattern {
        "/dev/null" => Sink::Discard,
        _ if is_folder => Sink::File(Path::new(&pattern).join(usual).into()),
        _ => Sink::File(pattern.into()),
    }
}

/// Gives what the job's nodes can be like. A cluster without accounts takes any, and only notes it.
pub fn settle_queue<'a>(
    partition_info: &'a PartitionInfo,
    spec: &mut JobSpec,
    compat: &mut CompatSpec,
) -> Result<&'a MaxNodeSize, Failure> {
    spec.partition.take_if(|name| partition_info.lacks_default(compat.system) && name == compat.system.sole_queue());
    compat
        .notes
        .extend(spec.account.take_if(|_| partition_info.accounts.is_empty()).map(|name| ("account".into(), name)));
    let found = partition_info
        .partitions
        .iter()
        .find(|(view, _)| spec.partition.as_ref().map_or(view.default, |name| *name == view.name));
    match (&spec.partition, found) {
        (_, Some((_, max_node_size))) => Ok(max_node_size),
        (None, None) => Ok(&partition_info.whole),
        (Some(names), _) if names.contains(',') => {
            Err(Failure::Usage("several partitions or queues are not supported by dunlin; name one".into()))
        }
        (Some(name), _) => Err(Failure::Refused(format!("invalid partition or queue specified: {name}"))),
    }
}

/// A cluster that has no nodes yet takes any name.
pub fn check_known<'a>(
    partition_info: &PartitionInfo,
    kind: &str,
    names: impl IntoIterator<Item = &'a String>,
    known: &[String],
) -> Result<(), Failure> {
    let unknown = names.into_iter().find(|name| partition_info.whole.cpus > 0 && !known.contains(name));
    unknown.map_or(Ok(()), |name| Err(Failure::Refused(format!("unknown {kind} {name:?}"))))
}

/// `NAME=VALUE` of a resource that dunlin does not know by name: a count of one, or else a label. Gives the test for that.
pub fn other_resource(
    partition_info: &PartitionInfo,
    spec: &mut JobSpec,
    name: &str,
    value: &str,
) -> Result<Option<String>, Failure> {
    let name = name.to_owned();
    if let Some(count) = value.parse::<u64>().ok().filter(|_| !partition_info.labels.contains(&name)) {
        check_known(partition_info, "resource", [&name], &partition_info.resources)?;
        spec.counted.extend((count > 0).then_some((name, count)));
        return Ok(None);
    }
    check_known(partition_info, "resource", [&name], &partition_info.labels)?;
    Ok(Some(match &*value.to_lowercase() {
        "" | "true" => format!("{name:?} in labels"),
        "false" => format!("!({name:?} in labels)"),
        _ => format!("labels[{name:?}] == {value:?}"),
    }))
}

pub fn all_of(tests: Vec<String>) -> Option<String> {
    (!tests.is_empty()).then(|| tests.join(" && "))
}

/// For so many equal parts, of which a node has room for these: the fewest nodes, and the most parts on each.
pub fn spread(parts: u32, room: u64) -> (u32, u32) {
    let nodes = parts.div_ceil(u32::try_from(room).ok().filter(|room| *room > 0).unwrap_or(parts));
    (nodes, parts.div_ceil(nodes))
}

/// It warns of a job that could never run, unless no node has come yet.
pub async fn send(client: &mut Client, submission: Submission) -> Result<JobId, ClientError> {
    let Submitted { job, misfit } = client.submit(submission).await?;
    if let Some(misfit) = misfit
        && client
            .ask(&Request::PartitionInfo { with_members: false }, pick!(PartitionInfo))
            .await
            .is_ok_and(|partition_info| partition_info.whole.cpus > 0)
    {
        say!("warning: {misfit}");
    }
    Ok(job)
}

/// Waits for its end.
pub async fn succeeds(client: &mut Client, job: JobId) -> Result<bool, ClientError> {
    let (watch, mut has_failed) = (
        Watch { watched: Watched::Named(vec![job.into()]), progress: false, output: None, cancel_on_disconnect: false },
        false,
    );
    let note = |reply| {
        has_failed |= matches!(reply, Ok(Reply::Unsuccessful(_)));
        Ok::<_, ClientError>(())
    };
    client.watch(watch, note).await.map(|()| !has_failed)
}
