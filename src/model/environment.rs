//! The variables that a job inherits.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::text::OsText;

/// The variables that dunlin sets for each task.
pub const TASK_VARIABLES: [&str; 9] = [
    "DUNLIN_SCRATCH",
    "DUNLIN_NODE_FILE",
    "DUNLIN_JOB_ID",
    "DUNLIN_TASK_ID",
    "DUNLIN_ATTEMPT",
    "DUNLIN_NODE",
    "DUNLIN_CPUS",
    "DUNLIN_SOCKET",
    "CUDA_VISIBLE_DEVICES",
];

pub fn variable_name(entry: &[u8]) -> &[u8] {
    entry.split(|byte| *byte == b'=').next().unwrap_or(entry)
}

/// The submitter's variables, as NUL-terminated `NAME=VALUE` entries in one block.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Environment(pub OsText);

impl Environment {
    /// Leaves out what belongs to the scheduler or the job that the submitter itself runs under.
    pub fn inherit(variables: impl IntoIterator<Item = (OsText, OsText)>) -> Self {
        const PREFIXES: [&str; 5] = ["DUNLIN_", "SLURM_ARRAY_", "SGE_TASK_", "PBS_ARRAY", "PMI_"];
        let variables = Vec::from_iter(variables);
        let scratch = variables.iter().find(|(name, value)| name.0 == b"DUNLIN_SCRATCH" && !value.0.is_empty());
        // The folder around the scratch folder has the files that MPI is pointed at.
        let doomed = scratch
            .and_then(|(_, folder)| Path::new(folder.as_os_str()).parent())
            .filter(|around| around.parent().is_some());
        let is_foreign = |OsText(name): &OsText, value: &OsText| {
            name == b"CUDA_VISIBLE_DEVICES"
                || PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
                || doomed
                    .is_some_and(|doomed| !value.0.contains(&b':') && Path::new(value.as_os_str()).starts_with(doomed))
        };
        Self::of(
            variables
                .iter()
                .filter(|(name, value)| !is_foreign(name, value))
                .map(|(name, value)| (name.as_os_str(), value.as_os_str())),
        )
    }

    pub fn of(variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        let mut block = Vec::new();
        for (name, value) in variables {
            [name.as_ref().as_bytes(), b"=", value.as_ref().as_bytes(), b"\0"]
                .iter()
                .for_each(|piece| block.extend_from_slice(piece));
        }
        Self(OsText(block))
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.entries().filter_map(|entry| {
            let name = variable_name(entry);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(entry.get(name.len() + 1..)?)))
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = &[u8]> {
        self.0.0.split(|byte| *byte == 0).filter(|entry| !entry.is_empty())
    }
}
