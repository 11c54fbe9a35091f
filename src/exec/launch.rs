//! Turns a job and a task into a started process, or into the reason why there is none.

use std::collections::HashSet;
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::CpuSet;

use super::spawn::{Outlet, Plan, SHELL, Stage, spawn};
use crate::messages::runner::{Assignment, Gpu, Hooks, Login, RunnerSetup, TaskStart};
use crate::model::outcome::Reason;
use crate::model::spec::{JobDefinition, Program, Sink, variable_name};
use crate::model::sweep::{Sweep, fill};
use crate::model::text::OsText;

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
    script: Option<PathBuf>,
    /// The variables that dunlin sets for the whole job.
    own_variables: [Vec<u8>; 3],
    /// Each task of a sweep has its own instead.
    invocation: Invocation,
}

#[derive(Default)]
struct Invocation {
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
        let own_variables = [
            format!("DUNLIN_JOB_ID={}", job.id).into_bytes(),
            format!("DUNLIN_NODE={}", setup.node).into_bytes(),
            [b"DUNLIN_SOCKET=", setup.socket.as_os_str().as_bytes()].concat(),
        ];
        let (node, gpus) = (setup.node.clone(), setup.gpus.offered.clone());
        let binds = setup.cgroup.as_ref().is_none_or(|node| node.cpuset.is_none());
        let mut launcher =
            Self { job, hooks, login, node, gpus, binds, script, own_variables, invocation: Invocation::default() };
        launcher.invocation = launcher.invocation(None);
        launcher
    }

    fn invocation(&self, row: Option<(&Sweep, &OsText)>) -> Invocation {
        let spec = &self.job.spec;
        let expand = |text: &[u8]| row.map_or_else(|| text.to_vec(), |(sweep, row)| sweep.expand(text, row));
        let mut argv = match &spec.program {
            Program::Command(command) => vec![c_string(expand(&command.0))],
            Program::Script { text, .. } => {
                let script = c_string(self.script.clone().unwrap_or_default().as_os_str().as_bytes());
                interpreter(&text.0).into_iter().chain([script]).collect()
            }
        };
        argv.extend(spec.args.iter().map(|arg| c_string(expand(&arg.0))));

        let own_folder = row.and_then(|(sweep, _)| sweep.cwd.as_ref()).map(|cwd| OsText(expand(&cwd.0)));
        let own_folder = own_folder.map(|cwd| OsText::from(Path::new(spec.cwd.as_os_str()).join(cwd.as_os_str())));
        let mut set: Vec<Vec<u8>> = own_folder.iter().map(|cwd| [b"PWD=", &cwd.0[..]].concat()).collect();
        set.extend(spec.env.iter().map(|entry| {
            let (name, value) = entry.0.split_at(variable_name(&entry.0).len());
            [name, &expand(value)].concat()
        }));
        set.extend(row.into_iter().flat_map(|(sweep, row)| sweep.variables(row)));
        let set = set.iter().chain(&self.own_variables).map(Vec::as_slice);
        let mut entries: Vec<&[u8]> = self.job.environment.entries().chain(set).collect();
        // The last of a name wins.
        let mut seen = HashSet::from(PER_TASK.map(str::as_bytes));
        entries.reverse();
        entries.retain(|entry| seen.insert(variable_name(entry)));
        entries.reverse();

        let path = entries.iter().find_map(|entry| entry.strip_prefix(b"PATH=")).unwrap_or(DEFAULT_PATH);
        let programs = candidates(argv[0].as_bytes(), path);
        let env = entries.into_iter().map(c_string).collect();
        Invocation { programs, argv, env, cwd: c_string(&own_folder.as_ref().unwrap_or(&spec.cwd).0) }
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
        let missing = || (Reason::Launch, "its row is missing from the server's store".to_owned());
        let row = spec
            .sweep
            .as_ref()
            .map(|sweep| task.row.as_ref().map(|row| (sweep, row)).ok_or_else(missing))
            .transpose()?;
        let own_invocation = row.map(|_| self.invocation(row));
        let Invocation { programs, argv, env, cwd } = own_invocation.as_ref().unwrap_or(&self.invocation);
        let pipe = |sink: &Sink| (*sink == Sink::Capture).then(|| self.pipe()).transpose();
        let pipes = pipe(&spec.stdout).and_then(|out| Ok([out, pipe(&spec.stderr)?]));
        let pipes = pipes.map_err(|errno| (Reason::Launch, format!("cannot make a pipe for the output: {errno}")))?;
        let [stdout, stderr] =
            [(0, &spec.stdout), (1, &spec.stderr)].map(|(stream, sink)| match (sink, &pipes[stream]) {
                (Sink::File(pattern), _) => self.file(&pattern.0, task, stream),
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
            programs,
            argv,
            envp: env.iter().chain(&own).map(CString::as_c_str).collect(),
            cwd,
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

    fn file(&self, pattern: &[u8], task: &TaskStart, stream: usize) -> Outlet<'static> {
        let numbers = [("job", self.job.id.0), ("task", task.index.into()), ("attempt", task.attempt.into())];
        let sweep = self.job.spec.sweep.as_ref();
        let mut names_task = sweep.is_some_and(|sweep| sweep.own_files[stream]);
        let path = fill(pattern, |name| {
            names_task |= name == b"task";
            let number = numbers
                .iter()
                .find(|(own, _)| own.as_bytes() == name)
                .map(|(_, number)| number.to_string().into_bytes());
            number.or_else(|| Some(sweep?.value(name, task.row.as_ref()?)?.to_vec()))
        });
        let folders = (1..path.len()).filter(|end| path[*end] == b'/').map(|end| c_string(&path[..end])).collect();
        // A file that tasks share is never emptied: one would wipe out what the others wrote.
        Outlet::File { path: c_string(path), folders, truncate: names_task || self.job.spec.array.count() == 1 }
    }

    fn explain(&self, plan: &Plan, stage: Stage, error: &io::Error) -> String {
        let (node, cwd) = (&self.node, as_path(plan.cwd));
        match (stage, &plan.stdout, &plan.stderr) {
            (Stage::Folder, ..) => {
                format!("cannot enter the folder {} on {node}: {error}; choose another with --cwd", cwd.display())
            }
            (Stage::Stdout, Outlet::File { path, .. }, _) | (Stage::Stderr, _, Outlet::File { path, .. }) => {
                format!("cannot write to {} on {node}: {error}", cwd.join(as_path(path)).display())
            }
            (Stage::Program, ..) => {
                let exists = |program: &CString| cwd.join(as_path(program)).is_file();
                let hint = match error.kind() {
                    io::ErrorKind::NotFound if plan.programs.iter().any(exists) => {
                        "; the file is there, so its interpreter is missing or its #! line ends in CRLF"
                    }
                    _ => "",
                };
                format!("cannot run {} on {node}: {error}{hint}", as_path(&plan.argv[0]).display())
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

fn as_path(text: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(text.to_bytes()))
}
