//! The values of queries and bodies. Options are those of the command line, whose definitions also give their schemas.

use std::any::TypeId;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::LazyLock;

use clap::{Arg, ArgAction, Args};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value, json};

use crate::client::options::edit::{EditOptions, FixOptions};
use crate::client::options::job::JobOptions;
use crate::client::options::keys;
use crate::model::need::Gpus;
use crate::model::{Invalid, invalid};

/// Values between commas.
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: FromStr<Err = Invalid>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.split(',')
            .filter(|word| !word.is_empty())
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map(Self)
            .map_err(de::Error::custom)
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn schema_name() -> Cow<'static, str> {
        Vec::<T>::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<T>::json_schema(generator)
    }
}

/// How many items a page may have.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "usize")]
#[schemars(extend("minimum" = 1, "maximum" = Limit::MOST))]
pub struct Limit(pub usize);

impl Limit {
    const MOST: usize = 1000;
}

impl Default for Limit {
    fn default() -> Self {
        Self(100)
    }
}

impl TryFrom<usize> for Limit {
    type Error = String;

    fn try_from(limit: usize) -> Result<Self, String> {
        (1..=Self::MOST).contains(&limit).then_some(Self(limit)).ok_or(format!("a limit is from 1 to {}", Self::MOST))
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PageOf{T}")]
pub struct Paged<T, Cursor = u64> {
    pub items: Vec<T>,
    /// Pass this as `after` for the next page. Null after the last.
    pub next: Option<Cursor>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Flag,
    Boolean,
    Integer,
    Number,
    Text,
    /// Text that may be a number too.
    Word,
    Texts,
    Words,
    Pairs,
    /// Shell code, or words.
    Command,
    Rows,
}

impl Kind {
    fn of(option: &Arg) -> Self {
        let (parsed, name) =
            (option.get_value_parser().type_id(), option.get_value_names().map_or("", |names| names[0].as_str()));
        match option.get_action() {
            ArgAction::SetTrue => Self::Flag,
            ArgAction::Append if name.contains('=') => Self::Pairs,
            ArgAction::Append if name.starts_with("JOB") => Self::Words,
            ArgAction::Append => Self::Texts,
            _ if parsed == TypeId::of::<bool>() => Self::Boolean,
            _ if parsed == TypeId::of::<u32>() || parsed == TypeId::of::<i32>() => Self::Integer,
            _ if parsed == TypeId::of::<Gpus>() => Self::Number,
            _ if name == "N" => Self::Word,
            _ => Self::Text,
        }
    }

    /// Null stands for a key that is left out.
    fn schema(self) -> Value {
        let word = json!({"type": ["string", "integer"]});
        match self {
            Self::Flag | Self::Boolean => json!({"type": ["boolean", "null"]}),
            Self::Integer => json!({"type": ["integer", "null"]}),
            Self::Number => json!({"type": ["number", "null"]}),
            Self::Text => json!({"type": ["string", "null"]}),
            Self::Word => json!({"type": ["string", "integer", "null"]}),
            Self::Texts => json!({"type": ["array", "null"], "items": {"type": "string"}}),
            Self::Words => json!({"type": ["array", "null"], "items": word}),
            Self::Pairs => json!({"type": ["object", "null"], "additionalProperties": word}),
            Self::Command => json!({"type": ["string", "array", "null"], "items": word}),
            Self::Rows => json!({"type": ["array", "null"], "items": {"type": "object", "additionalProperties": word}}),
        }
    }

    /// Or says what it takes.
    fn check(self, value: &Value) -> Result<(), &'static str> {
        let is_word = |value: &Value| value.is_string() || value.is_i64();
        let is_list =
            |is_item: &dyn Fn(&Value) -> bool| value.as_array().is_some_and(|items| items.iter().all(is_item));
        let is_pairs = |value: &Value| value.as_object().is_some_and(|pairs| pairs.values().all(is_word));
        let (fits, takes) = match self {
            Self::Flag | Self::Boolean => (value.is_boolean(), "true or false"),
            Self::Integer => (value.is_i64(), "a whole number"),
            Self::Number => (value.is_i64() || value.is_f64(), "a number"),
            Self::Text => (value.is_string(), "a string"),
            Self::Word => (is_word(value), "a string or a whole number"),
            Self::Texts => (is_list(&Value::is_string), "an array of strings"),
            Self::Words => (is_list(&is_word), "an array of strings or whole numbers"),
            Self::Pairs => (is_pairs(value), "an object of strings or whole numbers"),
            Self::Command => (value.is_string() || is_list(&is_word), "a string or an array of strings"),
            Self::Rows => (is_list(&is_pairs), "an array of objects of strings or whole numbers"),
        };
        if fits { Ok(()) } else { Err(takes) }
    }
}

/// The keys that an object may have.
pub struct Form(BTreeMap<String, (Kind, String)>);

const WORK: [(&str, Kind, &str); 3] = [
    ("command", Kind::Command, "A program and its arguments, or in one string code for /bin/sh"),
    ("script", Kind::Text, "In place of a command: a script's text, which may have #DUNLIN lines"),
    ("args", Kind::Words, "The script's arguments"),
];
const VALUES: [(&str, Kind, &str); 2] = [
    ("each_line", Kind::Words, "A task for each of these; {} in an argument or a path becomes it"),
    ("each_row", Kind::Rows, "A task for each of these, which all have the same keys; {key} becomes its value"),
];
const FOLDER: (&str, Kind, &str) = ("cwd", Kind::Text, "The tasks' working folder [default: the caller's home]");
const VARIABLES: (&str, Kind, &str) = ("env", Kind::Pairs, "Variables, besides PATH, HOME, USER and LOGNAME");

pub static JOB: LazyLock<Form> = LazyLock::new(|| {
    Form::of::<JobOptions>().without(&["stage_in"]).with(&WORK).with(&VALUES).with(&[FOLDER, VARIABLES])
});
pub static STEP: LazyLock<Form> =
    LazyLock::new(|| Form(JOB.0.clone()).without(&["name", "key", "open", "each_line", "each_row"]));
pub static DEFAULTS: LazyLock<Form> = LazyLock::new(|| {
    Form(STEP.0.clone()).without(&[
        "command",
        "script",
        "args",
        "after",
        "after_any",
        "after_failure",
        "after_each",
        "after_each_end",
    ])
});
pub static EDIT: LazyLock<Form> = LazyLock::new(Form::of::<EditOptions>);
pub static FIX: LazyLock<Form> = LazyLock::new(|| {
    Form::of::<FixOptions>().with(&WORK).with(&[(
        "state",
        Kind::Texts,
        "Only the failed tasks, or only the cancelled ones",
    )])
});
pub static ADDITION: LazyLock<Form> = LazyLock::new(|| {
    Form(BTreeMap::new()).with(&VALUES).with(&[
        ("array", Kind::Text, "Tasks with these indices, which must be above the job's last"),
        ("count", Kind::Integer, "This many tasks, after the job's last [default: 1]"),
    ])
});

impl Form {
    fn of<T: Args>() -> Self {
        let field = |option: &Arg| {
            Some((option.get_long()?.replace('-', "_"), (Kind::of(option), option.get_help()?.to_string())))
        };
        Self(keys::parser::<T>().get_arguments().filter_map(field).collect())
    }

