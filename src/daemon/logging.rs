//! The daemons' logs, on stderr.

use std::io::IsTerminal;

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::config::LogConfig;
use crate::model::state::named_enum;

named_enum!(LogFormat { Text = "text", Json = "json" });

pub fn start(config: &LogConfig) {
    let level = config.level.unwrap_or(Level::INFO);
    // openraft reports each heartbeat that is lost. What matters of that, dunlin says itself.
    let of_raft = if level >= Level::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let targets = Targets::new().with_default(level).with_target("openraft", of_raft);
    let logger = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .with_max_level(level);
    match config.format.unwrap_or(LogFormat::Text) {
        LogFormat::Text => logger.finish().with(targets).init(),
        LogFormat::Json => logger.json().flatten_event(true).finish().with(targets).init(),
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
}
