//! A private cluster of dunlin or HyperQueue, and the same few commands for both.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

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

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(300), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub struct Cluster {
    pub system: System,
    binary: PathBuf,
    /// The server, then the nodes.
    daemons: Vec<Child>,
    nodes: usize,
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
        // Not the system's temporary folder, which may be in memory, where a sync costs nothing.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a temporary folder");
        let mut cluster = Self { system, binary, daemons: Vec::new(), nodes: 0, folder };
        let mut server = cluster.either(&["server"], &["server", "start", "--host", "localhost"]);
        cluster.daemons.push(server.args(server_options).spawn().expect("the server starts"));
        wait_until("the server is up", || cluster.nodes_up().is_some());
        cluster
    }

    /// dunlin's nodes join by token, over TLS, as they would from another host.
    pub fn add_nodes(&mut self, count: usize, slots: u32) {
        for number in self.nodes..self.nodes + count {
            let mut node = self.either(&["agent", "--name", &format!("n{number}")], &["worker", "start"]);
            self.start_node(node.args(["--cpus", &slots.to_string()]), 1);
        }
        self.await_nodes();
    }

    pub fn start_node(&mut self, node: &mut Command, counts_as: usize) {
        if self.system == System::Dunlin {
            node.env("DUNLIN_TOKEN", self.output(&mut self.command(&["token", "node"])).expect("a token").trim());
        }
        self.daemons.push(node.spawn().expect("the node starts"));
        self.nodes += counts_as;
    }

    pub fn await_nodes(&self) {
        wait_until("the nodes are up", || self.nodes_up() == Some(self.nodes));
        // So that the first measurement does not share the machine with the end of start-up.
        std::thread::sleep(Duration::from_millis(300));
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
        let mut command = command(&self.binary);
        let variable = if self.system == System::Dunlin { "DUNLIN_DIR" } else { "HQ_SERVER_DIR" };
        command.env(variable, self.path("cluster")).args(arguments);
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
        command.args(options).arg("--").args(task);
        command
    }

    pub fn wait_for_all(&self) {
        timed(&mut self.either(&["wait", "--all"], &["job", "wait", "all"]));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Both systems end their tasks on SIGINT.
        let nodes = self.daemons.split_off(1);
        for group in [nodes, std::mem::take(&mut self.daemons)] {
            group.iter().for_each(|daemon| kill_process(Pid::from_child(daemon), Signal::INT).unwrap_or_default());
            group.into_iter().for_each(|mut daemon| drop(daemon.wait()));
        }
    }
}
