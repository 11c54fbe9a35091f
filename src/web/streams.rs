//! Output and events. The next piece is asked of the server only when the reader has taken the last.

use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::web::Bytes;
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::call::{Call, Handled, Problem};
use super::fields::{Limit, List};
use super::router::{Answer, Json, Router};
use crate::client::lines::Lines;
use crate::client::{self, Client, pick};
use crate::messages::monitoring::{EventStart, EventView};
use crate::messages::wire::client::{Follow, LogQuery, Reply, Request, Watch, Watched};
use crate::model::spec::Stream;
use crate::model::state::State;
use crate::model::target::Selection;

/// So that proxies keep a quiet stream open, and a reader who has vanished is noticed.
const HEARTBEAT: Duration = Duration::from_secs(15);

pub fn route(router: &mut Router) {
    router.get(("jobs/{job}/logs", "logs", "Captured output, byte for byte, in order of task"), logs);
    router.get(("events", "list_events", "What has happened to jobs and nodes"), list_events);
    router.get(
        ("events/stream", "follow_events", "Server-sent events, for ever. Last-Event-ID resumes them"),
        follow_events,
    );
}

/// An error cuts the connection, so that no reader takes a part for the whole.
type Pieces = LocalBoxStream<'static, Handled<Bytes>>;

struct Text(Pieces);
struct EventSource(Pieces);

impl Answer for Text {
    const MEDIA_TYPE: &str = "text/plain";

    fn respond(self) -> HttpResponse {
        HttpResponse::Ok().content_type("text/plain; charset=utf-8").streaming(self.0)
    }
}

impl Answer for EventSource {
    const MEDIA_TYPE: &str = "text/event-stream";

    fn respond(self) -> HttpResponse {
        HttpResponse::Ok().content_type(Self::MEDIA_TYPE).streaming(self.0)
    }
}

struct Feed {
    client: Client,
    answer: client::Answer,
}

impl Feed {
    /// With the first reply, so that a refusal can still have its status.
    async fn open(call: &mut Call, request: &Request) -> Handled<(Self, Option<Reply>)> {
        let mut answer = call.client.open(request).await?;
        let first = call.client.next(&mut answer).await?;
        Ok((Self { client: call.take_client(), answer }, first))
    }

    async fn next(&mut self) -> Handled<Option<Reply>> {
        Ok(self.client.next(&mut self.answer).await?)
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct OutputWanted {
    /// In place of stdout.
    stderr: bool,
    /// Only tasks in these states.
    state: List<State>,
    /// This attempt, from 1, instead of each task's last.
    attempt: Option<std::num::NonZeroU32>,
    /// Only this many lines from the end of each task's.
    tail: Option<u64>,
    /// Only this many bytes from the end of each task's.
    tail_bytes: Option<u64>,
    /// Begin each line with its task.
    prefix: bool,
    /// Go on until the tasks have ended.
    follow: bool,
}

struct Output {
    feed: Feed,
    lines: Lines,
    must_be_whole: bool,
    /// What is to be followed once the stored output has been sent.
    sequel: Option<(Vec<Selection>, Follow)>,
}

impl Output {
    async fn next(&mut self) -> Handled<Option<Vec<u8>>> {
        loop {
            match (self.feed.next().await?, &mut self.sequel) {
                (Some(Reply::Output(chunks)), _) => return Ok(Some(self.lines.add(&chunks))),
                (Some(Reply::Cursor(newest)), Some((_, follow))) => follow.after = newest,
                (Some(Reply::Progress(counts)), Some(_)) => self.lines.whole = counts.total > 1,
                // The status has been sent, so a body that breaks off is the only way to say this.
                (Some(Reply::Incomplete(cause)), None) if self.must_be_whole => return Err(Problem::invalid(cause)),
                (Some(_), _) => {}
                (None, sequel) => {
                    let Some((selections, follow)) = sequel.take() else {
                        return Ok(self.lines.take_rest().map(|(_, line)| line));
                    };
                    let watch = Watch {
                        watched: Watched::Resolved(selections),
                        progress: false,
                        output: Some(follow),
                        cancel_on_disconnect: false,
                    };
                    self.feed.answer = self.feed.client.open(&Request::Watch(watch)).await?;
                }
            }
        }
    }
}

async fn logs(call: &mut Call, wanted: OutputWanted) -> Handled<Text> {
    let OutputWanted { stderr, state, attempt, tail, tail_bytes, prefix, follow } = wanted;
    let (target, attempt, stream) =
        (call.target()?, attempt.map(u32::from), if stderr { Stream::Stderr } else { Stream::Stdout });
    if follow && (target.is_range() || !state.0.is_empty()) {
        return Err(Problem::invalid("follow takes one job, and no state"));
    }
    let (feed, first) =
        Feed::open(call, &Request::Logs(LogQuery { target, stream, states: state.0, attempt, tail, tail_bytes }))
            .await?;
    let sequel =
        first.and_then(pick!(Resolved)).zip(follow.then(|| Follow { streams: vec![stream], attempt, after: 0 }));
    let pieces = stream::try_unfold(
        Output { feed, lines: Lines::new(prefix), must_be_whole: tail.or(tail_bytes).is_none(), sequel },
        async |mut output| Ok(output.next().await?.map(|bytes| (Bytes::from(bytes), output))),
    );
    Ok(Text(pieces.boxed_local()))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct EventsWanted {
    /// An event's cursor, or 0 for the very start. Without it, the latest events come.
    after: Option<u64>,
    limit: Limit,
}

#[derive(Serialize, JsonSchema)]
struct EventPage {
    items: Vec<EventView>,
    /// Pass this as `after` for what follows.
    next: u64,
}

async fn list_events(call: &mut Call, EventsWanted { after, limit }: EventsWanted) -> Handled<Json<EventPage>> {
    let start = after.map_or(EventStart::Latest(limit.0 as u32), EventStart::After);
    let page = call.client.page(&Request::Events { start, limit: Some(limit.0) }, pick!(Events)).await?;
    Ok(Json(EventPage { items: page.items, next: page.cursor.unwrap_or_default() }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Resumption {
    /// An event's cursor, or 0 for the very start. Without it, only new events come.
    after: Option<u64>,
}

/// An id alone moves the reader's cursor past events that are not theirs to see.
fn as_lines(reply: Reply) -> String {
    let lines = |event: &EventView| {
        format!("id: {}\ndata: {}\n\n", event.cursor, serde_json::to_string(event).unwrap_or_default())
    };
    match reply {
        Reply::Events(events) => events.iter().map(lines).collect(),
        Reply::Cursor(cursor) => format!("id: {cursor}\n\n"),
        _ => String::new(),
    }
}

async fn follow_events(call: &mut Call, Resumption { after }: Resumption) -> Handled<EventSource> {
    let resumed = call
        .last_event
        .as_deref()
        .map(str::parse)
        .transpose()
        .map_err(|_| Problem::invalid("Last-Event-ID is not a cursor"))?;
    let start = resumed.or(after).map_or(EventStart::Latest(0), EventStart::After);
    let (feed, first) = Feed::open(call, &Request::Events { start, limit: None }).await?;
    let rest = stream::try_unfold(feed, async |mut feed| {
        Ok(match tokio::time::timeout(HEARTBEAT, feed.next()).await {
            Ok(reply) => reply?.map(|reply| (as_lines(reply), feed)),
            Err(_) => Some((":\n\n".into(), feed)),
        })
    });
    let pieces = stream::iter(first.map(as_lines).map(Ok)).chain(rest).map(|piece| piece.map(Bytes::from));
    Ok(EventSource(pieces.boxed_local()))
}
