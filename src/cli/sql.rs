//! `sql`.

use std::io::{self, Read, Write};
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use serde::ser::SerializeMap;

use super::Place;
use super::error::{Done, Failure};
use super::output::{Listing, printable, stdout};
use crate::messages::wire::client::{Reply, Request, SqlValue};
use crate::model::limits::SQL_BYTES;
use crate::model::units::parse_duration;

const VIEWS: &str = "\
Views (SQLite's dialect; times are RFC 3339 text in UTC, sizes are bytes):
  jobs      id, name, user, state, submitted_at, started_at, finished_at, cpus, mem, gpus, account,
            partition, priority, output_bytes, tasks, waiting, held, running, succeeded, failed, cancelled,
            nodes, time_limit_seconds
  tasks     job_id, task_index, state, user, node, attempts, exit_code, signal, reason, error,
            started_at, finished_at, seconds, cpus, mem, cpu_seconds, peak_mem, gpus, account, partition,
            nodes, time_limit_seconds
  attempts  as tasks, with attempt in place of attempts; and over all its nodes total_cpus, total_mem, total_gpus
  nodes     name, state, drain_reason, cpus, cpus_used, mem, mem_used, gpus, resources, labels,
            stuck_tasks, simulated, since, reserved_for

Examples:
  dunlin sql \"SELECT user, sum(total_cpus * seconds) / 3600 AS cpu_hours FROM attempts GROUP BY user\"
  dunlin sql \"SELECT job_id, task_index, seconds FROM tasks WHERE job_id = 7 ORDER BY seconds DESC LIMIT 10\"
  dunlin sql \"SELECT node, count(*) AS failures FROM attempts WHERE state = 'failed' GROUP BY node\"";

#[derive(Args)]
#[command(after_help = VIEWS)]
pub struct Sql {
    /// One SELECT statement, or - to read it from stdin
    #[arg(allow_hyphen_values = true)]
    query: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Stop the query after this long, 1h at most
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10s")]
    timeout: Duration,
}

impl Sql {
    pub async fn execute(mut self, place: &Place) -> Done {
        if self.query == "-" {
            self.query = io::read_to_string(io::stdin().take(SQL_BYTES as u64 + 1))
                .map_err(|error| Failure::Usage(format!("cannot read the query: {error}")))?;
        }
        let (mut listing, mut columns) = (Listing::new(self.json), Vec::new());
        let show = |reply| {
            match reply {
                Reply::Columns(names) => {
                    columns = distinct(names);
                    if self.csv {
                        print_csv([columns.iter().map(|name| as_text(name))])?;
                    }
                }
                Reply::Rows(rows) if self.csv => print_csv(rows.iter().map(|row| row.iter().map(csv_cell)))?,
                Reply::Rows(rows) if self.json => {
                    listing.json_page(&rows.iter().map(|row| Object(&columns, row)).collect::<Vec<_>>())?;
                }
                Reply::Rows(rows) => {
                    listing.text_page(&columns, rows.iter().map(|row| row.iter().map(cell).collect()).collect())?
                }
                _ => {}
            }
            Done::Ok(())
        };
        place.client()?.call(&Request::Sql { query: self.query, limit: self.timeout }, show).await?;
        listing.finish()?;
        Ok(())
    }
}

/// A join can give two columns one name, and a JSON object would lose the first.
fn distinct(names: Vec<String>) -> Vec<String> {
    let mut taken: Vec<String> = Vec::new();
    for name in names {
        let mut candidates = [name.clone()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
        taken.extend(candidates.find(|candidate| !taken.contains(candidate)));
    }
    taken
}

fn cell(value: &SqlValue) -> String {
    match value {
        SqlValue::Null => String::new(),
        SqlValue::Integer(number) => number.to_string(),
        SqlValue::Real(number) => number.to_string(),
        SqlValue::Text(text) => text.clone(),
    }
}

fn csv_cell(value: &SqlValue) -> String {
    if let SqlValue::Text(text) = value { as_text(text) } else { cell(value) }
}

/// Keeps a spreadsheet from taking text for a formula, and a terminal from taking it for a command.
fn as_text(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", text.split('\n').map(printable).collect::<Vec<_>>().join("\n"))
}

fn print_csv(records: impl IntoIterator<Item = impl Iterator<Item = String>>) -> io::Result<()> {
    let mut text = csv::Writer::from_writer(Vec::new());
    records.into_iter().try_for_each(|record| text.write_record(record))?;
    let mut out = stdout();
    out.write_all(&text.into_inner().map_err(|error| error.into_error())?)?;
    out.flush()
}

struct Object<'a>(&'a [String], &'a [SqlValue]);

impl Serialize for Object<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(Some(self.0.len()))?;
        for (name, value) in self.0.iter().zip(self.1) {
            match value {
                SqlValue::Null => object.serialize_entry(name, &()),
                SqlValue::Integer(number) => object.serialize_entry(name, number),
                SqlValue::Real(number) => object.serialize_entry(name, number),
                SqlValue::Text(text) => object.serialize_entry(name, text),
            }?;
        }
        object.end()
    }
}
