//! Accepts connections, and finds out who is calling before anything else happens.
//!
//! A peer that is not let in, or that sends garbage, costs its own connection only.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::caller::{Caller, Proof};
use super::cluster::Cluster;
use super::node::Arrival;
use super::session::Session;
use super::supervisor::ToSupervisor;
use crate::messages::client::{Ground, Reply};
use crate::messages::codec::{CodecError, PROTOCOL};
use crate::messages::hello::{Hello, Join, Role};
use crate::messages::node::ToAgent;
use crate::model::ids::Digest;
use crate::model::limits::HELLO_BYTES;
use crate::model::staging::Origin;
use crate::net::connection::{Connection, Stream};
use crate::net::unix;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve_local(cluster: Arc<Cluster>, listener: UnixListener) {
    let accept = async || listener.accept().await.map(|(stream, _)| stream);
    serve(cluster, accept, async |cluster, stream: UnixStream| {
        let peer = stream.peer_cred()?;
        let label = peer.pid().map(|pid| format!("pid {pid}")).unwrap_or_default();
        greet(cluster, Connection::new(Stream::Unix(stream)), Some(peer.uid()), label).await
    })
    .await;
}

pub async fn serve_tls(cluster: Arc<Cluster>, listener: TcpListener, acceptor: TlsAcceptor) {
    serve(
        cluster,
        async || listener.accept().await,
        async move |cluster, (socket, address): (TcpStream, SocketAddr)| {
            socket.set_nodelay(true)?;
            notice_silence(&socket)?;
            let stream = Stream::Tls(Box::new(acceptor.accept(socket).await?.into()));
            greet(cluster, Connection::new(stream), None, address.to_string()).await
        },
    )
    .await;
}

/// So that a host that vanishes without a word takes its interactive jobs with it, after about two minutes.
fn notice_silence(socket: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(socket, 6)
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

/// `uid` is the kernel's word on a local peer.
async fn greet(
    cluster: Arc<Cluster>,
    mut connection: Connection,
    uid: Option<u32>,
    mut peer: String,
) -> io::Result<()> {
    let Hello { secret, role } = hello(&mut connection).await.inspect_err(|error| {
        if let Some(CodecError::Version(protocol)) = error.get_ref().and_then(|error| error.downcast_ref()) {
            cluster
                .roster
                .turn_away(format!("a peer ({peer}) that speaks protocol {protocol}, not {PROTOCOL}, was turned away"));
        }
    })?;
    if matches!(role, Role::Web) {
        // Anyone else could make requests with a login that the HTTP server never would.
        let is_own = uid == Some(unix::own_uid());
        let caller = if is_own {
            Caller::of_web(&cluster, secret).await?
        } else {
            Err("only the HTTP server may do that".into())
        };
        return admit_client(cluster, connection, caller, "HTTP").await;
    }
    let proof = Proof::of(&cluster, uid, secret).await?;
    let caller = match role {
        Role::Node(join) => {
            let vetted = proof
                .and_then(|proof| proof.for_node(&cluster))
                .and_then(|token| admissible(&cluster, &join).map(|()| token));
            return admit_node(&cluster, connection, *join, vetted, &peer).await;
        }
        Role::Errand(ticket) => {
            connection.expect_preamble();
            proof.and_then(|proof| proof.for_node(&cluster)).map(|_| cluster.errands.arrive(ticket, connection)).ok();
            return Ok(());
        }
        Role::Client | Role::Web => match proof {
            Ok(proof) => Caller::direct(&cluster, proof).await?,
            Err(cause) => Err(cause),
        },
        Role::Relay { node, key, user } => match proof {
            Ok(proof) => {
                connection.expect_preamble();
                hello(&mut connection).await?;
                peer = format!("a user on {node}");
                Caller::relayed(&cluster, proof, node, key, user).await?
            }
            Err(cause) => Err(cause),
        },
    };
    let caller = caller.map(|caller| Caller { origin: uid.map(|_| Origin::Server).or(caller.origin), ..caller });
    admit_client(cluster, connection, caller, &peer).await
}

async fn admit_client(
    cluster: Arc<Cluster>,
    mut connection: Connection,
    caller: Result<Caller, String>,
    peer: &str,
) -> io::Result<()> {
    let place = |caller: &Caller| cluster.admission.for_client(&caller.person.name, caller.is_admin(&cluster));
    let (ground, cause) = match caller.map(|caller| (place(&caller), caller)) {
        Ok((Ok(place), caller)) => {
            Session::start(cluster, connection, caller, peer, place);
            return Ok(());
        }
        Ok((Err(full), _)) => (Ground::Unable, full),
        Err(cause) => (Ground::Stranger, cause),
    };
    tracing::warn!(peer, cause, "refused a client");
    connection.send(&Reply::Refused(ground, cause)).await
}

async fn admit_node(
    cluster: &Cluster,
    mut connection: Connection,
    join: Join,
    vetted: Result<Option<Digest>, String>,
    peer: &str,
) -> io::Result<()> {
    let (message, passing) = match vetted.map(|token| Ok((token, cluster.admission.for_node()?))) {
        Ok(Ok((token, place))) => {
            cluster.supervisor.send(ToSupervisor::NodeArrived(Box::new(Arrival { join, token, connection, place })));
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

fn admissible(cluster: &Cluster, join: &Join) -> Result<(), String> {
    if join.spec.simulated && !cluster.settings.allow_simulated {
        return Err(
            "simulated nodes report success without running anything; the server needs --allow-simulated".into()
        );
    }
    join.spec.validate().map_err(|invalid| invalid.0)
}
