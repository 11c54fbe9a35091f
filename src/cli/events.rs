//! `events`.

use std::io::{self, Write};

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{Listing, Row, local_time, say, stdout};
use crate::messages::monitoring::{EventStart, EventView};
use crate::messages::wire::client::{Reply, Request};

#[derive(Args)]
pub struct Events {
    /// Begin after the event with this cursor; 0 is the very start
    #[arg(long, value_name = "CURSOR")]
    after: Option<u64>,
    /// Begin with up to N of the latest
    #[arg(long, value_name = "N", default_value = "20", conflicts_with = "after")]
    tail: u32,
    /// Go on printing new events, across restarts of the server
    #[arg(short, long)]
    follow: bool,
    /// Print JSON; with --follow, an object on each line
    #[arg(long)]
    json: bool,
}

impl Row for EventView {
    const HEADER: &[&str] = &["CURSOR", "TIME", "EVENT", "OF", "USER", "NAME"];

    fn cells(&self) -> Vec<String> {
        let subject = self.job.map(|job| format!("job {job}")).or(self.node.clone());
        let names = [subject, self.user.clone(), self.name.clone()].map(Option::unwrap_or_default);
        [self.cursor.to_string(), local_time(Some(self.at)), format!("{:13}", self.kind)]
            .into_iter()
            .chain(names)
            .collect()
    }
}

impl Events {
    pub async fn execute(self, place: &Place) -> Done {
        let (start, mut client) =
            (self.after.map_or(EventStart::Latest(self.tail), EventStart::After), place.client()?);
        let mut listing = Listing::new(self.json);
        if self.follow {
            let show = |news: Result<Vec<EventView>, _>| {
                match news {
                    Ok(events) if self.json => print_lines(&events)?,
                    Ok(events) => listing.page(&events)?,
                    Err(error) => say!("{error}; waiting for it to come back"),
                }
                Ok(())
            };
            return client.follow_events(start, show).await;
        }
        let show = |reply| {
            if let Reply::Events(events) = reply { listing.page(&events).map_err(Failure::from) } else { Ok(()) }
        };
        client.call(&Request::Events { start, limit: Some(usize::MAX) }, show).await?;
        listing.finish()?;
        Ok(())
    }
}

fn print_lines(events: &[EventView]) -> io::Result<()> {
    let mut out = stdout();
    events.iter().try_for_each(|event| writeln!(out, "{}", serde_json::to_string(event)?))?;
    out.flush()
}
