//! `submit`.

use clap::Args;

use super::Place;
use super::error::Done;
use super::job_args::{JobArgs, print_first_commands};
use super::output::{print_line, say};
use crate::messages::wire::client::Submitted;

#[derive(Args)]
pub struct Submit {
    #[command(flatten)]
    job: JobArgs,
}

impl Submit {
    pub async fn execute(self, place: &Place) -> Done {
        let (dry_run, submission) = (self.job.dry_run, self.job.into_submission(false)?);
        if dry_run {
            return print_first_commands(&submission.spec, &submission.rows);
        }
        let submitted = place.client()?.submit(submission).await?;
        warn_of_misfit(&submitted);
        Ok(print_line(submitted.job)?)
    }
}

pub fn warn_of_misfit(Submitted { job, misfit }: &Submitted) {
    if let Some(misfit) = misfit {
        say!("warning: {misfit}; it waits until that changes, and `dunlin why {job}` says more");
    }
}
