//! Options written as keys and values. Each key is an option of the command line, and is read as that is.

use std::any::TypeId;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;

use clap::{Args, Command};
use toml::{Table, Value};

use super::SubmitContext;
use super::spec::Work;
use crate::model::{Invalid, invalid};

thread_local! {
    /// Building one takes longer than parsing with it, and a flow may have thousands of steps.
    static PARSERS: RefCell<HashMap<TypeId, Command>> = RefCell::default();
}

pub fn parser<T: Args>() -> Command {
    T::augment_args(Command::new("options")).no_binary_name(true).disable_help_flag(true)
}

pub fn parse_words<T: Args + Default + 'static>(words: Vec<OsString>) -> Result<T, Invalid> {
    if words.is_empty() {
        return Ok(T::default());
    }
    let matches = PARSERS.with_borrow_mut(|parsers| {
        parsers.entry(TypeId::of::<T>()).or_insert_with(parser::<T>).try_get_matches_from_mut(words)
    });
    let first_line =
        |error: clap::Error| Invalid(error.to_string().lines().next().unwrap_or_default().replace("error: ", ""));
    matches.and_then(|mut matches| T::from_arg_matches_mut(&mut matches)).map_err(first_line)
}

pub fn parse<T: Args + Default + 'static>(table: Table) -> Result<T, Invalid> {
    let mut line = Vec::new();
    for (key, value) in table {
        let option = key.replace('_', "-");
        match value {
            Value::Boolean(true) => line.push(format!("--{option}")),
            Value::Table(pairs) => {
                for (name, value) in pairs {
                    if name.contains('=') {
                        invalid!("a name in {key} cannot have an =, as {name:?} does");
                    }
                    line.push(format!("--{option}={name}={}", word(&key, value)?));
                }
            }
            value => line.extend(words(&key, value)?.into_iter().map(|value| format!("--{option}={value}"))),
        }
    }
    parse_words(line.into_iter().map(Into::into).collect())
}

pub fn no_work() -> Invalid {
    Invalid("give it either a command or a script".into())
}

/// A command in one piece is shell code. A script is a path and arguments, or without files its own text.
pub fn take_work(table: &mut Table, context: &SubmitContext) -> Result<Option<Work>, Invalid> {
    Ok(Some(match (table.remove("command"), table.remove("script")) {
        (None, None) => return Ok(None),
        (Some(_), None) if table.contains_key("args") => invalid!("args goes with script; make them part of command"),
        (Some(Value::String(code)), None) => Work::command(["/bin/sh", "-c", &code])?,
        (Some(command), None) => Work::command(words("command", command)?)?,
        (None, Some(script)) if context.has_files => Work::own_script_file(words("script", script)?)?,
        (None, Some(script)) => {
            let args = table.remove("args").map(|args| words("args", args)).transpose()?;
            Work::script_text(&word("script", script)?, args.unwrap_or_default())?
        }
        (Some(_), Some(_)) => return Err(no_work()),
    }))
}

pub fn words(key: &str, value: Value) -> Result<Vec<String>, Invalid> {
    match value {
        Value::Array(values) => values.into_iter().map(|value| word(key, value)).collect(),
        value => Ok(vec![word(key, value)?]),
    }
}

pub fn word(key: &str, value: Value) -> Result<String, Invalid> {
    match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        // Elsewhere 3.10 would turn into 3.1.
        Value::Float(number) if key == "gpus" => Ok(number.to_string()),
        other => invalid!("{key} has a {}; write it as text, in quotes", other.type_str()),
    }
}
