//! The variables that a job inherits.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::text::OsText;

/// The variables that dunlin sets for each task.
pub const TASK_VARIABLES: [&str; 9] = [
    "DUNLIN_SCRATCH",
    "DUNLIN_NODE_FILE",
    "DUNLIN_JOB_ID",
    "DUNLIN_TASK_ID",
    "DUNLIN_ATTEMPT",
    "DUNLIN_NODE",
    "DUNLIN_CPUS",
    "DUNLIN_SOCKET",
    "CUDA_VISIBLE_DEVICES",
];

/// `COUNT:NAME,NAME`: the thread counts that dunlin has set for a task, so that a rank or a job that it starts gets its own.
pub const THREAD_DEFAULTS: &str = "DUNLIN_THREAD_DEFAULTS";
/// Set in a preemptible task, and passed on to the jobs that it submits, and to theirs.
pub const FROM_PREEMPTIBLE: &str = "DUNLIN_FROM_PREEMPTIBLE";
/// The beginning of a link to a task's folder, for a `TMPDIR` whose real path is too long.
pub const SHORT_TASK_FOLDER: &str = "/tmp/dunlin.";

/// What a task with `--nodes` gets for `mpirun`, besides the paths of its host files and launcher.
pub const MPI_SETTINGS: [&str; 6] = [
    "HYDRA_LAUNCHER=rsh",
    // Our `rsh` passes the environment on, and unlike Hydra leaves each node its own GPUs and folders.
    "HYDRA_ENV=none",
    // Or the allocation that the node itself runs in would be taken for the task's.
    "HYDRA_RMK=user",
    "OMPI_MCA_plm=rsh",
    "OMPI_MCA_ras=^slurm,gridengine,tm,lsf",
    "OMPI_MCA_orte_keep_fqdn_hostnames=1",
];
/// It also gets some of these, by how its CPUs are confined. Open MPI 5 reads those that begin with `PRTE`.
pub const MPI_BINDINGS: [&str; 5] = [
    "PRTE_MCA_hwloc_default_binding_policy=none",
    "PRTE_MCA_rmaps_default_mapping_policy=:hwtcpus",
    "OMPI_MCA_hwloc_base_binding_policy=none",
    "OMPI_MCA_mpi_yield_when_idle=1",
    "OMPI_MCA_hwloc_base_use_hwthreads_as_cpus=1",
];
/// Open MPI 4 and 5 do not speak PMI-1, and each rank would take itself for the whole program. With these they fail in
/// `MPI_Init` instead, and 5 says to use `mpirun`. An `mpirun` within the rank replaces the namespace for its own ranks.
pub const NO_LONE_RANKS: [(&str, &str); 2] = [("OMPI_MCA_schizo", "^orte"), ("PMIX_NAMESPACE", "dunlin-has-no-pmix")];

const LEFT_OUT: [&str; 18] = [
    "CUDA_VISIBLE_DEVICES",
    // The node sets it to the task's folder.
    "PWD",
    "OLDPWD",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
    "GPG_TTY",
    "TMUX",
    "TMUX_PANE",
    "STY",
    "WINDOWID",
    "XDG_SEAT",
    "XDG_VTNR",
    "OMPI_MCA_schizo",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
];
const LEFT_OUT_PREFIXES: [&str; 8] =
    ["DUNLIN_", "SLURM_ARRAY_", "SGE_TASK_", "PBS_ARRAY", "PMI_", "PMIX_SERVER_", "OMPI_COMM_WORLD_", "XDG_SESSION_"];

/// By their beginnings: the variables with which other schedulers' commands and Open MPI 4 describe the job or the rank that
/// the submitter runs in. Within a task they are that task's, and false for a job that it submits.
const OF_PARENT_TASK: [&str; 23] = [
    "SLURM_JOB",
    "SLURM_CPUS_",
    "SLURM_NODE",
    "SLURM_NNODES",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_TASK",
    "SLURM_STEP",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_GTIDS",
    "SLURM_MEM_PER_",
    "SLURM_GPUS",
    "SLURMD_",
    "PBS_JOBID",
    "PBS_NODE",
    "PBS_NP",
    "PBS_NUM_",
    "NSLOTS",
    "PE_HOSTFILE",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "OMPI_MCA_pmix",
];

