//! The options of `submit` and `run`, from the command line and from a script's `#DUNLIN` lines.

use super::staging;
use crate::model::memory::Growth;
use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, value_parser};

use super::moment::parse_moment;
use super::output::say;
use super::sweep::{self, Source};
use crate::client::script::{Directive, Scheduler, Script};
use crate::messages::client::Submission;
use crate::model::array::Array;
use crate::model::dependency::After;
use crate::model::need::{Counted, Gpus};
use crate::model::requirement::Requirement;
use crate::model::resources::Resources;
use crate::model::spec::{Environment, Input, Intake, JobSpec, OnEnd, Program, Sink};
use crate::model::target::Target;
use crate::model::text::OsText;
use crate::model::time::Timestamp;
use crate::model::units::{parse_duration, parse_size};
use crate::model::{Invalid, invalid};

#[derive(Args)]
pub struct JobArgs {
    #[command(flatten)]
    options: JobOptions,
    /// Print the first commands, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
    /// A script and its arguments; or, after --, a command and its arguments
    #[arg(value_name = "SCRIPT | -- COMMAND", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

#[derive(Args, Clone, Default)]
#[command(args_override_self = true)]
pub struct JobOptions {
    /// The job's name [default: the command's or script's]
    #[arg(long)]
    name: Option<String>,
    /// A task for each index, as in 1-1000, 0-99:5 or 1,3,10-20
    #[arg(long, value_name = "SPEC", allow_hyphen_values = true)]
    array: Option<Array>,
    /// A task for each line of this file, or with - of stdin; {} in an argument or a path becomes the line
    #[arg(long, value_name = "FILE", conflicts_with = "each_row")]
    each_line: Option<PathBuf>,
    /// A task for each row of this table; {column} becomes that cell
    #[arg(long, value_name = "FILE.csv")]
    each_row: Option<PathBuf>,
    /// Once N tasks have failed, cancel those that have not started
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_failures: Option<u32>,
    /// Let the job succeed despite up to N failed tasks
    #[arg(long, value_name = "N")]
    allow_failures: Option<u32>,
    /// Let `dunlin add` add tasks, until `dunlin close`
    #[arg(long)]
    open: bool,
    /// Run at most N of the job's tasks at once
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// CPUs for each task [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Memory to reserve for each task, as in 512M or 4G; in a sweep also {column} or {column}G
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, allow_hyphen_values = true)]
    mem: Option<Memory>,
    /// Run a task that runs out of memory again with this much more, as in 2x, for as long as a node has that
    #[arg(long, value_name = "FACTOR")]
    retry_mem: Option<Growth>,
    /// Give each task N nodes at once, with the CPUs, memory and GPUs on each; see `dunlin exec`
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    nodes: Option<u32>,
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
    pub cwd: Option<PathBuf>,
    /// Set a variable, on top of the present environment
    #[arg(long, value_name = "K=V")]
    env: Vec<OsString>,
    /// Write stdout to this file on the node instead of capturing it; {job}, {task} and {attempt} expand; none discards
    #[arg(long, value_name = "PATH")]
    stdout: Option<PathBuf>,
    /// The same for stderr
    #[arg(long, value_name = "PATH")]
    stderr: Option<PathBuf>,
    /// Copy this file or folder to a scratch folder on the node, and run there
    #[arg(long, value_name = "PATH")]
    stage_in: Vec<PathBuf>,
    /// Run in a scratch folder, and bring this file or folder back from there; {task} and the like expand
    #[arg(long, value_name = "PATH")]
    stage_out: Vec<PathBuf>,
    /// Give each task an empty folder on its node, $DUNLIN_SCRATCH, which is removed after it
    #[arg(long)]
    scratch: bool,
    /// Shell code to run on this host when the job has ended; it gets $DUNLIN_JOB_ID and $DUNLIN_JOB_STATE
    #[arg(long, value_name = "COMMAND")]
    on_end: Option<OsString>,
    /// Run a failed task up to N more times
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Do not run a task again after its node is lost
    #[arg(long)]
    no_rerun: bool,
    /// Start once these jobs have succeeded
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after: Vec<Target>,
    /// Start once these jobs have ended, in any way
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after_any: Vec<Target>,
    /// Start once these jobs have ended without succeeding
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after_failure: Vec<Target>,
    /// Start each task once the task of the same index has succeeded in these jobs
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after_each: Vec<Target>,
    /// Start no sooner than this, as in 2027-03-01T08:00, 08:00 or +2h
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    begin: Option<Timestamp>,
    /// Submit held, until `dunlin release`
    #[arg(long)]
    pub hold: bool,
    /// Submit at most once: the same submit with the same key gives the first job
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// Accept a script that has another scheduler's option lines, and ignore them
    #[arg(long)]
    ignore_directives: bool,
}

