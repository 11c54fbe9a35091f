//! The metrics for Prometheus. No label names a user, a job or a node, so the number of series is fixed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::disk_space::Reading;
use super::stats::ClusterStats;
use crate::actors::meter::Meter;
use crate::messages::views::ActorView;
use crate::model::node::NodeState;
use crate::model::outcome::Reason;
use crate::model::state::State;
use crate::model::time::Timestamp;
use crate::store::Totals;

type Labels = [(&'static str, String); 1];

struct Sheet(Registry);

impl Sheet {
    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn gauges<L: ToString>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl Iterator<Item = (L, f64)>,
    ) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (key, value) in values {
            family.get_or_create(&[(label, key.to_string())]).set(value);
        }
        self.0.register(name, help, family);
    }

    fn counters<L: ToString>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl Iterator<Item = (L, f64)>,
    ) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (key, value) in values {
            family.get_or_create(&[(label, key.to_string())]).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}

pub fn render(stats: &ClusterStats, meters: &[Arc<Meter>], space: &Reading, started_at: Timestamp) -> String {
    let mut sheet = Sheet(Registry::with_prefix("dunlin"));
    add_work(&mut sheet, stats);
    add_actors(&mut sheet, meters);

    sheet.0.register("commit_seconds", "Time of a commit, with its sync", stats.commit_seconds.clone());
    sheet.0.register(
        "start_latency_seconds",
        "From a job's submit to its first task's start",
        stats.start_seconds.clone(),
    );
    sheet.gauge("start_time_seconds", "When the server started, from the Unix epoch", started_at.0 as f64 / 1e6);
    sheet.gauge(
        "disk_low",
        "1 while the server's disk is short of room",
        (space.low_on_room.is_some() || space.problem.is_some()).into(),
    );
    let mut text = String::new();
    prometheus_text::encode(&mut text, &sheet.0).expect("a string takes all that is written to it");
    text
}

fn add_work(sheet: &mut Sheet, stats: &ClusterStats) {
    let Totals { nodes, queue } = stats.totals();
    sheet.gauge("jobs", "Unfinished jobs", queue.jobs as f64);
    sheet.gauges(
        "tasks",
        "Tasks of unfinished jobs",
        "state",
        State::ALL.iter().map(|state| (state, queue.tasks.of(*state) as f64)),
    );
    let results = [None].into_iter().chain(Reason::ALL.iter().copied().map(Some));
    let attempts = results.map(|reason| (reason.map_or("succeeded", Reason::name), stats.attempts(reason) as f64));
    sheet.counters("attempts", "Attempts of tasks that have ended", "result", attempts);
    let states = NodeState::ALL.iter().map(|state| (state, nodes.states.get(state).copied().unwrap_or(0) as f64));
    sheet.gauges("nodes", "Nodes", "state", states);
    sheet.gauge("cpus", "CPUs of the nodes that are not lost", nodes.cpus as f64);
    sheet.gauge("cpus_used", "CPUs that tasks hold", nodes.cpus_used as f64);
    sheet.gauge("memory_bytes", "Memory of the nodes that are not lost", nodes.mem as f64);
    sheet.gauge("memory_used_bytes", "Memory that tasks have reserved", nodes.mem_used as f64);
    sheet.gauge("gpus", "GPUs of the nodes that are not lost", nodes.gpus as f64);
    sheet.gauge("gpus_used", "GPUs that tasks hold", nodes.gpus_used);
    sheet.gauge("stuck_tasks", "Tasks that left a process that cannot be killed", nodes.stuck_tasks as f64);
}

fn add_actors(sheet: &mut Sheet, meters: &[Arc<Meter>]) {
    let actors: Vec<(&Meter, ActorView)> = meters.iter().map(|meter| (&**meter, meter.view())).collect();
    let each =
        |read: fn(&Meter, &ActorView) -> f64| actors.iter().map(move |(meter, view)| (&view.name, read(meter, view)));
    sheet.gauges("actors", "Actors under this name", "actor", each(|_, view| view.count as f64));
    sheet.gauges("mailbox_depth", "Messages that wait", "actor", each(|_, view| view.depth as f64));
    sheet.counters("mailbox_messages", "Messages handled", "actor", each(|_, view| view.handled as f64));
    sheet.counters("mailbox_busy_seconds", "Time in handlers", "actor", each(|meter, _| meter.spent().0.as_secs_f64()));
    sheet.counters(
        "mailbox_wait_seconds",
        "Time that messages have waited",
        "actor",
        each(|meter, _| meter.spent().1.as_secs_f64()),
    );
    sheet.gauges(
        "mailbox_wait_p99_seconds",
        "Of the last 30 to 60 s",
        "actor",
        each(|_, view| view.wait_p99_us as f64 / 1e6),
    );
    let standstill = each(|meter, _| meter.standstill().map_or(0.0, |(_, length)| length.as_secs_f64()));
    sheet.gauges(
        "mailbox_standstill_seconds",
        "For how long an actor with work has finished none",
        "actor",
        standstill,
    );
    sheet.counters("actor_restarts", "Restarts after a panic", "actor", each(|_, view| view.restarts as f64));
}
