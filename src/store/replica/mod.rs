//! One server's copy of what several keep: Raft's log, and the store and its files as the state machine.

mod files;
mod image;
mod log;
mod machine;
mod room;
#[cfg(test)]
mod tests;

use std::io;

pub use self::image::{Hashes, Image, files_in, hash_of, link_files};
pub use self::log::Log;
pub use self::machine::Machine;
pub use self::room::{Room, list_files};

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> super::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(io::Error::other)
}
