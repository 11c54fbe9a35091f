//! Accepts connections, and finds out who is calling before anything else happens.
//!
//! A peer that is not let in, or that sends garbage, costs its own connection only.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use rustls::ServerConfig;
use rustls::server::Acceptor;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use tokio_rustls::LazyConfigAcceptor;

use super::admission::{Admission, Place};
use super::auth::Proof;
use super::caller::Caller;
use super::cluster::Cluster;
use super::greetings::{Greeting, Greetings, Source, Stage};
use super::raft::forward::{self, Route};
use super::raft::{Replica, members};
use crate::exec::hardware;
use crate::messages::supervisor::{Arrival, ClientArrival, ToSupervisor};
use crate::messages::wire::client::{ErrorKind, Reply};
use crate::messages::wire::codec::{CodecError, PROTOCOL};
use crate::messages::wire::hello::{Credential, Hello, Join, Role, Secret, TokenKind};
use crate::messages::wire::node::ToAgent;
use crate::model::ids::Digest;
use crate::model::limits::HELLO_BYTES;
use crate::model::staging::Origin;
use crate::net::connection::{Connection, Stream, notice_silence};
use crate::net::identity::PEER;
use crate::net::{accept, unix};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the listener hands its callers. A server that is one of several has its actors only while it leads.
#[derive(Clone)]
pub enum Reception {
    Single(Arc<Cluster>),
    /// With the secret that the servers share, and the services once this server leads.
    Several(Arc<Replica>, Secret, Arc<OnceLock<Arc<Cluster>>>),
}

impl Reception {
    pub fn cluster(&self) -> Option<Arc<Cluster>> {
        match self {
            Self::Single(cluster) => Some(cluster.clone()),
            Self::Several(_, _, leading) => leading.get().cloned(),
        }
    }
}

/// A caller who has yet to be let in.
struct Stranger {
    /// The uid of a caller on a Unix socket, as the kernel gives it.
    uid: Option<u32>,
    peer: String,
    greeting: Option<Greeting>,
    /// When the caller's wait for a leader ends.
    deadline: Instant,
}

pub async fn serve_local(reception: Reception, listener: UnixListener) {
    let accept = async || {
        let (stream, _) = listener.accept().await?;
        Ok((Source::User(stream.peer_cred()?.uid()), stream))
    };
    serve(reception, accept, async |reception, stream: UnixStream, stranger| {
        let peer = stream.peer_cred()?;
        let label = peer.pid().map(|pid| format!("pid {pid}")).unwrap_or_default();
        receive(
            reception,
            Connection::new(Stream::Unix(stream)),
            Stranger { uid: Some(peer.uid()), peer: label, ..stranger },
        )
        .await
    })
    .await;
}

pub async fn serve_tls(reception: Reception, listener: TcpListener, config: Arc<ServerConfig>) {
    let handshake_threads = Arc::new(Semaphore::new(hardware::cpus() as usize));
    serve(
        reception,
        async || listener.accept().await.map(|(socket, address)| (address.ip().into(), (socket, address))),
        async move |reception, (socket, address): (TcpStream, SocketAddr), mut stranger: Stranger| {
            socket.set_nodelay(true)?;
            // Keep-alive probes notice within about two minutes that a host has vanished, which ends its interactive
            // jobs.
            notice_silence(&socket, Duration::from_secs(60), Duration::from_secs(10), 6)?;
            let handshake = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
            stranger.greeting.as_ref().inspect(|greeting| greeting.reach(Stage::InHandshake));
            // Without a leader the handshake is delayed. The caller tries its next address meanwhile, and so ends up at
            // a server that has one.
            if let Reception::Several(replica, ..) = &reception
                && matches!(replica.route(), Route::Nowhere)
                && !handshake.client_hello().alpn().into_iter().flatten().any(|protocol| protocol == PEER)
            {
                stranger.greeting = None;
                replica.await_leader(stranger.deadline).await;
            }
            // The key exchange and the signature are most of what a node's joining costs. They are computed on other threads,
            // at most one for each CPU, so that a crowd of nodes neither waits in one line nor delays the Sessions.
            let permit = handshake_threads.acquire_owned().await;
            let computing = spawn_blocking(move || {
                let _permit = permit;
                handshake.into_stream(config)
            });
            let stream = Stream::Tls(Box::new(computing.await?.await?.into()));
            receive(reception, Connection::new(stream), Stranger { peer: address.to_string(), ..stranger }).await
        },
    )
    .await;
}

