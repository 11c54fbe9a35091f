//! The options of `submit` and `run`, from the command line and from a script's `#DUNLIN` lines.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, value_parser};

use super::output::say;
use crate::client::script::{Directive, Scheduler, Script};
use crate::messages::client::Submission;
use crate::model::array::Array;
use crate::model::need::{Counted, Gpus};
use crate::model::requirement::Requirement;
use crate::model::resources::Resources;
use crate::model::spec::{Environment, JobSpec, Program, Sink};
use crate::model::text::OsText;
use crate::model::units::{parse_duration, parse_size};
use crate::model::{Invalid, invalid};

#[derive(Args)]
pub struct JobArgs {
    #[command(flatten)]
    options: JobOptions,
    /// A script and its arguments; or, after --, a command and its arguments
    #[arg(value_name = "SCRIPT | -- COMMAND", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

#[derive(Args, Default)]
#[command(args_override_self = true)]
struct JobOptions {
    /// The job's name [default: the command's or script's]
    #[arg(long)]
    name: Option<String>,
    /// A task for each index, as in 1-1000, 0-99:5 or 1,3,10-20
    #[arg(long, value_name = "SPEC", allow_hyphen_values = true)]
    array: Option<Array>,
    /// Run at most N of the job's tasks at once
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// CPUs for each task [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Memory to reserve for each task, as in 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    mem: Option<u64>,
    /// Time limit for each task, as in 90s, 1h30m or 2d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    time: Option<Duration>,
    /// GPUs for each task; 0.5 shares one
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpus: Option<Gpus>,
    /// A counted resource for each task: one of its node's, or a licence
    #[arg(long = "resource", value_name = "NAME=N", value_parser = parse_count)]
    resources: Vec<(String, u64)>,
    /// What a node must be like, in CEL, as in 'labels.rack == "r1" && gpu_model.contains("H100")'
    #[arg(long, value_name = "EXPR", value_parser = parse_requirement)]
    require: Option<String>,
    /// Give each task a node to itself
    #[arg(long)]
    exclusive: bool,
    /// The set of nodes to run on; `dunlin partitions` lists them
    #[arg(long, value_name = "P")]
    partition: Option<String>,
    /// The account to charge [default: your first]
    #[arg(long, value_name = "A")]
    account: Option<String>,
    /// Its place among your jobs, the highest first [default: 0]. From an admin, above zero goes before other users' jobs
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Use only room that others leave: a task is ended when they need it, and runs again later
    #[arg(long)]
    preemptible: bool,
    /// The tasks' working folder [default: the present one]
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Set a variable, on top of the present environment
    #[arg(long, value_name = "K=V")]
    env: Vec<OsString>,
    /// Write stdout to this file on the node instead of capturing it; {job}, {task} and {attempt} expand; none discards
    #[arg(long, value_name = "PATH")]
    stdout: Option<PathBuf>,
    /// The same for stderr
    #[arg(long, value_name = "PATH")]
    stderr: Option<PathBuf>,
    /// Run a failed task up to N more times
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Do not run a task again after its node is lost
    #[arg(long)]
    no_rerun: bool,
    /// Submit held, until `dunlin release`
    #[arg(long)]
    hold: bool,
    /// Submit at most once: the same submit with the same key gives the first job
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// Accept a script that has another scheduler's option lines, and ignore them
    #[arg(long)]
    ignore_directives: bool,
}

#[derive(Parser)]
#[command(name = "#DUNLIN", no_binary_name = true, disable_help_flag = true)]
struct OptionLine {
    #[command(flatten)]
    options: JobOptions,
}

impl JobOptions {
    fn over(self, weaker: Self) -> Self {
        Self {
            name: self.name.or(weaker.name),
            array: self.array.or(weaker.array),
            max_running: self.max_running.or(weaker.max_running),
            cpus: self.cpus.or(weaker.cpus),
            mem: self.mem.or(weaker.mem),
            time: self.time.or(weaker.time),
            gpus: self.gpus.or(weaker.gpus),
            resources: [weaker.resources, self.resources].concat(),
            require: self.require.or(weaker.require),
            exclusive: self.exclusive || weaker.exclusive,
            partition: self.partition.or(weaker.partition),
            account: self.account.or(weaker.account),
            priority: self.priority.or(weaker.priority),
            preemptible: self.preemptible || weaker.preemptible,
            cwd: self.cwd.or(weaker.cwd),
            env: [weaker.env, self.env].concat(),
            stdout: self.stdout.or(weaker.stdout),
            stderr: self.stderr.or(weaker.stderr),
            retries: self.retries.or(weaker.retries),
            no_rerun: self.no_rerun || weaker.no_rerun,
            hold: self.hold || weaker.hold,
            key: self.key.or(weaker.key),
            ignore_directives: self.ignore_directives || weaker.ignore_directives,
        }
    }

