//! What the store would hold: all that survives a crash of the server.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dunlin::messages::batch::{Batch, Change, Counters, Snapshot, StoredJob};
use dunlin::model::dependency::{After, Ending, Endings};
use dunlin::model::gang::GangAllocation;
use dunlin::model::ids::{AttemptKey, Fence, JobId, NodeId};
use dunlin::model::node::NodeRecord;
use dunlin::model::spec::{JobDefinition, JobSpec};
use dunlin::model::state::{Counts, State};
use dunlin::model::task_map::{TaskMap, TaskRange};
use dunlin::model::time::Timestamp;
use dunlin::model::usage::{Association, Balance};

#[derive(Default)]
pub struct Disk {
    counters: Counters,
    pub jobs: BTreeMap<JobId, DiskJob>,
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    balances: BTreeMap<Association, Balance>,
    ended: BTreeSet<(JobId, u32, u32)>,
    /// How many bytes of each attempt's output there are.
    printed: BTreeMap<(JobId, u32, u32), u64>,
}

pub struct DiskJob {
    pub definition: Arc<JobDefinition>,
    pub ranges: BTreeMap<u32, TaskRange>,
    pub counts: Counts,
    pub gangs: BTreeMap<Fence, GangAllocation>,
    pub avoids: Vec<String>,
    has_ended: bool,
    /// Which may have undone an end, perhaps in the same commit.
    pub was_retried: bool,
}

impl DiskJob {
    pub fn state_of(&self, position: u32) -> State {
        self.ranges.range(..=position).next_back().unwrap().1.status.state()
    }

    fn tasks(&self) -> TaskMap {
        TaskMap::from_stored(self.ranges.values().cloned())
    }

    fn check_counts(&self) {
        let mut counts = Counts::default();
        for range in self.ranges.values() {
            assert_eq!(u64::from(range.span.start), counts.total, "runs cover the array once");
            counts.add(range.status.state(), range.count().into());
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
                    let new = DiskJob {
                        definition: job.clone(),
                        ranges: BTreeMap::new(),
                        counts: Counts::default(),
                        gangs: BTreeMap::new(),
                        avoids: Vec::new(),
                        has_ended: false,
                        was_retried: false,
                    };
                    assert!(self.jobs.insert(job.id, new).is_none(), "an id is never reused");
                }
                Change::Revised(job) => self.jobs.get_mut(&job.id).unwrap().definition = job.clone(),
                Change::Balance(balance) => drop(self.balances.insert(balance.association.clone(), balance)),
                Change::Range { job, first, range } => {
                    let ranges = &mut self.jobs.get_mut(&job).unwrap().ranges;
                    ranges.remove(&first);
                    ranges.extend(range.map(|range| (first, range)));
                }
                Change::Progress { job, counts, .. } => {
                    let job = self.jobs.get_mut(&job).unwrap();
                    assert!(counts.succeeded >= job.counts.succeeded, "a success is final");
                    job.has_ended |= counts.unfinished() == 0;
                    job.counts = counts;
                    job.check_counts();
                }
                Change::Output { step, offset, content, .. } => {
                    let stored = self.printed.entry((step.job, step.index, step.attempt)).or_default();
                    assert!(offset <= *stored, "output has no gap");
                    *stored = (offset + content.length()).max(*stored);
                }
                Change::StepEnded { step, outcome, .. } => {
                    let attempt = (step.job, step.index, step.attempt);
                    assert!(self.ended.insert(attempt), "an attempt has one result");
                    if let (Some(usage), None) = (outcome.usage, outcome.error) {
                        assert_eq!(
                            self.printed.get(&attempt).copied().unwrap_or(0),
                            usage.peak_mem as u64,
                            "no output is lost"
                        );
                    }
                }
                Change::Gang(job, fence, gang) => {
                    let gangs = &mut self.jobs.get_mut(&job).unwrap().gangs;
                    gangs.remove(&fence);
                    gangs.extend(gang.map(|gang| (fence, *gang)));
                }
                Change::StepResumed(step) => assert!(self.ended.remove(&(step.job, step.index, step.attempt))),
                Change::Avoids { job, nodes } => {
                    self.jobs.get_mut(&job).unwrap().avoids = nodes.into_iter().map(|avoided| avoided.node).collect()
                }
                Change::Node(record) => drop(self.nodes.insert(record.id, *record)),
                Change::NodeForgotten(id) => drop(self.nodes.remove(&id)),
                _ => {}
            }
        }
    }

    pub fn stored(&self, job: &DiskJob) -> StoredJob {
        StoredJob {
            definition: job.definition.clone(),
            started_at: None,
            avoided_nodes: false,
            admin_hold: false,
            output_bytes: 0,
            starts: BTreeMap::new(),
            tasks: job.tasks(),
            gangs: job.gangs.clone(),
            parents: self.endings(&job.definition.spec),
        }
    }

    pub fn endings(&self, spec: &JobSpec) -> Endings {
        let parents = spec.after.iter().map(|dependency| &self.jobs[&dependency.job]);
        let ending = |job: &DiskJob| Arc::new(Ending::new(&job.definition.spec, job.tasks()));
        parents.filter(|job| job.counts.unfinished() == 0).map(|job| (job.definition.id, Some(ending(job)))).collect()
    }

    /// Arrays here all begin at 1, so tasks pair by position.
    pub fn assert_may_start(&self, key: AttemptKey, now: Timestamp) {
        let spec = &self.jobs[&key.job].definition.spec;
        assert!(spec.begin.is_none_or(|begin| begin <= now), "{key:?} starts before its time");
        for dependency in &spec.after {
            let parent = &self.jobs[&dependency.job];
            let is_met = match dependency.kind {
                After::Success => parent.counts.succeeded == parent.counts.total,
                After::Each => parent.state_of(key.position) == State::Succeeded,
                After::EachEnd => parent.state_of(key.position).is_final() || parent.was_retried,
                After::End | After::Failure => parent.has_ended || parent.was_retried,
            };
            assert!(is_met, "{key:?} starts ahead of {dependency:?}");
        }
    }

    pub fn is_benched(&self, name: &str) -> bool {
        self.nodes.values().any(|node| node.spec.name == name && node.bench.is_some())
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &DiskJob> {
        self.jobs.values().filter(|job| job.counts.unfinished() > 0)
    }

    pub fn snapshot(&self) -> Snapshot {
        let jobs = self.unfinished().map(|job| self.stored(job)).collect();
        Snapshot {
            counters: self.counters,
            jobs,
            nodes: self.nodes.values().cloned().collect(),
            balances: self.balances.values().cloned().collect(),
            ..Snapshot::default()
        }
    }
}
