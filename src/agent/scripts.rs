//! Jobs' scripts as files in the node's folder, each for as long as a runner has its job.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use crate::messages::wire::runner::Login;
use crate::model::ids::JobId;
use crate::model::spec::{JobDefinition, Program};
use crate::net::system::make_passable;

pub struct Scripts {
    folder: PathBuf,
    written: HashMap<(JobId, u32, i64), Weak<ScriptFile>>,
}

/// Removed when dropped.
pub struct ScriptFile {
    pub path: PathBuf,
    _folder: tempfile::TempDir,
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
        Ok(Self { folder, written: HashMap::new() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// None for a job that is a command.
    pub fn file_for(&mut self, job: &JobDefinition, login: Option<&Login>) -> io::Result<Option<Rc<ScriptFile>>> {
        let Program::Script { file_name, text } = &job.spec.program else { return Ok(None) };
        // With its time, since an id can come again after a restore from backup.
        let key = (job.id, job.revision, job.submitted_at.0);
        if let Some(file) = self.written.get(&key).and_then(Weak::upgrade) {
            return Ok(Some(file));
        }
        let folder = tempfile::TempDir::with_prefix_in(format!("{}-", job.id), &self.folder)?;
        let path = folder.path().join(file_name.as_os_str());
        std::fs::write(&path, &text.0)?;
        if let Some(login) = login {
            make_passable(folder.path())?;
            crate::exec::users::lend(&path, login)?;
        }
        let file = Rc::new(ScriptFile { path, _folder: folder });
        self.written.retain(|_, file| file.strong_count() > 0);
        self.written.insert(key, Rc::downgrade(&file));
        Ok(Some(file))
    }
}
