//! How the server's connections, readers and SQL threads are shared out, so that no user can take them all.
//!
//! It takes as many connections as its open-file limit allows, less what its own work needs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::model::locked;

const MOST_CONNECTIONS: usize = 1_000_000;

/// How many SQL queries one user may run at once. One place is each user's own, and all users share the rest. An admin
/// has this many of their own.
pub const QUERIES_AT_ONCE: usize = 8;
/// How many reads of the store one user may have at once. This is half of the store's readers.
const READS_AT_ONCE: usize = 4;

pub struct Admission {
    limit: usize,
    places: Arc<Semaphore>,
    shared_queries: Arc<Semaphore>,
    /// Each user's share, by their name and by whether they are acting as an admin.
    by_user: Mutex<HashMap<(String, bool), Arc<Share>>>,
    /// For each listener, how many peers may be saying hello at once.
    pub strangers: usize,
}

/// What one user may have at once, over all of their connections.
pub struct Share {
    connections: Arc<Semaphore>,
    reads: Semaphore,
    own_queries: Arc<Semaphore>,
    shared_queries: Arc<Semaphore>,
}

/// A connection's place within the limits. It is held for as long as the connection is open.
pub struct Place(#[expect(dead_code, reason = "held for its drop")] Vec<OwnedSemaphorePermit>);

impl Share {
    pub async fn read_turn(&self) -> Option<SemaphorePermit<'_>> {
        self.reads.acquire().await.ok()
    }

    pub async fn query_turn(&self) -> Option<OwnedSemaphorePermit> {
        tokio::select! {
            biased;
            own = self.own_queries.clone().acquire_owned() => own.ok(),
            shared = self.shared_queries.clone().acquire_owned() => shared.ok(),
        }
    }
}

impl Admission {
    pub fn new(open_files: Option<u64>) -> Self {
        let open_files = open_files.map_or(usize::MAX, |limit| limit as usize);
        // Half of these descriptors are for the store, and half for peers that have yet to say who they are.
        let reserved = (open_files / 2).min(2048);
        let limit = (open_files - reserved).min(MOST_CONNECTIONS);
        Self {
            limit,
            by_user: Mutex::default(),
            places: Arc::new(Semaphore::new(limit)),
            shared_queries: Arc::new(Semaphore::new(QUERIES_AT_ONCE - 1)),
            strangers: (reserved / 4).max(1),
        }
    }

    pub fn share_of(&self, user: &str, is_admin: bool) -> Arc<Share> {
        let new = || Share {
            connections: Arc::new(Semaphore::new(self.limit.div_ceil(4))),
            reads: Semaphore::new(if is_admin { Semaphore::MAX_PERMITS } else { READS_AT_ONCE }),
            own_queries: Arc::new(Semaphore::new(if is_admin { QUERIES_AT_ONCE } else { 1 })),
            shared_queries: if is_admin { Arc::new(Semaphore::new(0)) } else { self.shared_queries.clone() },
        };
        locked(&self.by_user).entry((user.into(), is_admin)).or_insert_with(|| Arc::new(new())).clone()
    }

    /// No user but an admin gets more than a quarter of the connections.
    pub fn for_client(&self, user: &str, is_admin: bool) -> Result<Place, String> {
        if is_admin {
            return Ok(Place(vec![self.take()?]));
        }
        let own = self.share_of(user, false).connections.clone().try_acquire_owned();
        let own =
            own.map_err(|_| format!("you have {} connections open, which is the limit", self.limit.div_ceil(4)))?;
        Ok(Place(vec![own, self.take_unless_last()?]))
    }

    pub fn for_node(&self) -> Result<Place, String> {
        Ok(Place(vec![self.take_unless_last()?]))
    }

    fn take(&self) -> Result<OwnedSemaphorePermit, String> {
        self.places.clone().try_acquire_owned().map_err(|_| self.refusal())
    }

    /// A twentieth of the places stays free, so that an admin can always get in.
    fn take_unless_last(&self) -> Result<OwnedSemaphorePermit, String> {
        if self.places.available_permits() > self.limit.div_ceil(20) { self.take() } else { Err(self.refusal()) }
    }

    fn refusal(&self) -> String {
        format!(
            "the server is at its limit of {} connections; to allow more, raise its hard limit on open files",
            self.limit
        )
    }
}
