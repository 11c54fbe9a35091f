//! `top`. Keys act at once, and the cluster is asked meanwhile, so a slow server never freezes the screen.

mod draw;
mod fetch;
mod screen;

use std::io::{self, IsTerminal};
use std::time::Duration;

use futures_util::FutureExt;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::sync::mpsc;

use self::screen::{Screen, Step};
use super::Place;
use super::error::{Done, Failure};
use crate::client::{Client, pick};
use crate::exec::signals::termination;
use crate::messages::wire::client::Request;

const REFRESH: Duration = Duration::from_secs(1);

pub async fn execute(place: &Place) -> Done {
    if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
        return Err(Failure::Usage("top needs a terminal; `dunlin status` and `dunlin jobs` print once".into()));
    }
    let mut client = Client::new(place.client()?.endpoint().clone());
    client.ask(&Request::Status, pick!(Status)).await?;
    let stop = termination(true)?;
    let mut terminal = ratatui::try_init()?;
    let ended = tokio::select! {
        ended = show(&mut terminal, client) => ended,
        signal = stop => Err(Failure::Exit(128 + signal as u8)),
    };
    // These fail only if the terminal is gone.
    let _ = (terminal.show_cursor(), ratatui::try_restore());
    std::mem::forget(terminal);
    ended
}

async fn show(terminal: &mut DefaultTerminal, mut client: Client) -> Done {
    let (sender, mut input) = mpsc::channel(64);
    std::thread::spawn(move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {});
    let (mut screen, mut pause) = (Screen::default(), Duration::ZERO);
    let mut user_helpers: tokio::task::JoinSet<String> = tokio::task::JoinSet::new();
    let endpoint = client.endpoint().clone();
    loop {
        let wanted = screen.wanted();
        let mut fetching = tokio::time::sleep(pause).then(|()| fetch::fetch(&mut client, &wanted)).boxed_local();
        pause = loop {
            terminal.draw(|frame| draw::draw(frame, &mut screen))?;
            tokio::select! {
                fetched = &mut fetching => {
                    screen.take(fetched);
                    break REFRESH;
                }
                Some(Ok(outcome)) = user_helpers.join_next() => {
                    screen.message = outcome;
                    break Duration::ZERO;
                }
                event = input.recv() => match event.map(|event| if let Event::Key(key) = event { screen.press(key) } else { Step::Stay }) {
                    None | Some(Step::Quit) => return Ok(()),
                    Some(Step::Act(action, job)) => drop(user_helpers.spawn_local(fetch::act(Client::new(endpoint.clone()), action, job))),
                    Some(Step::Stay) => {}
                },
            }
            if screen.wanted() != wanted {
                break Duration::ZERO;
            }
        };
        if screen.wanted() != wanted {
            pause = Duration::ZERO;
        }
    }
}
