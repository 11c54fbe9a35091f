//! `~` and `$NAME` in options that no shell has read: those on a script's option lines, and in a flow.

use std::path::PathBuf;

use super::SubmitContext;
use crate::model::{Invalid, invalid};

/// The options whose values are expanded. Others, such as `--on-end`, are code or names, and keep their `$`.
pub const EXPANDED_OPTIONS: [&str; 9] =
    ["cwd", "stdin", "stdout", "stderr", "stage-in", "stage-out", "each-line", "each-row", "env"];

impl SubmitContext {
    /// Expands a `~` at the start, and the submitter's variables. `$$` stands for `$`.
    pub fn expand(&self, text: &str) -> Result<String, Invalid> {
        if text.replace("$$", "").contains("$(") {
            invalid!("in {text}, no shell runs $(...); for a plain $, write $$");
        }
        // Inside a task these are that task's own, not the new job's.
        let is_of_task = |name: &str| name.starts_with("DUNLIN_");
        let look_up = |name: &str| match self.variable(name).filter(|_| !is_of_task(name)) {
            Some(value) if !value.0.is_empty() => Ok(Some(value.to_string())),
            _ => Err(()),
        };
        match shellexpand::env_with_context(text, look_up) {
            Ok(expanded) => self.expand_home(&expanded),
            Err(error) if is_of_task(&error.var_name) => invalid!(
                "in {text}, ${} is set only once a task runs; a path can have {{job}} and {{task}}",
                error.var_name
            ),
            Err(error) => invalid!("in {text}, ${} has no value here; for a plain $, write $$", error.var_name),
        }
    }

    /// The value of an option among [`EXPANDED_OPTIONS`].
    pub fn expand_option(&self, option: &str, value: &str) -> Result<String, Invalid> {
        match value.split_once('=') {
            Some((name, value)) if option == "env" => Ok(format!("{name}={}", self.expand_variable(value)?)),
            _ => self.expand(value),
        }
    }

    /// The value of a variable. As in a shell's assignment, each entry of a list such as `PATH` may begin with `~`.
    pub fn expand_variable(&self, value: &str) -> Result<String, Invalid> {
        let expand = |entry: &str| if entry.starts_with('~') { self.expand_home(entry) } else { Ok(entry.into()) };
        Ok(self.expand(value)?.split(':').map(expand).collect::<Result<Vec<_>, _>>()?.join(":"))
    }

    /// A word of a command that no shell reads: a path in the home, or an option whose value is one.
    pub fn expand_word(&self, word: &str) -> Result<String, Invalid> {
        match word.split_once('=').filter(|(option, _)| !option.contains([' ', '/'])) {
            Some((option, value)) => Ok(format!("{option}={}", self.expand_home(value)?)),
            None => self.expand_home(word),
        }
    }

    /// Expands only a `~`, `~user` or `$HOME` with which a path begins.
    pub fn expand_home(&self, text: &str) -> Result<String, Invalid> {
        let (first, rest) = text.split_at(text.find('/').unwrap_or(text.len()));
        if ["~", "$HOME", "${HOME}"].contains(&first) {
            let Some(home) = self.variable("HOME") else { invalid!("{text} needs HOME, which is not set") };
            return Ok(format!("{home}{rest}"));
        }
        // As in a shell, the name of no user stays as it is.
        let user = first.strip_prefix('~').and_then(|name| nix::unistd::User::from_name(name).ok().flatten());
        Ok(user.map_or(text.into(), |user| format!("{}{rest}", user.dir.display())))
    }

    /// A shell leaves the `~` of `--stdout=~/log` alone, and nobody means a folder of that name.
    pub fn expand_home_in(&self, path: &mut PathBuf) -> Result<(), Invalid> {
        if let Some(text) = path.to_str() {
            *path = self.expand_home(text)?.into();
        }
        Ok(())
    }
}
