//! Queues tasks again, with a fix if there is one, and brings back what their end had cancelled.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::changes::check_requirement;
use super::{Exchange, Failure, Served, refuse};
use crate::actors::caller::person;
use crate::actors::janitor;
use crate::messages::client::{Controlled, Reply};
use crate::model::Invalid;
use crate::model::edit::Edit;
use crate::model::state::State;
use crate::model::target::{Action, Selection, Selector};

impl Exchange {
    /// In order of id, so that each job finds its parents queued. It goes on past jobs with nothing to retry, and so
    /// completes a retry that a crash has cut short.
    pub(super) async fn retry(&mut self, selector: Selector, fix: Edit) -> Served {
        let (states, selections) = (selector.states.clone(), self.select(selector).await?);
        if fix.command.is_some() && selections.len() > 1 {
            refuse!("a new script or command is for one job at a time");
        }
        check_requirement(fix.require.clone().flatten()).await?;
        let fix = (fix != Edit::default()).then(|| Arc::new(fix));
        let mut pending: BTreeMap<_, _> = selections.into_iter().map(|one| ((one.job, Action::Retry), one)).collect();
        let mut done = Controlled::default();
        while let Some(((job, action), selection)) = pending.pop_first() {
            if action == Action::Retry {
                done.add(self.retry_job(action, selection, &states, fix.clone()).await?);
            } else if self.read(move |store| Ok(store.has_abandoned(job)?)).await? {
                done.add(Controlled { abandoned: 0, ..self.retry_job(action, selection, &[], None).await? });
            }
            let by = self.requester();
            let dependants = self.read(move |store| Ok(store.dependants(job, by.confined_to())?)).await?;
            pending.extend(dependants.into_iter().map(|job| ((job, Action::Revive), Selection::whole(job))));
        }
        self.reply(Reply::Controlled(done))
    }

    /// A finished job has left the Queue, and is brought back from the store.
    async fn retry_job(
        &mut self,
        action: Action,
        mut selection: Selection,
        states: &[State],
        mut fix: Option<Arc<Edit>>,
    ) -> Served<Controlled> {
        let (job, cluster) = (selection.job, self.cluster.clone());
        let refusal = |cause| Controlled { refusal: Some(format!("job {job}: {cause}")), ..Controlled::default() };
        let _turn = cluster.turns.take(job).await;
        if !self.requester().is_admin
            && let Some(mut spec) = self.read(move |store| Ok(store.spec(job)?)).await?
        {
            fix.iter().for_each(|fix| fix.apply(&mut spec));
            if let Err(cause) = cluster.policy().apply(&mut spec, &self.caller.person, false) {
                return Ok(refusal(cause));
            }
        }
        let _unpruned = cluster.janitor.finished_jobs.read().await;
        // New output must not be swept away with the old.
        janitor::finish_sweeping(&cluster, job).await?;
        let mut done = Controlled::default();
        loop {
            let (view, stored) = self.read(move |store| Ok((store.job(job)?, store.retriable_job(job)?))).await?;
            let Some(view) = view.filter(|view| view.tasks.succeeded < view.tasks.total) else { return Ok(done) };
            if fix.as_ref().is_some_and(|fix| fix.changes_code()) {
                self.require_owner(job, &view.user, "change what it runs")?;
            }
            let edit = match fix.clone() {
                Some(fix) => Some((fix, person(&cluster, view.user).await.map_err(Failure::invalid)?)),
                None => None,
            };
            let (slice, states, by) = (selection.clone(), states.to_vec(), self.requester());
            let retrying = self.change(move |queue| {
                stored.into_iter().for_each(|stored| queue.restore_job(stored));
                let misfit = edit.map(|(fix, owner)| queue.fix(&slice, &fix, &owner, by.is_admin)).transpose()?;
                Ok::<_, Invalid>((misfit.flatten(), queue.control(action, &slice, &states, &by)))
            });
            let (misfit, part, rest) = match retrying.await? {
                Err(cause) => return Ok(refusal(cause)),
                // It or a parent finished between the read and now, so the next read finds it finished.
                Ok((_, None)) => continue,
                Ok((misfit, Some((part, rest)))) => (misfit, part, rest),
            };
            misfit.into_iter().try_for_each(|misfit| self.reply(Reply::Note(misfit)))?;
            done.add(part);
            let Some(rest) = rest else { return Ok(done) };
            (selection, fix) = (rest, None);
        }
    }
}
