//! Submits of jobs: checked, made at most once, and answered only when they are on disk.

use futures_util::future::{OptionFuture, join_all};

use super::changes::check_requirement;
use super::resolve::{Only, resolve, spec_of};
use super::upload::Upload;
use super::{Exchange, Failure, Served, refuse};
use crate::messages::queue::{QueueRequest, SubmitOutcome};
use crate::messages::wire::client::{Reply, Submission, Submitted};
use crate::model::dependency::{Dependency, Endings, check_counterparts};
use crate::model::environment::Environment;
use crate::model::ids::JobId;
use crate::model::spec::JobSpec;
use crate::model::target::Jobs;
use crate::model::{limits, pairing};
use crate::store::Reader;

const ROWS_PER_READ: u32 = 1000;

impl Exchange {
    pub(super) async fn submit(&mut self, mut submission: Submission, nonce: i64, repeated: bool) -> Served {
        let upload = self.upload.take();
        Upload::attach_to(upload.as_ref(), &mut submission.spec)?;
        if let Some(note) = self.admit(&mut submission.spec, &submission.environment, submission.stays).await? {
            self.reply(Reply::Note(note.into()))?;
        }
        let (cancel_on_disconnect, has_logs, has_parents) =
            (submission.cancel_on_disconnect, submission.spec.has_logs(), !submission.after.is_empty());
        // The first try may still be on its way to the disk, in another session.
        let turn = self.cluster.job_locks.take(submission.key.as_ref().ok_or(nonce)).await;
        let submitted = self.submit_once(submission, nonce, repeated).await?;
        drop(turn);
        let job = submitted.job;
        if has_parents && self.read(move |store| Ok(store.has_abandoned(job)?)).await? {
            self.reply(Reply::Note(format!("a dependency of job {job} can no longer be met; see `dunlin why {job}`")))?;
        }
        if has_logs {
            self.cluster.condor_logs.begin(submitted.job).await;
        }
        self.staged.clear();
        self.tie_to_client(cancel_on_disconnect.then_some(submitted.job));
        self.reply(Reply::Submitted(submitted))
    }

    pub(super) async fn submit_many(&mut self, submissions: Vec<Submission>, nonce: i64, repeated: bool) -> Served {
        if submissions.len() > limits::JOBS_AT_ONCE {
            refuse!("one request may have {} jobs at most", limits::JOBS_AT_ONCE);
        }
        let cluster = self.cluster.clone();
        let (_turn, mut admitted) = (cluster.batch_locks.take(nonce).await, Vec::new());
        for mut submission in submissions {
            let admitting = async {
                Upload::attach_to(None, &mut submission.spec)?;
                self.admit(&mut submission.spec, &submission.environment, false).await
            };
            admitted.push(admitting.await.map(|_| submission));
        }
        // Submits that need no look at the store reach the Queue when they are first polled, and so in order.
        let each = admitted.into_iter().zip(0..).map(async |(submission, number)| {
            let submission = submission?;
            let _turn =
                OptionFuture::from(submission.key.as_ref().map(|key| cluster.job_locks.take(Ok::<_, i64>(key)))).await;
            self.submit_once(submission, nonce.wrapping_add(number), repeated).await
        });
        for result in join_all(each).await {
            self.reply(match result {
                Ok(submitted) => Reply::Submitted(submitted),
                Err(Failure::Refused(_, cause)) => Reply::Rejected(cause),
                Err(lost) => return Err(lost),
            })?;
        }
        Ok(())
    }

