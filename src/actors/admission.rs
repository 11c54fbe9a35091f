//! How many connections the server takes: as many as its open-file limit allows, less what its own work needs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::locked;

const MOST_CONNECTIONS: usize = 1_000_000;

pub struct Admission {
    limit: usize,
    places: Arc<Semaphore>,
    /// No user but an admin gets more than a quarter of them.
    by_user: Mutex<HashMap<String, Arc<Semaphore>>>,
    /// For each listener, how many peers may be saying hello at once. Further ones wait in the kernel's queue.
    pub strangers: usize,
}

/// Held for as long as a connection is open.
pub struct Place(#[expect(dead_code, reason = "held for its drop")] Vec<OwnedSemaphorePermit>);

impl Admission {
    pub fn new(open_files: Option<u64>) -> Self {
        let open_files = open_files.map_or(usize::MAX, |limit| limit as usize);
        // Half of this is for the store, and the other half for strangers.
        let reserved = (open_files / 2).min(2048);
        let limit = (open_files - reserved).min(MOST_CONNECTIONS);
        Self {
            limit,
            by_user: Mutex::default(),
            places: Arc::new(Semaphore::new(limit)),
            strangers: (reserved / 4).max(1),
        }
    }

    pub fn for_client(&self, user: &str, is_admin: bool) -> Result<Place, String> {
        if is_admin {
            return Ok(Place(vec![self.take()?]));
        }
        let (most, mut by_user) = (self.limit.div_ceil(4), locked(&self.by_user));
        let own = by_user.entry(user.into()).or_insert_with(|| Arc::new(Semaphore::new(most)));
        let own = own
            .clone()
            .try_acquire_owned()
            .map_err(|_| format!("you have {most} connections open, which is the limit"))?;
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
