//! What crosses a mailbox or a socket, and the codec for the latter.
//!
//! bincode is not self-describing: any change to a type that crosses a socket needs a new [`codec::PROTOCOL`].

pub mod batch;
pub mod client;
pub mod codec;
pub mod errand;
pub mod findings;
pub mod hello;
pub mod monitoring;
pub mod node;
pub mod roll;
pub mod runner;
pub mod servers;
pub mod shard;
pub mod tunnel;
pub mod views;
pub mod why;
