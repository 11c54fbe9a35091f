//! A sweep's list or table, as people save it. What could be read in two ways is refused, with its line.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use csv::StringRecord;

use crate::model::sweep::column_key;
use crate::model::text::OsText;
use crate::model::{Invalid, invalid, limits};

const DELIMITERS: [u8; 3] = [b',', b';', b'\t'];
/// The header is looked for in this many lines that are not empty.
const HEADER_WITHIN: usize = 20;
const TOTALS: [&str; 4] = ["total", "total_", "totals", "grand_total"];

#[derive(Clone, Default)]
pub struct Table {
    /// Empty for a list.
    pub columns: Vec<String>,
    pub rows: Vec<OsText>,
    /// The header's line, if text above it was left out.
    pub title_until: Option<usize>,
}

impl Table {
    /// `-` is stdin.
    pub fn of_lines(path: &Path) -> Result<Self, Invalid> {
        with_contents(path, |bytes| {
            let mut table = Self::default();
            for (at, line) in bytes.split(|byte| *byte == b'\n').enumerate() {
                for item in line.split(|byte| *byte == b'\r').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty()) {
                    table.push([item]).map_err(|cause| Invalid(format!("line {}: {cause}", at + 1)))?;
                }
            }
            Ok(table)
        })
    }

    /// `wanted` are the names that the command may mean as columns.
    pub fn of_rows(path: &Path, wanted: &[String]) -> Result<Self, Invalid> {
        with_contents(path, |bytes| {
            let text = str::from_utf8(bytes).map_err(|error| {
                let line = line_at(bytes, error.valid_up_to());
                Invalid(format!("line {line} is not UTF-8; save the table as CSV UTF-8"))
            })?;
            let wanted = wanted.iter().map(|name| column_key(name)).filter(|key| !key.is_empty()).collect();
            let mut readings = DELIMITERS.map(|delimiter| Reading::of(text, delimiter));
            readings.sort_by_key(|reading| reading.header.map_or(usize::MAX, |at| reading.line(&reading.top[at])));
            let line = |reading: &Reading| reading.header.map(|at| reading.line(&reading.top[at]));
            let rivals = readings.iter().take_while(|one| one.header.is_some() && line(one) == line(&readings[0]));
            let mut tables: Vec<_> = rivals.map(|reading| reading.table(&wanted)).collect();
            tables.sort_by_key(Result::is_err);
            if tables.get(1).is_some_and(Result::is_ok) {
                invalid!("more than one of comma, semicolon and tab could divide its cells; put the cells in quotes");
            }
            // With one column, the delimiter that splits most shows up a row that has more.
            let widest = || readings.iter().max_by_key(|one| one.top.iter().map(StringRecord::len).sum::<usize>());
            tables.into_iter().next().unwrap_or_else(|| widest().unwrap_or(&readings[0]).table(&wanted))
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
            table.push(row.iter().map(String::as_bytes)).map_err(|cause| Invalid(format!("row {number}: {cause}")))?;
        }
        if table.rows.is_empty() {
            invalid!("there are no rows, so there is nothing to run");
        }
        Ok(table)
    }

    fn push<'a>(&mut self, cells: impl IntoIterator<Item = &'a [u8]>) -> Result<(), Invalid> {
        let row: Vec<u8> = cells.into_iter().flat_map(|cell| cell.iter().copied().chain([0])).collect();
        if row.len() > limits::ROW_BYTES {
            invalid!("a row may have {} KiB at most", limits::ROW_BYTES >> 10);
        }
        if self.rows.len() == limits::SWEEP_ROWS {
            invalid!("a sweep may have {} rows at most", limits::SWEEP_ROWS);
        }
        self.rows.push(OsText(row));
        Ok(())
    }
}

fn with_contents(path: &Path, parse: impl FnOnce(&[u8]) -> Result<Table, Invalid>) -> Result<Table, Invalid> {
    let is_stdin = path == Path::new("-");
    let read = || {
        let source: Box<dyn Read> =
            if is_stdin { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(limits::SWEEP_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
    };
    let table = read().map_err(|error| Invalid(error.to_string())).and_then(|bytes| {
        if bytes.len() as u64 > limits::SWEEP_BYTES {
            invalid!("it is over the limit of {} MiB", limits::SWEEP_BYTES >> 20);
        }
        if bytes.contains(&0) {
            invalid!("it has NUL bytes, as UTF-16 and workbooks do; save it as UTF-8 text");
        }
        let table = parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))?;
        if table.rows.is_empty() {
            invalid!("it has no rows, so there is nothing to run");
        }
        Ok(table)
    });
    table.map_err(|cause| Invalid(format!("{}: {cause}", if is_stdin { Path::new("stdin") } else { path }.display())))
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    let end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
    // A record's offset lies before the empty lines that precede it.
    let blank = bytes.iter().skip(offset).take_while(|byte| b"\r\n".contains(byte)).count();
    1 + bytes.iter().take(offset + blank).filter(|byte| **byte == end).count()
}

/// The text as one delimiter divides it.
struct Reading<'a> {
    text: &'a str,
    delimiter: u8,
    top: Vec<StringRecord>,
    /// The first of those that has several names, and several cells below it.
    header: Option<usize>,
}

fn filled(record: &StringRecord) -> impl Iterator<Item = &str> {
    record.iter().map(str::trim).filter(|cell| !cell.is_empty())
}

