//! Finding and signalling all that descends from a process.

use std::collections::HashSet;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::model::limits::SUBMIT_BYTES;
use crate::model::signal::TaskSignal;

/// How long a freeze waits, in all, for processes to stop in order. It is well within the margin after a lease.
const FREEZE_PATIENCE: Duration = Duration::from_millis(300);

/// The text of this file, for each thread of the process.
fn read_for_each_thread(pid: Pid, file: &str) -> impl Iterator<Item = String> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(move |thread| std::fs::read_to_string(thread.path().join(file)).ok())
}

/// Sends a signal and ignores a failure, which happens only for a process that has gone or has become another user.
fn send(pid: Pid, signal: Signal) {
    let _ = rustix::process::kill_process(pid, signal);
}

pub fn children(parent: Pid) -> Vec<Pid> {
    // Each thread lists only the children that it started itself.
    let lists: String = read_for_each_thread(parent, "children").collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// Calls `visit` on each of `roots` and all that descends from them, parents first. Returns them all.
fn walk(roots: Vec<Pid>, mut visit: impl FnMut(Pid)) -> HashSet<Pid> {
    let (mut pending, mut seen) = (roots, HashSet::new());
    while let Some(pid) = pending.pop() {
        if seen.insert(pid) {
            // The children are listed before the visit, since once a parent is dead they are no longer its own.
            pending.extend(children(pid));
            visit(pid);
        }
    }
    seen
}

/// The roots, and all that descends from them.
pub fn with_descendants(roots: Vec<Pid>) -> Vec<Pid> {
    walk(roots, |_| {}).into_iter().collect()
}

pub fn descendants(parent: Pid) -> HashSet<Pid> {
    walk(children(parent), |_| {})
}

/// Signals the roots and all that descends from them. Returns those processes.
pub fn signal(roots: Vec<Pid>, signal: Signal) -> HashSet<Pid> {
    walk(roots, |pid| send(pid, signal))
}

/// Finds a descendant that waits in the kernel. Gives its id, and the function that it waits in.
pub fn first_sleeper(parent: Pid) -> (i32, String) {
    let wchan = |pid: Pid| read_for_each_thread(pid, "wchan").find(|wchan| wchan != "0");
    let sleepers = descendants(parent).into_iter().map(|pid| (wchan(pid), pid.as_raw_pid()));
    sleepers.max().map_or((0, String::new()), |(wchan, pid)| (pid, wchan.unwrap_or_default()))
}

/// If some process in the tree waits in the kernel beyond the reach of signals: where, and a number that changes whenever any
/// of the tree gets to run.
pub fn stall(root: Pid) -> Option<(String, u64)> {
    let all = walk(vec![root], |_| {});
    let statuses: Vec<(Pid, String)> =
        all.iter().flat_map(|pid| read_for_each_thread(*pid, "status").map(|status| (*pid, status))).collect();
    let is_in = |status: &str, state: &str| status.lines().any(|line| line.starts_with(&format!("State:\t{state}")));
    let (stalled, _) = statuses.iter().find(|(_, status)| is_in(status, "D"))?;
    if statuses.iter().any(|(_, status)| is_in(status, "R")) {
        return None;
    }
    let counts =
        statuses.iter().flat_map(|(_, status)| status.lines()).filter_map(|line| line.split_once("ctxt_switches:"));
    let switches = counts.filter_map(|(_, count)| count.trim().parse::<u64>().ok()).sum();
    Some((read_for_each_thread(*stalled, "wchan").find(|wchan| wchan != "0").unwrap_or_default(), switches))
}

fn all_processes() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Kills the runners that hold this lock, with their trees. One whose task's start hangs cannot end by itself.
pub fn kill_runners(lock: &Path) {
    let is_runner = |pid: &Pid| {
        std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim_ascii() == super::runner::NAME.to_bytes())
    };
    let holds_lock =
        |pid: &Pid| identity(format!("/proc/{pid}/fd/1").as_ref()).is_some_and(|held| Some(held) == identity(lock));
    signal(all_processes().filter(is_runner).filter(holds_lock).collect(), Signal::KILL);
}

/// Kills what is left of the tasks of the node with this socket. They are known by the variables that they were given.
pub fn kill_strays(socket: &Path) {
    let mark = [b"DUNLIN_SOCKET=", socket.as_os_str().as_encoded_bytes()].concat();
    // The same path in another mount namespace is another node's.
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
        let strays: Vec<Pid> =
            all_processes().filter(|pid| !killed.contains(pid)).filter(is_stray).filter(sees_folder).collect();
        if strays.is_empty() {
            return;
        }
        killed.extend(signal(strays, Signal::KILL));
    }
}

pub fn signal_descendants(parent: Pid, to_send: Signal) -> HashSet<Pid> {
    signal(children(parent), to_send)
}

/// Stops all that descends from `parent`, so that none of it notices: a process is stopped only once its parent has
/// stopped, and so cannot see that. Returns those that were not stopped already, parents first.
pub fn freeze_descendants(parent: Pid) -> Vec<Pid> {
    let patience = Instant::now() + FREEZE_PATIENCE;
    let (mut seen, mut frozen) = (HashSet::new(), Vec::new());
    let mut level = children(parent);
    while !level.is_empty() {
        let running: Vec<Pid> = level.iter().copied().filter(|pid| state(*pid) != Some('T')).collect();
        running.iter().for_each(|pid| send(*pid, Signal::STOP));
        while running.iter().any(|pid| matches!(state(*pid), Some('R' | 'S'))) && Instant::now() < patience {
            std::thread::sleep(Duration::from_millis(1));
        }
        frozen.extend(running);
        seen.extend(level.iter().copied());
        // The next level includes the orphans that have come to `parent` meanwhile.
        level = level.into_iter().chain([parent]).flat_map(children).filter(|pid| !seen.contains(pid)).collect();
    }
    frozen
}

