//! Turns a job and a task into a started process, or into the reason why there is none.

use std::collections::HashSet;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::CpuSet;

use super::spawn::{Outlet, Plan, SHELL, Stage, spawn};
use crate::messages::runner::{Assignment, Gpu, Hooks, Login, RunnerSetup, TaskStart};
use crate::model::outcome::Reason;
use crate::model::spec::{JobDefinition, Program, Sink, variable_name};

/// For a task that has no `PATH`.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

const PER_TASK: [&str; 4] = ["DUNLIN_TASK_ID", "DUNLIN_ATTEMPT", "DUNLIN_CPUS", "CUDA_VISIBLE_DEVICES"];

/// All that the tasks of one job have in common, worked out once.
pub struct Launcher {
    pub job: Arc<JobDefinition>,
    pub hooks: Hooks,
    login: Option<Login>,
    node: String,
    gpus: Vec<Gpu>,
    /// Whether tasks are bound to their CPUs by affinity, for want of a cpuset.
    binds: bool,
    programs: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
    cwd: CString,
}

pub struct Launched {
    pub pid: Pid,
    /// The read ends for stdout and stderr, where they are captured.
    pub pipes: [Option<OwnedFd>; 2],
}

impl Launcher {
    pub fn new(Assignment { job, script, login, hooks }: Assignment, setup: &RunnerSetup) -> Self {
        let spec = &job.spec;
        let mut argv = match &spec.program {
            Program::Command(command) => vec![c_string(&command.0)],
            Program::Script { text, .. } => {
                let script = c_string(script.unwrap_or_default().as_os_str().as_bytes());
                interpreter(&text.0).into_iter().chain([script]).collect()
            }
        };
        argv.extend(spec.args.iter().map(|arg| c_string(&arg.0)));

        let own = [
            format!("DUNLIN_JOB_ID={}", job.id).into_bytes(),
            format!("DUNLIN_NODE={}", setup.node).into_bytes(),
            [b"DUNLIN_SOCKET=", setup.socket.as_os_str().as_bytes()].concat(),
        ];
        let given = job.environment.entries().chain(spec.env.iter().map(|entry| &entry.0[..]));
        let mut entries: Vec<&[u8]> = given.chain(own.iter().map(Vec::as_slice)).collect();
        // The last of a name wins.
        let mut seen = HashSet::from(PER_TASK.map(str::as_bytes));
        entries.reverse();
        entries.retain(|entry| seen.insert(variable_name(entry)));
        entries.reverse();

        let path = entries.iter().find_map(|entry| entry.strip_prefix(b"PATH=")).unwrap_or(DEFAULT_PATH);
        let programs = candidates(argv[0].as_bytes(), path);
        let env = entries.into_iter().map(c_string).collect();
        let (gpus, binds) =
            (setup.gpus.offered.clone(), setup.cgroup.as_ref().is_none_or(|node| node.cpuset.is_none()));
        Self {
            hooks,
            login,
            node: setup.node.clone(),
            gpus,
            binds,
            programs,
            argv,
            env,
            cwd: c_string(&spec.cwd.0),
            job,
        }
    }

    fn task_variables(&self, task: &TaskStart) -> [CString; 4] {
        let gpus: Vec<&str> = task.gpus.iter().filter_map(|at| Some(&*self.gpus.get(*at as usize)?.name)).collect();
        let values = [task.index.to_string(), task.attempt.to_string(), task.cpu_count.to_string(), gpus.join(",")];
        std::array::from_fn(|at| c_string(format!("{}={}", PER_TASK[at], values[at])))
    }

    /// None of them is a text that the user chose.
    pub fn hook_variables(&self, task: &TaskStart) -> Vec<CString> {
        let spec = &self.job.spec;
        let own = [
            format!("DUNLIN_JOB_ID={}", self.job.id),
            format!("DUNLIN_USER={}", self.job.owner),
            format!("DUNLIN_NODE={}", self.node),
            format!("DUNLIN_ACCOUNT={}", spec.account.as_deref().unwrap_or_default()),
            format!("DUNLIN_PARTITION={}", spec.partition.as_deref().unwrap_or_default()),
        ];
        own.map(c_string).into_iter().chain(self.task_variables(task)).collect()
    }

    fn pipe(&self) -> rustix::io::Result<(OwnedFd, OwnedFd)> {
        let ends = pipe_with(PipeFlags::CLOEXEC)?;
        // Or the task could not open /dev/stdout.
        if let Some(Login { uid, gid, .. }) = &self.login {
            rustix::fs::fchown(&ends.1, Some(Uid::from_raw(*uid)), Some(Gid::from_raw(*gid)))?;
        }
        Ok(ends)
    }

