//! What the store would hold: all that survives a crash of the server.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dunlin::messages::batch::{Batch, Change, Counters, Snapshot, StoredJob};
use dunlin::model::ids::{JobId, NodeId};
use dunlin::model::node::NodeRecord;
use dunlin::model::spec::JobDefinition;
use dunlin::model::state::{Counts, State};
use dunlin::model::task_map::{Run, TaskMap};

#[derive(Default)]
pub struct Disk {
    counters: Counters,
    pub jobs: BTreeMap<JobId, DiskJob>,
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    ended: BTreeSet<(JobId, u32, u32)>,
}

pub struct DiskJob {
    pub definition: Arc<JobDefinition>,
    pub runs: BTreeMap<u32, Run>,
    pub counts: Counts,
}

impl DiskJob {
    pub fn state_of(&self, position: u32) -> State {
        self.runs.range(..=position).next_back().unwrap().1.standing.state()
    }

    pub fn stored(&self) -> StoredJob {
        StoredJob {
            definition: self.definition.clone(),
            started_at: None,
            tasks: TaskMap::from_stored(self.runs.values().cloned()),
        }
    }

    fn check_counts(&self) {
        let mut counts = Counts::default();
        for run in self.runs.values() {
            assert_eq!(u64::from(run.span.start), counts.total, "runs cover the array once");
            counts.add(run.standing.state(), run.count().into());
        }
        assert_eq!((counts, counts.total), (self.counts, self.definition.spec.array.count().into()));
    }
}

impl Disk {
    pub fn apply(&mut self, batch: Batch) {
        assert_eq!(batch.counters.sequence, self.counters.sequence + 1);
        self.counters = batch.counters;
        for change in batch.changes {
            match change {
                Change::Submitted { job, .. } => {
                    let new = DiskJob { definition: job.clone(), runs: BTreeMap::new(), counts: Counts::default() };
                    assert!(self.jobs.insert(job.id, new).is_none(), "an id is never reused");
                }
                Change::Run { job, first, run } => {
                    let runs = &mut self.jobs.get_mut(&job).unwrap().runs;
                    runs.remove(&first);
                    runs.extend(run.map(|run| (first, run)));
                }
                Change::Progress { job, counts, .. } => {
                    let job = self.jobs.get_mut(&job).unwrap();
                    assert!(counts.succeeded >= job.counts.succeeded, "a success is final");
                    job.counts = counts;
                    job.check_counts();
                }
                Change::StepEnded { step, .. } => {
                    assert!(self.ended.insert((step.job, step.index, step.attempt)), "an attempt has one result");
                }
                Change::Node(record) => drop(self.nodes.insert(record.id, *record)),
                Change::NodeForgotten(id) => drop(self.nodes.remove(&id)),
                _ => {}
            }
        }
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &DiskJob> {
        self.jobs.values().filter(|job| job.counts.unfinished() > 0)
    }

    pub fn snapshot(&self) -> Snapshot {
        let jobs = self.unfinished().map(DiskJob::stored).collect();
        Snapshot { counters: self.counters, jobs, nodes: self.nodes.values().cloned().collect() }
    }
}
