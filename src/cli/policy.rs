//! `limits`, `limit`, `partitions` and `reload`.

use std::time::Duration;

use clap::{ArgGroup, Args};

use super::Place;
use super::error::Done;
use super::output::{Row, print_rows, say};
use crate::client::pick;
use crate::messages::views::{LimitView, PartitionView};
use crate::messages::wire::client::Request;
use crate::model::policy::{Limits, Measure};
use crate::model::units::{format_duration, format_size};

#[derive(Args)]
pub struct Listed {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for LimitView {
    const HEADER: &[&str] = &["OF", "LIMIT", "USED", "MOST", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let is_size = matches!(self.limit, Some(Measure::Mem | Measure::Output));
        let [used, most] =
            [self.used, self.most].map(|amount| if is_size { format_size(amount as u64) } else { amount.to_string() });
        let note = if self.capped { "set with `dunlin limit`" } else { "" };
        vec![self.scope.clone(), self.limit.map_or("count", Measure::name).into(), used, most, note.into()]
    }
}

impl Row for PartitionView {
    const HEADER: &[&str] = &["NAME", "NODES", "CPUS", "GPUS", "MAX TIME", "DEFAULTS", "OPEN TO", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let time = |seconds: f64| format_duration(Duration::from_secs_f64(seconds));
        let defaults = [
            self.default_time_seconds.map(|seconds| format!("--time {}", time(seconds))),
            self.default_mem.map(|bytes| format!("--mem {}", format_size(bytes))),
        ];
        let accounts = self.accounts.iter().flatten().map(|account| format!("account {account}"));
        let people: Vec<String> = self.users.iter().flatten().cloned().chain(accounts).collect();
        let notes = [self.default.then_some("default"), self.preemptible.then_some("preemptible")];
        vec![
            self.name.clone(),
            self.nodes.to_string(),
            format!("{}/{}", self.cpus_used, self.cpus),
            self.gpus.to_string(),
            self.max_time_seconds.map_or("none".into(), time),
            defaults.into_iter().flatten().collect::<Vec<_>>().join(" "),
            if self.users.is_none() && self.accounts.is_none() { "all".into() } else { people.join(", ") },
            notes.into_iter().flatten().collect::<Vec<_>>().join(", "),
        ]
    }
}

impl Listed {
    pub async fn limits(self, place: &Place) -> Done {
        Ok(print_rows(&place.client()?.ask(&Request::Limits, pick!(Limits)).await?, self.json, "no limits")?)
    }

    pub async fn partitions(self, place: &Place) -> Done {
        let partitions = place.client()?.ask(&Request::Partitions, pick!(Partitions)).await?;
        Ok(print_rows(&partitions, self.json, "no partitions; any job may use any node")?)
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("limits").multiple(true).required(true)))]
pub struct Limit {
    user: String,
    /// Tasks that run at once; 0 lets none start, of new jobs either
    #[arg(long, value_name = "N", group = "limits", value_parser = |text: &str| Measure::Tasks.parse_amount(text))]
    running_tasks: Option<u64>,
    /// CPUs in use at once
    #[arg(long, value_name = "N", group = "limits", value_parser = |text: &str| Measure::Cpus.parse_amount(text))]
    cpus: Option<u64>,
    /// Memory reserved at once
    #[arg(long, value_name = "SIZE", group = "limits", value_parser = |text: &str| Measure::Mem.parse_amount(text))]
    mem: Option<u64>,
    /// GPUs in use at once
    #[arg(long, value_name = "N", group = "limits", value_parser = |text: &str| Measure::Gpus.parse_amount(text))]
    gpus: Option<u64>,
    /// Unfinished jobs; 0 refuses every submit
    #[arg(long, value_name = "N", group = "limits", value_parser = |text: &str| Measure::QueuedJobs.parse_amount(text))]
    queued_jobs: Option<u64>,
    /// Unfinished tasks
    #[arg(long, value_name = "N", group = "limits", value_parser = |text: &str| Measure::QueuedTasks.parse_amount(text))]
    queued_tasks: Option<u64>,
    /// Captured output that is kept
    #[arg(long, value_name = "SIZE", group = "limits", value_parser = |text: &str| Measure::Output.parse_amount(text))]
    output: Option<u64>,
    /// Go back to what the configuration says
    #[arg(long, group = "limits", conflicts_with_all = ["running_tasks", "cpus", "mem", "gpus", "queued_jobs", "queued_tasks", "output"])]
    clear: bool,
}

impl Limit {
    pub async fn execute(self, place: &Place) -> Done {
        let amounts =
            [self.running_tasks, self.cpus, self.mem, self.gpus, self.queued_jobs, self.queued_tasks, self.output];
        let limits =
            Limits(Measure::ALL.iter().zip(amounts).filter_map(|(measure, most)| Some((*measure, most?))).collect());
        let words: Vec<String> = limits.0.iter().map(|(measure, most)| measure.describe(*most)).collect();
        place.client()?.tell(&Request::Cap(self.user.clone(), (!self.clear).then_some(limits))).await?;
        match self.clear {
            true => say!("{} has only the configured limits", self.user),
            false => say!("{} is capped at {}; tasks that run already go on", self.user, words.join(", ")),
        }
        Ok(())
    }
}

pub async fn reload(place: &Place) -> Done {
    place.client()?.tell(&Request::Reload).await?;
    say!("the server has read its configuration again");
    Ok(())
}
