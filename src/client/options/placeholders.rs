//! Placeholders that name nothing. Each task would get the same literal braces, so the submit is refused.
//!
//! Many programs have braces of their own, as in `awk '{print}'` and `[ACGT]{3}`. Those that are known pass, and
//! `--keep-braces` lets any other through.

use std::collections::HashSet;

use crate::model::spec::JobSpec;
use crate::model::sweep::{INTERPRETERS, Sweep, code_in, column_key};
use crate::model::{Invalid, invalid};

/// They expand in paths only.
const OWN_NAMES: [&str; 3] = ["job", "task", "attempt"];
const AWK_STATEMENTS: [&str; 7] = ["print", "printf", "next", "nextfile", "exit", "getline", "delete"];
/// Programs whose queries have words in braces.
const QUERY_TOOLS: [&str; 2] = ["jq", "yq"];
/// Programs that fill in `{}` and its like themselves.
const FILLING_TOOLS: [&str; 4] = ["find", "xargs", "parallel", "fd"];
const KEEP: &str = "if the braces are meant as they are, pass --keep-braces";

/// One pair of braces in an argument or a path.
struct Braces<'a> {
    before: &'a str,
    name: &'a str,
    after: &'a str,
}

fn braces_in(text: &str) -> impl Iterator<Item = Braces<'_>> {
    text.match_indices('{').filter_map(|(open, _)| {
        let close = open + 1 + text[open + 1..].find(['{', '}'])?;
        let (before, name, after) = (&text[..open], &text[open + 1..close], &text[close + 1..]);
        (text.as_bytes()[close] == b'}').then_some(Braces { before, name, after })
    })
}

impl Braces<'_> {
    /// As in curl's `%{time}`, git's `@{upstream}`, Jinja's `{{name}}`, TeX's `\bf{a}` and a pattern's `\p{L}`.
    fn has_foreign_prefix(&self) -> bool {
        self.before.ends_with(['%', '@', '#', '{']) || self.before.trim_end_matches(char::is_alphabetic).ends_with('\\')
    }

    /// Without blanks around it, and without a format as in Python's `{seed:03d}`.
    fn bare_name(&self) -> &str {
        let name = self.name.trim();
        name.split_once([':', '!']).filter(|(_, format)| !format.contains(' ')).map_or(name, |(name, _)| name)
    }

    fn looks_like_column(&self) -> bool {
        let name = self.name.trim();
        name.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c))
            && !name.contains("..")
            && !name.ends_with("--")
            && !AWK_STATEMENTS.contains(&name.split(' ').next().unwrap_or_default())
    }

    /// `{.}`, `{/}` or `{1}`, but not the count in a pattern such as `a{3}`.
    fn looks_like_gnu_parallel(&self) -> bool {
        let modifier = self.name.trim_start_matches(|c: char| c.is_ascii_digit());
        match modifier {
            "." | "/" | "//" | "/." | "#" | "%" => true,
            "" => !self.name.is_empty() && (self.before.is_empty() || self.before.ends_with([' ', '/', '=', '_'])),
            _ => false,
        }
    }

    fn is_in_path(&self) -> bool {
        self.before.ends_with('/') || self.after.starts_with(['/', '.'])
    }
}

/// What the command says about whose braces are whose.
struct Command<'a> {
    sweep: Option<&'a Sweep>,
    has_several_tasks: bool,
    uses_values: bool,
    has_interpreter: bool,
    has_query_tool: bool,
    has_filling_tool: bool,
}

