//! Setting a host up to run real tasks: what earlier Agents left, cgroups, the journal and the health check.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::config::{AgentConfig, Reread};
use crate::actors::agent::{Agent, Started};
use crate::actors::mailbox::Mailbox;
use crate::actors::meter::Meter;
use crate::agent::health::HealthCheck;
use crate::agent::journal::Journal;
use crate::agent::relay::Relay;
use crate::agent::runners::{Confinement, RunnerEvent, Runners};
use crate::agent::scripts::Scripts;
use crate::agent::state::AgentState;
use crate::exec::cpus::CpuPool;
use crate::exec::gpus::{self, GpuWatch};
use crate::exec::{cgroup, hardware, process, task_dir, tree};
use crate::messages::agent::ToAgentActor;
use crate::messages::wire::hello::Join;
use crate::messages::wire::runner::{NodeCgroup, RunnerSetup};
use crate::model::node::{Enforcement, NodeSpec};
use crate::net::endpoint::Endpoint;
use crate::net::folder::Folder;
use crate::net::lock::Lock;
use crate::net::{system, unix};

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
/// Unlike /tmp, it is seldom kept in memory.
const DEFAULT_SCRATCH: &str = "/var/tmp";
const GPU_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Free space is looked at this often, and the age of cached files every so many times.
const TRIM_INTERVAL: (Duration, u64) = (Duration::from_millis(500), 120);
const DEFAULT_HEALTH_INTERVAL: Duration = Duration::from_secs(60);

/// The node's own folder, once its lock is taken.
pub struct Home {
    pub folder: Folder,
    pub lock: Rc<Lock>,
    pub predecessor: Predecessor,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Predecessor {
    StoppedCleanly,
    Killed,
    /// What it had not synced cannot be relied on. Or there was none.
    LostWithItsHost,
}

pub struct Host<'a> {
    pub home: &'a Home,
    pub config: &'a AgentConfig,
    pub reread: Option<Reread>,
    pub gpus: gpus::Found,
    pub open_files: Option<u64>,
    pub serves_all: bool,
}

/// What lets other users in, for as long as it is kept.
pub type Doors = (Option<system::Public>, Option<system::Claim>);