    fn with(mut self, more: &[(&str, Kind, &str)]) -> Self {
        self.0.extend(more.iter().map(|&(key, kind, meaning)| (key.into(), (kind, meaning.into()))));
        self
    }

    fn without(mut self, keys: &[&str]) -> Self {
        self.0.retain(|key, _| !keys.contains(&key.as_str()));
        self
    }

    pub fn schema(&self) -> Schema {
        let property = |(key, (kind, meaning)): (&String, &(Kind, String))| {
            let mut schema = kind.schema();
            schema["description"] = meaning.as_str().into();
            (key.clone(), schema)
        };
        json_schema!({"type": "object", "additionalProperties": false, "properties": Map::from_iter(self.0.iter().map(property))})
    }

    pub fn read(&self, object: Map<String, Value>) -> Result<toml::Table, Invalid> {
        let mut table = toml::Table::new();
        for (key, value) in object {
            let Some((kind, _)) = self.0.get(&key) else {
                invalid!(
                    "there is no key {key:?}; choose from {}",
                    self.0.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
                );
            };
            if value.is_null() || (*kind == Kind::Flag && value == false) {
                continue;
            }
            kind.check(&value).map_err(|takes| Invalid(format!("{key} takes {takes}")))?;
            let value = if *kind == Kind::Boolean { value.to_string().into() } else { value };
            table.insert(key, toml::Value::deserialize(value).map_err(|error| Invalid(error.to_string()))?);
        }
        Ok(table)
    }
}

/// Declares a type that is an object of this form.
macro_rules! object_of {
    ($name:ident, $form:path) => {
        #[derive(Default)]
        struct $name(toml::Table);

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $form.read(serde::Deserialize::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                $form.schema()
            }
        }
    };
}
pub(super) use object_of;
