//! `edit`.

use std::num::NonZeroU32;
use std::time::Duration;

use clap::{Args, value_parser};

use super::Place;
use super::error::{Done, Failure};
use super::job_options::{parse_count, parse_requirement};
use super::output::{plural, say};
use crate::client::pick;
use crate::messages::client::Request;
use crate::model::edit::Edit;
use crate::model::need::Gpus;
use crate::model::target::Target;
use crate::model::units::{parse_duration, parse_size};

/// A value, or `none`.
#[derive(Clone)]
struct OrNone<T>(Option<T>);

fn or_none<T, E>(parse: fn(&str) -> Result<T, E>) -> impl Fn(&str) -> Result<OrNone<T>, E> + Clone {
    move |text| (text != "none").then(|| parse(text)).transpose().map(OrNone)
}

#[derive(Args)]
pub struct EditJobs {
    /// Jobs
    #[arg(value_name = "JOB", required = true)]
    targets: Vec<Target>,
    /// Its place among your jobs, the highest first. From an admin, above zero goes before other users' jobs
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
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
}

impl EditJobs {
    pub async fn execute(self, place: &Place) -> Done {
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
            max_running: self.max_running.map(|OrNone(most)| most.map(u32::from)),
            ..Edit::default()
        };
        if edit == Edit::default() {
            return Err(Failure::Usage("say what to change, such as --mem 8G or --priority 10".into()));
        }
        let jobs = place.client()?.ask(&Request::Edit(self.targets, Box::new(edit)), pick!(Edited)).await?;
        say!("edited: {}", plural(jobs, "job"));
        Ok(())
    }
}
