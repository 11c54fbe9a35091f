//! Requests that change something. Each is answered only once the change is on disk.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};

use super::resolve::resolve;
use super::{Exchange, Failure, Served, refuse};
use crate::actors::janitor;
use crate::messages::batch::Change;
use crate::messages::client::{Controlled, NodeAction, Reply, Submission, Submitted};
use crate::messages::hello::{Secret, TokenKind};
use crate::model::ids::JobId;
use crate::model::limits;
use crate::model::state::State;
use crate::model::target::{Action, Selection, Selector, Target};
use crate::model::time::Timestamp;
use crate::net::token::Token;
use crate::sched::queue::Queue;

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
    async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Queue, Timestamp) -> T + Send + 'static,
    ) -> Served<T> {
        let result = self.cluster.queue.change(change).await;
        result.ok_or_else(|| Failure::Refused("the server could not store this change; its log says why".into()))
    }

    pub(super) async fn submit(&mut self, submission: Submission, nonce: i64, repeated: bool) -> Served {
        submission.spec.validate(&submission.environment)?;
        let submitted = self.submit_once(submission, nonce, repeated).await?;
        self.reply(Reply::Submitted(submitted))
    }

    async fn submit_once(&self, submission: Submission, nonce: i64, repeated: bool) -> Served<Submitted> {
        // The first try may still be on its way to the disk, in another session.
        let _turn = self.cluster.turns.take(submission.key.as_ref().ok_or(nonce)).await;
        if repeated && let Some(job) = self.read(move |store| Ok(store.job_id_by_nonce(nonce)?)).await? {
            return Ok(Submitted { job, misfit: None });
        }
        if let Some(key) = submission.key.clone() {
            if key.is_empty() || key.len() > limits::NAME_BYTES {
                refuse!("a key has 1 to {} bytes", limits::NAME_BYTES);
            }
            let uid = self.uid();
            let earlier = self.read(move |store| {
                let job = store.job_id_by_key(uid, &key)?;
                Ok(job.map(|job| store.spec(job).map(|spec| (job, spec))).transpose()?)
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
        let owner = self.cluster.settings.owner.clone();
        // If the Queue restarts, hanging up makes the client try again.
        self.cluster
            .queue
            .change(move |queue, now| queue.submit(owner, submission, nonce, now))
            .await
            .ok_or(Failure::Connection)
    }

    pub(super) async fn control(&mut self, action: Action, Selector { targets, name, states }: Selector) -> Served {
        let uid = self.uid();
        let mut selections = self.read(move |store| resolve(store, uid, &targets, name.as_deref())).await?;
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
            let states = states.clone();
            let applying = self.change(move |queue, _| {
                let mut done = Controlled::default();
                while let Some(selection) = slice.pop_front() {
                    let (part, rest) = queue.control(action, &selection, &states).unwrap_or_default();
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
            let (slice, states) = (selection.clone(), states.to_vec());
            let retrying = self.change(move |queue, _| {
                stored.into_iter().for_each(|stored| queue.restore_job(stored));
                queue.control(Action::Retry, &slice, &states)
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
        let count = if targets.is_empty() {
            let Some(before) = before else { refuse!("name jobs to prune, or an age") };
            janitor::prune_ended(&self.cluster, Timestamp(0), before, output_only).await?
        } else {
            let uid = self.uid();
            let checking = self.read(move |store| {
                let jobs: Vec<JobId> = resolve(store, uid, &targets, None)?.iter().map(|one| one.job).collect();
                for job in jobs.iter().filter(|_| before.is_none()) {
                    if store.job(*job)?.is_some_and(|job| job.finished_at.is_none()) {
                        refuse!("job {job} has not finished; cancel it first, or leave it out");
                    }
                }
                Ok(jobs)
            });
            janitor::prune(&self.cluster, &checking.await?, before, output_only).await?
        };
        self.reply(Reply::Pruned(count))
    }

    pub(super) async fn change_nodes(&mut self, action: NodeAction, names: Vec<String>) -> Served {
        if matches!(&action, NodeAction::Drain { reason } if reason.len() > limits::NAME_BYTES) {
            refuse!("a reason may have {} bytes at most", limits::NAME_BYTES);
        }
        self.change(move |queue, _| queue.change_nodes(&action, &names)).await?.map_err(Failure::Refused)
    }

    pub(super) async fn token(&mut self, kind: TokenKind) -> Served {
        if self.caller.through_node {
            refuse!("tokens are not handed out through a node; run this on the server's host");
        }
        let token = Token { kind, secret: Secret::generate(), ..self.cluster.settings.owner_token.clone() };
        let digest = token.secret.digest();
        self.change(move |queue, now| queue.record(vec![Change::Credential { digest, kind, created_at: now }])).await?;
        self.reply(Reply::Token(token.to_string()))
    }
}
