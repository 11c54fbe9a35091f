//! Files that travel to a task's scratch folder and back.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ids::{Digest, JobId};
use super::spec::JobSpec;
use super::sweep::placeholders;
use super::text::OsText;
use super::{Invalid, invalid, limits, protocol_2};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedIn {
    /// Where the submitter has it.
    pub source: OsText,
    /// Its place in the scratch folder. Empty is that folder itself.
    pub name: OsText,
    /// A result of this name would go back to that very place.
    pub in_place: bool,
    /// Of its archive. The client library sets it.
    pub digest: Digest,
    /// Of a single file, in nanoseconds since the epoch. It is kept out of the archive, so that a copy of the file has the same digest.
    #[serde(default, deserialize_with = "protocol_2::absent")]
    pub modified: Option<u64>,
}

/// One thing that a task is to hand in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedOut {
    /// In the scratch folder.
    pub name: OsText,
    /// In the submitter's folder.
    pub target: OsText,
    #[serde(rename = "haul")]
    pub mode: StageOutMode,
    pub only_on_success: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StageOutMode {
    Required,
    IfThere,
    /// Of a folder, the files directly in it that are new or changed, and that no other item names.
    LooseFiles,
}

/// How the attempt ended whose results are handed in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Success,
    Failure,
    /// It is to go on in another attempt, which gets these results as its checkpoint.
    Interruption,
}

/// A host with a daemon that can act for a job's owner.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Server,
    LoginNode(String),
}

/// The path without any `.`, unless it could lead out of the folder that it is joined to.
pub fn beneath(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

impl JobSpec {
    /// Its tasks then run in their scratch folders.
    pub fn is_staged(&self) -> bool {
        !self.stage_in.is_empty() || !self.stage_out.is_empty() || self.transfers()
    }

    /// Whether tasks would overwrite each other's results under this name, so that each gets a folder for them.
    pub fn shares_result(&self, pattern: &OsText) -> bool {
        let is_own = placeholders(&pattern.0).iter().any(|name| name == "task")
            || self.sweep.as_ref().is_some_and(|sweep| sweep.own_results.contains(pattern));
        !is_own && !self.is_lone_task()
    }

    pub fn results(
        &self,
        job: JobId,
        index: u32,
        attempt: u32,
        row: Option<&OsText>,
    ) -> Result<Vec<StagedOut>, Invalid> {
        if let Some(task_override) = self.task_override(job, attempt, row.map(|row| &*row.0))? {
            return task_override.results(self.cwd.as_os_str().as_ref());
        }
        let one = |pattern: &OsText| {
            let name = inner_path(&self.fill_path(pattern, job, index, attempt, row))?;
            if name.as_os_str().is_empty() && !placeholders(&pattern.0).is_empty() {
                invalid!("--stage-out {pattern} is empty for task {index}");
            }
            let folder = if self.shares_result(pattern) { format!("{job}.{index}") } else { String::new() };
            Ok(StagedOut {
                target: Path::new(&folder).join(&name).into(),
                name: name.into(),
                mode: StageOutMode::Required,
                only_on_success: false,
            })
        };
        self.stage_out.iter().map(one).collect()
    }

    pub(super) fn validate_staging(&self) -> Result<(), Invalid> {
        if self.stage_in.len().max(self.stage_out.len()) > limits::STAGED_PATHS {
            invalid!("a job may stage {} paths each way at most; stage their folder", limits::STAGED_PATHS);
        }
        let mut names = self.stage_in.iter().map(|one| inner_path(&one.name)).collect::<Result<Vec<_>, _>>()?;
        names.sort_unstable();
        if let Some([name, _]) = names.array_windows().find(|[one, next]| one == next) {
            invalid!("two of --stage-in would be '{}' in the scratch folder; stage their folders", name.display());
        }
        self.stage_out.iter().try_for_each(|pattern| inner_path(pattern).map(drop))
    }
}

pub(crate) fn inner_path(text: &OsText) -> Result<PathBuf, Invalid> {
    beneath(text.as_os_str().as_ref()).filter(|_| !text.0.contains(&0)).ok_or_else(|| {
        Invalid(format!(
            "'{text}' is outside the scratch folder; write a relative path without .., as in results/out.csv"
        ))
    })
}
