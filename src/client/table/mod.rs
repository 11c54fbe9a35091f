//! A sweep's list or table, as people save it. What could be read in two ways is refused, with its line.

mod delimited;
mod totals;
mod workbook;

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use crate::model::sweep::column_key;
use crate::model::text::{OsText, read_as_utf8};
use crate::model::{Invalid, invalid, limits};

#[derive(Clone, Default)]
pub struct Table {
    /// Empty for a list.
    pub columns: Vec<String>,
    pub rows: Vec<OsText>,
    /// The file, as the user named it. None for values that a program has given.
    pub file: Option<String>,
    /// Each row's line in that file.
    lines: Vec<u32>,
    /// What the user should know about how the file was read.
    pub notes: Vec<String>,
}

impl Table {
    /// `-` is stdin.
    pub fn of_lines(path: &Path) -> Result<Self, Invalid> {
        with_contents(path, |bytes| {
            if workbook::is_workbook(bytes) {
                invalid!("it is a workbook; read it with --each-row");
            }
            let (mut table, mut comments) = (Self::default(), Vec::new());
            let end = line_end(bytes);
            for (line, number) in bytes.split(|byte| *byte == end).zip(1..) {
                for item in line.split(|byte| *byte == b'\r').map(trim_item).filter(|item| !item.is_empty()) {
                    if item.starts_with(b"#") && is_comment(&String::from_utf8_lossy(item)) {
                        comments.push(number);
                    } else if item.starts_with(b"#") {
                        invalid!("line {number}: {MAY_BE_COMMENT}, or write ./ before a file's name");
                    } else {
                        table.push([item], number).map_err(|cause| Invalid(format!("line {number}: {cause}")))?;
                    }
                }
            }
            table.note_comments(&comments);
            Ok(table)
        })
    }

    /// `wanted` are the names that the command may mean as columns.
    pub fn of_rows(path: &Path, wanted: &[String]) -> Result<Self, Invalid> {
        let wanted = wanted.iter().map(|name| column_key(name)).filter(|key| !key.is_empty()).collect();
        with_contents(path, |bytes| {
            if workbook::is_workbook(bytes) {
                return workbook::read(bytes, &wanted);
            }
            let text = str::from_utf8(bytes).map_err(|error| {
                let end = line_end(bytes);
                let line = 1 + memchr::memchr_iter(end, &bytes[..error.valid_up_to()]).count();
                Invalid(format!("line {line} is not UTF-8; save the table as CSV UTF-8, or as .xlsx"))
            })?;
            delimited::read(text, &wanted)
        })
    }

    /// With no columns, each row is one item.
    pub fn of_values(columns: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) -> Result<Self, Invalid> {
        let mut keys = HashSet::new();
        if let Some(name) = columns.iter().find(|name| name.trim().is_empty() || !keys.insert(column_key(name))) {
            invalid!("the column {name:?} needs a name of its own");
        }
        let mut table = Self { columns, ..Self::default() };
        for (row, number) in rows.into_iter().zip(1..) {
            if row.iter().any(|cell| cell.contains('\0')) {
                invalid!("row {number} has a NUL byte");
            }
            let cells = row.iter().map(String::as_bytes);
            table.push(cells, number).map_err(|cause| Invalid(format!("row {number}: {cause}")))?;
        }
        if table.rows.is_empty() {
            invalid!("there are no rows, so there is nothing to run");
        }
        Ok(table)
    }

    /// Where the user finds a row, for a message. Rows count from 1.
    pub fn place_of(&self, row: u32) -> String {
        match &self.file {
            Some(file) => format!("{file}: line {} (row {row})", self.lines[row as usize - 1]),
            None => format!("row {row}"),
        }
    }

    fn push<'a>(&mut self, cells: impl IntoIterator<Item = &'a [u8]>, line: u32) -> Result<(), Invalid> {
        let row: Vec<u8> = cells.into_iter().flat_map(|cell| cell.iter().copied().chain([0])).collect();
        if row.len() > limits::ROW_BYTES {
            invalid!("a row may have {} KiB at most", limits::ROW_BYTES >> 10);
        }
        if self.rows.len() == limits::SWEEP_ROWS {
            invalid!("a sweep may have {} rows at most", limits::SWEEP_ROWS);
        }
        self.rows.push(OsText(row));
        self.lines.push(line);
        Ok(())
    }

    fn note_comments(&mut self, lines: &[u32]) {
        match lines {
            [] => {}
            [line] => self.notes.push(format!("line {line} is a comment, and makes no task")),
            [line, more @ ..] => {
                self.notes.push(format!("line {line} and {} more are comments, and make no tasks", more.len()))
            }
        }
    }
}

/// For `#lung`, which may be a row that is commented out, and `#1`, which may be a sample's name.
const MAY_BE_COMMENT: &str =
    "it begins with #, so it may be a comment or a task; for a comment, put a space after the #";

/// Whether a line that begins so is a comment beyond doubt. QIIME 2 has its own below a table's header.
fn is_comment(start: &str) -> bool {
    start.strip_prefix('#').is_some_and(|rest| {
        rest.is_empty() || rest.starts_with(char::is_whitespace) || rest.starts_with('#') || rest.starts_with("q2:")
    })
}

/// Characters that take no room on the screen, such as byte-order marks, soft hyphens and marks of direction.
pub fn is_invisible(c: char) -> bool {
    let is_format = matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}');
    is_format || (c.is_control() && !c.is_whitespace())
}

pub(super) fn trim(cell: &str) -> &str {
    // An escape begins a colour code, which must stay whole to be refused.
    cell.trim_matches(|c: char| c.is_whitespace() || (is_invisible(c) && c != '\x1b'))
}

/// A list often comes from `find`, and a file's real name is kept as it is.
fn trim_item(line: &[u8]) -> &[u8] {
    let line = line.trim_ascii();
    match str::from_utf8(line) {
        Ok(text) if trim(text).len() < text.len() && !Path::new(text).exists() => trim(text).as_bytes(),
        _ => line,
    }
}

/// A file from an old Mac has only carriage returns.
fn line_end(bytes: &[u8]) -> u8 {
    if bytes.contains(&b'\n') { b'\n' } else { b'\r' }
}

fn with_contents(path: &Path, parse: impl FnOnce(&[u8]) -> Result<Table, Invalid>) -> Result<Table, Invalid> {
    let is_stdin = path == Path::new("-");
    let file = if is_stdin { Path::new("stdin") } else { path }.display();
    let read = || {
        let source: Box<dyn Read> =
            if is_stdin { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
        read_as_utf8(source, limits::SWEEP_BYTES + 1)
    };
    let table = read().map_err(|error| Invalid(error.to_string())).and_then(|bytes| {
        if bytes.len() as u64 > limits::SWEEP_BYTES {
            invalid!("it is over the limit of {} MiB", limits::SWEEP_BYTES >> 20);
        }
        if bytes.contains(&0) && !workbook::is_workbook(&bytes) {
            invalid!("it has NUL bytes, as .xls does, and UTF-16 without its mark; save it as UTF-8 text or .xlsx");
        }
        let table = parse(&bytes)?;
        if table.rows.is_empty() {
            invalid!("it has no rows, so there is nothing to run");
        }
        Ok(Table { file: Some(file.to_string()), ..table })
    });
    table.map_err(|cause| Invalid(format!("{file}: {cause}")))
}
