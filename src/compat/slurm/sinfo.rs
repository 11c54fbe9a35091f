//! `sinfo`.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::Write;

use super::values::{date_line, moment, or_null, short_span};
use super::{VERSION, quiet_client, read_options};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::stdout;
use crate::compat::columns::{self, Field, Layout, field};
use crate::compat::getopt::{Grammar, Options};
use crate::compat::job::{CLUSTER_NAME, System};
use crate::compat::nodes::{Group, partitions};
use crate::messages::views::NodeView;
use crate::model::hostlist;
use crate::model::node::NodeState;

pub const GRAMMAR: Grammar = Grammar::of(
    "clusters=       M  yes
     cluster=        -  clusters
     dead            d  yes
     format=         o  yes    -  FORMAT
     Format=         O  yes
     help            -  yes
     list-reasons    R  yes
     long            l  yes
     Node            N  yes
     nodes=          n  yes
     noheader        h  yes
     partition=      p  yes    -  PARTITION
     responding      r  yes
     sort=           S  yes    -  SORT
     states=         t  yes
     summarize       s  yes
     usage           -  help
     version         V  yes
     all             a  idle
     exact           e  idle
     federation      -  idle
     hide            -  idle
     local           -  idle
     noconvert       -  idle
     verbose         v  idle
     iterate=        i  no
     json?           -  no
     reservation     T  no
     yaml?           -  no",
);

/// In the order of the listing, each with its short form and the words that select it.
const STATES: [(&str, &str, &str); 6] = [
    ("down*", "down*", "down no_respond"),
    ("draining", "drng", "drain draining drng"),
    ("drained", "drain", "drain drained"),
    ("mixed", "mix", "mix mixed"),
    ("allocated", "alloc", "alloc allocated"),
    ("idle", "idle", "idle"),
];
/// The fields that sum up a group of nodes. The others divide nodes into groups.
const SUMS: &str = "ACDFN";

fn state(node: &NodeView) -> usize {
    match node.state {
        NodeState::Lost => 0,
        NodeState::Draining => 1,
        NodeState::Drained | NodeState::Benched => 2,
        NodeState::Up if node.cpus_used == 0 => 5,
        NodeState::Up if node.cpus_used < node.cpus => 3,
        NodeState::Up => 4,
    }
}

pub fn state_name(node: &NodeView) -> &'static str {
    STATES[state(node)].0
}

pub fn features(node: &NodeView) -> String {
    or_null(Some(&node.labels.keys().cloned().collect::<Vec<_>>().join(",")))
}

pub fn gres(node: &NodeView) -> String {
    let counted = node.resources.iter().map(|(name, count)| format!("{name}:{count}"));
    or_null(Some(
        &(node.gpus > 0).then(|| format!("gpu:{}", node.gpus)).into_iter().chain(counted).collect::<Vec<_>>().join(","),
    ))
}

impl Group {
    fn each(&self, read: impl Fn(&NodeView) -> String) -> String {
        self.nodes.first().map_or("n/a".into(), |node| read(node))
    }

    pub fn node_list(&self) -> String {
        hostlist::compress(&self.nodes.iter().map(|node| &node.name).collect::<Vec<_>>())
    }

    /// Allocated, idle, other and all. `split` gives a node's used part and its whole.
    fn tally(&self, split: fn(&NodeView) -> (u64, u64)) -> [String; 4] {
        let (mut used, mut idle, mut all) = (0, 0, 0);
        for node in &self.nodes {
            let (own, whole) = if node.state == NodeState::Lost { (0, split(node).1) } else { split(node) };
            (used, idle, all) = (
                used + own,
                idle + if node.state == NodeState::Up { whole.saturating_sub(own) } else { 0 },
                all + whole,
            );
        }
        [used, idle, all.saturating_sub(used + idle), all].map(|count| count.to_string())
    }
}

