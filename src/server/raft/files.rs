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
use crate::server::cluster::Cluster;

const PIECE_BYTES: u64 = 2 << 20;

impl Replica {
    async fn change_files(&self, change: FileChange) -> io::Result<()> {
        self.write(&Record::Files(change)).await.map_err(io::Error::other)
    }

    fn within(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.location.folder()).unwrap_or(path).into()
    }

    /// Of one report, whose chunks for a job lie side by side.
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

    async fn share_file(&self, file: NamedTempFile, path: &Path) -> io::Result<()> {
        let (upload, length, file) = (rand::random(), file.as_file().metadata()?.len(), Arc::new(file));
        for position in (0..length.max(1)).step_by(PIECE_BYTES as usize) {
            let (file, mut bytes) = (file.clone(), vec![0; PIECE_BYTES.min(length - position) as usize]);
            let bytes =
                spawn_blocking(move || file.as_file().read_exact_at(&mut bytes, position).map(|()| bytes)).await??;
            self.change_files(FileChange::Piece { upload, position, bytes: bytes.into() }).await?;
        }
        spawn_blocking(|| drop(file));
        let _turn = self.file_turn.lock().await;
        self.change_files(FileChange::Keep { upload, length, path: self.within(path) }).await
    }
}

impl Cluster {
    /// `is_by_content` says that a file of that name is as good.
    pub async fn keep_staged(&self, file: NamedTempFile, path: PathBuf, is_by_content: bool) -> io::Result<()> {
        let staged = self.settings.store.staged();
        match &self.replica {
            // That this server has it does not show that the others do.
            Some(replica) => replica.share_file(file, &path).await,
            None => {
                spawn_blocking(move || if is_by_content && path.exists() { Ok(()) } else { staged.keep(file, &path) })
                    .await?
            }
        }
    }

    /// `removing` gives the paths that it has removed here, which then go on the other servers too.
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
