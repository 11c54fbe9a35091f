//! A pool: nodes that are asked of another scheduler, or of a cloud, while work waits for them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::features::Features;
use super::limits::GPUS_PER_NODE;
use super::node::NodeSpec;
use super::resources::Resources;
use super::spec::JobSpec;
use super::state::named_enum;
use super::text::OsText;
use super::time::Timestamp;
use super::{Invalid, invalid};

/// Each of a pool's nodes has it, with the pool's name.
pub const LABEL: &str = "pool";
const SHORTEST: Duration = Duration::from_secs(60);
const MOST_ALLOCATIONS: u32 = 10_000;
/// For a node to start, out of its allocation's time.
const START_UP: Duration = Duration::from_secs(5);

named_enum!(Provider { Slurm = "slurm", Pbs = "pbs", GridEngine = "gridengine", Commands = "commands" });

/// As `pool add` gives them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PoolSettings {
    pub name: String,
    pub provider: Provider,
    /// Of each allocation.
    pub time: Duration,
    pub most: u32,
    pub most_queued: u32,
    pub idle: Duration,
    /// In place of what a node finds in its allocation.
    pub cpus: Option<u32>,
    pub mem: Option<u64>,
    pub gpus: Option<u32>,
    pub labels: BTreeMap<String, String>,
    /// For the submit command; or the shell code that starts a node, and that which stops it.
    pub words: Vec<OsText>,
    /// Commands run with these.
    pub environment: Environment,
    pub folder: OsText,
    /// As the nodes see it.
    pub binary: OsText,
    pub token: String,
}

/// Its JSON is the stored form.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pool {
    pub settings: PoolSettings,
    pub allocations: Vec<Allocation>,
    /// The last of its nodes to have joined.
    pub seen: Option<NodeSpec>,
    /// In a row.
    pub failures: u32,
    pub trouble: Option<String>,
    /// Why the last listing failed.
    pub listing_trouble: Option<String>,
    pub next_try: Timestamp,
    /// It goes once its allocations have.
    pub is_removed: bool,
    /// It goes without them.
    pub is_abandoned: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// What the provider knows it by. It is stored before it is asked for, and short enough for any listing.
    pub tag: String,
    pub node: String,
    /// None until the provider is known to have it.
    pub id: Option<String>,
    pub asked_at: Timestamp,
    pub stage: Stage,
}

named_enum!(Stage { Queued = "queued", Running = "running", Draining = "draining", Ending = "ending" });

/// How long before its allocation's end a node hands its tasks back.
pub fn margin(time: Duration) -> Duration {
    (time / 50).clamp(Duration::from_secs(15), Duration::from_secs(120))
}

impl PoolSettings {
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.time < SHORTEST || self.time > Duration::from_secs(366 * 86_400) {
            invalid!("an allocation's --time is from a minute to a year");
        } else if !(1..=MOST_ALLOCATIONS).contains(&self.most) || self.most_queued == 0 || self.cpus == Some(0) {
            invalid!("--max is from 1 to {MOST_ALLOCATIONS}, and --max-queued and --cpus are above zero");
        } else if (self.provider == Provider::Commands) && self.words.len() != 2 {
            invalid!("give --start and --stop, and nothing after --");
        }
        NodeSpec {
            name: format!("{}-12345678", self.name),
            labels: self.labels.clone(),
            gpus: self.gpus.unwrap_or(0),
            ..NodeSpec::default()
        }
        .validate()
    }
}

impl Allocation {
    /// One whose submit has failed is unlikely to exist, and is cancelled if it shows.
    pub fn is_likely(&self) -> bool {
        self.id.is_some() || self.stage != Stage::Ending
    }
}

impl Pool {
    pub fn new(settings: PoolSettings) -> Self {
        Self {
            settings,
            allocations: Vec::new(),
            seen: None,
            failures: 0,
            trouble: None,
            next_try: Timestamp(0),
            is_removed: false,
            is_abandoned: false,
            listing_trouble: None,
        }
    }

    /// What has neither been given nor seen is taken to be plenty, so the first node is asked for whatever waits.
    pub fn likely_node(&self) -> NodeSpec {
        let PoolSettings { name, cpus, mem, gpus, labels, .. } = &self.settings;
        self.seen.clone().unwrap_or_else(|| NodeSpec {
            name: format!("{name}-"),
            capacity: Resources { cpus: cpus.unwrap_or(u32::MAX).into(), mem: mem.unwrap_or(i64::MAX as u64) },
            gpus: gpus.unwrap_or(GPUS_PER_NODE),
            labels: labels.clone().into_iter().chain([(LABEL.into(), name.clone())]).collect(),
            features: Features::of_this_version(),
            ..NodeSpec::default()
        })
    }

    pub fn lasts_for(&self, spec: &JobSpec) -> bool {
        let PoolSettings { time, most, .. } = self.settings;
        spec.width() <= most
            && spec.time_limit().is_none_or(|limit| limit.saturating_add(margin(time) + START_UP) <= time)
    }

    pub fn could_serve(&self, spec: &JobSpec) -> bool {
        !self.is_removed && self.lasts_for(spec) && self.likely_node().amount().could_fit(&spec.need())
    }

    pub fn count(&self, stage: Stage) -> u32 {
        self.allocations.iter().filter(|allocation| allocation.stage == stage).count() as u32
    }

    /// The pause doubles from 5 s to about 20 minutes.
    pub fn fail(&mut self, cause: String, now: Timestamp) {
        self.next_try = now.plus(Duration::from_secs(5 << self.failures.min(8)));
        (self.failures, self.trouble) = (self.failures + 1, Some(cause));
    }
}
