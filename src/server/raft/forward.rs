//! A server that does not lead passes its callers on to the one that does, byte for byte. So any server's address will do.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{HEARTBEAT, LEASE, Replica};
use crate::exec::users;
use crate::messages::wire::client::{ErrorKind, Reply};
use crate::messages::wire::hello::{Hello, Role};
use crate::messages::wire::node::ToAgent;
use crate::messages::wire::raft::{Decision, NO_MAJORITY, RaftMember};
use crate::net::connection::Connection;
use crate::net::endpoint::dial;
use crate::net::token::Token;
use crate::net::unix;

/// How long a caller is kept waiting for a leader. An election takes less.
pub const PATIENCE: Duration = Duration::from_secs(4);
const BUFFER_BYTES: usize = 32 << 10;

#[derive(Clone)]
pub enum Route {
    Here,
    There(RaftMember),
    Nowhere,
}

impl Replica {
    pub(super) async fn follow_leader(self: Arc<Self>) {
        let mut changes = self.raft.server_metrics();
        loop {
            let now = changes.borrow_and_update().clone();
            let leader = now.current_leader.filter(|_| now.last_leader_contact.is_some_and(|at| at.elapsed() < LEASE));
            let leader = leader.map(|id| now.membership_config.get_node(&id));
            self.route.send_if_modified(|route| {
                *route = match (&*route, leader) {
                    (Route::Here, _) | (Route::Nowhere, None) => return false,
                    // The leader has removed itself from the cluster, and has yet to step down.
                    (_, Some(None)) => return false,
                    (Route::There(known), Some(Some(leader))) if known == leader => return false,
                    (_, Some(Some(leader))) => {
                        tracing::info!(leader = leader.name(), "following");
                        Route::There(leader.clone())
                    }
                    (_, None) => {
                        tracing::warn!("the leader has fallen silent");
                        Route::Nowhere
                    }
                };
                true
            });
            if let Ok(Err(_)) = timeout(HEARTBEAT, changes.changed()).await {
                return;
            }
        }
    }

    pub fn route(&self) -> Route {
        self.route.borrow().clone()
    }

    pub async fn await_leader(&self, deadline: Instant) {
        let _ = timeout_at(deadline, self.route.subscribe().wait_for(|route| !matches!(route, Route::Nowhere))).await;
    }

    /// Passes a caller on to the leader, or gives it back if this server leads. `uid` is that of a caller on a Unix
    /// socket.
    pub async fn direct(
        &self,
        mut caller: Connection,
        hello: &Hello,
        uid: Option<u32>,
        deadline: Instant,
    ) -> io::Result<Option<Connection>> {
        let mut routes = self.route.subscribe();
        loop {
            let route = routes.borrow_and_update().clone();
            match route {
                Route::Here => return Ok(Some(caller)),
                Route::There(leader) => {
                    let token = Token { addresses: leader.addresses, ..self.token.clone() };
                    // A leader that is known always gets one try.
                    let dialling = timeout_at(deadline.max(Instant::now() + LEASE), dial(&token, false));
                    tokio::select! {
                        Ok(Ok(stream)) = dialling => {
                            let mut leader = Connection::new(stream);
                            leader.send(&self.vouch(hello.clone(), uid).await?).await?;
                            actix_rt::spawn(async move {
                                tokio::select! {
                                    _ = splice(caller, leader) => {}
                                    _ = routes.changed() => {}
                                }
                            });
                            return Ok(None);
                        }
                        Ok(()) = routes.changed() => continue,
                        () = sleep(LEASE) => {}
                    }
                }
                Route::Nowhere => self.await_leader(deadline).await,
            }
            if Instant::now() >= deadline {
                let message = NO_MAJORITY.to_owned();
                match hello.role {
                    Role::Node(_) => caller.queue(&ToAgent::Refused { message, passing: true }),
                    Role::Applicant(_) => caller.queue(&Decision::Refused { message, passing: true }),
                    _ => caller.queue(&Reply::Refused(ErrorKind::Leaderless, message)),
                }?;
                return caller.flush().await.map(|()| None);
            }
        }
    }

    /// Adds this server's word on who a local caller is to its hello, since the leader cannot ask this host's kernel.
    async fn vouch(&self, hello: Hello, uid: Option<u32>) -> io::Result<Hello> {
        let role = match (uid, &hello) {
            (Some(uid), _) if uid == unix::own_uid() => hello.role,
            (Some(uid), Hello { secret: None, role: Role::Client }) => {
                Role::Vouched(tokio::task::spawn_blocking(move || users::name_of(uid)).await??)
            }
            _ => return Ok(hello),
        };
        Ok(Hello { secret: Some(self.token.secret), role })
    }
}

async fn splice(caller: Connection, leader: Connection) -> io::Result<()> {
    let ((mut caller, read_ahead), mut leader) = (caller.into_parts(), leader.into_stream());
    leader.write_all(&read_ahead).await?;
    leader.flush().await?;
    tokio::io::copy_bidirectional_with_sizes(&mut caller, &mut leader, BUFFER_BYTES, BUFFER_BYTES).await.map(drop)
}
