//! What the server does only for other schedulers' commands.

pub mod condor_log;
pub mod listing;
pub mod summaries;
