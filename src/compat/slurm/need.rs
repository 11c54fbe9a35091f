//! From Slurm's counts of tasks, nodes, CPUs, GPUs and memory to what a job takes on each of its nodes.

use super::values::parse_memory;
use crate::compat::getopt::Options;
use crate::compat::job::CompatSpec;
use crate::messages::wire::compat_listing::MaxNodeSize;
use crate::model::need::{Counted, Gpus, WHOLE_GPU};
use crate::model::resources::Resources;
use crate::model::spec::JobSpec;
use crate::model::{Invalid, hostlist, invalid};

pub const MEMORY_OPTIONS: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];
/// Nothing runs in less. Some clients ask for 1 MiB where they mean no request.
const LEAST_MEMORY: u64 = 4 << 20;

/// As they were asked for.
#[derive(Default)]
pub struct Counts {
    pub ranks: Option<u32>,
    pub ranks_per_node: Option<u32>,
    /// The least and the most.
    pub nodes: Option<(u32, u32)>,
    pub listed: Vec<String>,
    pub excluded: Vec<String>,
    pub cpus_per_rank: Option<u32>,
    pub gpus: Option<u32>,
    pub gpus_per_node: Option<u32>,
    pub gpus_per_rank: Option<u32>,
    gpu_kind: Option<String>,
    pub counted: Counted,
}

/// `[KIND:]COUNT`.
fn kind_and_count(text: &str) -> Option<(Option<String>, u32)> {
    let (kind, count) = text.rsplit_once(':').map_or((None, text), |(kind, count)| (Some(kind.into()), count));
    Some((kind, count.parse().ok()?))
}

fn node_list(options: &Options, name: &str) -> Result<Vec<String>, Invalid> {
    let mut names = options.text(name).as_deref().map(hostlist::expand).transpose()?.unwrap_or_default();
    hostlist::sort(&mut names);
    names.dedup();
    Ok(names)
}

impl Counts {
    pub fn read(options: &Options) -> Result<Self, Invalid> {
        let range = |text: &str| {
            let (least, most) = text.split_once('-').unwrap_or((text, text));
            least.parse().ok().zip(most.parse().ok()).filter(|(least, most)| (1..=*most).contains(least))
        };
        let mut counts = Self {
            ranks: options.count("ntasks")?,
            ranks_per_node: options.count("ntasks-per-node")?,
            nodes: options.read("nodes", range)?,
            listed: node_list(options, "nodelist")?,
            excluded: node_list(options, "exclude")?,
            cpus_per_rank: options.count("cpus-per-task")?,
            ..Self::default()
        };
        let mut gpus = |name| {
            let (kind, count) = options.read(name, kind_and_count)?.unzip();
            counts.gpu_kind = kind.flatten().or(counts.gpu_kind.take());
            Ok::<_, Invalid>(count.filter(|count| *count > 0))
        };
        (counts.gpus, counts.gpus_per_node, counts.gpus_per_rank) =
            (gpus("gpus")?, gpus("gpus-per-node")?, gpus("gpus-per-task")?);
        let for_ranks =
            counts.ranks.zip(options.count::<u32>("ntasks-per-gpu")?).map(|(ranks, each)| ranks.div_ceil(each));
        counts.gpus = counts.gpus.or(for_ranks.filter(|_| counts.gpus_per_node.is_none() && !options.has("gres")));
        let lists =
            ["gres", "licenses"].map(|name| options.text(name).filter(|list| !list.eq_ignore_ascii_case("none")));
        lists.iter().flatten().flat_map(|list| list.split(',')).try_for_each(|item| counts.add_resource(item))?;
        Ok(counts)
    }

    /// `NAME[:KIND][:COUNT]`.
    fn add_resource(&mut self, item: &str) -> Result<(), Invalid> {
        let (name, rest) = item.trim_start_matches("gres:").split_once(':').unwrap_or((item, "1"));
        match (name, kind_and_count(rest).unwrap_or((Some(rest.into()), 1))) {
            ("gpu", _) if self.gpus_per_node.is_some() => {
                invalid!("--gres with GPUs that are asked for twice is not supported by dunlin")
            }
            ("gpu", (kind, count)) => {
                (self.gpu_kind, self.gpus_per_node) = (kind.or(self.gpu_kind.take()), Some(count))
            }
            (_, (None, 0)) => {}
            (_, (None, count)) => drop(self.counted.insert(name.into(), count.into())),
            _ => invalid!("Invalid generic resource (gres) specification: write {name}:COUNT, not {item}"),
        }
        Ok(())
    }

    /// Whether the answer depends on what the nodes have.
    pub fn needs_max_node_size(&self) -> bool {
        self.ranks > Some(1) || self.gpus.or(self.gpus_per_node).or(self.gpus_per_rank).is_some()
    }

