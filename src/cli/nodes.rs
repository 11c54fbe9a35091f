//! `nodes`, `node`, `drain`, `resume`, `remove`, `reserve` and `unreserve`.

use std::collections::BTreeMap;
use std::fmt::Display;

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{
    Listing, Row, elapsed, local_time, plural, print_fields, print_json, print_line, print_table, say,
};
use crate::client::Client;
use crate::client::details::NodeDetail;
use crate::client::options::moment::parse_moment;
use crate::messages::views::{NodeTask, NodeView};
use crate::messages::wire::client::{NodeAction, Reply, Request};
use crate::model::hostlist;
use crate::model::node::StuckTask;
use crate::model::time::Timestamp;
use crate::model::units::{format_size, parse_duration};
use std::time::Duration;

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
    const HEADER: &[&str] = &["NAME", "STATE", "CPUS", "MEMORY", "GPUS", "LIMITS", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let stuck = self.stuck.iter().map(|task| format!("stuck: {}", describe_stuck(task)));
        vec![
            self.name.clone(),
            self.state.to_string(),
            format!("{}/{}", self.cpus_used, self.cpus),
            format!("{}/{}", format_size(self.mem_used), format_size(self.mem)),
            if self.gpus > 0 { format!("{}/{}", self.gpus_used, self.gpus) } else { String::new() },
            self.enforcement.to_string(),
            self.reason.iter().cloned().chain(restrictions(self)).chain(stuck).collect::<Vec<_>>().join("; "),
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

fn restrictions(node: &NodeView) -> Vec<String> {
    let maintenance = node.maintenance.as_ref().map(|window| {
        let until = window.until.map_or("it is resumed".into(), |until| local_time(Some(until)));
        if window.begun {
            format!("until {until}")
        } else {
            format!("maintenance from {} until {until}", local_time(Some(window.from)))
        }
    });
    [maintenance, node.reserved_for.as_ref().map(|user| format!("reserved for {user}"))].into_iter().flatten().collect()
}

fn describe_stuck(StuckTask { job, index, pid, wchan, since, .. }: &StuckTask) -> String {
    format!("pid {pid} of task {job}.{index}, in {wchan} since {}", local_time(Some(*since)))
}

fn expand(lists: &[String]) -> Result<Vec<String>, Failure> {
    let expand = |list: &String| hostlist::expand(list).map_err(|error| Failure::Usage(format!("'{list}': {error}")));
    Ok(lists.iter().map(expand).collect::<Result<Vec<_>, _>>()?.concat())
}

#[derive(Args)]
pub struct ShowNode {
    /// The node
    name: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for NodeTask {
    const HEADER: &[&str] = &["TASK", "NAME", "USER", "STARTED", "TIME"];

    fn cells(&self) -> Vec<String> {
        let task = format!("{}.{}", self.job, self.index);
        vec![task, self.name.clone(), self.user.clone(), local_time(self.started_at), elapsed(self.started_at, None)]
    }
}

impl ShowNode {
    pub async fn execute(self, place: &Place) -> Done {
        let NodeDetail { node, tasks } = place.client()?.node_detail(&self.name).await?;
        if self.json {
            return Ok(print_json(&NodeDetail { node, tasks })?);
        }
        let (restrictions, facts) = (restrictions(&node).join("; "), &node.facts);
        let gpus = format!(
            "{} of {} used; {}confined",
            node.gpus_used,
            node.gpus,
            if node.confines_gpus { "" } else { "not " }
        );
        let counted = |(name, count): (&String, &u64)| {
            format!("{name}: {} of {count} used", node.resources_used.get(name).unwrap_or(&0))
        };
        let mut described = format!("arch={:?} kernel={:?} cpu_model={:?}", facts.arch, facts.kernel, facts.cpu_model);
        described.extend(
            (!facts.gpu_model.is_empty())
                .then(|| format!(" gpu_model={:?} gpu_mem={}", facts.gpu_model, facts.gpu_mem)),
        );
        print_fields(&[
            ("node", node.name),
            ("state", node.state.to_string()),
            ("reason", node.reason.unwrap_or_default()),
            ("note", restrictions),
            ("runs as", node.only_for.unwrap_or_default()),
            ("since", local_time(Some(node.since))),
            ("cpus", format!("{} of {} used", node.cpus_used, node.cpus)),
            ("memory", format!("{} of {} reserved", format_size(node.mem_used), format_size(node.mem))),
            ("gpus", if node.gpus > 0 { gpus } else { String::new() }),
            ("resources", node.resources.iter().map(counted).collect::<Vec<_>>().join("; ")),
            ("facts", described),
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

    pub async fn unreserve(self, place: &Place) -> Done {
        self.change(&mut place.client()?, NodeAction::Reserve(None), "open to all").await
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
    #[arg(long, conflicts_with = "at")]
    wait: bool,
    /// Be free of tasks by then, as in 2027-03-01T08:00, 08:00 or +2h: only tasks whose time limit ends before it start
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    at: Option<Timestamp>,
    /// Resume by themselves this long after that
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration, conflicts_with = "wait")]
    length: Option<Duration>,
}

impl Drain {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let reason = self.reason.unwrap_or_default();
        let action = NodeAction::drain(reason, self.at, self.length);
        let verb = match &action {
            NodeAction::DrainAt(window) => format!("maintenance from {}", local_time(Some(window.from))),
            _ => "draining".into(),
        };
        self.names.change(&mut client, action, &verb).await?;
        if self.wait {
            client.tell(&Request::AwaitIdle(expand(&self.names.lists)?)).await?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Reserve {
    #[command(flatten)]
    names: Names,
    /// Only this user's tasks start there from now on
    #[arg(long)]
    user: String,
}

impl Reserve {
    pub async fn execute(self, place: &Place) -> Done {
        let verb = format!("reserved for {}", self.user);
        self.names.change(&mut place.client()?, NodeAction::Reserve(Some(self.user)), &verb).await
    }
}
