//! ClassAds: HTCondor's records, and its expressions over them.

mod evaluate;
mod functions;
mod parse;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

pub use self::functions::substring;
use crate::model::node::NodeSpec;

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Undefined,
    Error,
    Bool(bool),
    Int(i64),
    Real(f64),
    Text(String),
    List(Vec<Value>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Any,
    My,
    Target,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Expr {
    Literal(Value),
    Name(Scope, String),
    Unary(&'static str, Box<Expr>),
    /// Operators of one rank, from left to right, so that a long chain is not deep.
    Chain(Box<Expr>, Vec<(&'static str, Expr)>),
    /// Also `?:`, a subscript and a list, under names that no function has.
    Call(String, Vec<Expr>),
    /// As it was written, for showing it again.
    Parenthesised(Box<Expr>),
}

const CHOICE: &str = "?";
const FALLBACK: &str = "?:";
const SUBSCRIPT: &str = "[]";
const LIST: &str = "{}";

/// Names match in any case.
#[derive(Debug, Clone, Default)]
pub struct Ad(BTreeMap<String, (String, Expr)>);

impl Ad {
    pub fn set(&mut self, name: &str, value: impl Into<Expr>) {
        self.0.insert(name.to_ascii_lowercase(), (name.into(), value.into()));
    }

    pub fn get(&self, name: &str) -> Option<&Expr> {
        self.0.get(&name.to_ascii_lowercase()).map(|(_, expression)| expression)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Expr)> {
        self.0.values().map(|(name, expression)| (name.as_str(), expression))
    }

    pub fn value(&self, name: &str) -> Value {
        self.get(name).map_or(Value::Undefined, |expression| self.evaluate(expression))
    }

    pub fn holds(&self, expression: &Expr) -> bool {
        self.evaluate(expression).truth() == Some(true)
    }
}

/// What a node is, but not what it is doing. Its labels and resources are attributes too.
pub fn machine(node: &NodeSpec) -> Ad {
    let mut ad = Ad::default();
    for (name, text) in &node.labels {
        let literal = text.parse().ok().filter(|expression| matches!(expression, Expr::Literal(_)));
        ad.set(name, literal.unwrap_or_else(|| text.as_str().into()));
    }
    node.resources.iter().for_each(|(name, count)| ad.set(name, *count));
    let amounts = [("Cpus", node.capacity.cpus), ("Memory", node.capacity.mem >> 20), ("GPUs", node.gpus.into())];
    for (name, amount) in amounts {
        ["", "Total", "Detected"].iter().for_each(|prefix| ad.set(&format!("{prefix}{name}"), amount));
    }
    let arch = if node.facts.arch == "x86_64" { "X86_64" } else { &node.facts.arch };
    let texts = [
        ("Machine", &*node.name),
        ("Name", &format!("slot1@{}", node.name)),
        ("Arch", arch),
        ("OpSys", "LINUX"),
        ("MyType", "Machine"),
    ];
    texts.into_iter().for_each(|(name, text)| ad.set(name, text));
    ad.set("HasFileTransfer", true);
    // Disk is not accounted for, so no job lacks it.
    ad.set("Disk", i64::MAX);
    if let Some((name, Ok(major))) = node
        .facts
        .os
        .split_once(' ')
        .map(|(name, version)| (name, version.split('.').next().unwrap_or(version).parse::<i64>()))
    {
        ["OpSysName", "OpSysShortName"].into_iter().for_each(|attribute| ad.set(attribute, name));
        ad.set("OpSysMajorVer", major);
        ad.set("OpSysAndVer", format!("{name}{major}"));
    }
    if node.gpus > 0 {
        for prefix in ["CUDA", "GPUs_"] {
            ad.set(&format!("{prefix}DeviceName"), node.facts.gpu_model.as_str());
            ad.set(&format!("{prefix}GlobalMemoryMb"), node.facts.gpu_mem >> 20);
        }
    }
    ad
}

impl Value {
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Real(number) => Some(number),
            _ => self.whole().map(|number| number as f64),
        }
    }

    fn whole(&self) -> Option<i64> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(number) => Some(number),
            _ => None,
        }
    }

    pub fn truth(&self) -> Option<bool> {
        self.number().map(|number| number != 0.0)
    }

    /// Text goes without its quotes.
    pub fn plain(&self) -> String {
        if let Self::Text(text) = self { text.clone() } else { self.to_string() }
    }
}

