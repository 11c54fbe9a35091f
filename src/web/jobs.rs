//! Reading jobs and tasks.

use std::collections::BTreeSet;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::call::{Call, Handled};
use super::fields::{Limit, List, Paged};
use super::router::{Json, Nothing, Router};
use crate::client::details::JobDetail;
use crate::client::{ClientError, pick};
use crate::messages::monitoring::Timeline;
use crate::messages::views::{JobView, TaskView};
use crate::messages::why::Why;
use crate::messages::wire::client::{JobQuery, Reply, Request, Watch, Watched};
use crate::model::ids::JobId;
use crate::model::state::{Counts, State};
use crate::model::units::parse_duration;

const DEFAULT_WAIT: Duration = Duration::from_secs(30);

pub fn route(router: &mut Router) {
    router.get(("jobs", "list_jobs", "List jobs, in order of id"), list);
    router.get(("jobs/{job}", "get_job", "Show one job"), show);
    router.get(("jobs/{job}/tasks", "list_tasks", "List a job's tasks, in order of index"), tasks);
    router.get(("jobs/{job}/why", "why", "Say why a job waits, or why it failed"), why);
    router.get(("jobs/{job}/timeline", "timeline", "When and where a job's attempts ran"), timeline);
    router.get(("jobs/{job}/wait", "wait", "Wait until jobs or tasks have ended"), wait);
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct JobsWanted {
    /// Finished jobs too.
    all: bool,
    /// Only jobs in these states.
    state: List<State>,
    /// Only this user's jobs.
    user: Option<String>,
    /// An id, or a part of a job's or a user's name.
    search: Option<String>,
    /// In place of the oldest.
    newest_first: bool,
    /// Answer after a look at 2,000 jobs, even if the page is not full yet.
    partial: bool,
    /// The `next` of the page before.
    after: Option<u64>,
    limit: Limit,
}

async fn list(call: &mut Call, wanted: JobsWanted) -> Handled<Json<Paged<JobView>>> {
    let JobsWanted { all, state, user, search, newest_first, partial, after, limit } = wanted;
    let query = JobQuery {
        finished_too: all,
        states: state.0,
        user,
        search,
        newest_first,
        after: after.map(JobId),
        limit: limit.0,
    };
    let page = match partial {
        true => call.client.page(&Request::JobPage(query), pick!(Jobs)).await?,
        false => call.client.full_job_page(&query).await?,
    };
    Ok(Json(Paged { items: page.items, next: page.cursor }))
}

async fn show(call: &mut Call, _: Nothing) -> Handled<Json<JobDetail>> {
    let mut job = call.client.job_detail(call.target()?).await?;
    if job.view.tasks.failed > 0 {
        job.failures = call.client.ask(&Request::Why(job.view.id.into()), pick!(Why)).await?.failures;
    }
    Ok(Json(job))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct TasksWanted {
    /// Only tasks in these states.
    state: List<State>,
    /// The `next` of the page before.
    after: Option<u32>,
    limit: Limit,
}

async fn tasks(call: &mut Call, TasksWanted { state, after, limit }: TasksWanted) -> Handled<Json<Paged<TaskView>>> {
    let request = Request::TaskPage { target: call.target()?, states: state.0, after, limit: limit.0 };
    let page = call.client.page(&request, pick!(Tasks)).await?;
    Ok(Json(Paged { items: page.items, next: page.cursor }))
}

async fn why(call: &mut Call, _: Nothing) -> Handled<Json<Why>> {
    Ok(Json(*call.client.ask(&Request::Why(call.target()?), pick!(Why)).await?))
}

async fn timeline(call: &mut Call, _: Nothing) -> Handled<Json<Timeline>> {
    Ok(Json(call.client.ask(&Request::Timeline(call.target()?), pick!(Timeline)).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Patience {
    /// Answer after this long in any case, as in 5m [default: 30s].
    timeout: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
struct Waited {
    /// False if the time ran out first.
    finished: bool,
    tasks: Counts,
    /// Those that have ended without succeeding.
    unsuccessful: BTreeSet<JobId>,
}

async fn wait(call: &mut Call, Patience { timeout }: Patience) -> Handled<Json<Waited>> {
    let deadline = tokio::time::sleep(timeout.as_deref().map_or(Ok(DEFAULT_WAIT), parse_duration)?);
    let watch = Watch {
        watched: Watched::Named(vec![call.target()?]),
        progress: true,
        output: None,
        cancel_on_disconnect: false,
    };
    let (mut answer, mut waited) = (call.client.open(&Request::Watch(watch)).await?, Waited::default());
    let mut deadline = std::pin::pin!(deadline);
    while !waited.finished {
        // However short the time, there are counts to give, and what has ended already is said to have.
        let reply: Result<_, ClientError> = tokio::select! {
            biased;
            reply = call.client.next(&mut answer) => reply,
            () = &mut deadline, if waited.tasks.total > 0 => break,
        };
        match reply? {
            Some(Reply::Progress(counts)) => waited.tasks = counts,
            Some(Reply::Unsuccessful(ended)) => drop(waited.unsuccessful.insert(ended.job)),
            other => waited.finished = other.is_none(),
        }
    }
    Ok(Json(waited))
}
