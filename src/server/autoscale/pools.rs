//! The pools as they are in the store. A change counts only once it is on disk.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::actors::mailbox::Mailbox;
use crate::messages::batch::Change;
use crate::messages::findings::{Finding, Trouble};
use crate::messages::queue::ToQueue;
use crate::model::locked;
use crate::model::pool::{Allocation, Pool, Stage};
use crate::model::spec::JobSpec;

/// How often an autoscaler looks at the demand for its pool.
pub(super) const TICK: Duration = Duration::from_millis(500);
/// How long pools ask for nothing after they were vacated, in case the server is not stopped after all.
const VACANT_FOR: Duration = Duration::from_secs(30);

pub struct Pools {
    queue: Mailbox<ToQueue>,
    pub(super) all: Mutex<BTreeMap<String, Pool>>,
    writing: tokio::sync::Mutex<()>,
    vacated_at: Mutex<Option<Instant>>,
}

impl Pools {
    pub fn new(stored: Vec<Pool>, queue: Mailbox<ToQueue>) -> Self {
        Self {
            queue,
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

    /// Has the autoscalers give up every allocation, whatever runs there. Waits for that, or for a pool to fail at it.
    pub async fn vacate(&self) {
        let (began, before) = (Instant::now(), self.all());
        let is_at_work = |pool: &Pool| {
            let has_failed =
                before.iter().any(|old| old.settings.name == pool.settings.name && pool.failures > old.failures);
            let is_stuck = pool.listing_trouble.is_some()
                || (has_failed && pool.allocations.iter().all(|one| one.stage == Stage::Ending));
            pool.allocations.iter().any(Allocation::is_likely) && !is_stuck
        };
        // An autoscaler may be about to store one more allocation, so the first look comes after a tick.
        let mut goes_on = !before.is_empty();
        // This time is enough for a start that is under way, and then for its stop.
        while goes_on && began.elapsed() < 2 * super::provider::PATIENCE + VACANT_FOR {
            *locked(&self.vacated_at) = Some(Instant::now());
            tokio::time::sleep(TICK).await;
            goes_on = locked(&self.all).values().any(is_at_work);
        }
    }

    pub(super) fn is_vacating(&self) -> bool {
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

    /// Applies `change` to the pool of this name, and stores the result. None stands for a pool that does not exist.
    pub(super) async fn change<T>(&self, name: &str, change: impl FnOnce(&mut Option<Pool>) -> T) -> io::Result<T> {
        let _turn = self.writing.lock().await;
        let mut pool = locked(&self.all).get(name).cloned();
        let result = change(&mut pool);
        let change = Change::Pool(name.into(), pool.as_ref().map(serde_json::to_string).transpose()?);
        self.queue.record(vec![change]).await.ok_or(io::Error::other("a commit failed"))?;
        match pool {
            Some(pool) => locked(&self.all).insert(name.into(), pool),
            None => locked(&self.all).remove(name),
        };
        Ok(result)
    }

    /// Marks a pool as removed, so that its autoscaler winds it down. Returns whether there is such a pool.
    pub async fn remove(&self, name: &str, force: bool) -> io::Result<bool> {
        self.change(name, |pool| {
            pool.as_mut().map(|pool| (pool.is_removed, pool.is_abandoned) = (true, force)).is_some()
        })
        .await
    }
}
