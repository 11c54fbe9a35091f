//! Options as `getopt_long` reads them, from a table in which each is honoured, has no effect, or is refused.
//!
//! A line of a table is `NAME LETTER FATE [COMMANDS [VARIABLE]]`. A name ends in `=` if it takes a value, and in `?` if it
//! may. A fate is `yes`, `idle`, `no`, or the option that this is another name for. `-` is no letter, or every command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use crate::model::{Invalid, invalid};

#[derive(Clone, Copy)]
pub struct Grammar {
    pub table: &'static str,
    /// This command's letter, in a table that several share.
    pub command: char,
    /// Otherwise the first operand ends the options.
    pub permutes: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    name: &'static str,
    /// `=`, `?` or nothing.
    takes: &'static str,
    letter: &'static str,
    fate: &'static str,
    variable: Option<&'static str>,
}

/// In order, so that the last of a name counts.
#[derive(Default, Clone)]
pub struct Options(Vec<(&'static str, OsString)>);

impl Grammar {
    pub const fn of(table: &'static str) -> Self {
        Self { table, command: '-', permutes: true }
    }

    fn entries(self) -> impl Iterator<Item = Entry> + Clone {
        self.table.lines().filter_map(move |line| {
            let mut words = line.split_ascii_whitespace();
            let (written, letter, fate, commands) =
                (words.next()?, words.next()?, words.next()?, words.next().unwrap_or("-"));
            let (name, takes) = written.split_at(written.trim_end_matches(['=', '?']).len());
            (commands == "-" || commands.contains(self.command)).then(|| Entry {
                name,
                takes,
                letter,
                fate,
                variable: words.next(),
            })
        })
    }

    fn long(self, name: &str) -> Result<Entry, Invalid> {
        let candidates = self.entries().filter(|entry| !name.is_empty() && entry.name.starts_with(name));
        if let Some(exact) = candidates.clone().find(|entry| entry.name == name) {
            return Ok(exact);
        }
        match &Vec::from_iter(candidates)[..] {
            [] => invalid!("unrecognized option '--{name}'"),
            [first, others @ ..] if others.iter().all(|other| other.meaning() == first.meaning()) => Ok(*first),
            all => invalid!(
                "option '--{name}' is ambiguous; it begins {}",
                all.iter().map(|one| one.name).collect::<Vec<_>>().join(", ")
            ),
        }
    }

    /// Also gives the operands.
    pub fn parse(self, words: impl IntoIterator<Item = OsString>) -> Result<(Options, Vec<OsString>), Invalid> {
        let (mut words, mut options, mut operands) = (words.into_iter(), Options::default(), Vec::new());
        while let Some(word) = words.next() {
            let mut take = |entry: Entry, attached: Option<&[u8]>| {
                let value = match (entry.takes, attached) {
                    ("", Some(_)) => invalid!("option '--{}' doesn't allow an argument", entry.name),
                    ("=", None) => words
                        .next()
                        .ok_or_else(|| Invalid(format!("option '--{}' requires an argument", entry.name)))?,
                    (_, attached) => OsStr::from_bytes(attached.unwrap_or_default()).into(),
                };
                options.add(entry, value)
            };
            match word.as_bytes() {
                b"--" => break,
                [b'-', b'-', rest @ ..] => {
                    let mut halves = rest.splitn(2, |byte| *byte == b'=');
                    take(self.long(&String::from_utf8_lossy(halves.next().unwrap_or_default()))?, halves.next())?;
                }
                [b'-', letters @ ..] if !letters.is_empty() => {
                    for (at, letter) in letters.iter().enumerate() {
                        let Some(entry) =
                            self.entries().find(|entry| entry.letter.as_bytes() == [*letter] && *letter != b'-')
                        else {
                            invalid!("invalid option -- '{}'", letter.escape_ascii());
                        };
                        take(
                            entry,
                            Some(&letters[at + 1..]).filter(|rest| !rest.is_empty() && !entry.takes.is_empty()),
                        )?;
                        if !entry.takes.is_empty() {
                            break;
                        }
                    }
                }
                _ if self.permutes => operands.push(word),
                _ => return Ok((options, [word].into_iter().chain(words).collect())),
            }
        }
        Ok((options, operands.into_iter().chain(words).collect()))
    }

    /// Those that the environment sets, in variables whose names begin so.
    pub fn read_variables(self, prefix: &str) -> Result<Options, Invalid> {
        let mut options = Options::default();
        for entry in self.entries() {
            let Some(name) = entry.variable.map(|name| format!("{prefix}{name}")) else { continue };
            let value =
                std::env::var_os(&name).filter(|value| !(value.is_empty() || entry.takes.is_empty() && value == "0"));
            value
                .map(|value| options.add(entry, value))
                .transpose()
                .map_err(|cause| Invalid(format!("{name}: {cause}")))?;
        }
        Ok(options)
    }

    pub fn help(self) -> String {
        let list = |wanted: &[&str]| {
            let written = |entry: Entry| {
                let letter = if entry.letter == "-" { String::new() } else { format!("-{}, ", entry.letter) };
                format!("  {letter:4}--{}{}\n", entry.name, entry.takes.replace('=', "=VALUE").replace('?', "[=VALUE]"))
            };
            self.entries().filter(|entry| wanted.contains(&entry.fate)).map(written).collect::<String>()
        };
        format!("Options:\n{}\nAccepted, with no effect:\n{}", list(&["yes"]), list(&["idle"]))
    }
}

impl Entry {
    fn meaning(&self) -> &'static str {
        if matches!(self.fate, "yes" | "idle" | "no") { self.name } else { self.fate }
    }
}

impl Options {
    fn add(&mut self, entry: Entry, value: OsString) -> Result<(), Invalid> {
        if entry.fate == "no" {
            invalid!("--{} is not supported by dunlin", entry.name);
        }
        self.0.push((entry.meaning(), value));
        Ok(())
    }

    /// With those that win over these.
    pub fn under(mut self, stronger: Self) -> Self {
        self.0.extend(stronger.0);
        self
    }

    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.0.iter().rfind(|(own, _)| *own == name).map(|(_, value)| &**value)
    }

    /// An empty value counts as none.
    pub fn text(&self, name: &str) -> Option<String> {
        self.raw(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into())
    }

    /// Of options that exclude each other.
    pub fn last_of(&self, names: &[&str]) -> Option<&'static str> {
        self.0.iter().map(|(name, _)| *name).rfind(|name| names.contains(name))
    }

    /// The words between commas, of every time that it was given.
    pub fn list(&self, name: &str) -> Vec<String> {
        let values = self.0.iter().filter(|(own, _)| *own == name);
        values.flat_map(|(_, value)| split_list(&value.to_string_lossy())).collect()
    }

    pub fn read<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>, Invalid> {
        let parse =
            |text: String| parse(text.trim()).ok_or_else(|| Invalid(format!("Invalid --{name} specification: {text}")));
        self.text(name).map(parse).transpose()
    }

    /// Above zero.
    pub fn count<T: FromStr + Default + PartialOrd>(&self, name: &str) -> Result<Option<T>, Invalid> {
        self.read(name, |text| text.parse().ok().filter(|count| *count > T::default()))
    }

    /// As they could be given again.
    pub fn words(&self, names: &[&str]) -> impl Iterator<Item = OsString> {
        let word = |(name, value): &(&str, OsString)| {
            OsString::from_iter([
                OsStr::new("--"),
                name.as_ref(),
                if value.is_empty() { "" } else { "=" }.as_ref(),
                value,
            ])
        };
        self.0.iter().filter(|(name, _)| names.contains(name)).map(word)
    }
}

/// At commas, but not those in brackets.
pub fn split_list(text: &str) -> Vec<String> {
    crate::model::hostlist::patterns(text).map(str::trim).filter(|word| !word.is_empty()).map(Into::into).collect()
}
