//! Runs the real binary in a private folder with a cleared environment, and leaves no process behind.

#![allow(dead_code, unused_imports, reason = "each test binary uses its own part of this")]

mod hosts;
mod http;
mod memory;
pub mod ordeal;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
pub use serde_json::{Value, json};

pub use self::hosts::{Host, network};
pub use self::http::{Api, column};
pub use self::memory::*;

pub const BINARY: &str = env!("CARGO_BIN_EXE_dunlin");
const DEADLINE: Duration = Duration::from_secs(60);

/// Shell code that returns once the file `go` exists.
pub const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.02; done";

#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(began.elapsed() < DEADLINE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn until(what: &str, mut check: impl FnMut() -> bool) {
    eventually(what, || check().then_some(()));
}

/// The state letter in /proc, or None if the process has ended.
pub fn process_state(pid: i32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !"ZX".contains(*state))
}

pub fn peak_mib(pid: i32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
}

/// A cluster that root starts is shared, and some things differ there.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn own_name() -> String {
    dunlin::exec::users::name_of(rustix::process::geteuid().as_raw()).unwrap()
}

pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Under `nohup` every command would inherit an ignored SIGHUP. A handler that does nothing protects the tests as well, and is
/// not inherited.
#[allow(unsafe_code)]
fn stop_ignoring_hangups() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    if dunlin::exec::process::is_ignored(libc::SIGHUP) {
        // SAFETY: the handler touches nothing.
        unsafe { libc::signal(libc::SIGHUP, do_nothing as *const () as libc::sighandler_t) };
    }
}

#[derive(Debug)]
pub struct Ended {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ended {
    /// Asserts success, and gives stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}", self.stderr);
        String::from_utf8(self.stdout).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.code, code, "{}", self.stderr);
        phrases.iter().for_each(|phrase| assert!(self.stderr.contains(phrase), "no {phrase:?} in {:?}", self.stderr));
        self
    }
}

/// Asked to stop when dropped.
pub struct Process {
    child: Child,
    stdout: tempfile::NamedTempFile,
    stderr: tempfile::NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let child = command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap()).spawn().unwrap();
        Self { child, stdout, stderr }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, to_send: Signal) {
        signal(self.pid(), to_send);
    }

    pub fn stdout(&self) -> String {
        std::fs::read_to_string(&self.stdout).unwrap()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        let status = eventually("a command ends", || self.child.try_wait().unwrap());
        let code = status.code().unwrap_or_else(|| -status.signal().unwrap());
        Ended { code, stdout: std::fs::read(&self.stdout).unwrap(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
            let began = Instant::now();
            while self.child.try_wait().unwrap().is_none() && began.elapsed() < Duration::from_secs(20) {
                std::thread::sleep(Duration::from_millis(2));
            }
            self.child.kill().unwrap();
            self.child.wait().unwrap();
        }
        if std::thread::panicking() {
            let mut log = String::new();
            let file: &mut File = self.stderr.as_file_mut();
            file.rewind().and_then(|()| file.read_to_string(&mut log)).ok();
            eprintln!("--- stderr of {}\n{log}", self.pid());
        }
    }
}

pub struct Cluster {
    // Dropped in this order: agents, server, folder.
    agents: RefCell<BTreeMap<String, Process>>,
    server: RefCell<Option<Process>>,
    server_options: Vec<String>,
    pub binary: PathBuf,
    pub dir: PathBuf,
    pub root: tempfile::TempDir,
}

impl Cluster {
    /// Only the folder.
    pub fn unstarted() -> Self {
        let root = tempfile::tempdir().unwrap();
        let (agents, server) = Default::default();
        Self {
            agents,
            server,
            server_options: Vec::new(),
            binary: BINARY.into(),
            dir: root.path().join("cluster"),
            root,
        }
    }

    pub fn without_nodes(server_options: &[&str]) -> Self {
        let mut cluster = Self::unstarted();
        cluster.server_options = server_options.iter().map(ToString::to_string).collect();
        cluster.start_server();
        cluster
    }

    /// A server, and one node named n1.
    pub fn with_cpus(cpus: u32) -> Self {
        let cluster = Self::without_nodes(&[]);
        cluster.add_node("n1", &["--cpus", &cpus.to_string(), "--mem", "8G"]);
        cluster
    }

    /// The server and every node read this configuration.
    pub fn configured(toml: &str) -> Self {
        let mut cluster = Self::unstarted();
        cluster.configure(toml);
        cluster
    }

