//! A node as matching sees it: what it has, what is taken, and which tasks may start on it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::need::{Amount, Need};
use super::shape::latest_end;
use super::time::Timestamp;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NodeResources {
    pub capacity: Amount,
    pub used: Amount,
    pub availability: Availability,
    /// The node's memory is nearly all in use, so even a task that reserves none must wait.
    pub is_memory_exhausted: bool,
    /// Set while the node is reserved.
    pub backfill: Option<BackfillWindow>,
}

/// Whether, and until when, a node takes tasks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Availability {
    pub is_open: bool,
    /// Maintenance begins then, so only tasks that surely end before may start.
    pub closes_at: Option<Timestamp>,
    /// The node's own allocation ends then. That rules out longer time limits, but a task without a limit may try.
    pub expires_at: Option<Timestamp>,
}

/// What other tasks may use of a reserved node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackfillWindow {
    /// When the reserved task starts at the latest, if that is known. A task that ends before may use any free room.
    pub until: Option<Timestamp>,
    /// What all other tasks must leave free.
    pub kept: Amount,
}

impl Availability {
    /// Whether such a task could start at `start` if the node had room.
    pub fn admits(&self, time_limit: Option<Duration>, start: Timestamp) -> bool {
        self.is_open && latest_end(time_limit, start) <= self.deadline(time_limit.is_some())
    }

    fn deadline(&self, has_time_limit: bool) -> Timestamp {
        let expiry = self.expires_at.filter(|_| has_time_limit);
        self.closes_at.unwrap_or(Timestamp::NEVER).min(expiry.unwrap_or(Timestamp::NEVER))
    }
}

impl NodeResources {
    /// How many such tasks could start now.
    pub fn room_for(&self, need: &Need, time_limit: Option<Duration>, now: Timestamp) -> u32 {
        let room = self.room_ignoring_reservations(need, time_limit, now);
        match &self.backfill {
            Some(window) if room > 0 && window.until.is_none_or(|until| until < latest_end(time_limit, now)) => {
                self.room_beside(window, need)
            }
            _ => room,
        }
    }

    pub fn room_ignoring_reservations(&self, need: &Need, time_limit: Option<Duration>, now: Timestamp) -> u32 {
        if self.availability.admits(time_limit, now) && !self.is_out_of_memory() {
            self.capacity.room_for(need, &self.used)
        } else {
            0
        }
    }

    /// When a task that starts here now must have ended. None if there is no room for it, however short it is.
    pub fn deadline_for(&self, need: &Need, has_time_limit: bool) -> Option<Timestamp> {
        if !self.availability.is_open || self.is_out_of_memory() || self.capacity.room_for(need, &self.used) == 0 {
            return None;
        }
        let mut deadline = self.availability.deadline(has_time_limit);
        if let Some(window) = &self.backfill
            && self.room_beside(window, need) == 0
        {
            deadline = deadline.min(window.until?);
        }
        (has_time_limit || deadline == Timestamp::NEVER).then_some(deadline)
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.is_memory_exhausted || self.used.resources.mem > self.capacity.resources.mem
    }

    /// Stuck processes, and memory that no task has reserved, can put a node over its capacity.
    pub fn takes_work(&self) -> bool {
        self.availability.is_open && self.capacity.resources.covers(self.used.resources)
    }

    fn room_beside(&self, window: &BackfillWindow, need: &Need) -> u32 {
        self.capacity.room_for(need, &self.used.clone().plus(&window.kept))
    }
}
