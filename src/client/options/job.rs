//! The options of `submit` and `run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use std::str::FromStr;
use std::time::Duration;

use clap::{Args, value_parser};

use super::moment::parse_moment;
use super::sweep::Source;
use crate::client::table::Table;
use crate::model::Invalid;
use crate::model::array::Array;
use crate::model::dependency::After;
use crate::model::memory::Growth;
use crate::model::need::Gpus;
use crate::model::requirement::Requirement;
use crate::model::signal::Warning;
use crate::model::target::Target;
use crate::model::time::Timestamp;
use crate::model::units::{parse_duration, parse_size};

#[derive(Args, Clone, Default)]
#[command(args_override_self = true)]
pub struct JobOptions {
    /// The job's name [default: the command's or script's]
    #[arg(long)]
    pub name: Option<String>,
    /// A task for each index, as in 1-1000, 0-99:5 or 1,3,10-20
    #[arg(long, value_name = "SPEC", allow_hyphen_values = true)]
    pub array: Option<Array>,
    /// A task for each line of this file, or with - of stdin; {} in an argument or a path becomes the line
    #[arg(long, value_name = "FILE", conflicts_with = "each_row")]
    pub each_line: Option<PathBuf>,
    /// A task for each row of this table; {column} becomes that cell
    #[arg(long, value_name = "FILE.csv")]
    pub each_row: Option<PathBuf>,
    /// Leave braces that name no column as they are, instead of refusing them
    #[arg(long)]
    pub keep_braces: bool,
    /// In place of a file.
    #[arg(skip)]
    pub table: Option<Rc<Table>>,
    /// Once N tasks have failed, cancel those that have not started
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub max_failures: Option<u32>,
    /// Let the job succeed despite up to N failed tasks
    #[arg(long, value_name = "N")]
    pub allow_failures: Option<u32>,
    /// Let `dunlin add` add tasks, until `dunlin close`
    #[arg(long)]
    pub open: bool,
    /// Run at most N of the job's tasks at once
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub max_running: Option<u32>,
    /// CPUs for each task [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub cpus: Option<u32>,
    /// Memory that each task gets, and may not exceed, as in 512M or 4G; in a sweep also {column} or {column}G
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, allow_hyphen_values = true)]
    pub mem: Option<Memory>,
    /// Run a task that runs out of memory again with this much more, as in 2x, for as long as a node has that
    #[arg(long, value_name = "FACTOR")]
    pub retry_mem: Option<Growth>,
    /// Give each task N nodes at once, with the CPUs, memory and GPUs on each; see `dunlin exec`
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub nodes: Option<u32>,
    /// Time limit for each task, as in 90s, 1h30m or 2d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    pub time: Option<Duration>,
    /// Send a signal this long before that limit, as in USR1@90s; command:, steps: or all: before it says to whom
    #[arg(long, value_name = "SIGNAL@DURATION")]
    pub warn: Option<Warning>,
    /// GPUs for each task; 0.5 shares one
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub gpus: Option<Gpus>,
    /// A counted resource for each task: one of its node's, or a licence
    #[arg(long = "resource", value_name = "NAME=N", value_parser = parse_count)]
    pub resources: Vec<(String, u64)>,
    /// What a node must be like, in CEL, as in 'labels.rack == "r1" && gpu_model.contains("H100")'
    #[arg(long, value_name = "EXPR", value_parser = parse_requirement)]
    pub require: Option<String>,
    /// Give each task a node to itself
    #[arg(long)]
    pub exclusive: bool,
    /// The set of nodes to run on; `dunlin partitions` lists them
    #[arg(long, value_name = "P")]
    pub partition: Option<String>,
    /// The account to charge [default: your first]
    #[arg(long, value_name = "A")]
    pub account: Option<String>,
    /// Its place among your jobs, the highest first [default: 0]. From an admin, above zero goes before other users' jobs
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
    /// Use only room that others leave: a task is ended when they need it, and runs again later
    #[arg(long)]
    pub preemptible: bool,
    /// The tasks' working folder [default: the present one]
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// Set a variable, on top of the present environment
    #[arg(long, value_name = "K=V")]
    pub env: Vec<OsString>,
    /// Read stdin from this file on the node; it expands as --stdout does
    #[arg(long, value_name = "PATH")]
    pub stdin: Option<PathBuf>,
    /// Write stdout to this file on the node instead of capturing it; {job}, {task} and {attempt} expand; none discards
    #[arg(long, value_name = "PATH")]
    pub stdout: Option<PathBuf>,
    /// The same for stderr
    #[arg(long, value_name = "PATH")]
    pub stderr: Option<PathBuf>,
    /// Add to those files, instead of emptying them first
    #[arg(long)]
    pub append: bool,
    /// Copy this file or folder to a scratch folder on the node, and run there
    #[arg(long, value_name = "PATH")]
    pub stage_in: Vec<PathBuf>,
    /// Run in a scratch folder, and bring this file or folder back from there; {task} and the like expand
    #[arg(long, value_name = "PATH")]
    pub stage_out: Vec<PathBuf>,
    /// Give each task an empty folder on its node, $DUNLIN_SCRATCH, which is removed after it
    #[arg(long)]
    pub scratch: bool,
    /// Shell code to run on this host when the job has ended; it gets $DUNLIN_JOB_ID and $DUNLIN_JOB_STATE
    #[arg(long, value_name = "COMMAND")]
    pub on_end: Option<OsString>,
    /// Run a failed task up to N more times
    #[arg(long, value_name = "N")]
    pub retries: Option<u32>,
    /// Do not run a task again after its node is lost, or it is evicted for memory
    #[arg(long)]
    pub no_rerun: bool,
    /// Start once these jobs have succeeded
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    pub after: Vec<Target>,
    /// Start once these jobs have ended, in any way
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    pub after_any: Vec<Target>,
    /// Start once these jobs have ended without succeeding
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    pub after_failure: Vec<Target>,
    /// Start each task once the task of the same index has succeeded in these jobs
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    pub after_each: Vec<Target>,
    /// The same, once that task has ended in any way
    #[arg(long, value_name = "JOB", value_delimiter = ',')]
    pub after_each_end: Vec<Target>,
    /// Pair the rows of two sweeps even if they do not look like the same samples
    #[arg(long)]
    pub pair_by_index: bool,
    /// Start no sooner than this, as in 2027-03-01T08:00, 08:00 or +2h
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    pub begin: Option<Timestamp>,
    /// Submit held, until `dunlin release`
    #[arg(long)]
    pub hold: bool,
    /// Submit at most once: the same submit with the same key gives the first job
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub key: Option<String>,
    /// Accept a script that has another scheduler's option lines, and ignore them
    #[arg(long)]
    pub ignore_directives: bool,
}

