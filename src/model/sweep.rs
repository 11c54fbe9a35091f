//! A job with a task for each line of a list, or row of a table: how a value gets into the task, and where it must not.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ids::Digest;
use super::spec::{JobSpec, Sink};
use super::text::OsText;
use super::{Invalid, invalid, limits};

const SHELLS: [&str; 10] = ["sh", "ash", "bash", "dash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"];
/// With the short options after which they take code.
pub const INTERPRETERS: [(&str, &str); 8] = [
    ("python", "c"),
    ("perl", "eE"),
    ("ruby", "e"),
    ("node", "ep"),
    ("R", "e"),
    ("Rscript", "e"),
    ("julia", "eE"),
    ("php", "r"),
];
/// The short options of those and of shells that may take a value, as in `-o pipefail`.
const VALUE_OPTIONS: [char; 7] = ['o', 'O', 'W', 'X', 'I', 'r', 'd'];
/// These hand their arguments to a shell: all of them, or those after one of these options.
const DELEGATORS: [(&str, &[&str]); 8] = [
    ("ssh", &[]),
    ("watch", &[]),
    ("parallel", &[]),
    ("su", &[]),
    ("sg", &[]),
    ("flock", &["-c", "--command"]),
    ("script", &["-c", "--command"]),
    ("env", &["-S", "--split-string"]),
];
/// These run one of their arguments as a program.
const WRAPPERS: [&str; 11] =
    ["env", "sudo", "timeout", "time", "nice", "ionice", "nohup", "setsid", "stdbuf", "taskset", "flock"];

/// The rows themselves stay in the store. Each is its cells, with a NUL after each, and its number is its task's index.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sweep {
    /// Empty for a list of lines.
    pub columns: Vec<String>,
    /// Of the rows, so that a submit key tells two tables apart.
    pub digest: Digest,
    /// The file that they were read from.
    pub source: Option<OsText>,
    /// In place of the job's folder, or below it.
    pub cwd: Option<OsText>,
    /// For stdout and stderr: whether the values give each task a file of its own.
    pub own_files: [bool; 2],
    /// The same, for paths to stage out.
    #[serde(default)]
    pub own_results: Vec<OsText>,
    /// The server sets it.
    pub stored: StoredRows,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredRows {
    pub id: i64,
    pub count: u32,
    /// In bytes.
    pub longest: u32,
}

/// What two spellings of a column's name have in common.
pub fn column_key(name: &str) -> String {
    plain_name(name).to_lowercase()
}

fn plain_name(name: &str) -> String {
    name.replace(|c: char| !c.is_alphanumeric(), "_")
}

/// Replaces each `{name}` that `value_of` knows, once: what a value holds is never looked at. `${name}` is a shell's.
pub fn fill<V: AsRef<[u8]>>(template: &[u8], mut value_of: impl FnMut(&[u8]) -> Option<V>) -> Vec<u8> {
    let (mut filled, mut copied, mut open) = (Vec::new(), 0, None);
    for (at, byte) in template.iter().enumerate() {
        if *byte == b'{' {
            open = (!template[..at].ends_with(b"$")).then_some(at);
        } else if *byte == b'}'
            && let Some(open) = open.take()
            && let Some(value) = value_of(&template[open + 1..at])
        {
            filled.extend_from_slice(&template[copied..open]);
            filled.extend_from_slice(value.as_ref());
            copied = at + 1;
        }
    }
    filled.extend_from_slice(&template[copied..]);
    filled
}

/// The names between braces in it.
pub fn placeholders(template: &[u8]) -> Vec<String> {
    let mut names = Vec::new();
    fill(template, |name| -> Option<&[u8]> {
        names.push(String::from_utf8_lossy(name).into_owned());
        None
    });
    names
}

pub fn cells(row: &OsText) -> impl Iterator<Item = &[u8]> {
    row.0.strip_suffix(b"\0").unwrap_or_default().split(|byte| *byte == 0)
}

impl Sweep {
    pub fn column(&self, name: &[u8]) -> Option<usize> {
        if self.columns.is_empty() {
            return name.is_empty().then_some(0);
        }
        let key = column_key(str::from_utf8(name).ok()?);
        // QIIME and numpy write their headers as comments: `#SampleID`, `# seed`.
        let is_commented = |first: &String| first.starts_with('#') && column_key(first[1..].trim()) == key;
        let commented = || self.columns.first().filter(|first| !key.is_empty() && is_commented(first)).map(|_| 0);
        self.columns.iter().position(|column| column_key(column) == key).or_else(commented)
    }

