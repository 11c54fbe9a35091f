//! `flow`: a file of named steps, submitted all or none.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Deserialize;
use toml::{Spanned, Table};

use super::Place;
use super::error::Done;
use super::job_args::context;
use super::output::{plural, print_line, say};
use crate::client::options::flow;
use crate::daemon::config::{line_at, read_toml};
use crate::messages::wire::client::{Flow, Step};
use crate::model::dependency::{After, validate_flow_name};
use crate::model::{Invalid, invalid, limits};

#[derive(Args)]
pub struct SubmitFlow {
    /// The steps, in TOML
    file: PathBuf,
    /// The name for `wait`, `cancel` and `retry` [default: the one in the file, or else the file's own]
    #[arg(long)]
    name: Option<String>,
    /// Print the graph for Graphviz, and submit nothing
    #[arg(long)]
    dot: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FlowFile {
    name: Option<String>,
    #[serde(default)]
    defaults: Table,
    #[serde(default)]
    steps: BTreeMap<Spanned<String>, Table>,
}

impl SubmitFlow {
    pub async fn execute(self, place: &Place) -> Done {
        let flow = read(&self.file, self.name)?;
        if self.dot {
            return Ok(print_line(draw(&flow))?);
        }
        let (name, steps) = (flow.name.clone(), flow.steps.len() as u64);
        let submitted = place.client()?.submit_flow(flow).await?;
        submitted.misfit.inspect(|misfit| say!("warning: {misfit}; it waits until that changes"));
        say!("submitted {}, up to job {}; `dunlin wait {name}` waits for them", plural(steps, "step"), submitted.job);
        Ok(print_line(name)?)
    }
}

fn read(path: &Path, name: Option<String>) -> Result<Flow, Invalid> {
    let (FlowFile { name: written_name, defaults, steps }, text) = read_toml(path)?;
    let file = path.display();
    let name = name.or(written_name).unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into());
    validate_flow_name(&name).map_err(|rule| Invalid(format!("{file}: {name:?} will not do: {rule}; give --name")))?;
    if !(1..=limits::FLOW_STEPS).contains(&steps.len()) {
        invalid!("{file}: a flow has 1 to {} steps, each under a line such as [steps.prepare]", limits::FLOW_STEPS);
    }
    let mut written = Vec::from_iter(steps);
    written.sort_by_key(|(name, _)| name.span().start);
    let offsets: Vec<usize> = written.iter().map(|(name, _)| name.span().start).collect();
    let steps = written.into_iter().map(|(name, table)| (name.into_inner(), table)).collect();
    flow::assemble(name, defaults, steps, &context()).map_err(|(step, cause)| {
        let line = step.map(|at| format!(":{}", line_at(&text, offsets[at]))).unwrap_or_default();
        Invalid(format!("{file}{line}: {cause}"))
    })
}

/// Names need no escaping, since they have been checked.
fn draw(Flow { name, steps, .. }: &Flow) -> String {
    let mut lines = vec![format!("digraph \"{name}\" {{"), "  node [shape=box];".into()];
    for Step { spec, after, .. } in steps {
        let (name, tasks) = (&spec.name, spec.array.count());
        let label = if tasks > 1 { format!(" [label=\"{name}\\n{tasks} tasks\"]") } else { String::new() };
        lines.push(format!("  \"{name}\"{label};"));
        for (kind, parent) in after {
            let label = if *kind == After::Success { String::new() } else { format!(" [label=\"{kind}\"]") };
            lines.push(format!("  \"{}\" -> \"{name}\"{label};", steps[*parent].spec.name));
        }
    }
    lines.join("\n") + "\n}"
}
