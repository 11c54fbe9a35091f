//! `backup`.

use std::path::PathBuf;

use clap::Args;

use super::Place;
use super::error::Done;
use super::output::say;
use crate::messages::wire::client::Request;

#[derive(Args)]
pub struct Backup {
    /// A new folder, on the server's host
    path: PathBuf,
}

impl Backup {
    pub async fn execute(self, place: &Place) -> Done {
        let path = std::path::absolute(self.path)?;
        place.client()?.tell(&Request::Backup(path.clone().into())).await?;
        say!(
            "backed up to {}; to restore, stop the server, and put a copy of that folder in place of its own",
            path.display()
        );
        Ok(())
    }
}
