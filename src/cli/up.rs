//! `up` and `down`: a server and one node in the background. They are two processes, so tasks outlast the server.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Args;
use rustix::process::{Pid, Signal};

use super::Place;
use super::daemons::{Capacity, Common, ServerFlags};
use super::error::{Done, Failure};
use super::output::{plural, say};
use crate::client::{Client, ClientError, pick};
use crate::daemon::agent::node_name;
use crate::daemon::config::Config;
use crate::daemon::launch::Launch;
use crate::messages::views::PoolView;
use crate::messages::wire::client::Request;
use crate::messages::wire::raft::LOG_FILE;
use crate::model::node::NodeState;
use crate::model::resources::Resources;
use crate::model::text::OsText;
use crate::net::endpoint::Endpoint;
use crate::net::folder::{Folder, read_or_create, write_durably};
use crate::net::lock::{Holder, Lock, Stopped};
use crate::net::system;
use crate::net::unix::own_uid;

/// For another `up` or `down` to finish, and for a node that was running already to find the new server.
const PATIENCE: Duration = Duration::from_secs(60);
const SERVER_FLAGS: [&str; 5] = ["listen", "http", "advertise", "shards", "allow-simulated"];
const NODE_FLAGS: [&str; 2] = ["cpus", "mem"];
const NO_NODE: &str = "no-node";
const RUNS_AGAIN: &str = "each runs again after the next `dunlin up`, unless it is --no-rerun";

#[derive(Args)]
pub struct Up {
    #[command(flatten)]
    capacity: Capacity,
    /// Start only the server, until an `up` with --node, --cpus or --mem
    #[arg(long, conflicts_with_all = ["node", "cpus", "mem"])]
    no_node: bool,
    /// Start a node too, after an earlier --no-node
    #[arg(long)]
    node: bool,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    common: Common,
}

/// Flags by name. An empty value is a flag that takes none.
type Flags = BTreeMap<String, OsText>;

impl Up {
    pub async fn execute(self, place: &Place) -> Done {
        self.common.load()?;
        let folder = place.folder()?;
        folder.create().with_context(|| format!("cannot use {}", folder.0.display()))?;
        let _turn = take_turn(&folder)?;
        // A plain `up` after a crash must bring back the same cluster, on the same address and with the same capacity.
        let memory = folder.0.join("up.json");
        let mut earlier: Flags = read_or_create(&memory, || Ok(Flags::new()))?;
        let asks_for_node = self.node || self.capacity.cpus.is_some() || self.capacity.mem.is_some();
        let had_no_node = earlier.remove(NO_NODE).is_some();
        let no_node = (had_no_node && !asks_for_node) || self.no_node;
        let flags: Flags = earlier.clone().into_iter().chain(self.flags()?).collect();
        let config = flags.get("config").map(|path| Config::load(path.as_os_str().as_ref())).transpose()?;
        let name = node_name(&config.unwrap_or_default().agent);

        let mut client = Client::new(Endpoint::Folder(folder.clone()));
        let server_ran = client.tell(&Request::Ping(Vec::new())).await.is_ok();
        let node_ran = no_node || is_running(&folder.node(&name));
        let mut in_force = earlier;
        in_force.extend(no_node.then(|| (NO_NODE.into(), OsText::default())));
        remember(&memory, &in_force);
        for (daemon, ran, foreign) in [("server", server_ran, &NODE_FLAGS[..]), ("agent", node_ran, &SERVER_FLAGS[..])]
        {
            let own: Flags = flags.clone().into_iter().filter(|(name, _)| !foreign.contains(&name.as_str())).collect();
            if !ran {
                let started = Launch::Background.start(daemon, &folder, &own.iter().map(argument).collect::<Vec<_>>());
                drop(if daemon == "agent" {
                    started.context("the server is up, but its node is not")
                } else {
                    started
                }?);
                in_force.extend(own);
                remember(&memory, &in_force);
            }
        }
        let state = if server_ran && node_ran { "is up already" } else { "is up" };
        let node = match no_node {
            true if self.no_node => String::new(),
            true => ", without a node as before; `dunlin up --node` adds one".into(),
            false => format!(", with {}", await_node(&mut client, &name).await?),
        };
        say!("the cluster in {} {state}{node}", folder.0.display());
        if place.0.is_none() && !server_ran && own_uid() != 0 && system::socket().is_some() {
            say!(
                "note: this host has a shared cluster too, but your commands now go to your own, until you delete its folder"
            );
        }
        for flag in flags.iter().filter(|(name, value)| in_force.get(*name) != Some(value)) {
            say!("warning: {} was not applied; to change what runs, `dunlin down` first", argument(flag).display());
        }
        Ok(())
    }

