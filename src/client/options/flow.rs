//! From a flow's named steps to jobs in an order in which they can run.

use std::collections::{BTreeSet, HashMap};

use toml::{Table, Value};

use super::SubmitContext;
use super::expansion::EXPANDED_OPTIONS;
use super::job::JobOptions;
use super::keys::{self, words};
use crate::messages::wire::client::{Flow, Step};
use crate::messages::wire::codec;
use crate::model::dependency::{After, validate_step_name};
use crate::model::environment::Environment;
use crate::model::text::OsText;
use crate::model::{Invalid, invalid, limits};

/// An error comes with the place of its step, if it has one.
pub fn assemble(
    name: String,
    defaults: Table,
    steps: Vec<(String, Table)>,
    context: &SubmitContext,
) -> Result<Flow, (Option<usize>, String)> {
    let defaults = options(defaults, context).map_err(|cause| (None, format!("[defaults]: {cause}")))?;
    let places = steps.iter().enumerate().map(|(at, (name, _))| (name.clone(), at)).collect();
    let environment = context.environment();
    let mut bytes = 0;
    let steps = steps.into_iter().enumerate().map(|(at, (name, table))| {
        let step = step(&name, table, &defaults, &places, &environment, context)
            .map_err(|cause| (Some(at), format!("step {name:?}: {cause}")))?;
        // Each step has its own copy of the defaults and of its script, so a small file can make a huge flow.
        bytes += codec::encode(&step).map_or(0, |encoded| encoded.len());
        if bytes > limits::FRAME_BYTES {
            return Err((None, format!("a flow's steps may total {} MiB at most", limits::FRAME_BYTES >> 20)));
        }
        Ok(step)
    });
    let steps = parents_first(steps.collect::<Result<_, _>>()?).map_err(|cause| (None, cause.0))?;
    Ok(Flow { name, environment, steps })
}

fn step(
    name: &str,
    mut table: Table,
    defaults: &JobOptions,
    places: &HashMap<String, usize>,
    environment: &Environment,
    context: &SubmitContext,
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
    // No shell reads a list of words, or a script's path. Other variables than the home may be meant for one that they start.
    for (key, value) in &mut table {
        if (key == "command" && value.is_array()) || (key == "script" && context.has_files) {
            change_texts(value, &|word| context.expand_word(word))?;
        }
    }
    let work = keys::take_work(&mut table, context)?.ok_or_else(keys::no_work)?;
    let (mut spec, options) = options(table, context)?.into_spec(work, defaults.clone(), context)?;
    if options.key.is_some() || options.sweep_source().is_some() || !options.dependencies().is_empty() {
        invalid!(
            "a step cannot have --each-line, --each-row or --key, nor its script a dependency; \
             `dunlin submit` a sweep, and what follows it with --after"
        );
    }
    spec.name = name.into();
    if options.cwd.is_some() {
        spec.env.insert(0, OsText([b"PWD=", &spec.cwd.0[..]].concat()));
    }
    spec.validate(environment)?;
    Ok(Step { spec, hold: options.hold, after: after.into_iter().collect() })
}

fn options(mut table: Table, context: &SubmitContext) -> Result<JobOptions, Invalid> {
    for (key, value) in &mut table {
        let option = key.replace('_', "-");
        if option == "env" && value.is_table() {
            change_texts(value, &|text| context.expand_variable(text))?;
        } else if EXPANDED_OPTIONS.contains(&&*option) {
            change_texts(value, &|text| context.expand_option(&option, text))?;
        }
        match value {
            _ if ["name", "key", "command", "script"].contains(&&*option) || option.parse::<After>().is_ok() => {
                invalid!("{key} cannot be set here")
            }
            Value::Boolean(false) => invalid!("{key} = false has no meaning; leave it out, here and in [defaults]"),
            Value::Array(_) if !["env", "resource", "stage-in", "stage-out"].contains(&&*option) => {
                invalid!("{key} takes one value, not a list")
            }
            _ => {}
        }
    }
    keys::parse(table)
}

fn change_texts(value: &mut Value, change: &impl Fn(&str) -> Result<String, Invalid>) -> Result<(), Invalid> {
    match value {
        Value::String(text) => change(text).map(|changed| *text = changed),
        Value::Array(values) => values.iter_mut().try_for_each(|value| change_texts(value, change)),
        Value::Table(table) => table.iter_mut().try_for_each(|(_, value)| change_texts(value, change)),
        _ => Ok(()),
    }
}

/// Otherwise in the file's order.
pub fn parents_first(steps: Vec<Step>) -> Result<Vec<Step>, Invalid> {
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
