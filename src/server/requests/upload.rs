//! A sweep's rows on their way to the store, a page at a time, so that their number costs the server no memory.

use std::sync::Arc;

use super::{Exchange, Failure, Served, refuse};
use crate::messages::batch::Change;
use crate::model::limits;
use crate::model::spec::JobSpec;
use crate::model::sweep::StoredRows;
use crate::model::text::OsText;
use crate::server::retention::Retention;

/// The rows of one sweep that are arriving. The retention service leaves them alone while this exists, and then deletes
/// them unless a job has taken them.
pub struct Upload {
    retention: Arc<Retention>,
    stored: StoredRows,
    bytes: u64,
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.retention.end_upload(self.stored.id);
    }
}

impl Upload {
    pub(super) fn attach_to(upload: Option<&Self>, spec: &mut JobSpec) -> Served {
        let numbers = [spec.array.index_at(0), spec.array.last()].map(|index| index.saturating_add(spec.row_offset()));
        let Some(sweep) = &mut spec.sweep else { return Ok(()) };
        sweep.stored = upload.map(|upload| upload.stored).unwrap_or_default();
        if numbers[0] == 0 || numbers[1] > sweep.stored.count {
            refuse!("the sweep has tasks for which no row was sent");
        }
        Ok(())
    }
}

impl Exchange {
    pub(super) async fn take_rows(&mut self, first: u32, rows: Vec<OsText>) -> Served {
        let mut upload = self.upload.take().filter(|_| first > 1).unwrap_or_else(|| {
            let stored = StoredRows { id: self.cluster.retention.begin_upload(), ..StoredRows::default() };
            Upload { retention: self.cluster.retention.clone(), stored, bytes: 0 }
        });
        let Upload { stored, bytes, .. } = &mut upload;
        if first != stored.count + 1 {
            refuse!("rows were sent out of order");
        }
        let longest = rows.iter().map(|row| row.0.len()).max().unwrap_or(0);
        *bytes += rows.iter().map(|row| row.0.len() as u64).sum::<u64>();
        // A last line without a line end grows by one byte when it is stored as a row.
        if longest > limits::ROW_BYTES
            || stored.count as usize + rows.len() > limits::SWEEP_ROWS
            || *bytes > limits::SWEEP_BYTES + 1
        {
            refuse!("the rows are over the limits of a sweep");
        }
        self.check_space()?;
        (stored.count, stored.longest) = (stored.count + rows.len() as u32, stored.longest.max(longest as u32));
        let change = Change::Rows { sweep: stored.id, first, rows };
        self.cluster.queue.record(vec![change]).await.ok_or(Failure::Connection)?;
        self.upload = Some(upload);
        Ok(())
    }
}
