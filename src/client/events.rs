//! Following events across a restart of the server.

use super::outage::Outage;
use super::{Client, ClientError};
use crate::messages::monitoring::{EventStart, EventView};
use crate::messages::wire::client::{Reply, Request};

impl Client {
    /// Passes each event on once, for ever. A lost connection is passed on too, and ends nothing unless it lasts.
    pub async fn follow_events<E: From<ClientError>>(
        &mut self,
        mut start: EventStart,
        mut take: impl FnMut(Result<Vec<EventView>, ClientError>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut outage = Outage::default();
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
                        start = EventStart::After(cursor);
                        outage.end();
                    }
                    Ok(_) => break self.cut_off("its answer was not the one expected"),
                    Err(error) => break error,
                }
            };
            outage.sit_out(error, |error| take(Err(error))).await?;
        }
    }
}
