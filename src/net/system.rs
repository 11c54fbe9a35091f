//! Where every user of a host finds a cluster that root runs there.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::UnixListener;

use super::folder::Folder;
use super::lock::Lock;
use super::unix;

/// If this folder exists, the host belongs to a cluster, even while that is down.
const CONFIGURATION: &str = "/etc/dunlin";
/// A link to the folder of the daemon that last served this host. While that folder exists, the host belongs to a
/// cluster too.
const LAST_SERVED: &str = "/var/lib/dunlin-shared";

fn named_runtime() -> Option<PathBuf> {
    std::env::var_os("DUNLIN_RUN_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

fn runtime() -> Folder {
    Folder(named_runtime().unwrap_or("/run/dunlin".into()))
}

fn last_served() -> PathBuf {
    named_runtime().map_or(LAST_SERVED.into(), |folder| folder.join("last-served"))
}

/// The system-wide socket, if this host has one or is meant to.
pub fn socket() -> Option<PathBuf> {
    let is_configured = named_runtime().is_none() && Path::new(CONFIGURATION).exists();
    // The folder may lie where this user cannot look.
    let was_served = last_served().is_symlink() && last_served().try_exists().unwrap_or(true);
    let socket = runtime().socket();
    (is_configured || was_served || unix::is_served(&socket)).then_some(socket)
}

fn note_served(daemon: &Folder) -> io::Result<()> {
    let link = last_served();
    if link.read_link().ok().as_ref() != Some(&daemon.0) {
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(&daemon.0, link)?;
    }
    Ok(())
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Lets other users reach the entries of this folder whose names they know, without listing it.
pub fn make_passable(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // A restored backup may have looser modes, which only the folder's own has covered so far.
    for entry in folder.read_dir()? {
        let (path, metadata) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
        let is_kept = metadata.is_file() || (metadata.is_dir() && path.ends_with("output"));
        if is_kept && metadata.permissions().mode() & 0o077 != 0 {
            set_mode(&path, metadata.permissions().mode() & 0o700)?;
        }
    }
    set_mode(folder, folder.metadata()?.permissions().mode() | 0o011)
}

/// Listens on a socket that anyone may connect to. What they may do is decided by who they are.
pub fn listen_for_all(path: &Path) -> io::Result<UnixListener> {
    let listener = unix::listen(path)?;
    set_mode(path, 0o666).map(|()| listener)
}

fn open_runtime() -> io::Result<Folder> {
    let folder = runtime();
    folder.create()?;
    set_mode(&folder.0, 0o755).map(|()| folder)
}

/// A folder that tasks can reach even if the node's own lies in root's home. It goes when this is dropped.
pub struct Public(pub Folder);

impl Public {
    pub fn create(name: &str) -> io::Result<Self> {
        let folder = Folder(open_runtime()?.0.join(name));
        make_passable(&folder.0).map(|()| Self(folder))
    }
}

impl Drop for Public {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0.0);
    }
}

/// The system-wide socket is this daemon's until this is dropped.
pub struct Claim {
    socket: PathBuf,
    _lock: Lock,
}

/// Claims the system-wide socket. The first of root's daemons on a host gets it.
pub fn claim(daemon: &Folder) -> Option<(Claim, UnixListener)> {
    let try_claim = || {
        let folder = open_runtime()?;
        let Some(lock) = Lock::acquire(&folder.lock(), Duration::ZERO)? else { return Ok(None) };
        let listener = listen_for_all(&folder.socket())?;
        if let Err(error) = note_served(daemon) {
            tracing::warn!(%error, "make the folder {CONFIGURATION}, so that users are told when this daemon is down");
        }
        io::Result::Ok(Some((Claim { socket: folder.socket(), _lock: lock }, listener)))
    };
    let (claimed, socket) = (try_claim(), runtime().socket());
    match &claimed {
        Ok(Some(_)) => tracing::info!(socket = %socket.display(), "serving this host's users"),
        Ok(None) => tracing::info!(socket = %socket.display(), "another daemon serves this host's users"),
        Err(error) => {
            tracing::warn!(socket = %socket.display(), %error, "users of this host will need DUNLIN_DIR or a token")
        }
    }
    claimed.ok()?
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket);
    }
}
