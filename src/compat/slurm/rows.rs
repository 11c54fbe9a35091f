//! Jobs in Slurm's words.

use super::values::size;
use crate::compat::getopt::Options;
use crate::compat::job::System;
pub use crate::compat::rows::{Row, each};
use crate::messages::why::WaitReason;
use crate::model::outcome::Reason;
use crate::model::state::State;
use crate::model::target::{Jobs, Target};
use crate::model::{Invalid, hostlist};

/// `12`, `12_3`, `12_[1-4]` or a task's number.
pub fn parse_id(text: &str) -> Option<Target> {
    let is_one = |target: &Target| matches!(target.jobs, Jobs::Ids(first, last) if first == last);
    text.trim_end_matches("_*").parse().ok().filter(|target| is_one(target) && !text.contains('.'))
}

pub fn parse_ids(words: &[String]) -> Result<Vec<Target>, Invalid> {
    words.iter().map(|word| parse_id(word).ok_or_else(|| Invalid(format!("Invalid job id {word}")))).collect()
}

/// The conditions that the listings and `scancel` have in common, and that the server does not apply.
pub struct Filter {
    pub states: Vec<&'static str>,
    partitions: Vec<String>,
    accounts: Vec<String>,
    qualities: Vec<String>,
    nodes: Vec<String>,
}

impl Filter {
    pub fn read(options: &Options) -> Result<Self, Invalid> {
        let nodes =
            options.list("nodelist").iter().map(|list| hostlist::expand(list)).collect::<Result<Vec<_>, _>>()?.concat();
        let states = super::values::parse_states(&options.list("states"))?;
        Ok(Self {
            states,
            partitions: options.list("partition"),
            accounts: options.list("account"),
            qualities: options.list("qos"),
            nodes,
        })
    }

    /// Those in which a task may be admitted.
    pub fn native_states(&self) -> Vec<State> {
        let native = |name: &&str| match *name {
            "PENDING" => &[State::Waiting, State::Held][..],
            "RUNNING" => &[State::Running],
            "COMPLETED" => &[State::Succeeded],
            "CANCELLED" => &[State::Cancelled],
            _ => &[State::Failed],
        };
        self.states.iter().flat_map(native).copied().collect()
    }

    pub fn admits(&self, row: &Row) -> bool {
        let has = |list: &[String], value: &str| list.is_empty() || list.iter().any(|one| one == value);
        (self.states.is_empty() || self.states.contains(&row.state()))
            && has(&self.partitions, row.partition())
            && has(&self.accounts, row.account().unwrap_or_default())
            && has(&self.qualities, "normal")
            && (self.nodes.is_empty() || row.nodes().iter().any(|node| self.nodes.contains(node)))
    }
}

impl Row {
    /// With the array's throttle, if they are several.
    pub fn index_text(&self) -> String {
        let throttle = self.spec().max_running.filter(|_| self.index().is_none());
        self.indices() + &throttle.map(|most| format!("%{most}")).unwrap_or_default()
    }

    pub fn id(&self) -> String {
        match (self.spec().is_array(), self.index()) {
            (false, _) => self.job().id.to_string(),
            (true, Some(index)) => format!("{}_{index}", self.job().id),
            (true, None) => format!("{}_[{}]", self.job().id, self.index_text()),
        }
    }

    pub fn number(&self) -> u64 {
        self.index().map_or(self.job().id.0, |_| self.attempt_context(&[]).number())
    }

