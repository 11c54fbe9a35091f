//! dunlin, a batch scheduler for compute clusters. docs/architecture.md explains the parts and their layers.

pub mod actors;
pub mod agent;
pub mod cli;
pub mod client;
pub mod compat;
pub mod daemon;
pub mod exec;
pub mod helper;
pub mod messages;
pub mod model;
pub mod net;
pub mod sched;
pub mod server;
pub mod store;
pub mod web;
