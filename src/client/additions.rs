//! Adding tasks to a job that is open.

use super::options::sweep::Source;
use super::options::values::Uses;
use super::table::Table;
use super::{Client, ClientError, pages};
use crate::messages::wire::client::{Addition, Reply, Request};
use crate::model::array::Array;
use crate::model::ids::JobId;
use crate::model::sweep::{Sweep, cells};
use crate::model::target::Target;
use crate::model::text::OsText;
use crate::model::{Invalid, invalid};

impl Client {
    /// Gives the new tasks.
    pub async fn add(&mut self, target: Target, addition: Addition) -> Result<(JobId, Array), ClientError> {
        let pick = |reply| if let Reply::Added(job, added) = reply { Some((job, added)) } else { None };
        self.ask(&Request::Add(target, addition), pick).await
    }

    /// `take` gets the new tasks, a commit at a time.
    pub async fn add_rows<E: From<ClientError> + From<Invalid>>(
        &mut self,
        target: Target,
        source: Source<'_>,
        mut take: impl FnMut(JobId, Array) -> Result<(), E>,
    ) -> Result<(), E> {
        let pick = |reply| if let Reply::Job(view, spec, _) = reply { Some((view.id, spec)) } else { None };
        let (job, spec) = self.ask(&Request::Job(target.clone()), pick).await?;
        let (sweep, table) = match (source, &spec.sweep) {
            (Source::Lines(path), Some(sweep)) if sweep.columns.is_empty() => (sweep, Table::of_lines(path)?),
            (Source::Rows(path), Some(sweep)) if !sweep.columns.is_empty() => {
                (sweep, Table::of_rows(path, &sweep.columns)?)
            }
            (Source::Given(table), Some(sweep)) if sweep.columns.is_empty() == table.columns.is_empty() => {
                (sweep, table.clone())
            }
            _ => return Err(ClientError::invalid(format!("job {job} was not submitted with that option")).into()),
        };
        table.notes.iter().for_each(|note| (self.on_note)(note.clone()));
        let rows = in_order_of(sweep, &table)?;
        Uses::of(&spec, sweep).check(&table, &rows, 1..=rows.len() as u32)?;
        for page in pages(&rows) {
            let (job, added) = self.add(target.clone(), Addition::Rows(page.to_vec())).await?;
            take(job, added)?;
        }
        Ok(())
    }
}

fn in_order_of(sweep: &Sweep, table: &Table) -> Result<Vec<OsText>, Invalid> {
    if sweep.columns.is_empty() {
        return Ok(table.rows.clone());
    }
    let place = |column| table.columns.iter().position(|name| sweep.column(name.as_bytes()) == Some(column));
    let Some(places) = (0..sweep.columns.len()).map(place).collect::<Option<Vec<usize>>>() else {
        invalid!("the table must have the job's columns: {}", sweep.columns.join(", "));
    };
    let reorder = |row: &OsText| {
        let cells: Vec<&[u8]> = cells(row).collect();
        OsText(places.iter().flat_map(|at| [cells[*at], b"\0"]).flatten().copied().collect())
    };
    Ok(table.rows.iter().map(reorder).collect())
}
