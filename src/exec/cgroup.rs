//! Confining tasks with cgroups, v1 or v2, made only beneath the Agent's own.
//!
//! A node has one group, limited to its memory, and each runner one beneath it that its tasks join. A task with `--mem`
//! has that limit of its own. One without shares what is left, and is the first that the kernel kills when the node's
//! group is full, so it can never keep memory from a task that requested it, or from the system.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::process::{Pid, Signal};

use super::devices::deny_gpus;
use super::memory_gauge::MemoryGauge;
use super::oom::OomWatch;
use crate::messages::wire::runner::{NodeCgroup, TaskStart};

/// On v2 a group with processes of its own can give its children no controllers, so the Agent moves here.
const AGENT_LEAF: &str = "agent";
const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// Where this process's own group is, in the v1 hierarchy with this controller, or with None in the v2 one.
fn own_group(controller: Option<&str>) -> Option<PathBuf> {
    let has = |list: &str| list.split(',').any(|name| name == controller.unwrap_or_default());
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group =
        groups.lines().find_map(|line| line.split_once(':')?.1.split_once(':').filter(|(list, _)| has(list)))?.1;
    fs::read_to_string("/proc/self/mountinfo").ok()?.lines().find_map(|line| {
        let (mount, system) = line.split_once(" - ")?;
        let ([_, _, _, root, point, ..], [kind, _, options]) =
            (&mount.split(' ').collect::<Vec<_>>()[..], &system.split(' ').collect::<Vec<_>>()[..])
        else {
            return None;
        };
        let fits = if controller.is_some() { *kind == "cgroup" && has(options) } else { *kind == "cgroup2" };
        Path::new(group).strip_prefix(root).ok().filter(|_| fits).map(|within| Path::new(point).join(within))
    })
}

/// The lowest memory limit on this process's own group and those above it.
pub fn own_memory_limit() -> Option<u64> {
    let (group, file) = own_group(Some("memory"))
        .map(|group| (group, "memory.limit_in_bytes"))
        .or_else(|| Some((own_group(None)?, "memory.max")))?;
    group.ancestors().filter_map(|group| fs::read_to_string(group.join(file)).ok()?.trim().parse().ok()).min()
}

/// Makes the node's group, in place of one of that name that an earlier Agent left. The error says why there is none.
pub fn create(name: &str, memory: u64, has_gpus: bool) -> io::Result<NodeCgroup> {
    let node = match own_group(Some("memory")) {
        Some(own) => NodeCgroup {
            v2: false,
            memory: own.join(name),
            cpuset: own_group(Some("cpuset")).map(|own| own.join(name)),
            devices: own_group(Some("devices")).map(|own| own.join(name)),
        },
        None => {
            let own = own_group(None).ok_or_else(|| io::Error::other("no hierarchy has the memory controller"))?;
            let own = if own.ends_with(AGENT_LEAF) { own.parent().unwrap_or(&own).to_owned() } else { own };
            let has_cpuset = delegate(&own)?;
            NodeCgroup {
                v2: true,
                memory: own.join(name),
                cpuset: has_cpuset.then(|| own.join(name)),
                devices: Some(own.join(name)),
            }
        }
    };
    remove(&node);
    fs::create_dir_all(&node.memory)?;
    if node.v2 {
        fs::write(
            node.memory.join("cgroup.subtree_control"),
            if node.cpuset.is_some() { "+memory +cpuset" } else { "+memory" },
        )?;
        // This file is absent on a kernel without swap.
        let _ = fs::write(node.memory.join("memory.swap.max"), "0");
    } else {
        // Older kernels need these two settings, which child groups inherit.
        let _ = fs::write(node.memory.join("memory.use_hierarchy"), "1");
        fs::write(node.memory.join("memory.swappiness"), "0")?;
    }
    set_limit(&node, &node.memory, memory)?;
    let cpuset = node.cpuset.clone().filter(|cpuset| node.v2 || make_v1_cpuset(cpuset).is_ok());
    let devices = node.devices.clone().filter(|devices| has_gpus && can_deny_gpus(devices, node.v2));
    Ok(NodeCgroup { cpuset, devices, ..node })
}

fn can_deny_gpus(node_group: &Path, v2: bool) -> bool {
    let probe = node_group.join("probe");
    let tried = fs::create_dir_all(&probe).and_then(|()| deny_gpus(&probe, v2, &[0]));
    let _ = fs::remove_dir(probe);
    tried.inspect_err(|error| tracing::warn!(%error, "cannot keep tasks from other tasks' GPUs")).is_ok()
}

