//! A task whose command, folder and files are its own, as in HTCondor, where a submit file can vary all of them.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::model::Invalid;
use crate::model::ids::JobId;
use crate::model::spec::JobSpec;
use crate::model::staging::{StageOutMode, StagedOut};
use crate::model::text::OsText;

/// Characters for private use, which stand for what is not known at submit.
pub const JOB_MARK: &str = "\u{f8f0}";
pub const RETRY_MARK: &str = "\u{f8f1}";

/// Its JSON is a sweep's row, and so the stored form.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskOverride {
    /// On the submitter's host. It is what runs, unless the job has a script.
    pub program: String,
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    pub folder: String,
    /// The files for stdin, stdout and stderr, as the submitter sees them. Empty is none.
    pub streams: [String; 3],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logs: Vec<String>,
    /// Paths on the submitter's host, and their places in the scratch folder. They are read as the task starts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<(String, String)>,
    /// Places in the scratch folder, and the paths that they come back to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<(String, String, StageOutMode)>,
    /// After a failure, only its streams come back.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub only_on_success: bool,
    /// The user's own, as expressions.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
}

impl TaskOverride {
    pub fn to_row(&self) -> OsText {
        OsText((serde_json::to_string(self).unwrap_or_default() + "\0").into_bytes())
    }

    /// A file's name for a task that runs in its scratch folder, if the file travels.
    pub fn local<'a>(&'a self, path: &'a str) -> &'a str {
        let brought = self.inputs.iter().find(|(source, _)| source == path).map(|(_, name)| name);
        brought
            .or(self.outputs.iter().find(|(_, target, _)| target == path).map(|(name, ..)| name))
            .map_or(path, |name| name)
    }

    /// `base` is the folder that they are delivered from.
    pub fn results(&self, base: &Path) -> Result<Vec<StagedOut>, Invalid> {
        let one = |(name, target, mode): &(String, String, StageOutMode)| {
            let only_on_success = self.only_on_success && !self.streams.contains(target);
            let target = Path::new(target)
                .strip_prefix(base)
                .map_err(|_| Invalid(format!("{target} is outside the job's folder")))?;
            Ok(StagedOut {
                name: crate::model::staging::inner_path(&name.into())?.into(),
                target: target.into(),
                mode: *mode,
                only_on_success,
            })
        };
        self.outputs.iter().map(one).collect()
    }
}

impl JobSpec {
    /// `row` is the task's, in a sweep.
    pub fn task_override(&self, job: JobId, attempt: u32, row: Option<&[u8]>) -> Result<Option<TaskOverride>, Invalid> {
        let Some(OsText(common)) = self.compat.as_ref().and_then(|compat| compat.task_override.as_ref()) else {
            return Ok(None);
        };
        let text = String::from_utf8_lossy(row.unwrap_or(common)).replace(JOB_MARK, &job.to_string());
        let text = text.replace(RETRY_MARK, &attempt.saturating_sub(1).to_string());
        serde_json::from_str(text.trim_end_matches('\0'))
            .map_err(|error| Invalid(format!("its description is damaged: {error}")))
    }

    pub fn transfers(&self) -> bool {
        self.compat.as_ref().is_some_and(|compat| compat.transfers)
    }

    pub fn has_logs(&self) -> bool {
        self.compat.as_ref().is_some_and(|compat| compat.has_logs)
    }

    /// What a task's index lacks to its row's number. Rows count from 1, and HTCondor's tasks from 0.
    pub fn row_offset(&self) -> u32 {
        self.compat.as_ref().is_some_and(|compat| compat.task_override.is_some()).into()
    }
}
