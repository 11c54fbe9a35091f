//! `status`. It depends on no actor, so it answers even when one is stuck.

use super::{Exchange, Served};
use crate::messages::queue::QueueQuery;
use crate::messages::views::{ActorView, NodeTotals, QueueTotals, StatusView};
use crate::messages::wire::client::Reply;
use crate::model::ids::JobId;
use crate::model::node::NodeState;
use crate::store::Totals;

impl Exchange {
    pub(super) async fn status(&mut self) -> Served {
        let Totals { nodes, queue } = self.cluster.stats.totals();
        let unfit = if queue.tasks.waiting > 0 {
            self.cluster.queue.query_if_quick(|reply| QueueQuery::UnfitJobs { reply }).await.flatten()
        } else {
            None
        };
        let disk_problem = self.cluster.space.read().await.problem;
        let actors: Vec<ActorView> = self.cluster.meters.iter().map(|meter| meter.view()).collect();
        self.reply(Reply::Status(Box::new(StatusView {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.cluster.started_at,
            listen: self.cluster.settings.listen.clone(),
            problems: disk_problem.into_iter().chain(problems(&nodes, &queue, unfit, &actors)).collect(),
            nodes,
            queue,
            actors,
        })))
    }
}

fn problems(nodes: &NodeTotals, queue: &QueueTotals, unfit: Option<(u64, JobId)>, actors: &[ActorView]) -> Vec<String> {
    let mut problems = Vec::new();
    for state in [NodeState::Lost, NodeState::Benched] {
        problems.extend(nodes.states.get(&state).map(|count| format!("{state} nodes: {count}; see `dunlin nodes`")));
    }
    if nodes.stuck_tasks > 0 {
        problems.push(format!(
            "tasks that left a process that cannot be killed: {}; see `dunlin nodes`",
            nodes.stuck_tasks
        ));
    }
    if queue.tasks.waiting > 0 && !nodes.states.contains_key(&NodeState::Up) {
        let drained = [NodeState::Draining, NodeState::Drained].iter().any(|state| nodes.states.contains_key(state));
        let remedy = if drained { "see `dunlin resume`" } else { "start one with `dunlin agent` or `dunlin up`" };
        problems.push(format!("tasks are waiting and no node is up; {remedy}"));
    } else if let Some((count, first)) = unfit {
        problems.push(format!("jobs that no node can ever fit: {count}; see `dunlin why {first}`"));
    }
    let restarted = actors.iter().filter(|actor| actor.restarts > 0);
    problems.extend(
        restarted.map(|actor| format!("restarts of {}: {}; the server's log says why", actor.name, actor.restarts)),
    );
    problems
}
