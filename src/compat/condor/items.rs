//! The `queue` statement: `queue [COUNT] [NAMES] [in|from|matching [SLICE] ITEMS]`.

use std::path::Path;
use std::process::{Command, Stdio};

use super::description::{Lines, first_word, text_of};
use super::macros::{Macros, value_of};
use crate::compat::job::classad::Value;
use crate::model::limits::TASKS_PER_JOB;
use crate::model::{Invalid, invalid};

pub struct Queue {
    /// For each item.
    pub count: u32,
    pub names: Vec<String>,
    /// Each with its place among all, before any slice.
    pub items: Vec<(usize, String)>,
    pub reads_files: bool,
}

fn is_separator(c: char) -> bool {
    c == ',' || c.is_whitespace()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(is_separator).filter(|word| !word.is_empty())
}

impl Queue {
    /// `lines` may have its items.
    pub fn read(macros: &Macros, text: &str, lines: &mut Lines) -> Result<Self, Invalid> {
        let text = macros.expand(text)?;
        let starts = text
            .char_indices()
            .filter(|(at, c)| !c.is_whitespace() && text[..*at].chars().next_back().is_none_or(char::is_whitespace));
        let keyword_at = |(at, _): (usize, char)| {
            let word = text[at..].split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()?.to_ascii_lowercase();
            ["in", "from", "matching"]
                .into_iter()
                .find(|keyword| *keyword == word)
                .map(|keyword| (&text[..at], keyword, &text[at + keyword.len()..]))
        };
        let (head, keyword, rest) = starts.into_iter().find_map(keyword_at).unwrap_or((&text, "", ""));
        let names_at =
            head.find(|c: char| c.is_alphabetic() || c == '_').filter(|_| !keyword.is_empty()).unwrap_or(head.len());
        let count = match head[..names_at].trim() {
            "" => 1,
            count => match value_of(count) {
                Ok(Value::Int(count @ 0..)) if count as u64 <= TASKS_PER_JOB => count as u32,
                _ => invalid!("queue takes a count up to {TASKS_PER_JOB}, or in, from or matching; not {count:?}"),
            },
        };
        let mut names = Vec::from_iter(words(&head[names_at..]).map(String::from));
        names.extend(names.is_empty().then(|| "Item".into()));
        let items =
            if keyword.is_empty() { vec![(0, String::new())] } else { read_items(keyword, rest.trim(), lines)? };
        let is_listed = rest
            .trim()
            .rsplit_once(']')
            .filter(|_| rest.trim().starts_with('['))
            .map_or(rest, |(_, after)| after)
            .trim()
            .starts_with('(');
        Ok(Self { count, names, items, reads_files: keyword == "matching" || keyword == "from" && !is_listed })
    }

    /// A value for each name. The last takes what is left.
    pub fn values<'a>(&self, item: &'a str) -> Vec<&'a str> {
        let mut rest = item.trim();
        let take = |at| {
            let (own, after) =
                rest.split_at(rest.find(is_separator).filter(|_| at + 1 < self.names.len()).unwrap_or(rest.len()));
            rest = after.trim_start().strip_prefix(',').unwrap_or(after).trim_start();
            own
        };
        (0..self.names.len()).map(take).collect()
    }
}

fn read_items(keyword: &str, mut rest: &str, lines: &mut Lines) -> Result<Vec<(usize, String)>, Invalid> {
    let kind = Some(first_word(rest).0.to_ascii_lowercase())
        .filter(|word| keyword == "matching" && ["files", "dirs", "any"].contains(&&**word));
    rest = rest[kind.as_ref().map_or(0, String::len)..].trim_start();
    let slice = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')).filter(|(slice, _)| slice.contains(':'));
    rest = slice.map_or(rest, |(_, after)| after.trim_start());
    let listed = match rest.strip_prefix('(') {
        Some(inner) if inner.ends_with(')') => vec![inner[..inner.len() - 1].trim().into()],
        Some(first) => {
            let Some(others) = lines.until(|line| line.starts_with(')')) else {
                invalid!("no line that begins with ) ends its items")
            };
            [first.trim().into()].into_iter().chain(others).collect()
        }
        None if rest.is_empty() => invalid!("queue {keyword} lacks its items"),
        None if keyword == "from" => lines_from(rest)?,
        None => vec![rest.into()],
    };
    let mut items: Vec<String> = match keyword {
        "from" => listed.into_iter().filter(|line| !line.is_empty()).collect(),
        _ => listed.iter().flat_map(|line| words(line)).map(Into::into).collect(),
    };
    if keyword == "matching" {
        items = matching(&items, kind.as_deref())?;
    }
    sliced(items, slice.map_or(":", |(slice, _)| slice))
}

/// A file, `-` for stdin, or a command with a `|` after it.
fn lines_from(source: &str) -> Result<Vec<String>, Invalid> {
    let lines = match source.strip_suffix('|').map(super::words::arguments).transpose()?.as_deref() {
        None => Lines::parse(&text_of(Path::new(if source == "-" { "/dev/stdin" } else { source }))?, source, false)?,
        Some([program, arguments @ ..]) => {
            match Command::new(program).args(arguments).stderr(Stdio::inherit()).output() {
                Ok(output) if output.status.success() => Lines::parse(&output.stdout, program, false)?,
                Ok(output) => invalid!("{program} has failed: {}", output.status),
                Err(error) => invalid!("cannot run {program}: {error}"),
            }
        }
        Some([]) => invalid!("there is no command before the |"),
    };
    Ok(lines.map(|(_, line)| line).collect())
}

fn matching(patterns: &[String], kind: Option<&str>) -> Result<Vec<String>, Invalid> {
    let (mut found, mut seen) = (Vec::new(), std::collections::HashSet::new());
    for pattern in patterns {
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let paths =
            glob::glob_with(pattern, options).map_err(|error| Invalid(format!("{pattern}: {}", error.msg)))?.flatten();
        let paths = paths.filter(|path| kind != Some(if path.is_dir() { "files" } else { "dirs" }));
        found.extend(paths.map(|path| path.display().to_string()).filter(|path| seen.insert(path.clone())));
    }
    Ok(found)
}

/// `START:END:STEP`, as in Python.
fn sliced(items: Vec<String>, slice: &str) -> Result<Vec<(usize, String)>, Invalid> {
    let number = |text: &str| (!text.trim().is_empty()).then(|| text.trim().parse::<i64>()).transpose();
    let (count, fields) = (items.len() as i64, slice.split(':').map(number).collect::<Result<Vec<_>, _>>());
    let (start, end, step) = match fields.as_deref() {
        Ok(&[start, end] | &[start, end, None]) => (start, end, 1),
        Ok(&[start, end, Some(step @ 1..)]) => (start, end, step),
        _ => invalid!("[{slice}] is no slice"),
    };
    let place = |at: i64| if at < 0 { count + at } else { at }.clamp(0, count) as usize;
    Ok(items
        .into_iter()
        .enumerate()
        .take(place(end.unwrap_or(count)))
        .skip(place(start.unwrap_or(0)))
        .step_by(step as usize)
        .collect())
}
