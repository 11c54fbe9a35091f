//! The store and its files as a whole, for a server that is new or far behind.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use openraft::SnapshotMeta;
use openraft::type_config::alias::SnapshotMetaOf;
use rusqlite::backup::{Backup, StepResult};
use rusqlite::{Connection, OpenFlags};
use tempfile::TempDir;

use super::files::{self, UPLOADS};
use super::machine::read_applied;
use crate::messages::wire::raft::Servers;
use crate::store::disk::unless_gone;
use crate::store::location::DATABASE;
use crate::store::{Location, Reader, Result};

const FOLDERS: [&str; 4] = [UPLOADS, "output", "staged/in", "staged/out"];
const COPIES: &str = "images";

pub enum Image {
    Live(Location),
    Copied(TempDir),
}

/// From `root`. A folder that goes meanwhile is empty.
pub fn files_in(root: &Path, folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in unless_gone(root.join(folder).read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>))? {
        let path = folder.join(entry.file_name());
        found.extend(if entry.path().is_dir() { files_in(root, &path)? } else { vec![path] });
    }
    Ok(found)
}

fn kept_files(root: &Path) -> io::Result<Vec<PathBuf>> {
    FOLDERS
        .iter()
        .map(|folder| files_in(root, folder.as_ref()))
        .collect::<io::Result<Vec<_>>>()
        .map(|files| files.concat())
}

/// Of files, by their paths within the cluster's folder.
pub type Hashes = HashMap<PathBuf, [u8; 32]>;

pub fn hash_of(file: &Path) -> io::Result<[u8; 32]> {
    Ok(blake3::Hasher::new().update_reader(File::open(file)?)?.finalize().into())
}

/// Links each file that the cluster keeps into `copy`. One that goes meanwhile is left out.
fn link_all(root: &Path, copy: &Path) -> io::Result<()> {
    for folder in FOLDERS {
        for file in files_in(root, folder.as_ref())? {
            let link = copy.join(&file);
            link.parent().map(fs::create_dir_all).transpose()?;
            unless_gone(fs::hard_link(root.join(&file), link))?;
        }
    }
    Ok(())
}

/// The same, and says what they hold.
pub fn link_files(root: &Path, copy: &Path) -> io::Result<Hashes> {
    link_all(root, copy)?;
    kept_files(copy)?.into_iter().map(|file| hash_of(&copy.join(&file)).map(|hash| (file, hash))).collect()
}

impl Image {
    /// Only at start-up.
    pub fn remove_leftovers(location: &Location) -> io::Result<()> {
        files::remove(&location.folder().join(COPIES))
    }

    pub fn new_folder(location: &Location) -> io::Result<TempDir> {
        let copies = location.folder().join(COPIES);
        fs::create_dir_all(&copies).and_then(|()| TempDir::new_in(copies))
    }

    /// One committed state of the store, and links to the files. Those may be ahead of it, which the log puts right.
    pub fn into_folder(self) -> Result<TempDir> {
        let location = match self {
            Self::Copied(folder) => return Ok(folder),
            Self::Live(location) => location,
        };
        let (copy, root) = (Self::new_folder(&location)?, location.folder());
        let handle = File::open(copy.path())?;
        Reader::open(&location)?.connection.execute("VACUUM INTO ?", [Location::short_path(&handle)])?;
        link_all(root, copy.path())?;
        Ok(copy)
    }

    /// How far the store in such a folder has come.
    pub fn meta_of(folder: &Path) -> Result<SnapshotMetaOf<Servers>> {
        let handle = File::open(folder)?;
        let (last_log_id, last_membership) =
            read_applied(&Location::connect_to(&handle, DATABASE, OpenFlags::SQLITE_OPEN_READ_ONLY)?)?;
        Ok(SnapshotMeta { last_log_id, last_membership })
    }

    /// New files come before the commit, and old ones go after it, so a crash leaves either store whole.
    pub(super) fn install(self, location: &Location, store: &mut Connection) -> Result<()> {
        let (copy, root) = (self.into_folder()?, location.folder());
        let (handle, files) = (File::open(copy.path())?, HashSet::<PathBuf>::from_iter(kept_files(copy.path())?));
        let source = Location::connect_to(&handle, DATABASE, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let format = |db: &Connection| db.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
        if format(&source)? != format(store)? {
            return Err(io::Error::other("the leader's store has another format; install its version of dunlin").into());
        }
        rustix::fs::syncfs(&handle).map_err(io::Error::from)?;
        files.iter().try_for_each(|file| files::move_in(root, &copy.path().join(file), &root.join(file)))?;
        if Backup::new(&source, store)?.step(-1)? != StepResult::Done {
            return Err(io::Error::other("the store is busy").into());
        }
        File::open(location.log())?.sync_data()?;
        Ok(kept_files(root)?
            .iter()
            .filter(|file| !files.contains(*file))
            .try_for_each(|file| files::remove(&root.join(file)))?)
    }
}
