//! The server's own troubles: its actors, its disk and its clients.

use std::time::Duration;

use crate::actors::meter::{ActorHealth, Meter};
use crate::messages::activity::{Activity, Cause};
use crate::messages::findings::{Finding, Trouble};
use crate::messages::views::ActorView;
use crate::model::units::{format_duration, format_size};
use crate::server::cluster::Cluster;
use crate::server::http::STUCK_AFTER;
use crate::server::traffic;

const SATURATED_FOR: Duration = Duration::from_secs(3);
/// Commits count as slow if the median of at least that many takes longer than the first time, or the slowest hundredth
/// longer than the second.
const SLOW_COMMITS: (Duration, u64, Duration) = (Duration::from_millis(100), 20, Duration::from_secs(2));
/// This many requests of one kind by one user, within the last two windows of traffic, count as a flood.
const FLOOD: u64 = 3000;

pub async fn examine(cluster: &Cluster) -> Vec<Finding> {
    // An actor that has only just been given a message gets time to take it before it counts as stuck.
    let standstill = |meter: &Meter| Some(meter.standstill()?.1);
    let is_in_doubt = |length: Duration| (STUCK_AFTER / 10..STUCK_AFTER).contains(&length);
    let mut tries = 0..25;
    while cluster.meters.iter().filter_map(|meter| standstill(meter)).any(is_in_doubt) && tries.next().is_some() {
        tokio::time::sleep(STUCK_AFTER / 20).await;
    }
    let mut findings = Vec::new();
    for meter in &cluster.meters {
        let view = meter.view();
        if let Some(health) = meter.health() {
            findings
                .extend([stuck(&view, &health).or_else(|| saturated(&view, &health)), slow_commits(&view, &health)]);
        }
    }
    findings.extend([restarts(cluster), low_disk(cluster), floods(cluster)]);
    findings.into_iter().flatten().collect()
}

fn remedy(activity: Option<&Activity>) -> Option<String> {
    match &activity?.cause {
        Cause::Unknown => None,
        Cause::User(user) => Some(format!("ask {user} to slow down, or cap their work with `dunlin limit {user}`")),
        Cause::Job(job) => Some(format!(
            "`dunlin edit {job} --max-running N` or `dunlin hold {job}` relieves it; fewer, longer tasks cost less"
        )),
    }
}

fn stuck(view: &ActorView, health: &ActorHealth) -> Option<Finding> {
    let (activity, length) = health.standstill.as_ref().filter(|(_, length)| *length >= STUCK_AFTER)?;
    let place = activity
        .as_ref()
        .map_or("it takes no messages, so its thread is stopped or busy with something else".into(), |activity| {
            format!("it is handling {activity}")
        });
    let advice = match &*view.name {
        "store" => {
            "see whether the disk of the cluster's folder answers, and whether another program has locked store.db"
        }
        _ => "if this lasts, restart the server; nothing that was acknowledged is lost, and running tasks go on",
    };
    let summary = format!("the actor {} has been stuck for {}", view.name, format_duration(*length));
    Finding::of(Trouble::StuckActor, summary, [place, format!("messages that wait for it: {}", view.depth)], advice)
}

fn saturated(view: &ActorView, health: &ActorHealth) -> Option<Finding> {
    let saturation = health.saturation.as_ref().filter(|saturation| saturation.length >= SATURATED_FOR)?;
    let parts = saturation
        .activities
        .iter()
        .take(3)
        .map(|(activity, part)| format!("{:.0}% of its work is {activity}", 100.0 * part));
    let wait = format!("a message waits up to {}", format_duration(Duration::from_micros(view.wait_p99_us)));
    let advice = remedy(saturation.activities.first().map(|(activity, _)| activity));
    let summary = format!("the actor {} has been saturated for {}", view.name, format_duration(saturation.length));
    Finding::of(
        Trouble::SaturatedActor,
        summary,
        parts.chain([wait]),
        advice.unwrap_or("give the server cores of its own, and a fast disk".into()),
    )
}

fn slow_commits(view: &ActorView, health: &ActorHealth) -> Option<Finding> {
    let (median, slowest) = (health.handle_median, Duration::from_micros(view.handle_p99_us));
    let is_slow = (median >= SLOW_COMMITS.0 && health.recent_messages >= SLOW_COMMITS.1) || slowest >= SLOW_COMMITS.2;
    let evidence = format!(
        "of the last {}, half took over {}, and the slowest {}",
        health.recent_messages,
        format_duration(median),
        format_duration(slowest)
    );
    let advice = "put the cluster's folder on a local SSD, and keep other heavy writers and programs that open store.db away from it";
    Finding::of(
        Trouble::SlowCommits,
        if median >= SLOW_COMMITS.0 {
            "commits are slow, and every submit and start waits for one"
        } else {
            "a commit stalled in the last minute, and every submit and start waited for it"
        },
        (view.name == "store" && is_slow).then_some(evidence),
        advice,
    )
}

fn restarts(cluster: &Cluster) -> Option<Finding> {
    let restarted = cluster.meters.iter().map(|meter| meter.view()).filter(|view| view.restarts > 0);
    let evidence = restarted.map(|view| format!("restarts of {}: {}", view.name, view.restarts));
    Finding::of(
        Trouble::Restarts,
        "actors have panicked, and were rebuilt",
        evidence,
        "this is a fault in dunlin; the server's log says where",
    )
}

fn low_disk(cluster: &Cluster) -> Option<Finding> {
    let folder = cluster.settings.store.folder().display();
    let free = cluster.space.last().low_on_room.map(|free| format!("{} is free in {folder}", format_size(free)));
    let advice = "free some room, perhaps with `dunlin prune --older-than 7d`, and set `retention`";
    Finding::of(
        Trouble::LowDisk,
        "the server's disk is short of room",
        cluster.space.last().problem.into_iter().chain(free),
        advice,
    )
}

fn floods(cluster: &Cluster) -> Option<Finding> {
    let floods: Vec<_> = cluster.traffic.recent().into_iter().filter(|(_, count)| *count >= FLOOD).collect();
    let within = format_duration(2 * traffic::WINDOW);
    let evidence = floods.iter().map(|(request, count)| format!("{count} requests within {within} were {request}"));
    let advice = "a script that polls should use `dunlin wait`, and many submits should be one --array or sweep";
    Finding::of(Trouble::Flood, "a client floods the server", evidence, advice)
}
