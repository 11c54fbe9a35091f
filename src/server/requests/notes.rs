//! What the owner of a job should hear even if it succeeds: processes that were killed, evictions, and output that waits or
//! is missing.

use super::resolve::spec_of;
use super::{Exchange, Served};
use crate::messages::queue::QueueQuery;
use crate::messages::wire::client::Reply;
use crate::model::ids::JobId;
use crate::model::policy::Scope;
use crate::model::spec::Stream;
use crate::model::state::State;
use crate::model::target::Selection;
use crate::model::units::format_size;
use crate::server::retention::what_to_prune;
use crate::store::Reader;

const MOST_NOTES: usize = 3;
/// At most this many of a job's notes are read.
const NOTES_READ: usize = 1000;

/// The notes on the selected tasks' attempts.
pub(super) fn on_attempts(store: &Reader, selection: &Selection) -> Served<Vec<String>> {
    let (job, mut notes) = (selection.job, store.notes(selection.job, NOTES_READ)?);
    if notes.is_empty() {
        return Ok(Vec::new());
    }
    let (spec, are_all) = (spec_of(store, job)?, notes.len() < NOTES_READ);
    let cost = if spec.rerun && !spec.has_spent_input() { "That costs no retry" } else { "It cannot run again" };
    notes.retain(|(index, ..)| spec.array.position_of(*index).is_some_and(|at| selection.contains(at)));
    let mut said: Vec<String> = notes
        .iter()
        .take(MOST_NOTES)
        .map(|(index, was_evicted, what)| match was_evicted {
            true => format!("an attempt of task {job}.{index} was evicted: {what}. {cost}, and --mem avoids it"),
            false => format!("task {job}.{index}: {what}"),
        })
        .collect();
    if notes.len() > MOST_NOTES {
        let (more, or_more) = (notes.len() - MOST_NOTES, if are_all { "" } else { " or more" });
        said.push(format!("{more}{or_more} other attempts of job {job} have such a note, as their `error` in SQL"));
    }
    Ok(said)
}

/// The first part of the selected output that is missing, in words.
pub(super) fn on_gap(
    store: &Reader,
    selection: &Selection,
    streams: &[Stream],
    attempt: Option<u32>,
    states: &[State],
) -> Served<Option<String>> {
    let job = selection.job;
    if store.has_pruned_output(selection, attempt)? {
        return Ok(Some(format!("output of job {job} has been pruned")));
    }
    let mut array = None;
    let gap = store.first_gap(job, attempt, |gap| {
        if array.is_none() {
            array = store.spec(job)?.map(|spec| spec.array);
        }
        let position = array.as_ref().and_then(|array| array.position_of(gap.index));
        match position.filter(|at| selection.contains(*at) && streams.contains(&gap.stream)) {
            Some(at) => Ok(!store.ranges(job, at..at + 1, states, 1)?.is_empty()),
            None => Ok(false),
        }
    })?;
    Ok(gap.map(|gap| {
        let stream = if gap.stream == Stream::Stdout { "stdout" } else { "stderr" };
        let what = match gap.length {
            Some(length) => format!("lacks {} after byte {}", format_size(length), gap.offset),
            None => "may lack its end, since its attempt was lost".into(),
        };
        format!("the {stream} of task {job}.{} {what}", gap.index)
    }))
}

impl Exchange {
    pub(super) async fn mention_held_output(&mut self, job: JobId) -> Served {
        if !self.cluster.watches.held_output.borrow().contains(&job) {
            return Ok(());
        }
        let Some((scope, limit)) =
            self.cluster.queue.query_if_quick(|reply| QueueQuery::OutputHold { job, reply }).await.flatten()
        else {
            return Ok(());
        };
        // A user is advised only about their own jobs, whichever limit is reached, since they can prune no others.
        let scope = self.requester().confined_to().map_or(scope, |user| Scope::User(user.into()));
        let advice = self.read(move |store| Ok(what_to_prune(store, &scope)?)).await?;
        self.reply(Reply::Note(format!("the output of job {job} waits on its nodes: {limit}; {advice}")))
    }
}
