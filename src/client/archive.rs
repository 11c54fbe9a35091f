//! Staged files as a tar archive. Each item's entries begin with its number, and only whoever unpacks says where that leads.
//!
//! Links are followed when packing, and never made when unpacking, so nothing in an archive can lead out of its targets.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use tar::{Archive, Builder, Entry, EntryType, Header};

use crate::model::staging::beneath;
use crate::net::parcel::BLOCK_BYTES;

/// Beyond this many, syncing the whole file system is quicker, although that writes other users' files too.
const SYNCED_ONE_BY_ONE: usize = 64;

fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// The same content gives the same bytes: times and owners are left out.
pub fn pack<'a>(items: impl IntoIterator<Item = (usize, &'a Path)>, sink: impl Write) -> io::Result<()> {
    let mut archive = Builder::new(sink);
    for (number, path) in items {
        append(&mut archive, path, number.to_string().as_ref(), &mut Vec::new())?;
    }
    archive.finish()
}

/// `above` identifies the folders on the way to it.
fn append(archive: &mut Builder<impl Write>, path: &Path, name: &Path, above: &mut Vec<(u64, u64)>) -> io::Result<()> {
    let found = path.metadata().map_err(about(path))?;
    let mut header = Header::new_gnu();
    header.set_mode(found.mode() & 0o777);
    header.set_size(if found.is_file() { found.len() } else { 0 });
    if found.is_file() {
        let mut file = File::open(path).map_err(about(path))?.take(found.len());
        archive.append_data(
            &mut header,
            name,
            BufReader::with_capacity(BLOCK_BYTES.min(found.len() as usize), &mut file),
        )?;
        let now = file.get_ref().metadata()?;
        let is_same = file.limit() == 0 && now.len() == found.len();
        return if is_same { Ok(()) } else { Err(about(path)(io::Error::other("it changed while it was being read"))) };
    }
    if !found.is_dir() || above.contains(&(found.dev(), found.ino())) {
        let cause =
            if found.is_dir() { "it is a link to a folder that it is in" } else { "it is neither a file nor a folder" };
        return Err(about(path)(io::Error::other(cause)));
    }
    header.set_entry_type(EntryType::Directory);
    archive.append_data(&mut header, name, io::empty())?;
    let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut entries: Vec<_> = entries.map_err(about(path))?;
    entries.sort_unstable();
    above.push((found.dev(), found.ino()));
    entries.iter().try_for_each(|entry| append(archive, &path.join(entry), &name.join(entry), above))?;
    above.pop();
    Ok(())
}

