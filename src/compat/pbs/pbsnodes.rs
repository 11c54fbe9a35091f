//! `pbsnodes`.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::io::Write;

use super::jobs::Listed;
use super::read_options;
use super::records::{self, Attributes, Form, Kind, attributes};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{printable, stdout};
use crate::compat::getopt::Grammar;
use crate::compat::job::System;
use crate::compat::{as_text, nodes, quiet_client, rows};
use crate::messages::views::NodeView;
use crate::messages::wire::client::{NodeAction, Request};
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::node::NodeState;
use crate::model::state::State;

pub const GRAMMAR: Grammar = Grammar::of(
    "a        a  yes
     c        c  yes
     C=       C  N     p
     F=       F  yes   p
     help     -  yes
     l        l  yes
     n        n  yes   t
     N=       N  yes   t
     o        o  yes
     r        r  c
     version  -  yes
     x        x  yes   t
     q        q  idle
     s=       s  idle
     v        v  idle  p
     j        j  no
     m=       m  no
     S        S  no",
);
const NODE: Kind = Kind { heading: "", tags: ["Node", "name"], key: "nodes" };
const STATES: [&str; 8] = ["all", "active", "busy", "up", "free", "down", "offline", "job-exclusive"];

fn state(node: &NodeView, system: System) -> &'static str {
    match node.state {
        NodeState::Lost => "down",
        NodeState::Up if node.cpus_used < node.cpus => "free",
        NodeState::Up if system == System::PbsPro => "job-busy",
        NodeState::Up => "job-exclusive",
        _ => "offline",
    }
}

fn describe(node: &NodeView, system: System, jobs: &[String]) -> Attributes {
    let (state, kib) = (Some(state(node, system).to_owned()), |bytes: u64| Some(format!("{}kb", bytes >> 10)));
    let jobs = jobs
        .iter()
        .zip(0..)
        .map(|(id, place)| if system == System::PbsPro { format!("{id}/{place}") } else { format!("{place}/{id}") });
    let (jobs, gpus) = (Some(Vec::from_iter(jobs).join(",")), (node.gpus > 0).then(|| node.gpus.to_string()));
    if system == System::Torque {
        let status = format!(
            "opsys=linux,ncpus={},physmem={}kb,availmem={}kb",
            node.cpus,
            node.mem >> 10,
            node.mem.saturating_sub(node.mem_used) >> 10
        );
        return attributes([
            ("state", state),
            ("np", Some(node.cpus.to_string())),
            ("properties", Some(Vec::from_iter(node.labels.keys().cloned()).join(","))),
            ("ntype", Some("cluster".into())),
            ("jobs", jobs),
            ("status", Some(status)),
            ("note", node.reason.clone()),
            ("gpus", gpus),
        ]);
    }
    let mut all = attributes([
        ("Mom", Some(node.name.clone())),
        ("ntype", Some("PBS".into())),
        ("state", state),
        ("pcpus", Some(node.cpus.to_string())),
        ("jobs", jobs),
        ("comment", node.reason.clone()),
        ("resources_assigned.mem", kib(node.mem_used)),
        ("resources_assigned.ncpus", Some(node.cpus_used.to_string())),
        ("resources_available.host", Some(node.name.clone())),
        ("resources_available.mem", kib(node.mem)),
        ("resources_available.ncpus", Some(node.cpus.to_string())),
        ("resources_available.ngpus", gpus),
    ]);
    let others = node
        .labels
        .clone()
        .into_iter()
        .chain(node.resources.iter().map(|(name, count)| (name.clone(), count.to_string())));
    all.extend(others.map(|(name, value)| (format!("resources_available.{name}"), value)));
    all
}

pub async fn main(system: System, place: Place, words: Vec<OsString>) -> Done {
    let ((options, operands), mut client) = (read_options(GRAMMAR, system, words)?, quiet_client(&place)?);
    let mut names = as_text(&operands);
    match (options.last_of(&["o", "c"]), options.text("N")) {
        (None, None) => {}
        (None, Some(_)) => return Err(Failure::Usage("a note without -o is not supported by dunlin".into())),
        _ if names.is_empty() => return Err(Failure::Usage("name a node".into())),
        (Some("o"), reason) => {
            return Ok(client
                .tell(&Request::ChangeNodes(NodeAction::Drain { reason: reason.unwrap_or_default() }, names))
                .await?);
        }
        (Some(_), _) => return Ok(client.tell(&Request::ChangeNodes(NodeAction::Resume, names)).await?),
    }
    let wanted = names.extract_if(.., |word| options.has("l") && STATES.contains(&word.as_str())).last();
    let (mut all, mut out) = (nodes::all(&mut client).await?, stdout());
    let known = BTreeSet::from_iter(all.iter().map(|node| &node.name));
    if let Some(name) = names.iter().find(|name| !name.starts_with(':') && !known.contains(name)) {
        return Err(Failure::Refused(format!("Unknown node {name}")));
    }
    let is_named = |node: &NodeView, name: &String| {
        name.strip_prefix(':').map_or(*name == node.name, |label| node.labels.contains_key(label))
    };
    all.retain(|node| names.is_empty() || names.iter().any(|name| is_named(node, name)));
    if options.has("l") {
        let is_wanted = |node: &&NodeView| match wanted.as_deref() {
            None => node.state != NodeState::Up,
            Some("all") => true,
            Some("up") => node.state == NodeState::Up,
            Some("active" | "busy") => node.cpus_used > 0,
            Some(word) => word == state(node, system),
        };
        for node in all.iter().filter(is_wanted) {
            let note = node.reason.as_ref().filter(|_| options.has("n")).map(|note| format!(" {}", printable(note)));
            writeln!(out, "{:20} {}{}", node.name, state(node, system), note.unwrap_or_default())?;
        }
        return Ok(out.flush()?);
    }
    let mut jobs = HashMap::<String, Vec<String>>::new();
    let note = |row: rows::Row| {
        let job = Listed { system, row };
        job.row
            .nodes()
            .iter()
            .filter(|_| job.row.native_state() == State::Running)
            .for_each(|node| jobs.entry(node.clone()).or_default().push(job.id()));
        Ok(())
    };
    rows::each(
        &mut client,
        CompatListingQuery { states: vec![State::Running], is_summary: true, ..CompatListingQuery::default() },
        note,
    )
    .await?;
    let described = all
        .iter()
        .map(|node| (node.name.clone(), describe(node, system, jobs.get(&node.name).map_or(&[], Vec::as_slice))));
    records::write(&mut out, Form::of(system, &options)?, &NODE, described)?;
    Ok(out.flush()?)
}