    fn parse_line(line: &[u8]) -> Result<Self, String> {
        let words = shlex::bytes::split(line).ok_or("a quote is not closed")?;
        let parsed = OptionLine::try_parse_from(words.into_iter().map(OsString::from_vec));
        let first_line =
            |error: clap::Error| error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
        parsed.map(|line| line.options).map_err(first_line)
    }

    /// The command line wins over the script, and a later line over an earlier one.
    fn with_script(self, path: &Path, script: &Script) -> Result<Self, Invalid> {
        let path = path.display();
        let (own, foreign): (Vec<_>, Vec<_>) =
            script.directives().partition(|found| found.scheduler == Scheduler::Dunlin);
        let mut written = Self::default();
        for Directive { line, options, effective, .. } in own {
            if effective {
                written = Self::parse_line(options)
                    .map_err(|error| Invalid(format!("{path}:{line}: {error}")))?
                    .over(written);
            } else {
                say!("warning: {path}:{line} is ignored: an option line begins with #DUNLIN, before the first command");
            }
        }
        let options = self.over(written);
        match foreign.first().filter(|_| !options.ignore_directives) {
            Some(&Directive { line, scheduler: Scheduler::Other(name), effective: true, .. }) => invalid!(
                "{path}:{line}: dunlin does not read this {name} directive; write the options on #DUNLIN lines, \
                 or pass --ignore-directives"
            ),
            Some(&Directive { line, scheduler: Scheduler::Other(name), .. }) => {
                say!("warning: {path}:{line}: this {name} directive is ignored");
            }
            _ => {}
        }
        Ok(options)
    }
}

impl JobArgs {
    pub fn into_submission(self) -> Result<Submission, Invalid> {
        let Self { mut options, mut words } = self;
        // clap drops the `--`, which is all that tells a command from a script.
        let is_command = std::env::args_os().nth_back(words.len()).is_some_and(|before| before == "--");
        let first = PathBuf::from(words.remove(0));
        let file_name = first.file_name().unwrap_or(first.as_os_str()).to_owned();
        let program = if is_command {
            Program::Command(first.into())
        } else {
            let script = Script::read(&first)?;
            options = options.with_script(&first, &script)?;
            Program::Script { file_name: file_name.clone().into(), text: OsText(script.text) }
        };
        let cwd = options.cwd.as_ref().map_or_else(std::env::current_dir, std::path::absolute);
        let cwd =
            OsText::from(cwd.map_err(|error| Invalid(format!("cannot tell the present folder: {error}; give --cwd")))?);
        let environment = Environment::inherit(std::env::vars_os().map(|(name, value)| match &options.cwd {
            Some(_) if name == "PWD" => (name.into(), cwd.clone()),
            _ => (name.into(), value.into()),
        }));
        let spec = JobSpec {
            name: options.name.unwrap_or_else(|| file_name.to_string_lossy().chars().take(100).collect()),
            program,
            args: words.into_iter().map(Into::into).collect(),
            cwd,
            env: options.env.into_iter().map(Into::into).collect(),
            umask: umask(),
            array: options.array.unwrap_or_else(Array::single),
            max_running: options.max_running,
            resources: Resources { cpus: options.cpus.unwrap_or(1).into(), mem: options.mem.unwrap_or(0) },
            time_limit_ms: options.time.map(|time| time.as_millis() as u64),
            stdout: sink(options.stdout, "/dev/stdout"),
            stderr: sink(options.stderr, "/dev/stderr"),
            retries: options.retries.unwrap_or(0),
            rerun: !options.no_rerun,
            gpus: options.gpus.unwrap_or_default(),
            counted: Counted::from_iter(options.resources).into_iter().filter(|(_, count)| *count > 0).collect(),
            exclusive: options.exclusive,
            require: options.require,
            partition: options.partition,
            account: options.account,
            priority: options.priority.unwrap_or(0),
            lift: 0,
            preemptible: options.preemptible,
        };
        spec.validate(&environment)?;
        Ok(Submission { spec, environment, hold: options.hold, key: options.key })
    }
}

pub fn parse_count(text: &str) -> Result<(String, u64), Invalid> {
    super::daemons::parse_pair(text).map_err(|_| Invalid("write a name and a whole number, as in matlab=1".into()))
}

pub fn parse_requirement(text: &str) -> Result<String, Invalid> {
    text.parse::<Requirement>().map(|_| text.into())
}

fn sink(path: Option<PathBuf>, itself: &str) -> Sink {
    match path.filter(|path| path != Path::new(itself)) {
        None => Sink::Capture,
        Some(path) if path.as_os_str().as_bytes() == b"none" => Sink::Discard,
        Some(path) => Sink::File(path.into()),
    }
}

/// The only way to read it is to set it.
fn umask() -> u32 {
    let mask = rustix::process::umask(rustix::fs::Mode::all());
    rustix::process::umask(mask);
    mask.bits()
}