/// From a file, whose contents the kernel can then copy, or share, by itself.
pub fn unpack_file(file: &File, target: &Path) -> io::Result<()> {
    for entry in Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let (mut from, end) = (entry.raw_file_position(), entry.raw_file_position() + entry.size());
        Place::of(&entry, &[target.into()])?.fill(|copy| {
            while let left @ 1.. = (end - from) as usize {
                if rustix::fs::copy_file_range(file, Some(&mut from), &*copy, None, left)? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Returns the paths that it has written.
pub fn unpack(source: impl Read, targets: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let mut written = Vec::new();
    for entry in Archive::new(source).entries()? {
        let entry = entry?;
        let (place, size) = (Place::of(&entry, targets)?, entry.size());
        let mut contents = BufReader::with_capacity(BLOCK_BYTES.min(size as usize), entry);
        place.fill(|copy| match io::copy(&mut contents, copy)? {
            copied if copied < size => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        })?;
        written.push(place.path());
    }
    Ok(written)
}

/// With the folders that they are in, up to the present one.
pub fn sync(paths: &[PathBuf]) -> io::Result<()> {
    let all: BTreeSet<&Path> = paths.iter().flat_map(|path| path.ancestors()).collect();
    let (mut systems, is_many) = (BTreeSet::new(), all.len() > SYNCED_ONE_BY_ONE);
    all.into_iter().map(|path| Path::new(".").join(path)).try_for_each(|path| match is_many {
        true if systems.insert(path.metadata()?.dev()) => Ok(rustix::fs::syncfs(File::open(path)?)?),
        true => Ok(()),
        false => File::open(path)?.sync_all(),
    })
}

/// Where an entry goes.
struct Place {
    /// The user has named it, so links on the way to it are theirs to follow.
    target: PathBuf,
    within: PathBuf,
    /// None for a folder.
    mode: Option<Mode>,
}

impl Place {
    fn of(entry: &Entry<impl Read>, targets: &[PathBuf]) -> io::Result<Self> {
        let (name, header) = (entry.path()?, entry.header());
        let known = || {
            let name = beneath(&name)?;
            let mut parts = name.components();
            let target = targets.get(parts.next()?.as_os_str().to_str()?.parse::<usize>().ok()?)?.clone();
            let mode = match header.entry_type() {
                EntryType::Regular => Some(Mode::from_bits_truncate(header.mode().ok()? & 0o777)),
                EntryType::Directory => None,
                _ => return None,
            };
            Some(Self { target, within: parts.as_path().into(), mode })
        };
        known()
            .ok_or_else(|| io::Error::other(format!("the archive has '{}', which was not asked for", name.display())))
    }

    fn path(&self) -> PathBuf {
        self.target.iter().chain(&self.within).collect()
    }

    /// A file replaces whatever has its name only once it is whole.
    fn fill(&self, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let path = self.path();
        let filling = || {
            let Some(mode) = self.mode else { return enter(&self.target, &self.within).map(drop) };
            let folder = match self.within.parent() {
                Some(within) => enter(&self.target, within)?,
                None => enter(self.target.parent().unwrap_or(&self.target), Path::new(""))?,
            };
            let unfinished = format!(".dunlin-{:016x}", rand::random::<u64>());
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let written = write(&mut rustix::fs::openat(&folder, &unfinished, flags, mode)?.into()).and_then(|()| {
                Ok(rustix::fs::renameat(&folder, &unfinished, &folder, path.file_name().unwrap_or_default())?)
            });
            written.inspect_err(|_| _ = rustix::fs::unlinkat(&folder, &unfinished, AtFlags::empty()))
        };
        filling().map_err(about(&path))
    }
}

/// Makes the folders on the way. No link is followed below `target`.
fn enter(target: &Path, within: &Path) -> io::Result<OwnedFd> {
    let (target, flags) = (Path::new(".").join(target), OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
    fs::create_dir_all(target.components().collect::<PathBuf>())?;
    within.iter().try_fold(rustix::fs::open(&target, flags, Mode::empty())?, |folder, name| {
        match rustix::fs::mkdirat(&folder, name, Mode::from_bits_truncate(0o777)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        rustix::fs::openat(&folder, name, flags | OFlags::NOFOLLOW, Mode::empty()).map_err(|errno| match errno {
            Errno::NOTDIR | Errno::LOOP => {
                io::Error::other(format!("{} is a link or a file, not a folder", name.display()))
            }
            other => other.into(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entry_leads_out_of_its_target() {
        let entries = [
            ("0/../../escaped", EntryType::Regular),
            ("/0/escaped", EntryType::Regular),
            ("1/escaped", EntryType::Regular),
            ("0/link/escaped", EntryType::Regular),
            ("0/new-link", EntryType::Symlink),
            ("0/new-link", EntryType::Link),
        ];
        for (name, kind) in entries {
            let root = tempfile::tempdir().unwrap();
            let target = root.path().join("in/target");
            fs::create_dir_all(&target).unwrap();
            std::os::unix::fs::symlink(root.path(), target.join("link")).unwrap();
            let (mut archive, mut header) = (Builder::new(Vec::new()), Header::new_old());
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o644);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
            assert!(
                unpack(&archive.into_inner().unwrap()[..], std::slice::from_ref(&target)).is_err(),
                "{name}"
            );
            assert_eq!([root.path(), &target].map(|folder| folder.read_dir().unwrap().count()), [1, 1], "{name}");
        }
    }
}
