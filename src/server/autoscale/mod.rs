//! Autoscaling. Each pool has an autoscaler, which alone changes the pool's allocations.

mod autoscaler;
pub mod pools;
mod provider;

use std::io;
use std::sync::Arc;

pub use self::autoscaler::Autoscaling;
use crate::model::pool::{Pool, PoolSettings};

impl Autoscaling {
    /// Starts an autoscaler for each stored pool.
    pub fn start(self: &Arc<Self>) {
        for pool in self.pools.all() {
            actix_rt::spawn(autoscaler::run(self.clone(), pool));
        }
    }

    /// Stores a new pool and starts its autoscaler. Returns false if its name is taken.
    pub async fn add(self: &Arc<Self>, settings: PoolSettings) -> io::Result<bool> {
        let (name, pool) = (settings.name.clone(), Pool::new(settings));
        let is_new =
            self.pools.change(&name, |stored| stored.is_none() && stored.replace(pool.clone()).is_none()).await?;
        if is_new {
            actix_rt::spawn(autoscaler::run(self.clone(), pool));
        }
        Ok(is_new)
    }
}
