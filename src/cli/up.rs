//! `up` and `down`: a server and one node in the background. They are two processes, so tasks outlast the server.

use std::ffi::OsString;
use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Args;
use rustix::process::{Pid, Signal};

use super::daemons::{Capacity, Common, ServerFlags};
use super::error::{Done, Failure};
use super::output::{plural, say};
use super::{Place, nodes};
use crate::client::Client;
use crate::daemon::agent::node_name;
use crate::daemon::launch::Launch;
use crate::messages::client::Request;
use crate::model::node::NodeState;
use crate::model::resources::Resources;
use crate::net::endpoint::Endpoint;
use crate::net::folder::Folder;
use crate::net::lock::{Holder, Lock, Stopped};

/// For another `up` or `down` to finish, and for a node that was running already to find the new server.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Up {
    #[command(flatten)]
    capacity: Capacity,
    /// Start only the server
    #[arg(long, conflicts_with_all = ["cpus", "mem"])]
    no_node: bool,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    common: Common,
}

impl Up {
    pub async fn execute(self, place: &Place) -> Done {
        let name = node_name(&self.common.load()?.agent);
        let folder = place.folder()?;
        folder.create().with_context(|| format!("cannot use {}", folder.0.display()))?;
        let _turn = take_turn(&folder)?;
        let mut client = Client::new(Endpoint::Folder(folder.clone()));
        let server_ran = client.tell(&Request::Nodes(vec![])).await.is_ok();
        if !server_ran {
            drop(Launch::Background.start("server", &folder, &self.server_options())?);
        }
        let node_ran = self.no_node || is_running(&folder.node(&name));
        if !node_ran {
            drop(Launch::Background.start("agent", &folder, &self.agent_options())?);
        }
        let state = if server_ran && node_ran { "is up already" } else { "is up" };
        let node =
            if self.no_node { String::new() } else { format!(", with {}", await_node(&mut client, &name).await?) };
        say!("the cluster in {} {state}{node}", folder.0.display());
        Ok(())
    }

    fn server_options(&self) -> Vec<OsString> {
        let ServerFlags { listen, advertise, shards, allow_simulated } = &self.server;
        let own = [flag("listen", listen), flag("advertise", advertise), flag("shards", shards)];
        self.with_common(own.into_iter().chain([allow_simulated.then(|| "--allow-simulated".into())]))
    }

    fn agent_options(&self) -> Vec<OsString> {
        let Capacity { cpus, mem } = &self.capacity;
        self.with_common([flag("cpus", cpus), flag("mem", &mem.map(|bytes| format!("{bytes}B")))])
    }

    fn with_common(&self, own: impl IntoIterator<Item = Option<OsString>>) -> Vec<OsString> {
        let Common { config, log_format, log_level } = &self.common;
        let config = config.as_ref().map(|path| [OsString::from("--config="), path.into()].into_iter().collect());
        own.into_iter()
            .chain([config, flag("log-format", log_format), flag("log-level", log_level)])
            .flatten()
            .collect()
    }
}

fn flag(name: &str, value: &Option<impl Display>) -> Option<OsString> {
    value.as_ref().map(|value| format!("--{name}={value}").into())
}

fn take_turn(folder: &Folder) -> anyhow::Result<Lock> {
    Lock::acquire(&folder.0.join("up.lock"), PATIENCE)?.context("another `dunlin up` or `dunlin down` is still at work")
}

fn is_running(daemon: &Folder) -> bool {
    Holder::current(&daemon.lock()).is_some_and(|holder| holder.is_alive())
}

/// Returns a description of the node.
async fn await_node(client: &mut Client, name: &str) -> Result<String, Failure> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match nodes::fetch(client, name).await {
            Ok(node) if node.state != NodeState::Lost => {
                return Ok(format!("node {name} ({})", Resources { cpus: node.cpus, mem: node.mem }));
            }
            _ if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(10)).await,
            _ => return Err(Failure::Refused(format!("the node {name} runs but has not joined; its log says why"))),
        }
    }
}

pub fn down(place: &Place) -> Done {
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
                say!("interrupted {tasks}; each runs again after the next `dunlin up`, unless it is --no-rerun");
            }
        }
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
    Ok(())
}

/// Returns whether `up` had started a daemon there.
fn stop(daemon: &Folder) -> Result<bool, Failure> {
    let holder = Holder::current(&daemon.lock()).filter(|holder| holder.background && !holder.is_elsewhere());
    let Some(holder) = holder else { return Ok(false) };
    if let Some(pid) = Pid::from_raw(holder.pid.max(0)).filter(|_| holder.is_alive()) {
        rustix::process::kill_process(pid, Signal::TERM).map_err(std::io::Error::from)?;
    }
    Lock::wait_for_release(&daemon.lock())?;
    Ok(true)
}