    /// Where the count of nodes is open, it is the least that the largest nodes allow.
    fn node_count(&self, cpus_per_rank: u32, largest: &MaxNodeSize) -> Result<u32, Invalid> {
        let listed = self.listed.len() as u32;
        let (least, most) = self.nodes.unwrap_or(if listed > 0 { (listed, listed) } else { (1, u32::MAX) });
        if listed > 0 && least > listed {
            invalid!("--nodelist with a larger --nodes is not supported by dunlin; list them all");
        }
        let fitting = [
            (largest.cpus as u32).checked_div(cpus_per_rank),
            largest.gpus.checked_div(self.gpus_per_rank.unwrap_or(0)),
        ];
        let each = self.ranks_per_node.or(fitting.into_iter().flatten().min().filter(|each| *each > 0));
        let for_ranks = self.ranks.zip(each).map_or(1, |(ranks, each)| ranks.div_ceil(each));
        if self.ranks_per_node.is_some() && for_ranks > most {
            invalid!("--ntasks is more than --nodes times --ntasks-per-node");
        }
        let gpus_each = self.gpus_per_node.or(Some(largest.gpus)).filter(|each| *each > 0);
        let for_gpus = self.gpus.zip(gpus_each).map_or(1, |(gpus, each)| gpus.div_ceil(each));
        Ok(for_ranks.max(for_gpus).clamp(least, most).min(self.ranks.unwrap_or(u32::MAX)))
    }

    /// Sets what each task takes, and returns what the nodes must be like, as expressions.
    pub fn apply(
        self,
        options: &Options,
        largest: &MaxNodeSize,
        spec: &mut JobSpec,
        compat: &mut CompatSpec,
    ) -> Result<Vec<String>, Invalid> {
        let overcommits = options.has("overcommit");
        let nodes = self.node_count(if overcommits { 0 } else { self.cpus_per_rank.unwrap_or(1) }, largest)?;
        let gpus = self.gpus_per_node.or(self.gpus.map(|gpus| gpus.div_ceil(nodes)));
        let per_gpu = options.count::<u32>("ntasks-per-gpu")?.zip(gpus).map(|(each, gpus)| each.saturating_mul(gpus));
        let ranks = self.ranks.or(self.ranks_per_node.or(per_gpu).map(|each| each.saturating_mul(nodes)));
        let ranks = ranks.or(self.gpus.zip(self.gpus_per_rank).map(|(gpus, each)| gpus.div_ceil(each)));
        let each = u64::from(ranks.map_or(1, |ranks| ranks.div_ceil(nodes)));
        let gpus = u64::from(gpus.unwrap_or(0)).max(each * u64::from(self.gpus_per_rank.unwrap_or(0)));
        let cpus = (if overcommits { 1 } else { each }) * u64::from(self.cpus_per_rank.unwrap_or(1));
        let at_least = |name| options.count::<u32>(name).map(|count| u64::from(count.unwrap_or(0)));
        let cpus = cpus.max(at_least("cpus-per-gpu")?.saturating_mul(gpus)).max(at_least("mincpus")?);
        let kind = options.last_of(&MEMORY_OPTIONS).unwrap_or("mem");
        let given = options.read(kind, parse_memory)?;
        let mem = given.unwrap_or(0).saturating_mul(match kind {
            "mem-per-cpu" => cpus,
            "mem-per-gpu" if gpus == 0 => invalid!("--mem-per-gpu needs GPUs"),
            "mem-per-gpu" => gpus,
            _ => 1,
        });
        compat.notes.extend(given.filter(|_| kind != "mem").map(|bytes| (kind.into(), (bytes >> 20).to_string())));
        spec.resources = Resources { cpus, mem: if mem < LEAST_MEMORY { 0 } else { mem } };
        spec.gpus = Gpus(gpus.saturating_mul(WHOLE_GPU.into()).try_into().unwrap_or(u32::MAX));
        // Zero is all of a node's memory, and here all that each has.
        if given == Some(0) {
            (spec.exclusive, spec.resources.mem) = (true, largest.least_mem);
        }
        spec.nodes = (nodes > 1 || ranks > Some(1)).then_some(nodes);
        (compat.ranks, compat.cpus_per_rank, compat.gpus_per_rank) = (ranks, self.cpus_per_rank, self.gpus_per_rank);
        let kind = self.gpu_kind.map(|kind| {
            format!(
                "({kind:?} in labels || gpu_model.contains({kind:?}) || gpu_model.contains({:?}))",
                kind.to_uppercase()
            )
        });
        let among = |names: &[String]| (!names.is_empty()).then(|| format!("name in {names:?}"));
        spec.counted = self.counted;
        Ok([kind, among(&self.listed), among(&self.excluded).map(|test| format!("!({test})"))]
            .into_iter()
            .flatten()
            .collect())
    }
}

/// A feature is a node's label.
pub fn features(constraint: &str) -> Result<String, Invalid> {
    if constraint.contains(['[', '*']) {
        invalid!("--constraint with brackets or counts is not supported by dunlin");
    }
    let is_operator = |c: char| "&|,()".contains(c);
    let piece = |piece: &str| {
        let (name, operator) = piece.split_at(piece.trim_end_matches(is_operator).len());
        let operator = operator.replace([',', '&'], " && ").replace('|', " || ");
        if name.trim().is_empty() { operator } else { format!("{:?} in labels{operator}", name.trim()) }
    };
    Ok(format!("({})", constraint.split_inclusive(is_operator).map(piece).collect::<String>()))
}
