//! A job that came through another scheduler's commands: what it remembers of that, and what its tasks see.

pub mod classad;
mod gridengine;
mod pbs;
pub mod slurm;
pub mod task_override;
pub mod user_log;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::ids::JobId;
use crate::model::resources::Share;
use crate::model::spec::JobSpec;
use crate::model::target::task_number;
use crate::model::text::OsText;

pub const CLUSTER_NAME: &str = "dunlin";
/// What a cluster without partitions shows as its only one.
pub const SOLE_PARTITION: &str = "batch";
/// Slurm's index for a job that is no array.
const NO_INDEX: u32 = u32::MAX - 1;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum System {
    #[default]
    Slurm,
    GridEngine,
    Torque,
    PbsPro,
    Condor,
}

impl System {
    /// What it shows as its only queue, where no partition is the default.
    pub fn sole_queue(self) -> &'static str {
        if self == Self::GridEngine { "all.q" } else { SOLE_PARTITION }
    }

    /// Whether its users expect the reason why a job was ended in the job's own stderr file.
    pub fn writes_termination_message(self) -> bool {
        self != Self::Condor
    }

    /// The variable, besides `TMPDIR`, in which its jobs look for their temporary folder.
    pub fn tmp_variable(self) -> Option<&'static str> {
        (self == Self::GridEngine).then_some("TMP")
    }

    /// The variable in which its jobs look for their scratch folder.
    pub fn scratch_variable(self) -> Option<&'static str> {
        (self == Self::Condor).then_some("_CONDOR_SCRATCH_DIR")
    }
}

/// Its JSON is the stored form. Paths of such a job's streams are in Slurm's notation, whatever its system.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CompatSpec {
    pub system: System,
    pub is_array: bool,
    /// What a step has unless it says otherwise, like the next two.
    pub ranks: Option<u32>,
    pub cpus_per_rank: Option<u32>,
    pub gpus_per_rank: Option<u32>,
    /// The job's command is one that dunlin itself serves.
    pub is_own_program: bool,
    /// It is a step of one rank, rather than a batch script.
    pub is_step: bool,
    /// Of every task, or in a sweep of the first, as a row would have it.
    #[serde(rename = "variant")]
    pub task_override: Option<OsText>,
    /// What the overrides ask for.
    pub transfers: bool,
    pub has_logs: bool,
    /// Options as they were written, by name, for listings and variables.
    pub notes: BTreeMap<String, String>,
}

impl JobSpec {
    pub fn is_array(&self) -> bool {
        self.compat.as_ref().map_or(!self.is_lone_task(), |compat| compat.is_array)
    }

    pub fn system(&self) -> Option<System> {
        self.compat.as_ref().map(|compat| compat.system)
    }

    pub fn note(&self, name: &str) -> Option<&str> {
        self.compat.as_ref()?.notes.get(name).map(String::as_str)
    }
}

/// One attempt of one task.
#[derive(Clone, Copy)]
pub struct AttemptContext<'a> {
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
pub struct StepRank<'a> {
    pub step: u32,
    pub rank: u32,
    pub node: &'a str,
    pub node_number: u32,
}

pub type Variables = Vec<(&'static str, String)>;

impl AttemptContext<'_> {
    pub fn number(&self) -> u64 {
        if self.spec.is_array() { task_number(self.job, self.index) } else { self.job.0 }
    }

    /// For the job's own command. The last of a name counts.
    pub fn command_variables(&self, uid: u32, gid: u32) -> Variables {
        match self.spec.system() {
            Some(System::Slurm) => self.slurm_variables(uid, gid),
            Some(System::GridEngine) => self.gridengine_variables(),
            Some(System::Torque | System::PbsPro) => self.pbs_variables(),
            Some(System::Condor) | None => Vec::new(),
        }
    }

    fn queue(&self) -> &str {
        self.spec.partition.as_deref().unwrap_or(self.spec.system().unwrap_or_default().sole_queue())
    }

    /// How many processes are meant to run on each node.
    pub fn slots(&self) -> impl Iterator<Item = (&str, u64)> {
        let (compat, nodes) = (self.spec.compat.as_deref(), self.shares.len() as u64);
        let (ranks, cpus_per_rank) =
            (compat.and_then(|compat| compat.ranks), compat.and_then(|compat| compat.cpus_per_rank));
        self.shares.iter().zip(0..).map(move |(share, at)| match ranks.map(u64::from) {
            Some(ranks) => (&*share.node, ranks / nodes + u64::from(at < ranks % nodes)),
            None => (&*share.node, (share.resources.cpus / u64::from(cpus_per_rank.unwrap_or(1).max(1))).max(1)),
        })
    }

    /// The variable that names it, and its text.
    pub fn node_file(&self) -> Option<(&'static str, String)> {
        match self.spec.system()? {
            System::GridEngine if self.spec.note("pe").is_some() => Some(("PE_HOSTFILE", self.pe_hosts())),
            System::Torque | System::PbsPro => Some((
                "PBS_NODEFILE",
                self.slots().map(|(node, slots)| format!("{node}\n").repeat(slots as usize)).collect(),
            )),
            _ => None,
        }
    }

    /// Expands a file name's `%j` and its kin. Also says whether the result differs for each task of an array.
    pub fn path(&self, pattern: &[u8], step_rank: Option<StepRank>) -> (OsText, bool) {
        if pattern.contains(&b'\\') && self.spec.system() == Some(System::Slurm) {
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
                Some(b'J') => Some(
                    padded(self.number())
                        + &step_rank.map(|step_rank| format!(".{}", step_rank.step)).unwrap_or_default(),
                ),
                Some(b's') => Some(step_rank.map_or("batch".into(), |step_rank| padded(step_rank.step.into()))),
                Some(b't') => Some(padded(step_rank.map_or(0, |step_rank| step_rank.rank.into()))),
                Some(b'n') => Some(padded(step_rank.map_or(0, |step_rank| step_rank.node_number.into()))),
                Some(b'N') => step_rank
                    .map(|step_rank| step_rank.node)
                    .or(self.shares.first().map(|share| &*share.node))
                    .map(Into::into),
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
