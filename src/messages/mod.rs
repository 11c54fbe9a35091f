//! What crosses a mailbox, in one file for each actor, and in `wire/` what crosses a socket.

pub mod activity;
pub mod agent;
pub mod batch;
pub mod findings;
pub mod monitoring;
pub mod negotiator;
pub mod node;
pub mod queue;
pub mod session;
pub mod store;
pub mod supervisor;
pub mod views;
pub mod why;
pub mod wire;
