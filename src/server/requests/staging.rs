//! Staged files on their way through the server. Each transfer has a connection and a thread of its own.

use std::fs::File;
use std::io::{self, Write};

use tokio::task::spawn_blocking;

use super::resolve::spec_of;
use super::{Exchange, Failure, Served, refuse};
use crate::messages::queue::{QueueQuery, QueueRequest};
use crate::messages::wire::client::Reply;
use crate::messages::wire::helper::{HomeHelperRequest, ResultHeader};
use crate::model::ids::{AttemptKey, Digest, JobId};
use crate::model::spec::JobSpec;
use crate::model::staging::Ending;
use crate::model::target::Target;
use crate::model::text::OsText;
use crate::net::blob_stream::{self, BlobStreamError};
use crate::server::raft::files::IncomingFile;
use crate::server::staging_allowance::Allowance;
use crate::server::user_helpers;
use crate::store::staged::{self, input_name, start_writing_out};

impl From<BlobStreamError> for Failure {
    fn from(error: BlobStreamError) -> Self {
        match error {
            BlobStreamError::Connection(_) => Self::Connection,
            BlobStreamError::Failed(cause) => Self::invalid(cause),
        }
    }
}

impl Exchange {
    pub(super) async fn stage_in(&mut self) -> Served {
        let file = self.receive_file(Vec::new()).await?;
        let digest: Digest = self.connection.receive().await?.ok_or(Failure::Connection)?;
        let (name, staged) = (input_name(&self.caller.person.name, digest), self.cluster.settings.store.staged());
        self.staged.insert(digest, self.cluster.staging_gc.pin(name.clone()).await);
        self.cluster.files.keep_staged(file, staged.input(&name), true).await.map_err(unusable)
    }

    pub(super) fn check_staged(&self, spec: &JobSpec) -> Served {
        match spec.stage_in.iter().find(|item| !self.staged.contains_key(&item.digest)) {
            Some(item) => refuse!("{} was not sent", item.source),
            None => Ok(()),
        }
    }

    pub(super) async fn send_staged(&mut self, job: JobId, digest: Digest) -> Served {
        self.own_job(job, "read its files").await?;
        let path = self.cluster.settings.store.staged().input(&input_name(&self.caller.person.name, digest));
        let file = on_disk(move || File::open(path)).await?;
        self.connection.send(&Reply::Ready).await?;
        Ok(blob_stream::send(&mut self.connection, move |packer| packer.pour(file).map(drop)).await?)
    }

    /// Answers only once the results are on the server's disk, and in the submitter's folder if the server can get there.
    pub(super) async fn stage_out(&mut self, key: AttemptKey, ending: Ending) -> Served {
        let job = key.job;
        self.own_job(job, "hand in its results").await?;
        let (spec, attempt, row) = self.task_of(key).await?;
        let index = spec.array.index_at(key.position);
        // The targets come from the spec and never from the node, which must not choose where files are written.
        let results = spec.results(job, index, attempt, row.as_ref())?;
        let targets: Vec<OsText> = results.into_iter().map(|result| result.target).collect();
        let mut first_line = serde_json::to_vec(&targets).map_err(io::Error::from)?;
        first_line.push(b'\n');
        let mut file = self.receive_file(first_line).await?;
        self.current_attempt(key).await?;
        let staged = self.cluster.settings.store.staged();
        // A task that has asked to be requeued may exit before it is told to.
        let is_requeued =
            self.cluster.queue.query(|reply| QueueQuery::IsRequeued { key, reply }).await.ok_or(Failure::Connection)?;
        let checkpoint = staged.checkpoint(job, index);
        if ending == Ending::Interruption || is_requeued {
            let staged = self.cluster.settings.store.staged();
            let copy;
            (copy, file) = on_disk(move || Ok((IncomingFile::new(staged.duplicate(file.get())?), file))).await?;
            self.cluster.files.keep_staged(copy, checkpoint.clone(), false).await.map_err(unusable)?;
        }
        self.cluster.files.keep_staged(file, staged.result(job, index), false).await.map_err(unusable)?;
        // These results are newer than the checkpoint, which would undo them.
        if ending != Ending::Interruption && !is_requeued && attempt > 1 {
            let removing =
                async { io::Result::Ok(((), Vec::from_iter(spawn_blocking(|| staged::remove(checkpoint)).await??))) };
            self.cluster.files.remove_everywhere(removing).await.map_err(unusable)?;
        }
        match self.cluster.user_helpers.deliver(job, index, &self.caller.person.name, &spec).await {
            Ok(()) => Ok(()),
            Err(error) => refuse!("{error}; the server keeps the results for `dunlin fetch {job}`"),
        }
    }

    pub(super) async fn send_checkpoint(&mut self, key: AttemptKey) -> Served {
        self.own_job(key.job, "read its files").await?;
        let index = self.task_of(key).await?.0.array.index_at(key.position);
        let path = self.cluster.settings.store.staged().checkpoint(key.job, index);
        self.connection.send(&Reply::Ready).await?;
        match user_helpers::send_archive(&mut self.connection, format!("{}.{index}", key.job), path).await? {
            // Closing a file that was deleted meanwhile frees its blocks, which can take long.
            Some(sent) => drop(spawn_blocking(|| drop(sent))),
            None => self.connection.send(&None::<ResultHeader>).await?,
        }
        Ok(())
    }