fn is_number(cell: &str) -> bool {
    cell.trim().replace(',', ".").parse::<f64>().is_ok_and(f64::is_finite)
}

/// It has no first cell, and text where the next row has a number.
fn looks_like_units(row: &StringRecord, next: &StringRecord) -> bool {
    let is_unit = |(own, below): (&str, &str)| !own.trim().is_empty() && !is_number(own) && is_number(below);
    row[0].trim().is_empty() && row.iter().zip(next).any(is_unit)
}

impl<'a> Reading<'a> {
    fn of(text: &'a str, delimiter: u8) -> Self {
        let mut reading = Self { text, delimiter, top: Vec::new(), header: None };
        reading.top = reading.records().take(HEADER_WITHIN).collect();
        // Or one, beside an index that has none.
        let has_names =
            |record: &StringRecord| filled(record).count() > 1 || (record.len() == 2 && record[0].is_empty());
        reading.header = reading.top.windows(2).position(|pair| has_names(&pair[0]) && pair[1].len() > 1);
        reading
    }

    fn records(&self) -> impl Iterator<Item = StringRecord> {
        let mut reader = csv::ReaderBuilder::new();
        let reader =
            reader.has_headers(false).flexible(true).delimiter(self.delimiter).from_reader(self.text.as_bytes());
        // Text in memory, in rows of any length, gives no error.
        reader.into_records().flatten().filter(|record| filled(record).next().is_some())
    }

    /// The parser passes over these faults, and would merge rows or drop the quotes.
    fn check_quotes(&self) -> Result<(), Invalid> {
        let bytes = self.text.as_bytes();
        let is_border = |byte: Option<&u8>| byte.is_none_or(|byte| [self.delimiter, b'\n', b'\r'].contains(byte));
        let mut quotes = (0..bytes.len()).filter(|at| bytes[*at] == b'"').peekable();
        while let Some(open) = quotes.next() {
            if !is_border(bytes[..open].iter().rfind(|byte| **byte != b' ')) {
                continue;
            }
            let mut close = quotes.next();
            while quotes.next_if(|next| close == Some(next - 1)).is_some() {
                close = quotes.next();
            }
            let fault = match close {
                _ if bytes[..open].ends_with(b" ") => "a space stands before a quote; take it out",
                Some(close) if is_border(bytes[close + 1..].iter().find(|byte| **byte != b' ')) => continue,
                _ => "a quote is not closed at the end of its cell",
            };
            invalid!("line {}: {fault}", line_at(bytes, open));
        }
        Ok(())
    }

    fn line(&self, record: &StringRecord) -> usize {
        line_at(self.text.as_bytes(), record.position().map_or(0, |position| position.byte() as usize))
    }

    fn table(&self, wanted: &HashSet<String>) -> Result<Table, Invalid> {
        self.check_quotes()?;
        let at = self.header.unwrap_or(0);
        let Some(header) = self.top.get(at) else { return Ok(Table::default()) };
        let header_line = self.line(header);
        self.check_header(at, wanted)?;
        // One without a name, such as an index, is left out.
        let named: Vec<usize> = (0..header.len()).filter(|at| !header[*at].trim().is_empty()).collect();
        let width = named.last().map_or(0, |last| last + 1);
        let columns = filled(header).map(String::from).collect();
        let mut table = Table { columns, rows: Vec::new(), title_until: (at > 0).then_some(header_line) };
        let mut records = self.records().skip(at + 1).enumerate().peekable();
        while let Some((number, record)) = records.next() {
            let next = records.peek().map(|(_, next)| next);
            let fault = if record.len() < width || record.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
                Some(format!("it has {} cells, but the header on line {header_line} names {width}", record.len()))
            } else if filled(&record).eq(filled(header)) {
                Some("it repeats the header".into())
            } else if number == 0 && next.is_some_and(|next| looks_like_units(&record, next)) {
                Some("it looks like units; take it out, or if it is a task, move it down".into())
            } else if number > 0 && next.is_none() && TOTALS.contains(&&*column_key(record[0].trim())) {
                Some("it looks like a total; take it out, or if it is a task, move it up".into())
            } else {
                table.push(named.iter().map(|at| record[*at].trim().as_bytes())).err().map(|cause| cause.0)
            };
            if let Some(fault) = fault {
                invalid!("line {}: {fault}", self.line(&record));
            }
        }
        Ok(table)
    }

    fn check_header(&self, at: usize, wanted: &HashSet<String>) -> Result<(), Invalid> {
        let (header, line) = (&self.top[at], self.line(&self.top[at]));
        if let Some(above) = self.top[..at].iter().find(|record| filled(record).count() > 1) {
            invalid!("line {} has several cells, but the next has one; take out any title", self.line(above));
        }
        let has_wanted = |record: &&StringRecord| filled(record).any(|cell| wanted.contains(&column_key(cell)));
        if !has_wanted(&header)
            && let Some(other) = self.top.iter().find(has_wanted)
        {
            invalid!(
                "line {line} looks like the header, but the command's columns are on line {}; \
                 take out any title, and put cells that hold a delimiter in quotes",
                self.line(other)
            );
        }
        if filled(header).all(is_number) {
            invalid!("line {line} has only numbers; the table needs a header that names its columns");
        }
        let mut keys = HashSet::new();
        match filled(header).find(|name| !keys.insert(column_key(name))) {
            Some(name) => invalid!("line {line}: two columns are named {name:?}"),
            None => Ok(()),
        }
    }
}
