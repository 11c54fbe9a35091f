//! What the server has done as a job's owner on the host that the job came from: its `--on-end` command, and the delivery of
//! its results. Its logs and the transfer of its inputs go the same way.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::UnixStream;
use tokio::sync::{Semaphore, oneshot};

use super::raft::files::StoreFiles;
use super::readers::Readers;
use crate::actors::mailbox::Mailbox;
use crate::exec::{context, home};
use crate::messages::queue::{QueueRequest, ToQueue};
use crate::messages::wire::hello::Secret;
use crate::messages::wire::helper::{HomeHelperRequest, ResultHeader};
use crate::messages::wire::raft::FOUNDER;
use crate::model::ids::{Digest, JobId};
use crate::model::locked;
use crate::model::policy::ROOT;
use crate::model::spec::JobSpec;
use crate::model::staging::Origin;
use crate::model::text::OsText;
use crate::net::blob_stream::{self, BlobStreamError};
use crate::net::connection::{Connection, Stream};
use crate::store;

const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(15);
const TRANSFERS_AT_ONCE_PER_USER: usize = 8;
pub const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct UserHelpers {
    queue: Mailbox<ToQueue>,
    readers: Readers,
    files: StoreFiles,
    /// Whether the server serves every user, so that a helper must change to its job's owner.
    shared: bool,
    /// The helpers that login nodes have been asked to start, by the digest of their ticket.
    expected: Mutex<HashMap<Digest, oneshot::Sender<Connection>>>,
    homes: Mutex<HashMap<(Origin, String), Arc<Home>>>,
    /// The jobs whose `--on-end` command is running, or whose logs are being kept.
    pub notifying: Mutex<HashSet<JobId>>,
}

/// What the helpers of one user on one host share.
pub struct Home {
    pub sending: Arc<Semaphore>,
    /// The helper that writes their logs, and when it was last used.
    pub log_writer: tokio::sync::Mutex<Option<(Connection, Instant)>>,
}

impl UserHelpers {
    pub fn new(queue: Mailbox<ToQueue>, readers: Readers, files: StoreFiles, shared: bool) -> Self {
        let (expected, homes, notifying) = Default::default();
        Self { queue, readers, files, shared, expected, homes, notifying }
    }

    pub fn at_home(&self, origin: &Origin, user: &str) -> Arc<Home> {
        let fresh = || {
            Arc::new(Home { sending: Arc::new(Semaphore::new(TRANSFERS_AT_ONCE_PER_USER)), log_writer: None.into() })
        };
        locked(&self.homes).entry((origin.clone(), user.into())).or_insert_with(fresh).clone()
    }

    pub fn arrive(&self, ticket: Secret, connection: Connection) {
        locked(&self.expected).remove(&ticket.digest()).map(|waiter| waiter.send(connection));
    }

    /// Starts a helper as `user` on the host that the job came from, and gives the connection to it.
    pub async fn start(&self, origin: &Origin, user: &str, job: JobId) -> io::Result<Connection> {
        let environment = self.readers.read(move |store| store.environment(job)).await.map_err(io::Error::other)?;
        let group = environment.as_ref().and_then(context::group).map(String::from);
        let Origin::LoginNode(node) = origin else {
            let changes_user = self.shared && (user != ROOT || group.is_some());
            let socket = home::start_helper(changes_user.then(|| (user.to_owned(), group))).await?;
            return Ok(Connection::new(Stream::Unix(UnixStream::from_std(socket)?)));
        };
        let (ticket, (waiter, arrival)) = (Secret::generate(), oneshot::channel());
        locked(&self.expected).insert(ticket.digest(), waiter);
        let (name, user) = (node.clone(), user.to_owned());
        let connection = match self
            .queue
            .request(|reply| QueueRequest::StartHelper { node: name, user, group, ticket, reply })
            .await
        {
            Some(true) => tokio::time::timeout(ARRIVAL_TIMEOUT, arrival).await.ok().and_then(Result::ok),
            _ => None,
        };
        locked(&self.expected).remove(&ticket.digest());
        connection.ok_or_else(|| io::Error::other(format!("{node} does not answer")))
    }

    /// Delivers a task's results into the folder that the job was submitted from, if the server can get there.
    pub async fn deliver(&self, job: JobId, index: u32, user: &str, spec: &JobSpec) -> Result<(), BlobStreamError> {
        // A job from before the cluster grew was submitted on the founder's host.
        let is_elsewhere = self.files.replica.as_ref().is_some_and(|replica| replica.identity.id != FOUNDER);
        let Some(origin) = spec.origin.as_ref().filter(|origin| !(is_elsewhere && **origin == Origin::Server)) else {
            return Ok(());
        };
        let mut helper = self.start(origin, user, job).await?;
        helper.send(&HomeHelperRequest::Deliver { folder: spec.cwd.clone(), umask: spec.umask }).await?;
        answer_of(&mut helper).await?.map_err(BlobStreamError::Failed)?;
        self.hand_over(&mut helper, job, index).await
    }

    /// Sends a task's results to `receiver`, unless someone else has fetched them meanwhile. The server's copy is
    /// removed once the receiver has them on disk.
    pub async fn hand_over(&self, receiver: &mut Connection, job: JobId, index: u32) -> Result<(), BlobStreamError> {
        let path = self.files.location.staged().result(job, index);
        let Some(file) = send_archive(receiver, format!("{job}.{index}"), path.clone()).await? else { return Ok(()) };
        let removing = async {
            let removed = tokio::task::spawn_blocking(move || store::staged::remove_if_same(path, &file)).await??;
            io::Result::Ok(((), Vec::from_iter(removed)))
        };
        self.files.remove_everywhere(removing).await.map_err(|error| BlobStreamError::Failed(error.to_string()))
    }
}

pub async fn answer_of(helper: &mut Connection) -> io::Result<Result<(), String>> {
    helper.receive().await?.ok_or_else(|| io::Error::other("the helper ended without a word"))
}

/// Sends a stored archive, whose first line lists its targets, and returns the open file. Gives None and sends nothing
/// if there is no such file.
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
