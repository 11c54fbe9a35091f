//! A DAG's file.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use super::description::Lines;
use crate::client::options::flow::parents_first;
use crate::messages::wire::client::Step;
use crate::model::dependency::After;
use crate::model::limits::DEPENDENCIES;
use crate::model::spec::JobSpec;
use crate::model::{Invalid, invalid};

#[derive(Clone, Default)]
pub struct Node {
    pub name: String,
    /// `FILE:LINE`.
    pub origin: Rc<str>,
    pub file: String,
    pub folder: String,
    /// Its scripts still run.
    pub is_noop: bool,
    pub is_done: bool,
    /// Each with whether it goes before the file's own.
    pub variables: Vec<(String, String, bool)>,
    pub retries: Option<u32>,
    pub priority: Option<i32>,
    pub pre: Vec<String>,
    pub post: Vec<String>,
    /// Earlier nodes, by their places.
    pub parents: BTreeSet<usize>,
}

const LATE_MACROS: [&str; 7] =
    ["$DAG_STATUS", "$DAGID", "$FAILED_COUNT", "$EXIT_CODES", "$SUCCESS", "$JOB_COUNT", "$NODE_COUNT"];
/// So that a line of many parents and many children is quickly refused.
const MOST_EDGES: usize = 1_000_000;

fn is(word: &str, keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword)
}

#[derive(Default)]
struct Graph {
    nodes: Vec<Node>,
    places: HashMap<String, usize>,
    edges: usize,
}

/// Parents first.
pub fn read(lines: Lines, name: &str) -> Result<Vec<Node>, Invalid> {
    let (jobs, others): (Vec<_>, Vec<_>) = lines
        .partition(|(_, line)| line.split_whitespace().next().is_some_and(|word| is(word, "JOB") || is(word, "NODE")));
    let mut graph = Graph::default();
    for (origin, line) in jobs.into_iter().chain(others) {
        graph.statement(&origin, &line).map_err(|cause| Invalid(format!("{origin}: {cause}")))?;
    }
    if graph.nodes.is_empty() {
        invalid!("{name} has no JOB");
    }
    let step = |node: &Node| Step {
        spec: JobSpec::command(&node.name),
        hold: false,
        after: node.parents.iter().map(|at| (After::Success, *at)).collect(),
    };
    let ordered =
        parents_first(graph.nodes.iter().map(step).collect()).map_err(|cause| Invalid(format!("{name}: {cause}")))?;
    let node = |Step { spec, after, .. }| Node {
        parents: after.into_iter().map(|(_, at)| at).collect(),
        ..std::mem::take(&mut graph.nodes[graph.places[&spec.name]])
    };
    Ok(ordered.into_iter().map(node).collect())
}

impl Graph {
    fn place(&self, name: &str) -> Result<usize, Invalid> {
        self.places.get(name).copied().ok_or_else(|| Invalid(format!("there is no JOB {name}")))
    }

    fn change(&mut self, name: &str, change: impl FnMut(&mut Node)) -> Result<(), Invalid> {
        let places = if is(name, "ALL_NODES") { 0..self.nodes.len() } else { self.place(name).map(|at| at..at + 1)? };
        self.nodes[places].iter_mut().for_each(change);
        Ok(())
    }

