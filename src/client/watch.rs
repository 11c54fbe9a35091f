//! Watching jobs across a restart of the server.

use std::collections::BTreeMap;

use super::outage::Outage;
use super::{Client, ClientError};
use crate::messages::client::{Reply, Request, Watch, Watched};
use crate::model::ids::JobId;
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
        let mut seen: BTreeMap<JobId, Selection> = BTreeMap::new();
        let mut outage = Outage::default();
        if self.connection.is_some() {
            outage.end();
        }
        loop {
            let request = Request::Watch(watch.clone());
            let attempt = self.call(&request, |reply| {
                outage.end();
                match (&reply, &mut watch.output) {
                    (Reply::Resolved(selections), _) => {
                        seen.extend(selections.iter().map(|one| (one.job, one.clone())))
                    }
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
            match watch.watched {
                Watched::Named(_) if !seen.is_empty() => {
                    watch.watched = Watched::Resolved(seen.values().cloned().collect())
                }
                Watched::All(_) => watch.watched = Watched::All(seen.values().cloned().collect()),
                _ => {}
            }
        }
    }
}
