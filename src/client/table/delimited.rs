//! A table in text: which delimiter it has, where its header is, and which of its lines are tasks.

use std::collections::HashSet;

use csv::StringRecord;

use super::totals::Totals;
use super::{MAY_BE_COMMENT, Table, is_comment, line_end, trim};
use crate::model::sweep::column_key;
use crate::model::{Invalid, invalid};

const DELIMITERS: [u8; 3] = [b',', b';', b'\t'];
/// The header is looked for in this many lines that are neither empty nor comments.
const HEADER_WITHIN: usize = 20;

/// The keys of the names that the command may mean as columns.
pub type Wanted = HashSet<String>;

pub fn read(text: &str, wanted: &Wanted) -> Result<Table, Invalid> {
    let mut readings = DELIMITERS.map(|delimiter| Reading::of(text, delimiter, Numbering::Lines, wanted));
    let line = |reading: &Reading| reading.header.map(|at| reading.top[at].line);
    readings.sort_by_key(|reading| line(reading).unwrap_or(u32::MAX));
    let rivals = readings.iter().take_while(|one| one.header.is_some() && line(one) == line(&readings[0]));
    let mut tables: Vec<_> = rivals.map(Reading::table).collect();
    tables.sort_by_key(Result::is_err);
    if tables.get(1).is_some_and(Result::is_ok) {
        invalid!("more than one of comma, semicolon and tab could divide its cells; put the cells in quotes");
    }
    // With one column, the delimiter that splits most shows up a row that has more.
    let widest = || readings.iter().max_by_key(|one| one.top.iter().map(|row| row.cells.len()).sum::<usize>());
    tables.into_iter().next().unwrap_or_else(|| widest().unwrap_or(&readings[0]).table())
}

/// How the user counts the table's lines. The two differ below a cell that has several.
#[derive(Clone, Copy)]
pub enum Numbering {
    Lines,
    /// As a spreadsheet does.
    Records,
}

/// The text as one delimiter divides it.
pub struct Reading<'a> {
    text: &'a str,
    delimiter: u8,
    numbering: Numbering,
    wanted: &'a Wanted,
    top: Vec<Row>,
    /// The first of those that has several names, and several cells below it.
    header: Option<usize>,
}

struct Row {
    line: u32,
    cells: StringRecord,
}

impl Row {
    fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(trim).filter(|cell| !cell.is_empty())
    }

    fn start(&self) -> &str {
        self.filled().next().unwrap_or_default()
    }

    /// A lone `#` before other cells may be a value, or the name of a column of numbers.
    fn is_comment(&self) -> bool {
        is_comment(self.start()) && (self.start() != "#" || self.filled().count() == 1)
    }

    fn has_any(&self, keys: &HashSet<String>) -> bool {
        self.filled().any(|cell| keys.contains(&column_key(cell)))
    }

    /// A rule such as `-----`, or a comment in another language's manner.
    fn is_decoration(&self) -> bool {
        let is_rule = |cell: &str| cell.len() >= 3 && cell.chars().all(|c| "-=_".contains(c));
        let is_slashed = self.start().strip_prefix("//").is_some_and(|rest| !rest.contains('/'));
        self.filled().all(is_rule) || is_slashed || self.start().starts_with("% ")
    }

    /// A spreadsheet gives it as many cells as the rows above.
    fn is_footnote(&self) -> bool {
        self.filled().count() == 1 && self.start().split(' ').count() > 2
    }

    /// It has no first cell, and text where the next row has a number.
    fn looks_like_units(&self, next: &Row) -> bool {
        let is_unit = |(own, below): (&str, &str)| !trim(own).is_empty() && !is_number(own) && is_number(below);
        trim(&self.cells[0]).is_empty() && self.cells.iter().zip(&next.cells).any(is_unit)
    }

    /// As where two files were joined. The second may spell its names otherwise, or have them in another order.
    fn repeats_header(&self, keys: &[String]) -> bool {
        let key = |cell: &str| column_key(cell.trim_matches('"'));
        let first = key(self.start());
        if !keys.contains(&first) {
            return false;
        }
        let are_all_names = self.filled().count() == keys.len() && self.filled().all(|cell| keys.contains(&key(cell)));
        are_all_names || (first == keys[0] && !self.filled().any(|cell| cell.contains(char::is_numeric)))
    }
}

fn is_number(cell: &str) -> bool {
    trim(cell).replace(',', ".").parse::<f64>().is_ok_and(f64::is_finite)
}

impl<'a> Reading<'a> {
    pub fn of(text: &'a str, delimiter: u8, numbering: Numbering, wanted: &'a Wanted) -> Self {
        let mut reading = Self { text, delimiter, numbering, wanted, top: Vec::new(), header: None };
        let mut top: Vec<Row> = reading.rows().filter(|row| !row.is_comment()).take(HEADER_WITHIN).collect();
        // numpy writes its header as a comment: `# seed,rate`.
        let last_comment = reading.rows().take_while(Row::is_comment).last();
        if let Some(comment) = last_comment.filter(|comment| comment.filled().count() > 1)
            && !top.iter().any(|row| row.has_any(wanted))
            && top.first().is_some_and(|next| next.cells.len() == comment.cells.len())
        {
            top.insert(0, comment);
        }
        // A header has several names, or one beside an index that has none.
        let has_names = |row: &Row| row.filled().count() > 1 || (row.cells.len() == 2 && row.cells[0].is_empty());
        reading.header = top.windows(2).position(|pair| has_names(&pair[0]) && pair[1].cells.len() > 1);
        Self { top, ..reading }
    }

    pub fn header_line(&self) -> u32 {
        self.top.get(self.header.unwrap_or(0)).map_or(0, |header| header.line)
    }

