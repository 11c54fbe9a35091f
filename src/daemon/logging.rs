//! The daemons' logs, on stderr.

use std::io::IsTerminal;

use super::config::LogConfig;
use crate::model::state::named_enum;

named_enum!(LogFormat { Text = "text", Json = "json" });

pub fn start(config: &LogConfig) {
    let logger = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .with_max_level(config.level.unwrap_or(tracing::Level::INFO));
    match config.format.unwrap_or(LogFormat::Text) {
        LogFormat::Text => logger.init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
}
