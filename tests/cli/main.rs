//! dunlin as a user meets it: the real binary, with real processes.

#[path = "../common/mod.rs"]
mod common;

mod access;
mod bad_input;
mod configuration;
mod control;
mod daemons;
mod durability;
mod launching;
mod listings;
mod nodes;
mod output;
mod running;
mod scheduling;
mod scripts;
