//! How the Queue answers each request and query of sessions and services.

use std::collections::VecDeque;

use crate::messages::batch::Change;
use crate::messages::queue::{
    NodeChangeError, QueueQuery, QueueRequest, Reply, Requester, Retry, RetryOutcome, SubmitOutcome, Troubles,
};
use crate::messages::store::AfterCommit;
use crate::messages::wire::client::{Controlled, NodeAction, Submission};
use crate::model::Invalid;
use crate::model::dependency::Endings;
use crate::model::ids::JobId;
use crate::model::policy::QuotaSubject;
use crate::model::state::State;
use crate::model::target::{Action, Selection};
use crate::sched::queue::Queue;

/// Carries a request out. Returns the sending of its answer, which must wait for the next commit.
#[expect(clippy::unit_arg, reason = "every request is answered in the same way, even if only with ()")]
pub fn carry_out(queue: &mut Queue, request: QueueRequest) -> AfterCommit {
    match request {
        QueueRequest::Barrier { reply } => after_commit(reply, ()),
        QueueRequest::Submit { owner, submission, parents, nonce, reply } => {
            after_commit(reply, submit(queue, owner, submission, &parents, nonce))
        }
        QueueRequest::SubmitFlow { owner, flow, nonce, reply } => {
            after_commit(reply, queue.submit_flow(owner, *flow, nonce))
        }
        QueueRequest::AddTasks { job, addition, reply } => after_commit(reply, queue.add_tasks(job, addition)),
        QueueRequest::Close { job, reply } => after_commit(reply, queue.close(job)),
        QueueRequest::Control { action, selections, states, by, reply } => {
            after_commit(reply, control(queue, action, selections, &states, &by))
        }
        QueueRequest::Retry { retry, reply } => after_commit(reply, retry_tasks(queue, *retry)),
        QueueRequest::Edit { job, edit, owner, by_admin, skip_if_started, reply } => after_commit(
            reply,
            (!skip_if_started || queue.is_editable(job, &edit)).then(|| queue.edit(job, &edit, &owner, by_admin)),
        ),
        QueueRequest::Signal { selections, signal, reply } => {
            after_commit(reply, selections.iter().map(|one| queue.signal(one, signal)).sum())
        }
        QueueRequest::Attach { job, attach_id, request, reply } => {
            after_commit(reply, queue.attach(job, attach_id, &request))
        }
        QueueRequest::WatchClosely { jobs, reply } => {
            after_commit(reply, jobs.into_iter().for_each(|job| queue.watch_closely(job)))
        }
        QueueRequest::StartHelper { node, user, group, ticket, reply } => {
            after_commit(reply, queue.send_helper(&node, user, group, ticket))
        }
        QueueRequest::ChangeNodes { action, names, reply } => after_commit(reply, change_nodes(queue, &action, &names)),
        QueueRequest::SetPolicy { policy, reply } => after_commit(reply, queue.set_policy(policy)),
        QueueRequest::SetCap { user, limits, reply } => after_commit(reply, queue.set_cap(user, limits)),
        QueueRequest::SetPaused { paused, reply } => after_commit(reply, queue.set_paused(paused)),
        QueueRequest::ExtendLeases { lease, reply } => after_commit(reply, queue.extend_leases(lease)),
        QueueRequest::Record { changes, reply } => after_commit(reply, queue.record(changes)),
        QueueRequest::Prune { jobs, output_only, reply } => after_commit(reply, prune(queue, jobs, output_only)),
        QueueRequest::Allocation { job, index, reply } => after_commit(reply, queue.allocation(job, index)),
        QueueRequest::Attempt { key, reply } => after_commit(reply, queue.attempt(key)),
        QueueRequest::AttemptShares { key, review, reply } => after_commit(
            reply,
            (queue.shares_of(key), review.into_iter().filter(|key| queue.attempt(*key).is_none()).collect()),
        ),
        QueueRequest::InteractiveJobs { reply } => after_commit(reply, queue.attended_jobs()),
        QueueRequest::Why { job, snapshots, reply } => {
            after_commit(reply, queue.why(job, &snapshots.unwrap_or_default()))
        }
        QueueRequest::Shares { reply } => after_commit(reply, queue.shares()),
        QueueRequest::Limits { reply } => after_commit(reply, queue.limits()),
        QueueRequest::Partitions { reply } => after_commit(reply, queue.partitions()),
    }
}

