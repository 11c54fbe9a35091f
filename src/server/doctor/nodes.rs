//! The nodes' troubles: those on record, and those that an echo shows.

use std::time::Duration;

use futures_util::future::join_all;
use rand::seq::SliceRandom;
use tokio::sync::oneshot;

use crate::actors::mailbox::Mailbox;
use crate::messages::findings::{Finding, Trouble, VERSION};
use crate::messages::node::{Echo, ToNode};
use crate::messages::views::NodeView;
use crate::model::node::NodeState;
use crate::model::time::Timestamp;
use crate::model::units::{format_duration, format_size};
use crate::model::{Invalid, invalid};
use crate::server::cluster::Cluster;
use crate::server::node_connections;
use crate::store::{Reader, Result};

/// The sizes of the echoes, in bytes. They lie around the sizes at which packets, jumbo frames and TLS records end.
const SIZES: [usize; 6] = [64, 1200, 3000, 10_000, 20_000, 100_000];
/// How often each size is tried. The quickest try counts, since anything can delay one.
const TRIES: usize = 3;
const SAMPLE: usize = 64;
const ECHO_TIMEOUT: Duration = Duration::from_secs(2);
/// A round trip is odd if it takes this many times that of a larger message, and this much longer.
const ODD: (u32, Duration) = (4, Duration::from_millis(30));
const SKEW_SECONDS: f64 = 2.0;
const FLAPPING_JOINS: usize = 4;

pub fn on_record(store: &Reader) -> Result<Vec<Finding>> {
    let (mut after, mut troubled) = (String::new(), Vec::new());
    while let page @ [.., last] = &store.nodes(&after)?[..] {
        after.clone_from(&last.spec.name);
        let is_troubled =
            |node: &NodeView| matches!(node.state, NodeState::Lost | NodeState::Benched) || !node.stuck.is_empty();
        troubled.extend(page.iter().cloned().map(NodeView::from).filter(is_troubled));
    }
    let ago = |at: Timestamp| format_duration(Timestamp::now().since(at));
    let in_state = |state| troubled.iter().filter(move |node| node.state == state);
    let reason = |node: &NodeView| node.reason.clone().unwrap_or_default();
    let stuck = troubled.iter().flat_map(|node| {
        node.stuck.iter().map(|task| {
            format!(
                "pid {} of task {}.{} on {}, in {} for {}, holds {}",
                task.pid,
                task.job,
                task.index,
                node.name,
                task.wchan,
                ago(task.since),
                task.resources
            )
        })
    });
    let findings = [
        Finding::of(
            Trouble::LostNodes,
            "nodes are lost",
            in_state(NodeState::Lost).map(|node| format!("{}, for {}: {}", node.name, ago(node.since), reason(node))),
            "see whether their agents run and can reach the server; `dunlin remove` forgets one that is gone for good",
        ),
        Finding::of(
            Trouble::BenchedNodes,
            "nodes are benched, since tasks fail there that work elsewhere",
            in_state(NodeState::Benched).map(|node| format!("{}: {}", node.name, reason(node))),
            "mend the cause, such as a missing mount, and then `dunlin resume` them",
        ),
        Finding::of(
            Trouble::StuckProcesses,
            "processes cannot be killed",
            stuck,
            "they wait for a device or a file server; mend that, or `dunlin drain` the node and reboot it",
        ),
    ];
    Ok(findings.into_iter().flatten().collect())
}

pub fn flapping(cluster: &Cluster) -> Option<Finding> {
    let flapping = cluster.node_connections.recent_joins().into_iter().filter(|(_, joins, _)| *joins >= FLAPPING_JOINS);
    let within = format_duration(node_connections::MEMORY);
    let evidence = flapping.map(|(name, joins, parting)| {
        format!("{name} has joined {joins} times within {within}; it last left because {parting}")
    });
    Finding::of(
        Trouble::FlappingNodes,
        "nodes keep leaving and joining",
        evidence,
        "read their agents' logs, and check their network and load",
    )
}

async fn echo(node: &Mailbox<ToNode>, bytes: usize) -> Option<Echo> {
    let (reply, echo) = oneshot::channel();
    node.send(ToNode::Echo(bytes, reply));
    tokio::time::timeout(ECHO_TIMEOUT, echo).await.ok()?.ok()
}

