//! Staged files on the server: archives on their way to tasks, named by owner and content, and results on their way back.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use tempfile::NamedTempFile;

use super::apply::execute;
use super::disk::{sync_names, unless_gone};
use super::{Reader, Result};
use crate::model::ids::{Digest, JobId};
use crate::model::spec::JobDefinition;

#[derive(Debug, Clone)]
pub struct Staged(pub(super) PathBuf);

/// The digest is the client's word, so each user's archives are kept apart.
pub fn input_name(user: &str, digest: Digest) -> String {
    format!("{}-{}", owner_tag(user), digest.hex())
}

fn owner_tag(user: &str) -> String {
    Digest::of(user.as_bytes()).hex()[..32].into()
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    match folder.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect(),
    }
}

impl Staged {
    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn input(&self, name: &str) -> PathBuf {
        self.0.join("in").join(name)
    }

    pub fn inputs(&self) -> io::Result<Vec<String>> {
        names_in(&self.0.join("in"))
    }

    pub fn results_of(&self, job: JobId) -> PathBuf {
        self.0.join("out").join(job.to_string())
    }

    pub fn result(&self, job: JobId, index: u32) -> PathBuf {
        self.results_of(job).join(index.to_string())
    }

    /// What the task's last interrupted attempt has handed in, in the form of its results.
    pub fn checkpoint(&self, job: JobId, index: u32) -> PathBuf {
        self.result(job, index).with_extension("checkpoint")
    }

    /// A second name for a file from `begin`, which can be kept in another place.
    pub fn duplicate(&self, file: &NamedTempFile) -> io::Result<NamedTempFile> {
        let link = |path: &Path| fs::hard_link(file.path(), path).and_then(|()| File::open(path));
        tempfile::Builder::new().make_in(self.arriving(), link)
    }

    /// The indices of the job's tasks whose results are here, in order.
    pub fn results(&self, job: JobId) -> io::Result<Vec<u32>> {
        let mut indices: Vec<u32> =
            names_in(&self.results_of(job))?.iter().filter_map(|name| name.parse().ok()).collect();
        indices.sort_unstable();
        Ok(indices)
    }

    pub fn remove_results(&self, job: JobId) -> io::Result<()> {
        unless_gone(fs::remove_dir_all(self.results_of(job)))
    }

    /// What the user's archives take, on their way to tasks.
    pub fn input_bytes_of(&self, user: &str) -> io::Result<u64> {
        let tag = owner_tag(user);
        let own = self.inputs()?.into_iter().filter(|name| name.starts_with(&tag));
        Ok(own.filter_map(|name| self.input(&name).metadata().ok()).map(|file| file.len()).sum())
    }

    fn arriving(&self) -> PathBuf {
        self.0.join("arriving")
    }

    /// Only at start-up.
    pub fn remove_unfinished(&self) {
        let _ = fs::remove_dir_all(self.arriving());
    }

    pub fn begin(&self) -> io::Result<NamedTempFile> {
        fs::create_dir_all(self.arriving())?;
        NamedTempFile::new_in(self.arriving())
    }

    /// When this returns, it is on disk.
    pub fn keep(&self, file: NamedTempFile, path: &Path) -> io::Result<()> {
        file.as_file().sync_data()?;
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        file.persist(path)?;
        sync_names(self.0.parent().unwrap_or(&self.0), path)
    }
}

/// To be called with each span that is added to a large file. The disk then works meanwhile, and is never left with so much to
/// write that the store's next commit would wait behind it.
#[allow(unsafe_code)]
pub fn start_writing_out(file: &File, added: Range<u64>) -> io::Result<()> {
    const STRETCH: u64 = 4 << 20;
    const BEHIND: u64 = 4;
    let done = added.end / STRETCH;
    // SAFETY: it touches no memory.
    let sync = |stretch: u64, flags| match unsafe {
        libc::sync_file_range(file.as_raw_fd(), (stretch * STRETCH) as _, STRETCH as _, flags)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    if done > added.start / STRETCH {
        sync(done - 1, libc::SYNC_FILE_RANGE_WRITE)?;
        done.checked_sub(BEHIND).map(|old| sync(old, libc::SYNC_FILE_RANGE_WAIT_BEFORE)).transpose()?;
    }
    Ok(())
}

/// Returns the path if there was such a file.
pub fn remove(path: PathBuf) -> io::Result<Option<PathBuf>> {
    unless_gone(fs::remove_file(&path).map(|()| Some(path)))
}

/// A later attempt may have put its results in that place.
pub fn remove_if_same(path: PathBuf, file: &File) -> io::Result<Option<PathBuf>> {
    let inode = file.metadata()?.ino();
    if path.metadata().is_ok_and(|found| found.ino() == inode) {
        fs::remove_file(&path).map(|()| Some(path))
    } else {
        Ok(None)
    }
}

pub(super) fn write(db: &Connection, job: &JobDefinition) -> Result<usize> {
    let write =
        |digest| execute(db, "INSERT OR IGNORE INTO staged VALUES (?, ?)", (input_name(&job.owner, digest), job.id));
    job.spec.stage_in.iter().map(|item| write(item.digest)).sum()
}

impl Reader {
    /// Whether a job has yet to run with it, or could be retried.
    pub fn needs_staged(&self, name: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM staged CROSS JOIN job_records ON id = job
                   WHERE file = ? AND (finished_at IS NULL OR failed + cancelled > 0)";
        Ok(self.first(sql, [name], |_| Ok(()))?.is_some())
    }
}
