//! Jobs' summaries, so that a long listing need not read each spec anew. Jobs that are alike share one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::model::ids::JobId;
use crate::model::locked;
use crate::model::spec::JobSpec;
use crate::store::{self, Reader};

/// The cache is emptied when it has grown beyond about this many bytes.
const MOST_BYTES: usize = 64 << 20;
const BYTES_PER_JOB: usize = 32;

#[derive(Default)]
pub struct JobSummaries(Mutex<Known>);

#[derive(Default)]
struct Known {
    by_revision: FxHashMap<(JobId, u32), Arc<JobSpec>>,
    by_json: HashMap<Vec<u8>, Arc<JobSpec>>,
    bytes: usize,
}

impl JobSummaries {
    /// Gives a job's summary. `revision` must be the latest that the store has.
    pub fn of(&self, store: &Reader, job: JobId, revision: u32) -> store::Result<Option<Arc<JobSpec>>> {
        if let Some(summary) = locked(&self.0).by_revision.get(&(job, revision)) {
            return Ok(Some(summary.clone()));
        }
        let Some(summary) = store.spec(job)?.map(JobSpec::summary) else { return Ok(None) };
        let (json, mut known) = (serde_json::to_vec(&summary).unwrap_or_default(), locked(&self.0));
        if known.bytes > MOST_BYTES {
            *known = Known::default();
        }
        known.bytes += BYTES_PER_JOB + if known.by_json.contains_key(&json) { 0 } else { 3 * json.len() };
        let summary = known.by_json.entry(json).or_insert_with(|| Arc::new(summary)).clone();
        known.by_revision.insert((job, revision), summary.clone());
        Ok(Some(summary))
    }
}
