//! How a job uses its sweep's values, and the values with which a task would run wrongly.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::variables::{Mention, code_lines, mentions, shell_references};
use crate::client::table::{Table, is_invisible};
use crate::model::spec::JobSpec;
use crate::model::sweep::{Sweep, cells, code_in, fill};
use crate::model::text::OsText;
use crate::model::{Invalid, invalid};

const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"];
/// In a template, the character at this offset plus a column's number stands for that column. No text has these.
const FIRST_MARK: u32 = 0xf_0000;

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
    unset: Option<(String, bool)>,
}

fn mark(column: usize) -> char {
    char::from_u32(FIRST_MARK + column as u32).unwrap_or_default()
}

fn marked_column(c: char, sweep: &Sweep) -> Option<usize> {
    let column = u32::from(c).checked_sub(FIRST_MARK)? as usize;
    (column < sweep.columns.len().max(1)).then_some(column)
}

/// The column, if the text is nothing but its mark.
fn only_column(text: &str, sweep: &Sweep) -> Option<usize> {
    marked_column(text.parse().ok()?, sweep)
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
        let words: Vec<String> = spec.command_line().map(with_marks).collect();
        let mut texts: Vec<String> = words.iter().cloned().chain(spec.env.iter().map(with_marks)).collect();
        texts.extend(spec.program.script().map(ToString::to_string));
        let lines = || texts.iter().flat_map(|text| code_lines(text));
        let all_mentions = || texts.iter().flat_map(|text| mentions(text));
        let optional = all_mentions().chain(lines().flat_map(shell_references)).filter(Mention::is_optional);
        let optional: BTreeSet<&str> = optional.map(|mention| mention.variable).collect();
        let mut variables = sweep.variable_columns();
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
        // A script's arguments are `$1` and on, and those after a shell's code `$0` and on.
        let code = code_in(&words)
            .find(|code| !code.starts_with('-'))
            .and_then(|code| words.iter().position(|word| word == code));
        let arguments = if spec.program.script().is_some() { Some(0) } else { code.map(|at| at + 1) };
        for (number, word) in words.iter().skip(arguments.unwrap_or(words.len())).enumerate() {
            variables.extend(only_column(word, sweep).map(|column| (number.to_string(), column)));
        }
        variables.retain(|name, _| !optional.contains(&**name));
        let mut conditions = 0;
        for line in lines() {
            uses.add_line(line, &mut variables, &optional, &mut conditions, sweep);
        }
        uses
    }

    /// `variables` gains those to which the line assigns a value. `conditions` counts the `if` and `case` that are open: a
    /// path within one may well be meant for some rows only.
    fn add_line(
        &mut self,
        line: &str,
        variables: &mut BTreeMap<String, usize>,
        optional: &BTreeSet<&str>,
        conditions: &mut u32,
        sweep: &Sweep,
    ) {
        for command in line.split(';') {
            let command = mark_variables(command, variables).replace(['"', '\''], "");
            self.columns.extend(command.chars().filter_map(|c| marked_column(c, sweep)));
            match command.split_whitespace().next() {
                Some("if" | "case") => *conditions += 1,
                Some("fi" | "esac") => *conditions = conditions.saturating_sub(1),
                _ => {}
            }
            if let Some((name, value)) = command.trim().trim_start_matches("export ").split_once('=') {
                match only_column(value, sweep).filter(|_| !optional.contains(name)) {
                    Some(column) => variables.insert(name.into(), column),
                    None => variables.remove(name),
                };
            }
            for word in command.split(|c: char| c.is_whitespace() || "=,:<>()|&".contains(c)) {
                let extension = word.rsplit_once('.').map(|(_, extension)| extension);
                let has_extension = extension.is_some_and(|extension| extension.starts_with(char::is_alphabetic));
                let is_substitution = word.starts_with("s/") && word.trim_end_matches('g').ends_with('/');
                if *conditions == 0 && (word.contains('/') || has_extension) && !is_substitution {
                    self.add_path(word, sweep);
                }
            }
        }
    }

    pub fn has_paths(&self) -> bool {
        !self.path_parts.is_empty()
    }

    /// A variable that will not be set is an error only where a shell would put nothing in its place. Otherwise a program may
    /// do without it, and this gives a warning.
    pub fn check_variables(&self, sweep: &Sweep) -> Result<Option<String>, Invalid> {
        let Some((name, is_relied_on)) = &self.unset else { return Ok(None) };
        let there_is = match sweep.columns.is_empty() {
            true => "a list sets DUNLIN_ITEM".into(),
            false => format!("the columns are {}", sweep.describe_columns()),
        };
        if *is_relied_on {
            invalid!("${name} will not be set: {there_is}; if it is optional, write ${{{name}:-}}");
        }
        Ok(Some(format!("warning: {name} will not be set; {there_is}")))
    }

    pub fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    fn add_path(&mut self, path: &str, sweep: &Sweep) {
        let column_of = |c| marked_column(c, sweep);
        for part in path.split('/') {
            let columns: Vec<usize> = part.chars().filter_map(column_of).collect();
            self.columns.extend(&columns);
            // A value that only adds to a name, as in `run_{tag}` and `{prefix}run`, may well be optional.
            let rest = part.trim_start_matches(|c| column_of(c).is_some());
            if columns.is_empty() || rest.starts_with(char::is_alphanumeric) {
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

    pub fn fault_of(&self, row: &[&[u8]], is_from_file: bool) -> Option<String> {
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

/// Replaces each of these variables by its column's mark, also where the shell cuts a part off, as in `${NAME%.fq}`.
fn mark_variables(line: &str, variables: &BTreeMap<String, usize>) -> String {
    let (mut marked, mut copied) = (String::new(), 0);
    for Mention { variable, before, after } in shell_references(line) {
        let Some(column) = variables.get(variable) else { continue };
        let (start, end) = (before.len(), before.len() + variable.len());
        let (start, end) = match after.find(['}', '$']) {
            _ if before.ends_with('$') => (start - 1, end),
            Some(close) if after.starts_with(['}', '%', '#']) && after[close..].starts_with('}') => {
                (start - 2, end + close + 1)
            }
            _ => continue,
        };
        marked.push_str(&line[copied..start]);
        marked.push(mark(*column));
        copied = end;
    }
    marked + &line[copied..]
}

fn fault_of_cell(cell: &str) -> Option<String> {
    if SPREADSHEET_ERRORS.contains(&cell) {
        return Some(format!("a cell has the spreadsheet's error {cell}"));
    }
    // Other scripts and emoji need such characters, so only those in the midst of ASCII count. French has a no-break space
    // before some punctuation.
    let is_odd = |c: &char| is_invisible(*c) || (c.is_whitespace() && !c.is_ascii());
    let is_stray = |(at, c): &(usize, char)| {
        let neighbours = || [cell[..*at].chars().rfind(|c| !is_odd(c)), cell[*at..].chars().find(|c| !is_odd(c))];
        let is_plain = |next: char| next.is_ascii() && !(c.is_whitespace() && "!?:;".contains(next));
        *c == char::REPLACEMENT_CHARACTER || (is_odd(c) && neighbours().into_iter().flatten().all(is_plain))
    };
    let (_, stray) = cell.char_indices().find(is_stray)?;
    // A file's real name may have any character.
    let fault = format!("{cell:?} has the invisible character U+{:04X}; type the value again", u32::from(stray));
    (!Path::new(cell).exists()).then_some(fault)
}
