//! The Queue's state: jobs, the standing of their tasks, and who goes next.
//!
//! Messages to shards may leave at once. A command to a node, or an answer to a client, may leave only when the batch
//! taken after it has been committed.

mod control;
mod grants;
mod job;
mod membership;
mod offers;
mod ready;
mod reports;
mod suspicion;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use self::job::Job;
use self::membership::Member;
pub use self::membership::{Link, Refusal, TICK};
use self::offers::ShardView;
use self::ready::Ready;
use crate::messages::batch::{Batch, Change, Counters, Snapshot, StoredJob};
use crate::messages::client::{Misfit, Submission, Submitted};
use crate::messages::node::Command;
use crate::messages::shard::ToShard;
use crate::model::ids::{JobId, LinkId, NodeId};
use crate::model::spec::{Environment, JobDefinition, User};
use crate::model::task_map::{Phase, TaskMap};
use crate::model::time::Timestamp;

#[derive(Debug, Clone, Copy)]
pub struct QueueSettings {
    pub shards: usize,
    pub lease: Duration,
    /// How long a node is benched at first.
    pub bench_time: Duration,
    pub seed: u64,
}

/// A command for a node, with the job that it needs if it is a grant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dispatch {
    pub link: LinkId,
    pub command: Command,
    pub job: Option<Arc<JobDefinition>>,
}

pub struct Queue {
    settings: QueueSettings,
    counters: Counters,
    /// Unfinished jobs, and those that finished since the last batch.
    jobs: BTreeMap<JobId, Job>,
    environments: Environments,
    ready: Ready,
    /// Jobs with prefetched tasks.
    prefetching: BTreeSet<JobId>,
    /// Recalls that have not been answered, and whether a tick has passed since.
    recalls: BTreeMap<(JobId, NodeId), bool>,
    members: BTreeMap<NodeId, Member>,
    by_name: HashMap<String, NodeId>,
    by_link: HashMap<LinkId, NodeId>,
    /// Nodes out of contact, and the ticks left until their tasks are taken back.
    away: BTreeMap<NodeId, u32>,
    /// Jobs that avoid some node.
    avoiding: BTreeSet<JobId>,
    /// Nodes that are benched, or running their probe.
    on_trial: BTreeSet<NodeId>,
    /// No task is granted while the store has no room for its result.
    paused: bool,
    shards: Vec<ShardView>,
    /// Whether demand or room has changed since offers were last made.
    worth_offering: bool,
    rng: ChaCha8Rng,
    changes: Vec<Change>,
    changed_jobs: BTreeSet<JobId>,
    changed_nodes: BTreeSet<NodeId>,
    to_shards: Vec<(usize, ToShard)>,
    to_nodes: Vec<Dispatch>,
}

