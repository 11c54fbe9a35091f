//! `why`.

use clap::Args;

use super::Place;
use super::error::Done;
use super::output::{local_time, plural, print_fields, print_json, print_line, printable};
use crate::client::pick;
use crate::messages::why::{Cause, Waiting, Why};
use crate::messages::wire::client::Request;
use crate::model::ids::JobId;
use crate::model::state::State;
use crate::model::target::Target;
use crate::model::time::Timestamp;
use crate::model::units::format_duration;

#[derive(Args)]
pub struct Ask {
    /// The job
    #[arg(value_name = "JOB")]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub type Fields = Vec<(&'static str, String)>;

impl Ask {
    pub async fn execute(self, place: &Place) -> Done {
        let tasks = self.target.tasks.clone();
        let why = place.client()?.ask(&Request::Why(self.target), pick!(Why)).await?;
        if self.json {
            return Ok(print_json(&why)?);
        }
        let subject = tasks.map_or(format!("job {}", why.job), |tasks| format!("{}.{tasks}", why.job));
        let (headline, fields) = describe(*why, &subject);
        print_line(printable(&headline))?;
        Ok(print_fields(&fields)?)
    }
}

pub fn describe(Why { job, state, waiting, failures, cancelled }: Why, subject: &str) -> (String, Fields) {
    let headline = match (&waiting, state) {
        (Some(waiting), State::Running) => {
            format!("{subject} is running, and the rest of it waits: {}", waiting.summary)
        }
        (Some(waiting), _) => format!("{subject} waits: {}", waiting.summary),
        (None, State::Succeeded | State::Failed) => format!("{subject} has {state}"),
        (None, State::Cancelled) => format!("{subject} was cancelled"),
        (None, _) => format!("{subject} is running, and none of it waits"),
    };
    let mut fields = waiting.map(describe_wait).unwrap_or_default();
    fields.extend(describe_failures(job, failures));
    fields.extend(cancelled.map(|cause| ("cancelled", cause)));
    (headline, fields)
}

fn describe_wait(Waiting { nodes, ruled_out, jobs_ahead, ahead, estimated_start, advice, .. }: Waiting) -> Fields {
    let mut fields: Fields =
        ruled_out.iter().map(|out| ("nodes", format!("{} of {nodes}: {}", out.nodes, out.condition))).collect();
    fields.extend(ahead.iter().map(|one| ("ahead", format!("job {} of {}: {}", one.job, one.user, one.because))));
    let more = jobs_ahead - ahead.len() as u64;
    fields.extend((more > 0).then(|| ("ahead", plural(more, "more job"))));
    fields.extend(estimated_start.map(|at| {
        (
            "start",
            format!(
                "about {}, in {}, if tasks run to their time limits and no job gets ahead",
                local_time(Some(at)),
                format_duration(at.since(Timestamp::now()))
            ),
        )
    }));
    fields.extend(advice.into_iter().map(|advice| ("hint", advice)));
    fields
}

pub fn describe_failures(job: JobId, failures: Vec<Cause>) -> Fields {
    let describe = |mut cause: Cause| {
        let stderr = std::mem::take(&mut cause.stderr).into_iter().map(|line| ("", format!("| {line}")));
        [("failed", describe_cause(job, cause))].into_iter().chain(stderr)
    };
    failures.into_iter().flat_map(describe).collect()
}

fn describe_cause(job: JobId, Cause { cause, tasks, first_task, node, advice, .. }: Cause) -> String {
    let which = if tasks == 1 {
        format!("task {job}.{first_task}")
    } else {
        format!("{tasks} tasks from {job}.{first_task} on")
    };
    let node = node.map(|node| format!("{} on {node}", if tasks == 1 { "" } else { ", all" })).unwrap_or_default();
    format!("{which}{node}: {cause}{}", advice.map(|advice| format!("; {advice}")).unwrap_or_default())
}
