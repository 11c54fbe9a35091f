//! Unix sockets at paths of any length, and who is at their other end.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tokio::net::{UnixListener, UnixStream};

/// A socket's address holds about 100 bytes, so it goes through a descriptor of the socket's folder.
fn short_address(path: &Path) -> io::Result<(OwnedFd, PathBuf)> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let folder = rustix::fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let address =
        Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(path.file_name().unwrap_or_default());
    Ok((folder, address))
}

/// Replaces a socket that is left over, so the caller must hold the folder's lock.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let (_folder, address) = short_address(path)?;
    let _ = std::fs::remove_file(path);
    UnixListener::bind(address)
}

/// Refuses a socket that another user serves: a request carries the caller's environment.
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (_folder, address) = short_address(path)?;
    let stream = UnixStream::connect(address).await?;
    match stream.peer_cred()?.uid() {
        uid if uid == 0 || uid == own_uid() => Ok(stream),
        uid => Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("it belongs to another user (uid {uid})"))),
    }
}

pub fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Whether anything listens there.
pub fn is_served(path: &Path) -> bool {
    short_address(path).and_then(|(_folder, address)| std::os::unix::net::UnixStream::connect(address)).is_ok()
}
