//! Finding and signalling all that descends from a process.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Pid, Signal};

pub fn children(parent: Pid) -> Vec<Pid> {
    // Each thread lists only the children that it started itself.
    let threads = std::fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// Calls `visit` on each of `roots` and all that descends from them, parents first. Returns them all.
fn walk(roots: Vec<Pid>, mut visit: impl FnMut(Pid)) -> HashSet<Pid> {
    let (mut pending, mut seen) = (roots, HashSet::new());
    while let Some(pid) = pending.pop() {
        if seen.insert(pid) {
            // Listed first: once the parent is dead, its children are no longer its own.
            pending.extend(children(pid));
            visit(pid);
        }
    }
    seen
}

pub fn descendants(parent: Pid) -> HashSet<Pid> {
    walk(children(parent), |_| {})
}

/// Returns those signalled.
pub fn signal(roots: Vec<Pid>, signal: Signal) -> HashSet<Pid> {
    // It fails only for a process that has gone, or that has become another user.
    walk(roots, |pid| rustix::process::kill_process(pid, signal).unwrap_or_default())
}

/// A descendant that waits in the kernel, and where.
pub fn first_sleeper(parent: Pid) -> (i32, String) {
    let wchan = |pid: Pid| {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("wchan")).ok())
            .find(|wchan| wchan != "0")
    };
    let sleepers = descendants(parent).into_iter().map(|pid| (wchan(pid), pid.as_raw_pid()));
    sleepers.max().map_or((0, String::new()), |(wchan, pid)| (pid, wchan.unwrap_or_default()))
}

/// Kills what is left of the tasks of the node with this socket. They are known by the variables that they were given.
pub fn kill_strays(socket: &Path) {
    let mark = [b"DUNLIN_SOCKET=", socket.as_os_str().as_encoded_bytes()].concat();
    // The same path in another mount namespace is another node's.
    let identity = |folder: &Path| folder.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let folder = socket.parent().unwrap_or(socket);
    let sees_folder = |pid: &Pid| {
        identity(&Path::new(&format!("/proc/{pid}/root")).join(folder.strip_prefix("/").unwrap_or(folder)))
            == identity(folder)
    };
    let is_stray = |pid: &Pid| {
        let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let entries = || environment.split(|byte| *byte == 0);
        *pid != rustix::process::getpid()
            && entries().any(|entry| entry == mark)
            && entries().any(|entry| entry.starts_with(b"DUNLIN_ATTEMPT="))
    };
    let mut killed = HashSet::new();
    loop {
        let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = processes.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
        let strays: Vec<Pid> = pids.filter(|pid| !killed.contains(pid)).filter(is_stray).filter(sees_folder).collect();
        if strays.is_empty() {
            return;
        }
        killed.extend(signal(strays, Signal::KILL));
    }
}

pub fn signal_descendants(parent: Pid, to_send: Signal) -> HashSet<Pid> {
    signal(children(parent), to_send)
}

/// Goes round until a pass finds nothing new, since a process can fork just before it stops.
pub fn freeze_descendants(parent: Pid) {
    let mut frozen = HashSet::new();
    loop {
        let found = signal_descendants(parent, Signal::STOP);
        if found.is_subset(&frozen) {
            return;
        }
        frozen.extend(found);
    }
}