    pub fn value<'a>(&self, name: &[u8], row: &'a OsText) -> Option<&'a [u8]> {
        cells(row).nth(self.column(name)?)
    }

    pub fn expand(&self, template: &[u8], row: &OsText) -> Vec<u8> {
        fill(template, |name| self.value(name, row))
    }

    /// The first of its placeholders that stands for a value.
    pub fn used_in(&self, template: &[u8]) -> Option<String> {
        placeholders(template).into_iter().find(|name| self.column(name.as_bytes()).is_some())
    }

    /// For a message. What cannot be seen is spelled out.
    pub fn describe_columns(&self) -> String {
        Vec::from_iter(self.columns.iter().map(|name| name.escape_debug().to_string())).join(", ")
    }

    /// Each variable with its column. A column has one for its name as written, in lower case and in upper case.
    pub fn variable_columns(&self) -> BTreeMap<String, usize> {
        if self.columns.is_empty() {
            return [("DUNLIN_ITEM".into(), 0)].into();
        }
        let mut variables = BTreeMap::new();
        for (column, name) in self.columns.iter().map(|name| plain_name(name)).enumerate() {
            for spelling in [name.to_lowercase(), name.to_uppercase(), name] {
                variables.insert(format!("DUNLIN_COL_{spelling}"), column);
            }
        }
        variables
    }

    /// `NAME=VALUE`.
    pub fn variables(&self, row: &OsText) -> Vec<Vec<u8>> {
        let cells = Vec::from_iter(cells(row));
        let entry = |(name, column): (String, usize)| Some([name.as_bytes(), b"=", cells.get(column)?].concat());
        self.variable_columns().into_iter().filter_map(entry).collect()
    }

    /// Comes before anything is expanded, since each placeholder can become a whole row.
    pub fn check_size(&self, spec: &JobSpec) -> Result<(), Invalid> {
        if self.columns.iter().map(|name| name.len() + 1).sum::<usize>() > limits::HEADER_BYTES {
            invalid!("a table's header may have {} KiB at most", limits::HEADER_BYTES >> 10);
        }
        let braces = spec.templates().map(|template| memchr::memchr_iter(b'{', &template.0).count());
        if braces.sum::<usize>() > limits::SWEEP_PLACEHOLDERS {
            invalid!("a sweep's command and paths may have {} pairs of braces at most", limits::SWEEP_PLACEHOLDERS);
        }
        let path_bytes: u64 = spec.path_templates().map(|path| path.0.len() as u64).sum();
        if path_bytes * u64::from(spec.array.count()) > limits::SWEEP_PATH_BYTES {
            invalid!("the paths of all of a sweep's tasks may total {} GiB at most", limits::SWEEP_PATH_BYTES >> 30);
        }
        Ok(())
    }

    pub fn validate(&self, spec: &JobSpec) -> Result<(), Invalid> {
        if spec.env.iter().any(|entry| entry.0.starts_with(b"DUNLIN_ITEM=") || entry.0.starts_with(b"DUNLIN_COL_")) {
            invalid!("in a sweep, dunlin sets DUNLIN_ITEM and DUNLIN_COL_* itself");
        }
        let words: Vec<String> = spec.command_line().map(ToString::to_string).collect();
        if let Some(name) = code_in(&words).find_map(|code| self.used_in(code.as_bytes())) {
            let column = self.column(name.as_bytes()).and_then(|at| self.columns.get(at));
            let variable = column.map_or("ITEM".into(), |column| format!("COL_{}", plain_name(column)));
            let advice = match variable.is_ascii() {
                true => format!("use the variable that holds it, in a shell as \"$DUNLIN_{variable}\""),
                false => format!("pass it as an argument, as in sh -c 'echo \"$1\"' sh {{{name}}}"),
            };
            invalid!("{{{name}}} is inside code, where a value could act as a command; {advice}");
        }
        for path in [&spec.stdout, &spec.stderr].into_iter().filter_map(Sink::path).chain(&spec.stage_out) {
            let is_both =
                |name: &String| ["job", "task", "attempt"].contains(&&**name) && self.column(name.as_bytes()).is_some();
            if let Some(name) = placeholders(&path.0).into_iter().find(is_both) {
                invalid!(
                    "in {path}, {{{name}}} is both a column and dunlin's own; write {{{}}} for the column",
                    name.to_uppercase()
                );
            }
        }
        Ok(())
    }
}

pub fn program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

/// The words of a command that a known program among them would run as code.
pub fn code_in(words: &[String]) -> impl Iterator<Item = &String> {
    let programs = if WRAPPERS.contains(&program_name(&words[0])) { words.len() } else { 1 };
    let delegated_from = DELEGATORS.iter().filter_map(|(name, options)| {
        let at = words[..programs].iter().position(|word| program_name(word) == *name)?;
        let is_option = |word: &String| options.is_empty() || options.iter().any(|option| word.starts_with(option));
        Some(at + words[at..].iter().position(is_option)?)
    });
    let delegated = &words[delegated_from.min().unwrap_or(words.len())..];
    // The options of the latest interpreter that bring code, and whether one has been seen.
    let (mut letters, mut awaits_code, mut may_be_value) = ("", false, false);
    let interpreted = words.iter().filter(move |word| {
        if let Some(flags) = word.strip_prefix(['-', '+']).filter(|_| !letters.is_empty()) {
            let (brings_code, takes_value) = match flags.strip_prefix('-') {
                Some(name) => {
                    (name.starts_with("command") || name.starts_with("eval"), !name.is_empty() && !name.contains('='))
                }
                None => (flags.contains(|c| letters.contains(c)), flags.ends_with(VALUE_OPTIONS)),
            };
            (awaits_code, may_be_value) = (awaits_code || brings_code, takes_value && !brings_code);
            // The code may be joined to its option.
            return brings_code;
        }
        if std::mem::take(&mut may_be_value) {
            return awaits_code;
        }
        let mut known = SHELLS.iter().map(|shell| (*shell, "c")).chain(INTERPRETERS);
        letters = known.find(|(name, _)| *name == program_name(word)).map_or("", |(_, letters)| letters);
        std::mem::take(&mut awaits_code)
    });
    interpreted.chain(delegated)
}
