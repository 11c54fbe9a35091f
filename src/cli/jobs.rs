//! `jobs`, `job` and `tasks`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{Listing, Row, by_state, elapsed, local_time, plural, print_fields, print_json, say, stdout};
use super::progress::ending;
use crate::client::Client;
use crate::client::details::JobDetail;
use crate::client::pick;
use crate::messages::views::{Consumption, JobView, TaskView};
use crate::messages::why::Cause;
use crate::messages::wire::client::{JobFilter, Reply, Request};
use crate::model::spec::{JobSpec, Sink};
use crate::model::state::State;
use crate::model::target::Target;
use crate::model::time::Timestamp;
use crate::model::units::{format_duration, format_size, parse_duration};

const RECENT: Duration = Duration::from_secs(3600);

#[derive(Args)]
pub struct ListJobs {
    /// Finished jobs too
    #[arg(long)]
    all: bool,
    /// Only jobs in these states, such as failed,cancelled
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
    /// Only this user's jobs
    #[arg(long)]
    user: Option<String>,
    /// Only jobs of this name
    #[arg(long)]
    name: Option<String>,
    /// Only jobs that have finished within this long, as in 1d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for JobView {
    const HEADER: &[&str] = &["ID", "NAME", "USER", "STATE", "SUBMITTED", "TIME", "WHY", "TASKS"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.name.clone(),
            self.user.clone(),
            self.state.to_string(),
            local_time(Some(self.submitted_at)),
            elapsed(self.started_at, self.finished_at),
            self.reason.map(|reason| reason.to_string()).unwrap_or_default(),
            by_state(self.tasks)
                + &self.avoids.iter().map(|avoided| format!("; avoids {}", avoided.node)).collect::<String>(),
        ]
    }
}

impl ListJobs {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let is_plain = !self.all && self.states.is_empty() && self.since.is_none() && self.name.is_none();
        let finished_since = self.since.map(|span| Timestamp::now().minus(span));
        let filter = JobFilter { finished_too: self.all, states: self.states, user: self.user, finished_since };
        let mut listing = Listing::new(self.json);
        let take = |mut page: Vec<JobView>| {
            page.retain(|job| self.name.as_ref().is_none_or(|name| *name == job.name));
            listing.page(&page)
        };
        each_page(&mut client, filter.clone(), take).await?;
        let is_empty = listing.finish()?;
        if !self.json && io::stdout().is_terminal() {
            if is_empty {
                say!("{}", if is_plain { "no unfinished jobs; --all lists the finished ones" } else { "no such jobs" });
            }
            if is_plain {
                mention_failures(&mut client, filter).await?;
            }
        }
        Ok(())
    }
}

async fn each_page(
    client: &mut Client,
    filter: JobFilter,
    mut take: impl FnMut(Vec<JobView>) -> io::Result<()>,
) -> Done {
    let take = |reply| if let Reply::Jobs(page) = reply { Ok(take(page)?) } else { Ok(()) };
    client.call(&Request::Jobs(filter), take).await
}

pub async fn mention_failures(client: &mut Client, filter: JobFilter) -> Done {
    let filter =
        JobFilter { states: vec![State::Failed], finished_since: Some(Timestamp::now().minus(RECENT)), ..filter };
    let (mut count, mut latest) = (0, None);
    each_page(client, filter, |page| {
        count += page.len() as u64;
        latest = page.last().map(|job| job.id).or(latest);
        Ok(())
    })
    .await?;
    if let Some(latest) = latest {
        say!("{} failed in the last hour; see `dunlin why {latest}`", plural(count, "job"));
    }
    Ok(())
}

