//! How many connections the server takes: as many as its open-file limit allows, less what its own work needs.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MOST_CONNECTIONS: usize = 1_000_000;

pub struct Admission {
    limit: usize,
    places: Arc<Semaphore>,
    /// For each listener, how many peers may be saying hello at once. Further ones wait in the kernel's queue.
    pub strangers: usize,
}

/// Held for as long as a connection is open.
pub type Place = OwnedSemaphorePermit;

impl Admission {
    pub fn new(open_files: Option<u64>) -> Self {
        let open_files = open_files.map_or(usize::MAX, |limit| limit as usize);
        // Half of this is for the store, and the other half for strangers.
        let reserved = (open_files / 2).min(2048);
        let limit = (open_files - reserved).min(MOST_CONNECTIONS);
        Self { limit, places: Arc::new(Semaphore::new(limit)), strangers: (reserved / 4).max(1) }
    }

    pub fn for_client(&self) -> Result<Place, String> {
        self.places.clone().try_acquire_owned().map_err(|_| self.refusal())
    }

    /// Nodes leave a twentieth of the places free, so that an admin can always get in.
    pub fn for_node(&self) -> Result<Place, String> {
        if self.places.available_permits() > self.limit.div_ceil(20) { self.for_client() } else { Err(self.refusal()) }
    }

    fn refusal(&self) -> String {
        format!(
            "the server is at its limit of {} connections; to allow more, raise its hard limit on open files",
            self.limit
        )
    }
}
