//! dunlin as a user meets it: the real binary, with real processes.

#[path = "../common/mod.rs"]
mod common;

mod access;
mod bad_input;
mod configuration;
mod control;
mod daemons;
mod durability;
mod history;
mod launching;
mod listings;
mod nodes;
mod output;
mod running;
mod scale;
mod scheduling;
mod scripts;
mod sql;
