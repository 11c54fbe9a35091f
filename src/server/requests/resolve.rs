//! From what users write (`last`, `3-9`, `7.1-100`) to jobs and tasks that exist.

use std::ops::Range;

use super::{Served, refuse};
use crate::messages::queue::Requester;
use crate::model::array::Array;
use crate::model::ids::{JobId, Position};
use crate::model::limits::SELECTED_PARTS;
use crate::model::spec::JobSpec;
use crate::model::target::{Jobs, Selection, Target};
use crate::store::Reader;

/// Narrows what targets stand for.
#[derive(Default)]
pub struct Only<'a> {
    pub name: Option<&'a str>,
    pub user: Option<&'a str>,
}

/// One selection for each job, in order of id, and none that is not the caller's to see. No targets means all unfinished jobs
/// of the user named, or else of the caller.
pub fn resolve(store: &Reader, by: &Requester, targets: &[Target], only: &Only) -> Served<Vec<Selection>> {
    if only.user.zip(by.confined_to()).is_some_and(|(named, own)| named != own) {
        refuse!(Forbidden: "only an admin can act on another user's jobs");
    }
    if targets.is_empty() {
        return Ok(store
            .unfinished_job_ids(only.user.unwrap_or(&by.name), only.name)?
            .into_iter()
            .map(Selection::whole)
            .collect());
    }
    let (mut selected, mut parts, mut distinct) = (Vec::new(), 0, 0);
    for target in targets {
        let jobs = jobs(store, by, &target.jobs, only)?;
        parts += jobs.len() as u64 * target.tasks.as_ref().map_or(1, Array::most_spans);
        if parts > SELECTED_PARTS {
            refuse!("one request may name {SELECTED_PARTS} jobs and ranges of tasks at most");
        }
        selected.reserve(jobs.len());
        for job in jobs {
            let positions = target.tasks.as_ref().map(|wanted| positions(store, job, wanted)).transpose()?;
            selected.push(Selection { job, positions });
        }
        // Duplicates are merged now and then, so that naming the same jobs again and again takes no memory.
        if selected.len() > 2 * distinct {
            merge_by_job(&mut selected);
            distinct = selected.len();
        }
    }
    merge_by_job(&mut selected);
    selected.iter_mut().for_each(|selection| selection.positions = selection.positions.take().map(merged));
    Ok(selected)
}

fn merge_by_job(selected: &mut Vec<Selection>) {
    selected.sort_unstable_by_key(|selection| selection.job);
    selected.dedup_by(|next, kept| {
        if next.job == kept.job {
            match (&mut kept.positions, next.positions.take()) {
                (Some(spans), Some(more)) => spans.extend(more),
                (spans, _) => *spans = None,
            }
        }
        next.job == kept.job
    });
}

/// Keeps a long read of one job from ending early, and in silence, because the job is pruned meanwhile.
#[derive(Default)]
pub struct Unpruned(Option<(JobId, u64)>);

impl Unpruned {
    /// Fails if the job has been pruned since the last call. It is called before each page.
    pub fn check(&mut self, store: &Reader, job: JobId) -> Served {
        match (store.prunings(job)?, self.0.filter(|(known, _)| *known == job)) {
            (Some(now), before) if before.is_none_or(|(_, before)| before == now) => self.0 = Some((job, now)),
            _ => refuse!("job {job} was pruned while it was being read"),
        }
        Ok(())
    }
}

pub fn array_of(store: &Reader, job: JobId) -> Served<Array> {
    Ok(spec_of(store, job)?.array)
}

pub fn spec_of(store: &Reader, job: JobId) -> Served<JobSpec> {
    match store.spec(job)? {
        Some(spec) => Ok(spec),
        None => refuse!(Missing: "there is no job {job}"),
    }
}

pub fn check_access(store: &Reader, by: &Requester, job: JobId) -> Served {
    if !by.is_admin
        && let Some(owner) = store.owner(job)?.filter(|owner| *owner != by.name)
    {
        refuse!(Forbidden: "job {job} belongs to {owner}; only they or an admin can read or change it");
    }
    Ok(())
}

fn jobs(store: &Reader, by: &Requester, jobs: &Jobs, &Only { mut name, user }: &Only) -> Served<Vec<JobId>> {
    let (first, last) = match jobs {
        Jobs::Ids(first, last) => (*first, *last),
        Jobs::Flow { name: flow, step } => {
            let Some(ids) = store.flow(user.unwrap_or(&by.name), flow)? else {
                refuse!(Missing: "there is no flow named {flow}; name jobs as 7, 3-9 or last");
            };
            if step.as_deref().zip(name).is_some_and(|(step, name)| step != name) {
                return Ok(Vec::new());
            }
            name = step.as_deref().or(name);
            ids
        }
        Jobs::Last => match store.last_job_id(user.unwrap_or(&by.name))? {
            Some(last) => (last, last),
            None => refuse!(Missing: "there is no last job: you have not submitted any"),
        },
    };
    let found = store.job_ids_between(first, last, name, user.or(by.confined_to()))?;
    if found.is_empty() {
        let named = name.map(|name| format!(" named {name:?}")).unwrap_or_default();
        let named = user.map_or(named.clone(), |user| format!("{named} of {user}"));
        if first == last {
            check_access(store, by, first)?;
            refuse!(Missing: "there is no job {first}{named}");
        }
        let yours = if by.is_admin { "" } else { " of yours" };
        refuse!(Missing: "there is no job{yours}{named} from {first} to {last}");
    }
    Ok(found)
}

fn positions(store: &Reader, job: JobId, wanted: &Array) -> Served<Vec<Range<Position>>> {
    let array = array_of(store, job)?;
    let spans = array.select(wanted)?;
    if spans.is_empty() {
        let (first, last) = (array.index_at(0), array.index_at(array.count() - 1));
        if first == last {
            refuse!(Missing: "job {job} has no task {wanted}; its only task is {job}.{first}");
        }
        refuse!(Missing: "job {job} has no task {wanted}; its first is {job}.{first} and its last {job}.{last}");
    }
    Ok(spans)
}

pub fn merged(mut spans: Vec<Range<Position>>) -> Vec<Range<Position>> {
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    spans
}
