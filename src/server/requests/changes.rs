//! Requests that change jobs. Each is answered only once the change is on disk.

use std::collections::VecDeque;
use std::time::Duration;

use super::resolve::{Only, resolve};
use super::{Exchange, Failure, Served, refuse};
use crate::messages::queue::QueueRequest;
use crate::messages::wire::client::{Controlled, Reply};
use crate::model::Invalid;
use crate::model::edit::Edit;
use crate::model::ids::JobId;
use crate::model::requirement::Requirement;
use crate::model::target::{Action, Selection, Selector, Target};
use crate::model::time::Timestamp;
use crate::server::auth::person;
use crate::server::retention::Pruning;

/// Bulk work reaches the Queue in messages of this many jobs.
const JOBS_PER_MESSAGE: usize = 512;

impl Exchange {
    pub(super) async fn select(&self, Selector { targets, name, user, .. }: Selector) -> Served<Vec<Selection>> {
        let by = self.requester();
        self.read(move |store| resolve(store, &by, &targets, &Only { name: name.as_deref(), user: user.as_deref() }))
            .await
    }

    pub(super) async fn control(&mut self, action: Action, selector: Selector) -> Served {
        if action.queues_again() {
            return self.retry(selector, Edit::default()).await;
        }
        let (states, mut selections) = (selector.states.clone(), self.select(selector).await?);
        let mut done = Controlled::default();
        if action.stops_work() {
            selections.reverse();
        }
        let mut pending = VecDeque::from(selections);
        while !pending.is_empty() {
            let selections: VecDeque<Selection> = pending.drain(..pending.len().min(JOBS_PER_MESSAGE)).collect();
            let (states, by) = (states.clone(), self.requester());
            let applying = self.request(|reply| QueueRequest::Control { action, selections, states, by, reply });
            let (part, left) = applying.await?;
            done.add(part);
            left.into_iter().rev().for_each(|selection| pending.push_front(selection));
        }
        self.reply(Reply::Controlled(done))
    }

    pub(super) async fn prune(
        &mut self,
        targets: Vec<Target>,
        older_than: Option<Duration>,
        output_only: bool,
    ) -> Served {
        let before = older_than.map(|age| Timestamp::now().minus(age));
        let by = self.requester();
        let pruning = Pruning { ended_before: before, user: by.confined_to().map(String::from), output_only };
        let count = if targets.is_empty() {
            if before.is_none() {
                refuse!("name jobs to prune, or an age");
            }
            self.cluster.retention.prune_ended(Timestamp(0), &pruning).await?
        } else {
            let checking = self.read(move |store| {
                let jobs: Vec<JobId> =
                    resolve(store, &by, &targets, &Only::default())?.iter().map(|one| one.job).collect();
                for job in jobs.iter().filter(|_| before.is_none()) {
                    if store.job(*job)?.is_some_and(|job| job.finished_at.is_none()) {
                        refuse!("job {job} has not finished; cancel it first, or leave it out");
                    }
                    if !output_only && let Some(dependant) = store.unfinished_dependant(*job)? {
                        refuse!("job {dependant} depends on job {job}, and has not finished");
                    }
                }
                Ok(jobs)
            });
            self.cluster.retention.prune(&checking.await?, &pruning).await?
        };
        self.reply(Reply::Pruned(count))
    }

    pub(super) async fn edit(&mut self, targets: Vec<Target>, edit: Edit) -> Served {
        if targets.is_empty() || targets.iter().any(|target| target.tasks.is_some()) {
            refuse!("name whole jobs to edit, not tasks");
        }
        check_requirement(edit.require.clone().flatten()).await?;
        let (by_admin, mut edited, mut skipped) = (self.requester().is_admin, 0, 0);
        let is_range = targets.iter().any(Target::is_range);
        for Selection { job, .. } in self.resolve(targets).await? {
            let Some(view) = self.read(move |store| Ok(store.job(job)?)).await? else { continue };
            if view.finished_at.is_some() && is_range {
                continue;
            }
            if edit.changes_code() {
                self.require_owner(job, &view.user, "change what it runs")?;
            }
            let (owner, edit) =
                (person(&self.cluster.auth, view.user).await.map_err(Failure::invalid)?, Box::new(edit.clone()));
            let editing = self.request(|reply| QueueRequest::Edit {
                job,
                edit,
                owner,
                by_admin,
                skip_if_started: is_range,
                reply,
            });
            let Some(misfit) = editing.await? else {
                skipped += 1;
                continue;
            };
            let so_far = if edited > 0 { format!("; the {edited} before it were edited") } else { String::new() };
            let misfit = misfit.map_err(|cause| Failure::invalid(format!("{cause}{so_far}")))?;
            misfit.into_iter().try_for_each(|misfit| self.reply(Reply::Note(misfit)))?;
            edited += 1;
        }
        if skipped > 0 {
            self.reply(Reply::Note(format!("{skipped} of those jobs had started, and stay as they were")))?;
        }
        self.reply(Reply::Edited(edited))
    }
}

/// Checks that a requirement can be parsed. That takes a while, so it runs on another thread.
pub(super) async fn check_requirement(text: Option<String>) -> Served {
    let Some(text) = text else { return Ok(()) };
    let parsed = tokio::task::spawn_blocking(move || text.parse::<Requirement>()).await;
    let parsed = parsed.unwrap_or_else(|_| Err(Invalid("it cannot be read".into())));
    parsed.map(drop).map_err(|cause| Failure::invalid(format!("--require: {cause}")))
}
