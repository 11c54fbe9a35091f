//! A private cluster of dunlin or HyperQueue, and the same few commands for both.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use dunlin::net::token::Token;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::link;

const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum System {
    Dunlin,
    HyperQueue,
}

pub fn hyperqueue() -> Option<PathBuf> {
    std::env::var_os("HQ").map(PathBuf::from)
}

/// dunlin first.
pub fn systems() -> Vec<System> {
    [System::Dunlin].into_iter().chain(hyperqueue().map(|_| System::HyperQueue)).collect()
}

/// Without the library path that cargo sets, which would slow every program's start.
pub fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_remove("LD_LIBRARY_PATH").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Runs a command that must succeed. Returns how many milliseconds it took.
pub fn timed(command: &mut Command) -> f64 {
    let began = Instant::now();
    let status = command.status().expect("the command starts");
    let took = millis(began);
    assert!(status.success(), "{command:?}: {status}");
    took
}

pub fn millis(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}

/// In MiB.
pub fn peak_memory(pid: Pid) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).expect("the process runs");
    let kib = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<f64>().ok());
    kib.expect("a size") / 1024.0
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub struct Cluster {
    pub system: System,
    binary: PathBuf,
    server_options: Vec<String>,
    variables: Vec<(String, std::ffi::OsString)>,
    server: Option<Child>,
    followers: Vec<Child>,
    agents: Vec<Child>,
    nodes: usize,
    /// The port of a proxy through which nodes join.
    detour: Option<u16>,
    folder: tempfile::TempDir,
}

impl Cluster {
    /// Defaults throughout, and one node.
    pub fn with_slots(system: System, slots: u32) -> Self {
        let mut cluster = Self::start(system, &[]);
        cluster.add_nodes(1, slots);
        cluster
    }

    pub fn start(system: System, server_options: &[&str]) -> Self {
        let binary = match system {
            System::Dunlin => env!("CARGO_BIN_EXE_dunlin").into(),
            System::HyperQueue => hyperqueue().expect("HQ is set"),
        };
        Self::start_binary(system, binary, server_options)
    }

    /// With these variables for the server.
    pub fn start_with(system: System, variables: &[(&str, &std::ffi::OsStr)]) -> Self {
        let mut cluster = Self::start(system, &[]);
        cluster.variables = variables.iter().map(|(name, value)| (name.to_string(), value.into())).collect();
        cluster.restart_server();
        cluster
    }

    pub fn start_binary(system: System, binary: PathBuf, server_options: &[&str]) -> Self {
        // Not the system's temporary folder, which may be in memory, where a sync costs nothing.
        Self::start_in(
            tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a temporary folder"),
            system,
            binary,
            server_options,
        )
    }

    /// dunlin with one node, where every user can reach its binary and its socket.
    pub fn open_to_all(slots: u32) -> Self {
        let open = std::os::unix::fs::PermissionsExt::from_mode(0o755);
        let folder = tempfile::Builder::new().permissions(open).tempdir_in("/var/tmp").expect("a temporary folder");
        let binary = folder.path().join("dunlin");
        std::fs::copy(env!("CARGO_BIN_EXE_dunlin"), &binary).expect("the binary is copied");
        let mut cluster = Self::start_in(folder, System::Dunlin, binary, &[]);
        cluster.add_nodes(1, slots);
        cluster
    }

    fn start_in(folder: tempfile::TempDir, system: System, binary: PathBuf, server_options: &[&str]) -> Self {
        let server_options = server_options.iter().map(ToString::to_string).collect();
        let mut cluster = Self {
            system,
            binary,
            server_options,
            variables: Vec::new(),
            server: None,
            followers: Vec::new(),
            agents: Vec::new(),
            nodes: 0,
            detour: None,
            folder,
        };
        cluster.restart_server();
        cluster
    }

