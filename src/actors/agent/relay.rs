//! The node's own socket, through which a task calls `dunlin` without a token.

use std::io;
use std::sync::Arc;

use tokio::net::{UnixListener, UnixStream};

use crate::actors::listener::accept;
use crate::messages::hello::Role;
use crate::net::endpoint::Endpoint;
use crate::net::unix;

/// Passes each client of the Agent's own user on to the server, byte for byte, over a connection of its own.
pub async fn relay(listener: UnixListener, endpoint: Arc<Endpoint>, role: Role) {
    loop {
        let (client, _) = accept(async || listener.accept().await).await;
        if unix::is_own_user(&client) {
            let (endpoint, role) = (endpoint.clone(), role.clone());
            actix_rt::spawn(async move {
                if let Err(error) = pass_on(client, &endpoint, role).await {
                    tracing::debug!(%error, "a relayed connection ended");
                }
            });
        }
    }
}

async fn pass_on(mut client: UnixStream, endpoint: &Endpoint, role: Role) -> io::Result<()> {
    let mut server = endpoint.connect(role).await?;
    server.flush().await?;
    tokio::io::copy_bidirectional(&mut client, &mut server.into_stream()).await.map(drop)
}
