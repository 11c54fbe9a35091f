//! `prune`.

use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::Done;
use super::output::{plural, say};
use crate::client::pick;
use crate::messages::wire::client::Request;
use crate::model::target::Target;
use crate::model::units::parse_duration;

#[derive(Args)]
pub struct Prune {
    /// Finished jobs
    #[arg(value_name = "JOB", required_unless_present = "older_than")]
    targets: Vec<Target>,
    /// Only jobs that ended more than this long ago, as in 30d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
    /// Remove only their captured output, and keep their records
    #[arg(long)]
    output_only: bool,
}

impl Prune {
    pub async fn execute(self, place: &Place) -> Done {
        let Self { targets, older_than, output_only } = self;
        Target::require_whole(&targets, "prune")?;
        let jobs = place.client()?.ask(&Request::Prune { targets, older_than, output_only }, pick!(Pruned)).await?;
        say!("pruned: {}{}", if output_only { "the output of " } else { "" }, plural(jobs, "job"));
        Ok(())
    }
}