    /// Starts the server.
    pub fn configure(&mut self, toml: &str) {
        self.write("dunlin.toml", toml);
        self.server_options = vec!["--config=dunlin.toml".into()];
        self.start_server();
    }

    /// Simulated nodes, sim-0 and on.
    pub fn simulating(nodes: u64, cpus: u32, server_options: &[&str]) -> Self {
        let cluster = Self::without_nodes(&[server_options, &["--allow-simulated"]].concat());
        let options = ["--simulate", &nodes.to_string(), "--cpus", &cpus.to_string()];
        cluster.adopt_node("sim", &mut cluster.agent_command("sim", &options));
        cluster.await_nodes_up(nodes);
        cluster
    }

    /// Puts another scheduler's commands first on the path of every program.
    pub fn speaking(self, system: &str) -> Self {
        self.ok(&["shims", system, "shims"]);
        self
    }

    pub fn await_nodes_up(&self, count: u64) {
        until("all nodes are up", || self.json(&["status"])["nodes"]["states"]["up"] == count);
    }

    pub fn start_server(&self) {
        self.server.replace(Some(Process::start(self.command(&["server"]).args(&self.server_options))));
        until("the server answers", || self.call(&["status"]).code == 0);
    }

    pub fn take_server(&self) -> Process {
        self.server.take().unwrap()
    }

    pub fn kill_server(&self) {
        let server = self.take_server();
        server.signal(Signal::KILL);
        server.finish();
    }

    pub fn server_log(&self) -> String {
        self.server.borrow().as_ref().unwrap().stderr()
    }

    pub fn server_pid(&self) -> i32 {
        self.server.borrow().as_ref().unwrap().pid()
    }

    /// It joins over TLS, from a folder of its own. Its scratch folders are under `tmp`.
    pub fn agent_command(&self, name: &str, options: &[&str]) -> Command {
        let mut command = self.command(&["agent", "--name", name]);
        command.args(options).args(self.path("dunlin.toml").exists().then_some("--config=dunlin.toml"));
        std::fs::create_dir_all(self.path("tmp")).unwrap();
        command.env("TMPDIR", self.path("tmp"));
        command.env("DUNLIN_DIR", self.path("hosts")).env("DUNLIN_TOKEN", self.ok(&["token", "node"]).trim());
        command
    }

    pub fn add_node(&self, name: &str, options: &[&str]) {
        self.adopt_node(name, &mut self.agent_command(name, options));
        self.await_node(name, "up");
    }

    pub fn adopt_node(&self, name: &str, command: &mut Command) {
        self.agents.borrow_mut().insert(name.into(), Process::start(command));
    }

    pub fn take_node(&self, name: &str) -> Process {
        self.agents.borrow_mut().remove(name).unwrap()
    }

    pub fn node_pid(&self, name: &str) -> i32 {
        self.agents.borrow()[name].pid()
    }

    #[track_caller]
    pub fn await_node(&self, name: &str, state: &str) {
        until(&format!("{name} is {state}"), || {
            self.json(&["nodes"]).as_array().unwrap().iter().any(|node| node["name"] == name && node["state"] == state)
        });
    }

    /// In the working folder of every command.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// Empty if there is no such file.
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Waits for a task to write this many process ids into the file.
    #[track_caller]
    pub fn pids(&self, name: &str, count: usize) -> Vec<i32> {
        until("the task writes its pids", || self.read(name).matches('\n').count() >= count);
        self.read(name).lines().map(|line| line.parse().unwrap()).collect()
    }

    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let (shims, own) = (self.path("shims"), self.binary.parent().unwrap());
        let path = format!("{}:{}:/usr/bin:/bin:/usr/sbin", shims.display(), own.display());
        command.env_clear().env("PATH", path).env("HOME", self.root.path()).env("DUNLIN_DIR", &self.dir);
        command.env("DUNLIN_RUN_DIR", self.path("run"));
        command.current_dir(self.root.path()).stdin(Stdio::null());
        stop_ignoring_hangups();
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command.args(arguments);
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::start(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn call(&self, arguments: &[&str]) -> Ended {
        self.spawn(arguments).finish()
    }

    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        self.call(arguments).ok()
    }

