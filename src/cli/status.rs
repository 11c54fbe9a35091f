//! `status`.

use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::Done;
use super::output::{Row, by_state, elapsed, plural, print_fields, print_json, print_line, print_table};
use crate::client::pick;
use crate::messages::views::{ActorView, StatusView};
use crate::messages::wire::client::Request;
use crate::model::units::{format_duration, format_size};

#[derive(Args)]
pub struct Status {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Row for ActorView {
    const HEADER: &[&str] = &["ACTOR", "DEPTH", "HANDLED", "WAIT P99", "HANDLE P99", "BUSY", "RESTARTS", "WORST"];

    fn cells(&self) -> Vec<String> {
        let micros = |micros| format_duration(Duration::from_micros(micros));
        vec![
            if self.count == 1 && self.worst.is_none() {
                self.name.clone()
            } else {
                format!("{} ({})", self.name, self.count)
            },
            self.depth.to_string(),
            self.handled.to_string(),
            micros(self.wait_p99_us),
            micros(self.handle_p99_us),
            format!("{:.0}%", self.busy * 100.0),
            self.restarts.to_string(),
            self.worst
                .as_ref()
                .map(|worst| format!("{} ({})", worst.name, micros(worst.latency_us)))
                .unwrap_or_default(),
        ]
    }
}

impl Status {
    pub async fn execute(self, place: &Place) -> Done {
        let status = place.client()?.ask(&Request::Status, pick!(Status)).await?;
        if self.json {
            return Ok(print_json(&status)?);
        }
        let StatusView { pid, version, started_at, listen, nodes, queue, problems, actors } = *status;
        let states: Vec<String> = nodes.states.iter().map(|(state, count)| format!("{count} {state}")).collect();
        let or_none = |text: String| if text.is_empty() { "none".into() } else { text };
        let mut fields = vec![
            ("server", format!("version {version}, pid {pid}, on {listen}, up {}", elapsed(Some(started_at), None))),
            ("nodes", or_none(states.join(", "))),
            ("cpus", format!("{} of {} used", nodes.cpus_used, nodes.cpus)),
            ("memory", format!("{} of {} reserved", format_size(nodes.mem_used), format_size(nodes.mem))),
            ("queue", plural(queue.jobs, "unfinished job")),
            ("tasks", by_state(queue.tasks)),
        ];
        fields.extend(problems.into_iter().map(|problem| ("problem", problem)));
        print_fields(&fields)?;
        print_line("")?;
        Ok(print_table(&actors)?)
    }
}
