//! Setting a host up to run real tasks: what earlier Agents left, cgroups, the journal and the health check.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::config::AgentConfig;
use crate::actors::agent::{Agent, Confinement, HealthCheck, Runners, Started, ToAgentActor, relay};
use crate::actors::meter::Meter;
use crate::exec::{cgroup, hardware, process, tree};
use crate::messages::hello::{Join, Role};
use crate::messages::runner::{NodeCgroup, RunnerSetup};
use crate::model::ids::Digest;
use crate::model::node::Enforcement;
use crate::net::endpoint::Endpoint;
use crate::net::folder::Folder;
use crate::net::lock::Lock;
use crate::net::unix;
use crate::sched::local::Local;
use crate::store::journal::Journal;

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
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

pub async fn start(
    home: &Home,
    config: &AgentConfig,
    mut join: Join,
    endpoint: Arc<Endpoint>,
    open_files: Option<u64>,
    stop: impl Future<Output = ()> + 'static,
) -> anyhow::Result<Started> {
    let (node, socket, capacity) = (join.spec.name.clone(), home.folder.socket(), join.spec.capacity);
    process::become_subreaper()?;
    if home.predecessor == Predecessor::Killed {
        // Its runners have ended its tasks, unless they were killed along with it.
        tree::kill_strays(&socket);
    }
    let memory = capacity.mem.min(hardware::memory());
    let cgroup = confine(join.seat, config, memory);
    join.spec.enforcement = cgroup
        .as_ref()
        .map_or(Enforcement::Watch, |cgroup| if cgroup.v2 { Enforcement::CgroupV2 } else { Enforcement::CgroupV1 });
    let confines_cpus = cgroup.as_ref().is_some_and(|cgroup| cgroup.cpuset.is_some());
    let confinement =
        Confinement { memory, cpus: if confines_cpus { cpus_to_hand_out(capacity.cpus) } else { VecDeque::new() } };
    join.spec.confines_cpus = !confinement.cpus.is_empty();

    let setup = RunnerSetup {
        node: node.clone(),
        socket: socket.clone(),
        grace: config.grace.unwrap_or(DEFAULT_GRACE),
        open_files,
        cgroup,
    };
    let in_use = || format!("cannot use {}", home.folder.0.display());
    let (journal, unreported) =
        Journal::open(&home.folder.0, home.predecessor != Predecessor::LostWithItsHost).with_context(in_use)?;
    let runners =
        Runners::new(setup.clone(), confinement, &home.folder, home.lock.clone(), journal).with_context(in_use)?;
    actix_rt::spawn(relay(unix::listen(&socket)?, endpoint.clone(), Role::Relay { node, key: join.key }));

    let mut local = Local::resuming(unreported);
    let check = config.health_check.clone().map(|command| HealthCheck { command, setup, lock: home.lock.clone() });
    if let Some(check) = &check {
        // Before joining, so that a sick node never gets a task.
        local.set_ailment(check.run().await.context("cannot run the health check")?);
    }
    let (agent, started) = Agent::start(Meter::single("agent"), endpoint, join, local, runners, stop);
    Runners::attend(&agent, capacity.cpus)?;
    if let Some(check) = check {
        let interval = config.health_interval.unwrap_or(DEFAULT_HEALTH_INTERVAL);
        actix_rt::spawn(async move {
            loop {
                tokio::time::sleep(interval).await;
                match check.run().await {
                    Ok(ailment) => agent.send(ToAgentActor::Health(ailment)),
                    Err(error) => tracing::warn!(%error, "cannot run the health check"),
                }
            }
        });
    }
    Ok(started)
}

fn confine(seat: Digest, config: &AgentConfig, memory: u64) -> Option<NodeCgroup> {
    // Named after the lock, so that the node's next Agent finds it, and no other node's does.
    let Digest([a, b, c, d, e, f, ..]) = seat;
    let name = format!("dunlin-{:012x}", u64::from_be_bytes([0, 0, a, b, c, d, e, f]));
    let made = (config.cgroups != Some(false)).then(|| cgroup::create(&name, memory))?;
    made.inspect_err(|error| tracing::info!(%error, "no cgroups here, so the tasks' memory is watched instead")).ok()
}

/// None if the node offers more CPUs than it has. Nodes that share a host begin at random places, so as to collide less.
fn cpus_to_hand_out(offered: u64) -> VecDeque<usize> {
    let mut cpus: VecDeque<usize> = hardware::allowed_cpus().collect();
    if offered > cpus.len() as u64 || cpus.is_empty() {
        return VecDeque::new();
    }
    cpus.rotate_left(rand::random_range(0..cpus.len()));
    cpus
}
