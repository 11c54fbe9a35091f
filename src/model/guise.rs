//! A job that came through another scheduler's commands: what it remembers of that, and what its tasks see.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::hostlist;
use super::ids::JobId;
use super::resources::Share;
use super::spec::JobSpec;
use super::target::task_number;
use super::text::OsText;

pub const CLUSTER_NAME: &str = "dunlin";
/// What a cluster without partitions shows as its only one.
pub const SOLE_PARTITION: &str = "batch";
/// Slurm's index for a job that is no array.
const NO_INDEX: u32 = u32::MAX - 1;

/// Its JSON is the stored form. Output paths of such a job are in Slurm's notation.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Guise {
    pub is_array: bool,
    /// What a step has unless it says otherwise, like the next two.
    pub ranks: Option<u32>,
    pub cpus_per_rank: Option<u32>,
    pub gpus_per_rank: Option<u32>,
    /// The job's command is one that dunlin itself serves.
    pub is_own_program: bool,
    /// It is a step of one rank, rather than a batch script.
    pub is_step: bool,
    /// Options as they were written, by name, for listings and variables.
    pub notes: BTreeMap<String, String>,
}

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

impl JobSpec {
    pub fn is_array(&self) -> bool {
        self.guise.as_ref().map_or(!self.is_lone_task(), |guise| guise.is_array)
    }

    pub fn note(&self, name: &str) -> Option<&str> {
        self.guise.as_ref()?.notes.get(name).map(String::as_str)
    }
}

/// One attempt of one task.
#[derive(Clone, Copy)]
pub struct Occasion<'a> {
    pub job: JobId,
    pub owner: &'a str,
    pub spec: &'a JobSpec,
    pub index: u32,
    pub attempt: u32,
    /// The lead first.
    pub shares: &'a [Share],
}

/// One rank of a step.
#[derive(Clone, Copy)]
pub struct Seat<'a> {
    pub step: u32,
    pub rank: u32,
    pub node: &'a str,
    pub node_number: u32,
}

pub type Variables = Vec<(&'static str, String)>;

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

impl Occasion<'_> {
    pub fn number(&self) -> u64 {
        if self.spec.is_array() { task_number(self.job, self.index) } else { self.job.0 }
    }

    /// Those that hold wherever the allocation is used.
    pub fn job_variables(&self) -> Variables {
        let (spec, guise) = (self.spec, self.spec.guise.as_deref());
        let (mut all, nodes) = (Variables::new(), self.shares.len() as u64);
        let mut set = |names: &[&'static str], value: &dyn ToString| {
            all.extend(names.iter().map(|name| (*name, value.to_string())))
        };
        let cpus: Vec<u64> = self.shares.iter().map(|share| share.resources.cpus).collect();
        let (ranks, cpus_per_rank) = (guise.and_then(|guise| guise.ranks), guise.and_then(|guise| guise.cpus_per_rank));
        let ranks_on = |(at, cpus): (u64, &u64)| match ranks.map(u64::from) {
            Some(ranks) => ranks / nodes + u64::from(at < ranks % nodes),
            None => (cpus / u64::from(cpus_per_rank.unwrap_or(1).max(1))).max(1),
        };
        set(&["SLURM_JOB_ID", "SLURM_JOBID"], &self.number());
        set(&["SLURM_JOB_NAME"], &spec.name);
        set(&["SLURM_JOB_USER"], &self.owner);
        set(&["SLURM_JOB_PARTITION"], &spec.partition.as_deref().unwrap_or(SOLE_PARTITION));
        set(&["SLURM_JOB_QOS"], &"normal");
        set(&["SLURM_CLUSTER_NAME"], &CLUSTER_NAME);
        set(
            &["SLURM_JOB_NODELIST", "SLURM_NODELIST"],
            &hostlist::compress(&self.shares.iter().map(|share| &*share.node).collect::<Vec<_>>()),
        );
        set(&["SLURM_JOB_NUM_NODES", "SLURM_NNODES"], &nodes);
        set(&["SLURM_JOB_CPUS_PER_NODE"], &counts_by_node(&cpus));
        set(&["SLURM_TASKS_PER_NODE"], &counts_by_node(&(0..).zip(&cpus).map(ranks_on).collect::<Vec<_>>()));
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
            set(
                &["SLURM_ARRAY_TASK_STEP"],
                &array.parts_of(array.all()).next().filter(|part| part.end == array.last()).map_or(1, |part| part.step),
            );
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

    /// For the job's own command. The last of a name counts.
    pub fn command_variables(&self, uid: u32, gid: u32) -> Variables {
        let mut all = [self.job_variables(), self.node_variables(0)].concat();
        all.extend(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"].map(|name| (name, "0".into())));
        all.extend([("SLURM_JOB_UID", uid.to_string()), ("SLURM_JOB_GID", gid.to_string())]);
        if self.spec.guise.as_ref().is_some_and(|guise| guise.is_step && guise.ranks == Some(1)) {
            all.extend(step_variables(0, &[&self.shares[0].node], &[1]));
        }
        all
    }

    /// Expands a file name's `%j` and its kin. Also says whether the result differs for each task of an array.
    pub fn path(&self, pattern: &[u8], seat: Option<Seat>) -> (OsText, bool) {
        if pattern.contains(&b'\\') {
            return (OsText(pattern.iter().copied().filter(|byte| *byte != b'\\').collect()), false);
        }
        let (mut path, mut rest, mut is_own) = (Vec::new(), pattern, false);
        while let Some(at) = rest.iter().position(|byte| *byte == b'%') {
            let digits = rest[at + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            let (whole, letter) = (&rest[at..rest.len().min(at + digits + 2)], rest.get(at + digits + 1));
            let width =
                String::from_utf8_lossy(&rest[at + 1..][..digits]).parse().map_or(0, |width: usize| width.min(10));
            let padded = |number: u64| format!("{number:0width$}");
            let value = match letter {
                Some(b'%') => Some("%".into()),
                Some(b'A') => Some(padded(self.job.0)),
                Some(b'a') => Some(padded(if self.spec.is_array() { self.index } else { NO_INDEX }.into())),
                Some(b'j') => Some(padded(self.number())),
                Some(b'J') => {
                    Some(padded(self.number()) + &seat.map(|seat| format!(".{}", seat.step)).unwrap_or_default())
                }
                Some(b's') => Some(seat.map_or("batch".into(), |seat| padded(seat.step.into()))),
                Some(b't') => Some(padded(seat.map_or(0, |seat| seat.rank.into()))),
                Some(b'n') => Some(padded(seat.map_or(0, |seat| seat.node_number.into()))),
                Some(b'N') => {
                    seat.map(|seat| seat.node).or(self.shares.first().map(|share| &*share.node)).map(Into::into)
                }
                Some(b'u') => Some(self.owner.into()),
                Some(b'x') => Some(self.spec.name.clone()),
                _ => None,
            };
            is_own |= matches!(letter, Some(b'a' | b'j' | b'J'));
            path.extend([&rest[..at], value.as_ref().map_or(whole, String::as_bytes)].concat());
            rest = &rest[at + whole.len()..];
        }
        (OsText([&path, rest].concat()), is_own)
    }
}
