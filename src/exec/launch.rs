//! Turns a job and a task into a started process, or into the reason why there is none.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashSet};
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid};
use rustix::thread::CpuSet;

use super::spawn::{CheckedVariable, Outlet, Plan, SHELL, Spawner, Stage};
use super::task_dir::TaskDir;
use super::{context, hardware, threads};
use crate::compat::job::AttemptContext;
use crate::compat::job::task_override::TaskOverride;
use crate::messages::wire::codec;
use crate::messages::wire::helper::{TASK_HELPER, TaskHelperRequest, Work};
use crate::messages::wire::runner::{Assignment, Hooks, Login, RunnerSetup, TaskStart};
use crate::messages::wire::tunnel::MAIN_ATTACH_ID;
use crate::model::environment::FROM_PREEMPTIBLE;
use crate::model::environment::variable_name;
use crate::model::outcome::{Outcome, Reason};
use crate::model::resources::{Resources, Share};
use crate::model::spec::{Input, JobDefinition, Program, Sink};
use crate::model::sweep::{Sweep, placeholders};
use crate::model::text::OsText;
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::os::unix::fs::FileExt;

/// For a task that has no `PATH`.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

const NOTE_BYTES: usize = 400;
const BASH: &CStr = c"/bin/bash";
const OWN_PROGRAM: &CStr = c"/proc/self/exe";
const PER_TASK: [&str; 4] = ["DUNLIN_TASK_ID", "DUNLIN_ATTEMPT", "DUNLIN_CPUS", "CUDA_VISIBLE_DEVICES"];

/// All that the tasks of one job have in common, worked out once.
pub struct Launcher {
    pub job: Arc<JobDefinition>,
    pub hooks: Hooks,
    login: Option<Login>,
    setup: RunnerSetup,
    script: Option<PathBuf>,
    /// The variables that dunlin sets for the whole job.
    own_variables: Vec<Vec<u8>>,
    limits: Vec<(Resource, Rlimit)>,
    /// How the job's tasks are invoked. A task with a row or with a task folder has an invocation of its own instead.
    invocation: Invocation,
}

#[derive(Default)]
struct Invocation {
    programs: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
    checked_variables: Vec<CheckedVariable>,
    cwd: CString,
}

pub struct Launched {
    pub pid: Pid,
    /// The read ends for stdout and stderr, where they are captured.
    pub pipes: [Option<OwnedFd>; 2],
    /// The write end for stdin, where a client feeds that.
    pub input: Option<OwnedFd>,
}

/// One task, ready to be started.
pub struct Prepared<'a> {
    pub launcher: &'a Launcher,
    pub task: &'a TaskStart,
    pub task_dir: Option<TaskDir>,
    pub task_override: Option<TaskOverride>,
    own_invocation: Option<Invocation>,
    variables: Vec<CString>,
    /// How many of the task's variables are surely not in the invocation. The rest replace those of the invocation.
    new_variables: usize,
    /// Where the helpers of its steps name the leftover processes that they had to kill.
    step_notes: OnceCell<File>,
    null: BorrowedFd<'a>,
    spawner: &'a Spawner,
}

impl Launcher {
    pub fn new(Assignment { job, script, login, hooks }: Assignment, setup: &RunnerSetup) -> Self {
        let mut own_variables = vec![
            format!("DUNLIN_JOB_ID={}", job.id).into_bytes(),
            format!("DUNLIN_NODE={}", setup.node).into_bytes(),
            [b"DUNLIN_SOCKET=", setup.socket.as_os_str().as_bytes()].concat(),
        ];
        if job.spec.preemptible {
            own_variables.push(format!("{FROM_PREEMPTIBLE}=1").into_bytes());
        }
        let (setup, invocation) = (setup.clone(), Invocation::default());
        let limits = context::limits(&job.environment);
        let mut launcher = Self { job, hooks, login, setup, script, own_variables, limits, invocation };
        launcher.invocation = launcher.invocation(None, None, None);
        launcher
    }

