//! `token`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use clap::{Args, Subcommand};
use rustix::fs::{FileType, Mode};

use super::Place;
use super::error::{Done, Failure};
use super::output::{Row, local_time, plural, print_line, print_rows, say};
use crate::client::pick;
use crate::messages::views::TokenView;
use crate::messages::wire::client::Request;
use crate::messages::wire::hello::TokenKind;
use crate::net::token::Token;

#[derive(Args)]
pub struct Tokens {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a token for `dunlin agent`
    Node {
        /// Its nodes pass on commands only from users whose tasks they are running
        #[arg(long)]
        tasks_only: bool,
    },
    /// Print a token for your own commands on another host
    Client,
    /// Print a token for a user's commands on another host
    User { name: String },
    /// Print a token that shows only what every user sees, for Prometheus or a display
    Monitor,
    /// Print a token for `dunlin server --join`, whose holder gets the cluster's keys
    Server,
    /// List the tokens that are good
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Make tokens worthless, and end the connections that use them
    Revoke {
        /// As `dunlin token list` shows them
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
}

impl Row for TokenView {
    const HEADER: &[&str] = &["ID", "KIND", "FOR", "CREATED"];

    fn cells(&self) -> Vec<String> {
        let nodes = plural(self.nodes, "node") + if self.tasks_only { ", tasks only" } else { "" };
        vec![
            self.id.clone(),
            self.kind.to_string(),
            self.user.clone().or((self.kind == TokenKind::Node).then_some(nodes)).unwrap_or_default(),
            local_time(Some(self.created_at)),
        ]
    }
}

impl Tokens {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let (kind, user, tasks_only) = match self.command {
            Command::Node { tasks_only } => (TokenKind::Node, None, tasks_only),
            Command::Client => (TokenKind::Client, None, false),
            Command::Monitor => (TokenKind::Monitor, None, false),
            Command::Server => (TokenKind::Server, None, false),
            Command::User { name } => (TokenKind::Client, Some(name), false),
            Command::List { json } => {
                return Ok(print_rows(&client.ask(&Request::Tokens, pick!(Tokens)).await?, json, "no tokens")?);
            }
            Command::Revoke { ids } if ids.iter().any(|id| id.parse::<Token>().is_ok()) => {
                return Err(Failure::Usage(
                    "name a token by its id, from `dunlin token list`; others can read a command line".into(),
                ));
            }
            Command::Revoke { ids } => {
                let count = ids.len() as u64;
                client.tell(&Request::Revoke(ids)).await?;
                say!("revoked: {}", plural(count, "token"));
                return Ok(());
            }
        };
        let text = client.ask(&Request::Token { kind, user, tasks_only }, pick!(Token)).await?;
        if kind != TokenKind::Monitor && text.parse::<Token>()?.is_for_this_host() {
            say!("note: this token works on this host only; for others, start the server with --listen 0.0.0.0:PORT");
        }
        keep_private(io::stdout().as_fd());
        Ok(print_line(text)?)
    }
}

/// A shell makes the file of `> node.token` readable by all. One that is not the caller's own stays as it is.
fn keep_private(file: BorrowedFd) {
    if rustix::fs::fstat(file).is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_file() && found.st_size == 0)
    {
        let _ = rustix::fs::fchmod(file, Mode::RUSR | Mode::WUSR);
    }
}
