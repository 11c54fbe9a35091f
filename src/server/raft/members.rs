//! Which servers the cluster has: listing, adding and removing them.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::{ChangeMembers, Instant, RaftMetrics};
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{LEASE, Replica};
use crate::messages::findings::{Finding, Trouble};
use crate::messages::node::ToNode;
use crate::messages::wire::raft::{
    Application, Decision, FOUNDER, Progress, RaftIdentity, RaftMember, ServerRole, ServerView, Servers,
};
use crate::net::endpoint::dial;
use crate::net::folder::Folder;
use crate::net::token::Token;
use crate::server::node_connections::NodeConnections;
use crate::store::Location;
use crate::store::replica::Log;

/// How long a new server gets to catch up before it is told to ask again.
const PATIENCE: Duration = Duration::from_secs(10);
const CATCH_UP_WITHIN: Duration = Duration::from_secs(2);

pub(super) fn is_up(metrics: &RaftMetrics<Servers>, id: u64) -> bool {
    let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(&id)?);
    id == metrics.id || heard.is_some_and(|at| at.elapsed() < 2 * LEASE)
}

/// The index of the last entry that the server with this id is known to have.
fn reached(metrics: &RaftMetrics<Servers>, id: u64) -> Option<u64> {
    metrics.replication.as_ref().and_then(|all| *all.get(&id)?).map(|entry| entry.index)
}

pub fn refused(message: impl ToString, passing: bool) -> Decision {
    Decision::Refused { message: message.to_string(), passing }
}

/// The cluster's servers, as the one that leads sees them. A single server has this too.
pub struct Membership {
    /// None for a single server.
    pub replica: Option<Arc<Replica>>,
    /// This server, as others reach it.
    pub own: RaftMember,
    /// The user who started this server.
    pub owner: String,
    pub location: Location,
    pub node_connections: Arc<NodeConnections>,
    /// Notified when a second server has asked to join this single one, which must then restart.
    pub growing: Notify,
    /// Keeps two servers that ask at once from both beginning the log.
    pub founding: Mutex<()>,
}

impl Membership {
    /// The addresses that nodes and clients may try. It is empty for a single server.
    pub fn addresses(&self) -> Vec<String> {
        self.replica.as_ref().map(|replica| replica.addresses()).unwrap_or_default()
    }

    /// Gives the token with the addresses of all of the cluster's servers.
    pub fn with_servers(&self, token: Token) -> Token {
        if self.replica.is_some() { Token { addresses: self.addresses(), fails_over: true, ..token } } else { token }
    }

    /// Decides on a server that asks to join. The caller must have shown a server's token.
    pub async fn consider(&self, Application { member, user, identity }: Application) -> Decision {
        if user != self.owner {
            return refused(
                format!("the cluster's servers are started by {}, and this one by {user}", self.owner),
                false,
            );
        }
        let is_other = |id| identity.is_none_or(|identity| identity.id != id);
        let has_namesake = match &self.replica {
            Some(replica) => replica.find(member.name()).is_some_and(is_other),
            None => self.own.name() == member.name(),
        };
        if has_namesake {
            let name = member.name();
            return refused(
                format!(
                    "the cluster has a server at {name}; if that one is gone, `dunlin servers --remove {name}` first"
                ),
                false,
            );
        }
        let Some(replica) = &self.replica else {
            let (_alone, location) = (self.founding.lock().await, self.location.clone());
            let founding = spawn_blocking(move || match Log::file(location.folder()).exists() {
                true => Ok(()),
                false => Log::create(&location, RaftIdentity { cluster: rand::random(), id: FOUNDER }),
            });
            return match founding.await.unwrap_or_else(|panic| Err(io::Error::from(panic).into())) {
                Ok(()) => {
                    self.growing.notify_one();
                    refused("the server restarts as one of several", true)
                }
                Err(error) => refused(format!("the server cannot begin its log: {error}"), false),
            };
        };
        match identity {
            None => {
                let path = Folder(self.location.folder().into()).keys();
                match spawn_blocking(|| std::fs::read(path)).await.unwrap_or_else(|panic| Err(panic.into())) {
                    Ok(keys) => Decision::Keys { cluster: replica.identity.cluster, keys: keys.into() },
                    Err(error) => refused(format!("the server cannot read its keys: {error}"), false),
                }
            }
            Some(identity) if identity.cluster != replica.identity.cluster => {
                refused("this folder belongs to another cluster; use an empty one", false)
            }
            Some(identity) => {
                let decision = replica.admit(identity.id, member).await.unwrap_or_else(|error| refused(error, true));
                self.tell_nodes();
                decision
            }
        }
    }

    pub fn tell_nodes(&self) {
        self.node_connections.connected().iter().for_each(|node| node.send(ToNode::ServersChanged));
    }

    /// Lists the cluster's servers, the leader first.
    pub fn list(&self) -> Vec<ServerView> {
        let Some(metrics) = self.replica.as_ref().map(|replica| replica.metrics()) else {
            return vec![ServerView { address: self.own.name().into(), role: ServerRole::Leader, up: true, behind: 0 }];
        };
        let view = |(&id, member): (&u64, &RaftMember)| {
            let reached = reached(&metrics, id);
            let (role, reached) = match metrics.membership_config.voter_ids().any(|voter| voter == id) {
                _ if id == metrics.id => (ServerRole::Leader, metrics.last_log_index),
                true => (ServerRole::Follower, reached),
                false => (ServerRole::Joining, reached),
            };
            let behind = metrics.last_log_index.unwrap_or(0).saturating_sub(reached.unwrap_or(0));
            ServerView { address: member.name().into(), role, up: is_up(&metrics, id), behind }
        };
        let mut views = Vec::from_iter(metrics.membership_config.nodes().map(view));
        views.sort_by_key(|view| (view.role != ServerRole::Leader, view.address.clone()));
        views
    }

