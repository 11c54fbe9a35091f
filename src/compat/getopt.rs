//! Options as `getopt_long` reads them, or as whole words after one dash, from a table in which each is honoured, has no effect, or is refused.
//!
//! A line of a table is `NAME LETTER FATE [COMMANDS [VARIABLE]]`. A name ends in `=` if it takes a value, and in `?` if it
//! may. Among words, `==` takes two values, and `*` all up to the next option. A fate is `yes`, `idle`, `no`, or the option that this is another name for. `-` is no letter, or every command.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::str::FromStr;

use crate::cli::error::{Done, Failure};
use crate::model::{Invalid, invalid};

#[derive(Clone, Copy)]
pub struct Grammar {
    pub table: &'static str,
    /// This command's letter, in a table that several share.
    pub command: char,
    /// Otherwise the first operand ends the options.
    pub permutes: bool,
    pub style: Style,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Style {
    #[default]
    Gnu,
    Words,
    /// The first in the table that begins so counts.
    ShortenedWords,
}

impl Style {
    fn spell(self, name: &str) -> String {
        format!("{}{name}", if self == Self::Gnu && name.len() > 1 { "--" } else { "-" })
    }
}

#[derive(Clone, Copy)]
struct OptionSpec {
    name: &'static str,
    /// What its name ends in.
    takes: &'static str,
    letter: &'static str,
    fate: &'static str,
    variable: Option<&'static str>,
}

/// In order, so that the last of a name counts.
#[derive(Default, Clone)]
pub struct Options(Vec<Given>, Style);

#[derive(Default, Clone)]
struct Given {
    name: &'static str,
    value: OsString,
    needs_value: bool,
    /// `FILE:LINE: `, or nothing.
    origin: Rc<str>,
}

impl Grammar {
    pub const fn of(table: &'static str) -> Self {
        Self { table, command: '-', permutes: true, style: Style::Gnu }
    }

    pub const fn in_style(self, style: Style) -> Self {
        Self { style, ..self }
    }

    /// For one of the commands that share its table.
    pub const fn only(self, command: char) -> Self {
        Self { command, ..self }
    }

    /// For a command whose operands are another command.
    pub const fn in_order(self) -> Self {
        Self { permutes: false, ..self }
    }

    #[cfg(test)]
    pub fn idle(self) -> impl Iterator<Item = String> {
        let idle = self.table.lines().filter(|line| line.split_ascii_whitespace().nth(2) == Some("idle"));
        idle.filter_map(move |line| Some(self.style.spell(line.trim().split([' ', '=', '?', '*']).next()?)))
    }

    fn entries(self) -> impl Iterator<Item = OptionSpec> + Clone {
        self.table.lines().filter_map(move |line| {
            let mut words = line.split_ascii_whitespace();
            let (written, letter, fate, commands) =
                (words.next()?, words.next()?, words.next()?, words.next().unwrap_or("-"));
            let (name, takes) = written.split_at(written.trim_end_matches(['=', '?', '*']).len());
            (commands == "-" || commands.contains(self.command)).then(|| OptionSpec {
                name,
                takes,
                letter,
                fate,
                variable: words.next(),
            })
        })
    }