    /// Shell code, with `dunlin` on its path.
    #[track_caller]
    pub fn shell(&self, code: &str) -> Ended {
        Process::start(self.program("bash").args(["-c", code])).finish()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    #[track_caller]
    pub fn sql(&self, query: &str) -> Value {
        self.json(&["sql", query])
    }

    /// A number from the store's own tables, which `sql` does not show.
    #[track_caller]
    pub fn stored(&self, query: &str) -> i64 {
        let store = rusqlite::Connection::open_with_flags(
            self.dir.join("store.db"),
            rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY,
        );
        store.unwrap().query_row(query, [], |row| row.get(0)).unwrap()
    }

    /// Submits shell code, and gives the job's id.
    #[track_caller]
    pub fn submit(&self, options: &[&str], code: &str) -> String {
        self.ok(&[&["submit"], options, &["--", "sh", "-c", code]].concat()).trim().into()
    }

    #[track_caller]
    pub fn run(&self, options: &[&str], code: &str) -> Ended {
        self.call(&[&["run"], options, &["--", "sh", "-c", code]].concat())
    }

    pub fn count(&self, job: &str, state: &str) -> u64 {
        self.json(&["job", job])["tasks"][state].as_u64().unwrap()
    }

    #[track_caller]
    pub fn await_count(&self, job: &str, state: &str, count: u64) {
        until(&format!("job {job} has {count} {state}"), || self.count(job, state) == count);
    }

    /// Why it waits.
    pub fn reason(&self, job: &str) -> Value {
        self.json(&["job", job])["reason"].clone()
    }

    /// Runs many short tasks, and gives how many of them ran at once.
    #[track_caller]
    pub fn most_at_once(&self, options: &[&str]) -> i32 {
        self.write("trace", "");
        self.run(&[options, &["--array", "1-150"]].concat(), "echo 1 >> trace; sleep 0.005; echo -1 >> trace").ok();
        let steps = self.read("trace");
        let levels = steps.lines().scan(0, |level, step| {
            *level += step.parse::<i32>().unwrap();
            Some(*level)
        });
        levels.max().unwrap()
    }

    /// One field of each of a job's tasks.
    pub fn of_tasks(&self, job: &str, field: &str) -> Value {
        self.json(&["tasks", job]).as_array().unwrap().iter().map(|task| task[field].clone()).collect()
    }

    /// Asserts that the first task has these fields, among others.
    #[track_caller]
    pub fn assert_task(&self, job: &str, expected: Value) {
        let task = &self.json(&["tasks", job])[0];
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(&task[field], value, "{field} of {task}"));
    }

    /// Waits until `doctor` finds this, and gives all its words on it.
    #[track_caller]
    pub fn finding(&self, kind: &str) -> String {
        eventually(&format!("doctor finds {kind}"), || {
            let ended = self.call(&["doctor", "--json"]);
            let findings: Vec<Value> = serde_json::from_slice(&ended.stdout).unwrap();
            assert_eq!(ended.code, i32::from(!findings.is_empty()), "{}", ended.stderr);
            findings.iter().find(|finding| finding["kind"] == kind).map(Value::to_string)
        })
    }

    #[track_caller]
    pub fn assert_finding(&self, kind: &str, phrases: &[&str]) {
        let finding = self.finding(kind);
        phrases.iter().for_each(|phrase| assert!(finding.contains(phrase), "no {phrase:?} in {finding}"));
    }

    /// Turns HTTP on, and calls it as the server's own user.
    pub fn api(&self) -> Api {
        Api::new(&self.ok(&["web"]), &self.ok(&["token", "client"]))
    }

    /// How many messages an actor has handled.
    pub fn handled(&self, actor: &str) -> u64 {
        let status = self.json(&["status"]);
        status["actors"].as_array().unwrap().iter().find(|one| one["name"] == actor).unwrap()["handled"]
            .as_u64()
            .unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.dir.join("up.lock").exists() {
            self.call(&["down"]);
        }
        if self.server.get_mut().is_some() && !std::thread::panicking() {
            let status = self.json(&["status"]);
            let restarted: Vec<_> =
                status["actors"].as_array().unwrap().iter().filter(|actor| actor["restarts"] != 0).collect();
            assert!(restarted.is_empty(), "a hidden panic: {restarted:?}");
        }
    }
}

/// Asserts that the text's lines are these numbers, each once, in any order.
#[track_caller]
pub fn assert_each_once(text: &str, expected: std::ops::RangeInclusive<u32>) {
    let mut numbers: Vec<u32> = text.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, expected.collect::<Vec<_>>());
}
