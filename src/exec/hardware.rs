//! What this host has.

use crate::model::node::Facts;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The number of CPUs that this process may use, given its affinity and its cgroup's quota.
pub fn cpus() -> u64 {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64)
}

pub fn installed_cpus() -> u64 {
    let listing = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    (listing.lines().filter(|line| line.starts_with("processor")).count() as u64).max(1)
}

pub fn installed_memory() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}

pub fn allowed_cpus() -> impl Iterator<Item = usize> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(move |cpu| allowed.is_set(*cpu))
}

/// The bytes of memory that tasks may use. Of the host's memory, or of this process's limit, a twentieth is kept for
/// the system: at least 128 MiB, and at most 8 GiB.
pub fn memory() -> u64 {
    let all = installed_memory().min(super::cgroup::own_memory_limit().unwrap_or(u64::MAX));
    all - (all / 20).clamp(128 << 20, 8 << 30).min(all / 2)
}

/// The facts about this host, except for those about its GPUs.
pub fn facts() -> Facts {
    let (system, cpus) = (rustix::system::uname(), std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
    let model = cpus.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let first_word = |key| release.lines().find_map(|line| line.strip_prefix(key)?.trim_matches('"').split(' ').next());
    Facts {
        os: Vec::from_iter(["NAME=", "VERSION_ID="].into_iter().filter_map(first_word)).join(" "),
        arch: system.machine().to_string_lossy().into(),
        kernel: system.release().to_string_lossy().into(),
        cpu_model: model.unwrap_or_default().into(),
        ..Facts::default()
    }
}
