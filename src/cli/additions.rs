//! `add` and `close`.

use std::path::PathBuf;

use clap::{Args, value_parser};

use super::Place;
use super::error::{Done, Failure};
use super::output::{plural, print_line, say};
use crate::client::table::Table;
use crate::client::{Client, pages, pick};
use crate::messages::client::{Addition, Reply, Request};
use crate::model::array::Array;
use crate::model::sweep::{Sweep, cells};
use crate::model::target::Target;
use crate::model::text::OsText;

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
        let Some(path) = self.each_line.as_ref().or(self.each_row.as_ref()) else {
            let addition = self.array.map_or(Addition::Count(self.count.unwrap_or(1)), Addition::Indices);
            return add(&mut client, self.target, addition).await;
        };
        let pick = |reply| if let Reply::Job(view, spec, _) = reply { Some((view.id, spec.sweep)) } else { None };
        let rows = match client.ask(&Request::Job(self.target.clone()), pick).await? {
            (_, Some(sweep)) if sweep.columns.is_empty() && self.each_line.is_some() => Table::of_lines(path)?.rows,
            (_, Some(sweep)) if !sweep.columns.is_empty() && self.each_row.is_some() => {
                in_order_of(&sweep, Table::of_rows(path, &sweep.columns)?)?
            }
            (job, _) => return Err(Failure::Refused(format!("job {job} was not submitted with that option"))),
        };
        for page in pages(&rows) {
            add(&mut client, self.target.clone(), Addition::Rows(page.to_vec())).await?;
        }
        Ok(())
    }
}

/// Prints the new tasks.
async fn add(client: &mut Client, target: Target, addition: Addition) -> Done {
    let pick = |reply| if let Reply::Added(job, added) = reply { Some(format!("{job}.{added}")) } else { None };
    Ok(print_line(client.ask(&Request::Add(target, addition), pick).await?)?)
}

fn in_order_of(sweep: &Sweep, table: Table) -> Result<Vec<OsText>, Failure> {
    let place = |column| table.columns.iter().position(|name| sweep.column(name.as_bytes()) == Some(column));
    let Some(places) = (0..sweep.columns.len()).map(place).collect::<Option<Vec<usize>>>() else {
        return Err(Failure::Usage(format!("the table must have the job's columns: {}", sweep.columns.join(", "))));
    };
    let reorder = |row: &OsText| {
        let cells: Vec<&[u8]> = cells(row).collect();
        OsText(places.iter().flat_map(|at| [cells[*at], b"\0"]).flatten().copied().collect())
    };
    Ok(table.rows.iter().map(reorder).collect())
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
