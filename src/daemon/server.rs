//! `dunlin server`: takes the folder, opens the sockets, and runs the actors until it is told to stop.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::config::{Config, Reread};
use super::launch::Launch;
use super::member::{self, End};
use super::ports::{addresses, http_starter, listen};
use crate::actors::supervisor::{Ending, Supervisor};
use crate::exec::{hardware, process, users};
use crate::messages::queue::QueueRequest;
use crate::messages::supervisor::ToSupervisor;
use crate::messages::wire::hello::TokenKind;
use crate::messages::wire::raft::{Application, RaftMember};
use crate::model::Invalid;
use crate::model::policy::{Limits, Measure, Policy};
use crate::net::folder::{Folder, write_durably};
use crate::net::identity::Identity;
use crate::net::lock::{Holder, Lock, Stopped};
use crate::net::token::Token;
use crate::net::{system, unix};
use crate::server::cluster::{Cluster, Reload, ServerSettings};
use crate::server::listener::{self, Reception};
use crate::server::raft::Replica;
use crate::server::retention::RetentionPolicy;
use crate::store::Location;
use crate::store::replica::Log;

const DEFAULT_LEASE: Duration = Duration::from_secs(60);
const DEFAULT_BENCH_TIME: Duration = Duration::from_secs(30);
const FIRST_COMMIT_PATIENCE: Duration = Duration::from_secs(5);
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub async fn run(folder: &Folder, config: Config, reread: Option<Reread>, launch: Launch) -> anyhow::Result<()> {
    let (has_file, shared) = (reread.is_some(), launch.serves_all());
    let open_files = super::prepare_process()?;
    let stop_requested = launch.stop_requested()?;
    let lock = take_folder(folder, launch).with_context(|| format!("cannot use {}", folder.0.display()))?;
    let safeguards = if shared { safeguards(folder)? } else { Limits::default() };
    let policy = Arc::new(Policy { safeguards: safeguards.clone(), ..config.policy()? });
    let (reload, config) = (reloader(config.clone(), reread, safeguards), config.server);
    let previous = Token::read(&folder.owner_token()).ok();
    let tcp = listen(config.listen, previous.as_ref())?;
    let (address, store) = (tcp.local_addr()?, Location::new(&folder.0)?);
    let addresses = addresses(address, config.advertise.as_deref());
    let owner = users::name_of(unix::own_uid()).context("cannot look up this user")?;
    let application = Application { member: RaftMember::at(&addresses), user: owner.clone(), identity: None };
    let mut stop_requested = std::pin::pin!(stop_requested);
    if let Some(token_file) = config.join.as_deref().filter(|_| !Log::file(&folder.0).exists()) {
        tokio::select! {
            obtained = member::obtain_keys(folder, &store, token_file, &application) => obtained?,
            () = &mut stop_requested => return Ok(()),
        }
    }
    let identity = Identity::load_or_create(&folder.keys()).with_context(|| folder.keys().display().to_string())?;
    let (authority, secret) = (identity.authority.clone(), identity.owner_secret);
    let owner_token = Token { kind: TokenKind::Client, addresses, authority, secret, fails_over: false };

    let settings = ServerSettings {
        store: store.clone(),
        shards: config.shards.unwrap_or_else(|| (hardware::cpus() as usize / 4).clamp(2, 8)),
        lease: config.lease.unwrap_or(DEFAULT_LEASE),
        allow_simulated: config.allow_simulated,
        owner,
        shared,
        reload,
        start_http: http_starter(folder, &config),
        owner_token: owner_token.clone(),
        bench_time: config.bench_time.unwrap_or(DEFAULT_BENCH_TIME),
        has_run: folder.owner_token().exists(),
        listen: address.to_string(),
        retention: RetentionPolicy { jobs: config.retention, output: config.output_retention },
    };
    let serve_http = |cluster: &Arc<Cluster>| config.http.map(|_| cluster.serve_http()).transpose();
    let (shards, token_file) = (settings.shards, config.join.as_deref());
    let (reception, serving) = if Log::file(&folder.0).exists() {
        let replica = Replica::start(store, settings.has_run, owner_token.clone(), application.member.clone()).await?;
        let leading = Arc::new(OnceLock::new());
        let reception = Reception::Several(replica.clone(), secret, leading.clone());
        let serving = async move {
            let lead = lead(&replica, &leading, settings, policy, has_file, serve_http);
            member::run(&replica, token_file, application, lead, stop_requested).await
        };
        (reception, serving.boxed_local())
    } else {
        let (cluster, ended) = start_actors(settings, policy, None).await?;
        (Reception::Single(cluster.clone()), serve_alone(cluster, ended, stop_requested).boxed_local())
    };
    // After the store, so that a folder with this file has had one.
    if previous.as_ref() != Some(&owner_token) {
        write_durably(&folder.owner_token(), format!("{owner_token}\n").as_bytes())?;
    }
    let own = if shared {
        system::make_passable(&folder.0).and_then(|()| system::listen_for_all(&folder.socket()))
    } else {
        unix::listen(&folder.socket())
    };
    let (_claim, system_wide) = shared.then(|| system::claim(folder)).flatten().unzip();
    for socket in [own?].into_iter().chain(system_wide) {
        actix_rt::spawn(listener::serve_local(reception.clone(), socket));
    }
    reception.cluster().as_ref().map(serve_http).transpose()?;
    if has_file {
        let reception = reception.clone();
        super::on_hangup(async move || {
            if let Some(cluster) = reception.cluster() {
                let _ = cluster.reload().await;
            }
        })?;
    }
    actix_rt::spawn(listener::serve_tls(reception.clone(), tcp, identity.for_serving()?));
    tracing::info!(folder = %folder.0.display(), %address, shards, "server ready");
    launch.announce_ready();

    if serving.await? == End::Restart {
        return Err(super::start_afresh(process::own_binary(), open_files));
    }
    tracing::info!("server stopped");
    std::fs::remove_file(folder.socket()).ok();
    lock.record(&Stopped::default())?;
    if launch == Launch::Embedded {
        std::fs::remove_dir_all(&folder.0)?;
    }
    // The Store may be in the middle of a commit, so the lock must last as long as the process.
    std::mem::forget(lock);
    Ok(())
}

