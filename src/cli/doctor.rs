//! `doctor`.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{plural, print_json, print_line, printable};
use crate::client::{Client, ClientError, pick};
use crate::messages::findings::{Diagnosis, Finding, Trouble, VERSION};
use crate::messages::wire::client::Request;
use crate::model::hostlist;
use crate::model::units::format_size;
use crate::net::endpoint::Endpoint;
use crate::net::folder::Folder;
use crate::net::lock::{Holder, Stopped};
use crate::net::unix;

/// The server's own examination takes less, even if nodes and actors are silent.
const PATIENCE: Duration = Duration::from_secs(15);
const LOG_BYTES: u64 = 16 << 10;

#[derive(Args)]
pub struct Doctor {
    /// Time round trips of every size to these nodes [default: up to 64, at random]
    #[arg(value_name = "NODES")]
    nodes: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let nodes = self.nodes.iter().map(|list| hostlist::expand(list)).collect::<Result<Vec<_>, _>>()?.concat();
        let (findings, nodes_up) = examine(&mut client, nodes).await?;
        if self.json {
            print_json(&findings)?;
        } else if findings.is_empty() {
            print_line(format!("all is well, with {} up", plural(nodes_up, "node")))?;
        } else {
            print_line(findings.iter().map(describe).collect::<Vec<_>>().join("\n\n"))?;
        }
        if findings.is_empty() { Ok(()) } else { Err(Failure::Exit(1)) }
    }
}

/// The worst first, and how many nodes are up.
pub async fn examine(client: &mut Client, nodes: Vec<String>) -> Result<(Vec<Finding>, u64), Failure> {
    let answer = tokio::time::timeout(PATIENCE, client.ask(&Request::Doctor(nodes), pick!(Diagnosis))).await;
    let silent = |_| {
        Err(ClientError::Unreachable(format!("no answer from the cluster {} within {PATIENCE:?}", client.endpoint())))
    };
    let (mut findings, nodes_up) = match answer.unwrap_or_else(silent) {
        Ok(Diagnosis { version, nodes_up, findings }) => ([findings, own_version(&version)].concat(), nodes_up),
        Err(ClientError::Unreachable(cause)) => (Vec::from_iter(from_outside(client.endpoint(), cause)), 0),
        Err(refused) => return Err(refused.into()),
    };
    findings.sort_by_key(|finding| finding.kind);
    Ok((findings, nodes_up))
}

pub fn describe(Finding { summary, evidence, advice, .. }: &Finding) -> String {
    let evidence: String = evidence.iter().map(|line| format!("  - {}\n", printable(line))).collect();
    format!("{}\n{evidence}  what to do: {}", printable(summary), printable(advice))
}

fn own_version(servers: &str) -> Vec<Finding> {
    let evidence = (servers != VERSION).then(|| format!("it is {VERSION}, and the server {servers}"));
    Vec::from_iter(Finding::of(
        Trouble::VersionSkew,
        "this command is of another version",
        evidence,
        "install the same version everywhere",
    ))
}

fn from_outside(endpoint: &Endpoint, cause: String) -> Option<Finding> {
    let (seen, advice) = match endpoint {
        Endpoint::Folder(folder) if folder.holds_cluster() => in_folder(folder),
        Endpoint::Folder(_) => {
            (Vec::new(), "if you have a cluster in another folder, name that with DUNLIN_DIR".into())
        }
        _ => (Vec::new(), "run `dunlin doctor` on the server's host, and check the network in between".into()),
    };
    Finding::of(Trouble::ServerDown, "the server does not answer", [cause].into_iter().chain(seen), advice)
}

/// What the cluster's folder shows, and what to do.
fn in_folder(folder: &Folder) -> (Vec<String>, String) {
    let (lock, restart) =
        (folder.lock(), "start it with `dunlin up` or `dunlin server`; if its store is damaged, that says so");
    let (state, advice) = match (Holder::recorded(&lock), Holder::current(&lock)) {
        (Some(holder), _) if holder.is_elsewhere() => {
            (format!("it was started on {}", holder.host), "run `dunlin doctor` there".into())
        }
        (_, Some(Holder { pid, .. })) => {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            let state = status.lines().find_map(|line| line.strip_prefix("State:")).unwrap_or("unknown").trim();
            (
                format!("its process, {pid}, is there, in the state {state}"),
                format!("if it is stopped, `kill -CONT {pid}`; otherwise kill it, and {restart}"),
            )
        }
        (Some(Holder { pid, .. }), None) => {
            (format!("its process, {pid}, has ended without stopping cleanly"), restart.into())
        }
        (None, None) if Stopped::recorded(&lock).is_some() => ("it was stopped cleanly".into(), restart.into()),
        (None, None) => ("its lock says nothing of it".into(), restart.into()),
    };
    let free = rustix::fs::statvfs(&folder.0)
        .ok()
        .map(|system| format!("{} is free on its disk", format_size(system.f_bavail * system.f_frsize)));
    let nodes = folder
        .nodes()
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter(|node| unix::is_served(&Folder(node.path()).socket()));
    let nodes = Some(nodes.count() as u64)
        .filter(|count| *count > 0)
        .map(|count| format!("waiting for it here: {}", plural(count, "agent")));
    let log = last_line(&folder.log("server")).map(|line| format!("its log ends: {line}"));
    ([state].into_iter().chain(log).chain(free).chain(nodes).collect(), advice)
}

fn last_line(log: &Path) -> Option<String> {
    let (mut file, mut end) = (File::open(log).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(LOG_BYTES))).ok()?;
    file.read_to_end(&mut end).ok()?;
    String::from_utf8_lossy(&end).lines().next_back().map(Into::into)
}
