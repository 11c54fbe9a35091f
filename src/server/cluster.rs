//! What every connection to the server needs a handle on.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Mutex, Notify, watch};

use super::admission::Admission;
use super::auth::Names;
use super::autoscale::Pools;
use super::disk_space::DiskSpace;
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
use super::{autoscale, retention, staging_gc, tunnels, user_helpers};
use crate::actors::mailbox::Mailbox;
use crate::actors::meter::Meter;
use crate::compat::server::summaries::JobSummaries;
use crate::messages::monitoring::HttpSite;
use crate::messages::queue::{QueueRequest, ToQueue};
use crate::messages::supervisor::ToSupervisor;
use crate::messages::wire::raft::RaftMember;
use crate::model::Invalid;
use crate::model::ids::Digest;
use crate::model::policy::Policy;
use crate::model::pool::Pool;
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
    pub supervisor: Mailbox<ToSupervisor>,
    pub queue: Mailbox<ToQueue>,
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
    pub space: Arc<DiskSpace>,
    pub admission: Admission,
    pub node_meter: Arc<Meter>,
    pub session_meter: Arc<Meter>,
    /// All of them, in the order in which `status` shows them.
    pub meters: Vec<Arc<Meter>>,
}

/// The actors that the services talk to, and what they share with those.
pub struct Core {
    pub supervisor: Mailbox<ToSupervisor>,
    pub queue: Mailbox<ToQueue>,
    pub watches: Arc<Watches>,
    pub stats: Arc<ClusterStats>,
    pub space: Arc<Space>,
    pub meters: Vec<Arc<Meter>>,
}

impl Cluster {
    /// Builds the services, and starts their background work on the current Arbiter.
    pub fn start(
        settings: ServerSettings,
        policy: Arc<Policy>,
        replica: Option<Arc<Replica>>,
        pools: Vec<Pool>,
        core: Core,
    ) -> Arc<Self> {
        let Core { supervisor, queue, watches, stats, space, mut meters } = core;
        let location = settings.store.clone();
        let (node_meter, session_meter) = (Meter::summed("nodes"), Meter::summed("sessions"));
        meters.extend([node_meter.clone(), session_meter.clone()]);
        let cluster = Arc::new(Cluster {
            pools: Pools::new(pools),
            staged_bytes: Default::default(),
            replica,
            growing: Default::default(),
            settings,
            policy: watch::Sender::new(policy),
            reloading: Default::default(),
            revoked: Default::default(),
            started_at: Timestamp::now(),
            readers: Readers::new(location, supervisor.clone()),
            supervisor,
            queue,
            space: Arc::new(DiskSpace::new(space)),
            watches,
            job_locks: Default::default(),
            batch_locks: Default::default(),
            steps: Default::default(),
            names: Default::default(),
            tunnels: Default::default(),
            staging_gc: Default::default(),
            user_helpers: Default::default(),
            summaries: Default::default(),
            node_connections: Default::default(),
            logins: Default::default(),
            site: Default::default(),
            stats,
            traffic: Default::default(),
            retention: Default::default(),
            admission: Admission::new(getrlimit(Resource::Nofile).current),
            node_meter,
            session_meter,
            meters,
        });
        retention::start(&cluster);
        autoscale::start(&cluster);
        actix_rt::spawn(tunnels::cancel_abandoned(cluster.clone()));
        actix_rt::spawn(staging_gc::tidy_for_ever(cluster.clone()));
        actix_rt::spawn(user_helpers::notify_for_ever(cluster.clone()));
        cluster
    }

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
        self.queue.request(|reply| QueueRequest::SetPolicy { policy, reply }).await;
        tracing::info!(needs_restart = stale.join(", "), "reloaded the configuration");
        Ok(stale)
    }
}
