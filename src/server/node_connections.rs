//! The nodes' connections, for whoever wants to look at them without going through the Queue.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::actors::mailbox::Mailbox;
use crate::messages::node::ToNode;
use crate::model::ids::LinkId;
use crate::model::locked;

/// How long joins, and peers that were turned away, are remembered.
pub const MEMORY: Duration = Duration::from_secs(600);
const MOST_JOINS: usize = 100;

#[derive(Default)]
pub struct NodeConnections {
    nodes: Mutex<BTreeMap<String, NodeConnection>>,
    /// The last peer that spoke another protocol.
    stranger: Mutex<Option<(Instant, String)>>,
}

#[derive(Default)]
struct NodeConnection {
    connection: Option<(LinkId, Mailbox<ToNode>)>,
    joins: VecDeque<Instant>,
    /// Why the node's last connection ended.
    parting: String,
}

impl NodeConnections {
    pub fn join(&self, link: LinkId, node: &Mailbox<ToNode>) {
        let mut nodes = locked(&self.nodes);
        let entry = nodes.entry(node.name().into()).or_default();
        entry.connection = Some((link, node.clone()));
        entry.joins.truncate(MOST_JOINS - 1);
        entry.joins.push_front(Instant::now());
    }

    pub fn leave(&self, link: LinkId, name: &str, cause: &str) {
        if let Some(entry) = locked(&self.nodes).get_mut(name) {
            entry.connection.take_if(|(own, _)| *own == link);
            entry.parting = cause.into();
        }
    }

    pub fn connected(&self) -> Vec<Mailbox<ToNode>> {
        locked(&self.nodes).values().filter_map(|entry| Some(entry.connection.as_ref()?.1.clone())).collect()
    }

    /// Each node with how often it has joined lately, and why it last left.
    pub fn recent_joins(&self) -> Vec<(String, usize, String)> {
        let recent = |entry: &NodeConnection| entry.joins.iter().take_while(|at| at.elapsed() < MEMORY).count();
        let mut nodes = locked(&self.nodes);
        nodes.retain(|_, entry| entry.connection.is_some() || recent(entry) > 0);
        nodes.iter().map(|(name, entry)| (name.clone(), recent(entry), entry.parting.clone())).collect()
    }

    pub fn turn_away(&self, description: String) {
        *locked(&self.stranger) = Some((Instant::now(), description));
    }

    pub fn turned_away(&self) -> Option<String> {
        locked(&self.stranger).clone().filter(|(at, _)| at.elapsed() < MEMORY).map(|(_, description)| description)
    }
}
