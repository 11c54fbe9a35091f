//! From `-l` to what a job takes on each of its nodes.

use std::collections::BTreeMap;

use crate::cli::error::Failure;
use crate::compat::job::CompatSpec;
use crate::compat::submit;
use crate::compat::text::{binary_unit, parse_amount, parse_clock};
use crate::messages::wire::compat_listing::{MaxNodeSize, PartitionInfo};
use crate::model::need::{Gpus, WHOLE_GPU};
use crate::model::spec::JobSpec;

const UNSUPPORTED: [&str; 7] = ["cput", "pcput", "file", "nice", "software", "min_walltime", "max_walltime"];

/// Of these, only the last that is given counts.
const SHAPES: [&str; 3] = ["nodes", "select", "procs"];
const BUILTIN: &str =
    "nodes select procs walltime mem vmem pmem pvmem ncpus gpus ngpus host feature naccesspolicy place";

/// By name, which for PBS's own may be in any case.
pub fn gather(pairs: Vec<(String, String)>) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    for (name, value) in pairs {
        let name =
            BUILTIN.split(' ').chain(UNSUPPORTED).find(|own| own.eq_ignore_ascii_case(&name)).map_or(name, Into::into);
        all.retain(|other: &String, _| ![&name, other].iter().all(|name| SHAPES.contains(&name.as_str())));
        all.insert(name, value);
    }
    all
}

/// So many equal parts, each on one node.
#[derive(Default)]
struct Chunks {
    count: u32,
    cpus: u32,
    mem: u64,
    gpus: u32,
    ranks: Option<u32>,
    /// Each on a node of its own.
    scatters: bool,
    hosts: Vec<String>,
    /// Other resources and properties.
    others: Vec<(String, String)>,
}

fn illegal(name: &str, value: &str) -> Failure {
    Failure::Refused(format!("Illegal attribute or resource value: {name}={value}"))
}

fn count(name: &str, value: &str) -> Result<u32, Failure> {
    value.parse().map_err(|_| illegal(name, value))
}

/// A word is eight bytes.
fn size(name: &str, value: &str) -> Result<u64, Failure> {
    let unit = |suffix: &str| {
        suffix.strip_suffix(['w', 'W']).map_or_else(|| binary_unit(suffix), |suffix| Some(8 * binary_unit(suffix)?))
    };
    parse_amount(value, unit).ok_or_else(|| illegal(name, value))
}

impl Chunks {
    /// `nodes=2:ppn=4:fast`, `nodes=a+b`, or `select=2:ncpus=4`.
    fn read(&mut self, kind: &str, list: &str) -> Result<(), Failure> {
        let mut common = None;
        (self.count, self.scatters) = (0, kind == "nodes");
        for part in list.split('+') {
            let mut items = Vec::from_iter(part.split(':').map(str::trim));
            let (first, is_counted) = (items[0], items[0].parse::<u32>().is_ok());
            self.count = self.count.saturating_add(if is_counted { count(kind, first)? } else { 1 });
            if !first.contains('=') {
                self.hosts.extend((!is_counted).then(|| first.into()));
                items.remove(0);
            }
            let hosts = items.extract_if(.., |item| item.starts_with("host=") || item.starts_with("vnode="));
            self.hosts.extend(hosts.filter_map(|item| Some(item.split_once('=')?.1.into())));
            if *common.get_or_insert(items.clone()) != items {
                return Err(Failure::Refused(format!("-l {kind} with parts that differ is not supported by dunlin")));
            }
        }
        if self.count == 0 || !(self.hosts.is_empty() || self.hosts.len() == self.count as usize || !list.contains('+'))
        {
            return Err(illegal(kind, list));
        }
        common
            .into_iter()
            .flatten()
            .map(|item| item.split_once('=').unwrap_or((item, "")))
            .try_for_each(|(name, value)| self.set(name, value))
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), Failure> {
        match &*name.to_lowercase() {
            "ncpus" => self.cpus = count(name, value)?,
            "ppn" => (self.cpus, self.ranks) = (count(name, value)?, Some(count(name, value)?)),
            "mpiprocs" => self.ranks = Some(count(name, value)?.max(1)),
            "mem" => self.mem = size(name, value)?,
            "gpus" | "ngpus" => self.gpus = count(name, value)?,
            // A GPU is never shared unasked.
            "exclusive_process" | "exclusive_thread" | "default" if value.is_empty() => {}
            _ => self.others.push((name.into(), value.into())),
        }
        Ok(())
    }

    /// How many fit on the largest node.
    fn room(&self, largest: &MaxNodeSize) -> u64 {
        let ratios =
            [(largest.cpus, self.cpus.into()), (largest.mem, self.mem), (largest.gpus.into(), u64::from(self.gpus))];
        ratios.into_iter().filter_map(|(has, takes)| has.checked_div(takes)).min().unwrap_or(0)
    }
}

