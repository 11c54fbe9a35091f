//! The log's changes to files. Each is on disk when it returns, and can be done again over files that are ahead of it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::messages::wire::raft::FileChange;
use crate::store::Location;
use crate::store::disk::{sync_names, unless_gone};

/// Staged files gather here. It is copied before the folder that they move to, so that a copy misses none.
pub(super) const UPLOADS: &str = "uploads";

pub(super) fn apply(location: &Location, change: FileChange) -> io::Result<()> {
    let root = location.folder();
    let partial = |upload: u64| root.join(UPLOADS).join(upload.to_string());
    let length_of = |upload| partial(upload).metadata().map(|file| file.len()).ok();
    match change {
        FileChange::Output { job, segment, position, bytes } => {
            write(root, &location.segments().path(job, segment), position, &bytes)
        }
        // Its beginning has moved on, so the whole file is in its place already.
        FileChange::Piece { upload, position, .. } if length_of(upload).unwrap_or(0) < position => Ok(()),
        FileChange::Piece { upload, position, bytes } => write(root, &partial(upload), position, &bytes),
        FileChange::Keep { upload, length, .. } if length_of(upload) != Some(length) => Ok(()),
        FileChange::Keep { upload, path, .. } => move_in(root, &partial(upload), &root.join(path)),
        FileChange::Remove(paths) => paths.iter().try_for_each(|path| remove(&root.join(path))),
    }
}

/// They end with the leader that was taking them.
pub(super) fn drop_uploads(location: &Location) -> io::Result<()> {
    remove(&location.folder().join(UPLOADS))
}

fn write(root: &Path, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()> {
    let is_new = !path.exists();
    fs::create_dir_all(path.parent().unwrap_or(root))?;
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all_at(bytes, position).and_then(|()| file.sync_data())?;
    if is_new { sync_names(root, path) } else { Ok(()) }
}

pub(super) fn move_in(root: &Path, from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(root))?;
    fs::rename(from, to).and_then(|()| sync_names(root, to))
}

pub(super) fn remove(path: &Path) -> io::Result<()> {
    unless_gone(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) })
}