    /// Checks the spec, and fills in what is not the client's to say. Returns what the user should know.
    pub(super) async fn admit(
        &self,
        spec: &mut JobSpec,
        environment: &Environment,
        fetches: bool,
    ) -> Served<Option<&'static str>> {
        let is_admin = self.requester().is_admin;
        spec.validate(environment)?;
        check_requirement(spec.require.clone()).await?;
        spec.after.clear();
        self.check_staged(spec)?;
        spec.origin = self.caller.origin.clone().filter(|_| spec.needs_origin());
        if spec.origin.is_none() && (spec.transfers() || spec.has_logs()) {
            refuse!("a log and file transfer need the job to be submitted on a login node or the server's host");
        }
        if spec.has_logs() && spec.on_end.is_some() {
            refuse!("a job has either a log or --on-end");
        }
        if spec.on_end.is_some() && spec.origin.is_none() && self.caller.person.name != self.cluster.settings.owner {
            refuse!(
                "--on-end runs where the job was submitted, which must be a login node or the server's host; from here, use --after-any"
            );
        }
        spec.admin_priority = if is_admin && self.cluster.settings.shared { spec.priority.max(0) } else { 0 };
        let policy = self.cluster.policy();
        policy.apply(spec, &self.caller.person, is_admin)?;
        let expects_admin_priority =
            spec.priority > spec.admin_priority && !is_admin && policy.admins.include(&self.caller.person);
        let is_out_of_reach = !spec.stage_out.is_empty() && spec.origin.is_none() && !fetches;
        let admin_priority = expects_admin_priority
            .then_some("through a node you are no admin, so --priority orders only your own jobs");
        Ok(admin_priority
            .or(is_out_of_reach
                .then_some("the server cannot write to this host, so results wait there for `dunlin fetch`")))
    }

    async fn submit_once(&self, mut submission: Submission, nonce: i64, repeated: bool) -> Served<Submitted> {
        if let Some(job) = self.made_by_first_try(nonce, repeated).await? {
            return Ok(Submitted { job, misfit: None });
        }
        let has_parents = !submission.after.is_empty();
        let _unpruned = if has_parents { Some(self.cluster.retention.finished_jobs.read().await) } else { None };
        if has_parents {
            submission.spec.after = self.dependencies(&mut submission).await?;
        }
        if let Some(job) = self.made_with_key(&submission).await? {
            return Ok(Submitted { job, misfit: None });
        }
        self.check_space()?;
        let (mut endings, has_pool) = (Endings::new(), self.cluster.pools.could_serve(&submission.spec));
        loop {
            let owner = self.caller.person.name.clone();
            let submitting = self.cluster.queue.request(|reply| QueueRequest::Submit {
                owner,
                submission: Box::new(submission),
                parents: endings,
                nonce,
                reply,
            });
            // If the Queue restarts, hanging up makes the client try again.
            submission = match submitting.await.ok_or(Failure::Connection)? {
                SubmitOutcome::Decided(submitted) => {
                    return Ok(submitted.map(|one| Submitted { misfit: one.misfit.filter(|_| !has_pool), ..one })?);
                }
                SubmitOutcome::NeedsParents(returned) => *returned,
            };
            let after = submission.spec.after.clone();
            endings = self.read(move |store| Ok(store.endings(&after, &mut Endings::new())?)).await?;
        }
    }

    /// For a submit that the client has repeated, the newest job that its first try made, if any.
    pub(super) async fn made_by_first_try(&self, nonce: i64, repeated: bool) -> Served<Option<JobId>> {
        if !repeated {
            return Ok(None);
        }
        let user = self.caller.person.name.clone();
        self.read(move |store| Ok(store.job_id_by_nonce(&user, nonce)?)).await
    }

    async fn made_with_key(&self, submission: &Submission) -> Served<Option<JobId>> {
        let Some(key) = submission.key.clone() else { return Ok(None) };
        if key.is_empty() || key.len() > limits::NAME_BYTES {
            refuse!("a key has 1 to {} bytes", limits::NAME_BYTES);
        }
        let user = self.caller.person.name.clone();
        let earlier = self.read(move |store| {
            let job = store.job_id_by_key(&user, &key)?;
            Ok(job.map(|job| store.first_spec(job).map(|spec| (job, spec))).transpose()?)
        });
        // The inherited environment is left out: it differs from shell to shell in ways that mean nothing.
        let is_same = |mut earlier: JobSpec| {
            earlier
                .sweep
                .iter_mut()
                .zip(&submission.spec.sweep)
                .for_each(|(old, new)| (old.stored.id, old.source) = (new.stored.id, new.source.clone()));
            // The start time is not compared, since `--begin +2h` means another moment each time.
            earlier.begin = earlier.begin.and(submission.spec.begin).or(earlier.begin);
            for (old, new) in earlier.stage_in.iter_mut().zip(&submission.spec.stage_in) {
                old.modified = new.modified;
            }
            earlier.source.clone_from(&submission.spec.source);
            (earlier.input, earlier.origin) = (submission.spec.input, submission.spec.origin.clone());
            earlier == submission.spec
        };
        match earlier.await? {
            Some((job, spec)) if !spec.clone().is_some_and(is_same) => {
                refuse!("that key belongs to job {job}, which is a different submit; choose another key")
            }
            earlier => Ok(earlier.map(|(job, _)| job)),
        }
    }

    pub(super) fn check_space(&self) -> Served {
        if let Some(cause) = self.cluster.space.last().shortage {
            refuse!(Unable: "{cause}; free some room, perhaps with `dunlin prune`");
        }
        Ok(())
    }

    async fn dependencies(&self, submission: &mut Submission) -> Served<Vec<Dependency>> {
        let (written, pairs_by_index) = (std::mem::take(&mut submission.after), submission.pairs_by_index);
        let (by, spec) = (self.requester(), submission.spec.clone());
        self.read(move |store| {
            let mut all = Vec::new();
            for (kind, target) in written {
                if target.tasks.is_some() {
                    refuse!("--{kind} takes whole jobs; --after-each goes task by task");
                }
                // Both ends of a range must exist, or a mistake in the range would leave parents out unnoticed.
                if let Jobs::Ids(first, last) = target.jobs {
                    resolve(store, &by, &[first.into(), last.into()], &Only::default())?;
                }
                let parents = resolve(store, &by, &[target], &Only::default())?;
                check_parent_count(all.len() + parents.len())?;
                for job in parents.into_iter().map(|parent| parent.job) {
                    if kind.pairs_tasks() && spec.is_open() {
                        refuse!("a job with --after-each cannot be --open, since new tasks would have no counterparts");
                    }
                    if kind.pairs_tasks() {
                        let (parent, name) = (spec_of(store, job)?, format!("job {job}"));
                        check_counterparts(&spec.array, &parent.array, &name)?;
                        if !pairs_by_index {
                            check_samples(store, &spec, &parent, &name)?;
                        }
                    }
                    all.push(Dependency { job, kind });
                }
            }
            all.sort_unstable();
            all.dedup();
            Ok(all)
        })
        .await
    }
}

/// Between two sweeps, each task's counterpart in the parent must be the same sample.
fn check_samples(store: &Reader, own: &JobSpec, parent: &JobSpec, parent_name: &str) -> Served {
    let (Some(own_sweep), Some(parent_sweep)) = (&own.sweep, &parent.sweep) else { return Ok(()) };
    if own_sweep.digest == parent_sweep.digest {
        return Ok(());
    }
    let parent = JobSpec { array: own.array.clone(), ..parent.clone() };
    pairing::check(parent_sweep, own_sweep, parent_name, |visit| {
        for start in own.array.all().step_by(ROWS_PER_READ as usize) {
            let span = start..own.array.count().min(start + ROWS_PER_READ);
            for ((at, theirs), (_, row)) in store.rows(&parent, span.clone())?.iter().zip(&store.rows(own, span)?) {
                visit(own.array.index_at(*at), theirs, row);
            }
        }
        Ok(())
    })
}

pub(super) fn check_parent_count(count: usize) -> Served {
    if count > limits::DEPENDENCIES {
        refuse!("a job may have {} dependencies at most", limits::DEPENDENCIES);
    }
    Ok(())
}
