//! The Store: the one SQLite writer, on an Arbiter of its own because a commit blocks.
//!
//! What waits for a commit travels with its batch and is released from here, which saves a hop back through the Queue.
//! A batch that finds no room on the disk is kept, and tried again until there is some.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::mailbox::{Behaviour, Mailbox, This};
use crate::messages::activity::Activity;
use crate::messages::batch::{Batch, Change};
use crate::messages::queue::ToQueue;
use crate::messages::store::{AfterCommit, ToStore};
use crate::messages::supervisor::ToSupervisor;
use crate::model::locked;
use crate::server::raft::Replica;
use crate::server::stats::ClusterStats;
use crate::server::watches::Watches;
use crate::store::{Location, Reader, Space, Writer};

const RETRY_AFTER: Duration = Duration::from_millis(250);

pub struct StoreActor {
    pub writer: Arc<Mutex<Writer>>,
    /// With several servers, a batch reaches the writer by way of their log.
    pub replica: Option<Arc<Replica>>,
    pub location: Location,
    pub space: Arc<Space>,
    pub queue: Mailbox<ToQueue>,
    pub supervisor: Mailbox<ToSupervisor>,
    pub watches: Arc<Watches>,
    pub stats: Arc<ClusterStats>,
    pub stalled: Option<(Batch, Vec<AfterCommit>)>,
}

impl StoreActor {
    fn commit(&mut self, batch: Batch, after_commit: Vec<AfterCommit>, this: &This<Self>) {
        let began = Instant::now();
        let (result, batch) = match &self.replica {
            Some(replica) => {
                let (batch, written) = replica.commit(batch);
                (written.map_err(|cause| std::io::Error::other(cause).into()), batch)
            }
            None => (locked(&self.writer).apply(&batch), batch),
        };
        let mut writer = locked(&self.writer);
        let was_stalled =
            self.space.stalled.swap(result.as_ref().is_err_and(|error| error.may_pass()), Ordering::Relaxed);
        match result {
            Ok(()) => {
                // First, so that whoever is told of this commit finds it in the totals.
                let totals_cache = writer
                    .totals_cache()
                    .inspect(|totals_cache| self.stats.observe(&batch, totals_cache, began.elapsed()));
                after_commit.into_iter().for_each(|action| action());
                self.watches.publish(&batch);
                if totals_cache.is_some_and(|totals_cache| totals_cache.has_events) {
                    self.watches.events.notify_waiters();
                }
                self.queue.send(ToQueue::Committed { epoch: batch.counters.epoch });
                writer.tend(&batch);
            }
            Err(error) if error.may_pass() => {
                if !was_stalled {
                    tracing::error!(%error, file = %self.location.database().display(), "cannot commit; trying again until it works");
                }
                writer.make_room();
                self.stalled = Some((batch, after_commit));
                this.mailbox.send_after(RETRY_AFTER, ToStore::TryAgain);
            }
            Err(error) if error.is_damage() => self.supervisor.send(ToSupervisor::Fatal(self.location.explain(&error))),
            Err(error) => {
                tracing::error!(%error, file = %self.location.database().display(), "a commit failed");
                self.queue.send(ToQueue::Rebuild);
            }
        }
    }
}

impl Behaviour for StoreActor {
    type Message = ToStore;

    fn handle(&mut self, message: ToStore, this: &mut This<Self>) {
        match (message, self.stalled.take()) {
            (ToStore::Commit(batch, after_commit), _) | (ToStore::TryAgain, Some((batch, after_commit))) => {
                self.commit(batch, after_commit, this);
            }
            (ToStore::TryAgain, None) => {}
            (ToStore::Load(reply), _) => {
                drop(reply.send(Reader::open(&self.location).and_then(|reader| reader.snapshot())))
            }
        }
    }

    /// A commit is put down to the job of its middle change, which is likely to be the one with the most.
    fn activity(message: &ToStore) -> Activity {
        let ToStore::Commit(Batch { changes, .. }, _) = message else { return Activity::plain("a commit") };
        let (earlier, later) = changes.split_at(changes.len() / 2);
        Activity::for_job("a commit", later.iter().chain(earlier).find_map(Change::job))
    }

    fn recover(&mut self, this: &mut This<Self>) {
        self.stalled = None;
        if let Err(error) = locked(&self.writer).abandon_transaction() {
            self.supervisor.send(ToSupervisor::Fatal(self.location.explain(&error)));
        }
        self.supervisor.send(ToSupervisor::Restarted(this.mailbox.name().into()));
        self.queue.send(ToQueue::Rebuild);
    }
}