/// Continues frozen processes, children first, so that no parent wakes to find one stopped.
pub fn thaw(parent: Pid, frozen: &[Pid]) {
    let alive = descendants(parent);
    for pid in frozen.iter().rev().filter(|pid| alive.contains(pid)) {
        send(*pid, Signal::CONT);
    }
}

/// The fields of the process's `stat` that follow its name, beginning with its state.
fn stat(pid: Pid) -> Option<String> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    Some(String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?).trim().into())
}

fn state(pid: Pid) -> Option<char> {
    stat(pid)?.chars().next()
}

/// The process's name, or None once it has ended. A process chooses its name, so control characters are escaped.
pub fn name(pid: Pid) -> Option<String> {
    let name = std::fs::read(format!("/proc/{pid}/comm")).ok().filter(|_| state(pid) != Some('Z'))?;
    Some(String::from_utf8_lossy(name.trim_ascii_end()).escape_debug().to_string())
}

/// Whether the process runs, waits for a CPU, or waits for a disk or a file server.
pub fn is_busy(pid: Pid) -> bool {
    matches!(state(pid), Some('R' | 'D'))
}

/// A number that changes when the process uses the CPU for a clock tick, or writes anything.
pub fn work_done(pid: Pid) -> u64 {
    // utime and stime are the 14th and 15th fields, and the state is the 3rd.
    let ticks =
        stat(pid).map_or(0, |stat| stat.split(' ').skip(11).take(2).filter_map(|n| n.parse::<u64>().ok()).sum());
    let io = std::fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
    ticks + io.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok()).unwrap_or(0)
}

/// Whether the process has a handler for the signal, or blocks it, as a program does that takes it with `sigwait`.
fn handles(pid: Pid, signal: i32) -> bool {
    let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = |field: &str| {
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(field)?.trim(), 16).ok()).unwrap_or(0)
    };
    let has = |mask: u64, signal: i32| mask >> (signal - 1) & 1 == 1;
    // For a trap on EXIT, bash catches every fatal signal, runs that trap and dies. Only its code says what else it traps.
    let catches_all = has(mask("SigCgt:"), libc::SIGSYS) && is_bash(pid);
    has(mask("SigBlk:"), signal) || (has(mask("SigCgt:"), signal) && (!catches_all || code_traps(pid, signal)))
}

fn is_bash(pid: Pid) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program.ends_with("bash"))
}

/// Whether the shell's script or `-c` code has a trap, and names the signal on that line or a later one.
fn code_traps(pid: Pid, signal: i32) -> bool {
    // bash keeps its script open as this descriptor. It could be a pipe, which must not block the caller.
    let script = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(format!("/proc/{pid}/fd/255"));
    let mut code = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    if let Some(script) = script.ok().filter(|script| script.metadata().is_ok_and(|found| found.is_file())) {
        let _ = script.take(SUBMIT_BYTES as u64).read_to_end(&mut code);
    }
    let code = String::from_utf8_lossy(&code);
    let lines =
        code.lines().filter(|line| !line.trim_start().starts_with('#')).skip_while(|line| !line.contains("trap "));
    lines.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric()).map(move |word| (line, word))).any(
        |(line, word)| {
            let is_number = word.starts_with(|c: char| c.is_ascii_digit());
            TaskSignal::named(word) == Some(signal) && (!is_number || line.trim_start().starts_with("trap "))
        },
    )
}

/// Sends a signal that is meant for the program in the process group `leader`, and not for the shell or the `tee` around it,
/// which would die of it. Only the processes that handle it get it, and they are returned. If none does, the group gets it.
pub fn notify(leader: Pid, signal: i32) -> Vec<Pid> {
    // A wrapper such as `timeout` puts the program in a group of its own. So does `mpirun`, but that passes signals on.
    let is_launcher = |pid: Pid| name(pid).is_some_and(|name| !name.ends_with("sh"));
    let (mut pending, mut handlers) = (vec![(leader, false)], Vec::new());
    while let Some((pid, is_passed_on)) = pending.pop() {
        let is_in_group = rustix::process::getpgid(Some(pid)) == Ok(leader);
        let gets_it = (is_in_group || !is_passed_on) && handles(pid, signal);
        if gets_it {
            handlers.push(pid);
        }
        let is_passed_on = is_passed_on || (gets_it && is_launcher(pid));
        pending.extend(children(pid).into_iter().map(|child| (child, is_passed_on)));
    }
    // A member of the group whose parent has ended is no longer beneath the leader.
    let orphans = children(rustix::process::getpid()).into_iter().filter(|pid| *pid != leader);
    let orphans = orphans.filter(|pid| rustix::process::getpgid(Some(*pid)) == Ok(leader));
    handlers.extend(with_descendants(orphans.collect()).into_iter().filter(|pid| handles(*pid, signal)));
    if handlers.is_empty() {
        super::process::send_signal(-leader.as_raw_pid(), signal);
    }
    handlers.iter().for_each(|pid| super::process::send_signal(pid.as_raw_pid(), signal));
    handlers
}
