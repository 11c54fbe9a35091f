//! `shares` and `usage`.

use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::Done;
use super::output::{Row, print_rows};
use crate::client::pick;
use crate::messages::views::{ShareView, UsageView};
use crate::messages::wire::client::Request;
use crate::model::state::named_enum;
use crate::model::units::{format_duration, parse_duration};

#[derive(Args)]
pub struct Shares {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for ShareView {
    const HEADER: &[&str] = &["ACCOUNT", "USER", "WEIGHT", "SHARE", "USAGE", "CPU TIME", "CPUS", "GPUS", "WAITING"];

    fn cells(&self) -> Vec<String> {
        let [share, usage] = [self.share, self.usage].map(|part| format!("{:.1}%", 100.0 * part));
        vec![
            self.account.clone().unwrap_or("-".into()),
            self.user.clone().unwrap_or("(all)".into()),
            self.weight.to_string(),
            share,
            usage,
            format_duration(Duration::try_from_secs_f64(self.cpu_seconds).unwrap_or_default()),
            self.running_cpus.to_string(),
            self.running_gpus.to_string(),
            if self.waiting { "yes" } else { "" }.into(),
        ]
    }
}

impl Shares {
    pub async fn execute(self, place: &Place) -> Done {
        let shares = place.client()?.ask(&Request::Shares, pick!(Shares)).await?;
        Ok(print_rows(&shares, self.json, "nobody has submitted anything yet")?)
    }
}

named_enum!(Grouping { User = "user", Account = "account" });

#[derive(Args)]
pub struct Usage {
    /// Only this far back, as in 30d [default: all time]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// user or account
    #[arg(long, default_value = "user")]
    by: Grouping,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for UsageView {
    const HEADER: &[&str] = &["NAME", "ATTEMPTS", "CPU HOURS", "GPU HOURS", "MEMORY GIB HOURS"];

    fn cells(&self) -> Vec<String> {
        let name = self.user.clone().or(self.account.clone()).unwrap_or("(no account)".into());
        let seconds = [self.cpu_seconds, self.gpu_seconds, self.mem_byte_seconds / f64::from(1 << 30)];
        let hours = seconds.map(|seconds| format!("{:.4}", seconds / 3600.0));
        [name, self.attempts.to_string()].into_iter().chain(hours).collect()
    }
}

impl Usage {
    pub async fn execute(self, place: &Place) -> Done {
        let request = Request::Usage { since: self.since, by_account: self.by == Grouping::Account };
        Ok(print_rows(&place.client()?.ask(&request, pick!(Usage)).await?, self.json, "nothing has run in that time")?)
    }
}
