//! A node's events, kept in order until the server has them on disk.

use std::collections::{HashMap, VecDeque};

use crate::messages::node::{Content, Event, Output};
use crate::model::ids::{AttemptKey, StepId};
use crate::model::spec::Stream;

/// A report is bounded so that it delays heartbeats, and the Queue, only briefly.
const REPORT_EVENTS: usize = 512;
const REPORT_BYTES: u64 = 4 << 20;
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Outbox {
    events: VecDeque<Event>,
    /// How many events have been acknowledged, which numbers the first one.
    acknowledged: usize,
    /// How many of the first events are in the report that is on its way.
    in_flight: usize,
    /// How many of the first events should leave as soon as they can.
    due: usize,
    output_bytes: u64,
    /// The number of each stream's last chunk, while it has never been sent and so can still grow.
    growing: HashMap<(AttemptKey, StepId, Stream), usize>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn output_bytes(&self) -> u64 {
        self.output_bytes
    }

    pub fn is_gathering(&self) -> bool {
        self.events.len() > self.due
    }

    pub fn hurry(&mut self) {
        self.due = self.events.len();
    }

    pub fn push(&mut self, event: Event) {
        self.gather(event);
        self.hurry();
    }

    /// Adds an event that does not cause a report by itself.
    pub fn gather(&mut self, event: Event) {
        if let Event::Output(Output { key, step, stream, content: Content::Bytes(bytes), .. }) = &event {
            self.output_bytes += bytes.len() as u64;
            let stream = (*key, *step, *stream);
            if let Some(number) = self.growing.get(&stream)
                && let Event::Output(Output { content: Content::Bytes(chunk), .. }) =
                    &mut self.events[number - self.acknowledged]
                && !bytes.is_empty()
                && chunk.len() + bytes.len() <= CHUNK_BYTES
            {
                return chunk.extend_from_slice(bytes);
            }
            self.growing.insert(stream, self.acknowledged + self.events.len());
        }
        self.events.push_back(event);
    }

    /// None while a report is on its way, or if there is nothing to say.
    pub fn take_report(&mut self) -> Option<Vec<Event>> {
        if self.in_flight > 0 || (self.due == 0 && self.events.len() < REPORT_EVENTS) {
            return None;
        }
        self.growing.clear();
        let mut bytes = 0;
        let fitting = self.events.iter().take(REPORT_EVENTS).take_while(|event| {
            let has_room = bytes < REPORT_BYTES;
            bytes += output_length(event);
            has_room
        });
        let report: Vec<Event> = fitting.cloned().collect();
        self.in_flight = report.len();
        self.due = self.due.max(self.in_flight);
        Some(report)
    }

    pub fn acknowledge(&mut self) {
        let count = std::mem::take(&mut self.in_flight);
        self.acknowledged += count;
        self.due -= count;
        self.output_bytes -= self.events.drain(..count).map(|event| output_length(&event)).sum::<u64>();
    }

    /// The connection is gone. What happened to tasks will be sent again; what described that connection will not.
    pub fn rewind(&mut self) {
        self.in_flight = 0;
        self.growing.clear();
        self.events.retain(|event| matches!(event, Event::Started { .. } | Event::Output(_) | Event::Ended { .. }));
        self.hurry();
    }
}

fn output_length(event: &Event) -> u64 {
    match event {
        Event::Output(output) => output.content.length(),
        _ => 0,
    }
}