    pub fn prepare<'a>(
        &'a self,
        task: &'a TaskStart,
        null: BorrowedFd<'a>,
        spawner: &'a Spawner,
    ) -> Result<Prepared<'a>, String> {
        let spec = &self.job.spec;
        let row = spec.sweep.as_ref().map(|sweep| task.row.as_ref().map(|row| (sweep, row)));
        let row = row.map(|row| row.ok_or("its row is missing from the server's store")).transpose()?;
        let task_override =
            spec.task_override(self.job.id, task.attempt, row.map(|(_, row)| &*row.0)).map_err(|cause| cause.0)?;
        let node_file = spec
            .compat
            .as_ref()
            .and_then(|_| self.with_attempt_context(task, |attempt_context| attempt_context.node_file()));
        let task_dir = TaskDir::prepare(&self.setup, spec, task, self.login.as_ref(), node_file).map_err(|error| {
            format!("cannot make a scratch folder in {} on {}: {error}", self.setup.scratch.display(), self.setup.node)
        })?;
        let own_invocation = (row.is_some() || task_dir.is_some() || task_override.is_some()).then(|| {
            self.invocation(row.filter(|_| task_override.is_none()), task_dir.as_ref(), task_override.as_ref())
        });
        let confines_gpus = self.setup.cgroup.as_ref().is_some_and(|node| node.devices.is_some());
        let mut variables = Vec::from(self.task_variables(task, confines_gpus));
        variables.extend(self.thread_variables(task, own_invocation.as_ref().unwrap_or(&self.invocation)));
        let new_variables = variables.len();
        variables.extend(self.device_order(task));
        if spec.compat.is_some() {
            let own = || (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
            let (uid, gid) = self.login.as_ref().map_or_else(own, |login| (login.uid, login.gid));
            let all = BTreeMap::from_iter(
                self.with_attempt_context(task, |attempt_context| attempt_context.command_variables(uid, gid)),
            );
            variables.extend(all.into_iter().map(|(name, value)| c_string(format!("{name}={value}"))));
        }
        let step_notes = OnceCell::new();
        Ok(Prepared {
            launcher: self,
            task,
            task_dir,
            task_override,
            own_invocation,
            variables,
            new_variables,
            step_notes,
            null,
            spawner,
        })
    }

    fn thread_variables(&self, task: &TaskStart, invocation: &Invocation) -> impl Iterator<Item = CString> {
        let has_cpuset = self.setup.cgroup.as_ref().is_some_and(|node| node.cpuset.is_some());
        let is_confined = !task.cpus.is_empty() && (has_cpuset || self.setup.binds);
        let is_set = |name: &str| {
            invocation
                .env
                .iter()
                .any(|entry| entry.as_bytes().strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"=")))
        };
        let defaults = threads::defaults(task.cpu_count, is_confined, is_set);
        defaults.into_iter().map(|(name, value)| c_string(format!("{name}={value}")))
    }

    fn with_attempt_context<T>(&self, task: &TaskStart, use_it: impl FnOnce(AttemptContext) -> T) -> T {
        let resources = Resources { cpus: task.cpu_count, mem: task.mem };
        let own = [Share { node: self.setup.node.clone(), resources, gpus: task.gpus.clone() }];
        let (JobDefinition { id, owner, spec, .. }, shares) =
            (&*self.job, if task.allocation.is_empty() { &own } else { &task.allocation[..] });
        use_it(AttemptContext { job: *id, owner, spec, index: task.index, attempt: task.attempt, shares })
    }

    fn invocation(
        &self,
        row: Option<(&Sweep, &OsText)>,
        task_dir: Option<&TaskDir>,
        task_override: Option<&TaskOverride>,
    ) -> Invocation {
        let spec = &self.job.spec;
        let expand = |text: &[u8]| row.map_or_else(|| text.to_vec(), |(sweep, row)| sweep.expand(text, row));
        let mut argv = match &spec.program {
            Program::Command(command) => vec![c_string(match task_override {
                Some(task_override) if task_override.local(&task_override.program) != task_override.program => {
                    format!("./{}", task_override.local(&task_override.program)).into()
                }
                Some(task_override) => task_override.program.clone().into(),
                None => expand(&command.0),
            })],
            Program::Script { text, .. } => {
                let script = c_string(self.script.clone().unwrap_or_default().as_os_str().as_bytes());
                interpreter(&text.0).into_iter().chain([script]).collect()
            }
        };
        argv.extend(spec.args.iter().map(|arg| c_string(expand(&arg.0))));
        argv.extend(task_override.iter().flat_map(|task_override| &task_override.args).map(c_string));

        let own_folder = row.and_then(|(sweep, _)| sweep.cwd.as_ref()).map(|cwd| OsText(expand(&cwd.0)));
        let own_folder = own_folder.map(|cwd| OsText::from(Path::new(spec.cwd.as_os_str()).join(cwd.as_os_str())));
        let own_folder = task_override.map(|task_override| (&task_override.folder).into()).or(own_folder);
        let own_folder = task_dir.filter(|_| spec.is_staged()).map(|task_dir| task_dir.scratch().into()).or(own_folder);
        let cwd = own_folder.as_ref().unwrap_or(&spec.cwd);
        let plain_cwd: std::path::PathBuf = std::path::Path::new(cwd.as_os_str()).components().collect();
        let mut set = vec![[b"PWD=", plain_cwd.as_os_str().as_encoded_bytes()].concat()];
        if task_dir.is_some() {
            set.push([b"DUNLIN_SUBMIT_DIR=", &spec.cwd.0[..]].concat());
        }
        let host_names = context::HOST_NAME_VARIABLES.iter().filter(|name| self.job.environment.get(name).is_some());
        set.extend(host_names.map(|name| format!("{name}={}", hardware::host_name()).into_bytes()));
        set.extend(task_dir.iter().flat_map(|task_dir| &task_dir.variables).map(|entry| entry.as_bytes().to_vec()));
        set.extend(spec.env.iter().map(|entry| {
            let (name, value) = entry.0.split_at(variable_name(&entry.0).len());
            [name, &expand(value)].concat()
        }));
        set.extend(
            task_override.iter().flat_map(|task_override| &task_override.env).map(|entry| entry.clone().into_bytes()),
        );
        set.extend(row.into_iter().flat_map(|(sweep, row)| sweep.variables(row)));
        let set = set.iter().chain(&self.own_variables).map(Vec::as_slice);
        let foreign = context::foreign_variables(&self.job.environment);
        let is_named = |entry: &[u8], name: &str| variable_name(entry) == name.as_bytes();
        let mut entries: Vec<&[u8]> = self.job.environment.entries().collect();
        entries.retain(|entry| !foreign.iter().any(|name| is_named(entry, name)));
        let mut checked_variables = Vec::new();
        for (name, fallback) in context::PATH_VARIABLES {
            let inherited = entries.extract_if(.., |entry| is_named(entry, name)).last();
            if let Some(entry) = inherited.filter(|_| !set.clone().any(|entry| is_named(entry, name))) {
                let path = c_string(entry.get(name.len() + 1..).unwrap_or_default());
                checked_variables.push(CheckedVariable { entry: c_string(entry), path, fallback });
            }
        }
        entries.extend(set);
        // Where a variable is given twice, the last value wins.
        let mut seen = HashSet::from(PER_TASK.map(str::as_bytes));
        entries.reverse();
        entries.retain(|entry| seen.insert(variable_name(entry)));
        entries.reverse();

        let path = entries.iter().find_map(|entry| entry.strip_prefix(b"PATH=")).unwrap_or(DEFAULT_PATH);
        let is_own_program = spec.compat.as_ref().is_some_and(|compat| compat.is_own_program);
        let programs = if is_own_program { vec![OWN_PROGRAM.into()] } else { candidates(argv[0].as_bytes(), path) };
        let env = entries.into_iter().map(c_string).collect();
        Invocation { programs, argv, env, checked_variables, cwd: c_string(&cwd.0) }
    }

    /// CUDA counts only the devices that a process may open, so a task that is confined to its own has them from 0 on.
    fn task_variables(&self, task: &TaskStart, confines_gpus: bool) -> [CString; 4] {
        let own = task.gpus.iter().filter_map(|at| self.setup.gpus.offered.get(*at as usize));
        let gpus: Vec<String> = own
            .enumerate()
            .map(|(place, gpu)| if confines_gpus { place.to_string() } else { gpu.name.clone() })
            .collect();
        let values = [task.index.to_string(), task.attempt.to_string(), task.cpu_count.to_string(), gpus.join(",")];
        std::array::from_fn(|at| c_string(format!("{}={}", PER_TASK[at], values[at])))
    }

    fn device_order(&self, task: &TaskStart) -> Option<CString> {
        (!task.gpus.is_empty()).then(|| c_string(format!("CUDA_DEVICE_ORDER={}", self.setup.gpus.order)))
    }

    /// The variables for a prolog or an epilog. None of them holds a text that the user chose.
    pub fn hook_variables(&self, task: &TaskStart) -> Vec<CString> {
        let spec = &self.job.spec;
        let own = [
            format!("DUNLIN_JOB_ID={}", self.job.id),
            format!("DUNLIN_USER={}", self.job.owner),
            format!("DUNLIN_NODE={}", self.setup.node),
            format!("DUNLIN_ACCOUNT={}", spec.account.as_deref().unwrap_or_default()),
            format!("DUNLIN_PARTITION={}", spec.partition.as_deref().unwrap_or_default()),
        ];
        own.map(c_string).into_iter().chain(self.task_variables(task, false)).chain(self.device_order(task)).collect()
    }

    fn pipe(&self) -> rustix::io::Result<(OwnedFd, OwnedFd)> {
        let ends = pipe_with(PipeFlags::CLOEXEC)?;
        // The pipe must belong to the task's user, or the task could not open /dev/stdout.
        if let Some(Login { uid, gid, .. }) = &self.login {
            rustix::fs::fchown(&ends.1, Some(Uid::from_raw(*uid)), Some(Gid::from_raw(*gid)))?;
        }
        Ok(ends)
    }

    /// Expands the placeholders in a path. Also says whether the result differs for each task.
    fn expand_path(&self, pattern: &OsText, task: &TaskStart) -> (OsText, bool) {
        let spec = &self.job.spec;
        match &spec.compat {
            Some(_) => self.with_attempt_context(task, |attempt_context| attempt_context.path(&pattern.0, None)),
            None => (
                spec.fill_path(pattern, self.job.id, task.index, task.attempt, task.row.as_ref()),
                placeholders(&pattern.0).iter().any(|name| name == "task"),
            ),
        }
    }

    fn explain(&self, plan: &Plan, stage: Stage, error: &io::Error) -> String {
        let (node, cwd) = (&self.setup.node, as_path(plan.cwd));
        match (stage, &plan.stdout, &plan.stderr) {
            (Stage::Folder, ..) => {
                format!("cannot enter the folder {} on {node}: {error}; choose another with --cwd", cwd.display())
            }
            (Stage::Stdin, ..) => {
                format!(
                    "cannot read {} on {node}: {error}",
                    cwd.join(as_path(plan.stdin_file.as_deref().unwrap_or_default())).display()
                )
            }
            (Stage::Stdout, Outlet::File { path, .. }, _) | (Stage::Stderr, _, Outlet::File { path, .. }) => {
                format!("cannot write to {} on {node}: {error}", cwd.join(as_path(path)).display())
            }
            (Stage::Program, ..) => {
                let exists = |program: &CString| cwd.join(as_path(program)).is_file();
                let (name, here) = (plan.argv[0].as_bytes(), &plan.argv[0]);
                let hint = match error.kind() {
                    io::ErrorKind::NotFound if plan.programs.iter().any(exists) => {
                        "; the file is there, so its interpreter is missing or its #! line ends in CRLF"
                    }
                    io::ErrorKind::NotFound if name.contains(&b' ') => "; that is one word, so leave its quotes out",
                    io::ErrorKind::NotFound if name.contains(&b'/') => "",
                    io::ErrorKind::NotFound if exists(here) => "; it is not on PATH, so put ./ before it",
                    io::ErrorKind::NotFound => "; it is not on PATH",
                    io::ErrorKind::PermissionDenied if plan.programs.iter().any(exists) => "; it may need `chmod +x`",
                    _ => "",
                };
                format!("cannot run {} on {node}: {error}{hint}", as_path(&plan.argv[0]).display())
            }
            _ => format!("cannot start a process on {node}: {error}"),
        }
    }
}

