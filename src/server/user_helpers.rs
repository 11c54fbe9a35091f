//! What the server has done as a job's owner on the host that the job came from: its `--on-end` command, and the delivery of
//! its results. Its logs and the transfer of its inputs go the same way.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::UnixStream;
use tokio::sync::{Semaphore, oneshot};

use super::cluster::Cluster;
use crate::compat::server::condor_log;
use crate::exec::{context, home};
use crate::messages::batch::Change;
use crate::messages::queue::{QueueQuery, QueueRequest};
use crate::messages::wire::hello::Secret;
use crate::messages::wire::helper::{HomeHelperRequest, ResultHeader};
use crate::messages::wire::raft::FOUNDER;
use crate::model::environment::Environment;
use crate::model::ids::{Digest, JobId};
use crate::model::locked;
use crate::model::policy::ROOT;
use crate::model::spec::{JobSpec, OnEnd};
use crate::model::staging::Origin;
use crate::model::text::OsText;
use crate::model::time::Timestamp;
use crate::net::blob_stream::{self, BlobStreamError};
use crate::net::connection::{Connection, Stream};
use crate::store::{self, StoreError};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(15);
const TRANSFERS_AT_ONCE_PER_USER: usize = 8;
pub const RETRY_AFTER: Duration = Duration::from_secs(5);
const NOTICES_AT_ONCE_PER_USER: usize = 4;

#[derive(Default)]
pub struct UserHelpers {
    /// By ticket.
    expected: Mutex<HashMap<Digest, oneshot::Sender<Connection>>>,
    homes: Mutex<HashMap<(Origin, String), Arc<Home>>>,
    /// Also those whose logs are being kept.
    pub notifying: Mutex<HashSet<JobId>>,
    /// Of those, the ones whose host does not answer. They must not hold up their owner's others.
    stalled: AtomicUsize,
}

/// One user on one host.
pub struct Home {
    pub sending: Arc<Semaphore>,
    /// The helper that writes their logs, and when it was last used.
    pub log_writer: tokio::sync::Mutex<Option<(Connection, Instant)>>,
}

impl UserHelpers {
    pub fn at_home(&self, origin: &Origin, user: &str) -> Arc<Home> {
        let fresh = || {
            Arc::new(Home { sending: Arc::new(Semaphore::new(TRANSFERS_AT_ONCE_PER_USER)), log_writer: None.into() })
        };
        locked(&self.homes).entry((origin.clone(), user.into())).or_insert_with(fresh).clone()
    }

    pub fn arrive(&self, ticket: Secret, connection: Connection) {
        locked(&self.expected).remove(&ticket.digest()).map(|waiter| waiter.send(connection));
    }
}

pub async fn start(cluster: &Cluster, origin: &Origin, user: &str, job: JobId) -> io::Result<Connection> {
    let environment = cluster.readers.read(move |store| store.environment(job)).await.map_err(io::Error::other)?;
    let group = environment.as_ref().and_then(context::group).map(String::from);
    let Origin::LoginNode(node) = origin else {
        let changes_user = cluster.settings.shared && (user != ROOT || group.is_some());
        let socket = home::start_helper(changes_user.then_some((user, group.as_deref())))?;
        return Ok(Connection::new(Stream::Unix(UnixStream::from_std(socket)?)));
    };
    let (ticket, (waiter, arrival)) = (Secret::generate(), oneshot::channel());
    locked(&cluster.user_helpers.expected).insert(ticket.digest(), waiter);
    let (name, user) = (node.clone(), user.to_owned());
    let connection =
        match cluster.queue.request(|reply| QueueRequest::StartHelper { node: name, user, group, ticket, reply }).await
        {
            Some(true) => tokio::time::timeout(ARRIVAL_TIMEOUT, arrival).await.ok().and_then(Result::ok),
            _ => None,
        };
    locked(&cluster.user_helpers.expected).remove(&ticket.digest());
    connection.ok_or_else(|| io::Error::other(format!("{node} does not answer")))
}

pub async fn verdict(helper: &mut Connection) -> io::Result<Result<(), String>> {
    helper.receive().await?.ok_or_else(|| io::Error::other("the helper ended without a word"))
}

/// Into the folder that the job was submitted from, if the server can get there.
pub async fn deliver(
    cluster: &Cluster,
    job: JobId,
    index: u32,
    user: &str,
    spec: &JobSpec,
) -> Result<(), BlobStreamError> {
    // A job from before the cluster grew was submitted on the founder's host.
    let is_elsewhere = cluster.replica.as_ref().is_some_and(|replica| replica.identity.id != FOUNDER);
    let Some(origin) = spec.origin.as_ref().filter(|origin| !(is_elsewhere && **origin == Origin::Server)) else {
        return Ok(());
    };
    let mut helper = start(cluster, origin, user, job).await?;
    helper.send(&HomeHelperRequest::Deliver { folder: spec.cwd.clone(), umask: spec.umask }).await?;
    verdict(&mut helper).await?.map_err(BlobStreamError::Failed)?;
    hand_over(cluster, &mut helper, job, index).await
}

