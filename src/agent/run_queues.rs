//! The tasks that a node has been granted, in run queues. Each run queue has some slots, and starts its tasks in order as
//! slots come free. Tasks beyond its slots are prefetched, and go back to the server if they wait too long.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::messages::wire::node::{Event, Grant, GrantedRange};
use crate::model::ids::{AttemptKey, Fence, JobId, Position};
use crate::model::resources::{Resources, Share};
use crate::model::spec::JobDefinition;
use crate::model::text::OsText;

#[derive(Debug, Default)]
pub struct RunQueues {
    queues: BTreeMap<Fence, RunQueue>,
    /// Run queues that may have both a free slot and a task for it.
    startable: VecDeque<Fence>,
    jobs: FxHashMap<JobId, JobOnNode>,
    /// With their run queues and their GPUs.
    running: BTreeMap<AttemptKey, (Fence, Vec<u32>)>,
    /// Of the waiting tasks of sweeps.
    rows: BTreeMap<(JobId, Position), OsText>,
}

#[derive(Debug, Default)]
struct RunQueue {
    slots: u32,
    running: u32,
    waiting: VecDeque<Waiting>,
    /// What each task holds, this node's part first.
    allocation: Vec<Share>,
    /// The task's command runs on another node.
    follows: bool,
}

#[derive(Debug)]
struct Waiting {
    job: JobId,
    range: GrantedRange,
    /// As time since boot.
    expires: Option<Duration>,
}

#[derive(Debug)]
struct JobOnNode {
    definition: Arc<JobDefinition>,
    running: u32,
    waiting: u32,
    /// How many more of its results may be gathered before a report: until half of its prefetched tasks are used up.
    patience: u32,
}

#[derive(Debug, Clone)]
pub struct Start {
    pub key: AttemptKey,
    pub attempt: u32,
    pub job: Arc<JobDefinition>,
    pub resources: Resources,
    pub gpus: Vec<u32>,
    pub row: Option<OsText>,
    pub follows: bool,
    /// Only for a task with a grant of its own.
    pub allocation: Vec<Share>,
}

impl RunQueues {
    pub fn add_rows(&mut self, job: JobId, rows: Vec<(Position, OsText)>) {
        self.rows.extend(rows.into_iter().map(|(position, row)| ((job, position), row)));
    }

    pub fn accept(&mut self, grant: Grant, definition: &Arc<JobDefinition>, now: Duration) {
        let queue = self.queues.entry(grant.run_queue).or_default();
        (queue.slots, queue.allocation, queue.follows) = (grant.slots, grant.allocation, grant.follows);
        let new = || JobOnNode { definition: definition.clone(), running: 0, waiting: 0, patience: 0 };
        let job = self.jobs.entry(grant.job).or_insert_with(new);
        // After a restore from a backup, an id can name another job than that of a task that is still being killed.
        job.definition = definition.clone();
        for range in grant.ranges {
            job.waiting += range.span.len() as u32;
            queue.waiting.push_back(Waiting { job: grant.job, range, expires: grant.wait.map(|wait| now + wait) });
        }
        job.patience = if grant.watched { 0 } else { (job.running + job.waiting).saturating_sub(queue.slots) / 2 };
        self.tidy(grant.run_queue, grant.job);
    }