#[derive(Args)]
pub struct ShowJob {
    /// The job
    #[arg(value_name = "JOB")]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl ShowJob {
    pub async fn execute(self, place: &Place) -> Done {
        let (is_range, mut client) = (self.target.is_range(), place.client()?);
        let mut listing = Listing::new(self.json && is_range);
        let mut shown = 0;
        let mut show = |view: JobView, spec: &JobSpec, used, failures| {
            shown += 1;
            match (self.json, is_range) {
                (true, true) => listing.json_page(&[JobDetail::new(view, spec, used, failures)]),
                (true, false) => print_json(&JobDetail::new(view, spec, used, failures)),
                (false, _) => io::stdout()
                    .write_all(if shown > 1 { b"\n" } else { b"" })
                    .and_then(|()| describe(&view, spec, used, failures)),
            }
        };
        let mut lone_failure = None;
        let take = |reply| {
            match reply {
                Reply::Job(view, spec, used) if !is_range && view.tasks.failed > 0 => {
                    lone_failure = Some((view, spec, used))
                }
                Reply::Job(view, spec, used) => show(*view, &spec, used, Vec::new())?,
                _ => {}
            }
            Done::Ok(())
        };
        client.call(&Request::Job(self.target), take).await?;
        if let Some((view, spec, used)) = lone_failure {
            let why = client.ask(&Request::Why(view.id.into()), pick!(Why)).await?;
            show(*view, &spec, used, why.failures)?;
        }
        listing.finish()?;
        Ok(())
    }
}

fn describe_need(spec: &JobSpec) -> String {
    let remarks = [
        (spec.width() > 1).then(|| format!(", on each of {} nodes", spec.width())),
        spec.row_mem.as_ref().map(|_| "; that memory is the largest row's".into()),
        spec.retry_mem
            .map(|growth| format!("; {}x as much memory each time that it runs out", f64::from(growth.0) / 100.0)),
    ];
    spec.need().to_string() + &remarks.into_iter().flatten().collect::<String>()
}

fn describe_use(used: Consumption, spec: &JobSpec) -> String {
    let of = |asked: Option<String>| asked.map(|asked| format!(" of {asked}")).unwrap_or_default();
    format!(
        "{:.2} of {} on average; at most {}{} on one node, and {}{}",
        used.mean_cpus,
        plural(spec.resources.cpus, "CPU"),
        format_size(used.peak_mem),
        of((spec.resources.mem > 0 && !spec.varies_in_memory()).then(|| format_size(spec.resources.mem))),
        format_duration(Duration::from_secs_f64(used.longest_seconds)),
        of(spec.time_limit().map(format_duration)),
    )
}

