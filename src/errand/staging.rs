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
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use tempfile::NamedTempFile;

use super::TRIES;
use crate::client::{Client, ClientError, archive};
use crate::messages::client::Request;
use crate::model::ids::{AttemptKey, JobId};
use crate::model::staging::{Haul, StagedIn, StagedOut};
use crate::model::text::OsText;
use crate::net::parcel::{self, BLOCK_BYTES};

/// Differs once a file has been changed or replaced. Of a folder only its being there counts.
type Stamp = Option<(u64, i64, i64, i64)>;

fn stamp(found: &Metadata) -> Stamp {
    found.is_file().then(|| (found.ino(), found.mtime(), found.ctime(), found.ctime_nsec()))
}

fn here(name: &OsText) -> PathBuf {
    Path::new(".").join(name.as_os_str()).components().collect()
}

pub async fn bring_in(
    mut client: Client,
    job: JobId,
    cache: &Path,
    ledger: Option<PathBuf>,
    items: Vec<StagedIn>,
) -> anyhow::Result<()> {
    let mut returnable = Vec::new();
    for StagedIn { name, digest, source, in_place } in items {
        let (request, cached) = (Request::Staged(job, digest), cache.join(digest.hex()));
        let written = bring(&mut client, &request, &cached, &here(&name)).await.with_context(|| source.to_string())?;
        returnable.extend(written.into_iter().filter(|_| in_place));
    }
    Ok(ledger.map_or(Ok(()), |ledger| write_ledger(&ledger, returnable))?)
}

pub async fn transfer(
    mut client: Client,
    key: AttemptKey,
    ledger: &Path,
    names: Vec<OsText>,
    program: Option<OsText>,
) -> anyhow::Result<()> {
    let fetch = async |client: &mut Client| {
        let (mut connection, targets) =
            (client.begin(&Request::Inputs(key)).await?, Vec::from_iter(names.iter().map(here)));
        let received = parcel::receive(&mut connection, move |unpacker| archive::unpack(unpacker, &targets)).await;
        let written = received.map_err(|error| client.parcel_error(error))?;
        client.finish(connection).await.map(|()| written)
    };
    let written = if names.is_empty() { Vec::new() } else { client.persist(TRIES, fetch).await? };
    program.map(|name| std::fs::set_permissions(here(&name), PermissionsExt::from_mode(0o700))).transpose()?;
    Ok(write_ledger(ledger, written)?)
}

/// Sent back unchanged, these would undo whatever their owner has done to them since the submit.
fn write_ledger(ledger: &Path, paths: Vec<PathBuf>) -> io::Result<()> {
    // The clock of files is coarse, so a change in the next instant would not show otherwise.
    let earlier = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(Duration::from_secs(2));
    let earlier = Timespec { tv_sec: earlier.as_secs() as i64, tv_nsec: 0 };
    let entry = |path: PathBuf| {
        rustix::fs::utimensat(
            CWD,
            &path,
            &Timestamps { last_access: earlier, last_modification: earlier },
            AtFlags::empty(),
        )?;
        Ok((stamp(&path.metadata()?), OsText::from(path)))
    };
    std::fs::write(ledger, serde_json::to_vec(&paths.into_iter().map(entry).collect::<io::Result<Vec<_>>>()?)?)
}

fn read_ledger(ledger: PathBuf) -> io::Result<HashMap<PathBuf, Stamp>> {
    let entries: Vec<(Stamp, OsText)> = serde_json::from_reader(BufReader::new(File::open(ledger)?))?;
    Ok(entries.into_iter().map(|(stamp, path)| (path.as_os_str().into(), stamp)).collect())
}

/// Of the tasks that need an archive at the same time, one fetches it and the others wait.
async fn bring(client: &mut Client, request: &Request, cached: &Path, target: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let turn = File::create(cached.with_extension("lock"))?;
    turn.lock()?;
    let Ok(file) = File::open(cached) else {
        return Ok(client
            .persist(TRIES, async |client| download(client, request, cached.into(), target.into()).await)
            .await?);
    };
    drop(turn);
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
async fn download(
    client: &mut Client,
    request: &Request,
    cached: PathBuf,
    target: PathBuf,
) -> Result<Vec<PathBuf>, ClientError> {
    let mut connection = client.begin(request).await?;
    let receiving = parcel::receive(&mut connection, move |unpacker| {
        let copy = NamedTempFile::new_in(cached.parent().unwrap_or(&cached))?;
        let mut tee = Tee(unpacker, BufWriter::with_capacity(BLOCK_BYTES / 2, copy));
        let written = archive::unpack(&mut tee, &[target])?;
        io::copy(&mut tee, &mut io::sink())?;
        tee.1.into_inner()?.persist(cached)?;
        Ok(written)
    });
    let written = receiving.await.map_err(|error| client.parcel_error(error))?;
    client.finish(connection).await.map(|()| written)
}

/// Sends all that it can before it complains of the rest.
pub async fn hand_in(
    mut client: Client,
    key: AttemptKey,
    items: Vec<StagedOut>,
    ledger: Option<PathBuf>,
    all_required: bool,
) -> anyhow::Result<()> {
    let (mut found, mut missing) = (Vec::new(), None);
    for (number, item) in items.iter().enumerate().filter(|(_, item)| all_required || !item.only_on_success) {
        let (name, path) = (PathBuf::from(number.to_string()), here(&item.name));
        match item.haul {
            Haul::LooseFiles => {
                let entries = path.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
                let is_loose = |file: &&OsString| {
                    path.join(file).is_file() && items.iter().all(|item| item.name.as_os_str() != *file)
                };
                found.extend(entries.iter().filter(is_loose).map(|file| (name.join(file), path.join(file))));
            }
            _ if path.exists() => found.push((name, path)),
            Haul::Required => missing = missing.or(Some(&item.name)),
            Haul::IfThere => {}
        }
    }
    let mut unchanged = ledger.map(read_ledger).transpose()?.unwrap_or_default();
    // What goes into a folder of the task's own replaces nothing.
    for item in items.iter().filter(|item| item.name != item.target && item.haul != Haul::LooseFiles) {
        unchanged.retain(|path, _| !path.starts_with(here(&item.name)));
    }
    let unchanged = Arc::new(unchanged);
    let send = async |client: &mut Client| {
        let (mut connection, found, unchanged) =
            (client.begin(&Request::StageOut(key)).await?, found.clone(), unchanged.clone());
        let omits = move |path: &Path, found: &Metadata| unchanged.get(path) == Some(&stamp(found));
        let sending = parcel::send(&mut connection, move |packer| archive::salvage(&found, omits, packer));
        let troubles = sending.await.map_err(|error| client.parcel_error(error))?;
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
