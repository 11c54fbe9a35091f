//! A node's journal: what its tasks did and printed, kept in its folder until the server has it.
//!
//! A segment is two files: `N.events`, with a JSON line for each event, and `N.output`, with the bytes that those point
//! at. Output waits there rather than in memory. Nothing is synced while the Agent runs, so the journal outlasts the
//! Agent, but not a crash of its host.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::messages::wire::node::{Content, Event, Output};
use crate::model::ids::{AttemptKey, StepId};
use crate::model::outcome::{Outcome, Reason};
use crate::model::time::Timestamp;

/// Names the format.
const FOLDER: &str = "journal-1";
const SEGMENT_BYTES: u64 = 64 << 20;
/// Results that the server has are left lying up to this size. Sending them again does no harm.
const STALE_BYTES: u64 = 64 << 10;
const CHUNK_BYTES: usize = 1 << 20;

pub struct Journal {
    folder: PathBuf,
    /// The oldest first. The last is written to.
    segments: VecDeque<Segment>,
    unwritten: Vec<u8>,
    /// Attempts with output that could not be written. No more of them is, so that no end is on record without its output.
    incomplete: BTreeSet<AttemptKey>,
    /// A write has failed since the outbox was last empty, so output may be in memory.
    pub failing: bool,
}

struct Segment {
    number: i64,
    events: File,
    output: File,
    events_length: u64,
    output_length: u64,
    /// The outbox's numbers for its first event, and once it is closed for the first one after it.
    start: u64,
    end: Option<u64>,
}

impl Segment {
    fn open(folder: &Path, number: i64) -> io::Result<Self> {
        let open = |kind| {
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(folder.join(format!("{number}.{kind}")))
        };
        let (events, output) = (open("events")?, open("output")?);
        let (events_length, output_length) = (events.metadata()?.len(), output.metadata()?.len());
        Ok(Self { number, events, output, events_length, output_length, start: 0, end: None })
    }

    /// Stops at a line that was torn, or whose output is not all there.
    fn read(&self) -> impl Iterator<Item = Event> {
        let events = BufReader::new(&self.events).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        events.take_while(|event| match event {
            Event::Output(Output { content: Content::Filed { position, length, .. }, .. }) => {
                position + length <= self.output_length
            }
            _ => true,
        })
    }
}

impl Journal {
    /// Returns the events that an earlier Agent left, unless they are not to be `trusted`.
    pub fn open(node_folder: &Path, trusted: bool) -> io::Result<(Self, Vec<Event>)> {
        let folder = node_folder.join(FOLDER);
        if !trusted && folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        let number = |entry: fs::DirEntry| entry.path().file_stem()?.to_str()?.parse().ok();
        let numbers: BTreeSet<i64> = folder.read_dir()?.flatten().filter_map(number).collect();
        let (mut segments, mut events) = (VecDeque::new(), Vec::new());
        for number in &numbers {
            let segment = Segment::open(&folder, *number)?;
            let start = events.len() as u64;
            events.extend(segment.read());
            segments.push_back(Segment { start, end: Some(events.len() as u64), ..segment });
        }
        segments.push_back(Segment {
            start: events.len() as u64,
            ..Segment::open(&folder, numbers.last().map_or(0, |last| last + 1))?
        });
        end_unfinished(&mut events);
        Ok((Self { folder, segments, unwritten: Vec::new(), incomplete: BTreeSet::new(), failing: false }, events))
    }

    /// Returns the event as it is to be kept in memory: with its output left in the file, if that worked.
    pub fn append(&mut self, mut event: Event) -> Event {
        if let Event::Output(Output { content, .. }) = &mut event
            && let (Content::Bytes(bytes), Some(segment)) = (&*content, self.segments.back_mut())
        {
            let (position, length) = (segment.output_length, bytes.len() as u64);
            let written = segment.output.write_all_at(bytes, position);
            if written.is_ok() {
                segment.output_length += length;
                *content = Content::Filed { segment: segment.number, position, length };
            }
            if written.is_err() {
                self.note(written);
            }
        }
        if let Event::Output(Output { key, content: Content::Bytes(_), .. }) = &event {
            self.incomplete.insert(*key);
        }
        let is_whole = match &event {
            Event::Output(output) => !self.incomplete.contains(&output.key),
            Event::Ended { key, .. } => !self.incomplete.remove(key),
            _ => true,
        };
        if is_whole && serde_json::to_writer(&mut self.unwritten, &event).is_ok() {
            self.unwritten.push(b'\n');
        }
        event
    }