pub fn variable_name(entry: &[u8]) -> &[u8] {
    entry.split(|byte| *byte == b'=').next().unwrap_or(entry)
}

/// These describe the submitter's host, or lead to its services. Another host drops them.
pub const HOST_VARIABLES: [&str; 14] = [
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "DBUS_SESSION_BUS_ADDRESS",
    "HOSTTYPE",
    "MACHTYPE",
    "SLURMD_NODENAME",
    "SLURM_NODEID",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_MEM_PER_NODE",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "GPU_DEVICE_ORDINAL",
];

/// The submitter's variables, as NUL-terminated `NAME=VALUE` entries in one block.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Environment(pub OsText);

impl Environment {
    /// Leaves out what belongs to the submitter's login session, and to the task or job that the submitter itself runs in.
    /// `context` is from `exec::context`, and is added as it is.
    pub fn inherit(variables: impl IntoIterator<Item = (OsText, OsText)>, context: &[(OsText, OsText)]) -> Self {
        let all = Self::of(
            variables.into_iter().map(|(name, value)| (name.as_os_str().to_owned(), value.as_os_str().to_owned())),
        );
        let (task_folder, is_thread_default) = (all.task_folder(), all.thread_defaults());
        let is_in_task = all.get("DUNLIN_JOB_ID").is_some();
        let is_left_out = |name: &OsStr, value: &OsStr| {
            let (name, text) = (name.as_bytes(), value.as_bytes());
            let is_one_path = !text.contains(&b':');
            LEFT_OUT.iter().any(|known| known.as_bytes() == name)
                || LEFT_OUT_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
                || (is_in_task && OF_PARENT_TASK.iter().any(|prefix| name.starts_with(prefix.as_bytes())))
                || is_thread_default(name, text)
                || task_folder.is_some_and(|folder| {
                    (is_one_path && Path::new(value).starts_with(folder))
                        || text.starts_with(SHORT_TASK_FOLDER.as_bytes())
                        || MPI_SETTINGS
                            .iter()
                            .chain(&MPI_BINDINGS)
                            .any(|entry| entry.as_bytes() == [name, b"=", text].concat())
                })
        };
        let context = context.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()));
        Self::of(all.pairs().filter(|(name, value)| !is_left_out(name, value)).chain(context))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.pairs().find(|(own, _)| *own == name)?.1.to_str()
    }

    /// Whether a preemptible task has submitted the job, directly or through other jobs.
    pub fn is_from_preemptible(&self) -> bool {
        // The search is much quicker than `get`, and the Queue asks this for every job.
        memchr::memmem::find(&self.0.0, FROM_PREEMPTIBLE.as_bytes()).is_some() && self.get(FROM_PREEMPTIBLE).is_some()
    }

    /// Inside a task that has one, its folder on the node: the scratch folder and MPI's files lie in it. It goes with the task.
    pub fn task_folder(&self) -> Option<&Path> {
        Path::new(self.get("DUNLIN_SCRATCH")?).parent().filter(|folder| folder.parent().is_some())
    }

    /// Tells by its name and value whether a variable is still a thread count that dunlin has set, and not the user.
    pub fn thread_defaults(&self) -> impl Fn(&[u8], &[u8]) -> bool {
        let (count, names) = self.get(THREAD_DEFAULTS).and_then(|list| list.split_once(':')).unwrap_or_default();
        move |name, value| value == count.as_bytes() && names.split(',').any(|known| known.as_bytes() == name)
    }

    pub fn of(variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        let mut block = Vec::new();
        for (name, value) in variables {
            [name.as_ref().as_bytes(), b"=", value.as_ref().as_bytes(), b"\0"]
                .iter()
                .for_each(|piece| block.extend_from_slice(piece));
        }
        Self(OsText(block))
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.entries().filter_map(|entry| {
            let name = variable_name(entry);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(entry.get(name.len() + 1..)?)))
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = &[u8]> {
        self.0.0.split(|byte| *byte == 0).filter(|entry| !entry.is_empty())
    }
}
