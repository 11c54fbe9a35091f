//! Results on stdout, as tables or JSON, and notes on stderr. Users' text is never allowed to steer the terminal.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, StdoutLock, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::model::state::{Counts, State};
use crate::model::time::{Timestamp, display_zone};

/// A line on stderr. A closed stderr is no reason to fail.
macro_rules! say {
    ($($message:tt)*) => { $crate::cli::output::note(&format!($($message)*)) };
}
pub(crate) use say;

pub fn note(message: &str) {
    let _ = io::stderr().write_all(format!("{}\n", printable(message)).as_bytes());
}

/// Spells out control characters, and those that reorder text.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.into() })
        .collect::<String>()
        .into()
}

pub fn stdout() -> BufWriter<StdoutLock<'static>> {
    BufWriter::with_capacity(64 << 10, io::stdout().lock())
}

pub fn print_line(line: impl Display) -> io::Result<()> {
    io::stdout().write_all(format!("{line}\n").as_bytes())
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    print_line(serde_json::to_string_pretty(value)?)
}

/// Labelled lines. Those with an empty value are left out.
pub fn print_fields(fields: &[(&str, String)]) -> io::Result<()> {
    let mut out = stdout();
    let width = fields.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    for (label, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        writeln!(out, "{label:width$}  {}", printable(value))?;
    }
    out.flush()
}

/// Something that can be a line of a table.
pub trait Row: Serialize {
    const HEADER: &[&str];

    fn cells(&self) -> Vec<String>;
}

/// A table or a JSON array that is printed page by page. Columns widen when a later page needs it.
pub struct Listing {
    out: BufWriter<StdoutLock<'static>>,
    json: bool,
    rows: usize,
    widths: Vec<usize>,
}

impl Listing {
    pub fn new(json: bool) -> Self {
        Self { out: stdout(), json, rows: 0, widths: Vec::new() }
    }

    pub fn page<T: Row>(&mut self, page: &[T]) -> io::Result<()> {
        if self.json {
            return self.json_page(page);
        }
        self.text_page(T::HEADER, page.iter().map(Row::cells).collect())
    }

    pub fn json_page(&mut self, page: &[impl Serialize]) -> io::Result<()> {
        for row in page {
            self.out.write_all(if self.rows == 0 { b"[\n" } else { b",\n" })?;
            serde_json::to_writer(&mut self.out, row)?;
            self.rows += 1;
        }
        self.out.flush()
    }

    pub fn text_page(&mut self, header: &[impl AsRef<str>], page: Vec<Vec<String>>) -> io::Result<()> {
        let header =
            (self.rows == 0 && !page.is_empty()).then(|| header.iter().map(|title| title.as_ref().into()).collect());
        self.rows += page.len();
        let mut lines: Vec<Vec<String>> = header.into_iter().chain(page).collect();
        for line in &mut lines {
            self.widths.resize(line.len(), 0);
            for (cell, width) in line.iter_mut().zip(&mut self.widths) {
                if let Cow::Owned(escaped) = printable(cell) {
                    *cell = escaped;
                }
                *width = cell.width().max(*width);
            }
        }
        for line in lines {
            let mut padding = 0;
            for (cell, width) in line.iter().zip(&self.widths) {
                if !cell.is_empty() {
                    write!(self.out, "{}{cell}", " ".repeat(std::mem::take(&mut padding)))?;
                }
                padding += width - cell.width() + 2;
            }
            self.out.write_all(b"\n")?;
        }
        self.out.flush()
    }

    /// Returns whether a table turned out to have no rows.
    pub fn finish(mut self) -> io::Result<bool> {
        if self.json {
            self.out.write_all(if self.rows == 0 { b"[]\n" } else { b"\n]\n" })?;
        }
        self.out.flush()?;
        Ok(!self.json && self.rows == 0)
    }
}

pub fn print_table<T: Row>(rows: &[T]) -> io::Result<()> {
    Listing::new(false).page(rows)
}

/// A whole listing. An empty table is explained on stderr.
pub fn print_rows<T: Row>(rows: &[T], json: bool, if_empty: &str) -> io::Result<()> {
    let mut listing = Listing::new(json);
    listing.page(rows)?;
    if listing.finish()? {
        note(if_empty);
    }
    Ok(())
}

pub fn local_time(time: Option<Timestamp>) -> String {
    time.map(|time| time.to_jiff().to_zoned_datetime(display_zone()).strftime("%Y-%m-%d %H:%M:%S").to_string())
        .unwrap_or_default()
}

/// From a start to an end, or to now.
pub fn elapsed(started: Option<Timestamp>, finished: Option<Timestamp>) -> String {
    let span = started.map(|started| finished.unwrap_or_else(Timestamp::now).since(started));
    span.map(crate::model::units::format_duration).unwrap_or_default()
}

pub fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as "2 running, 7 succeeded".
pub fn by_state(counts: Counts) -> String {
    let present = State::ALL.iter().filter(|state| counts.of(**state) > 0);
    present.map(|state| format!("{} {state}", counts.of(*state))).collect::<Vec<_>>().join(", ")
}
