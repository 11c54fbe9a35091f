//! Reading and changing nodes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::call::{Call, Handled};
use super::fields::{Limit, List, Paged};
use super::router::{Json, Nothing, Router};
use crate::client::details::NodeDetail;
use crate::client::options::moment::parse_moment;
use crate::client::pick;
use crate::messages::monitoring::NodeLoad;
use crate::messages::views::NodeView;
use crate::messages::wire::client::{NodeAction, NodeQuery, Request};
use crate::model::hostlist;
use crate::model::node::NodeState;
use crate::model::units::parse_duration;

pub fn route(router: &mut Router) {
    router.get(("nodes", "list_nodes", "List nodes, in order of name"), list);
    router.get(("node-map", "node_map", "The state and load of every node"), map);
    router.get(("nodes/{node}", "get_node", "Show one node, with its tasks"), show);
    router.post(("nodes/{nodes}/drain", "drain", "Stop placing work on nodes"), drain);
    router.post(
        ("nodes/{nodes}/resume", "resume", "Place work on drained nodes again"),
        async |call: &mut Call, _: Nothing| change(call, NodeAction::Resume).await,
    );
    router.post(("nodes/{nodes}/remove", "remove", "Forget dead nodes"), async |call: &mut Call, _: Nothing| {
        change(call, NodeAction::Remove).await
    });
    router.post(
        ("nodes/{nodes}/reserve", "reserve", "Keep nodes for one user"),
        async |call: &mut Call, ForUser { user }| change(call, NodeAction::Reserve(Some(user))).await,
    );
    router.post(
        ("nodes/{nodes}/unreserve", "unreserve", "Give reserved nodes back to all"),
        async |call: &mut Call, _: Nothing| change(call, NodeAction::Reserve(None)).await,
    );
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct NodesWanted {
    /// Only nodes in these states.
    state: List<NodeState>,
    /// A part of a name.
    search: String,
    /// The `next` of the page before.
    after: String,
    limit: Limit,
}

async fn list(
    call: &mut Call,
    NodesWanted { state, search, after, limit }: NodesWanted,
) -> Handled<Json<Paged<NodeView, String>>> {
    let query = NodeQuery { states: state.0, search, after, limit: limit.0 };
    let items = call.client.ask(&Request::NodePage(query), pick!(Nodes)).await?;
    Ok(Json(Paged { next: items.get(limit.0 - 1).map(|last| last.name.clone()), items }))
}

async fn map(call: &mut Call, _: Nothing) -> Handled<Json<Vec<NodeLoad>>> {
    Ok(Json(call.client.page(&Request::NodeMap, pick!(NodeMap)).await?.items))
}

async fn show(call: &mut Call, _: Nothing) -> Handled<Json<NodeDetail>> {
    Ok(Json(call.client.node_detail(&call.subject).await?))
}

#[derive(Serialize, JsonSchema)]
struct NodesChanged {
    nodes: usize,
}

async fn change(call: &mut Call, action: NodeAction) -> Handled<Json<NodesChanged>> {
    call.require_admin()?;
    let names = hostlist::expand(&call.subject)?;
    let nodes = names.iter().collect::<std::collections::HashSet<_>>().len();
    call.client.tell(&Request::ChangeNodes(action, names)).await?;
    Ok(Json(NodesChanged { nodes }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ForUser {
    user: String,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Draining {
    reason: String,
    /// Be free of tasks by then, as in 2027-03-01T08:00Z or +2h.
    at: Option<String>,
    /// Resume by themselves this long after that.
    #[serde(rename = "for")]
    length: Option<String>,
}

async fn drain(call: &mut Call, Draining { reason, at, length }: Draining) -> Handled<Json<NodesChanged>> {
    let (at, length) =
        (at.as_deref().map(parse_moment).transpose()?, length.as_deref().map(parse_duration).transpose()?);
    change(call, NodeAction::drain(reason, at, length)).await
}