async fn serve_alone(
    cluster: Arc<Cluster>,
    mut ended: oneshot::Receiver<Ending>,
    stop_requested: impl Future<Output = ()>,
) -> anyhow::Result<End> {
    let ending = tokio::select! {
        biased;
        () = stop_requested => {
            cluster.supervisor.send(ToSupervisor::Shutdown);
            ended.await?
        }
        ending = &mut ended => ending?,
        () = cluster.membership.growing.notified() => return Ok(End::Restart),
    };
    ending.map(|()| End::Stop).map_err(|cause| anyhow!(cause))
}

/// Waits to be elected, and then runs the actors for that term.
async fn lead<T>(
    replica: &Arc<Replica>,
    leading: &OnceLock<Arc<Cluster>>,
    settings: ServerSettings,
    mut policy: Arc<Policy>,
    has_file: bool,
    serve_http: impl Fn(&Arc<Cluster>) -> anyhow::Result<T>,
) -> anyhow::Result<End> {
    replica.take_office().await;
    tracing::info!("leading");
    // The file may have changed while this server was following.
    match has_file.then(|| (settings.reload)()) {
        Some(Ok((reread, _))) => policy = Arc::new(reread),
        Some(Err(error)) => tracing::error!(%error, "the configuration stays as it was"),
        None => {}
    }
    let (cluster, ended) = start_actors(settings, policy, Some(replica.clone())).await?;
    serve_http(&cluster)?;
    leading.get_or_init(|| cluster);
    tokio::select! {
        ending = ended => ending?.map(|()| End::Stop).map_err(|cause| anyhow!(cause)),
        () = replica.serve() => Ok(End::Restart),
    }
}

async fn start_actors(
    settings: ServerSettings,
    policy: Arc<Policy>,
    replica: Option<Arc<Replica>>,
) -> anyhow::Result<(Arc<Cluster>, oneshot::Receiver<Ending>)> {
    let store = settings.store.clone();
    let (cluster, ended) =
        Supervisor::start(settings, policy, replica).map_err(|error| anyhow!(store.explain(&error)))?;
    // The first commit records that no node is connected yet. On a full disk, queries cannot wait for it.
    let _ = tokio::time::timeout(FIRST_COMMIT_PATIENCE, cluster.queue.request(|reply| QueueRequest::Barrier { reply }))
        .await;
    Ok((cluster, ended))
}

fn take_folder(folder: &Folder, launch: Launch) -> anyhow::Result<Lock> {
    folder.create()?;
    // A network file system may not pass locks on, so the record counts even where the lock is free.
    if let Some(Holder { host, pid, .. }) = Holder::recorded(&folder.lock()).filter(Holder::is_elsewhere) {
        let lock = folder.lock();
        bail!("its server runs on {host} (pid {pid}); if that one is surely gone, delete {}", lock.display());
    }
    let Some(lock) = Lock::acquire(&folder.lock(), LOCK_PATIENCE)? else {
        let pid = Holder::recorded(&folder.lock()).map(|holder| format!(" (pid {})", holder.pid));
        bail!("a server runs there already{}", pid.unwrap_or_default());
    };
    lock.record(&Holder::this_process(launch == Launch::Background))?;
    Ok(lock)
}

/// So that no one user can fill the server's disk, which would stall all others. Some file systems have no size.
fn safeguards(folder: &Folder) -> std::io::Result<Limits> {
    let disk = rustix::fs::statvfs(&folder.0)?;
    let quarter = (disk.f_blocks.saturating_mul(disk.f_frsize) / 4) >> 20 << 20;
    Ok(Limits((quarter > 0).then_some((Measure::Output, quarter)).into_iter().collect()))
}

fn reloader(in_force: Config, reread: Option<Reread>, safeguards: Limits) -> Reload {
    Arc::new(move || {
        let config = reread.as_ref().ok_or_else(|| Invalid("the server was started without --config".into()))?()?;
        Ok((Policy { safeguards: safeguards.clone(), ..config.policy()? }, in_force.changes_needing_restart(&config)))
    })
}
