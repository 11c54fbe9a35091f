//! `why`: the Queue says why tasks wait, and the store why they failed.

use super::{Exchange, Served, refuse};
use crate::messages::queue::QueueRequest;
use crate::messages::views::{JobView, TaskView};
use crate::messages::why::{Cause, Why};
use crate::messages::wire::client::Reply;
use crate::model::dependency::{After, DependencyState};
use crate::model::ids::JobId;
use crate::model::outcome::Reason;
use crate::model::spec::{JobSpec, Program, Sink};
use crate::model::state::State;
use crate::model::target::Target;
use crate::model::units::{format_duration, format_size};
use crate::store::Reader;

const MOST_CAUSES: usize = 5;
const MOST_TRACED: usize = 10_000;

impl Exchange {
    pub(super) async fn why(&mut self, target: Target) -> Served {
        if target.is_range() {
            refuse!("ask about one job at a time");
        }
        for selection in self.resolve(vec![target]).await? {
            let job = selection.job;
            let reading = self.read(move |store| {
                let Some((view, spec)) = store.job(job)?.zip(store.spec(job)?) else {
                    refuse!(Missing: "there is no job {job}")
                };
                let causes = store.failures(&selection, &spec.array)?.into_iter().take(MOST_CAUSES);
                let failures =
                    causes.map(|(cause, task)| Cause { advice: advice(store, &task, &spec, &cause.stderr), ..cause });
                let counts = store.counts(&selection, view.tasks)?;
                let stopped = spec.max_failures.filter(|most| view.tasks.failed >= (*most).into());
                let stopped = stopped.map(|most| format!("the job reached its --max-failures of {most}"));
                let cancelled = if counts.cancelled > 0 { unmet_dependency(store, job)?.or(stopped) } else { None };
                let state = if selection.positions.is_none() { view.state } else { counts.state() };
                Ok((state, counts.waiting + counts.held > 0 || spec.is_open(), failures.collect(), cancelled))
            });
            let (state, may_wait, failures, cancelled) = reading.await?;
            let waiting = if may_wait {
                self.request(|reply| QueueRequest::Why { job, snapshots: None, reply }).await?
            } else {
                None
            };
            self.reply(Reply::Why(Box::new(Why { job, state, waiting, failures, cancelled })))?;
        }
        Ok(())
    }
}

/// For a job with tasks that a dependency has cancelled, says which dependency that is, and where the chain of them
/// begins.
fn unmet_dependency(store: &Reader, job: JobId) -> Served<Option<String>> {
    let (mut chain, mut at) = (Vec::new(), job);
    while chain.len() < MOST_TRACED && store.has_abandoned(at)? {
        let mut unmet = None;
        for dependency in store.spec(at)?.into_iter().flat_map(|spec| spec.after) {
            let parent = store.job(dependency.job)?;
            let has_failures =
                |parent: &JobView| dependency.kind == After::Each && parent.tasks.failed + parent.tasks.cancelled > 0;
            let fate = |parent: &JobView| if has_failures(parent) { State::Failed } else { parent.state };
            if parent.as_ref().is_none_or(|parent| dependency.kind.verdict(fate(parent)) == DependencyState::Impossible)
            {
                unmet = Some((dependency, parent.is_some()));
                break;
            }
        }
        let Some((dependency, exists)) = unmet else { break };
        chain.push((dependency, exists));
        at = dependency.job;
    }
    let (Some((first, _)), Some(&(cause, exists))) = (chain.first(), chain.last()) else { return Ok(None) };
    let end = match cause.kind {
        _ if !exists => format!("job {at} has been pruned"),
        After::Failure => format!("job {at} succeeded"),
        _ => format!("job {at} did not succeed; `dunlin retry {at}` brings the chain back"),
    };
    Ok(Some(format!("it was to run once {}, but {end}", first.describe())))
}

fn advice(store: &Reader, task: &TaskView, spec: &JobSpec, stderr: &[String]) -> Option<String> {
    let (job, index) = (task.job, task.index);
    let misses_a_file = |line: &String| {
        line.contains("No module named") || (line.contains(&format!("scripts/{job}-")) && line.contains("No such file"))
    };
    let copy = match spec.program {
        Program::Script { .. } if stderr.iter().any(misses_a_file) => {
            ". A script runs from a copy; if it needs the files beside it, submit it as a command, after --"
        }
        _ => "",
    };
    Some(match (task.reason?, &spec.stderr) {
        (Reason::Exit | Reason::Signal, Sink::Capture) => format!("see `dunlin logs {job}.{index} --stderr`{copy}"),
        (Reason::Exit | Reason::Signal, Sink::File(path)) => {
            let position = spec.array.position_of(index)?;
            let row = store.rows(spec, position..position + 1).ok()?.pop().map(|(_, row)| row);
            format!("see {}", spec.fill_path(path, job, index, task.attempts, row.as_ref()))
        }
        (Reason::OutOfMemory, _) if spec.retry_mem.is_some() => "no node or limit has room for more".into(),
        (Reason::OutOfMemory, _) if spec.resources.mem > 0 && spec.row_mem.is_none() => {
            format!("it had {}", format_size(spec.resources.mem))
        }
        (Reason::TimeLimit, _) => format!("it had {}; ask for more with --time", format_duration(spec.time_limit()?)),
        (Reason::Evicted, _) => format!("`dunlin retry {job} --mem SIZE` reserves memory for it"),
        (Reason::NodeLost, _) => format!("`dunlin retry {job}` queues it again"),
        _ => return None,
    })
}