#[derive(Clone)]
enum Memory {
    Size(u64),
    /// With a sweep's values in it.
    Pattern(String),
}

fn parse_memory(text: &str) -> Result<Memory, Invalid> {
    if text.contains('{') { Ok(Memory::Pattern(text.into())) } else { parse_size(text).map(Memory::Size) }
}

#[derive(Parser)]
#[command(name = "#DUNLIN", no_binary_name = true, disable_help_flag = true)]
struct OptionLine {
    #[command(flatten)]
    options: JobOptions,
}

impl JobOptions {
    fn over(self, weaker: Self) -> Self {
        let has_sweep = self.each_line.is_some() || self.each_row.is_some();
        let (each_line, each_row) =
            if has_sweep { (self.each_line, self.each_row) } else { (weaker.each_line, weaker.each_row) };
        Self {
            each_line,
            each_row,
            max_failures: self.max_failures.or(weaker.max_failures),
            allow_failures: self.allow_failures.or(weaker.allow_failures),
            open: self.open || weaker.open,
            retry_mem: self.retry_mem.or(weaker.retry_mem),
            nodes: self.nodes.or(weaker.nodes),
            stage_in: [weaker.stage_in, self.stage_in].concat(),
            stage_out: [weaker.stage_out, self.stage_out].concat(),
            scratch: self.scratch || weaker.scratch,
            on_end: self.on_end.or(weaker.on_end),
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
            after: [weaker.after, self.after].concat(),
            after_any: [weaker.after_any, self.after_any].concat(),
            after_failure: [weaker.after_failure, self.after_failure].concat(),
            after_each: [weaker.after_each, self.after_each].concat(),
            begin: self.begin.or(weaker.begin),
            hold: self.hold || weaker.hold,
            key: self.key.or(weaker.key),
            ignore_directives: self.ignore_directives || weaker.ignore_directives,
        }
    }

    fn parse_line(line: &[u8]) -> Result<Self, String> {
        let words = shlex::bytes::split(line).ok_or("a quote is not closed")?;
        Self::parse_words(words.into_iter().map(OsString::from_vec))
    }

