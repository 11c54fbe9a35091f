//! `fetch`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{plural, say};
use crate::model::target::Target;

#[derive(Args)]
pub struct Fetch {
    /// Jobs or tasks
    #[arg(value_name = "JOB[.TASK]", required = true)]
    targets: Vec<Target>,
    /// The folder to put the results in [default: the present one]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
}

impl Fetch {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        self.to.as_deref().map(enter).transpose()?;
        match client.fetch(self.targets).await? {
            0 => say!("nothing to do: the server has no results of these tasks that it has not delivered"),
            count => say!("fetched the results of {}", plural(count, "task")),
        }
        Ok(())
    }
}

pub fn enter(folder: &Path) -> Done {
    let entering = std::fs::create_dir_all(folder).and_then(|()| std::env::set_current_dir(folder));
    entering.map_err(|error| Failure::Refused(format!("cannot enter {}: {error}", folder.display())))
}
