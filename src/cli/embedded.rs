//! The cluster that `run` starts for itself: an ordinary server and node, in a private temporary folder.

use std::os::unix::fs::PermissionsExt;
use std::process::Child;

use anyhow::Context;

use crate::daemon::launch::Launch;
use crate::net::folder::Folder;

/// Stopped and removed when dropped. If the client is killed instead, the daemons see to that themselves.
pub struct Embedded {
    daemons: Vec<Child>,
    folder: tempfile::TempDir,
}

impl Embedded {
    pub fn start() -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new().prefix("dunlin-").permissions(PermissionsExt::from_mode(0o700)).tempdir();
        let mut cluster = Self { daemons: Vec::new(), folder: folder.context("cannot make a temporary folder")? };
        for daemon in ["server", "agent"] {
            cluster.daemons.push(Launch::Embedded.start(daemon, &cluster.folder(), &[])?);
        }
        Ok(cluster)
    }

    pub fn folder(&self) -> Folder {
        Folder(self.folder.path().into())
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        // Waiting closes a daemon's stdin, which tells it to stop.
        self.daemons.iter_mut().rev().for_each(|daemon| drop(daemon.wait()));
    }
}
