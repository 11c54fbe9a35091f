//! What every connection to the server needs a handle on.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, watch};

use super::admission::Admission;
use super::auth::Names;
use super::autoscale::Pools;
use super::logins::Logins;
use super::node_connections::NodeConnections;
use super::raft::Replica;
use super::readers::Readers;
use super::requests::KeyedMutex;
use super::retention::{Retention, RetentionPolicy};
use super::staging_allowance::StagedBytes;
use super::staging_gc::StagingGc;
use super::stats::ClusterStats;
use super::steps::Steps;
use super::traffic::Traffic;
use super::tunnels::TunnelBroker;
use super::user_helpers::UserHelpers;
use super::watches::Watches;
use crate::actors::mailbox::Mailbox;
use crate::actors::meter::Meter;
use crate::actors::queue::QueueActor;
use crate::actors::supervisor::Supervisor;
use crate::compat::server::summaries::JobSummaries;
use crate::messages::monitoring::HttpSite;
use crate::messages::wire::raft::RaftMember;
use crate::model::Invalid;
use crate::model::ids::Digest;
use crate::model::policy::Policy;
use crate::model::time::Timestamp;
use crate::net::token::Token;
use crate::store::{Location, Space};

/// Reads the configuration again. Gives the policy, and the settings that have changed but need a restart.
pub type Reload = Arc<dyn Fn() -> Result<(Policy, Vec<&'static str>), Invalid> + Send + Sync>;

pub type StartHttp = Arc<dyn Fn(Arc<Cluster>) -> anyhow::Result<HttpSite> + Send + Sync>;

#[derive(Clone)]
pub struct ServerSettings {
    pub store: Location,
    pub shards: usize,
    pub lease: Duration,
    pub bench_time: Duration,
    /// Whether a server has run in this folder before, so that a missing store is a loss.
    pub has_run: bool,
    pub allow_simulated: bool,
    /// The user who started the server.
    pub owner: String,
    /// That is root, and so it serves every user.
    pub shared: bool,
    pub reload: Reload,
    pub start_http: StartHttp,
    /// Also the pattern for new tokens.
    pub owner_token: Token,
    pub listen: String,
    pub retention: RetentionPolicy,
}

impl ServerSettings {
    /// This server as others reach it.
    pub fn member(&self) -> RaftMember {
        RaftMember::at(&self.owner_token.addresses)
    }
}

pub struct Cluster {
    pub settings: ServerSettings,
    /// None for a single server.
    pub replica: Option<Arc<Replica>>,
    /// A second server has asked to join this single one.
    pub growing: Notify,
    pub policy: watch::Sender<Arc<Policy>>,
    /// Keeps the Queue's policy and this one the same.
    pub reloading: Mutex<()>,
    /// The tokens revoked and the logins ended since the start, so that open connections end too.
    pub revoked: watch::Sender<HashSet<Digest>>,
    pub started_at: Timestamp,
    pub supervisor: Mailbox<Supervisor>,
    pub queue: Mailbox<QueueActor>,
    pub readers: Readers,
    pub watches: Arc<Watches>,
    pub job_locks: KeyedMutex,
    /// Apart from those, which a batch takes while it has one of these.
    pub batch_locks: KeyedMutex,
    pub steps: Steps,
    pub names: Names,
    pub tunnels: TunnelBroker,
    pub staging_gc: StagingGc,
    pub user_helpers: UserHelpers,
    pub summaries: JobSummaries,
    pub pools: Pools,
    pub staged_bytes: StagedBytes,
    pub node_connections: NodeConnections,
    pub logins: Logins,
    /// None while HTTP is off.
    pub site: std::sync::Mutex<Option<HttpSite>>,
    pub stats: Arc<ClusterStats>,
    pub traffic: Traffic,
    pub retention: Retention,
    pub space: Arc<Space>,
    pub admission: Admission,
    pub node_meter: Arc<Meter>,
    pub session_meter: Arc<Meter>,
    /// All of them, in the order in which `status` shows them.
    pub meters: Vec<Arc<Meter>>,
}

impl Cluster {
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    /// Empty for a single server.
    pub fn servers(&self) -> Vec<String> {
        self.replica.as_ref().map(|replica| replica.addresses()).unwrap_or_default()
    }

    pub fn with_servers(&self, token: Token) -> Token {
        if self.replica.is_some() { Token { addresses: self.servers(), fails_over: true, ..token } } else { token }
    }

    /// A lease that is granted otherwise might outlast the wait of the next leader.
    pub fn may_grant_leases(&self) -> bool {
        self.replica.as_ref().is_none_or(|replica| replica.surely_leads())
    }

    /// Starts the HTTP server, unless it runs.
    pub fn serve_http(self: &Arc<Self>) -> anyhow::Result<HttpSite> {
        let mut site = crate::model::locked(&self.site);
        let running = site.take().map_or_else(|| (self.settings.start_http)(self.clone()), Ok)?;
        Ok(site.insert(running).clone())
    }

    /// On an error nothing changes. Returns the settings that need a restart.
    pub async fn reload(&self) -> Result<Vec<&'static str>, Invalid> {
        let _alone = self.reloading.lock().await;
        let reload = self.settings.reload.clone();
        let read =
            tokio::task::spawn_blocking(move || reload()).await.unwrap_or_else(|panic| Err(Invalid(panic.to_string())));
        let (policy, stale) = read.inspect_err(|error| tracing::error!(%error, "the configuration stays as it was"))?;
        let policy = Arc::new(policy);
        self.policy.send_replace(policy.clone());
        // A Queue that is rebuilt meanwhile keeps the policy that it has been given.
        self.queue.change(move |queue| queue.set_policy(policy)).await;
        tracing::info!(needs_restart = stale.join(", "), "reloaded the configuration");
        Ok(stale)
    }
}
