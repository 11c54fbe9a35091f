//! Placeholders that name nothing. Each task would get the same literal braces, so the submit is refused.
//!
//! Many programs have braces of their own, as in `awk '{print}'` and `[ACGT]{3}`. Those that are known pass, and
//! `--keep-braces` lets any other through.

use std::collections::HashSet;

use super::variables::code_lines;
use crate::model::limits::SWEEP_PLACEHOLDERS;
use crate::model::spec::JobSpec;
use crate::model::sweep::{INTERPRETERS, Sweep, code_in, column_key, program_name};
use crate::model::{Invalid, invalid};

/// They expand in paths only.
const OWN_NAMES: [&str; 3] = ["job", "task", "attempt"];
/// What people write for the index of an array's task.
const INDEX_NAMES: [&str; 5] = ["task", "task_id", "i", "index", "array_index"];
const AWK_STATEMENTS: [&str; 7] = ["print", "printf", "next", "nextfile", "exit", "getline", "delete"];
const SED_COMMANDS: [&str; 3] = ["p", "d", "q"];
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
        let has_number_format = self.name.split_once(':').is_some_and(|(_, format)| {
            format.ends_with(['d', 'f', 'g']) && format.starts_with(|c: char| c.is_ascii_digit() || c == '.')
        });
        let name = if has_number_format { self.bare_name() } else { self.name.trim() };
        name.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c))
            && !name.contains("..")
            && !(self.before.ends_with('/') && self.after.is_empty() && SED_COMMANDS.contains(&name))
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
        self.before.ends_with('/') || self.after.starts_with(['/', '.', '_'])
    }
}

/// What the command says about whose braces are whose.
struct Command<'a> {
    sweep: Option<&'a Sweep>,
    has_several_tasks: bool,
    uses_values: bool,
    /// It has code in another language than the shell's.
    has_interpreter: bool,
    has_query_tool: bool,
    has_filling_tool: bool,
}

/// `uses_values` says that the job names at least one of its sweep's values rightly.
pub fn check(spec: &JobSpec, uses_values: bool) -> Result<(), Invalid> {
    let words: Vec<String> = spec.command_line().map(ToString::to_string).collect();
    let tokens = words.iter().flat_map(|word| word.split(|c: char| c.is_whitespace() || ";|&()`".contains(c)));
    let has = |names: &[&str]| tokens.clone().any(|token| names.contains(&program_name(token)));
    if let Some((sweep, script)) = spec.sweep.as_ref().zip(spec.program.script()).filter(|_| !uses_values) {
        check_script(&script.to_string(), sweep)?;
    }
    if !spec.templates().any(|template| template.0.contains(&b'{')) {
        return Ok(());
    }
    let is_interpreter = |token: &str| INTERPRETERS.iter().any(|(name, _)| *name == program_name(token));
    let brings_code = |token: &str| {
        token.starts_with("<<")
            || (token.starts_with('-') && token.len() <= 4 && token.ends_with(['c', 'e', 'E', 'p', 'r']))
    };
    let command = Command {
        sweep: spec.sweep.as_ref(),
        has_several_tasks: !spec.is_lone_task(),
        uses_values,
        has_interpreter: tokens.clone().skip_while(|token| !is_interpreter(token)).any(brings_code),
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

/// For a sweep that names none of its values otherwise. Placeholders are not filled in within a script.
fn check_script(script: &str, sweep: &Sweep) -> Result<(), Invalid> {
    let is_filled_by_tool = |line: &&str| line.split_whitespace().any(|word| FILLING_TOOLS.contains(&word));
    let names_value = |braces: &Braces| {
        let is_empty_object = braces.name.is_empty() && braces.before.trim_end().ends_with(['=', ':', '(', ',']);
        !braces.before.ends_with('$') && !is_empty_object && sweep.column(braces.name.as_bytes()).is_some()
    };
    let all = code_lines(script).filter(|line| !is_filled_by_tool(line)).flat_map(braces_in);
    if let Some(Braces { name, .. }) = all.take(SWEEP_PLACEHOLDERS).find(names_value) {
        let variable = if name.is_empty() { "ITEM".into() } else { format!("COL_{}", column_key(name)) };
        invalid!("{{{name}}} is not filled in within a script; write \"$DUNLIN_{variable}\" there; {KEEP}");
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
        let may_be_foreign = (self.has_query_tool && !braces.is_in_path()) || (is_code && self.has_interpreter);
        let means_index = name == "task" || (self.sweep.is_none() && INDEX_NAMES.contains(&&*column_key(name)));
        if means_index && self.has_several_tasks && !may_be_foreign {
            invalid!(
                "{{{name}}} is not filled in: a path can have {{task}}, and a command has $DUNLIN_TASK_ID, as in sh -c './sim $DUNLIN_TASK_ID'; {KEEP}"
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
