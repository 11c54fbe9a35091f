//! A task's files, on their way into its scratch folder and out of it.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};

use super::TRIES;
use crate::client::{Client, ClientError, archive};
use crate::messages::client::Request;
use crate::model::ids::{AttemptKey, JobId};
use crate::model::staging::{StagedIn, StagedOut};
use crate::net::parcel::{self, BLOCK_BYTES};
use tempfile::NamedTempFile;

pub async fn bring_in(
    mut client: Client,
    job: JobId,
    cache: &Path,
    scratch: &Path,
    items: Vec<StagedIn>,
) -> anyhow::Result<()> {
    for StagedIn { name, digest, source } in items {
        let (cached, target) = (cache.join(digest.hex()), scratch.join(name.as_os_str()));
        bring(&mut client, &Request::Staged(job, digest), &cached, &target).await.with_context(|| source.to_string())?;
    }
    Ok(())
}

/// Of the tasks that need an archive at the same time, one fetches it and the others wait.
async fn bring(client: &mut Client, request: &Request, cached: &Path, target: &Path) -> anyhow::Result<()> {
    let file = match File::open(cached) {
        Ok(file) => file,
        Err(_) => {
            let turn = File::create(cached.with_extension("lock"))?;
            turn.lock()?;
            match File::open(cached) {
                Ok(file) => file,
                Err(_) => return Ok(client.persist(TRIES, async |client| download(client, request, cached.into(), target.into()).await).await?),
            }
        }
    };
    // What has gone unused for longest is removed first.
    file.set_modified(SystemTime::now())?;
    Ok(archive::unpack_file(&file, target)?)
}

/// Writes to the second whatever is read from the first.
struct Tee<R, W>(R, W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.write_all(&buffer[..length]).map(|()| length)
    }
}

/// Unpacks it on the way. The cache needs no sync, since an Agent starts with an empty one.
async fn download(client: &mut Client, request: &Request, cached: PathBuf, target: PathBuf) -> Result<(), ClientError> {
    let mut connection = client.begin(request).await?;
    let receiving = parcel::receive(&mut connection, move |unpacker| {
        let mut tee = Tee(unpacker, BufWriter::with_capacity(BLOCK_BYTES / 2, NamedTempFile::new_in(cached.parent().unwrap_or(&cached))?));
        archive::unpack(&mut tee, &[target])?;
        io::copy(&mut tee, &mut io::sink())?;
        tee.1.into_inner()?.persist(cached).map(drop).map_err(io::Error::from)
    });
    receiving.await.map_err(|error| client.parcel_error(error))?;
    client.finish(connection).await
}

pub async fn hand_in(
    mut client: Client,
    key: AttemptKey,
    scratch: &Path,
    items: Vec<StagedOut>,
    all_required: bool,
) -> anyhow::Result<()> {
    std::env::set_current_dir(scratch)?;
    let paths = items.iter().map(|item| Path::new(".").join(item.name.as_os_str()).components().collect::<PathBuf>());
    let (found, missing): (Vec<_>, Vec<_>) = paths.enumerate().partition(|(_, path)| path.exists());
    let send = async |client: &mut Client| {
        let (mut connection, found) = (client.begin(&Request::StageOut(key)).await?, found.clone());
        let sending = parcel::send(&mut connection, move |packer| {
            archive::pack(found.iter().map(|(at, path)| (*at, &**path)), packer)
        });
        sending.await.map_err(|error| client.parcel_error(error))?;
        client.finish(connection).await
    };
    if !found.is_empty() {
        client.persist(TRIES, send).await?;
    }
    if let Some((at, _)) = missing.first().filter(|_| all_required) {
        bail!("the task left no {} in its scratch folder", items[*at].name);
    }
    Ok(())
}