    pub fn finding(&self) -> Option<Finding> {
        let servers = self.list();
        let down =
            servers.iter().filter(|server| !server.up).map(|server| format!("{} does not answer", server.address));
        let pair = (servers.len() == 2).then(|| "with two servers, the loss of either stops the cluster".into());
        let advice = "start what is down, or replace it: `dunlin servers --remove ADDRESS`, and `dunlin server --join`";
        Finding::of(Trouble::MissingServers, "the cluster is short of servers", down.chain(pair), advice)
    }

    /// Finds the followers that answer, but do not catch up with where the leader is now.
    pub async fn lagging(&self) -> Option<Finding> {
        let replica = self.replica.as_ref()?;
        let metrics = &replica.metrics();
        let examine = async |(&id, member): (&u64, &RaftMember)| {
            let (mut peer, deadline) = (replica.peer(id)?, tokio::time::Instant::now() + CATCH_UP_WITHIN);
            loop {
                let Progress { applied, lacks_room } = peer.progress().await?;
                let behind =
                    metrics.last_applied?.index.checked_sub(applied.unwrap_or(0)).filter(|behind| *behind > 0)?;
                if tokio::time::Instant::now() >= deadline {
                    let cause = if lacks_room { ", and its disk is full" } else { "" };
                    return Some(format!("{} is {behind} entries behind{cause}", member.name()));
                }
                tokio::time::sleep(CATCH_UP_WITHIN / 20).await;
            }
        };
        let followers = metrics.membership_config.nodes().filter(|(id, _)| **id != metrics.id);
        Finding::of(
            Trouble::LaggingServers,
            "servers stay behind the leader, and could not take over",
            join_all(followers.map(examine)).await.into_iter().flatten(),
            "read their logs; one whose disk is full catches up by itself after `dunlin prune`, or once there is room",
        )
    }
}

impl Replica {
    fn find(&self, name: &str) -> Option<u64> {
        self.metrics().membership_config.nodes().find(|(_, member)| member.name() == name).map(|(id, _)| *id)
    }

    /// Each server's first address, beginning with this one's; then their second ones, and so on.
    pub fn addresses(&self) -> Vec<String> {
        let (members, mut ranked) = (self.metrics().membership_config, Vec::new());
        for (id, member) in members.nodes() {
            ranked.extend(
                member
                    .addresses
                    .iter()
                    .enumerate()
                    .map(|(rank, address)| (rank, *id != self.identity.id, address.clone())),
            );
        }
        ranked.sort();
        ranked.into_iter().map(|(.., address)| address).collect()
    }

    async fn admit(&self, id: u64, member: RaftMember) -> anyhow::Result<Decision> {
        let _turn = self.member_turn.lock().await;
        let before = self.metrics();
        if before.membership_config.voter_ids().any(|voter| voter == id) {
            return Ok(Decision::Admitted);
        }
        if let Err(error) = dial(&Token { addresses: member.addresses.clone(), ..self.token.clone() }, true).await {
            let addresses = member.addresses.join(" or ");
            return Ok(refused(
                format!("the leader cannot reach this server at {addresses}: {error}; see --listen and --advertise"),
                false,
            ));
        }
        // What the store held before the log began is in no entry, so a newcomer must start from a copy.
        if before.purged.is_none() {
            self.drop_log_upto(before.last_applied.map_or(0, |id| id.index)).await;
            self.until(|metrics| metrics.purged.is_some()).await;
        }
        if before.membership_config.get_node(&id) != Some(&member) {
            self.raft.change_membership(ChangeMembers::SetNodes([(id, member)].into()), true).await?;
        }
        let has_caught_up = |metrics: &RaftMetrics<Servers>| reached(metrics, id) >= before.last_log_index;
        if timeout(PATIENCE, self.until(has_caught_up)).await.is_err() {
            return Ok(refused("this server has yet to catch up", true));
        }
        self.raft.change_membership(ChangeMembers::AddVoterIds([id].into()), true).await?;
        Ok(Decision::Admitted)
    }

    pub async fn remove(&self, name: &str) -> Result<(), String> {
        let _turn = self.member_turn.lock().await;
        let id = self.find(name).ok_or(format!("there is no server at {name}; `dunlin servers` lists them"))?;
        let metrics = self.metrics();
        let mut voters = BTreeSet::from_iter(metrics.membership_config.voter_ids());
        let change = if voters.remove(&id) {
            ChangeMembers::RemoveVoters([id].into())
        } else {
            ChangeMembers::RemoveNodes([id].into())
        };
        if 2 * voters.iter().filter(|id| is_up(&metrics, **id)).count() <= voters.len() {
            return Err(format!("without {name}, no majority of the servers would be up"));
        }
        self.raft.change_membership(change, false).await.map(drop).map_err(|error| error.to_string())
    }

    /// Resolves once this server has been a member, and is none any more.
    pub async fn removal(&self) -> anyhow::Result<()> {
        let id = self.identity.id;
        if !self.log.was_admitted()? {
            self.until(|metrics| metrics.committed_membership_config.voter_ids().any(|voter| voter == id)).await;
            self.log.note_admission().await?;
        }
        let is_out = |metrics: &RaftMetrics<Servers>| {
            let views = [&metrics.membership_config, &metrics.committed_membership_config];
            // Both views of the membership are empty until Raft has started.
            !metrics.state.is_leader()
                && views.iter().all(|members| members.log_id().is_some() && members.get_node(&id).is_none())
        };
        self.until(is_out).await;
        // Whoever removed this server may be waiting for the answer through it.
        tokio::time::sleep(LEASE / 2).await;
        Ok(())
    }
}
