//! What crosses a mailbox or a socket, and the codec for the latter.
//!
//! bincode is not self-describing: any change to a type that crosses a socket needs a new [`codec::PROTOCOL`].

pub mod batch;
pub mod findings;
pub mod monitoring;
pub mod shard;
pub mod views;
pub mod why;
pub mod wire;
