//! Following events across a restart of the server.

use std::time::Instant;

use super::watch::PATIENCE;
use super::{Client, ClientError, RETRY_EVERY};
use crate::messages::client::{Reply, Request};
use crate::messages::monitoring::{EventStart, EventView};

impl Client {
    /// Passes each event on once, for ever. A lost connection is passed on too, and ends nothing unless it lasts.
    pub async fn follow_events<E: From<ClientError>>(
        &mut self,
        mut start: EventStart,
        mut take: impl FnMut(Result<Vec<EventView>, ClientError>) -> Result<(), E>,
    ) -> Result<(), E> {
        // A cluster that was never reached is not waited for.
        let (mut reached, mut lost_at) = (false, None);
        loop {
            let mut answer = self.open(&Request::Events { start, limit: None }).await;
            let error = loop {
                let next = match answer {
                    Ok(ref mut answer) => self.next(answer).await,
                    Err(error) => break error,
                };
                match next {
                    Ok(Some(Reply::Events(events))) => {
                        start = events.last().map_or(start, |last| EventStart::After(last.cursor));
                        take(Ok(events))?;
                    }
                    Ok(Some(Reply::Cursor(cursor))) => {
                        (start, reached, lost_at) = (EventStart::After(cursor), true, None)
                    }
                    Ok(_) => break self.cut_off("its answer was not the one expected"),
                    Err(error) => break error,
                }
            };
            let is_passing = reached && matches!(error, ClientError::Unreachable(_));
            if !is_passing || lost_at.is_some_and(|at: Instant| at.elapsed() > PATIENCE) {
                return Err(error.into());
            }
            if lost_at.is_none() {
                lost_at = Some(Instant::now());
                take(Err(error))?;
            }
            tokio::time::sleep(RETRY_EVERY).await;
        }
    }
}