/// Sends a node echoes of each size, and says what is odd about their round trips, if anything.
async fn probe_sizes(node: &Mailbox<ToNode>) -> Option<String> {
    let (name, mut quickest) = (node.name(), [Duration::MAX; SIZES.len()]);
    let began = std::time::Instant::now();
    for at in (0..TRIES).flat_map(|_| 0..SIZES.len()).take_while(|_| began.elapsed() < 2 * ECHO_TIMEOUT) {
        let Some(echo) = echo(node, SIZES[at]).await else {
            return Some(format!(
                "{name} does not answer a message of {} within {ECHO_TIMEOUT:?}",
                format_size(SIZES[at] as u64)
            ));
        };
        quickest[at] = quickest[at].min(echo.round_trip);
    }
    let timed: Vec<(usize, Duration)> =
        SIZES.into_iter().zip(quickest).filter(|(_, took)| *took < Duration::MAX).collect();
    let describe =
        |(size, took): (usize, Duration)| format!("{} takes {}", format_size(size as u64), format_duration(took));
    timed.iter().enumerate().find_map(|(at, &own)| {
        let larger = *timed[at + 1..].iter().min_by_key(|(_, took)| *took)?;
        (own.1 > ODD.0 * larger.1 + ODD.1)
            .then(|| format!("to {name} and back, {}, although {}", describe(own), describe(larger)))
    })
}

pub async fn probe(cluster: &Cluster, named: &[String]) -> std::result::Result<Vec<Finding>, Invalid> {
    let mut nodes = cluster.node_connections.connected();
    let is_connected = |name: &&String| nodes.binary_search_by(|node| node.name().cmp(name)).is_ok();
    if let Some(name) = named.iter().find(|name| !is_connected(name)) {
        invalid!("no node named {name} is connected");
    }
    let echoes = join_all(nodes.iter().map(async |node| (node.name().to_owned(), echo(node, 0).await))).await;
    let (answered, silent): (Vec<_>, Vec<_>) = echoes.into_iter().partition(|(_, echo)| echo.is_some());
    let answered: Vec<(String, Echo)> = answered.into_iter().filter_map(|(name, echo)| Some((name, echo?))).collect();
    let wanted: std::collections::HashSet<&str> = named.iter().map(String::as_str).collect();
    let has_answered = |name: &str| answered.binary_search_by(|(own, _)| own.as_str().cmp(name)).is_ok();
    nodes.retain(|node| has_answered(node.name()) && (wanted.is_empty() || wanted.contains(node.name())));
    nodes.shuffle(&mut rand::rng());
    nodes.truncate(SAMPLE.max(wanted.len()));
    let odd = join_all(nodes.iter().map(probe_sizes)).await.into_iter().flatten();
    let silent = silent.into_iter().map(|(name, _)| format!("{name} does not answer within {ECHO_TIMEOUT:?}"));
    let skewed =
        answered.iter().filter(|(_, echo)| echo.lead.abs() >= SKEW_SECONDS).map(|(name, Echo { lead, .. })| {
            format!(
                "{name} is {} {}",
                format_duration(Duration::from_secs(lead.abs().round() as u64)),
                if *lead > 0.0 { "ahead" } else { "behind" }
            )
        });
    let others = answered
        .iter()
        .filter(|(_, echo)| echo.version != VERSION)
        .map(|(name, echo)| format!("{name} runs {}", echo.version));
    let findings = [
        Finding::of(
            Trouble::RoundTrip,
            "round trips to nodes are odd",
            silent.chain(odd),
            "see whether the node is overloaded; if only some sizes suffer, check MTU, offloading and delayed acknowledgements on the way",
        ),
        Finding::of(
            Trouble::ClockSkew,
            "nodes' clocks differ from the server's",
            skewed,
            "run NTP on all hosts; leases are not affected, but the times of tasks and of files are",
        ),
        Finding::of(
            Trouble::VersionSkew,
            format!("not all run the server's version, {VERSION}"),
            others.chain(cluster.node_connections.turned_away()),
            "install the same version everywhere, and restart the agents",
        ),
    ];
    Ok(findings.into_iter().flatten().collect())
}
