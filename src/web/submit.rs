//! Making jobs and tasks.

use std::collections::BTreeMap;
use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Value;

use super::call::{Call, Handled, Problem};
use super::fields::{self, object_of};
use super::router::{Json, Router};
use crate::client::options::job::JobOptions;
use crate::client::options::sweep::Source;
use crate::client::options::{SubmitContext, flow, keys};
use crate::client::table::Table;
use crate::messages::wire::client::{Addition, Submission, Submitted};
use crate::model::array::{Array, with_one_budget};
use crate::model::dependency::validate_flow_name;
use crate::model::ids::JobId;
use crate::model::{Invalid, invalid, limits};

object_of!(NewJob, fields::JOB);
object_of!(NewStep, fields::STEP);
object_of!(Defaults, fields::DEFAULTS);
object_of!(NewTasks, fields::ADDITION);

pub fn route(router: &mut Router) {
    router.post(("jobs", "submit", "Submit a job. The answer comes once it is on disk"), submit);
    router
        .post(("batches", "submit_many", "Submit many jobs, each of which is taken or refused by itself"), submit_many);
    router.post(("flows", "submit_flow", "Submit steps that depend on each other, all or none"), submit_flow);
    router.post(("jobs/{job}/add", "add", "Add tasks to a job that is open"), add);
}

#[derive(Serialize, JsonSchema)]
struct Accepted {
    /// Of a flow, its last job.
    id: JobId,
    warnings: Vec<String>,
}

impl Accepted {
    fn new(Submitted { job, misfit }: Submitted, mut warnings: Vec<String>) -> Self {
        warnings.extend(misfit);
        Self { id: job, warnings }
    }
}

fn take_values(table: &mut toml::Table) -> Result<Option<Table>, Invalid> {
    let (columns, rows) = match (table.remove("each_line"), table.remove("each_row")) {
        (None, None) => return Ok(None),
        (Some(items), None) => {
            (Vec::new(), keys::words("each_line", items)?.into_iter().map(|item| vec![item]).collect())
        }
        (None, Some(Value::Array(rows))) => {
            let columns: Vec<String> =
                rows.first().and_then(Value::as_table).into_iter().flat_map(|row| row.keys().cloned()).collect();
            let cells = |(row, number): (Value, u32)| match row {
                Value::Table(row) if !row.is_empty() && row.keys().eq(&columns) => {
                    row.into_iter().map(|(key, cell)| keys::word(&key, cell)).collect()
                }
                _ => invalid!("row {number} of each_row must have keys, and the same as the first"),
            };
            let rows = rows.into_iter().zip(1..).map(cells).collect::<Result<Vec<_>, _>>()?;
            (columns, rows)
        }
        _ => invalid!("give each_line or each_row, not both"),
    };
    Table::of_values(columns, rows).map(Some)
}

fn submission(NewJob(mut table): NewJob, context: &SubmitContext) -> Result<Submission, Invalid> {
    let (work, values) = (keys::take_work(&mut table, context)?.ok_or_else(keys::no_work)?, take_values(&mut table)?);
    JobOptions { table: values.map(Rc::new), ..keys::parse(table)? }.into_submission(work, false, context)
}

async fn submit(call: &mut Call, job: NewJob) -> Handled<Json<Accepted>> {
    let submission = with_one_budget(|| submission(job, &call.context()))?;
    Ok(Json(Accepted::new(call.client.submit(submission).await?, call.take_warnings())))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Batch {
    /// None may be a sweep. If one is malformed, none is submitted.
    #[schemars(length(max = limits::JOBS_AT_ONCE))]
    jobs: Vec<NewJob>,
}

#[derive(Serialize, JsonSchema)]
struct Results {
    /// In the order of the jobs.
    results: Vec<SubmitResult>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "Verdict")]
enum SubmitResult {
    Accepted(Accepted),
    Refused { error: String },
}

async fn submit_many(call: &mut Call, Batch { jobs }: Batch) -> Handled<Json<Results>> {
    if jobs.len() > limits::JOBS_AT_ONCE {
        return Err(Problem::invalid(format!("a batch may have {} jobs at most", limits::JOBS_AT_ONCE)));
    }
    let context = call.context();
    let read = |job| match submission(job, &context)? {
        submission if submission.spec.sweep.is_some() => invalid!("a sweep is submitted by itself"),
        submission => Ok((submission, call.take_warnings())),
    };
    let read = jobs
        .into_iter()
        .enumerate()
        .map(|(at, job)| read(job).map_err(|cause| Invalid(format!("jobs[{at}]: {cause}"))));
    let (submissions, warnings): (Vec<_>, Vec<_>) = with_one_budget(|| read.collect::<Result<_, _>>())?;
    let results =
        call.client.submit_many(submissions).await?.into_iter().zip(warnings).map(|(result, warnings)| match result {
            Ok(submitted) => SubmitResult::Accepted(Accepted::new(submitted, warnings)),
            Err(error) => SubmitResult::Refused { error },
        });
    Ok(Json(Results { results: results.collect() }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewFlow {
    /// It names the flow's jobs from then on.
    name: String,
    /// For every step.
    #[serde(default)]
    defaults: Defaults,
    /// By name. `after` and its kin name other steps.
    steps: BTreeMap<String, NewStep>,
}

async fn submit_flow(call: &mut Call, NewFlow { name, defaults, steps }: NewFlow) -> Handled<Json<Accepted>> {
    validate_flow_name(&name)?;
    if steps.len() > limits::FLOW_STEPS {
        return Err(Problem::invalid(format!("a flow has 1 to {} steps", limits::FLOW_STEPS)));
    }
    let steps = steps.into_iter().map(|(name, step)| (name, step.0)).collect();
    let flow = with_one_budget(|| flow::assemble(name, defaults.0, steps, &call.context()))
        .map_err(|(_, cause)| Problem::invalid(cause))?;
    Ok(Json(Accepted::new(call.client.submit_flow(flow).await?, call.take_warnings())))
}

#[derive(Serialize, JsonSchema)]
struct Added {
    /// Such as 7.11-20.
    tasks: Vec<String>,
}

async fn add(call: &mut Call, NewTasks(mut table): NewTasks) -> Handled<Json<Added>> {
    if table.len() > 1 {
        return Err(Problem::invalid("give one of array, count, each_line and each_row"));
    }
    let (target, mut tasks) = (call.target()?, Vec::new());
    let mut take = |job: JobId, added: Array| {
        tasks.push(format!("{job}.{added}"));
        Handled::Ok(())
    };
    if let Some(values) = take_values(&mut table)? {
        call.client.add_rows(target, Source::Given(&values), take).await?;
    } else {
        let count =
            table.get("count").and_then(Value::as_integer).unwrap_or(1).try_into().ok().filter(|count| *count > 0);
        let addition = match table.get("array").and_then(Value::as_str) {
            Some(array) => Addition::Indices(array.parse()?),
            None => {
                Addition::Count(count.ok_or_else(|| Problem::invalid(format!("a count is from 1 to {}", u32::MAX)))?)
            }
        };
        call.client.add(target, addition).await.map(|(job, added)| take(job, added))??;
    }
    Ok(Json(Added { tasks }))
}
