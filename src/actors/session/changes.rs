//! Requests that change jobs. Each is answered only once the change is on disk.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};

use super::resolve::{Only, resolve};
use super::{Exchange, Failure, Served, refuse};
use crate::actors::caller::person;
use crate::actors::janitor::{self, Pruning};
use crate::messages::client::{Controlled, Reply, Submission, Submitted};
use crate::model::edit::Edit;
use crate::model::ids::JobId;
use crate::model::requirement::Requirement;
use crate::model::state::State;
use crate::model::target::{Action, Selection, Selector, Target};
use crate::model::time::Timestamp;
use crate::model::{Invalid, limits};

/// Bulk work reaches the Queue in messages of this many jobs.
const JOBS_PER_MESSAGE: usize = 512;

/// Lets a session read the store and then act on what it read, while no other does the same for that key or job.
pub struct Turns {
    hasher: RandomState,
    locks: [Mutex<()>; 1024],
}

impl Default for Turns {
    fn default() -> Self {
        Self { hasher: RandomState::new(), locks: std::array::from_fn(|_| Mutex::new(())) }
    }
}

impl Turns {
    async fn take(&self, subject: impl Hash) -> MutexGuard<'_, ()> {
        self.locks[self.hasher.hash_one(subject) as usize % self.locks.len()].lock().await
    }
}

impl Exchange {
    pub(super) async fn submit(&mut self, mut submission: Submission, nonce: i64, repeated: bool) -> Served {
        let (spec, is_admin) = (&mut submission.spec, self.requester().is_admin);
        spec.validate(&submission.environment)?;
        check_requirement(spec.require.clone()).await?;
        spec.lift = if is_admin && self.cluster.settings.shared { spec.priority.max(0) } else { 0 };
        let policy = self.cluster.policy();
        policy.apply(spec, &self.caller.person, is_admin)?;
        if spec.priority > spec.lift && !is_admin && policy.admins.include(&self.caller.person) {
            self.reply(Reply::Note("through a node you are no admin, so --priority orders only your own jobs".into()))?;
        }
        let submitted = self.submit_once(submission, nonce, repeated).await?;
        self.reply(Reply::Submitted(submitted))
    }

    async fn submit_once(&self, submission: Submission, nonce: i64, repeated: bool) -> Served<Submitted> {
        // The first try may still be on its way to the disk, in another session.
        let _turn = self.cluster.turns.take(submission.key.as_ref().ok_or(nonce)).await;
        let owner = || self.caller.person.name.clone();
        if repeated
            && let user = owner()
            && let Some(job) = self.read(move |store| Ok(store.job_id_by_nonce(&user, nonce)?)).await?
        {
            return Ok(Submitted { job, misfit: None });
        }
        if let Some(key) = submission.key.clone() {
            if key.is_empty() || key.len() > limits::NAME_BYTES {
                refuse!("a key has 1 to {} bytes", limits::NAME_BYTES);
            }
            let user = owner();
            let earlier = self.read(move |store| {
                let job = store.job_id_by_key(&user, &key)?;
                Ok(job.map(|job| store.first_spec(job).map(|spec| (job, spec))).transpose()?)
            });
            // The inherited environment is left out: it differs from shell to shell in ways that mean nothing.
            match earlier.await? {
                Some((job, spec)) if spec.as_ref() == Some(&submission.spec) => {
                    return Ok(Submitted { job, misfit: None });
                }
                Some((job, _)) => {
                    refuse!("that key belongs to job {job}, which is a different submit; choose another key")
                }
                None => {}
            }
        }
        if let Some(cause) = self.cluster.space.shortage() {
            refuse!("{cause}; free some room, perhaps with `dunlin prune`");
        }
        let owner = owner();
        // If the Queue restarts, hanging up makes the client try again.
        let submitted = self.cluster.queue.change(move |queue| queue.submit(owner, submission, nonce)).await;
        Ok(submitted.ok_or(Failure::Connection)??)
    }

    pub(super) async fn control(
        &mut self,
        action: Action,
        Selector { targets, name, user, states }: Selector,
    ) -> Served {
        let by = self.requester();
        let resolving = self
            .read(move |store| resolve(store, &by, &targets, &Only { name: name.as_deref(), user: user.as_deref() }));
        let mut selections = resolving.await?;
        let mut done = Controlled::default();
        if action == Action::Retry {
            for selection in selections {
                done.add(self.retry(selection, &states).await?);
            }
            return self.reply(Reply::Controlled(done));
        }
        if action.stops_work() {
            selections.reverse();
        }
        let mut pending = VecDeque::from(selections);
        while !pending.is_empty() {
            let mut slice: VecDeque<Selection> = pending.drain(..pending.len().min(JOBS_PER_MESSAGE)).collect();
            let (states, by) = (states.clone(), self.requester());
            let applying = self.change(move |queue| {
                let mut done = Controlled::default();
                while let Some(selection) = slice.pop_front() {
                    let (part, rest) = queue.control(action, &selection, &states, &by).unwrap_or_default();
                    done.add(part);
                    if let Some(rest) = rest {
                        slice.push_front(rest);
                        break;
                    }
                }
                (done, slice)
            });
            let (part, left) = applying.await?;
            done.add(part);
            left.into_iter().rev().for_each(|selection| pending.push_front(selection));
        }
        self.reply(Reply::Controlled(done))
    }

