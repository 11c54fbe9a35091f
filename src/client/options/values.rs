//! How a job uses its sweep's values, and the values with which a task would run wrongly.

use std::collections::BTreeSet;
use std::path::Path;

use crate::client::table::{Table, is_invisible};
use crate::model::spec::JobSpec;
use crate::model::sweep::{Sweep, cells, fill};
use crate::model::text::OsText;
use crate::model::{Invalid, invalid};

const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"];
/// In a template, the character at this offset plus a column's number stands for that column. No text has these.
const FIRST_MARK: u32 = 0xf_0000;

/// One place where a command or script names `DUNLIN_ITEM` or `DUNLIN_COL_<name>`.
pub struct Mention<'a> {
    pub variable: &'a str,
    before: &'a str,
    after: &'a str,
}

/// Comments do not count.
pub fn mentions(text: &str) -> impl Iterator<Item = Mention<'_>> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    lines.flat_map(|line| {
        line.match_indices("DUNLIN_").filter_map(|(at, _)| {
            let (before, rest) = line.split_at(at);
            let after = rest.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
            let variable = &rest[..rest.len() - after.len()];
            let is_column = variable.strip_prefix("DUNLIN_COL_").is_some_and(|name| !name.is_empty());
            (is_column || variable == "DUNLIN_ITEM").then_some(Mention { variable, before, after })
        })
    })
}

impl Mention<'_> {
    fn is_read_by_shell(&self) -> bool {
        self.before.ends_with('$') || self.before.ends_with("${")
    }

    /// As in `${NAME:-default}` and `[ -n "$NAME" ]`: the script expects that there may be no value.
    fn is_optional(&self) -> bool {
        let has_default =
            self.before.ends_with("${") && self.after.trim_start_matches(':').starts_with(['-', '+', '=']);
        let test = self.before.trim_end_matches(['"', '$', '{']);
        let is_tested = ["[ ", "[ -n ", "[ -z ", "[ -v ", "! -z ", "test -n ", "test -z "]
            .iter()
            .any(|start| test.ends_with(start));
        has_default || is_tested || (!self.is_read_by_shell() && self.after.starts_with('='))
    }
}

/// Columns that make a name in a path by themselves, so that the path is another if they are all empty.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PathPart {
    columns: Vec<usize>,
    /// The whole path, as written.
    path: String,
}

#[derive(Default)]
pub struct Uses {
    columns: BTreeSet<usize>,
    path_parts: BTreeSet<PathPart>,
    /// A variable that the job names and that the sweep will not set, and whether a shell relies on it.
    pub unset: Option<(String, bool)>,
}

fn mark(column: usize) -> char {
    char::from_u32(FIRST_MARK + column as u32).unwrap_or_default()
}

fn marked_column(c: char, sweep: &Sweep) -> Option<usize> {
    let column = u32::from(c).checked_sub(FIRST_MARK)? as usize;
    (column < sweep.columns.len().max(1)).then_some(column)
}

impl Uses {
    pub fn of(spec: &JobSpec, sweep: &Sweep) -> Self {
        let mut uses = Self::default();
        let with_marks = |template: &OsText| {
            OsText(fill(&template.0, |name| sweep.column(name).map(|column| mark(column).to_string()))).to_string()
        };
        for path in spec.path_templates() {
            uses.add_path(&with_marks(path), sweep);
        }
        let mut texts: Vec<String> = spec.command_line().chain(&spec.env).map(with_marks).collect();
        texts.extend(spec.program.script().map(ToString::to_string));
        let all_mentions = || texts.iter().flat_map(|text| mentions(text));
        let optional: BTreeSet<&str> = all_mentions().filter(Mention::is_optional).map(|one| one.variable).collect();
        let variables = sweep.variable_columns();
        for mention in all_mentions() {
            let is_relied_on = mention.is_read_by_shell() && !optional.contains(mention.variable);
            match variables.get(mention.variable) {
                Some(column) => drop(uses.columns.insert(*column)),
                None if is_relied_on || uses.unset.is_none() => {
                    uses.unset = Some((mention.variable.into(), is_relied_on))
                }
                None => {}
            }
        }
        let required = |variable: &str| variables.get(variable).filter(|_| !optional.contains(variable)).copied();
        for line in texts.iter().flat_map(|text| text.lines()).filter(|line| !line.trim_start().starts_with('#')) {
            let line = mark_variables(line, required).replace(['"', '\''], "");
            uses.columns.extend(line.chars().filter_map(|c| marked_column(c, sweep)));
            for word in line.split(|c: char| c.is_whitespace() || "=,:;<>()|&".contains(c)) {
                let extension = word.rsplit_once('.').map(|(_, extension)| extension);
                if word.contains('/') || extension.is_some_and(|extension| extension.starts_with(char::is_alphabetic)) {
                    uses.add_path(word, sweep);
                }
            }
        }
        uses
    }

