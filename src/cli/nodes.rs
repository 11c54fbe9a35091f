//! `nodes`, `node`, `drain`, `resume`, `remove` and `token`.

use std::collections::BTreeMap;
use std::fmt::Display;

use clap::Args;
use serde::Serialize;

use super::Place;
use super::error::{Done, Failure};
use super::output::{
    Listing, Row, elapsed, local_time, plural, print_fields, print_json, print_line, print_table, say,
};
use crate::client::{Client, ClientError, pick};
use crate::messages::client::{NodeAction, Reply, Request};
use crate::messages::hello::TokenKind;
use crate::messages::views::{NodeTask, NodeView};
use crate::model::hostlist;
use crate::model::node::StuckTask;
use crate::model::units::format_size;
use crate::net::token::Token;

#[derive(Args)]
pub struct ListNodes {
    /// Only these, as in n1,n2 or n[01-20]
    #[arg(value_name = "NODES")]
    lists: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for NodeView {
    const HEADER: &[&str] = &["NAME", "STATE", "CPUS", "MEMORY", "LIMITS", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let stuck = self.stuck.iter().map(|task| format!("stuck: {}", describe_stuck(task)));
        vec![
            self.name.clone(),
            self.state.to_string(),
            format!("{}/{}", self.cpus_used, self.cpus),
            format!("{}/{}", format_size(self.mem_used), format_size(self.mem)),
            self.enforcement.to_string(),
            self.reason.iter().cloned().chain(stuck).collect::<Vec<_>>().join("; "),
        ]
    }
}

impl ListNodes {
    pub async fn execute(self, place: &Place) -> Done {
        let mut listing = Listing::new(self.json);
        let show =
            |reply| if let Reply::Nodes(page) = reply { listing.page(&page).map_err(Failure::from) } else { Ok(()) };
        place.client()?.call(&Request::Nodes(expand(&self.lists)?), show).await?;
        if listing.finish()? {
            say!("no nodes; start one with `dunlin agent`");
        }
        Ok(())
    }
}

fn describe_stuck(StuckTask { job, index, pid, wchan, since, .. }: &StuckTask) -> String {
    format!("pid {pid} of task {job}.{index}, in {wchan} since {}", local_time(Some(*since)))
}

fn expand(lists: &[String]) -> Result<Vec<String>, Failure> {
    let expand = |list: &String| hostlist::expand(list).map_err(|error| Failure::Usage(format!("'{list}': {error}")));
    Ok(lists.iter().map(expand).collect::<Result<Vec<_>, _>>()?.concat())
}

pub async fn fetch(client: &mut Client, name: &str) -> Result<NodeView, ClientError> {
    client.ask(&Request::Nodes(vec![name.into()]), |reply| pick!(Nodes)(reply)?.pop()).await
}

#[derive(Args)]
pub struct ShowNode {
    /// The node
    name: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct NodeDetail {
    #[serde(flatten)]
    node: NodeView,
    tasks: Vec<NodeTask>,
}

impl Row for NodeTask {
    const HEADER: &[&str] = &["TASK", "NAME", "STARTED", "TIME"];

    fn cells(&self) -> Vec<String> {
        let task = format!("{}.{}", self.job, self.index);
        vec![task, self.name.clone(), local_time(self.started_at), elapsed(self.started_at, None)]
    }
}

impl ShowNode {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let node = fetch(&mut client, &self.name).await?;
        let tasks = client.ask(&Request::NodeTasks(self.name), pick!(NodeTasks)).await?;
        if self.json {
            return Ok(print_json(&NodeDetail { node, tasks })?);
        }
        let unless_zero = |count: u32| if count == 0 { String::new() } else { count.to_string() };
        print_fields(&[
            ("node", node.name),
            ("state", node.state.to_string()),
            ("reason", node.reason.unwrap_or_default()),
            ("since", local_time(Some(node.since))),
            ("cpus", format!("{} of {} used", node.cpus_used, node.cpus)),
            ("memory", format!("{} of {} reserved", format_size(node.mem_used), format_size(node.mem))),
            ("gpus", unless_zero(node.gpus)),
            ("resources", pairs(&node.resources)),
            ("labels", pairs(&node.labels)),
            (
                "limits",
                format!(
                    "memory by {}; CPUs {}confined",
                    node.enforcement,
                    if node.confines_cpus { "" } else { "not " }
                ),
            ),
            ("stuck", node.stuck.iter().map(describe_stuck).collect::<Vec<_>>().join("; ")),
        ])?;
        if !tasks.is_empty() {
            print_line("")?;
        }
        Ok(print_table(&tasks)?)
    }
}

fn pairs(map: &BTreeMap<String, impl Display>) -> String {
    map.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

#[derive(Args)]
pub struct Names {
    /// As in n1,n2 or n[01-20]
    #[arg(value_name = "NODES", required = true)]
    lists: Vec<String>,
}

impl Names {
    pub async fn resume(self, place: &Place) -> Done {
        self.change(&mut place.client()?, NodeAction::Resume, "resumed").await
    }

    pub async fn remove(self, place: &Place) -> Done {
        self.change(&mut place.client()?, NodeAction::Remove, "removed").await
    }

    async fn change(&self, client: &mut Client, action: NodeAction, verb: &str) -> Done {
        let names = expand(&self.lists)?;
        let count = names.len() as u64;
        client.tell(&Request::ChangeNodes(action, names)).await?;
        say!("{verb}: {}", plural(count, "node"));
        Ok(())
    }
}

#[derive(Args)]
pub struct Drain {
    #[command(flatten)]
    names: Names,
    /// Shown by `nodes`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Return only when their running tasks have ended
    #[arg(long)]
    wait: bool,
}

impl Drain {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        self.names
            .change(&mut client, NodeAction::Drain { reason: self.reason.unwrap_or_default() }, "draining")
            .await?;
        if self.wait {
            client.tell(&Request::AwaitIdle(expand(&self.names.lists)?)).await?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct MakeToken {
    /// node, for `dunlin agent`; or client, for your own commands on another host
    kind: TokenKind,
}

impl MakeToken {
    pub async fn execute(self, place: &Place) -> Done {
        let text = place.client()?.ask(&Request::Token(self.kind), pick!(Token)).await?;
        let is_loopback =
            |address: &String| address.parse().is_ok_and(|address: std::net::SocketAddr| address.ip().is_loopback());
        if text.parse::<Token>()?.addresses.iter().all(is_loopback) {
            say!("note: this token works on this host only; for others, start the server with --listen 0.0.0.0:PORT");
        }
        Ok(print_line(text)?)
    }
}
