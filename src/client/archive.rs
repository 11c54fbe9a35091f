//! Staged files as a tar archive. Each item's entries begin with its number, and only whoever unpacks says where that leads.
//!
//! Links are followed when packing, and never made when unpacking, so nothing in an archive can lead out of its targets.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use tar::{Archive, Builder, Entry, EntryType, Header};

use crate::model::staging::beneath;
use crate::net::blob_stream::BLOCK_BYTES;

/// Beyond this many, syncing the whole file system is quicker, although that writes other users' files too.
const SYNCED_ONE_BY_ONE: usize = 64;
/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

const BLOCKED_BY_LINK: io::ErrorKind = io::ErrorKind::AlreadyExists;

fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// To the nanosecond, since tools such as `make` and `samtools` compare the times of files. The header has no field for the
/// fraction, so that goes where GNU tar has the time of the last change of status.
fn set_modified(header: &mut Header, metadata: &Metadata) {
    header.set_mtime(metadata.mtime().max(1) as u64);
    header.as_gnu_mut().into_iter().for_each(|header| header.set_ctime(metadata.mtime_nsec() as u64));
}

/// The files of an archive without times get one that differs from that of the task's first write.
fn modified(header: &Header) -> Option<SystemTime> {
    let nanoseconds = header.as_gnu().and_then(|header| header.ctime().ok()).unwrap_or(0).min(999_999_999);
    match header.mtime().unwrap_or(0) {
        0 => SystemTime::now().checked_sub(Duration::from_secs(2)),
        seconds => SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds as u32)),
    }
}

/// The same files give the same bytes: owners are left out.
struct Packing<W: Write, F> {
    archive: Builder<W>,
    /// Whether to leave this file, or this folder's own entry, out.
    omits: F,
    /// Identifies the folders on the way to the present entry.
    above: Vec<(u64, u64)>,
    /// None if the first such thing is to end it.
    troubles: Option<Vec<io::Error>>,
    keeps_times: bool,
}

pub fn pack(paths: &[PathBuf], keeps_times: bool, sink: impl Write) -> io::Result<()> {
    let mut packing = Packing {
        archive: Builder::new(sink),
        omits: |_: &Path, _: &Metadata| false,
        above: Vec::new(),
        troubles: None,
        keeps_times,
    };
    paths.iter().enumerate().try_for_each(|(number, path)| packing.append(path, number.to_string().as_ref()))?;
    packing.archive.finish()
}

/// Each item has its name in the archive. Goes on past what cannot be packed, and returns why it could not.
pub fn salvage(
    items: &[(PathBuf, PathBuf)],
    omits: impl Fn(&Path, &Metadata) -> bool,
    sink: impl Write,
) -> io::Result<Vec<io::Error>> {
    let mut packing = Packing {
        archive: Builder::new(sink),
        omits,
        above: Vec::new(),
        troubles: Some(Vec::new()),
        keeps_times: true,
    };
    items.iter().try_for_each(|(name, path)| packing.append(path, name))?;
    packing.archive.finish().map(|()| packing.troubles.unwrap_or_default())
}

/// Whether a link at this place below a named path leads to another place below it, as `latest -> step-100` does. Among
/// results such a link stays a link. Any other is followed.
fn stays_within(place: &Path, destination: &Path) -> bool {
    let ups = destination.components().take_while(|part| *part == Component::ParentDir).count();
    let goes_down = |part: Component| matches!(part, Component::Normal(_) | Component::CurDir);
    ups < place.components().count() && destination.components().skip(ups).all(goes_down)
}

enum Found {
    File(File),
    Folder(Vec<OsString>),
}

