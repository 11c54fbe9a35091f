//! Starting a helper on the host that a job came from.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use super::process::own_binary;
use crate::messages::wire::helper::HOME_HELPER;

/// Starts a helper, and returns the other end of its stdin. The helper becomes `user`, with that primary group if one
/// is given, before it reads anything.
pub async fn start_helper(user: Option<(String, Option<String>)>) -> io::Result<UnixStream> {
    // Executing reads the binary, which may lie on a network file system.
    tokio::task::spawn_blocking(|| start(user)).await?
}

fn start(user: Option<(String, Option<String>)>) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut command = own_binary();
    command
        .arg(HOME_HELPER)
        .args(user.into_iter().flat_map(|(user, group)| [user].into_iter().chain(group)))
        .env_clear()
        .current_dir("/");
    let mut child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    std::thread::Builder::new().spawn(move || child.wait())?;
    Ok(ours)
}