    pub fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    fn add_path(&mut self, path: &str, sweep: &Sweep) {
        let column_of = |c| marked_column(c, sweep);
        for part in path.split('/') {
            let columns: Vec<usize> = part.chars().filter_map(column_of).collect();
            self.columns.extend(&columns);
            // A value that is joined to a word, as in `run{suffix}`, may well be optional.
            let mut pairs = part.chars().zip(part.chars().skip(1));
            let is_joined = |mark, letter: char| column_of(mark).is_some() && letter.is_alphanumeric();
            if columns.is_empty() || pairs.any(|(one, next)| is_joined(one, next) || is_joined(next, one)) {
                continue;
            }
            let name = |column: usize| format!("{{{}}}", sweep.columns.get(column).map_or("", String::as_str));
            let written = path.chars().take(200).map(|c| column_of(c).map_or(c.to_string(), name));
            self.path_parts.insert(PathPart { columns, path: written.collect() });
        }
    }

    /// `numbers` are those of the table's rows that become tasks, and `rows` has their cells in the sweep's order.
    pub fn check(&self, table: &Table, rows: &[OsText], numbers: impl Iterator<Item = u32>) -> Result<(), Invalid> {
        for number in numbers {
            let row: Vec<&[u8]> = cells(&rows[number as usize - 1]).collect();
            if let Some(fault) = self.fault_of(&row, table.file.is_some()) {
                invalid!("{}: {fault}", table.place_of(number));
            }
        }
        Ok(())
    }

    fn fault_of(&self, row: &[&[u8]], is_from_file: bool) -> Option<String> {
        let is_empty = |column: &usize| row.get(*column).is_some_and(|cell| cell.is_empty());
        if row.iter().any(|cell| cell.is_empty())
            && let Some(PathPart { path, .. }) = self.path_parts.iter().find(|part| part.columns.iter().all(is_empty))
        {
            return Some(format!("an empty cell would make another path of {path}; fill it in, or take the row out"));
        }
        // A job that names no column may read any of them.
        let is_used = |column: &usize| is_from_file && (self.is_empty() || self.columns.contains(column));
        (0..row.len()).filter(is_used).find_map(|column| fault_of_cell(str::from_utf8(row[column]).ok()?))
    }
}

/// Replaces each `$NAME` and `${NAME}` that `column_of` knows by its column's mark.
fn mark_variables(line: &str, column_of: impl Fn(&str) -> Option<usize>) -> String {
    let (mut marked, mut copied) = (String::new(), 0);
    for Mention { variable, before, after } in mentions(line) {
        let (start, end) = (before.len(), before.len() + variable.len());
        let span = match column_of(variable) {
            Some(column) if before.ends_with('$') => Some((start - 1, end, column)),
            Some(column) if before.ends_with("${") && after.starts_with('}') => Some((start - 2, end + 1, column)),
            _ => None,
        };
        if let Some((start, end, column)) = span {
            marked.push_str(&line[copied..start]);
            marked.push(mark(column));
            copied = end;
        }
    }
    marked + &line[copied..]
}

fn fault_of_cell(cell: &str) -> Option<String> {
    if SPREADSHEET_ERRORS.contains(&cell) {
        return Some(format!("a cell has the spreadsheet's error {cell}"));
    }
    // Other scripts and emoji need such characters, so only those in the midst of ASCII count.
    let is_stray = |(at, c): &(usize, char)| {
        let neighbours =
            || [cell[..*at].chars().next_back(), cell[at + c.len_utf8()..].chars().next()].into_iter().flatten();
        if is_invisible(*c) || *c == char::REPLACEMENT_CHARACTER {
            neighbours().all(|c| c.is_ascii())
        } else {
            c.is_whitespace() && !c.is_ascii() && neighbours().all(|c| c.is_ascii_alphanumeric())
        }
    };
    let (_, stray) = cell.char_indices().find(is_stray)?;
    // A file's real name may have any character.
    let fault = format!("{cell:?} has the invisible character U+{:04X}; type the value again", u32::from(stray));
    (!Path::new(cell).exists()).then_some(fault)
}
