//! Accepts connections, and finds out who is calling before anything else happens.
//!
//! A peer that is not let in, or that sends garbage, costs its own connection only.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, UnixListener};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::cluster::Cluster;
use super::session::{Caller, Session};
use super::supervisor::ToSupervisor;
use crate::messages::client::Reply;
use crate::messages::hello::{Hello, Join, Role, Secret, TokenKind};
use crate::messages::node::ToAgent;
use crate::model::limits::HELLO_BYTES;
use crate::net::connection::{Connection, Stream};
use crate::net::unix;
use crate::store::StoreError;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Further TCP peers wait in the kernel's queue, so strangers cannot use up the server's descriptors.
const STRANGERS: usize = 512;

pub async fn serve_local(cluster: Arc<Cluster>, listener: UnixListener) {
    loop {
        let (stream, _) = accept(|| listener.accept()).await;
        let is_owner = unix::is_own_user(&stream);
        let caller = stream.peer_cred().ok().and_then(|peer| peer.pid()).map(|pid| format!("pid {pid}"));
        let connection = Connection::new(Stream::Unix(stream));
        actix_rt::spawn(in_time(greet(cluster.clone(), connection, is_owner, caller.unwrap_or_default())));
    }
}

pub async fn serve_tls(cluster: Arc<Cluster>, listener: TcpListener, acceptor: TlsAcceptor) {
    let strangers = Arc::new(Semaphore::new(STRANGERS));
    loop {
        let place = strangers.clone().acquire_owned().await;
        let (socket, address) = accept(|| listener.accept()).await;
        let (cluster, acceptor) = (cluster.clone(), acceptor.clone());
        actix_rt::spawn(in_time(async move {
            let _place = place;
            socket.set_nodelay(true)?;
            let stream = Stream::Tls(Box::new(acceptor.accept(socket).await?.into()));
            greet(cluster, Connection::new(stream), false, address.to_string()).await
        }));
    }
}

/// Outlasts errors, such as having no descriptor left.
pub async fn accept<T, F: Future<Output = io::Result<T>>>(mut accept: impl FnMut() -> F) -> T {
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

async fn in_time(greeting: impl Future<Output = io::Result<()>>) {
    if let Err(error) = tokio::time::timeout(HELLO_TIMEOUT, greeting).await.unwrap_or_else(|late| Err(late.into())) {
        tracing::debug!(%error, "dropped a connection");
    }
}

async fn hello(connection: &mut Connection) -> io::Result<Hello> {
    let hello = connection.receive_within(HELLO_BYTES).await;
    if hello.is_err() {
        // The preamble tells a peer of another version which one this is.
        connection.flush().await?;
    }
    hello?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

async fn greet(cluster: Arc<Cluster>, mut connection: Connection, is_owner: bool, peer: String) -> io::Result<()> {
    let Hello { secret, role } = hello(&mut connection).await?;
    let standing = if is_owner { Some(TokenKind::Client) } else { credential(&cluster, secret).await? };
    let stranger = match secret {
        Some(_) => "the server does not know this token",
        None => "this cluster serves only the user who started it",
    };
    let refusal = match (role, standing) {
        (Role::Node(join), _) => {
            match standing.ok_or_else(|| stranger.into()).and_then(|_| admissible(&cluster, &join)) {
                Ok(()) => {
                    cluster.supervisor.send(ToSupervisor::NodeArrived(Box::new(join), connection));
                    return Ok(());
                }
                Err(message) => {
                    tracing::warn!(peer, message, "refused a node");
                    return connection.send(&ToAgent::Refused { message, passing: false }).await;
                }
            }
        }
        (_, None) => stranger,
        (Role::Client, Some(TokenKind::Node)) => {
            "a node's token only lets a node join; `dunlin token client` makes one for commands"
        }
        (Role::Client, Some(TokenKind::Client)) => {
            Session::start(cluster, connection, Caller { name: peer, through_node: false });
            return Ok(());
        }
        (Role::Relay { node, key }, Some(_)) => {
            connection.expect_preamble();
            hello(&mut connection).await?;
            let name = format!("a task on {node}");
            let record = cluster.readers.read(move |store| store.node(&node)).await.map_err(io::Error::other)?;
            if record.is_some_and(|record| record.key == key.digest()) {
                Session::start(cluster, connection, Caller { name, through_node: true });
                return Ok(());
            }
            "this node is not a member of the cluster"
        }
    };
    tracing::warn!(peer, message = refusal, "refused a client");
    connection.send(&Reply::Refused(refusal.into())).await
}

async fn credential(cluster: &Cluster, secret: Option<Secret>) -> io::Result<Option<TokenKind>> {
    // Comparing digests leaks nothing useful about the secret through timing.
    let Some(digest) = secret.map(|secret| secret.digest()) else { return Ok(None) };
    if digest == cluster.settings.owner_token.secret.digest() {
        return Ok(Some(TokenKind::Client));
    }
    cluster
        .readers
        .read(move |store| store.credential(digest))
        .await
        .map_err(|error: StoreError| io::Error::other(error))
}

fn admissible(cluster: &Cluster, join: &Join) -> Result<(), String> {
    if join.spec.simulated && !cluster.settings.allow_simulated {
        return Err(
            "simulated nodes report success without running anything; the server needs --allow-simulated".into()
        );
    }
    join.spec.validate().map_err(|invalid| invalid.0)
}
