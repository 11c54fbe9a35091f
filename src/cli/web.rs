//! `web`.

use clap::Args;

use super::Place;
use super::error::Done;
use super::output::{print_line, say};
use crate::client::{Client, pick};
use crate::messages::wire::client::{Reply, Request};
use crate::messages::wire::hello::TokenKind;
use crate::model::limits::LOGIN_CODE_TIME;
use crate::model::units::format_duration;
use crate::net::endpoint::Endpoint;

#[derive(Args)]
pub struct Web {
    /// End all of your logins instead
    #[arg(long)]
    logout: bool,
    /// Log in a shared screen, which sees only what every user sees and can change nothing
    #[arg(long, conflicts_with = "logout")]
    display: bool,
}

impl Web {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        if self.logout {
            client.tell(&Request::LogOut).await?;
            say!("logged out of every browser");
            return Ok(());
        }
        if self.display {
            // Only an admin's login turns HTTP on.
            client.tell(&Request::LogIn).await?;
            let request = Request::Token { kind: TokenKind::Monitor, user: None, tasks_only: false };
            client = Client::new(Endpoint::Token(client.ask(&request, pick!(Token)).await?.parse()?));
        }
        let who = client.ask(&Request::Profile, pick!(Profile)).await?.user.unwrap_or("a display".into());
        let pick = |reply| if let Reply::Invitation(site, code) = reply { Some((site, code)) } else { None };
        let (site, code) = client.ask(&Request::LogIn, pick).await?;
        print_line(format!("{}/login?code={}", site.url, code.encode()))?;
        say!("this address logs in {who} once, within {}", format_duration(LOGIN_CODE_TIME));
        if let Some(((_, address), (_, port))) =
            site.url.split_once("//").zip(site.url.rsplit_once(':')).filter(|_| site.is_loopback)
        {
            say!("it is on the server's host; from another, first run `ssh -L {port}:{address} THAT-HOST`");
        }
        site.fingerprint
            .inspect(|digest| say!("the browser will not know the certificate; its SHA-256 fingerprint is {digest}"));
        Ok(())
    }
}
