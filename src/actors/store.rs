//! The Store: the one SQLite writer, on an Arbiter of its own because a commit blocks.
//!
//! What waits for a commit travels with its batch and is released from here, which saves a hop back through the Queue.

use std::sync::{Arc, mpsc};

use super::mailbox::{Behaviour, Mailbox, This};
use super::queue::{QueueActor, ToQueue};
use super::supervisor::{Supervisor, ToSupervisor};
use super::watches::Watches;
use crate::messages::batch::{Batch, Snapshot};
use crate::store::{self, Location, Reader, Writer};

/// Runs once the commit that it reflects is on disk, and is dropped if that commit fails.
pub type Consequence = Box<dyn FnOnce() + Send>;

pub enum ToStore {
    Commit(Batch, Vec<Consequence>),
    /// Comes after any commit that is still on its way, so the snapshot includes it.
    Load(mpsc::Sender<store::Result<Snapshot>>),
}

pub struct StoreActor {
    pub writer: Writer,
    pub location: Location,
    pub queue: Mailbox<QueueActor>,
    pub supervisor: Mailbox<Supervisor>,
    pub watches: Arc<Watches>,
    /// Of the batch that was last begun.
    pub epoch: u64,
}

impl Behaviour for StoreActor {
    type Message = ToStore;

    fn handle(&mut self, message: ToStore, _: &mut This<Self>) {
        match message {
            ToStore::Commit(batch, consequences) => {
                self.epoch = batch.counters.epoch;
                let result = self.writer.apply(&batch);
                match &result {
                    Ok(()) => {
                        consequences.into_iter().for_each(|consequence| consequence());
                        self.watches.publish(&batch);
                    }
                    Err(error) => {
                        tracing::error!(%error, file = %self.location.database().display(), "a commit failed")
                    }
                }
                self.queue.send(ToQueue::Committed { epoch: self.epoch, durable: result.is_ok() });
                self.writer.tend(&batch);
            }
            ToStore::Load(reply) => drop(reply.send(Reader::open(&self.location).and_then(|reader| reader.snapshot()))),
        }
    }

    fn recover(&mut self, this: &mut This<Self>) {
        match Writer::open(&self.location) {
            Ok(writer) => self.writer = writer,
            Err(error) => self.supervisor.send(ToSupervisor::Fatal(format!("cannot open the store again: {error}"))),
        }
        self.supervisor.send(ToSupervisor::Restarted(this.mailbox.name().into()));
        self.queue.send(ToQueue::Committed { epoch: self.epoch, durable: false });
    }
}
