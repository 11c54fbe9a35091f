//! Tells a job's owner of its end: runs its `--on-end` command, or completes its user log. A notice stays due in the
//! store until a helper has carried it out, so none is lost in a crash.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::readers::Readers;
use super::user_helpers::{RETRY_AFTER, UserHelpers, answer_of};
use super::watches::Watches;
use crate::actors::mailbox::Mailbox;
use crate::compat::server::condor_log::CondorLogs;
use crate::messages::batch::Change;
use crate::messages::queue::{QueueQuery, ToQueue};
use crate::messages::wire::helper::HomeHelperRequest;
use crate::model::environment::Environment;
use crate::model::ids::JobId;
use crate::model::locked;
use crate::model::spec::{JobSpec, OnEnd};
use crate::model::staging::Origin;
use crate::model::time::Timestamp;
use crate::store::{self, StoreError};

const NOTICES_AT_ONCE_PER_USER: usize = 4;

pub struct Notices {
    pub queue: Mailbox<ToQueue>,
    pub readers: Readers,
    pub watches: Arc<Watches>,
    pub user_helpers: Arc<UserHelpers>,
    pub condor_logs: Arc<CondorLogs>,
    /// The cluster's folder.
    pub folder: PathBuf,
    /// How many notices wait for a host that does not answer. They must not hold up their owner's other notices.
    pub stalled: AtomicUsize,
}

impl Notices {
    pub async fn notify_for_ever(self: Arc<Self>) {
        for job in self.queue.query(|reply| QueueQuery::JobsWithLogs { reply }).await.unwrap_or_default() {
            self.condor_logs.keep(job, None);
        }
        loop {
            // This is taken before the read, or a command that ends during the read would be run again.
            let busy = locked(&self.user_helpers.notifying).clone();
            let each = NOTICES_AT_ONCE_PER_USER + self.stalled.load(Ordering::Relaxed);
            match self.readers.read(move |store| store.due_notices(each)).await {
                Ok(due) => {
                    for (job, ended) in due.into_iter().filter(|(job, _)| !busy.contains(job)) {
                        if locked(&self.user_helpers.notifying).insert(job) {
                            actix_rt::spawn(self.clone().notify_and_record(job, ended));
                        }
                    }
                }
                Err(error) => tracing::warn!(%error, "cannot read which --on-end commands are due"),
            }
            self.watches.notices.notified().await;
        }
    }

    async fn notify_and_record(self: Arc<Self>, job: JobId, ended: Timestamp) {
        let spec = self.readers.read(move |store| store.spec(job)).await;
        if spec.is_ok_and(|spec| spec.is_some_and(|spec| spec.has_logs())) {
            return self.condor_logs.clone().follow(job, None).await;
        }
        match self.notify(job, ended).await {
            Ok(result) => {
                self.queue.record(vec![Change::Notice(job, ended, Some(result))]).await;
            }
            Err(error) => {
                tracing::debug!(%job, %error, "cannot run an --on-end command yet");
                self.stalled.fetch_add(1, Ordering::Relaxed);
                self.watches.notices.notify_one();
                tokio::time::sleep(RETRY_AFTER).await;
                self.stalled.fetch_sub(1, Ordering::Relaxed);
            }
        }
        locked(&self.user_helpers.notifying).remove(&job);
        self.watches.notices.notify_one();
    }

    /// Runs a job's `--on-end` command. After the outer error the command is still due; the inner result is the
    /// command's own.
    async fn notify(&self, job: JobId, ended: Timestamp) -> Result<Result<(), String>, StoreError> {
        let reading = self
            .readers
            .read(move |store| store::Result::Ok((store.job(job)?, store.spec(job)?, store.environment(job)?)));
        let (
            Some(view),
            Some(JobSpec { on_end: Some(OnEnd { code, folder }), origin, umask, .. }),
            Some(Environment(mut variables)),
        ) = reading.await?
        else {
            return Ok(Ok(()));
        };
        // The job has been retried, and its next end makes the command due again.
        if view.finished_at != Some(ended) {
            return Ok(Ok(()));
        }
        let name = view.name.replace('\0', "");
        let (id, state, failed) = (view.id, view.state, view.tasks.failed);
        variables.0.extend(
            format!(
                "DUNLIN_JOB_ID={id}\0DUNLIN_JOB_NAME={name}\0DUNLIN_JOB_STATE={state}\0DUNLIN_FAILED_TASKS={failed}\0"
            )
            .bytes(),
        );
        let origin = origin.unwrap_or(Origin::Server);
        if origin == Origin::Server {
            variables.0.extend([b"DUNLIN_DIR=", self.folder.as_os_str().as_encoded_bytes(), b"\0"].concat());
        }
        let mut helper = self.user_helpers.start(&origin, &view.user, job).await?;
        helper.send(&HomeHelperRequest::Notify { code, folder, umask, environment: Environment(variables) }).await?;
        Ok(answer_of(&mut helper).await.unwrap_or_else(|error| Err(error.to_string())))
    }
}
