//! A task's files, on their way into its scratch folder and out of it. That folder is the present one.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use tempfile::NamedTempFile;

use super::TRIES;
use crate::client::{Client, ClientError, archive};
use crate::exec::task_dir;
use crate::messages::wire::client::Request;
use crate::messages::wire::helper::ResultHeader;
use crate::model::ids::{AttemptKey, JobId};
use crate::model::staging::{Ending, StageOutMode, StagedIn, StagedOut, beneath};
use crate::model::text::OsText;
use crate::net::blob_stream::{self, BLOCK_BYTES};

const ROOM_CHECKED_EVERY: usize = 64 << 20;

/// A value that differs once a file has been changed or replaced. For a folder, only its existence counts.
type Stamp = Option<(u64, i64, i64, i64, i64)>;

fn stamp(found: &Metadata) -> Stamp {
    found.is_file().then(|| (found.ino(), found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec()))
}

fn here(name: &OsText) -> PathBuf {
    Path::new(".").join(name.as_os_str()).components().collect()
}

pub async fn bring_in(
    mut client: Client,
    job: JobId,
    cache: &Path,
    manifest: Option<PathBuf>,
    items: Vec<StagedIn>,
) -> anyhow::Result<()> {
    let mut returnable = Vec::new();
    for StagedIn { name, digest, source, in_place, modified } in items {
        let (request, cached) = (Request::Staged(job, digest), cache.join(digest.hex()));
        let written = bring(&mut client, &request, &cached, &here(&name)).await.with_context(|| source.to_string())?;
        if let Some(nanoseconds) = modified {
            File::open(here(&name))?.set_modified(SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds))?;
        }
        returnable.extend(written.into_iter().filter(|_| in_place));
    }
    Ok(manifest.map_or(Ok(()), |manifest| write_manifest(&manifest, returnable))?)
}

pub async fn transfer(
    mut client: Client,
    key: AttemptKey,
    manifest: &Path,
    names: Vec<OsText>,
    program: Option<OsText>,
) -> anyhow::Result<()> {
    let fetch = async |client: &mut Client| {
        let (mut connection, targets) =
            (client.begin(&Request::Inputs(key)).await?, Vec::from_iter(names.iter().map(here)));
        let received = blob_stream::receive(&mut connection, move |unpacker| archive::unpack(unpacker, &targets)).await;
        let written = received.map_err(|error| client.stream_error(error))?;
        client.finish(connection).await.map(|()| written)
    };
    let written = if names.is_empty() { Vec::new() } else { client.persist(TRIES, fetch).await? };
    program.map(|name| std::fs::set_permissions(here(&name), PermissionsExt::from_mode(0o700))).transpose()?;
    Ok(write_manifest(manifest, written)?)
}

/// Puts what an interrupted attempt has handed in back where that attempt had it.
pub async fn restore(mut client: Client, key: AttemptKey, items: &[StagedOut]) -> anyhow::Result<()> {
    // A target is the name in the scratch folder, in some jobs beneath a folder of the task's own.
    let name_of = |(target, item): (&OsText, &StagedOut)| {
        let depth = |text: &OsText| Path::new(text.as_os_str()).components().count();
        let name: PathBuf =
            Path::new(target.as_os_str()).components().skip(depth(&item.target) - depth(&item.name)).collect();
        Some(here(&beneath(&name)?.into()))
    };
    let fetch = async |client: &mut Client| {
        let mut connection = client.begin(&Request::Checkpoint(key)).await?;
        let receiving = async {
            let Some(ResultHeader { targets, .. }) = connection.receive::<Option<ResultHeader>>().await?.flatten()
            else {
                return Ok(());
            };
            let names: Vec<PathBuf> = targets.iter().zip(items).map_while(name_of).collect();
            blob_stream::receive(&mut connection, move |unpacker| archive::unpack(unpacker, &names).map(drop)).await
        };
        receiving.await.map_err(|error| client.stream_error(error))?;
        client.finish(connection).await
    };
    client.persist(TRIES, fetch).await.context("the checkpoint of an earlier attempt")
}

/// Lists the files that were staged in. Sent back unchanged, they would undo whatever their owner has done to them
/// since the submit.
fn write_manifest(manifest: &Path, paths: Vec<PathBuf>) -> io::Result<()> {
    let entry = |path: PathBuf| Ok((stamp(&path.metadata()?), OsText::from(path)));
    std::fs::write(manifest, serde_json::to_vec(&paths.into_iter().map(entry).collect::<io::Result<Vec<_>>>()?)?)
}

fn read_manifest(manifest: PathBuf) -> io::Result<HashMap<PathBuf, Stamp>> {
    let entries: Vec<(Stamp, OsText)> = serde_json::from_reader(BufReader::new(File::open(manifest)?))?;
    Ok(entries.into_iter().map(|(stamp, path)| (path.as_os_str().into(), stamp)).collect())
}

