//! `dunlin agent`: makes this host a node, until it is told to stop.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};

use super::config::AgentConfig;
use super::launch::Launch;
use crate::actors::agent::{Agent, Runners, ToAgentActor, relay};
use crate::actors::mailbox::Mailbox;
use crate::actors::meter::Meter;
use crate::exec::{hardware, process};
use crate::messages::hello::{Join, Role, Secret};
use crate::messages::runner::RunnerSetup;
use crate::model::node::NodeSpec;
use crate::model::resources::Resources;
use crate::net::endpoint::Endpoint;
use crate::net::folder::{Folder, read_or_create};
use crate::net::lock::{Holder, Lock, Stopped};
use crate::net::token::Token;
use crate::net::unix;

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
/// The runners of an Agent that was killed hold its lock until their tasks are dead, or found to be stuck.
const LOCK_PATIENCE: Duration = Duration::from_secs(8);

pub fn node_name(config: &AgentConfig) -> String {
    config.name.clone().unwrap_or_else(hardware::host_name)
}

pub async fn run(folder: &Folder, config: AgentConfig, launch: Launch) -> anyhow::Result<()> {
    let open_files = super::prepare_process()?;
    let endpoint = Arc::new(endpoint(folder, &config, launch)?);
    let spec = node_spec(&config)?;
    let name = spec.name.clone();
    let home = folder.node(&name);
    let in_use = || format!("cannot use {}", home.0.display());
    folder.create().with_context(|| format!("cannot use {}", folder.0.display()))?;
    let lock = Rc::new(take_folder(&home, launch).with_context(in_use)?);
    let key = read_or_create(&home.keys(), || Ok(Secret::generate())).with_context(in_use)?;
    let stop_requested = launch.stop_requested()?;
    process::become_subreaper()?;

    let setup = RunnerSetup {
        node: name.clone(),
        socket: home.socket(),
        grace: config.grace.unwrap_or(DEFAULT_GRACE),
        open_files,
    };
    let runners = Runners::new(setup, &home, lock.clone()).with_context(in_use)?;
    actix_rt::spawn(relay(unix::listen(&home.socket())?, endpoint.clone(), Role::Relay { node: name, key }));
    let (agent, unstarted) = Mailbox::new("agent", Meter::single("agent"));
    Runners::attend(&agent, spec.capacity.cpus)?;
    let started = Agent::start(unstarted, &agent, endpoint, Join { spec, key, instance: rand::random() }, runners);
    agent.send_when(async {
        stop_requested.await;
        ToAgentActor::Shutdown
    });
    if started.ready.await.is_ok() {
        launch.announce_ready();
    }

    let interrupted_tasks = started.ended.await?.map_err(|cause| anyhow!(cause))?;
    tracing::info!(interrupted_tasks, "agent stopped");
    std::fs::remove_file(home.socket()).ok();
    Ok(lock.record(&Stopped { interrupted_tasks })?)
}

fn endpoint(folder: &Folder, config: &AgentConfig, launch: Launch) -> anyhow::Result<Endpoint> {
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
    Ok(token.map_or_else(|| Endpoint::Folder(folder.clone()), Endpoint::Token))
}

fn node_spec(config: &AgentConfig) -> anyhow::Result<NodeSpec> {
    let spec = NodeSpec {
        name: node_name(config),
        capacity: Resources {
            cpus: config.cpus.map_or_else(hardware::cpus, u64::from),
            mem: config.mem.unwrap_or_else(hardware::memory),
        },
        gpus: config.gpus.unwrap_or_else(hardware::gpus),
        resources: config.resources.clone(),
        labels: config.labels.clone(),
        simulated: false,
    };
    spec.validate().context("choose a name with --name")?;
    Ok(spec)
}

fn take_folder(home: &Folder, launch: Launch) -> anyhow::Result<Lock> {
    home.create()?;
    let agent_lives = Holder::current(&home.lock()).is_some_and(|holder| holder.is_alive());
    let patience = if agent_lives { LOCK_PATIENCE / 8 } else { LOCK_PATIENCE };
    let Some(lock) = Lock::acquire(&home.lock(), patience)? else {
        bail!("an agent of that name runs already; choose another with --name");
    };
    lock.record(&Holder::this_process(launch == Launch::Background))?;
    Ok(lock)
}
