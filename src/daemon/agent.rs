//! `dunlin agent`: makes this host a node, until it is told to stop.

use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use rustix::process::{Resource, getrlimit};

use super::config::{AgentConfig, Reread};
use super::launch::Launch;
use super::real_node::{self, Home, Host, Predecessor};
use super::start_afresh;
use crate::actors::agent::{Agent, Failure, Started};
use crate::actors::meter::Meter;
use crate::agent::simulated::Simulated;
use crate::agent::state::AgentState;
use crate::exec::{gpus, hardware, process, tree, users};
use crate::messages::wire::hello::{Join, Secret};
use crate::model::features::Features;
use crate::model::limits::GPUS_PER_NODE;
use crate::model::node::{Facts, NodeSpec, is_name_char};
use crate::model::resources::Resources;
use crate::model::time::Timestamp;
use crate::net::endpoint::Endpoint;
use crate::net::folder::{Folder, read_or_create};
use crate::net::lock::{Holder, Lock, Stopped};
use crate::net::server_list::ServerList;
use crate::net::token::Token;
use crate::net::{system, unix};

const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// The runners of an Agent that was killed hold its lock until their tasks are dead.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const SPARE_DESCRIPTORS: u64 = 32;

pub fn node_name(config: &AgentConfig) -> String {
    let host = || hardware::host_name().replace(|c| !is_name_char(c), "");
    config.name.clone().unwrap_or_else(host)
}

