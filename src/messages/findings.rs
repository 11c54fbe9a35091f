//! What `doctor` finds. These types are also its `--json` output.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::state::named_enum;

/// As each process tells the others.
pub const VERSION: &str = concat!("dunlin ", env!("CARGO_PKG_VERSION"));

named_enum!(
    /// The worst first.
    Trouble {
        ServerDown = "server-down",
        MissingServers = "missing-servers",
        LaggingServers = "lagging-servers",
        StuckActor = "stuck-actor",
        LowDisk = "low-disk",
        SlowCommits = "slow-commits",
        SaturatedActor = "saturated-actor",
        Restarts = "restarts",
        Flood = "flood",
        FailingPools = "failing-pools",
        LostNodes = "lost-nodes",
        FlappingNodes = "flapping-nodes",
        BenchedNodes = "benched-nodes",
        StuckProcesses = "stuck-processes",
        LostGpus = "lost-gpus",
        FilesInMemory = "files-in-memory",
        OutputLimit = "output-limit",
        EmptyPartitions = "empty-partitions",
        RoundTrip = "round-trip",
        IdleCpus = "idle-cpus",
        UnfitJobs = "unfit-jobs",
        ClockSkew = "clock-skew",
        VersionSkew = "version-skew",
    }
);

const MOST_EVIDENCE: usize = 5;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub kind: Trouble,
    pub summary: String,
    pub evidence: Vec<String>,
    pub advice: String,
}

impl Finding {
    /// None if there is no evidence. Of much, the first is kept.
    pub fn of(
        kind: Trouble,
        summary: impl Into<String>,
        evidence: impl IntoIterator<Item = String>,
        advice: impl Into<String>,
    ) -> Option<Self> {
        let mut all = evidence.into_iter();
        let mut evidence: Vec<String> = all.by_ref().take(MOST_EVIDENCE).collect();
        evidence.extend(Some(all.count()).filter(|more| *more > 0).map(|more| format!("and {more} more")));
        (!evidence.is_empty()).then(|| Self { kind, summary: summary.into(), evidence, advice: advice.into() })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The server's.
    pub version: String,
    pub nodes_up: u64,
    pub findings: Vec<Finding>,
}
