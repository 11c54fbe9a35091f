//! Pools, which are kept in the store. Each has an autoscaler, which alone changes its allocations.

mod autoscaler;
mod provider;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use crate::messages::batch::Change;
use crate::messages::findings::{Finding, Trouble};
use crate::model::locked;
use crate::model::pool::{Allocation, Pool, PoolSettings, Stage};
use crate::model::spec::JobSpec;

/// How long pools ask for nothing after they were vacated, in case the server is not stopped after all.
const VACANT_FOR: Duration = Duration::from_secs(30);

pub struct Pools {
    all: Mutex<BTreeMap<String, Pool>>,
    writing: tokio::sync::Mutex<()>,
    vacated_at: Mutex<Option<Instant>>,
}

impl Pools {
    pub fn new(stored: Vec<Pool>) -> Self {
        Self {
            all: Mutex::new(stored.into_iter().map(|pool| (pool.settings.name.clone(), pool)).collect()),
            writing: Default::default(),
            vacated_at: Default::default(),
        }
    }

    pub fn all(&self) -> Vec<Pool> {
        locked(&self.all).values().cloned().collect()
    }

    pub fn could_serve(&self, spec: &JobSpec) -> bool {
        locked(&self.all).values().any(|pool| pool.could_serve(spec))
    }

    pub fn awaits_nodes(&self) -> bool {
        locked(&self.all).values().any(|pool| pool.count(Stage::Queued) > 0)
    }

    /// Has the keepers give up every allocation, whatever runs there. Waits for that, or for a pool to fail at it.
    pub async fn vacate(&self) {
        let (began, before) = (Instant::now(), self.all());
        let is_at_work = |pool: &Pool| {
            let has_failed =
                before.iter().any(|old| old.settings.name == pool.settings.name && pool.failures > old.failures);
            let is_stuck = pool.listing_trouble.is_some()
                || (has_failed && pool.allocations.iter().all(|one| one.stage == Stage::Ending));
            pool.allocations.iter().any(Allocation::is_likely) && !is_stuck
        };
        // A autoscaler may be about to store one more, so the first look comes after a tick.
        let mut goes_on = !before.is_empty();
        // Enough for a start that is under way, and then its stop.
        while goes_on && began.elapsed() < 2 * provider::PATIENCE + VACANT_FOR {
            *locked(&self.vacated_at) = Some(Instant::now());
            tokio::time::sleep(autoscaler::TICK).await;
            goes_on = locked(&self.all).values().any(is_at_work);
        }
    }

    fn is_vacating(&self) -> bool {
        locked(&self.vacated_at).is_some_and(|at| at.elapsed() < VACANT_FOR)
    }

    pub fn finding(&self) -> Option<Finding> {
        let describe = |pool: Pool| {
            let failing =
                pool.trouble.map(|cause| format!("{}, {} in a row: {cause}", pool.settings.name, pool.failures));
            failing.or(pool.listing_trouble.map(|cause| format!("{}: {cause}", pool.settings.name)))
        };
        let advice =
            "it is tried again ever less often; to change a pool's options, `dunlin pool remove` it and add it anew";
        Finding::of(
            Trouble::FailingPools,
            "a pool cannot get nodes",
            self.all().into_iter().filter_map(describe),
            advice,
        )
    }
}

/// It counts once it is on disk.
async fn change<T>(cluster: &Cluster, name: &str, change: impl FnOnce(&mut Option<Pool>) -> T) -> io::Result<T> {
    let (pools, _turn) = (&cluster.pools, cluster.pools.writing.lock().await);
    let mut pool = locked(&pools.all).get(name).cloned();
    let result = change(&mut pool);
    let change = Change::Pool(name.into(), pool.as_ref().map(serde_json::to_string).transpose()?);
    cluster.queue.record(vec![change]).await.ok_or(io::Error::other("a commit failed"))?;
    match pool {
        Some(pool) => locked(&pools.all).insert(name.into(), pool),
        None => locked(&pools.all).remove(name),
    };
    Ok(result)
}

/// Returns whether there is such a pool.
pub async fn remove(cluster: &Cluster, name: &str, force: bool) -> io::Result<bool> {
    change(cluster, name, |pool| {
        pool.as_mut().map(|pool| (pool.is_removed, pool.is_abandoned) = (true, force)).is_some()
    })
    .await
}

pub fn start(cluster: &Arc<Cluster>) {
    cluster.pools.all().into_iter().for_each(|pool| drop(actix_rt::spawn(autoscaler::keep(cluster.clone(), pool))));
}

/// Returns whether its name was free.
pub async fn add(cluster: &Arc<Cluster>, settings: PoolSettings) -> io::Result<bool> {
    let (name, pool) = (settings.name.clone(), Pool::new(settings));
    let is_new = change(cluster, &name, |stored| stored.is_none() && stored.replace(pool.clone()).is_none()).await?;
    is_new.then(|| actix_rt::spawn(autoscaler::keep(cluster.clone(), pool)));
    Ok(is_new)
}
