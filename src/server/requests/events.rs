//! Events, read from the store at the reader's own pace. Nothing is kept for one who falls behind but a cursor.

use std::time::Duration;

use super::{Exchange, Failure, Served, refuse};
use crate::messages::monitoring::{EventStart, EventView};
use crate::messages::wire::client::Reply;
use crate::model::limits::{EVENTS_KEPT, STALL_TIME};
use crate::store::{PAGE_ROWS, Reader};

/// The pause between two reads for a client that has caught up, so that many commits share one read.
const REST: Duration = Duration::from_millis(20);

struct Look {
    events: Vec<EventView>,
    cursor: u64,
    has_caught_up: bool,
}

fn look(store: &Reader, start: EventStart, viewer: Option<&str>, limit: usize) -> Served<Look> {
    let (oldest, newest) = store.event_cursors()?.into_inner();
    let mut cursor = match start {
        EventStart::Latest(count) => store.cursor_before_latest(count, viewer)?,
        EventStart::After(cursor) if cursor < oldest => {
            refuse!(Expired: "only the last {EVENTS_KEPT} events are kept, which are those after {oldest}")
        }
        EventStart::After(cursor) if cursor > newest => {
            refuse!(Expired: "the last event is {newest}, so that cursor is another cluster's, or from before a restore")
        }
        EventStart::After(cursor) => cursor,
    };
    let events = store.events(&mut cursor, newest, viewer, limit)?;
    Ok(Look { events, cursor, has_caught_up: cursor == newest })
}

impl Exchange {
    pub(super) async fn events(&mut self, mut start: EventStart, mut limit: Option<usize>) -> Served {
        let watches = self.cluster.watches.clone();
        loop {
            let news = watches.events.notified();
            // The caller's rights are checked again, since a stream can outlast them.
            self.caller.renew(&self.cluster.auth).await?;
            let viewer = self.requester().confined_to().map(String::from);
            let most = limit.unwrap_or(PAGE_ROWS).clamp(1, PAGE_ROWS);
            let Look { events, cursor, has_caught_up } =
                self.read(move |store| look(store, start, viewer.as_deref(), most)).await?;
            (start, limit) = (EventStart::After(cursor), limit.map(|limit| limit.saturating_sub(events.len())));
            self.reply(Reply::Events(events))?;
            self.reply(Reply::Cursor(cursor))?;
            if limit.is_some_and(|left| left == 0 || has_caught_up) {
                return Ok(());
            }
            // A client that stalls is cut off only if it follows the events, since only such a client reconnects by
            // itself.
            let patience = if limit.is_none() { STALL_TIME } else { Duration::MAX };
            tokio::time::timeout(patience, self.connection.flush()).await.map_err(|_| Failure::Connection)??;
            if has_caught_up {
                tokio::select! {
                    _ = async { tokio::join!(news, tokio::time::sleep(REST)) } => {}
                    () = self.connection.interrupted() => return Err(Failure::Connection),
                }
            }
        }
    }
}
