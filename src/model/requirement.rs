//! `--require`: an expression over what a node is, in CEL or as a ClassAd.
//!
//! Users write these and the server evaluates them, so only the part of CEL whose cost follows its length is let in.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use cel::common::ast::Expr;
use cel::parser::{Expression, PrattParser};
use cel::{Context, Env, ExecutionError, Value};

use super::node::NodeSpec;
use super::{Invalid, invalid, limits};
use crate::compat::job::classad;

const VARIABLES: [&str; 11] =
    ["labels", "resources", "name", "cpus", "mem", "gpus", "gpu_model", "gpu_mem", "cpu_model", "arch", "kernel"];
const FUNCTIONS: [&str; 7] = ["contains", "startsWith", "endsWith", "size", "int", "double", "string"];
const DEEPEST: u16 = 32;

static STANDARD: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

#[derive(Debug, Clone)]
pub struct Requirement {
    text: String,
    test: Test,
}

#[derive(Debug, Clone)]
enum Test {
    /// With the variables that it uses.
    Cel(Expression, Vec<&'static str>),
    ClassAd(classad::Expr),
}

pub const CLASSAD_PREFIX: &str = "classad:";

impl Requirement {
    /// If not, nodes that differ only in name get the same verdict.
    pub fn uses_name(&self) -> bool {
        match &self.test {
            Test::Cel(_, variables) => variables.contains(&"name"),
            Test::ClassAd(expression) => expression.names().iter().any(|name| name == "name" || name == "machine"),
        }
    }

    /// A node that lacks a label that the expression needs does not pass.
    pub fn admits(&self, node: &NodeSpec) -> bool {
        match &self.test {
            Test::Cel(expression, variables) => evaluate(expression, variables, node) == Ok(Value::Bool(true)),
            Test::ClassAd(expression) => classad::machine(node).holds(expression),
        }
    }
}

fn evaluate(expression: &Expression, variables: &[&str], node: &NodeSpec) -> Result<Value, ExecutionError> {
    let mut context = Context::with_env(STANDARD.clone());
    variables.iter().for_each(|name| context.add_variable_from_value(*name, variable(name, node)));
    context.resolve(expression)
}

fn variable(name: &str, node: &NodeSpec) -> Value {
    let number = |number: u64| Value::Int(number.try_into().unwrap_or(i64::MAX));
    match name {
        "labels" => {
            let mut labels = HashMap::from([("arch", node.facts.arch.as_str())]);
            labels.extend(node.labels.iter().map(|(name, value)| (name.as_str(), value.as_str())));
            labels.into()
        }
        "resources" => {
            node.resources.iter().map(|(name, count)| (name.as_str(), number(*count))).collect::<HashMap<_, _>>().into()
        }
        "name" => node.name.as_str().into(),
        "cpus" => number(node.capacity.cpus),
        "mem" => number(node.capacity.mem),
        "gpus" => number(node.gpus.into()),
        "gpu_model" => node.facts.gpu_model.as_str().into(),
        "gpu_mem" => number(node.facts.gpu_mem),
        "cpu_model" => node.facts.cpu_model.as_str().into(),
        "arch" => node.facts.arch.as_str().into(),
        _ => node.facts.kernel.as_str().into(),
    }
}

/// Refuses loops and unknown names, and gathers the labels and resources that are asked about.
fn inspect(expression: &Expression, sample: &mut NodeSpec, depth: u16) -> Result<(), Invalid> {
    match &expression.expr {
        // The parser does not count a chain such as 1 + 1 + 1.
        _ if depth > DEEPEST => invalid!("a requirement may be nested {DEEPEST} deep at most"),
        Expr::Literal(_) => Ok(()),
        Expr::Ident(name) if VARIABLES.contains(&name.as_str()) => Ok(()),
        Expr::Ident(name) => invalid!(
            "a node has no {name}: write labels.{name} for a label, \"{name}\" for text, or one of {}",
            VARIABLES.join(", ")
        ),
        Expr::Select(select) => {
            sample.labels.insert(select.field.clone(), "1".into());
            sample.resources.insert(select.field.clone(), 1);
            inspect(&select.operand, sample, depth + 1)
        }
        Expr::List(list) => list.elements.iter().try_for_each(|element| inspect(element, sample, depth + 1)),
        Expr::Call(call) => {
            // Operators have names such as `_==_`.
            if call.func_name.starts_with(char::is_alphabetic) && !FUNCTIONS.contains(&call.func_name.as_str()) {
                invalid!("there is no function {}; there are has, {}", call.func_name, FUNCTIONS.join(", "));
            }
            call.target.as_deref().into_iter().chain(&call.args).try_for_each(|part| inspect(part, sample, depth + 1))
        }
        _ => invalid!("a requirement has no loops or maps; to allow several values, write labels.x in [\"a\", \"b\"]"),
    }
}

impl FromStr for Requirement {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() > limits::NAME_BYTES {
            invalid!("a requirement may have {} bytes at most", limits::NAME_BYTES);
        }
        if let Some(expression) = text.strip_prefix(CLASSAD_PREFIX) {
            return Ok(Self { text: text.into(), test: Test::ClassAd(expression.parse()?) });
        }
        // The crate's other parser has tables that take every start of the binary 0.1 ms to relocate.
        let expression = PrattParser::new().max_recursion_depth(DEEPEST).parse(text).map_err(|errors| {
            let cause = errors.errors.first().map(|error| format!(" at column {}: {}", error.pos.1, error.msg));
            let cause = cause.unwrap_or_default();
            let cause = cause.split(" expecting ").next().unwrap_or_default();
            Invalid(format!("not an expression such as labels.arch == \"x86_64\"{cause}"))
        })?;
        let mut sample = NodeSpec::default();
        inspect(&expression, &mut sample, 0)?;
        let references = expression.references();
        let variables: Vec<_> = VARIABLES.into_iter().filter(|name| references.has_variable(name)).collect();
        let verdict = evaluate(&expression, &variables, &sample);
        let requirement = Self { text: text.into(), test: Test::Cel(expression, variables) };
        match verdict {
            // These depend on the node.
            Ok(Value::Bool(_))
            | Err(ExecutionError::NoSuchKey(_) | ExecutionError::FunctionError { .. })
            | Err(ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_)) => Ok(requirement),
            Ok(_) => invalid!("a requirement must be true or false, as in labels.disk == \"ssd\" or has(labels.disk)"),
            Err(error) => invalid!("{error}; labels are text, so compare one as a number with int(labels.x)"),
        }
    }
}

impl PartialEq for Requirement {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}
