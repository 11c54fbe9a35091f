//! A submit file's macros, which expand only when they are used.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::functions;
use crate::compat::job::classad::{Ad, Expr, Value};
use crate::compat::job::task_override::{JOB_MARK, RETRY_MARK};
use crate::model::{Invalid, invalid};

const DEEPEST: usize = 32;
/// For one value, in bytes read and written.
const EFFORT: usize = 8 << 20;

#[derive(Clone)]
struct Macro {
    /// As it was written.
    name: String,
    text: String,
    /// `FILE:LINE`.
    origin: Rc<str>,
    is_used: Cell<bool>,
    /// It has another value for each task.
    is_live: bool,
}

#[derive(Clone, Default)]
pub struct Macros {
    by_name: BTreeMap<String, Macro>,
    /// Whether anything has been expanded that could differ for the next task.
    pub has_varied: Cell<bool>,
    effort: Cell<usize>,
    depth: Cell<usize>,
}

fn key(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    name.strip_prefix('+').map_or(name.clone(), |attribute| format!("my.{attribute}"))
}

/// Up to the parenthesis that closes one which is open, and what follows that.
fn inside(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let end = text.bytes().position(|byte| {
        open += i32::from(byte == b'(') - i32::from(byte == b')');
        open == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

impl Macros {
    pub fn new() -> Self {
        let mut macros = Self::default();
        let arch = std::env::consts::ARCH.replace("x86_64", "X86_64");
        let known = [
            ("Cluster", JOB_MARK),
            ("ClusterId", JOB_MARK),
            ("Retry", RETRY_MARK),
            ("OpSys", "LINUX"),
            ("Arch", &arch),
            ("IsLinux", "true"),
        ];
        known.into_iter().for_each(|(name, text)| macros.provide(name, text, false));
        macros
    }

    /// One that the user need not use.
    pub fn provide(&mut self, name: &str, text: &str, is_live: bool) {
        self.by_name.insert(
            key(name),
            Macro { name: name.into(), text: text.into(), origin: "".into(), is_used: true.into(), is_live },
        );
    }

    /// Where it names itself, that is its value so far.
    pub fn define(&mut self, name: &str, text: &str, origin: Rc<str>) -> Result<(), Invalid> {
        let (itself, lower) = (format!("$({})", key(name)), text.to_ascii_lowercase());
        let (before, mut whole, mut copied) = (self.raw(name).unwrap_or_default(), String::new(), 0);
        for (at, _) in lower.match_indices(&itself) {
            whole.extend([&text[copied..at], before]);
            copied = at + itself.len();
            if whole.len() > EFFORT {
                invalid!("{name} grows beyond {} MiB", EFFORT >> 20);
            }
        }
        let text = whole + &text[copied..];
        self.by_name
            .insert(key(name), Macro { name: name.into(), text, origin, is_used: false.into(), is_live: false });
        Ok(())
    }

    pub fn raw(&self, name: &str) -> Option<&str> {
        let found = self.by_name.get(&key(name))?;
        found.is_used.set(true);
        self.has_varied.set(self.has_varied.get() || found.is_live);
        Some(&found.text)
    }

    /// The name under which a command is defined: any of these, with its underscores or without.
    fn spelling(&self, names: &str) -> Option<String> {
        names
            .split(' ')
            .flat_map(|name| [name.into(), name.replace('_', "")])
            .find(|name: &String| self.by_name.contains_key(name))
    }

    /// Names the line of a command.
    pub fn blame(&self, names: &str, cause: impl std::fmt::Display) -> Invalid {
        let found = self.spelling(names).and_then(|name| self.by_name.get(&name));
        Invalid(found.map_or_else(|| cause.to_string(), |found| format!("{}: {}: {cause}", found.origin, found.name)))
    }

    /// A command's value. An empty one is none.
    pub fn get(&self, names: &str) -> Result<Option<String>, Invalid> {
        let text = self.spelling(names).and_then(|name| self.raw(&name)).map(|text| self.expand(text));
        let text = text.transpose().map_err(|cause| self.blame(names, cause))?;
        Ok(text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()))
    }

    pub fn read<T>(&self, names: &str, parse: impl FnOnce(&str) -> Result<T, Invalid>) -> Result<Option<T>, Invalid> {
        self.get(names)?.map(|text| parse(&text).map_err(|cause| self.blame(names, cause))).transpose()
    }

    pub fn flag(&self, names: &str) -> Result<Option<bool>, Invalid> {
        self.read(names, truth)
    }

    /// Each in lower case, and as it was written.
    pub fn names_from<'a>(&'a self, start: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let all = self.by_name.range(start.to_owned()..).take_while(move |(key, _)| key.starts_with(start));
        all.map(|(key, found)| (key.as_str(), found.name.as_str()))
    }

    /// Each with its origin.
    pub fn unused(&self) -> impl Iterator<Item = (&str, &str)> {
        self.by_name.values().filter(|found| !found.is_used.get()).map(|found| (&*found.origin, found.name.as_str()))
    }

    pub fn expand(&self, text: &str) -> Result<String, Invalid> {
        let depth = self.depth.replace(self.depth.get() + 1);
        self.effort.set(if depth == 0 { 0 } else { self.effort.get() });
        let expanded =
            if depth < DEEPEST { self.expand_each(text) } else { Err(Invalid("its macros expand without end".into())) };
        self.depth.set(depth);
        expanded
    }

    fn spend(&self, bytes: usize) -> Result<(), Invalid> {
        if self.effort.replace(self.effort.get() + bytes + 64) > EFFORT {
            invalid!("its macros expand to more than {} MiB", EFFORT >> 20);
        }
        Ok(())
    }

    fn expand_each(&self, mut text: &str) -> Result<String, Invalid> {
        let mut whole = String::new();
        self.spend(text.len())?;
        while let Some((before, after)) = text.split_once('$') {
            whole.push_str(before);
            let (function, rest) = after
                .split_at(after.find(|c: char| !c.is_ascii_alphabetic() && !"_$".contains(c)).unwrap_or(after.len()));
            text = after;
            let Some(rest) = rest.strip_prefix('(').filter(|_| functions::exists(function)) else {
                self.spend(function.len())?;
                whole.push('$');
                continue;
            };
            let Some((body, rest)) = inside(rest) else { invalid!("${function}( is not closed") };
            let body = self.expand(body)?;
            let value = match body.split_once(':').map_or((&*body, ""), |halves| halves) {
                _ if !function.is_empty() => Some(functions::call(self, function, &body)?),
                (name, _) if name.eq_ignore_ascii_case("dollar") => Some("$".into()),
                // Such as a shell's `$(ls | wc -l)`.
                (name, _) if name.contains(|c: char| !c.is_alphanumeric() && !"_.+/".contains(c)) => None,
                (name, otherwise) => Some(
                    self.raw(name)
                        .filter(|own| !own.is_empty())
                        .map_or(Ok(otherwise.into()), |own| self.expand(own))?,
                ),
            };
            let value = value.unwrap_or_else(|| format!("$({body})"));
            self.spend(value.len())?;
            (whole, text) = (whole + &value, rest);
        }
        Ok(whole + text)
    }
}

/// Of an expression that needs no job.
pub fn value_of(text: &str) -> Result<Value, Invalid> {
    if text.contains(JOB_MARK) || text.contains(RETRY_MARK) {
        invalid!("reckoning with $(Cluster) or $(RETRY) is not supported by dunlin");
    }
    Ok(Ad::default().evaluate(&text.parse::<Expr>()?))
}

pub fn truth(text: &str) -> Result<bool, Invalid> {
    match &*text.to_ascii_lowercase() {
        "yes" | "y" | "t" => Ok(true),
        "no" | "n" | "f" => Ok(false),
        _ => value_of(text)
            .ok()
            .and_then(|value| value.truth())
            .ok_or_else(|| Invalid(format!("{text:?} is neither true nor false"))),
    }
}
