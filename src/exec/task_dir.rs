//! A task's own folder on its node: its scratch folder, and what MPI needs to find its other nodes. Beside those of all tasks
//! lies each user's cache of staged files.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rand::distr::{Alphanumeric, SampleString};

use crate::compat::job::System;
use crate::messages::wire::helper::REMOTE_SHELL;
use crate::messages::wire::runner::{Login, RunnerSetup, TaskStart};
use crate::model::environment::{MPI_BINDINGS, MPI_SETTINGS, SHORT_TASK_FOLDER};
use crate::model::spec::JobSpec;

const CACHE: &str = "cache-";
const TASK: &str = "t";
/// A Unix socket's path has 107 bytes at most, of which Ray needs 69 beneath `TMPDIR`.
const TMPDIR_BYTES: usize = 38;
/// The name of a link in the task's folder. It points at the short link to that folder, so that the short link can be
/// found and removed.
const SHORT_LINK: &str = "short";
/// Where Open MPI keeps its shared memory and its other files.
pub const NODE_VARIABLES: [&str; 2] = ["OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_orte_tmpdir_base"];
/// The name of a link in the task's folder to a folder in memory.
const SHARED_MEMORY: &str = "shm";
const CACHED_FOR: Duration = Duration::from_secs(24 * 3600);
/// The caches leave a tenth of the file system free, within these bounds. The lower one is more than tasks write between two
/// of the agent's looks.
const KEPT_FREE: (u64, u64) = (2 << 30, 8 << 30);

/// A task's folder, which is removed when this is dropped.
pub struct TaskDir {
    folder: PathBuf,
    pub cache: PathBuf,
    /// The file in which a helper lists what it has staged in, if some of that could be staged out again.
    pub manifest: Option<PathBuf>,
    /// The `NAME=VALUE` entries with which a task finds these folders and files.
    pub variables: Vec<OsString>,
}

/// Makes a folder with exactly this mode, whatever the umask.
fn make_folder(path: &Path, mode: u32, owner: Option<&Login>) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    owner.map_or(Ok(()), |owner| chown(path, Some(owner.uid), Some(owner.gid)))
}

