//! Accepts connections, and finds out who is calling before anything else happens.
//!
//! A peer that is not let in, or that sends garbage, costs its own connection only.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::cluster::Cluster;
use super::node::Arrival;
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

pub async fn serve_local(cluster: Arc<Cluster>, listener: UnixListener) {
    let accept = async || listener.accept().await.map(|(stream, _)| stream);
    serve(cluster, accept, async |cluster, stream: UnixStream| {
        let is_owner = unix::is_own_user(&stream);
        let caller = stream.peer_cred()?.pid().map(|pid| format!("pid {pid}"));
        greet(cluster, Connection::new(Stream::Unix(stream)), is_owner, caller.unwrap_or_default()).await
    })
    .await;
}

pub async fn serve_tls(cluster: Arc<Cluster>, listener: TcpListener, acceptor: TlsAcceptor) {
    serve(
        cluster,
        async || listener.accept().await,
        async move |cluster, (socket, address): (TcpStream, SocketAddr)| {
            socket.set_nodelay(true)?;
            let stream = Stream::Tls(Box::new(acceptor.accept(socket).await?.into()));
            greet(cluster, Connection::new(stream), false, address.to_string()).await
        },
    )
    .await;
}

async fn serve<Peer: 'static>(
    cluster: Arc<Cluster>,
    next: impl AsyncFn() -> io::Result<Peer>,
    meet: impl AsyncFnOnce(Arc<Cluster>, Peer) -> io::Result<()> + Clone + 'static,
) {
    let strangers = Arc::new(Semaphore::new(cluster.admission.strangers));
    loop {
        let turn = strangers.clone().acquire_owned().await;
        let meeting = meet.clone()(cluster.clone(), accept(&next).await);
        actix_rt::spawn(async move {
            if let Err(error) =
                tokio::time::timeout(HELLO_TIMEOUT, meeting).await.unwrap_or_else(|late| Err(late.into()))
            {
                tracing::debug!(%error, "dropped a connection");
            }
            drop(turn);
        });
    }
}

/// Outlasts errors, such as having no descriptor left.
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
    let (name, through_node) = match (role, standing) {
        (Role::Node(join), _) => {
            let vetted = standing.ok_or_else(|| stranger.into()).and_then(|_| admissible(&cluster, &join));
            return admit_node(&cluster, connection, join, vetted, &peer).await;
        }
        (_, None) => return refuse_client(connection, stranger, &peer).await,
        (Role::Client, Some(TokenKind::Node)) => {
            let message = "a node's token only lets a node join; `dunlin token client` makes one for commands";
            return refuse_client(connection, message, &peer).await;
        }
        (Role::Client, Some(TokenKind::Client)) => (peer, false),
        (Role::Relay { node, key }, Some(_)) => {
            connection.expect_preamble();
            hello(&mut connection).await?;
            let name = format!("a task on {node}");
            let record = cluster.readers.read(move |store| store.node(&node)).await.map_err(io::Error::other)?;
            if record.is_none_or(|record| record.key != key.digest()) {
                return refuse_client(connection, "this node is not a member of the cluster", &peer).await;
            }
            (name, true)
        }
    };
    match cluster.admission.for_client() {
        Ok(place) => Session::start(cluster, connection, Caller { name, through_node, place }),
        Err(full) => refuse_client(connection, &full, &name).await?,
    }
    Ok(())
}

async fn refuse_client(mut connection: Connection, cause: &str, peer: &str) -> io::Result<()> {
    tracing::warn!(peer, cause, "refused a client");
    connection.send(&Reply::Refused(cause.into())).await
}

async fn admit_node(
    cluster: &Cluster,
    mut connection: Connection,
    join: Join,
    vetted: Result<(), String>,
    peer: &str,
) -> io::Result<()> {
    let (message, passing) = match vetted.map(|()| cluster.admission.for_node()) {
        Ok(Ok(place)) => {
            cluster.supervisor.send(ToSupervisor::NodeArrived(Box::new(Arrival { join, connection, place })));
            return Ok(());
        }
        // It keeps trying, and its own log says why.
        Ok(Err(full)) => (full, true),
        Err(cause) => {
            tracing::warn!(peer, cause, "refused a node");
            (cause, false)
        }
    };
    connection.send(&ToAgent::Refused { message, passing }).await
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