/// `uses_values` says that the job names at least one of its sweep's values rightly.
pub fn check(spec: &JobSpec, uses_values: bool) -> Result<(), Invalid> {
    let words: Vec<String> = spec.command_line().map(ToString::to_string).collect();
    let tokens = words.iter().flat_map(|word| word.split(|c: char| !c.is_alphabetic()));
    let has = |names: &[&str]| tokens.clone().any(|token| names.contains(&token));
    if !spec.templates().any(|template| template.0.contains(&b'{')) {
        return Ok(());
    }
    let command = Command {
        sweep: spec.sweep.as_ref(),
        has_several_tasks: !spec.is_lone_task(),
        uses_values,
        has_interpreter: has(&INTERPRETERS.map(|(name, _)| name)),
        has_query_tool: has(&QUERY_TOOLS),
        has_filling_tool: has(&FILLING_TOOLS),
    };
    let code: HashSet<&String> = code_in(&words).collect();
    for word in words.iter().cloned().chain(spec.env.iter().map(ToString::to_string)) {
        let is_code = code.contains(&word);
        braces_in(&word).try_for_each(|braces| command.check_in_word(&braces, is_code))?;
    }
    for path in spec.path_templates().map(ToString::to_string) {
        braces_in(&path).try_for_each(|braces| command.check_in_path(&braces, &path))?;
    }
    Ok(())
}

impl Command<'_> {
    fn is_column(&self, name: &str) -> bool {
        self.sweep.is_some_and(|sweep| sweep.column(name.as_bytes()).is_some())
    }

    fn is_misspelt_column(&self, name: &str) -> bool {
        let key = column_key(name);
        let is_near = |column: &String| strsim::osa_distance(&column_key(column), &key) <= key.len() / 5;
        self.sweep.is_some_and(|sweep| sweep.columns.iter().any(is_near))
    }

    fn what_there_is(&self) -> String {
        match self.sweep {
            Some(sweep) if sweep.columns.is_empty() => "a list has only {}, and for more there is --each-row".into(),
            Some(sweep) => format!("the columns are {}", sweep.describe_columns()),
            None => "a path can have {job}, {task} and {attempt}".into(),
        }
    }

    fn check_in_word(&self, braces: &Braces, is_code: bool) -> Result<(), Invalid> {
        let name = braces.name;
        if braces.before.ends_with('$') {
            if !is_code && !name.is_empty() && self.is_column(name) {
                invalid!("no shell reads ${{{name}}} there; write {{{name}}} for the column, or {KEEP}");
            }
            return Ok(());
        }
        if self.is_column(name) || braces.has_foreign_prefix() {
            return Ok(());
        }
        let may_be_foreign = self.has_query_tool || (is_code && self.has_interpreter);
        if name == "task" && self.has_several_tasks && !may_be_foreign {
            invalid!(
                "{{task}} expands only in paths; a command has $DUNLIN_TASK_ID, as in sh -c './sim $DUNLIN_TASK_ID'; {KEEP}"
            );
        }
        let names_nothing = if name.is_empty() {
            !self.has_filling_tool && !may_be_foreign && (!self.uses_values || braces.is_in_path())
        } else if braces.looks_like_gnu_parallel() {
            !self.has_filling_tool && !may_be_foreign
        } else {
            let is_misspelt = name.len() < 200 && self.is_misspelt_column(braces.bare_name());
            is_misspelt || (braces.looks_like_column() && !may_be_foreign)
        };
        if names_nothing && self.sweep.is_some() {
            invalid!("{{{name}}} names nothing: {}; {KEEP}", self.what_there_is());
        }
        Ok(())
    }

    fn check_in_path(&self, braces: &Braces, path: &str) -> Result<(), Invalid> {
        let name = braces.name;
        let is_known = OWN_NAMES.contains(&name) || self.is_column(name);
        let names_nothing = match self.sweep {
            Some(_) => !is_known || braces.before.ends_with('$'),
            // Other braces do no harm beside `{task}`, which gives each task its own file.
            None => self.has_several_tasks && !is_known && !path.contains("{task}"),
        };
        if names_nothing {
            let dollar = if braces.before.ends_with('$') { "$" } else { "" };
            invalid!("in {path}, {dollar}{{{name}}} names nothing: {}; {KEEP}", self.what_there_is());
        }
        Ok(())
    }
}
