//! `doctor`: what is wrong with the cluster, in words. Nothing here waits long for an actor, so it answers when one is stuck.

mod nodes;
mod server;
mod work;

use super::cluster::Cluster;
use crate::messages::findings::{Diagnosis, VERSION};
use crate::model::Invalid;
use crate::model::node::NodeState;
use crate::store::StoreError;

/// Examines the whole cluster. `named` are the nodes to probe closely.
pub async fn examine(cluster: &Cluster, named: &[String]) -> Result<Diagnosis, Invalid> {
    let unreadable = |error: StoreError| Invalid(format!("the server cannot read its store: {error}"));
    let (probed, queued, lagging) =
        tokio::join!(nodes::probe(cluster, named), work::examine(cluster), cluster.membership.lagging());
    let mut findings =
        [probed?, queued.map_err(unreadable)?, cluster.readers.read(nodes::on_record).await.map_err(unreadable)?]
            .concat();
    findings.extend(server::examine(cluster).await);
    findings.extend(
        nodes::flapping(cluster)
            .into_iter()
            .chain(cluster.pools.finding())
            .chain(cluster.membership.finding())
            .chain(lagging),
    );
    let totals = cluster.stats.totals().nodes;
    Ok(Diagnosis {
        version: VERSION.into(),
        nodes_up: totals.states.get(&NodeState::Up).copied().unwrap_or(0),
        findings,
    })
}