    /// Streams a task's input files straight from the submitter's host. While that host is away, the connection is
    /// closed, which makes the task ask again.
    pub(super) async fn send_inputs(&mut self, key: AttemptKey) -> Served {
        self.own_job(key.job, "read its files").await?;
        let (spec, attempt, row) = self.task_of(key).await?;
        let (task_override, user) =
            (spec.task_override(key.job, attempt, row.as_ref().map(|row| &*row.0))?, &self.caller.person.name);
        let Some((task_override, origin)) = task_override.zip(spec.origin) else {
            refuse!("job {} transfers no files", key.job)
        };
        let _turn = self.cluster.user_helpers.at_home(&origin, user).sending.clone().acquire_owned().await;
        let mut helper = self.cluster.user_helpers.start(&origin, user, key.job).await?;
        helper
            .send(&HomeHelperRequest::Send(task_override.inputs.into_iter().map(|(source, _)| source.into()).collect()))
            .await?;
        user_helpers::answer_of(&mut helper).await?.map_err(Failure::invalid)?;
        let (from_helper, mut to_node) = io::pipe()?;
        self.connection.send(&Reply::Ready).await?;
        let (received, sent) = tokio::join!(
            blob_stream::receive(&mut helper, move |unpacker| unpacker.drain(|block| to_node.write_all(block))),
            blob_stream::send(&mut self.connection, move |packer| packer.pour(from_helper).map(drop)),
        );
        Ok(received.and(sent)?)
    }

    /// The task's spec, the number of its current attempt, and its row if it is part of a sweep.
    async fn task_of(&self, key: AttemptKey) -> Served<(JobSpec, u32, Option<OsText>)> {
        let attempt = self.current_attempt(key).await?;
        self.read(move |store| {
            let spec = spec_of(store, key.job)?;
            let row = store.rows(&spec, key.position..key.position + 1)?.pop().map(|(_, row)| row);
            Ok((spec, attempt, row))
        })
        .await
    }

    async fn current_attempt(&self, key: AttemptKey) -> Served<u32> {
        let attempt = self
            .cluster
            .queue
            .request(|reply| QueueRequest::Attempt { key, reply })
            .await
            .ok_or(Failure::Connection)?;
        attempt.ok_or_else(|| Failure::invalid("the task has been taken from this node".into()))
    }

    pub(super) async fn send_results(&mut self, targets: Vec<Target>) -> Served {
        let (selections, staged) = (self.resolve(targets).await?, self.cluster.settings.store.staged());
        let listing = self.read(move |store| {
            let mut tasks = Vec::new();
            for selection in selections {
                let (job, indices) =
                    (selection.job, staged.results(selection.job).map_err(crate::store::StoreError::from)?);
                let array = if indices.is_empty() { continue } else { spec_of(store, job)?.array };
                let is_selected = |index: &u32| array.position_of(*index).is_some_and(|at| selection.contains(at));
                tasks.extend(indices.into_iter().filter(is_selected).map(|index| (job, index)));
            }
            Ok(tasks)
        });
        let tasks = listing.await?;
        for jobs in tasks.chunk_by(|one, next| one.0 == next.0) {
            self.own_job(jobs[0].0, "fetch its results").await?;
        }
        self.connection.send(&Reply::Ready).await?;
        let mut handed = Ok(());
        for (job, index) in tasks {
            handed = self.cluster.user_helpers.hand_over(&mut self.connection, job, index).await;
            if handed.is_err() {
                break;
            }
        }
        self.connection.send(&None::<ResultHeader>).await?;
        Ok(handed?)
    }

    async fn receive_file(&mut self, beginning: Vec<u8>) -> Served<IncomingFile> {
        let (user, cluster) = (self.caller.person.name.clone(), self.cluster.clone());
        self.connection.send(&Reply::Ready).await?;
        let receiving = blob_stream::receive(&mut self.connection, move |unpacker| {
            let staged = cluster.settings.store.staged();
            let (mut file, mut length) = (staged.begin()?, 0);
            let mut allowance =
                Allowance::new(&cluster.staged_bytes, &cluster.settings.store, &cluster.policy(), &user);
            file.write_all(&beginning)?;
            unpacker.drain(|block| {
                let bytes = block.len() as u64;
                allowance.check(length + bytes)?;
                let _room = cluster
                    .space
                    .blocking
                    .promise_output(bytes)
                    .ok_or(io::Error::other("the server's disk is too full"))?;
                file.write_all(block)?;
                start_writing_out(file.as_file(), length..length + bytes)?;
                length += bytes;
                Ok(())
            })?;
            allowance.spend(beginning.len() as u64 + length);
            Ok(IncomingFile::new(file))
        });
        Ok(receiving.await?)
    }
}

async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Served<T> {
    let done = spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into()));
    done.map_err(unusable)
}

fn unusable(error: io::Error) -> Failure {
    Failure::unable(format!("the server cannot use its staged files: {error}"))
}
