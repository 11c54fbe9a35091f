//! A node's events, kept until the server has them on disk.
//!
//! Each attempt's output waits in a queue of its own, with the attempt's end behind it. So one chatty task delays no
//! other's result, and nor does a server that has no room for output.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::messages::wire::node::Event;
use crate::messages::wire::runner::output_charge;
use crate::model::ids::{AttemptKey, JobId};
use crate::model::outcome::Reason;
use crate::model::units::format_size;

/// A report is bounded so that it delays heartbeats, and the Queue, only briefly.
const REPORT_EVENTS: usize = 512;
const REPORT_BYTES: u64 = 8 << 20;
/// A cancel waits for this much unsent output, and drops more.
const CANCEL_BYTES: u64 = 64 << 20;

#[derive(Debug, Default)]
pub struct Outbox {
    main: VecDeque<NumberedEvent>,
    backlogs: BTreeMap<AttemptKey, Backlog>,
    /// The attempts whose remaining output nobody wants, each with the reason and the number of bytes dropped so far.
    abandoned: BTreeMap<AttemptKey, (Reason, u64)>,
    next_number: u64,
    in_flight: Option<InFlight>,
    /// Whether a report should be sent as soon as one can be.
    due: bool,
    /// The server has refused output, so reports carry only other events.
    output_held: bool,
    /// Jobs that are at a limit on captured output, with that limit. Their output is not sent.
    held_jobs: BTreeMap<JobId, u64>,
    /// The bytes of stdout and stderr that each attempt has printed, until its end is acknowledged.
    printed: BTreeMap<AttemptKey, [u64; 2]>,
    /// The attempt whose output was last put into a report. The next report goes on after it.
    last_served: Option<AttemptKey>,
    /// The sum of `charge` over the output that waits in all backlogs.
    charge: u64,
}

#[derive(Debug)]
struct NumberedEvent {
    number: u64,
    event: Event,
}

#[derive(Debug, Default)]
struct Backlog {
    entries: VecDeque<NumberedEvent>,
    charge: u64,
}

/// How many of the first entries of each queue are in the report that is on its way.
#[derive(Debug)]
struct InFlight {
    main: usize,
    backlogs: BTreeMap<AttemptKey, usize>,
}

