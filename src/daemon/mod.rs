//! The two long-running processes, `server` and `agent`: their settings, start-up and shutdown.

pub mod agent;
pub mod config;
pub mod launch;
pub mod logging;
pub mod server;

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Resolves on SIGINT or SIGTERM. The handlers are in place once this returns.
pub fn termination() -> io::Result<impl Future<Output = i32>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => libc::SIGINT,
            _ = terminate.recv() => libc::SIGTERM,
        }
    })
}

/// Returns the soft limit on open files as it was.
fn prepare_process() -> io::Result<Option<u64>> {
    // All that a daemon creates is private. Tasks get their submitter's umask.
    rustix::process::umask(rustix::fs::Mode::from_bits_truncate(0o077));
    crate::exec::process::raise_open_file_limit()
}