impl Expr {
    fn parts(&self) -> Vec<&Self> {
        match self {
            Self::Literal(_) | Self::Name(..) => Vec::new(),
            Self::Unary(_, inner) | Self::Parenthesised(inner) => vec![inner],
            Self::Chain(first, rest) => [&**first].into_iter().chain(rest.iter().map(|(_, next)| next)).collect(),
            Self::Call(_, arguments) => arguments.iter().collect(),
        }
    }

    /// Of the attributes that it refers to, in lower case.
    pub fn names(&self) -> BTreeSet<String> {
        match self {
            Self::Name(_, name) => [name.to_ascii_lowercase()].into(),
            _ => self.parts().into_iter().flat_map(Self::names).collect(),
        }
    }

    /// With the parts replaced for which `other` gives something.
    pub fn replacing(&self, other: &mut impl FnMut(&Self) -> Option<Self>) -> Self {
        other(self).unwrap_or_else(|| match self {
            Self::Literal(_) | Self::Name(..) => self.clone(),
            Self::Unary(operator, inner) => Self::Unary(operator, inner.replacing(other).into()),
            Self::Parenthesised(inner) => Self::Parenthesised(inner.replacing(other).into()),
            Self::Chain(first, rest) => Self::Chain(
                first.replacing(other).into(),
                rest.iter().map(|(operator, next)| (*operator, next.replacing(other))).collect(),
            ),
            Self::Call(name, arguments) => {
                Self::Call(name.clone(), arguments.iter().map(|one| one.replacing(other)).collect())
            }
        })
    }
}

macro_rules! literals {
    ($($from:ty => $make:expr,)+) => {
        $(impl From<$from> for Expr {
            fn from(value: $from) -> Self {
                Self::Literal($make(value))
            }
        })+
    };
}

literals! {
    Value => std::convert::identity,
    bool => Value::Bool,
    f64 => Value::Real,
    i64 => Value::Int,
    u64 => |number| Value::Int(i64::try_from(number).unwrap_or(i64::MAX)),
    &str => |text: &str| Value::Text(text.into()),
    String => Value::Text,
}

fn joined(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

impl Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Undefined => out.write_str("undefined"),
            Self::Error => out.write_str("error"),
            Self::Bool(flag) => flag.fmt(out),
            Self::Int(number) => number.fmt(out),
            Self::Real(number) if number.is_finite() => write!(out, "{number:?}"),
            Self::Real(number) => write!(out, "real(\"{number}\")"),
            Self::Text(text) => {
                write!(out, "\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
            }
            Self::List(items) => write!(out, "{{ {} }}", joined(items)),
        }
    }
}

impl Display for Expr {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Literal(value) => value.fmt(out),
            Self::Name(Scope::Any, name) => out.write_str(name),
            Self::Name(scope, name) => write!(out, "{}.{name}", if *scope == Scope::My { "MY" } else { "TARGET" }),
            Self::Unary(operator, inner) => write!(out, "{operator}{inner}"),
            Self::Parenthesised(inner) => write!(out, "({inner})"),
            Self::Chain(first, rest) => {
                first.fmt(out)?;
                rest.iter().try_for_each(|(operator, next)| write!(out, " {operator} {next}"))
            }
            Self::Call(name, arguments) => match (name.as_str(), &arguments[..]) {
                (CHOICE, [test, yes, no]) => write!(out, "{test} ? {yes} : {no}"),
                (FALLBACK, [first, second]) => write!(out, "{first} ?: {second}"),
                (SUBSCRIPT, [list, at]) => write!(out, "{list}[{at}]"),
                (LIST, items) => write!(out, "{{ {} }}", joined(items)),
                _ => write!(out, "{name}({})", joined(arguments)),
            },
        }
    }
}