    fn flags(&self) -> io::Result<Flags> {
        fn text(value: Option<impl ToString>) -> Option<OsText> {
            value.map(|value| value.to_string().into())
        }
        let (ServerFlags { listen, http, advertise, shards, allow_simulated }, common) = (&self.server, &self.common);
        let values = [
            ("listen", text(*listen)),
            ("http", text(*http)),
            ("advertise", text(advertise.as_ref())),
            ("shards", text(*shards)),
            ("allow-simulated", text(allow_simulated.then_some(""))),
            ("cpus", text(self.capacity.cpus)),
            ("mem", text(self.capacity.mem.map(|bytes| format!("{bytes}B")))),
            ("config", common.config.as_ref().map(std::path::absolute).transpose()?.map(Into::into)),
            ("log-format", text(common.log_format)),
            ("log-level", text(common.log_level)),
        ];
        Ok(values.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
    }
}

/// A full disk must not keep the cluster down, since `prune` needs it.
fn remember(memory: &Path, flags: &Flags) {
    let write = || {
        let text = serde_json::to_vec(flags)?;
        if std::fs::read(memory)? == text { Ok(()) } else { write_durably(memory, &text) }
    };
    if let Err(error) = write() {
        say!("warning: the next `dunlin up` will not remember these options: {}: {error}", memory.display());
    }
}

fn argument((name, value): (&String, &OsText)) -> OsString {
    let equals = if value.0.is_empty() { "" } else { "=" };
    [format!("--{name}{equals}").as_ref(), value.as_os_str()].into_iter().collect()
}

fn take_turn(folder: &Folder) -> anyhow::Result<Lock> {
    let lock = Lock::acquire(&folder.0.join("up.lock"), PATIENCE);
    lock.with_context(|| format!("cannot use {}", folder.0.display()))?
        .context("another `dunlin up` or `dunlin down` is still at work")
}

fn is_running(daemon: &Folder) -> bool {
    Holder::current(&daemon.lock()).is_some_and(|holder| holder.is_alive())
}

/// Returns a description of the node.
async fn await_node(client: &mut Client, name: &str) -> Result<String, Failure> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match client.node(name).await {
            Ok(node) if node.state != NodeState::Lost => {
                return Ok(format!("node {name} ({})", Resources { cpus: node.cpus, mem: node.mem }));
            }
            _ if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(10)).await,
            _ => return Err(Failure::Refused(format!("the node {name} runs but has not joined; its log says why"))),
        }
    }
}

pub async fn down(place: &Place) -> Done {
    let folder = place.folder()?;
    if !folder.holds_cluster() {
        say!("there is no cluster in {}", folder.0.display());
        return Ok(());
    }
    let _turn = take_turn(&folder)?;
    let mut stopped_any = false;
    // Nodes first, so that the server hears what became of their tasks.
    for entry in std::fs::read_dir(folder.nodes()).into_iter().flatten() {
        let node = Folder(entry?.path());
        if stop(&node)? {
            stopped_any = true;
            if let Some(count @ 1..) = Stopped::recorded(&node.lock()).map(|stopped| stopped.interrupted_tasks as u64) {
                let tasks = plural(count, "running task");
                say!("interrupted {tasks}; {RUNS_AGAIN}");
            }
        }
    }
    let mut is_vacated = true;
    // One of several servers leaves the pools to the others.
    if started_by_up(&folder).is_some_and(|server| server.is_alive()) && !folder.0.join(LOG_FILE).exists() {
        // A server that does not answer must be stopped all the same.
        is_vacated = vacate_pools(&folder).await.unwrap_or_else(|cause| {
            say!("warning: if the cluster has pools, their allocations stay: {cause}");
            true
        });
    }
    stopped_any |= stop(&folder)?;
    if let Some(Holder { pid, host, .. }) = Holder::current(&folder.lock()) {
        let message = format!("the server (pid {pid} on {host}) was not started by `dunlin up` here, so it goes on");
        if !stopped_any {
            return Err(Failure::Refused(message));
        }
        say!("{message}");
    } else {
        say!("the cluster in {} is down{}", folder.0.display(), if stopped_any { "" } else { " already" });
    }
    if is_vacated { Ok(()) } else { Err(Failure::Exit(1)) }
}

/// Allocations cost their owner for as long as they last. Returns whether none is left.
async fn vacate_pools(folder: &Folder) -> Result<bool, ClientError> {
    let mut client = Client::new(Endpoint::Folder(folder.clone()));
    let names = |pool: &PoolView| {
        let likely = pool.allocations.iter().filter(|one| one.is_likely());
        Vec::from_iter(likely.map(|one| one.id.clone().unwrap_or_else(|| one.node.clone())))
    };
    for pool in client.ask(&Request::Pools, pick!(Pools)).await?.iter().filter(|pool| !names(pool).is_empty()) {
        let allocations = plural(names(pool).len() as u64, "allocation");
        say!("giving up {allocations} of the pool {}; tasks there are interrupted, and {RUNS_AGAIN}", pool.name);
    }
    let mut left = client.ask(&Request::VacatePools, pick!(Pools)).await?;
    left.retain(|pool| !names(pool).is_empty());
    for pool in &left {
        let cause = pool.trouble.as_deref().unwrap_or("it took too long");
        say!(
            "error: the pool {} could not give up {}, so end that yourself: {cause}",
            pool.name,
            names(pool).join(", ")
        );
    }
    Ok(left.is_empty())
}

fn started_by_up(daemon: &Folder) -> Option<Holder> {
    Holder::current(&daemon.lock()).filter(|holder| holder.background && !holder.is_elsewhere())
}

/// Returns whether `up` had started a daemon there.
fn stop(daemon: &Folder) -> Result<bool, Failure> {
    let Some(holder) = started_by_up(daemon) else { return Ok(false) };
    if let Some(pid) = Pid::from_raw(holder.pid.max(0)).filter(|_| holder.is_alive()) {
        rustix::process::kill_process(pid, Signal::TERM).map_err(io::Error::from)?;
    }
    Lock::wait_for_release(&daemon.lock())?;
    Ok(true)
}
