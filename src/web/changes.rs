//! Changing jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::call::{Call, Handled, Problem};
use super::fields::{self, object_of};
use super::router::{Json, Nothing, Router};
use crate::client::options::edit::{EditOptions, FixOptions};
use crate::client::options::keys;
use crate::client::pick;
use crate::messages::wire::client::{Controlled, Request};
use crate::model::Invalid;
use crate::model::array::with_one_budget;
use crate::model::signal::{Reach, TaskSignal};
use crate::model::state::State;
use crate::model::target::{Action, Selector, Target};
use crate::model::units::parse_duration;

object_of!(Changes, fields::EDIT);
object_of!(Fix, fields::FIX);

pub fn route(router: &mut Router) {
    let controls = [
        (
            Action::Requeue,
            ["jobs/{job}/requeue", "requeue", "End running tasks, and queue them again"],
            ["requeue_many", "Requeue the jobs selected"],
        ),
        (
            Action::Cancel,
            ["jobs/{job}/cancel", "cancel", "Cancel jobs or tasks"],
            ["cancel_many", "Cancel the jobs selected"],
        ),
        (
            Action::Hold,
            ["jobs/{job}/hold", "hold", "Keep waiting tasks from starting"],
            ["hold_many", "Hold the jobs selected"],
        ),
        (
            Action::Release,
            ["jobs/{job}/release", "release", "Let held tasks start"],
            ["release_many", "Release the jobs selected"],
        ),
    ];
    for (action, one @ [_, verb, _], [name, summary]) in controls {
        router.post(one.into(), async move |call: &mut Call, OnlyIn { state }| {
            let selector = Selector { states: state, ..call.target()?.into() };
            changed(call.client.control(action, selector).await?, call)
        });
        router.post((verb, name, summary), async move |call: &mut Call, selected: Selected| {
            changed(call.client.control(action, selected.try_into()?).await?, call)
        });
    }
    router.post(("jobs/{job}/retry", "retry", "Queue failed and cancelled tasks again, perhaps with a fix"), retry);
    router.post(("jobs/{job}/edit", "edit", "Change waiting jobs"), edit);
    router.post(("jobs/{job}/signal", "signal", "Send a signal to running tasks"), signal);
    router.post(("jobs/{job}/close", "close", "Let open jobs end once their tasks have"), close);
    router.post(("prune", "prune", "Remove finished jobs, or their output, from the history"), prune);
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct OnlyIn {
    /// Only tasks in these states.
    state: Vec<State>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Selected {
    /// Jobs or tasks, such as "7" or "9.1-100".
    jobs: Option<Vec<String>>,
    /// All of the caller's jobs.
    all: bool,
    /// Only jobs of this name.
    name: Option<String>,
    /// Only this user's jobs.
    user: Option<String>,
    /// Only tasks in these states.
    state: Vec<State>,
}

/// An empty list must not come to mean all jobs.
fn targets(jobs: Option<Vec<String>>) -> Handled<Vec<Target>> {
    if jobs.as_ref().is_some_and(Vec::is_empty) {
        return Err(Problem::invalid("jobs is empty; name some, or leave it out"));
    }
    Ok(with_one_budget(|| jobs.iter().flatten().map(|job| job.parse()).collect::<Result<_, Invalid>>())?)
}

impl TryFrom<Selected> for Selector {
    type Error = Problem;

    fn try_from(Selected { jobs, all, name, user, state }: Selected) -> Handled<Self> {
        if jobs.is_some() == all && (all || name.is_none() && user.is_none() && state.is_empty()) {
            return Err(Problem::invalid("give either jobs or all, or select by name, user or state"));
        }
        Ok(Self { targets: targets(jobs)?, name, user, states: state })
    }
}

#[derive(Serialize, JsonSchema)]
struct TasksChanged {
    tasks: u64,
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct JobsChanged {
    jobs: u64,
}

fn changed(done: Controlled, call: &Call) -> Handled<Json<TasksChanged>> {
    if let Some(refusal) = done.refusal {
        return Err(Problem::invalid(if done.tasks == 0 {
            refusal
        } else {
            format!("{refusal}; other tasks were changed: {}", done.tasks)
        }));
    }
    let mut warnings = call.take_warnings();
    warnings.extend(
        (done.abandoned > 0).then(|| format!("left cancelled, since a dependency cannot be met: {}", done.abandoned)),
    );
    Ok(Json(TasksChanged { tasks: done.tasks, warnings }))
}

async fn retry(call: &mut Call, Fix(mut table): Fix) -> Handled<Json<TasksChanged>> {
    let (context, states) =
        (call.context(), table.remove("state").map(|states| keys::words("state", states)).transpose()?);
    let states = states.iter().flatten().map(|state| state.parse()).collect::<Result<_, Invalid>>()?;
    let command = keys::take_work(&mut table, &context)?.map(|work| work.into_replacement(&context));
    let (options, selector) = (keys::parse::<FixOptions>(table)?, Selector { states, ..call.target()?.into() });
    let keeps_braces = options.keep_braces;
    changed(call.client.retry::<Problem>(selector, options.into_edit(command), keeps_braces).await?, call)
}

async fn edit(call: &mut Call, Changes(table): Changes) -> Handled<Json<JobsChanged>> {
    let request = Request::Edit(vec![call.target()?], Box::new(keys::parse::<EditOptions>(table)?.into_edit()?));
    Ok(Json(JobsChanged { jobs: call.client.ask(&request, pick!(Edited)).await? }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Signal {
    /// As in "USR1", "SIGTERM" or "10".
    signal: String,
    #[serde(default)]
    to: Reach,
}

async fn signal(call: &mut Call, Signal { signal, to }: Signal) -> Handled<Json<TasksChanged>> {
    let number =
        TaskSignal::number_of(&signal).ok_or_else(|| Problem::invalid(format!("there is no signal {signal:?}")))?;
    let request = Request::Signal(vec![call.target()?], TaskSignal { number, reach: to });
    Ok(Json(TasksChanged { tasks: call.client.ask(&request, pick!(Signalled)).await?, warnings: call.take_warnings() }))
}

async fn close(call: &mut Call, _: Nothing) -> Handled<Json<JobsChanged>> {
    Ok(Json(JobsChanged { jobs: call.client.ask(&Request::Close(vec![call.target()?]), pick!(Edited)).await? }))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Pruning {
    /// Finished jobs, such as "7" or "3-9".
    jobs: Option<Vec<String>>,
    /// Only jobs that ended more than this long ago, as in 30d.
    older_than: Option<String>,
    /// Remove only their captured output, and keep their records.
    output_only: bool,
}

async fn prune(call: &mut Call, Pruning { jobs, older_than, output_only }: Pruning) -> Handled<Json<JobsChanged>> {
    let (targets, older_than) = (targets(jobs)?, older_than.as_deref().map(parse_duration).transpose()?);
    if targets.is_empty() && older_than.is_none() {
        return Err(Problem::invalid("give jobs or older_than"));
    }
    Target::require_whole(&targets, "prune")?;
    Ok(Json(JobsChanged {
        jobs: call.client.ask(&Request::Prune { targets, older_than, output_only }, pick!(Pruned)).await?,
    }))
}