pub fn answer(queue: &Queue, query: QueueQuery) {
    match query {
        QueueQuery::WaitReasons { jobs, reply } => at_once(reply, || queue.wait_reasons(&jobs)),
        QueueQuery::UnfitJobs { reply } => at_once(reply, || queue.unfit_jobs()),
        QueueQuery::Misfits { most, reply } => at_once(reply, || queue.misfits(most)),
        QueueQuery::Troubles { reply } => at_once(reply, || Troubles {
            lost_gpus: queue.lost_gpus(),
            memory_left_behind: queue.memory_left_behind(),
            output_limits_reached: queue.output_limits_reached(),
        }),
        QueueQuery::OutputHold { job, reply } => at_once(reply, || queue.output_hold_of(job)),
        QueueQuery::IsRequeued { key, reply } => at_once(reply, || queue.is_requeued(key)),
        QueueQuery::Partitions { reply } => at_once(reply, || queue.partitions()),
        QueueQuery::PartitionInfo { with_members, reply } => at_once(reply, || queue.partition_info(with_members)),
        QueueQuery::JobsWithLogs { reply } => at_once(reply, || queue.jobs_with_logs()),
        QueueQuery::Demand { pool, reply } => at_once(reply, || queue.scale_demand(&pool)),
    }
}

fn after_commit<T: Send + 'static>(reply: Reply<T>, answer: T) -> AfterCommit {
    Box::new(|| drop(reply.send(answer)))
}

/// Skips the work if the asker has stopped waiting.
fn at_once<T>(reply: Reply<T>, answer: impl FnOnce() -> T) {
    if !reply.is_closed() {
        let _ = reply.send(answer());
    }
}

fn submit(
    queue: &mut Queue,
    owner: String,
    submission: Box<Submission>,
    parents: &Endings,
    nonce: i64,
) -> SubmitOutcome {
    if queue.knows_parents(&submission.spec, parents) {
        SubmitOutcome::Decided(queue.submit(owner, *submission, parents, nonce))
    } else {
        SubmitOutcome::NeedsParents(submission)
    }
}

/// Stops at the first selection that is too large for one call, so that other messages get their turn.
fn control(
    queue: &mut Queue,
    action: Action,
    mut selections: VecDeque<Selection>,
    states: &[State],
    by: &Requester,
) -> (Controlled, VecDeque<Selection>) {
    let mut done = Controlled::default();
    while let Some(selection) = selections.pop_front() {
        let (part, rest) = queue.control(action, &selection, states, by).unwrap_or_default();
        done.add(part);
        if let Some(rest) = rest {
            selections.push_front(rest);
            break;
        }
    }
    (done, selections)
}

fn retry_tasks(queue: &mut Queue, retry: Retry) -> Result<RetryOutcome, Invalid> {
    let Retry { stored, fix, action, selection, states, by } = retry;
    if let Some(stored) = stored {
        queue.restore_job(stored);
    }
    let misfit = match fix {
        Some((fix, owner)) => queue.fix(&selection, &fix, &owner, by.is_admin)?,
        None => None,
    };
    Ok(match queue.control(action, &selection, &states, &by) {
        Some((done, rest)) => RetryOutcome::Done { misfit, done, rest },
        None => RetryOutcome::Stale,
    })
}

fn change_nodes(queue: &mut Queue, action: &NodeAction, names: &[String]) -> Result<(), NodeChangeError> {
    match queue.unknown_node(names) {
        Some(name) => Err(NodeChangeError::UnknownNode(name.clone())),
        None => queue.change_nodes(action, names).map_err(NodeChangeError::Invalid),
    }
}

fn prune(queue: &mut Queue, jobs: Vec<(JobId, (QuotaSubject, u64))>, output_only: bool) {
    for (job, (quota_subject, bytes)) in jobs {
        queue.record(vec![Change::Pruned { job, output_only }]);
        queue.free_output(quota_subject, bytes);
    }
}
