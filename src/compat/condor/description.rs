//! The statements of a submit file.

use std::path::Path;
use std::rc::Rc;

use super::items::Queue;
use super::macros::{Macros, truth};
use crate::client::script::Script;
use crate::compat::job::task_override::{JOB_MARK, RETRY_MARK};
use crate::model::{Invalid, invalid};

const DEEPEST_INCLUDE: usize = 8;
const MOST_INCLUDES: usize = 1000;

/// A file's lines, less blank ones and comments, with those joined that go on after a backslash. Each has its `FILE:LINE`.
pub struct Lines(std::vec::IntoIter<(Rc<str>, String)>);

pub fn text_of(path: &Path) -> Result<Vec<u8>, Invalid> {
    path.metadata().map_err(|error| Invalid(format!("cannot read {}: {error}", path.display())))?;
    Ok(Script::read(path)?.text)
}

impl Lines {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        Self::of(&text_of(path)?, &path.display().to_string())
    }

    pub fn of(text: &[u8], name: &str) -> Result<Self, Invalid> {
        Self::parse(text, name, true)
    }

    pub fn parse(text: &[u8], name: &str, has_comments: bool) -> Result<Self, Invalid> {
        let (mut lines, mut goes_on) = (Vec::<(Rc<str>, String)>::new(), false);
        for (line, number) in text.split(|byte| *byte == b'\n').zip(1..) {
            if has_comments && String::from_utf8_lossy(line).trim_start().starts_with('#') {
                continue;
            }
            let line = str::from_utf8(line)
                .ok()
                .filter(|line| !["\0", JOB_MARK, RETRY_MARK].iter().any(|mark| line.contains(mark)));
            let Some(line) = line.map(|line| line.replace('\u{a0}', " ")) else {
                invalid!("{name}:{number}: this is not text in UTF-8")
            };
            let (line, ends_open) = line.trim().strip_suffix('\\').map_or((line.trim(), false), |start| (start, true));
            match lines.last_mut().filter(|_| goes_on) {
                Some((_, last)) => last.push_str(line),
                None if line.is_empty() && !ends_open => {}
                None => lines.push((format!("{name}:{number}").into(), line.into())),
            }
            goes_on = ends_open;
        }
        Ok(Self(lines.into_iter()))
    }

    /// Up to the first for which `is_end` holds, which is dropped.
    pub fn until(&mut self, is_end: impl Fn(&str) -> bool) -> Option<Vec<String>> {
        let count = self.0.as_slice().iter().position(|(_, line)| is_end(line))?;
        let mut lines = Vec::from_iter(self.take(count + 1).map(|(_, line)| line));
        lines.pop().map(|_| lines)
    }
}

impl Iterator for Lines {
    type Item = (Rc<str>, String);

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}

/// The first word, and the rest.
pub fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text
        .trim()
        .split_at(text.trim().find(|c: char| c.is_whitespace() || "=:(".contains(c)).unwrap_or(text.trim().len()));
    (word, rest.trim_start())
}

pub struct Reader<'a> {
    pub macros: Macros,
    /// Statements that come right before each `queue`.
    pub appended: Vec<(Rc<str>, String)>,
    pub on_queue: &'a mut dyn FnMut(&mut Macros, Queue) -> Result<(), Invalid>,
    pub includes: usize,
}

/// Of each `if` that is open.
struct Branch {
    origin: Rc<str>,
    is_taken: bool,
    has_been_taken: bool,
}

