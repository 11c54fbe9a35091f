//! Hosts and queues: `qhost`, `qconf`, `qping`, and their part in `qstat`. A host's load is the CPUs that are in use.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::Write;

use super::{SYSTEM, grammar, read_options, request};
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_line, stdout};
use crate::cli::{Place, doctor};
use crate::client::pick;
use crate::compat::getopt::Grammar;
use crate::compat::nodes::{self, Group};
use crate::compat::text::{element, in_xml, local, matches_pattern};
use crate::compat::{partition_info, quiet_client};
use crate::messages::views::NodeView;
use crate::messages::wire::client::Request;
use crate::model::node::NodeState;
use crate::model::time::Timestamp;

pub const QHOST: Grammar = grammar(
    "h=    -  yes
     help  -  yes
     q     -  yes
     xml   -  yes
     F?    -  no
     j     -  no
     l=    -  no
     ncb   -  no
     u=    -  no",
);
const QCONF: Grammar = grammar(
    "help   -  yes
     sel    -  yes
     spl    -  yes
     sprjl  -  yes
     sql    -  yes",
);
pub const QPING: Grammar = grammar(
    "f        -  info
     help     -  yes
     info     -  yes
     noalias  -  idle
     ssl      -  idle
     tcp      -  idle
     dump     -  no
     i=       -  no",
);
const HOST_VALUES: [&str; 10] = [
    "arch_string",
    "num_proc",
    "m_socket",
    "m_core",
    "m_thread",
    "load_avg",
    "mem_total",
    "mem_used",
    "swap_total",
    "swap_used",
];

/// A queue on one host.
pub struct Instance {
    pub name: String,
    pub used: u64,
    pub total: u64,
    pub arch: String,
    pub state: &'static str,
}

fn arch(node: &NodeView) -> String {
    format!("lx-{}", node.facts.arch.replace("x86_64", "amd64").replace("aarch64", "arm64"))
}

fn state(node: &NodeView) -> &'static str {
    match node.state {
        NodeState::Up => "",
        NodeState::Lost => "au",
        NodeState::Benched => "E",
        NodeState::Draining | NodeState::Drained => "d",
    }
}

pub fn instances(groups: &[Group]) -> impl Iterator<Item = Instance> {
    groups.iter().flat_map(|Group { partition, nodes }| {
        nodes.iter().map(|node| Instance {
            name: format!("{}@{}", partition.name, node.name),
            used: node.cpus_used,
            total: node.cpus,
            arch: arch(node),
            state: state(node),
        })
    })
}

/// `qstat -g c`.
pub fn summarise(groups: &[Group], as_xml: bool) -> Done {
    let mut lines = vec![match as_xml {
        true => "<?xml version='1.0'?>\n<job_info>".into(),
        false => format!(
            "CLUSTER QUEUE                   CQLOAD   USED    RES  AVAIL  TOTAL aoACDS  cdsuE  \n{}",
            "-".repeat(80)
        ),
    }];
    for Group { partition, nodes } in groups {
        let sum = |read: fn(&NodeView) -> u64| nodes.iter().map(|node| read(node)).sum::<u64>();
        let (used, total, off) = (
            sum(|node| node.cpus_used),
            sum(|node| node.cpus),
            sum(|node| if node.state == NodeState::Up { 0 } else { node.cpus }),
        );
        let free = sum(|node| if node.state == NodeState::Up { node.cpus.saturating_sub(node.cpus_used) } else { 0 });
        let (name, load) = (&partition.name, format!("{:.2}", used as f64 / total.max(1) as f64));
        let counts = [
            ("used", used),
            ("resv", 0),
            ("available", free),
            ("total", total),
            ("temp_disabled", 0),
            ("manual_intervention", off),
        ];
        lines.push(if as_xml {
            let counts = counts.map(|(tag, count)| element(tag, &count.to_string())).concat();
            format!(
                "  <cluster_queue_summary>{}{}{counts}</cluster_queue_summary>",
                element("name", name),
                element("load", &load)
            )
        } else {
            format!("{name:30.30} {load:>7} {}", counts.map(|(_, count)| format!("{count:6} ")).concat())
        });
    }
    lines.extend(as_xml.then(|| "</job_info>".into()));
    Ok(print_line(lines.join("\n"))?)
}

fn size(bytes: u64) -> String {
    let power = (1..5).rfind(|power| bytes >> (10 * power) > 0).unwrap_or(0);
    format!("{:.1}{}", bytes as f64 / (1u64 << (10 * power)) as f64, ["", "K", "M", "G", "T"][power])
}

fn host_values(node: &NodeView) -> [String; 10] {
    let (cpus, live) =
        (node.cpus.to_string(), |text: String| if node.state == NodeState::Lost { "-".into() } else { text });
    let (load, none) = (live(format!("{}.00", node.cpus_used)), String::from("-"));
    [
        arch(node),
        cpus.clone(),
        "1".into(),
        cpus.clone(),
        cpus,
        load,
        size(node.mem),
        live(size(node.mem_used)),
        none.clone(),
        none,
    ]
}

