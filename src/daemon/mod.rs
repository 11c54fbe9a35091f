//! The two long-running processes, `server` and `agent`: their settings, start-up and shutdown.

pub mod agent;
pub mod allocation;
pub mod config;
pub mod launch;
pub mod logging;
mod member;
mod ports;
mod real_node;
pub mod server;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::anyhow;
use tokio::signal::unix::{SignalKind, signal};

use crate::actors::meter::PANIC_VARIABLE;
use crate::exec::process;

/// SIGHUP and SIGUSR2 ask a daemon to reload and to restart. One that comes before it can do that must not kill it.
pub fn ignore_early_signals() {
    process::ignore(libc::SIGHUP);
    process::ignore(libc::SIGUSR2);
}

/// Calls `reload` on each SIGHUP.
fn on_hangup(reload: impl AsyncFn() + 'static) -> io::Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    actix_rt::spawn(async move {
        while hangups.recv().await.is_some() {
            reload().await;
        }
    });
    Ok(())
}

/// Returns the soft limit on open files as it was.
fn prepare_process() -> io::Result<Option<u64>> {
    // All that a daemon creates is private. Tasks get their submitter's umask.
    rustix::process::umask(rustix::fs::Mode::from_bits_truncate(0o077));
    process::keep_freed_memory();
    // A handler stays for the life of the process. Children would inherit a signal that is ignored, but not a handler.
    [SignalKind::hangup(), SignalKind::user_defined2()].into_iter().try_for_each(|kind| signal(kind).map(drop))?;
    process::raise_open_file_limit()
}

/// Becomes a new daemon under the same pid. Returns if that fails.
fn start_afresh(mut command: Command, open_files: Option<u64>) -> anyhow::Error {
    ignore_early_signals();
    command.args(std::env::args_os().skip(1)).env_remove(PANIC_VARIABLE);
    anyhow!(process::set_open_file_limit(open_files).map_or_else(|error| error, |()| command.exec()))
        .context("cannot restart")
}