/// The bytes that an event counts for. Tiny chunks count for more than their length, which bounds their number.
fn charge(event: &Event) -> u64 {
    event.output_length().map_or(0, |length| output_charge(length as usize) as u64)
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.main.is_empty() && self.backlogs.is_empty()
    }

    pub fn output_bytes(&self) -> u64 {
        self.charge
    }

    /// The attempts with output that the server does not have yet.
    pub fn backlogged(&self) -> impl Iterator<Item = AttemptKey> {
        self.backlogs.keys().copied()
    }

    /// The number that the next event will get. Events are numbered in the order of their arrival.
    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    /// Whether any event with one of these numbers has yet to be acknowledged.
    pub fn has_any_of(&self, numbers: Range<u64>) -> bool {
        self.backlogs.values().map(|backlog| &backlog.entries).chain([&self.main]).any(|entries| {
            let first = entries.partition_point(|entry| entry.number < numbers.start);
            entries.get(first).is_some_and(|entry| entry.number < numbers.end)
        })
    }

    /// Whether the attempt's output waits for its job's limit.
    pub fn is_held(&self, key: AttemptKey) -> bool {
        self.held_jobs.contains_key(&key.job) && !self.abandoned.contains_key(&key)
    }

    /// Holds back a job's output because it has reached this limit, in bytes. None releases the output.
    pub fn hold_job(&mut self, job: JobId, limit: Option<u64>) {
        match limit {
            Some(limit) => self.held_jobs.insert(job, limit),
            None => self.held_jobs.remove(&job),
        };
        self.due = true;
    }

    /// Whether the attempt has by itself printed more than its job's limit, so that no prune could make room for it.
    pub fn is_past_limit(&self, key: AttemptKey) -> bool {
        let printed = self.printed.get(&key).map_or(0, |streams| streams.iter().sum());
        self.is_held(key) && printed > self.held_jobs[&key.job]
    }

    pub fn is_gathering(&self) -> bool {
        !self.due && !self.output_held && (!self.main.is_empty() || self.backlogged().any(|key| !self.is_held(key)))
    }

    pub fn hurry(&mut self) {
        self.due = true;
    }

    pub fn push(&mut self, event: Event) {
        self.gather(event);
        self.hurry();
    }

    /// Adds an event that does not cause a report by itself.
    pub fn gather(&mut self, event: Event) {
        let (number, cost) = (self.next_number, charge(&event));
        self.next_number += 1;
        let key = match &event {
            Event::Output(output) => {
                self.printed.entry(output.key).or_default()[output.stream as usize] =
                    output.offset + output.content.length();
                output.key
            }
            Event::Ended { key, .. } if self.backlogs.contains_key(key) => *key,
            _ => return self.main.push_back(NumberedEvent { number, event }),
        };
        let backlog = self.backlogs.entry(key).or_default();
        backlog.entries.push_back(NumberedEvent { number, event });
        backlog.charge += cost;
        self.charge += cost;
        self.shed(key);
    }

    /// Marks an attempt's remaining output as unwanted. After a cancel it is still sent if little of it waits.
    pub fn abandon(&mut self, key: AttemptKey, still_runs: bool, reason: Reason) {
        if still_runs || self.backlogs.contains_key(&key) {
            self.abandoned.entry(key).or_insert((reason, 0));
            self.shed(key);
        }
    }

    fn shed(&mut self, key: AttemptKey) {
        let Some(((reason, dropped), backlog)) = self.abandoned.get_mut(&key).zip(self.backlogs.get_mut(&key)) else {
            return;
        };
        // Once anything is dropped, all that follows is too: what is kept has no gap.
        let is_taken = !self.output_held && !self.held_jobs.contains_key(&key.job);
        if *dropped == 0 && *reason == Reason::Cancelled && is_taken && backlog.charge <= CANCEL_BYTES {
            return;
        }
        let sent = self.in_flight.as_ref().and_then(|report| report.backlogs.get(&key)).copied().unwrap_or(0);
        for entry in backlog.entries.split_off(sent) {
            backlog.charge -= charge(&entry.event);
            self.charge -= charge(&entry.event);
            match entry.event.output_length() {
                Some(length) => *dropped += length,
                None => backlog.entries.push_back(entry),
            }
        }
        if backlog.entries.is_empty() {
            self.backlogs.remove(&key);
        }
        self.due = true;
    }

    /// Gives the next report. It is None while another is on its way, or if there is nothing to say yet.
    pub fn take_report(&mut self) -> Option<Vec<Event>> {
        if self.in_flight.is_some() || !(self.due || self.main.len() >= REPORT_EVENTS) {
            return None;
        }
        let mut report: Vec<Event> = self.main.iter().take(REPORT_EVENTS).map(|entry| entry.event.clone()).collect();
        let main = report.len();
        let backlogs = self.add_backlogs(&mut report);
        self.due = main < self.main.len() || !backlogs.is_empty();
        if !self.abandoned.is_empty() {
            report.iter_mut().for_each(|event| self.own_up(event));
        }
        self.in_flight = (!report.is_empty()).then_some(InFlight { main, backlogs });
        Some(report).filter(|report| !report.is_empty())
    }

    /// Gives the backlogs equal turns. Returns how many entries each gave.
    fn add_backlogs(&mut self, report: &mut Vec<Event>) -> BTreeMap<AttemptKey, usize> {
        // Output must not overtake its own start.
        let horizon = self.main.get(report.len()).map_or(u64::MAX, |entry| entry.number);
        let keys: Vec<AttemptKey> = match (self.output_held, self.last_served) {
            (true, _) => self.abandoned.keys().copied().filter(|key| self.backlogs.contains_key(key)).collect(),
            (false, None) => self.backlogged().filter(|key| !self.is_held(*key)).take(REPORT_EVENTS).collect(),
            (false, Some(last)) => {
                let in_turn = self.backlogs.range(last..).chain(self.backlogs.range(..last));
                in_turn.map(|(key, _)| *key).filter(|key| !self.is_held(*key)).take(REPORT_EVENTS).collect()
            }
        };
        let (share, mut total, mut taken) = (REPORT_BYTES / keys.len().max(1) as u64, 0, BTreeMap::new());
        for key in keys {
            self.last_served = Some(key);
            if total >= REPORT_BYTES {
                break;
            }
            let (before, mut bytes) = (report.len(), 0);
            for NumberedEvent { number, event } in &self.backlogs[&key].entries {
                if *number >= horizon || (bytes >= share && event.output_length().is_some()) {
                    break;
                }
                bytes += charge(event);
                report.push(event.clone());
            }
            total += bytes;
            taken.extend((report.len() > before).then_some((key, report.len() - before)));
        }
        taken
    }

    /// Notes in an attempt's end that some of its output was dropped. Such an attempt has not succeeded.
    fn own_up(&self, event: &mut Event) {
        if let Event::Ended { key, outcome, .. } = event
            && let Some((reason, dropped @ 1..)) = self.abandoned.get(key)
        {
            outcome.reason.get_or_insert(*reason);
            let agent = if *reason == Reason::Cancelled { "the cancel" } else { "that" };
            outcome.add_error(format!("{agent} dropped its last {} of output, not yet sent", format_size(*dropped)));
        }
    }

    pub fn acknowledge(&mut self) {
        let Some(InFlight { main, backlogs }) = self.in_flight.take() else { return };
        let mut forget = |entry: NumberedEvent| {
            if let Event::Ended { key, .. } = entry.event {
                self.abandoned.remove(&key);
                self.printed.remove(&key);
            }
        };
        self.main.drain(..main).for_each(&mut forget);
        for (key, count) in backlogs {
            let Some(backlog) = self.backlogs.get_mut(&key) else { continue };
            for entry in backlog.entries.drain(..count) {
                backlog.charge -= charge(&entry.event);
                self.charge -= charge(&entry.event);
                forget(entry);
            }
            if backlog.entries.is_empty() {
                self.backlogs.remove(&key);
            }
        }
        self.due &= !self.is_empty();
    }

    /// The report on its way was refused for its output. The rest of it goes again at once.
    pub fn hold_output(&mut self) {
        (self.in_flight, self.output_held, self.due) = (None, true, true);
        self.abandoned.keys().copied().collect::<Vec<_>>().into_iter().for_each(|key| self.shed(key));
    }

    pub fn release_output(&mut self) {
        (self.output_held, self.due) = (false, true);
    }

    /// The connection is gone. What happened to tasks will be sent again; what described that connection will not.
    pub fn rewind(&mut self) {
        self.in_flight = None;
        self.held_jobs.clear();
        self.main.retain(|entry| matches!(entry.event, Event::Started { .. } | Event::Ended { .. } | Event::Unfit(_)));
    }
}
