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

/// Only jobs up to this size have dependants here.
const MOST_TASKS_OF_PARENT: u64 = 1000;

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
    /// How it has ended at any time, and the tasks that have. A retry may have undone that since.
    ends: BTreeSet<State>,
    ended_tasks: BTreeSet<u32>,
    /// The numbers of the last commits that granted a task of it, and that had a result of it.
    pub granted_in: Option<u64>,
    pub ended_in: Option<u64>,
}

impl DiskJob {
    pub fn state_of(&self, position: u32) -> State {
        self.ranges.range(..=position).next_back().unwrap().1.status.state()
    }

    pub fn has_finished(&self) -> bool {
        self.counts.unfinished() == 0 && !self.definition.spec.is_open()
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
                        ends: BTreeSet::new(),
                        ended_tasks: BTreeSet::new(),
                        granted_in: None,
                        ended_in: None,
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
                Change::Progress { job, counts, state, .. } => {
                    let job = self.jobs.get_mut(&job).unwrap();
                    assert!(counts.succeeded >= job.counts.succeeded, "a success is final");
                    if state.is_final() {
                        job.ends.insert(state);
                    }
                    if counts.total <= MOST_TASKS_OF_PARENT {
                        let ended = job.ranges.values().filter(|range| range.status.state().is_final());
                        job.ended_tasks.extend(ended.flat_map(|range| range.span.clone()));
                    }
                    job.counts = counts;
                    job.check_counts();
                }
                Change::Output { step, offset, content, .. } => {
                    let stored = self.printed.entry((step.job, step.index, step.attempt)).or_default();
                    assert!(offset <= *stored, "output has no gap");
                    *stored = (offset + content.length()).max(*stored);
                }
                Change::Allocation { job, .. } => {
                    self.jobs.get_mut(&job).unwrap().granted_in = Some(self.counters.sequence)
                }
                Change::StepEnded { step, outcome, .. } => {
                    self.jobs.get_mut(&step.job).unwrap().ended_in = Some(self.counters.sequence);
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
        parents.filter(|job| job.has_finished()).map(|job| (job.definition.id, Some(ending(job)))).collect()
    }

    /// Arrays here all begin at 1, so tasks pair by position.
    pub fn assert_may_start(&self, key: AttemptKey, now: Timestamp) {
        let spec = &self.jobs[&key.job].definition.spec;
        assert!(spec.begin.is_none_or(|begin| begin <= now), "{key:?} starts before its time");
        for dependency in &spec.after {
            let parent = &self.jobs[&dependency.job];
            let is_met = match dependency.kind {
                After::Success => parent.ends.contains(&State::Succeeded),
                After::Each => parent.state_of(key.position) == State::Succeeded,
                After::EachEnd => parent.ended_tasks.contains(&key.position),
                After::End => !parent.ends.is_empty(),
                After::Failure => parent.ends.iter().any(|end| *end != State::Succeeded),
            };
            assert!(is_met, "{key:?} starts ahead of {dependency:?}");
        }
    }

    pub fn is_benched(&self, name: &str) -> bool {
        self.nodes.values().any(|node| node.spec.name == name && node.bench.is_some())
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &DiskJob> {
        self.jobs.values().filter(|job| !job.has_finished())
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
