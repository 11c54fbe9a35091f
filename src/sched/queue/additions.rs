//! Jobs that are open: adding tasks to them, and closing them.

use super::Queue;
use crate::messages::batch::Change;
use crate::messages::wire::client::Addition;
use crate::model::array::Array;
use crate::model::ids::JobId;
use crate::model::spec::{Intake, JobSpec};
use crate::model::sweep::cells;
use crate::model::target::Action;
use crate::model::task_map::{Phase, TaskStatus};
use crate::model::{Invalid, invalid, limits};

impl Queue {
    /// Returns the new tasks' indices.
    pub fn add_tasks(&mut self, id: JobId, addition: Addition) -> Result<Array, Invalid> {
        let Some(job) = self.jobs.get(&id).filter(|job| job.definition.spec.is_open()) else {
            invalid!("job {id} is not open; only one that was submitted with --open, and not closed, takes more tasks");
        };
        // An admin lifted the job as it was.
        let mut spec = JobSpec { admin_priority: 0, ..job.definition.spec.clone() };
        let following =
            |last: u32, count: usize| format!("{}-{}", u64::from(last) + 1, u64::from(last) + count as u64).parse();
        let (added, rows): (Array, _) = match (addition, &mut spec.sweep) {
            (Addition::Indices(indices), None) => (indices, None),
            (Addition::Count(count), None) => (following(spec.array.last(), count as usize)?, None),
            (Addition::Rows(rows), Some(sweep)) => {
                let (stored, columns) = (&mut sweep.stored, sweep.columns.len().max(1));
                let longest = rows.iter().map(|row| row.0.len()).max().unwrap_or(0);
                if longest > limits::ROW_BYTES || stored.count as usize + rows.len() > limits::SWEEP_ROWS {
                    invalid!("the rows are over the limits of a sweep");
                }
                if rows.iter().any(|row| cells(row).count() != columns) {
                    invalid!("the rows do not have the columns of job {id}");
                }
                let (added, first) = (following(stored.count, rows.len())?, stored.count + 1);
                (stored.count, stored.longest) = (stored.count + rows.len() as u32, stored.longest.max(longest as u32));
                (added, Some(Change::Rows { sweep: stored.id, first, rows }))
            }
            (Addition::Rows(_), None) => invalid!("job {id} is no sweep; add tasks to it with --array or --count"),
            (_, Some(_)) => invalid!("job {id} is a sweep; add tasks to it with --each-line or --each-row"),
        };
        let first = spec.array.count();
        spec.array = spec.array.extended(&added)?;
        self.check_room_in_queue(&job.draws, false, added.count().into())?;
        let span = first..spec.array.count();
        let phase = match () {
            () if job.admin_hold || spec.intake == Intake::Held => Phase::Held,
            () if spec.is_conditional() => Phase::Blocked,
            () => Phase::Waiting,
        };
        self.changes.extend(rows);
        self.revise(id, spec, false)?;
        self.job_mut(id).tasks.set(span.clone(), TaskStatus::fresh(phase));
        self.judge(id, span);
        self.count_queued(id);
        self.settle(id);
        Ok(added)
    }

    /// Returns whether it was open.
    pub fn close(&mut self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.definition.spec.is_open()) && self.set_intake(id, Intake::Closed)
    }

    /// For an action on the whole of a job. Returns whether that has changed how it takes tasks.
    pub(super) fn control_intake(&mut self, id: JobId, action: Action) -> bool {
        let job = &self.jobs[&id];
        let intake = match (action, job.definition.spec.intake) {
            (Action::Cancel, Intake::Open | Intake::Held) => Intake::Cancelled,
            (Action::Hold, Intake::Open) => Intake::Held,
            (Action::Release, Intake::Held) => Intake::Open,
            (Action::Retry, Intake::Cancelled) if !job.has_finished() => Intake::Closed,
            _ => return false,
        };
        self.set_intake(id, intake)
    }

    fn set_intake(&mut self, id: JobId, intake: Intake) -> bool {
        let is_revised = self.revise(id, JobSpec { intake, ..self.jobs[&id].definition.spec.clone() }, false).is_ok();
        self.job_mut(id).has_new_intake = true;
        self.tell_dependants(id, &(0..1));
        is_revised
    }
}
