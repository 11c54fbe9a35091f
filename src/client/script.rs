//! A job script as it is submitted: cleaned of what editors add, with its option lines found.

use std::path::Path;

use crate::model::limits::SUBMIT_BYTES;
use crate::model::text::read_as_utf8;
use crate::model::{Invalid, invalid};

/// How each scheduler's option lines begin.
const PREFIXES: [(&str, Scheduler); 11] = [
    ("DUNLIN", Scheduler::Dunlin),
    ("SBATCH", Scheduler::Other("Slurm")),
    ("PBS", Scheduler::Other("PBS")),
    ("$", Scheduler::Other("Grid Engine")),
    ("BSUB", Scheduler::Other("LSF")),
    ("OAR", Scheduler::Other("OAR")),
    ("COBALT", Scheduler::Other("Cobalt")),
    ("MSUB", Scheduler::Other("Moab")),
    ("PJM", Scheduler::Other("Fujitsu TCS")),
    ("HQ", Scheduler::Other("HyperQueue")),
    ("FLUX:", Scheduler::Other("Flux")),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheduler {
    Dunlin,
    Other(&'static str),
}

pub struct Script {
    pub text: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Directive<'a> {
    pub line: usize,
    pub scheduler: Scheduler,
    pub options: &'a [u8],
    /// It stands before the first command, with its prefix right after the `#`. No scheduler reads any other.
    pub effective: bool,
}

impl Script {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        match std::fs::File::open(path).and_then(|file| read_as_utf8(file, SUBMIT_BYTES as u64 + 1)) {
            Ok(text) => Self::clean(text, path),
            Err(error) => {
                invalid!("cannot read the script {}: {error}; to run a command, put -- before it", path.display())
            }
        }
    }

    pub fn clean(mut text: Vec<u8>, path: &Path) -> Result<Self, Invalid> {
        let path = path.display();
        let (length, mark) = (text.len(), "\u{feff}".as_bytes());
        if text.starts_with(mark) {
            text.drain(..mark.len());
        }
        let is_binary = text.contains(&0);
        if is_binary && !text.starts_with(b"#!") {
            invalid!("{path} is not a text file; to run it as a program, put -- before it");
        }
        if length > SUBMIT_BYTES {
            invalid!("the script {path} is over the limit of {} MiB", SUBMIT_BYTES >> 20);
        }
        // A script with a binary payload must reach the node unchanged.
        Ok(Self { text: if is_binary || !text.contains(&b'\r') { text } else { with_plain_line_ends(&text) } })
    }

    /// Each with its number, and whether it stands before the first command.
    fn lines(&self) -> impl Iterator<Item = (&[u8], usize, bool)> {
        let (mut in_header, mut start) = (true, 0);
        memchr::memchr_iter(b'\n', &self.text).chain([self.text.len()]).zip(1..).map(move |(end, line)| {
            let text = trim(&self.text[std::mem::replace(&mut start, end + 1)..end]);
            in_header &= text.is_empty() || text.starts_with(b"#");
            (text, line, in_header)
        })
    }

    /// For a scheduler whose users choose how their option lines begin.
    pub fn lines_with(&self, prefix: &str) -> Vec<Directive<'_>> {
        let directive = |(text, line, effective)| {
            let options = <[u8]>::strip_prefix(text, prefix.as_bytes())?;
            // `#$HOME/run` is a command that has been commented out.
            let is_apart = !options.first().is_some_and(|next| next.is_ascii_alphanumeric() || b"({_".contains(next));
            is_apart.then_some(Directive { line, scheduler: Scheduler::Other(""), options, effective })
        };
        self.lines().filter_map(directive).collect()
    }

    pub fn directives(&self) -> impl Iterator<Item = Directive<'_>> {
        self.lines().filter_map(|(text, line, in_header)| {
            let comment = text.strip_prefix(b"#")?;
            let spaced = comment.first().is_some_and(u8::is_ascii_whitespace);
            PREFIXES.iter().find_map(|&(prefix, scheduler)| {
                let (word, options) = comment.trim_ascii_start().split_at_checked(prefix.len())?;
                // A line that is plainly ours is read whatever follows, so that a mistake in it gets a message.
                let is_ours = matches!(prefix, "DUNLIN" | "SBATCH") && !spaced && word == prefix.as_bytes();
                let has_options = word.eq_ignore_ascii_case(prefix.as_bytes())
                    && String::from_utf8_lossy(options).trim_start().starts_with(['-', '–', '—']);
                let counts = is_ours || (has_options && (!spaced || scheduler == Scheduler::Dunlin));
                counts.then_some(Directive { line, scheduler, options, effective: in_header && !spaced })
            })
        })
    }
}

impl Directive<'_> {
    /// Its options, with the no-break spaces of a web page made plain.
    pub fn text(&self) -> Vec<u8> {
        str::from_utf8(self.options).map_or(self.options.into(), |text| text.replace(char::is_whitespace, " ").into())
    }
}

/// Of a web page's no-break spaces and invisible characters too. Most lines need no decoding for that.
fn trim(line: &[u8]) -> &[u8] {
    match line.trim_ascii() {
        line @ [b'!'..=b'~', .., b'!'..=b'~'] => line,
        line => str::from_utf8(line).map_or(line, |line| super::table::trim(line).as_bytes()),
    }
}

fn with_plain_line_ends(text: &[u8]) -> Vec<u8> {
    if !text.contains(&b'\n') {
        return text.iter().map(|byte| if *byte == b'\r' { b'\n' } else { *byte }).collect();
    }
    let lines = text.split(|byte| *byte == b'\n').map(|mut line| {
        while let Some(shorter) = line.strip_suffix(b"\r") {
            line = shorter;
        }
        line
    });
    lines.collect::<Vec<_>>().join(&b'\n')
}