/// Sends a file whose first line is the targets of the archive that follows, and returns it. None, with nothing sent, if there
/// is no such file.
pub async fn send_archive(
    receiver: &mut Connection,
    task: String,
    path: PathBuf,
) -> Result<Option<File>, BlobStreamError> {
    let opening = tokio::task::spawn_blocking(move || {
        let (mut file, mut line) = (BufReader::new(File::open(&path)?), String::new());
        file.read_line(&mut line)?;
        io::Result::Ok((serde_json::from_str::<Vec<OsText>>(&line)?, file))
    });
    let (targets, mut file) = match opening.await.map_err(io::Error::from)? {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => {
            opened.map_err(|error| BlobStreamError::Failed(format!("the server cannot read the results: {error}")))?
        }
    };
    receiver.send(&Some(ResultHeader { task, targets })).await?;
    blob_stream::send(receiver, move |packer| packer.pour(&mut file).map(|_| Some(file.into_inner()))).await
}

/// Does nothing if someone else has fetched the results meanwhile. The server's copy goes once the receiver has it on disk.
pub async fn hand_over(
    cluster: &Cluster,
    receiver: &mut Connection,
    job: JobId,
    index: u32,
) -> Result<(), BlobStreamError> {
    let path = cluster.settings.store.staged().result(job, index);
    let Some(file) = send_archive(receiver, format!("{job}.{index}"), path.clone()).await? else { return Ok(()) };
    let removing = async {
        let removed = tokio::task::spawn_blocking(move || store::staged::remove_if_same(path, &file)).await??;
        io::Result::Ok(((), Vec::from_iter(removed)))
    };
    cluster.remove_everywhere(removing).await.map_err(|error| BlobStreamError::Failed(error.to_string()))
}

pub async fn notify_for_ever(cluster: Arc<Cluster>) {
    for job in cluster.queue.query(|reply| QueueQuery::JobsWithLogs { reply }).await.unwrap_or_default() {
        condor_log::keep(&cluster, job, None);
    }
    loop {
        // Taken first, or a command that ends during the read would be run again.
        let busy = locked(&cluster.user_helpers.notifying).clone();
        let each = NOTICES_AT_ONCE_PER_USER + cluster.user_helpers.stalled.load(Ordering::Relaxed);
        match cluster.readers.read(move |store| store.due_notices(each)).await {
            Ok(due) => {
                for (job, ended) in due.into_iter().filter(|(job, _)| !busy.contains(job)) {
                    if locked(&cluster.user_helpers.notifying).insert(job) {
                        actix_rt::spawn(notify_and_record(cluster.clone(), job, ended));
                    }
                }
            }
            Err(error) => tracing::warn!(%error, "cannot read which --on-end commands are due"),
        }
        cluster.watches.notices.notified().await;
    }
}

async fn notify_and_record(cluster: Arc<Cluster>, job: JobId, ended: Timestamp) {
    let spec = cluster.readers.read(move |store| store.spec(job)).await;
    if spec.is_ok_and(|spec| spec.is_some_and(|spec| spec.has_logs())) {
        return condor_log::follow(cluster, job, None).await;
    }
    match notify(&cluster, job, ended).await {
        Ok(result) => {
            cluster.queue.record(vec![Change::Notice(job, ended, Some(result))]).await;
        }
        Err(error) => {
            tracing::debug!(%job, %error, "cannot run an --on-end command yet");
            cluster.user_helpers.stalled.fetch_add(1, Ordering::Relaxed);
            cluster.watches.notices.notify_one();
            tokio::time::sleep(RETRY_AFTER).await;
            cluster.user_helpers.stalled.fetch_sub(1, Ordering::Relaxed);
        }
    }
    locked(&cluster.user_helpers.notifying).remove(&job);
    cluster.watches.notices.notify_one();
}

/// The outer error is one after which the command is still due.
async fn notify(cluster: &Cluster, job: JobId, ended: Timestamp) -> Result<Result<(), String>, StoreError> {
    let reading = cluster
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
    // It has been retried, and its next end makes the command due again.
    if view.finished_at != Some(ended) {
        return Ok(Ok(()));
    }
    let name = view.name.replace('\0', "");
    let (id, state, failed) = (view.id, view.state, view.tasks.failed);
    variables.0.extend(
        format!("DUNLIN_JOB_ID={id}\0DUNLIN_JOB_NAME={name}\0DUNLIN_JOB_STATE={state}\0DUNLIN_FAILED_TASKS={failed}\0")
            .bytes(),
    );
    let origin = origin.unwrap_or(Origin::Server);
    if origin == Origin::Server {
        variables
            .0
            .extend([b"DUNLIN_DIR=", cluster.settings.store.folder().as_os_str().as_encoded_bytes(), b"\0"].concat());
    }
    let mut helper = start(cluster, &origin, &view.user, job).await?;
    helper.send(&HomeHelperRequest::Notify { code, folder, umask, environment: Environment(variables) }).await?;
    Ok(verdict(&mut helper).await.unwrap_or_else(|error| Err(error.to_string())))
}