    pub fn next_start(&mut self) -> Option<Start> {
        let can_start = |queue: &RunQueue| queue.running < queue.slots && !queue.waiting.is_empty();
        while self.startable.pop_front_if(|id| !self.queues.get(id).is_some_and(can_start)).is_some() {}
        let id = *self.startable.front()?;
        let queue = self.queues.get_mut(&id)?;
        let Waiting { job, range, .. } = queue.waiting.front_mut()?;
        let (key, attempt) =
            (AttemptKey { job: *job, position: range.span.next()?, fence: range.fence }, range.attempt);
        queue.waiting.pop_front_if(|first| first.range.span.is_empty());
        queue.running += 1;
        let job = self.jobs.get_mut(&key.job)?;
        (job.running, job.waiting) = (job.running + 1, job.waiting - 1);
        let (resources, gpus) =
            queue.allocation.first().map(|own| (own.resources, own.gpus.clone())).unwrap_or_default();
        let allocation = if job.definition.spec.has_own_grants() { queue.allocation.clone() } else { Vec::new() };
        self.running.insert(key, (id, gpus.clone()));
        let (row, follows) = (self.rows.remove(&(key.job, key.position)), queue.follows);
        Some(Start { key, attempt, job: job.definition.clone(), resources, gpus, row, follows, allocation })
    }

    /// Frees the attempt's slot.
    pub fn end(&mut self, key: AttemptKey) {
        let Some((id, _)) = self.running.remove(&key) else { return };
        self.queues.entry(id).and_modify(|queue| queue.running -= 1);
        self.jobs
            .entry(key.job)
            .and_modify(|job| (job.running, job.patience) = (job.running - 1, job.patience.saturating_sub(1)));
        self.tidy(id, key.job);
    }

    /// Gives back a task that `next_start` has given out, with the other waiting tasks of its job.
    pub fn decline(&mut self, Start { key, attempt, .. }: &Start) -> Option<Event> {
        let (id, _) = self.running.remove(key)?;
        let (queue, job) = (self.queues.get_mut(&id)?, self.jobs.get_mut(&key.job)?);
        queue.running -= 1;
        (job.running, job.waiting) = (job.running - 1, job.waiting + 1);
        let range = GrantedRange { span: key.position..key.position + 1, fence: key.fence, attempt: *attempt };
        queue.waiting.push_front(Waiting { job: key.job, range, expires: None });
        Some(self.give_back_jobs(id, |job| job == key.job))
    }

    /// Gives back up to `count` of the tasks that would have started last.
    pub fn recall(&mut self, id: Fence, mut count: u32) -> Event {
        let mut returned = Vec::new();
        while count > 0
            && let Some(queue) = self.queues.get_mut(&id)
            && let Some(Waiting { job, range, .. }) = queue.waiting.back_mut()
        {
            let from = range.span.end.saturating_sub(count).max(range.span.start);
            count -= range.span.end - from;
            returned.push((*job, GrantedRange { span: from..range.span.end, ..*range }));
            range.span.end = from;
            queue.waiting.pop_back_if(|last| last.range.span.is_empty());
        }
        self.returned(id, returned)
    }

    /// Gives back the job's waiting tasks in each run queue where any of them lies within the spans.
    pub fn withdraw(&mut self, job: JobId, spans: &[Range<Position>]) -> Vec<Event> {
        if self.jobs.get(&job).is_none_or(|job| job.waiting == 0) {
            return Vec::new();
        }
        let is_meant = |Waiting { job: own, range, .. }: &Waiting| {
            *own == job && spans.iter().any(|span| span.start < range.span.end && range.span.start < span.end)
        };
        let ids = self.queues_where(|queue| queue.waiting.iter().any(is_meant));
        ids.into_iter().map(|id| self.give_back_jobs(id, |other| other == job)).collect()
    }

    /// To be called when this attempt has failed, before it is ended. The prefetched tasks of other jobs go back, so that a
    /// node on which everything fails does not get through them. The server judges the failing job's own.
    pub fn spare_other_jobs(&mut self, key: AttemptKey) -> Option<Event> {
        let (id, _) = *self.running.get(&key)?;
        let has_others = self.queues.get(&id)?.waiting.iter().any(|one| one.job != key.job && one.expires.is_some());
        has_others.then(|| self.give_back_jobs(id, |job| job != key.job))
    }

    /// When `expire` is next of use, as time since boot.
    pub fn next_expiry(&self) -> Option<Duration> {
        self.queues.values().filter_map(RunQueue::expiry).min()
    }

