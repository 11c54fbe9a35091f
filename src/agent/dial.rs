//! Reaching the server: one try to join, and the delays between tries.

use std::io;
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::exec::process::since_boot;
use crate::messages::agent::{JoinError, Welcomed};
use crate::messages::wire::hello::{Join, Role};
use crate::messages::wire::node::ToAgent;
use crate::net::connection::Connection;
use crate::net::endpoint::Endpoint;

/// The delay before the next try doubles from the first of these up to the second.
const RECONNECT_DELAYS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));
/// How long a silent server is waited for, where there is another to turn to.
const FAIL_OVER_AFTER: Duration = Duration::from_secs(1);
const WELCOME_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(RECONNECT_DELAYS.0)
    }
}

impl Backoff {
    /// The delays are random, so that a restarted server does not meet all of its nodes in one instant.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.0.mul_f64(rand::random_range(0.5..1.0));
        self.0 = (self.0 * 2).min(RECONNECT_DELAYS.1);
        delay
    }

    /// Makes the next delay short, because another server is ready to take over.
    pub fn prepare_to_fail_over(&mut self) {
        self.0 = self.0.min(FAIL_OVER_AFTER / 10);
    }
}

/// Notes the addresses of the cluster's servers for later tries.
pub fn learn_servers(endpoint: &Endpoint, servers: Vec<String>) {
    if let Endpoint::ServerList(server_list) = endpoint {
        server_list.learn(servers);
    }
}

/// The outer error is the connection's, and the inner one the server's refusal.
pub async fn dial(endpoint: &Endpoint, join: Join) -> io::Result<Result<Welcomed, JoinError>> {
    // Thousands of simulated nodes at once would spend their time-outs waiting for each other.
    static DIALLING: Semaphore = Semaphore::const_new(256);
    let _turn = DIALLING.acquire().await;
    let hello_at = since_boot();
    let (is_simulated, role) = (join.spec.simulated, Role::Node(Box::new(join)));
    let mut connection = if is_simulated { endpoint.connect(role).await? } else { connect(endpoint, role).await? };
    connection.flush().await?;
    match tokio::time::timeout(WELCOME_TIMEOUT, connection.receive()).await?? {
        Some(ToAgent::Welcome { lease, servers, shared }) => {
            let fails_over = !servers.is_empty();
            fails_over.then(|| connection.give_up_after(FAIL_OVER_AFTER)).transpose()?;
            learn_servers(endpoint, servers);
            Ok(Ok(Welcomed { connection, lease, shared, hello_at, fails_over }))
        }
        Some(ToAgent::Refused { message, passing }) => Ok(Err(JoinError { message, passing })),
        _ => Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the server closed the connection")),
    }
}

/// Like [`Endpoint::connect`]. A server's folder may lie on a network file system, so another thread looks into it.
pub async fn connect(endpoint: &Endpoint, role: Role) -> io::Result<Connection> {
    if !matches!(endpoint, Endpoint::Folder(_)) {
        return endpoint.connect(role).await;
    }
    let (endpoint, runtime) = (endpoint.clone(), tokio::runtime::Handle::current());
    tokio::task::spawn_blocking(move || runtime.block_on(endpoint.connect(role))).await?
}
