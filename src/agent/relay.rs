//! The node's own socket, through which tasks and users call `dunlin` without a token.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use super::dial::connect;
use crate::exec::{home, users};
use crate::messages::wire::hello::{Role, Secret};
use crate::net::connection::Stream;
use crate::net::endpoint::Endpoint;
use crate::net::{accept, unix};

/// Each connection takes two of the Agent's descriptors, and no one user may use those up.
const CONNECTIONS_PER_USER: usize = 1024;
/// The buffer is large because staged files pass through it.
const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Relay {
    pub endpoint: Arc<Endpoint>,
    pub node: String,
    pub key: Secret,
}

impl Relay {
    /// Passes each client on to the server, byte for byte, over a connection of its own that says who is calling. Only root's
    /// Agent does so for other users than its own.
    pub async fn serve(self, listener: UnixListener) {
        let mut turns: HashMap<u32, Arc<Semaphore>> = HashMap::new();
        loop {
            let (client, _) = accept(async || listener.accept().await).await;
            let uid = client.peer_cred().map(|peer| peer.uid()).ok().filter(|uid| [0, *uid].contains(&unix::own_uid()));
            let Some(uid) = uid else { continue };
            let turns = turns.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(CONNECTIONS_PER_USER)));
            let (relay, Ok(turn)) = (self.clone(), turns.clone().try_acquire_owned()) else { continue };
            actix_rt::spawn(async move {
                if let Err(error) = pass_on(client, uid, relay).await {
                    tracing::debug!(%error, "a relayed connection ended");
                }
                drop(turn);
            });
        }
    }
}

async fn pass_on(mut client: UnixStream, uid: u32, Relay { endpoint, node, key }: Relay) -> io::Result<()> {
    // A client that only looks whether anyone is there sends nothing.
    let first = client.read_u8().await?;
    let user = tokio::task::spawn_blocking(move || users::name_of(uid)).await??;
    let mut server = dial(&endpoint, Role::Relay { node, key, user }).await?;
    server.write_u8(first).await?;
    splice(&mut client, &mut server).await
}

/// Starts a helper for the server, and passes on whatever the two say.
pub async fn connect_helper(endpoint: Arc<Endpoint>, user: Option<(String, Option<String>)>, ticket: Secret) {
    let connecting = async {
        let mut helper = UnixStream::from_std(home::start_helper(user).await?)?;
        splice(&mut helper, &mut dial(&endpoint, Role::Helper(ticket)).await?).await
    };
    if let Err(error) = connecting.await {
        tracing::debug!(%error, "a helper's connection ended");
    }
}

async fn dial(endpoint: &Endpoint, role: Role) -> io::Result<Stream> {
    let mut server = connect(endpoint, role).await?;
    server.flush().await?;
    Ok(server.into_stream())
}

async fn splice(local: &mut UnixStream, server: &mut Stream) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(local, server, BUFFER_BYTES, BUFFER_BYTES).await.map(drop)
}