    fn long(self, name: &str) -> Result<OptionSpec, Invalid> {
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
        let (mut words, mut options, mut operands) =
            (words.into_iter().peekable(), Options(Vec::new(), self.style), Vec::new());
        while let Some(word) = words.next() {
            if self.style != Style::Gnu && is_option(&word) && word != "--" {
                let (entry, value) = self.take_word(&word.to_string_lossy(), &mut words)?;
                options.add(entry, value)?;
                continue;
            }
            let mut take = |entry: OptionSpec, attached: Option<&[u8]>| {
                let value = match (entry.takes, attached) {
                    ("", Some(_)) => invalid!("option '--{}' doesn't allow an argument", entry.name),
                    ("=", None) => words.next().ok_or_else(|| {
                        Invalid(format!("option '{}' requires an argument", self.style.spell(entry.name)))
                    })?,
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

    /// Several values have a NUL between them. Before those of a `*` comes what followed a colon in the word.
    fn take_word(
        self,
        word: &str,
        words: &mut Peekable<impl Iterator<Item = OsString>>,
    ) -> Result<(OptionSpec, OsString), Invalid> {
        let (name, flags) = word.trim_start_matches('-').split_once(':').unwrap_or((word.trim_start_matches('-'), ""));
        let begins = |entry: &OptionSpec| self.style == Style::ShortenedWords && entry.name.starts_with(name);
        let entry = self.entries().find(|entry| entry.name == name).or_else(|| self.entries().find(begins));
        let Some(entry) = entry.filter(|entry| flags.is_empty() || entry.takes == "*") else {
            invalid!("invalid option argument {word:?}")
        };
        let mut operands = std::iter::from_fn(|| words.next_if(|word| !is_option(word)));
        let values: Vec<OsString> = match entry.takes {
            "?" => operands.next().into_iter().collect(),
            "*" => [flags.into()].into_iter().chain(operands).collect(),
            takes => match Vec::from_iter(words.take(takes.len())) {
                values if values.len() < takes.len() => invalid!("-{} option must have argument", entry.name),
                values => values,
            },
        };
        Ok((entry, values.join(OsStr::new("\0"))))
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
            let written = |entry: OptionSpec| {
                let has_letter = entry.letter != "-" && entry.letter != entry.name;
                let (letter, name) = (
                    if has_letter { format!("-{}, ", entry.letter) } else { String::new() },
                    self.style.spell(entry.name),
                );
                let value = match (entry.takes, name.starts_with("--")) {
                    ("=", true) => "=VALUE".into(),
                    ("?", true) => "[=VALUE]".into(),
                    (takes, _) => takes.replace('=', " VALUE").replace('?', " [VALUE]").replace('*', " VALUE..."),
                };
                format!("  {letter:4}{name}{value}\n")
            };
            self.entries().filter(|entry| wanted.contains(&entry.fate)).map(written).collect::<String>()
        };
        format!("Options:\n{}\nAccepted, with no effect:\n{}", list(&["yes"]), list(&["idle"]))
    }
}

fn is_option(word: &OsString) -> bool {
    matches!(word.as_bytes(), [b'-', _, ..])
}

impl OptionSpec {
    fn meaning(&self) -> &'static str {
        if matches!(self.fate, "yes" | "idle" | "no") { self.name } else { self.fate }
    }
}

impl Options {
    fn add(&mut self, entry: OptionSpec, value: OsString) -> Result<(), Invalid> {
        if entry.fate == "no" {
            invalid!("{} is not supported by dunlin", self.1.spell(entry.name));
        }
        self.0.push(Given { name: entry.meaning(), value, needs_value: entry.takes == "=", ..Given::default() });
        Ok(())
    }

    /// With those that win over these.
    pub fn under(mut self, stronger: Self) -> Self {
        self.0.extend(stronger.0);
        Self(self.0, stronger.1)
    }

    pub fn written_at(mut self, origin: &str) -> Self {
        let origin = Rc::<str>::from(format!("{origin}: "));
        self.0.iter_mut().for_each(|given| given.origin = origin.clone());
        self
    }

    /// With one more at the end.
    pub fn and(mut self, name: &'static str) -> Self {
        self.0.push(Given { name, ..Given::default() });
        self
    }

    /// Tries each value that stands in a file by itself, so that a mistake is put down to its line.
    pub fn check_each(&self, name: &str, check: impl Fn(&Self) -> Done) -> Done {
        self.0.iter().filter(|given| given.name == name && !given.origin.is_empty()).try_for_each(|given| {
            check(&Self(vec![given.clone()], self.1)).map_err(|failure| match failure {
                Failure::Refused(cause) => Failure::Refused(format!("{}{cause}", given.origin)),
                other => other,
            })
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.last(name).is_some()
    }

    fn last(&self, name: &str) -> Option<&Given> {
        self.0.iter().rfind(|given| given.name == name)
    }

    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.last(name).map(|given| &*given.value)
    }

    /// An empty value counts as none.
    pub fn text(&self, name: &str) -> Option<String> {
        self.raw(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into())
    }

    /// Of options that exclude each other.
    pub fn last_of(&self, names: &[&str]) -> Option<&'static str> {
        self.0.iter().map(|given| given.name).rfind(|name| names.contains(name))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.0.iter().map(|given| (given.name, given.value.to_string_lossy().into()))
    }

    /// Of every time that it was given.
    pub fn all(&self, name: &str) -> impl Iterator<Item = String> {
        self.iter().filter(move |(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Without those before the last of this name.
    pub fn after_last(mut self, name: &str) -> Self {
        self.0.drain(..self.0.iter().rposition(|given| given.name == name).unwrap_or(0));
        self
    }

    /// `y` or `n`.
    pub fn flag(&self, name: &str) -> Result<Option<bool>, Invalid> {
        self.read(name, |text| match &*text.to_lowercase() {
            "y" | "yes" | "true" => Some(true),
            "n" | "no" | "false" => Some(false),
            _ => None,
        })
    }

    /// The words between commas, of every time that it was given.
    pub fn list(&self, name: &str) -> Vec<String> {
        self.all(name).flat_map(|value| split_list(&value)).collect()
    }

    /// An empty value is a mistake here, such as a variable that was not set.
    pub fn read<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>, Invalid> {
        let parse = |Given { value, origin, .. }: &Given| {
            let text = value.to_string_lossy();
            let read = Some(text.trim()).filter(|text| !text.is_empty()).and_then(parse);
            read.ok_or_else(|| Invalid(format!("{origin}Invalid {} specification: {text:?}", self.1.spell(name))))
        };
        self.last(name).filter(|given| given.needs_value || !given.value.is_empty()).map(parse).transpose()
    }

    /// Above zero.
    pub fn count<T: FromStr + Default + PartialOrd>(&self, name: &str) -> Result<Option<T>, Invalid> {
        self.read(name, |text| text.parse().ok().filter(|count| *count > T::default()))
    }

    /// As they could be given again.
    pub fn words(&self, names: &[&str]) -> impl Iterator<Item = OsString> {
        let word = |Given { name, value, .. }: &Given| {
            OsString::from_iter([
                OsStr::new("--"),
                name.as_ref(),
                if value.is_empty() { "" } else { "=" }.as_ref(),
                value,
            ])
        };
        self.0.iter().filter(|given| names.contains(&given.name)).map(word)
    }
}

/// At commas, but not those in brackets.
pub fn split_list(text: &str) -> Vec<String> {
    crate::model::hostlist::patterns(text).map(str::trim).filter(|word| !word.is_empty()).map(Into::into).collect()
}
