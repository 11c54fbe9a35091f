//! The output of several tasks as one text, in which their lines do not run into each other.

use std::collections::BTreeMap;

use crate::messages::wire::client::OutputChunk;
use crate::model::ids::JobId;
use crate::model::spec::Stream;

/// An unfinished line is held back up to this length.
const LONGEST_HELD_LINE: usize = 64 << 10;

#[derive(Default)]
pub struct Lines {
    /// Whether several tasks write at once.
    pub whole: bool,
    prefixes: Option<Prefixes>,
    held: BTreeMap<(JobId, u32, Stream), Vec<u8>>,
}

impl Lines {
    pub fn new(prefixed: bool) -> Self {
        Self { prefixes: prefixed.then(Prefixes::default), ..Self::default() }
    }

    /// What can be shown of these chunks, and of what was held before them.
    pub fn add(&mut self, chunks: &[OutputChunk]) -> Vec<u8> {
        let mut ready = Vec::new();
        for OutputChunk { job, index, stream, data, .. } in chunks {
            let mut text = self.held.remove(&(*job, *index, *stream)).unwrap_or_default();
            text.extend_from_slice(data);
            let unfinished = || text.iter().rev().take_while(|byte| **byte != b'\n').count();
            if let Some(unfinished @ 1..LONGEST_HELD_LINE) = (self.whole && !data.is_empty()).then(unfinished) {
                self.held.insert((*job, *index, *stream), text.split_off(text.len() - unfinished));
            }
            ready.extend(self.prefixed(*job, *index, text));
        }
        ready
    }

    /// One line that is still held.
    pub fn take_rest(&mut self) -> Option<(Stream, Vec<u8>)> {
        let ((job, index, stream), line) = self.held.pop_first()?;
        Some((stream, self.prefixed(job, index, line)))
    }

    fn prefixed(&mut self, job: JobId, index: u32, text: Vec<u8>) -> Vec<u8> {
        self.prefixes.as_mut().map(|prefixes| prefixes.add(job, index, &text)).unwrap_or(text)
    }
}

/// Begins each line with its task.
#[derive(Default)]
struct Prefixes {
    /// Whose line is unfinished.
    open: Option<(JobId, u32)>,
}

impl Prefixes {
    fn add(&mut self, job: JobId, index: u32, text: &[u8]) -> Vec<u8> {
        let mut prefixed = Vec::new();
        for line in text.split_inclusive(|byte| *byte == b'\n') {
            if self.open != Some((job, index)) {
                prefixed.extend(self.open.map(|_| b'\n'));
                prefixed.extend(format!("{job}.{index}: ").bytes());
            }
            prefixed.extend(line);
            self.open = (!line.ends_with(b"\n")).then_some((job, index));
        }
        prefixed
    }
}