impl<W: Write, F: Fn(&Path, &Metadata) -> bool> Packing<W, F> {
    fn look_at(&self, path: &Path) -> io::Result<(Metadata, Found)> {
        let refuse = |cause: &str| Err(io::Error::other(cause));
        match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_symlink() => refuse("it is a broken link"),
            Ok(found) if found.is_file() => Ok((found, Found::File(File::open(path)?))),
            Ok(found) if !found.is_dir() => refuse("it is neither a file nor a folder"),
            Ok(found) if self.above.contains(&(found.dev(), found.ino())) => {
                refuse("it is a link to a folder that it is in")
            }
            found => {
                let mut names = path.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
                names.sort_unstable();
                Ok((found?, Found::Folder(names)))
            }
        }
    }

    fn note(&mut self, path: &Path, trouble: io::Error) -> io::Result<()> {
        let Some(troubles) = &mut self.troubles else { return Err(about(path)(trouble)) };
        troubles.push(about(path)(trouble));
        Ok(())
    }

    fn append(&mut self, path: &Path, name: &Path) -> io::Result<()> {
        let (metadata, found) = match self.look_at(path) {
            Ok(seen) => seen,
            Err(trouble) => return self.note(path, trouble),
        };
        if self.troubles.is_some()
            && let Ok(destination) = path.read_link()
            && stays_within(name.iter().skip(1).collect::<PathBuf>().as_path(), &destination)
        {
            let mut header = Header::new_gnu();
            header.set_entry_type(EntryType::Symlink);
            header.set_mode(0o777);
            header.set_size(0);
            return self.archive.append_link(&mut header, name, destination);
        }
        let (mut header, is_omitted, length) = (Header::new_gnu(), (self.omits)(path, &metadata), metadata.len());
        header.set_mode(metadata.mode() & 0o777);
        match found {
            Found::File(_) if is_omitted => Ok(()),
            Found::File(file) => {
                header.set_size(length);
                if self.keeps_times {
                    set_modified(&mut header, &metadata);
                }
                // The header has promised that length.
                let contents = (&file).chain(io::repeat(0)).take(length);
                self.archive.append_data(
                    &mut header,
                    name,
                    BufReader::with_capacity(BLOCK_BYTES.min(length as usize), contents),
                )?;
                let is_same = file.metadata()?.len() == length;
                if is_same { Ok(()) } else { self.note(path, io::Error::other("it changed while it was being read")) }
            }
            Found::Folder(entries) => {
                header.set_size(0);
                header.set_entry_type(EntryType::Directory);
                set_modified(&mut header, &metadata);
                if !is_omitted {
                    self.archive.append_data(&mut header, name, io::empty())?;
                }
                self.above.push((metadata.dev(), metadata.ino()));
                entries.iter().try_for_each(|entry| self.append(&path.join(entry), &name.join(entry)))?;
                self.above.pop();
                Ok(())
            }
        }
    }
}

/// What has been unpacked so far.
#[derive(Default)]
struct Unpacked {
    written: Vec<PathBuf>,
    folders: Vec<Place>,
    /// The first entry that a link was in the way of. The others are unpacked all the same.
    blocked: Option<io::Error>,
}

impl Unpacked {
    fn add(&mut self, place: Place, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        match place.fill(write) {
            Err(error) if error.kind() == BLOCKED_BY_LINK => drop(self.blocked.get_or_insert(error)),
            Err(error) => return Err(error),
            // Its folder is synced in its place.
            Ok(()) if place.link.is_some() => {}
            Ok(()) => {
                self.written.push(place.path());
                self.folders.extend(Some(place).filter(|place| place.is_folder));
            }
        }
        Ok(())
    }

    /// A folder gets its time last, since each file that is made in it changes that. Only its owner can set it.
    fn finish(self) -> io::Result<Vec<PathBuf>> {
        for folder in &self.folders {
            let _ = folder.modified.map(|time| File::open(Path::new(".").join(folder.path()))?.set_modified(time));
        }
        self.blocked.map_or(Ok(self.written), Err)
    }
}

/// From a file, whose contents the kernel can then copy, or share, by itself. Returns the paths that it has written.
pub fn unpack_file(file: &File, target: &Path) -> io::Result<Vec<PathBuf>> {
    let mut unpacked = Unpacked::default();
    for entry in Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let (mut from, end) = (entry.raw_file_position(), entry.raw_file_position() + entry.size());
        unpacked.add(Place::of(&entry, &[target.into()])?, |copy| {
            while let left @ 1.. = (end - from) as usize {
                if rustix::fs::copy_file_range(file, Some(&mut from), &*copy, None, left)? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(())
        })?;
    }
    unpacked.finish()
}

/// Returns the paths that it has written.
pub fn unpack(source: impl Read, targets: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let mut unpacked = Unpacked::default();
    for entry in Archive::new(source).entries()? {
        let entry = entry?;
        let (place, size) = (Place::of(&entry, targets)?, entry.size());
        let mut contents = BufReader::with_capacity(BLOCK_BYTES.min(size as usize), entry);
        unpacked.add(place, |copy| match io::copy(&mut contents, copy)? {
            copied if copied < size => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        })?;
    }
    unpacked.finish()
}

