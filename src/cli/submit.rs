//! `submit`.

use clap::Args;

use super::Place;
use super::error::Done;
use super::job_options::JobArgs;
use super::output::{print_line, say};
use crate::messages::client::{Misfit, Submitted};
use crate::model::resources::Resources;

#[derive(Args)]
pub struct Submit {
    #[command(flatten)]
    job: JobArgs,
}

impl Submit {
    pub async fn execute(self, place: &Place) -> Done {
        let submission = self.job.into_submission()?;
        let need = submission.spec.resources;
        let submitted = place.client()?.submit(submission).await?;
        warn_of_misfit(submitted, need);
        Ok(print_line(submitted.job)?)
    }
}

pub fn warn_of_misfit(Submitted { job, misfit }: Submitted, need: Resources) {
    match misfit {
        Some(Misfit::NoNodes) => {
            say!("warning: no node can fit job {job}: the cluster has no nodes yet; it waits for one")
        }
        Some(Misfit::TooLarge { nearest }) => say!(
            "warning: no node can ever fit job {job}: a task needs {need}, and the nearest node has {nearest}; \
             it waits for a larger one"
        ),
        None => {}
    }
}
