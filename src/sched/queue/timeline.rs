//! When the tasks on a node will end, and when that makes room for another.

use std::time::Duration;

use super::Queue;
use crate::model::ids::{JobId, NodeId, Position};
use crate::model::need::{Amount, Need};
use crate::model::time::Timestamp;

/// One slot that is taken.
#[derive(Debug, Clone)]
pub struct Stay {
    pub amount: Amount,
    /// None until its task is known to have started.
    pub task: Option<(JobId, Position)>,
    pub started: Timestamp,
    /// By its time limit.
    pub ends: Option<Timestamp>,
    /// The same, or without a limit a guess.
    pub likely_ends: Timestamp,
    pub is_stopping: bool,
}

#[derive(Debug, Clone)]
pub struct Timeline<'a> {
    pub capacity: &'a Amount,
    /// With what stuck processes hold, which no stay gives back.
    pub used: Amount,
    pub stays: Vec<Stay>,
    pub now: Timestamp,
}

impl Timeline<'_> {
    /// The first time at which the task fits, and what is in use then.
    pub fn opening(&self, need: &Need, end: impl Fn(&Stay) -> Option<Timestamp>) -> Option<(Timestamp, Amount)> {
        let mut ends: Vec<_> =
            self.stays.iter().filter_map(|stay| Some((end(stay)?.max(self.now), &stay.amount))).collect();
        ends.sort_by_key(|(at, _)| *at);
        let (mut at, mut used, mut ends) = (self.now, self.used.clone(), ends.chunk_by(|a, b| a.0 == b.0));
        while self.capacity.room_for(need, &used) == 0 {
            let together = ends.next()?;
            at = together[0].0;
            together.iter().for_each(|(_, amount)| used.remove(amount));
        }
        Some((at, used))
    }

    pub fn certain_opening(&self, need: &Need) -> Option<(Timestamp, Amount)> {
        self.opening(need, |stay| stay.ends)
    }

    pub fn likely_opening(&self, need: &Need) -> Option<Timestamp> {
        self.opening(need, |stay| Some(stay.likely_ends)).map(|(at, _)| at)
    }

    /// Moves on to the task's certain opening, and starts it there. Returns whether it has one.
    pub fn book(&mut self, need: &Need, limit: Option<Duration>) -> bool {
        let Some((at, used)) = self.certain_opening(need) else { return false };
        if at > self.now || used != self.used {
            self.stays.retain(|stay| stay.ends.is_none_or(|ends| ends > at));
        }
        let (amount, ends) = (self.capacity.claim(need, &used, 1), limit.map(|limit| at.plus(limit)));
        (self.now, self.used) = (at, used.plus(&amount));
        self.stays.push(Stay {
            amount,
            task: None,
            started: at,
            ends,
            likely_ends: ends.unwrap_or(at),
            is_stopping: false,
        });
        true
    }
}

impl Queue {
    pub(super) fn timeline(&self, node: NodeId) -> Timeline<'_> {
        let (member, now) = (&self.members[&node], self.now);
        let mut stays = Vec::new();
        for id in &member.jobs {
            let (job, holding) = (&self.jobs[id], self.jobs[id].holding(node));
            let unreserved = self.unreserved_memory(*id, node);
            let placed = || job.tasks.placed_on(node).filter_map(|range| Some((range.status.placement()?, range.span)));
            let started_first =
                placed().filter(|(placed, _)| placed.started).chain(placed().filter(|(placed, _)| !placed.started));
            let tasks =
                started_first.flat_map(|(placed, span)| span.map(move |position| Some((placed.fence, position))));
            let followed = self.crews_with(*id, node).filter(|key| job.gangs[&key.fence].lead() != node);
            let tasks = tasks.chain(followed.map(|key| Some((key.fence, key.position))));
            for task in tasks.chain(std::iter::repeat(None)).take(holding.slots as usize) {
                let mut amount = job.need.times(holding.each, 1);
                amount.resources.mem += unreserved.div_ceil(holding.slots.into());
                task.and_then(|(fence, _)| member.seats.get(&fence)).into_iter().for_each(|seat| amount.add(seat));
                let running = task.and_then(|(_, position)| Some((position, *job.starts.get(&position)?)));
                let started = running.map_or(now, |(_, started)| started);
                let is_stopping = running.is_some_and(|(position, _)| job.stopping.contains(&position));
                let ends = if is_stopping {
                    Some(now)
                } else {
                    job.definition.spec.time_limit().map(|limit| started.plus(limit))
                };
                // One that has outrun its like is expected to run as long again.
                let usual = job.mean_runtime().map(|mean| started.plus(mean)).filter(|usual| *usual > now);
                let likely_ends = ends.or(usual).unwrap_or(now.plus(now.since(started)));
                let task = running.map(|(position, _)| (*id, position));
                stays.push(Stay { amount, task, started, ends, likely_ends, is_stopping });
            }
        }
        Timeline { capacity: &member.site.capacity, used: member.site.used.clone(), stays, now }
    }
}
