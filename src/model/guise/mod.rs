//! A job that came through another scheduler's commands: what it remembers of that, and what its tasks see.

mod gridengine;
mod pbs;
pub mod slurm;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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
}

/// Its JSON is the stored form. Paths of such a job's streams are in Slurm's notation, whatever its system.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Guise {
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
    pub variant: Option<OsText>,
    /// What the variants ask for.
    pub transfers: bool,
    pub has_logs: bool,
    /// Options as they were written, by name, for listings and variables.
    pub notes: BTreeMap<String, String>,
}

impl JobSpec {
    pub fn is_array(&self) -> bool {
        self.guise.as_ref().map_or(!self.is_lone_task(), |guise| guise.is_array)
    }

    pub fn system(&self) -> Option<System> {
        self.guise.as_ref().map(|guise| guise.system)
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

impl Occasion<'_> {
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
        let (guise, nodes) = (self.spec.guise.as_deref(), self.shares.len() as u64);
        let (ranks, cpus_per_rank) = (guise.and_then(|guise| guise.ranks), guise.and_then(|guise| guise.cpus_per_rank));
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
    pub fn path(&self, pattern: &[u8], seat: Option<Seat>) -> (OsText, bool) {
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
