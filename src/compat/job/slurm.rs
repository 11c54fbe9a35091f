//! The `SLURM_*` variables.

use super::{AttemptContext, CLUSTER_NAME, Variables};
use crate::model::hostlist;

/// The notes that a task sees.
const NOTED_VARIABLES: [(&str, &str); 11] = [
    ("submit-dir", "SLURM_SUBMIT_DIR"),
    ("submit-host", "SLURM_SUBMIT_HOST"),
    ("ntasks-per-node", "SLURM_NTASKS_PER_NODE"),
    ("gpus", "SLURM_GPUS"),
    ("gpus-per-node", "SLURM_GPUS_PER_NODE"),
    ("gpus-per-task", "SLURM_GPUS_PER_TASK"),
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("mem-per-cpu", "SLURM_MEM_PER_CPU"),
    ("mem-per-gpu", "SLURM_MEM_PER_GPU"),
    ("constraint", "SLURM_JOB_CONSTRAINTS"),
    ("dependency", "SLURM_JOB_DEPENDENCY"),
];

/// Such as `4(x2),3`.
pub fn counts_by_node(counts: &[u64]) -> String {
    let stretch =
        |alike: &[u64]| if alike.len() > 1 { format!("{}(x{})", alike[0], alike.len()) } else { alike[0].to_string() };
    counts.chunk_by(|one, next| one == next).map(stretch).collect::<Vec<_>>().join(",")
}

/// For a step with these many ranks on these nodes.
pub fn step_variables(step: u32, nodes: &[&str], ranks: &[u64]) -> Variables {
    let each =
        |names: &[&'static str], value: String| names.iter().map(|name| (*name, value.clone())).collect::<Vec<_>>();
    [
        each(&["SLURM_STEP_ID", "SLURM_STEPID"], step.to_string()),
        each(&["SLURM_STEP_NODELIST"], hostlist::compress(nodes)),
        each(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"], nodes.len().to_string()),
        each(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"], ranks.iter().sum::<u64>().to_string()),
        each(&["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"], counts_by_node(ranks)),
    ]
    .concat()
}

impl AttemptContext<'_> {
    /// Those that hold wherever the allocation is used.
    pub fn job_variables(&self) -> Variables {
        let (spec, compat) = (self.spec, self.spec.compat.as_deref());
        let (mut all, nodes) = (Variables::new(), self.shares.len() as u64);
        let mut set = |names: &[&'static str], value: &dyn ToString| {
            all.extend(names.iter().map(|name| (*name, value.to_string())))
        };
        let cpus: Vec<u64> = self.shares.iter().map(|share| share.resources.cpus).collect();
        let (ranks, cpus_per_rank) =
            (compat.and_then(|compat| compat.ranks), compat.and_then(|compat| compat.cpus_per_rank));
        set(&["SLURM_JOB_ID", "SLURM_JOBID"], &self.number());
        set(&["SLURM_JOB_NAME"], &spec.name);
        set(&["SLURM_JOB_USER"], &self.owner);
        set(&["SLURM_JOB_PARTITION"], &self.queue());
        set(&["SLURM_JOB_QOS"], &"normal");
        set(&["SLURM_CLUSTER_NAME"], &CLUSTER_NAME);
        set(
            &["SLURM_JOB_NODELIST", "SLURM_NODELIST"],
            &hostlist::compress(&self.shares.iter().map(|share| &*share.node).collect::<Vec<_>>()),
        );
        set(&["SLURM_JOB_NUM_NODES", "SLURM_NNODES"], &nodes);
        set(&["SLURM_JOB_CPUS_PER_NODE"], &counts_by_node(&cpus));
        set(&["SLURM_TASKS_PER_NODE"], &counts_by_node(&self.slots().map(|(_, slots)| slots).collect::<Vec<_>>()));
        spec.account.as_deref().or(spec.note("account")).inspect(|account| set(&["SLURM_JOB_ACCOUNT"], account));
        ranks.inspect(|ranks| set(&["SLURM_NTASKS", "SLURM_NPROCS"], ranks));
        cpus_per_rank.inspect(|cpus| set(&["SLURM_CPUS_PER_TASK"], cpus));
        if spec.resources.mem > 0 && spec.note("mem-per-cpu").or(spec.note("mem-per-gpu")).is_none() {
            set(&["SLURM_MEM_PER_NODE"], &(spec.resources.mem >> 20));
        }
        if self.attempt > 1 {
            set(&["SLURM_RESTART_COUNT"], &(self.attempt - 1));
        }
        if spec.is_array() {
            let (array, first) = (&spec.array, spec.array.index_at(0));
            set(&["SLURM_ARRAY_JOB_ID"], &self.job);
            set(&["SLURM_ARRAY_TASK_ID"], &self.index);
            set(&["SLURM_ARRAY_TASK_COUNT"], &array.count());
            set(&["SLURM_ARRAY_TASK_MIN"], &first);
            set(&["SLURM_ARRAY_TASK_MAX"], &array.last());
            set(&["SLURM_ARRAY_TASK_STEP"], &array.step());
        }
        all.extend(NOTED_VARIABLES.iter().filter_map(|(note, name)| Some((*name, spec.note(note)?.into()))));
        all
    }

    /// For what runs on the node at this place in the allocation.
    pub fn node_variables(&self, place: usize) -> Variables {
        let share = &self.shares[place];
        let mut all =
            vec![("SLURMD_NODENAME", share.node.clone()), ("SLURM_CPUS_ON_NODE", share.resources.cpus.to_string())];
        if !share.gpus.is_empty() {
            let devices = share.gpus.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
            all.extend([("SLURM_GPUS_ON_NODE", share.gpus.len().to_string()), ("SLURM_JOB_GPUS", devices)]);
        }
        all
    }

    pub(super) fn slurm_variables(&self, uid: u32, gid: u32) -> Variables {
        let mut all = [self.job_variables(), self.node_variables(0)].concat();
        all.extend(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"].map(|name| (name, "0".into())));
        all.extend([("SLURM_JOB_UID", uid.to_string()), ("SLURM_JOB_GID", gid.to_string())]);
        if self.spec.compat.as_ref().is_some_and(|compat| compat.is_step && compat.ranks == Some(1)) {
            all.extend(step_variables(0, &[&self.shares[0].node], &[1]));
        }
        all
    }
}
