//! Watching jobs across a restart of the server.

use super::outage::Outage;
use super::{Client, ClientError};
use crate::messages::wire::client::{Reply, Request, Watch, Watched};
use crate::model::target::Selection;

enum Interrupted<E> {
    Client(ClientError),
    Caller(E),
}

impl<E> From<ClientError> for Interrupted<E> {
    fn from(error: ClientError) -> Self {
        Self::Client(error)
    }
}

impl Client {
    /// Like `call`, but goes on where it was after a lost connection, which it reports to `take` as an error that does
    /// not end the watch. Output is never repeated or skipped; other replies may be repeated.
    pub async fn watch<E: From<ClientError>>(
        &mut self,
        mut watch: Watch,
        mut take: impl FnMut(Result<Reply, ClientError>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut seen: Vec<Selection> = Vec::new();
        let mut outage = Outage::default();
        if self.connection.is_some() {
            outage.end();
        }
        loop {
            let request = Request::Watch(watch.clone());
            let attempt = self.call(&request, |reply| {
                outage.end();
                match (&reply, &mut watch.output) {
                    (Reply::Resolved(selections), _) => seen.extend_from_slice(selections),
                    (Reply::Output(chunks), Some(follow)) => {
                        follow.after = chunks.last().map_or(follow.after, |last| last.cursor)
                    }
                    _ => {}
                }
                take(Ok(reply)).map_err(Interrupted::Caller)
            });
            match attempt.await {
                Ok(()) => return Ok(()),
                Err(Interrupted::Caller(error)) => return Err(error),
                Err(Interrupted::Client(error)) => outage.sit_out(error, |error| take(Err(error))).await?,
            }
            seen.sort_by_key(|selection| selection.job);
            seen.dedup_by_key(|selection| selection.job);
            match watch.watched {
                Watched::Named(_) if !seen.is_empty() => watch.watched = Watched::Resolved(seen.clone()),
                Watched::All(_) => watch.watched = Watched::All(seen.clone()),
                _ => {}
            }
        }
    }
}
