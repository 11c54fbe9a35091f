//! `servers`.

use clap::Args;

use super::Place;
use super::error::Done;
use super::output::{Row, print_rows, say};
use crate::client::pick;
use crate::messages::wire::client::Request;
use crate::messages::wire::raft::ServerView;

#[derive(Args)]
pub struct Servers {
    /// Take the server with this address out of the cluster, whether it runs or not
    #[arg(long, value_name = "ADDRESS", conflicts_with = "json")]
    remove: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for ServerView {
    const HEADER: &[&str] = &["ADDRESS", "ROLE", "STATE", "BEHIND"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.address.clone(),
            self.role.to_string(),
            if self.up { "up" } else { "down" }.into(),
            self.behind.to_string(),
        ]
    }
}

impl Servers {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let Some(address) = self.remove else {
            return Ok(print_rows(&client.ask(&Request::Servers, pick!(Servers)).await?, self.json, "no servers")?);
        };
        client.tell(&Request::RemoveServer(address.clone())).await?;
        say!("removed the server at {address}; stop it, and delete its folder, which holds the cluster's keys");
        Ok(())
    }
}