impl Prepared<'_> {
    fn invocation(&self) -> &Invocation {
        self.own_invocation.as_ref().unwrap_or(&self.launcher.invocation)
    }

    /// The path for stdin, stdout or stderr, chosen by its descriptor, and whether each task has its own.
    fn stream_path(&self, stream: usize) -> Option<(OsText, bool)> {
        let spec = &self.launcher.job.spec;
        match &self.task_override {
            _ if self.task.follows => None,
            Some(task_override) => {
                let path = Some(&task_override.streams[stream]).filter(|path| !path.is_empty())?;
                Some((task_override.local(path).into(), false))
            }
            None => Some(
                self.launcher
                    .expand_path([spec.stdin.as_ref(), spec.stdout.path(), spec.stderr.path()][stream]?, self.task),
            ),
        }
    }

    /// The file for stdout (`stream` 0) or stderr (1), if that stream goes to a file.
    fn file(&self, stream: usize, may_empty: bool) -> Option<Outlet<'static>> {
        let (spec, (OsText(path), is_own)) = (&self.launcher.job.spec, self.stream_path(stream + 1)?);
        let is_own = is_own || spec.is_lone_task() || spec.sweep.as_ref().is_some_and(|sweep| sweep.own_files[stream]);
        let folders = (1..path.len()).filter(|end| path[*end] == b'/').map(|end| c_string(&path[..end])).collect();
        // A file that tasks share is never emptied: one would wipe out what the others wrote.
        Some(Outlet::File { path: c_string(path), folders, truncate: is_own && may_empty && !spec.appends })
    }

    /// Gives what writes into the job's stderr file why it was ended, since users of other schedulers look for that
    /// there. None means that there is nothing to write, or no such file.
    pub fn termination_message(&self, outcome: &Outcome) -> Option<impl FnOnce() -> io::Result<Pid>> {
        let (job, node) = (&self.launcher.job, &self.launcher.setup.node);
        job.spec.system().filter(|system| system.writes_termination_message())?;
        let cause = match outcome.reason? {
            Reason::TimeLimit => "CANCELLED DUE TO TIME LIMIT".into(),
            Reason::OutOfMemory => "KILLED FOR BEING OUT OF MEMORY (oom-kill)".into(),
            Reason::Evicted => "KILLED BECAUSE ITS NODE RAN OUT OF MEMORY".into(),
            Reason::Launch => format!("DID NOT START: {}", outcome.error.as_deref()?),
            _ => return None,
        };
        let (stderr, text) = (self.file(1, false)?, format!("dunlin: error: *** JOB {} ON {node} {cause} ***", job.id));
        Some(move || {
            let (programs, argv) = ([SHELL.into()], ["sh", "-c", "printf '%s\\n' \"$0\" >&2", &text].map(c_string));
            self.spawner
                .spawn(&Plan { programs: &programs, argv: &argv, stderr, ..self.plan(&[]) })
                .map_err(|(_, error)| error)
        })
    }

    fn plan<'a>(&'a self, cgroups: &'a [BorrowedFd<'a>]) -> Plan<'a> {
        let (launcher, Invocation { programs, argv, env, checked_variables, cwd }) = (self.launcher, self.invocation());
        let affinity = (launcher.setup.binds && !self.task.cpus.is_empty()).then(|| {
            let mut cpus = CpuSet::new();
            self.task.cpus.iter().for_each(|cpu| cpus.set(*cpu));
            cpus
        });
        let replaced: HashSet<&[u8]> =
            self.variables[self.new_variables..].iter().map(|entry| variable_name(entry.as_bytes())).collect();
        let is_replaced = |entry: &CString| !replaced.is_empty() && replaced.contains(variable_name(entry.as_bytes()));
        Plan {
            programs,
            argv,
            envp: env
                .iter()
                .filter(|entry| !is_replaced(entry))
                .chain(&self.variables)
                .map(CString::as_c_str)
                .collect(),
            checked_variables,
            cwd,
            umask: launcher.job.spec.umask,
            limits: &launcher.limits,
            lease_end: None,
            cgroups,
            affinity,
            login: launcher.login.as_ref(),
            stdin: self.null,
            stdin_file: None,
            stdout: Outlet::Descriptor(self.null),
            stderr: Outlet::Descriptor(self.null),
        }
    }

    /// Starts the task's command. An error names the path and what the system said.
    pub fn launch(&self, lease_end: Option<Duration>, cgroups: &[BorrowedFd]) -> Result<Launched, (Reason, String)> {
        let (launcher, spec) = (self.launcher, &self.launcher.job.spec);
        let sinks = if self.task.follows { [&Sink::Discard; 2] } else { [&spec.stdout, &spec.stderr] };
        let is_fed = matches!(spec.input, Input::Open | Input::Taken) && !self.task.follows;
        let pipe = |is_wanted: bool| {
            let made = is_wanted.then(|| launcher.pipe()).transpose();
            made.map_err(|errno| (Reason::Launch, format!("cannot make a pipe for the task: {errno}")))
        };
        let (input, pipes) = (pipe(is_fed)?, [pipe(*sinks[0] == Sink::Capture)?, pipe(*sinks[1] == Sink::Capture)?]);
        let [stdout, stderr] = [0, 1].map(|stream| match &pipes[stream] {
            Some((_, write_end)) => Outlet::Descriptor(write_end.as_fd()),
            None => self.file(stream, true).unwrap_or(Outlet::Descriptor(self.null)),
        });
        let stdin_file = self.stream_path(0).map(|(path, _)| c_string(path.0));
        let stdin = input.as_ref().map_or(self.null, |(read_end, _)| read_end.as_fd());
        let plan = Plan { lease_end, stdin, stdin_file, stdout, stderr, ..self.plan(cgroups) };
        let explain = |plan: &Plan, (stage, error)| match stage {
            Stage::Lease => (Reason::NodeLost, "its node's lease ended before it could start".into()),
            _ => (Reason::Launch, launcher.explain(plan, stage, &error)),
        };
        let pid = match spec.input {
            _ if self.task.follows => self.spawn_helper(Work::Wait, Plan { limits: &[], ..plan }, explain),
            Input::Terminal => {
                let command = plan.argv.iter().map(|word| OsText(word.as_bytes().into())).collect();
                let (cpus, cpu_count) = (Vec::new(), self.task.cpu_count);
                let plan = Plan { stdout: Outlet::Descriptor(self.step_notes()), ..plan };
                self.spawn_helper(Work::Step { attach_id: MAIN_ATTACH_ID, command, cpus, cpu_count }, plan, explain)
            }
            _ => self.spawner.spawn(&plan).map_err(|failure| explain(&plan, failure)),
        }?;
        let (input, pipes) =
            (input.map(|(_, write_end)| write_end), pipes.map(|pipe| pipe.map(|(read_end, _)| read_end)));
        Ok(Launched { pid, pipes, input })
    }

    /// Starts a helper with the task's user and environment. Only the helper of a step gets the task's limits, which it
    /// passes on to the user's processes.
    pub fn send_helper(&self, work: Work, cgroups: &[BorrowedFd], output: Option<BorrowedFd>) -> io::Result<Pid> {
        let (plan, output) = (self.plan(cgroups), output.unwrap_or(self.null));
        let (stdout, stderr, limits) = match work {
            Work::Step { .. } => (self.step_notes(), self.null, plan.limits),
            // The helper that feeds stdin writes the input to its stdout, so its error messages must not go there.
            Work::Feed { .. } => (output, self.null, &[][..]),
            _ => (output, output, &[][..]),
        };
        let [stdout, stderr] = [stdout, stderr].map(Outlet::Descriptor);
        self.spawn_helper(work, Plan { stdout, stderr, limits, ..plan }, |_, (_, error)| error)
    }

    fn step_notes(&self) -> BorrowedFd<'_> {
        if self.step_notes.get().is_none()
            && let Ok(file) = memfd_create(c"notes", MemfdFlags::CLOEXEC)
        {
            let _ = self.step_notes.set(file.into());
        }
        self.step_notes.get().map_or(self.null, AsFd::as_fd)
    }

    /// The first thing that a step has said of its leftover processes.
    pub fn step_note(&self) -> Option<String> {
        let mut text = [0; NOTE_BYTES];
        let length = self.step_notes.get()?.read_at(&mut text, 0).ok()?;
        Some(String::from_utf8_lossy(&text[..length]).lines().next()?.replace(char::is_control, ""))
    }

    fn spawn_helper<E>(
        &self,
        work: Work,
        plan: Plan,
        explain: impl FnOnce(&Plan, (Stage, io::Error)) -> E,
    ) -> Result<Pid, E> {
        let (socket, folder) = (self.launcher.setup.socket.clone(), as_path(plan.cwd).into());
        let order = match in_memory_file(&TaskHelperRequest { key: self.task.key, socket, folder, work }) {
            Ok(order) => order,
            Err(error) => return Err(explain(&plan, (Stage::Process, error))),
        };
        let (programs, argv) = ([OWN_PROGRAM.into()], ["dunlin", TASK_HELPER].map(c_string));
        let plan = Plan { programs: &programs, argv: &argv, cwd: c"/", stdin: order.as_fd(), ..plan };
        self.spawner.spawn(&plan).map_err(|failure| explain(&plan, failure))
    }
}

fn in_memory_file(order: &TaskHelperRequest) -> io::Result<File> {
    let (file, mut frame) = (File::from(memfd_create(c"order", MemfdFlags::CLOEXEC)?), Vec::new());
    codec::put_frame(&mut frame, order)?;
    file.write_all_at(&frame, 0).map(|()| file)
}

/// Reads the `#!` line as the kernel would. Doing so here lets the script lie on a `noexec` mount.
fn interpreter(first_line: &[u8]) -> Vec<CString> {
    let line = first_line.strip_prefix(b"#!").unwrap_or_default().trim_ascii();
    let (program, argument) = line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len()));
    match (program, argument.trim_ascii()) {
        // A script without a `#!` line runs under bash if there is one. Most people write for bash, and another shell
        // would skip what it does not know with only a complaint.
        ([], _) => vec![if as_path(BASH).exists() { BASH } else { SHELL }.into()],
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