/// Lets the children of `own` have the memory controller. Returns whether they have the cpuset one too.
fn delegate(own: &Path) -> io::Result<bool> {
    let control = own.join("cgroup.subtree_control");
    if fs::write(&control, "+memory").is_err() {
        if fs::read_to_string(own.join("cgroup.procs"))?.lines().count() != 1 {
            return Err(io::Error::other(format!("{} is not delegated to the agent alone", own.display())));
        }
        fs::create_dir_all(own.join(AGENT_LEAF))?;
        fs::write(own.join(AGENT_LEAF).join("cgroup.procs"), "0")?;
        fs::write(&control, "+memory")?;
    }
    Ok(fs::write(&control, "+cpuset").is_ok())
}

/// A new v1 cpuset admits nobody until it has CPUs and memory nodes.
fn make_v1_cpuset(group: &Path) -> io::Result<()> {
    fs::create_dir_all(group)?;
    ["cpuset.cpus", "cpuset.mems"]
        .iter()
        .try_for_each(|file| fs::write(group.join(file), fs::read(group.join("..").join(file))?))
}

/// Sets a group's memory limit. Zero bytes means no limit.
fn set_limit(node: &NodeCgroup, group: &Path, bytes: u64) -> io::Result<()> {
    let (file, unlimited) = if node.v2 { ("memory.max", "max") } else { ("memory.limit_in_bytes", "-1") };
    fs::write(group.join(file), if bytes == 0 { unlimited.into() } else { bytes.to_string() })
}

fn folders(node: &NodeCgroup) -> impl Iterator<Item = &PathBuf> {
    [&node.memory].into_iter().chain(&node.cpuset).chain(&node.devices)
}

/// Kills whatever is left in the node's groups, and removes those that are empty.
pub fn remove(node: &NodeCgroup) {
    for parent in folders(node) {
        for group in
            parent.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_dir())
        {
            let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
            for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
                let _ = rustix::process::kill_process(pid, Signal::KILL);
            }
            let _ = fs::remove_dir(group);
        }
    }
    remove_if_empty(node);
}

fn runner_name(runner: Pid) -> String {
    format!("runner-{runner}")
}

/// The bytes that are charged to a group and those beneath it.
#[derive(Debug, Clone, Copy, Default)]
pub struct GroupMemory {
    /// What only a kill or a deletion frees: anonymous memory, and `shared`.
    pub held: u64,
    /// Files in a tmpfs such as `/dev/shm`, and shared memory segments.
    pub shared: u64,
    /// The page cache, and the kernel's own caches.
    pub reclaimable: u64,
    pub mapped_files: u64,
}

pub fn memory_of(group: &Path, v2: bool) -> io::Result<GroupMemory> {
    let stat = fs::read_to_string(group.join("memory.stat"))?;
    let field = |name: &str| stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
    let [anonymous, shared, cache] =
        if v2 { ["anon", "shmem", "file"] } else { ["total_rss", "total_shmem", "total_cache"] }
            .map(|name| field(name).unwrap_or(0u64));
    // Cgroup v1 does not tell the kernel's caches from the rest of its memory, which is small.
    let of_kernel = match v2 {
        true => field("slab_reclaimable"),
        false => {
            fs::read_to_string(group.join("memory.kmem.usage_in_bytes")).ok().and_then(|text| text.trim().parse().ok())
        }
    };
    Ok(GroupMemory {
        held: anonymous + shared,
        shared,
        mapped_files: field(if v2 { "file_mapped" } else { "total_mapped_file" }).unwrap_or(0),
        reclaimable: cache.saturating_sub(shared) + of_kernel.unwrap_or(0),
    })
}

pub fn memory_of_runner(node: &NodeCgroup, runner: Pid) -> GroupMemory {
    memory_of(&node.memory.join(runner_name(runner)), node.v2).unwrap_or_default()
}

/// Removes the groups of one runner. It does nothing while a process is in them.
pub fn remove_runners_groups(node: &NodeCgroup, runner: Pid) {
    folders(node).for_each(|parent| drop(fs::remove_dir(parent.join(runner_name(runner)))));
}

/// Removes the node's groups if nothing is in them. The last runner of an Agent that has died calls this.
pub fn remove_if_empty(node: &NodeCgroup) {
    folders(node).for_each(|group| drop(fs::remove_dir(group)));
}

