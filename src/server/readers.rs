//! Read-only connections to the store, used off the Arbiters. A query never touches the Queue or the writer.

use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use crate::actors::mailbox::Mailbox;
use crate::messages::supervisor::ToSupervisor;
use crate::model::locked;
use crate::store::{Location, Reader, StoreError};

/// How many reads run at once. Further ones wait, so that a storm of queries cannot take every core from scheduling.
const READERS: usize = 8;

#[derive(Clone)]
pub struct Readers {
    location: Location,
    idle: Arc<Mutex<Vec<Reader>>>,
    permits: Arc<Semaphore>,
    supervisor: Mailbox<ToSupervisor>,
}

impl Readers {
    pub fn new(location: Location, supervisor: Mailbox<ToSupervisor>) -> Self {
        Self { location, supervisor, idle: Arc::default(), permits: Arc::new(Semaphore::new(READERS)) }
    }

    /// `read` sees one committed state, which includes everything acknowledged before this call.
    pub async fn read<T, E>(&self, read: impl FnOnce(&Reader) -> Result<T, E> + Send + 'static) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<StoreError> + Send + 'static,
    {
        let _turn = self.permits.acquire().await;
        let (idle, location, supervisor) = (self.idle.clone(), self.location.clone(), self.supervisor.clone());
        let task = tokio::task::spawn_blocking(move || {
            let idle = || locked(&idle);
            let reader = idle().pop();
            let reader = reader.map_or_else(|| Reader::open(&location), Ok)?;
            let result = reader.consistently(read);
            if let Some(damage) = reader.take_damage() {
                supervisor.send(ToSupervisor::Fatal(location.explain(&damage)));
            }
            idle().push(reader);
            result
        });
        task.await.unwrap_or_else(|panic| Err(StoreError::Io(panic.into()).into()))
    }
}