    /// Kills the server, if there is one. Returns how many milliseconds the new one took to answer.
    pub fn restart_server(&mut self) -> f64 {
        stop(self.server.take(), Signal::KILL);
        let mut server = self.either(&["server"], &["server", "start", "--host", "localhost"]);
        let began = Instant::now();
        self.server =
            Some(server.args(&self.server_options).envs(self.variables.clone()).spawn().expect("the server starts"));
        while self.nodes_up().is_none() {
            assert!(began.elapsed() < PATIENCE, "the server never answered");
        }
        millis(began)
    }

    /// Makes it a cluster of three servers, before it has nodes.
    pub fn grow(&mut self) {
        let token = self.output(&mut self.command(&["token", "server"])).expect("a token");
        std::fs::write(self.path("token"), token).expect("the token is written");
        for folder in ["second", "third"] {
            let mut server = self.command(&["server", "--join"]);
            self.followers.push(
                server.arg(self.path("token")).env("DUNLIN_DIR", self.path(folder)).spawn().expect("the server starts"),
            );
        }
        let listing = || self.output(&mut self.command(&["servers"])).unwrap_or_default();
        wait_until("both have joined", || listing().matches("follower").count() == 2);
    }

    pub fn node_pid(&self, number: usize) -> Pid {
        Pid::from_child(&self.agents[number])
    }

    /// Kills a node's agent, and starts another in its place.
    pub fn restart_node(&mut self, number: usize, slots: u32) {
        stop([self.agents.remove(number)], Signal::KILL);
        self.start_node(&mut self.node(number, slots), 0);
        self.agents[number..].rotate_right(1);
    }

    fn node(&self, number: usize, slots: u32) -> Command {
        let mut node = self.either(&["agent", "--name", &format!("n{number}")], &["worker", "start"]);
        node.args(["--cpus", &slots.to_string()]);
        node
    }

    pub fn stop_nodes(&mut self) {
        // Both systems end their tasks on SIGINT.
        stop(std::mem::take(&mut self.agents), Signal::INT);
        self.nodes = 0;
    }

    pub fn simulate(&mut self, name: &str, count: usize, options: &[&str]) {
        self.start_node(
            self.command(&["agent", "--name", name, "--simulate", &count.to_string()]).args(options),
            count,
        );
        self.await_nodes();
    }

    /// The one number that a query gives.
    pub fn number(&self, query: &str) -> f64 {
        let answer = self.output(&mut self.command(&["sql", "--timeout", "10m", query])).expect("the query succeeds");
        answer.lines().last().and_then(|line| line.parse().ok()).expect("a number")
    }

    fn server_pid(&self) -> Pid {
        Pid::from_child(self.server.as_ref().expect("there is a server"))
    }

    /// The server's.
    pub fn peak_memory(&self) -> f64 {
        peak_memory(self.server_pid())
    }

