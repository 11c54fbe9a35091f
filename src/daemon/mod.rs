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
use std::task::Poll;

use anyhow::anyhow;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::actors::meter::PANIC_VARIABLE;
use crate::exec::process;

pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    /// SIGHUP is left alone if it is ignored, as under `nohup`. The handlers are in place once this returns.
    pub fn catch(numbers: impl IntoIterator<Item = i32>) -> io::Result<Self> {
        let numbers = numbers.into_iter().filter(|number| *number != libc::SIGHUP || !process::is_ignored(*number));
        numbers.map(|number| Ok((number, signal(SignalKind::from_raw(number))?))).collect::<io::Result<_>>().map(Self)
    }

    pub fn arrival(&mut self) -> impl Future<Output = i32> {
        std::future::poll_fn(move |context| {
            let arrived =
                self.0.iter_mut().find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
    }
}

/// Resolves on SIGINT or SIGTERM, and `with_hangup` on SIGHUP.
pub fn termination(with_hangup: bool) -> io::Result<impl Future<Output = i32>> {
    let mut signals =
        Signals::catch([libc::SIGINT, libc::SIGTERM].into_iter().chain(with_hangup.then_some(libc::SIGHUP)))?;
    Ok(async move { signals.arrival().await })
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
    process::raise_open_file_limit()
}

/// Becomes a new daemon under the same pid. Returns if that fails.
fn start_afresh(mut command: Command, open_files: Option<u64>) -> anyhow::Error {
    command.args(std::env::args_os().skip(1)).env_remove(PANIC_VARIABLE);
    anyhow!(process::set_open_file_limit(open_files).map_or_else(|error| error, |()| command.exec()))
        .context("cannot restart")
}