pub async fn qhost(place: Place, words: Vec<OsString>) -> Done {
    let ((options, _), mut client, mut out) = (read_options(QHOST, words)?, quiet_client(&place)?, stdout());
    let (wanted, as_xml, mut all) = (options.list("h"), options.has("xml"), nodes::all(&mut client).await?);
    all.retain(|node| wanted.is_empty() || wanted.iter().any(|pattern| matches_pattern(pattern, &node.name)));
    if !wanted.is_empty() && all.is_empty() {
        return Err(Failure::Refused(format!("there is no host {}", wanted.join(","))));
    }
    let (groups, mut queues) = (
        if options.has("q") { nodes::partitions(&mut client, SYSTEM).await? } else { Vec::new() },
        HashMap::<&str, Vec<_>>::new(),
    );
    groups.iter().for_each(|group| {
        group.nodes.iter().for_each(|node| queues.entry(&node.name).or_default().push((&group.partition.name, node)))
    });
    let header = "HOSTNAME                ARCH         NCPU NSOC NCOR NTHR  LOAD  MEMTOT  MEMUSE  SWAPTO  SWAPUS";
    if as_xml {
        writeln!(out, "<?xml version='1.0'?>\n<qhost>")
    } else {
        writeln!(out, "{header}\n{}", "-".repeat(header.len()))
    }?;
    let global = ("global", ["-"; 10].map(String::from));
    for (name, values) in [global].into_iter().chain(all.iter().map(|node| (&*node.name, host_values(node)))) {
        let own = queues.get(name).into_iter().flatten();
        if as_xml {
            writeln!(out, " <host name='{}'>", in_xml(name))?;
            HOST_VALUES.iter().zip(values).try_for_each(|(name, text)| {
                writeln!(out, "   <hostvalue name='{name}'>{}</hostvalue>", in_xml(&text))
            })?;
            for (queue, node) in own {
                let values = [
                    ("slots_used", node.cpus_used.to_string()),
                    ("slots", node.cpus.to_string()),
                    ("state_string", state(node).into()),
                ];
                let values = values.map(|(name, text)| {
                    format!("   <queuevalue qname='{}' name='{name}'>{text}</queuevalue>\n", in_xml(queue))
                });
                writeln!(out, " <queue name='{}'>\n{} </queue>", in_xml(queue), values.concat())?;
            }
            writeln!(out, " </host>")?;
        } else {
            let figures = values[1..]
                .iter()
                .zip([5, 5, 5, 5, 6, 8, 8, 8, 8])
                .map(|(text, width)| format!(" {text:>0$}", width - 1));
            writeln!(out, "{name:23} {:12}{}", values[0], String::from_iter(figures))?;
            own.into_iter().try_for_each(|(queue, node)| {
                writeln!(out, "   {queue:20} BIP   {:14}{}", format!("0/{}/{}", node.cpus_used, node.cpus), state(node))
            })?;
        }
    }
    as_xml.then(|| writeln!(out, "</qhost>")).transpose()?;
    Ok(out.flush()?)
}

pub async fn qconf(place: Place, words: Vec<OsString>) -> Done {
    let ((options, _), mut client) = (read_options(QCONF, words)?, quiet_client(&place)?);
    let names: Vec<String> = match options.iter().next().map(|(name, _)| name) {
        Some("sel") => nodes::all(&mut client).await?.into_iter().map(|node| node.name).collect(),
        Some("sql") => {
            nodes::partitions(&mut client, SYSTEM).await?.iter().map(|group| group.partition.name.clone()).collect()
        }
        Some("sprjl") => partition_info(&mut client, false).await?.accounts,
        Some(_) => vec!["mpi".into(), request::SHARED_MEMORY[0].into()],
        None => return Err(Failure::Usage("dunlin's qconf has -sel, -sql, -spl and -sprjl".into())),
    };
    Ok(names.into_iter().try_for_each(print_line)?)
}

/// It asks the cluster's server, whichever daemon is named.
pub async fn qping(place: Place, words: Vec<OsString>) -> Done {
    let ((options, _), mut client) = (read_options(QPING, words)?, quiet_client(&place)?);
    if !options.has("info") {
        return Err(Failure::Usage("dunlin's qping needs -info; `dunlin ping` times round trips".into()));
    }
    let ((findings, _), now) = (doctor::examine(&mut client, Vec::new()).await?, Timestamp::now());
    // The server is slow to say how it stands when it is in trouble.
    let status =
        tokio::time::timeout(std::time::Duration::from_secs(2), client.ask(&Request::Status, pick!(Status))).await;
    let mut fields = Vec::new();
    if let Ok(Ok(status)) = status {
        fields.push(("start time:", local(status.started_at, "%m/%d/%Y %H:%M:%S (%s)")));
        fields.push(("run time [s]:", now.since(status.started_at).as_secs().to_string()));
        fields
            .push(("messages in read buffer:", status.actors.iter().map(|actor| actor.depth).sum::<u64>().to_string()));
    }
    let info = if findings.is_empty() {
        "OK".into()
    } else {
        Vec::from_iter(findings.iter().map(doctor::describe)).join("\n")
    };
    fields.extend([("status:", u8::from(!findings.is_empty()).to_string()), ("info:", info)]);
    print_line(local(now, "%m/%d/%Y %H:%M:%S:"))?;
    fields.iter().try_for_each(|(label, text)| print_line(format!("{label:26}{text}")))?;
    if findings.is_empty() { Ok(()) } else { Err(Failure::Exit(1)) }
}
