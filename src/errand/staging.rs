//! A task's files, on their way into its scratch folder and out of it.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};

use super::TRIES;
use crate::client::{Client, ClientError, archive};
use crate::messages::client::Request;
use crate::model::ids::{AttemptKey, Digest, JobId};
use crate::model::staging::{StagedIn, StagedOut};
use crate::net::parcel;

pub async fn bring_in(
    mut client: Client,
    job: JobId,
    cache: &Path,
    scratch: &Path,
    items: Vec<StagedIn>,
) -> anyhow::Result<()> {
    for StagedIn { name, digest, source } in items {
        let bringing = async {
            let file = cached(&mut client, job, cache, digest).await?;
            anyhow::Ok(archive::unpack_file(&file, &scratch.join(name.as_os_str()))?)
        };
        bringing.await.with_context(|| source.to_string())?;
    }
    Ok(())
}

/// Of the tasks that need an archive at the same time, one fetches it and the others wait.
async fn cached(client: &mut Client, job: JobId, cache: &Path, digest: Digest) -> anyhow::Result<File> {
    let path = cache.join(digest.hex());
    if !path.exists() {
        let turn = File::create(path.with_extension("lock"))?;
        turn.lock()?;
        if !path.exists() {
            client.persist(TRIES, async |client| download(client, job, digest, path.clone()).await).await?;
        }
    }
    let file = File::open(path)?;
    // What has gone unused for longest is removed first.
    file.set_modified(SystemTime::now())?;
    Ok(file)
}

async fn download(client: &mut Client, job: JobId, digest: Digest, path: PathBuf) -> Result<(), ClientError> {
    let mut connection = client.begin(&Request::Staged(job, digest)).await?;
    let receiving = parcel::receive(&mut connection, move |unpacker| {
        // It needs no sync, since an Agent starts with an empty cache.
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        unpacker.drain(|block| file.write_all(block))?;
        file.persist(path).map(drop).map_err(io::Error::from)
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