fn unless_there(made: io::Result<()>) -> io::Result<()> {
    made.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

/// Whether `base` is a real folder of this user's. It lies where anyone could have put a link, or a folder of their
/// own.
fn is_own(base: &Path) -> bool {
    base.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
}

impl TaskDir {
    /// Makes a task's folder. Gives None for a task that needs none.
    pub fn prepare(
        setup: &RunnerSetup,
        spec: &JobSpec,
        task: &TaskStart,
        login: Option<&Login>,
        node_file: Option<(&str, String)>,
    ) -> io::Result<Option<Self>> {
        let base = &setup.scratch;
        let wants_scratch = spec.scratch || spec.is_staged();
        if !wants_scratch && spec.nodes.is_none() && node_file.is_none() {
            return Ok(None);
        }
        unless_there(make_folder(base, 0o711, None))?;
        if !is_own(base) {
            return Err(io::Error::other("it belongs to another user"));
        }
        let folder = base.join(folder_name(rustix::process::getpid().as_raw_pid()));
        make_folder(&folder, 0o711, None)?;
        let cache = base.join(format!("{CACHE}{}", login.map_or("own".into(), |login| login.uid.to_string())));
        let mut task_dir = Self { folder, cache, manifest: None, variables: Vec::new() };
        if !spec.stage_in.is_empty() {
            unless_there(make_folder(&task_dir.cache, 0o700, None))?;
            // The owner is set each time, since another runner may have made the folder only a moment ago.
            login.map(|login| chown(&task_dir.cache, Some(login.uid), Some(login.gid))).transpose()?;
        }
        ["scratch", "tmp"].iter().try_for_each(|name| make_folder(&task_dir.folder.join(name), 0o700, login))?;
        if spec.transfers() || !spec.stage_out.is_empty() && spec.stage_in.iter().any(|item| item.in_place) {
            make_folder(&task_dir.folder.join("manifest"), 0o700, login)?;
            task_dir.manifest = Some(task_dir.folder.join("manifest/files"));
        }
        task_dir.point("DUNLIN_SCRATCH", "scratch");
        let tmp = task_dir.short_tmp();
        if wants_scratch {
            task_dir.set("TMPDIR", &tmp);
        }
        if let Some(variable) = spec.system().and_then(System::tmp_variable) {
            task_dir.set(variable, &tmp);
        }
        if let Some(variable) = spec.system().and_then(System::scratch_variable) {
            task_dir.point(variable, "scratch");
        }
        if let Some((variable, text)) = node_file {
            task_dir.write("slots", text)?;
            task_dir.point(variable, "slots");
        }
        if spec.nodes.is_some() {
            let cpus_per_rank = spec.compat.as_ref().and_then(|compat| compat.cpus_per_rank).unwrap_or(1).max(1);
            task_dir.prepare_mpi(
                task,
                cpus_per_rank.into(),
                login,
                setup.cgroup.as_ref().is_some_and(|node| node.cpuset.is_some()),
            )?;
        }
        Ok(Some(task_dir))
    }

    pub fn scratch(&self) -> PathBuf {
        self.folder.join("scratch")
    }

    fn write(&self, name: &str, text: String) -> io::Result<()> {
        fs::write(self.folder.join(name), text)?;
        fs::set_permissions(self.folder.join(name), Permissions::from_mode(0o644))
    }

    fn set(&mut self, variable: &str, path: &Path) {
        self.variables.push(OsString::from_iter([variable.as_ref(), "=".as_ref(), path.as_os_str()]));
    }

    fn point(&mut self, variable: &str, name: &str) {
        self.set(variable, &self.folder.join(name));
    }

    /// The temporary folder, by a path that leaves room for sockets in it. The link leads to the folder above it, since
    /// `cp -r $TMPDIR` would copy only a link.
    fn short_tmp(&self) -> PathBuf {
        let real = self.folder.join("tmp");
        let link = PathBuf::from(format!("{SHORT_TASK_FOLDER}{}", Alphanumeric.sample_string(&mut rand::rng(), 10)));
        let is_linked = real.as_os_str().len() > TMPDIR_BYTES
            && symlink(&link, self.folder.join(SHORT_LINK)).and_then(|()| symlink(&self.folder, &link)).is_ok();
        if is_linked { link.join("tmp") } else { real }
    }

    /// `mpirun` starts its helpers through what it takes for `rsh`. Open MPI 5 reads the names with PRTE.
    fn prepare_mpi(
        &mut self,
        task: &TaskStart,
        cpus_per_rank: u64,
        login: Option<&Login>,
        has_cpuset: bool,
    ) -> io::Result<()> {
        for (name, separator) in [("nodes", None), ("hydra-hosts", Some(":")), ("ompi-hosts", Some(" slots="))] {
            let lines = task.allocation.iter().map(|share| match separator {
                Some(separator) => {
                    format!("{}{separator}{}\n", share.node, (share.resources.cpus / cpus_per_rank).max(1))
                }
                None => format!("{}\n", share.node),
            });
            self.write(name, lines.collect())?;
        }
        symlink(super::process::installed_binary()?, self.folder.join(REMOTE_SHELL))?;
        // Open MPI names its files after the host, which nodes may share. `mpirun` would pass the lead's names on to all.
        if task.follows {
            let shared_memory = Path::new("/dev/shm").join(format!("dunlin-{:016x}", rand::random::<u64>()));
            symlink(&shared_memory, self.folder.join(SHARED_MEMORY))?;
            if make_folder(&shared_memory, 0o700, login).is_ok() {
                self.point(NODE_VARIABLES[0], SHARED_MEMORY);
            }
            self.point(NODE_VARIABLES[1], "tmp");
        }
        let paths = [
            ("DUNLIN_NODE_FILE", "nodes"),
            ("HYDRA_HOST_FILE", "hydra-hosts"),
            ("HYDRA_LAUNCHER_EXEC", REMOTE_SHELL),
            ("OMPI_MCA_orte_default_hostfile", "ompi-hosts"),
            ("PRTE_MCA_prte_default_hostfile", "ompi-hosts"),
            ("OMPI_MCA_plm_rsh_agent", REMOTE_SHELL),
            ("PRTE_MCA_plm_ssh_agent", REMOTE_SHELL),
        ];
        paths.into_iter().for_each(|(variable, name)| self.point(variable, name));
        let [unbound_5, by_hardware_threads_5, unbound, yields_when_idle, by_hardware_threads] = MPI_BINDINGS;
        let binding: &[&str] = match task.cpus[..] {
            [] => &[unbound, unbound_5, yields_when_idle],
            _ if has_cpuset => &[by_hardware_threads, by_hardware_threads_5],
            // Left to itself, Open MPI would bind every task to the host's first cores.
            _ => &[unbound, unbound_5],
        };
        self.variables.extend(MPI_SETTINGS.iter().chain(binding).map(OsString::from));
        Ok(())
    }
}

impl Drop for TaskDir {
    fn drop(&mut self) {
        vacate(&self.folder);
    }
}

/// The name of a task's folder. It has a random part, since other users can pass through the folder above it.
fn folder_name(runner: i32) -> String {
    format!("{TASK}{runner}-{}", Alphanumeric.sample_string(&mut rand::rng(), 8))
}

fn vacate(task_dir: &Path) {
    task_dir.join(SHARED_MEMORY).read_link().iter().for_each(|folder| remove(folder));
    task_dir.join(SHORT_LINK).read_link().iter().for_each(|link| drop(fs::remove_file(link)));
    remove(task_dir);
}

/// Removes all of the node's task folders and caches beneath `base`.
pub fn remove_all(base: &Path) {
    entries_named(base, TASK).iter().for_each(|folder| vacate(folder));
    remove(base);
}

/// Removes a folder with all that is in it, read-only folders too.
fn remove(folder: &Path) {
    fn unlock(folder: &Path) {
        let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .for_each(|entry| unlock(&entry.path()));
    }
    // Root can remove read-only folders without changing their modes, and must not follow what a user may have swapped
    // for a link.
    let is_locked = fs::remove_dir_all(folder).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
    if is_locked && !rustix::process::geteuid().is_root() && is_own(folder) {
        unlock(folder);
        let _ = fs::remove_dir_all(folder);
    }
}

fn entries_named(base: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = is_own(base).then(|| base.read_dir().ok()).flatten().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect()
}

/// Removes the task folders that a dead runner has left.
pub fn remove_those_of(base: &Path, runner: i32) {
    entries_named(base, &format!("{TASK}{runner}-")).iter().for_each(|folder| vacate(folder));
}

/// Whether the file system of this path leaves tasks enough room once this many more bytes are on it.
pub fn has_room_for_cache(path: &Path, more: u64) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|system| {
        let kept_free = (system.f_blocks.saturating_mul(system.f_frsize) / 10).clamp(KEPT_FREE.0, KEPT_FREE.1);
        system.f_bavail.saturating_mul(system.f_frsize) >= kept_free + more
    })
}

pub fn trim_caches_if_tight(base: &Path) {
    if !has_room_for_cache(base, 0) {
        trim_caches(base);
    }
}

/// Removes staged files that no task has used for long, and more while the disk is tight, the oldest first. One that is being
/// read stays readable.
pub fn trim_caches(base: &Path) {
    let files =
        entries_named(base, CACHE).into_iter().flat_map(|cache| cache.read_dir().into_iter().flatten().flatten());
    let mut files: Vec<_> =
        files.filter_map(|file| Some((file.metadata().ok()?.modified().ok()?, file.path()))).collect();
    files.sort_unstable();
    for (used_at, file) in files {
        if used_at.elapsed().is_ok_and(|age| age > CACHED_FOR) || !has_room_for_cache(base, 0) {
            let _ = fs::remove_file(file);
        }
    }
}