    pub fn parse_words(words: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> Result<Self, String> {
        let parsed = OptionLine::try_parse_from(words);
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

    /// Returns the options too, with the script's among them. `weakest` counts where neither says anything.
    pub fn into_spec(
        mut self,
        mut words: Vec<OsString>,
        is_command: bool,
        weakest: Self,
    ) -> Result<(JobSpec, Self), Invalid> {
        if words.is_empty() {
            invalid!("there is nothing to run");
        }
        let first = PathBuf::from(words.remove(0));
        let file_name = first.file_name().unwrap_or(first.as_os_str()).to_owned();
        let (program, source) = if is_command {
            (Program::Command(first.into()), None)
        } else {
            let (script, program, source) = read_script(&first)?;
            self.ignore_directives |= weakest.ignore_directives;
            self = self.with_script(&first, &script)?;
            (program, source)
        };
        let all = self.over(weakest);
        let options = all.clone();
        let cwd = folder(options.cwd.as_deref())?;
        let mem = match &all.mem {
            Some(Memory::Size(size)) => *size,
            Some(Memory::Pattern(pattern)) if all.sweep_source().is_none() => {
                invalid!("--mem {pattern} needs --each-line or --each-row")
            }
            _ => 0,
        };
        let mut stage_in =
            options.stage_in.iter().map(|path| staging::staged_in(path, &cwd)).collect::<Result<Vec<_>, _>>()?;
        let mut seen = HashSet::new();
        stage_in.retain(|item| seen.insert((item.source.clone(), item.name.clone())));
        let mut spec = JobSpec {
            name: options.name.unwrap_or_else(|| file_name.to_string_lossy().chars().take(100).collect()),
            program,
            source,
            args: words.into_iter().map(Into::into).collect(),
            cwd,
            env: options.env.into_iter().map(Into::into).collect(),
            umask: crate::exec::process::umask(),
            array: options.array.unwrap_or_else(Array::single),
            max_running: options.max_running,
            resources: Resources { cpus: options.cpus.unwrap_or(1).into(), mem },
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
            after: Vec::new(),
            begin: options.begin,
            sweep: None,
            max_failures: options.max_failures,
            allowed_failures: options.allow_failures.unwrap_or(0),
            row_mem: None,
            retry_mem: options.retry_mem,
            intake: match (options.open, options.hold) {
                (false, _) => Intake::Fixed,
                (true, false) => Intake::Open,
                (true, true) => Intake::Held,
            },
            nodes: options.nodes,
            input: Input::Nothing,
            scratch: options.scratch,
            stage_in,
            stage_out: options.stage_out.into_iter().map(Into::into).collect(),
            on_end: options
                .on_end
                .map(|code| folder(None).map(|folder| OnEnd { code: code.into(), folder }))
                .transpose()?,
            origin: None,
        };
        staging::keep_output_files(&mut spec);
        Ok((spec, all))
    }

    fn dependencies(&self) -> Vec<(After, Target)> {
        let written = [
            (After::Success, &self.after),
            (After::End, &self.after_any),
            (After::Failure, &self.after_failure),
            (After::Each, &self.after_each),
        ];
        written.into_iter().flat_map(|(kind, jobs)| jobs.iter().map(move |jobs| (kind, jobs.clone()))).collect()
    }

    fn sweep_source(&self) -> Option<Source<'_>> {
        self.each_line.as_deref().map(Source::Lines).or(self.each_row.as_deref().map(Source::Rows))
    }

    /// Whether any is set that a flow's step cannot have.
    pub fn is_for_lone_jobs(&self) -> bool {
        self.key.is_some() || self.sweep_source().is_some() || !self.dependencies().is_empty()
    }
}

impl JobArgs {
    /// `stays` says that the client stays to the job's end.
    pub fn into_submission(self, stays: bool) -> Result<Submission, Invalid> {
        // clap drops the `--`, which is all that tells a command from a script.
        let is_command = std::env::args_os().nth_back(self.words.len()).is_some_and(|before| before == "--");
        let (mut spec, options) = self.options.into_spec(self.words, is_command, JobOptions::default())?;
        let mem = options
            .mem
            .as_ref()
            .and_then(|mem| if let Memory::Pattern(pattern) = mem { Some(&**pattern) } else { None });
        let rows = options
            .sweep_source()
            .map(|source| sweep::apply(&mut spec, source, options.array.as_ref(), options.cwd.as_deref(), mem));
        let rows = rows.transpose()?.unwrap_or_default();
        let environment = Environment::inherit(std::env::vars_os().map(|(name, value)| match &options.cwd {
            Some(_) if name == "PWD" => (name.into(), spec.cwd.clone()),
            _ => (name.into(), value.into()),
        }));
        spec.validate(&environment)?;
        let leashed = stays && options.array.is_none() && spec.sweep.is_none() && !spec.is_open();
        staging::mention_shared_results(&spec);
        Ok(Submission {
            spec,
            environment,
            rows,
            stays,
            leashed,
            after: options.dependencies(),
            hold: options.hold,
            key: options.key,
        })
    }
}

/// With what a spec keeps of it: its copy, and where it was.
pub fn read_script(path: &Path) -> Result<(Script, Program, Option<OsText>), Invalid> {
    let script = Script::read(path)?;
    let file_name = path.file_name().unwrap_or(path.as_os_str()).into();
    let program = Program::Script { file_name, text: OsText(script.text.clone()) };
    Ok((script, program, std::path::absolute(path).ok().map(Into::into)))
}

/// As an absolute path. None is the present one.
pub fn folder(given: Option<&Path>) -> Result<OsText, Invalid> {
    let folder = given.map_or_else(std::env::current_dir, std::path::absolute);
    folder.map(OsText::from).map_err(|error| Invalid(format!("cannot tell the present folder: {error}; give --cwd")))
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