pub fn apply(
    resources: &BTreeMap<String, String>,
    partition_info: &PartitionInfo,
    largest: &MaxNodeSize,
    spec: &mut JobSpec,
    compat: &mut CompatSpec,
) -> Result<(), Failure> {
    let mut chunks = Chunks { count: 1, cpus: 1, ..Chunks::default() };
    let (mut total_mem, mut mem_per_cpu, mut packs, mut tests) = (0, 0, false, Vec::new());
    match SHAPES.into_iter().find_map(|kind| Some((kind, resources.get(kind)?))) {
        None => {}
        Some(("procs", value)) => chunks.count = count("procs", value)?.max(1),
        Some((kind, list)) => chunks.read(kind, list)?,
    }
    for (name, value) in resources.iter().map(|(name, value)| (name.as_str(), value.as_str())) {
        match name {
            "nodes" | "select" | "procs" => {}
            "walltime" => spec.time_limit_ms = parse_clock(value).ok_or_else(|| illegal(name, value))?,
            "mem" | "vmem" => total_mem = total_mem.max(size(name, value)?),
            "pmem" | "pvmem" => mem_per_cpu = mem_per_cpu.max(size(name, value)?),
            "ncpus" => chunks.cpus = chunks.cpus.max(count(name, value)?.div_ceil(chunks.count)),
            "gpus" | "ngpus" => chunks.gpus = chunks.gpus.max(count(name, value)?.div_ceil(chunks.count)),
            "host" => chunks.hosts.push(value.into()),
            "feature" => chunks.others.extend(value.split(':').map(|name| (name.into(), String::new()))),
            "naccesspolicy" => spec.exclusive |= value.eq_ignore_ascii_case("singlejob"),
            "place" => {
                for word in value.split(':') {
                    match word {
                        "scatter" | "vscatter" => chunks.scatters = true,
                        "pack" => packs = true,
                        "excl" | "exclhost" => spec.exclusive = true,
                        "free" | "shared" => {}
                        _ => return Err(Failure::Refused(format!("-l place={word} is not supported by dunlin"))),
                    }
                }
            }
            _ if UNSUPPORTED.contains(&name) => {
                return Err(Failure::Refused(format!("-l {name} is not supported by dunlin")));
            }
            _ => tests.extend(submit::other_resource(partition_info, spec, name, value)?),
        }
    }
    chunks.mem =
        chunks.mem.max(mem_per_cpu.saturating_mul(chunks.cpus.into())).max(total_mem.div_ceil(chunks.count.into()));
    // What comes first in `nodes=` is a host, or else a property.
    let properties =
        Vec::from_iter(chunks.hosts.extract_if(.., |name| {
            partition_info.labels.contains(name) && !partition_info.whole.members.contains(name)
        }));
    submit::check_known(partition_info, "node", &chunks.hosts, &partition_info.whole.members)?;
    chunks.hosts.sort();
    chunks.hosts.dedup();
    tests.extend((!chunks.hosts.is_empty()).then(|| format!("name in {:?}", chunks.hosts)));
    let (nodes, each) = match chunks.hosts.len() as u32 {
        named @ 1.. => (named, chunks.count.div_ceil(named)),
        _ if packs => (1, chunks.count),
        _ => submit::spread(chunks.count, if chunks.scatters { 1 } else { chunks.room(largest) }),
    };
    for (name, value) in chunks.others.into_iter().chain(properties.into_iter().map(|name| (name, String::new()))) {
        if name == "ompthreads" {
            compat.notes.insert(name.clone(), count(&name, &value)?.to_string());
        } else {
            tests.extend(submit::other_resource(partition_info, spec, &name, &value)?);
            spec.counted.entry(name).and_modify(|count| *count = count.saturating_mul(each.into()));
        }
    }
    (spec.resources.cpus, spec.resources.mem) =
        (u64::from(chunks.cpus.max(1)) * u64::from(each), chunks.mem.saturating_mul(each.into()));
    (spec.gpus, spec.require) =
        (Gpus(chunks.gpus.saturating_mul(each).saturating_mul(WHOLE_GPU)), submit::all_of(tests));
    let ranks = chunks.ranks.unwrap_or(1).saturating_mul(chunks.count);
    if ranks > crate::model::limits::RANKS {
        return Err(illegal("mpiprocs", &ranks.to_string()));
    }
    (spec.nodes, compat.ranks) = ((ranks > 1).then_some(nodes), Some(ranks));
    compat.cpus_per_rank = Some((chunks.cpus / chunks.ranks.unwrap_or(1).max(1)).max(1));
    Ok(())
}
