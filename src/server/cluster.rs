//! Builds the server's services, and hands each the few others that it uses.
//!
//! [`Cluster`] holds them all, for the code that may need any of them: the listener, the serving of requests and `doctor`.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Mutex, watch};

use super::admission::Admission;
use super::auth::Authenticator;
use super::autoscale::Autoscaling;
use super::autoscale::pools::Pools;
use super::disk_space::{DiskSpace, pause_while_full};
use super::http::HttpHandles;
use super::keyed_mutex::KeyedMutex;
use super::logins::Logins;
use super::node_connections::NodeConnections;
use super::notices::Notices;
use super::raft::Replica;
use super::raft::files::StoreFiles;
use super::raft::members::Membership;
use super::readers::Readers;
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
use crate::compat::server::condor_log::CondorLogs;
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

pub type StartHttp = Arc<dyn Fn(HttpHandles) -> anyhow::Result<HttpSite> + Send + Sync>;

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
    /// Whether the server was started by root, and so serves every user.
    pub shared: bool,
    pub reload: Reload,
    pub start_http: StartHttp,
    /// The token of the server's own user. New tokens copy its addresses and its certificate.
    pub owner_token: Token,
    pub listen: String,
    pub retention: RetentionPolicy,
}

pub struct Cluster {
    pub settings: ServerSettings,
    /// None for a single server.
    pub replica: Option<Arc<Replica>>,
    pub membership: Arc<Membership>,
    pub files: StoreFiles,
    pub policy: watch::Sender<Arc<Policy>>,
    /// Held during a reload, so that two at once cannot leave the Queue with another policy than the one here.
    pub reloading: Mutex<()>,
    /// The tokens revoked and the logins ended since the start, so that open connections end too.
    pub revoked: watch::Sender<HashSet<Digest>>,
    pub started_at: Timestamp,
    pub supervisor: Mailbox<ToSupervisor>,
    pub queue: Mailbox<ToQueue>,
    pub readers: Readers,
    pub watches: Arc<Watches>,
    pub job_locks: KeyedMutex,
    /// The locks for requests with many submits. They are apart from `job_locks`, which such a request takes while it
    /// holds one of these.
    pub batch_locks: KeyedMutex,
    pub steps: Steps,
    pub auth: Authenticator,
    pub tunnels: Arc<TunnelBroker>,
    pub staging_gc: Arc<StagingGc>,
    pub user_helpers: Arc<UserHelpers>,
    pub summaries: JobSummaries,
    pub pools: Arc<Pools>,
    pub autoscaling: Arc<Autoscaling>,
    pub condor_logs: Arc<CondorLogs>,
    pub staged_bytes: StagedBytes,
    pub node_connections: Arc<NodeConnections>,
    pub logins: Arc<Logins>,
    /// None while HTTP is off.
    pub site: std::sync::Mutex<Option<HttpSite>>,
    pub stats: Arc<ClusterStats>,
    pub traffic: Traffic,
    pub retention: Arc<Retention>,
    pub space: Arc<DiskSpace>,
    pub admission: Admission,
    pub node_meter: Arc<Meter>,
    pub session_meter: Arc<Meter>,
    /// The meters of all actors, in the order in which `status` shows them.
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
        let (node_meter, session_meter) = (Meter::summed("nodes"), Meter::summed("sessions"));
        meters.extend([node_meter.clone(), session_meter.clone()]);
        let (location, owner, shared) = (&settings.store, &settings.owner, settings.shared);
        let policy = watch::Sender::new(policy);
        let space = Arc::new(DiskSpace::new(space));
        let readers = Readers::new(location.clone(), supervisor.clone());
        let files = StoreFiles { location: location.clone(), replica: replica.clone() };
        let node_connections = Arc::new(NodeConnections::default());
        let logins = Arc::new(Logins::default());
        let auth = Authenticator {
            owner: owner.clone(),
            owner_secret: settings.owner_token.secret.digest(),
            shared,
            policy: policy.subscribe(),
            readers: readers.clone(),
            logins: logins.clone(),
            names: Default::default(),
        };
        let membership = Arc::new(Membership {
            replica: replica.clone(),
            own: RaftMember::at(&settings.owner_token.addresses),
            owner: owner.clone(),
            location: location.clone(),
            node_connections: node_connections.clone(),
            growing: Default::default(),
            founding: Default::default(),
        });
        let retention = Arc::new(Retention::new(queue.clone(), readers.clone(), files.clone()));
        let staging_gc = Arc::new(StagingGc::new(readers.clone(), files.clone(), retention.clone()));
        let tunnels = Arc::new(TunnelBroker::new(queue.clone(), owner.clone()));
        let user_helpers = Arc::new(UserHelpers::new(queue.clone(), readers.clone(), files.clone(), shared));
        let condor_logs = Arc::new(CondorLogs {
            queue: queue.clone(),
            readers: readers.clone(),
            watches: watches.clone(),
            user_helpers: user_helpers.clone(),
        });
        let notices = Arc::new(Notices {
            queue: queue.clone(),
            readers: readers.clone(),
            watches: watches.clone(),
            user_helpers: user_helpers.clone(),
            condor_logs: condor_logs.clone(),
            folder: location.folder().into(),
            stalled: Default::default(),
        });
        let pools = Arc::new(Pools::new(pools, queue.clone()));
        let autoscaling = Arc::new(Autoscaling {
            pools: pools.clone(),
            queue: queue.clone(),
            watches: watches.clone(),
            membership: membership.clone(),
            node_connections: node_connections.clone(),
            log_folder: location.folder().join("pools"),
        });

