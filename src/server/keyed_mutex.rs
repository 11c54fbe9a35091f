//! Lets a session read the store and then act on what it read, while no other does the same for that key or job.

use std::hash::{BuildHasher, Hash, RandomState};

use tokio::sync::{Mutex, MutexGuard};

pub struct KeyedMutex {
    hasher: RandomState,
    locks: [Mutex<()>; 1024],
}

impl Default for KeyedMutex {
    fn default() -> Self {
        Self { hasher: RandomState::new(), locks: std::array::from_fn(|_| Mutex::new(())) }
    }
}

impl KeyedMutex {
    pub(super) async fn take(&self, subject: impl Hash) -> MutexGuard<'_, ()> {
        self.locks[self.hasher.hash_one(subject) as usize % self.locks.len()].lock().await
    }
}
