//! `add` and `close`.

use std::path::PathBuf;

use clap::{Args, value_parser};

use super::Place;
use super::error::{Done, Failure};
use super::output::{plural, print_line, say};
use crate::client::options::sweep::Source;
use crate::client::pick;
use crate::messages::wire::client::{Addition, Request};
use crate::model::array::Array;
use crate::model::target::Target;

#[derive(Args)]
#[command(group(clap::ArgGroup::new("tasks").args(["array", "count", "each_line", "each_row"])))]
pub struct Add {
    /// A job that was submitted with --open
    #[arg(value_name = "JOB")]
    target: Target,
    /// Tasks with these indices, which must be above the job's last
    #[arg(long, value_name = "SPEC")]
    array: Option<Array>,
    /// This many tasks, after the job's last [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    count: Option<u32>,
    /// For a sweep over lines: a task for each line of this file, or with - of stdin
    #[arg(long, value_name = "FILE")]
    each_line: Option<PathBuf>,
    /// For a sweep over rows: a task for each row of this table, which has the job's columns
    #[arg(long, value_name = "FILE.csv")]
    each_row: Option<PathBuf>,
}

#[derive(Args)]
pub struct Close {
    /// Jobs that were submitted with --open
    #[arg(value_name = "JOB", required = true)]
    targets: Vec<Target>,
}

impl Add {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let source = self.each_line.as_deref().map(Source::Lines).or(self.each_row.as_deref().map(Source::Rows));
        let show = |job, added| Ok::<_, Failure>(print_line(format!("{job}.{added}"))?);
        match source {
            Some(source) => client.add_rows(self.target, source, show).await,
            None => {
                let addition = self.array.map_or(Addition::Count(self.count.unwrap_or(1)), Addition::Indices);
                client.add(self.target, addition).await.map(|(job, added)| show(job, added))?
            }
        }
    }
}

impl Close {
    pub async fn execute(self, place: &Place) -> Done {
        match place.client()?.ask(&Request::Close(self.targets), pick!(Edited)).await? {
            0 => say!("nothing to do: no open job was selected"),
            count => say!("closed: {}", plural(count, "job")),
        }
        Ok(())
    }
}
