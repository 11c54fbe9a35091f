//! A node's journal: what its tasks did and printed, kept in its folder until the server has it.
//!
//! A segment is two files: `N.events`, with a JSON line for each event, and `N.output`, with the bytes that those point
//! at. Output waits there rather than in memory. Nothing is synced while the Agent runs, so the journal outlasts the
//! Agent, but not a crash of its host.
//!
//! [`Journal`] only decides where each thing goes. A thread of its own does the reading and writing, in the order in
//! which it was asked, so a disk that hangs does not stop the Agent's heartbeats.

mod writer;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::{fs, io};

use self::writer::{Files, Operation, Status, Writer};
use crate::messages::wire::node::{Content, Event, Output};
use crate::model::ids::StepId;
use crate::model::outcome::{Outcome, Reason};
use crate::model::time::Timestamp;

/// The number in this name is the version of the format.
const FOLDER: &str = "journal-1";
const SEGMENT_BYTES: u64 = 64 << 20;
/// Events that the server has are left in their file up to this size, since sending them again does no harm.
const STALE_BYTES: u64 = 64 << 10;

pub struct Journal {
    /// The segments that are full, the oldest first, each with the outbox's number for the first event after it.
    closed: VecDeque<(Segment, u64)>,
    current: Segment,
    /// What goes to the writer with the next flush.
    unsent: Vec<Operation>,
    writer: mpsc::Sender<Vec<Operation>>,
    status: Arc<Status>,
}

/// Its lengths are in bytes, and include what the writer has yet to write.
#[derive(Default)]
struct Segment {
    number: i64,
    events_length: u64,
    output_length: u64,
    /// The outbox's number for its first event.
    start: u64,
}

impl Journal {
    /// Returns the events that an earlier Agent left, unless they are not to be `trusted`. This blocks.
    pub fn open(node_folder: &Path, trusted: bool) -> io::Result<(Self, Vec<Event>)> {
        let folder = node_folder.join(FOLDER);
        if !trusted && folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        let number = |entry: fs::DirEntry| entry.path().file_stem()?.to_str()?.parse().ok();
        let numbers: BTreeSet<i64> = folder.read_dir()?.flatten().filter_map(number).collect();
        let (mut writer, mut closed, mut events) = (Writer::new(folder.clone()), VecDeque::new(), Vec::new());
        for &number in &numbers {
            let files = Files::open(&folder, number)?;
            let (start, (events_length, output_length)) = (events.len() as u64, files.lengths());
            events.extend(files.read());
            closed.push_back((Segment { number, events_length, output_length, start }, events.len() as u64));
            writer.adopt(number, files);
        }
        let number = numbers.last().map_or(0, |last| last + 1);
        writer.adopt(number, Files::open(&folder, number)?);
        let current = Segment { number, start: events.len() as u64, ..Segment::default() };
        end_unfinished(&mut events);
        let (writer, status) = writer.start()?;
        Ok((Self { closed, current, unsent: Vec::new(), writer, status }, events))
    }

    /// Returns the event as it is to be kept in memory, which for output is only its place in the journal.
    pub fn append(&mut self, mut event: Event) -> Event {
        let segment = self.current.number;
        if let Event::Output(Output { key, content, .. }) = &mut event
            && let Content::Bytes(bytes) = content
        {
            let (position, length, bytes) = (self.current.output_length, bytes.len() as u64, std::mem::take(bytes));
            self.current.output_length += length;
            self.status.queued_bytes.fetch_add(length, Ordering::Relaxed);
            self.unsent.push(Operation::Output { segment, position, key: *key, bytes });
            *content = Content::Filed { segment, position, length };
        }
        if let Ok(mut line) = serde_json::to_vec(&event) {
            line.push(b'\n');
            self.current.events_length += line.len() as u64;
            self.unsent.push(match &event {
                Event::Output(Output { key, .. }) => Operation::Line { segment, line, needs_output_of: Some(*key) },
                Event::Ended { key, .. } => Operation::LastLine { segment, line, key: *key },
                _ => Operation::Line { segment, line, needs_output_of: None },
            });
        }
        event
    }

    pub fn size_on_disk(&self) -> u64 {
        let segments = self.closed.iter().map(|(segment, _)| segment).chain([&self.current]);
        segments.map(|segment| segment.output_length + segment.events_length).sum()
    }

    /// Whether a write has failed since the outbox was last empty, so that output may be in memory.
    pub fn is_failing(&self) -> bool {
        self.status.failing.load(Ordering::Relaxed)
    }

    /// The bytes of output that the writer has yet to get to.
    pub fn queued_bytes(&self) -> u64 {
        self.status.queued_bytes.load(Ordering::Relaxed)
    }

