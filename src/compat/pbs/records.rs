//! Named lists of attributes, as text, XML or JSON. A dot in a name makes a group.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::version;
use crate::cli::error::Failure;
use crate::cli::output::printable;
use crate::compat::getopt::Options;
use crate::compat::job::{CLUSTER_NAME, System};
use crate::compat::text::element;
use crate::model::time::Timestamp;

pub type Attributes = Vec<(String, String)>;

/// Those that have no value are left out.
pub fn attributes<'a>(all: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Attributes {
    all.into_iter().filter_map(|(name, value)| Some((name.into(), value.filter(|value| !value.is_empty())?))).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Text,
    Xml,
    Json,
}

impl Form {
    pub fn of(system: System, options: &Options) -> Result<Self, Failure> {
        match options.text("F") {
            Some(form) if form.eq_ignore_ascii_case("json") => Ok(Self::Json),
            Some(form) => Err(Failure::Usage(format!("-F {form} is not supported by dunlin, which has -F json"))),
            None => Ok(if system == System::Torque && options.has("x") { Self::Xml } else { Self::Text }),
        }
    }
}

/// What a kind of record is called: in text before its name, in XML and for its name there, and in JSON.
pub struct Kind {
    pub heading: &'static str,
    pub tags: [&'static str; 2],
    pub key: &'static str,
}

pub fn write(
    out: &mut impl Write,
    form: Form,
    kind: &Kind,
    records: impl Iterator<Item = (String, Attributes)>,
) -> io::Result<()> {
    let mut records = records.peekable();
    let (is_empty, [tag, name_tag]) = (records.peek().is_none(), kind.tags);
    match form {
        Form::Text => records.try_for_each(|(name, attributes)| {
            let indent = if kind.heading.is_empty() { "     " } else { "    " };
            writeln!(out, "{}{}", kind.heading, printable(&name))?;
            attributes
                .iter()
                .try_for_each(|(name, value)| writeln!(out, "{indent}{} = {}", printable(name), printable(value)))?;
            writeln!(out)
        }),
        Form::Xml if is_empty => Ok(()),
        Form::Xml => {
            write!(out, "<?xml version=\"1.0\"?>\n<Data>")?;
            records.try_for_each(|(name, attributes)| {
                write!(out, "<{tag}>{}{}</{tag}>", element(name_tag, &name), as_xml(&as_tree(attributes)))
            })?;
            writeln!(out, "</Data>")
        }
        Form::Json => {
            let mut all = json!({"timestamp": Timestamp::now().to_jiff().as_second(), "pbs_version": version(System::PbsPro), "pbs_server": CLUSTER_NAME});
            records.for_each(|(name, attributes)| all[kind.key][name] = as_tree(attributes));
            writeln!(out, "{all:#}")
        }
    }
}

fn as_tree(attributes: Attributes) -> Value {
    let mut tree = json!({});
    for (name, text) in attributes {
        let value = text
            .parse::<i64>()
            .ok()
            .filter(|number| name != "Job_Name" && number.to_string() == text)
            .map_or(text.into(), Value::from);
        match name.split_once('.') {
            Some((group, name)) => tree[group][name] = value,
            None => tree[name] = value,
        }
    }
    tree
}

fn as_xml(tree: &Value) -> String {
    let one = |(name, value): (&String, &Value)| {
        let name = name.replace(|c: char| !c.is_alphanumeric(), "_");
        match value {
            Value::Object(_) => format!("<{name}>{}</{name}>", as_xml(value)),
            _ => element(&name, &value.as_str().map_or_else(|| value.to_string(), Into::into)),
        }
    };
    tree.as_object().into_iter().flatten().map(one).collect()
}
