//! Requests that reach into a task: tunnels and signals. And the jobs that end with their client.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::resolve::array_of;
use super::{Exchange, Failure, NextRequest, Served, refuse};
use crate::messages::queue::{AttachOutcome, QueueRequest};
use crate::messages::wire::client::Reply;
use crate::messages::wire::tunnel::{AttachRequest, Rendezvous, TunnelFrame};
use crate::model::ids::{AttemptKey, JobId};
use crate::model::signal::TaskSignal;
use crate::model::steps::{Room, StepNeed};
use crate::model::target::Target;
use crate::server::watches::Interest;

/// The first and the longest pause before an attach request is sent again. One is lost if its node is out of contact,
/// or has yet to begin the task.
const ATTACH_AGAIN_AFTER: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(2));
/// How long one end of a tunnel waits for the other when it has sent no attach request. The other end has then lost its
/// connection too, or is gone.
const PATIENCE: Duration = Duration::from_secs(90);
/// A job outlasts its remote client's connection by this long, since a connection can break while its client lives.
const REMOTE_GRACE: Duration = Duration::from_secs(5);
const FRAMES_AHEAD: usize = 4;

impl Exchange {
    pub(super) async fn meet(&mut self, rendezvous: Rendezvous, attach_request: Option<AttachRequest>) -> Served {
        self.own_job(rendezvous.job, "run commands in it").await?;
        let (inbox, mut arriving) = mpsc::channel(FRAMES_AHEAD);
        let meeting = self.cluster.tunnels.meet(rendezvous, inbox);
        let other = self.await_other_end(meeting, rendezvous, attach_request).await;
        self.cluster.tunnels.leave(rendezvous);
        let other = other?;
        self.connection.send(&Reply::Ready).await?;
        if self.connection.relay(other, &mut arriving).await {
            self.connection.send(&TunnelFrame::Gone).await?;
            // Closing with input unread would reset the connection, and could lose what has just been sent.
            while let Ok(Some(_)) = self.connection.receive::<TunnelFrame>().await {}
        }
        Err(Failure::Connection)
    }

    async fn await_other_end(
        &mut self,
        mut meeting: oneshot::Receiver<mpsc::Sender<TunnelFrame>>,
        Rendezvous { job, attach_id, .. }: Rendezvous,
        attach_request: Option<AttachRequest>,
    ) -> Served<mpsc::Sender<TunnelFrame>> {
        let changes = self.cluster.watches.subscribe(vec![job], Interest { progress: true, output: false });
        let mut delay = ATTACH_AGAIN_AFTER.0;
        loop {
            let attach_outcome = match attach_request.clone() {
                Some(request) => {
                    Some(self.request(|reply| QueueRequest::Attach { job, attach_id, request, reply }).await?)
                }
                None => None,
            };
            let pause = async {
                match &attach_outcome {
                    None => tokio::time::sleep(PATIENCE).await,
                    Some(AttachOutcome::Sent) => tokio::time::sleep(delay).await,
                    Some(AttachOutcome::NotYet) => changes.woken().await,
                    Some(AttachOutcome::Refused(_)) => {}
                }
            };
            tokio::select! {
                biased;
                other = &mut meeting => return other.map_err(|_| Failure::Connection),
                () = self.connection.interrupted() => return Err(Failure::Connection),
                () = pause => {}
            }
            match attach_outcome {
                None => refuse!("the other end has gone"),
                Some(AttachOutcome::Refused(cause)) => refuse!("{cause}"),
                Some(AttachOutcome::Sent) => delay = (2 * delay).min(ATTACH_AGAIN_AFTER.1),
                Some(AttachOutcome::NotYet) => {}
            }
        }
    }

    pub(super) async fn allocation(&mut self, target: Target) -> Served {
        let [selection] = &self.resolve(vec![target]).await?[..] else { refuse!("name one task, as in 7 or 7.42") };
        let job = selection.job;
        let array = self.read(move |store| array_of(store, job)).await?;
        let index = match selection.positions.as_deref().unwrap_or(&[array.all()]) {
            [span] if span.len() == 1 => array.index_at(span.start),
            _ => refuse!("name one task, as in {job}.{}", array.index_at(0)),
        };
        match self.request(|reply| QueueRequest::Allocation { job, index, reply }).await? {
            Some(allocation) if !allocation.shares.is_empty() => self.reply(Reply::Allocation(Box::new(allocation))),
            _ => refuse!("task {job}.{index} is not running"),
        }
    }

    pub(super) async fn step(&mut self, key: AttemptKey, need: StepNeed) -> Served {
        self.own_job(key.job, "run commands in it").await?;
        self.step = None;
        let review = self.cluster.steps.due_for_review();
        let asking = self.request(|reply| QueueRequest::AttemptShares {
            key,
            review: review.clone().unwrap_or_default(),
            reply,
        });
        let (shares, ended) = asking.await?;
        if review.is_some() {
            self.cluster.steps.forget(&ended);
        }
        let Some(shares) = shares else { refuse!("the task has ended") };
        let Some(parts) = need.place(&shares.iter().map(Room::from).collect::<Vec<_>>()) else {
            refuse!("the step asks for more nodes, CPUs or GPUs than its task has");
        };
        let book = self.cluster.steps.book(key, &shares);
        let claim = match need.overlaps {
            true => book.overlap(parts),
            false => tokio::select! {
                claim = book.claim(&need) => claim,
                () = self.connection.interrupted() => return Err(Failure::Connection),
            },
        };
        self.reply(Reply::Step(claim.number, claim.parts.clone()))?;
        self.step = Some(claim);
        Ok(())
    }

    pub(super) async fn signal(&mut self, targets: Vec<Target>, signal: TaskSignal) -> Served {
        let mut count = 0;
        for selections in self.resolve(targets).await?.chunks(512).map(<[_]>::to_vec) {
            count += self.request(|reply| QueueRequest::Signal { selections, signal, reply }).await?;
        }
        self.reply(Reply::Signalled(count))
    }

    /// Makes this job, in place of any other, end with the connection. The caller must be allowed to cancel it.
    pub(super) fn tie_to_client(&mut self, job: Option<JobId>) {
        job.inspect(|job| self.cluster.tunnels.tie_to_client(*job));
        std::mem::replace(&mut self.cancel_on_disconnect, job)
            .inspect(|job| self.cluster.tunnels.untie_from_client(*job));
    }

    pub(super) fn close(mut self: Box<Self>) -> NextRequest {
        if let Some(job) = self.cancel_on_disconnect {
            self.tie_to_client(None);
            let grace = if self.caller.token.is_some() { REMOTE_GRACE } else { Duration::ZERO };
            actix_rt::spawn(self.cluster.tunnels.clone().cancel_after(job, grace));
        }
        None
    }
}