#[derive(Clone)]
pub enum Memory {
    Size(u64),
    /// With a sweep's values in it.
    Pattern(String),
}

fn parse_memory(text: &str) -> Result<Memory, Invalid> {
    if text.contains('{') { Ok(Memory::Pattern(text.into())) } else { parse_size(text).map(Memory::Size) }
}

pub fn parse_pair<T: FromStr>(text: &str) -> Result<(String, T), Invalid> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let pair = pair.and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
    pair.ok_or_else(|| Invalid("write a name, =, and its value".into()))
}

pub fn parse_count(text: &str) -> Result<(String, u64), Invalid> {
    parse_pair(text).map_err(|_| Invalid("write a name and a whole number, as in matlab=1".into()))
}

pub fn parse_requirement(text: &str) -> Result<String, Invalid> {
    text.parse::<Requirement>().map(|_| text.into())
}

impl JobOptions {
    pub fn over(self, weaker: Self) -> Self {
        let has_sweep = self.each_line.is_some() || self.each_row.is_some();
        let (each_line, each_row) =
            if has_sweep { (self.each_line, self.each_row) } else { (weaker.each_line, weaker.each_row) };
        Self {
            each_line,
            each_row,
            keep_braces: self.keep_braces || weaker.keep_braces,
            table: self.table.or(weaker.table),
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
            warn: self.warn.or(weaker.warn),
            append: self.append || weaker.append,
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
            stdin: self.stdin.or(weaker.stdin),
            stdout: self.stdout.or(weaker.stdout),
            stderr: self.stderr.or(weaker.stderr),
            retries: self.retries.or(weaker.retries),
            no_rerun: self.no_rerun || weaker.no_rerun,
            after: [weaker.after, self.after].concat(),
            after_any: [weaker.after_any, self.after_any].concat(),
            after_failure: [weaker.after_failure, self.after_failure].concat(),
            after_each: [weaker.after_each, self.after_each].concat(),
            after_each_end: [weaker.after_each_end, self.after_each_end].concat(),
            pair_by_index: self.pair_by_index || weaker.pair_by_index,
            begin: self.begin.or(weaker.begin),
            hold: self.hold || weaker.hold,
            key: self.key.or(weaker.key),
            ignore_directives: self.ignore_directives || weaker.ignore_directives,
        }
    }

    pub(super) fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let Self { cwd, stdin, stdout, stderr, each_line, each_row, stage_in, stage_out, .. } = self;
        [cwd, stdin, stdout, stderr, each_line, each_row].into_iter().flatten().chain(stage_in).chain(stage_out)
    }

    pub fn dependencies(&self) -> Vec<(After, Target)> {
        let written = [
            (After::Success, &self.after),
            (After::End, &self.after_any),
            (After::Failure, &self.after_failure),
            (After::Each, &self.after_each),
            (After::EachEnd, &self.after_each_end),
        ];
        written.into_iter().flat_map(|(kind, jobs)| jobs.iter().map(move |jobs| (kind, jobs.clone()))).collect()
    }

    pub fn sweep_source(&self) -> Option<Source<'_>> {
        let file = || self.each_line.as_deref().map(Source::Lines).or(self.each_row.as_deref().map(Source::Rows));
        self.table.as_deref().map(Source::Given).or_else(file)
    }
}
