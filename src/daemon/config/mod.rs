//! The daemons' settings. A flag wins over the configuration file, which wins over the default.

mod policy;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use self::policy::{AccountTable, LimitsTable, PartitionTable, UserTable, people};
use super::logging::LogFormat;
use crate::messages::wire::runner::Hooks;
use crate::model::limits::TOML_BYTES;
use crate::model::need::Counted;
use crate::model::node::validate_name;
use crate::model::policy::People;
use crate::model::text::read_as_utf8;
use crate::model::units::{parse_duration, parse_size};
use crate::model::{Invalid, invalid};

const MOST_SHARDS: usize = 256;
const SHORTEST_SPAN: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: ServerConfig,
    pub agent: AgentConfig,
    pub log: LogConfig,
    limits: LimitsTable,
    users: BTreeMap<String, UserTable>,
    accounts: BTreeMap<String, AccountTable>,
    partitions: BTreeMap<String, PartitionTable>,
    resources: Counted,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerConfig {
    #[serde(deserialize_with = "listen")]
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "advertise")]
    pub advertise: Option<String>,
    #[serde(deserialize_with = "http")]
    pub http: Option<SocketAddr>,
    pub http_certificate: Option<PathBuf>,
    pub http_key: Option<PathBuf>,
    pub join: Option<PathBuf>,
    #[serde(deserialize_with = "shards")]
    pub shards: Option<usize>,
    #[serde(deserialize_with = "lease")]
    pub lease: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub retention: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub output_retention: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub bench_time: Option<Duration>,
    pub allow_simulated: bool,
    #[serde(deserialize_with = "people")]
    admins: Option<People>,
    #[serde(deserialize_with = "half_life")]
    half_life: Option<Duration>,
    backfill: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    /// Only flags set it.
    #[serde(skip)]
    pub expires_at: Option<crate::model::time::Timestamp>,
    pub token_file: Option<PathBuf>,
    #[serde(deserialize_with = "name")]
    pub name: Option<String>,
    pub cpus: Option<u32>,
    #[serde(deserialize_with = "size")]
    pub mem: Option<u64>,
    pub gpus: Option<u32>,
    #[serde(deserialize_with = "duration")]
    pub grace: Option<Duration>,
    pub cgroups: Option<bool>,
    #[serde(deserialize_with = "absolute")]
    pub scratch: Option<PathBuf>,
    pub prolog: Option<String>,
    pub epilog: Option<String>,
    pub health_check: Option<String>,
    #[serde(deserialize_with = "duration")]
    pub health_interval: Option<Duration>,
    pub resources: BTreeMap<String, u64>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    #[serde(deserialize_with = "format")]
    pub format: Option<LogFormat>,
    #[serde(deserialize_with = "level")]
    pub level: Option<tracing::Level>,
}

impl Config {
    /// An error names the file, and the line where there is one.
    pub fn load(path: &Path) -> Result<Self, Invalid> {
        let (mut config, _): (Self, _) = read_toml(path)?;
        config.agent.token_file = config.agent.token_file.map(|token| path.with_file_name(token));
        config.server.join = config.server.join.map(|token| path.with_file_name(token));
        let pem_files = [&mut config.server.http_certificate, &mut config.server.http_key];
        if pem_files[0].is_some() != pem_files[1].is_some() {
            invalid!("{}: http_certificate and http_key go together", path.display());
        }
        pem_files.into_iter().flatten().for_each(|file| *file = path.with_file_name(&file));
        config.policy().map_err(|error| Invalid(format!("{}: {error}", path.display())))?;
        Ok(config)
    }
}

impl Config {
    /// The keys that differ, of those that are read only at the start.
    pub fn changes_needing_restart(&self, new: &Self) -> Vec<&'static str> {
        macro_rules! changed {
            ($($key:ident),+) => { [$((self.server.$key != new.server.$key).then_some(stringify!($key))),+].into_iter().flatten() };
        }
        changed!(
            listen,
            advertise,
            http,
            http_certificate,
            http_key,
            shards,
            lease,
            retention,
            output_retention,
            bench_time,
            allow_simulated
        )
        .chain((self.log != new.log).then_some("[log]"))
        .collect()
    }
}

