//! dunlin, a batch scheduler for compute clusters. docs/architecture.md explains the parts and their layers.

pub mod actors;
pub mod cli;
pub mod client;
pub mod daemon;
pub mod errand;
pub mod exec;
pub mod messages;
pub mod model;
pub mod net;
pub mod sched;
pub mod store;
pub mod web;