    fn statement(&mut self, origin: &Rc<str>, line: &str) -> Result<(), Invalid> {
        let words = Vec::from_iter(line.split_whitespace());
        let wrong =
            || Invalid(format!("this is not how {} is written, or that form is not supported by dunlin", words[0]));
        match (
            &*words.first().map(|word| word.to_ascii_uppercase()).unwrap_or_default(),
            words.get(1..).unwrap_or_default(),
        ) {
            ("", _) => Ok(()),
            ("JOB" | "NODE", [name, file, rest @ ..]) if *file != "{" => {
                let mut node =
                    Node { name: name.to_string(), origin: origin.clone(), file: file.to_string(), ..Node::default() };
                let mut rest = rest.iter();
                while let Some(word) = rest.next() {
                    match &*word.to_ascii_uppercase() {
                        "DIR" => node.folder = rest.next().ok_or_else(wrong)?.to_string(),
                        "NOOP" => node.is_noop = true,
                        "DONE" => node.is_done = true,
                        _ => return Err(wrong()),
                    }
                }
                if self.places.insert(node.name.clone(), self.nodes.len()).is_some() {
                    invalid!("there is a JOB {name} already");
                } else if self.nodes.len() == DEPENDENCIES {
                    invalid!("a DAG may have {DEPENDENCIES} jobs and scripts at most");
                }
                self.nodes.push(node);
                Ok(())
            }
            ("PARENT", names) => {
                let at = names
                    .iter()
                    .position(|word| is(word, "CHILD"))
                    .filter(|at| (1..names.len() - 1).contains(at))
                    .ok_or_else(wrong)?;
                self.edges += at * (names.len() - at - 1);
                if self.edges > MOST_EDGES {
                    invalid!("a DAG may have {MOST_EDGES} edges at most");
                }
                let parents = names[..at].iter().map(|name| self.place(name)).collect::<Result<Vec<_>, _>>()?;
                names[at + 1..]
                    .iter()
                    .try_for_each(|name| self.place(name).map(|child| self.nodes[child].parents.extend(&parents)))
            }
            ("VARS", [name, first, ..]) => {
                let is_placed = is(first, "PREPEND") || is(first, "APPEND");
                let skip =
                    |text: &'_ str| text.trim_start().trim_start_matches(|c: char| !c.is_whitespace()).to_owned();
                let pairs = (0..2 + usize::from(is_placed)).fold(line.to_owned(), |rest, _| skip(&rest));
                let pairs = Vec::from_iter(
                    variables(&pairs)?.into_iter().map(|(name, value)| (name, value, !is(first, "APPEND"))),
                );
                self.change(name, |node| node.variables.extend(pairs.clone()))
            }
            ("RETRY", [name, count]) => count
                .parse()
                .map_err(|_| wrong())
                .and_then(|count| self.change(name, |node| node.retries = Some(count))),
            ("PRIORITY", [name, rank]) => {
                rank.parse().map_err(|_| wrong()).and_then(|rank| self.change(name, |node| node.priority = Some(rank)))
            }
            ("DONE", [name]) => self.change(name, |node| node.is_done = true),
            ("SCRIPT", words) if words.iter().any(|word| LATE_MACROS.iter().any(|name| is(word, name))) => {
                invalid!("none of {} is supported by dunlin", LATE_MACROS.join(", "))
            }
            ("SCRIPT", [when, name, command @ ..]) if !command.is_empty() && (is(when, "PRE") || is(when, "POST")) => {
                self.change(name, |node| {
                    *(if is(when, "PRE") { &mut node.pre } else { &mut node.post }) =
                        command.iter().map(ToString::to_string).collect()
                })
            }
            ("JOB" | "NODE" | "VARS" | "RETRY" | "PRIORITY" | "DONE" | "SCRIPT", _) => Err(wrong()),
            _ => invalid!("{} is not supported by dunlin", words[0]),
        }
    }
}

/// `name="value" ...`, with `\"` and `\\` in values.
fn variables(mut text: &str) -> Result<Vec<(String, String)>, Invalid> {
    let mut pairs = Vec::new();
    while !text.trim().is_empty() {
        let halves =
            text.split_once('=').and_then(|(name, rest)| Some((name.trim(), rest.trim_start().strip_prefix('"')?)));
        let Some((name, rest)) = halves.filter(|(name, _)| !name.is_empty() && !name.contains(char::is_whitespace))
        else {
            invalid!("write name=\"value\"")
        };
        let (mut value, mut letters) = (String::new(), rest.chars());
        loop {
            match letters.next() {
                None => invalid!("the value of {name} has no closing quote"),
                Some('"') => break,
                Some('\\') if letters.as_str().starts_with(['"', '\\']) => value.extend(letters.next()),
                Some(letter) => value.push(letter),
            }
        }
        pairs.push((name.into(), value));
        text = letters.as_str();
    }
    Ok(pairs)
}
