//! The actix shells around the state machines, and the [`mailbox::Mailbox`] through which each is reached.

pub mod agent;
pub mod mailbox;
pub mod meter;
pub mod negotiator;
pub mod node;
pub mod queue;
pub mod session;
pub mod store;
pub mod supervisor;
