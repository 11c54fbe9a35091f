//! A job's options as users write them: on a command line, in a script, in a flow's file or in JSON. Each has one parser.

pub mod edit;
mod expansion;
pub mod flow;
pub mod job;
pub mod keys;
pub mod moment;
pub mod placeholders;
pub mod spec;
mod staging;
pub mod sweep;
pub mod values;
mod variables;
mod warnings;

use std::path::{Path, PathBuf};

use crate::model::Invalid;
use crate::model::environment::Environment;
use crate::model::text::OsText;

/// Where a job is submitted from.
pub struct SubmitContext {
    /// The present one, or why that is not known.
    pub folder: Result<PathBuf, String>,
    pub umask: u32,
    pub variables: Vec<(OsText, OsText)>,
    /// From `exec::context`.
    pub context: Vec<(OsText, OsText)>,
    /// Whether this process is the submitter's. If not, no file may be read on their word.
    pub has_files: bool,
    pub on_note: Box<dyn Fn(String)>,
}

impl SubmitContext {
    pub fn note(&self, text: String) {
        (self.on_note)(text);
    }

    /// As an absolute path. None is the present one.
    pub fn folder(&self, given: Option<&Path>) -> Result<OsText, Invalid> {
        let folder = match (given, &self.folder) {
            (Some(given), _) if given.is_absolute() => given.into(),
            (_, Ok(present)) => given.map_or_else(|| present.clone(), |given| present.join(given)),
            (_, Err(cause)) => return Err(Invalid(format!("cannot tell the present folder: {cause}; give --cwd"))),
        };
        std::path::absolute(&folder)
            .map(OsText::from)
            .map_err(|error| Invalid(format!("{}: {error}", folder.display())))
    }

    pub fn environment(&self) -> Environment {
        Environment::inherit(self.variables.iter().cloned(), &self.context)
    }

    pub fn variable(&self, name: &str) -> Option<&OsText> {
        self.variables.iter().find(|(own, _)| own.0 == name.as_bytes()).map(|(_, value)| value)
    }

    /// Where a job starts that names no folder. A task's scratch folder is on one node and goes with the task, so a job that
    /// is submitted from there starts where that task was submitted; or if this node lacks that folder, in the user's home.
    pub fn default_folder(&self) -> Result<OsText, Invalid> {
        let present = self.folder(None)?;
        let scratch = self.variable("DUNLIN_SCRATCH").and_then(|path| Path::new(path.as_os_str()).canonicalize().ok());
        // The task's `TMPDIR` lies beside its scratch folder.
        let task_folder = scratch.as_deref().and_then(Path::parent).filter(|folder| folder.parent().is_some());
        if !task_folder.is_some_and(|folder| Path::new(present.as_os_str()).starts_with(folder)) {
            return Ok(present);
        }
        let mut lasting = ["DUNLIN_SUBMIT_DIR", "HOME"].into_iter().filter_map(|name| self.variable(name));
        let folder = lasting.find(|folder| Path::new(folder.as_os_str()).is_dir()).cloned().unwrap_or("/".into());
        self.note(format!(
            "note: this scratch folder goes with its task, so the job's folder is {folder}; --cwd names another"
        ));
        Ok(folder)
    }
}
