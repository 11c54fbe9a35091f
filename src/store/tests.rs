//! What the store does must not grow with its history. These tests count SQLite's instructions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::*;
use crate::messages::batch::StepKey;
use crate::messages::wire::client::JobFilter;
use crate::model::ids::{Fence, JobId, StepId};
use crate::model::outcome::{Outcome, Reason};
use crate::model::resources::Share;
use crate::model::spec::{JobDefinition, JobSpec};
use crate::model::state::{Counts, State};
use crate::model::task_map::{Phase, TaskRange, TaskStatus};
use crate::model::time::Timestamp;

fn job(id: u64, finished: bool) -> [Change; 3] {
    let (id, owner, spec) = (JobId(id), "user".into(), JobSpec::command("true"));
    let job = JobDefinition { id, revision: 1, owner, submitted_at: Timestamp(1), spec, environment: Arc::default() };
    let (phase, state) = if finished { (Phase::Succeeded, State::Succeeded) } else { (Phase::Waiting, State::Waiting) };
    let mut counts = Counts::default();
    counts.add(state, 1);
    [
        Change::Submitted { job: Arc::new(job), key: Some(id.to_string()), nonce: 0 },
        Change::Range { job: id, first: 0, range: Some(TaskRange { span: 0..1, status: TaskStatus::fresh(phase) }) },
        Change::Progress { job: id, state, counts, started_at: None, finished_at: finished.then_some(Timestamp(2)) },
    ]
}

fn batch(sequence: u64, changes: impl IntoIterator<Item = Change>) -> Batch {
    Batch {
        counters: Counters { sequence, ..Counters::default() },
        at: Timestamp(0),
        changes: changes.into_iter().collect(),
    }
}

fn count_instructions(connection: &mut Connection, count: &Arc<AtomicU64>) {
    let count = count.clone();
    connection.progress_handler(1, Some(move || count.fetch_add(1, Ordering::Relaxed) == u64::MAX)).unwrap();
}

/// Of a submit, a start-up and the everyday queries, after this many finished jobs.
fn everyday_work(history: u64) -> u64 {
    let folder = tempfile::tempdir().unwrap();
    let location = Location::new(folder.path()).unwrap();
    let (mut writer, count) = (Writer::open(&location, false).unwrap(), Arc::default());
    writer.apply(&batch(1, (1..=history).flat_map(|id| job(id, true)))).unwrap();
    let mut reader = Reader::open(&location).unwrap();
    count_instructions(&mut writer.connection, &count);
    count_instructions(&mut reader.connection, &count);

    let id = JobId(history + 1);
    writer.apply(&batch(2, job(id.0, false))).unwrap();
    assert_eq!(reader.snapshot().unwrap().jobs.len(), 1);
    assert_eq!(reader.jobs(&JobFilter::default(), None, JobId(0)).unwrap().len(), 1);
    assert_eq!(reader.job(id).unwrap().unwrap().state, State::Waiting);
    assert_eq!(reader.unfinished_job_ids("user", None).unwrap(), [id]);
    assert_eq!(
        (reader.last_job_id("user").unwrap(), reader.job_id_by_key("user", &id.to_string()).unwrap()),
        (Some(id), Some(id))
    );
    assert_eq!(writer.totals_cache().unwrap().totals.queue.jobs, 1);
    count.load(Ordering::Relaxed)
}

#[test]
fn everyday_work_does_not_grow_with_history() {
    assert_eq!(everyday_work(5000), everyday_work(10));
}

#[test]
fn a_batch_is_applied_whole_and_in_sequence_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let location = Location::new(folder.path()).unwrap();
    let mut writer = Writer::open(&location, false).unwrap();
    assert!(writer.apply(&batch(2, job(1, false))).is_err());
    assert!(writer.apply(&batch(1, [job(1, false), job(1, false)].concat())).is_err());
    assert!(Reader::open(&location).unwrap().snapshot().unwrap().jobs.is_empty());
    writer.apply(&batch(1, job(1, false))).unwrap();
}