    /// A finished job has left the Queue, and is brought back from the store.
    async fn retry(&self, mut selection: Selection, states: &[State]) -> Served<Controlled> {
        let job = selection.job;
        let _turn = self.cluster.turns.take(job).await;
        if !self.requester().is_admin
            && let Some(mut spec) = self.read(move |store| Ok(store.spec(job)?)).await?
        {
            let allowed = self.cluster.policy().apply(&mut spec, &self.caller.person, false);
            if let Err(cause) = allowed {
                return Ok(Controlled { refusal: Some(format!("job {job}: {cause}")), ..Controlled::default() });
            }
        }
        let _unpruned = self.cluster.janitor.finished_jobs.read().await;
        // New output must not be swept away with the old.
        janitor::finish_sweeping(&self.cluster, job).await?;
        let mut done = Controlled::default();
        loop {
            let reading = self.read(move |store| Ok((store.job(job)?.map(|job| job.state), store.retriable_job(job)?)));
            let (state, stored) = reading.await?;
            if state.is_none_or(|state| state == State::Succeeded) {
                return Ok(done);
            }
            let (slice, states, by) = (selection.clone(), states.to_vec(), self.requester());
            let retrying = self.change(move |queue| {
                stored.into_iter().for_each(|stored| queue.restore_job(stored));
                queue.control(Action::Retry, &slice, &states, &by)
            });
            // None: it finished between the read and now, so the next read finds it finished.
            let Some((part, rest)) = retrying.await? else { continue };
            done.add(part);
            let Some(rest) = rest else { return Ok(done) };
            selection = rest;
        }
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
            janitor::prune_ended(&self.cluster, Timestamp(0), &pruning).await?
        } else {
            let checking = self.read(move |store| {
                let jobs: Vec<JobId> =
                    resolve(store, &by, &targets, &Only::default())?.iter().map(|one| one.job).collect();
                for job in jobs.iter().filter(|_| before.is_none()) {
                    if store.job(*job)?.is_some_and(|job| job.finished_at.is_none()) {
                        refuse!("job {job} has not finished; cancel it first, or leave it out");
                    }
                }
                Ok(jobs)
            });
            janitor::prune(&self.cluster, &checking.await?, &pruning).await?
        };
        self.reply(Reply::Pruned(count))
    }

    pub(super) async fn edit(&mut self, targets: Vec<Target>, edit: Edit) -> Served {
        if targets.is_empty() || targets.iter().any(|target| target.tasks.is_some()) {
            refuse!("name whole jobs to edit, not tasks");
        }
        check_requirement(edit.require.clone().flatten()).await?;
        let (by_admin, mut edited) = (self.requester().is_admin, 0);
        let skips_finished = targets.iter().any(Target::is_range);
        for Selection { job, .. } in self.resolve(targets).await? {
            let Some(view) = self.read(move |store| Ok(store.job(job)?)).await? else { continue };
            if view.finished_at.is_some() && skips_finished {
                continue;
            }
            let (owner, edit) = (person(&self.cluster, view.user).await.map_err(Failure::Refused)?, edit.clone());
            let misfit = self.change(move |queue| queue.edit(job, &edit, &owner, by_admin)).await?;
            let so_far = if edited > 0 { format!("; the {edited} before it were edited") } else { String::new() };
            let misfit = misfit.map_err(|cause| Failure::Refused(format!("{cause}{so_far}")))?;
            misfit.into_iter().try_for_each(|misfit| self.reply(Reply::Note(misfit)))?;
            edited += 1;
        }
        self.reply(Reply::Edited(edited))
    }
}

/// Off the Arbiter, since parsing takes a while.
async fn check_requirement(text: Option<String>) -> Served {
    let Some(text) = text else { return Ok(()) };
    let parsed = tokio::task::spawn_blocking(move || text.parse::<Requirement>()).await;
    let parsed = parsed.unwrap_or_else(|_| Err(Invalid("it cannot be read".into())));
    parsed.map(drop).map_err(|cause| Failure::Refused(format!("--require: {cause}")))
}
