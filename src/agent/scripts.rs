//! Jobs' scripts as files in the node's folder, each for as long as a runner has its job.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use super::state::Start;
use crate::messages::wire::runner::Login;
use crate::model::ids::{AttemptKey, JobId};
use crate::model::spec::{JobDefinition, Program};
use crate::net::system::make_passable;

pub struct Scripts {
    folder: PathBuf,
    written: HashMap<ScriptKey, Weak<ScriptFile>>,
    /// For each script that is being written, the tasks that wait for it.
    waiting: HashMap<ScriptKey, Vec<Start>>,
}

/// A job's id and revision, and its submit time, since an id can come again after a restore from backup.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ScriptKey(JobId, u32, i64);

impl ScriptKey {
    pub fn of(job: &JobDefinition) -> Self {
        Self(job.id, job.revision, job.submitted_at.0)
    }
}

/// Dropping it removes the file, on another thread.
pub struct ScriptFile {
    pub path: PathBuf,
    folder: Option<tempfile::TempDir>,
}

impl Drop for ScriptFile {
    fn drop(&mut self) {
        if let (Some(folder), Ok(runtime)) = (self.folder.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(|| drop(folder));
        }
    }
}

impl Scripts {
    /// Clears away what an earlier Agent left in `folder`.
    pub fn new(folder: PathBuf, for_all_users: bool) -> io::Result<Self> {
        if folder.exists() {
            std::fs::remove_dir_all(&folder)?;
        }
        std::fs::create_dir(&folder)?;
        if for_all_users {
            make_passable(&folder)?;
        }
        Ok(Self { folder, written: HashMap::new(), waiting: HashMap::new() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn written(&self, job: &JobDefinition) -> Option<Rc<ScriptFile>> {
        self.written.get(&ScriptKey::of(job))?.upgrade()
    }

    /// Keeps a task until its job's script is written. Unless that is under way, this gives the writing, which blocks.
    pub fn wait(
        &mut self,
        start: Start,
        login: Option<Login>,
    ) -> Option<impl FnOnce() -> io::Result<ScriptFile> + use<>> {
        let (job, folder, key) = (start.job.clone(), self.folder.clone(), ScriptKey::of(&start.job));
        let is_first = !self.waiting.contains_key(&key);
        self.waiting.entry(key).or_default().push(start);
        is_first.then_some(move || write(&folder, &job, login.as_ref()))
    }

    /// The file stays for as long as someone holds the result.
    pub fn keep(&mut self, key: ScriptKey, file: ScriptFile) -> Rc<ScriptFile> {
        let file = Rc::new(file);
        self.written.retain(|_, file| file.strong_count() > 0);
        self.written.insert(key, Rc::downgrade(&file));
        file
    }

    pub fn take_waiting(&mut self, key: ScriptKey) -> Vec<Start> {
        self.waiting.remove(&key).unwrap_or_default()
    }

    pub fn is_waiting(&self, key: AttemptKey) -> bool {
        self.waiting.values().flatten().any(|start| start.key == key)
    }

    /// Returns whether the task was waiting for its script.
    pub fn forget(&mut self, key: AttemptKey) -> bool {
        self.waiting.values_mut().any(|waiting| waiting.extract_if(.., |start| start.key == key).count() > 0)
    }

    /// Blocks. It is for an Agent that stops, and so cannot leave the removal to another thread.
    pub fn remove_all(&self) {
        for entry in self.folder.read_dir().into_iter().flatten().flatten() {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

fn write(folder: &Path, job: &JobDefinition, login: Option<&Login>) -> io::Result<ScriptFile> {
    let Program::Script { file_name, text } = &job.spec.program else { return Err(io::ErrorKind::InvalidInput.into()) };
    let folder = tempfile::TempDir::with_prefix_in(format!("{}-", job.id), folder)?;
    let path = folder.path().join(file_name.as_os_str());
    std::fs::write(&path, &text.0)?;
    if let Some(login) = login {
        make_passable(folder.path())?;
        crate::exec::users::lend(&path, login)?;
    }
    Ok(ScriptFile { path, folder: Some(folder) })
}
