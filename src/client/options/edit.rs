//! The options of `edit` and `retry`.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};

use super::job::{parse_count, parse_requirement};
use crate::model::edit::{Command, Edit};
use crate::model::need::Gpus;
use crate::model::units::{parse_duration, parse_size};
use crate::model::{Invalid, invalid};

/// A value, or `none`.
#[derive(Clone)]
struct OrNone<T>(Option<T>);

fn or_none<T, E>(parse: fn(&str) -> Result<T, E>) -> impl Fn(&str) -> Result<OrNone<T>, E> + Clone {
    move |text| (text != "none").then(|| parse(text)).transpose().map(OrNone)
}

#[derive(Args, Default)]
pub struct EditOptions {
    /// Its place among your jobs, the highest first. From an admin, above zero goes before other users' jobs
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Another name
    #[arg(long)]
    name: Option<String>,
    /// Run at most N of its tasks at once, or none for no limit
    #[arg(long, value_name = "N", value_parser = or_none(str::parse::<NonZeroU32>))]
    max_running: Option<OrNone<NonZeroU32>>,
    /// CPUs for each task. This and the options below need a job with no running task
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Memory for each task
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    mem: Option<u64>,
    /// Time limit for each task, or none
    #[arg(long, value_name = "DURATION", value_parser = or_none(parse_duration))]
    time: Option<OrNone<Duration>>,
    /// GPUs for each task
    #[arg(long, value_name = "N")]
    gpus: Option<Gpus>,
    /// A counted resource; 0 does without it
    #[arg(long = "resource", value_name = "NAME=N", value_parser = parse_count)]
    resources: Vec<(String, u64)>,
    /// What a node must be like, or none
    #[arg(long, value_name = "EXPR", value_parser = or_none(parse_requirement))]
    require: Option<OrNone<String>>,
    /// Another partition
    #[arg(long, value_name = "P")]
    partition: Option<String>,
    /// Whether each task has a node to itself
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    exclusive: Option<bool>,
    /// Another working folder
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
}

impl EditOptions {
    pub fn into_edit(self) -> Result<Edit, Invalid> {
        let edit = Edit {
            cpus: self.cpus,
            mem: self.mem,
            gpus: self.gpus,
            counted: self.resources.into_iter().collect(),
            exclusive: self.exclusive,
            require: self.require.map(|OrNone(text)| text),
            partition: self.partition,
            time_limit_ms: self.time.map(|OrNone(time)| time.map(|time| time.as_millis() as u64)),
            priority: self.priority,
            name: self.name,
            cwd: self.cwd.map(Into::into),
            max_running: self.max_running.map(|OrNone(most)| most.map(u32::from)),
            ..Edit::default()
        };
        if edit == Edit::default() {
            invalid!("say what to change, such as --mem 8G or --priority 10");
        }
        Ok(edit)
    }
}

#[derive(Args, Default)]
pub struct FixOptions {
    /// CPUs for each task. This and the fixes below change the job for good, and need one with no running task
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Memory for each task
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    mem: Option<u64>,
    /// Time limit for each task
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Set a variable
    #[arg(long, value_name = "K=V")]
    env: Vec<OsString>,
    /// Another working folder
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// Leave braces of a new command that name no column as they are
    #[arg(long)]
    pub keep_braces: bool,
}

impl FixOptions {
    pub fn into_edit(self, command: Option<Command>) -> Edit {
        Edit {
            cpus: self.cpus,
            mem: self.mem,
            mem_is_floor: self.mem.is_some(),
            time_limit_ms: self.time.map(|time| Some(time.as_millis() as u64)),
            env: self.env.into_iter().map(Into::into).collect(),
            command,
            cwd: self.cwd.map(Into::into),
            ..Edit::default()
        }
    }
}
