//! The lock that a daemon holds on its folder. The file names its holder, for `down` and for other hosts.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::model::ids::Digest;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub pid: i32,
    pub host: String,
    pub boot: String,
    /// Whether the holder was started by `dunlin up`.
    pub background: bool,
}

impl Holder {
    pub fn this_process(background: bool) -> Self {
        Self {
            pid: rustix::process::getpid().as_raw_pid(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned(),
            background,
        }
    }

    /// The last holder, unless it stopped cleanly.
    pub fn recorded(path: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(path).ok()?).ok()
    }

    /// The holder, if the lock is held now.
    pub fn current(path: &Path) -> Option<Self> {
        let held = matches!(File::open(path).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock));
        Self::recorded(path).filter(|_| held)
    }

    /// Whether the holder still runs. The lock does not show that, since an Agent's lock outlasts it while its runners
    /// end their tasks. A process that has died has no `exe`.
    pub fn is_alive(&self) -> bool {
        std::fs::read_link(format!("/proc/{}/exe", self.pid)).is_ok()
    }

    /// Whether the holder is on another host. That takes both another name and another boot, since a reboot keeps the
    /// name and a container keeps the boot.
    pub fn is_elsewhere(&self) -> bool {
        let here = Self::this_process(false);
        self.host != here.host && self.boot != here.boot
    }
}

pub struct Lock(File);

impl Lock {
    /// Takes the lock. Gives None if it is still held after `patience`, which covers a holder that has been killed but
    /// is not yet gone.
    pub fn acquire(path: &Path, patience: Duration) -> io::Result<Option<Self>> {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let deadline = Instant::now() + patience;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Self(file))),
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return Ok(None),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    pub fn record(&self, note: &impl Serialize) -> io::Result<()> {
        let text = serde_json::to_vec(note)?;
        self.0.write_all_at(&text, 0)?;
        self.0.set_len(text.len() as u64)
    }

    /// An id that is the same for whoever holds this very lock, and differs for a copy of the file or after a reboot.
    pub fn id(&self) -> io::Result<Digest> {
        let file = self.0.metadata()?;
        Ok(Digest::of(format!("{} {} {}", Holder::this_process(false).boot, file.dev(), file.ino()).as_bytes()))
    }

    /// A copy of the lock for a child process. The lock lasts until every copy is closed.
    pub fn share(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub fn wait_for_release(path: &Path) -> io::Result<()> {
        File::open(path)?.lock_shared()
    }
}

/// What a daemon leaves in its lock file when it stops cleanly.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Stopped {
    pub interrupted_tasks: usize,
}

impl Stopped {
    pub fn recorded(path: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(path).ok()?).ok()
    }
}
