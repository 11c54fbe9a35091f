//! A job's options as users write them: on a command line, in a script, in a flow's file or in JSON. Each has one parser.

pub mod edit;
pub mod flow;
pub mod job;
pub mod keys;
pub mod moment;
mod slips;
pub mod spec;
mod staging;
pub mod sweep;

use std::path::{Path, PathBuf};

use crate::model::Invalid;
use crate::model::environment::Environment;
use crate::model::text::OsText;

/// Where a job is submitted from.
pub struct Desk {
    /// The present one, or why that is not known.
    pub folder: Result<PathBuf, String>,
    pub umask: u32,
    pub variables: Vec<(OsText, OsText)>,
    /// Whether this process is the submitter's. If not, no file may be read on their word.
    pub has_files: bool,
    pub on_note: Box<dyn Fn(String)>,
}

impl Desk {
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

    /// For tasks that run in another folder, `PWD` is that.
    pub fn environment(&self, other_folder: Option<&OsText>) -> Environment {
        Environment::inherit(
            self.variables.iter().map(|(name, value)| {
                (name.clone(), other_folder.filter(|_| name.0 == b"PWD").unwrap_or(value).clone())
            }),
        )
    }
}
