//! `edit`.

use clap::Args;

use super::Place;
use super::error::Done;
use super::output::{plural, say};
use crate::client::options::edit::EditOptions;
use crate::client::pick;
use crate::messages::wire::client::Request;
use crate::model::target::Target;

#[derive(Args)]
pub struct EditJobs {
    /// Jobs
    #[arg(value_name = "JOB", required = true)]
    targets: Vec<Target>,
    #[command(flatten)]
    options: EditOptions,
}

impl EditJobs {
    pub async fn execute(mut self, place: &Place) -> Done {
        self.options.cwd = self.options.cwd.map(std::path::absolute).transpose()?;
        let edit = self.options.into_edit()?;
        let jobs = place.client()?.ask(&Request::Edit(self.targets, Box::new(edit)), pick!(Edited)).await?;
        say!("edited: {}", plural(jobs, "job"));
        Ok(())
    }
}