/// A runner's group, which its tasks use one after another.
pub struct TaskCgroup {
    node: NodeCgroup,
    memory: PathBuf,
    limit: u64,
    is_unreserved: bool,
    cpus: Vec<usize>,
    denied_gpus: Vec<u32>,
    /// A task joins the group by writing "0" to each of these files.
    entrances: Vec<File>,
    usage: File,
    pub oom: OomWatch,
    pub gauge: MemoryGauge,
}

impl TaskCgroup {
    /// Makes `group` fit for a task that may not open the GPUs with these minor numbers.
    pub fn prepare(
        group: &mut Option<Self>,
        node: &NodeCgroup,
        task: &TaskStart,
        denied_gpus: &[u32],
    ) -> io::Result<()> {
        let (limit, cpus) = (task.mem, &task.cpus[..]);
        // What earlier tasks left charged to the group, such as files in /dev/shm, must not count against the next.
        let is_fit = |group: &Self| {
            let is_clean =
                || limit == 0 || number(&group.usage, "").is_ok_and(|used| used <= (limit / 32).max(1 << 20));
            (group.limit, group.is_unreserved) == (limit, task.is_unreserved)
                && group.cpus.is_empty() == cpus.is_empty()
                && group.denied_gpus == denied_gpus
                && is_clean()
        };
        let mut fit = group.take().filter(is_fit).map_or_else(|| Self::create(node, task, denied_gpus), Ok)?;
        if let Some(cpuset) = fit.cpuset().filter(|_| fit.cpus != cpus) {
            fs::write(cpuset.join("cpuset.cpus"), cpus.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))?;
            fit.cpus = cpus.into();
        }
        fit.gauge.reset();
        *group = Some(fit);
        Ok(())
    }

    fn create(node: &NodeCgroup, task: &TaskStart, denied_gpus: &[u32]) -> io::Result<Self> {
        let (limit, is_unreserved, with_cpus) = (task.mem, task.is_unreserved, !task.cpus.is_empty());
        let name = runner_name(rustix::process::getpid());
        let memory = node.memory.join(&name);
        fs::create_dir(&memory).or_else(|error| if memory.exists() { Ok(()) } else { Err(error) })?;
        set_limit(node, &memory, limit)?;
        // Tasks inherit this. The runner itself is too small ever to be the kernel's choice.
        static INHERITED: OnceLock<Vec<u8>> = OnceLock::new();
        let inherited = INHERITED.get_or_init(|| fs::read(OOM_SCORE).unwrap_or_default());
        fs::write(OOM_SCORE, if is_unreserved { b"1000" } else { &inherited[..] })?;
        // On v1, joining as a thread spares the kernel's global lock. The task has only one at that point.
        let [entrance, usage] =
            if node.v2 { ["cgroup.procs", "memory.current"] } else { ["tasks", "memory.usage_in_bytes"] };
        let enter = |group: &Path| File::options().write(true).open(group.join(entrance));
        let mut entrances = vec![enter(&memory)?];
        if let Some(cpuset) = node.cpuset.as_ref().filter(|_| with_cpus && !node.v2).map(|parent| parent.join(&name)) {
            make_v1_cpuset(&cpuset)?;
            entrances.push(enter(&cpuset)?);
        }
        if let Some(devices) = node.devices.as_ref().map(|parent| parent.join(&name)) {
            fs::create_dir_all(&devices)?;
            deny_gpus(&devices, node.v2, denied_gpus)?;
            entrances.extend((!node.v2).then(|| enter(&devices)).transpose()?);
        }
        Ok(Self {
            node: node.clone(),
            limit,
            is_unreserved,
            cpus: Vec::new(),
            denied_gpus: denied_gpus.into(),
            entrances,
            usage: File::open(memory.join(usage))?,
            oom: OomWatch::new(node, &memory)?,
            gauge: MemoryGauge::new(&memory, node.v2),
            memory,
        })
    }

    fn cpuset(&self) -> Option<PathBuf> {
        Some(self.node.cpuset.as_ref()?.join(self.memory.file_name()?))
    }

    pub fn entrances(&self) -> Vec<BorrowedFd<'_>> {
        self.entrances.iter().map(AsFd::as_fd).collect()
    }
}

impl Drop for TaskCgroup {
    fn drop(&mut self) {
        remove_runners_groups(&self.node, rustix::process::getpid());
    }
}

/// The number on the line of a control file that begins with `label`.
pub(super) fn number(file: &File, label: &str) -> io::Result<u64> {
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0)?;
    let number = str::from_utf8(&text[..length])
        .ok()
        .and_then(|text| text.lines().find_map(|line| line.strip_prefix(label)?.parse().ok()));
    number.ok_or_else(|| io::Error::other("the kernel is too old to count kills for memory"))
}