/// With the folders that they are in, up to the present one.
pub fn sync(paths: &[PathBuf]) -> io::Result<()> {
    let behind_links: Vec<PathBuf> =
        paths.iter().filter(|path| path.is_symlink()).map(|path| follow_links(path)).collect::<io::Result<_>>()?;
    let mut all: BTreeSet<&Path> = paths.iter().flat_map(|path| path.ancestors()).collect();
    all.extend(behind_links.iter().filter_map(|path| path.parent()));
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
    is_folder: bool,
    /// Where it leads, if it is a link.
    link: Option<PathBuf>,
    /// The umask applies to it.
    mode: Mode,
    modified: Option<SystemTime>,
}

impl Place {
    fn of(entry: &Entry<impl Read>, targets: &[PathBuf]) -> io::Result<Self> {
        let (name, header) = (entry.path()?, entry.header());
        let known = || {
            let name = beneath(&name)?;
            let mut parts = name.components();
            let target = targets.get(parts.next()?.as_os_str().to_str()?.parse::<usize>().ok()?)?.clone();
            let (kind, mode) = (header.entry_type(), Mode::from_bits_truncate(header.mode().ok()? & 0o777));
            let link = entry.link_name().ok()?.filter(|to| kind.is_symlink() && stays_within(parts.as_path(), to));
            (kind.is_dir() || kind.is_file() || link.is_some()).then(|| Self {
                link: link.map(Into::into),
                target,
                within: parts.as_path().into(),
                is_folder: kind.is_dir(),
                mode,
                modified: modified(header),
            })
        };
        known()
            .ok_or_else(|| io::Error::other(format!("the archive has '{}', which was not asked for", name.display())))
    }

    fn path(&self) -> PathBuf {
        self.target.iter().chain(&self.within).collect()
    }

    /// A file replaces the one of its name only once it is whole. It never replaces a link.
    fn fill(&self, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let path = self.path();
        let filling = || {
            let (folder, path) = match self.within.parent() {
                Some(within) => (enter(&self.target, within)?, path.clone()),
                None => {
                    let real = follow_links(&self.target)?;
                    (enter(real.parent().unwrap_or(&real), Path::new(""))?, real)
                }
            };
            let name = path.file_name().unwrap_or_default();
            if self.is_folder {
                // Whatever is in the way shows on entering it.
                let _ = rustix::fs::mkdirat(&folder, name, self.mode | Mode::RWXU);
                return enter(&self.target, &self.within).map(drop);
            }
            let unfinished = format!(".dunlin-{:016x}", rand::random::<u64>());
            let replace = || {
                let renamed = rustix::fs::renameat(&folder, &unfinished, &folder, name);
                renamed.inspect_err(|_| _ = rustix::fs::unlinkat(&folder, &unfinished, AtFlags::empty()))
            };
            // A link that an earlier attempt has sent back moves on, as it has in the task.
            if let Some(destination) = &self.link
                && path.read_link().ok().is_none_or(|old| stays_within(&self.within, &old))
            {
                rustix::fs::symlinkat(destination, &folder, &unfinished)?;
                return replace().map_err(|errno| io::Error::new(BLOCKED_BY_LINK, errno));
            }
            let mode = match rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(old) if FileType::from_raw_mode(old.st_mode) == FileType::Symlink => {
                    return Err(io::Error::new(
                        BLOCKED_BY_LINK,
                        "it is a link, which is neither followed nor replaced below the path that was named",
                    ));
                }
                // A private file stays private.
                Ok(old) => self.mode & (Mode::from_bits_truncate(old.st_mode) | Mode::RWXU),
                Err(_) => self.mode,
            };
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::openat(&folder, &unfinished, flags, mode)?);
            let written = write(&mut file).and_then(|()| {
                self.modified.map(|time| file.set_modified(time)).transpose()?;
                Ok(replace()?)
            });
            written.inspect_err(|_| _ = rustix::fs::unlinkat(&folder, &unfinished, AtFlags::empty()))
        };
        filling().map_err(about(&path))
    }
}

/// Where a write to this path would go, even if nothing is there yet. It must not be a device or a pipe.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        match path.read_link() {
            Ok(next) => path = path.parent().unwrap_or(&path).join(next),
            Err(_) if path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) => {
                return Err(io::Error::other(format!("{} is neither a file nor a folder", path.display())));
            }
            Err(_) => return Ok(path),
        }
    }
    Err(Errno::LOOP.into())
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
                io::Error::new(BLOCKED_BY_LINK, format!("{} is a link or a file, not a folder", name.display()))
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
            assert!(unpack(&archive.into_inner().unwrap()[..], std::slice::from_ref(&target)).is_err(), "{name}");
            assert_eq!([root.path(), &target].map(|folder| folder.read_dir().unwrap().count()), [1, 1], "{name}");
        }
    }
}
