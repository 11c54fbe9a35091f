//! Clients that are in touch with their jobs: the ends of tunnels that wait for each other, and jobs that end with their client.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use crate::actors::mailbox::Mailbox;
use crate::messages::queue::{QueueRequest, Requester, ToQueue};
use crate::messages::wire::tunnel::{Rendezvous, TunnelFrame};
use crate::model::ids::JobId;
use crate::model::locked;
use crate::model::target::{Action, Selection};

/// How long clients get to come back after a restart, before their interactive jobs are cancelled.
const AFTER_RESTART: Duration = Duration::from_secs(60);

pub struct TunnelBroker {
    queue: Mailbox<ToQueue>,
    /// The server's own user, in whose name abandoned jobs are cancelled.
    owner: String,
    waiting: Mutex<HashMap<Rendezvous, Waiter>>,
    /// How many connections hold each job.
    tied_jobs: Mutex<HashMap<JobId, u32>>,
}

struct Waiter {
    inbox: mpsc::Sender<TunnelFrame>,
    met: oneshot::Sender<mpsc::Sender<TunnelFrame>>,
}

impl TunnelBroker {
    pub fn new(queue: Mailbox<ToQueue>, owner: String) -> Self {
        Self { queue, owner, waiting: Mutex::default(), tied_jobs: Mutex::default() }
    }

    /// Gives the other end's inbox, once that is there. It fails if a newer connection takes this one's place.
    pub fn meet(
        &self,
        own: Rendezvous,
        inbox: mpsc::Sender<TunnelFrame>,
    ) -> oneshot::Receiver<mpsc::Sender<TunnelFrame>> {
        let ((met, meeting), mut waiting) = (oneshot::channel(), locked(&self.waiting));
        match waiting.remove(&Rendezvous { is_caller: !own.is_caller, ..own }).filter(|other| !other.met.is_closed()) {
            Some(other) => drop((other.met.send(inbox), met.send(other.inbox))),
            None => drop(waiting.insert(own, Waiter { inbox, met })),
        }
        meeting
    }

    /// Removes an end that has stopped waiting. It is called after the receiver from `meet` has been dropped.
    pub fn leave(&self, own: Rendezvous) {
        let mut waiting = locked(&self.waiting);
        if waiting.get(&own).is_some_and(|waiter| waiter.met.is_closed()) {
            waiting.remove(&own);
        }
    }

    pub fn tie_to_client(&self, job: JobId) {
        *locked(&self.tied_jobs).entry(job).or_default() += 1;
    }

    pub fn untie_from_client(&self, job: JobId) {
        let mut tied_jobs = locked(&self.tied_jobs);
        tied_jobs.entry(job).and_modify(|count| *count -= 1);
        if tied_jobs.get(&job) == Some(&0) {
            tied_jobs.remove(&job);
        }
    }

    /// Cancels the job after `grace`, unless its client has come back by then.
    pub async fn cancel_after(self: Arc<Self>, job: JobId, grace: Duration) {
        if !grace.is_zero() {
            tokio::time::sleep(grace).await;
        }
        if !locked(&self.tied_jobs).contains_key(&job) {
            let by = Requester { name: self.owner.clone(), is_admin: true };
            let (action, selections) = (Action::Cancel, [Selection::whole(job)].into());
            let cancelling =
                self.queue.request(|reply| QueueRequest::Control { action, selections, states: Vec::new(), by, reply });
            if cancelling.await.is_some_and(|(done, _)| done.tasks > 0) {
                tracing::info!(%job, "cancelled an interactive job whose client has gone");
            }
        }
    }

    pub async fn cancel_abandoned(self: Arc<Self>) {
        for job in self.queue.request(|reply| QueueRequest::InteractiveJobs { reply }).await.unwrap_or_default() {
            actix_rt::spawn(self.clone().cancel_after(job, AFTER_RESTART));
        }
    }
}