    /// Gives back all that waits in the run queues whose first task has waited too long.
    pub fn expire(&mut self, now: Duration) -> Vec<Event> {
        let ids = self.queues_where(|queue| queue.expiry().is_some_and(|expiry| expiry <= now));
        ids.into_iter().map(|id| self.recall(id, u32::MAX)).collect()
    }

    /// Forgets the tasks that have not started.
    pub fn drop_waiting(&mut self) {
        self.rows.clear();
        self.queues.retain(|_, queue| {
            queue.waiting.clear();
            queue.running > 0
        });
        self.jobs.retain(|_, job| {
            job.waiting = 0;
            job.running > 0
        });
    }

    /// While a job has prefetched tasks here it cannot end, so its results may wait a little for others to join them.
    pub fn may_gather(&self, job: JobId) -> bool {
        self.jobs.get(&job).is_some_and(|job| job.patience > 0 && job.waiting > 0)
    }

    pub fn stop_gathering(&mut self, job: JobId) {
        self.jobs.entry(job).and_modify(|job| job.patience = 0);
    }

    pub fn is_running(&self, key: AttemptKey) -> bool {
        self.running.contains_key(&key)
    }

    /// The running attempts, each with its GPUs.
    pub fn running(&self) -> impl ExactSizeIterator<Item = (AttemptKey, &Vec<u32>)> {
        self.running.iter().map(|(key, (_, gpus))| (*key, gpus))
    }

    pub fn running_of(&self, job: JobId) -> impl Iterator<Item = AttemptKey> {
        let from_first = self.running.range(AttemptKey { job, ..AttemptKey::default() }..);
        from_first.map(|(key, _)| *key).take_while(move |key| key.job == job)
    }

    /// The jobs that have a task running.
    pub fn running_jobs(&self) -> impl Iterator<Item = &JobDefinition> {
        self.jobs.values().filter(|job| job.running > 0).map(|job| &*job.definition)
    }

    fn queues_where(&self, matches: impl Fn(&RunQueue) -> bool) -> Vec<Fence> {
        self.queues.iter().filter(|(_, queue)| matches(queue)).map(|(id, _)| *id).collect()
    }

    fn give_back_jobs(&mut self, id: Fence, is_given_back: impl Fn(JobId) -> bool) -> Event {
        let mut returned = Vec::new();
        if let Some(queue) = self.queues.get_mut(&id) {
            for waiting in std::mem::take(&mut queue.waiting) {
                if is_given_back(waiting.job) {
                    returned.push((waiting.job, waiting.range));
                } else {
                    queue.waiting.push_back(waiting);
                }
            }
        }
        self.returned(id, returned)
    }

    /// For tasks that have been taken out of their run queue.
    fn returned(&mut self, run_queue: Fence, ranges: Vec<(JobId, GrantedRange)>) -> Event {
        for (job, GrantedRange { span, .. }) in &ranges {
            self.rows.extract_if((*job, span.start)..(*job, span.end), |_, _| true).for_each(drop);
            self.jobs.entry(*job).and_modify(|job| job.waiting -= span.len() as u32);
            self.tidy(run_queue, *job);
        }
        Event::Returned { run_queue, ranges }
    }

    /// To be called after any change in this run queue that concerns this job.
    fn tidy(&mut self, id: Fence, job: JobId) {
        if self.jobs.get(&job).is_some_and(|job| job.running + job.waiting == 0) {
            self.jobs.remove(&job);
        }
        let Some(queue) = self.queues.get(&id) else { return };
        if queue.waiting.is_empty() && queue.running == 0 {
            self.queues.remove(&id);
        } else if !queue.waiting.is_empty() && queue.running < queue.slots && self.startable.back() != Some(&id) {
            self.startable.push_back(id);
        }
    }
}

impl RunQueue {
    fn expiry(&self) -> Option<Duration> {
        self.waiting.iter().find_map(|waiting| waiting.expires)
    }
}
