//! The thread that makes all of the journal's calls to the file system.
//!
//! Output that cannot be written stays in memory here, so the rest of the Agent need not know where it is.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use crate::messages::wire::node::{Content, Event, Output};
use crate::model::ids::AttemptKey;

/// Chunks of output that follow each other are joined up to this size.
const CHUNK_BYTES: usize = 1 << 20;

pub enum Operation {
    Output {
        segment: i64,
        position: u64,
        key: AttemptKey,
        bytes: Vec<u8>,
    },
    /// An event's line. It is left out if some output of the attempt that it names could not be written.
    Line {
        segment: i64,
        line: Vec<u8>,
        needs_output_of: Option<AttemptKey>,
    },
    /// The line of an attempt's end, which is left out likewise, so that no end is on record without its output.
    LastLine {
        segment: i64,
        line: Vec<u8>,
        key: AttemptKey,
    },
    /// Empties a segment. The server has everything, so this also ends a failure.
    Clear(i64),
    Remove(i64),
    Load(Vec<Event>, Box<dyn FnOnce(io::Result<Vec<Event>>) + Send>),
    Sync(mpsc::Sender<io::Result<()>>),
}

/// What the Agent's thread can see of the writer.
#[derive(Default)]
pub struct Status {
    pub failing: AtomicBool,
    pub queued_bytes: AtomicU64,
}

/// The two files of one segment.
pub struct Files {
    events: File,
    output: File,
    events_length: u64,
    /// As of the opening.
    output_length: u64,
}

impl Files {
    pub fn open(folder: &Path, number: i64) -> io::Result<Self> {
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
        Ok(Self { events, output, events_length, output_length })
    }

    /// The bytes of events, and of output.
    pub fn lengths(&self) -> (u64, u64) {
        (self.events_length, self.output_length)
    }

    /// Stops at a line that was torn, or whose output is not all there.
    pub fn read(&self) -> impl Iterator<Item = Event> {
        let events = BufReader::new(&self.events).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        events.take_while(|event| match event {
            Event::Output(Output { content: Content::Filed { position, length, .. }, .. }) => {
                position + length <= self.output_length
            }
            _ => true,
        })
    }
}

pub struct Writer {
    folder: PathBuf,
    files: BTreeMap<i64, Files>,
    /// By segment, the lines that have yet to be written.
    lines: BTreeMap<i64, Vec<u8>>,
    /// By segment and position, the output that could not be written.
    in_memory: BTreeMap<(i64, u64), Vec<u8>>,
    /// The attempts that have such output.
    incomplete: BTreeSet<AttemptKey>,
    status: Arc<Status>,
}

impl Writer {
    pub fn new(folder: PathBuf) -> Self {
        let (files, lines, in_memory, incomplete, status) = Default::default();
        Self { folder, files, lines, in_memory, incomplete, status }
    }

    pub fn adopt(&mut self, segment: i64, files: Files) {
        self.files.insert(segment, files);
    }

    /// The thread ends when the sender is dropped.
    pub fn start(mut self) -> io::Result<(mpsc::Sender<Vec<Operation>>, Arc<Status>)> {
        let ((sender, batches), status) = (mpsc::channel::<Vec<Operation>>(), self.status.clone());
        std::thread::Builder::new().name("journal".into()).spawn(move || {
            for batch in batches {
                for operation in batch {
                    let done = self.carry_out(operation);
                    self.note(done);
                }
                let written = self.write_lines();
                self.note(written);
            }
        })?;
        Ok((sender, status))
    }

    fn carry_out(&mut self, operation: Operation) -> io::Result<()> {
        match operation {
            Operation::Output { segment, position, key, bytes } => {
                let written = self.files_of(segment).and_then(|files| files.output.write_all_at(&bytes, position));
                self.status.queued_bytes.fetch_sub(bytes.len() as u64, Ordering::Relaxed);
                if written.is_err() {
                    self.incomplete.insert(key);
                    self.in_memory.insert((segment, position), bytes);
                }
                written?
            }
            Operation::Line { segment, line, needs_output_of } => {
                if needs_output_of.is_none_or(|key| !self.incomplete.contains(&key)) {
                    self.lines.entry(segment).or_default().extend(line);
                }
            }
            Operation::LastLine { segment, line, key } => {
                if !self.incomplete.remove(&key) {
                    self.lines.entry(segment).or_default().extend(line);
                }
            }
            Operation::Clear(segment) => {
                self.forget(segment);
                let files = self.files_of(segment)?;
                files.events.set_len(0)?;
                files.events_length = 0;
                files.output.set_len(0)?;
                self.status.failing.store(false, Ordering::Relaxed);
            }
            Operation::Remove(segment) => {
                self.forget(segment);
                if self.files.remove(&segment).is_some() {
                    for kind in ["events", "output"] {
                        fs::remove_file(self.folder.join(format!("{segment}.{kind}")))?;
                    }
                }
            }
            Operation::Load(report, done) => done(self.load(report)),
            Operation::Sync(reply) => drop(reply.send(self.sync())),
        }
        Ok(())
    }

    fn files_of(&mut self, segment: i64) -> io::Result<&mut Files> {
        Ok(match self.files.entry(segment) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(new) => new.insert(Files::open(&self.folder, segment)?),
        })
    }

    fn forget(&mut self, segment: i64) {
        self.lines.remove(&segment);
        self.in_memory.retain(|(own, _), _| *own != segment);
    }

    /// Lines that cannot be written are kept for the next try, along with all later ones.
    fn write_lines(&mut self) -> io::Result<()> {
        while let Some((segment, lines)) = self.lines.pop_first() {
            let written = self.files_of(segment).and_then(|files| {
                files.events.write_all_at(&lines, files.events_length)?;
                files.events_length += lines.len() as u64;
                Ok(())
            });
            if written.is_err() {
                self.lines.insert(segment, lines);
                return written;
            }
        }
        Ok(())
    }

    fn note(&self, written: io::Result<()>) {
        if let Err(error) = written
            && !self.status.failing.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(%error, folder = %self.folder.display(), "cannot write the journal; results are kept in memory");
        }
    }

    /// Reads a report's output back in, joining chunks that follow each other.
    fn load(&self, report: Vec<Event>) -> io::Result<Vec<Event>> {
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
        let (segment, position, length) = match content {
            Content::Bytes(bytes) => return Ok(bytes),
            Content::Filed { segment, position, length } => (segment, position, length),
        };
        if let Some(bytes) = self.in_memory.get(&(segment, position)) {
            return Ok(bytes.clone());
        }
        let mut bytes = vec![0; length as usize];
        self.files.get(&segment).ok_or(io::ErrorKind::NotFound)?.output.read_exact_at(&mut bytes, position)?;
        Ok(bytes)
    }

    fn sync(&mut self) -> io::Result<()> {
        let written = self.write_lines();
        for file in self.files.values().flat_map(|files| [&files.events, &files.output]) {
            if file.metadata()?.len() > 0 {
                file.sync_all()?;
            }
        }
        written
    }
}
