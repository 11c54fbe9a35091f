//! Sending files ahead of a submit, and taking results back.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::{Client, ClientError, archive};
use crate::messages::wire::client::Request;
use crate::messages::wire::helper::ResultHeader;
use crate::model::ids::Digest;
use crate::model::staging::beneath;
use crate::model::target::Target;
use crate::model::text::OsText;
use crate::net::blob_stream::{self, BLOCK_BYTES, BlobStreamError};
use crate::net::connection::Connection;

struct Hashing<W>(W, blake3::Hasher);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|written| _ = self.1.update(&bytes[..*written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Client {
    pub fn stream_error(&self, error: BlobStreamError) -> ClientError {
        match error {
            BlobStreamError::Connection(error) => self.cut_off(&error.to_string()),
            BlobStreamError::Failed(cause) => ClientError::invalid(cause),
        }
    }

    /// Fills in their digests.
    pub(super) async fn send_files(&mut self, request: &mut Request) -> Result<(), ClientError> {
        let specs = match request {
            Request::Submit { submission, .. } => vec![&mut submission.spec],
            Request::Flow { flow, .. } => flow.steps.iter_mut().map(|step| &mut step.spec).collect(),
            _ => Vec::new(),
        };
        let mut sent: HashMap<OsText, Digest> = HashMap::new();
        for item in specs.into_iter().flat_map(|spec| &mut spec.stage_in) {
            item.digest = match sent.get(&item.source) {
                Some(digest) => *digest,
                None => self.send_file(item.source.as_os_str().into(), item.modified.is_none()).await?,
            };
            sent.insert(item.source.clone(), item.digest);
        }
        Ok(())
    }

    async fn send_file(&mut self, path: PathBuf, keeps_times: bool) -> Result<Digest, ClientError> {
        let mut connection = self.begin(&Request::StageIn).await?;
        let sending = async {
            let packing = blob_stream::send(&mut connection, move |packer| {
                // The hash is quickest on long stretches.
                let mut sink = BufWriter::with_capacity(BLOCK_BYTES, Hashing(packer, blake3::Hasher::new()));
                archive::pack(&[path], keeps_times, &mut sink)?;
                sink.flush().map(|()| Digest(sink.get_ref().1.finalize().into()))
            });
            let digest = packing.await?;
            connection.send(&digest).await?;
            Ok(digest)
        };
        let digest = sending.await.map_err(|error| self.stream_error(error))?;
        self.finish(connection).await.map(|()| digest)
    }

    /// Into the present folder: the results that the server still has. Returns how many tasks they were of.
    pub async fn fetch(&mut self, targets: Vec<Target>) -> Result<u64, ClientError> {
        let mut connection = self.begin(&Request::Results(targets)).await?;
        let count = take_results(&mut connection).await.map_err(|error| self.stream_error(error))?;
        self.finish(connection).await.map(|()| count)
    }
}

/// Into the present folder, until no more come.
pub async fn take_results(connection: &mut Connection) -> Result<u64, BlobStreamError> {
    let mut count = 0;
    while let Some(ResultHeader { task, targets }) = connection.receive::<Option<ResultHeader>>().await?.flatten() {
        let receiving = blob_stream::receive(connection, move |unpacker| {
            let targets: Option<Vec<PathBuf>> =
                targets.iter().map(|target| beneath(Path::new(target.as_os_str()))).collect();
            archive::sync(&archive::unpack(
                unpacker,
                &targets.ok_or(io::Error::other("its results lead out of this folder"))?,
            )?)
        });
        receiving.await.map_err(|error| match error {
            BlobStreamError::Failed(cause) => BlobStreamError::Failed(format!("task {task}: {cause}")),
            other => other,
        })?;
        count += 1;
    }
    Ok(count)
}
