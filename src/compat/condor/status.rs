//! `condor_status`. Each node is one slot that can be divided.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;

use super::printing::{Printer, span};
use super::read_options;
use super::selection::{GRAMMAR, constraint};
use crate::cli::Place;
use crate::cli::error::Done;
use crate::cli::output::stdout;
use crate::compat::job::classad::{self, Ad};
use crate::compat::{nodes, quiet_client};
use crate::messages::views::NodeView;
use crate::model::node::{NodeSpec, NodeState};
use crate::model::resources::Resources;
use crate::model::time::Timestamp;

const STATES: [&str; 6] = ["Owner", "Claimed", "Unclaimed", "Matched", "Preempting", "Drained"];

fn ad(node: NodeView) -> Ad {
    let NodeView { name, cpus, mem, gpus, resources, labels, facts, cpus_used, .. } = node;
    let mut ad = classad::machine(&NodeSpec {
        name,
        capacity: Resources { cpus, mem },
        gpus,
        resources,
        labels,
        facts,
        ..NodeSpec::default()
    });
    ad.set(
        "State",
        if node.state != NodeState::Up {
            "Drained"
        } else if cpus_used > 0 {
            "Claimed"
        } else {
            "Unclaimed"
        },
    );
    ad.set("Activity", if cpus_used > 0 { "Busy" } else { "Idle" });
    ad.set("Cpus", cpus.saturating_sub(cpus_used));
    ad.set("Memory", mem.saturating_sub(node.mem_used) >> 20);
    ad.set("GPUs", (f64::from(gpus) - node.gpus_used) as u64);
    ad.set("LoadAvg", cpus_used as f64);
    ad.set("EnteredCurrentActivity", node.since.to_jiff().as_second());
    ad.set("PartitionableSlot", true);
    ad.set("SlotType", "Partitionable");
    ad
}

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (options, names) = read_options(GRAMMAR.only('s'), words)?;
    let (constraint, printer, mut out) = (constraint(&options)?, Printer::of(&options)?, stdout());
    let mut all = nodes::all(&mut quiet_client(&place)?).await?;
    all.retain(|node| {
        (names.is_empty() || names.iter().any(|name| name.trim_start_matches("slot1@") == node.name))
            && node.state != NodeState::Lost
            && (!options.has("available") || node.state == NodeState::Up && node.cpus_used < node.cpus)
            && (!options.has("claimed") || node.cpus_used > 0)
    });
    let ads = all.into_iter().map(ad).filter(|ad| constraint.as_ref().is_none_or(|constraint| ad.holds(constraint)));
    let (ads, text) = (Vec::from_iter(ads.take(options.count("limit")?.unwrap_or(usize::MAX))), |ad: &Ad, name| {
        ad.value(name).plain()
    });
    if let Some(mut printer) = printer {
        ads.iter().try_for_each(|ad| printer.write(&mut out, &text(ad, "Name"), ad))?;
        printer.finish(&mut out)?;
    } else if !ads.is_empty() {
        let (width, mut totals) =
            (ads.iter().map(|ad| text(ad, "Name").len()).fold(4, usize::max), BTreeMap::<String, [u64; 6]>::new());
        let mut lines =
            vec![format!("{:width$} OpSys      Arch   State     Activity LoadAv Mem     ActvtyTime\n", "Name")];
        for ad in &ads {
            let [name, arch, state, activity, mem] =
                ["Name", "Arch", "State", "Activity", "Memory"].map(|name| text(ad, name));
            let [load, since] =
                ["LoadAvg", "EnteredCurrentActivity"].map(|name| ad.value(name).number().unwrap_or(0.0));
            let age = span(Timestamp::now().since(Timestamp(since as i64 * 1_000_000)).as_secs());
            lines.push(format!(
                "{name:width$} LINUX      {arch:6} {state:9} {activity:8} {load:6.3} {mem:>6} {age:>11}"
            ));
            let at = STATES.iter().position(|own| *own == state).unwrap_or(0);
            [format!("{arch}/LINUX"), "~".into()]
                .into_iter()
                .for_each(|platform| totals.entry(platform).or_default()[at] += 1);
        }
        (!options.has("totals")).then(|| writeln!(out, "{}\n", lines.join("\n"))).transpose()?;
        writeln!(out, "{:14} Total {}", "", STATES.join(" "))?;
        for (platform, counts) in totals {
            let cells =
                String::from_iter(counts.iter().zip(STATES).map(|(count, title)| format!(" {count:0$}", title.len())));
            writeln!(
                out,
                "\n{:>14} {:5}{cells}",
                if platform == "~" { "Total" } else { &platform },
                counts.iter().sum::<u64>()
            )?;
        }
    }
    Ok(out.flush()?)
}