    pub fn is_empty(&self) -> bool {
        self.top.is_empty()
    }

    pub fn has_wanted_column(&self) -> bool {
        self.top.iter().any(|row| row.has_any(self.wanted))
    }

    /// Those that are not empty.
    fn rows(&self) -> impl Iterator<Item = Row> + use<'a> {
        let (bytes, numbering) = (self.text.as_bytes(), self.numbering);
        let mut reader = csv::ReaderBuilder::new();
        let reader = reader.has_headers(false).flexible(true).delimiter(self.delimiter).from_reader(bytes);
        let (end, mut line, mut counted) = (line_end(bytes), 1, 0);
        // Text in memory, in rows of any length, gives no error.
        let rows = reader.into_records().flatten().zip(1..).map(move |(cells, record)| {
            // A record's offset lies before the empty lines that precede it.
            let offset = cells.position().map_or(0, |position| position.byte() as usize);
            let start = offset + bytes[offset..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
            line += memchr::memchr_iter(end, &bytes[counted..start]).count() as u32;
            counted = start;
            match numbering {
                Numbering::Lines => Row { line, cells },
                Numbering::Records => Row { line: record, cells },
            }
        });
        rows.filter(|row| row.filled().next().is_some())
    }

    /// The parser passes over these faults, and would merge rows or drop the quotes.
    fn check_quotes(&self) -> Result<(), Invalid> {
        let bytes = self.text.as_bytes();
        let is_border = |byte: Option<&u8>| byte.is_none_or(|byte| [self.delimiter, b'\n', b'\r'].contains(byte));
        let mut quotes = memchr::memchr_iter(b'"', bytes).peekable();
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
            invalid!("line {}: {fault}", 1 + memchr::memchr_iter(line_end(bytes), &bytes[..open]).count());
        }
        Ok(())
    }

    pub fn table(&self) -> Result<Table, Invalid> {
        self.check_quotes()?;
        let at = self.header.unwrap_or(0);
        let Some(header) = self.top.get(at) else { return Ok(Table::default()) };
        self.check_header(at)?;
        // A column without a name, such as an index, is left out.
        let named: Vec<usize> = (0..header.cells.len()).filter(|at| !trim(&header.cells[*at]).is_empty()).collect();
        let width = named.last().map_or(0, |last| last + 1);
        let mut table = Table { columns: header.filled().map(String::from).collect(), ..Table::default() };
        if at > 0 {
            table.notes.push(format!("the header is on line {}; what is above it is taken for a title", header.line));
        }
        let keys: Vec<String> = header.filled().map(column_key).collect();
        let (mut totals, mut comments, mut previous_line) = (Totals::default(), Vec::new(), header.line);
        let below = self.rows().skip_while(|row| row.line <= header.line);
        let mut rows = below
            .filter(|row| {
                if row.is_comment() {
                    comments.push(row.line);
                }
                !row.is_comment()
            })
            .peekable();
        while let Some(row) = rows.next() {
            let (line, count, next) = (row.line, row.cells.len(), rows.peek());
            if trim(row.cells.get(named[0]).unwrap_or_default()).starts_with('#') || row.cells[0].starts_with('#') {
                invalid!("line {line}: {MAY_BE_COMMENT}, and for a task put another column first");
            }
            if count < width || row.cells.iter().skip(width).any(|cell| !trim(cell).is_empty()) {
                invalid!("line {line}: it has {count} cells, but the header on line {} names {width}", header.line);
            }
            if row.is_decoration() || (line > previous_line + 1 && row.is_footnote() && named.len() > 1) {
                invalid!("line {line}: it looks like a rule, a comment or a footnote; take it out");
            }
            previous_line = line;
            if row.repeats_header(&keys) {
                invalid!("line {line}: it repeats the header, as where files were joined; take it out");
            }
            if table.rows.is_empty() && next.is_some_and(|next| row.looks_like_units(next)) {
                invalid!("line {line}: it looks like units; take it out, or if it is a task, move it down");
            }
            let cells: Vec<&str> = named.iter().map(|at| trim(&row.cells[*at])).collect();
            if totals.is_total(row.filled(), &cells, &table.rows, next.is_none()) {
                invalid!("line {line}: it looks like a total; take it out, or if it is a task, move it to the top");
            }
            let cells = cells.into_iter().map(str::as_bytes);
            table.push(cells, line).map_err(|cause| Invalid(format!("line {line}: {cause}")))?;
        }
        table.note_comments(&comments);
        Ok(table)
    }

    fn check_header(&self, at: usize) -> Result<(), Invalid> {
        let header @ Row { line, .. } = &self.top[at];
        if let Some(above) = self.top[..at].iter().find(|row| row.filled().count() > 1) {
            invalid!("line {} has several cells, but the next has one; take out any title", above.line);
        }
        if !header.has_any(self.wanted) {
            if let Some(other) = self.top.iter().find(|row| row.has_any(self.wanted)) {
                invalid!(
                    "line {line} looks like the header, but the command's columns are on line {}; \
                     take out any title, and put cells that hold a delimiter in quotes",
                    other.line
                );
            }
            let mut words = header.start().split(['|', ':', ' ']);
            let hides_column = words.any(|word| self.wanted.contains(&column_key(word)));
            if header.filled().count() == 1 && (hides_column || header.start().contains('|')) {
                invalid!("line {line} is one cell, {:?}; divide cells by commas, semicolons or tabs", header.start());
            }
        }
        if header.filled().all(is_number) {
            invalid!("line {line} has only numbers; the table needs a header that names its columns");
        }
        let mut keys = HashSet::new();
        match header.filled().find(|name| !keys.insert(column_key(name))) {
            Some(name) => invalid!("line {line}: two columns are named {name:?}"),
            None => Ok(()),
        }
    }
}
