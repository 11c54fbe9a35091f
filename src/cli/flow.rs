//! `flow`: a file of named steps, submitted all or none.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Deserialize;
use toml::{Spanned, Table, Value};

use super::Place;
use super::error::Done;
use super::job_options::JobOptions;
use super::output::{plural, print_line, say};
use crate::daemon::config::{line_at, read_toml};
use crate::messages::client::{Flow, Step};
use crate::model::dependency::{After, validate_flow_name, validate_step_name};
use crate::model::spec::Environment;
use crate::model::text::OsText;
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
    let defaults = options(defaults).map_err(|cause| Invalid(format!("{file}: [defaults]: {cause}")))?;
    let mut written = Vec::from_iter(steps);
    written.sort_by_key(|(name, _)| name.span().start);
    let places = written.iter().enumerate().map(|(at, (name, _))| (name.get_ref().clone(), at)).collect();
    let environment = Environment::inherit(std::env::vars_os().map(|(name, value)| (name.into(), value.into())));
    let steps = written.into_iter().map(|(name, table)| {
        step(name.get_ref(), table, &defaults, &places, &environment).map_err(|cause| {
            Invalid(format!("{file}:{}: step {:?}: {cause}", line_at(&text, name.span().start), name.get_ref()))
        })
    });
    let steps = parents_first(steps.collect::<Result<_, _>>()?).map_err(|cause| Invalid(format!("{file}: {cause}")))?;
    Ok(Flow { name, environment, steps })
}

fn step(
    name: &str,
    mut table: Table,
    defaults: &JobOptions,
    places: &HashMap<String, usize>,
    environment: &Environment,
) -> Result<Step, Invalid> {
    validate_step_name(name)?;
    let mut after = BTreeSet::new();
    for &kind in After::ALL {
        for key in [kind.name().to_owned(), kind.name().replace('-', "_")] {
            for parent in table.remove(&key).map(|value| words(&key, value)).transpose()?.unwrap_or_default() {
                let Some(&at) = places.get(&parent) else {
                    invalid!("{key} names {parent:?}, and there is no such step")
                };
                after.insert((kind, at));
            }
        }
    }
    let (is_command, words) = match (table.remove("command"), table.remove("script")) {
        (Some(Value::String(code)), None) => (true, vec!["/bin/sh".into(), "-c".into(), code]),
        (Some(command), None) => (true, words("command", command)?),
        (None, Some(script)) => (false, words("script", script)?),
        _ => invalid!("give it either a command or a script"),
    };
    let words = words.into_iter().map(OsString::from).collect();
    let (mut spec, options) = options(table)?.into_spec(words, is_command, defaults.clone())?;
    if options.is_for_lone_jobs() {
        invalid!("a step cannot have --each-line, --each-row or --key, nor its script a dependency");
    }
    spec.name = name.into();
    if options.cwd.is_some() {
        spec.env.insert(0, OsText([b"PWD=", &spec.cwd.0[..]].concat()));
    }
    spec.validate(environment)?;
    Ok(Step { spec, hold: options.hold, after: after.into_iter().collect() })
}

/// Each key is an option of `submit`, and is read as that is.
fn options(table: Table) -> Result<JobOptions, Invalid> {
    let mut line = Vec::new();
    for (key, value) in table {
        let option = key.replace('_', "-");
        if ["name", "key", "command", "script"].contains(&&*option) || option.parse::<After>().is_ok() {
            invalid!("{key} cannot be set here");
        }
        match value {
            Value::Boolean(true) => line.push(format!("--{option}")),
            Value::Boolean(false) => invalid!("{key} = false has no meaning; leave it out, here and in [defaults]"),
            Value::Table(pairs) => {
                for (name, value) in pairs {
                    line.push(format!("--{option}={name}={}", word(&key, value)?));
                }
            }
            Value::Array(_) if !["env", "resource", "stage-in", "stage-out"].contains(&&*option) => {
                invalid!("{key} takes one value, not a list")
            }
            value => line.extend(words(&key, value)?.into_iter().map(|value| format!("--{option}={value}"))),
        }
    }
    if line.is_empty() { Ok(JobOptions::default()) } else { JobOptions::parse_words(line).map_err(Invalid) }
}

fn words(key: &str, value: Value) -> Result<Vec<String>, Invalid> {
    match value {
        Value::Array(values) => values.into_iter().map(|value| word(key, value)).collect(),
        value => Ok(vec![word(key, value)?]),
    }
}

fn word(key: &str, value: Value) -> Result<String, Invalid> {
    match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        // Elsewhere 3.10 would turn into 3.1.
        Value::Float(number) if key == "gpus" => Ok(number.to_string()),
        other => invalid!("{key} has a {}; write it as text, in quotes", other.type_str()),
    }
}

/// Otherwise in the file's order.
fn parents_first(steps: Vec<Step>) -> Result<Vec<Step>, Invalid> {
    let mut children = vec![Vec::new(); steps.len()];
    for (child, step) in steps.iter().enumerate() {
        step.after.iter().for_each(|(_, parent)| children[*parent].push(child));
    }
    let mut missing: Vec<usize> = steps.iter().map(|step| step.after.len()).collect();
    let mut ready: BTreeSet<usize> = (0..steps.len()).filter(|at| missing[*at] == 0).collect();
    let (mut new_places, mut placed) = (vec![0; steps.len()], 0);
    while let Some(at) = ready.pop_first() {
        (new_places[at], placed) = (placed, placed + 1);
        for &child in &children[at] {
            missing[child] -= 1;
            ready.extend((missing[child] == 0).then_some(child));
        }
    }
    if placed < steps.len() {
        invalid!("these steps wait for each other: {}", cycle(&steps, |at| missing[at] > 0).join(" after "));
    }
    let mut steps: Vec<(usize, Step)> = new_places.iter().copied().zip(steps).collect();
    steps.sort_by_key(|(place, _)| *place);
    steps.iter_mut().flat_map(|(_, step)| &mut step.after).for_each(|(_, parent)| *parent = new_places[*parent]);
    Ok(steps.into_iter().map(|(_, step)| step).collect())
}

/// Each stuck step has a stuck parent, so going from one to the next comes round.
fn cycle(steps: &[Step], is_stuck: impl Fn(usize) -> bool) -> Vec<&str> {
    let next = |at: &usize| steps[*at].after.iter().map(|(_, parent)| *parent).find(|parent| is_stuck(*parent));
    let (mut path, mut seen) = (Vec::new(), HashMap::new());
    for at in std::iter::successors((0..steps.len()).find(|at| is_stuck(*at)), next) {
        path.push(steps[at].spec.name.as_str());
        if let Some(start) = seen.insert(at, path.len() - 1) {
            return path.split_off(start);
        }
    }
    path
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
