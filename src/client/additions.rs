//! Adding tasks to a job that is open.

use super::options::sweep::Source;
use super::table::Table;
use super::{Client, ClientError, pages};
use crate::messages::client::{Addition, Reply, Request};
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
        let pick = |reply| if let Reply::Job(view, spec, _) = reply { Some((view.id, spec.sweep)) } else { None };
        let (job, sweep) = self.ask(&Request::Job(target.clone()), pick).await?;
        let rows = match (source, sweep.as_ref().map(|sweep| (sweep, sweep.columns.is_empty()))) {
            (Source::Lines(path), Some((_, true))) => Table::of_lines(path)?.rows,
            (Source::Given(table), Some((_, true))) if table.columns.is_empty() => table.rows.clone(),
            (Source::Rows(path), Some((sweep, false))) => in_order_of(sweep, &Table::of_rows(path, &sweep.columns)?)?,
            (Source::Given(table), Some((sweep, false))) => in_order_of(sweep, table)?,
            _ => return Err(ClientError::invalid(format!("job {job} was not submitted with that option")).into()),
        };
        for page in pages(&rows) {
            let (job, added) = self.add(target.clone(), Addition::Rows(page.to_vec())).await?;
            take(job, added)?;
        }
        Ok(())
    }
}

fn in_order_of(sweep: &Sweep, table: &Table) -> Result<Vec<OsText>, Invalid> {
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