fn describe(job: &JobView, spec: &JobSpec, used: Option<Consumption>, failures: Vec<Cause>) -> io::Result<()> {
    let words: Vec<String> = spec.command_line().map(ToString::to_string).collect();
    let sink = |sink: &Sink| match sink {
        Sink::Capture => String::new(),
        Sink::Discard => "discarded".into(),
        Sink::File(path) => path.to_string(),
    };
    let text = |value: Option<String>| value.unwrap_or_default();
    let mut fields = vec![
        ("job", job.id.to_string()),
        ("name", job.name.clone()),
        ("user", job.user.clone()),
        ("state", job.state.to_string()),
        ("why", text(job.reason.map(|reason| format!("{reason}; see `dunlin why {}`", job.id)))),
        ("tasks", by_state(job.tasks)),
        (
            "avoids",
            job.avoids
                .iter()
                .map(|avoided| format!("{} ({})", avoided.node, avoided.cause))
                .collect::<Vec<_>>()
                .join("; "),
        ),
        ("array", text((job.tasks.total > 1).then(|| spec.array.to_string()))),
        ("command", shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()),
        ("folder", spec.cwd.to_string()),
        ("each task", describe_need(spec)),
        ("stages in", spec.stage_in.iter().map(|item| item.source.to_string()).collect::<Vec<_>>().join(", ")),
        ("stages out", spec.stage_out.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")),
        ("on end", text(spec.on_end.as_ref().map(|on_end| on_end.code.to_string()))),
        ("open", text(spec.is_open().then(|| format!("yes, until `dunlin close {}`", job.id)))),
        ("used", text(used.map(|used| describe_use(used, spec)))),
        ("runs once", spec.after.iter().map(|one| one.describe()).collect::<Vec<_>>().join(", and ")),
        ("begins", local_time(spec.begin)),
        ("requires", text(spec.require.clone())),
        ("partition", text(spec.partition.clone())),
        ("account", text(spec.account.clone())),
        (
            "priority",
            text((spec.priority != 0).then(|| {
                format!(
                    "{}{}",
                    spec.priority,
                    if spec.admin_priority > 0 {
                        format!("; lifted above other users' jobs, to {}", spec.admin_priority)
                    } else {
                        String::new()
                    }
                )
            })),
        ),
        ("preemptible", text(spec.preemptible.then(|| "yes".into()))),
        ("time limit", text(spec.time_limit_ms.map(Duration::from_millis).map(format_duration))),
        ("max running", text(spec.max_running.map(|most| most.to_string()))),
        ("max failures", text(spec.max_failures.map(|most| most.to_string()))),
        ("allowed failures", text((spec.allowed_failures > 0).then(|| spec.allowed_failures.to_string()))),
        ("retries", text((spec.retries > 0).then(|| spec.retries.to_string()))),
        ("stdout", sink(&spec.stdout)),
        ("stderr", sink(&spec.stderr)),
        ("submitted", local_time(Some(job.submitted_at))),
        ("started", local_time(job.started_at)),
        ("finished", local_time(job.finished_at)),
    ];
    fields.extend(super::why::describe_failures(job.id, failures));
    print_fields(&fields)
}

#[derive(Args)]
pub struct ListTasks {
    /// The job, or some of its tasks
    #[arg(value_name = "JOB")]
    target: Target,
    /// Only tasks in these states, such as failed,cancelled
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
    /// Print only their indices, as --array takes them
    #[arg(long, conflicts_with = "json")]
    ids: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for TaskView {
    const HEADER: &[&str] = &["TASK", "STATE", "NODE", "ATTEMPTS", "STARTED", "TIME", "REASON"];

    fn cells(&self) -> Vec<String> {
        vec![
            format!("{}.{}", self.job, self.index),
            self.state.to_string(),
            if self.nodes.is_empty() { self.node.clone().unwrap_or_default() } else { self.nodes.join(",") },
            self.attempts.to_string(),
            local_time(self.started_at),
            elapsed(self.started_at, self.finished_at),
            ending(self),
        ]
    }
}

impl ListTasks {
    pub async fn execute(self, place: &Place) -> Done {
        let Self { target, states, ids, json } = self;
        let mut client = place.client()?;
        if ids && target.is_range() {
            return Err(Failure::Usage("--ids takes one job".into()));
        }
        if ids {
            return print_ids(&mut client, Request::TaskIds { target, states }).await;
        }
        let mut listing = Listing::new(json);
        let show = |reply| match reply {
            Reply::Tasks(page) if !json && page.iter().any(|task| value(task).is_some()) => {
                let cells = page.iter().map(|task| task.cells().into_iter().chain(value(task)).collect()).collect();
                Ok(listing.text_page(&[TaskView::HEADER, &["VALUE"]].concat(), cells)?)
            }
            Reply::Tasks(page) => Ok(listing.page(&page)?),
            _ => Done::Ok(()),
        };
        client.call(&Request::Tasks { target, states }, show).await?;
        listing.finish()?;
        Ok(())
    }
}

/// Only in a sweep.
fn value(task: &TaskView) -> Option<String> {
    let cells = |row: &BTreeMap<_, _>| row.iter().map(|(name, cell)| format!("{name}={cell}")).collect::<Vec<_>>();
    task.item.clone().or_else(|| Some(cells(task.row.as_ref()?).join(" ")))
}

async fn print_ids(client: &mut Client, request: Request) -> Done {
    let (mut out, mut separator) = (stdout(), "");
    let show = |reply| {
        if let Reply::TaskIds(parts) = reply {
            write!(out, "{}{}", std::mem::replace(&mut separator, ","), parts.join(","))?;
        }
        Done::Ok(())
    };
    client.call(&request, show).await?;
    out.write_all(if separator.is_empty() { b"" } else { b"\n" })?;
    Ok(out.flush()?)
}
