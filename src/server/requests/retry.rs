//! Queues tasks again, with a fix if there is one, and brings back what their end had cancelled.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;

use super::changes::check_requirement;
use super::{Exchange, Failure, Served, refuse};
use crate::messages::queue::{QueueRequest, Retry, RetryOutcome};
use crate::messages::wire::client::{Controlled, Reply};
use crate::model::edit::Edit;
use crate::model::ids::JobId;
use crate::model::state::State;
use crate::model::target::{Action, Selection, Selector};
use crate::server::auth::person;
use crate::store::{self, Reader};

/// This many jobs are queued again at the same time, so that they share commits.
const JOBS_AT_ONCE: usize = 256;

/// Takes jobs from the front of `next`, which is in order of id, until one may depend on another of those taken. Each
/// comes with whether a dependency has cancelled tasks of it.
fn independent_jobs(store: &Reader, next: &[JobId], user: Option<&str>) -> store::Result<Vec<(JobId, bool)>> {
    let (mut group, mut first_dependant) = (Vec::new(), JobId(u64::MAX));
    for &job in next {
        if job >= first_dependant {
            break;
        }
        first_dependant = store.dependants(job, user)?.into_iter().fold(first_dependant, JobId::min);
        group.push((job, store.has_abandoned(job)?));
    }
    Ok(group)
}

/// What is to be done about one job.
#[derive(Default)]
struct Pending {
    /// The tasks that the user has named.
    named: Option<Selection>,
    is_dependant: bool,
}

impl Exchange {
    /// Retries jobs in order of id, so that each finds its parents queued. It goes on past jobs with nothing to retry,
    /// and so completes a retry that a crash has cut short.
    pub(super) async fn retry(&mut self, selector: Selector, fix: Edit) -> Served {
        let (states, selections) = (selector.states.clone(), self.select(selector).await?);
        if fix.command.is_some() && selections.len() > 1 {
            refuse!("a new script or command is for one job at a time");
        }
        check_requirement(fix.require.clone().flatten()).await?;
        let fix = (fix != Edit::default()).then(|| Arc::new(fix));
        let named = selections.into_iter().map(|one| (one.job, Pending { named: Some(one), is_dependant: false }));
        let mut pending: BTreeMap<JobId, Pending> = named.collect();
        let (mut done, mut failure) = (Controlled::default(), None);
        while !pending.is_empty() {
            let (next, by) = (Vec::from_iter(pending.keys().copied().take(JOBS_AT_ONCE)), self.requester());
            let group = self.read(move |store| Ok(independent_jobs(store, &next, by.confined_to())?)).await?;
            let retries = group.iter().map(|&(job, has_abandoned)| {
                let Pending { named, is_dependant } = pending.remove(&job).unwrap_or_default();
                self.retry_and_revive(job, named, is_dependant && has_abandoned, &states, fix.clone())
            });
            let (results, mut retried) = (join_all(retries).await, Vec::new());
            for ((job, _), result) in group.into_iter().zip(results) {
                match result {
                    Ok((part, misfit)) => {
                        misfit.into_iter().try_for_each(|misfit| self.reply(Reply::Note(misfit)))?;
                        done.add(part);
                        retried.push(job);
                    }
                    // The error waits until the end, since the other jobs have been queued and their dependants must
                    // follow.
                    Err(cause) => failure = failure.or(Some(cause)),
                }
            }
            // The dependants are read again, since one may have been submitted meanwhile and found its parent still
            // failed.
            let by = self.requester();
            let dependants = self.read(move |store| {
                let of_each = retried.into_iter().map(|job| store.dependants(job, by.confined_to()));
                Ok(of_each.collect::<store::Result<Vec<_>>>()?)
            });
            for job in dependants.await?.into_iter().flatten() {
                pending.entry(job).or_default().is_dependant = true;
            }
        }
        failure.map_or_else(|| self.reply(Reply::Controlled(done)), Err)
    }

    async fn retry_and_revive(
        &self,
        job: JobId,
        named: Option<Selection>,
        revives: bool,
        states: &[State],
        fix: Option<Arc<Edit>>,
    ) -> Served<(Controlled, Option<String>)> {
        let (mut done, misfit) = match named {
            Some(selection) => self.retry_job(Action::Retry, selection, states, fix).await?,
            None => (Controlled::default(), None),
        };
        if revives {
            let (revived, _) = self.retry_job(Action::Revive, Selection::whole(job), &[], None).await?;
            done.add(Controlled { abandoned: 0, ..revived });
        }
        Ok((done, misfit))
    }

    /// Retries tasks of one job, which is brought back from the store if it has finished. Also returns a note if the
    /// fix makes the job unfit to run.
    async fn retry_job(
        &self,
        action: Action,
        mut selection: Selection,
        states: &[State],
        mut fix: Option<Arc<Edit>>,
    ) -> Served<(Controlled, Option<String>)> {
        let (job, cluster) = (selection.job, self.cluster.clone());
        let refusal =
            |cause| (Controlled { refusal: Some(format!("job {job}: {cause}")), ..Controlled::default() }, None);
        let _turn = cluster.job_locks.take(job).await;
        if !self.requester().is_admin
            && let Some(mut spec) = self.read(move |store| Ok(store.spec(job)?)).await?
        {
            fix.iter().for_each(|fix| fix.apply(&mut spec));
            if let Err(cause) = cluster.policy().apply(&mut spec, &self.caller.person, false) {
                return Ok(refusal(cause));
            }
        }
        let _unpruned = cluster.retention.finished_jobs.read().await;
        // The job's pruned output is purged first, or the purge would take its new output too.
        cluster.retention.finish_purging(job).await?;
        let (mut done, mut note) = (Controlled::default(), None);
        loop {
            let (view, stored) = self.read(move |store| Ok((store.job(job)?, store.retriable_job(job)?))).await?;
            let Some(view) = view.filter(|view| view.tasks.succeeded < view.tasks.total) else {
                return Ok((done, note));
            };
            if fix.as_ref().is_some_and(|fix| fix.changes_code()) {
                self.require_owner(job, &view.user, "change what it runs")?;
            }
            let edit = match fix.clone() {
                Some(fix) => Some((fix, person(&cluster.auth, view.user).await.map_err(Failure::invalid)?)),
                None => None,
            };
            let (states, by) = (states.to_vec(), self.requester());
            let retry = Box::new(Retry { stored, fix: edit, action, selection: selection.clone(), states, by });
            let (misfit, part, rest) = match self.request(|reply| QueueRequest::Retry { retry, reply }).await? {
                Err(cause) => return Ok(refusal(cause)),
                Ok(RetryOutcome::Stale) => continue,
                Ok(RetryOutcome::Done { misfit, done, rest }) => (misfit, done, rest),
            };
            note = note.or(misfit);
            done.add(part);
            let Some(rest) = rest else { return Ok((done, note)) };
            (selection, fix) = (rest, None);
        }
    }
}