/// Statements bind values by position, so a migrated store must have its columns in the order of a new one.
#[test]
fn a_new_store_has_the_layout_of_a_migrated_one() {
    let layout = |stored: Option<&[u8]>| {
        let folder = tempfile::tempdir().unwrap();
        let location = Location::new(folder.path()).unwrap();
        if let Some(bytes) = stored {
            std::fs::write(location.database(), bytes).unwrap();
        }
        let _writer = Writer::open(&location, stored.is_some()).unwrap();
        let sql = "SELECT json_array(t.name, t.wr, t.strict, c.cid, c.name, c.type, c.\"notnull\", c.dflt_value, c.pk)
                   FROM pragma_table_list t, pragma_table_info(t.name) c
                   UNION SELECT json_array(tbl_name, sql) FROM sqlite_schema WHERE type = 'index'";
        Reader::open(&location).unwrap().all(sql, [], |row| row.get::<_, String>(0)).unwrap()
    };
    assert_eq!(layout(None), layout(Some(include_bytes!("../../tests/fixtures/format-4/store.db"))));
}

/// The writer caches rows and gathers inserts within a batch. Neither may show in what it stores.
#[test]
fn one_batch_stores_the_same_as_a_batch_and_a_fresh_cache_for_each_change() {
    let mut changes = Vec::new();
    // More than one group of rows, and a remainder.
    for id in 1..=40 {
        let (job_id, fence, [submitted, range, waiting]) = (JobId(id), Fence(id), job(id, false));
        let step = StepKey { job: job_id, index: 0, attempt: 1, step: StepId(0) };
        let ended = |reason| Change::StepEnded { step, fence, outcome: Outcome { reason, ..Outcome::default() } };
        let Change::Submitted { job: mut edited, .. } = submitted.clone() else { unreachable!() };
        Arc::make_mut(&mut edited).revision = 2;
        Arc::make_mut(&mut edited).spec.time_limit_ms = Some(id);
        let shares = vec![Share { node: "n1".into(), resources: Default::default(), gpus: vec![1] }; 2];
        changes.extend([submitted, range, waiting.clone()]);
        changes.extend(id.is_multiple_of(3).then_some(Change::Revised(edited)));
        changes.extend([Change::Allocation { job: job_id, fence, shares }, waiting.clone()]);
        changes.push(Change::StepStarted { step, fence, at: Timestamp(5) });
        match id {
            1 => changes.extend([ended(Some(Reason::NodeLost)), Change::StepResumed(step)]),
            2 => changes.extend([ended(Some(Reason::Exit)), job(id, true)[2].clone(), waiting]),
            3 => {}
            _ => changes.extend([ended(None), job(id, true)[2].clone()]),
        }
    }
    let stored = |batch_length| {
        let folder = tempfile::tempdir().unwrap();
        let location = Location::new(folder.path()).unwrap();
        let mut writer = Writer::open(&location, false).unwrap();
        writer.connection.execute_batch("PRAGMA synchronous = OFF").unwrap();
        for (changes, sequence) in changes.chunks(batch_length).zip(1..) {
            writer.totals_cache = None;
            writer.apply(&batch(sequence, changes.to_vec())).unwrap();
        }
        let reader = Reader::open(&location).unwrap();
        let text = |row: &Row| Ok(format!("{row:?}"));
        let tables = ["job_records", "allocations", "steps", "events"]
            .map(|table| reader.all(&format!("SELECT * FROM {table}"), [], text).unwrap());
        (tables, format!("{:?}", writer.totals_cache().unwrap().totals))
    };
    let together = stored(changes.len());
    assert_eq!(together.0.each_ref().map(Vec::len), [40, 80, 40, 40 + 13 + 38 + 1]);
    assert_eq!(together, stored(1));
}
