//! `dunlin server`: takes the folder, opens the sockets, and runs the actors until it is told to stop.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

use super::config::{Config, Reread, ServerConfig};
use super::launch::Launch;
use super::member::{self, End};
use crate::actors::cluster::{Cluster, Reload, ServerSettings, StartHttp};
use crate::actors::janitor::Retention;
use crate::actors::listener::{self, Reception};
use crate::actors::replica::Replica;
use crate::actors::supervisor::{Ending, Supervisor, ToSupervisor};
use crate::exec::{hardware, process, users};
use crate::messages::hello::TokenKind;
use crate::messages::servers::{Application, Member};
use crate::model::Invalid;
use crate::model::policy::Policy;
use crate::net::folder::{Folder, write_durably};
use crate::net::identity::Identity;
use crate::net::lock::{Holder, Lock, Stopped};
use crate::net::token::Token;
use crate::net::{system, unix};
use crate::store::Location;
use crate::store::replica::Log;
use crate::web;

const DEFAULT_LEASE: Duration = Duration::from_secs(60);
const DEFAULT_BENCH_TIME: Duration = Duration::from_secs(30);
const FIRST_COMMIT_PATIENCE: Duration = Duration::from_secs(5);
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;

pub async fn run(folder: &Folder, config: Config, reread: Option<Reread>, launch: Launch) -> anyhow::Result<()> {
    let (has_file, reload) = (reread.is_some(), reloader(config.clone(), reread));
    let (policy, config, shared) = (Arc::new(config.policy()?), config.server, launch.serves_all());
    let open_files = super::prepare_process()?;
    let stop_requested = launch.stop_requested(!has_file)?;
    let lock = take_folder(folder, launch).with_context(|| format!("cannot use {}", folder.0.display()))?;
    let previous = Token::read(&folder.owner_token()).ok();
    let tcp = listen(config.listen, previous.as_ref())?;
    let (address, store) = (tcp.local_addr()?, Location::new(&folder.0)?);
    let addresses = addresses(address, config.advertise.as_deref());
    let owner = users::name_of(unix::own_uid()).context("cannot look up this user")?;
    let application = Application { member: Member::at(&addresses), user: owner.clone(), seat: None };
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
        retention: Retention { jobs: config.retention, output: config.output_retention },
    };
    let (reception, ended) = if Log::file(&folder.0).exists() {
        let replica = Replica::start(store, settings.has_run, owner_token.clone(), application.member.clone()).await?;
        (Reception::Several(replica, secret), None)
    } else {
        let (cluster, ended) = start_actors(settings.clone(), policy.clone(), None).await?;
        (Reception::Single(cluster), Some(ended))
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
    let (_claim, system_wide) = shared.then(system::claim).flatten().unzip();
    for socket in [own?].into_iter().chain(system_wide) {
        actix_rt::spawn(listener::serve_local(reception.clone(), socket));
    }
    let serve_http = |cluster: &Arc<Cluster>| config.http.map(|_| cluster.serve_http()).transpose();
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
    tracing::info!(folder = %folder.0.display(), %address, shards = settings.shards, "server ready");
    launch.announce_ready();

    let end = match (reception, ended) {
        (Reception::Single(cluster), Some(mut ended)) => tokio::select! {
            biased;
            () = stop_requested => {
                cluster.supervisor.send(ToSupervisor::Shutdown);
                ended.await?.map(|()| End::Stop)
            }
            ending = &mut ended => ending?.map(|()| End::Stop),
            () = cluster.growing.notified() => Ok(End::Restart),
        }
        .map_err(|cause| anyhow!(cause))?,
        (Reception::Single(_), None) => End::Stop,
        (Reception::Several(replica, _), _) => {
            let lead = async {
                replica.take_office().await;
                tracing::info!("leading");
                // The file may have changed while this server was following.
                let policy = has_file
                    .then(|| {
                        (settings.reload)()
                            .inspect_err(|error| tracing::error!(%error, "the configuration stays as it was"))
                            .ok()
                    })
                    .flatten()
                    .map_or(policy, |(policy, _)| Arc::new(policy));
                let (cluster, ended) = start_actors(settings.clone(), policy, Some(replica.clone())).await?;
                serve_http(&cluster)?;
                tokio::select! {
                    ending = ended => ending?.map(|()| End::Stop).map_err(|cause| anyhow!(cause)),
                    () = replica.serve(cluster) => Ok(End::Restart),
                }
            };
            member::run(&replica, config.join.as_deref(), application, lead, stop_requested).await?
        }
    };
    if end == End::Restart {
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

async fn start_actors(
    settings: ServerSettings,
    policy: Arc<Policy>,
    replica: Option<Arc<Replica>>,
) -> anyhow::Result<(Arc<Cluster>, oneshot::Receiver<Ending>)> {
    let store = settings.store.clone();
    let (cluster, ended) =
        Supervisor::start(settings, policy, replica).map_err(|error| anyhow!(store.explain(&error)))?;
    // The first commit records that no node is connected yet. On a full disk, queries cannot wait for it.
    let _ = tokio::time::timeout(FIRST_COMMIT_PATIENCE, cluster.queue.change(|_| ())).await;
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

/// A free port, once chosen, is kept, so that tokens stay good across restarts.
fn listen(wanted: Option<SocketAddr>, previous: Option<&Token>) -> anyhow::Result<TcpListener> {
    let wanted = wanted.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    let kept_port = previous.and_then(|token| token.addresses.last()?.rsplit_once(':')?.1.parse().ok());
    if let Some(port) = kept_port.filter(|_| wanted.port() == 0) {
        match bind((wanted.ip(), port).into()) {
            Ok(listener) => return Ok(listener),
            Err(error) => {
                tracing::warn!(port, %error, "cannot keep the port; nodes that joined by token need a new one")
            }
        }
    }
    bind(wanted).with_context(|| format!("cannot listen on {wanted}"))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// What tokens list. The last always has the port that is bound.
fn addresses(bound: SocketAddr, advertise: Option<&str>) -> Vec<String> {
    let at = |ip: IpAddr| SocketAddr::new(ip, bound.port()).to_string();
    let mut addresses: Vec<String> = Vec::new();
    match advertise.map(|host| (host, host.trim_matches(['[', ']']).parse())) {
        Some((_, Ok(ip))) => addresses.push(at(ip)),
        Some((host, _)) if host.contains(':') => addresses.push(host.into()),
        Some((host, _)) => addresses.push(format!("{host}:{}", bound.port())),
        None if bound.ip().is_unspecified() => {
            addresses.extend(interface_addresses(bound.is_ipv6()).map(at));
            addresses.push(format!("{}:{}", hardware::host_name(), bound.port()));
        }
        None => {}
    }
    addresses.push(at(if bound.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { bound.ip() }));
    addresses.dedup();
    addresses
}

fn interface_addresses(ipv6_too: bool) -> impl Iterator<Item = IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    let addresses = interfaces.filter_map(move |address| {
        let ipv6 =
            address.as_sockaddr_in6().map(|address| address.ip()).filter(|ip| ipv6_too && !ip.is_unicast_link_local());
        ipv6.map(IpAddr::from).or(address.as_sockaddr_in().map(|address| address.ip().into()))
    });
    addresses.filter(|ip| !ip.is_loopback())
}

fn http_starter(folder: &Folder, config: &ServerConfig) -> StartHttp {
    let (folder, config) = (folder.clone(), config.clone());
    Arc::new(move |cluster| {
        let wanted = config.http.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let listener =
            bind(wanted).and_then(TcpListener::into_std).with_context(|| format!("cannot serve HTTP on {wanted}"))?;
        let advertised = config.advertise.as_deref().map(|given| match given.trim_matches(['[', ']']) {
            ip if ip.parse::<IpAddr>().is_ok() => ip.to_owned(),
            _ => given.rsplit_once(':').map_or(given, |(host, _)| host).trim_matches(['[', ']']).to_owned(),
        });
        let mut names = Vec::from_iter(advertised.filter(|_| !wanted.ip().is_loopback()));
        if wanted.ip().is_unspecified() {
            names.extend([hardware::host_name(), "localhost".into(), Ipv4Addr::LOCALHOST.to_string()]);
            names.extend(interface_addresses(wanted.is_ipv6()).map(|ip| ip.to_string()));
        } else {
            names.push(wanted.ip().to_string());
        }
        let pem_files = config.http_certificate.clone().zip(config.http_key.clone());
        web::start(cluster, listener, web::Settings { folder: folder.clone(), names, pem_files })
    })
}

fn reloader(in_force: Config, reread: Option<Reread>) -> Reload {
    Arc::new(move || {
        let config = reread.as_ref().ok_or_else(|| Invalid("the server was started without --config".into()))?()?;
        Ok((config.policy()?, in_force.changes_needing_restart(&config)))
    })
}
