//! The two long-running processes, `server` and `agent`: their settings, start-up and shutdown.

pub mod agent;
pub mod config;
pub mod launch;
pub mod logging;
mod real_node;
pub mod server;

use std::io;
use std::task::Poll;

use tokio::signal::unix::{SignalKind, signal};

use crate::exec::process;

/// Resolves on SIGINT or SIGTERM, and `with_hangup` on SIGHUP unless that is ignored, as under `nohup`. The handlers are
/// in place once this returns.
pub fn termination(with_hangup: bool) -> io::Result<impl Future<Output = i32>> {
    let numbers = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter();
    let numbers = numbers.filter(|number| *number != libc::SIGHUP || (with_hangup && !process::is_ignored(*number)));
    let mut signals =
        numbers.map(|number| Ok((number, signal(SignalKind::from_raw(number))?))).collect::<io::Result<Vec<_>>>()?;
    Ok(std::future::poll_fn(move |context| {
        let arrived =
            signals.iter_mut().find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
        arrived.map_or(Poll::Pending, Poll::Ready)
    }))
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
    process::raise_open_file_limit()
}