/// Unpacks one archive from the cache or the server. If several tasks need it at once, one fetches it and the others
/// wait.
async fn bring(client: &mut Client, request: &Request, cached: &Path, target: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let turn = File::create(cached.with_extension("lock"))?;
    turn.lock()?;
    // The task's own copy needs as much room again.
    let has_room = |file: &File| {
        file.metadata().is_ok_and(|found| task_dir::has_room_for_cache(cached.parent().unwrap_or(cached), found.len()))
    };
    let Some(file) = File::open(cached).ok().filter(has_room) else {
        let _ = std::fs::remove_file(cached);
        return Ok(client
            .persist(TRIES, async |client| download(client, request, cached.into(), target.into()).await)
            .await?);
    };
    drop(turn);
    // This marks the file as used, since the cache first removes what has gone unused for longest.
    file.set_modified(SystemTime::now())?;
    Ok(archive::unpack_file(&file, target)?)
}

/// Copies whatever is read into a new file of the cache, for as long as the disk has room to spare.
struct Tee<R> {
    source: R,
    copy: Option<BufWriter<NamedTempFile>>,
    /// The bytes that were copied since the free space was last checked.
    copied: usize,
}

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.copied += length;
        self.copy.take_if(|copy| copy.write_all(&buffer[..length]).is_err());
        if self.copied >= ROOM_CHECKED_EVERY {
            self.copied = 0;
            self.copy.take_if(|copy| !task_dir::has_room_for_cache(copy.get_ref().path(), 0));
        }
        Ok(length)
    }
}

/// Downloads an archive into the cache, and unpacks it on the way. The cache needs no sync, since an Agent starts with
/// an empty one.
async fn download(
    client: &mut Client,
    request: &Request,
    cached: PathBuf,
    target: PathBuf,
) -> Result<Vec<PathBuf>, ClientError> {
    let mut connection = client.begin(request).await?;
    let receiving = blob_stream::receive(&mut connection, move |unpacker| {
        let cache = cached.parent().unwrap_or(&cached);
        let copy = task_dir::has_room_for_cache(cache, 0).then(|| NamedTempFile::new_in(cache).ok()).flatten();
        let mut tee =
            Tee { source: unpacker, copy: copy.map(|copy| BufWriter::with_capacity(BLOCK_BYTES / 2, copy)), copied: 0 };
        let written = archive::unpack(&mut tee, &[target])?;
        io::copy(&mut tee, &mut io::sink())?;
        // The agent may have removed it meanwhile to make room, which only costs the next task a download.
        let _ = tee.copy.and_then(|copy| copy.into_inner().ok()).map(|copy| copy.persist(&cached));
        Ok(written)
    });
    let written = receiving.await.map_err(|error| client.stream_error(error))?;
    client.finish(connection).await.map(|()| written)
}

/// Sends a task's results to the server. It sends all that it can before it reports what it could not.
pub async fn hand_in(
    mut client: Client,
    key: AttemptKey,
    items: Vec<StagedOut>,
    manifest: Option<PathBuf>,
    ending: Ending,
) -> anyhow::Result<()> {
    let all_required = ending == Ending::Success;
    let (mut found, mut missing) = (Vec::new(), None);
    for (number, item) in items.iter().enumerate().filter(|(_, item)| all_required || !item.only_on_success) {
        let (name, path) = (PathBuf::from(number.to_string()), here(&item.name));
        match item.mode {
            StageOutMode::LooseFiles => {
                let entries = path.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
                let is_loose = |file: &&OsString| {
                    path.join(file).is_file() && items.iter().all(|item| item.name.as_os_str() != *file)
                };
                found.extend(entries.iter().filter(is_loose).map(|file| (name.join(file), path.join(file))));
            }
            _ if path.exists() => found.push((name, path)),
            StageOutMode::Required => missing = missing.or(Some(&item.name)),
            StageOutMode::IfThere => {}
        }
    }
    let mut unchanged = manifest.map(read_manifest).transpose()?.unwrap_or_default();
    // What goes into a folder of the task's own replaces nothing.
    for item in items.iter().filter(|item| item.name != item.target && item.mode != StageOutMode::LooseFiles) {
        unchanged.retain(|path, _| !path.starts_with(here(&item.name)));
    }
    let unchanged = Arc::new(unchanged);
    let send = async |client: &mut Client| {
        let (mut connection, found, unchanged) =
            (client.begin(&Request::StageOut(key, ending)).await?, found.clone(), unchanged.clone());
        let omits = move |path: &Path, found: &Metadata| unchanged.get(path) == Some(&stamp(found));
        let sending = blob_stream::send(&mut connection, move |packer| archive::salvage(&found, omits, packer));
        let troubles = sending.await.map_err(|error| client.stream_error(error))?;
        client.finish(connection).await.map(|()| troubles)
    };
    let troubles = if found.is_empty() { Vec::new() } else { client.persist(TRIES, send).await? };
    if let Some(name) = missing.filter(|_| all_required) {
        bail!("the task left no {name} in its scratch folder");
    }
    match &troubles[..] {
        [] => Ok(()),
        [only] => bail!("all came back but {only}"),
        [first, others @ ..] => bail!("all came back but {} files, such as {first}", others.len() + 1),
    }
}