impl Queue {
    pub fn new(settings: QueueSettings, snapshot: Snapshot, now: Timestamp) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(settings.seed);
        // Fences are only ever compared for equality. Starting them anywhere keeps those of this run apart from any that
        // a node has from another cluster, or from after the backup that this store was restored from.
        let fence = rng.random_range(0..1 << 46);
        let counters = Counters { epoch: snapshot.counters.epoch + 1, fence, ..snapshot.counters };
        let mut queue = Self {
            settings,
            counters,
            jobs: BTreeMap::new(),
            environments: Environments::default(),
            ready: Ready::default(),
            prefetching: BTreeSet::new(),
            recalls: BTreeMap::new(),
            members: BTreeMap::new(),
            by_name: HashMap::new(),
            by_link: HashMap::new(),
            away: BTreeMap::new(),
            avoiding: BTreeSet::new(),
            on_trial: BTreeSet::new(),
            paused: false,
            shards: vec![ShardView::default(); settings.shards],
            worth_offering: false,
            rng,
            changes: Vec::new(),
            changed_jobs: BTreeSet::new(),
            changed_nodes: BTreeSet::new(),
            to_shards: (0..settings.shards).map(|shard| (shard, ToShard::Reset { epoch: counters.epoch })).collect(),
            to_nodes: Vec::new(),
        };
        snapshot.nodes.into_iter().for_each(|record| queue.restore_node(record, now));
        snapshot.jobs.into_iter().for_each(|stored| queue.restore_job(stored));
        queue
    }

    pub fn submit(&mut self, owner: User, submission: Submission, nonce: i64, now: Timestamp) -> Submitted {
        let Submission { spec, environment, hold, key } = submission;
        self.counters.job += 1;
        let id = JobId(self.counters.job);
        let misfit = match self.ready.capacities().nearest(spec.resources) {
            None => Some(Misfit::NoNodes),
            Some(nearest) => (!nearest.covers(spec.resources)).then_some(Misfit::TooLarge { nearest }),
        };
        let tasks = TaskMap::new(spec.array.count(), if hold { Phase::Held } else { Phase::Waiting });
        let environment = self.environments.share(environment);
        let definition = Arc::new(JobDefinition { id, revision: 1, owner, submitted_at: now, spec, environment });
        self.changes.push(Change::Submitted { job: definition.clone(), key, nonce });
        self.jobs.insert(id, Job::new(definition, tasks, None));
        self.changed_jobs.insert(id);
        self.rerank(id);
        Submitted { job: id, misfit }
    }

    /// Adds changes that do not concern scheduling to the next batch.
    pub fn record(&mut self, changes: Vec<Change>) {
        self.changes.extend(changes);
    }

    /// Takes in a job from the store: at start-up, or a finished one that is about to be retried.
    pub fn restore_job(&mut self, stored: StoredJob) {
        let id = stored.definition.id;
        if self.jobs.contains_key(&id) {
            return;
        }
        let mut placed: BTreeMap<NodeId, u32> = BTreeMap::new();
        stored.tasks.placed().for_each(|(node, run)| *placed.entry(node).or_default() += run.count());
        let shape = stored.definition.spec.resources;
        let job = Job::new(stored.definition, stored.tasks, stored.started_at);
        if job.tasks.counts().unfinished() == 0 {
            self.changed_jobs.insert(id);
        }
        self.jobs.insert(id, job);
        if stored.avoided_nodes {
            self.changes.push(Change::Avoids { job: id, nodes: Vec::new() });
        }
        for (node, tasks) in placed {
            // How many of these hold a slot is unknown until the node's inventory, so assume as many as could.
            let slots = tasks.min(self.members[&node].record.spec.capacity.count_of(shape));
            self.change_holding(id, node, |holding| {
                (holding.tasks, holding.slots, holding.silent) = (tasks, slots, true)
            });
        }
        self.rerank(id);
    }

    pub fn set_paused(&mut self, paused: bool) {
        if std::mem::replace(&mut self.paused, paused) != paused {
            self.worth_offering = true;
        }
    }

    pub fn epoch(&self) -> u64 {
        self.counters.epoch
    }

    pub fn take_shard_messages(&mut self) -> Vec<(usize, ToShard)> {
        self.make_offers();
        std::mem::take(&mut self.to_shards)
    }

    /// All that changed since the last call, and the commands that must wait for its commit.
    pub fn take_batch(&mut self, now: Timestamp) -> (Option<Batch>, Vec<Dispatch>) {
        let mut changes = std::mem::take(&mut self.changes);
        for id in std::mem::take(&mut self.changed_jobs) {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let before = changes.len();
            changes.extend(job.tasks.take_changes().map(|(first, run)| Change::Run { job: id, first, run }));
            let counts = job.tasks.counts();
            let finished_at = (counts.unfinished() == 0).then_some(now);
            if changes.len() > before {
                changes.push(Change::Progress { job: id, counts, started_at: job.started_at, finished_at });
            }
            if finished_at.is_some() {
                self.jobs.remove(&id);
                self.avoiding.remove(&id);
            }
        }
        for id in std::mem::take(&mut self.changed_nodes) {
            changes.push(match self.members.get(&id) {
                Some(member) => Change::Node(Box::new(member.record.clone())),
                None => Change::NodeForgotten(id),
            });
        }
        let batch = (!changes.is_empty()).then(|| {
            self.counters.sequence += 1;
            Batch { counters: self.counters, changes }
        });
        (batch, std::mem::take(&mut self.to_nodes))
    }

    /// Dropped if the node is not connected: its next inventory puts things right.
    fn command(&mut self, node: NodeId, command: Command) {
        let job = match &command {
            Command::Grant(grant) => Some(self.jobs[&grant.job].definition.clone()),
            _ => None,
        };
        if let Some(link) = self.members[&node].link {
            self.to_nodes.push(Dispatch { link: link.id, command, job });
        }
    }

    fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a job stays in the queue while anything refers to it")
    }

    fn member_mut(&mut self, id: NodeId) -> &mut Member {
        self.members.get_mut(&id).expect("a node stays a member while anything refers to it")
    }
}

/// Keeps one copy of an environment, however many jobs have it.
#[derive(Default)]
struct Environments {
    known: HashSet<Arc<Environment>>,
    sweep_at: usize,
}

impl Environments {
    fn share(&mut self, environment: Environment) -> Arc<Environment> {
        if let Some(known) = self.known.get(&environment) {
            return known.clone();
        }
        if self.known.len() >= self.sweep_at {
            self.known.retain(|known| Arc::strong_count(known) > 1);
            self.sweep_at = 2 * self.known.len() + 16;
        }
        let shared = Arc::new(environment);
        self.known.insert(shared.clone());
        shared
    }
}
