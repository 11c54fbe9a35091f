//! Files for output that is too large to go through the database: `output/JOB/SEGMENT`.
//!
//! A segment has one writer and only grows. Its bytes are synced before the rows that point at them are committed, so
//! a crash leaves at worst some bytes that nothing points at.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::disk::{sync_names, unless_gone};
use crate::messages::wire::node::{Content, Event};
use crate::model::ids::JobId;

/// Larger chunks go into a segment.
const INLINE_BYTES: usize = 16 << 10;

#[derive(Debug, Clone)]
pub struct Segments {
    folder: PathBuf,
}

impl Segments {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn has_large_output(events: &[Event]) -> bool {
        events.iter().filter_map(Event::output_length).any(|length| length > INLINE_BYTES as u64)
    }

    /// Moves the large chunks among `events` into their jobs' segments of this number, durably.
    pub fn file(&self, segment: i64, events: &mut [Event]) -> io::Result<()> {
        let mut files = HashMap::new();
        for event in events {
            if let Event::Output(output) = event
                && let Content::Bytes(bytes) = &output.content
                && bytes.len() > INLINE_BYTES
            {
                let file = match files.entry(output.key.job) {
                    Entry::Occupied(open) => open.into_mut(),
                    Entry::Vacant(new) => new.insert(self.open_to_append(output.key.job, segment)?),
                };
                let position = file.seek(SeekFrom::End(0))?;
                // A failed write must not keep the room that it took.
                file.write_all(bytes).inspect_err(|_| drop(file.set_len(position)))?;
                output.content = Content::Filed { segment, position, length: bytes.len() as u64 };
            }
        }
        files.values().try_for_each(File::sync_data)
    }

    pub fn read(&self, job: JobId, segment: i64, position: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        File::open(self.path(job, segment))?.read_exact_at(&mut bytes, position)?;
        Ok(bytes)
    }

    pub fn folder_of(&self, job: JobId) -> PathBuf {
        self.folder.join(job.to_string())
    }

    pub fn remove(&self, job: JobId) -> io::Result<()> {
        unless_gone(fs::remove_dir_all(self.folder_of(job)))
    }

    fn open_to_append(&self, job: JobId, segment: i64) -> io::Result<File> {
        let path = self.path(job, segment);
        if !path.exists() {
            fs::create_dir_all(self.folder_of(job))?;
            File::create(&path)?;
            sync_names(self.folder.parent().unwrap_or(&self.folder), &path)?;
        }
        File::options().append(true).open(path)
    }

    pub(super) fn path(&self, job: JobId, segment: i64) -> PathBuf {
        self.folder.join(format!("{job}/{segment:016x}"))
    }
}