    /// Has what was appended written, and what the server has removed. `next` is the outbox's number for its next event,
    /// and `is_open` tells whether the outbox still has any event with these numbers.
    pub fn flush(&mut self, outbox_is_empty: bool, next: u64, is_open: impl Fn(Range<u64>) -> bool) {
        let Segment { number, events_length, output_length, .. } = self.current;
        let has_waste = output_length > 0 || events_length > STALE_BYTES || (events_length > 0 && self.is_failing());
        if outbox_is_empty && has_waste {
            self.unsent.push(Operation::Clear(number));
            (self.current.events_length, self.current.output_length) = (0, 0);
        } else if output_length + 16 * events_length >= SEGMENT_BYTES {
            let following = Segment { number: number + 1, start: next, ..Segment::default() };
            self.closed.push_back((std::mem::replace(&mut self.current, following), next));
        }
        // Any closed segment may go, and not only the oldest: output that waits for a prune may keep that one for days.
        self.closed.retain(|(segment, end)| {
            let is_needed = is_open(segment.start..*end);
            if !is_needed {
                self.unsent.push(Operation::Remove(segment.number));
            }
            is_needed
        });
        self.send();
    }

    /// Reads a report's output back in, and calls `done` with it on the writer's thread.
    pub fn load(&mut self, report: Vec<Event>, done: impl FnOnce(io::Result<Vec<Event>>) + Send + 'static) {
        self.unsent.push(Operation::Load(report, Box::new(done)));
        self.send();
    }

    /// Blocks until all is on the disk. It is for an Agent that stops cleanly, whose host may be about to stop too.
    pub fn sync(&mut self) -> io::Result<()> {
        let (reply, synced) = mpsc::channel();
        self.unsent.push(Operation::Sync(reply));
        let _ = self.writer.send(std::mem::take(&mut self.unsent));
        synced.recv().map_err(io::Error::other)?
    }

    fn send(&mut self) {
        if !self.unsent.is_empty() {
            self.writer.send(std::mem::take(&mut self.unsent)).expect("the journal's thread has panicked");
        }
    }
}

/// An attempt with output and no end died with the earlier Agent.
fn end_unfinished(events: &mut Vec<Event>) {
    let mut unfinished = BTreeSet::new();
    for event in events.iter() {
        match event {
            Event::Output(output) => unfinished.insert(output.key),
            Event::Ended { key, .. } => unfinished.remove(key),
            _ => false,
        };
    }
    let outcome = Outcome::without_status(Reason::NodeLost, "its node restarted".into(), Timestamp::now());
    events.extend(unfinished.into_iter().map(|key| Event::Ended {
        key,
        step: StepId::MAIN,
        outcome: outcome.clone(),
        summary: Default::default(),
    }));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ids::AttemptKey;
    use crate::model::spec::Stream;

    fn output(offset: u64, text: &str) -> Event {
        let content = Content::Bytes(text.into());
        Event::Output(Output {
            key: AttemptKey::default(),
            step: StepId::MAIN,
            stream: Stream::Stdout,
            offset,
            content,
        })
    }

    fn loaded(journal: &mut Journal, report: Vec<Event>) -> Vec<Event> {
        let (reply, answer) = mpsc::channel();
        journal.load(report, move |report| reply.send(report).unwrap());
        answer.recv().unwrap().unwrap()
    }

    #[test]
    fn output_comes_back_joined_and_outlasts_the_agent() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, _) = Journal::open(folder.path(), true).unwrap();
        let report = vec![journal.append(output(0, "one ")), journal.append(output(4, "two"))];
        assert_eq!(loaded(&mut journal, report), [output(0, "one two")]);
        journal.sync().unwrap();
        let (mut journal, left) = Journal::open(folder.path(), true).unwrap();
        assert_eq!(loaded(&mut journal, left)[0], output(0, "one two"));
    }

    #[test]
    fn output_that_cannot_be_written_is_kept_in_memory_until_the_server_has_it() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, _) = Journal::open(folder.path(), true).unwrap();
        // The next segment cannot be opened.
        fs::remove_dir_all(folder.path().join(FOLDER)).unwrap();
        journal.current.number += 1;
        let report = vec![journal.append(output(0, "one"))];
        assert_eq!(loaded(&mut journal, report), [output(0, "one")]);
        assert!(journal.is_failing());
        fs::create_dir(folder.path().join(FOLDER)).unwrap();
        journal.flush(true, 1, |_| false);
        journal.sync().unwrap();
        assert!(!journal.is_failing());
    }
}
