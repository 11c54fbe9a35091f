//! Signals to this process, as futures.

use std::io;
use std::task::Poll;

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::process;

pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    /// Catches these signals from now on. SIGHUP is left alone if it is ignored, as under `nohup`.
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
