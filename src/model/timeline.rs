//! When the tasks on a node will end, and when that makes room for another.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::AttemptKey;
use super::need::{Amount, Need};
use super::time::Timestamp;

/// One slot that is taken.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunningSlot {
    pub amount: Amount,
    /// Set if its task has started and may be preempted.
    pub preemptible: Option<AttemptKey>,
    pub started: Timestamp,
    /// By its time limit.
    pub ends: Option<Timestamp>,
    /// By its time limit, or without one a guess.
    pub likely_ends: Timestamp,
    /// It has been preempted, and is in its grace time.
    pub is_stopping: bool,
}

#[derive(Debug, Clone)]
pub struct Timeline<'a> {
    pub capacity: &'a Amount,
    /// This includes what stuck processes hold, which no slot gives back.
    pub used: Amount,
    pub slots: Vec<RunningSlot>,
    pub now: Timestamp,
}

impl Timeline<'_> {
    /// The first time at which time limits guarantee room for the task, and what is in use then.
    pub fn certain_start(&self, need: &Need) -> Option<(Timestamp, Amount)> {
        self.first_room(need, |slot| slot.ends)
    }

    /// The first time at which the task is likely to have room, and what is in use then.
    pub fn likely_start(&self, need: &Need) -> Option<(Timestamp, Amount)> {
        self.first_room(need, |slot| Some(slot.likely_ends))
    }

    /// Moves on to the task's certain start, and gives it a slot. Returns false if it has no certain start.
    pub fn book(&mut self, need: &Need, time_limit: Option<Duration>) -> bool {
        let Some((start, used)) = self.certain_start(need) else { return false };
        if start > self.now || used != self.used {
            self.slots.retain(|slot| slot.ends.is_none_or(|ends| ends > start));
        }
        let amount = self.capacity.claim(need, &used, 1);
        let ends = time_limit.map(|limit| start.plus(limit));
        self.now = start;
        self.used = used.plus(&amount);
        let likely_ends = ends.unwrap_or(start);
        self.slots.push(RunningSlot {
            amount,
            preemptible: None,
            started: start,
            ends,
            likely_ends,
            is_stopping: false,
        });
        true
    }

    fn first_room(&self, need: &Need, end: impl Fn(&RunningSlot) -> Option<Timestamp>) -> Option<(Timestamp, Amount)> {
        let mut ends: Vec<_> =
            self.slots.iter().filter_map(|slot| Some((end(slot)?.max(self.now), &slot.amount))).collect();
        ends.sort_by_key(|(at, _)| *at);
        let mut ends = ends.chunk_by(|a, b| a.0 == b.0);
        let (mut at, mut used) = (self.now, self.used.clone());
        while self.capacity.room_for(need, &used) == 0 {
            let together = ends.next()?;
            at = together[0].0;
            for (_, amount) in together {
                used.remove(amount);
            }
        }
        Some((at, used))
    }
}
