//! What `submit` and `run` take from the command line, and from the process that it runs in.

use std::ffi::OsString;

use clap::Args;

use super::error::Done;
use super::output::{note, plural, print_line, printable, say};
use crate::client::options::SubmitContext;
use crate::client::options::job::JobOptions;
use crate::client::options::spec::Work;
use crate::messages::wire::client::Submission;
use crate::model::Invalid;
use crate::model::spec::JobSpec;
use crate::model::text::OsText;

const COMMANDS_SHOWN: u32 = 10;

#[derive(Args)]
pub struct JobArgs {
    #[command(flatten)]
    options: JobOptions,
    /// Print the first commands, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
    /// A script and its arguments; or, after --, a command and its arguments
    #[arg(value_name = "SCRIPT | -- COMMAND", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

/// This process's.
pub fn context() -> SubmitContext {
    SubmitContext {
        folder: std::env::current_dir().map_err(|error| error.to_string()),
        umask: crate::exec::process::umask(),
        variables: std::env::vars_os().map(|(name, value)| (name.into(), value.into())).collect(),
        context: crate::exec::context::capture(),
        has_files: true,
        on_note: Box::new(|text| note(&text)),
    }
}

impl JobArgs {
    /// `stays` says that the client stays to the job's end.
    pub fn into_submission(self, stays: bool) -> Result<Submission, Invalid> {
        // clap drops the `--`, which is all that tells a command from a script.
        let is_command = std::env::args_os().nth_back(self.words.len()).is_some_and(|before| before == "--");
        let work = if is_command { Work::command(self.words) } else { Work::own_script_file(self.words) };
        self.options.into_submission(work?, stays, &context())
    }
}

/// Quoted as for a shell.
pub fn print_first_commands(spec: &JobSpec, rows: &[OsText]) -> Done {
    for index in spec.array.all().take(COMMANDS_SHOWN as usize).map(|at| spec.array.index_at(at)) {
        let expand = |word: &OsText| match &spec.sweep {
            Some(sweep) => OsText(sweep.expand(&word.0, &rows[index as usize - 1])).to_string(),
            None => word.to_string(),
        };
        let words: Vec<String> = spec.command_line().map(expand).collect();
        print_line(printable(&shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()))?;
    }
    say!("{} in all; nothing was submitted", plural(spec.array.count().into(), "task"));
    Ok(())
}