        retention.start(settings.retention);
        autoscaling.start();
        actix_rt::spawn(pause_while_full(space.clone(), watches.clone(), queue.clone()));
        actix_rt::spawn(tunnels.clone().cancel_abandoned());
        actix_rt::spawn(staging_gc.clone().tidy_for_ever());
        actix_rt::spawn(notices.notify_for_ever());

        Arc::new(Self {
            settings,
            replica,
            membership,
            files,
            policy,
            reloading: Default::default(),
            revoked: Default::default(),
            started_at: Timestamp::now(),
            supervisor,
            queue,
            readers,
            watches,
            job_locks: Default::default(),
            batch_locks: Default::default(),
            steps: Default::default(),
            auth,
            tunnels,
            staging_gc,
            user_helpers,
            summaries: Default::default(),
            pools,
            autoscaling,
            condor_logs,
            staged_bytes: Default::default(),
            node_connections,
            logins,
            site: Default::default(),
            stats,
            traffic: Default::default(),
            retention,
            space,
            admission: Admission::new(getrlimit(Resource::Nofile).current),
            node_meter,
            session_meter,
            meters,
        })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    /// The addresses of the cluster's servers. It is empty for a single server.
    pub fn servers(&self) -> Vec<String> {
        self.membership.addresses()
    }

    /// Whether this server surely still leads. A lease that it granted otherwise might outlast the next leader's wait
    /// for old leases.
    pub fn may_grant_leases(&self) -> bool {
        self.replica.as_ref().is_none_or(|replica| replica.surely_leads())
    }

    /// Starts the HTTP server, unless it runs.
    pub fn serve_http(&self) -> anyhow::Result<HttpSite> {
        let handles = HttpHandles {
            most_connections: self.admission.strangers,
            logins: self.logins.clone(),
            meters: self.meters.clone(),
            space: self.space.clone(),
        };
        let mut site = crate::model::locked(&self.site);
        let running = site.take().map_or_else(|| (self.settings.start_http)(handles), Ok)?;
        Ok(site.insert(running).clone())
    }

    /// Reads the configuration again. On an error nothing changes. Returns the changed settings that need a restart.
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