    /// Of each of the server's threads, by name.
    pub fn cpu_seconds(&self) -> BTreeMap<String, f64> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.server_pid())).expect("the server runs");
        let read = |thread: std::fs::DirEntry| {
            let [name, times] =
                ["comm", "schedstat"].map(|file| std::fs::read_to_string(thread.path().join(file)).ok());
            Some((name?.trim().to_owned(), times?.split(' ').next()?.parse::<f64>().ok()? / 1e9))
        };
        threads.flatten().filter_map(read).collect()
    }

    /// dunlin's nodes join by token, over TLS, as they would from another host.
    pub fn start_nodes(&mut self, count: usize, slots: u32) {
        for number in self.nodes..self.nodes + count {
            self.start_node(&mut self.node(number, slots), 1);
        }
    }

    pub fn add_nodes(&mut self, count: usize, slots: u32) {
        self.start_nodes(count, slots);
        self.await_nodes();
        // So that the first measurement does not share the machine with the end of start-up.
        std::thread::sleep(Duration::from_millis(300));
    }

    /// For the nodes that join from now on.
    pub fn delay_nodes(&mut self, delay: Duration) {
        if self.system == System::Dunlin {
            let port = self.node_token().addresses[0].rsplit(':').next().and_then(|port| port.parse().ok());
            self.detour = Some(link::delayed(port.expect("a port"), delay));
            return;
        }
        let access = std::fs::read(self.path("cluster/hq-current/access.json")).expect("HyperQueue has written it");
        let mut access: Value = serde_json::from_slice(&access).expect("JSON");
        let port = &mut access["worker"]["port"];
        *port = link::delayed(port.as_u64().expect("a port") as u16, delay).into();
        std::fs::remove_file(self.path("cluster/hq-current/access.json")).expect("it is ours");
        std::fs::write(self.path("cluster/hq-current/access.json"), access.to_string()).expect("it is written");
    }

    fn node_token(&self) -> Token {
        self.output(&mut self.command(&["token", "node"])).and_then(|text| text.parse().ok()).expect("a token")
    }

    fn start_node(&mut self, node: &mut Command, counts_as: usize) {
        if self.system == System::Dunlin {
            let mut token = self.node_token();
            self.detour.inspect(|port| token.addresses = vec![format!("127.0.0.1:{port}")]);
            node.env("DUNLIN_TOKEN", token.to_string());
        }
        self.agents.push(node.spawn().expect("the node starts"));
        self.nodes += counts_as;
    }

    pub fn await_nodes(&self) {
        wait_until("the nodes are up", || self.nodes_up() == Some(self.nodes));
    }

    fn nodes_up(&self) -> Option<usize> {
        let listing =
            self.json(&mut self.either(&["status", "--json"], &["--output-mode", "json", "worker", "list"]))?;
        Some(
            listing
                .as_array()
                .map_or_else(|| listing["nodes"]["states"]["up"].as_u64().unwrap_or(0) as usize, Vec::len),
        )
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        self.program(&self.binary, arguments)
    }

    pub fn speak(&self, system: &str) {
        timed(self.command(&["shims", system]).arg(self.path("shims")));
    }

    pub fn shim(&self, name: &str) -> Command {
        self.program(&self.path("shims").join(name), &[])
    }

    fn program(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = command(program);
        let variable = if self.system == System::Dunlin { "DUNLIN_DIR" } else { "HQ_SERVER_DIR" };
        command.env(variable, self.path("cluster")).env("DUNLIN_RUN_DIR", self.path("run")).args(arguments);
        command
    }

    pub fn either(&self, dunlin: &[&str], hyperqueue: &[&str]) -> Command {
        self.command(if self.system == System::Dunlin { dunlin } else { hyperqueue })
    }

    pub fn output(&self, command: &mut Command) -> Option<String> {
        let output = command.stdout(Stdio::piped()).output().ok().filter(|output| output.status.success())?;
        String::from_utf8(output.stdout).ok()
    }

    pub fn json(&self, command: &mut Command) -> Option<Value> {
        serde_json::from_str(&self.output(command)?).ok()
    }

    /// dunlin captures output, as it does by default. HyperQueue discards it, which is its fastest.
    pub fn submit(&self, options: &[&str], task: &[&str]) -> Command {
        self.job(&["submit"], &["submit"], options, task)
    }

    /// Submits, and waits for success.
    pub fn run(&self, options: &[&str], task: &[&str]) -> Command {
        self.job(&["run"], &["submit", "--wait"], options, task)
    }

    fn job(&self, dunlin: &[&str], hyperqueue: &[&str], options: &[&str], task: &[&str]) -> Command {
        let mut command = self.either(dunlin, hyperqueue);
        for stream in ["--stdout", "--stderr"] {
            if self.system == System::HyperQueue && !options.contains(&stream) {
                command.args([stream, "none"]);
            }
        }
        command.args(options).args((!task.is_empty()).then_some("--")).args(task);
        command
    }

    pub fn wait_for_all(&self) {
        timed(&mut self.either(&["wait", "--all"], &["job", "wait", "all"]));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop_nodes();
        stop(self.followers.drain(..).chain(self.server.take()), Signal::INT);
    }
}

fn stop(daemons: impl IntoIterator<Item = Child>, signal: Signal) {
    let signalled =
        daemons.into_iter().inspect(|daemon| kill_process(Pid::from_child(daemon), signal).unwrap_or_default());
    signalled.collect::<Vec<_>>().into_iter().for_each(|mut daemon| drop(daemon.wait()));
}