pub async fn start(
    Host { home, config, reread, gpus, open_files, serves_all }: Host<'_>,
    mut join: Join,
    endpoint: Arc<Endpoint>,
    stop: impl Future<Output = ()> + 'static,
) -> anyhow::Result<(Started, Doors)> {
    // Named after the lock, so that the node's next Agent finds them, and no other node's does.
    let unique = format!("dunlin-{}", join.lock_id.short_hex());
    let public = serves_all.then(|| system::Public::create(&unique)).and_then(|made| {
        made.inspect_err(
            |error| tracing::warn!(%error, "no runtime folder, so other users must be able to reach the node's own"),
        )
        .ok()
    });
    let reachable = public.as_ref().map_or(&home.folder, |public| &public.0);
    let (node, socket, capacity) = (join.spec.name.clone(), reachable.socket(), join.spec.capacity);
    process::become_subreaper()?;
    if home.predecessor == Predecessor::Killed {
        // Its runners have ended its tasks, unless they were killed along with it.
        tree::kill_strays(&socket);
    }
    let memory = capacity.mem.min(hardware::memory());
    let gpus::Found { gpus, watch: gpu_watch, .. } = gpus;
    let cgroup = confine(&unique, config, memory, gpus.can_be_confined());
    join.spec.enforcement = cgroup
        .as_ref()
        .map_or(Enforcement::Watch, |cgroup| if cgroup.v2 { Enforcement::CgroupV2 } else { Enforcement::CgroupV1 });
    // Without a cpuset, binding is worth its cost in flexibility only where memory can be far away.
    let has_cpuset = cgroup.as_ref().is_some_and(|cgroup| cgroup.cpuset.is_some());
    let cpus = CpuPool::of_host(capacity.cpus);
    let binds = !has_cpuset && cpus.numa_nodes() > 1;
    join.spec.confines_cpus = binds || (has_cpuset && cpus.numa_nodes() > 0);
    join.spec.confines_gpus = cgroup.as_ref().is_some_and(|cgroup| cgroup.devices.is_some());
    let confinement = Confinement { memory, offered_memory: capacity.mem, cpus, hooks: config.hooks() };
    let scratch =
        config.scratch.clone().or_else(|| std::env::var_os("TMPDIR").map(Into::into)).filter(|path| path.is_absolute());
    let scratch = scratch.unwrap_or(DEFAULT_SCRATCH.into()).join(&unique);
    task_dir::remove_all(&scratch);
    actix_rt::spawn(trim_caches(scratch.clone()));
    let setup = RunnerSetup {
        node: node.clone(),
        socket: socket.clone(),
        grace: config.grace.unwrap_or(DEFAULT_GRACE),
        open_files,
        cgroup,
        gpus,
        binds,
        scratch,
    };
    let in_use = || format!("cannot use {}", home.folder.0.display());
    let (journal, unreported) =
        Journal::open(&home.folder.0, home.predecessor != Predecessor::LostWithItsHost).with_context(in_use)?;
    let scripts = Scripts::new(reachable.0.join("scripts"), serves_all).with_context(in_use)?;
    let runners = Runners::new(setup.clone(), confinement, scripts, home.lock.clone(), journal);
    let listen = if serves_all { system::listen_for_all } else { unix::listen };
    let (claim, system_wide) = serves_all.then(|| system::claim(&home.folder)).flatten().unzip();
    let in_public = public.as_ref().map(|public| listen(&public.0.socket())).transpose()?;
    let relay = Relay { endpoint: endpoint.clone(), node, key: join.key };
    for listener in [listen(&home.folder.socket())?].into_iter().chain(in_public).chain(system_wide) {
        actix_rt::spawn(relay.clone().serve(listener));
    }

    let mut state = AgentState::resuming(unreported);
    let check = config.health_check.clone().map(|command| HealthCheck { command, setup, lock: home.lock.clone() });
    if let Some(check) = &check {
        // Before joining, so that a sick node never gets a task.
        state.set_health_failure(check.run().await.context("cannot run the health check")?);
    }
    let spec = join.spec.clone();
    let (agent, started) = Agent::start(Meter::single("agent"), endpoint, join, state, runners, stop);
    Runners::attend(&agent, capacity.cpus)?;
    let mut restarts = crate::exec::signals::Signals::catch([libc::SIGUSR2])?;
    agent.send_when(async move {
        restarts.arrival().await;
        ToAgentActor::RestartOnceIdle
    });
    if let Some(reread) = reread {
        let agent = agent.clone();
        super::on_hangup(async move || {
            let (reread, spec, agent) = (reread.clone(), spec.clone(), agent.clone());
            let _ = tokio::task::spawn_blocking(move || reload(&reread, &spec, &agent)).await;
        })?;
    }
    if let Some(watch) = gpu_watch {
        actix_rt::spawn(watch_gpus(Arc::new(watch), agent.clone()));
    }
    if let Some(check) = check {
        let interval = config.health_interval.unwrap_or(DEFAULT_HEALTH_INTERVAL);
        actix_rt::spawn(async move {
            loop {
                tokio::time::sleep(interval).await;
                match check.run().await {
                    Ok(health_failure) => agent.send(ToAgentActor::Health(health_failure)),
                    Err(error) => tracing::warn!(%error, "cannot run the health check"),
                }
            }
        });
    }
    Ok((started, (public, claim)))
}

async fn watch_gpus(watch: Arc<GpuWatch>, agent: Mailbox<ToAgentActor<RunnerEvent>>) {
    loop {
        tokio::time::sleep(GPU_CHECK_INTERVAL).await;
        let watch = watch.clone();
        if let Ok(lost) = tokio::task::spawn_blocking(move || watch.lost()).await {
            agent.send(ToAgentActor::LostGpus(lost));
        }
    }
}

async fn trim_caches(scratch: PathBuf) {
    for round in 1u64.. {
        tokio::time::sleep(TRIM_INTERVAL.0).await;
        let trim = if round % TRIM_INTERVAL.1 == 0 { task_dir::trim_caches } else { task_dir::trim_caches_if_tight };
        let scratch = scratch.clone();
        let _ = tokio::task::spawn_blocking(move || trim(&scratch)).await;
    }
}

fn reload(reread: &Reread, spec: &NodeSpec, agent: &Mailbox<ToAgentActor<RunnerEvent>>) {
    let checked = reread().map(|config| config.agent).and_then(|config| {
        NodeSpec { resources: config.resources.clone(), ..spec.clone() }.validate().map(|()| config)
    });
    match checked {
        Ok(config) => {
            agent.send(ToAgentActor::Executor(RunnerEvent::SetHooks(config.hooks())));
            agent.send(ToAgentActor::Redescribe(config.labels, config.resources));
            tracing::info!("reloaded labels, resources, prolog and epilog");
        }
        Err(error) => tracing::error!(%error, "the configuration stays as it was"),
    }
}

fn confine(name: &str, config: &AgentConfig, memory: u64, has_gpus: bool) -> Option<NodeCgroup> {
    let made = (config.cgroups != Some(false)).then(|| cgroup::create(name, memory, has_gpus))?;
    made.inspect_err(|error| tracing::info!(%error, "no cgroups here, so the tasks' memory is watched instead")).ok()
}
