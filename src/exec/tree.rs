//! Finding and signalling all that descends from a process.

use std::collections::HashSet;

use rustix::process::{Pid, Signal};

pub fn children(parent: Pid) -> Vec<Pid> {
    // Each thread lists only the children that it started itself.
    let threads = std::fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// Signals each of `roots` and all that descends from them, parents first. Returns those signalled.
pub fn signal(roots: Vec<Pid>, signal: Signal) -> HashSet<Pid> {
    let (mut pending, mut seen) = (roots, HashSet::new());
    while let Some(pid) = pending.pop() {
        if seen.insert(pid) {
            // Listed first: once the parent is dead, its children are no longer its own.
            pending.extend(children(pid));
            // It fails only for a process that has gone, or that has become another user.
            let _ = rustix::process::kill_process(pid, signal);
        }
    }
    seen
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