static FIELDS: &[Field<Group>] = &[
    field("a", "Available", "AVAIL", |_| "up".into()),
    field("b", "features_act", "ACTIVE_FEATURES", |group| group.each(features)),
    field("c", "CPUs", "CPUS", |group| group.each(|node| node.cpus.to_string())),
    field("d", "Disk", "TMP_DISK", |_| "0".into()),
    field("e", "FreeMem", "FREE_MEM", |group| {
        group.each(|node| (node.mem.saturating_sub(node.mem_used) >> 20).to_string())
    }),
    field("f", "Features", "AVAIL_FEATURES", |group| group.each(features)),
    field("g", "Groups", "GROUPS", |_| "all".into()),
    field("h", "OverSubscribe", "OVERSUBSCRIBE", |_| "NO".into()),
    field("l", "Time", "TIMELIMIT", |group| {
        group.partition.max_time_seconds.map_or("infinite".into(), |seconds| short_span(seconds as u64))
    }),
    field("m", "Memory", "MEMORY", |group| group.each(|node| (node.mem >> 20).to_string())),
    field("n", "NodeHost", "HOSTNAMES", |group| group.each(|node| node.name.clone())),
    field("o", "NodeAddr", "NODE_ADDR", |group| group.each(|node| node.name.clone())),
    field("p", "PriorityTier", "PRIO_TIER", |_| "1".into()),
    field("r", "Root", "ROOT", |_| "no".into()),
    field("s", "Size", "JOB_SIZE", |_| "1-infinite".into()),
    field("t", "StateCompact", "STATE", |group| group.each(|node| STATES[state(node)].1.into())),
    field("uU", "User UserLong", "USER", |_| "Unknown".into()),
    field("v", "Version", "VERSION", |_| VERSION.into()),
    field("w", "Weight", "WEIGHT", |_| "1".into()),
    field("z", "SocketCoreThread", "S:C:T", |group| group.each(|node| format!("{}:1:1", node.cpus))),
    field("A", "NodeAI", "NODES(A/I)", |group| group.tally(|node| (node.cpus_used.min(1), 1))[..2].join("/")),
    field("B", "MaxCPUsPerNode", "MAX_CPUS_PER_NODE", |_| "UNLIMITED".into()),
    field("C", "CPUsState", "CPUS(A/I/O/T)", |group| group.tally(|node| (node.cpus_used, node.cpus)).join("/")),
    field("D", "Nodes", "NODES", |group| group.nodes.len().to_string()),
    field("E", "Reason", "REASON", |group| group.each(|node| node.reason.clone().unwrap_or("none".into()))),
    field("F", "NodeAIOT", "NODES(A/I/O/T)", |group| group.tally(|node| (node.cpus_used.min(1), 1)).join("/")),
    field("G", "Gres", "GRES", |group| group.each(gres)),
    field("H", "TimeStamp", "TIMESTAMP", |group| {
        group.each(|node| moment((node.state == NodeState::Lost).then_some(node.since), "Unknown"))
    }),
    field("I", "PriorityJobFactor", "PRIO_JOB_FACTOR", |_| "1".into()),
    field("L", "DefaultTime", "DEFAULTTIME", |group| {
        group.partition.default_time_seconds.map_or("n/a".into(), |seconds| short_span(seconds as u64))
    }),
    field("M", "PreemptMode", "PREEMPT_MODE", |group| {
        if group.partition.preemptible { "REQUEUE" } else { "OFF" }.into()
    }),
    field("N", "NodeList", "NODELIST", Group::node_list),
    field("O", "CPUsLoad", "CPU_LOAD", |_| "N/A".into()),
    field("P", "Partition", "PARTITION", |group| {
        format!("{}{}", group.partition.name, if group.partition.default { "*" } else { "" })
    }),
    field("R", "PartitionName", "PARTITION", |group| group.partition.name.clone()),
    field("S", "AllocNodes", "ALLOCNODES", |_| "all".into()),
    field("T", "StateLong", "STATE", |group| group.each(|node| state_name(node).into())),
    field("V", "Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
    field("X", "Sockets", "SOCKETS", |group| group.each(|node| node.cpus.to_string())),
    field("Y", "Cores", "CORES", |_| "1".into()),
    field("Z", "Threads", "THREADS", |_| "1".into()),
    field("", "AllocMem", "ALLOCMEM", |group| group.each(|node| (node.mem_used >> 20).to_string())),
    field("", "GresUsed", "GRES_USED", |group| group.each(|node| format!("gpu:{}", node.gpus_used))),
];

fn layout(options: &Options) -> Result<Layout<Group>, Failure> {
    let usual = match (options.has("list-reasons"), options.has("Node"), options.has("long")) {
        _ if options.has("summarize") => "%#9P %.5a %.10l %.16F %N",
        (true, _, false) => "%20E %9u %19H %N",
        (true, _, true) => "%20E %12U %19H %6t %N",
        (_, true, false) => "%#9N %.6D %#.9P %6t",
        (_, true, true) => "%#9N %.6D %#.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
        (_, false, true) => "%#9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
        (_, false, false) => "%#9P %.5a %.10l %.6D %.6t %N",
    };
    Ok(match options.last_of(&["format", "Format"]) {
        Some("Format") => Layout::of_names(&options.text("Format").unwrap_or_default(), FIELDS),
        _ => Layout::of_format(options.text("format").as_deref().unwrap_or(usual), FIELDS),
    }?)
}

fn selection(options: &Options) -> Result<impl Fn(&NodeView) -> bool, Failure> {
    let named: std::collections::HashSet<String> =
        options.read("nodes", |list| hostlist::expand(list).ok())?.into_iter().flatten().collect();
    let words: Vec<String> = options.list("states").iter().map(|word| word.to_lowercase()).collect();
    let selects = |state: usize, word: &String| word == "all" || STATES[state].2.split(' ').any(|own| own == word);
    let never = ["comp", "completing", "fail", "future", "maint", "power_down", "reserved", "resv", "unk", "unknown"];
    if let Some(word) = words
        .iter()
        .find(|word| !never.contains(&word.as_str()) && !(0..STATES.len()).any(|state| selects(state, word)))
    {
        return Err(Failure::Usage(format!("Invalid node state specified: {word}")));
    }
    Ok(move |node: &NodeView| {
        let is_lost = node.state == NodeState::Lost;
        (named.is_empty() || named.contains(&node.name))
            && (words.is_empty() || words.iter().any(|word| selects(state(node), word)))
            && !options.has(if is_lost { "responding" } else { "dead" })
            && !(options.has("list-reasons") && node.state == NodeState::Up)
    })
}

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (given, operands) = read_options(GRAMMAR, words)?;
    if let Some(word) = operands.first() {
        return Err(Failure::Usage(format!("Unrecognized option: {}", word.display())));
    }
    let options = GRAMMAR.read_variables("SINFO_")?.under(given);
    let (mut layout, is_selected, wanted) = (layout(&options)?, selection(&options)?, options.list("partition"));
    let divides: Vec<_> = layout
        .columns
        .iter()
        .map(|column| column.field)
        .filter(|field| field.letters.is_empty() || !SUMS.contains(field.letters))
        .collect();
    let shows_partitions = !options.has("Node") && divides.iter().any(|field| field.title == "PARTITION");
    let (mut groups, mut places) = (Vec::<Group>::new(), HashMap::new());
    for Group { partition, mut nodes } in partitions(&mut quiet_client(&place)?, System::Slurm).await? {
        if !wanted.is_empty() && !wanted.contains(&partition.name) {
            continue;
        }
        nodes.retain(|node| is_selected(node));
        nodes.sort_by_key(|node| state(node));
        groups.extend(
            (nodes.is_empty() && shows_partitions).then(|| Group { partition: partition.clone(), nodes: Vec::new() }),
        );
        for node in nodes {
            let alone = Group { partition: partition.clone(), nodes: vec![node.clone()] };
            let key: Vec<String> = divides
                .iter()
                .map(|field| (field.read)(&alone))
                .chain(options.has("Node").then(|| format!("{} {}", node.name, partition.name)))
                .collect();
            let place = *places.entry(key).or_insert(groups.len());
            if place == groups.len() { groups.push(alone) } else { groups[place].nodes.push(node) }
        }
    }
    for Group { nodes, .. } in &mut groups {
        nodes.sort_by(|one, other| hostlist::natural(&one.name).cmp(&hostlist::natural(&other.name)));
        nodes.dedup_by(|one, other| one.name == other.name);
    }
    columns::sort(
        &mut groups,
        &[options.list("sort"), Vec::from_iter(options.has("Node").then(|| "N".into()))].concat(),
        FIELDS,
    )?;
    layout.fit(groups.iter());
    let mut out = stdout();
    if !options.has("noheader") {
        options.has("long").then(|| writeln!(out, "{}", date_line())).transpose()?;
        layout.write_header(&mut out)?;
    }
    groups.iter().try_for_each(|group| layout.write_row(&mut out, group))?;
    Ok(out.flush()?)
}