impl AgentConfig {
    pub fn hooks(&self) -> Hooks {
        Hooks { prolog: self.prolog.clone(), epilog: self.epilog.clone() }
    }
}

/// Reads the file again, and lays the same flags over it.
pub type Reread = Arc<dyn Fn() -> Result<Config, Invalid> + Send + Sync>;

/// The file's values go through the same parsers as the flags.
macro_rules! parsed_by {
    ($($name:ident: $type:ty = $parse:expr;)+) => {$(
        fn $name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<$type>, D::Error> {
            parsed(deserializer, $parse)
        }
    )+};
}

parsed_by! {
    absolute: PathBuf = |text: &str| Some(PathBuf::from(text)).filter(|path| path.is_absolute()).ok_or("write an absolute path");
    listen: SocketAddr = parse_listen;
    http: SocketAddr = parse_http;
    advertise: String = parse_advertise;
    shards: usize = parse_shards;
    lease: Duration = parse_span;
    half_life: Duration = parse_span;
    name: String = parse_node_name;
    size: u64 = parse_size;
    duration: Duration = parse_duration;
    format: LogFormat = LogFormat::from_str;
    level: tracing::Level = tracing::Level::from_str;
}

fn parsed<'de, D: Deserializer<'de>, T, E: Display>(
    from: D,
    parse: fn(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => number.to_string(),
        other => return Err(serde::de::Error::custom(format!("expected a string, found a {}", other.type_str()))),
    };
    parse(&text).map(Some).map_err(|error| serde::de::Error::custom(format!("invalid value {text:?}: {error}")))
}

/// Returns the file's text too. An error names the line.
pub fn read_toml<T: serde::de::DeserializeOwned>(path: &Path) -> Result<(T, String), Invalid> {
    let file = path.display();
    let bytes = std::fs::File::open(path).and_then(|file| read_as_utf8(file, TOML_BYTES + 1));
    let text = bytes.and_then(|bytes| std::io::read_to_string(&bytes[..]));
    let text = text.map_err(|error| Invalid(format!("cannot read {file}: {error}")))?;
    if text.len() as u64 > TOML_BYTES {
        invalid!("{file} is over the limit of {} MiB", TOML_BYTES >> 20);
    }
    let value = toml::from_str(&text).map_err(|error| {
        let line = line_at(&text, error.span().map_or(0, |span| span.start));
        // Quoted, so that a character that cannot be seen is spelled out.
        Invalid(format!("{file}:{line}: {}, in {:?}", error.message(), text.lines().nth(line - 1).unwrap_or_default()))
    })?;
    Ok((value, text))
}

pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

pub fn parse_listen(text: &str) -> Result<SocketAddr, Invalid> {
    let address = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    address.ok_or_else(|| Invalid("write HOST:PORT, such as 0.0.0.0:7411 for every interface".into()))
}

/// A port alone is on loopback.
pub fn parse_http(text: &str) -> Result<SocketAddr, Invalid> {
    let address = text.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| parse_listen(text));
    address.map_err(|_| Invalid("write a port, or HOST:PORT such as 0.0.0.0:7412 for every interface".into()))
}

pub fn parse_advertise(text: &str) -> Result<String, Invalid> {
    if text.is_empty() || !text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:[]".contains(c)) {
        invalid!("write one host name or address, with or without a port");
    }
    Ok(text.into())
}

pub fn parse_shards(text: &str) -> Result<usize, Invalid> {
    let shards = text.parse().ok().filter(|shards| (1..=MOST_SHARDS).contains(shards));
    shards.ok_or_else(|| Invalid(format!("write a number from 1 to {MOST_SHARDS}")))
}

pub fn parse_node_name(text: &str) -> Result<String, Invalid> {
    validate_name(text).map(|()| text.into())
}

fn parse_span(text: &str) -> Result<Duration, Invalid> {
    match parse_duration(text)? {
        span if span < SHORTEST_SPAN => invalid!("it must be at least {SHORTEST_SPAN:?}"),
        span => Ok(span),
    }
}
