//! The state machines inside the actors. They do no I/O and read no clock: events and times go in, effects come out.

pub mod negotiator;
pub mod queue;