async fn serve<Peer: 'static>(
    reception: Reception,
    next: impl AsyncFn() -> io::Result<(Source, Peer)>,
    meet: impl AsyncFnOnce(Reception, Peer, Stranger) -> io::Result<()> + Clone + 'static,
) {
    let greetings = Greetings::new(Admission::new(getrlimit(Resource::Nofile).current).strangers);
    loop {
        let (source, peer) = accept(&next).await;
        let ((greeting, evicted), deadline) = (greetings.begin(source), Instant::now() + forward::PATIENCE);
        let stranger = Stranger { uid: None, peer: String::new(), greeting: Some(greeting), deadline };
        let meeting = tokio::time::timeout(HELLO_TIMEOUT, meet.clone()(reception.clone(), peer, stranger));
        actix_rt::spawn(async move {
            let met = tokio::select! {
                biased;
                met = meeting => met.unwrap_or_else(|late| Err(late.into())),
                Ok(()) = evicted => Err(io::Error::other("it was slow to say hello, and its place was needed")),
            };
            if let Err(error) = met {
                tracing::debug!(%error, "dropped a connection");
            }
        });
        // Meanwhile further callers wait in the kernel's queue.
        greetings.make_room().await;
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

async fn receive(reception: Reception, mut connection: Connection, stranger: Stranger) -> io::Result<()> {
    let Stranger { uid, peer, greeting, deadline } = stranger;
    let hello = hello(&mut connection).await.inspect_err(|error| {
        if let Some(CodecError::Version(protocol)) = error.get_ref().and_then(|error| error.downcast_ref())
            && let Some(cluster) = reception.cluster()
        {
            cluster
                .node_connections
                .turn_away(format!("a peer ({peer}) that speaks protocol {protocol}, not {PROTOCOL}, was turned away"));
        }
    })?;
    // A caller that waits for a leader gives up its place, so that it cannot keep out the servers that would elect one.
    let greeting = greeting.filter(|_| reception.cluster().is_some()).inspect(|greeting| greeting.reach(Stage::Heard));
    let served_here = match (reception.clone(), &hello.role) {
        (Reception::Single(cluster), _) => Some((cluster, connection)),
        (Reception::Several(replica, secret, _), Role::Peer(identity)) => {
            let is_meant =
                *identity == replica.identity && hello.secret.is_some_and(|shown| shown.digest() == secret.digest());
            is_meant.then(|| actix_rt::spawn(replica.answer_peer(connection)));
            None
        }
        (Reception::Several(replica, ..), _) => {
            let kept = replica.direct(connection, &hello, uid, deadline).await?;
            reception.cluster().zip(kept)
        }
    };
    let Some((cluster, connection)) = served_here else { return Ok(()) };
    greet(cluster, connection, hello, uid, peer, greeting).await
}

async fn greet(
    cluster: Arc<Cluster>,
    mut connection: Connection,
    Hello { secret, role }: Hello,
    uid: Option<u32>,
    mut peer: String,
    mut greeting: Option<Greeting>,
) -> io::Result<()> {
    if matches!(role, Role::Web) {
        // Only the server's own user may act as the HTTP server. Anyone else could make requests with a login that the
        // HTTP server never would.
        let is_own = uid == Some(unix::own_uid());
        let caller = if is_own {
            Caller::of_web(&cluster.auth, secret).await?
        } else {
            Err("only the HTTP server may do that".into())
        };
        return admit_client(cluster, connection, caller, "HTTP").await;
    }
    let proof = Proof::of(&cluster.auth, uid, secret).await?;
    let caller = match role {
        Role::Node(join) => {
            let vetted = proof
                .and_then(|proof| proof.for_node(&cluster.auth))
                .and_then(|token| admissible(&cluster, &join).map(|()| token));
            return admit_node(&cluster, connection, *join, vetted, &peer).await;
        }
        Role::Helper(ticket) => {
            connection.expect_preamble();
            proof
                .and_then(|proof| proof.for_node(&cluster.auth))
                .map(|_| cluster.user_helpers.arrive(ticket, connection))
                .ok();
            return Ok(());
        }
        Role::Peer(_) => return Ok(()),
        Role::Applicant(application) => {
            actix_rt::spawn(async move {
                let decision = match proof {
                    Ok(Proof::Token(_, Credential { kind: TokenKind::Server, .. })) => {
                        cluster.membership.consider(application).await
                    }
                    Ok(_) => {
                        members::refused("a server needs a server's token, which `dunlin token server` makes", false)
                    }
                    Err(cause) => members::refused(cause, false),
                };
                connection.send(&decision).await
            });
            return Ok(());
        }
        Role::Vouched(user) => match proof {
            Ok(Proof::Owner) if cluster.settings.shared => Caller::direct(&cluster.auth, Proof::Vouched(user)).await?,
            _ => Err("this cluster serves only the user who started it".into()),
        },
        Role::Client | Role::Web => match proof {
            Ok(proof) => Caller::direct(&cluster.auth, proof).await?,
            Err(cause) => Err(cause),
        },
        Role::Relay { node, key, user } => match proof {
            Ok(proof) => {
                peer = format!("a user on {node}");
                let caller = Caller::relayed(&cluster.auth, proof, node, key, user).await?;
                // The user's own hello follows the node's. A slow one takes one of that user's connections, not the node's.
                let place = caller.as_ref().ok().and_then(|caller| place_for(&cluster, caller).ok());
                greeting.take_if(|_| place.is_some());
                greeting.as_ref().inspect(|greeting| greeting.reach(Stage::InHandshake));
                connection.expect_preamble();
                hello(&mut connection).await?;
                caller
            }
            Err(cause) => Err(cause),
        },
    };
    // With several servers this host is not recorded as the origin, since another server may lead by the time that a
    // helper is needed.
    let origin = uid.filter(|_| cluster.replica.is_none()).map(|_| Origin::Server);
    let caller = caller.map(|caller| Caller { origin: origin.or(caller.origin), ..caller });
    admit_client(cluster, connection, caller, &peer).await
}

fn place_for(cluster: &Cluster, caller: &Caller) -> Result<Place, String> {
    cluster.admission.for_client(&caller.person.name, caller.is_admin(&cluster.auth))
}

async fn admit_client(
    cluster: Arc<Cluster>,
    mut connection: Connection,
    caller: Result<Caller, String>,
    peer: &str,
) -> io::Result<()> {
    let (kind, cause) = match caller.map(|caller| (place_for(&cluster, &caller), caller)) {
        Ok((Ok(place), caller)) => {
            let arrival = ClientArrival { caller, peer: peer.into(), connection, place };
            cluster.supervisor.send(ToSupervisor::ClientArrived(Box::new(arrival)));
            return Ok(());
        }
        Ok((Err(full), _)) => (ErrorKind::Unable, full),
        Err(cause) => (ErrorKind::Stranger, cause),
    };
    tracing::warn!(peer, cause, "refused a client");
    connection.send(&Reply::Refused(kind, cause)).await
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
        // The node keeps trying, and its own log says why it is refused.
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
