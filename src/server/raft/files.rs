//! Files reach the other servers through the log, ahead of the commit that names them. On a single server they stay as they are.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::Replica;
use crate::messages::wire::node::{Content, Event};
use crate::messages::wire::raft::{FileChange, Record};
use crate::store::Location;

const PIECE_BYTES: u64 = 2 << 20;

/// A temporary file with a client's upload. Dropping it deletes the file on another thread, since that can block.
pub struct IncomingFile(Option<NamedTempFile>);

impl IncomingFile {
    pub fn new(file: NamedTempFile) -> Self {
        Self(Some(file))
    }

    pub fn get(&self) -> &NamedTempFile {
        self.0.as_ref().expect("the file is there until this is consumed")
    }

    fn into_inner(mut self) -> NamedTempFile {
        self.0.take().expect("the file is there until this is consumed")
    }
}

impl Drop for IncomingFile {
    fn drop(&mut self) {
        if let (Some(file), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(|| drop(file));
        }
    }
}

impl Replica {
    async fn change_files(&self, change: FileChange) -> io::Result<()> {
        self.write(&Record::Files(change)).await.map_err(io::Error::other)
    }

    fn within(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.location.folder()).unwrap_or(path).into()
    }

    /// Sends the large output of one report to the other servers. A job's chunks in that report lie side by side in its
    /// segment.
    pub async fn share_output(&self, segment: i64, events: &[Event]) -> io::Result<()> {
        let mut spans: HashMap<_, Range<u64>> = HashMap::new();
        for event in events {
            if let Event::Output(output) = event
                && let Content::Filed { position, length, .. } = output.content
            {
                spans.entry(output.key.job).or_insert(position..position).end = position + length;
            }
        }
        for (job, Range { start, end }) in spans {
            let segments = self.location.segments();
            let bytes = spawn_blocking(move || segments.read(job, segment, start, (end - start) as usize)).await??;
            self.change_files(FileChange::Output { job, segment, position: start, bytes: bytes.into() }).await?;
        }
        Ok(())
    }

    async fn share_file(&self, file: IncomingFile, path: &Path) -> io::Result<()> {
        let (upload, file) = (rand::random(), Arc::new(file));
        let measured = file.clone();
        let length = spawn_blocking(move || measured.get().as_file().metadata()).await??.len();
        for position in (0..length.max(1)).step_by(PIECE_BYTES as usize) {
            let (file, mut bytes) = (file.clone(), vec![0; PIECE_BYTES.min(length - position) as usize]);
            let bytes =
                spawn_blocking(move || file.get().as_file().read_exact_at(&mut bytes, position).map(|()| bytes))
                    .await??;
            self.change_files(FileChange::Piece { upload, position, bytes: bytes.into() }).await?;
        }
        drop(file);
        let _turn = self.file_turn.lock().await;
        self.change_files(FileChange::Keep { upload, length, path: self.within(path) }).await
    }
}

/// Adds and removes the files beside the store, on every server of the cluster.
#[derive(Clone)]
pub struct StoreFiles {
    pub location: Location,
    /// None for a single server.
    pub replica: Option<Arc<Replica>>,
}

impl StoreFiles {
    /// Keeps an upload at `path`. With `is_by_content` the name is a hash, so a file that is there already will do.
    pub async fn keep_staged(&self, file: IncomingFile, path: PathBuf, is_by_content: bool) -> io::Result<()> {
        let staged = self.location.staged();
        match &self.replica {
            // The file is always shared, since its being here does not show that the other servers have it.
            Some(replica) => replica.share_file(file, &path).await,
            None => {
                spawn_blocking(move || {
                    if is_by_content && path.exists() { Ok(()) } else { staged.keep(file.into_inner(), &path) }
                })
                .await?
            }
        }
    }

    /// Runs `removing`, which gives the paths that it has removed on this server, and then removes those on the other
    /// servers too.
    pub async fn remove_everywhere<T, E: From<io::Error>>(
        &self,
        removing: impl Future<Output = Result<(T, Vec<PathBuf>), E>>,
    ) -> Result<T, E> {
        let Some(replica) = &self.replica else { return Ok(removing.await?.0) };
        let _turn = replica.file_turn.lock().await;
        let (result, paths) = removing.await?;
        if !paths.is_empty() {
            replica.change_files(FileChange::Remove(paths.iter().map(|path| replica.within(path)).collect())).await?;
        }
        Ok(result)
    }
}