impl Reader<'_> {
    pub fn read(&mut self, mut lines: Lines, depth: usize) -> Result<(), Invalid> {
        let (mut branches, mut skipped) = (Vec::<Branch>::new(), 0);
        while let Some((origin, line)) = lines.next() {
            let ((word, rest), at) = (first_word(&line), |cause| Invalid(format!("{origin}: {cause}")));
            let keyword = if rest.starts_with('=') { String::new() } else { word.to_ascii_lowercase() };
            let mut branch = match &*keyword {
                "if" => Branch { origin: origin.clone(), is_taken: true, has_been_taken: skipped > 0 },
                "elif" | "else" | "endif" => branches.pop().ok_or_else(|| at(Invalid(format!("{word} has no if"))))?,
                _ if skipped > 0 => continue,
                _ => {
                    self.statement(&origin, &line, &mut lines, depth)?;
                    continue;
                }
            };
            skipped -= usize::from(!branch.is_taken);
            if keyword != "endif" {
                branch.is_taken = !branch.has_been_taken && (keyword == "else" || self.holds(rest).map_err(at)?);
                branch.has_been_taken |= branch.is_taken;
                skipped += usize::from(!branch.is_taken);
                branches.push(branch);
            }
        }
        branches.last().map_or(Ok(()), |open| Err(Invalid(format!("{}: this if has no endif", open.origin))))
    }

    fn holds(&self, condition: &str) -> Result<bool, Invalid> {
        let text = self.macros.expand(condition)?;
        let (is_negated, plain) = text.trim().strip_prefix('!').map_or((false, text.trim()), |rest| (true, rest));
        match first_word(plain) {
            (word, name) if word.eq_ignore_ascii_case("defined") => {
                Ok(self.macros.raw(name).is_some_and(|own| !own.is_empty()) != is_negated)
            }
            ("", "") => Ok(is_negated),
            (word, _) if word.eq_ignore_ascii_case("version") => invalid!("if version is not supported by dunlin"),
            _ => truth(text.trim()),
        }
    }

    pub fn statement(&mut self, origin: &Rc<str>, line: &str, lines: &mut Lines, depth: usize) -> Result<(), Invalid> {
        let ((word, rest), at) = (first_word(line), |cause| Invalid(format!("{origin}: {cause}")));
        let name = word.trim_end_matches('@');
        let is_name =
            name.strip_prefix('+').unwrap_or(name).chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        let end_tag = rest
            .strip_prefix("@=")
            .or(rest.strip_prefix('=').filter(|_| name != word))
            .map(|tag| format!("@{}", tag.trim()));
        match (&*word.to_ascii_lowercase(), rest.split_at_checked(1), end_tag) {
            (.., Some(tag)) if is_name => {
                let text = lines
                    .until(|line| line == tag)
                    .ok_or_else(|| at(Invalid(format!("there is no {tag} to end this"))))?;
                self.macros.define(name, &text.join("\n"), origin.clone()).map_err(at)
            }
            (_, Some(("=", text)), _) if is_name && !["", "+"].contains(&name) => {
                self.macros.define(name, text.trim(), origin.clone()).map_err(at)
            }
            ("queue", ..) => {
                for (origin, line) in self.appended.clone() {
                    self.assign(&origin, &line)?;
                }
                let queue = Queue::read(&self.macros, rest, lines).map_err(at)?;
                (self.on_queue)(&mut self.macros, queue).map_err(|cause| {
                    if cause.0.split(' ').next().is_some_and(|start| start.ends_with(':')) { cause } else { at(cause) }
                })
            }
            ("include", Some((":", path)), _) if !path.ends_with('|') => {
                self.includes += 1;
                if depth == DEEPEST_INCLUDE || self.includes > MOST_INCLUDES {
                    return Err(at(Invalid("files include each other without end".into())));
                }
                let lines = self.macros.expand(path.trim()).and_then(|path| Lines::read(path.as_ref())).map_err(at)?;
                self.read(lines, depth + 1)
            }
            ("include", ..) => Err(at(Invalid("this form of include is not supported by dunlin".into()))),
            ("error", Some((":", text)), _) => Err(at(Invalid(self.macros.expand(text.trim())?))),
            ("warning", Some((":", text)), _) => {
                self.macros.expand(text.trim()).map(|text| crate::cli::output::say!("WARNING: {text}"))
            }
            _ => Err(at(Invalid("this is neither NAME = VALUE nor queue".into()))),
        }
    }

    /// `NAME = VALUE` from elsewhere than a file.
    pub fn assign(&mut self, origin: &Rc<str>, line: &str) -> Result<(), Invalid> {
        if !first_word(line).1.starts_with('=') {
            invalid!("{origin}: {line:?} is not NAME = VALUE");
        }
        self.statement(origin, line, &mut Lines::of(b"", "")?, 0)
    }
}
