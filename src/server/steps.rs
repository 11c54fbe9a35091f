//! The CPUs and GPUs that steps hold within their tasks. It is not stored: after a restart, new steps may overlap old ones.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::model::ids::AttemptKey;
use crate::model::locked;
use crate::model::resources::Share;
use crate::model::steps::{Room, StepNeed, StepPart};

/// Attempts that have ended are forgotten once there are this many, or twice as many as the last time.
const KEPT: usize = 1024;

#[derive(Default)]
pub struct Steps(Mutex<(HashMap<AttemptKey, Arc<Book>>, usize)>);

pub struct Book {
    /// Steps that wait for room take this lock, so that they start in the order of their arrival.
    turn: tokio::sync::Mutex<()>,
    freed: Notify,
    /// The room that is left on each node, and how many steps the attempt has had.
    rooms: Mutex<(Vec<Room>, u32)>,
}

/// The CPUs and GPUs that one step holds. They are given back when this is dropped.
pub struct Claim {
    book: Option<Arc<Book>>,
    pub number: u32,
    pub parts: Vec<StepPart>,
}

impl Steps {
    pub fn book(&self, key: AttemptKey, shares: &[Share]) -> Arc<Book> {
        let rooms = || Mutex::new((shares.iter().map(Room::from).collect(), 0));
        locked(&self.0)
            .0
            .entry(key)
            .or_insert_with(|| Arc::new(Book { turn: Default::default(), freed: Notify::new(), rooms: rooms() }))
            .clone()
    }

    /// Gives the known attempts if it is time to ask the Queue which of them have ended.
    pub fn due_for_review(&self) -> Option<Vec<AttemptKey>> {
        let (books, reviewed) = &mut *locked(&self.0);
        (books.len() > KEPT.max(2 * *reviewed)).then(|| books.keys().copied().collect())
    }

    pub fn forget(&self, ended: &[AttemptKey]) {
        let (books, reviewed) = &mut *locked(&self.0);
        ended.iter().for_each(|key| drop(books.remove(key)));
        *reviewed = books.len();
    }
}

impl Book {
    fn number(&self) -> u32 {
        let count = &mut locked(&self.rooms).1;
        std::mem::replace(count, count.wrapping_add(1))
    }

    pub fn overlap(&self, parts: Vec<StepPart>) -> Claim {
        Claim { book: None, number: self.number(), parts }
    }

    /// Waits for room and claims it. The step must be one that fits once the other steps have ended.
    pub async fn claim(self: Arc<Self>, need: &StepNeed) -> Claim {
        let _turn = self.turn.lock().await;
        loop {
            let freed = self.freed.notified();
            if let Some(parts) = self.take(need) {
                return Claim { book: Some(self.clone()), number: self.number(), parts };
            }
            freed.await;
        }
    }

    fn take(&self, need: &StepNeed) -> Option<Vec<StepPart>> {
        let rooms = &mut locked(&self.rooms).0;
        let parts = need.place(rooms)?;
        for part in &parts {
            rooms[part.place].cpus -= part.cpus;
            rooms[part.place].gpus.drain(..part.gpus.len());
        }
        Some(parts)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Some(book) = &self.book else { return };
        for part in &self.parts {
            let room = &mut locked(&book.rooms).0[part.place];
            room.cpus += part.cpus;
            room.gpus.extend(&part.gpus);
            room.gpus.sort_unstable();
        }
        book.freed.notify_waiters();
    }
}