/// With `simulate`, this process is that many simulated nodes instead of one real one.
pub async fn run(
    folder: &Folder,
    config: AgentConfig,
    reread: Option<Reread>,
    simulate: Option<u32>,
    launch: Launch,
) -> anyhow::Result<()> {
    let open_files = super::prepare_process()?;
    let found = gpus::find(config.gpus.map(|count| count.min(GPUS_PER_NODE)));
    let spec = node_spec(&config, &found, simulate.is_some())?;
    // No node's name has a '+', so simulated nodes do not share the folder of the real one that they are named after.
    let own = folder.node(&format!("{}{}", spec.name, if simulate.is_some() { "+simulated" } else { "" }));
    let endpoint = Arc::new(endpoint(folder, &own, &config, launch)?);
    let in_use = || format!("cannot use {}", own.0.display());
    folder.create().with_context(|| format!("cannot use {}", folder.0.display()))?;
    let home = take_folder(&own, launch).with_context(in_use)?;
    let key = read_or_create(&own.keys(), || Ok(Secret::generate())).with_context(in_use)?;
    let join = Join { spec, key, instance: rand::random(), lock_id: home.lock.id()? };
    let (signalled, left) = (launch.stop_requested()?, config.expires_at.map(|at| at.since(Timestamp::now())));
    let stop_requested = tokio::time::timeout(left.unwrap_or(Duration::MAX), signalled).map(drop).shared();
    let (nodes, _doors) = match simulate {
        Some(count) => (start_simulated(count, &endpoint, &join, &stop_requested)?, None),
        None => {
            if launch.serves_all() {
                [&folder.0, &folder.nodes(), &own.0]
                    .into_iter()
                    .try_for_each(|folder| system::make_passable(folder))
                    .with_context(in_use)?;
                // So that a user whose DUNLIN_DIR is this folder finds the node in it.
                std::fs::set_permissions(folder.nodes(), std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
            }
            let host =
                Host { home: &home, config: &config, reread, gpus: found, open_files, serves_all: launch.serves_all() };
            let (started, doors) = real_node::start(host, join, endpoint, stop_requested).await?;
            (vec![started], Some(doors))
        }
    };
    let (ready, ended): (Vec<_>, Vec<_>) = nodes.into_iter().map(|started| (started.ready, started.ended)).unzip();
    if try_join_all(ready).await.is_ok() {
        launch.announce_ready();
    }

    let interrupted_tasks =
        match try_join_all(ended.into_iter().map(async |ended| ended.await.unwrap_or(Err(Failure::Panicked)))).await {
            Ok(counts) => counts.into_iter().sum(),
            Err(Failure::Panicked) => {
                // The pause keeps a lasting fault from spinning.
                tokio::time::sleep(RESTART_PAUSE).await;
                return Err(start_afresh(process::own_binary(), open_files));
            }
            Err(Failure::Restarting) => {
                tracing::info!("the agent restarts");
                home.lock.record(&Stopped { interrupted_tasks: 0 })?;
                return Err(start_afresh(Command::new(process::installed_binary()?), open_files));
            }
            Err(fatal) => return Err(fatal.into()),
        };
    tracing::info!(interrupted_tasks, "agent stopped");
    std::fs::remove_file(own.socket()).ok();
    Ok(home.lock.record(&Stopped { interrupted_tasks })?)
}

fn start_simulated(
    count: u32,
    endpoint: &Arc<Endpoint>,
    join: &Join,
    stop: &(impl Future<Output = ()> + Clone + 'static),
) -> anyhow::Result<Vec<Started>> {
    if let Some(limit) =
        getrlimit(Resource::Nofile).current.filter(|limit| u64::from(count) + SPARE_DESCRIPTORS > *limit)
    {
        bail!("each simulated node takes a descriptor, and the hard limit on open files is {limit}");
    }
    let meter = Meter::summed("agents");
    let start = |number| {
        let spec = NodeSpec { name: format!("{}-{number}", join.spec.name), simulated: true, ..join.spec.clone() };
        Agent::start(
            meter.clone(),
            endpoint.clone(),
            Join { spec, ..*join },
            AgentState::default(),
            Simulated::default(),
            stop.clone(),
        )
        .1
    };
    Ok((0..count).map(start).collect())
}

fn endpoint(folder: &Folder, own: &Folder, config: &AgentConfig, launch: Launch) -> anyhow::Result<Endpoint> {
    // One configuration file may serve every host, but the node that `up` starts belongs to the server beside it.
    let token = match config.token_file.as_deref().filter(|_| launch == Launch::Foreground) {
        Some(path) => Some(Token::read(path)?),
        None => Token::from_environment()?,
    };
    if token.is_none() && !folder.holds_cluster() {
        tracing::warn!(
            "no token was given, by --token-file or DUNLIN_TOKEN, so this node waits for a server in its folder"
        );
    }
    let server_list = token.map(|token| Arc::new(ServerList::new(token, own.0.join("servers.json"))));
    Ok(server_list.map_or_else(|| Endpoint::Folder(folder.clone()), Endpoint::ServerList))
}

fn node_spec(config: &AgentConfig, found: &gpus::Found, simulated: bool) -> anyhow::Result<NodeSpec> {
    let own_user = Some(unix::own_uid()).filter(|uid| *uid != 0 && !simulated).map(users::name_of);
    let spec = NodeSpec {
        name: node_name(config),
        capacity: Resources {
            cpus: config.cpus.map_or_else(hardware::cpus, u64::from),
            mem: config.mem.unwrap_or_else(hardware::memory),
        },
        // A count past the limit is kept, to be refused below.
        gpus: config
            .gpus
            .filter(|count| simulated || *count > GPUS_PER_NODE)
            .unwrap_or(found.gpus.offered.len() as u32),
        facts: Facts { gpu_model: found.model.clone(), gpu_mem: found.mem, ..hardware::facts() },
        unprivileged: own_user.transpose().context("cannot look up this user")?,
        resources: config.resources.clone(),
        labels: config.labels.clone(),
        expires_at: config.expires_at,
        features: Features::of_this_version(),
        ..NodeSpec::default()
    };
    crate::model::node::validate_name(&spec.name).context("choose a name with --name")?;
    spec.validate()?;
    Ok(spec)
}

fn take_folder(folder: &Folder, launch: Launch) -> anyhow::Result<Home> {
    folder.create()?;
    let this = Holder::this_process(launch == Launch::Background);
    let mut lock = Lock::acquire(&folder.lock(), LOCK_PATIENCE)?;
    let has_died = |holder: Holder| !holder.is_elsewhere() && (!holder.is_alive() || holder.pid == this.pid);
    if lock.is_none() && Holder::recorded(&folder.lock()).is_none_or(has_died) {
        tree::kill_runners(&folder.lock());
        lock = Lock::acquire(&folder.lock(), 8 * LOCK_PATIENCE)?;
    }
    let Some(lock) = lock else { bail!("an agent of that name runs already; choose another with --name") };
    let predecessor = match Holder::recorded(&folder.lock()) {
        Some(earlier) if earlier.boot == this.boot => Predecessor::Killed,
        None if Stopped::recorded(&folder.lock()).is_some() => Predecessor::StoppedCleanly,
        _ => Predecessor::LostWithItsHost,
    };
    lock.record(&this)?;
    Ok(Home { folder: folder.clone(), lock: Rc::new(lock), predecessor })
}