    /// The error names the path and what the system said.
    pub fn launch(
        &self,
        task: &TaskStart,
        lease_end: Option<Duration>,
        null: BorrowedFd,
        cgroups: &[BorrowedFd],
    ) -> Result<Launched, (Reason, String)> {
        let spec = &self.job.spec;
        let pipe = |sink: &Sink| (*sink == Sink::Capture).then(|| self.pipe()).transpose();
        let pipes = pipe(&spec.stdout).and_then(|out| Ok([out, pipe(&spec.stderr)?]));
        let pipes = pipes.map_err(|errno| (Reason::Launch, format!("cannot make a pipe for the output: {errno}")))?;
        let [stdout, stderr] = [(&spec.stdout, &pipes[0]), (&spec.stderr, &pipes[1])].map(|ends| match ends {
            (Sink::File(pattern), _) => self.file(&pattern.0, task.index, task.attempt),
            (_, Some((_, write_end))) => Outlet::Descriptor(write_end.as_fd()),
            (_, None) => Outlet::Descriptor(null),
        });
        let own = self.task_variables(task);
        let affinity = (self.binds && !task.cpus.is_empty()).then(|| {
            let mut cpus = CpuSet::new();
            task.cpus.iter().for_each(|cpu| cpus.set(*cpu));
            cpus
        });
        let plan = Plan {
            programs: &self.programs,
            argv: &self.argv,
            envp: self.env.iter().chain(&own).map(CString::as_c_str).collect(),
            cwd: &self.cwd,
            umask: spec.umask,
            lease_end,
            cgroups,
            affinity,
            login: self.login.as_ref(),
            stdin: null,
            stdout,
            stderr,
        };
        let pid = spawn(&plan).map_err(|(stage, error)| match stage {
            Stage::Lease => (Reason::NodeLost, "its node's lease ended before it could start".into()),
            _ => (Reason::Launch, self.explain(&plan, stage, &error)),
        })?;
        Ok(Launched { pid, pipes: pipes.map(|pipe| pipe.map(|(read_end, _)| read_end)) })
    }

    fn file(&self, pattern: &[u8], index: u32, attempt: u32) -> Outlet<'static> {
        let values = [("{job}", self.job.id.0), ("{task}", index.into()), ("{attempt}", attempt.into())];
        let (mut path, mut rest, mut names_task) = (Vec::new(), pattern, false);
        while let Some(&byte) = rest.first() {
            if let Some((name, value)) = values.iter().find(|(name, _)| rest.starts_with(name.as_bytes())) {
                path.extend_from_slice(value.to_string().as_bytes());
                names_task |= *name == "{task}";
                rest = &rest[name.len()..];
            } else {
                path.push(byte);
                rest = &rest[1..];
            }
        }
        let folders = (1..path.len()).filter(|end| path[*end] == b'/').map(|end| c_string(&path[..end])).collect();
        // A file that tasks share is never emptied: one would wipe out what the others wrote.
        Outlet::File { path: c_string(path), folders, truncate: names_task || self.job.spec.array.count() == 1 }
    }

    fn explain(&self, plan: &Plan, stage: Stage, error: &io::Error) -> String {
        let (node, cwd) = (&self.node, as_path(&self.cwd));
        match (stage, &plan.stdout, &plan.stderr) {
            (Stage::Folder, ..) => {
                format!("cannot enter the folder {} on {node}: {error}; choose another with --cwd", cwd.display())
            }
            (Stage::Stdout, Outlet::File { path, .. }, _) | (Stage::Stderr, _, Outlet::File { path, .. }) => {
                format!("cannot write to {} on {node}: {error}", cwd.join(as_path(path)).display())
            }
            (Stage::Program, ..) => {
                let exists = |program| cwd.join(as_path(program)).is_file();
                let hint = match error.kind() {
                    io::ErrorKind::NotFound if self.programs.iter().any(exists) => {
                        "; the file is there, so its interpreter is missing or its #! line ends in CRLF"
                    }
                    _ => "",
                };
                format!("cannot run {} on {node}: {error}{hint}", as_path(&self.argv[0]).display())
            }
            _ => format!("cannot start a process on {node}: {error}"),
        }
    }
}

/// Reads the `#!` line as the kernel would. Doing so here lets the script lie on a `noexec` mount.
fn interpreter(script: &[u8]) -> Vec<CString> {
    let first_line = script.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let line = first_line.strip_prefix(b"#!").unwrap_or_default().trim_ascii();
    let (program, argument) = line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len()));
    match (program, argument.trim_ascii()) {
        ([], _) => vec![SHELL.into()],
        (program, []) => vec![c_string(program)],
        (program, argument) => vec![c_string(program), c_string(argument)],
    }
}

fn candidates(program: &[u8], path: &[u8]) -> Vec<CString> {
    if program.is_empty() || program.contains(&b'/') {
        return vec![c_string(program)];
    }
    let folders = path.split(|byte| *byte == b':').map(|folder| if folder.is_empty() { b"." } else { folder });
    folders.map(|folder| c_string([folder, b"/", program].concat())).collect()
}

/// Specs are checked for NUL bytes at submit. A script's first line is not, and then names no interpreter that exists.
fn c_string(bytes: impl AsRef<[u8]>) -> CString {
    CString::new(bytes.as_ref()).unwrap_or_default()
}

fn as_path(text: &CString) -> &Path {
    Path::new(OsStr::from_bytes(text.as_bytes()))
}