    pub fn size_on_disk(&self) -> u64 {
        self.segments.iter().map(|segment| segment.output_length + segment.events_length).sum()
    }

    /// Writes what was appended, and removes what the server has. `next` is the outbox's number for its next event, and
    /// `is_open` tells whether it still has any of these numbers.
    pub fn flush(&mut self, outbox_is_empty: bool, next: u64, is_open: impl Fn(Range<u64>) -> bool) {
        let flushed = self.write(outbox_is_empty).and_then(|()| self.rotate(next, is_open));
        if flushed.is_err() || outbox_is_empty {
            self.note(flushed);
        }
    }

    fn write(&mut self, outbox_is_empty: bool) -> io::Result<()> {
        let Some(segment) = self.segments.back_mut() else { return Ok(()) };
        if outbox_is_empty {
            self.unwritten.clear();
            if segment.output_length > 0 || segment.events_length > STALE_BYTES {
                segment.events.set_len(0)?;
                segment.output.set_len(0)?;
                (segment.events_length, segment.output_length) = (0, 0);
            }
        }
        segment.events.write_all_at(&self.unwritten, segment.events_length)?;
        segment.events_length += self.unwritten.len() as u64;
        self.unwritten.clear();
        Ok(())
    }

    fn rotate(&mut self, next: u64, is_open: impl Fn(Range<u64>) -> bool) -> io::Result<()> {
        let is_full = |segment: &Segment| segment.output_length + 16 * segment.events_length >= SEGMENT_BYTES;
        if let Some(full) = self.segments.back_mut().filter(|segment| is_full(segment)) {
            let following = Segment { start: next, ..Segment::open(&self.folder, full.number + 1)? };
            full.end = Some(next);
            self.segments.push_back(following);
        }
        // Not only the oldest: output that waits for a prune may keep that one for days.
        let is_done = |segment: &Segment| segment.end.is_some_and(|end| !is_open(segment.start..end));
        while let Some(done) = self.segments.iter().position(is_done).and_then(|at| self.segments.remove(at)) {
            for kind in ["events", "output"] {
                fs::remove_file(self.folder.join(format!("{}.{kind}", done.number)))?;
            }
        }
        Ok(())
    }

    fn note(&mut self, written: io::Result<()>) {
        if let Err(error) = &written
            && !self.failing
        {
            tracing::warn!(%error, folder = %self.folder.display(), "cannot write the journal; results are kept in memory");
        }
        self.failing = written.is_err();
    }

    /// Reads a report's output back in, joining chunks that follow each other.
    pub fn load(&self, report: Vec<Event>) -> io::Result<Vec<Event>> {
        let mut loaded: Vec<Event> = Vec::with_capacity(report.len());
        for mut event in report {
            if let Event::Output(output) = &mut event {
                let bytes = self.bytes(std::mem::replace(&mut output.content, Content::Bytes(Vec::new())))?;
                if let Some(Event::Output(Output { key, step, stream, content: Content::Bytes(before), .. })) =
                    loaded.last_mut()
                    && (*key, *step, *stream) == (output.key, output.step, output.stream)
                    && (1..=CHUNK_BYTES.saturating_sub(before.len())).contains(&bytes.len())
                {
                    before.extend_from_slice(&bytes);
                    continue;
                }
                output.content = Content::Bytes(bytes);
            }
            loaded.push(event);
        }
        Ok(loaded)
    }

    fn bytes(&self, content: Content) -> io::Result<Vec<u8>> {
        let (number, position, length) = match content {
            Content::Bytes(bytes) => return Ok(bytes),
            Content::Filed { segment, position, length } => (segment, position, length),
        };
        let segment = self.segments.iter().find(|segment| segment.number == number).ok_or(io::ErrorKind::NotFound)?;
        let mut bytes = vec![0; length as usize];
        segment.output.read_exact_at(&mut bytes, position)?;
        Ok(bytes)
    }

    /// For an Agent that stops cleanly, whose host may be about to.
    pub fn sync(&self) -> io::Result<()> {
        let files = self
            .segments
            .iter()
            .flat_map(|segment| [(&segment.events, segment.events_length), (&segment.output, segment.output_length)]);
        files.filter(|(_, length)| *length > 0).try_for_each(|(file, _)| file.sync_all())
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
