//! Nodes, by the partitions that other schedulers show them in.

use std::collections::HashMap;
use std::rc::Rc;

use super::job::System;
use super::partition_info;
use crate::cli::error::Failure;
use crate::client::{Client, pick};
use crate::messages::views::{NodeView, PartitionView};
use crate::messages::wire::client::Request;
use crate::messages::wire::compat_listing::MaxNodeSize;
use crate::model::hostlist;

#[derive(Clone)]
pub struct Group {
    pub partition: Rc<PartitionView>,
    /// In order.
    pub nodes: Vec<Rc<NodeView>>,
}

/// Those that run tasks, in order.
pub async fn all(client: &mut Client) -> Result<Vec<NodeView>, Failure> {
    let mut nodes = client.page(&Request::Nodes(Vec::new()), pick!(Nodes)).await?.items;
    nodes.retain(|node| node.cpus > 0);
    nodes.sort_by(|one, other| hostlist::natural(&one.name).cmp(&hostlist::natural(&other.name)));
    Ok(nodes)
}

/// Each partition with its nodes. Without a default one, a job that names none may run anywhere, which shows as one too.
pub async fn partitions(client: &mut Client, system: System) -> Result<Vec<Group>, Failure> {
    let (partition_info, nodes) = (partition_info(client, true).await?, all(client).await?);
    let nodes: HashMap<String, Rc<NodeView>> =
        nodes.into_iter().map(|node| (node.name.clone(), Rc::new(node))).collect();
    let whole = partition_info.lacks_default(system).then(|| {
        (
            PartitionView { name: system.sole_queue().into(), default: true, ..PartitionView::default() },
            partition_info.whole,
        )
    });
    let group = |(partition, mut max_node_size): (PartitionView, MaxNodeSize)| {
        hostlist::sort(&mut max_node_size.members);
        Group {
            partition: Rc::new(partition),
            nodes: max_node_size.members.iter().filter_map(|name| nodes.get(name).cloned()).collect(),
        }
    };
    Ok(whole.into_iter().chain(partition_info.partitions).map(group).collect())
}
