//! From what users write (`last`, `3-9`, `7.1-100`) to jobs and tasks that exist.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use super::{Served, refuse};
use crate::model::array::Array;
use crate::model::ids::{JobId, Position};
use crate::model::target::{Jobs, Selection, Target};
use crate::store::Reader;

/// One selection for each job, in order of id. No targets means all of the caller's unfinished jobs.
pub fn resolve(store: &Reader, uid: u32, targets: &[Target], name: Option<&str>) -> Served<Vec<Selection>> {
    if targets.is_empty() {
        return Ok(store.unfinished_job_ids(uid, name)?.into_iter().map(Selection::whole).collect());
    }
    let mut selected: BTreeMap<JobId, Option<Vec<Range<Position>>>> = BTreeMap::new();
    for target in targets {
        for job in jobs(store, uid, target.jobs, name)? {
            let positions = target.tasks.as_ref().map(|wanted| positions(store, job, wanted)).transpose()?;
            match selected.entry(job) {
                Entry::Vacant(entry) => drop(entry.insert(positions)),
                Entry::Occupied(mut entry) => match (entry.get_mut(), positions) {
                    (Some(spans), Some(more)) => spans.extend(more),
                    (spans, _) => *spans = None,
                },
            }
        }
    }
    Ok(selected.into_iter().map(|(job, spans)| Selection { job, positions: spans.map(merged) }).collect())
}

/// Keeps a long read of one job from ending early, and in silence, because the job is pruned meanwhile.
#[derive(Default)]
pub struct Unpruned(Option<(JobId, u64)>);

impl Unpruned {
    /// Before each page.
    pub fn check(&mut self, store: &Reader, job: JobId) -> Served {
        match (store.prunings(job)?, self.0.filter(|(known, _)| *known == job)) {
            (Some(now), before) if before.is_none_or(|(_, before)| before == now) => self.0 = Some((job, now)),
            _ => refuse!("job {job} was pruned while it was being read"),
        }
        Ok(())
    }
}

pub fn array_of(store: &Reader, job: JobId) -> Served<Array> {
    match store.spec(job)? {
        Some(spec) => Ok(spec.array),
        None => refuse!("there is no job {job}"),
    }
}

fn jobs(store: &Reader, uid: u32, jobs: Jobs, name: Option<&str>) -> Served<Vec<JobId>> {
    let (first, last) = match jobs {
        Jobs::Ids(first, last) => (first, last),
        Jobs::Last => match store.last_job_id(uid)? {
            Some(last) => (last, last),
            None => refuse!("there is no last job: you have not submitted any"),
        },
    };
    let found = store.job_ids_between(first, last, name)?;
    if found.is_empty() {
        let named = name.map(|name| format!(" named {name:?}")).unwrap_or_default();
        if first == last {
            refuse!("there is no job {first}{named}");
        }
        refuse!("there is no job{named} from {first} to {last}");
    }
    Ok(found)
}

fn positions(store: &Reader, job: JobId, wanted: &Array) -> Served<Vec<Range<Position>>> {
    let array = array_of(store, job)?;
    let spans = array.select(wanted)?;
    if spans.is_empty() {
        let (first, last) = (array.index_at(0), array.index_at(array.count() - 1));
        if first == last {
            refuse!("job {job} has no task {wanted}; its only task is {job}.{first}");
        }
        refuse!("job {job} has no task {wanted}; its first is {job}.{first} and its last {job}.{last}");
    }
    Ok(spans)
}

fn merged(mut spans: Vec<Range<Position>>) -> Vec<Range<Position>> {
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
