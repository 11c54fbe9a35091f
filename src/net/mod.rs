//! How processes find, trust and talk to each other.

pub mod blob_stream;
pub mod connection;
pub mod endpoint;
pub mod folder;
pub mod identity;
pub mod lock;
pub mod server_list;
pub mod system;
pub mod token;
pub mod unix;

use std::io;
use std::time::Duration;

/// Accepts the next connection. It tries again after errors, such as having no descriptor left.
pub async fn accept<T>(accept: impl AsyncFn() -> io::Result<T>) -> T {
    loop {
        match accept().await {
            Ok(accepted) => return accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
}