    pub fn state(&self) -> &'static str {
        match (self.native_state(), self.task().and_then(|task| task.reason)) {
            (State::Waiting | State::Held, _) => "PENDING",
            (State::Running, _) => "RUNNING",
            (State::Succeeded, _) => "COMPLETED",
            (State::Cancelled, _) => "CANCELLED",
            (State::Failed, Some(Reason::TimeLimit)) if self.is_batch => "CANCELLED",
            (State::Failed, Some(Reason::TimeLimit)) => "TIMEOUT",
            (State::Failed, Some(Reason::OutOfMemory | Reason::Evicted)) => "OUT_OF_MEMORY",
            (State::Failed, Some(Reason::NodeLost)) => "NODE_FAIL",
            (State::Failed, _) => "FAILED",
        }
    }

    pub fn reason(&self) -> &'static str {
        match (self.native_state(), self.task().and_then(|task| task.reason), self.job().reason) {
            (State::Held, _, Some(WaitReason::AdminHold)) => "JobHeldAdmin",
            (State::Held, ..) => "JobHeldUser",
            (State::Waiting, _, Some(reason)) => match reason {
                WaitReason::Dependency => "Dependency",
                WaitReason::Begin => "BeginTime",
                WaitReason::MaxRunning => "JobArrayTaskLimit",
                WaitReason::Limit => "AssociationResourceLimit",
                WaitReason::Licence => "Licenses",
                WaitReason::NoNode => "PartitionConfig",
                WaitReason::Unavailable => "ReqNodeNotAvail",
                WaitReason::Priority => "Priority",
                WaitReason::Resources | WaitReason::Reserved | WaitReason::Preempting => "Resources",
                WaitReason::DiskFull => "SystemFailure",
                WaitReason::Held | WaitReason::AdminHold | WaitReason::Open | WaitReason::Starting => "None",
            },
            (State::Failed, Some(Reason::TimeLimit), _) => "TimeLimit",
            (State::Failed, Some(Reason::OutOfMemory | Reason::Evicted), _) => "OutOfMemory",
            (State::Failed, Some(Reason::NodeLost), _) => "NodeDown",
            (State::Failed, Some(Reason::Launch), _) => "JobLaunchFailure",
            (State::Failed, ..) => "NonZeroExitCode",
            _ => "None",
        }
    }

    /// `CODE:SIGNAL`. The signal that ended a job for a cause belongs to its step.
    pub fn exit(&self) -> String {
        let Some(task) = self.task() else { return "0:0".into() };
        match task.reason {
            Some(Reason::Launch) => "1:0".into(),
            Some(Reason::Cancelled | Reason::TimeLimit) if !self.is_batch => "0:0".into(),
            _ => format!("{}:{}", task.exit_code.unwrap_or(0), task.signal.unwrap_or(0)),
        }
    }

    pub fn node_list(&self) -> String {
        let mut nodes = self.nodes().to_vec();
        hostlist::sort(&mut nodes);
        hostlist::compress(&nodes)
    }

    pub fn partition(&self) -> &str {
        self.queue(System::Slurm)
    }

    pub fn restarts(&self) -> u32 {
        self.task().map_or(0, |task| task.attempts.saturating_sub(1))
    }

    /// As it was asked for: for each CPU, or for each node.
    pub fn memory(&self) -> String {
        size(
            self.spec()
                .note("mem-per-cpu")
                .and_then(|mib| mib.parse::<u64>().ok())
                .map_or(self.spec().resources.mem, |mib| mib << 20),
        )
    }

    pub fn resources(&self) -> String {
        let (spec, nodes) = (self.spec(), self.node_count());
        let mem = (spec.resources.mem > 0).then(|| format!(",mem={}", size(spec.resources.mem.saturating_mul(nodes))));
        let gpus = (spec.gpus.0 > 0).then(|| format!(",gres/gpu={}", spec.gpus.count() * nodes as f64));
        format!(
            "cpu={0}{1},node={nodes},billing={0}{2}",
            self.cpus(),
            mem.unwrap_or_default(),
            gpus.unwrap_or_default()
        )
    }

    pub fn dependency(&self) -> Option<String> {
        let written = self.spec().note("dependency").filter(|_| self.job().reason == Some(WaitReason::Dependency))?;
        Some(written.split(',').map(|one| format!("{one}(unfulfilled)")).collect::<Vec<_>>().join(","))
    }
}
